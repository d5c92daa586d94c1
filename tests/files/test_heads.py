"""A classifier's head in 8 bits, in compact files and in banks."""

import pytest
import torch
from peft import PeftModel, get_peft_model, set_peft_model_state_dict
from safetensors.torch import load_file, save_file

from peft_loraxs import AdapterBank, LoraXSConfig, export_compact, get_adapter_vector, set_adapter_vector

from ..helpers import build_adapted, build_base, build_config, compute_error, compute_output

FILE = "adapter_model.safetensors"
CLASS_LAYER = "classifier.out_proj.weight"
KEY = f"base_model.model.{CLASS_LAYER}"


def build_classifier(names="vwxyz"):
    """Its rows differ a thousandfold in size, which one step for all of them would not survive."""
    model = get_peft_model(build_base("roberta"), build_config("roberta", labels=list(names)))
    weight = model.classifier.out_proj.weight.data
    weight.normal_().mul_(torch.logspace(0, -3, len(names)).to(weight)[:, None])
    return model.eval()


def compute_worst_row_error(rounded, exact):
    return max(compute_error(ours, theirs) for ours, theirs in zip(rounded, exact, strict=True))


def load_as_second_adapter(model, directory):
    model = get_peft_model(model, build_config("roberta"))
    model.load_adapter(str(directory), "other")
    model.set_adapter("other")
    return model


def load_natively(model, directory):
    model.load_adapter(str(directory))
    return model


def load_through_state_dict(model, directory):
    model = get_peft_model(model, LoraXSConfig.from_pretrained(directory))
    set_peft_model_state_dict(model, load_file(directory / FILE))
    return model


@pytest.mark.parametrize(
    "load", [PeftModel.from_pretrained, load_as_second_adapter, load_natively, load_through_state_dict]
)
def test_every_loader_reads_a_head_as_the_format_describes_it(tmp_path, load):
    export_compact(model := build_classifier(), tmp_path, bits=8)
    tensors, loaded = load_file(tmp_path / FILE), load(build_base("roberta"), tmp_path).eval()
    described = (tensors[KEY].double() - 127.5) * tensors[f"{KEY}.loraxs_steps"][:, None]
    assert tensors[KEY].dtype == torch.uint8
    assert compute_error(loaded.classifier.out_proj.weight, described) < 1e-7
    assert compute_worst_row_error(described, model.classifier.out_proj.weight) < 0.01
    assert compute_error(compute_output(loaded), compute_output(model)) < 0.03


def test_exporting_a_compact_classifier_again_changes_nothing(tmp_path):
    export_compact(build_classifier(), tmp_path / "first", bits=2)
    export_compact(PeftModel.from_pretrained(build_base("roberta"), tmp_path / "first"), tmp_path / "second", bits=2)
    first, second = (load_file(tmp_path / name / FILE) for name in ("first", "second"))
    assert all(torch.equal(first[key], second[key]) for key in first if "classifier" in key)


def test_a_language_model_and_a_head_of_two_classes_keep_16_bits(tmp_path):
    export_compact(build_adapted(modules_to_save=["lm_head"]), tmp_path / "lm")
    export_compact(build_classifier("ab"), tmp_path / "two")
    assert load_file(tmp_path / "lm" / FILE)["base_model.model.lm_head.weight"].dtype == torch.float16
    assert load_file(tmp_path / "two" / FILE)[KEY].dtype == torch.float16


@pytest.mark.parametrize(
    ("steps", "cause"), [(None, "steps are missing"), (torch.ones(1), "damaged"), (torch.ones(5) / 0, "infinite")]
)
def test_a_head_without_its_steps_is_rejected(tmp_path, steps, cause):
    export_compact(build_classifier(), tmp_path)
    tensors = load_file(tmp_path / FILE) | {f"{KEY}.loraxs_steps": steps}
    save_file({key: tensor.clone() for key, tensor in tensors.items() if tensor is not None}, tmp_path / FILE)
    with pytest.raises(ValueError, match=cause):
        PeftModel.from_pretrained(build_base("roberta"), tmp_path)
    with pytest.raises(ValueError, match=f"{cause}|uint8"):
        AdapterBank.create(tmp_path / "bank", build_classifier()).import_adapter("a", tmp_path)


def get_class_rows(vector):
    return vector.origin["head"]["tensors"][CLASS_LAYER]


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_an_entrys_head_is_close_and_stable(tmp_path, dtype):
    bank = AdapterBank.create(tmp_path / "bank", build_adapted("roberta"), dtype)
    bank["a"] = exact = get_adapter_vector(build_classifier())
    stored = bank["a"]
    assert 0.001 < compute_worst_row_error(get_class_rows(stored), get_class_rows(exact)) < 0.01
    set_adapter_vector(model := build_adapted("roberta"), stored)
    bank["a"] = bank["copy"] = get_adapter_vector(model)
    assert torch.equal(get_class_rows(bank["a"]), get_class_rows(stored))
    assert torch.equal(get_class_rows(bank["copy"]), get_class_rows(stored))
    assert (
        compute_error(
            compute_output(bank.attach(build_base("roberta")), adapter_names=["a"] * 3), compute_output(model)
        )
        < 1e-5
    )


def test_changes_to_a_head_of_less_than_half_a_step_add_up(tmp_path):
    bank = AdapterBank.create(tmp_path / "bank", build_adapted("roberta"), "int4")
    bank["a"] = get_adapter_vector(build_classifier([f"class {index}" for index in range(100)]))
    start = get_class_rows(bank["a"])
    change = 0.1 * start.abs().amax(1, keepdim=True) / 127.5 * torch.randn(start.shape).sign()
    for _ in range(30):
        get_class_rows(vector := bank["a"]).add_(change)
        bank["a"] = vector
    assert ((get_class_rows(bank["a"]) - start) / change).mean().item() == pytest.approx(30, rel=0.1)
