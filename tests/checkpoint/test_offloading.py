import accelerate
import pytest
from peft import PeftModel, get_peft_model

from ..helpers import DEVICE, build_config, build_inputs, compute_error, compute_output, get_layers, load_base

HOME = 0 if DEVICE == "cuda" else "cpu"


@pytest.fixture
def offloading(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # PEFT writes its copy of the offloaded weights under a relative path
    rest = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head")
    return {
        "device_map": dict.fromkeys(rest, HOME) | {"model.layers.1": "disk"},
        "offload_folder": tmp_path / "offload",
    }


@pytest.fixture
def saved(llama_dir, tmp_path):
    model = get_peft_model(load_base(llama_dir), build_config(init_weights="identity", lora_alpha=1))
    model.save_pretrained(tmp_path / "adapter")
    return compute_output(model), tmp_path / "adapter"


def test_a_new_adapter_on_offloaded_weights_runs_trains_and_saves(llama_dir, offloading, saved, tmp_path):
    model = get_peft_model(load_base(llama_dir, **offloading), build_config(init_weights="identity", lora_alpha=1))
    assert compute_error(compute_output(model), saved[0]) < 1e-5
    model(**build_inputs()).logits.sum().backward()
    assert all(layer.adapters["default"].weight.grad.any() for layer in get_layers(model).values())
    model.save_pretrained(tmp_path / "again")
    assert (
        compute_error(compute_output(PeftModel.from_pretrained(load_base(llama_dir), tmp_path / "again")), saved[0])
        < 1e-5
    )


def test_loading_onto_offloaded_weights(llama_dir, offloading, saved):
    moved = {f"base_model.model.{key}": device for key, device in offloading["device_map"].items()}
    model = PeftModel.from_pretrained(
        load_base(llama_dir, **offloading), saved[1], **offloading | {"device_map": moved}
    )
    assert compute_error(compute_output(model), saved[0]) < 1e-5
    assert compute_error(compute_output(model, adapter_names=["default"] * 3), saved[0]) < 1e-5
    assert compute_error(compute_output(model.merge_and_unload()), saved[0]) < 1e-5


def test_offloading_a_whole_adapted_model(llama_dir, saved, tmp_path):
    model = PeftModel.from_pretrained(load_base(llama_dir), saved[1])
    accelerate.disk_offload(model, tmp_path / "offload", execution_device=DEVICE)
    assert compute_error(compute_output(model), saved[0]) < 1e-5


def test_native_loading_onto_disk(offloading, saved):
    assert compute_error(compute_output(load_base(saved[1], **offloading)), saved[0]) < 1e-5


def test_a_failed_load_leaves_an_offloaded_model_working(llama_dir, offloading, saved):
    model, path = load_base(llama_dir, **offloading), saved[1] / "adapter_model.safetensors"
    expected = compute_output(model)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated"):
        PeftModel.from_pretrained(model, saved[1])
    assert compute_error(compute_output(model), expected) == 0
