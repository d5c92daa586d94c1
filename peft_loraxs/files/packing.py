"""Metadata as a file holds it: one compressed tensor for all layers. In a compact file it holds R too."""

import json
import struct
import zlib
from collections.abc import Mapping, Sequence

import safetensors.torch
import torch
from torch import Tensor

from ..basis import BasisRecord, Triplets
from ..basis.anchor import PROBES, VALUES, Anchor, SavedFingerprint
from ..basis.arithmetic import from_bytes, to_bytes
from ..compat.weights import to_full_tensor
from . import rounding
from .rounding import remove_adapter_infix
from .state_dicts import Cursor, deserialize_fingerprint, get_header, serialize_fingerprint

_MAX_EXPANSION = 1000  # real metadata is mostly noise, which does not compress
# These fields are stored as uint8 (bytes of a row, rows), so that bytes of similar distribution are adjacent.
_TRANSPOSED_FIELDS = {
    "anchors": torch.int8,
    "sigmas": torch.int32,
    "fingerprints": torch.bfloat16,
    "base_keys": torch.uint8,
    "base_values": torch.float16,
}
_ROW = struct.Struct("<II")


def pack_metadata(
    records: Mapping[str, Sequence[BasisRecord]],
    base: SavedFingerprint | None,
    matrices: Mapping[str, Tensor],
    bits: int | None,
) -> bytes:
    """With `bits`, the result holds `matrices` too, and the anchors are coarser."""
    every = [record for group in records.values() for record in group]
    if bits:
        every = [record._replace(anchor=record.anchor.to_compact()) for record in every]
    anchors = [record.anchor for record in every]
    sigmas = torch.cat([anchor.sigma for anchor in anchors]).view(torch.int32)
    layers = [[name, len(group), len(group[0].anchor.sigma)] for name, group in records.items()]
    fields = {
        "index": from_bytes(json.dumps({"layers": layers, "bits": bits, "transposed": True}).encode(), torch.uint8),
        "headers": torch.tensor([get_header(record) for record in every], dtype=torch.int32, device="cpu"),
        "fingerprints": torch.cat([record.fingerprint for record in every])[:, None],
        "sigmas": -sigmas.diff(prepend=sigmas.new_zeros(1))[:, None],
        "anchors": torch.cat([anchor.sketch for anchor in anchors]),
    }
    if stored := [part.flatten().cpu() for record in every for part in record.stored or ()]:
        fields["stored"] = torch.cat(stored)
    if base:
        rows = serialize_fingerprint(base)
        fields |= {"base_keys": rows[:, :5].byte(), "base_values": rows[:, 5:].half().reshape(-1, 1)}
    if bits:
        vector = torch.cat([matrices[name].flatten().cpu() for name in records])
        sizes = [len(anchor.sigma) ** 2 for anchor in anchors]
        fields["matrices"] = from_bytes(rounding.pack_vector(vector, sizes, bits), torch.uint8)
    for key in fields.keys() & _TRANSPOSED_FIELDS:
        fields[key] = fields[key].view(torch.uint8).T.contiguous()
    # Stored bases would take seconds to compress, for no gain. A low memLevel gives each field its own Huffman codes.
    compressor = zlib.compressobj(level=0 if stored else 9, memLevel=5, strategy=zlib.Z_FILTERED)
    return compressor.compress(safetensors.torch.save(fields)) + compressor.flush()


def is_packed(metadata: Tensor) -> bool:
    """zlib's first byte is 120, also once two files are averaged. A state dict's starts with a small number."""
    return metadata.numel() > 0 and round(float(metadata.flatten()[0].nan_to_num())) == 120


