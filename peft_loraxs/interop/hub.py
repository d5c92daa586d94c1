"""Uploads to the Hub, and downloads from it."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download

from ..files import ADAPTER_FILES, read_loraxs_adapter
from ..passwords import reject_password
from .card import write_card
from .sentence_encoders import ENCODER_FILES

LABELS_FILE = "labels.json"
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
PUBLISHED_FILES = [*ADAPTER_FILES, "README.md", LABELS_FILE, *TOKENIZER_FILES, *ENCODER_FILES]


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
