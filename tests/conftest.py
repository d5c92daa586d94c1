import logging
import os
import re
import subprocess
import sys
from traceback import walk_stack
from unittest.mock import patch

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["LORAXS_CACHE"] = "off"

import pytest
import torch

from .helpers import DEVICE, save_base

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


# What a simulated device lacks, and the tests that need it.
SIMULATION_LIMITS = {
    "autocast": r"'bf16': True|float32_head_on_a_16_bit|same_gradients\[(autocast|after inference)",
    "kernels for experts": r"test_experts|(training|serving)/.*\[.*(mixtral|gpt_oss|moe|router loss)",
    "quantization": r"test_quantized",
    "pickling": r"\[pickle\]",
}


def pytest_collection_modifyitems(items):
    for item in items if DEVICE.startswith("sim") else ():
        for feature, pattern in SIMULATION_LIMITS.items():
            if re.search(pattern, item.nodeid):
                item.add_marker(pytest.mark.skip(reason=f"The simulated device has no {feature}"))


@pytest.fixture(autouse=True, scope="session")
def run_children_on_a_real_device():
    """A device that a pytest plugin registers exists only in this process."""
    original = subprocess.Popen.__init__

    def start_process(process, *args, env=None, **kwargs):
        environment = {key: value for key, value in (env or os.environ).items() if key != "ACCELERATE_TORCH_DEVICE"}
        original(process, *args, env=environment, **kwargs)

    with patch.object(subprocess.Popen, "__init__", start_process):
        yield


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def llama_dir(tmp_path_factory):
    return save_base("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(autouse=True)
def fail_on_logged_deprecation(monkeypatch):
    """transformers logs some deprecations, which `filterwarnings` cannot see."""
    messages, original = [], logging.Logger.warning_once

    def record_warning(logger, message, *args, **kwargs):
        if "deprecated" in str(message) and is_called_by_package():
            messages.append(message)
        original(logger, message, *args, **kwargs)

    monkeypatch.setattr(logging.Logger, "warning_once", record_warning)
    yield
    assert not messages


def is_called_by_package():
    """Return True if the nearest caller outside transformers and torch is this package."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe(2)))
    # Whisper's own `generate` passes deprecated arguments to the generic one.
    callers = (x for x in modules if not x.startswith(("transformers", "torch")) or x.endswith("generation_whisper"))
    return next(callers).startswith("peft_loraxs")


@pytest.fixture(scope="session")
def postgres():
    from .postgres_server import PostgresServer, find_binary_directory

    if (directory := find_binary_directory()) is None:
        pytest.skip("PostgreSQL is not installed")
    server = PostgresServer(directory)
    server.start()
    yield server
    server.close()


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    """Where a new bank goes, on each store."""
    return request.getfixturevalue("postgres").build_bank_url() if request.param == "postgres" else tmp_path / "bank"


@pytest.fixture
def solves(monkeypatch):
    """The shape of every matrix that is decomposed."""
    from importlib import import_module

    module, shapes = import_module("peft_loraxs.basis.decompose"), []
    original = module.compute_top_triplets

    def record_shapes(weights, *args):
        shapes.extend(weight.shape for weight in weights)
        return original(weights, *args)

    monkeypatch.setattr(module, "compute_top_triplets", record_shapes)
    return shapes


@pytest.fixture
def loraxs(capsys):
    """Runs the command line in this process, and returns what it prints."""
    from peft_loraxs.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run
