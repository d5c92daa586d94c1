"""Rows and examples on disk, so that memory does not grow with their number.

Both stores use files that have no name, so no customer's data outlives the process, even after a kill.
"""

import hashlib
import json
import marshal
import mmap
import pickle
import sqlite3
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from typing import Any, Self

from torch.utils.data import Dataset

from .rows import Row

Example = dict[str, Any]  # as a tokenizer and a data collator have it


class ExampleStore(Dataset[Example]):
    """An example has `input_ids`, and perhaps `labels` or `scored`: the ranges of its own tokens to predict."""

    def __init__(self, examples: Iterable[Example]) -> None:
        self._offsets, digest = array("q", [0]), hashlib.sha256()
        with tempfile.TemporaryFile() as file:
            for example in examples:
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
        return example | {"attention_mask": [1] * len(token_ids)}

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
