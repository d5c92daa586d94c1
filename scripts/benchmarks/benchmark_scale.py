"""Seconds for each feature through Python, the command line and the server, on a small input and on ten times as much.

    python scripts/benchmarks/benchmark_scale.py --data DIR [--features classify embed ...]

DIR has the directory banking77. The command line runs in this process, so its time includes loading the model, but
not the imports. Python and the server predict with a loaded model. `reference` is the base model without this package.
"""

import argparse
import random
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from pathlib import Path

import openai
import torch
import transformers
from benchmark_commands import MINILM, QUIET, SMOL, run_command, write_jsonl
from benchmark_serving import CLIENT_COUNT, SERVE_COMMAND, post_json, start_server
from measuring import DEVICE, Jobs, Record, read_jsonl, report_result, time_job
from sentence_transformers import CrossEncoder, SentenceTransformer

from peft_loraxs.inference import Predictor, evaluate_adapter, evaluate_bank
from peft_loraxs.training import create_bank, merge_classes, train_adapter, train_bank

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
FACTORS = (1, 10)
TOKEN_COUNT = 16


def post_requests(port: int, path: str, bodies: list[Record]) -> None:
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        list(pool.map(partial(post_json, port, path), bodies))


def convert_to_retrieval(row: Record) -> Record:
    return {"query": row["text"], "document": row["label"].replace("_", " ")}


def convert_to_feedback(row: Record) -> Record:
    return {"prompt": row["text"], "chosen": row["label"].replace("_", " "), "rejected": "I cannot help with that."}


def convert_to_completion(row: Record) -> Record:
    return {"prompt": row["text"], "completion": f" {row['label'].replace('_', ' ')}"}


