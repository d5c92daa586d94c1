"""Whole features, as users run them: python scripts/benchmarks/benchmark_commands.py COMMAND --data DIR

feedback       DPO and KTO for two customers with opposite preferences
retrieval      the recall of three customers' embedding adapters
bank_training  train_bank against train_adapter
alternatives   a customer's own adapter against examples in the prompt, and against one adapter for all
reading        a CSV of a million rows
distillation   the share of a LoRA's gain that its student keeps

DIR has the directories banking77, sst2, e2e and speakers, each with train.jsonl and validation.jsonl.
"""

import argparse
import contextlib
import csv
import io
import itertools
import json
import random
import statistics
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from measuring import compare_jobs, read_jsonl, report_result, time_job
from runs import Workload, create_adamw, create_model, train_model

from peft_loraxs.cli.main import main
from peft_loraxs.data.columns import DataOptions, Table
from peft_loraxs.data.labels import Labels
from peft_loraxs.inference import Predictor
from peft_loraxs.training import train_adapter, train_bank

MINILM, SMOL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M"
GPT2 = "distilbert/distilgpt2"
ADDENDS = list(itertools.product(range(2, 12), repeat=2))
QUIET = "--disable_tqdm", "--logging_strategy", "no"


def run_command(*arguments: Any) -> tuple[str, float]:
    """The last line printed and the seconds taken, in this process, so without the time of the imports."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        _, seconds = time_job(lambda: main(list(map(str, arguments))))
    return printed.getvalue().strip().rpartition("\n")[2], seconds


def write_jsonl(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def measure_feedback(options: argparse.Namespace, directory: Path) -> None:
    """Two customers with opposite preferences: short replies, and polite long ones."""
    pairs = [(f"What is {a} plus {b}?", f"{a + b}.") for a, b in random.Random(0).sample(ADDENDS, 48)]
    triples = [
        (prompt, short, f"Thank you for asking! I am happy to say that it is {short}") for prompt, short in pairs
    ]
    rows = [
        {"customer": name, "prompt": triple[0], "chosen": triple[index], "rejected": triple[3 - index]}
        for triple in triples
        for name, index in (("short", 1), ("polite", 2))
    ]
    rated = [
        {"customer": row["customer"], "prompt": row["prompt"], "completion": row[key], "label": key == "chosen"}
        for row in rows
        for key in ("chosen", "rejected")
    ]
    for method, data in (("DPO", rows), ("KTO", rated)):
        split, bank = len(data) * 2 // 3, directory / method
        result = train_bank(f"{SMOL}-Instruct", data[:split], bank, "customer", eval_dataset=data[split:])
        predictor, prompts = Predictor.from_pretrained(bank), [prompt for prompt, _ in pairs[32:]]
        for name in ("__base__", *result.outcomes):
            replies = predictor.generate_texts(prompts, name, max_new_tokens=24, chat=True)
            metrics = result.outcomes[name].metrics if name in result.outcomes else None
            words = statistics.mean(len(reply.split()) for reply in replies)
            report_result(
                options.results, method=method, customer=name, held_out=metrics, words=words, example=replies[0]
            )


def measure_retrieval(options: argparse.Namespace, directory: Path) -> None:
    """A query is a banking77 text, and its document the name of its intent. Each customer has 25 intents."""

    def build_pairs(split: str, count: int) -> list[dict[str, Any]]:
        rows = read_jsonl(options.data / "banking77" / f"{split}.jsonl")
        return [
            {"customer": f"c{intent % 3}", "query": row["text"], "document": row["category"].replace("_", " ")}
            for intent in range(75)
            for row in random.Random(0).sample([row for row in rows if row["label"] == intent], count)
        ]

    for index, model in enumerate((MINILM, "intfloat/e5-small-v2")):
        held_out, bank = build_pairs("validation", 20), directory / str(index)
        for outcome in train_bank(
            model, build_pairs("train", 10), bank, "customer", eval_dataset=held_out
        ).outcomes.values():
            report_result(options.results, model=model, before=outcome.metrics_before, after=outcome.metrics)


def measure_bank_training(options: argparse.Namespace, directory: Path) -> None:
    """The same rows into one adapter, and into one for each of four customers."""
    rows = [
        row | {"customer": f"c{i % 4}"}
        for i, row in enumerate(read_jsonl(options.data / "e2e/train.jsonl")[::50][:192])
    ]
    base, counter = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"), itertools.count()
    jobs = {
        "train_adapter": lambda: train_adapter(base, rows, directory / str(next(counter)), num_train_epochs=1),
        "train_bank": lambda: train_bank(base, rows, directory / str(next(counter)), "customer", num_train_epochs=1),
    }
    report_result(options.results, seconds=compare_jobs(jobs, 2))


def measure_alternatives(options: argparse.Namespace, directory: Path) -> None:
    """Six speakers of Shakespeare's plays. The prompt is the speaker's name, and the completion a short speech."""
    train, held_out = (
        [
            {"speaker": row["speaker"], "prompt": f"{row['speaker']}:\n", "completion": row["text"]}
            for row in read_jsonl(options.data / "speakers" / f"{split}.jsonl")
            if len(row["text"]) <= 200
        ]
        for split in ("train", "validation")
    )
    names = [name for name, _ in Counter(row["speaker"] for row in train).most_common(6)]
    held_out = [row for row in held_out if row["speaker"] in names]
    own_rows = {name: [row for row in train if row["speaker"] == name] for name in names}
    samples = {name: random.Random(0).sample(rows, min(100, len(rows))) for name, rows in own_rows.items()}
    for row_count in (16, 100):
        rows = [row for sample in samples.values() for row in sample[:row_count]]
        losses = {}
        for start, pooled_dataset in (("own", None), ("pooled", rows)):
            bank = directory / f"{start}-{row_count}"
            result = train_bank(GPT2, rows, bank, "speaker", eval_dataset=held_out, pooled_dataset=pooled_dataset)
            losses[f"{start}, before"] = statistics.mean(x.metrics_before["loss"] for x in result.outcomes.values())
            losses[f"{start}, after"] = statistics.mean(x.metrics["loss"] for x in result.outcomes.values())
        report_result(options.results, rows=len(rows), **losses)
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)

    def compute_prompted_loss(name: str, example_count: int) -> float:
        """A blank line ends each speech. It counts as one token, like the end token that an adapter learns."""
        examples = "".join(f"{row['prompt']}{row['completion']}\n\n" for row in samples[name][:example_count])
        total = count = 0
        for row in (row for row in held_out if row["speaker"] == name):
            prompt = tokenizer.encode(examples + row["prompt"])
            completion = tokenizer.encode(row["completion"]) + 2 * tokenizer.encode("\n")
            labels = torch.tensor([[-100] * len(prompt) + completion])
            total += len(completion) * model(torch.tensor([prompt + completion]), labels=labels).loss.item()
            count += len(completion) - 1
        return total / count

    for example_count in (0, 5):
        loss = statistics.mean(compute_prompted_loss(name, example_count) for name in names)
        report_result(options.results, examples_in_the_prompt=example_count, loss=loss)


def measure_reading(options: argparse.Namespace, directory: Path) -> None:
    """A CSV of a million rows: all passes over the file, against the tokenizer alone."""
    rows = read_jsonl(options.data / "banking77/train.jsonl") * 100
    with (path := directory / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *((row["text"], row["category"]) for row in rows)])
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)

    def read_rows() -> None:
        Labels.from_rows(table := Table(DataOptions(), path), None, None)
        sum(1 for _ in table)

    def tokenize_rows() -> None:
        for batch in itertools.batched(rows, 2000):
            tokenizer([row["text"] for row in batch], return_attention_mask=False)

    report_result(options.results, rows=len(rows), read_s=time_job(read_rows)[1], tokenize_s=time_job(tokenize_rows)[1])


def measure_distillation(options: argparse.Namespace, directory: Path) -> None:
    """The teacher is LoRA at r=8. The student sees the training inputs without their completions."""
    for name, base, steps, batch, rate in (("sst2", MINILM, 300, 32, 2e-3), ("e2e", SMOL, 100, 4, 4e-3)):
        if name not in options.tasks:
            continue
        workload = Workload.from_directory(options.data / name, base, 0)
        teacher = create_model(workload, "LoRA", 8)
        train_model(teacher, workload, create_adamw(teacher, rate), steps, batch, seed=0)
        teacher.save_pretrained(directory / name)
        rows, held_out = (read_jsonl(options.data / name / f"{split}.jsonl") for split in ("train", "validation"))
        if name == "e2e":
            rows = [{"prompt": prompt + "\n"} for prompt in dict.fromkeys(row["prompt"] for row in rows)]
            held_out = [row | {"prompt": row["prompt"] + "\n"} for row in held_out[:96]]
        inputs = [{key: row[key] for key in row.keys() & {"prompt", "sentence"}} for row in rows]
        inputs = write_jsonl(
            directory / "inputs.jsonl", random.Random(0).sample(inputs, 200 if name == "e2e" else 8000)
        )
        extra = ("--max_new_tokens", 48, "--per_device_train_batch_size", 4) if name == "e2e" else ("--r", 32)
        student = directory / f"{name}-student"
        run = "--teacher", directory / name, "--dataset", inputs, "--output_dir", student, "--num_train_epochs", 1
        _, seconds = run_command("train", *run, *extra, *QUIET)
        evaluation = "--dataset", write_jsonl(directory / "held_out.jsonl", held_out), "--compare_with_base"
        taught, learned = (
            json.loads(run_command("evaluate", "--adapter", x, *evaluation)[0]) for x in (directory / name, student)
        )
        start = taught.get("base_loss", 0.6931)  # a classifier with no head guesses
        share = (start - learned["eval_loss"]) / (start - taught["eval_loss"])
        report_result(options.results, task=name, teacher=taught, student=learned, share_of_gain=share, seconds=seconds)


if __name__ == "__main__":
    functions = [
        measure_feedback,
        measure_retrieval,
        measure_bank_training,
        measure_alternatives,
        measure_reading,
        measure_distillation,
    ]
    jobs = {function.__name__.removeprefix("measure_"): function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=jobs)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", default=["sst2", "e2e"], help="for distillation")
    parser.add_argument("--results", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        jobs[arguments.command](arguments, Path(scratch))
