"""The one way to write files so that a failure or a kill leaves no partial file at their paths."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..passwords import reject_password


@contextmanager
def stage_files(directory: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield an empty directory. On success, its content moves into `directory`, which is created if necessary."""
    reject_password(directory)
    directory = directory.expanduser().resolve()
    nearest = next(path for path in (directory, *directory.parents) if path.exists())  # on the same file system
    with tempfile.TemporaryDirectory(dir=nearest, prefix=".loraxs-") as staging:
        yield Path(staging)
        files = [path for path in Path(staging).rglob("*") if path.is_file()]
        targets = {path: directory / path.relative_to(staging) for path in files}
        if not overwrite and (existing := [target for target in targets.values() if os.path.lexists(target)]):
            raise FileExistsError(f"{existing[0]} exists. Remove it, or choose another path.")
        for path, target in targets.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
