"""API keys. Each opens one name of a bank, which stores only its hash."""

import hashlib
import hmac
import json
import re
import secrets
import time
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from .records import SETTINGS_KEY, Snapshot, Transaction, decode_name, encode_name
from .storage import Key

_KEY_PATTERN = re.compile(r"lxs_([0-9a-f]{16})_[0-9a-f]{64}")


@dataclass(frozen=True)
class KeyInfo:
    key_id: str
    name: str
    created: datetime
    can_train: bool

    def to_dict(self) -> dict[str, object]:
        return asdict(self) | {"created": self.created.isoformat()}


class KeyAccess(NamedTuple):
    is_key_required: bool  # true from the bank's first key on, even if all are revoked
    name: str | None  # the name that the key opens, or None if it is not valid
    key_id: str | None = None
    can_train: bool = False


def create_key(transaction: Transaction, name: bytes, can_train: bool) -> str:
    key_id = secrets.token_hex(8)
    key = f"lxs_{key_id}_{secrets.token_hex(32)}"
    fields = {"name": decode_name(name), "sha256": _hash_key(key), "created": int(time.time()), "can_train": can_train}
    add_keys(transaction, {key_id.encode(): json.dumps(fields).encode()})
    return key


def add_keys(transaction: Transaction, records: Mapping[bytes, bytes]) -> None:
    """`records` has the data of each key, by its id."""
    transaction.put_data("keys", records)
    for key_id, data in records.items():
        name = encode_name(json.loads(data)["name"])
        transaction.put_data("key_owners", {name: b" ".join(sorted({*_read_key_ids(transaction, [name]), key_id}))})
        transaction.settings.requires_key = True


def read_keys_of(snapshot: Snapshot, names: Collection[bytes]) -> dict[bytes, bytes]:
    records = snapshot.read_records([("keys", key_id) for key_id in _read_key_ids(snapshot, names)])
    return {key_id: record.data for (_, key_id), record in records.items()}


def list_keys(snapshot: Snapshot, name: bytes | None) -> list[KeyInfo]:
    keys = []
    for page in snapshot.iter_keys("keys") if name is None else [_read_key_ids(snapshot, [name])]:
        for (_, key_id), record in snapshot.read_records([("keys", key_id) for key_id in page]).items():
            fields = json.loads(record.data)
            created = datetime.fromtimestamp(fields["created"], UTC)
            keys.append(KeyInfo(key_id.decode(), fields["name"], created, fields.get("can_train", False)))
    return sorted(keys, key=lambda key: (key.name, key.created))


def revoke_key(transaction: Transaction, key_id: str, owner: str | None) -> None:
    key: Key = ("keys", encode_name(key_id))
    record = transaction.read_records([key]).get(key)
    if record is None or owner not in (None, json.loads(record.data)["name"]):
        raise KeyError(key_id)
    name = encode_name(json.loads(record.data)["name"])
    transaction.put_data("key_owners", {name: b" ".join(x for x in _read_key_ids(transaction, [name]) if x != key[1])})
    transaction.writer.delete_records("keys", [key[1]])


def revoke_keys_of(transaction: Transaction, names: Collection[bytes]) -> None:
    transaction.writer.delete_records("keys", _read_key_ids(transaction, names))
    transaction.writer.delete_records("key_owners", names)


def check_keys(snapshot: Snapshot, keys: Collection[str]) -> dict[str, KeyAccess]:
    key_ids = {key: match[1] for key in keys if (match := _KEY_PATTERN.fullmatch(key))}
    records = snapshot.read_records([SETTINGS_KEY, *(("keys", key_id.encode()) for key_id in key_ids.values())])
    is_required = snapshot.read_settings(records).requires_key
    results = dict.fromkeys(keys, KeyAccess(is_required, None))
    for key, key_id in key_ids.items():
        record = records.get(("keys", key_id.encode()))
        if record is not None and hmac.compare_digest((fields := json.loads(record.data))["sha256"], _hash_key(key)):
            results[key] = KeyAccess(is_required, fields["name"], key_id, fields.get("can_train", False))
    return results


def _read_key_ids(snapshot: Snapshot, names: Collection[bytes]) -> list[bytes]:
    records = snapshot.read_records([("key_owners", name) for name in names])
    return [key_id for record in records.values() for key_id in record.data.split()]


def _hash_key(key: str) -> str:
    """A key has 256 random bits, so it needs neither a salt nor a slow hash."""
    return hashlib.sha256(key.encode()).hexdigest()
