import os
from importlib.util import find_spec

import pytest
from peft import PeftModel

from ..helpers import ROOT, compute_deltas, compute_error, load_base, run_python, save_base
from .worker import train

NEEDS_DEEPSPEED = pytest.mark.skipif(find_spec("deepspeed") is None, reason="DeepSpeed is not installed")


@pytest.mark.parametrize("mode", ["ddp", "fsdp2", pytest.param("zero3", marks=NEEDS_DEEPSPEED)])
def test_two_processes_match_one_and_resume(tmp_path, mode):
    base = save_base("llama", tmp_path / "base")
    launch = ("-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1", "--nproc_per_node=2")
    worker = ("tests.distributed.zero3_worker",) if mode == "zero3" else ("tests.distributed.worker", mode)
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
    run_python(*launch, "-m", *worker, tmp_path, cwd=ROOT, env=env, timeout=600)
    for ours in (False,) if mode == "zero3" else (False, True):
        alone = train(tmp_path, f"alone-{ours}", lambda: load_base(base, device_map=None), ours)
        uninterrupted, resumed = (
            PeftModel.from_pretrained(load_base(base), tmp_path / f"{run}-{ours}") for run in ("whole", "resumed")
        )
        assert compute_error(compute_deltas(uninterrupted), compute_deltas(alone)) < 0.01
        assert compute_error(uninterrupted.model.model.norm.weight, alone.model.model.norm.weight) < 1e-4
        assert compute_error(compute_deltas(resumed), compute_deltas(uninterrupted)) < 1e-4
    if mode == "fsdp2":
        assert (
            compute_error(
                compute_deltas(PeftModel.from_pretrained(load_base(base), tmp_path / "first-rank")),
                compute_deltas(uninterrupted),
            )
            < 1e-4
        )
