"""`loraxs train`."""

import json
import statistics
import sys
from collections import Counter, defaultdict

from transformers import TrainingArguments

from ..training import BankResult, BankTrainingError, TrainOptions, train_adapter, train_bank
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


def run_train(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(_SHORT_HELP)
        sys.exit(0)
    options = parse_flags("train", arguments, TrainOptions, TrainingArguments)
    model, dataset = options.pop("model_name_or_path", None), options.pop("dataset")
    if "bank" not in options:
        result = train_adapter(model, dataset, options.pop("output_dir", ""), **options)
        if result.metrics:
            before = {f"{name}_before": value for name, value in result.metrics_before.items()}
            print(json.dumps({"status": "written" if result.is_written else "rejected"} | result.metrics | before))
        return
    try:
        bank_result = train_bank(model, dataset, options.pop("bank"), options.pop("adapter_column", None), **options)
    except BankTrainingError as error:
        _print_report(error.result, "eval_dataset" in options)
        raise
    _print_report(bank_result, "eval_dataset" in options)


def _print_report(result: BankResult, has_held_out: bool) -> None:
    """Print a line of JSON for each user, then one with the totals and the means."""
    columns = defaultdict(list)
    for outcome in result.outcomes.values():
        metrics = (outcome.metrics or {}) | {f"{name}_before": x for name, x in (outcome.metrics_before or {}).items()}
        is_unmeasured = has_held_out and not metrics and not outcome.error
        details = {
            "revision": outcome.revision,
            "error": outcome.error and format_flags(outcome.error),
            "note": "no held-out rows" if is_unmeasured else None,
        }
        details = {name: value for name, value in details.items() if value is not None}
        print(json.dumps({"adapter": outcome.name, "status": outcome.status} | metrics | details))
        for name, value in metrics.items():
            columns[f"mean_{name}"].append(value)
    totals = {"users": len(result.outcomes), **Counter[str](outcome.status for outcome in result.outcomes.values())}
    print(json.dumps(totals | {name: statistics.fmean(values) for name, values in columns.items()}))
