"""What a bank needs from a database, a few tables of records by key, and the choice of SQLite or PostgreSQL."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, get_args

from ...files.directories import reject_password

BankLocation = str | os.PathLike[str]
_POSTGRES_SCHEME = re.compile(r"\s*postgres(ql)?(\+\w+)?:/", re.IGNORECASE)
TableName = Literal["shared", "adapters", "heads", "history", "keys", "key_owners", "progress", "jobs"]
TABLES: tuple[TableName, ...] = get_args(TableName)
Key = tuple[TableName, bytes]

BANK_VERSION = 5
LOCK_TIMEOUT_SECONDS = 60


def open_storage(location: BankLocation, read_only: bool = False) -> Storage:
    if _POSTGRES_SCHEME.match(text := os.fspath(location)):
        from .postgres import PostgresStorage

        return PostgresStorage(text)
    if re.match(r"[a-zA-Z][\w+]+://", text):
        raise ValueError(f"A bank is a file or a postgresql:// URL, not a {text.partition(':')[0]}:// URL.")
    reject_password(text)
    from .sqlite import SqliteStorage

    return SqliteStorage(Path(location), read_only)


def is_bank_location(location: BankLocation) -> bool:
    """Tell a bank from an adapter's directory or Hub id."""
    return bool(_POSTGRES_SCHEME.match(os.fspath(location))) or Path(location).expanduser().is_file()


class BankError(OSError, ValueError):
    """The bank's storage could not be used as requested. The message says what, if anything, was changed."""


class Record(NamedTuple):
    metadata: bytes
    checksum: int
    data: bytes


class Reader(Protocol):
    def get_records(self, keys: Sequence[Key], without_data: Collection[Key] = ()) -> dict[Key, Record]:
        """Return the records that exist. Those of `without_data` are included too, with empty data."""

    def list_keys(self, table: TableName, after: bytes | None, limit: int) -> list[bytes]:
        """Return the next keys in a fixed order."""

    def count_records(self, table: TableName) -> int: ...


class Writer(Reader, Protocol):
    def put_records(self, table: TableName, records: Collection[tuple[bytes, Record]]) -> None: ...

    def delete_records(self, table: TableName, keys: Collection[bytes]) -> None: ...


class Storage(Protocol):
    """Threads and processes may share one. A failure of the database raises `BankError`."""

    location: Path | str  # for messages: it never holds a password

    def has_bank(self) -> bool: ...

    def create_bank(self, fill: Callable[[Writer], None], record_bytes: int) -> None:
        """Create the bank with all that `fill` writes, or not at all. An existing bank raises `FileExistsError`."""

    def run_read[T](self, job: Callable[[Reader], T], is_single_query: bool = False) -> T:
        """Run `job` on one snapshot. It may be run again after a failure."""

    def begin_write(self, wipe: bool = False) -> AbstractContextManager[Writer]:
        """One durable transaction, exclusive among writers. `wipe` also erases deleted bytes from any log."""

    def close(self) -> None: ...
