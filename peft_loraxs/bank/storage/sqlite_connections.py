"""Connections to a bank's file. Each lasts for one transaction.

SQLite's page "How To Corrupt An SQLite Database File" lists what an idle connection would expose: it must not be
carried across a fork, its locks vanish when any other code in the process closes that file, and it keeps a log that
would be applied to a file moved in its place. With none left open, none of that can happen between calls.
"""

import ctypes
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import filelock

from . import LOCK_TIMEOUT_SECONDS, BankError

_FORK_TIMEOUT_SECONDS = 5
_USED_BYTES_QUERY = """
SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_MAX_VACUUM_BYTES = 256 << 20  # a larger file would block other writers for too long
_CAUSES = {
    sqlite3.SQLITE_FULL: "cannot grow, because the disk is full",
    sqlite3.SQLITE_IOERR: "could not be read or written: the disk may be full or failing",
    sqlite3.SQLITE_CORRUPT: "is damaged",
    sqlite3.SQLITE_NOTADB: "is damaged, or is not an adapter bank",
    sqlite3.SQLITE_BUSY: f"stayed locked by another writer for {LOCK_TIMEOUT_SECONDS} seconds",
    sqlite3.SQLITE_READONLY: "is read-only",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened: it was removed, or its directory is read-only",
}


class _ForkGate:
    """Makes a fork wait for the transactions of other threads."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.forks = 0
        self.open: dict[sqlite3.Connection, tuple[Path, int]] = {}
        self.inherited: set[Path] = set()

    def wait_for_transactions(self) -> None:
        self.changed.acquire()
        self.forks += 1
        thread_id = threading.get_ident()
        self.changed.wait_for(
            lambda: all(thread == thread_id for _, thread in self.open.values()), _FORK_TIMEOUT_SECONDS
        )

    def resume_parent(self) -> None:
        self.forks -= 1
        self.changed.notify_all()
        self.changed.release()

    def reset_child(self) -> None:
        for connection, (path, _) in self.open.items():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))  # closing it would roll back the parent's work
            self.inherited.add(path)
        self.changed = threading.Condition()
        self.forks = 0
        self.open = {}


_gate = _ForkGate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_gate.wait_for_transactions, after_in_parent=_gate.resume_parent, after_in_child=_gate.reset_child
    )


@contextmanager
def open_connection(path: Path, options: str) -> Iterator[sqlite3.Connection]:
    with _gate.changed:
        _gate.changed.wait_for(lambda: not _gate.forks)
        if path in _gate.inherited:
            raise BankError(
                f"This process was forked in the middle of a write to {path}, so it cannot use that bank safely. "
                "Start it before or after the write, or with the spawn method."
            )
        uri = f"{path.as_uri()}?{options}"
        database = sqlite3.connect(uri, uri=True, timeout=LOCK_TIMEOUT_SECONDS, isolation_level=None)
        _gate.open[database] = path, threading.get_ident()
    try:
        with closing(database):
            database.execute("PRAGMA trusted_schema = OFF")
            database.execute("PRAGMA secure_delete = ON")  # also when a file is filled: a page split leaves copies
            yield database
    finally:
        with _gate.changed:
            del _gate.open[database]
            _gate.changed.notify_all()


def run_read[Result](path: Path, job: Callable[[sqlite3.Connection], Result], read_only: bool) -> Result:
    """Run `job` on the file as of one moment."""
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    with translate_errors(path):
        while True:
            try:
                return _run_in_snapshot(path, "mode=ro" if read_only else "mode=rw", job)
            except sqlite3.OperationalError as error:
                lacks_log = error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)
                if not lacks_log or not os.access(path, os.R_OK) or time.monotonic() > deadline:
                    raise
            # In a read-only directory SQLite cannot create its log. With no log the file is complete, and can be read
            # without locks. A process with other permissions may still write meanwhile, which discards the result.
            if before := _get_idle_stamp(path):
                try:
                    result = _run_in_snapshot(path, "immutable=1", job)
                    if _get_idle_stamp(path) == before:
                        return result
                except sqlite3.DatabaseError, BankError:
                    if _get_idle_stamp(path) == before:
                        raise
            time.sleep(0.002)


def _run_in_snapshot[Result](path: Path, options: str, job: Callable[[sqlite3.Connection], Result]) -> Result:
    with open_connection(path, options) as database:
        database.execute("BEGIN")
        return job(database)


def _get_idle_stamp(path: Path) -> tuple[int, ...] | None:
    try:
        if Path(f"{path}-wal").stat().st_size:
            return None
    except FileNotFoundError:
        pass
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def lock_writers(path: Path) -> Iterator[None]:
    """Hold the lock that every write and every checkpoint of this file takes.

    SQLite before 3.51.3 can lose a transaction if one connection resets the log while another starts a checkpoint
    (sqlite.org/wal.html#walresetbug), and its own locks do not always separate the two. The only checkpoint outside
    this lock is that of the last connection to close, which locks the entire file.
    """
    lock = filelock.FileLock(f"{path}-lock", timeout=LOCK_TIMEOUT_SECONDS, poll_interval=0.002)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise BankError(f"{path} {_CAUSES[sqlite3.SQLITE_BUSY]}. Nothing was changed.") from None
    except OSError as error:
        raise BankError(f"{path} cannot be locked for writing ({error.strerror}). Nothing was changed.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # filelock retries if the file that it has locked is unlinked
            Path(lock.lock_file).unlink()
        lock.release()


@contextmanager
def begin_write(path: Path, wipe: bool = False) -> Iterator[sqlite3.Connection]:
    """Commit the transaction that the caller begins. With `wipe`, its deleted bytes are gone from the log too."""
    with translate_errors(path), open_connection(path, "mode=rw") as database, lock_writers(path):
        before = path.stat()
        if before.st_nlink > 1:
            raise BankError(f"{path} has a second name (a hard link), under which SQLite would keep a second log.")
        for setting in ("synchronous = FULL", "fullfsync = ON", "cache_size = -65536"):
            database.execute(f"PRAGMA {setting}")
        yield database
        _require_same_file(path, before)
        database.execute("COMMIT")
        if wipe and database.execute(_USED_BYTES_QUERY).fetchone()[0] <= _MAX_VACUUM_BYTES:
            _vacuum_file(database, path)
        is_log_empty = _truncate_log(database, LOCK_TIMEOUT_SECONDS if wipe else 0.05)
        _require_same_file(path, before)
    if wipe and not is_log_empty:
        raise BankError(f"The entries are deleted, but {path}-wal still holds their bytes, since it stayed in use.")


def _vacuum_file(database: sqlite3.Connection, path: Path) -> None:
    """When SQLite rebuilds a page, its unused space can keep copies of rows, which `secure_delete` does not clear."""
    try:
        database.execute("VACUUM")
    except sqlite3.DatabaseError as error:
        raise BankError(f"The entries are deleted, but {path} may still hold some of their bytes ({error}).") from error


def _require_same_file(path: Path, before: os.stat_result) -> None:
    if not path.exists() or not os.path.samestat(before, path.stat()):
        raise BankError(f"{path} was moved or replaced during this write, so the write is not in it.")


def _truncate_log(database: sqlite3.Connection, seconds: float) -> bool:
    """Move the log into the file. The write is durable already, so this may fail."""
    deadline = time.monotonic() + seconds
    database.execute("PRAGMA busy_timeout = 20")
    try:
        while database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.002)
    except sqlite3.DatabaseError:
        return False
    return True


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        cause = _CAUSES.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, "could not be used")
        raise BankError(f"{path} {cause} ({error}). Nothing was changed.") from error
