"""What a base checkpoint holds besides its text model: other modalities, and a sentence encoder's settings."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from ..config import POOLING_MODES

_POOLING_FLAGS = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}


def read_checkpoint_json(name_or_path: str, filename: str) -> dict | list | None:
    """Return None if the checkpoint has no such file, or if the model was not loaded from a checkpoint."""
    if not name_or_path:
        return None
    options = {f"_raise_exceptions_for_{cause}": False for cause in ("missing_entries", "connection_errors")}
    path = cached_file(name_or_path, filename, **options)
    return None if path is None else json.loads(Path(path).read_text(encoding="utf-8"))


def load_multimodal_config(model: PreTrainedModel) -> PreTrainedConfig | None:
    """Return the config of the model's vision-language checkpoint. `model` may be only its text model."""
    config = getattr(model, "config", None)
    if getattr(config, "base_config_key", None) == "text_config" and model.name_or_path:
        config = AutoConfig.from_pretrained(model.name_or_path)
    return config if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else None


def is_multimodal_checkpoint(model: PreTrainedModel) -> bool:
    return load_multimodal_config(model) is not None


@dataclass
class SentenceEncoderSettings:
    """The settings in a sentence-transformers checkpoint."""

    pooling: str | None = None
    prompts: dict[str, str] = field(default_factory=dict)
    max_length: int | None = None
    unsupported: list[str] = field(default_factory=list)  # whatever changes an embedding beyond pooling

    @classmethod
    def from_pretrained(cls, name_or_path: str) -> Self:
        modules = read_checkpoint_json(name_or_path, "modules.json") or []
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        if "Pooling" not in paths:
            return cls()
        pooling, general, transformer = (
            dict(read_checkpoint_json(name_or_path, filename) or {})
            for filename in (
                f"{paths['Pooling']}/config.json",
                "config_sentence_transformers.json",
                "sentence_bert_config.json",
            )
        )
        flags = [
            key.removeprefix("pooling_mode_") for key in pooling if key.startswith("pooling_mode_") and pooling[key]
        ]
        modes = pooling.get("pooling_mode") or [_POOLING_FLAGS.get(flag, flag) for flag in flags]
        mode = modes if isinstance(modes, str) else "+".join(modes)
        unsupported = sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"})
        unsupported += [] if mode in POOLING_MODES else [f"pooling_mode={mode}"]
        prompts = {name: text for name, text in (general.get("prompts") or {}).items() if text}
        unsupported += ["include_prompt=false"] if prompts and not pooling.get("include_prompt", True) else []
        return cls(mode if mode in POOLING_MODES else "mean", prompts, transformer.get("max_seq_length"), unsupported)

    def get_prompt(self, input_type: str | None) -> str:
        """`input_type` is "query", "document" or None."""
        names = {"query": ["query"], "document": ["document", "passage", "corpus"], None: []}[input_type]
        return next((self.prompts[name] for name in names if name in self.prompts), "")
