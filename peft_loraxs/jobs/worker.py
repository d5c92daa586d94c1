"""`run_worker`: a process that keeps the base model loaded, and applies the bank's jobs with `update_adapter`."""

import gc
import logging
import re
import tempfile
import threading
import time
import traceback
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from ..bank import AdapterBank, BankError, BankLocation
from ..bank.job_records import Job, JobRecords
from ..bank.maintenance import check_similar_names
from ..checkpoint.vectors import AdapterVector
from ..data.columns import KNOWN_NAMES, Table
from ..data.rows import MemoryFile
from ..inference.loading import ModelOptions
from ..layers import get_adapted_layers
from ..tasks.embedding import EmbeddingTask
from ..training.bank_setup import attach_task, choose_start, derive_user_seed, freeze_shared_modules
from ..training.options import TrainOptions
from ..training.setup import build_settings, check_task_options
from ..training.single import STALE_EMBEDDINGS_NOTICE
from ..training.trainer import TrainingPrecision
from ..training.update import UpdateResult, update_adapter
from .leases import Lease, LeaseManager, fail_job
from .queue import erase_expired_records

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.03
_RECONNECT_SECONDS = 1
_EXPIRY_SECONDS = 5
_QUOTED = re.compile(r"""(?<!\w)(['"])((?:\\.|.)*?)(?:\1(?!\w)|$)""", re.DOTALL)


@dataclass(kw_only=True)
class WorkerOptions(ModelOptions):
    """Apply the training jobs of a bank, one at a time. Any number of workers may share it.

    Args:
        adapter: The bank's file or postgresql:// URL.
        max_job_seconds: A job that runs for longer fails.
        lease_seconds: If a job's worker sends no heartbeat for this long, another worker starts the job again.
    """

    adapter: BankLocation = field(repr=False)
    max_job_seconds: float = 3600
    lease_seconds: float = 10


class _AbortError(Exception):
    """The job has lost its lease, or has reached its time limit."""


def run_worker(adapter: BankLocation, **options: object) -> None:
    """Run until the process is stopped. `options` are the fields of `WorkerOptions`."""
    worker = Worker(WorkerOptions(adapter=adapter, **options))  # type: ignore[arg-type]
    gc.freeze()  # each Trainer starts a full collection
    logger.info("The worker is ready.")
    next_expiry = 0.0
    while True:
        try:
            if time.monotonic() > next_expiry:
                next_expiry = time.monotonic() + _EXPIRY_SECONDS
                erase_expired_records(worker.bank)
            if not worker.run_next_job():
                time.sleep(_POLL_SECONDS)
        except BankError as error:
            logger.error(str(error))
            worker.leases.forget_observations()
            time.sleep(_RECONNECT_SECONDS)


