"""A bank's transactions over any storage: checksums, settings, and the check that it is still the same bank."""

import hashlib
import json
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from typing import Literal

from .storage import BANK_VERSION, TABLES, BankError, BankLocation, Key, Reader, Record, TableName, Writer, open_storage

MAX_NAME_BYTES = 65_536
SCHEMA_KEYS: list[Key] = [("shared", b"config"), ("shared", b"layout"), ("shared", b"tensors")]
SETTINGS_KEY: Key = ("shared", b"settings")
POOLED_KEYS: list[Key] = [("shared", b"pooled/vector"), ("shared", b"pooled/head")]
Identity = tuple[int, ...]  # the checksums of a schema's parts
_KEYS_PER_PAGE = 1000
_RECORDS_PER_PAGE = 100


@dataclass
class BankSettings:
    format: int = BANK_VERSION
    max_revisions: int = 3
    last_revision: int = 0
    requires_key: bool = False
    shares_pooled: bool = False
    default_head: Literal["neutral", "pooled", "removed"] = "neutral"  # the origin of the schema's head

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()


class Snapshot:
    """The reads of one transaction."""

    def __init__(self, store: RecordStore, reader: Reader) -> None:
        self.store = store
        self.reader = reader
        self.identity = store.identity

    def read_records(self, keys: Sequence[Key]) -> dict[Key, Record]:
        records = self.reader.get_records(keys, without_data=SCHEMA_KEYS)
        identity = tuple(
            (records[key] if key in keys[:3] else records.pop(key)).checksum for key in SCHEMA_KEYS if key in records
        )
        if self.identity and identity != self.identity:
            schema = self.reader.get_records(SCHEMA_KEYS)
            self.identity = self.store.accept_schema([schema[key].data for key in SCHEMA_KEYS if key in schema])
        for (_, name), record in records.items():
            if not isinstance(record.data, bytes) or record != build_record(name, record.data, record.metadata):
                raise BankError(
                    f"{self.store.location} is damaged: the entry {decode_name(name)!r} fails its checksum."
                )
        return records

    def read_settings(self, records: Mapping[Key, Record] | None = None) -> BankSettings:
        """`records` may hold SETTINGS_KEY from an earlier query."""
        records = self.read_records([SETTINGS_KEY]) if records is None else records
        if SETTINGS_KEY not in records:  # formats 1 to 3 trained the pooled adapter and the head on all users' rows
            has_pooled = bool(self.reader.get_records([], without_data=POOLED_KEYS[:1]))
            return BankSettings(last_revision=1, default_head="pooled" if has_pooled else "neutral")
        if (fields := json.loads(records[SETTINGS_KEY].data))["format"] > BANK_VERSION:
            raise BankError(f"{self.store.location} has the newer bank format {fields['format']}. Upgrade peft_loraxs.")
        return BankSettings(**{key: x for key, x in fields.items() if key not in ("format", "has_legacy_entries")})

    def iter_keys(self, table: TableName, page_size: int = _RECORDS_PER_PAGE) -> Iterator[list[bytes]]:
        after = None
        while page := self.reader.list_keys(table, after, page_size):
            yield page
            after = page[-1]


class Transaction(Snapshot):
    """The reads and writes of one transaction. Changes to `settings` are written at its end."""

    def __init__(self, store: RecordStore, writer: Writer) -> None:
        super().__init__(store, writer)
        self.writer = writer
        self.settings = self.read_settings()

    def put_data(self, table: TableName, items: Mapping[bytes, bytes]) -> None:
        self.writer.put_records(table, [(name, build_record(name, data)) for name, data in items.items()])


