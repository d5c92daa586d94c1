import json
import warnings

import pytest
import torch
import transformers
from peft import (
    AutoPeftModelForCausalLM,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
    set_peft_model_state_dict,
)
from safetensors.torch import load_file, save_file
from torch import nn

from peft_loraxs import LoraXSConfig, allow_other_base, export_compact
from peft_loraxs.files import SavedAdapter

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
    load_base,
    perturb_weights,
)

FILE = "adapter_model.safetensors"
PACKED = "base_model.model.loraxs_metadata"


@pytest.fixture
def saved(llama_dir, tmp_path):
    """With a basis whose signs no new SVD would give, as if from another machine."""
    from peft_loraxs.basis import Basis, Triplets

    model = get_peft_model(load_base(llama_dir), build_config(lora_alpha=8, modules_to_save=["norm"]))
    for layer in get_layers(model).values():
        adapter, signs = layer.adapters["default"], torch.tensor([[1], [-1], [-1], [1]], device=DEVICE)
        adapter.set_bases([Basis.from_weight_svd(Triplets(*(part * signs for part in adapter.bases[0].triplets)), 4)])
    model.model.model.norm.weight.data *= 1.5
    model.save_pretrained(tmp_path / "adapter")
    return model.eval(), tmp_path / "adapter"


def load_into(model, directory, name):
    model.load_adapter(str(directory), name)
    model.set_adapter(name)
    return model


def load_through_state_dict(base_model, directory):
    model = get_peft_model(base_model, LoraXSConfig.from_pretrained(directory))
    set_peft_model_state_dict(model, load_file(directory / FILE))
    return model


