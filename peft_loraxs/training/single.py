"""`train_adapter`: one adapter, into a directory whose files change only once the run has succeeded."""

import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from peft import PeftModel, set_peft_model_state_dict
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments, set_seed

from ..bank.entries import STATISTICS_FILE, read_class_statistics, write_class_statistics
from ..checkpoint.vectors import get_adapter_vector, set_adapter_vector
from ..data.rows import DatasetSource
from ..files import ADAPTER_FILES, stage_files
from ..files.directories import read_adapter_files
from ..inference.loading import ModelSource
from ..interop.hub import LABELS_FILE, TOKENIZER_FILES, copy_files, push_adapter
from ..interop.sentence_encoders import ENCODER_FILES
from ..tasks.base import Metrics
from ..tasks.embedding import EmbeddingTask
from .options import TrainOptions
from .setup import build_settings, build_task, check_task_options, export_within_budget, load_start, load_teacher
from .trainer import DivergenceError
from .update import Objective, Start, update_adapter

logger = logging.getLogger(__name__)
CONFIG_FILE = "loraxs_config.yaml"
RESULTS_FILE = "eval_results.json"
_RECORD_FILE = "loraxs_run.json"
_PENDING_DIRECTORY = "unfinished"  # a new run's checkpoints, while those of the run that it replaces still exist
_RESERVED_FILES = (CONFIG_FILE, RESULTS_FILE, LABELS_FILE, STATISTICS_FILE, *TOKENIZER_FILES, *ENCODER_FILES)
STALE_EMBEDDINGS_NOTICE = "An updated embedding adapter gives other embeddings, so compute its stored embeddings again"


class OutputDirectory(TrainerCallback):
    """As a callback, it records in each checkpoint what a resumed run must match."""

    def __init__(self, path: Path, overwrite: bool, resume: str | bool | None) -> None:
        self.path = path
        self.identity = dict[str, object]()
        self.existed = path.exists()
        self.checkpoint = self._find_checkpoint(str(resume))
        if self.existed and not path.is_dir():
            raise FileExistsError(f"{path} is a file. Choose another `output_dir=`.")
        if self.existed and any(path.iterdir()) and not (overwrite or self.checkpoint):
            raise FileExistsError(
                f"{path} is not empty. Pass `overwrite_output_dir=True`, or `resume_from_checkpoint=True`."
            )
        if conflicts := [
            name for name in _RESERVED_FILES if (path / name).exists() and name not in self._list_run_files()
        ]:
            raise FileExistsError(f"{path / conflicts[0]} is not from an earlier run. Choose another `output_dir=`.")
        is_resumed_here = self.checkpoint is not None and self.checkpoint.parent.resolve() == path.resolve()
        self.checkpoint_directory = (
            path if is_resumed_here or not _list_checkpoints(path) else path / _PENDING_DIRECTORY
        )

    def check_identity(self, identity: dict[str, object]) -> None:
        self.identity = json.loads(json.dumps(identity, default=str))
        if self.checkpoint is None:
            return
        if (recorded := _read_record(self.checkpoint).get("identity")) is None:
            raise ValueError(
                f"{self.checkpoint} does not record its data and settings, so it cannot be resumed safely. To continue "
                f"from its adapter, pass `adapter=` {self.checkpoint} and another `output_dir=`."
            )
        if changed := [key for key, value in self.identity.items() if recorded.get(key, value) != value]:
            raise ValueError(
                f"{self.checkpoint} was trained with other {', '.join(changed)}, so it cannot be resumed. To continue "
                "from an adapter with new data or settings, pass it as `adapter=`."
            )

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if args.should_save:
            _write_record(Path(args.output_dir or "", f"checkpoint-{state.global_step}"), {"identity": self.identity})

    @contextmanager
    def clean_up(self, is_writer: bool) -> Iterator[None]:
        """Around a run. After a failure only valid checkpoints remain, so that the run can resume."""
        try:
            yield
        except DivergenceError:
            if is_writer:
                self.remove_new_checkpoints()
            raise
        finally:
            for directory in (self.path / _PENDING_DIRECTORY, *(() if self.existed else (self.path,))):
                with suppress(OSError):
                    directory.rmdir()

    def remove_abandoned_checkpoints(self) -> None:
        """Before training. The checkpoints that remain are not this run's."""
        if self.checkpoint is None and self.checkpoint_directory != self.path:
            _remove_directories(_list_run_checkpoints(self.checkpoint_directory))
        self._earlier_checkpoints = set(_list_checkpoints(self.checkpoint_directory))

    def remove_new_checkpoints(self) -> None:
        _remove_directories(set(_list_checkpoints(self.checkpoint_directory)) - self._earlier_checkpoints)

    def commit_results(self, results: Path) -> None:
        earlier = self._list_run_files()
        names = [file.relative_to(results).as_posix() for file in results.rglob("*") if file.is_file()]
        digests = {x: _hash_file(results / x) for x in names if x in earlier or not (self.path / x).exists()}
        with stage_files(self.path, overwrite=True) as staging:  # a full disk fails before anything is replaced
            copy_files(results, staging, digests)
            _write_record(staging, {"files": digests})
        for name in earlier - digests.keys():
            (self.path / name).unlink(missing_ok=True)
        if self.checkpoint_directory != self.path:
            _remove_directories(_list_run_checkpoints(self.path))
            for checkpoint in _list_checkpoints(self.checkpoint_directory):
                if not (self.path / checkpoint.name).exists():
                    checkpoint.rename(self.path / checkpoint.name)

    def _find_checkpoint(self, resume: str) -> Path | None:
        if resume.lower() in ("none", "false"):
            return None
        if resume.lower() != "true":
            return Path(resume).expanduser()
        if not (checkpoints := _list_checkpoints(self.path / _PENDING_DIRECTORY) or _list_checkpoints(self.path)):
            raise ValueError(f"{self.path} has no checkpoint to resume from.")
        # A kill can leave the newest one incomplete, and its record is written last.
        return next((path for path in reversed(checkpoints) if (path / _RECORD_FILE).exists()), checkpoints[-1])

    def _list_run_files(self) -> set[str]:
        """A model card that the user has edited is theirs."""
        digests = _read_record(self.path).get("files", {})
        names = {name for name in digests if (self.path / name).parent == self.path or name in ENCODER_FILES}
        is_card_edited = _hash_file(self.path / "README.md") != digests.get("README.md")
        return {*ADAPTER_FILES, *names} - ({"README.md"} if is_card_edited else set())


