"""Where a bank's records are stored: an SQLite file, or a PostgreSQL database."""

import os
import re
from pathlib import Path

from ...files.directories import reject_password
from .protocol import BankError, Storage
from .sqlite import SqliteStorage

__all__ = ["BankError", "BankLocation", "is_bank_location", "open_storage"]

BankLocation = str | os.PathLike[str]
_POSTGRES_SCHEME = re.compile(r"\s*postgres(ql)?(\+\w+)?:/", re.IGNORECASE)


def open_storage(location: BankLocation, read_only: bool = False) -> Storage:
    if _POSTGRES_SCHEME.match(text := os.fspath(location)):
        from .postgres import PostgresStorage

        return PostgresStorage(text)
    if re.match(r"[a-zA-Z][\w+]+://", text):
        raise ValueError(f"A bank is a file or a postgresql:// URL, not a {text.partition(':')[0]}:// URL.")
    reject_password(text)
    return SqliteStorage(Path(location), read_only)


def is_bank_location(location: BankLocation) -> bool:
    """Tell a bank from an adapter's directory or Hub id."""
    return bool(_POSTGRES_SCHEME.match(os.fspath(location))) or Path(location).expanduser().is_file()
