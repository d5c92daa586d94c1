"""Sends each row through its own adapter's copy of a module in modules_to_save."""

from collections import defaultdict
from typing import cast

import torch
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel

from ..compat.torch_internals import get_children, has_forward_hook
from ..config import LoraXSConfig
from ..layers.heads import HeadPooling, get_module_wrappers, is_classifier, pool_tokens
from ..layers.route import current


class _HeadRouter:
    """A forward hook. It stays on its module: adding and removing it around each call would race with other threads."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(
        self, wrapper: ModulesToSaveWrapper, args: tuple[Tensor, ...], kwargs: dict[str, object], output: Tensor
    ) -> Tensor:
        if (route := current.route) is None:
            active = [] if wrapper.disable_adapters else wrapper.active_adapters
            head = get_children(wrapper.modules_to_save).get(active[0]) if active else None
            if head is None or "loraxs_pooling" not in vars(head):
                return output
            return _call_pooled_head(head, _take_token_states(), output)
        chosen = route.heads.get(self.name, {})
        head_rows = defaultdict(list)
        for row in range(route.size):
            head_rows[chosen.get(row, wrapper.original_module)].append(row)
        states = _take_token_states() if any("loraxs_pooling" in vars(head) for head in head_rows) else (output, None)
        if len(head_rows) > 1 and (not isinstance(output, Tensor) or not args or len(args[0]) % route.size):
            raise ValueError(f"Mixed batches cannot split {self.name} between adapters.")

        def call_head(head: nn.Module, rows: list[int]) -> Tensor:
            def select_rows(tensor: Tensor) -> Tensor:
                return tensor if len(head_rows) == 1 else tensor.unflatten(0, (route.size, -1))[rows].flatten(0, 1)

            if "loraxs_pooling" in vars(head):
                mask = None if states[1] is None else select_rows(states[1])
                return _call_pooled_head(head, (select_rows(states[0]), mask), output)
            return head(*map(select_rows, args[:1]), *args[1:], **kwargs)

        parts = [call_head(head, rows) for head, rows in head_rows.items()]
        return parts[0] if len(parts) == 1 else restore_batch_order(parts, list(head_rows.values()))


def _take_token_states() -> tuple[Tensor, Tensor | None]:
    states = current.token_states
    current.token_states = None
    if states is None:
        raise ValueError("A head with `pooling` reads the body's output, so it cannot be called without the model.")
    return states


def _call_pooled_head(head: nn.Module, states: tuple[Tensor, Tensor | None], output: Tensor) -> Tensor:
    pooling: HeadPooling = vars(head)["loraxs_pooling"]
    layer = cast(nn.Linear, head.get_submodule(pooling.class_layer))
    logits = layer(pool_tokens(*states, pooling.mode).to(layer.weight.dtype))
    # A decoder scores every token, and then selects the last one.
    return logits if output.ndim == 2 else logits[:, None].expand(-1, output.shape[1], -1)


def route_heads(root: nn.Module) -> None:
    for name, wrapper in get_module_wrappers(root).items():
        if not has_forward_hook(wrapper, _HeadRouter):
            wrapper.register_forward_hook(_HeadRouter(name), with_kwargs=True)


def register_token_state_hook(root: PreTrainedModel, config: LoraXSConfig) -> None:
    if config.pooling and is_classifier(root) and not has_forward_hook(root.base_model, _TokenStateRecorder):
        root.base_model.register_forward_hook(_TokenStateRecorder(), with_kwargs=True)


class _TokenStateRecorder:
    """A forward hook on the body. Architectures pass their heads neither all token states nor the mask."""

    def __call__(self, body: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: tuple) -> None:
        current.token_states = output[0], kwargs.get("attention_mask", args[1] if len(args) > 1 else None)


def restore_batch_order(parts: list[Tensor], rows: list[list[int]], filler: float = -torch.inf) -> Tensor:
    """One batch from the results for groups of its rows. Those with fewer classes or tokens are filled up."""
    width = max(part.shape[-1] for part in parts)
    parts = [part if part.ndim < 2 else pad(part, (0, width - part.shape[-1]), value=filler) for part in parts]
    by_sample = torch.cat([part.unflatten(0, (len(group), -1)) for part, group in zip(parts, rows, strict=True)])
    order = torch.tensor([row for group in rows for row in group]).argsort()
    return by_sample[order.to(by_sample.device)].flatten(0, 1)
