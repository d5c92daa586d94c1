"""On every architecture, a sample of a mixed batch gets what it would get alone."""

import pytest
import torch
import transformers as hf
from peft import get_peft_model

from peft_loraxs import LoraXSConfig
from peft_loraxs.mixed_batch import architectures

from ..helpers import SIZES, TEXT, compute_error
from .tiny_architectures import build_batch, build_tiny_model

NAMES = ["b", "default", "__base__", "b"]
# Time comes first, or tokens are regrouped, or rows leave the batch.
IN_TURNS = ["xlnet", "longformer", "led", "deberta-v2", "switch_transformers", "whisper", "mamba", "modernbert"]


def add_two_adapters(base, task=None):
    options = {"r": 4, "init_weights": False, "target_parameters": [], "task_type": task}
    model = get_peft_model(base, LoraXSConfig(**options))
    model.add_adapter("b", LoraXSConfig(**options))
    return model.eval()


@torch.no_grad()
def run_single_adapter(model, name, method, inputs):
    if name != "__base__":
        model.set_adapter(name)
        return method(**inputs)
    with model.disable_adapter():
        return method(**inputs)


def check_forward(model):
    for length in (4, 8):  # as many tokens as samples hides a swapped axis from any check of shapes
        inputs = build_batch(model, len(NAMES), length)
        with torch.no_grad():
            mixed = model(**inputs, adapter_names=NAMES)[0]
        expected = [run_single_adapter(model, name, model, inputs)[0][row] for row, name in enumerate(NAMES)]
        assert (
            compute_error(mixed, torch.stack(expected))
            < 1e-4
            < compute_error(mixed, run_single_adapter(model, "b", model, inputs)[0]) / 5
        )


def check_generation(model):
    inputs = build_batch(model, len(NAMES), 4) | {"max_new_tokens": 3, "min_new_tokens": 3, "num_beams": 2}
    inputs.pop("decoder_input_ids", None)
    mixed = model.generate(**inputs, adapter_names=NAMES)
    for row, name in enumerate(NAMES):
        assert mixed[row].tolist() == run_single_adapter(model, name, model.generate, inputs)[row].tolist()


@pytest.mark.parametrize("model_type", sorted(architectures.ONE_PASS_MODEL_TYPES) + IN_TURNS)
def test_each_sample_gets_what_it_would_alone(model_type):
    model = add_two_adapters(build_tiny_model(model_type))
    assert architectures.supports_one_pass(model.get_base_model()) == (model_type not in IN_TURNS)
    check_forward(model)
    if model.can_generate():
        check_generation(model)


@pytest.mark.parametrize("model_type", ["xlnet", "longformer", "led"])
def test_this_check_notices_a_wrongly_listed_architecture(model_type, monkeypatch):
    monkeypatch.setattr(architectures, "ONE_PASS_MODEL_TYPES", {model_type})
    with pytest.raises((AssertionError, ValueError)):
        check_forward(add_two_adapters(build_tiny_model(model_type)))


def test_images_stay_with_their_sample():
    vision = hf.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4)
    config = hf.LlavaConfig(vision_config=vision, text_config=hf.LlamaConfig(**TEXT), image_token_index=4)
    model = add_two_adapters(hf.LlavaForConditionalGeneration(config), "CAUSAL_LM")
    ids = torch.randint(5, 128, (2, 12))
    ids[0, :8] = 4  # the first sample has both images
    inputs, names = {"input_ids": ids, "pixel_values": torch.randn(2, 3, 8, 8)}, ["default", "b"]
    mixed, tokens = (
        model(**inputs, adapter_names=names).logits,
        model.generate(**inputs, adapter_names=names, max_length=15),
    )
    for row, name in enumerate(names):
        assert compute_error(mixed[row], run_single_adapter(model, name, model, inputs).logits[row]) < 1e-5
        assert (
            tokens[row].tolist()
            == run_single_adapter(model, name, model.generate, inputs | {"max_length": 15})[row].tolist()
        )
    with pytest.raises(ValueError, match="one adapter at a time.*a loss"):
        model(**inputs, labels=ids, adapter_names=names)


def test_in_turns_gives_the_loss_and_padding_of_one_pass(monkeypatch):
    model = add_two_adapters(build_tiny_model("llama"), "CAUSAL_LM")
    inputs = build_batch(model, 4, 8)
    labels = inputs["input_ids"].where(torch.rand(4, 8) < 0.6, -100)
    stops = model.generate(**inputs, adapter_names=NAMES, max_new_tokens=2)[[0, 3], -1].tolist()

    def compute_results():
        tokens = model.generate(**inputs, adapter_names=NAMES, max_new_tokens=6, eos_token_id=stops)
        return model(**inputs, labels=labels, adapter_names=NAMES).loss.item(), tokens.tolist()

    loss, tokens = compute_results()
    monkeypatch.setattr(architectures, "ONE_PASS_MODEL_TYPES", set())
    assert compute_results() == (pytest.approx(loss, rel=1e-5), tokens)
    assert tokens[0][-1] == 0
    for keyword in ("past_key_values", "cache"):
        with pytest.raises(ValueError, match=keyword):
            model(**inputs, **{keyword: hf.DynamicCache()}, adapter_names=NAMES)


def test_a_paged_cache_is_rejected_since_it_would_ignore_the_names():
    model = add_two_adapters(build_tiny_model("llama"), "CAUSAL_LM")
    with pytest.raises(ValueError, match="adapter_names"):
        model.generate(**build_batch(model, 4, 8), adapter_names=NAMES, cache_implementation="paged")
    with pytest.raises(ValueError, match="adapter_names"):
        model.generate_batch([[5, 6]] * 4, adapter_names=NAMES)
