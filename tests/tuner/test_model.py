import copy
import pickle
import re

import pytest
import torch
import transformers
from peft import LoraConfig, PeftType, get_peft_model
from torch import nn

from peft_loraxs import LoraXSConfig, LoraXSModel, get_adapter_vector, set_adapter_vector
from peft_loraxs.compat.patches import register_method

from ..helpers import (
    DEVICE,
    build_adapted,
    build_base,
    build_config,
    compute_deltas,
    compute_error,
    compute_output,
    compute_reference_factors,
    get_layers,
)


def test_registration_is_a_real_enum_member_and_idempotent():
    register_method(LoraXSConfig, LoraXSModel)
    assert LoraXSConfig().peft_type == "LORAXS"
    assert PeftType("LORAXS") is PeftType.LORAXS is pickle.loads(pickle.dumps(PeftType.LORAXS))
    assert list(PeftType).count(PeftType.LORAXS) == 1
    assert isinstance(build_adapted().base_model, LoraXSModel)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("r", value) for value in (0, -1, 2.5, "8", True)],
        *[("lora_alpha", value) for value in (0, float("nan"), "16")],
        *[("lora_dropout", value) for value in (-0.1, 1, None)],
        ("init_weights", "gaussian"),
        ("svd_algorithm", "fast"),
        ("save_basis", "no"),
        ("format_version", 99),
        ("labels", [1, 2]),
        ("problem_type", "ranking"),
        ("stop_token_ids", 5),
        ("rank_pattern", {"q_proj": 0}),
        ("rank_pattern", {"(": 2}),
        ("alpha_pattern", {"q_proj": -1}),
        ("target_modules", "("),
        ("target_modules", [1]),
        ("modules_to_save", "classifier"),
        ("layers_to_transform", [-1]),
        ("layers_pattern", "layers"),
    ],
)
def test_a_bad_value_names_its_field(field, value):
    with pytest.raises(ValueError, match=field):
        LoraXSConfig(**{field: value})


