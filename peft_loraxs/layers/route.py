"""Which adapter each sample of a call takes. `mixed_batch` plans the routes."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..basis import Basis
from .products import Term


@dataclass(eq=False)
class AdapterRoute:
    """The adapter of each sample of one call. With a size of 1, all samples take the same one.

    Layers are keyed by name, so that a route also holds for a replica of the model.
    """

    size: int
    dropout: float = 0.0
    terms: dict[str, list[Term]] = field(default_factory=dict)
    heads: dict[str, dict[int, nn.Module]] = field(default_factory=dict)  # for modules_to_save, by row
    experts_adapter: str | None = None  # fused experts can only take one adapter for all samples
    names_samples: bool = False  # the size is a user's count of names, which must equal that of the inputs
    error_message: str | None = None  # why no layer may run on this route
    _indices: dict[tuple, Tensor] = field(default_factory=dict)

    def add_term(self, layer_name: str, basis: Basis, rows: Sequence[int], matrices: Tensor, scaling: float) -> None:
        """Send these rows through one R each."""
        if len(rows) < self.size:
            key = (tuple(rows), matrices.device)
            if (index := self._indices.get(key)) is None:  # one copy to the device serves every layer
                index = self._indices[key] = torch.tensor(rows, device=matrices.device)
            matrices = matrices.new_zeros(self.size, *matrices.shape[1:]).index_copy(0, index, matrices)
        self.terms.setdefault(layer_name, []).append(Term(basis, matrices[0] if self.size == 1 else matrices, scaling))

    def select_samples(self, samples: Tensor) -> AdapterRoute:
        """Return the route of a batch whose rows belong to these samples of this route, which has no heads."""
        terms = {
            name: [term._replace(matrix=term.matrix.index_select(0, samples)) for term in layer_terms]
            for name, layer_terms in self.terms.items()
        }
        return AdapterRoute(len(samples), self.dropout, terms)

    def add_head(self, module_name: str, rows: Sequence[int], head: nn.Module) -> None:
        self.heads.setdefault(module_name, {}).update(dict.fromkeys(rows, head))

    def get_terms(self, layer_name: str, x: Tensor) -> Sequence[Term]:
        if self.error_message:
            raise ValueError(self.error_message)
        terms = self.terms.get(layer_name, ())
        if terms and x.shape[0] % self.size:
            raise ValueError(f"adapter_names has {self.size} names, but {layer_name} received a batch of {len(x)}.")
        return terms

    def activate(self) -> AbstractContextManager[None]:
        return set_call_state(route=self)


class _CallState(threading.local):
    """From a model's call, through its `forward`, to its layers. `torch.compile` cannot trace a ContextVar."""

    route: AdapterRoute | None = None
    prepared: dict | None = None  # during `generate`: see `layers/products.py`
    returns_features: bool = False  # whether a class layer puts its input before its logits
    token_states: tuple[Tensor, Tensor | None] | None = None  # from the body to the head: see layers/heads.py


current = _CallState()


@contextmanager
def set_call_state(**values: object) -> Iterator[None]:
    """Set fields of `current`, for this thread alone."""
    previous = {name: getattr(current, name) for name in values}
    vars(current).update(values)
    try:
        yield
    finally:
        vars(current).update(previous)
