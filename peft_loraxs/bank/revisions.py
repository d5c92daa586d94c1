"""An entry's current revision and its earlier ones, as records. docs/format.md specifies them."""

import hashlib
import struct
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from .records import Snapshot, Transaction, build_record, decode_name, encode_name
from .storage import Key, Record

_HEADER = struct.Struct("<QII")  # the revision, its Unix time, and the length of its vector
_PARENT = struct.Struct("<Qx")  # the odd length tells this metadata from that of format 4
_EARLIER = struct.Struct("<Q16s")  # a revision, and the digest of its vector
_INLINE = bytes(16)  # as a digest: format 4 has the vector in the revision's own record
_LEGACY_REVISION = 1


@dataclass(frozen=True)
class Revision:
    number: int
    time: datetime | None  # None for an entry from formats 1 to 3
    size_bytes: int  # of the head, and of the vector unless a later revision has the same
    parent: int | None  # the revision whose content this one's was made from

    def to_dict(self) -> dict[str, object]:
        written = self.time and self.time.isoformat()
        return {"revision": self.number, "time": written, "bytes": self.size_bytes, "parent": self.parent}


class EarlierRevision(NamedTuple):
    number: int
    digest: bytes


class StoredEntry(NamedTuple):
    vector: bytes  # empty if it is zero
    head: bytes | None = None  # empty for the bank's default head; in a write, None keeps the entry's current head
    revision: int = 0
    timestamp: int = 0
    earlier_revisions: tuple[EarlierRevision, ...] = ()  # newest first
    parent: int | None = None  # 0 if it has none. None means the revision before it.


def describe_revisions(entries: Sequence[StoredEntry]) -> list[Revision]:
    """`entries` and the result are newest first."""
    revisions = []
    counted = set()
    for entry in entries:
        written = datetime.fromtimestamp(entry.timestamp, UTC) if entry.timestamp else None
        size = len(entry.head or b"") + (0 if entry.vector in counted else len(entry.vector))
        counted.add(entry.vector)
        revisions.append(Revision(entry.revision, written, size, entry.parent or None))
    return revisions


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


def read_history(snapshot: Snapshot, name: bytes, current: StoredEntry) -> list[StoredEntry]:
    """Return the earlier revisions, newest first."""
    records = snapshot.read_records([("history", key) for key in _list_history_keys(name, current)])
    data = {key: record for (_, key), record in records.items()}
    vectors = {_hash_vector(vector): vector for vector in (b"", current.vector)}
    entries = []
    for index, (number, digest) in enumerate(current.earlier_revisions):
        if (record := data.get(_get_history_key(name, number))) is None:
            continue
        entry = _parse_record(record)
        if entry.parent is None and (older := current.earlier_revisions[index + 1 :]):
            entry = entry._replace(parent=older[0].number)
        if digest != _INLINE:
            entry = entry._replace(vector=vectors[digest] if digest in vectors else data[_hash(name) + digest].data)
        entries.append(entry)
    return entries


def write_entries(
    transaction: Transaction, entries: Mapping[bytes, StoredEntry], current: Mapping[bytes, StoredEntry]
) -> None:
    """Write `entries` as the transaction's revision, and move `current` into the history."""
    settings = transaction.settings
    timestamp = int(time.time())
    records = []
    archived: dict[bytes, Record] = {}
    expired = list[bytes]()
    for name, entry in entries.items():
        entry = entry._replace(revision=settings.last_revision, timestamp=timestamp, earlier_revisions=())
        if (previous := current.get(name)) is not None:
            entry = _link_revision(entry, previous, settings.max_revisions)
            retained = _list_history_keys(name, entry)
            archived |= {key: x for key, x in _build_history_records(name, previous).items() if key in retained}
            expired += _list_history_keys(name, previous) - retained
        records.append((name, _serialize_entry(name, entry)))
    transaction.writer.put_records("adapters", records)
    transaction.writer.put_records("history", list(archived.items()))
    transaction.writer.delete_records("history", expired)
    transaction.writer.delete_records("heads", [name for name, entry in current.items() if not entry.timestamp])


