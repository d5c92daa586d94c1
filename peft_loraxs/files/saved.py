"""A saved adapter's content, whichever format and layout it came in."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..basis import BasisRecord
from ..basis.anchor import SavedFingerprint
from ..basis.arithmetic import from_bytes
from ..compat.torch_internals import EXTRA_STATE_KEY
from ..compat.weights import to_full_tensor
from . import packing, rounding, state_dicts

PEFT_PREFIX = "base_model.model."
MATRIX_KEY = ".loraxs_R.weight"
METADATA_KEY = "loraxs_metadata"
# With `save_embedding_layers`, formats 1 to 3 hold a second copy of embeddings that are in modules_to_save.
_DUPLICATE_SUFFIXES = (".modules_to_save.weight", ".modules_to_save.bias")
_LAYER_METADATA_KEY = f".loraxs_R.{EXTRA_STATE_KEY}"  # as format 1 has it


@dataclass
class SavedAdapter:
    """Keys are module names in the base model, without PEFT's prefix."""

    matrices: dict[str, Tensor] = field(default_factory=dict)
    records: dict[str, list[BasisRecord]] = field(default_factory=dict)
    base: SavedFingerprint | None = None  # format 1 has none
    others: dict[str, Tensor] = field(default_factory=dict)  # modules_to_save and resized embeddings
    damaged_tensor: str | None = None  # one that fails its checksum

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], ranks: Mapping[str, int] | None = None) -> SavedAdapter:
        """From a file or a state dict. `ranks` is for metadata that comes without its R."""
        rest = {
            key.removeprefix(PEFT_PREFIX): tensor
            for key, tensor in tensors.items()
            if not key.endswith(_DUPLICATE_SUFFIXES)
        }
        saved = cls()
        saved.matrices = _pop_by_suffix(rest, MATRIX_KEY)
        metadata = rest.pop(METADATA_KEY, None)
        if metadata is not None and packing.is_packed(metadata):
            saved.records, saved.base, compact, expected = packing.unpack_metadata(metadata)
            if expected and not metadata.is_floating_point():  # as it is once the caller has averaged two files
                saved.damaged_tensor = packing.find_damaged_tensor(expected, saved.matrices, rest)
            saved.matrices |= compact
        elif metadata is not None:
            saved.records, saved.base = state_dicts.from_floats(metadata, saved.matrices)
        ranks = {name: matrix.shape[-1] for name, matrix in saved.matrices.items() if matrix.ndim} | dict(ranks or {})
        for name, metadata in _pop_by_suffix(rest, _LAYER_METADATA_KEY).items():
            saved.records[name] = read_records(metadata, ranks[name], name) if name in ranks else []
        saved.others = rounding.decompress_tensors(rest)
        return saved

    def check_complete(self) -> None:
        """Each R has its metadata and the reverse, and all values are finite."""
        for name in sorted(self.records.keys() - self.matrices.keys()):
            raise ValueError(f"The adapter file has no R for {name}: it is incomplete.")
        for name, matrix in self.matrices.items():
            if not (records := self.records.get(name)):
                raise build_missing_metadata_error(name)
            rank = len(records[0].anchor.sigma)
            if matrix.shape[-2:] != (rank, rank) or matrix.numel() != len(records) * rank**2:
                raise ValueError(
                    f"The SVD metadata of {name} is damaged: it does not fit an R of {tuple(matrix.shape)}."
                )
        check_finite({f"R of {name}": matrix for name, matrix in self.matrices.items()} | self.others)
        if self.damaged_tensor:
            raise ValueError(f"The adapter file is damaged: {self.damaged_tensor} fails its checksum.")

    def to_state_dict(self, prefix: str = PEFT_PREFIX) -> dict[str, Tensor]:
        """All floats, so that it can be averaged, sent or cast like any other state dict."""
        tensors = {name + MATRIX_KEY: matrix for name, matrix in self.matrices.items()} | self.others
        tensors[METADATA_KEY] = state_dicts.to_floats(self.records, self.base).to(next(iter(tensors.values())).device)
        return {prefix + key: tensor for key, tensor in tensors.items()}

    def to_file(
        self, prefix: str = PEFT_PREFIX, bits: int | None = None, classifier_keys: Collection[str] = ()
    ) -> dict[str, Tensor]:
        """With `bits`, a compact file: R is rounded, and so are the full modules."""
        matrices = {} if bits else self.matrices
        modules = rounding.compress_tensors(self.others, classifier_keys) if bits else self.others
        tensors = {name + MATRIX_KEY: matrix for name, matrix in matrices.items()} | modules
        stream = packing.pack_metadata(self.records, self.base, self.matrices, bits)
        tensors[METADATA_KEY] = from_bytes(stream + packing.compute_checksums(matrices, modules), torch.uint8)
        return {prefix + key: tensor for key, tensor in tensors.items()}


def read_records(metadata: Tensor, rank: int, name: str) -> list[BasisRecord]:
    reader = state_dicts.deserialize_records if metadata.is_floating_point() else state_dicts.parse_records
    return reader(metadata, rank, name)


def build_missing_metadata_error(name: str) -> ValueError:
    return ValueError(
        f"The SVD metadata of {name} is missing, and without it R has no meaning. Save an adapter with "
        "save_pretrained or get_peft_model_state_dict, and not as its trainable parameters alone."
    )


def check_finite(tensors: Mapping[str, Tensor]) -> None:
    """One wait for the device, however many tensors there are."""
    flags = {name: to_full_tensor(tensor).isfinite().all() for name, tensor in tensors.items() if not tensor.is_meta}
    device = next((flag.device for flag in flags.values()), None)
    if flags and not torch.stack([flag.to(device) for flag in flags.values()]).all():
        raise ValueError(f"{next(name for name, flag in flags.items() if not flag)} holds NaN or infinite values.")


def _pop_by_suffix(tensors: dict[str, Tensor], ending: str) -> dict[str, Tensor]:
    return {key.removesuffix(ending): tensors.pop(key) for key in list(tensors) if key.endswith(ending)}
