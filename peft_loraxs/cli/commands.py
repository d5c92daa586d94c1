"""Every command but `bank`. Each parses its flags, calls a function, and prints."""

import json
import signal
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

import safetensors.torch
from peft.utils import SAFETENSORS_WEIGHTS_NAME

from ..data.columns import DataOptions, Table
from ..data.rows import Row
from ..data.tables import check_output_file
from ..files import read_loraxs_adapter
from ..inference import Predictor, evaluate_adapter, evaluate_bank, inspection
from ..inference.conversion import convert_adapter, convert_checkpoint
from ..inference.evaluation import EvaluationOptions
from ..inference.loading import ModelOptions, open_bank
from ..inference.predictor import PredictorOptions
from ..interop.hub import push_adapter, resolve_adapter_directory
from ..tasks.base import PredictionOptions
from .parsing import format_flags, parse_flags

_SHORT_HELP = """usage: loraxs train --model_name_or_path MODEL --dataset FILE --output_dir DIRECTORY [...]

  --model_name_or_path MODEL   The base model's directory or Hub id.
  --dataset FILE               Chats, prompts and completions, texts and labels, feedback, retrieval pairs or texts.
  --output_dir DIRECTORY       Where the adapter goes.
  --eval_dataset FILE          Held-out data. An update that raises its loss is not written.
  --text_column, --label_column, --prompt_column, --completion_column NAME   For columns with other names.
  --r N                        The rank (16). Higher learns more, and the file grows with its square.
  --max_bytes N                Choose the rank and the bits for a file of this size.
  --num_train_epochs N         Passes over the data (3, or more for a classifier on little data).
  --per_device_train_batch_size N   Examples in a step (8).
  --bank FILE --adapter_column NAME   In place of --output_dir: one adapter for each value of that column.
  --adapter DIRECTORY          Continue from this adapter.
  --teacher DIRECTORY          Distil this LoRA from inputs with no targets.
  --config FILE.yaml           Flags from a file.

Every field of transformers' TrainingArguments is a flag too. `loraxs train --help_all` lists them all."""


def run_evaluate(arguments: list[str]) -> None:
    _print_metrics(**parse_flags("evaluate", arguments, _print_metrics, EvaluationOptions))


def _print_metrics(
    adapter: str,
    dataset: str,
    name: str | None = None,
    adapter_column: str | None = None,
    compare_with_base: bool = False,
    **options: Any,
) -> None:
    """Print an adapter's loss on a dataset, with a classifier's accuracy or an embedding adapter's recall.

    Args:
        adapter: An adapter's directory or Hub id, or a bank.
        dataset: A file, a dataset directory or a Hub id.
        name: The entry of that bank.
        adapter_column: Evaluate each entry of that bank on the rows that name it in this column, and print the mean.
        compare_with_base: Also give the base model's results.
    """
    if adapter_column is None:
        print(json.dumps(evaluate_adapter(adapter, dataset, name, compare_with_base, **options)))
        return
    if name is not None:
        raise ValueError("Pass either `name=` or `adapter_column=`.")
    results = evaluate_bank(adapter, dataset, adapter_column, compare_with_base, **options)
    for entry_name, metrics in results.items():
        print(json.dumps({"adapter": entry_name} | metrics))
    print(json.dumps({"users": len(results)} | _compute_means(results.values())))


def _compute_means(reports: Iterable[dict[str, float]]) -> dict[str, float]:
    columns = defaultdict(list)
    for report in reports:
        for name, value in report.items():
            columns[f"mean_{name}"].append(value)
    return {name: statistics.fmean(values) for name, values in columns.items()}


def run_export(arguments: list[str]) -> None:
    options = parse_flags("export", arguments, convert_adapter, EvaluationOptions)
    if metrics := convert_adapter(**options):
        print(json.dumps(metrics))
    print(f"Wrote {options['output_dir']}")


def run_import(arguments: list[str]) -> None:
    convert_checkpoint(**(options := parse_flags("import", arguments, convert_checkpoint, ModelOptions)))
    print(f"Wrote {options['output_dir']}")


