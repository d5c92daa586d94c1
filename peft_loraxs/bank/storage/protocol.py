"""What a bank needs from a database: a few tables of records by key, and transactions over them."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, get_args

Table = Literal["shared", "adapters", "heads", "history", "keys", "key_owners", "progress"]
TABLES: tuple[Table, ...] = get_args(Table)
Key = tuple[Table, bytes]

BANK_VERSION = 5
LOCK_TIMEOUT_SECONDS = 60


class BankError(OSError, ValueError):
    """The bank's storage could not be used as requested. The message says what, if anything, was changed."""


class Record(NamedTuple):
    metadata: bytes
    checksum: int
    data: bytes


class Reader(Protocol):
    def get_records(self, keys: Sequence[Key], without_data: Collection[Key] = ()) -> dict[Key, Record]:
        """Return the records that exist. Those of `without_data` are included too, with empty data."""

    def list_keys(self, table: Table, after: bytes | None, limit: int) -> list[bytes]:
        """Return the next keys in a fixed order."""

    def count_records(self, table: Table) -> int: ...


class Writer(Reader, Protocol):
    def put_records(self, table: Table, records: Collection[tuple[bytes, Record]]) -> None: ...

    def delete_records(self, table: Table, keys: Collection[bytes]) -> None: ...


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
