"""A mapping from names to adapter vectors."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Self

import torch
from peft import PeftModel
from torch import Tensor, nn

from ..checkpoint.vectors import AdapterVector
from ..config import LoraXSConfig
from ..files import read_loraxs_adapter, write_adapter_files
from ..mixed_batch.planning import BASE
from . import keys, progress, revisions
from .attachment import attach_bank
from .entries import EntryCodec, read_class_statistics, write_class_statistics
from .job_records import JobRecords
from .records import (
    POOLED_KEYS,
    SCHEMA_KEYS,
    BankSettings,
    Identity,
    RecordStore,
    Snapshot,
    Transaction,
    build_record,
    decode_name,
    encode_name,
)
from .revisions import Revision, StoredEntry
from .schema import DTYPES, BankSchema
from .storage import BankError, BankLocation

_PAGE_SIZE = 500
_PAGE_BYTES = 8 << 20
_MAX_REVISIONS = 1000
Items = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


class AdapterBank(MutableMapping[str, AdapterVector]):
    """Adapters that share a base model, a config and a basis. Every write is atomic, and durable on return.

    Make one with `create` or `open`, on a file or a `postgresql://` URL. Threads and processes may share it.
    """

    def __init__(self, location: BankLocation, read_only: bool = False) -> None:
        self.store = RecordStore(location, read_only)
        self.path = self.store.location
        self.private_location = self.path if isinstance(self.path, Path) else location  # with any password
        self._codecs: dict[Identity, EntryCodec] = {}
        self.store.accept_schema = self._accept_schema
        self._load_schema(self.store.read_schema())
        self.store.read_settings()  # rejects a newer bank format

    @classmethod
    def create(
        cls,
        path: BankLocation,
        model: nn.Module,
        dtype: torch.dtype | str = torch.float32,
        adapter_name: str = "default",
        max_revisions: int = 20,
    ) -> Self:
        """A new, empty bank for adapters like the model's. `dtype` may also be float16, bfloat16, "int8" or "int4"."""
        schema = BankSchema.from_model(model, adapter_name, dtype)
        settings = BankSettings()
        settings.max_revisions = _validate_max_revisions(max_revisions)
        store = RecordStore(path, read_only=False)
        try:
            store.create_bank(schema.to_parts(), settings, EntryCodec(schema).vector_bytes)
        finally:
            store.close()
        return cls(path)

    @classmethod
    def open(cls, path: BankLocation, read_only: bool = False) -> Self:
        return cls(path, read_only)

    def _load_schema(self, parts: list[bytes]) -> Identity:
        self.schema = BankSchema.from_parts(*parts)
        self.schema.build_config()  # rejects a newer adapter format
        self._codec = EntryCodec(self.schema)
        self.dtype = DTYPES[self.schema.dtype_name]
        self.vector_size = self._codec.size
        self.vector_bytes = self._codec.vector_bytes
        identity = tuple(build_record(name, data).checksum for (_, name), data in zip(SCHEMA_KEYS, parts, strict=True))
        self._codecs[identity] = self._codec
        self.store.identity = identity
        return identity

    def _accept_schema(self, parts: list[bytes]) -> Identity:
        """The only change that keeps the bank's meaning is that of `remove_pooled`, perhaps by another process."""
        if parts != list(self.schema.clear_head().to_parts()):
            raise BankError(f"{self.path} was replaced by a bank with another basis or config. Open it again.")
        return self._load_schema(parts)

    @property
    def config(self) -> LoraXSConfig:
        return self.schema.build_config()

    @property
    def settings(self) -> BankSettings:
        return self.store.read_settings()

    def attach[Model: nn.Module](self, model: Model) -> PeftModel | Model:
        """Let `adapter_names=` take this bank's names, and return the model. A bare base model is wrapped first."""
        return attach_bank(self.schema, self.get_many, model)

    # Reading

    def get_many(self, names: Iterable[str]) -> dict[str, AdapterVector]:
        """Return the vectors of those names that exist, all as of one moment."""
        return self.get_versioned(names)[0]

    def get_versioned(self, names: Iterable[str]) -> tuple[dict[str, AdapterVector], dict[str, int | None]]:
        """As `get_many`, with each name's revision for `update_unchanged`. That of an absent name is None."""
        names = list(names)
        entries, codec = self._read_entries(names)
        vectors = {name: codec.decode_entry(entry) for name, entry in entries.items()}
        return vectors, {name: entries[name].revision if name in entries else None for name in names}

    def find_absent_names(self, names: Iterable[str]) -> list[str]:
        absent = []
        for page in batched(map(encode_name, names), _PAGE_SIZE):
            absent += self.store.run_read(partial(_find_absent_names, names=page), is_single_query=True)
        return absent

    def labels(self, name: str) -> list[str] | None:
        """Return a classifier's class names, in the order of its logits."""
        return self[name].labels

    def _read_entries(self, names: Iterable[str]) -> tuple[dict[str, StoredEntry], EntryCodec]:
        encoded = {encode_name(name): name for name in names}

        def read_entries(snapshot: Snapshot) -> tuple[dict[str, StoredEntry], EntryCodec]:
            entries = revisions.read_entries(snapshot, encoded)
            return {encoded[key]: entry for key, entry in entries.items()}, self._codecs[snapshot.identity]

        return self.store.run_read(read_entries, is_single_query=True)

    # Writing

    def update(self, items: Items = (), /, **named: Tensor) -> None:  # type: ignore[override]
        """Write a mapping, another bank, or an iterable of pairs, in one transaction. They are streamed."""
        source = items if isinstance(items, AdapterBank) else None
        if source is not None:
            self.schema.check_same_kind(source.schema)
        with self.store.begin_write() as transaction:
            if source is not None:
                self._write_entries(transaction, self._convert_entries(transaction, source))
            pairs = () if source is not None else items.items() if isinstance(items, Mapping) else items
            self._write_entries(transaction, self._encode_items(transaction, chain(pairs, named.items())))

    def update_unchanged(self, vectors: Mapping[str, Tensor], versions: dict[str, int | None]) -> list[str]:
        """Write those entries that still have the given version, and return the names of the others.

        `versions` is updated for those written.
        """
        with self.store.begin_write() as transaction:
            conflicts = self.write_unchanged(transaction, vectors, versions)
        versions.update(dict.fromkeys(vectors.keys() - conflicts, transaction.settings.last_revision))
        return conflicts

    def write_unchanged(
        self, transaction: Transaction, vectors: Mapping[str, Tensor], versions: Mapping[str, int | None]
    ) -> list[str]:
        """`update_unchanged` within the caller's transaction."""
        current = revisions.read_revision_numbers(transaction, vectors)
        unchanged = {name: vector for name, vector in vectors.items() if current.get(name) == versions[name]}
        self._write_entries(transaction, self._encode_items(transaction, unchanged.items()))
        return [name for name in vectors if name not in unchanged]

    def delete_many(self, names: Iterable[str]) -> None:
        """Delete these names with their revisions, keys, files and jobs. An unknown name raises, and deletes none."""
        if isinstance(names, str):
            raise TypeError(f"delete_many takes a list of names, not the one name {names!r}.")
        requested = list(dict.fromkeys(map(encode_name, names)))
        with self.store.begin_write(wipe=True) as transaction:
            for page in batched(requested, _PAGE_SIZE):
                had_jobs = JobRecords(transaction).erase_users(list(map(decode_name, page)))
                _require_entries(transaction, [name for name in page if decode_name(name) not in had_jobs])
                revisions.delete_entries(transaction, page)
                keys.revoke_keys_of(transaction, page)
                progress.mark_deleted(transaction, list(map(decode_name, page)))

    def check_vector(self, vector: Tensor) -> None:
        """Raise `ValueError` if the bank could not store it."""
        self._codec.encode_entry(vector)

    def check_writable(self) -> None:
        with self.store.begin_write():
            pass

    def _encode_items(
        self, transaction: Transaction, items: Iterable[tuple[str, Tensor]]
    ) -> Iterator[tuple[bytes, StoredEntry]]:
        """Each vector is encoded before the next is requested, since the caller may reuse its memory."""
        for name, vector in items:
            key = check_name(name)
            previous = revisions.read_entries(transaction, [key]) if self._codec.bits else {}
            try:
                entry = self._codec.encode_entry(vector, previous.get(key))
            except ValueError as error:
                raise ValueError(f"Cannot store {name!r}: {error}") from None
            yield key, entry

    def _convert_entries(self, transaction: Transaction, source: AdapterBank) -> Iterator[tuple[bytes, StoredEntry]]:
        """Between banks of one dtype the vector's bytes are copied, so an 8-bit entry is not rounded to 4 bits."""
        for page in batched(source, _PAGE_SIZE // 2):
            entries, codec = source._read_entries(page)
            for name, original in entries.items():
                ((key, entry),) = self._encode_items(transaction, [(name, codec.decode_entry(original))])
                yield key, entry._replace(vector=original.vector) if source.dtype == self.dtype else entry

    def _write_entries(self, transaction: Transaction, entries: Iterable[tuple[bytes, StoredEntry]]) -> None:
        settings = transaction.settings
        page_size = max(1, min(_PAGE_SIZE, _PAGE_BYTES // self.vector_bytes))
        needs_head = bool(self.schema.shared.others) and not _has_default_head(settings)
        revision = settings.last_revision + 1
        for page in map(dict, batched(entries, page_size)):
            settings.last_revision = revision
            current = revisions.read_entries(transaction, page)
            if needs_head and (names := [x for x, entry in page.items() if entry.head is None and x not in current]):
                raise ValueError(
                    f"Cannot store {decode_name(names[0])!r}: the vector has no head, and the bank's default head was "
                    "trained on all users' rows. Store a vector from get_adapter_vector, or call share_pooled()."
                )
            revisions.write_entries(transaction, page, current)

    # Revisions

    def list_revisions(self, name: str) -> list[Revision]:
        """Return the stored revisions of an entry, oldest first. The last is the current one."""
        entries = self.store.run_read(lambda snapshot: self._read_revisions(snapshot, name))
        return revisions.describe_revisions(entries)[::-1]

    def get_revision(self, name: str, revision: int) -> AdapterVector:
        def read_revision(snapshot: Snapshot) -> AdapterVector:
            entry = _select_revision(self._read_revisions(snapshot, name), name, revision)
            return self._codecs[snapshot.identity].decode_entry(entry)

        return self.store.run_read(read_revision)

    def restore_revision(self, name: str, revision: int | None = None) -> int:
        """Write a revision again, exactly, and return its new number.

        The default is the parent of the current content, so a second call goes further back.
        """
        with self.store.begin_write() as transaction:
            entry = _select_revision(self._read_revisions(transaction, name), name, revision)
            self._write_entries(transaction, [(encode_name(name), entry._replace(parent=entry.parent or 0))])
        return transaction.settings.last_revision

    def set_max_revisions(self, count: int) -> None:
        """An entry drops the revisions beyond a lower limit at its next write."""
        with self.store.begin_write() as transaction:
            transaction.settings.max_revisions = _validate_max_revisions(count)

    def _read_revisions(self, snapshot: Snapshot, name: str) -> list[StoredEntry]:
        """Newest first."""
        if (current := revisions.read_entries(snapshot, [key := encode_name(name)]).get(key)) is None:
            raise KeyError(name)
        return [current, *revisions.read_history(snapshot, key, current)]

    # The pooled adapter

    @property
    def pooled(self) -> AdapterVector | None:
        """The adapter that new users start from. It has no name, so it is never served."""
        records = self.store.read_records(POOLED_KEYS)
        if not records:
            return None
        vector, head = (records[key].data for key in POOLED_KEYS)
        return self._codec.decode_entry(StoredEntry(vector, head))

    @pooled.setter
    def pooled(self, vector: Tensor) -> None:
        entry = self._codec.encode_entry(vector)
        with self.store.begin_write() as transaction:
            transaction.put_data("shared", {POOLED_KEYS[0][1]: entry.vector, POOLED_KEYS[1][1]: entry.head or b""})
            if not entry.head and self.schema.shared.others and transaction.settings.default_head == "removed":
                raise ValueError("The bank has no default head, so the pooled vector must have its own.")
            if not entry.head and self.schema.shared.others:  # `remove_pooled` must then erase that head too
                transaction.settings.default_head = "pooled"
            transaction.settings.shares_pooled = True

    @property
    def has_default_head(self) -> bool:
        """False if the bank's head must not start a new user."""
        return _has_default_head(self.settings)

    def share_pooled(self) -> None:
        """Let new users start from the pooled adapter of a bank of formats 1 to 3, which holds all users' data."""
        with self.store.begin_write() as transaction:
            if not transaction.read_records(POOLED_KEYS):
                raise ValueError(f"{self.path} has no pooled adapter.")
            transaction.settings.shares_pooled = True

    def remove_pooled(self) -> None:
        """Erase the pooled adapter, and a default head that was trained with it. Every entry keeps its meaning."""
        with self.store.begin_write(wipe=True) as transaction:
            transaction.writer.delete_records("shared", [name for _, name in POOLED_KEYS])
            transaction.settings.shares_pooled = False
            if transaction.settings.default_head == "pooled" and self.schema.shared.others:
                codec = EntryCodec(schema := self.schema.clear_head())

                def convert_head(entry: StoredEntry) -> bytes | None:
                    return (head := self._codec.decode_head(entry)) and codec.encode_head(head, is_exact=True)

                revisions.rewrite_heads(transaction, convert_head)
                transaction.put_data("shared", dict(zip((x for _, x in SCHEMA_KEYS), schema.to_parts(), strict=True)))
                transaction.settings.default_head = "removed"
        self._load_schema(self.store.read_schema())

    # Keys

    def create_key(self, name: str, can_train: bool = False) -> str:
        """Return a new API key that opens only `name`, and with `can_train` its jobs. It cannot be read again."""
        with self.store.begin_write() as transaction:
            _require_entries(transaction, [encode_name(name)])
            return keys.create_key(transaction, encode_name(name), can_train)

    def list_keys(self, name: str | None = None) -> list[keys.KeyInfo]:
        return self.store.run_read(partial(keys.list_keys, name=None if name is None else encode_name(name)))

    def revoke_key(self, key_id: str, name: str | None = None) -> None:
        """With `name`, a key of another name is a `KeyError`."""
        with self.store.begin_write() as transaction:
            keys.revoke_key(transaction, key_id, name)

    def copy_keys(self, other: AdapterBank) -> int:
        """Give `other` the keys of the names that both banks have, and return their number."""
        with other.store.begin_write() as transaction:
            transaction.settings.requires_key |= self.settings.requires_key
            count = 0
            for page in batched(self.store.iter_keys("key_owners"), _PAGE_SIZE):
                names = revisions.read_entries(transaction, page).keys()
                records = self.store.run_read(partial(keys.read_keys_of, names=names))
                keys.add_keys(transaction, records)
                count += len(records)
        return count

    def check_key(self, key: str) -> keys.KeyAccess:
        return self.check_keys([key])[key]

    def check_keys(self, api_keys: Collection[str]) -> dict[str, keys.KeyAccess]:
        return self.store.run_read(lambda snapshot: keys.check_keys(snapshot, api_keys), is_single_query=True)

    # The state of `train_bank`

    def get_annotation(self, key: str) -> str | None:
        records = self.store.read_records([("shared", f"note/{key}".encode())])
        return next((record.data.decode() for record in records.values()), None)

    def set_annotation(self, key: str, text: str) -> None:
        with self.store.begin_write() as transaction:
            transaction.put_data("shared", {f"note/{key}".encode(): text.encode()})

    # Files

    def export_adapter(self, name: str, directory: str | os.PathLike[str]) -> None:
        """Write one adapter as an ordinary PEFT directory."""
        config, saved = self.schema.build_adapter(vector := self[name])
        write_adapter_files(Path(directory), config, saved.to_file())
        write_class_statistics(Path(directory).expanduser(), vector.head)

    def import_adapter(self, name: str, directory: str | os.PathLike[str]) -> None:
        """Store an ordinary PEFT directory, if its layers and basis are the bank's."""
        self[name] = self.read_adapter(directory)

    def read_adapter(self, directory: str | os.PathLike[str]) -> AdapterVector:
        return read_class_statistics(Path(directory), self.schema.build_vector(*read_loraxs_adapter(directory)))

    def backup(self, path: BankLocation) -> None:
        """Copy the bank, with its revisions and keys, to a new file or URL, as of one moment. Writers may continue."""
        self.store.copy_to(path, self.vector_bytes)

    def close(self) -> None:
        self.store.close()

    def __getitem__(self, name: str) -> AdapterVector:
        return self.get_many([name])[name]

    def __setitem__(self, name: str, vector: Tensor) -> None:
        self.update([(name, vector)])

    def __delitem__(self, name: str) -> None:
        self.delete_many([name])

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self._read_entries([name])[0])

    def __iter__(self) -> Iterator[str]:
        return map(decode_name, self.store.iter_keys("adapters"))

    def __len__(self) -> int:
        return self.store.run_read(lambda snapshot: snapshot.reader.count_records("adapters"), is_single_query=True)

    def clear(self) -> None:
        self.delete_many(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[BankLocation, bool]]:
        return self.open, (self.private_location, self.store.read_only)

    def __repr__(self) -> str:
        return f"AdapterBank({str(self.path)!r}, vector_size={self.vector_size}, dtype={self.dtype})"


def check_name(name: str) -> bytes:
    """Return the encoded name, if a bank can store it."""
    if name == BASE:
        raise ValueError(f"{BASE!r} cannot name an adapter: in adapter_names it means the base model.")
    return encode_name(name)


def _has_default_head(settings: BankSettings) -> bool:
    return settings.default_head == "neutral" or (settings.default_head == "pooled" and settings.shares_pooled)


def _find_absent_names(snapshot: Snapshot, names: Collection[bytes]) -> list[str]:
    records = snapshot.reader.get_records([], without_data=[("adapters", name) for name in names])
    return [decode_name(name) for name in names if ("adapters", name) not in records]


def _require_entries(transaction: Transaction, names: Collection[bytes]) -> None:
    if missing := _find_absent_names(transaction, names):
        raise KeyError(missing[0])


def _select_revision(entries: list[StoredEntry], name: str, revision: int | None) -> StoredEntry:
    number = entries[0].parent if revision is None else revision
    if not (matches := [entry for entry in entries if entry.revision == number]):
        missing = f"revision {number}" if revision is not None else "earlier revision of its current content"
        raise ValueError(f"{name!r} has no {missing}, only {[entry.revision for entry in reversed(entries)]}.")
    return matches[0]


def _validate_max_revisions(max_revisions: int) -> int:
    if type(max_revisions) is not int or not 1 <= max_revisions <= _MAX_REVISIONS:
        raise ValueError(f"max_revisions must be an integer from 1 to {_MAX_REVISIONS}, not {max_revisions!r}.")
    return max_revisions
