"""`JobQueue`: uploads files, and creates, reads and cancels jobs, as the operator or as one customer."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import islice, takewhile
from pathlib import PurePath
from typing import NamedTuple, cast

from ..bank import AdapterBank
from ..bank.bank import check_name
from ..bank.job_records import File, Job, JobRecords, Totals, User
from ..bank.keys import KeyAccess, check_keys
from ..bank.records import Snapshot
from ..bank.revisions import read_revision_numbers
from ..data.rows import hash_values
from .options import JobOptions

MAX_FILE_BYTES = 32 << 20
MAX_INLINE_ROWS = 1000
MAX_WORK_BYTES = 100 << 20  # a job's training rows, times its epochs
MAX_USER_BYTES = 256 << 20  # of files, and of the rows of unfinished jobs
MAX_UNBOUND_BYTES = 4 << 30  # of the operator's files that no job has used
MAX_USER_FILES = 2000
MAX_UNFINISHED_JOBS = 2000
MAX_FILE_SECONDS = 30 * 24 * 3600
DEFAULT_FILE_SECONDS = 7 * 24 * 3600
_RETRY_SECONDS = 3600
_EXPIRIES_PER_CALL = 100


class AccessError(PermissionError):
    """The key is not valid, or may not train."""


class NotFoundError(LookupError):
    """What belongs to another user looks the same as what does not exist."""


class LimitError(ValueError):
    """The user has too many files or unfinished jobs."""


class Delivery(NamedTuple):
    """What tells a client's automatic retry from a deliberate repeat."""

    is_retry: bool = False
    idempotency_key: str | None = None
    arrival_time: float | None = None


