"""Runs a call that has `adapter_names`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..compat.call_state import current
from ..layers.route import Route
from .architectures import supports_one_pass
from .planning import AdapterSource, Plan
from .splitting import check_batch_size, run_per_adapter


@dataclass(eq=False)
class _NotYetSplit(Route):
    plan: Plan | None = None


@contextmanager
def route_adapter_names(root: PreTrainedModel, names: Sequence[str], source: AdapterSource | None) -> Iterator[None]:
    """Around the call. PEFT passes the names here, and then calls the model without them."""
    if root.training:
        raise ValueError("Cannot pass `adapter_names` when the model is in training mode: call model.eval().")
    plan = Plan(root, names, source)
    error_message = f"This mixed batch reached the layers of {type(root).__name__} unsplit. Call forward or generate."
    route = (
        plan.build_route(names)
        if supports_one_pass(root)
        else _NotYetSplit(len(names), error_message=error_message, plan=plan)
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
    if not isinstance(route, _NotYetSplit) or route.plan is None:
        if route is not None and not isinstance(method, nn.Module):  # so that a compiled step sees all adapters alike
            route.terms = {
                name: [x._replace(matrix=x.matrix.detach()) for x in selected] for name, selected in route.terms.items()
            }
        return method(*args, **kwargs)
    if len(set(route.plan.names)) > 1:
        return run_per_adapter(route.plan, method, args, kwargs)
    with route.plan.build_route(route.plan.names[:1]).activate():
        return method(*args, **kwargs)