class Features:
    """Each `iter_` method yields a size and its jobs, which are timed before the next size is prepared."""

    def __init__(self, data: Path, directory: Path) -> None:
        rows = read_jsonl(data / "banking77" / "train.jsonl")
        self.rows = [{"text": row["text"], "label": row["category"]} for row in rows]
        random.Random(0).shuffle(self.rows)
        self.directory = directory

    def create_path(self, suffix: str = "") -> Path:
        return self.directory / f"{uuid.uuid4().hex}{suffix}"

    def iter_training(
        self, model: str, row_count: int, convert_row: Callable[[Record], Record], **options: object
    ) -> Iterator[tuple[int, Jobs]]:
        flags = [part for name, value in options.items() for part in (f"--{name}", value)]
        for factor in FACTORS:
            path = write_jsonl(self.create_path(".jsonl"), list(map(convert_row, self.rows[: factor * row_count])))
            command = "train", "--model_name_or_path", model, "--dataset", path, "--output_dir", self.create_path()
            python = partial(train_adapter, model, path, self.create_path(), disable_tqdm=True, **options)
            yield factor * row_count, {"python": python, "command": partial(run_command, *command, *flags, *QUIET)}

    def iter_distillation(self) -> Iterator[tuple[int, Jobs]]:
        train_adapter(MINILM, self.rows[-500:], teacher := self.create_path(), max_steps=1)
        return self.iter_training(MINILM, 100, lambda row: {"text": row["text"]}, teacher=teacher, num_train_epochs=1)

    def build_user_rows(self, user_count: int) -> list[Record]:
        """Each user has five rows for each of four intents."""
        by_label: dict[str, list[Record]] = {}
        for row in self.rows:
            by_label.setdefault(row["label"], []).append(row)
        return [
            row | {"user": f"user{user}"}
            for user in range(user_count)
            for group in random.Random(user).sample(list(by_label.values()), 4)
            for row in random.Random(user).sample(group, 5)
        ]

    def iter_bank_reports(self) -> Iterator[tuple[int, Jobs]]:
        train_bank(MINILM, self.build_user_rows(10 * FACTORS[-1]), bank := self.create_path(), "user")
        for user_count in (10 * factor for factor in FACTORS):
            path = write_jsonl(self.create_path(".jsonl"), self.build_user_rows(user_count))
            flags = "--adapter", bank, "--dataset", path, "--adapter_column", "user"
            jobs = {
                "python": partial(evaluate_bank, bank, path, "user"),
                "command": partial(run_command, "evaluate", *flags),
            }
            yield (
                user_count,
                jobs | {"predict": partial(run_command, "predict", *flags, "--output_file", self.create_path(".csv"))},
            )

    def iter_jobs(self) -> Iterator[tuple[int, Jobs]]:
        """Signups through one worker, and then a merge of two classes for each of those users."""
        create_bank(MINILM, bank := self.create_path(), "classification")
        with start_server(
            [*SERVE_COMMAND, "--adapter", str(bank), "--training_workers", "1", "--api_key", "key"]
        ) as port:
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="key")

            def sign_up(users: dict[str, tuple[Record, ...]]) -> None:
                for name, rows in users.items():
                    body = {"training_rows": rows}
                    job = client.fine_tuning.jobs.create(model=MINILM, suffix=name, training_file=None, extra_body=body)
                while client.fine_tuning.jobs.retrieve(job.id).finished_at is None:
                    time.sleep(0.1)

            def merge_over_http(name: str, target: str, source: str) -> None:
                client.post(
                    "/bank/classes/merge", body={"model": name, "target": target, "sources": [source]}, cast_to=object
                )

            def merge_all(
                merge: Callable[[str, str, str], object], users: dict[str, tuple[Record, ...]], row: int
            ) -> None:
                for name, rows in users.items():
                    merge(name, rows[0]["label"], rows[row]["label"])

            for user_count in (1, *(10 * factor for factor in FACTORS)):  # the first waits for the worker to start
                users = {uuid.uuid4().hex: rows for rows in batched(self.build_user_rows(user_count), 20)}
                merges = {"python": partial(merge_classes, bank), "server": merge_over_http}
                jobs = {
                    f"merge, {key}": partial(merge_all, x, users, 5 * i) for i, (key, x) in enumerate(merges.items(), 1)
                }
                yield user_count, {"signup, server": partial(sign_up, users)} | jobs

    def iter_reranking(self) -> Iterator[tuple[int, Jobs]]:
        rows = [{"query": "my card", "document": row["text"], "label": "card" in row["label"]} for row in self.rows]
        bank = self.create_bank(RERANKER, rows[:32], max_steps=2)
        predictor, reference = Predictor.from_pretrained(bank, name="user"), CrossEncoder(RERANKER, device=DEVICE)
        with start_server([*SERVE_COMMAND, "--adapter", str(bank)]) as port:
            for count in (100 * factor for factor in FACTORS):
                texts, path = (
                    [row["document"] for row in rows[-count:]],
                    write_jsonl(self.create_path(".jsonl"), rows[-count:]),
                )
                flags = (
                    "--adapter",
                    bank,
                    "--name",
                    "user",
                    "--dataset",
                    path,
                    "--output_file",
                    self.create_path(".csv"),
                )
                jobs = {
                    "reference": partial(reference.rank, "my card", texts),
                    "python": partial(predictor.rank_documents, "my card", texts),
                }
                body = {"model": "user", "query": "my card", "documents": texts}
                yield (
                    count,
                    jobs
                    | {
                        "command": partial(run_command, "predict", *flags),
                        "server": partial(post_json, port, "/v1/rerank", body),
                    },
                )

    def iter_bank_training(self) -> Iterator[tuple[int, Jobs]]:
        for user_count in (10 * factor for factor in FACTORS):
            path = write_jsonl(self.create_path(".jsonl"), self.build_user_rows(user_count))
            command = "train", "--model_name_or_path", MINILM, "--dataset", path, "--adapter_column", "user"
            python = partial(train_bank, MINILM, path, self.create_path(), "user")
            yield (
                user_count,
                {"python": python, "command": partial(run_command, *command, "--bank", self.create_path())},
            )

    def create_bank(self, model: str, rows: list[Record], **options: object) -> Path:
        train_bank(model, [row | {"user": "user"} for row in rows], bank := self.create_path(), "user", **options)
        return bank

    def iter_evaluation(self) -> Iterator[tuple[int, Jobs]]:
        bank = self.create_bank(MINILM, self.rows[:500], max_steps=1)
        for row_count in (200 * factor for factor in FACTORS):
            path = write_jsonl(self.create_path(".jsonl"), self.rows[-row_count:])
            command = partial(run_command, "evaluate", "--adapter", bank, "--name", "user", "--dataset", path)
            yield row_count, {"python": partial(evaluate_adapter, bank, path, "user"), "command": command}

    def iter_prediction(self, feature: str) -> Iterator[tuple[int, Jobs]]:
        model, convert_row, text_count, route = {
            "classify": (MINILM, dict, 200, "/v1/classify"),
            "embed": (MINILM, convert_to_retrieval, 200, "/v1/embeddings"),
            "generate": (SMOL, convert_to_completion, 8, "/v1/completions"),
        }[feature]
        bank = self.create_bank(model, list(map(convert_row, self.rows[:500])), max_steps=1)
        predictor, is_generation = Predictor.from_pretrained(bank, name="user"), feature == "generate"
        predict = getattr(predictor, f"{feature}_texts")
        predict = partial(predict, max_new_tokens=TOKEN_COUNT) if is_generation else predict
        reference = load_generator() if is_generation else SentenceTransformer(MINILM, device=DEVICE).encode
        with start_server([*SERVE_COMMAND, "--adapter", str(bank)]) as port:
            for factor in (1, *FACTORS):  # the first only warms up
                texts = [row["text"] for row in self.rows[-factor * text_count :]]
                path = write_jsonl(self.create_path(".jsonl"), [{"text": text} for text in texts])
                command = (
                    "predict",
                    "--adapter",
                    bank,
                    "--name",
                    "user",
                    "--dataset",
                    path,
                    "--max_new_tokens",
                    TOKEN_COUNT,
                )
                jobs: Jobs = {"reference": partial(reference, texts), "python": partial(predict, texts)}
                jobs["command"] = partial(run_command, *command, "--output_file", self.create_path(".jsonl"))
                settings = {"model": "user"} | ({"max_tokens": TOKEN_COUNT, "temperature": 0} if is_generation else {})
                for size in (1,) if is_generation else (1, 128):
                    key = "prompt" if is_generation else "input"
                    bodies = [settings | {key: part} for part in batched(texts, size)]
                    jobs[f"server, {size} in a request"] = partial(post_requests, port, route, bodies)
                yield len(texts), jobs


