import json
import re

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, save_as_lora
from safetensors.torch import load_file, save_file

from peft_loraxs import export_lora, import_checkpoint

from ..helpers import (
    DEVICE,
    build_adapted,
    build_base,
    build_config,
    build_inputs,
    compute_error,
    compute_output,
    load_base,
    run_python,
)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "roberta", "t5", "mlp"])
def test_export_is_exact_and_needs_no_svd(kind, tmp_path, solves):
    model = build_adapted(
        kind, lora_alpha=3, rank_pattern={"v_proj": 100, "c_fc": 2, "query": 1}, alpha_pattern={"q": 9}
    )
    if kind == "roberta":
        model.classifier.out_proj.bias.data += 1
    solves.clear()
    export_lora(model, tmp_path)
    lora = PeftModel.from_pretrained(build_base(kind), tmp_path, strict_adapter_check="error")
    assert isinstance(lora.peft_config["default"], LoraConfig)
    assert compute_error(compute_output(lora, kind), compute_output(model, kind)) < 1e-5
    assert not solves


def test_an_export_suits_vllm_and_loads_without_the_plugin(llama_dir, tmp_path):
    model = get_peft_model(load_base(llama_dir), build_config(rank_pattern={"q_proj": 2}))
    export_lora(model, tmp_path)
    settings = json.loads((tmp_path / "adapter_config.json").read_text())
    expected = {"r": 4, "lora_alpha": 4, "bias": "none", "modules_to_save": None, "use_dora": False, "rank_pattern": {}}
    assert {key: settings[key] for key in expected} == expected
    assert settings["target_modules"]
    for key, tensor in load_file(tmp_path / "adapter_model.safetensors").items():
        side = re.fullmatch(r"base_model\.model\.model\.layers\.\d\.\w+\.\w+_proj\.lora_([AB])\.weight", key)[1]
        assert tensor.shape["AB".index(side)] == 4
    program = (
        "import sys, torch, peft; model = peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1]);"
        f"print(model(torch.tensor({build_inputs()['input_ids'].tolist()})).logits.tolist());"
        "assert 'peft_loraxs' not in sys.modules"
    )
    assert compute_error(torch.tensor(json.loads(run_python("-c", program, tmp_path))), compute_output(model)) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_pefts_own_conversion(kind, tmp_path):
    model = build_adapted(kind)
    save_as_lora(tmp_path, model, rank=4)
    assert (
        compute_error(compute_output(PeftModel.from_pretrained(build_base(kind), tmp_path)), compute_output(model))
        < 1e-4
    )


@pytest.fixture
def authors(tmp_path):
    """Their layout, with a basis that is no SVD at all, and the model that it stands for."""
    targets = ["query", "value", "attention.output.dense", "output.dense"]
    LoraConfig(r=3, lora_alpha=16, target_modules=targets, task_type="SEQ_CLS").save_pretrained(tmp_path / "theirs")
    merged, tensors = build_base("roberta"), {}
    for name, module in merged.named_modules():
        if name.endswith(tuple(targets)):
            b = torch.linalg.qr(torch.randn(module.out_features, 3, device=DEVICE)).Q.contiguous()
            a, r, key = b.T @ module.weight.data, 0.2 * torch.randn(3, 3, device=DEVICE), f"base_model.model.{name}"
            tensors |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b, f"{key}_lora_latent_mapping.weight": r}
            module.weight.data += 16 / 3 * b @ r @ a
    for name, parameter in merged.classifier.named_parameters():
        tensors[f"base_model.model.classifier.{name}"] = parameter.data.normal_(std=0.2)
    save_file(tensors, tmp_path / "theirs" / "adapter_model.safetensors")
    return tmp_path / "theirs", merged


def test_import_is_exact_and_survives_saving(authors, tmp_path, solves):
    model = import_checkpoint(build_base("roberta"), authors[0]).eval()
    model.save_pretrained(tmp_path / "ours")
    for contender in (model, PeftModel.from_pretrained(build_base("roberta"), tmp_path / "ours")):
        assert compute_error(compute_output(contender), compute_output(authors[1])) < 1e-5
    assert not solves


def test_import_rejects_other_bases_layouts_and_pickles(authors, tmp_path):
    other = build_base("roberta", seed=1)
    with pytest.raises(ValueError, match="other base weights"):
        import_checkpoint(other, authors[0])
    assert str(other) == str(build_base("roberta"))
    export_lora(build_adapted("roberta"), tmp_path / "lora")
    with pytest.raises(ValueError, match="not in the layout"):
        import_checkpoint(other, tmp_path / "lora")
    (authors[0] / "adapter_model.safetensors").rename(authors[0] / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="Pickled"):
        import_checkpoint(other, authors[0])
