"""`train_bank`: one adapter for each user of a dataset.

Each user is trained as `train_adapter` would train them alone, with their own seed, batches and schedule. So an entry
depends on no other user's rows.
"""

import gc
import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import batched, chain
from pathlib import Path
from typing import Literal

from transformers import set_seed

from ..bank import AdapterBank, BankError, BankLocation
from ..bank.bank import check_name
from ..bank.maintenance import check_similar_names
from ..bank.progress import RunProgress
from ..bank.records import MAX_NAME_BYTES
from ..bank.storage import open_storage
from ..checkpoint.vector_type import AdapterVector
from ..data.columns import Table, sample_rows
from ..data.rows import DatasetSource, Row
from ..data.store import ExampleStore, UserRows, hash_values
from ..inference.loading import ModelSource
from ..inference.tasks import Metrics
from ..optim.rates import REFINING_SHARE
from .bank_setup import prepare_bank
from .bank_trainer import build_start_vector
from .joint import can_train_jointly, train_jointly
from .objectives import Objective, Run, Start
from .options import TrainOptions
from .ranks import Ranks, join_ranks
from .single import STALE_EMBEDDINGS_NOTICE
from .trainer import DivergenceError

logger = logging.getLogger(__name__)
_UNUSED_OPTIONS = (
    *("output_dir", "overwrite_output_dir", "teacher", "push_to_hub", "deepspeed", "fsdp", "eval_strategy"),
    *("save_strategy", "save_steps", "load_best_model_at_end", "data_seed"),
)
_PROGRESS_OPTIONS = (
    *("num_train_epochs", "max_steps", "max_train_samples", "max_eval_samples", "allow_regression", "gate_tolerance"),
)
_MAX_NAMES_IN_MESSAGE = 20


@dataclass
class UserOutcome:
    """`skipped`: an interrupted run has done this user already. `unchanged`: the user has only held-out rows."""

    name: str
    status: Literal["created", "updated", "rejected", "failed", "skipped", "unchanged"]
    revision: int | None = None
    metrics: Metrics | None = None  # None without held-out rows
    metrics_before: Metrics | None = None  # of the user's earlier entry, or else of their start
    error: str | None = None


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
    settings.reject_options(_UNUSED_OPTIONS, "beside --bank")
    if settings.get_option("fp16"):
        raise ValueError("--fp16 is not supported with --bank. Use --bf16.")
    table = settings.load_table(dataset)
    held_out = None if settings.eval_dataset is None else settings.load_table(settings.eval_dataset, is_held_out=True)
    if held_out is not None and held_out.kind != table.kind:
        raise ValueError(f"{held_out.source} is for {held_out.kind}, and {table.source} for {table.kind}.")
    with ExitStack() as stack:
        rows, held_out_rows = (stack.enter_context(UserRows(source)) for source in (table, held_out or ()))
        ranks = stack.enter_context(join_ranks())
        plan = _plan_run(settings, table, rows, held_out_rows, ranks, stack)
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        args = settings.build_training_arguments(scratch, save_strategy="no", logging_strategy="no", disable_tqdm=True)
        opened, objective = prepare_bank(settings, table, args, ranks)
        if opened is not bank:
            stack.callback(opened.close)
        gc.freeze()  # each Trainer starts a full collection, which would otherwise scan every imported module
        stack.callback(gc.unfreeze)
        result = _BankRun(opened, objective, table, rows, held_out_rows, ranks, plan).train_users()
    if any(outcome.status == "failed" for outcome in result.outcomes.values()):
        raise BankTrainingError(result)
    return result


@dataclass
class _RunPlan:
    row_digests: dict[str, str]
    settings_digests: dict[str, str]
    progress: RunProgress | None = None  # None until the bank exists
    resumed: dict[str, str] = field(default_factory=dict)
    similar_names: list[list[str]] = field(default_factory=list)


def _plan_run(
    options: TrainOptions, table: Table, rows: UserRows, held_out: UserRows, ranks: Ranks, stack: ExitStack
) -> _RunPlan:
    """Reject what needs a flag before any write. Then record the run, so that a deletion from now on is final."""
    assert options.bank is not None
    names = list(filter(_is_valid_name, rows.list_names()))
    settings = [options.get_identity(), *map(options.get_option, _PROGRESS_OPTIONS)]
    plan = _RunPlan({}, {})
    for name in filter(ranks.is_assigned, names):
        plan.row_digests[name] = hash_values(row.values for row in rows.iter_rows(name))
        plan.settings_digests[name] = hash_values(chain(settings, (row.values for row in held_out.iter_rows(name))))
    bank = options.bank if isinstance(options.bank, AdapterBank) else None
    if not isinstance(options.bank, AdapterBank) and open_storage(options.bank).has_bank():
        bank = stack.enter_context(AdapterBank.open(options.bank))
    plan.similar_names = check_similar_names(names, bank, options.allow_similar_names)
    if bank is not None:
        plan.progress = RunProgress(bank.store, plan.row_digests, plan.settings_digests)
        plan.resumed = plan.progress.find_resumed_users()
        if table.kind == "retrieval" and not options.allow_embedding_change:
            updated = plan.row_digests.keys() - plan.resumed.keys() - set(bank.find_absent_names(plan.row_digests))
            if updated:
                raise ValueError(
                    f"{STALE_EMBEDDINGS_NOTICE}: {sorted(updated)[:_MAX_NAMES_IN_MESSAGE]}. Nothing was changed. Pass "
                    "--allow_embedding_change to update these entries."
                )
    ranks.wait_for_all()
    if plan.progress is not None:
        plan.progress.record_start()
    return plan