def load_generator() -> Callable[[list[str]], object]:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, device_map=DEVICE, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, padding_side="left", pad_token="<|endoftext|>")

    def generate_texts(texts: list[str]) -> None:
        for batch in batched(sorted(texts, key=len), 16):
            inputs = tokenizer(list(batch), padding=True, return_tensors="pt").to(DEVICE)
            model.generate(**inputs, max_new_tokens=TOKEN_COUNT)

    return generate_texts


FEATURES: dict[str, Callable[[Features], Iterator[tuple[int, Jobs]]]] = {
    "classify": lambda x: x.iter_prediction("classify"),
    "embed": lambda x: x.iter_prediction("embed"),
    "generate": lambda x: x.iter_prediction("generate"),
    "evaluate": Features.iter_evaluation,
    "train_classifier": lambda x: x.iter_training(MINILM, 200, dict, num_train_epochs=1),
    "train_retrieval": lambda x: x.iter_training(MINILM, 100, convert_to_retrieval, num_train_epochs=1),
    "train_completion": lambda x: x.iter_training(SMOL, 16, convert_to_completion, num_train_epochs=1),
    "train_feedback": lambda x: x.iter_training(SMOL, 8, convert_to_feedback, num_train_epochs=1),
    "distil": Features.iter_distillation,
    "train_bank": Features.iter_bank_training,
    "evaluate_bank": Features.iter_bank_reports,
    "rerank": Features.iter_reranking,
    "jobs": Features.iter_jobs,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=list(FEATURES))
    parser.add_argument("--results", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        features = Features(arguments.data, Path(scratch))
        for feature_name in arguments.features:
            for input_size, interfaces in FEATURES[feature_name](features):
                seconds = {name: time_job(job)[1] for name, job in interfaces.items()}
                report_result(arguments.results, feature=feature_name, size=input_size, seconds=seconds)
