"""The Python functions take what users have: loaded models, and datasets of any kind."""

import json

import datasets
import pandas
import pytest
import torch

from peft_loraxs import get_adapter_vector
from peft_loraxs.inference import Predictor
from peft_loraxs.training import train_adapter

from ..helpers import compute_output, load_base, write_jsonl

ROWS = [{"prompt": f"{index}?", "completion": "yes"} for index in range(6)]


def test_every_kind_of_dataset_gives_one_adapter_and_a_loaded_model_is_unchanged(tmp_path, llama_dir):
    base = load_base(llama_dir)
    before, sources = compute_output(base), [ROWS, pandas.DataFrame(ROWS), datasets.Dataset.from_list(ROWS)]
    expected = train_adapter(llama_dir, write_jsonl(tmp_path / "rows.jsonl", ROWS), tmp_path / "file").model
    for index, source in enumerate(sources):
        model = train_adapter(base, source, tmp_path / str(index)).model
        torch.testing.assert_close(get_adapter_vector(model), get_adapter_vector(expected), atol=1e-4, rtol=1e-3)
    assert torch.equal(compute_output(base), before)
    assert not hasattr(base, "peft_config")


def test_a_predictor_completes_texts_in_their_order(tmp_path, llama_dir):
    rows = [{"prompt": "a long prompt", "completion": "xx"}, {"prompt": "b", "completion": "yyy"}]
    train_adapter(llama_dir, rows, tmp_path, r=32, learning_rate=0.02, max_steps=60)
    assert Predictor.from_pretrained(tmp_path).generate_texts(["a long prompt", "b"]) == ["xx", "yyy"]


def test_errors_are_ordinary_exceptions(tmp_path, llama_dir):
    with pytest.raises(TypeError, match="'rank' is not a training option"):
        train_adapter(llama_dir, ROWS, tmp_path / "out", rank=4)
    with pytest.raises(ValueError, match="column"):
        train_adapter(llama_dir, [{"a": 1, "b": 2}], tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("trust_remote_code", [False, True])
def test_hub_kernels_are_enabled_only_with_trust_remote_code(tmp_path, llama_dir, monkeypatch, trust_remote_code):
    kernelized = []
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda model, **_: kernelized.append(model))
    train_adapter(llama_dir, ROWS, tmp_path, max_steps=1, trust_remote_code=trust_remote_code)
    Predictor.from_pretrained(tmp_path, trust_remote_code=trust_remote_code)
    assert len(kernelized) == (2 if trust_remote_code else 0)


def test_an_update_accepts_the_settings_of_its_adapter_and_rejects_others(tmp_path, llama_dir):
    settings = {"r": 4, "lora_alpha": 8, "target_modules": ["v_proj", "q_proj"], "max_steps": 1}
    settings["lora_dropout"] = 0.1
    train_adapter(llama_dir, ROWS, tmp_path / "first", **settings)
    assert train_adapter(llama_dir, ROWS, tmp_path / "second", adapter=tmp_path / "first", **settings).is_written
    for name, value in {"r": 5, "lora_alpha": 4, "target_modules": ["q_proj"], "lora_dropout": 0.0}.items():
        with pytest.raises(ValueError, match=f"made with {name} .* cannot change"):
            train_adapter(llama_dir, ROWS, tmp_path / "third", adapter=tmp_path / "first", **settings | {name: value})


@pytest.mark.parametrize(
    ("row_count", "options", "batch_size", "step_count"),
    [
        (1, {}, 1, 10),
        (4, {}, 1, 24),
        (16, {}, 2, 24),
        (100, {}, 8, 39),
        (16, {"gradient_accumulation_steps": 2}, 1, 24),
        (16, {"num_train_epochs": 3}, 8, 6),
        (16, {"per_device_train_batch_size": 8}, 8, 20),
    ],
    ids=str,
)
def test_a_few_rows_get_more_and_smaller_steps(tmp_path, llama_dir, row_count, options, batch_size, step_count):
    rows = [{"prompt": f"q{index}", "completion": "x"} for index in range(row_count)]
    train_adapter(llama_dir, rows, tmp_path, **options)
    state = json.loads((tmp_path / f"checkpoint-{step_count}/trainer_state.json").read_text())
    assert state["train_batch_size"] == batch_size


def test_a_longer_resumed_run_keeps_its_batch_size(tmp_path, llama_dir):
    rows = [{"prompt": f"q{index}", "completion": "x"} for index in range(16)]
    train_adapter(llama_dir, rows, tmp_path)
    train_adapter(llama_dir, rows, tmp_path, num_train_epochs=4, resume_from_checkpoint=True)
    assert (tmp_path / "checkpoint-32").exists()
