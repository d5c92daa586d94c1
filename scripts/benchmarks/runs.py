"""One fine-tuning run of any PEFT method, through the same `AdapterTrainer` as `loraxs train`."""

import random
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import peft
import torch
import transformers
from measuring import DEVICE, Record, read_jsonl
from peft import PeftModel

from peft_loraxs import LoraXSConfig, disable_base_dropout
from peft_loraxs.data.columns import DataOptions, Table
from peft_loraxs.data.labels import SINGLE
from peft_loraxs.data.rows import ExampleStore
from peft_loraxs.inference.loading import ModelOptions
from peft_loraxs.layers.heads import pool_tokens
from peft_loraxs.optim.rates import derive_head_rates
from peft_loraxs.tasks import create_task
from peft_loraxs.tasks.base import EncodingOptions, Metrics, Task
from peft_loraxs.tasks.classification import expand_targets
from peft_loraxs.training import AdapterTrainer, head_fit
from peft_loraxs.training.features import ClassLayer

TEXT_COLUMNS = ("text", "question", "sentence", "sentence1", "sentence2", "prompt")


@dataclass
class Workload:
    """`tuning` is split off the training data to choose settings on. `validation` is only ever reported."""

    train: list[Record]
    tuning: list[Record]
    validation: list[Record]
    model_name: str
    dtype: str = "bfloat16"  # of the frozen weights. Whatever is trained stays in float32.

    @classmethod
    def from_directory(cls, directory: Path, model_name: str, tuning_count: int) -> Self:
        rows, validation = (
            list(map(convert_row, read_jsonl(directory / f"{split}.jsonl"))) for split in ("train", "validation")
        )
        key = next(iter(rows[0]))
        by_input = {row[key]: row for row in rows}  # an input with several references must not be on both sides
        tuning = random.Random(0).sample(list(by_input.values()), min(tuning_count, len(by_input) // 5))
        tuning_inputs = {row[key] for row in tuning}
        random.Random(0).shuffle(validation)  # so that its first rows are a fair sample
        return cls([row for row in rows if row[key] not in tuning_inputs], tuning, validation, model_name)

    @property
    def task_type(self) -> str:
        return "SEQ_CLS" if "label" in self.train[0] else "CAUSAL_LM"

    def load_base_model(self, **options: object) -> transformers.PreTrainedModel:
        loader = transformers.AutoModelForCausalLM
        if self.task_type == "SEQ_CLS":
            loader, highest = transformers.AutoModelForSequenceClassification, max(x["label"] for x in self.train)
            options["num_labels"] = 1 if isinstance(highest, float) else highest + 1
        return loader.from_pretrained(self.model_name, dtype=self.dtype, device_map=DEVICE, **options)


def convert_row(row: Record) -> Record:
    texts = [row[name] for name in TEXT_COLUMNS if name in row]
    if "label" in row:
        return dict(zip(("text", "text_pair"), texts, strict=False)) | {"label": row["label"]}
    return {"prompt": f"{texts[0]}\n", "completion": row["completion"]}


def create_model(workload: Workload, method: str, rank: int) -> PeftModel:
    """Adapt every linear layer of the blocks."""
    base = workload.load_base_model().float()  # PSOFT's SVD needs it
    targets = [n for n, m in base.named_modules() if isinstance(m, torch.nn.Linear) and ".layer" in n]
    options = {"task_type": workload.task_type, "target_modules": targets}
    outputs = [name for name in targets if name.endswith("down_proj") or ("output" in name and "attention" not in name)]
    configs = {
        "LoRA-XS": lambda: LoraXSConfig(r=rank, **options),
        "LoRA": lambda: peft.LoraConfig(r=rank, lora_alpha=rank, **options),
        "VeRA": lambda: peft.VeraConfig(r=rank, save_projection=False, **options),
        "IA3": lambda: peft.IA3Config(feedforward_modules=outputs, **options),
        "PSOFT": lambda: peft.PsoftConfig(r=rank, psoft_alpha=rank, **options),
    }
    return peft.get_peft_model(base, configs[method]())


def use_mean_pooling(model: PeftModel) -> None:
    """Replace BERT's pooler by the normalized token mean, which is what `loraxs train` uses on a sentence encoder."""

    def replace_pooler_output(body: torch.nn.Module, args: tuple, kwargs: Record, output: Record) -> None:
        output["pooler_output"] = pool_tokens(output["last_hidden_state"], kwargs["attention_mask"], "mean")

    model.get_base_model().base_model.register_forward_hook(replace_pooler_output, with_kwargs=True)


def fit_class_layer(model: PeftModel, workload: Workload, seed: int) -> None:
    """Fit the last layer on frozen features, as `loraxs train` does before its first step."""
    class_count = model.config.num_labels
    rows = random.Random(seed).sample(workload.train, 1000 + 10 * class_count)
    task, examples = encode_rows(model, rows)
    layer, split = ClassLayer(task), len(rows) // 10
    features = layer.compute_features(examples)
    targets = expand_targets(torch.tensor([example["labels"] for example in examples]), class_count)
    fit = partial(head_fit.fit_head, features[split:], targets[split:], SINGLE, True)
    factor = head_fit.choose_penalty_factor(fit, features[:split], targets[:split], SINGLE)
    layer.write_head(head_fit.fit_head(features, targets, SINGLE, True, factor))


def create_adamw(model: PeftModel, rate: float) -> torch.optim.Optimizer:
    """A task head gets the rates that `create_optimizer` would give it."""
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    head = [trainable.pop(name) for name in list(trainable) if "modules_to_save" in name]
    rates = derive_head_rates(model)
    groups = [{"params": list(trainable.values())}, *({"params": [p], "lr": rates[p]} for p in head)]
    return torch.optim.AdamW(groups, rate, weight_decay=0, fused=True)


def encode_rows(model: PeftModel, rows: list[Record]) -> tuple[Task, ExampleStore]:
    options = EncodingOptions(max_length=None if model.can_generate() else 128)
    task = create_task(model, ModelOptions().load_tokenizer(model), options)
    return task, task.build_examples(Table(DataOptions(), rows), "The rows")


def train_model(
    model: PeftModel,
    workload: Workload,
    optimizer: torch.optim.Optimizer,
    step_count: int,
    batch_size: int,
    seed: int,
    base_dropout: bool = False,
) -> None:
    if not base_dropout:
        disable_base_dropout(model)
    for parameter in model.parameters():
        if not parameter.requires_grad and parameter.is_floating_point():
            parameter.data = parameter.data.to(getattr(torch, workload.dtype))
    task, examples = encode_rows(model, workload.train)
    settings = {"max_steps": step_count, "per_device_train_batch_size": batch_size, "warmup_steps": 0.05, "seed": seed}
    settings |= {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "remove_unused_columns": False}
    with tempfile.TemporaryDirectory() as directory:
        trainer = AdapterTrainer(task, transformers.TrainingArguments(directory, **settings), examples)
        trainer.optimizer = optimizer
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def evaluate_model(model: PeftModel, rows: list[Record]) -> Metrics:
    task, examples = encode_rows(model, rows)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=task.root.dtype == torch.bfloat16):
        return task.compute_metrics(task.score_examples(examples, 32))