class Worker:
    def __init__(self, options: WorkerOptions) -> None:
        if not min(options.max_job_seconds, options.lease_seconds) > 0:
            raise ValueError("`max_job_seconds=` and `lease_seconds=` must be above 0.")
        self.options = options
        self.bank = AdapterBank.open(options.adapter)
        self.bank.check_writable()
        self.leases = LeaseManager(self.bank, options.lease_seconds)
        self._scratch = tempfile.TemporaryDirectory()  # Trainer needs one, and writes nothing to it
        defaults = self._build_options({})
        args = defaults.build_bank_arguments(Path(self._scratch.name))
        self.task = attach_task(defaults, args, self.bank, None)
        freeze_shared_modules(self.task)
        self.precision = TrainingPrecision(self.task.root, args, defaults)

    def run_next_job(self) -> bool:
        """Return False if no job was ready."""
        if (lease := self.leases.claim_job()) is None:
            return False
        with self.leases.send_heartbeats(lease) as is_lost:
            deadline = time.monotonic() + self.options.max_job_seconds
            while not self._run_attempt(lease, is_lost, deadline):
                logger.info(f"{lease.job.id} starts again, since its entry has changed meanwhile.")
        return True

    def _run_attempt(self, lease: Lease, is_lost: threading.Event, deadline: float) -> bool:
        """Write the entry and finish the job in one transaction. Return False if the entry has changed meanwhile."""

        def check_abort(*_: object) -> None:
            if is_lost.is_set() or time.monotonic() > deadline:
                raise _AbortError

        job = lease.job
        entries, versions = self.bank.get_versioned([job.name])
        result = None
        try:
            with get_adapted_layers(self.task.root)[0].register_forward_pre_hook(check_abort):
                result = self._update_entry(job, lease.contents, entries.get(job.name))
            failure = ("rejected_by_gate", "The update is worse on `validation_file`, so it was not written.")
        except BankError:
            raise
        except Exception as error:
            failure = self._describe_failure(error)
        with self.bank.store.begin_write() as transaction:
            records = JobRecords(transaction)
            if lease.read_turn(records) is None:
                return True
            job.result = {} if result is None else {"metrics": result.metrics, "metrics_before": result.metrics_before}
            if result is None or not result.is_accepted:
                fail_job(records, job, *failure)
                return True
            if self.bank.write_unchanged(transaction, {job.name: result.vector}, versions):
                return False
            job.result |= {"is_r_trained": result.is_r_trained, "added_classes": result.added_classes}
            job.result["revision"] = transaction.settings.last_revision
            records.finish_job(job, "succeeded", f"Revision {job.result['revision']} is written.")
        logger.info(f"{job.id} succeeded.")
        return True

    def _update_entry(self, job: Job, contents: dict[str, bytes], entry: AdapterVector | None) -> UpdateResult:
        """The result is that of `train_bank` on the same rows."""
        if (entry is None) != (job.model != job.name):
            raise ValueError("The entry does not exist." if entry is None else "An entry of that name exists.")
        files = {source: MemoryFile(source, job.inputs[source], data) for source, data in contents.items()}
        values: dict[str, Any] = job.options | {
            "eval_dataset": files.pop("validation_file", None),
            "dataset": files.popitem()[1],
        }
        multiplier = values.pop("learning_rate_multiplier", 1)
        options = self._build_options(values)
        table, held_out = options.load_tables()
        self._check_change(options, table, job.name, entry)
        task = replace(self.task, options=options)
        check_task_options(options, task, table)
        config = task.model.active_peft_config
        stop_token_ids = config.stop_token_ids
        settings = build_settings(task, table, options, options.build_bank_arguments(Path(self._scratch.name)), False)
        config.stop_token_ids = stop_token_ids  # one user's conversations must not make the next one's prompts chats
        start, rate_factor = choose_start(self.bank, task, options, entry)
        seed = derive_user_seed(settings.seed, job.name)
        settings = replace(settings, seed=seed, rate_factor=rate_factor * multiplier, precision=self.precision)
        result = update_adapter(task, start, list(table), list(held_out or ()), settings)
        self.bank.check_vector(result.vector)
        return result

    def _check_change(self, options: TrainOptions, table: Table, name: str, entry: AdapterVector | None) -> None:
        if entry is None and not options.allow_similar_names:
            check_similar_names([name], self.bank)
        if entry is not None and table.roles in EmbeddingTask.columns and not options.allow_embedding_change:
            raise ValueError(f"{STALE_EMBEDDINGS_NOTICE}. Pass `allow_embedding_change=True`.")

    def _build_options(self, values: dict[str, Any]) -> TrainOptions:
        model_options = {x.name: getattr(self.options, x.name) for x in fields(ModelOptions)}
        return TrainOptions.from_keywords(
            **model_options | {"dataset": (), "bank": self.bank, "adapter_column": ""} | values
        )

    def _describe_failure(self, error: Exception) -> tuple[str, str]:
        """Return a code and a message. The job's record outlasts its rows, so neither it nor the log quotes them."""
        if isinstance(error, _AbortError):
            return "time_limit", f"The job ran for more than {self.options.max_job_seconds:g} seconds."
        if isinstance(error, ValueError):
            return "invalid_training_data", _QUOTED.sub(_redact_value, str(error)[:2000])
        logger.error(f"{type(error).__name__} at:\n{''.join(traceback.format_tb(error.__traceback__))}")
        return "server_error", f"Training failed with {type(error).__name__}."


def _redact_value(match: re.Match[str]) -> str:
    """Keep punctuation, and the names of standard columns."""
    return match[0] if match[2] in KNOWN_NAMES or not re.search(r"\w", match[2]) else "'…'"
