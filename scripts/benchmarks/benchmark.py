"""Time peft_loraxs beside its peers. Needs the `bench` extra.

python scripts/benchmarks/benchmark.py model --model HuggingFaceTB/SmolLM2-135M --ranks 8 16 64 --results speed.jsonl
python scripts/benchmarks/benchmark.py mixed --ranks 16
python scripts/benchmarks/benchmark.py optimizer --ranks 16 64
python scripts/benchmarks/benchmark.py shapes --ranks 16 128 --results speed.jsonl
"""

import argparse
import copy
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from eigentune import EigenTuneConfig, get_eigentune_model
from measuring import (
    DEVICE,
    clone_model,
    compare_jobs,
    measure_overheads,
    measure_peak_mb,
    randomize_adapter,
    report_result,
    time_job,
)
from sklearn.decomposition import TruncatedSVD
from torch import Tensor, nn

from peft_loraxs import LoraXSConfig, create_optimizer, export_lora
from peft_loraxs.layers import get_adapted_layers

SHAPES = {(4096, 4096): 2, (1024, 4096): 2, (14336, 4096): 3, (28672, 8192): 0}  # how many a block of Mistral-7B has
BATCHES = {"short": (1, 32), "long": (4, 192)}
WITHOUT_CONV1D = ("eigentune", "PSOFT")
PEFT_CONFIGS: dict[str, Callable[..., Any]] = {
    "ours": LoraXSConfig,
    "LoRA": peft.LoraConfig,
    "PiSSA": partial(peft.LoraConfig, init_lora_weights="pissa"),
    "PSOFT": peft.PsoftConfig,
    "TinyLoRA": peft.TinyLoraConfig,
}


def list_targets(model: nn.Module) -> list[str]:
    linear = nn.Linear | transformers.Conv1D
    return [n for n, m in model.named_modules() if isinstance(m, linear) and not n.startswith(("lm_head", "pooler"))]


def create_adapter(name: str, base: nn.Module, rank: int) -> nn.Module:
    if name == "eigentune":
        config = EigenTuneConfig(rank=rank, method="spectral_core", target_modules=list_targets(base))
        return get_eigentune_model(base, config)
    return peft.get_peft_model(base, PEFT_CONFIGS[name](r=rank, target_modules=list_targets(base)))


def disable_fusion(model: nn.Module) -> nn.Module:
    """With every layer on the plain path, which hooks, dropout and quantized weights take."""
    for layer in get_adapted_layers(model):
        layer._run_fused_forward = lambda _: None
    return model


def compute_authors_svd(weight: Tensor, rank: int) -> Tensor:
    """Their recipe, which runs on the CPU. Returns an orthonormal basis of the input side."""
    matrix = weight.detach().float().T.cpu().numpy()
    return torch.linalg.qr(torch.from_numpy(TruncatedSVD(rank, n_iter=10, random_state=42).fit_transform(matrix))).Q


def load_model(arguments: argparse.Namespace) -> nn.Module:
    config = transformers.AutoConfig.from_pretrained(arguments.model)
    config.num_hidden_layers = arguments.blocks or config.num_hidden_layers
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    loader = transformers.AutoModel if is_encoder else transformers.AutoModelForCausalLM
    return (
        loader.from_pretrained(arguments.model, config=config, dtype=arguments.dtype).requires_grad_(False).to(DEVICE)
    )


def get_body(model: nn.Module) -> nn.Module:
    return (model.get_base_model() if isinstance(model, peft.PeftModel) else model).base_model


def train_step(model: nn.Module, embeddings: Tensor) -> None:
    get_body(model)(inputs_embeds=embeddings.detach().requires_grad_())[0].float().square().mean().backward()


def measure_saved_mb(model: nn.Module, embeddings: Tensor) -> float:
    weights, retained = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}, {}

    def record_tensor(tensor: Tensor) -> Tensor:
        retained[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        train_step(model, embeddings)
    return sum(size for address, size in retained.items() if address not in weights) / 1e6


def generate_tokens(model: nn.Module, rows: int = 1, tokens: int = 16, **options: Any) -> None:
    ids = torch.arange(10, 10 + 4 * rows, device=DEVICE).view(rows, 4)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths, **options)


