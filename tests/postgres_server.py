"""A real PostgreSQL server on loopback, which tests can kill and restart."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg

from .helpers import find_free_port

PASSWORD = "s3cret-pass"


def find_binary_directory():
    """Debian keeps `initdb` off the PATH."""
    candidates = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)]
    return next((Path(path).resolve().parent for path in candidates if path), None)


class PostgresServer:
    def __init__(self, binary_directory):
        self.binaries, self.port, self.directory = binary_directory, find_free_port(), Path(tempfile.mkdtemp())
        self.process_options = {"cwd": self.directory, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL does not run as root
            self.process_options["user"] = "nobody"
            shutil.chown(self.directory, "nobody")
        (self.directory / "password").write_text(PASSWORD)
        command = [self.binaries / "initdb", "-D", "data", "-U", "admin", "-A", "scram-sha-256", "--pwfile=password"]
        subprocess.run([*command, "--no-sync"], check=True, **self.process_options)
        self.url = f"postgresql://admin:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def build_bank_url(self):
        return f"{self.url}?bank={uuid.uuid4().hex}"

    def start(self):
        command = [self.binaries / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self.process_options)
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(psycopg.OperationalError), psycopg.connect(self.url):
                return
            time.sleep(0.05)
        raise AssertionError("PostgreSQL did not start.")

    def kill(self):
        """As in a crash: no process can flush anything."""
        self.process.send_signal(signal.SIGSTOP)
        children = psutil.Process(self.process.pid).children()
        for child in children:
            child.kill()
        self.process.kill()
        self.process.wait()
        psutil.wait_procs(children, timeout=0.5)

    def close(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait()
        shutil.rmtree(self.directory)
