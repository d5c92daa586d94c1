"""`loraxs generate`, `export`, `import` and `push`."""

import json
import shutil
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate import PartialState
from huggingface_hub import HfApi

from .. import LoraXSConfig, export_lora, import_checkpoint
from ..folders import read_folder
from ..interop.card import write_card
from .models import (
    ADAPTER_FILES,
    TOKENIZER_FILES,
    AdapterOptions,
    labels_of,
    read_labels,
    refuse_to_overwrite,
    token_limit,
)


@dataclass(kw_only=True)
class Generate(AdapterOptions):
    """Continue a prompt or, with a classifier, predict its label.

    Args:
        prompt: The text, used exactly as given.
        text_pair: The second text, for a classifier of pairs.
        chat: Send the prompt as a user's message, for an adapter that was trained on `messages`.
        max_new_tokens: The longest answer.
        compare_with_base: Also print the base model's answer.
    """

    prompt: str
    text_pair: str | None = None
    chat: bool = False
    max_new_tokens: int = 64
    compare_with_base: bool = False

    def run(self) -> None:
        if not self.prompt:
            raise ValueError("--prompt is empty.")
        model = self.model().to(PartialState().device)
        tokenizer = self.adapter_tokenizer(model)
        answer = self._predict if model.active_peft_config.task_type == "SEQ_CLS" else self._continue
        for title in ("base:    ", "adapter: ") if self.compare_with_base else ("",):
            with torch.inference_mode(), model.disable_adapter() if title.startswith("base") else nullcontext():
                print(title + answer(model, tokenizer))

    def _continue(self, model: Any, tokenizer: Any) -> str:
        if not model.can_generate():
            raise ValueError(f"{self.adapter} is neither a language model nor a sequence classifier.")
        if self.chat:
            turns = [{"role": "user", "content": self.prompt}]
            inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = tokenizer(self.prompt, return_tensors="pt", return_token_type_ids=False)
        options = {"max_new_tokens": self.max_new_tokens, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
        tokens = model.generate(**inputs.to(model.device), **options)[0]
        start = 0 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        return tokenizer.decode(tokens[start:], skip_special_tokens=True)

    def _predict(self, model: Any, tokenizer: Any) -> str:
        limit = token_limit(model, tokenizer, 1 << 20)
        inputs = tokenizer(self.prompt, self.text_pair, truncation=True, max_length=limit, return_tensors="pt")
        scores, classes = model(**inputs.to(model.device)).logits[0].float(), labels_of(model).classes
        if classes is None:
            return json.dumps({"score": scores.item()})
        return json.dumps({"label": classes[scores.argmax()], "probability": scores.softmax(0).max().item()})


@dataclass(kw_only=True)
class Export(AdapterOptions):
    """Write a plain LoRA adapter, or the base model with the adapter merged in.

    Args:
        output_dir: A new folder.
        format: Either loads without peft_loraxs.
    """

    output_dir: str
    format: Literal["lora", "merged"] = "lora"

    def run(self) -> None:
        folder = refuse_to_overwrite(self.output_dir)
        self.dtype = self.dtype or "auto"
        model = self.model()
        if self.format == "lora":
            export_lora(model, folder)
        else:
            tokenizer = self.adapter_tokenizer(model)
            model.merge_and_unload(safe_merge=True).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        print(f"Wrote {folder}")


@dataclass(kw_only=True)
class Import(AdapterOptions):
    """Convert a checkpoint of the LoRA-XS authors' code, given as --adapter.

    Args:
        output_dir: A new folder.
    """

    output_dir: str

    def run(self) -> None:
        output, source = refuse_to_overwrite(self.output_dir), self.folder()
        import_checkpoint(self.base_for(source), source).save_pretrained(str(output))
        print(f"Wrote {output}")


@dataclass(kw_only=True)
class Push:
    """Upload an adapter, its tokenizer and a model card to the Hub. Checkpoints and training settings stay here.

    Args:
        adapter: The adapter's folder.
        hub_model_id: The repository, such as you/my-adapter.
        hub_private_repo: Create it as private.
    """

    adapter: str
    hub_model_id: str
    hub_private_repo: bool = False

    def run(self) -> None:
        config, tensors = read_folder(self.adapter)
        if not isinstance(config, LoraXSConfig):
            raise ValueError(f"{self.adapter} is no LoRA-XS adapter.")
        labels, hub = read_labels(Path(self.adapter), tensors), HfApi()
        repo_id = hub.create_repo(self.hub_model_id, private=self.hub_private_repo or None, exist_ok=True).repo_id
        with tempfile.TemporaryDirectory() as staging:
            for name in ADAPTER_FILES + TOKENIZER_FILES:
                if Path(self.adapter, name).exists():
                    shutil.copy(Path(self.adapter, name), staging)
            write_card(Path(staging), config, repo_id, None if labels is None else len(labels.classes or ["score"]))
            hub.upload_folder(repo_id=repo_id, folder_path=staging, commit_message="Upload LoRA-XS adapter")
        print(f"Pushed {repo_id}")