class RecordStore:
    accept_schema: Callable[[list[bytes]], Identity]  # called if the stored schema has changed. It may raise.

    def __init__(self, location: BankLocation, read_only: bool) -> None:
        self.storage = open_storage(location, read_only)
        self.read_only = read_only
        self.location = self.storage.location
        self.is_closed = False
        self.identity: Identity = ()  # of the schema that the caller has read
        self._writing_threads: set[int] = set()

    def create_bank(self, schema_parts: Sequence[bytes], settings: BankSettings, record_bytes: int) -> None:
        names = [name for _, name in (*SCHEMA_KEYS, SETTINGS_KEY)]
        records = [
            (x, build_record(x, data)) for x, data in zip(names, (*schema_parts, settings.to_bytes()), strict=True)
        ]
        self.storage.create_bank(lambda writer: writer.put_records("shared", records), record_bytes)

    def read_schema(self) -> list[bytes]:
        """Return the schema's parts."""
        if not self.storage.has_bank():
            raise FileNotFoundError(f"There is not an adapter bank at {self.location}.")
        records = self.read_records(SCHEMA_KEYS)
        if len(records) < len(SCHEMA_KEYS):
            raise BankError(f"{self.location} is damaged: its config or SVD metadata is missing.")
        return [records[key].data for key in SCHEMA_KEYS]

    def run_read[T](self, job: Callable[[Snapshot], T], is_single_query: bool = False) -> T:
        self._check_open()
        return self.storage.run_read(lambda reader: job(Snapshot(self, reader)), is_single_query)

    def read_records(self, keys: Sequence[Key]) -> dict[Key, Record]:
        return self.run_read(lambda snapshot: snapshot.read_records(keys), is_single_query=True)

    def read_settings(self) -> BankSettings:
        return self.run_read(Snapshot.read_settings, is_single_query=True)

    def iter_keys(self, table: TableName) -> Iterator[bytes]:
        """One page at a time, so that no transaction stays open while the caller works."""
        page: list[bytes] = []

        def read_page(snapshot: Snapshot) -> list[bytes]:
            snapshot.read_records([])
            return snapshot.reader.list_keys(table, page[-1] if page else None, _KEYS_PER_PAGE)

        while page := self.run_read(read_page, is_single_query=True):
            yield from page

    @contextmanager
    def begin_write(self, wipe: bool = False) -> Iterator[Transaction]:
        self._check_open()
        if self.read_only:
            raise BankError(f"{self.location} was opened read-only. Nothing was changed.")
        if (thread := threading.get_ident()) in self._writing_threads:
            raise BankError(f"The items of a write to {self.location} may read that bank, but cannot write to it.")
        self._writing_threads.add(thread)
        try:
            with self.storage.begin_write(wipe) as writer:
                yield (transaction := Transaction(self, writer))
                transaction.put_data("shared", {SETTINGS_KEY[1]: transaction.settings.to_bytes()})
        finally:
            self._writing_threads.discard(thread)

    def copy_to(self, location: BankLocation, record_bytes: int) -> None:
        """Copy every record but those of files and jobs, as of one moment, into a new bank."""

        def copy_records(source: Snapshot, writer: Writer) -> None:
            for table in TABLES:
                for page in Snapshot(self, writer).iter_keys(table):  # left by an attempt that is being repeated
                    writer.delete_records(table, page)
                for page in source.iter_keys(table) if table != "jobs" else ():  # that one holds training text
                    records = source.reader.get_records([(table, name) for name in page])
                    writer.put_records(table, [(name, record) for (_, name), record in records.items()])
            settings = source.read_settings().to_bytes()
            writer.put_records("shared", [(SETTINGS_KEY[1], build_record(SETTINGS_KEY[1], settings))])

        with closing(open_storage(location)) as target:
            target.create_bank(lambda writer: self.run_read(lambda source: copy_records(source, writer)), record_bytes)

    def close(self) -> None:
        self.is_closed = True
        self.storage.close()

    def _check_open(self) -> None:
        if self.is_closed:
            raise BankError(f"The bank {self.location} is closed.")


def build_record(name: bytes, data: bytes, metadata: bytes = b"") -> Record:
    return Record(metadata, zlib.crc32(data, zlib.crc32(name + metadata)), data)


def hash_name(name: str) -> bytes:
    return hashlib.sha256(encode_name(name)).digest()


def encode_name(name: str) -> bytes:
    """Names are bytes, because neither database's text type can hold every Python string."""
    if not isinstance(name, str):
        raise TypeError(f"An adapter's name must be text, not {name!r}.")
    key = name.encode(errors="surrogatepass")
    if len(key) > MAX_NAME_BYTES:
        raise ValueError(f"An adapter's name may have {MAX_NAME_BYTES} bytes, and {name[:40]!r}... has {len(key)}.")
    return key


def decode_name(key: bytes) -> str:
    try:
        return key.decode(errors="surrogatepass")
    except UnicodeDecodeError:  # the key of a revision, in an error message
        return key.hex()
