"""The one way to write files so that a failure or a kill leaves no partial file at their paths."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def stage_files(directory: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield an empty directory. On success, its content moves into `directory`, which is created if necessary."""
    directory = directory.expanduser().resolve()
    nearest = next(path for path in (directory, *directory.parents) if path.exists())  # on the same file system
    with tempfile.TemporaryDirectory(dir=nearest, prefix=".loraxs-") as staging:
        yield Path(staging)
        targets = {path: directory / path.name for path in Path(staging).iterdir()}
        if not overwrite and (existing := [target for target in targets.values() if os.path.lexists(target)]):
            raise FileExistsError(f"{existing[0]} exists. Remove it, or choose another path.")
        directory.mkdir(parents=True, exist_ok=True)
        for path, target in targets.items():
            path.replace(target)
