"""Exports and imports: plain LoRA, compact files, GGUF, merged models, the authors' checkpoints, the Hub."""

from .authors import import_checkpoint
from .exports import export_compact, export_gguf, export_lora, export_merged
from .hub import push_adapter

__all__ = ["export_compact", "export_gguf", "export_lora", "export_merged", "import_checkpoint", "push_adapter"]
