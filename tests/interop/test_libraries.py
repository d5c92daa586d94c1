import math

import pytest
import torch
from datasets import Dataset
from peft import PeftModel, get_peft_model
from peft.utils.hotswap import hotswap_adapter
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from peft_loraxs import LoraXSConfig, create_optimizer, get_adapter_vector

from ..helpers import (
    build_adapted,
    build_base,
    build_config,
    build_tokenizer,
    compute_deltas,
    compute_error,
    get_layers,
    load_base,
    save_base,
)

OPTIONS = {"max_steps": 6, "learning_rate": 0.02, "bf16": False, "logging_steps": 1, "save_strategy": "no"}


def get_losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_sft(llama_dir, tmp_path):
    data = Dataset.from_dict({"text": ["the same sentence"] * 8})
    trainer = SFTTrainer(
        llama_dir, SFTConfig(tmp_path, **OPTIONS), train_dataset=data, peft_config=build_config(init_weights=True)
    )
    trainer.optimizer = create_optimizer(trainer.model)
    history = get_losses(trainer)
    assert history[-1] < history[0] - 0.1
    trainer.save_model()
    assert compute_error(compute_deltas(load_base(tmp_path)), compute_deltas(trainer.model)) < 1e-4


@pytest.mark.parametrize("trained_before", [False, True])
def test_dpo_starts_level_with_its_reference(llama_dir, tmp_path, trained_before):
    data = Dataset.from_list([{"prompt": "say", "chosen": " yes please", "rejected": " no"}] * 8)
    model, options = load_base(llama_dir), {"peft_config": build_config(init_weights=True)}
    if trained_before:
        model, options = get_peft_model(model, build_config()), {}
        next(iter(get_layers(model).values())).set_basis_from(torch.randn(32, 32))
    args = DPOConfig(output_dir=tmp_path, **OPTIONS)
    history = get_losses(
        DPOTrainer(model, args=args, train_dataset=data, processing_class=build_tokenizer(), **options)
    )
    assert history[0] == pytest.approx(math.log(2), abs=1e-3)
    assert history[-1] < 0.65


def test_sentence_transformers(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer(save_base("bert", tmp_path / "base"))
    before = model.encode(["a sentence"], convert_to_tensor=True)
    model.add_adapter(LoraXSConfig(r=4, init_weights=False, task_type="FEATURE_EXTRACTION"))
    after = model.encode(["a sentence"], convert_to_tensor=True)
    model.save_pretrained(str(tmp_path / "adapter"))
    loaded = library.SentenceTransformer(str(tmp_path / "adapter")).encode(["a sentence"], convert_to_tensor=True)
    assert compute_error(loaded, after) < 1e-5 < 0.01 < compute_error(before, after)


def test_a_diffusers_transformer_scales_its_adapter(tmp_path):
    diffusers = pytest.importorskip("diffusers")

    def build_transformer():
        torch.manual_seed(0)
        sizes = {"num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 2, "caption_projection_dim": 16}
        shapes = {
            "sample_size": 4,
            "in_channels": 4,
            "out_channels": 4,
            "joint_attention_dim": 8,
            "pooled_projection_dim": 8,
        }
        return diffusers.SD3Transformer2DModel(**sizes, **shapes).eval()

    def run(model, scale=1.0):
        torch.manual_seed(1)
        batch = torch.randn(1, 4, 4, 4), torch.randn(1, 3, 8), torch.randn(1, 8), torch.tensor([5])
        return model(*batch, joint_attention_kwargs={"scale": scale}).sample

    model = get_peft_model(build_transformer(), LoraXSConfig(r=4, init_weights=False, target_modules=["to_q", "to_v"]))
    halved = build_transformer()
    for name, layer in get_layers(model).items():
        halved.get_submodule(name).weight.data += 0.5 * layer.get_delta_weight()
    full = run(model)
    assert compute_error(run(model, 0.5), run(halved)) < 1e-5 < 1e-3 < compute_error(full, run(halved))
    assert compute_error(run(model, 0.0), run(build_transformer())) < 1e-5
    model.save_pretrained(tmp_path)
    assert (
        max(
            compute_error(run(model), full),
            compute_error(run(PeftModel.from_pretrained(build_transformer(), tmp_path)), full),
        )
        < 1e-5
    )
    diffusers.utils.set_weights_and_activate_adapters(model.get_base_model(), ["default"], [0.5])
    assert compute_error(run(model), run(halved)) < 1e-5


def test_features_tied_to_pefts_own_types_reject(tmp_path):
    model = build_adapted()
    before = get_adapter_vector(model)
    build_adapted().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="LORAXS"):
        hotswap_adapter(model, tmp_path, "default")
    assert torch.equal(get_adapter_vector(model), before)
    with pytest.raises(ValueError, match="LORAXS"):
        get_peft_model(build_base(), build_config(), mixed=True)


def test_dpo_switches_dropout_off(tmp_path):
    data = Dataset.from_list([{"prompt": "say", "chosen": " yes please", "rejected": " no"}] * 8)
    args = DPOConfig(output_dir=tmp_path, **OPTIONS | {"max_steps": 1})
    trainer = DPOTrainer(
        build_adapted(lora_dropout=0.5), args=args, train_dataset=data, processing_class=build_tokenizer()
    )
    assert get_losses(trainer) == pytest.approx([math.log(2)], abs=1e-3)
