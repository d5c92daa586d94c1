"""A bank in PostgreSQL. All banks of a database share one table."""

import hashlib
import os
import re
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool

from . import LOCK_TIMEOUT_SECONDS, TABLES, BankError, Key, Reader, Record, TableName, Writer

_URL = re.compile(r"(postgres(?:ql)?://)(?:([^:@/]*)(?::(.*))?@)?([^?]*)(?:\?(.*))?", re.DOTALL)
_MAX_BANK_NAME_BYTES = 200
_MAX_INDEXED_BYTES = 1000  # an index entry may have about 2,700
_CONNECT_TIMEOUT_SECONDS = 3
_MAX_CONNECTIONS = 8
# They override any setting that would break exclusion, and release the lock of a writer that has vanished: by TCP
# after 30 seconds, and otherwise, as behind a pooler, after the idle timeout.
_WRITER_SETTINGS = f"""
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL lock_timeout = '{LOCK_TIMEOUT_SECONDS}s';
SET LOCAL tcp_keepalives_idle = '10s';
SET LOCAL tcp_keepalives_interval = '5s';
SET LOCAL tcp_keepalives_count = 4;
SET LOCAL tcp_user_timeout = '30s';
SET LOCAL idle_in_transaction_session_timeout = '5min';
SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'
"""
_CREATE_TABLE = """
CREATE TABLE loraxs_records (
    bank bytea, key bytea, name bytea NOT NULL, metadata bytea NOT NULL, checksum bigint NOT NULL, data bytea NOT NULL,
    PRIMARY KEY (bank, key)
);
ALTER TABLE loraxs_records ALTER data SET STORAGE MAIN, ALTER key SET STATISTICS 0, ALTER name SET STATISTICS 0,
    ALTER metadata SET STATISTICS 0, ALTER data SET STATISTICS 0
"""  # pg_statistic would keep samples of deleted names and vectors


class PostgresStorage:
    """`postgresql://user@host/database?bank=NAME`, with any of libpq's parameters."""

    def __init__(self, url: str) -> None:
        self._parameters, self._bank, location = _parse_url(url)
        self.location: Path | str = location
        self._pools: dict[int, ConnectionPool] = {}  # by process, since a connection must not cross a fork
        self._writer_locks: dict[int, threading.Lock] = {}

    def has_bank(self) -> bool:
        """On a connection of its own: the pool would report any failure to connect as a timeout."""
        with self._translate_errors(), psycopg.connect(**self._parameters) as connection:
            return _has_table(connection) and bool(_Session(connection, self._bank).list_keys("shared", None, 1))

    def create_bank(self, fill: Callable[[Writer], None], record_bytes: int) -> None:
        with self._translate_errors(), psycopg.connect(**self._parameters) as connection:
            _lock_for_transaction(connection, b"")
            if not _has_table(connection):
                connection.execute(_CREATE_TABLE)
        with self.begin_write() as writer:
            if writer.list_keys("shared", None, 1):
                raise FileExistsError(f"The bank {self.location} exists. Choose another `bank` in the URL.")
            fill(writer)

    def run_read[T](self, job: Callable[[Reader], T], is_single_query: bool = False) -> T:
        with self._translate_errors():
            if is_single_query:
                with self._get_pool().connection() as connection:
                    try:
                        return job(_Session(connection, self._bank))
                    except psycopg.OperationalError:
                        if not connection.broken:
                            raise
            with self._begin_transaction() as connection:
                connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
                return job(_Session(connection, self._bank))

    @contextmanager
    def begin_write(self, wipe: bool = False) -> Iterator[Writer]:
        lock = self._writer_locks.setdefault(os.getpid(), threading.Lock())  # so that waiters hold no connection
        if not lock.acquire(timeout=LOCK_TIMEOUT_SECONDS):
            raise BankError(f"{self.location} stayed locked for {LOCK_TIMEOUT_SECONDS} seconds. Nothing was changed.")
        try:
            with self._translate_errors(is_write=True), self._begin_transaction() as connection:
                _lock_for_transaction(connection, self._bank)
                yield _Session(connection, self._bank)
        finally:
            lock.release()

    def close(self) -> None:
        if (pool := self._pools.pop(os.getpid(), None)) is not None:
            pool.close()

    def _get_pool(self) -> ConnectionPool:
        if (process := os.getpid()) not in self._pools:
            host_count = str(self._parameters.get("host", "")).count(",") + 1  # each has its own connect_timeout
            # The pool doubles its delay between attempts. A short reconnect_timeout lets each request try anew.
            pool = ConnectionPool(
                kwargs=self._parameters | {"autocommit": True},
                min_size=0,
                max_size=_MAX_CONNECTIONS,
                timeout=host_count * max(_CONNECT_TIMEOUT_SECONDS, int(self._parameters["connect_timeout"])),
                reconnect_timeout=1,
                open=False,
            )
            self._pools.setdefault(process, pool).open()
            weakref.finalize(self, lambda: pool.close(timeout=0) if os.getpid() == process else None)
        return self._pools[process]

    @contextmanager
    def _begin_transaction(self) -> Iterator[psycopg.Connection]:
        pool = self._get_pool()
        pool.check()  # discards the connections that a restart of the server has broken
        with pool.connection() as connection, connection.transaction():
            yield connection

    @contextmanager
    def _translate_errors(self, is_write: bool = False) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            cause = str(error).strip().partition("\n")[0]
            is_uncertain = is_write and isinstance(error, psycopg.OperationalError)
            outcome = "The write was applied in full or not at all." if is_uncertain else "Nothing was changed."
            raise BankError(f"The bank {self.location} could not be used ({cause}). {outcome}") from None


