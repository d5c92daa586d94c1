"""Uploads to the Hub with a model card, and downloads from it."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCard, ModelCardData, snapshot_download
from peft import MODEL_TYPE_TO_PEFT_MODEL_MAPPING, PeftModel

from ..config import LoraXSConfig
from ..files import ADAPTER_FILES, read_loraxs_adapter
from ..files.directories import reject_password
from .sentence_encoders import ENCODER_FILES

LABELS_FILE = "labels.json"
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
PUBLISHED_FILES = [*ADAPTER_FILES, "README.md", LABELS_FILE, *TOKENIZER_FILES, *ENCODER_FILES]
_START = "<!-- peft_loraxs -->"
_END = "<!-- /peft_loraxs -->"
_SECTION = """{start}
## Loading this LoRA-XS adapter

It needs the `peft_loraxs` package. Without that import, PEFT raises `KeyError: 'LORAXS'`.

```python
import peft_loraxs  # registers LoRA-XS with PEFT
{loading}
```
{end}"""


def push_adapter(adapter: str | os.PathLike[str], hub_model_id: str, hub_private_repo: bool | None = None) -> str:
    """Upload an adapter, its tokenizer and a model card to the Hub, and return the repository's id.

    Args:
        adapter: The adapter's directory. Checkpoints and training settings are not uploaded.
        hub_model_id: The repository, such as you/my-adapter.
        hub_private_repo: By default, a new repository is private and an existing one keeps its visibility. False
            creates a public one. With true, an existing public repository is an error.
    """
    config, _ = read_loraxs_adapter(adapter)
    repo_id = create_repository(hub_model_id, hub_private_repo)
    with tempfile.TemporaryDirectory() as staging:
        copy_files(Path(adapter), Path(staging), PUBLISHED_FILES)
        write_card(Path(staging), config, repo_id)
        HfApi().upload_folder(repo_id=repo_id, folder_path=staging, commit_message="Upload LoRA-XS adapter")
    return repo_id


def write_labels(directory: Path, classes: list[str] | None) -> None:
    (directory / LABELS_FILE).write_text(json.dumps({"classes": classes}, indent=2), encoding="utf-8")


def copy_files(source: Path | None, target: Path, names: Iterable[str]) -> None:
    """Copy those of the files that exist."""
    for name in names:
        if source is not None and (source / name).exists():
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, target / name)


def create_repository(repo_id: str, is_private: bool | None, token: str | bool | None = None) -> str:
    """The Hub ignores `private` for a repository that exists."""
    reject_password(repo_id)
    hub = HfApi(token=token)
    repo_id = hub.create_repo(repo_id, private=is_private is not False, exist_ok=True).repo_id
    if is_private and not hub.repo_info(repo_id).private:
        raise ValueError(
            f"{repo_id} exists and is public, but a private repository was requested. Nothing was uploaded. Make it "
            "private on the Hub, or choose another repository."
        )
    return repo_id


def resolve_adapter_directory(location: str | os.PathLike[str]) -> Path:
    reject_password(location)
    if (path := Path(location).expanduser()).is_dir():
        return path
    try:
        return Path(snapshot_download(str(location), allow_patterns=PUBLISHED_FILES))
    except (OSError, ValueError) as error:
        raise ValueError(f"{location} is neither a directory nor a reachable Hub repository: {error}") from None


def write_card(directory: Path, config: LoraXSConfig, repo_id: str | None) -> None:
    """Add our tags and section to the directory's README.md, and keep the rest of it."""
    path = directory / "README.md"
    card: Any = (
        ModelCard.load(path) if path.exists() else ModelCard(f"---\n{ModelCardData(library_name='peft')}\n---\n")
    )
    card.data.library_name = "peft"
    card.data.tags = list(dict.fromkeys([*(card.data.tags or []), "peft", "lora-xs"]))
    base = config.base_model_name_or_path
    is_local = bool(base and repo_id and Path(base).exists())  # the Hub rejects a path, and no reader could use it
    card.data.base_model = None if is_local else base or None
    if is_local:
        card.data.tags = [tag for tag in card.data.tags if base not in tag]
    section = _SECTION.format(start=_START, end=_END, loading=_format_loading_code(config, repo_id or "."))
    rest = re.sub(f"{_START}.*?{_END}", "", card.text, flags=re.DOTALL).strip()
    card.text = f"\n{section}\n\n{rest}\n"
    card.save(path)


def _format_loading_code(config: LoraXSConfig, location: str) -> str:
    quoted = repr(location).replace("`", r"\x60").replace("<", r"\x3c")  # so that it cannot end the block
    if not config.base_model_name_or_path:
        return f"from peft import PeftModel\n\nmodel = PeftModel.from_pretrained(base_model, {quoted})"
    loader = "Auto" + MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type or "", PeftModel).__name__
    return f"from peft import {loader}\n\nmodel = {loader}.from_pretrained({quoted})"
