"""A run's output directory. Its files change only once the run has succeeded, and only those that a run wrote."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..bank.class_statistics import STATISTICS_FILE
from ..files import ADAPTER_FILES, stage_files
from ..interop.hub import LABELS_FILE, TOKENIZER_FILES, copy_files
from ..interop.sentence_encoders import ENCODER_FILES
from .trainer import DivergenceError

CONFIG_FILE, RESULTS_FILE = "loraxs_config.yaml", "eval_results.json"
_RECORD_FILE = "loraxs_run.json"
_PENDING_DIRECTORY = "unfinished"  # a new run's checkpoints, while those of the run that it replaces still exist
_RESERVED_FILES = (CONFIG_FILE, RESULTS_FILE, LABELS_FILE, STATISTICS_FILE, *TOKENIZER_FILES, *ENCODER_FILES)


class OutputDirectory(TrainerCallback):
    """As a callback, it records in each checkpoint what a resumed run must match."""

    def __init__(self, path: Path, overwrite: bool, resume: str | bool | None) -> None:
        self.path, self.identity = path, dict[str, object]()
        self.existed, self.checkpoint = path.exists(), self._find_checkpoint(str(resume))
        if self.existed and not path.is_dir():
            raise FileExistsError(f"{path} is a file. Choose another --output_dir.")
        if self.existed and any(path.iterdir()) and not (overwrite or self.checkpoint):
            raise FileExistsError(f"{path} is not empty. Pass --overwrite_output_dir, or --resume_from_checkpoint.")
        if conflicts := [
            name for name in _RESERVED_FILES if (path / name).exists() and name not in self._list_run_files()
        ]:
            raise FileExistsError(f"{path / conflicts[0]} is not from an earlier run. Choose another --output_dir.")
        is_resumed_here = self.checkpoint is not None and self.checkpoint.parent.resolve() == path.resolve()
        self.checkpoint_directory = (
            path if is_resumed_here or not _list_checkpoints(path) else path / _PENDING_DIRECTORY
        )

    def check_identity(self, identity: dict[str, object]) -> None:
        self.identity = json.loads(json.dumps(identity, default=str))
        if self.checkpoint is None:
            return
        if (recorded := _read_record(self.checkpoint).get("identity")) is None:
            raise ValueError(
                f"{self.checkpoint} does not record its data and settings, so it cannot be resumed safely. To continue "
                f"from its adapter, pass --adapter {self.checkpoint} and another --output_dir."
            )
        if changed := [key for key, value in self.identity.items() if recorded.get(key, value) != value]:
            raise ValueError(
                f"{self.checkpoint} was trained with other {', '.join(changed)}, so it cannot be resumed. To continue "
                "from an adapter with new data or settings, pass it as --adapter."
            )

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if args.should_save:
            _write_record(Path(args.output_dir or "", f"checkpoint-{state.global_step}"), {"identity": self.identity})

    @contextmanager
    def guard_checkpoints(self, is_writer: bool) -> Iterator[None]:
        """Around training. After a failure only valid checkpoints remain, so that the run can resume."""
        if is_writer and self.checkpoint is None and self.checkpoint_directory != self.path:
            _remove_directories(_list_run_checkpoints(self.checkpoint_directory))  # of an abandoned run
        self._earlier_checkpoints = set(_list_checkpoints(self.checkpoint_directory))
        try:
            yield
        except DivergenceError:
            if is_writer:
                self.remove_new_checkpoints()
            raise

    def remove_new_checkpoints(self) -> None:
        _remove_directories(set(_list_checkpoints(self.checkpoint_directory)) - self._earlier_checkpoints)

    def remove_empty_directories(self) -> None:
        for directory in (self.path / _PENDING_DIRECTORY, *(() if self.existed else (self.path,))):
            with suppress(OSError):
                directory.rmdir()

    def commit_results(self, results: Path) -> None:
        earlier = self._list_run_files()
        names = [file.relative_to(results).as_posix() for file in results.rglob("*") if file.is_file()]
        digests = {x: _hash_file(results / x) for x in names if x in earlier or not (self.path / x).exists()}
        with stage_files(self.path, overwrite=True) as staging:  # a full disk fails before anything is replaced
            copy_files(results, staging, digests)
            _write_record(staging, {"files": digests})
        for name in earlier - digests.keys():
            (self.path / name).unlink(missing_ok=True)
        if self.checkpoint_directory != self.path:
            _remove_directories(_list_run_checkpoints(self.path))
            for checkpoint in _list_checkpoints(self.checkpoint_directory):
                if not (self.path / checkpoint.name).exists():
                    checkpoint.rename(self.path / checkpoint.name)

    def _find_checkpoint(self, resume: str) -> Path | None:
        if resume.lower() in ("none", "false"):
            return None
        if resume.lower() != "true":
            return Path(resume).expanduser()
        if not (checkpoints := _list_checkpoints(self.path / _PENDING_DIRECTORY) or _list_checkpoints(self.path)):
            raise ValueError(f"{self.path} has no checkpoint to resume from.")
        # A kill can leave the newest one incomplete, and its record is written last.
        return next((path for path in reversed(checkpoints) if (path / _RECORD_FILE).exists()), checkpoints[-1])

    def _list_run_files(self) -> set[str]:
        """A model card that the user has edited is theirs."""
        digests = _read_record(self.path).get("files", {})
        names = {name for name in digests if (self.path / name).parent == self.path or name in ENCODER_FILES}
        is_card_edited = _hash_file(self.path / "README.md") != digests.get("README.md")
        return {*ADAPTER_FILES, *names} - ({"README.md"} if is_card_edited else set())


def _list_checkpoints(directory: Path) -> list[Path]:
    paths = [path for path in directory.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
    return sorted(paths, key=lambda path: int(path.name.partition("-")[2]))


def _list_run_checkpoints(directory: Path) -> list[Path]:
    return [checkpoint for checkpoint in _list_checkpoints(directory) if (checkpoint / _RECORD_FILE).exists()]


def _read_record(directory: Path) -> dict[str, dict]:
    path = directory / _RECORD_FILE
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def _write_record(directory: Path, record: dict[str, dict]) -> None:
    (directory / _RECORD_FILE).write_text(json.dumps(record, indent=2), encoding="utf-8")


def _hash_file(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else ""


def _remove_directories(directories: Iterable[Path]) -> None:
    for directory in directories:
        shutil.rmtree(directory)