def test_the_usual_arguments_of_a_lora_config_are_accepted():
    usual = {"r": 8, "lora_alpha": 16, "lora_dropout": 0.05, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    assert LoraXSConfig(bias="none", **usual) == LoraXSConfig(**usual)
    with pytest.raises(TypeError, match="trains no biases"):
        LoraXSConfig(bias="all")


@pytest.mark.parametrize(
    ("kind", "count"), [("llama", 14), ("gpt2", 8), ("roberta", 12), ("bert", 12), ("t5", 32), ("vit", 12)]
)
def test_defaults_leave_out_heads_and_start_unchanged(kind, count):
    model = get_peft_model(build_base(kind), LoraXSConfig(r=3))
    assert len(get_layers(model)) == count
    assert sum(p.numel() for p in model.parameters() if p.requires_grad) == 9 * count
    assert compute_error(compute_output(model, kind), compute_output(build_base(kind), kind)) < 1e-6


def test_defaults_leave_out_the_pooler():
    model = get_peft_model(transformers.BertModel(build_base("bert").config), LoraXSConfig())
    assert len(get_layers(model)) == 12


def test_targets_ranks_and_scales_follow_the_config():
    patterns = {"rank_pattern": {"v_proj": 100, "up_proj": 2}, "alpha_pattern": {"up_proj": 6}, "lora_alpha": 8}
    model = build_adapted(
        layers_to_transform=[1], layers_pattern="layers", exclude_modules=["o_proj", "k_proj"], **patterns
    )
    matches = {name.removeprefix("model.layers.1."): layer.get_factors() for name, layer in get_layers(model).items()}
    assert {name: (len(factors.R), factors.scaling) for name, factors in matches.items()} == {
        "self_attn.q_proj": (4, 2),
        "self_attn.v_proj": (16, 0.5),
        "mlp.gate_proj": (4, 2),
        "mlp.up_proj": (2, 3),
        "mlp.down_proj": (4, 2),
    }


def test_the_papers_setting_has_24576_values_in_a_small_file(tmp_path):
    # The width changes neither figure, so RoBERTa-large's 24 blocks can be narrow here.
    shape = transformers.RobertaConfig(num_hidden_layers=24, hidden_size=48, intermediate_size=64, vocab_size=9)
    targets = ["query", "value", "attention.output.dense", "output.dense"]
    model = get_peft_model(transformers.RobertaForSequenceClassification(shape), LoraXSConfig(target_modules=targets))
    model.save_pretrained(tmp_path)
    assert model.get_nb_trainable_parameters()[0] == 24_576
    assert (tmp_path / "adapter_model.safetensors").stat().st_size < 200_000


@pytest.mark.parametrize("targets", [["q_proj", "embed_tokens"], ["q_proj", "norm"], ["mlp"]])
def test_an_unsupported_target_is_named_and_nothing_changes(targets):
    model = build_base()
    with pytest.raises(ValueError, match=rf"{targets[-1]} \(.*not supported"):
        get_peft_model(model, build_config(target_modules=targets))
    assert str(model) == str(build_base())
    assert all(p.requires_grad for p in model.parameters())


def test_a_layer_that_is_never_called_is_rejected():
    with pytest.raises(ValueError, match="out_proj.*without calling it"):
        get_peft_model(nn.Sequential(nn.MultiheadAttention(8, 2)), build_config("mlp", target_modules=["out_proj"]))


def test_accessors():
    layer = get_layers(build_adapted("mlp", init_weights="identity"))["0"]
    left, right = compute_reference_factors(layer.weight, 4)
    u, s, vh, matrix, _ = layer.get_factors()
    assert max(compute_error(u * s, left), compute_error(vh, right), compute_error(matrix, torch.eye(4))) < 1e-5
    given = torch.randn(20, 12, device=DEVICE)
    layer.set_basis_from(given)
    assert compute_error(layer.get_delta_weight(), torch.mm(*compute_reference_factors(given, 4))) < 1e-5
    with pytest.raises(ValueError, match="shape"):
        layer.set_basis_from(given.T)
    layer.reset_R()
    assert not layer.get_delta_weight().any()


def test_the_vector_is_a_row_major_copy_in_name_order():
    model = get_peft_model(nn.Sequential(*(nn.Linear(3, 3) for _ in range(11))), build_config("mlp", r=2))
    set_adapter_vector(model, torch.arange(44))
    assert get_layers(model)["10"].get_R().tolist() == [[40, 41], [42, 43]]
    get_adapter_vector(model).zero_()
    for bad in (torch.zeros(43), torch.zeros(4, 11), torch.full((44,), torch.nan)):
        with pytest.raises(ValueError, match="length 44|NaN"):
            set_adapter_vector(model, bad)
    assert get_adapter_vector(model).tolist() == list(range(44))


def test_stacking_switching_disabling_and_deleting():
    model = build_adapted("mlp", target_modules=["2"])
    model.add_adapter("b", build_config("mlp", r=2))
    layer, x = get_layers(model)["2"], torch.randn(5, 20, device=DEVICE)
    first, second = (x @ layer.get_delta_weight(name).T for name in ("default", "b"))
    plain = layer.base_layer(x)
    model.base_model.set_adapter(["default", "b"])
    assert compute_error(layer(x), plain + first + second) < 1e-5
    model.merge_adapter()
    assert compute_error(layer.base_layer(x), plain + first + second) < 1e-5
    model.unmerge_adapter()
    with model.disable_adapter():
        assert compute_error(layer(x), plain) < 1e-5
    model.delete_adapter("default")
    assert compute_error(layer(x), plain + second) < 1e-5


def test_unmerge_takes_off_what_was_merged_and_a_late_basis_ignores_it():
    model = build_adapted("mlp", init_weights="identity")
    model.add_adapter("late", build_config("mlp", r=6), low_cpu_mem_usage=True)
    model.merge_adapter()
    layer = get_layers(model)["0"]
    assert (
        compute_error(
            layer.get_ready_adapter("late").bases[0].triplets.left,
            compute_reference_factors(build_base("mlp")[0].weight, 6)[0].T,
        )
        < 1e-4
    )
    with pytest.raises(ValueError, match="merged"):
        layer.reset_R()
    layer.adapters["default"].weight.data.normal_()
    model.unmerge_adapter()
    assert compute_error(layer.weight, build_base("mlp")[0].weight) < 1e-6


def test_a_rejected_safe_merge_changes_no_layer():
    model = build_adapted("mlp")
    get_layers(model)["2"].adapters["default"].weight.data[0, 0] = torch.inf
    with pytest.raises(ValueError, match="NaNs detected.* at 2"):
        model.merge_and_unload(safe_merge=True)
    assert torch.equal(get_layers(model)["0"].weight, build_base("mlp")[0].weight)


def test_merging_into_a_tied_head_leaves_the_embeddings():
    model = build_adapted("tied", target_modules=["lm_head"])
    expected = compute_output(model)
    merged = model.merge_and_unload()
    assert compute_error(compute_output(merged), expected) < 1e-5
    assert not merged.config.tie_word_embeddings


def test_casts_and_copies_keep_the_basis_whole():
    model = build_adapted(init_weights="identity")
    expected, saved = compute_deltas(model), {k: v for k, v in model.state_dict().items() if k.endswith("_extra_state")}
    for twin in (copy.deepcopy(model), model.to(torch.bfloat16).float()):
        assert torch.equal(compute_deltas(twin), expected)
        assert all(torch.equal(twin.state_dict()[key], value) for key, value in saved.items())


def test_a_model_on_the_meta_device_gets_its_basis_once_it_has_weights():
    model = get_peft_model(build_base("mlp").to("meta"), build_config("mlp"))
    with pytest.raises(ValueError, match="meta device"):
        get_layers(model)["0"].get_delta_weight()
    source = build_adapted("mlp")
    model.to_empty(device=DEVICE).load_state_dict(source.state_dict())
    with torch.autocast(DEVICE, torch.bfloat16):
        compute_output(model, "mlp")
    assert compute_error(compute_deltas(model), compute_deltas(source)) < 1e-5


@pytest.mark.parametrize("other", [{}, {"lora_alpha": 12}, {"r": 2}, {"r": 6, "target_modules": ["q_proj", "lm_head"]}])
def test_a_weighted_adapter_is_the_exact_sum(other):
    model = build_adapted(lora_alpha=2)
    model.add_adapter("b", build_config(**{"lora_alpha": 2} | other))
    model.add_weighted_adapter(["default", "b"], [0.25, -2.0], "sum")
    for layer in get_layers(model).values():
        parts = [w * layer.get_delta_weight(n) for n, w in (("default", 0.25), ("b", -2.0)) if n in layer.adapters]
        assert compute_error(layer.get_delta_weight("sum"), sum(parts)) < 1e-4


def test_a_weighted_adapter_averages_heads_and_rejects_unrelated_bases():
    model = build_adapted("roberta")
    model.add_adapter("b", build_config("roberta"))
    heads = model.classifier.modules_to_save
    heads["b"].out_proj.bias.data += 4
    model.add_weighted_adapter(["default", "b"], [0.5, 0.5], "mean")
    assert heads["mean"].out_proj.bias.tolist() == [2, 2, 2]
    name, layer = next(iter(get_layers(model).items()))
    layer.set_basis_from(torch.randn(32, 32), "b")
    with pytest.raises(ValueError, match=f"do not share a basis at {re.escape(name)}"):
        model.add_weighted_adapter(["default", "b"], [1, 1], "bad")
    assert "bad" not in model.peft_config


def test_plain_lora_is_untouched(tmp_path):
    model = get_peft_model(build_base(), LoraConfig(init_lora_weights=False))
    model.save_pretrained(tmp_path)
    assert torch.equal(
        compute_output(type(model).from_pretrained(build_base(), tmp_path)), compute_output(model.eval())
    )
    assert "lora-xs" not in (tmp_path / "README.md").read_text()