@dataclass
class _PendingUser:
    outcome: UserOutcome
    start: Start
    vector: AdapterVector  # the start, and after training the result
    run: Run | None = None


class _BankRun:
    def __init__(
        self,
        bank: AdapterBank,
        objective: Objective,
        table: Table,
        rows: UserRows,
        held_out: UserRows,
        ranks: Ranks,
        plan: _RunPlan,
    ) -> None:
        self.bank, self.objective, self.options, self.table = bank, objective, objective.options, table
        self.rows, self.held_out, self.ranks, self.result = rows, held_out, ranks, BankResult()
        self.has_pooled = bank.settings.shares_pooled
        self.initial_vector = build_start_vector(bank, objective.task.root).cpu()
        self.plan = plan
        self.progress = plan.progress or RunProgress(bank.store, plan.row_digests, plan.settings_digests)
        if plan.progress is None:
            self.progress.record_start()

    def train_users(self) -> BankResult:
        names, outcomes = self.rows.list_names(), self.result.outcomes
        self.result.similar_names = self.plan.similar_names
        for group in self.result.similar_names:
            logger.warning(f"These names are separate users, but differ only in their spelling: {ascii(group)}")
        assigned = list(filter(self.ranks.is_assigned, names))
        outcomes.update({name: UserOutcome(name, "skipped") for name in self.plan.resumed})
        if deleted := [name for name, state in self.plan.resumed.items() if state == "deleted"]:
            logger.warning(f"{len(deleted):,} users were deleted since this run began, and are not trained again.")
        if outcomes:
            logger.info(f"Resuming after the {len(outcomes):,} users that an unfinished run has done.")
        for group_names in batched([name for name in assigned if name not in outcomes], self.options.users_per_commit):
            self._train_and_commit(group_names)
            logger.info(f"{len(outcomes):,} of {len(assigned):,} users are done.")
        if not self.ranks.wait_for_all(any(outcome.status == "failed" for outcome in outcomes.values())):
            self.progress.record_completion()
        if self.table.kind == "retrieval" and (updated := [x.name for x in outcomes.values() if x.status == "updated"]):
            logger.warning(f"{STALE_EMBEDDINGS_NOTICE}, or pin the earlier revision: {updated[:_MAX_NAMES_IN_MESSAGE]}")
        self._evaluate_untrained_users()
        self.ranks.wait_for_all()  # a launcher ends all ranks as soon as one exits with an error
        return self.result

    def _train_and_commit(self, names: Sequence[str]) -> None:
        for name in names:
            self.result.outcomes[name] = outcome = UserOutcome(name, "created")
            with _record_failure(outcome):
                check_name(name)
        names = [
            name for name in names if name in self.plan.row_digests and self.result.outcomes[name].status != "failed"
        ]
        entries, versions = self.bank.get_versioned(names)
        users = [self._start_user(self.result.outcomes[name], entries.get(name)) for name in names]
        group_size = self.options.users_per_step if can_train_jointly(self.objective) else 1
        for group in batched(users, group_size):
            self._train_group(group, is_joint=group_size > 1)
        finished = {user.outcome.name: user for user in users if user.outcome.status != "failed"}
        vectors = {name: user.vector for name, user in finished.items() if user.outcome.status != "rejected"}
        with self.bank.store.begin_write() as transaction:
            deleted = self.progress.find_deleted_users(transaction, names)
            vectors = {name: vector for name, vector in vectors.items() if name not in deleted}
            conflicts = {*deleted, *self.bank.write_unchanged(transaction, vectors, versions)}
            self.progress.record_outcomes(transaction, set(names) - deleted, conflicts | (set(names) - finished.keys()))
        for name, user in finished.items():
            is_written = name in vectors and name not in conflicts
            user.outcome.revision = transaction.settings.last_revision if is_written else versions[name]
            if name in conflicts:
                user.outcome.status = "failed"
                user.outcome.error = "The entry was changed or deleted during training, and keeps that change."

    def _start_user(self, outcome: UserOutcome, entry: AdapterVector | None) -> _PendingUser:
        if entry is None:
            return _PendingUser(outcome, "pooled" if self.has_pooled else "new", self.initial_vector)
        outcome.status = "updated"
        return _PendingUser(outcome, "update", entry)

    def _train_group(self, users: Sequence[_PendingUser], is_joint: bool) -> None:
        for user in users:
            with _record_failure(user.outcome):
                user.run = self._prepare_run(user)
                if not is_joint:
                    self.objective.train_examples(user.run)
                    user.vector = self.objective.get_vector()
                    self._apply_gate(user)
        if is_joint and (
            runs := {user.outcome.name: (user.vector, user.run) for user in users if user.run is not None}
        ):
            vectors = train_jointly(self.objective, self.bank, runs)
            for user in filter(lambda user: user.run is not None, users):
                with _record_failure(user.outcome):
                    if user.outcome.name not in vectors:
                        raise DivergenceError("a gradient is NaN or R is extremely large")
                    user.vector = vectors[user.outcome.name]
                    self.objective.load_start(user.vector, user.start)
                    self._apply_gate(user)
        for user in users:
            user.run = None  # releases its temporary files

    def _prepare_run(self, user: _PendingUser) -> Run:
        objective, name = self.objective, user.outcome.name
        if user.start == "update" and self.table.kind == "retrieval" and not self.options.allow_embedding_change:
            raise ValueError("The entry was created during this run. Pass --allow_embedding_change to update it.")
        set_seed(seed := int(hash_values([objective.args.seed, name])[:7], 16))
        rows = self._read_rows(self.rows, name, self.options.max_train_samples)
        held_out = self._read_rows(self.held_out, name, self.options.max_eval_samples)
        objective.load_start(user.vector, user.start)
        if held_out and user.start == "update":  # with the entry's own classes
            user.outcome.metrics_before = objective.evaluate_examples(self._encode_held_out(held_out))
        objective.prepare_targets(rows)
        run = Run(
            objective.encode_rows(rows, self.table.source), seed, self._encode_held_out(held_out) if held_out else None
        )
        if run.held_out is not None and user.start != "update":
            user.outcome.metrics_before = objective.evaluate_examples(run.held_out)
        run.rate_share = REFINING_SHARE if self.has_pooled else 1.0
        if len(self.result.outcomes) <= self.options.users_per_commit and name == next(iter(self.result.outcomes)):
            objective.log_first_example(run)
        return run

    def _apply_gate(self, user: _PendingUser) -> None:
        if user.run is None or user.run.held_out is None:
            return
        outcome = user.outcome
        outcome.metrics = self.objective.evaluate_examples(user.run.held_out)
        assert outcome.metrics_before is not None
        if user.start == "update" and self.options.is_rejected_by_gate(
            outcome.metrics_before["loss"], outcome.metrics["loss"]
        ):
            outcome.status = "rejected"

    def _evaluate_untrained_users(self) -> None:
        for name in filter(self.ranks.is_assigned, self.held_out.list_names()):
            outcome = self.result.outcomes.get(name) or UserOutcome(name, "unchanged")
            if outcome.status not in ("unchanged", "skipped"):
                continue
            with _record_failure(outcome):
                if (entry := self.bank.get(name)) is None:
                    logger.warning(f"{name!r} has held-out rows, but no adapter.")
                    continue
                self.objective.load_start(entry, "update")
                rows = self._read_rows(self.held_out, name, self.options.max_eval_samples)
                outcome.metrics = self.objective.evaluate_examples(self._encode_held_out(rows))
            self.result.outcomes[name] = outcome

    def _encode_held_out(self, rows: list[Row]) -> ExampleStore:
        return self.objective.encode_rows(rows, "The held-out data", is_held_out=True)

    def _read_rows(self, store: UserRows, name: str, limit: int | None) -> list[Row]:
        rows = list(store.iter_rows(name)) if limit is None else sample_rows(store.iter_rows(name), limit)
        if errors := [row.error for row in rows if row.error]:
            raise ValueError(errors[0])
        return rows


def _is_valid_name(name: str) -> bool:
    return len(name.encode(errors="surrogatepass")) <= MAX_NAME_BYTES


@contextmanager
def _record_failure(outcome: UserOutcome) -> Iterator[None]:
    """Bad rows, divergence and a lack of memory fail one user. A failure of the bank ends the run."""
    try:
        yield
    except BankError:
        raise
    except (ValueError, RuntimeError) as error:
        outcome.status, outcome.error = "failed", str(error)
        logger.error(f"{outcome.name[:200]!r} failed: {error}")