LOADERS = {
    "from_pretrained": PeftModel.from_pretrained,
    "low_cpu_mem_usage": lambda b, f: PeftModel.from_pretrained(b, f, low_cpu_mem_usage=True),
    "is_trainable": lambda b, f: PeftModel.from_pretrained(b, f, is_trainable=True),
    "new name": lambda b, f: load_into(get_peft_model(b, build_config()), f, "other"),
    "existing name": lambda b, f: load_into(get_peft_model(b, LoraXSConfig.from_pretrained(f)), f, "default"),
    "native": lambda b, f: load_into(b, f, "native"),
    "state dict": load_through_state_dict,
    "AutoPeftModel": lambda _, f: AutoPeftModelForCausalLM.from_pretrained(f, device_map=DEVICE),
    "AutoModel": lambda _, f: load_base(f),
    "pipeline": lambda b, f: (
        transformers.pipeline("text-generation", str(f), tokenizer=b.name_or_path, device=DEVICE).model
    ),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_every_loader_gives_the_saved_model_with_one_svd_a_layer(saved, llama_dir, loader, solves):
    model, directory = saved
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(residual|adapter keys)")
        loaded = LOADERS[loader](load_base(llama_dir), directory)
    assert compute_error(compute_output(loaded), compute_output(model)) < 1e-5
    assert len(solves) == (28 if loader in ("new name", "existing name", "state dict") else 14)


@pytest.mark.parametrize("loader", ["from_pretrained", "low_cpu_mem_usage", "native"])
def test_r_stays_float32_on_a_bf16_base(saved, llama_dir, loader):
    loaded = LOADERS[loader](load_base(llama_dir, dtype=torch.bfloat16), saved[1])
    for ours, theirs in zip(get_layers(loaded).values(), get_layers(saved[0]).values(), strict=True):
        assert torch.equal(next(iter(ours.adapters.values())).weight, theirs.get_R())


def test_two_native_adapters_keep_both_configs(saved, llama_dir):
    model = load_into(load_into(load_base(llama_dir), saved[1], "a"), saved[1], "b")
    model.set_adapter("a")
    assert compute_error(compute_output(model), compute_output(saved[0])) < 1e-5


def test_a_whole_state_dict_brings_its_basis(saved, llama_dir):
    model = get_peft_model(load_base(llama_dir), LoraXSConfig.from_pretrained(saved[1]))
    model.load_state_dict(saved[0].state_dict())
    assert compute_error(compute_output(model), compute_output(saved[0])) < 1e-5


def test_a_loaded_config_makes_a_complete_new_adapter(saved, llama_dir, tmp_path):
    model = get_peft_model(load_base(llama_dir), LoraXSConfig.from_pretrained(saved[1]))
    model.save_pretrained(tmp_path / "new")
    assert (
        compute_error(
            compute_deltas(PeftModel.from_pretrained(load_base(llama_dir), tmp_path / "new")), compute_deltas(model)
        )
        < 1e-5
    )


def build_wide_model(seed=0):
    torch.manual_seed(seed)
    blocks = [nn.Linear(160, 160) for _ in range(4)]
    for block in blocks:
        u, _, vh = torch.linalg.svd(block.weight.data)
        block.weight.data = u * torch.arange(1, 161) ** -0.3 @ vh
    return nn.Sequential(*blocks).to(DEVICE)


@allow_other_base()
def test_moved_weights_are_aligned_with_one_warning_and_do_not_drift(tmp_path):
    model = get_peft_model(build_wide_model(), build_config("mlp", r=24))
    model.save_pretrained(tmp_path / "first")
    with pytest.warns(UserWarning, match=r"median residual of 0\.\d\d") as caught:
        moved = PeftModel.from_pretrained(perturb_weights(build_wide_model(), 0.08), tmp_path / "first")
    assert len(caught) == 1
    assert compute_error(compute_deltas(moved), compute_deltas(model)) < 0.25
    moved.save_pretrained(tmp_path / "second")
    assert (
        compute_error(
            compute_deltas(PeftModel.from_pretrained(perturb_weights(build_wide_model(), 0.08), tmp_path / "second")),
            compute_deltas(moved),
        )
        < 1e-6
    )
    assert (
        compute_error(
            compute_deltas(PeftModel.from_pretrained(build_wide_model(), tmp_path / "second")), compute_deltas(model)
        )
        < 1e-5
    )


@pytest.mark.parametrize(("rank", "compact"), [(16, True), (32, False), (32, True), (64, False)])
@allow_other_base()
def test_alignment_beats_matching_the_signs_alone(tmp_path, rank, compact):
    model = get_peft_model(build_wide_model(), build_config("mlp", r=rank))
    export_compact(model, tmp_path, bits=8) if compact else model.save_pretrained(tmp_path)
    moved = PeftModel.from_pretrained(perturb_weights(build_wide_model(), 0.03), tmp_path)
    for layer, other in zip(get_layers(model).values(), get_layers(moved).values(), strict=True):
        left, right = compute_reference_factors(other.weight, rank)
        signs = (right * layer.get_factors().Vh).sum(1).sign()
        by_signs = compute_error(left * signs @ layer.get_R().double() * signs @ right, layer.get_delta_weight())
        limit = min(0.2, (0.9 if compact else 0.7) * by_signs)  # a compact anchor has fewer probes
        assert compute_error(other.get_delta_weight(), layer.get_delta_weight()) < limit


WRONG = {
    "columns shuffled": lambda w: w[:, torch.randperm(w.shape[1])],
    "rows shuffled": lambda w: w[torch.randperm(len(w))],
    "halved": lambda w: w / 2,
    "negated": lambda w: -w,
    "zero": torch.zeros_like,
    "drawn anew": lambda w: torch.randn_like(w) * w.std(),
}


@pytest.mark.parametrize("save_basis", [False, True])
@pytest.mark.parametrize("change", WRONG)
def test_one_wrong_layer_is_rejected_by_name(tmp_path, change, save_basis):
    get_peft_model(build_wide_model(), build_config("mlp", r=8, save_basis=save_basis)).save_pretrained(tmp_path)
    other = build_wide_model()
    other[2].weight.data = WRONG[change](other[2].weight.data)
    with pytest.raises(ValueError, match=r"other base weights: 1 of.*such as 2.weight"):
        PeftModel.from_pretrained(other, tmp_path)
    with allow_other_base(), pytest.raises(ValueError, match=r"other base weights: 2 has.*does not hold that layer"):
        PeftModel.from_pretrained(other, tmp_path)


@pytest.mark.parametrize("seed", range(1, 9))
def test_a_wrong_base_is_rejected_where_the_anchor_spans_the_whole_layer(tmp_path, seed):
    build_adapted("mlp", r=2).save_pretrained(tmp_path)
    with allow_other_base(), pytest.raises(ValueError, match="other base weights"):
        PeftModel.from_pretrained(build_base("mlp", seed=seed), tmp_path)


@pytest.mark.parametrize("why", ["save_basis", "given", "identity", "zero"])
def test_a_stored_basis_loads_exactly(tmp_path, why, llama_dir):
    def build_special_model():
        model = load_base(llama_dir)
        weight = model.model.layers[0].self_attn.q_proj.weight
        weight.data = {"identity": torch.eye(32, device=DEVICE), "zero": 0 * weight.data}.get(why, weight.data)
        return model

    model = get_peft_model(build_special_model(), build_config(save_basis=why == "save_basis"))
    if why == "given":
        next(iter(get_layers(model).values())).set_basis_from(torch.randn(32, 32))
    model.save_pretrained(tmp_path)
    stored = [
        r for (r,) in SavedAdapter.from_tensors(load_file(tmp_path / FILE)).records.values() if r.stored is not None
    ]
    assert len(stored) == (14 if why == "save_basis" else 1)
    for loader in ("from_pretrained", "native"):
        assert (
            compute_error(compute_output(LOADERS[loader](build_special_model(), tmp_path)), compute_output(model))
            < 1e-6
        )


def damage_file(directory, kind):
    tensors, settings = load_file(directory / FILE), json.loads((directory / "adapter_config.json").read_text())
    key = "base_model.model.model.layers.1.mlp.up_proj.loraxs_R."
    match kind:
        case "no metadata":
            del tensors[PACKED]
        case "short metadata":
            tensors[PACKED] = tensors[PACKED][:-3]
        case "flipped bit":
            tensors[PACKED][900] ^= 1
        case "stray weight":
            tensors["base_model.model.model.layers.0.mlp.up_proj.base_layer.weight"] = torch.zeros(48, 32)
        case "stray embeddings":
            tensors["base_model.model.model.embed_tokens.weight"] = torch.zeros(128, 32)
        case "no R":
            del tensors[key + "weight"]
        case "NaN":
            tensors[key + "weight"][1, 1] = torch.nan
        case "NaN head":
            tensors["base_model.model.model.norm.weight"][0] = torch.nan
        case "no head":
            del tensors["base_model.model.model.norm.weight"]
        case "extra layer":
            tensors[key.replace(".1.", ".7.") + "weight"] = torch.zeros(4, 4)
        case "newer":
            settings |= {"format_version": 99, "new_field": 1}
    save_file({key: value.clone() for key, value in tensors.items()}, directory / "new", {"format": "pt"})
    data = (directory / "new").read_bytes()
    (directory / FILE).write_bytes(data[:-100] if kind == "truncated" else data)
    (directory / "adapter_config.json").write_text(json.dumps(settings))


DAMAGES = {
    "no metadata": r"metadata of model\.layers.* is missing",
    "short metadata": "metadata is damaged",
    "flipped bit": "metadata is damaged",
    "stray weight": "up_proj.base_layer.weight.*could replace a weight",
    "stray embeddings": "other base weights.*embed_tokens",
    "no R": r"no R for model\.layers\.1\.mlp\.up_proj",
    "NaN": r"layers\.1\.mlp\.up_proj holds NaN",
    "NaN head": r"norm.*holds NaN",
    "no head": r"lacks.*norm",
    "extra layer": r"layers\.7",
    "truncated": "truncated",
    "newer": "format_version 99",
    "wrong base": "other base weights",
}


@pytest.mark.parametrize("target", ["bare", "native", "new name", "existing name"])
@pytest.mark.parametrize("kind", DAMAGES)
def test_a_failed_load_names_the_cause_and_changes_nothing(saved, kind, target):
    directory, model = saved[1], build_base(seed=kind == "wrong base")
    if target.endswith("name"):
        model = get_peft_model(model, build_config(lora_alpha=8, modules_to_save=["norm"])).train()
    damage_file(directory, kind)

    def capture_state():
        flags = [p.requires_grad for p in model.parameters()], [m.training for m in model.modules()]
        return str(model), flags, list(getattr(model, "peft_config", [])), compute_output(model).tolist()

    before = capture_state()
    with pytest.raises(ValueError, match=DAMAGES[kind]):
        if target == "bare":
            PeftModel.from_pretrained(model, directory)
        else:
            model.load_adapter(str(directory), "default" if target == "existing name" else "other")
    assert capture_state() == before


def test_loading_into_an_adapter_with_another_alpha_or_a_merged_one_is_rejected(saved):
    with pytest.raises(ValueError, match="another lora_alpha"):
        build_adapted(modules_to_save=["norm"]).load_adapter(saved[1], "default")
    saved[0].merge_adapter()
    with pytest.raises(ValueError, match="merged"):
        saved[0].load_adapter(saved[1], "default")


@pytest.mark.parametrize("loader", ["from_pretrained", "native"])
@pytest.mark.parametrize("resized", [False, True])
def test_an_adapted_lm_head_is_saved_only_when_resized(llama_dir, tmp_path, resized, loader):
    def build_fresh_model():
        model = load_base(llama_dir)
        if resized:
            model.resize_token_embeddings(200, mean_resizing=False)
        return model

    model = get_peft_model(build_fresh_model(), build_config(target_modules=["lm_head"]))
    model.save_pretrained(tmp_path)
    assert len(load_file(tmp_path / FILE)) == (4 if resized else 2)
    loaded = LOADERS[loader](build_fresh_model(), tmp_path)
    assert compute_error(compute_output(loaded), compute_output(model)) < 1e-5
    assert torch.equal(loaded.get_input_embeddings().weight, model.get_input_embeddings().weight)


def test_a_keep_in_float32_module_loads_natively(tmp_path):
    build_base("t5").save_pretrained(tmp_path / "base")
    model = get_peft_model(
        transformers.T5ForConditionalGeneration.from_pretrained(tmp_path / "base"), build_config("t5")
    )
    model.save_pretrained(tmp_path / "adapter")
    loaded = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "adapter", dtype=torch.float16)
    assert compute_error(compute_deltas(loaded), compute_deltas(model)) < 0.01


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize("loader", LOADERS)
def test_every_loader_reads_a_compact_file(saved, llama_dir, tmp_path, loader, bits):
    export_compact(saved[0], tmp_path / "compact", bits)
    loaded = LOADERS[loader](load_base(llama_dir), tmp_path / "compact")
    name = next(iter(get_layers(loaded).values())).active_adapters[0]
    assert 0 < compute_error(compute_deltas(loaded, name), compute_deltas(saved[0])) < {8: 0.007, 4: 0.11, 2: 0.4}[bits]
    assert compute_error(loaded.get_decoder().norm.weight, saved[0].get_decoder().norm.weight) < 1e-3


