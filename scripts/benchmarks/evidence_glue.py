"""The paper's GLUE table, through `loraxs train --config configs/glue.yaml`. Starting it again resumes.

    python scripts/benchmarks/evidence_glue.py --data DIR --tasks rte cola [--tuning] [further flags of loraxs train]

DIR has a directory for each task, with train.jsonl and validation.jsonl.
"""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path

from measuring import DEVICE, report_result
from transformers import TrainerState

CONFIG_PATH = Path(__file__).parents[2] / "configs" / "glue.yaml"
TRAIN_COMMAND = [sys.executable, "-m", "peft_loraxs.cli", "train", "--config", CONFIG_PATH, "--dataset_config", "null"]
METRICS = {"cola": "eval_matthews_correlation", "stsb": "eval_pearson"}
TUNING_ROW_COUNT = 500


def write_tuning_split(train_path: Path, directory: Path) -> None:
    """Write a train.jsonl and a validation.jsonl that both come from the training data."""
    lines = train_path.read_bytes().splitlines()
    random.Random(0).shuffle(lines)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "validation.jsonl").write_bytes(b"\n".join(lines[:TUNING_ROW_COUNT]))
    (directory / "train.jsonl").write_bytes(b"\n".join(lines[TUNING_ROW_COUNT:]))


def run_task(name: str, options: argparse.Namespace, flags: list[str]) -> None:
    data, output = options.data / name, options.output_dir / name
    if options.tuning:
        data, output = options.output_dir / f"{name}-split", options.output_dir / f"{name}-tuning"
        write_tuning_split(options.data / name / "train.jsonl", data)
    if not (output / "eval_results.json").exists():
        command = [*TRAIN_COMMAND, "--dataset", data / "train.jsonl", "--eval_dataset", data / "validation.jsonl"]
        command += ["--output_dir", output, "--eval_strategy", "epoch", "--save_strategy", "epoch", *flags]
        is_resumed = any(output.glob("checkpoint-*"))
        subprocess.run([*command, *["--resume_from_checkpoint"] * is_resumed], check=True)
    states = map(TrainerState.load_from_json, output.glob("checkpoint-*/trainer_state.json"))
    history, metric = max(states, key=lambda x: x.global_step).log_history, METRICS.get(name, "eval_accuracy")
    final = json.loads((output / "eval_results.json").read_text(encoding="utf-8"))
    scores = [entry[metric] for entry in history if metric in entry] or [final[metric]]  # with --eval_strategy no
    run = {"task": name, "split": "tuning" if options.tuning else "validation", "device": DEVICE, "flags": flags}
    report_result(options.results, **run, best=max(scores), last=scores[-1], epochs=scores)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", default=["sst2", "mrpc", "cola", "qnli", "rte", "stsb"])
    parser.add_argument("--tuning", action="store_true", help="evaluate on held-out training rows, to choose settings")
    parser.add_argument("--output_dir", type=Path, default=Path("outputs/glue"))
    parser.add_argument("--results", type=Path)
    arguments, train_flags = parser.parse_known_args()
    for task_name in arguments.tasks:
        run_task(task_name, arguments, train_flags)
