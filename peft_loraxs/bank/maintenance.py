"""Descriptions of a bank, and joining several."""

from collections.abc import Sequence
from itertools import batched
from pathlib import Path

from .bank import AdapterBank

_NAMES_PER_QUERY = 200


def describe_bank(bank: AdapterBank) -> dict[str, object]:
    config, settings = bank.config, bank.settings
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
    vector, current = bank[name], bank.list_revisions(name)[-1]
    fields = {"name": name, "revision": current.number, "bytes": current.size_bytes, "norm": float(vector.norm())}
    statistics = vector.head and vector.head.get("statistics")
    return fields | {"classes": vector.labels, "class_counts": statistics["counts"].tolist() if statistics else None}


def join_banks(bank: AdapterBank, others: Sequence[AdapterBank], overwrite: bool = False) -> None:
    """Add the current entries of `others`, without their keys. All are checked before any is written."""
    for index, other in enumerate(others):
        bank.schema.check_same_kind(other.schema)
        for names in () if overwrite else batched(other, _NAMES_PER_QUERY):
            if shared := [name for earlier in (bank, *others[:index]) for name in earlier.get_many(names)]:
                raise ValueError(
                    f"There is already an entry named {shared[0]!r}, so nothing was changed. --overwrite replaces it."
                )
    for other in others:
        bank.update(other)