AVERAGES = {
    "weighted": lambda a, b: 0.3 * a + 0.7 * b,
    "sum first": lambda a, b: (3 * a + 7 * b) / 10,
    "stacked": lambda a, b: torch.stack([a] * 3 + [b] * 7).mean(0),
}


@pytest.mark.parametrize("complete", [False, True])
@pytest.mark.parametrize("save_basis", [False, True])
@pytest.mark.parametrize("average", AVERAGES)
def test_state_dicts_of_one_basis_can_be_averaged(average, save_basis, complete):
    first, second, mean = (build_adapted(save_basis=save_basis) for _ in range(3))
    a, b = (model.state_dict() if complete else get_peft_model_state_dict(model) for model in (first, second))
    averaged = {key: AVERAGES[average](a[key], b[key]) for key in a}
    mean.load_state_dict(averaged) if complete else set_peft_model_state_dict(mean, averaged)
    assert compute_error(compute_deltas(mean), 0.3 * compute_deltas(first) + 0.7 * compute_deltas(second)) < 1e-5


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_an_average_over_different_bases_is_rejected(saved, llama_dir, share):
    other = get_peft_model(load_base(llama_dir), LoraXSConfig.from_pretrained(saved[1]))
    a, b = get_peft_model_state_dict(saved[0]), get_peft_model_state_dict(other)
    with pytest.raises(ValueError, match="only if they share their basis"):
        set_peft_model_state_dict(other, {key: torch.lerp(a[key], b[key], share) for key in a})


def test_r_alone_is_rejected_by_both_ways_in():
    model = build_adapted()
    matrices = {key: value for key, value in model.named_parameters() if value.requires_grad}
    with pytest.raises(ValueError, match="get_peft_model_state_dict"):
        model.load_state_dict(matrices, strict=False)
    with pytest.raises(ValueError, match="get_peft_model_state_dict"):
        set_peft_model_state_dict(model, {key.replace(".default", ""): value for key, value in matrices.items()})


@pytest.mark.parametrize("broken", ["loraxs_R", "modules_to_save"])
def test_nan_is_never_saved_over_a_good_file(saved, broken):
    before = (saved[1] / FILE).read_bytes()
    next(p for name, p in saved[0].named_parameters() if broken in name).data.view(-1)[0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        saved[0].save_pretrained(saved[1])
    assert (saved[1] / FILE).read_bytes() == before
