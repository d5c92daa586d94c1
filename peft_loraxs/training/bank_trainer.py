"""`BankTrainer`: many users' adapters in the same batches."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset
from transformers import TrainingArguments
from transformers.trainer_utils import TrainOutput

from ..bank import AdapterBank, BankError
from ..bank.bank import check_name
from ..basis.arithmetic import get_working_dtype
from ..checkpoint.model_state import get_base_model
from ..checkpoint.vectors import (
    AdapterVector,
    Head,
    attach_metadata,
    get_vector_metadata,
    replace_classes,
    replace_head,
    rescale_vector,
    to_plain_tensor,
    validate_vector,
)
from ..compat.torch_internals import BatchNorm
from ..compat.trainer import ExternalStateTrainer
from ..data.labels import MULTIPLE
from ..layers import get_adapted_layers
from ..layers.heads import get_class_layer, get_class_layer_name, get_module_wrappers
from ..layers.route import AdapterRoute
from ..mixed_batch.architectures import supports_one_pass
from ..mixed_batch.calls import can_slice, group_rows_by_name, slice_inputs
from ..mixed_batch.head_routing import restore_batch_order
from ..optim import disable_base_dropout
from ..optim.rates import (
    DEFAULT_HEAD_RATE,
    REFINING_RATE_FACTOR,
    derive_classifier_rate,
    derive_rates,
    measure_input_size,
)
from ..tasks.batching import Batch, split_by_length
from ..tasks.generation import compute_label_losses, get_targets, has_router_loss
from .user_batch import UserBatch, UserBatchOptimizer

_VALUES_FILE = "cohort.safetensors"


class _PassResult(NamedTuple):
    users: Tensor  # the user of each example
    rows: list[int]  # its index in the batch
    losses: Tensor
    counts: Tensor
    logits: Tensor


class BankTrainer(ExternalStateTrainer):
    """A Trainer for a dataset in which a column names each example's adapter. `train()` ends by writing the bank.

    Args:
        model: A LoRA-XS model or a bare base model. Its own parameters do not change.
        bank: Where the results go.
        adapter_column: The column of names.
        start_from: A vector, or a name in the bank, that every adapter starts from. With None, each continues from
            its entry in the bank, or starts from the bank's pooled adapter, or else at zero.
        lr: The rate for R. None takes `args.learning_rate` if that is not Trainer's default. Otherwise it derives one,
            as `create_optimizer` does, and takes a quarter of it with `start_from` or a pooled adapter.
        head_lr: The rate for each user's own classifier. None derives one.
        classes: The class names of each user, in the order of that user's labels. By default, those of their start.
        base_dropout: Keep the base model's dropout, which is otherwise disabled in place.
        **kwargs: Trainer's own arguments.
    """

    def __init__(
        self,
        model: nn.Module,
        bank: AdapterBank,
        adapter_column: str = "adapter",
        start_from: Tensor | str | None = None,
        lr: float | None = None,
        head_lr: float | None = None,
        classes: Mapping[str, Sequence[str]] | None = None,
        base_dropout: bool = False,
        **kwargs: object,
    ) -> None:
        source = getattr(getattr(model, "base_model", None), "adapter_source", None)
        super().__init__(model=model if source and source.schema is bank.schema else bank.attach(model), **kwargs)
        if self.args.fp16:
            raise ValueError("With fp16, one user's overflow would change the loss scale for all. Use bf16.")
        if self.args.world_size > 1 or self.args.n_gpu > 1:
            raise ValueError("Joint training runs on one device. Start one process for each, with its own users.")
        if lr is None and self.args.learning_rate != TrainingArguments.learning_rate:
            lr = self.args.learning_rate
        self.bank = bank
        self.extra_column = adapter_column
        self.lr = lr
        self.head_lr = head_lr
        self.root = get_base_model(self.model)
        self.attachment = self.model.base_model.adapter_source
        self.data_collator: Callable = _NameCollator(self.data_collator, adapter_column)
        self.conflicts: list[str] = []
        self.failures: list[str] = []
        self._is_one_pass = supports_one_pass(self.root) and not has_router_loss(self.root)
        self._reject_merged_adapters()
        if not base_dropout:
            disable_base_dropout(self.model)
        names = [] if self.train_dataset is None else _list_names(self.train_dataset, adapter_column)
        if names:
            bank.check_writable()
        entries, self.versions = bank.get_versioned(names)
        self._is_refining = start_from is not None or bank.settings.shares_pooled
        initial = build_start_vector(bank, self.root) if start_from is None else self._convert_start(start_from)
        starts = {name: entries.get(name, initial) if start_from is None else initial for name in names}
        for name in starts.keys() & (classes or {}):
            if (head := starts[name].head) is None or (class_layer := get_class_layer_name(self.root)) is None:
                raise ValueError("Only a classifier can be given classes.")
            starts[name] = replace_head(starts[name], replace_classes(head, (classes or {})[name], class_layer))
        # Of modules_to_save, each trains a classifier's last layer, any other task head, or nothing of a generator.
        keys = sorted(key for key, tensor in self.bank.schema.shared.others.items() if tensor.is_floating_point())
        if (class_layer := get_class_layer_name(self.root)) is not None:
            keys = [key for key in keys if key.rpartition(".")[0] == class_layer]
        self.users = UserBatch(starts, [] if self.root.can_generate() else keys, self.attachment.device)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:  # type: ignore[has-type]
            adapters = self.attachment.adapters
            limits = (self.args.weight_decay, self.args.max_grad_norm)
            lr = (
                derive_rates(adapters)[0] * (REFINING_RATE_FACTOR if self._is_refining else 1)
                if self.lr is None
                else self.lr
            )
            self.optimizer = UserBatchOptimizer(self.users, adapters, lr, self._derive_head_rates(), *limits)
        self._user_optimizer = getattr(self.optimizer, "optimizer", self.optimizer)
        if not isinstance(self._user_optimizer, UserBatchOptimizer):
            raise ValueError("BankTrainer keeps an optimizer state for each user, so it cannot take another optimizer.")
        return self.optimizer

    def train(self, *args: object, **kwargs: object) -> TrainOutput:
        """Write each trained user. Those with a NaN gradient or a concurrent change are named in a `BankError`."""
        self._reject_merged_adapters()
        output = super().train(*args, **kwargs)
        self.failures = [name for name, row in self.users.rows.items() if row in self.users.failed_rows]
        trained = [
            name for name, row in self.users.rows.items() if self.users.is_trained[row] and name not in self.failures
        ]
        self.conflicts = self.bank.update_unchanged(
            {name: self.users.get_vector(name) for name in trained}, self.versions
        )
        causes = {
            "were changed or deleted during training, and keep that change (`trainer.conflicts`)": self.conflicts,
            "had a NaN or infinite gradient, and were not written (`trainer.failures`)": self.failures,
        }
        if problems := [f"{len(names)} entries {cause}: {names[:20]}." for cause, names in causes.items() if names]:
            raise BankError(f"{' '.join(problems)} All others are written.")
        return output

    def training_step(
        self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Tensor | None = None
    ) -> Tensor:
        if not model.training:
            model.train()
        for module in self.root.modules():
            if isinstance(module, BatchNorm):  # batch statistics would mix the users
                module.eval()
        inputs = self.move_to_device(inputs)
        names = inputs.pop(self.extra_column)
        indices = {row: index for index, row in enumerate(dict.fromkeys(self.users.rows[name] for name in names))}
        values = self.users.values[list(indices)].requires_grad_()
        heads = [self.users.get_head(row, row_values) for row, row_values in zip(indices, values, strict=True)]
        users = [indices[self.users.rows[name]] for name in names]
        total = values.new_zeros(())
        counts = values.new_zeros(len(indices))
        # Checkpointed layers run again during the backward pass, which must stay on this thread to see the route.
        with torch.autograd.set_multithreading_enabled(False):
            for result in self._iter_passes(inputs, users, values, heads, is_training=True):
                result.losses.sum().backward()
                total = total + result.losses.detach().sum()
                counts = counts.index_add(0, result.users, result.counts.to(counts))
        assert values.grad is not None
        self._user_optimizer.accumulate_gradients(list(indices), values.grad, counts)
        return total / counts.sum().clamp_min(1) / self.current_gradient_accumulation_steps

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, **_: object
    ) -> Tensor | tuple[Tensor, Batch]:
        """For evaluation: each example with its own adapter, from this run or else from the bank."""
        inputs = dict(inputs)
        names = inputs.pop(self.extra_column)
        vectors = {x: self.users.get_vector(x) if x in self.users.rows else self.bank[x] for x in dict.fromkeys(names)}
        values = torch.stack([to_plain_tensor(vector).to(self.attachment.device) for vector in vectors.values()])
        users = list(map(list(vectors).index, names))
        heads = [vector.head for vector in vectors.values()]
        results = list(self._iter_passes(inputs, users, values, heads, is_training=False))
        losses, counts = (torch.cat([getattr(result, name) for result in results]) for name in ("losses", "counts"))
        logits = restore_batch_order([result.logits for result in results], [result.rows for result in results])
        loss = losses.sum() / counts.sum().clamp_min(1)
        return (loss, {"logits": logits}) if return_outputs else loss

    def save_values(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        tensors = {"values": self.users.values, "is_trained": self.users.is_trained}
        state = {"versions": json.dumps(self.versions), "failed_rows": json.dumps(list(self.users.failed_rows))}
        safetensors.torch.save_file(tensors, directory / _VALUES_FILE, self._get_identity() | state)

    def load_values(self, directory: Path) -> None:
        with safetensors.safe_open(directory / _VALUES_FILE, "pt") as file:
            if not self._get_identity().items() <= file.metadata().items():
                raise ValueError(f"{directory} was written for other users or another bank's basis.")
            self.users.values.copy_(file.get_tensor("values"))
            self.users.is_trained = file.get_tensor("is_trained")
            self.users.failed_rows.update(json.loads(file.metadata().get("failed_rows", "[]")))
            self.versions = json.loads(file.metadata()["versions"])  # a write since then is a conflict too

    def _iter_passes(
        self, inputs: Batch, users: list[int], values: Tensor, heads: list[Head | None], is_training: bool
    ) -> Iterator[_PassResult]:
        """Run the batch in groups of similar length or, on a model that could mix its samples, once for each user."""
        size = len(users)
        vectors = values[:, : self.bank.vector_size]
        is_sliced = self._is_one_pass or can_slice(self.root, inputs, size)
        groups = None if self._is_one_pass else list(group_rows_by_name(users).values())
        can_trim = is_training and not (self.root.config.is_encoder_decoder or self.args.neftune_noise_alpha)
        if is_sliced and can_trim:
            parts = split_by_length(inputs, groups)
        else:
            parts = [
                (rows, slice_inputs(inputs, rows) if is_sliced else inputs) for rows in groups or [list(range(size))]
            ]
        for rows, part in parts:
            part_users = [users[row] for row in rows]
            routed = part_users if self._is_one_pass else part_users[:1]
            route = AdapterRoute(len(routed), self.attachment.config.lora_dropout if is_training else 0.0)
            self.attachment.add_matrices(route, range(len(routed)), vectors[routed])
            for user, indices in group_rows_by_name(routed).items():
                if (head := heads[user]) is not None:
                    self.attachment.add_head(route, self.root, indices, head["tensors"])
            types = [head and head["problem_type"] or self.root.config.problem_type for head in heads]
            is_multi_label = torch.tensor(
                [types[user] == MULTIPLE for user in (part_users if is_sliced else users)], device=values.device
            )
            with route.activate():
                with self.compute_loss_context_manager():
                    results = self._compute_losses(part, is_multi_label)
                losses, counts, logits = results if is_sliced else (result[rows] for result in results)
                yield _PassResult(torch.tensor(part_users, device=values.device), rows, losses, counts, logits)

    def _compute_losses(self, batch: Batch, is_multi_label: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each example's summed loss, its number of labels, and the logits."""
        if "labels" not in batch:
            raise ValueError("Joint training needs `labels` in each batch.")
        if not batch["labels"].is_floating_point():
            losses, logits = compute_label_losses(self.model, self.root, batch)
            return losses, (get_targets(self.root, batch) != -100).view(len(losses), -1).sum(1), logits
        logits = self.model(**batch | {"labels": None}).logits
        is_output = ~logits.isneginf()  # a user with fewer outputs than the widest has -inf in the other columns
        scores = logits.to(get_working_dtype(logits.dtype)).where(is_output, 0)
        labels = batch["labels"].reshape(len(scores), -1).to(scores)
        labels = functional.pad(labels, (0, scores.shape[1] - labels.shape[1]))
        cross_entropies = functional.binary_cross_entropy_with_logits(scores, labels, reduction="none")
        losses = cross_entropies.where(is_multi_label[:, None], (scores - labels).square())
        return (losses * is_output).sum(1) / is_output.sum(1), scores.new_ones(len(scores)), logits

    def _convert_start(self, start_from: Tensor | str) -> AdapterVector:
        if isinstance(start_from, str):
            return self.bank[start_from]
        default = build_start_vector(self.bank, self.root, use_pooled=False)
        metadata = get_vector_metadata(start_from)
        values = validate_vector(start_from, self.bank.vector_size, default.dtype).cpu()
        values = rescale_vector(values, metadata, default.origin, self.bank.schema.sizes)
        return attach_metadata(values, {**default.origin, "head": (metadata and metadata["head"]) or default.head})

    def _reject_merged_adapters(self) -> None:
        if any(layer.merged_adapters for layer in get_adapted_layers(self.root)):
            raise ValueError(
                "An adapter is merged into the model, and every user would train on top of it. Unmerge it."
            )

    def _derive_head_rates(self) -> list[float]:
        class_layer = get_class_layer(self.root, self.model.active_adapters[0])
        if self.head_lr is not None or class_layer is None:
            return [DEFAULT_HEAD_RATE if self.head_lr is None else self.head_lr] * len(self.users.rows)
        size = measure_input_size(self.root, class_layer[1])
        key = f"{class_layer[0]}.weight"
        return [derive_classifier_rate(size, len(head["tensors"][key])) for head in self.users.heads if head]

    def _get_identity(self) -> dict[str, str]:
        metadata = self.bank.schema.metadata
        labels = [head and head["labels"] for head in self.users.heads]
        basis = [metadata["fingerprints"].sum(1).tolist(), metadata["scalings"]]
        return {"names": json.dumps([list(self.users.rows), labels]), "basis": json.dumps(basis)}