def run_serve(arguments: list[str]) -> None:
    from ..serving.admission import ServeOptions
    from ..serving.app import serve_adapters

    vllm_arguments: list[str] = []
    options = parse_flags("serve", arguments, ServeOptions, other_arguments=vllm_arguments)
    # uvicorn raises SIGTERM again after draining. The default handler would then skip Python's cleanup.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    serve_adapters(vllm_arguments=vllm_arguments, **options)


def run_worker(arguments: list[str]) -> None:
    from ..jobs import worker  # imports Trainer

    worker.run_worker(**parse_flags("worker", arguments, worker.WorkerOptions))


def run_push(arguments: list[str]) -> None:
    print(f"Pushed {push_adapter(**parse_flags('push', arguments, push_adapter))}")


def run_generate(arguments: list[str]) -> None:
    _print_predictions(**parse_flags("generate", arguments, _print_predictions, PredictorOptions, DataOptions))


def _print_predictions(
    adapter: str,
    prompt: str | None = None,
    text_pair: str | None = None,
    dataset: str | None = None,
    dataset_test_split: str = "test",
    output_file: str | None = None,
    adapter_column: str | None = None,
    chat: bool | None = None,
    max_new_tokens: int = 64,
    compare_with_base: bool = False,
    **options: Any,
) -> None:
    """Continue a prompt or, with a classifier, predict its label. With --dataset, do so for every row of a file.

    Args:
        adapter: An adapter's directory or Hub id, or a bank.
        prompt: The text.
        text_pair: The second text, for a classifier of pairs.
        dataset: A file of inputs, in any format that `loraxs train` reads.
        dataset_test_split: The split of a Hub dataset.
        output_file: A new .csv, .tsv, .jsonl or .json file for the dataset's rows with their predictions.
        adapter_column: The dataset's column that names each row's entry of the bank.
        chat: Send a prompt as a user's message. By default, if the adapter was trained on conversations.
        max_new_tokens: The longest completion.
        compare_with_base: Also give the base model's prediction.
    """
    data_options = DataOptions(**{x.name: options.pop(x.name) for x in fields(DataOptions) if x.name in options})
    if bool(prompt) == bool(dataset) or bool(dataset) != bool(output_file):
        raise ValueError("Pass a --prompt that is not empty, or else both --dataset and --output_file.")
    if adapter_column and not dataset:
        raise ValueError("`adapter_column=` has no effect without `dataset=`. Leave it out.")
    if output_file:
        check_output_file(Path(output_file))
    predictor = Predictor.from_pretrained(adapter, **options)
    compare = compare_with_base and predictor.task.has_comparable_base()
    prediction_options = PredictionOptions(max_new_tokens, chat)
    if dataset and output_file:
        table = Table(data_options, dataset, dataset_test_split, None, predictor.task.inputs_for, adapter_column)
        row_count = predictor.predict_file(table, Path(output_file), prediction_options, compare)
        print(f"Wrote {row_count:,} rows to {output_file}")
        return
    row = Row("--prompt", {"text": prompt} | ({"text_pair": text_pair} if text_pair else {}))
    for title in ("base:    ", "adapter: ") if compare else ("",):
        (prediction,) = predictor.predict_fields([row], prediction_options, use_base=title.startswith("base"))
        print(f"{title}{prediction['answer'] if 'answer' in prediction else json.dumps(prediction)}")


def run_inspect(arguments: list[str]) -> None:
    _print_layers(**parse_flags("inspect", arguments, _print_layers, ModelOptions))


