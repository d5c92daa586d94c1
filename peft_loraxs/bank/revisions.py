"""An entry's current revision and its earlier ones, as records. docs/format.md specifies them."""

import hashlib
import struct
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from .records import Snapshot, Transaction, build_record, decode_name, encode_name
from .storage import Key, Record

_HEADER = struct.Struct("<QII")  # the revision, its Unix time, and the length of its vector
_LEGACY_REVISION = 1


@dataclass(frozen=True)
class Revision:
    number: int
    time: datetime | None  # None for an entry from formats 1 to 3
    size_bytes: int  # of the vector and the head


class StoredEntry(NamedTuple):
    vector: bytes
    head: bytes | None = None  # empty for the bank's default head; in a write, None keeps the entry's current head
    revision: int = 0
    timestamp: int = 0
    earlier_revisions: tuple[int, ...] = ()  # newest first

    def describe_revision(self) -> Revision:
        written = datetime.fromtimestamp(self.timestamp, UTC) if self.timestamp else None
        return Revision(self.revision, written, len(self.vector) + len(self.head or b""))


def read_entries(snapshot: Snapshot, names: Collection[bytes]) -> dict[bytes, StoredEntry]:
    """Return the current revision of each name that exists, as of one moment.

    This is the one reader of the entries of formats 1 to 3, which have no metadata, and their head in its own table.
    """
    keys: list[Key] = [("adapters", name) for name in names]
    records = snapshot.read_records(keys)
    if not all(record.metadata for record in records.values()):
        records = snapshot.read_records([*keys, *(("heads", name) for name in names)])
    return {key[1]: _parse_record(records[key], records.get(("heads", key[1]))) for key in keys if key in records}


def read_revision_numbers(snapshot: Snapshot, names: Iterable[str]) -> dict[str, int]:
    entries = read_entries(snapshot, list(map(encode_name, names)))
    return {decode_name(name): entry.revision for name, entry in entries.items()}


def read_history(snapshot: Snapshot, name: bytes, revisions: Iterable[int]) -> list[StoredEntry]:
    keys: list[Key] = [("history", _get_history_key(name, revision)) for revision in revisions]
    records = snapshot.read_records(keys)
    return [_parse_record(records[key]) for key in keys if key in records]


def write_entries(
    transaction: Transaction, entries: Mapping[bytes, StoredEntry], current: Mapping[bytes, StoredEntry]
) -> None:
    """Write `entries` as the transaction's revision, and move `current` into the history."""
    settings = transaction.settings
    timestamp = int(time.time())
    records = []
    archived = []
    expired = list[bytes]()
    for name, entry in entries.items():
        head = entry.head
        earlier = tuple[int, ...]()
        if (previous := current.get(name)) is not None:
            head = previous.head if head is None else head
            earlier = previous.earlier_revisions
            if previous.revision != settings.last_revision and settings.max_revisions > 1:
                key = _get_history_key(name, previous.revision)
                earlier = (previous.revision, *earlier)
                archived.append((key, _serialize_entry(key, previous._replace(earlier_revisions=()))))
            expired += [_get_history_key(name, revision) for revision in earlier[settings.max_revisions - 1 :]]
        entry = StoredEntry(
            entry.vector, head, settings.last_revision, timestamp, earlier[: settings.max_revisions - 1]
        )
        records.append((name, _serialize_entry(name, entry)))
    transaction.writer.put_records("adapters", records)
    transaction.writer.put_records("history", archived)
    transaction.writer.delete_records("history", expired)
    transaction.writer.delete_records("heads", [name for name, entry in current.items() if not entry.timestamp])


def delete_entries(transaction: Transaction, names: Collection[bytes]) -> None:
    """Delete every revision. A damaged entry can be deleted too, so no checksum is verified."""
    records = transaction.reader.get_records([("adapters", name) for name in names])
    history = [
        _get_history_key(name, revision)
        for (_, name), record in records.items()
        for revision in _parse_record(record).earlier_revisions
    ]
    transaction.writer.delete_records("history", history)
    transaction.writer.delete_records("heads", names)
    transaction.writer.delete_records("adapters", names)


def rewrite_heads(transaction: Transaction, convert: Callable[[StoredEntry], bytes | None]) -> None:
    """Give every revision of every entry the head bytes that `convert` returns. Revision numbers do not change."""
    for names in transaction.iter_keys("adapters"):
        for name, current in read_entries(transaction, names).items():
            for entry in (current, *read_history(transaction, name, current.earlier_revisions)):
                key = name if entry is current else _get_history_key(name, entry.revision)
                record = _serialize_entry(key, entry._replace(head=convert(entry)))
                transaction.writer.put_records("adapters" if entry is current else "history", [(key, record)])
        transaction.writer.delete_records("heads", names)


def _get_history_key(name: bytes, revision: int) -> bytes:
    return hashlib.sha256(name).digest() + revision.to_bytes(8)


def _serialize_entry(key: bytes, entry: StoredEntry) -> Record:
    metadata = _HEADER.pack(entry.revision, entry.timestamp, len(entry.vector))
    if entry.earlier_revisions:
        metadata += struct.pack(f"<{len(entry.earlier_revisions)}Q", *entry.earlier_revisions)
    return build_record(key, entry.vector + entry.head if entry.head else entry.vector, metadata)


def _parse_record(record: Record, legacy_head: Record | None = None) -> StoredEntry:
    metadata, _, data = record
    if not metadata:
        return StoredEntry(data, legacy_head.data if legacy_head else b"", _LEGACY_REVISION)
    revision, timestamp, length = _HEADER.unpack_from(metadata)
    earlier = struct.unpack_from(f"<{(len(metadata) - _HEADER.size) // 8}Q", metadata, _HEADER.size)
    return StoredEntry(data[:length], data[length:], revision, timestamp, earlier)