class _Session:
    def __init__(self, connection: psycopg.Connection, bank: bytes) -> None:
        self.connection = connection
        self.bank = bank

    def get_records(self, keys: Sequence[Key], without_data: Collection[Key] = ()) -> dict[Key, Record]:
        # A join with the keys looks each one up in the index, whatever the planner believes about the table's size.
        query = """
            SELECT position, metadata, checksum, CASE WHEN position > %s THEN data ELSE '' END
            FROM unnest(%b::bytea[]) WITH ORDINALITY AS requested (key, position),
            LATERAL (SELECT * FROM loraxs_records WHERE bank = %b AND key = requested.key OFFSET 0) AS record
        """
        requested = [*without_data, *keys]
        parameters = len(without_data), [_encode_key(*key) for key in requested], self.bank
        rows = sorted(self.connection.execute(query, parameters, binary=True).fetchall())
        return {requested[row[0] - 1]: Record(*row[1:]) for row in rows}

    def list_keys(self, table: TableName, after: bytes | None, limit: int) -> list[bytes]:
        query = "SELECT name FROM loraxs_records WHERE bank = %b AND key >= %b AND key < %b ORDER BY key LIMIT %s"
        start, stop = _get_key_range(table)
        parameters = self.bank, start if after is None else _encode_key(table, after) + b"\0", stop, limit
        return [name for (name,) in self.connection.execute(query, parameters, binary=True)]

    def count_records(self, table: TableName) -> int:
        query = "SELECT count(*) FROM loraxs_records WHERE bank = %b AND key >= %b AND key < %b"
        return self.connection.execute(query, (self.bank, *_get_key_range(table))).fetchall()[0][0]

    def put_records(self, table: TableName, records: Collection[tuple[bytes, Record]]) -> None:
        if not records:
            return
        self.delete_records(table, [name for name, _ in records])
        with self.connection.cursor().copy("COPY loraxs_records FROM STDIN (FORMAT BINARY)") as copy:
            copy.set_types(["bytea", "bytea", "bytea", "bytea", "int8", "bytea"])
            for name, record in records:
                copy.write_row((self.bank, _encode_key(table, name), name, *record))

    def delete_records(self, table: TableName, keys: Collection[bytes]) -> None:
        query = """
            DELETE FROM loraxs_records WHERE ctid = ANY(ARRAY(
                SELECT (SELECT ctid FROM loraxs_records WHERE bank = %b AND key = requested.key)
                FROM unnest(%b::bytea[]) AS requested (key)
            ))
        """
        if keys:
            self.connection.execute(query, (self.bank, [_encode_key(table, name) for name in keys]))


def _encode_key(table: TableName, name: bytes) -> bytes:
    if len(name) > _MAX_INDEXED_BYTES:
        name = name[:_MAX_INDEXED_BYTES] + hashlib.sha256(name).digest()
    return _TABLE_PREFIXES[table] + name


_TABLE_PREFIXES = {table: bytes([index]) for index, table in enumerate(TABLES)}


def _get_key_range(table: TableName) -> tuple[bytes, bytes]:
    return _TABLE_PREFIXES[table], bytes([TABLES.index(table) + 1])


def _has_table(connection: psycopg.Connection) -> bool:
    query = "SELECT FROM pg_tables WHERE tablename = 'loraxs_records' AND schemaname = ANY(current_schemas(false))"
    return connection.execute(query).rowcount > 0


def _lock_for_transaction(connection: psycopg.Connection, name: bytes) -> None:
    lock_id = int.from_bytes(hashlib.sha256(b"loraxs" + name).digest()[:8], signed=True)
    connection.execute(_WRITER_SETTINGS)
    connection.execute("SELECT pg_advisory_xact_lock(%s)", (lock_id,))


def _parse_url(url: str) -> tuple[dict, bytes, str]:
    """Return libpq's parameters, the bank's name, and the URL without secrets. No error repeats the URL."""
    invalid = ValueError(
        "The bank's URL is not of the form postgresql://user:password@host:port/database?bank=NAME. Pass it as a "
        "string, and percent-encode any of @ / % & and spaces within its parts."
    )
    if (match := _URL.fullmatch(url)) is None or re.search("[@/]", match[3] or ""):
        raise invalid
    scheme, user, password, address, query = match.groups()
    options = [option.partition("=") for option in (query or "").split("&") if option]
    bank = next((unquote(value) for name, _, value in options if name == "bank"), "default")
    if not 0 < len(bank.encode()) <= _MAX_BANK_NAME_BYTES:
        raise ValueError(f"`bank` in the URL must have 1 to {_MAX_BANK_NAME_BYTES} bytes.")
    libpq_query = "&".join("".join(option) for option in options if option[0] != "bank")
    credentials = "" if user is None else f"{user}@" if password is None else f"{user}:{password}@"
    try:
        parameters = conninfo_to_dict(f"{scheme}{credentials}{address}{'?' * bool(libpq_query)}{libpq_query}")
    except psycopg.Error:
        raise invalid from None
    defaults = {"connect_timeout": _CONNECT_TIMEOUT_SECONDS, "keepalives_idle": 10, "tcp_user_timeout": 30_000}
    parameters["prepare_threshold"] = None  # a pooler in transaction mode shares its connections' statements
    return defaults | parameters, bank.encode(), f"{scheme}{f'{user}@' * bool(user)}{address}?bank={bank}"
