"""The one way to undo a failed injection, load or attachment."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch import Tensor, nn

_CONTAINERS = (dict, list, set)

# From `from_pretrained` and `load_adapter`, through PEFT, to the tuner's hooks.
running_change: ContextVar[Change | None] = ContextVar("loraxs_change", default=None)


class _SavedState:
    """The attributes of some objects, and of every module within them. It copies no weight."""

    def __init__(self, objects: tuple[object, ...]) -> None:
        models = [instance for instance in objects if isinstance(instance, nn.Module)]
        instances = [*(module for model in models for module in model.modules()), *objects]
        self.attributes = [(instance, dict(vars(instance))) for instance in instances if instance is not None]
        self.contents = [
            (value, value.copy())
            for _, attributes in self.attributes
            for value in attributes.values()
            if isinstance(value, _CONTAINERS) and value
        ]
        self.trainable = [(parameter, parameter.requires_grad) for model in models for parameter in model.parameters()]

    def restore_attributes(self) -> None:
        for instance, attributes in self.attributes:
            vars(instance).clear()
            vars(instance).update(attributes)
            for value in attributes.values():
                if isinstance(value, _CONTAINERS):
                    value.clear()
        for container, content in self.contents:
            if isinstance(container, list):
                container[:] = content
            else:
                container.update(content)
        for parameter, requires_grad in self.trainable:
            parameter.requires_grad = requires_grad


@dataclass
class Change:
    """One call that changes a model."""

    is_load: bool  # then a new adapter waits for the file to say what its bases are
    after_injection: Callable[[str], None] | None = None
    adapters: list[tuple[nn.Module, str]] = field(default_factory=list)  # the LoRA-XS adapters that it has touched
    awaiting_file: set[str] = field(default_factory=set)  # those that are new and not loaded yet
    undo: list[Callable[[], object]] = field(default_factory=list)

    def save_objects(self, *objects: object) -> None:
        self.undo.append(_SavedState(objects).restore_attributes)

    def save_values(self, tensor: Tensor) -> None:
        values = tensor.detach().clone()
        self.undo.append(lambda: tensor.detach().copy_(values))


@contextmanager
def rollback_on_error(is_load: bool = False, after_injection: Callable[[str], None] | None = None) -> Iterator[Change]:
    """On any error, restore what was remembered. A change within another is part of it."""
    if (outer := running_change.get()) is not None:
        yield outer
        return
    change = Change(is_load, after_injection)
    token = running_change.set(change)
    try:
        yield change
    except BaseException:
        for undo in reversed(change.undo if change.adapters else []):  # other adapter types are ignored
            undo()
        raise
    finally:
        running_change.reset(token)
