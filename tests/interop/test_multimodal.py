"""A vision-language checkpoint that is trained on text."""

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from peft_loraxs.training import train_adapter

from ..helpers import SIZES, TEXT, build_tokenizer, compute_error, compute_output


def build_gemma3():
    vision = SIZES | {"image_size": 8, "patch_size": 4}
    text = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
    return hf.Gemma3ForConditionalGeneration(
        hf.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    )


def build_mistral3():
    vision = SIZES | {"model_type": "pixtral", "image_size": 8, "patch_size": 4}
    text = TEXT | {"model_type": "mistral", "num_key_value_heads": 2}
    return hf.Mistral3ForConditionalGeneration(hf.Mistral3Config(text_config=text, vision_config=vision))


@pytest.mark.parametrize("build_model", [build_gemma3, build_mistral3])
def test_only_language_layers_change_and_exports_keep_the_checkpoints_names(tmp_path, loraxs, build_model):
    build_model().save_pretrained(base := tmp_path / "base")
    build_tokenizer().save_pretrained(base)
    (base / "preprocessor_config.json").write_text('{"size": 8}')
    model = train_adapter(base, [{"prompt": "a", "completion": "b"}], tmp_path / "adapter", r=2).model
    for form in ("merged", "lora"):
        loraxs("export", "--adapter", tmp_path / "adapter", "--format", form, "--output_dir", tmp_path / form)
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "merged"))
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert len(changed) == 14
    assert all("language_model" in key for key in changed)
    keys = load_file(tmp_path / "lora/adapter_model.safetensors")
    assert {key.removeprefix("base_model.model.").partition(".lora_")[0] + ".weight" for key in keys} == changed
    assert (tmp_path / "merged/preprocessor_config.json").exists()
    merged = hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "merged").to(model.device)
    assert compute_error(compute_output(merged), compute_output(model)) < 1e-4
