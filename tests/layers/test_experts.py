import pytest
import torch
from peft import PeftModel

from peft_loraxs import create_optimizer, export_lora, get_adapter_vector

from ..helpers import (
    build_adapted,
    build_base,
    build_inputs,
    compute_error,
    compute_output,
    compute_reference_factors,
    get_layers,
)

EXPERTS = "model.layers.0.mlp.experts"


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_each_expert_has_its_own_r_and_matches_the_reference(kind, tmp_path):
    model, twin = build_adapted(kind, target_modules=["experts"], lora_alpha=2), build_base(kind)
    for name, layer in get_layers(model).items():
        experts = twin.get_submodule(name)
        for weight, matrix in zip([*experts.down_proj.data, *experts.gate_up_proj.data], layer.get_R(), strict=True):
            weight = weight.T if kind == "gpt_oss" else weight
            left, right = compute_reference_factors(weight, 4)
            weight += 0.5 * left @ matrix.double() @ right
    expected = compute_output(twin)
    assert get_adapter_vector(model).numel() == 2 * 2 * 3 * 16
    assert (
        compute_error(compute_output(model), expected)
        < 1e-4
        < 0.01
        < compute_error(compute_output(build_base(kind)), expected)
    )
    model.save_pretrained(tmp_path / "ours")
    export_lora(model, tmp_path / "lora")
    native = build_base(kind)
    native.load_adapter(str(tmp_path / "ours"))
    for other in (*(PeftModel.from_pretrained(build_base(kind), tmp_path / name) for name in ("ours", "lora")), native):
        assert compute_error(compute_output(other), expected) < 1e-4
    assert compute_error(compute_output(model.merge_and_unload()), expected) < 1e-4


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"target_modules": ["q_proj", "up_proj"]}, ("gate_up_proj",)),
        ({"target_modules": ["w2"]}, ("down_proj",)),
        ({"target_modules": r".*experts\.\d+\.down_proj"}, ("down_proj",)),
        ({"target_parameters": ["experts.gate_up_proj"]}, ("gate_up_proj",)),
    ],
)
def test_experts_are_found_by_any_of_their_names(options, names):
    assert get_layers(build_adapted("mixtral", **options))[EXPERTS].adapters["default"].parameter_names == names


@pytest.mark.parametrize("targets", [None, "all-linear"])
def test_experts_are_never_skipped_in_silence(targets):
    with pytest.warns(UserWarning, match="fused experts.*not adapted"):
        assert EXPERTS not in get_layers(build_adapted("mixtral", target_modules=targets))


def test_experts_train_and_serve_mixed_batches():
    model = build_adapted("mixtral", target_modules=["experts", "q_proj"], init_weights=True)
    optimizer = create_optimizer(model)
    model(**build_inputs(rows=8), labels=build_inputs(rows=8)["input_ids"]).loss.backward()
    optimizer.step()
    assert torch.all(get_layers(model)[EXPERTS].get_R().flatten(1).any(1))
    mixed = compute_output(model, adapter_names=["default", "__base__", "default"])
    assert (
        max(
            compute_error(mixed[::2], compute_output(model)[::2]),
            compute_error(mixed[1], compute_output(build_base("mixtral"))[1]),
        )
        < 1e-5
    )


def test_a_replica_of_data_parallel_gives_the_same():
    """As `torch.nn.parallel.replicate` builds one, which itself needs two GPUs."""
    model = build_adapted("mixtral", target_modules=["experts", "q_proj"])
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, replica in replicas.items():
        replica._modules.update({key: replicas.get(child) for key, child in module._modules.items()})
        for key, parameter in module._parameters.items():
            setattr(replica, key, None if parameter is None else parameter * 1)
    for options in ({}, {"adapter_names": ["default", "__base__", "default"]}):
        assert compute_error(compute_output(replicas[model], **options), compute_output(model, **options)) < 1e-6
