"""Training from a queue: `JobQueue` accepts files and jobs, and `worker.run_worker` applies them to the bank."""

from .options import JobOptions
from .queue import AccessError, JobQueue, LimitError, NotFoundError

__all__ = ["AccessError", "JobOptions", "JobQueue", "LimitError", "NotFoundError"]