def _list_checkpoints(directory: Path) -> list[Path]:
    paths = [path for path in directory.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
    return sorted(paths, key=lambda path: int(path.name.partition("-")[2]))


def _list_run_checkpoints(directory: Path) -> list[Path]:
    return [checkpoint for checkpoint in _list_checkpoints(directory) if (checkpoint / _RECORD_FILE).exists()]


def _read_record(directory: Path) -> dict[str, dict]:
    path = directory / _RECORD_FILE
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def _write_record(directory: Path, record: dict[str, dict]) -> None:
    (directory / _RECORD_FILE).write_text(json.dumps(record, indent=2), encoding="utf-8")


def _hash_file(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else ""


def _remove_directories(directories: Iterable[Path]) -> None:
    for directory in directories:
        shutil.rmtree(directory)


@dataclass
class TrainingResult:
    model: PeftModel
    metrics: Metrics  # on `eval_dataset`, as `eval_loss` and so on
    metrics_before: Metrics  # the same for the adapter that was continued
    is_written: bool  # false if the update raised the held-out loss. `model` then has the earlier adapter.


def train_adapter(
    model_name_or_path: ModelSource | None,
    dataset: DatasetSource,
    output_dir: str | os.PathLike[str],
    **options: object,
) -> TrainingResult:
    """Fine-tune one adapter, and save it in `output_dir`. `options` are the fields of `TrainOptions`.

    A dataset is a path, a Hub id, a `datasets.Dataset`, a DataFrame or a list of dicts. A base model is a name or a
    loaded model, which is not changed. It may be None beside `adapter` or `teacher`.
    """
    settings = TrainOptions.from_keywords(
        model_name_or_path=model_name_or_path, dataset=dataset, output_dir=output_dir, **options
    )
    resume = settings.get_option("resume_from_checkpoint")
    directory = OutputDirectory(Path(settings.output_dir or ""), settings.overwrite_output_dir, resume)
    args = settings.build_training_arguments(directory.checkpoint_directory)  # joins the ranks, which split the SVD
    with directory.clean_up(args.should_save), tempfile.TemporaryDirectory() as staging:
        result = _train_into_directory(settings, args, directory, Path(staging))
    if result.is_written and args.should_save and settings.get_option("push_to_hub"):
        repo_id = settings.get_option("hub_model_id") or directory.path.resolve().name
        logger.info(f"Pushed {push_adapter(directory.path, repo_id, settings.get_option('hub_private_repo'))}")
    return result


def _train_into_directory(
    options: TrainOptions, args: TrainingArguments, directory: OutputDirectory, staging: Path
) -> TrainingResult:
    set_seed(args.seed)
    teacher = load_teacher(options, args.device) if options.teacher else None
    if teacher is not None and not options.adapter and options.model_name_or_path is None:
        options.model_name_or_path = teacher.model.name_or_path
    table, held_out = options.load_tables(teacher.task.inputs_for if teacher else None)
    if options.adapter and table.roles in EmbeddingTask.columns and not options.allow_embedding_change:
        if Path(options.adapter).resolve() == directory.path.resolve():
            raise ValueError(
                f"{STALE_EMBEDDINGS_NOTICE}. Pass `allow_embedding_change=True`, or another `output_dir=`."
            )
        logger.warning(f"{STALE_EMBEDDINGS_NOTICE}.")
    loaded = load_start(options, table, args.device, teacher)
    task = build_task(options, loaded)
    check_task_options(options, task, table)
    start = Start(None, "new")
    if loaded.directory:
        vector = read_class_statistics(loaded.directory, get_adapter_vector(task.model))
        start = Start(vector, "new" if options.reset_head else "update")

    def check_resumption(objective: Objective) -> None:
        objective.log_first_example()
        identity = {"data": objective.examples.digest, "labels": task.model.active_peft_config.labels}
        identity |= {"model_name_or_path": task.model.name_or_path, "reset_head": options.reset_head or None}
        directory.check_identity(options.get_identity() | identity)
        args.distributed_state.wait_for_everyone()  # every rank has examined the directory
        if args.should_save:
            directory.remove_abandoned_checkpoints()

    settings = replace(
        build_settings(task, table, options, args, not options.adapter, teacher),
        checkpoint=directory.checkpoint,
        callbacks=[directory],
        before_training=check_resumption,
        after_training=partial(_save_adapter, directory=staging),
    )
    update = update_adapter(task, start, table, held_out, settings)
    metrics = {f"eval_{name}": value for name, value in update.metrics.items()}
    metrics_before = {f"eval_{name}": value for name, value in update.metrics_before.items()}
    if options.adapter and update.added_classes:
        logger.info(f"New classes: {update.added_classes!s:.500}")
    if metrics_before:
        logger.info(f"Held-out results before the update: {update.metrics_before}, and after it: {update.metrics}")
    if start.vector is not None and not update.is_accepted:
        logger.warning("The update raised the held-out loss, so it was not written. `allow_regression=True` writes it.")
        set_adapter_vector(task.model, start.vector)
        if args.should_save:
            directory.remove_new_checkpoints()
    elif args.should_save:
        write_class_statistics(staging, update.vector.head)
        if metrics:
            (staging / RESULTS_FILE).write_text(json.dumps(metrics, indent=2), encoding="utf-8")
        directory.commit_results(staging)
    return TrainingResult(task.model.eval(), metrics, metrics_before, update.is_accepted)


def _save_adapter(objective: Objective, directory: Path) -> None:
    model = objective.task.model
    if objective.options.max_bytes is not None:
        export_within_budget(objective.options.max_bytes, model, directory)
        set_peft_model_state_dict(model, read_adapter_files(directory)[1])  # to evaluate what was written
    elif objective.trainer is not None and objective.options.is_sharded:
        objective.trainer.save_model(str(directory))
        (directory / "training_args.bin").unlink(missing_ok=True)  # a pickle, whose content is in CONFIG_FILE
    else:
        model.save_pretrained(str(directory))
    objective.task.save_files(directory)
    (directory / CONFIG_FILE).write_text(objective.options.format_config(), encoding="utf-8")
