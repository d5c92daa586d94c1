"""One Trainer script with LoRA, and again with only its config changed.

python scripts/benchmarks/benchmark_drop_in.py --data DIR [--tasks seq2seq tokens images]

DIR has the directory e2e. The images are scikit-learn's handwritten digits.
"""

import argparse
import random
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers
from measuring import Record, read_jsonl, report_result
from sklearn.datasets import load_digits

from peft_loraxs import LoraXSConfig

SLOTS = ["name", "near", "food", "area", "eatType"]


class Workload(NamedTuple):
    load_model: Callable[[], transformers.PreTrainedModel]
    train: list[Record]
    held_out: list[Record]
    collator: Callable | None
    task_type: str | None
    targets: list[str]


def sample_descriptions(data: Path, split: str, count: int) -> list[Record]:
    return random.Random(0).sample(read_jsonl(data / "e2e" / f"{split}.jsonl"), count)


def build_seq2seq(data: Path) -> Workload:
    name = "google-t5/t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    train, held_out = (
        [dict(tokenizer(row["prompt"], text_target=row["completion"])) for row in sample_descriptions(data, *split)]
        for split in (("train", 240), ("validation", 48))
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    load_model = lambda: transformers.AutoModelForSeq2SeqLM.from_pretrained(name)  # noqa: E731
    return Workload(load_model, train, held_out, collator, "SEQ_2_SEQ_LM", ["q", "v"])


def build_tokens(data: Path) -> Workload:
    """Tag each token of a restaurant's description with the attribute whose value it spells."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def tag_row(row: Record) -> Record:
        tags = [0] * len(row["completion"])
        for slot, value in re.findall(r"(\w+)\[(.*?)\]", row["prompt"]):
            for match in re.finditer(re.escape(value), row["completion"], re.IGNORECASE) if slot in SLOTS else ():
                tags[match.start() : match.end()] = [1 + SLOTS.index(slot)] * len(value)
        tokens = dict(tokenizer(row["completion"], return_offsets_mapping=True))
        labels = [tags[start] if end else -100 for start, end in tokens.pop("offset_mapping")]
        return tokens | {"labels": labels}

    train, held_out = (list(map(tag_row, sample_descriptions(data, *x))) for x in (("train", 400), ("validation", 200)))
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    load_model = lambda: transformers.AutoModelForTokenClassification.from_pretrained(name, num_labels=6)  # noqa: E731
    return Workload(load_model, train, held_out, collator, "TOKEN_CLS", ["query", "value"])


def build_images(_: Path) -> Workload:
    digits = load_digits()
    pixels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1
    pixels = torch.nn.functional.interpolate(pixels, 56, mode="bilinear").expand(-1, 3, -1, -1)
    rows = [{"pixel_values": image, "labels": int(label)} for image, label in zip(pixels, digits.target, strict=True)]
    random.Random(0).shuffle(rows)
    model_class = transformers.AutoModelForImageClassification
    load_model = lambda: model_class.from_pretrained("facebook/dinov2-small", num_labels=10)  # noqa: E731
    return Workload(load_model, rows[:480], rows[-300:], None, None, ["q_proj", "v_proj", "query", "value"])


def train_and_score(workload: Workload, config: peft.PeftConfig) -> Record:
    transformers.set_seed(0)
    model = peft.get_peft_model(workload.load_model(), config)
    with tempfile.TemporaryDirectory() as directory:
        args = transformers.TrainingArguments(
            directory, learning_rate=1e-3, num_train_epochs=1, save_strategy="no", disable_tqdm=True
        )
        trainer = transformers.Trainer(model, args, workload.collator, workload.train)
        trainer.train()
        if workload.task_type == "SEQ_2_SEQ_LM":
            return {"loss": trainer.evaluate(workload.held_out)["eval_loss"]}
        logits, labels, metrics = trainer.predict(workload.held_out)
    return {"loss": metrics["test_loss"], "accuracy": float((logits.argmax(-1) == labels)[labels != -100].mean())}


if __name__ == "__main__":
    builders = {"seq2seq": build_seq2seq, "tokens": build_tokens, "images": build_images}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", choices=builders, default=list(builders))
    options = parser.parse_args()
    for task in options.tasks:
        workload = builders[task](options.data)
        shared = {"task_type": workload.task_type, "modules_to_save": None if workload.task_type else ["classifier"]}
        lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=workload.targets, **shared)
        for method, config in (("LoRA", lora), ("LoRA-XS", LoraXSConfig(**shared))):
            report_result(None, task=task, method=method, **train_and_score(workload, config))