def _print_layers(
    adapter: str, name: str | None = None, plot: str | None = None, summary: bool = False, **options: Any
) -> None:
    """Show each layer's rank and update strength, and with --model_name_or_path its fit to that base model.

    Args:
        adapter: An adapter's directory or Hub id, or a bank.
        name: The entry of that bank.
        plot: An image file for a plot of the update strengths.
        summary: Leave out the table of layers.
    """
    loader = ModelOptions(**options)
    if (bank := open_bank(adapter, name, is_name_required=True)) is not None:
        config, saved = bank.schema.build_adapter(bank[name or ""])
        size = len(safetensors.torch.save({key: x.clone() for key, x in saved.to_file().items()}))
    else:
        config, saved = read_loraxs_adapter(directory := resolve_adapter_directory(adapter))
        size = (directory / SAFETENSORS_WEIGHTS_NAME).stat().st_size
    layers = inspection.summarize_layers(config, saved)
    residuals = dict[str, float]()
    if loader.model_name_or_path:
        residuals, lora_value_count = inspection.measure_base_fit(loader.load_adapter(adapter, name).model)
    if not summary:
        width = max(len(layer.name) for layer in layers)
        print(f"{'layer':{width}}  rank  strength  basis     {'residual' * bool(residuals)}")
        for layer_name, rank, _, strength, is_stored in layers:
            basis = "stored" if is_stored else "anchored"
            residual = f"{residuals[layer_name]:.3f}" if layer_name in residuals else ""
            print(f"{layer_name:{width}}  {rank:4}  {strength:8.4f}  {basis:8}  {residual}")
    print(f"base model: {config.base_model_name_or_path}")
    ranks = sorted({x.rank for x in layers})
    value_count = sum(x.value_count for x in layers)
    print(f"{len(layers)} layers of rank {ranks}, {value_count:,} values in R")
    print(f"file: {size / 1e3:,.1f} KB")
    if residuals:
        print(f"LoRA's A and B at the same ranks: {4 * lora_value_count / 1e3:,.1f} KB")
        median = statistics.median(residuals.values())
        worst = max(residuals.values())
        print(f"residual on {loader.model_name_or_path}: median {median:.3f}, worst {worst:.3f} (0 is a perfect fit)")
    if plot:
        inspection.plot_strengths(layers, plot)


def run_train(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(_SHORT_HELP)
        sys.exit(0)
    from transformers import TrainingArguments  # importing Trainer takes seconds that other commands should not pay

    from ..training import BankTrainingError, TrainOptions, train_adapter, train_bank

    options = parse_flags("train", arguments, TrainOptions, TrainingArguments)
    model = options.pop("model_name_or_path", None)
    dataset = options.pop("dataset")
    if "bank" not in options:
        result = train_adapter(model, dataset, options.pop("output_dir", ""), **options)
        if result.metrics:
            before = {f"{name}_before": value for name, value in result.metrics_before.items()}
            print(json.dumps({"status": "written" if result.is_written else "rejected"} | result.metrics | before))
        return
    try:
        bank_result = train_bank(model, dataset, options.pop("bank"), options.pop("adapter_column", None), **options)
    except BankTrainingError as error:
        _print_report(error.result.outcomes, "eval_dataset" in options)
        raise
    _print_report(bank_result.outcomes, "eval_dataset" in options)


def _print_report(outcomes: dict[str, Any], has_held_out: bool) -> None:
    """Print a line of JSON for each user, then one with the totals and the means."""
    reports = []
    for outcome in outcomes.values():
        metrics = (outcome.metrics or {}) | {f"{name}_before": x for name, x in (outcome.metrics_before or {}).items()}
        is_unmeasured = has_held_out and not metrics and not outcome.error
        details = {
            "revision": outcome.revision,
            "is_r_trained": outcome.is_r_trained if outcome.status in ("created", "updated") else None,
            "added_classes": outcome.added_classes or None,
            "error": outcome.error and format_flags(outcome.error),
            "note": "no held-out rows" if is_unmeasured else None,
        }
        details = {name: value for name, value in details.items() if value is not None}
        print(json.dumps({"adapter": outcome.name, "status": outcome.status} | metrics | details))
        reports.append(metrics)
    totals = {"users": len(outcomes), **Counter[str](outcome.status for outcome in outcomes.values())}
    print(json.dumps(totals | _compute_means(reports)))
