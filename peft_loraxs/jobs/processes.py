"""The workers that `loraxs serve` starts. Each is a process of its own, so that training cannot stall predictions."""

import asyncio
import json
import logging
import os
import sys
import threading
from collections.abc import Mapping

logger = logging.getLogger(__name__)
_RESTART_SECONDS = 1
_NICENESS = 5


async def supervise_worker(options: Mapping[str, object]) -> None:
    """Keep one worker running until this is cancelled. `options` are the fields of `WorkerOptions`."""
    environment = {"OMP_WAIT_POLICY": "PASSIVE"} | os.environ  # idle threads would spin on the server's cores
    while True:
        command = (sys.executable, "-m", __name__)
        process = await asyncio.create_subprocess_exec(*command, stdin=asyncio.subprocess.PIPE, env=environment)
        try:
            assert process.stdin is not None
            process.stdin.write(
                f"{json.dumps(options, default=os.fspath)}\n".encode()
            )  # a command line would show a bank's password
            logger.error(f"A worker ended with the status {await process.wait()}, and is started again.")
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        await asyncio.sleep(_RESTART_SECONDS)


def _exit_with_server() -> None:
    """The pipe closes even if the server is killed."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    worker_options = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_server, daemon=True).start()
    os.nice(_NICENESS)
    from .worker import run_worker

    run_worker(**worker_options)
