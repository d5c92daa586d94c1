"""One row of a dataset, from any kind of file."""

import os
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

MAX_ROW_CHARACTERS = 10_000_000


class DataFrame(Protocol):
    """That of pandas, which only the `train` extra installs."""

    def itertuples(self) -> Iterable[tuple[object, ...]]: ...


DatasetSource = str | os.PathLike[str] | Iterable[Mapping[str, object]] | DataFrame  # a `datasets.Dataset` is iterable


class Row(NamedTuple):
    where: str  # for messages: the file and the line
    values: dict[str, Any]  # by `normalize_column_name`, and later by role
    as_typed: dict[str, Any] | None = None
    error: str | None = None  # for a row of a bank's dataset, which fails only its own user


class NamedClass(str):
    """A class of a dataset that lists its classes, and so fixes their order."""

    names: list[str]


@lru_cache(maxsize=1024)
def normalize_column_name(text: str) -> str:
    return "_".join(text.casefold().replace("-", " ").split())


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def build_row(where: str, pairs: Iterable[tuple[str, Any]]) -> Row:
    values, as_typed = {}, {}
    for position, (name, value) in enumerate(pairs):
        if (key := normalize_column_name(name)) in values:
            raise ValueError(f"{where} has two columns named {key!r}.")
        if key:
            values[key] = as_typed[name] = value
        elif not is_blank(value):
            as_typed[f"Unnamed: {position}"] = value
    return Row(where, values, as_typed)
