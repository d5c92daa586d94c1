"""From the names of a call to the routes that its layers follow."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..basis import Basis
from ..compat import weights
from ..layers import LayerAdapter, LoraXSLayer, LoraXSLinear, get_adapted_layers
from ..layers.heads import get_module_wrappers
from ..layers.route import AdapterRoute

BASE = "__base__"
Adapter = str | Tensor  # a name, or a vector of the attached bank


class VectorSource(Protocol):
    """Adapters that are not PEFT's, such as those of a bank."""

    def fetch_vectors(self, names: Sequence[str]) -> Mapping[str, Tensor]:
        """The vectors of those names that it holds."""

    def add_rows(self, route: AdapterRoute, root: nn.Module, vectors: Mapping[int, Any]) -> None:
        """Send each of these rows through its vector."""


class Plan:
    """The adapters of one call. Those of a bank are fetched once, so a later write cannot change a running call."""

    def __init__(
        self,
        root: PreTrainedModel,
        names: Sequence[Adapter],
        source: VectorSource | None,
        layers: list[LoraXSLayer] | None = None,
    ) -> None:
        if isinstance(names, str) or not len(names) or not all(isinstance(name, Adapter) for name in names):
            raise TypeError(f"adapter_names must be a list with one name for each sample, not {names!r}.")
        self.root = root
        self.names = list(names)
        self.source = source
        self.layers = layers or get_adapted_layers(root)
        if any(layer.merged_adapters for layer in self.layers):
            raise ValueError("Cannot pass adapter_names while an adapter is merged: call unmerge_adapter first.")
        requested = [name for name in names if isinstance(name, str) and name != BASE]
        self.vectors: dict[Adapter, Tensor] = {vector: vector for vector in names if isinstance(vector, Tensor)}
        if source is not None and requested:
            self.vectors.update(source.fetch_vectors(requested).items())
        selected = set(requested) - self.vectors.keys()
        if unknown := sorted(name for name in selected if not self._is_model_adapter(name)):
            raise ValueError(f"Trying to infer with non-existing adapter(s): {', '.join(unknown)}")

    def _is_model_adapter(self, name: str) -> bool:
        """Beside a bank, an untrained adapter is only a placeholder. Its name must not serve the base model."""
        if name not in self.root.peft_config:
            return False
        return self.source is None or any(
            weights.read_parameter(x.adapters[name]).any() for x in get_adapted_layers(self.root, name)
        )

    def build_route(self, names: Sequence[Adapter]) -> AdapterRoute:
        """For a batch with these names, or with one name for every sample."""
        route = AdapterRoute(len(names))
        served = {row: self.vectors[name] for row, name in enumerate(names) if name in self.vectors}
        if served and self.source is not None:
            self.source.add_rows(route, self.root, served)
        selected = {
            row: name for row, name in enumerate(names) if row not in served and isinstance(name, str) and name != BASE
        }
        if not selected:
            return route
        route.experts_adapter = selected.get(0)
        for layer in self.layers:
            if isinstance(layer, LoraXSLinear):
                _add_model_adapters(route, layer, selected)
        for module_name, wrapper in get_module_wrappers(self.root).items():
            for row, name in selected.items():
                if name in wrapper.modules_to_save:
                    route.add_head(module_name, [row], wrapper.modules_to_save[name])
        return route


def _add_model_adapters(route: AdapterRoute, layer: LoraXSLayer, names: Mapping[int, str]) -> None:
    adapters = layer.adapters
    groups: dict[Basis, dict[int, LayerAdapter]] = defaultdict(dict)
    for row, name in names.items():
        if (adapter := adapters.get(name)) is not None:
            groups[(adapter.state.bases or layer.get_ready_adapter(name).bases)[0]][row] = adapter
    for basis, group in groups.items():
        matrices: list[Any] = [adapter.weight for adapter in group.values()]
        scalings = {adapter.scaling for adapter in group.values()}
        if len(scalings) > 1 or any(matrix.is_meta for matrix in matrices):
            matrices = [adapter() for adapter in group.values()]
            scalings = {1.0}
        route.add_term(layer.name, basis, list(group), torch.stack(matrices), scalings.pop())
