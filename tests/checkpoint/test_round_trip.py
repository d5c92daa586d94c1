"""Any combination of the config's options saves, loads, and gives the same output."""

import random

import pytest
import safetensors.torch
import torch
from peft import PeftModel, get_peft_model

from ..helpers import build_adapted, build_base, build_config, compute_error, compute_output, load_base, save_base

CHOICES = {
    "r": [1, 4, 40],
    "lora_alpha": [None, 3],
    "save_basis": [False, True],
    "rank_pattern": [{}, {"v_proj": 2}],
    "alpha_pattern": [{}, {"q_proj": 9}],
    "target_modules": [None, ["q_proj", "v_proj"], ".*_proj"],
    "modules_to_save": [None, ["lm_head"], ["embed_tokens"], ["embed_tokens", "lm_head"], ["model.norm"]],
}


@pytest.mark.parametrize("seed", range(40))
def test_a_saved_adapter_loads(tmp_path, seed):
    generator = random.Random(seed)
    options = {name: generator.choice(values) for name, values in CHOICES.items()}
    kind, vocabulary_size = generator.choice(["llama", "tied"]), generator.choice([128, 131])

    base_directory = save_base(kind, tmp_path / "base")

    def build_resized_base():
        (base := load_base(base_directory)).resize_token_embeddings(vocabulary_size, mean_resizing=False)
        return base

    model = get_peft_model(build_resized_base(), build_config(**options)).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(tmp_path)
    assert (
        compute_error(compute_output(PeftModel.from_pretrained(build_resized_base(), tmp_path)), compute_output(model))
        < 1e-5
    )


def test_a_flipped_bit_in_any_tensor_is_rejected(tmp_path):
    build_adapted("roberta").save_pretrained(tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    for key, tensor in tensors.items():
        (damaged := tensor.clone()).view(-1).view(torch.uint8)[0] ^= 1
        safetensors.torch.save_file(tensors | {key: damaged}, path)
        with pytest.raises(ValueError, match="damaged|checksum"):
            PeftModel.from_pretrained(build_base("roberta"), tmp_path)
