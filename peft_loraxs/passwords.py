"""Keeps the password of a URL out of messages, logs and files."""

import os
import re

_USER_PASSWORD = re.compile(r"\b((?:postgres[\w+]*:/+|https?:/+|[a-z][\w+]{1,20}://)[^:/@\s]*):.*@", re.IGNORECASE)
_PASSWORD_PARAMETER = re.compile(r"(password\s*=\s*)('[^']*'|[^&\s]*)", re.IGNORECASE)


def redact_passwords(text: str) -> str:
    return _PASSWORD_PARAMETER.sub(r"\1***", _USER_PASSWORD.sub(r"\1:***@", text))


def reject_password(value: object) -> None:
    """Call this on each location that is not a bank's URL, since any other is logged or saved as it is."""
    if not isinstance(value, str | os.PathLike):
        return
    redacted = redact_passwords(os.fspath(value))
    if redacted != os.fspath(value):
        raise ValueError(f"{redacted} contains a password. Only the postgresql:// URL of a bank may have one.")
