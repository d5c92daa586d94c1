"""Metadata with one tensor for each layer: floats in a state dict, which can be averaged; bytes in format 1."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..basis import BasisRecord, Triplets
from ..basis.anchor import PROBES, VALUES, Anchor, SavedFingerprint, TensorSketch

_HEADER = 3  # the anchor's coarseness, then the (out, in) of a stored basis or zeros
_ANCHORED = 1
_STORED_DTYPES = {2: torch.float32, 3: torch.float64}


class Cursor:
    """Takes the parts of a layer's metadata from a flat tensor, one after another."""

    def __init__(self, values: Tensor, name: str) -> None:
        self.rest = values.detach().cpu().flatten()
        self.name = name

    def read_values(self, *shape: int) -> Tensor:
        size = torch.Size(shape).numel()
        if not 0 < size <= len(self.rest):
            raise self.build_error("it is too short")
        part = self.rest[:size]
        self.rest = self.rest[size:]
        return part.view(shape).clone()

    def build_error(self, cause: str) -> ValueError:
        return ValueError(f"The SVD metadata of {self.name} is damaged: {cause}.")


def get_header(record: BasisRecord) -> tuple[int, ...]:
    return record.anchor.coarseness, *((0, 0) if record.stored is None else record.stored.shape)


def serialize_records(records: Sequence[BasisRecord]) -> Tensor:
    parts = [
        part.flatten().cpu()
        for record in records
        for part in (
            torch.tensor(get_header(record), device="cpu"),
            *(record.fingerprint, record.anchor.sigma, record.anchor.sketch, *(record.stored or ())),
        )
    ]
    return torch.cat(parts)  # in float32, or float64 if a stored basis is


def create_empty_records(rank: int, count: int) -> Tensor:
    """For a layer that has no basis yet. It has the size of real metadata, which FSDP broadcasts into it."""
    return torch.zeros(count * (_HEADER + PROBES + rank + rank * PROBES), device="cpu")


def deserialize_records(values: Tensor, rank: int, name: str) -> list[BasisRecord]:
    cursor = Cursor(values, name)
    records = []
    while len(cursor.rest):
        records.append(_read_record(cursor, rank))
    return records


def to_floats(records: Mapping[str, Sequence[BasisRecord]], base: SavedFingerprint | None) -> Tensor:
    """All of an adapter's metadata: the layers in the order of their names, then the base model's fingerprint."""
    every = [record for name in sorted(records) for record in records[name]]
    return torch.cat([serialize_records(every), serialize_fingerprint(base or {}).flatten()])


def from_floats(
    values: Tensor, matrices: Mapping[str, Tensor]
) -> tuple[dict[str, list[BasisRecord]], SavedFingerprint | None]:
    cursor = Cursor(values, "")
    records = {}
    for name in sorted(matrices):
        cursor.name = name
        shape = matrices[name].shape
        records[name] = [_read_record(cursor, shape[-1]) for _ in range(shape[:-2].numel())]
    if len(cursor.rest) % (5 + VALUES):
        raise cursor.build_error("it is for other layers")
    return records, deserialize_fingerprint(cursor.rest.view(-1, 5 + VALUES)) or None


def _read_record(cursor: Cursor, rank: int) -> BasisRecord:
    coarseness, rows, columns = cursor.read_values(_HEADER).nan_to_num().round().int().tolist()
    fingerprint = cursor.read_values(PROBES)
    sigma = cursor.read_values(rank)
    sketch = cursor.read_values(rank, PROBES).float()
    stored = Triplets(cursor.read_values(rank, columns), cursor.read_values(rank, rows)) if rows else None
    if not all(part.isfinite().all() for part in (fingerprint, sigma, sketch, *(stored or ()))):
        raise cursor.build_error("it holds NaN or infinite values")
    anchor = Anchor(sigma.float(), sketch.round().to(torch.int8), coarseness)
    is_blurred = ((sketch - sketch.round()).abs() > 0.05).sum(1) > 0.4 * anchor.probe_count
    if coarseness < 1 or is_blurred.any() or (stored is None and (sketch.abs().amax(1) * coarseness < 7).any()):
        raise cursor.build_error("it is no single basis. Adapters can be averaged only if they share their basis")
    return BasisRecord(fingerprint.bfloat16(), anchor, stored)


def serialize_fingerprint(fingerprint: SavedFingerprint) -> Tensor:
    """A row for each tensor: the four bytes of its key, its bits and its values."""
    rows = [[*key.to_bytes(4, "little"), sketch.bits, *sketch.values] for key, sketch in fingerprint.items()]
    return torch.tensor(rows, device="cpu").view(-1, 5 + VALUES).half().float()


def deserialize_fingerprint(rows: Tensor) -> SavedFingerprint:
    rows = rows.detach().cpu().float()
    if rows.shape[1:] != (5 + VALUES,) or not rows.isfinite().all():
        raise ValueError("The fingerprint of the adapter's base model is damaged.")
    labels = rows[:, :5].round().clamp(0, 255).int().tolist()
    return {
        int.from_bytes(bytes(label[:4]), "little"): TensorSketch(values, label[4] if label[4] in (0, 8) else 4)
        for label, values in zip(labels, rows[:, 5:].tolist(), strict=True)
    }


def parse_records(data: Tensor, rank: int, name: str) -> list[BasisRecord]:
    cursor = Cursor(data, name)
    records = []

    def read_field(dtype: torch.dtype, *shape: int) -> Tensor:
        values = cursor.read_values(torch.Size(shape).numel() * dtype.itemsize).view(dtype).view(shape)
        if not values.isfinite().all():
            raise cursor.build_error("it holds NaN or infinite values")
        return values

    while len(cursor.rest):
        kind = int(read_field(torch.uint8, 1))
        fingerprint = read_field(torch.bfloat16, PROBES)
        if kind == _ANCHORED:
            records.append(
                BasisRecord(
                    fingerprint, Anchor(read_field(torch.float32, rank), read_field(torch.int8, rank, PROBES)), None
                )
            )
        elif dtype := _STORED_DTYPES.get(kind):
            rows, columns = read_field(torch.int32, 2).clamp_min(1).tolist()
            stored = Triplets(read_field(dtype, rank, columns), read_field(dtype, rank, rows))
            records.append(BasisRecord(fingerprint, Anchor.from_triplets(stored), stored))
        else:
            raise cursor.build_error(f"its kind, {kind}, is unknown")
    return records
