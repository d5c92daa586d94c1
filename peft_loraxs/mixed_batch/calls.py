"""Runs a call that has `adapter_names`: in one pass, or one adapter at a time, which is right on any architecture."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationConfig, PreTrainedModel
from transformers.utils import ModelOutput

from ..layers.route import AdapterRoute, current
from .architectures import supports_one_pass
from .head_routing import restore_batch_order
from .planning import Adapter, Plan, VectorSource

_MAIN_INPUTS = ("input_ids", "inputs", "inputs_embeds", "input_features", "input_values", "pixel_values")
# Inputs whose first axis is the batch. Images beside text are not: one sample may have several, and another none.
_PER_SAMPLE_INPUTS = {
    *("input_ids", "inputs", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids", "labels"),
    *("decoder_input_ids", "decoder_inputs_embeds", "decoder_attention_mask", "global_attention_mask"),
}
_ONE_PER_SAMPLE_ALONE = {"pixel_values", "input_features", "input_values"}
_PER_SAMPLE_OUTPUTS = ("logits", "last_hidden_state", "pooler_output", "pred_boxes", "predicted_depth", "sample")
_STATEFUL = ("cache", "past_key_values", "cache_params", "mems", "streamer", "return_dict_in_generate")


@dataclass(eq=False)
class _UnsplitRoute(AdapterRoute):
    plan: Plan | None = None


@contextmanager
def route_adapter_names(root: PreTrainedModel, names: Sequence[Adapter], source: VectorSource | None) -> Iterator[None]:
    """Around the call. PEFT passes the names here, and then calls the model without them."""
    if root.training:
        raise ValueError("Cannot pass `adapter_names` when the model is in training mode: call model.eval().")
    plan = Plan(root, names, source)
    error_message = f"This mixed batch reached the layers of {type(root).__name__} unsplit. Call forward or generate."
    route = (
        plan.build_route(names)
        if supports_one_pass(root)
        else _UnsplitRoute(len(names), error_message=error_message, plan=plan)
    )
    route.names_samples = True
    with route.activate():
        yield


def build_paged_cache_error(feature: str) -> ValueError:
    return ValueError(
        f"{feature} runs on another thread and reorders its requests, so it cannot follow adapter_names. Call "
        "`generate` with another cache, or use `loraxs serve`."
    )


def run(method: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The call itself: the base model or its `generate`."""
    route = current.route
    if route is not None and kwargs.get("cache_implementation") == "paged":
        raise build_paged_cache_error('cache_implementation="paged"')
    if route is not None and route.names_samples:
        check_batch_size(route.size, args, kwargs)
    if not isinstance(route, _UnsplitRoute) or route.plan is None:
        if route is not None and not isinstance(method, nn.Module):  # so that a compiled step sees all adapters alike
            route.terms = {
                name: [x._replace(matrix=x.matrix.detach()) for x in selected] for name, selected in route.terms.items()
            }
        return method(*args, **kwargs)
    if len(set(route.plan.names)) > 1:
        return run_per_adapter(route.plan, method, args, kwargs)
    with route.plan.build_route(route.plan.names[:1]).activate():
        return method(*args, **kwargs)


def group_rows_by_name(names: Sequence[Hashable]) -> dict[Any, list[int]]:
    groups = defaultdict(list)
    for row, name in enumerate(names):
        groups[name].append(row)
    return groups