class JobQueue:
    """With a customer's `key`, it reaches only that name's jobs, and the files that this key uploaded."""

    def __init__(self, bank: AdapterBank, key: str | None = None, base_name: str | None = None) -> None:
        self.bank = bank
        self.key = key
        self.base_name = base_name or bank.config.base_model_name_or_path

    # Files

    def create_file(self, filename: str, content: bytes, lifetime_seconds: int = DEFAULT_FILE_SECONDS) -> File:
        """`filename` is never opened. Its suffix tells CSV, TSV and plain text from JSON."""
        if not 0 < len(content) <= MAX_FILE_BYTES:
            raise ValueError(f"A file may have 1 to {MAX_FILE_BYTES:,} bytes, and this has {len(content):,}.")
        if not 0 < lifetime_seconds <= MAX_FILE_SECONDS:
            raise ValueError(f"A file may expire after 1 to {MAX_FILE_SECONDS:,} seconds, not {lifetime_seconds}.")
        with self._begin_write() as (records, caller):
            now = int(time.time())
            file_id = records.create_id("file")
            file = File(file_id, filename[-255:], len(content), now, now + lifetime_seconds, caller.name, caller.key_id)
            _add_storage(records, file.name, file.id, file.size)
            records.write_value(file, file.id)
            records.write_rows(file.id, content)
            records.schedule_expiry(file.id, file.expires_at)
        return file

    def get_file(self, file_id: str) -> File:
        return self._run_read(lambda records, caller: _require_value(records, caller, File, file_id))

    def read_file(self, file_id: str) -> bytes:
        return self._run_read(lambda records, caller: _read_rows(records, caller, file_id)[1])

    def list_files(self, after: str = "", limit: int = 100) -> list[File]:
        """Newest first."""
        return self._run_read(lambda records, caller: _list_values(records, caller, File, after, limit))

    def delete_file(self, file_id: str) -> None:
        """An unfinished job keeps its own copy of the rows."""
        with self._begin_write() as (records, caller):
            records.erase_file(_require_value(records, caller, File, file_id))

    # Jobs

    def create_job(
        self,
        model: str,
        training_file: str | None = None,
        training_rows: Sequence[Mapping[str, object]] | None = None,
        validation_file: str | None = None,
        suffix: str | None = None,
        options: JobOptions = JobOptions(),  # noqa: B008 (it is frozen)
        metadata: Mapping[str, str] | None = None,
        delivery: Delivery = Delivery(),  # noqa: B008
    ) -> Job:
        """Queue an update of the entry `model`. With the base model's id as `model`, it creates the entry `suffix`."""
        name = self._resolve_name(model, suffix)
        if bool(training_file) == (training_rows is not None):
            raise ValueError("Pass either `training_file` or `training_rows`.")
        if training_rows is not None and not 0 < len(training_rows) <= MAX_INLINE_ROWS:
            raise ValueError(f"`training_rows` may have 1 to {MAX_INLINE_ROWS:,} rows. Upload more as a file.")
        request_fields = {
            "training_file": training_file or "",
            "validation_file": validation_file,
            "metadata": metadata,
        }
        values = {key: value for key, value in asdict(options).items() if value is not None}
        with self._begin_write() as (records, caller):
            if caller.name is not None and model != caller.name:
                raise NotFoundError("The model does not exist.")
            if caller.name is not None and suffix:
                raise AccessError("A customer's key cannot create an entry.")
            user = records.read_user(name)
            digest = hash_values(
                [caller.key_id, delivery.idempotency_key, model, request_fields, training_rows, values]
            )
            if original := _find_original_job(records, user, digest, delivery):
                return original
            _check_target(records, user, name, is_signup=model == self.base_name)
            job = Job(records.create_id("ftjob"), name, model, time.time(), values, request_fields=request_fields)
            job.is_from_retry = delivery.is_retry
            _copy_rows(records, caller, job, training_rows)
            user = records.read_user(name)
            if not user.unfinished:
                records.start_turn(job)
            user.unfinished[job.id] = digest
            records.write_user(name, user)
            records.update_totals(unfinished=1)
            records.save_job(job, "The job is queued.")
        return job

    def get_job(self, job_id: str) -> Job:
        return self._run_read(lambda records, caller: _require_value(records, caller, Job, job_id))

    def list_jobs(self, after: str = "", limit: int = 20) -> list[Job]:
        """Newest first."""
        return self._run_read(lambda records, caller: _list_values(records, caller, Job, after, limit))

    def cancel_job(self, job_id: str) -> Job:
        """A running job changes nothing from then on."""
        with self._begin_write() as (records, caller):
            job = _require_value(records, caller, Job, job_id)
            if job.status in ("succeeded", "failed"):
                raise ValueError(f"The job has {job.status} already.")
            if job.status != "cancelled":
                records.finish_job(job, "cancelled", "The job was cancelled.")
        return job

    def _resolve_name(self, model: str, suffix: str | None) -> str:
        if model != self.base_name and suffix not in (None, model):
            raise ValueError("`suffix` names a new entry, so `model` must be the base model's id.")
        if model == self.base_name and (not suffix or suffix == model):
            raise ValueError("To create an entry, name it in `suffix`, which cannot be the base model's id.")
        check_name(suffix or model)
        return suffix or model

    def _authorize_caller(self, snapshot: Snapshot) -> KeyAccess:
        """In each transaction, since the name may have been deleted and given to another user meanwhile."""
        if self.key is None:
            return KeyAccess(is_key_required=True, name=None)
        if not (caller := check_keys(snapshot, [self.key])[self.key]).can_train:
            raise AccessError("This key may not train. `loraxs bank key create --can_train` makes one that may.")
        return caller

    def _run_read[Result](self, read: Callable[[JobRecords, KeyAccess], Result]) -> Result:
        return self.bank.store.run_read(lambda snapshot: read(JobRecords(snapshot), self._authorize_caller(snapshot)))

    @contextmanager
    def _begin_write(self) -> Iterator[tuple[JobRecords, KeyAccess]]:
        with self.bank.store.begin_write() as transaction:
            yield JobRecords(transaction), self._authorize_caller(transaction)


def read_totals(bank: AdapterBank) -> Totals:
    return bank.store.run_read(lambda snapshot: JobRecords(snapshot).read_value(Totals) or Totals())


def erase_expired_records(bank: AdapterBank) -> None:
    def list_expired(snapshot: Snapshot) -> list[str]:
        keys = islice(JobRecords(snapshot).iter_ids("expiry"), _EXPIRIES_PER_CALL)
        return list(takewhile(lambda key: int(key.partition("/")[0]) <= time.time(), keys))

    while expired := bank.store.run_read(list_expired):
        with bank.store.begin_write() as transaction:
            records = JobRecords(transaction)
            record_ids = [key.partition("/")[2] for key in expired]
            for file in filter(None, (records.read_value(File, record_id) for record_id in record_ids)):
                records.erase_file(file)
            records.delete_records("Job", record_ids)
            records.delete_records("expiry", expired)


def _is_visible(value: File | Job, caller: KeyAccess) -> bool:
    if isinstance(value, File):
        return caller.key_id in (None, value.key_id) and value.expires_at > time.time()
    return caller.name is None or (value.name == caller.name and bool(value.inputs))  # a deleted user's has no inputs


