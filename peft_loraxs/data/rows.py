"""Rows and examples, and their stores on disk. Those have no file name, so no user's data outlives the process."""

import hashlib
import json
import marshal
import mmap
import os
import pickle
import sqlite3
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, Self

from torch.utils.data import Dataset

MAX_ROW_CHARACTERS = 10_000_000
Example = dict[str, Any]  # as a tokenizer and a data collator have it


class DataFrame(Protocol):
    """That of pandas, which only the `train` extra installs."""

    def itertuples(self) -> Iterable[tuple[object, ...]]: ...


@dataclass(frozen=True)
class MemoryFile:
    """An uploaded text file, which is never written to disk under a name."""

    name: str  # for messages
    suffix: str
    content: bytes = field(repr=False)


DatasetSource = str | os.PathLike[str] | MemoryFile | Iterable[Mapping[str, object]] | DataFrame


class Row(NamedTuple):
    location: str  # for messages: the file and the line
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


def build_row(location: str, pairs: Iterable[tuple[str, Any]]) -> Row:
    values = {}
    as_typed = {}
    for position, (name, value) in enumerate(pairs):
        if (key := normalize_column_name(name)) in values:
            raise ValueError(f"{location} has two columns named {key!r}.")
        if key:
            values[key] = as_typed[name] = value
        elif not is_blank(value):
            as_typed[f"Unnamed: {position}"] = value
    return Row(location, values, as_typed)


@contextmanager
def locate_errors(location: str) -> Iterator[None]:
    """Start the message of a `ValueError` with the location of its row."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{location} {error}") from None


class ExampleStore(Dataset[Example]):
    """An example has `input_ids`, and perhaps `labels` or `scored`: the ranges of its own tokens to predict."""

    def __init__(self, examples: Iterable[Example]) -> None:
        self._offsets = array("q", [0])
        self.max_length = 0  # of an example's `input_ids`
        digest = hashlib.sha256()
        with tempfile.TemporaryFile() as file:
            for example in examples:
                self.max_length = max(self.max_length, len(example["input_ids"]))
                digest.update(data := marshal.dumps(example, 2))
                self._offsets.append(self._offsets[-1] + file.write(data))
            file.flush()
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if len(self) else b""
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Example:
        example = marshal.loads(self._data[self._offsets[index] : self._offsets[index + 1]])
        token_ids = example["input_ids"]
        if (scored := example.pop("scored", None)) is not None:
            example["labels"] = [-100] * len(token_ids)
            for start, end in scored:
                example["labels"][start:end] = token_ids[start:end]
        return example

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    def __getstate__(self) -> dict[str, object]:
        """For the workers of a data loader."""
        return vars(self) | {"_data": self._data[:]}


class UserRows:
    """The rows of a dataset, grouped by their `adapter`."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._database = sqlite3.connect("")  # a private, temporary database
        self._database.execute("PRAGMA journal_mode = OFF").execute("CREATE TABLE rows (name BLOB, data BLOB)")
        records = ((_encode_name(row.values["adapter"]), pickle.dumps(row._replace(as_typed=None))) for row in rows)
        self._database.executemany("INSERT INTO rows VALUES (?, ?)", records)
        self._database.execute("CREATE INDEX by_name ON rows (name)")

    def list_names(self) -> list[str]:
        names = self._database.execute("SELECT DISTINCT name FROM rows ORDER BY name")
        return [name.decode(errors="surrogatepass") for (name,) in names]

    def count_rows(self, name: str) -> int:
        return self._database.execute("SELECT count(*) FROM rows WHERE name = ?", (_encode_name(name),)).fetchone()[0]

    def iter_rows(self, name: str) -> Iterator[Row]:
        for (data,) in self._database.execute("SELECT data FROM rows WHERE name = ?", (_encode_name(name),)):
            yield pickle.loads(data)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()


def _encode_name(name: str) -> bytes:
    return name.encode(errors="surrogatepass")


def hash_values(values: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(json.dumps(value, default=str).encode())
    return digest.hexdigest()[:32]
