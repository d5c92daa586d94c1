"""Training quality. Every finished run is added to the results file, so a second start resumes.

    python scripts/benchmarks/evidence.py sizes --data DIR       # quality against bytes, beside other methods
    python scripts/benchmarks/evidence.py optimizers --data DIR  # create_optimizer against AdamW at the same rates
    python scripts/benchmarks/evidence.py dropout --data DIR     # as in sizes, but with the base model's dropout

DIR has a directory for each task, with train.jsonl and validation.jsonl. evidence_report.py prints the tables.
"""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers
from measuring import DEVICE, Record, read_jsonl, report_result, time_job
from runs import Workload, create_adamw, create_model, evaluate_model, fit_class_layer, train_model, use_mean_pooling
from safetensors.torch import load_file, save

import peft_loraxs
from peft_loraxs.files import rounding

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Protocol(NamedTuple):
    model: str
    steps: int
    batch: int
    held_out: int  # training inputs set aside to choose a rate on
    reported: int | None  # validation rows


PROTOCOLS = {
    "sst2": Protocol(MINILM, 300, 32, 600, None),
    "banking77": Protocol(MINILM, 300, 32, 600, 1500),
    "qnli": Protocol(MINILM, 400, 16, 400, 1000),
    "e2e": Protocol("HuggingFaceTB/SmolLM2-135M", 100, 4, 48, 96),
}
# The two rates that each search starts from. Ours are multiples of the derived rate. A deep decoder doubles the peers'.
CONTENDERS = {
    ("LoRA", 1): (2e-3, 4e-3),
    ("LoRA", 8): (1e-3, 2e-3),
    ("VeRA", 256): (2e-2, 4e-2),
    ("IA3", 0): (5e-3, 1e-2),
    ("PSOFT", 32): (1e-3, 2e-3),
    ("LoRA-XS", 28): (1.0, 2.0),
    ("LoRA-XS", 20): (1.0, 2.0),  # at 4 bits, half the bytes of VeRA at 8 bits
}


