"""A bank in one SQLite file."""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path

from ...files import stage_files
from . import BANK_VERSION, TABLES, BankError, Key, Reader, Record, TableName, Writer
from . import sqlite_connections as connections

_APPLICATION_ID = int.from_bytes(b"LRXS")
_KEYS_PER_QUERY = 500
_METADATA_COLUMN = "metadata BLOB NOT NULL DEFAULT x''"
_COLUMNS = f"name BLOB NOT NULL UNIQUE, checksum INTEGER NOT NULL, data BLOB NOT NULL, {_METADATA_COLUMN}"
_UPSERT = (
    "INSERT INTO {} (name, metadata, checksum, data) VALUES (?, ?, ?, ?) ON CONFLICT (name) "
    "DO UPDATE SET metadata = excluded.metadata, checksum = excluded.checksum, data = excluded.data"
)


class SqliteStorage:
    """It holds no connection between calls."""

    def __init__(self, path: Path, read_only: bool) -> None:
        self.path = path.expanduser().resolve()
        self.read_only = read_only
        self.location: Path | str = self.path

    def has_bank(self) -> bool:
        return self.path.is_file()

    def create_bank(self, fill: Callable[[Writer], None], record_bytes: int) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with connections.lock_writers(self.path):
            if self.path.exists():
                raise FileExistsError(f"{self.path} exists. Choose another path.")
            if (log := Path(f"{self.path}-wal")).exists() and log.stat().st_size:
                raise FileExistsError(f"{log} holds writes to an earlier bank of that name. Move or remove it first.")
            with (
                stage_files(self.path.parent) as staging,
                connections.translate_errors(self.path),
                connections.open_connection(staging / self.path.name, "mode=rwc") as database,
            ):
                database.execute(f"PRAGMA page_size = {_choose_page_size(record_bytes)}")
                database.execute("PRAGMA fullfsync = ON")
                database.execute("BEGIN")
                database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                database.execute(f"PRAGMA user_version = {BANK_VERSION}")
                fill(_Session(database, BANK_VERSION))
                database.execute("COMMIT")
                database.execute("PRAGMA journal_mode = WAL")

    def run_read[T](self, job: Callable[[Reader], T], is_single_query: bool = False) -> T:
        return connections.run_read(self.path, lambda db: job(_Session(db, self._get_version(db))), self.read_only)

    @contextmanager
    def begin_write(self, wipe: bool = False) -> Iterator[Writer]:
        with connections.begin_write(self.path, wipe) as database:
            version = self._get_version(database)
            if version < BANK_VERSION:  # an earlier release's copies have stale records in their pages' free space
                database.execute("VACUUM")
            database.execute("BEGIN IMMEDIATE")
            if version < BANK_VERSION:
                _migrate_tables(database, version)
            yield _Session(database, BANK_VERSION)

    def close(self) -> None:
        """There is nothing to release."""

    def _get_version(self, database: sqlite3.Connection) -> int:
        """In every transaction, since another file may have been moved to this path."""
        if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise BankError(f"{self.path} is not an adapter bank.")
        if (version := database.execute("PRAGMA user_version").fetchone()[0]) > BANK_VERSION:
            raise BankError(f"{self.path} has the newer bank format {version}. Upgrade peft_loraxs to open it.")
        return version


class _Session:
    """Reads every format, and writes the newest. A table is created with its first record, since it takes two pages."""

    def __init__(self, database: sqlite3.Connection, version: int) -> None:
        self.database = database
        self.tables = _list_tables(database)
        self.metadata_column = "x''" if version < 4 else "metadata"

    def get_records(self, keys: Sequence[Key], without_data: Collection[Key] = ()) -> dict[Key, Record]:
        groups = defaultdict(list)
        records = {}
        for data_column, group in (("x''", without_data), ("data", keys)):
            for table, name in group:
                groups[table, data_column].append(name)
        for (table, data_column), names in groups.items():
            # Without its data, a large record is not read to its end, where `metadata` is.
            columns = f"name, {self.metadata_column if data_column == 'data' else data_column}, checksum, {data_column}"
            for page in batched(names if table in self.tables else (), _KEYS_PER_QUERY):
                rows = self.database.execute(
                    f"SELECT {columns} FROM {table} WHERE name IN (?{',?' * (len(page) - 1)})", page
                )
                records.update({(table, row[0]): Record(*row[1:]) for row in rows})
        return records

    def list_keys(self, table: TableName, after: bytes | None, limit: int) -> list[bytes]:
        if table not in self.tables:
            return []
        query = f"SELECT name FROM {table} WHERE name >= ? ORDER BY name LIMIT ?"
        return [name for (name,) in self.database.execute(query, (b"" if after is None else after + b"\0", limit))]

    def count_records(self, table: TableName) -> int:
        return self.database.execute(f"SELECT count(*) FROM {table}").fetchone()[0] if table in self.tables else 0

    def put_records(self, table: TableName, records: Collection[tuple[bytes, Record]]) -> None:
        if not records:
            return
        if table not in self.tables:
            self.database.execute(f"CREATE TABLE {table} ({_COLUMNS})")
            self.tables.add(table)
        self.database.executemany(_UPSERT.format(table), [(name, *record) for name, record in records])

    def delete_records(self, table: TableName, keys: Collection[bytes]) -> None:
        if table in self.tables:
            self.database.executemany(f"DELETE FROM {table} WHERE name = ?", [(name,) for name in keys])


def _list_tables(database: sqlite3.Connection) -> set[str]:
    return {name for (name,) in database.execute("SELECT name FROM sqlite_schema") if name in TABLES}


def _migrate_tables(database: sqlite3.Connection, version: int) -> None:
    """Part of the caller's transaction. It rewrites no row: a row without metadata is one of formats 1 to 3."""
    if version < 4:
        for table in _list_tables(database):
            database.execute(f"ALTER TABLE {table} ADD COLUMN {_METADATA_COLUMN}")
    database.execute(f"PRAGMA user_version = {BANK_VERSION}")


def _choose_page_size(record_bytes: int) -> int:
    """Rows do not share overflow pages or straddle leaves, so a poor page size can double the file."""

    def estimate_bytes(payload: int, page: int) -> float:
        local = payload
        if payload > page - 35:  # the overflow rule of SQLite's file format, section 1.6
            minimum = (page - 12) * 32 // 255 - 23
            local = minimum + (payload - minimum) % (page - 4)
            local = local if local <= page - 35 else minimum
        return -((local - payload) // (page - 4)) * page + page / max(1, (page - 8) // (local + 12))

    pages = [2**power for power in range(9, 17)]
    sizes = {page: max(estimate_bytes(record_bytes + extra, page) for extra in range(28, 92)) for page in pages}
    return max(page for page, size in sizes.items() if size <= 1.03 * min(sizes.values()))  # large pages write faster
