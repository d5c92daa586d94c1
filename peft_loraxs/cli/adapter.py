"""The commands on saved adapters: evaluate, generate, serve, inspect, export, import and push."""

import json
import signal
import statistics
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import safetensors.torch
from peft.utils import SAFETENSORS_WEIGHTS_NAME

from ..data.columns import DataOptions, Table
from ..data.rows import Row
from ..data.tables import check_output_file
from ..files import read_loraxs_adapter
from ..inference import Predictor, evaluate_adapter, inspection
from ..inference.conversion import convert_adapter, convert_checkpoint
from ..inference.evaluation import EvaluationOptions
from ..inference.loading import ModelOptions, open_bank
from ..inference.predictor import PredictorOptions
from ..interop.hub import push_adapter, resolve_adapter_directory
from ..tasks.base import PredictionOptions
from .parsing import parse_flags


@dataclass(kw_only=True)
class GenerateFlags:
    """Continue a prompt or, with a classifier, predict its label. With --dataset, do so for every row of a file.

    Args:
        adapter: An adapter's directory or Hub id, or a bank.
        prompt: The text.
        text_pair: The second text, for a classifier of pairs.
        dataset: A file of inputs, in any format that `loraxs train` reads.
        dataset_test_split: The split of a Hub dataset.
        output_file: A new .csv, .tsv, .jsonl or .json file for the dataset's rows with their predictions.
        chat: Send a prompt as a user's message. By default, if the adapter was trained on conversations.
        max_new_tokens: The longest completion.
        compare_with_base: Also give the base model's prediction.
    """

    adapter: str
    prompt: str | None = None
    text_pair: str | None = None
    dataset: str | None = None
    dataset_test_split: str = "test"
    output_file: str | None = None
    chat: bool | None = None
    max_new_tokens: int = 64
    compare_with_base: bool = False


@dataclass(kw_only=True)
class InspectFlags:
    """Show each layer's rank and update strength, and with --model_name_or_path its fit to that base model.

    Args:
        adapter: An adapter's directory or Hub id, or a bank.
        name: The entry of that bank.
        plot: An image file for a plot of the update strengths.
        summary: Leave out the table of layers.
    """

    adapter: str
    name: str | None = None
    plot: str | None = None
    summary: bool = False


def run_evaluate(arguments: list[str]) -> None:
    print(json.dumps(evaluate_adapter(**parse_flags("evaluate", arguments, evaluate_adapter, EvaluationOptions))))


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


def run_push(arguments: list[str]) -> None:
    print(f"Pushed {push_adapter(**parse_flags('push', arguments, push_adapter))}")


def run_generate(arguments: list[str]) -> None:
    options = parse_flags("generate", arguments, GenerateFlags, PredictorOptions, DataOptions)
    flags, data_options = _take_fields(GenerateFlags, options), _take_fields(DataOptions, options)
    if bool(flags.prompt) == bool(flags.dataset) or bool(flags.dataset) != bool(flags.output_file):
        raise ValueError("Pass a --prompt that is not empty, or else both --dataset and --output_file.")
    if flags.output_file:
        check_output_file(Path(flags.output_file))
    predictor = Predictor.from_pretrained(flags.adapter, **options)
    compare = flags.compare_with_base and predictor.task.has_comparable_base()
    prediction_options = PredictionOptions(flags.max_new_tokens, flags.chat)
    if flags.dataset and flags.output_file:
        table = Table(data_options, flags.dataset, flags.dataset_test_split, inputs_for=predictor.task.inputs_for)
        row_count = predictor.predict_file(table, Path(flags.output_file), prediction_options, compare)
        print(f"Wrote {row_count:,} rows to {flags.output_file}")
        return
    row = Row("--prompt", {"text": flags.prompt} | ({"text_pair": flags.text_pair} if flags.text_pair else {}))
    for title in ("base:    ", "adapter: ") if compare else ("",):
        (prediction,) = predictor.predict_fields([row], prediction_options, use_base=title.startswith("base"))
        print(f"{title}{prediction['answer'] if 'answer' in prediction else json.dumps(prediction)}")


def run_inspect(arguments: list[str]) -> None:
    options = parse_flags("inspect", arguments, InspectFlags, ModelOptions)
    flags, loader = _take_fields(InspectFlags, options), ModelOptions(**options)
    if (bank := open_bank(flags.adapter, flags.name, is_name_required=True)) is not None:
        config, saved = bank.schema.build_adapter(bank[flags.name or ""])
        size = len(safetensors.torch.save({key: x.clone() for key, x in saved.to_file().items()}))
    else:
        config, saved = read_loraxs_adapter(directory := resolve_adapter_directory(flags.adapter))
        size = (directory / SAFETENSORS_WEIGHTS_NAME).stat().st_size
    layers, residuals = inspection.summarize_layers(config, saved), dict[str, float]()
    if loader.model_name_or_path:
        residuals, lora_value_count = inspection.measure_base_fit(loader.load_adapter(flags.adapter, flags.name).model)
    if not flags.summary:
        width = max(len(layer.name) for layer in layers)
        print(f"{'layer':{width}}  rank  strength  basis     {'residual' * bool(residuals)}")
        for name, rank, _, strength, is_stored in layers:
            residual = f"{residuals[name]:.3f}" if name in residuals else ""
            print(f"{name:{width}}  {rank:4}  {strength:8.4f}  {'stored' if is_stored else 'anchored':8}  {residual}")
    print(f"base model: {config.base_model_name_or_path}")
    ranks, value_count = sorted({x.rank for x in layers}), sum(x.value_count for x in layers)
    print(f"{len(layers)} layers of rank {ranks}, {value_count:,} values in R")
    print(f"file: {size / 1e3:,.1f} KB")
    if residuals:
        print(f"LoRA's A and B at the same ranks: {4 * lora_value_count / 1e3:,.1f} KB")
        median, worst = statistics.median(residuals.values()), max(residuals.values())
        print(f"residual on {loader.model_name_or_path}: median {median:.3f}, worst {worst:.3f} (0 is a perfect fit)")
    if flags.plot:
        inspection.plot_strengths(layers, flags.plot)


def _take_fields[Flags](flags_class: type[Flags], options: dict[str, Any]) -> Flags:
    names = [field.name for field in fields(flags_class)]  # type: ignore[arg-type]
    return flags_class(**{name: options.pop(name) for name in names if name in options})