def measure_mixed(arguments: argparse.Namespace) -> None:
    """32 prompts, each with its own adapter."""
    base, names = load_model(arguments), [f"user{index}" for index in range(32)]
    jobs = {"base": partial(generate_tokens, base, 32, 8)}
    for method in ("ours", "LoRA"):
        model = create_adapter(method, clone_model(base), arguments.ranks[0])
        for name in names:
            model.add_adapter(name, copy.deepcopy(model.peft_config["default"]))
        jobs[method] = partial(generate_tokens, randomize_adapter(model).eval(), 32, 8, adapter_names=names)
    report_result(arguments.results, dtype=arguments.dtype, device=DEVICE, seconds=compare_jobs(jobs, arguments.rounds))


def measure_files(base: nn.Module, rank: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["LORAXS_CACHE"] = f"{directory}/cache"
        models = {name: randomize_adapter(create_adapter(name, copy.deepcopy(base), rank)) for name in ("ours", "LoRA")}
        saves = {name: partial(model.save_pretrained, f"{directory}/{name}") for name, model in models.items()}
        seconds = {
            "save": compare_jobs(
                saves | {"export": lambda: export_lora(models["ours"], tempfile.mkdtemp(dir=directory))}, 3
            )
        }
        seconds["load"] = compare_jobs(
            {n: lambda n=n: peft.PeftModel.from_pretrained(clone_model(base), f"{directory}/{n}") for n in models}, 3
        )
        os.environ["LORAXS_CACHE"] = "off"
    merges = {name: lambda m=model: (m.merge_adapter(), m.unmerge_adapter()) for name, model in models.items()}
    return seconds | {
        "merge": compare_jobs(merges, 3),
        "merge_mb": {name: measure_peak_mb(job)[1] for name, job in merges.items()},
    }


def measure_model(arguments: argparse.Namespace) -> None:
    base = load_model(arguments)
    has_conv1d = any(isinstance(module, transformers.Conv1D) for module in base.modules())
    peers = [name for name in arguments.peers if not (has_conv1d and name in WITHOUT_CONV1D)]
    for rank in arguments.ranks:
        models, result = {"base": clone_model(base)}, {"start": {}, "start_mb": {}}
        for name in ["ours", *peers]:
            copied = copy.deepcopy(base) if name in ("PiSSA", "PSOFT") else clone_model(base)  # they change the weights
            (model, result["start"][name]), result["start_mb"][name] = measure_peak_mb(
                partial(time_job, partial(create_adapter, name, copied, rank))
            )
            if name != "PiSSA":  # once built, it is LoRA
                models[name] = randomize_adapter(model).eval()
        models["ours, unfused"] = disable_fusion(clone_model(models["ours"]))
        weights = [base.get_submodule(name).weight for name in list_targets(base)]
        result["start"]["authors"] = sum(time_job(partial(compute_authors_svd, weight, rank))[1] for weight in weights)
        for length, shape in BATCHES.items():
            embeddings = base.get_input_embeddings()(torch.randint(10, 10_000, shape, device=DEVICE))
            jobs = {name: partial(train_step, model, embeddings) for name, model in models.items()}
            result[f"train_{length}"] = measure_overheads(jobs, arguments.rounds * (2 if length == "short" else 1))
        result["kept_mb"] = {name: measure_saved_mb(model, embeddings) for name, model in models.items()}
        if base.can_generate():
            result["decode"] = measure_overheads(
                {name: partial(generate_tokens, m) for name, m in models.items()}, 2 * arguments.rounds
            )
        setting = {key: getattr(arguments, key) for key in ("model", "blocks", "dtype")}
        report_result(arguments.results, **setting, device=DEVICE, rank=rank, **result, **measure_files(base, rank))


def measure_optimizer(arguments: argparse.Namespace) -> None:
    """The mean of steps 65 to 128, so that the periodic eigendecompositions count, beside a training step."""
    base = load_model(arguments)
    embeddings = base.get_input_embeddings()(torch.randint(10, 10_000, BATCHES["long"], device=DEVICE))
    for rank in arguments.ranks:
        model = create_adapter("ours", clone_model(base), rank)
        seconds = compare_jobs({"training step": partial(train_step, model, embeddings)}, 2)
        matrices = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizers = {"create_optimizer": create_optimizer(model), "AdamW": torch.optim.AdamW(matrices, fused=True)}
        jobs = {name: lambda x=x: [x.step() for _ in range(64)] for name, x in optimizers.items()}
        seconds |= {name: total / 64 for name, total in compare_jobs(jobs, 1).items()}
        report_result(arguments.results, dtype=arguments.dtype, device=DEVICE, rank=rank, seconds=seconds)


def build_weight(rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """A weight with σᵢ = i^-0.25, and its Vᵀ. Kronecker products make large orthogonal factors cheap."""

    def build_orthogonal(height: int, width: int) -> Tensor:
        return torch.linalg.qr(torch.randn(height, width, device=DEVICE)).Q.contiguous()

    size = min(rows, columns)
    right = torch.kron(build_orthogonal(columns // 64, size // 64), build_orthogonal(64, 64)).T[torch.randperm(size)]
    scaled = (right * torch.arange(1, size + 1, device=DEVICE)[:, None] ** -0.25).view(-1, 64, columns)
    return (build_orthogonal(rows // 64, size // 64) @ (build_orthogonal(64, 64) @ scaled).flatten(1)).view(
        rows, columns
    ), right


def compute_input_basis(name: str, layers: nn.Sequential, rank: int) -> Tensor:
    if name == "authors":
        return [compute_authors_svd(layer.weight, rank) for layer in layers][0].T.to(DEVICE)
    model = create_adapter(name, clone_model(layers), rank)
    return model.get_base_model()[0].get_factors().Vh if name == "ours" else model[0].Vh


def measure_shapes(arguments: argparse.Namespace) -> None:
    totals = {rank: dict.fromkeys(("ours", "authors", "eigentune"), 0.0) for rank in arguments.ranks}
    for (rows, columns), per_block in SHAPES.items():
        layers = nn.Sequential(*(nn.Linear(columns, rows, False, "meta") for _ in range(arguments.blocks or 1)))
        for layer in reversed(layers):
            weight, right = build_weight(rows, columns)
            layer.weight = nn.Parameter(weight, requires_grad=False)
        for rank in arguments.ranks:
            result: dict[str, dict[str, float]] = {"seconds": {}, "peak_mb": {}, "error": {}}
            for name in (
                "ours",
                *(name for name in ("authors", "eigentune") if name in arguments.peers or DEVICE == "cpu"),
            ):
                (basis, seconds), result["peak_mb"][name] = measure_peak_mb(
                    partial(time_job, partial(compute_input_basis, name, layers, rank))
                )
                result["seconds"][name] = seconds / len(layers)
                result["error"][name] = float(
                    torch.linalg.matrix_norm(basis - basis @ right[:rank].T @ right[:rank], 2)
                )
                totals[rank][name] += 32 * per_block * seconds / len(layers)
            report_result(arguments.results, shape=[rows, columns], device=DEVICE, rank=rank, **result)
    report_result(arguments.results, device=DEVICE, seconds_for_7b=totals)


if __name__ == "__main__":
    commands = {
        "model": measure_model,
        "mixed": measure_mixed,
        "optimizer": measure_optimizer,
        "shapes": measure_shapes,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--blocks", type=int, help="keep only the first blocks; for shapes, matrices of each shape")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 16, 64, 128])
    parser.add_argument("--peers", nargs="+", default=["LoRA", "eigentune", "PiSSA", "PSOFT", "TinyLoRA"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--results", type=Path)
    os.environ["LORAXS_CACHE"] = "off"
    options = parser.parse_args()
    commands[options.command](options)
