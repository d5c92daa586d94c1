"""`train_bank`: one adapter for each user of a dataset.

Each user is trained as `train_adapter` would train them alone, with their own seed, batches and schedule. So an entry
depends on no other user's rows.
"""

import gc
import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import batched
from pathlib import Path
from typing import Literal, cast

from transformers import set_seed

from ..bank.bank import AdapterBank, check_name
from ..bank.maintenance import check_similar_names
from ..bank.progress import RunProgress
from ..bank.records import MAX_NAME_BYTES
from ..bank.storage import BankError, BankLocation
from ..checkpoint.vectors import AdapterVector, set_adapter_vector
from ..data.columns import Table, read_user_rows
from ..data.rows import DatasetSource, Row, UserRows, hash_values
from ..inference.loading import ModelSource
from ..tasks.base import Metrics, Task
from ..tasks.embedding import EmbeddingTask
from .bank_setup import (
    attach_task,
    choose_start,
    create_bank_for_table,
    derive_user_seed,
    freeze_shared_modules,
    open_existing_bank,
    update_shared_state,
)
from .options import TrainOptions
from .ranks import Ranks, join_ranks
from .setup import build_settings, check_task_options
from .single import STALE_EMBEDDINGS_NOTICE
from .trainer import DivergenceError
from .update import Objective, Origin, Start, UpdateResult, UpdateSettings, prepare_update, update_adapter
from .user_batch import can_train_jointly, fits_one_step, train_jointly

logger = logging.getLogger(__name__)
_MAX_NAMES_IN_MESSAGE = 20
_MAX_SHARED_ROWS = 500  # a user with more fills batches alone


@dataclass
class UserOutcome:
    """`skipped`: an interrupted run has done this user already. `unchanged`: the user has only held-out rows."""

    name: str
    status: Literal["created", "updated", "rejected", "failed", "skipped", "unchanged"]
    revision: int | None = None
    metrics: Metrics | None = None  # None without held-out rows
    metrics_before: Metrics | None = None  # of the user's earlier entry, or else of their start
    error: str | None = None
    is_r_trained: bool = False  # a classifier often needs only its last layer
    added_classes: list[str] = field(default_factory=list)  # a misspelled label shows up here


@dataclass
class BankResult:
    outcomes: dict[str, UserOutcome] = field(default_factory=dict)  # of this rank's users
    similar_names: list[list[str]] = field(default_factory=list)


class BankTrainingError(BankError):
    """Some users failed. All others are written."""

    def __init__(self, result: BankResult) -> None:
        failures = [outcome for outcome in result.outcomes.values() if outcome.status == "failed"]
        lines = [f"  {outcome.name[:200]!r}: {outcome.error}" for outcome in failures[:_MAX_NAMES_IN_MESSAGE]]
        summary = (
            f"{len(failures):,} of {len(result.outcomes):,} users failed. The same command trains only those again."
        )
        super().__init__("\n".join([summary, *lines]))
        self.result = result


def train_bank(
    model_name_or_path: ModelSource | None,
    dataset: DatasetSource,
    bank: BankLocation | AdapterBank,
    adapter_column: str,
    **options: object,
) -> BankResult:
    """Create or update an entry of `bank` for each value of `adapter_column`. The rest is as in `train_adapter`.

    If any user fails, the others are written, and then `BankTrainingError` is raised with the same `result`.
    """
    settings = TrainOptions.from_keywords(
        model_name_or_path=model_name_or_path, dataset=dataset, bank=bank, adapter_column=adapter_column, **options
    )
    table, held_out = settings.load_tables()
    with ExitStack() as stack:
        rows = stack.enter_context(UserRows(table))
        held_out_rows = stack.enter_context(UserRows(held_out or ()))
        run = _BankRun(settings, table, rows, held_out_rows, stack.enter_context(join_ranks()))
        run.prepare_bank(stack)
        gc.freeze()  # each Trainer starts a full collection, which would otherwise scan every imported module
        stack.callback(gc.unfreeze)
        run.train_users()
    if run.has_failed():
        raise BankTrainingError(run.result)
    return run.result


