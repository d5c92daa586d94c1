"""Run by torchrun with two processes: python -m tests.distributed.worker MODE FOLDER."""

import importlib
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, DistributedType, PartialState
from peft import PeftModel, get_peft_model
from transformers import Trainer

from peft_loraxs import get_adapter_vector

from ..helpers import (
    build_config,
    build_token_rows,
    build_training_args,
    compute_deltas,
    compute_error,
    get_layers,
    load_base,
)

SETTINGS = {"r": 3, "init_weights": True, "modules_to_save": ["model.norm"]}
OPTIONS = {"use_cpu": True, "train_sampling_strategy": "sequential", "save_strategy": "steps", "save_steps": 3}


def train(directory, name, base_model, ours, resume=None, **options):
    optimizer = {"learning_rate": 2e-4} if ours else {"optim": "adamw_torch"}
    args = build_training_args(directory / name, **OPTIONS | optimizer | options)
    trainer = Trainer(get_peft_model(base_model(), build_config(**SETTINGS)), args, train_dataset=build_token_rows(24))
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    return trainer.model


def gather_values(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def check_svd_is_split(base_model, directory):
    module, solved = importlib.import_module("peft_loraxs.basis.decompose"), []
    original = module.compute_top_triplets
    module.compute_top_triplets = lambda weights, *args: solved.extend(weights) or original(weights, *args)
    model = base_model()
    dist.barrier()
    model = get_peft_model(model, build_config(init_weights="identity"))
    assert sum(gather_values(len(solved))) == len(get_layers(model))
    assert torch.equal(*gather_values(compute_deltas(model)))
    if dist.get_rank() == 0:  # alone, which must not wait for the other rank
        model.save_pretrained(directory / "alone")
        assert (
            compute_error(
                compute_deltas(PeftModel.from_pretrained(base_model(), directory / "alone")), compute_deltas(model)
            )
            < 1e-6
        )


def check_sharded_weights(base_model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    expected = get_peft_model(base_model(), build_config(init_weights="identity"))
    model = base_model()
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    model = get_peft_model(model, build_config(init_weights="identity"))
    assert compute_error(compute_deltas(model), compute_deltas(expected)) < 1e-5
    merged = [m.merge_and_unload().model.layers[0].mlp.up_proj.weight for m in (model, expected)]
    assert compute_error(merged[0].full_tensor(), merged[1]) < 1e-5


def check_loading_on_the_first_rank(base_model, directory, options):
    os.environ |= {"ACCELERATE_USE_FSDP": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}

    def load_on_first_rank():
        model = base_model()
        for parameter in model.parameters() if dist.get_rank() else ():
            parameter.data.zero_()  # as some releases of transformers leave them
        return model

    options = options | {"fsdp_config": {"version": 2, "cpu_ram_efficient_loading": True}}
    train(directory, "first-rank", load_on_first_rank, True, **options)


def check_native_adapter(build_differing_base):
    model = build_differing_base()
    model.add_adapter(build_config(init_weights="identity"))
    torch.nn.parallel.DistributedDataParallel(model.train())(torch.ones(1, 3, dtype=torch.long))
    assert torch.equal(*gather_values(compute_deltas(model)))


def allow_fsdp_on_cpus():
    """Accelerate turns FSDP on only for accelerators, although torch runs it over gloo just as well."""
    original = AcceleratorState.__init__

    def initialise(self, *args, fsdp_plugin=None, **kwargs):
        original(self, *args, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = initialise


def main(mode, directory):
    def base_model():
        return load_base(directory / "base", device_map=None)

    def build_differing_base():
        """DDP replaces the second rank's weights, but not the bases that it computed from them."""
        model = base_model()
        if dist.get_rank() == 1:
            model.model.layers[0].mlp.up_proj.weight.data.normal_()
        return model

    options = {"per_device_train_batch_size": 2}
    if mode == "fsdp2":
        allow_fsdp_on_cpus()
        options |= {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}
    else:
        options |= {"ddp_broadcast_buffers": False}
    for ours in (False, True):
        first = build_differing_base if mode == "ddp" and not ours else base_model
        model = train(directory, f"whole-{ours}", first, ours, **options)
        assert (mode == "fsdp2") == any("FSDP" in type(module).__name__ for module in model.modules())
        assert torch.equal(*gather_values(get_adapter_vector(model)))
        train(
            directory, f"resumed-{ours}", base_model, ours, str(directory / f"whole-{ours}" / "checkpoint-3"), **options
        )
    if mode == "fsdp2":
        check_sharded_weights(base_model)
        check_loading_on_the_first_rank(base_model, directory, options)
    else:
        check_svd_is_split(base_model, directory)
        check_native_adapter(build_differing_base)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
