"""The settings of a sentence-transformers model, and the files in which that library keeps them."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self

import safetensors.torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import cached_file

from ..config import POOLING_MODES, LoraXSConfig

ENCODER_FILES = (
    "modules.json",
    "1_Pooling/config.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
)
_POOLING_FLAGS = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max", "lasttoken": "lasttoken"}
_UNSUPPORTED_SETTINGS = ("query_length", "document_length", "query_expansion", "processing_kwargs", "truncate_dim")


@dataclass(frozen=True)
class EncoderSettings:
    pooling: str | None = None
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    max_seq_length: int | None = None
    do_lower_case: bool = False
    strip_text: bool = False
    unsupported: list[str] = field(default_factory=list)  # whatever else changes the checkpoint's embeddings

    @classmethod
    def from_pretrained(cls, name_or_path: str, is_strict: bool = True) -> Self:
        """Without `is_strict`, only modules and pooling count as unsupported, as for adapters of formats 1 to 4."""
        modules = _read_json(name_or_path, "modules.json")
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        if "Pooling" not in paths:
            return cls()
        pooling = _read_json(name_or_path, f"{paths['Pooling']}/config.json")
        settings = _read_json(name_or_path, "config_sentence_transformers.json")
        settings |= _read_json(name_or_path, "sentence_bert_config.json")
        flags = [
            key.removeprefix("pooling_mode_") for key in pooling if key.startswith("pooling_mode_") and pooling[key]
        ]
        modes = pooling.get("pooling_mode") or [_POOLING_FLAGS.get(flag, flag) for flag in flags]
        mode = modes if isinstance(modes, str) else "+".join(modes)
        prompts = {name: text for name, text in (settings.get("prompts") or {}).items() if text}
        is_used = dict.fromkeys(sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"}), True)
        is_used[f"pooling_mode={mode}"] = mode not in POOLING_MODES
        is_used["include_prompt=false"] = bool(prompts) and not pooling.get("include_prompt", True)
        if is_strict:
            is_used |= {name: bool(settings.get(name)) for name in _UNSUPPORTED_SETTINGS}
            is_used["a chat template"] = "message" in (settings.get("modality_config") or {})
        return cls(
            pooling=mode if mode in POOLING_MODES else "mean",
            prompts=prompts,
            default_prompt_name=settings.get("default_prompt_name"),
            max_seq_length=settings.get("max_seq_length")
            or _read_json(name_or_path, "tokenizer_config.json").get("model_max_length"),
            do_lower_case=bool(settings.get("do_lower_case")),
            unsupported=[name for name in is_used if is_used[name]],
        )

    @classmethod
    def from_adapter(cls, root: PreTrainedModel, config: LoraXSConfig) -> Self:
        """The checkpoint's files supply whatever the adapter does not record."""
        recorded = getattr(config, "encoder_settings", None) or {}
        pooling = getattr(config, "pooling", None)
        is_complete = pooling and "prompts" in recorded
        settings = cls() if is_complete else cls.from_pretrained(root.name_or_path, is_strict=not recorded)
        if settings.unsupported:
            raise ValueError(
                f"{root.name_or_path} computes its embeddings with {', '.join(settings.unsupported)}, which is not "
                "supported here. Use its SentenceTransformer with `add_adapter` or `AdapterBank.attach`."
            )
        return replace(settings, pooling=pooling or settings.pooling or "mean", **recorded)

    def to_record(self) -> dict[str, object]:
        """Return the value of a config's `encoder_settings`."""
        return {name: value for name, value in asdict(self).items() if name not in ("pooling", "unsupported")}

    def get_prompt(self, input_type: str | None) -> str:
        """`input_type` is "query", "document" or None."""
        names: dict[str | None, list] = {
            "query": ["query"],
            "document": ["document", "passage", "corpus"],
            None: [self.default_prompt_name],
        }
        return next((self.prompts[name] for name in names[input_type] if name in self.prompts), "")

    def write_files(self, directory: Path, width: int, class_layer: nn.Linear | None = None) -> None:
        """Let `SentenceTransformer(directory)` load the model or adapter that is there, with these settings."""
        paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        pooling = {f"pooling_mode_{flag}": mode == self.pooling for flag, mode in _POOLING_FLAGS.items()}
        prompts = self.prompts | {input_type: self.get_prompt(input_type) for input_type in ("query", "document")}
        default_prompt_name = self.default_prompt_name if self.get_prompt(None) else None
        files: dict[str, object] = {
            "1_Pooling/config.json": {"word_embedding_dimension": width} | pooling,
            "config_sentence_transformers.json": {"prompts": prompts, "default_prompt_name": default_prompt_name},
            "sentence_bert_config.json": {"max_seq_length": self.max_seq_length, "do_lower_case": self.do_lower_case},
        }
        if class_layer is not None:
            paths["Dense"] = "3_Dense"
            files["3_Dense/config.json"] = {
                "in_features": width,
                "out_features": class_layer.out_features,
                "bias": class_layer.bias is not None,
                "activation_function": "torch.nn.modules.linear.Identity",
            }
        files["modules.json"] = [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
            for index, (name, path) in enumerate(paths.items())
        ]
        for name, content in files.items():
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_text(json.dumps(content, indent=2), encoding="utf-8")
        if class_layer is not None:
            safetensors.torch.save_file(
                class_layer.state_dict(prefix="linear."), directory / "3_Dense/model.safetensors"
            )


def _read_json(name_or_path: str, filename: str) -> dict:
    """The result is empty if the checkpoint has no such file, or if the model was not loaded from a checkpoint."""
    options = {f"_raise_exceptions_for_{cause}": False for cause in ("missing_entries", "connection_errors")}
    path = cached_file(name_or_path, filename, **options) if name_or_path else None
    return {} if path is None else json.loads(Path(path).read_text(encoding="utf-8"))