def unpack_metadata(
    packed: Tensor,
) -> tuple[dict[str, list[BasisRecord]], SavedFingerprint | None, dict[str, Tensor], bytes]:
    """Return the records, the base model's fingerprint, the matrices of a compact file, and any checksums."""
    data = to_bytes(packed.round().byte() if packed.is_floating_point() else packed)
    try:
        decompressor = zlib.decompressobj()
        content = decompressor.decompress(data, _MAX_EXPANSION * len(data) + 1)
        if not decompressor.eof:
            raise ValueError("it is cut short")
        return *_read_fields(safetensors.torch.load(content)), decompressor.unused_data
    except (zlib.error, safetensors.SafetensorError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise ValueError(f"The adapter's SVD metadata is damaged: {error}") from None


def _read_fields(
    fields: dict[str, Tensor],
) -> tuple[dict[str, list[BasisRecord]], SavedFingerprint | None, dict[str, Tensor]]:
    index = json.loads(to_bytes(fields.pop("index")))
    if index.get("transposed"):
        for key in fields.keys() & _TRANSPOSED_FIELDS:
            fields[key] = fields[key].T.flatten().view(_TRANSPOSED_FIELDS[key])
        fields["sigmas"] = (-fields["sigmas"]).cumsum(0, dtype=torch.int32).view(torch.float32)
    if not all(field.isfinite().all() for field in fields.values()):
        raise ValueError("it holds NaN or infinite values")
    cursors = {key: Cursor(field, key) for key, field in fields.items()}

    def read_record(rank: int) -> BasisRecord:
        coarseness, rows, columns = cursors["headers"].read_values(3).tolist()
        anchor = Anchor(
            cursors["sigmas"].read_values(rank), cursors["anchors"].read_values(rank, PROBES), max(1, coarseness)
        )
        stored = (
            Triplets(cursors["stored"].read_values(rank, columns), cursors["stored"].read_values(rank, rows))
            if rows
            else None
        )
        return BasisRecord(cursors["fingerprints"].read_values(PROBES), anchor, stored)

    records = {name: [read_record(rank) for _ in range(count)] for name, count, rank in index["layers"]}
    base = None
    matrices = {}
    if "base_keys" in fields:
        keys = fields["base_keys"].view(-1, 5).half()
        values = fields["base_values"].view(-1, VALUES)
        base = deserialize_fingerprint(torch.cat([keys, values], dim=1))
    if bits := index["bits"]:
        sizes = [rank**2 for _, count, rank in index["layers"] for _ in range(count)]
        if bits not in rounding.BITS or len(fields["matrices"]) != rounding.get_packed_size(sizes, bits):
            raise ValueError("its R has the wrong size")
        vector = Cursor(rounding.unpack_vector(to_bytes(fields["matrices"]), sizes, bits), "R")
        matrices = {name: vector.read_values(count, rank, rank).squeeze(0) for name, count, rank in index["layers"]}
    return records, base, matrices


def compute_checksums(matrices: Mapping[str, Tensor], modules: Mapping[str, Tensor]) -> bytes:
    """Return rows of (CRC-32 of a name, CRC-32 of its bytes). The first row, with name 0, is the sum over R."""
    rows = [(0, sum(map(_hash_tensor, matrices.values())) % 2**32)]
    rows += [(zlib.crc32(remove_adapter_infix(key).encode()), _hash_tensor(modules[key])) for key in sorted(modules)]
    return b"".join(_ROW.pack(*row) for row in rows)


def find_damaged_tensor(checksums: bytes, matrices: Mapping[str, Tensor], modules: Mapping[str, Tensor]) -> str | None:
    """Return the name of a tensor whose checksum differs. Embeddings, which PEFT adds to a file last, have none."""
    if len(checksums) % _ROW.size:
        raise ValueError("The adapter's metadata is damaged: its checksums are truncated.")
    expected = dict(_ROW.iter_unpack(checksums))
    rows = list(_ROW.iter_unpack(compute_checksums(matrices, modules)))
    if expected.get(0) != rows[0][1]:
        return "R"
    pairs = zip(sorted(modules), rows[1:], strict=True)
    return next((remove_adapter_infix(key) for key, (name, value) in pairs if expected.get(name, value) != value), None)


def _hash_tensor(tensor: Tensor) -> int:
    return zlib.crc32(to_bytes(to_full_tensor(tensor)))
