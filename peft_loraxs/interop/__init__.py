"""Exports and imports: plain LoRA, compact files, GGUF, merged models, the authors' checkpoints, the Hub."""

from .authors import import_checkpoint
from .exports import export_compact, export_gguf, export_lora
from .hub import push_adapter
from .merged import export_merged

__all__ = ["export_compact", "export_gguf", "export_lora", "export_merged", "import_checkpoint", "push_adapter"]
