"""What the benchmarks share: timing side by side, peak memory, data and results."""

import copy
import gc
import json
import re
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Record = dict[str, Any]  # a line of JSON
Jobs = dict[str, Callable[[], object]]

warnings.simplefilter("ignore")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def time_job[Result](job: Callable[[], Result]) -> tuple[Result, float]:
    wait = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = job()
    wait()
    return result, time.perf_counter() - start


def measure_rounds(jobs: Jobs, count: int) -> dict[str, list[float]]:
    """Seconds of each job, taken in turn so that a noisy machine treats all alike, after one round to warm up."""
    times = [{name: time_job(job)[1] for name, job in jobs.items()} for _ in range(count + 1)][1:]
    return {name: [seen[name] for seen in times] for name in jobs}


def compare_jobs(jobs: Jobs, count: int) -> dict[str, float]:
    return {name: statistics.median(seen) for name, seen in measure_rounds(jobs, count).items()}


def measure_overheads(jobs: Jobs, count: int) -> dict[str, float]:
    """Percent over the job named "base" in the same round."""
    times = measure_rounds(jobs, count)
    base = times.pop("base")
    return {
        name: 100 * statistics.median(a / b - 1 for a, b in zip(seen, base, strict=True))
        for name, seen in times.items()
    }


def get_resident_mb(field: str = "VmRSS") -> float:
    """Linux only."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measure_peak_mb[Result](job: Callable[[], Result]) -> tuple[Result, float]:
    """The most memory that the job held beyond what was in use before it."""
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return job(), (torch.cuda.max_memory_allocated() - before) / 1e6
    Path("/proc/self/clear_refs").write_text("5")
    before = get_resident_mb()
    return job(), get_resident_mb("VmHWM") - before


def clone_model[Model: torch.nn.Module](model: Model) -> Model:
    """A copy of the module tree that shares the weights."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def randomize_adapter[Model: torch.nn.Module](model: Model) -> Model:
    """Non-zero adapter weights, so that no contender can skip its work."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad or "lora" in name:
            torch.nn.init.normal_(parameter, std=1e-3)
    return model


def read_jsonl(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()] if path.exists() else []


def report_result(path: Path | None, **result: object) -> None:
    line = json.dumps(json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.5g}")))
    print(line, flush=True)
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")