def check_batch_size(size: int, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    inputs = (*args[:1], *(kwargs.get(key) for key in _MAIN_INPUTS))
    batch = next((value for value in inputs if isinstance(value, Tensor)), None)
    if batch is not None and len(batch) != size:
        raise ValueError(
            f"Length of `adapter_names` should be the same as the number of inputs, but got {size} and {len(batch)} "
            "respectively. (nn.DataParallel splits the inputs and not the names: use one process for each device.)"
        )


def can_slice(root: PreTrainedModel, inputs: Mapping[str, Any], size: int) -> bool:
    """Whether it is certain which part of every input belongs to which sample."""
    has_text = any(inputs.get(key) is not None for key in ("input_ids", "inputs_embeds"))
    keys = _PER_SAMPLE_INPUTS | (set() if has_text else _ONE_PER_SAMPLE_ALONE)
    return isinstance(root, PreTrainedModel) and all(
        (key in keys and value.shape[:1] == (size,))
        if isinstance(value, Tensor)
        else isinstance(value, None | int | float | str | GenerationConfig)
        for key, value in inputs.items()
    )


def slice_inputs(inputs: Mapping[str, Any], rows: list[int]) -> dict[str, Any]:
    return {key: value[rows] if isinstance(value, Tensor) else value for key, value in inputs.items()}


def run_per_adapter(plan: Plan, method: Callable, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Each adapter runs on its own rows. Where they cannot be told apart, it runs on all, and its rows are kept."""
    root = plan.root
    size = len(plan.names)
    groups = group_rows_by_name(plan.names)
    is_generating = method != root
    if stateful := [key for key in _STATEFUL if kwargs.get(key) is not None and kwargs[key] is not False]:
        raise _build_error(root, stateful[0])
    if any(isinstance(value, Cache) for value in (*args, *kwargs.values())):  # positional, or under another name
        raise _build_error(root, "cache")
    wants_tuple = False
    if isinstance(root, PreTrainedModel):
        if len(args) == 1:
            kwargs = kwargs | {"inputs" if is_generating else root.main_input_name: args[0]}
            args = ()
        if wants_tuple := kwargs.get("return_dict") is False:  # only a field's name says where its batch axis is
            kwargs = kwargs | {"return_dict": True}
    is_sliced = not args and can_slice(root, kwargs, size)
    results = []
    for name, rows in groups.items():
        with plan.build_route([name]).activate():
            result = method(*args, **slice_inputs(kwargs, rows) if is_sliced else kwargs)
        results.append(
            _select_output_rows(
                root, result, list(range(len(rows))) if is_sliced else rows, len(rows) if is_sliced else size
            )
        )
        if not is_sliced and getattr(result, "loss", None) is not None:
            raise _build_error(root, "a loss on these inputs")
    merged = _merge_outputs(
        results, list(groups.values()), _get_pad_token_id(root, kwargs) if is_generating else -torch.inf
    )
    if isinstance(result, ModelOutput):
        if getattr(result, "loss", None) is not None:
            merged["loss"] = _compute_mean_loss(root, [each["loss"] for each in results], kwargs["labels"], groups)
        merged = type(result)(**merged)
    return merged.to_tuple() if wants_tuple else merged


def _select_output_rows(root: PreTrainedModel, result: Any, rows: list[int], size: int) -> Any:
    """Fields whose layout is not known, such as a cache, are left out."""
    if isinstance(result, ModelOutput):
        batch_keys = [key for key in result if key.endswith((*_PER_SAMPLE_OUTPUTS, "hidden_states", "attentions"))]
        retained = {
            key: _select_output_rows(root, result[key], rows, size)
            for key in batch_keys
            if not key.startswith(("image", "vision"))
        }
        if not retained:
            raise _build_error(root, f"an output of type {type(result).__name__}")
        return retained | ({"loss": result["loss"]} if "loss" in result else {})
    if isinstance(result, tuple | list):
        return tuple(_select_output_rows(root, item, rows, size) for item in result)
    if result is not None and (not isinstance(result, Tensor) or result.ndim == 0 or len(result) % size):
        raise _build_error(root, "an output that does not have the batch as its first axis")
    return None if result is None else result.unflatten(0, (size, -1))[rows].flatten(0, 1)


def _merge_outputs(results: list[Any], rows: list[list[int]], filler: float) -> Any:
    first = results[0]
    if isinstance(first, dict):
        return {
            key: _merge_outputs([result[key] for result in results], rows, filler) for key in first if key != "loss"
        }
    if isinstance(first, tuple):
        return tuple(_merge_outputs(list(items), rows, filler) for items in zip(*results, strict=True))
    return None if first is None else restore_batch_order(results, rows, filler)


def _compute_mean_loss(
    root: PreTrainedModel, losses: list[Tensor], labels: Tensor, groups: Mapping[str, list[int]]
) -> Tensor:
    scored = labels[:, 1:] if root.can_generate() and not root.config.is_encoder_decoder else labels
    counts = torch.stack([(scored[rows] != -100).sum() for rows in groups.values()]).to(losses[0])
    return (torch.stack(losses).where(counts > 0, 0) * counts).sum() / counts.sum()


def _get_pad_token_id(root: PreTrainedModel, kwargs: Mapping[str, Any]) -> int:
    """What `generate` itself puts after a finished completion."""
    for key in ("pad_token_id", "eos_token_id"):
        configs = (kwargs.get("generation_config"), root.generation_config)
        for value in (kwargs.get(key), *(getattr(config, key, None) for config in configs)):
            if value is not None:
                return value if isinstance(value, int) else int(value[0])
    return 0


def _build_error(root: PreTrainedModel, what: str) -> ValueError:
    return ValueError(
        f"On {type(root).__name__}, a mixed batch runs one adapter at a time, which does not work with {what}. "
        "Make one call for each adapter."
    )