class _BankRun:
    bank: AdapterBank
    task: Task
    settings: UpdateSettings

    def __init__(self, options: TrainOptions, table: Table, rows: UserRows, held_out: UserRows, ranks: Ranks) -> None:
        self.options = options
        self.table = table
        self.rows = rows
        self.held_out = held_out
        self.ranks = ranks
        self.result = BankResult()
        self.outcomes = self.result.outcomes
        self.changes_embeddings = table.roles in EmbeddingTask.columns and not options.allow_embedding_change
        row_digests = {}
        for name in filter(ranks.is_assigned, rows.list_names()):
            with self._record_failure(name):
                check_name(name)
                row_digests[name] = hash_values(row.values for row in rows.iter_rows(name))
        lengths = map(options.get_option, ("num_train_epochs", "max_steps", "max_train_samples"))
        self.progress = RunProgress(row_digests, hash_values([options.get_identity(), *lengths]))

    def has_failed(self) -> bool:
        return any(outcome.status == "failed" for outcome in self.outcomes.values())

    def prepare_bank(self, stack: ExitStack) -> None:
        """Only the first rank creates the bank and trains its pooled adapter."""
        options = self.options
        existing = open_existing_bank(options, self.ranks, stack)
        self._check_names(existing)
        self.ranks.wait_for_all()  # no rank writes before all have checked
        if existing is not None:
            self.progress.record_start(existing.store)  # before the model loads, so that a deletion meanwhile is final
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        args = options.build_bank_arguments(scratch)
        set_seed(args.seed)
        model = create_bank_for_table(options, self.table, args) if existing is None and self.ranks.index == 0 else None
        self.ranks.wait_for_all()
        self.bank = cast(AdapterBank, open_existing_bank(options, self.ranks, stack)) if existing is None else existing
        if existing is None:
            self.progress.record_start(self.bank.store)
        self.task = attach_task(options, args, self.bank, model)
        check_task_options(options, self.task, self.table)
        settings = build_settings(self.task, self.table, options, args, is_new=False)
        if self.ranks.index == 0:
            update_shared_state(options, self.bank, self.task, args)
        self.ranks.wait_for_all()
        freeze_shared_modules(self.task)
        self.new_start, rate_factor = choose_start(self.bank, self.task, options, None)
        self.settings = replace(settings, rate_factor=rate_factor)

    def _check_names(self, bank: AdapterBank | None) -> None:
        names = [name for name in self.rows.list_names() if len(name.encode(errors="surrogatepass")) <= MAX_NAME_BYTES]
        self.result.similar_names = check_similar_names(names, bank, self.options.allow_similar_names)
        if bank is None:
            return
        resumed = self.progress.find_resumed_users(bank.store)
        self.outcomes.update({name: UserOutcome(name, "skipped") for name in resumed})
        if resumed:
            deleted_count = list(resumed.values()).count("deleted")
            logger.info(
                f"Resuming after {len(resumed):,} users of an unfinished run. {deleted_count:,} of them were deleted."
            )
        remaining = self.progress.row_digests.keys() - resumed.keys()
        if self.changes_embeddings and (updated := remaining - set(bank.find_absent_names(remaining))):
            raise ValueError(
                f"{STALE_EMBEDDINGS_NOTICE}: {sorted(updated)[:_MAX_NAMES_IN_MESSAGE]}. Nothing was changed. Pass "
                "`allow_embedding_change=True` to update these entries."
            )

    def train_users(self) -> None:
        remaining = [name for name in self.progress.row_digests if name not in self.outcomes]
        total = len(self.outcomes) + len(remaining)
        self.first_name = next(iter(remaining), None)
        for names in batched(remaining, self.options.users_per_commit):
            self._train_and_commit(names)
            logger.info(f"{len(self.outcomes):,} of {total:,} users are done.")
        if not self.ranks.wait_for_all(self.has_failed()):
            self.progress.record_completion(self.bank.store)
        self._evaluate_untrained_users()
        self.ranks.wait_for_all()  # a launcher ends all ranks as soon as one exits with an error

    def _train_and_commit(self, names: Sequence[str]) -> None:
        entries, versions = self.bank.get_versioned(names)
        self.outcomes.update({x: UserOutcome(x, "updated" if x in entries else "created", versions[x]) for x in names})
        origin: Origin = "new" if self.options.reset_head else "update"
        starts = {name: Start(entries[name], origin) if name in entries else self.new_start for name in names}
        small = (x for x in names if self.rows.count_rows(x) <= _MAX_SHARED_ROWS)
        users = ((starts[name], [row for row in self.rows.iter_rows(name) if not row.error]) for name in small)
        shared_work = self.settings.objective_class.share_work(self.task, self.new_start, users)
        self.settings = replace(self.settings, shared_work=shared_work)
        vectors = {}
        for name, result in self._iter_updates(starts):
            outcome = self.outcomes[name]
            outcome.metrics = result.metrics or None
            outcome.metrics_before = result.metrics_before or None
            if result.is_accepted:
                vectors[name] = result.vector
                outcome.is_r_trained = result.is_r_trained
                outcome.added_classes = result.added_classes
            else:
                outcome.status = "rejected"
        with self.bank.store.begin_write() as transaction:
            deleted = self.progress.find_deleted_users(transaction, names)
            retained = {name: vector for name, vector in vectors.items() if name not in deleted}
            conflicts = {*deleted, *self.bank.write_unchanged(transaction, retained, versions)}
            self.progress.record_outcomes(transaction, set(names) - deleted, written=vectors.keys() - conflicts)
        for name in vectors.keys() - conflicts:
            self.outcomes[name].revision = transaction.settings.last_revision
        for name in conflicts:
            self._fail_user(name, "The entry was changed or deleted during training, and keeps that change.")

    def _iter_updates(self, starts: dict[str, Start]) -> Iterator[tuple[str, UpdateResult]]:
        is_joint = self.options.users_per_step != 1 and can_train_jointly(self.task, self.settings)
        group: dict[str, Objective] = {}
        for name, start in starts.items():
            objective = None
            with self._record_failure(name):
                if is_joint:
                    objective = prepare_update(*self._get_arguments(name, start))
                else:
                    yield name, update_adapter(*self._get_arguments(name, start))
            if objective is not None:
                if group and not fits_one_step([*group.values(), objective]):
                    yield from self._finish_group(group)
                    group = {}
                group[name] = objective
        yield from self._finish_group(group)

    def _finish_group(self, objectives: dict[str, Objective]) -> Iterator[tuple[str, UpdateResult]]:
        vectors = None
        with suppress(RuntimeError):  # such as a lack of memory: each user may still fit alone
            vectors = train_jointly(objectives) if len(objectives) > 1 else None
        for name, objective in objectives.items():
            with self._record_failure(name):
                if vectors is None:
                    set_seed(objective.settings.seed)
                    set_adapter_vector(self.task.model, cast(AdapterVector, objective.start.vector))
                    objective.train_examples()
                elif name in vectors:
                    set_adapter_vector(self.task.model, vectors[name])
                else:
                    raise DivergenceError("the loss or R is NaN or extremely large")
                yield name, objective.apply_gate()

    def _get_arguments(self, name: str, start: Start) -> tuple[Task, Start, list[Row], list[Row], UpdateSettings]:
        if start.origin == "update" and self.changes_embeddings:
            raise ValueError("The entry was created during this run. Pass `allow_embedding_change=True` to update it.")
        settings = replace(self.settings, seed=derive_user_seed(self.settings.seed, name))
        if name == self.first_name:
            settings = replace(settings, before_training=Objective.log_first_example)
        rows = read_user_rows(self.rows, name, self.options.max_train_samples)
        return self.task, start, rows, read_user_rows(self.held_out, name, self.options.max_eval_samples), settings

    def _evaluate_untrained_users(self) -> None:
        for name in filter(self.ranks.is_assigned, self.held_out.list_names()):
            outcome = self.outcomes.get(name) or UserOutcome(name, "unchanged")
            if outcome.status not in ("unchanged", "skipped"):
                continue
            with self._record_failure(name):
                if (entry := self.bank.get(name)) is None:
                    logger.warning(f"{name!r} has held-out rows, but no adapter.")
                    continue
                objective = self.settings.objective_class(self.task, Start(entry, "update"), self.settings)
                rows = read_user_rows(self.held_out, name, self.options.max_eval_samples)
                outcome.metrics = objective.evaluate_examples(objective.encode_held_out(rows))
                self.outcomes[name] = outcome

    @contextmanager
    def _record_failure(self, name: str) -> Iterator[None]:
        """Bad rows, divergence and a lack of memory fail one user. A failure of the bank ends the run."""
        try:
            yield
        except BankError:
            raise
        except (ValueError, RuntimeError) as error:
            self._fail_user(name, str(error))

    def _fail_user(self, name: str, cause: str) -> None:
        self.outcomes[name] = UserOutcome(name, "failed", error=cause)
        logger.error(f"{name[:200]!r} failed: {cause}")
