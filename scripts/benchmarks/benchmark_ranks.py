"""The cold start of two processes that share the SVD work, against each doing all of it.

torchrun --standalone --nproc_per_node 2 scripts/benchmarks/benchmark_ranks.py
"""

import os
from unittest.mock import patch

import peft
import torch.distributed as dist
import transformers
from measuring import clone_model, compare_jobs, report_result

from peft_loraxs import LoraXSConfig

os.environ["LORAXS_CACHE"] = "off"
dist.init_process_group("gloo")
base = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype="float32")


def run_shared() -> None:
    peft.get_peft_model(clone_model(base), LoraXSConfig())
    dist.barrier()


def run_alone() -> None:
    with patch("peft_loraxs.basis.decompose.get_world_size", lambda: 1):
        run_shared()


seconds = compare_jobs({"shared": run_shared, "alone": run_alone}, 1)
if dist.get_rank() == 0:
    report_result(None, seconds=seconds)
dist.destroy_process_group()
