"""`train_adapter`: one adapter, into a directory."""

import json
import logging
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from peft import PeftModel, set_peft_model_state_dict
from transformers import set_seed

from ..bank.class_statistics import read_class_statistics, write_class_statistics
from ..checkpoint.vectors import get_adapter_vector, set_adapter_vector
from ..data.rows import DatasetSource
from ..files import read_adapter_files
from ..inference.loading import ModelSource
from ..inference.tasks import ClassificationTask, Metrics
from ..interop.hub import LABELS_FILE, push_adapter
from .budget import export_within_budget
from .model_setup import build_start, build_task
from .objectives import Objective, Run, create_objective
from .objectives.distillation import load_teacher
from .options import TrainOptions
from .output_directory import CONFIG_FILE, RESULTS_FILE, OutputDirectory

logger = logging.getLogger(__name__)
STALE_EMBEDDINGS_NOTICE = "An updated embedding adapter gives other embeddings, so compute its stored embeddings again"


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
    try:
        return _train_into_directory(settings, directory)
    finally:
        directory.remove_empty_directories()


def _train_into_directory(options: TrainOptions, directory: OutputDirectory) -> TrainingResult:
    args = options.build_training_arguments(directory.checkpoint_directory)  # joins the ranks, which split the SVD
    set_seed(args.seed)
    teacher = load_teacher(options, args.device) if options.teacher else None
    if teacher is not None and not options.adapter and options.model_name_or_path is None:
        options.model_name_or_path = teacher.model.name_or_path
    teacher_labels = teacher.task.labels if teacher and isinstance(teacher.task, ClassificationTask) else None
    table = options.load_table(
        options.dataset, inputs_for=None if teacher is None else "classification" if teacher_labels else "generation"
    )
    held_out = None if options.eval_dataset is None else options.load_table(options.eval_dataset, is_held_out=True)
    is_replaced = options.adapter and Path(options.adapter).resolve() == directory.path.resolve()
    if table.kind == "retrieval" and is_replaced and not options.allow_embedding_change:
        raise ValueError(f"{STALE_EMBEDDINGS_NOTICE}. Pass --allow_embedding_change, or another --output_dir.")
    loaded = build_start(options, table, teacher_labels)
    objective = create_objective(build_task(options, loaded), table, options, args, not options.adapter, teacher)
    if held_out is not None and teacher is None and held_out.kind != table.kind:
        raise ValueError(f"{held_out.source} is for {held_out.kind}, and {table.source} for {table.kind}.")

    start = None
    if loaded.directory and not options.reset_head:
        start = read_class_statistics(loaded.directory, get_adapter_vector(loaded.model))
    objective.load_start(start, "new" if start is None else "update")
    before = {}
    if held_out is not None and start is not None and not objective.is_sharded:
        before = objective.evaluate_examples(objective.encode_rows(held_out, held_out.source, is_held_out=True))
    objective.prepare_targets(table)
    run = Run(objective.encode_rows(table, table.source), args.seed, None, directory.checkpoint, [directory])
    objective.log_first_example(run)
    if held_out is not None:
        run.held_out = objective.encode_rows(held_out, held_out.source, is_held_out=True)
    identity = {"data": run.examples.digest, "labels": loaded.model.active_peft_config.labels}
    identity["reset_head"] = options.reset_head or None
    directory.check_identity(options.get_identity() | identity | {"model_name_or_path": loaded.model.name_or_path})
    args.distributed_state.wait_for_everyone()  # every rank has examined the directory

    with directory.guard_checkpoints(args.should_save), tempfile.TemporaryDirectory() as results:
        objective.train_examples(run)
        _save_adapter(objective, Path(results))
        after = {} if run.held_out is None else objective.evaluate_examples(run.held_out)
        result = TrainingResult(loaded.model, _prefix_metrics(after), _prefix_metrics(before), is_written=True)
        if before:
            logger.info(f"Held-out results before the update: {before}, and after it: {after}")
        if start is not None and before and options.is_rejected_by_gate(before["loss"], after["loss"]):
            logger.warning("The update raised the held-out loss, so it was not written. --allow_regression writes it.")
            set_adapter_vector(loaded.model, start)
            result.is_written = False
            if args.should_save:
                directory.remove_new_checkpoints()
        elif args.should_save:
            if after:
                Path(results, RESULTS_FILE).write_text(json.dumps(result.metrics, indent=2), encoding="utf-8")
            directory.commit_results(Path(results))
    if result.is_written and start is not None and table.kind == "retrieval":
        logger.warning(f"{STALE_EMBEDDINGS_NOTICE}.")
    if result.is_written and args.should_save and options.get_option("push_to_hub"):
        repo_id = options.get_option("hub_model_id") or directory.path.resolve().name
        logger.info(f"Pushed {push_adapter(directory.path, repo_id, options.get_option('hub_private_repo'))}")
    loaded.model.eval()
    return result


def _save_adapter(objective: Objective, results: Path) -> None:
    model, task, max_bytes = objective.model, objective.task, objective.options.max_bytes
    if max_bytes is not None:
        export_within_budget(max_bytes, model, results)
        set_peft_model_state_dict(model, read_adapter_files(results)[1])  # to evaluate what was written
    elif objective.trainer is not None and objective.is_sharded:
        objective.trainer.save_model(str(results))
        (results / "training_args.bin").unlink(missing_ok=True)  # a pickle, whose content is in CONFIG_FILE
    else:
        model.save_pretrained(str(results))
    task.save_files(results)
    (results / CONFIG_FILE).write_text(objective.options.format_config(), encoding="utf-8")
    if isinstance(task, ClassificationTask):
        (results / LABELS_FILE).write_text(json.dumps({"classes": task.labels.classes}, indent=2), encoding="utf-8")
        write_class_statistics(results, objective.get_vector().head)


def _prefix_metrics(metrics: Metrics) -> Metrics:
    return {f"eval_{name}": value for name, value in metrics.items()}