def _link_revision(entry: StoredEntry, previous: StoredEntry, max_revisions: int) -> StoredEntry:
    """A restored revision has its parent already. A second write in one transaction replaces the first."""
    earlier = previous.earlier_revisions
    parent = previous.parent
    if previous.revision != entry.revision:
        earlier = (EarlierRevision(previous.revision, _hash_vector(previous.vector)), *earlier)
        parent = previous.revision
    return entry._replace(
        head=previous.head if entry.head is None else entry.head,
        earlier_revisions=earlier[: max_revisions - 1],
        parent=parent if entry.parent is None else entry.parent,
    )


def _build_history_records(name: bytes, entry: StoredEntry) -> dict[bytes, Record]:
    """The vector has a record of its own, which all of this name's revisions with that vector share."""
    key = _get_history_key(name, entry.revision)
    vector_key = _hash(name) + _hash_vector(entry.vector)
    revision = _serialize_entry(key, entry._replace(vector=b"", earlier_revisions=()))
    return {key: revision, vector_key: build_record(vector_key, entry.vector)}


def _list_history_keys(name: bytes, current: StoredEntry) -> set[bytes]:
    """A vector needs no record if it is zero, or if the current revision has it."""
    digests = {x.digest for x in current.earlier_revisions} - {_INLINE, _hash_vector(b""), _hash_vector(current.vector)}
    return {_get_history_key(name, x.number) for x in current.earlier_revisions} | {_hash(name) + x for x in digests}


def delete_entries(transaction: Transaction, names: Collection[bytes]) -> None:
    """Delete every revision. A damaged entry can be deleted too, so no checksum is verified."""
    records = transaction.reader.get_records([("adapters", name) for name in names])
    history = [key for (_, name), record in records.items() for key in _list_history_keys(name, _parse_record(record))]
    transaction.writer.delete_records("history", history)
    transaction.writer.delete_records("heads", names)
    transaction.writer.delete_records("adapters", names)


def rewrite_heads(transaction: Transaction, convert: Callable[[StoredEntry], bytes | None]) -> None:
    """Give every revision of every entry the head bytes that `convert` returns. Revision numbers do not change."""
    for names in transaction.iter_keys("adapters"):
        for name, current in read_entries(transaction, names).items():
            record = _serialize_entry(name, current._replace(head=convert(current)))
            transaction.writer.put_records("adapters", [(name, record)])
            digests = dict(current.earlier_revisions)
            for entry in read_history(transaction, name, current):
                key = _get_history_key(name, entry.revision)
                vector = entry.vector if digests[entry.revision] == _INLINE else b""
                record = _serialize_entry(key, entry._replace(vector=vector, head=convert(entry)))
                transaction.writer.put_records("history", [(key, record)])
        transaction.writer.delete_records("heads", names)


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _hash_vector(vector: bytes) -> bytes:
    return _hash(vector)[: len(_INLINE)]


def _get_history_key(name: bytes, revision: int) -> bytes:
    return _hash(name) + revision.to_bytes(8)


def _serialize_entry(key: bytes, entry: StoredEntry) -> Record:
    metadata = _HEADER.pack(entry.revision, entry.timestamp, len(entry.vector)) + _PARENT.pack(entry.parent or 0)
    metadata += b"".join(_EARLIER.pack(*earlier) for earlier in entry.earlier_revisions)
    return build_record(key, entry.vector + entry.head if entry.head else entry.vector, metadata)


def _parse_record(record: Record, legacy_head: Record | None = None) -> StoredEntry:
    metadata, _, data = record
    if not metadata:
        return StoredEntry(data, legacy_head.data if legacy_head else b"", _LEGACY_REVISION, parent=0)
    revision, timestamp, length = _HEADER.unpack_from(metadata)
    links = metadata[_HEADER.size :]
    if len(links) % 2:
        (parent,) = _PARENT.unpack_from(links)
        earlier = tuple(map(EarlierRevision._make, _EARLIER.iter_unpack(links[_PARENT.size :])))
    else:
        earlier = tuple(EarlierRevision(number, _INLINE) for (number,) in struct.iter_unpack("<Q", links))
        parent = earlier[0].number if earlier else None
    return StoredEntry(data[:length], data[length:], revision, timestamp, earlier, parent)
