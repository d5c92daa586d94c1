"""What unfinished runs of `train_bank` have done, so that each can resume, and none undoes a deletion.

A user's record is keyed by the hash of the name. It maps the digest of the user's rows in each run to a `Marker`.
"""

import json
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from itertools import batched
from typing import Literal

from . import revisions
from .records import RecordStore, Transaction, hash_name

_PAGE_SIZE = 500
State = Literal["pending", "failed", "done", "deleted"]  # "failed" includes a rejection by the gate


@dataclass
class Marker:
    run_id: str
    state: State = "pending"
    settings: str = ""  # the digest of the settings with which the user was done
    revision: int | None = None  # of the entry, after that


class RunProgress:
    """One run. `row_digests` has a digest for each of its users."""

    def __init__(self, row_digests: Mapping[str, str], settings_digest: str) -> None:
        self.row_digests = row_digests
        self.settings_digest = settings_digest
        self.run_id = uuid.uuid4().hex

    def find_resumed_users(self, store: RecordStore) -> dict[str, str]:
        """Return "done" or "deleted" for each user whom an unfinished run on the same rows need not train again."""
        states: dict[str, str] = {}
        for names in batched(self.row_digests, _PAGE_SIZE):
            records = store.read_records([("progress", hash_name(name)) for name in names])
            markers = {key: _parse_markers(record.data) for (_, key), record in records.items()}
            current = store.run_read(partial(revisions.read_revision_numbers, names=names))
            for name in names:
                marker = markers.get(hash_name(name), {}).get(self.row_digests[name], Marker(""))
                is_current = marker.settings == self.settings_digest and marker.revision == current.get(name)
                if marker.state == "deleted" or (marker.state == "done" and is_current):
                    states[name] = marker.state
        return states

    def record_start(self, store: RecordStore) -> None:
        for names in batched(self.row_digests, _PAGE_SIZE):
            with store.begin_write() as transaction, _edit_markers(transaction, map(hash_name, names)) as markers:
                for name in names:
                    markers[hash_name(name)].setdefault(self.row_digests[name], Marker(self.run_id))

    def find_deleted_users(self, transaction: Transaction, names: Collection[str]) -> set[str]:
        """A missing marker counts too, since a deletion could then have gone unrecorded."""
        with _edit_markers(transaction, map(hash_name, names)) as markers:
            run_markers = {name: markers[hash_name(name)].get(self.row_digests[name]) for name in names}
        return {name for name, marker in run_markers.items() if marker is None or marker.state == "deleted"}

    def record_outcomes(self, transaction: Transaction, names: Collection[str], written: Collection[str]) -> None:
        with _edit_markers(transaction, map(hash_name, names)) as markers:
            for name in names:
                run_id = markers[hash_name(name)][self.row_digests[name]].run_id
                state: State = "done" if name in written else "failed"
                markers[hash_name(name)][self.row_digests[name]] = Marker(
                    run_id, state, self.settings_digest, transaction.settings.last_revision
                )

    def record_completion(self, store: RecordStore) -> None:
        """Remove this run's markers, and those of other rows that no run is still training."""
        run_ids = set()
        for names in batched(self.row_digests, _PAGE_SIZE):
            with store.begin_write() as transaction, _edit_markers(transaction, map(hash_name, names)) as markers:
                for name in names:
                    for digest, marker in list(markers[hash_name(name)].items()):
                        if digest == self.row_digests[name] or marker.state in ("failed", "done"):
                            run_ids.add(markers[hash_name(name)].pop(digest).run_id)
        if run_ids - {self.run_id}:
            with store.begin_write(wipe=True) as transaction:
                _remove_finished_runs(transaction, run_ids)


def mark_deleted(transaction: Transaction, names: Iterable[str]) -> None:
    """A user who is in no unfinished run has no markers, and so leaves no record."""
    with _edit_markers(transaction, map(hash_name, names)) as markers:
        for user_markers in markers.values():
            user_markers.update({digest: Marker(marker.run_id, "deleted") for digest, marker in user_markers.items()})


def _remove_finished_runs(transaction: Transaction, run_ids: set[str]) -> None:
    """A run of which only deletions remain was resumed without those users' rows, and is finished."""
    for keys in transaction.iter_keys("progress"):
        for record in transaction.read_records([("progress", key) for key in keys]).values():
            run_ids -= {marker.run_id for marker in _parse_markers(record.data).values() if marker.state != "deleted"}
    for keys in transaction.iter_keys("progress"):
        with _edit_markers(transaction, keys) as markers:
            for key in keys:
                markers[key] = {digest: x for digest, x in markers[key].items() if x.run_id not in run_ids}


@contextmanager
def _edit_markers(transaction: Transaction, keys: Iterable[bytes]) -> Iterator[dict[bytes, dict[str, Marker]]]:
    markers: dict[bytes, dict[str, Marker]] = {key: {} for key in keys}
    records = transaction.read_records([("progress", key) for key in markers])
    markers.update({key: _parse_markers(record.data) for (_, key), record in records.items()})
    yield markers
    transaction.writer.delete_records("progress", [key for key, value in markers.items() if not value])
    transaction.put_data("progress", {key: json.dumps(x, default=asdict).encode() for key, x in markers.items() if x})


def _parse_markers(data: bytes) -> dict[str, Marker]:
    """Format 4 has one digest, which does not cover all settings, and so is ignored."""
    return {digest: Marker(**fields) for digest, fields in json.loads(data).items()} if data.startswith(b"{") else {}