def _require_value[Value: (File, Job)](records: JobRecords, caller: KeyAccess, kind: type[Value], key: str) -> Value:
    value = records.read_value(kind, key[:100])
    if value is None or not _is_visible(value, caller):
        raise NotFoundError(f"The {kind.__name__.lower()} does not exist.")
    return value


def _list_values[Value: (File, Job)](
    records: JobRecords, caller: KeyAccess, kind: type[Value], after: str, limit: int
) -> list[Value]:
    record_ids: Iterable[str] = records.iter_ids(kind.__name__, after[:100])
    if caller.name is not None:
        user = records.read_user(caller.name)
        record_ids = sorted(x for x in user.sizes.keys() | user.finished.keys() if x > after)
    values = (records.read_value(kind, record_id) for record_id in record_ids)
    return list(islice((value for value in values if value and _is_visible(value, caller)), limit))


def _read_rows(records: JobRecords, caller: KeyAccess, file_id: str) -> tuple[File, bytes]:
    return _require_value(records, caller, File, file_id), records.read_rows(file_id)


def _find_original_job(records: JobRecords, user: User, digest: str, delivery: Delivery) -> Job | None:
    """Return the job that an earlier delivery of this request has created."""
    job_ids = [job_id for job_id, other in (user.finished | user.unfinished).items() if other == digest]
    if not job_ids:
        return None
    job = cast(Job, records.read_value(Job, min(job_ids)))
    is_retry = delivery.is_retry and job.created_at > time.time() - _RETRY_SECONDS
    is_overtaken = job.is_from_retry and job.created_at > (delivery.arrival_time or time.time())  # by its own retry
    return job if delivery.idempotency_key or is_retry or is_overtaken else None


def _check_target(records: JobRecords, user: User, name: str, is_signup: bool) -> None:
    exists = bool(user.unfinished or read_revision_numbers(records.snapshot, [name]))  # or its signup is queued
    if is_signup and exists:
        raise ValueError("An entry named `suffix` exists, or is queued. To update it, pass its name as `model`.")
    if not (is_signup or exists):
        raise NotFoundError("The model does not exist.")
    if len(user.unfinished) >= MAX_UNFINISHED_JOBS:
        raise LimitError(f"An entry may have {MAX_UNFINISHED_JOBS:,} unfinished jobs.")


def _copy_rows(records: JobRecords, caller: KeyAccess, job: Job, rows: Sequence[Mapping[str, object]] | None) -> None:
    """The job gets its own copy, so that it runs even if a file is deleted or expires first."""
    contents = {}
    if rows is not None:
        job.inputs["training_rows"] = ".jsonl"
        contents["training_rows"] = "\n".join(map(json.dumps, rows)).encode()
    for source in filter(job.request_fields.get, ("training_file", "validation_file")):
        file, contents[source] = _read_rows(records, caller, job.request_fields[source])
        suffix = PurePath(file.filename).suffix.lower()
        job.inputs[source] = suffix if suffix in (".csv", ".tsv", ".txt") else ".jsonl"
        _bind_file(records, file, job.name)
    if len(next(iter(contents.values()))) * job.options.get("num_train_epochs", 1) > MAX_WORK_BYTES:
        raise ValueError(f"The bytes of a job's training rows, times its epochs, may be {MAX_WORK_BYTES:,}.")
    _add_storage(records, job.name, job.id, sum(map(len, contents.values())))
    for source, content in contents.items():
        records.write_rows(f"{job.id}/{source}", content)


def _bind_file(records: JobRecords, file: File, name: str) -> None:
    """A file belongs to the first name that a job uses it for, and is erased with that name."""
    if file.name not in (None, name):
        raise ValueError(f"The file {file.id} belongs to another entry.")
    if file.name is None:
        unbound = records.read_user(None)
        del unbound.sizes[file.id]
        records.write_user(None, unbound)
        _add_storage(records, name, file.id, file.size)
        file.name = name
        records.write_value(file, file.id)


def _add_storage(records: JobRecords, name: str | None, record_id: str, size: int) -> None:
    user = records.read_user(name)
    user.sizes[record_id] = size
    limit = MAX_UNBOUND_BYTES if name is None else MAX_USER_BYTES
    if sum(user.sizes.values()) > limit or sum(key.startswith("file") for key in user.sizes) > MAX_USER_FILES:
        raise LimitError(f"A user may store {MAX_USER_FILES:,} files, and {limit:,} bytes of files and queued rows.")
    records.write_user(name, user)
