"""What all adapters of a bank share: the config, the layers, the SVD metadata and a default task head."""

import copy
import json
import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from peft import PeftModel
from peft.utils import CONFIG_NAME
from torch import Tensor
from transformers import PreTrainedModel

from ..basis import BasisRecord, get_working_dtype
from ..basis.frozen import is_same_output
from ..checkpoint.base_check import check_same_base
from ..checkpoint.model_state import get_base_model
from ..checkpoint.saving import build_saved_adapter
from ..checkpoint.vectors import AdapterVector, VectorMetadata, attach_metadata, build_head
from ..config import LoraXSConfig
from ..files import SavedAdapter
from ..layers import LoraXSLinear, get_ordered_layers

DTYPES = {name: getattr(torch, name) for name in ("float64", "float32", "float16", "bfloat16", "int8", "int4")}


class LayerSpec(NamedTuple):
    name: str
    rank: int
    out_features: int
    in_features: int


@dataclass
class BankSchema:
    config_json: str
    layers: list[LayerSpec]  # in the order of an adapter vector
    dtype_name: str
    shared: SavedAdapter  # an adapter without its R

    @classmethod
    def from_model(cls, model: PeftModel | PreTrainedModel, adapter_name: str, dtype: torch.dtype | str) -> BankSchema:
        dtype_name = str(dtype).removeprefix("torch.")
        if dtype_name not in DTYPES:
            raise ValueError(f"A bank's dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
        model = model if isinstance(model, PeftModel) else get_base_model(model)  # within a SentenceTransformer
        layers = []
        for layer in get_ordered_layers(model, adapter_name):
            if not isinstance(layer, LoraXSLinear):
                raise ValueError(f"A bank cannot serve the fused experts in {layer.name}: leave them out.")
            layers.append(LayerSpec(layer.name, layer.adapters[adapter_name].rank, *layer.get_slots([])[0].shape))
        saved = build_saved_adapter(model, adapter_name)
        others = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in saved.others.items()}
        with tempfile.TemporaryDirectory() as directory:
            config = copy.copy(model.peft_config[adapter_name])
            config.base_model_name_or_path = (
                config.base_model_name_or_path or getattr(model, "name_or_path", None) or None
            )
            config.save_pretrained(directory)
            config_json = Path(directory, CONFIG_NAME).read_text(encoding="utf-8")
        return cls(config_json, layers, dtype_name, replace(saved, matrices={}, others=others))

    def to_parts(self) -> tuple[bytes, bytes, bytes]:
        layout = json.dumps({"dtype": self.dtype_name, "layers": self.layers})
        tensors = safetensors.torch.save(self.shared.to_file())
        return self.config_json.encode(), layout.encode(), tensors

    @classmethod
    def from_parts(cls, config: bytes, layout: bytes, tensors: bytes) -> BankSchema:
        fields = json.loads(layout)
        layers = [LayerSpec(*layer) for layer in fields["layers"]]
        shared = SavedAdapter.from_tensors(
            safetensors.torch.load(tensors), {layer.name: layer.rank for layer in layers}
        )
        return cls(config.decode(), layers, fields["dtype"], shared)

    def build_config(self) -> LoraXSConfig:
        return LoraXSConfig.from_peft_type(**json.loads(self.config_json))

    @cached_property
    def sizes(self) -> list[int]:
        return [layer.rank**2 for layer in self.layers]

    @cached_property
    def metadata(self) -> VectorMetadata:
        """What a vector of this bank refers to."""
        config = self.build_config()
        config.check_patterns(layer.name for layer in self.layers)
        head = build_head(self.shared.others, config)
        return VectorMetadata(
            fingerprints=torch.stack([self.shared.records[layer.name][0].fingerprint for layer in self.layers]),
            scalings=[config.get_scaling(layer.name, layer.rank) for layer in self.layers],
            head=head,
        )

    def clear_head(self) -> BankSchema:
        """Return the schema with a head of zeros and no class names."""
        fields = json.loads(self.config_json)
        fields["labels"] = fields.get("labels") and [f"LABEL_{index}" for index in range(len(fields["labels"]))]
        others = {key: torch.zeros_like(tensor) for key, tensor in self.shared.others.items()}
        return replace(self, config_json=json.dumps(fields), shared=replace(self.shared, others=others))

    def build_zero_vector(self) -> AdapterVector:
        return attach_metadata(
            torch.zeros(sum(self.sizes), dtype=get_working_dtype(DTYPES[self.dtype_name])), self.metadata
        )

    def build_adapter(self, vector: AdapterVector) -> tuple[LoraXSConfig, SavedAdapter]:
        """Return one of the bank's vectors as a complete adapter."""
        config = self.build_config()
        head = vector.head
        values = vector.as_subclass(Tensor)
        parts = zip(self.layers, values.split(self.sizes), strict=True)
        saved = replace(self.shared, matrices={layer.name: part.view(layer.rank, -1) for layer, part in parts})
        if head is not None:
            saved.others = head["tensors"]
            config.labels = head["labels"]
            config.problem_type = head["problem_type"]
        return config, saved

    def build_vector(self, config: LoraXSConfig, saved: SavedAdapter) -> AdapterVector:
        """An adapter's R as they read on this bank's bases, with the adapter's scales and head."""
        signs = self.find_signs(saved)
        self._check_encoder_settings(config)
        matrices = [sign[:, None] * saved.matrices[name].double() * sign for name, sign in signs.items()]
        head = build_head(saved.others, config)
        origin = VectorMetadata(
            fingerprints=self.metadata["fingerprints"],
            scalings=[config.get_scaling(layer.name, layer.rank) for layer in self.layers],
            head=head,
        )
        if self.shared.others and not saved.others:
            raise ValueError(
                f"The bank's adapters have their own {next(iter(self.shared.others))}, and this one has not."
            )
        return attach_metadata(torch.cat([matrix.flatten() for matrix in matrices]), origin)

    def find_signs(self, other: SavedAdapter) -> dict[str, Tensor]:
        """Another machine may have computed the same bases with some vectors negated. Any other basis is rejected."""
        if differing := sorted(self.shared.records.keys() ^ other.records.keys()):
            raise ValueError(f"The bank does not cover the same layers: only one of the two has {differing[0]}.")
        signs = {
            x.name: _find_layer_signs(x, self.shared.records[x.name][0], other.records[x.name][0]) for x in self.layers
        }
        check_same_base(self.shared.base, other.base)
        return signs

    def check_same_kind(self, other: BankSchema) -> None:
        self.find_signs(other.shared)
        self._check_encoder_settings(other.build_config())
        if self.metadata["scalings"] != other.metadata["scalings"]:
            raise ValueError("The two banks have different scales (lora_alpha), so they cannot be joined.")

    def _check_encoder_settings(self, other: LoraXSConfig) -> None:
        config = self.build_config()
        is_recorded = config.task_type == "FEATURE_EXTRACTION" and config.encoder_settings and other.encoder_settings
        if is_recorded and (config.encoder_settings, config.pooling) != (other.encoder_settings, other.pooling):
            raise ValueError(
                f"The bank has encoder_settings={config.encoder_settings} and pooling={config.pooling!r}, and the "
                f"other has {other.encoder_settings} and {other.pooling!r}, so its embeddings would change."
            )


def _find_layer_signs(layer: LayerSpec, expected: BasisRecord, actual: BasisRecord) -> Tensor:
    if (rank := len(actual.anchor.sigma)) != layer.rank:
        raise ValueError(f"The bank has rank {layer.rank} at {layer.name}, and the other has rank {rank}.")
    signs = actual.anchor.find_signs(expected.anchor)
    if signs is not None and ((signs < 0).any() or is_same_output(expected.fingerprint, actual.fingerprint)):
        return signs
    raise ValueError(
        f"The bank has another basis at {layer.name}: it comes from another base model, or from another precision or "
        "quantization of it."
    )