class Study:
    def __init__(self, name: str, protocol: Protocol, options: argparse.Namespace) -> None:
        self.name, self.protocol, self.options = name, protocol, options
        self.workload = Workload.from_directory(options.data / name, protocol.model, protocol.held_out)
        self.workload.dtype = options.dtype
        self.validation = self.workload.validation[: protocol.reported]

    def run(self, method: str, rank: int, optimizer: str, rate: float, seed: int) -> Record:
        command = self.options.command
        spec = {
            "study": command,
            "task": self.name,
            **self.protocol._asdict(),
            "device": DEVICE,
            "dtype": self.options.dtype,
        }
        spec |= {"method": method, "rank": rank, "optimizer": optimizer, "rate": rate, "seed": seed}
        for result in read_jsonl(self.options.results):
            if spec.items() <= result.items():
                return result
        transformers.set_seed(seed)
        model = create_model(self.workload, method, rank)
        if self.workload.task_type == "SEQ_CLS":
            use_mean_pooling(model)
            fit_class_layer(model, self.workload, seed)
        settings = build_optimizer(model, optimizer, rate), self.protocol.steps, self.protocol.batch, seed
        _, seconds = time_job(lambda: train_model(model, self.workload, *settings, base_dropout=command == "dropout"))
        result = spec | {"seconds": seconds, "validation": evaluate_model(model, self.validation)}
        if command == "sizes":
            result["tuning"] = evaluate_model(model, self.workload.tuning) if seed == 0 else None
            result["files"] = self.measure_files(model, method, result["validation"])
        report_result(self.options.results, **result)
        return result

    def measure_files(self, model: peft.PeftModel, method: str, exact: dict[str, float]) -> dict[str, dict[str, float]]:
        """The bytes and the scores of the file as saved, and of its smaller forms."""
        with tempfile.TemporaryDirectory() as scratch:
            model.save_pretrained(scratch, save_embedding_layers=False)
            tensors = load_file(Path(scratch, "adapter_model.safetensors"))
            forms = {"saved": exact | {"bytes": count_bytes(tensors)}}
            if method != "LoRA-XS":
                return forms | {"8 bits": self.round_peer(model, tensors)}
            for bits in (4, 2):
                peft_loraxs.export_compact(model, Path(scratch, str(bits)), bits)
            for bits in (4, 2):
                tensors = load_file(Path(scratch, str(bits), "adapter_model.safetensors"))
                peft.set_peft_model_state_dict(model, tensors)
                forms[f"{bits} bits"] = evaluate_model(model, self.validation) | {"bytes": count_bytes(tensors)}
            return forms

    def round_peer(self, model: peft.PeftModel, tensors: dict[str, torch.Tensor]) -> dict[str, float]:
        """One offset and one step a tensor, whose bytes are not counted. The head is rounded as in our files."""
        head = {key: tensor for key, tensor in tensors.items() if "classifier" in key}
        stored = rounding.compress_tensors(head, head.keys())
        tensors |= rounding.decompress_tensors(stored)
        for key in tensors.keys() - head.keys():
            low, step = tensors[key].min(), (tensors[key].max() - tensors[key].min()).clamp_min(1e-30) / 255
            stored[key] = ((tensors[key] - low) / step).round().byte()
            tensors[key] = low + step * stored[key]
        peft.set_peft_model_state_dict(model, tensors)
        return evaluate_model(model, self.validation) | {"bytes": count_bytes(stored)}

    def run_sizes(self) -> None:
        for method, rank in CONTENDERS:
            if method in self.options.methods and rank in self.options.ranks:
                optimizer = "ours" if method == "LoRA-XS" else "adamw"
                rate = self.options.rate or self.find_best_rate(method, rank, optimizer)
                for seed in range(self.options.seeds):
                    self.run(method, rank, optimizer, rate, seed)

    def find_best_rate(self, method: str, rank: int, optimizer: str) -> float:
        """Of three: the two to start from, and one a step beyond the better."""

        def get_tuning_loss(rate: float) -> float:
            return self.run(method, rank, optimizer, rate, seed=0)["tuning"]["loss"]

        factor = 2 if optimizer == "adamw" and self.workload.task_type == "CAUSAL_LM" else 1
        better, worse = sorted((factor * rate for rate in CONTENDERS[method, rank]), key=get_tuning_loss)
        return min(better, better * (better / worse), key=get_tuning_loss)

    def run_optimizers(self) -> None:
        for seed in range(self.options.seeds):
            for optimizer in ("ours", "adamw at our rates"):
                self.run("LoRA-XS", 16, optimizer, 1.0, seed)

    def run_dropout(self) -> None:
        for seed in range(self.options.seeds):
            self.run("LoRA-XS", 28, "ours", 1.0, seed)


def count_bytes(tensors: dict[str, torch.Tensor]) -> int:
    """The size of a safetensors file without the last layer, which all methods share."""
    return len(save({key: tensor for key, tensor in tensors.items() if "classifier" not in key}))


def build_optimizer(model: peft.PeftModel, kind: str, rate: float) -> torch.optim.Optimizer:
    if kind == "adamw":
        return create_adamw(model, rate)
    ours = peft_loraxs.create_optimizer(model)
    first, *heads = ours.param_groups
    first["lr"] *= rate
    if kind == "ours":
        return ours
    shares = zip(first["params"], first["shares"], strict=True)
    groups = [{"params": [matrix], "lr": first["lr"] * share, "betas": first["betas"]} for matrix, share in shares]
    groups += [{"params": group["params"], "lr": group["lr"]} for group in heads]
    return torch.optim.AdamW(groups, weight_decay=0, fused=True)


def get_protocol(name: str, options: argparse.Namespace) -> Protocol:
    usual = PROTOCOLS[name]
    return usual._replace(steps=1000, batch=usual.batch // 2) if options.command == "optimizers" else usual


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["sizes", "optimizers", "dropout"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", default=list(PROTOCOLS))
    parser.add_argument("--methods", nargs="+", default=[method for method, _ in CONTENDERS])
    parser.add_argument("--ranks", type=int, nargs="+", default=[rank for _, rank in CONTENDERS])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rate", type=float, help="for sizes, in place of the search")
    parser.add_argument(
        "--dtype", default="bfloat16", help="of the frozen weights; float32 is faster on a CPU without bf16"
    )
    parser.add_argument("--results", type=Path, default=Path("outputs/runs.jsonl"))
    arguments = parser.parse_args()
    for task_name in arguments.tasks:
        getattr(Study(task_name, get_protocol(task_name, arguments), arguments), f"run_{arguments.command}")()