def build_start_vector(bank: AdapterBank, root: nn.Module, use_pooled: bool = True) -> AdapterVector:
    """Return a new user's start, which holds no other user's data unless the operator has shared it."""
    if use_pooled and bank.settings.shares_pooled and (pooled := bank.pooled) is not None:
        return pooled
    vector = bank.schema.build_zero_vector()
    if vector.head is None or bank.has_default_head:
        return vector
    originals = {
        key: tensor.detach().to("cpu", copy=True)
        for name, wrapper in get_module_wrappers(root).items()
        for key, tensor in wrapper.original_module.state_dict(prefix=f"{name}.").items()
    }
    head: Head = {**vector.head, "tensors": {key: originals[key] for key in vector.head["tensors"]}, "labels": None}
    if (class_layer := get_class_layer_name(root)) is not None:
        head = replace_classes(head, [f"LABEL_{index}" for index in range(len(vector.labels or "01"))], class_layer)
    return replace_head(vector, head)


@dataclass
class _NameCollator:
    """Collators cannot convert text to tensors, so the names bypass them."""

    collate: Callable[[list[dict[str, object]]], Mapping[str, object]]
    column: str

    def __call__(self, examples: Sequence[Mapping[str, object]]) -> dict[str, object]:
        batch = self.collate([{k: v for k, v in example.items() if k != self.column} for example in examples])
        return {**batch, self.column: [example[self.column] for example in examples]}


def _list_names(dataset: Dataset, column: str) -> list[str]:
    if not hasattr(dataset, "__len__"):
        raise ValueError("Joint training must know its users in advance, so the dataset needs a length.")
    if not len(dataset) or column not in dataset[0]:
        raise ValueError(f"The dataset is empty, or has no column {column!r}. Name the right one in adapter_column.")
    is_columnar = hasattr(dataset, "column_names")
    names = set(dataset[column] if is_columnar else (dataset[index][column] for index in range(len(dataset))))
    for name in names:
        check_name(name)
    return sorted(names)
