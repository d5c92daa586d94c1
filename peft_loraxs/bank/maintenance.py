"""Descriptions of a bank, and joining several."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import batched, chain
from pathlib import Path

from .bank import AdapterBank

_NAMES_PER_QUERY = 200


def describe_bank(bank: AdapterBank) -> dict[str, object]:
    config = bank.config
    settings = bank.settings
    fields = {
        "entries": len(bank),
        "base_model": config.base_model_name_or_path,
        "task": config.task_type,
        "r": config.r,
    }
    fields |= {"dtype": bank.schema.dtype_name, "bytes_each": bank.vector_bytes}
    fields |= {"file_bytes": bank.path.stat().st_size} if isinstance(bank.path, Path) else {}
    fields |= {"max_revisions": settings.max_revisions, "requires_key": settings.requires_key}
    return fields | {"has_pooled_adapter": bank.pooled is not None, "is_pooled_adapter_shared": settings.shares_pooled}


def describe_entry(bank: AdapterBank, name: str) -> dict[str, object]:
    vector = bank[name]
    current = bank.list_revisions(name)[-1]
    fields = {"name": name, "revision": current.number, "bytes": current.size_bytes, "norm": float(vector.norm())}
    statistics = vector.head and vector.head.get("statistics")
    return fields | {"classes": vector.labels, "class_counts": statistics["counts"].tolist() if statistics else None}


def find_similar_names(new_names: Collection[str], existing_names: Iterable[str]) -> list[list[str]]:
    """Return the groups of distinct names that may mean one user. Each has at least one of `new_names`."""
    groups: dict[str, dict[str, None]] = defaultdict(dict)
    for name in new_names:
        groups[_normalize_name(name)][name] = None
    for name in existing_names if new_names else ():
        groups.get(_normalize_name(name), {})[name] = None
    return [list(group) for group in groups.values() if len(group) > 1]


def check_similar_names(
    names: Iterable[str], bank: AdapterBank | None, allow_similar_names: bool = False
) -> list[list[str]]:
    """Raise if a name that `bank` lacks could be another spelling of a user. If that is allowed, return the groups."""
    if bank is None:
        groups = find_similar_names(list(names), ())
    else:
        groups = find_similar_names(bank.find_absent_names(names), bank)
    if groups and not allow_similar_names:
        raise ValueError(
            f"These names differ only in their spelling, and would be separate users: {ascii(groups[:10]):.2000}. "
            "Nothing was changed. Correct the names, or pass `allow_similar_names=True`."
        )
    return groups


def _normalize_name(name: str) -> str:
    text = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"^([+-]?\d+)[.,]0*$", r"\1", re.sub(r"[\s\u00ad\u200b-\u200f\u2060\ufeff]+", "", text))


def import_entry(
    bank: AdapterBank, name: str, directory: str, overwrite: bool = False, allow_similar_names: bool = False
) -> None:
    if name in bank and not overwrite:
        raise ValueError(f"There is already an entry named {name!r}. Pass `overwrite=True` to replace it.")
    check_similar_names([name], bank, allow_similar_names)
    bank.import_adapter(name, directory)


def join_banks(
    bank: AdapterBank, others: Sequence[AdapterBank], overwrite: bool = False, allow_similar_names: bool = False
) -> None:
    """Add the current entries of `others`, without their keys. All are checked before any is written."""
    for index, other in enumerate(others):
        bank.schema.check_same_kind(other.schema)
        for names in () if overwrite else batched(other, _NAMES_PER_QUERY):
            if shared := [name for earlier in (bank, *others[:index]) for name in earlier.get_many(names)]:
                raise ValueError(
                    f"There is already an entry named {shared[0]!r}, so nothing was changed. "
                    "`overwrite=True` replaces it."
                )
    check_similar_names(chain.from_iterable(others), bank, allow_similar_names)
    for other in others:
        bank.update(other)
