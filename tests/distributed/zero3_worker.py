"""Run by torchrun with two processes: python -m tests.distributed.zero3_worker FOLDER."""

import sys
from pathlib import Path

import pytest
from accelerate.state import DistributedType, PartialState
from peft import get_peft_model
from transformers import Trainer

from peft_loraxs import create_optimizer

from ..helpers import build_config, build_token_rows, build_training_args, load_base
from .worker import OPTIONS, SETTINGS

ZERO3 = {
    "zero_optimization": {
        "stage": 3,
        "stage3_gather_16bit_weights_on_model_save": True,
        "stage3_param_persistence_threshold": 0,
    },
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_clipping": "auto",
}


def train(directory, name, resume=None, **overrides):
    options = OPTIONS | {"use_cpu": False, "per_device_train_batch_size": 2, "deepspeed": ZERO3, "ddp_backend": "gloo"}
    args = build_training_args(directory / name, **options | overrides)
    model = load_base(directory / "base", device_map=None)
    assert all(parameter.numel() == 0 for parameter in model.parameters())  # split before the SVD reads them
    trainer = Trainer(get_peft_model(model, build_config(**SETTINGS)), args, train_dataset=build_token_rows(24))
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    # Accelerate starts DeepSpeed only on accelerators, although it runs over gloo just as well.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    directory = Path(sys.argv[1])
    train(directory, "whole-False")
    train(directory, "resumed-False", str(directory / "whole-False" / "checkpoint-3"))
    warmup = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}}
    trainer = train(directory, "derived", learning_rate=2e-4, warmup_steps=2, deepspeed=ZERO3 | {"scheduler": warmup})
    derived = create_optimizer(trainer.model).param_groups[0]["lr"]
    assert [group["lr"] for group in trainer.optimizer.param_groups] == pytest.approx([0.7 * derived, 2e-4])
