import warnings

import pytest
import torch
import transformers
from peft import PeftModel, get_peft_model
from torch import nn

from peft_loraxs import LoraXSConfig, create_optimizer, get_adapter_vector

from ..helpers import (
    DEVICE,
    TOKENS,
    build_config,
    build_inputs,
    build_tokenizer,
    compute_deltas,
    compute_error,
    compute_output,
    get_layers,
    load_base,
)


@pytest.fixture(scope="module")
def base_dir(tmp_path_factory):
    """Wide enough for 4-bit blocks, with a spectrum that decays as a pretrained one does."""
    torch.manual_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TOKENS, **shape))
    for module in model.model.modules():
        if isinstance(module, nn.Linear):
            u, _, vh = torch.linalg.svd(module.weight.data, full_matrices=False)
            module.weight.data = u * torch.arange(1, 129) ** -0.5 @ vh
    model.save_pretrained(directory := tmp_path_factory.mktemp("base"))
    return directory


def load_quantized(directory, form):
    pytest.importorskip("torchao" if form.startswith("torchao") else "bitsandbytes")
    if form.startswith("torchao"):
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        if form == "torchao by hand":
            quantize_((model := load_base(directory)).model, Int8WeightOnlyConfig())
            return model
        return load_base(directory, quantization_config=transformers.TorchAoConfig(Int8WeightOnlyConfig()))
    options = {"load_in_8bit": True} if form == "8-bit" else {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    nested = form == "4-bit nested"
    return load_base(
        directory, quantization_config=transformers.BitsAndBytesConfig(**options, bnb_4bit_use_double_quant=nested)
    )


@pytest.mark.parametrize("form", ["4-bit", "8-bit", "torchao", "torchao by hand"])
def test_train_save_load_and_merge(base_dir, tmp_path, form):
    model = get_peft_model(load_quantized(base_dir, form), build_config(init_weights=True)).train()
    optimizer, losses = create_optimizer(model), []
    for _ in range(8):
        losses.append(model(**build_inputs(), labels=build_inputs()["input_ids"]).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 0.02
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(load_quantized(base_dir, form), tmp_path)
    assert compute_error(compute_deltas(loaded), compute_deltas(model)) < 1e-5
    assert (
        compute_error(compute_deltas(PeftModel.from_pretrained(load_base(base_dir), tmp_path)), compute_deltas(model))
        < 0.15
    )
    expected, plain = compute_output(loaded), compute_output(load_quantized(base_dir, form))
    if is_lossy := form != "torchao by hand":  # which a merge makes dense
        with pytest.raises(ValueError, match="allow_lossy"):
            loaded.merge_and_unload()
    assert compute_error(compute_output(loaded), expected) == 0
    merged = loaded.merge_and_unload(safe_merge=True, allow_lossy=is_lossy)
    assert compute_error(compute_output(merged), expected) < 0.5 * compute_error(plain, expected)


@pytest.mark.skipif(DEVICE != "cpu", reason="only CPUs repack")
@pytest.mark.parametrize("form", ["4-bit", "4-bit nested"])
def test_a_weight_that_bitsandbytes_repacked_for_the_cpu_is_read_rightly(base_dir, form):
    expected = compute_deltas(get_peft_model(load_quantized(base_dir, form), build_config(init_weights="identity")))
    from bitsandbytes.functional import _convert_weight_packed_for_cpu

    model = load_quantized(base_dir, form)
    for weight in model.parameters():
        if hasattr(weight, "quant_state"):
            weight.data, _ = _convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    model = get_peft_model(model, build_config(init_weights="identity"))
    assert compute_error(compute_deltas(model), expected) < 0.01
    assert all(layer.weight.quant_state.packing_format_for_cpu for layer in get_layers(model).values())


class QuantLinear(nn.Module):
    """Shaped like GPTQ's and AWQ's layers."""

    def __init__(self):
        super().__init__()
        self.in_features = self.out_features = 8
        self.register_buffer("qweight", torch.zeros(1, 8, dtype=torch.int32))


@pytest.mark.parametrize("layer", [QuantLinear, lambda: nn.Linear(8, 8).to(torch.float8_e4m3fn)])
def test_a_format_that_we_cannot_read_is_named(layer):
    with pytest.raises(ValueError, match="SVD of 1, but cannot read its quantized weight"):
        get_peft_model(nn.Sequential(nn.Linear(8, 8), layer()), LoraXSConfig())


def test_trl_does_not_round_r(base_dir, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    model = get_peft_model(load_quantized(base_dir, "4-bit"), build_config())
    before, data = get_adapter_vector(model), Dataset.from_dict({"text": ["abc"] * 4})
    args = SFTConfig(
        tmp_path,
        bf16=True,
        use_cpu=DEVICE == "cpu",
        max_steps=1,
        learning_rate=1e-5,
        save_strategy="no",
        optim="adamw_torch",
    )
    SFTTrainer(model, args, train_dataset=data, processing_class=build_tokenizer()).train()
    assert (get_adapter_vector(model) - before).abs().median().item() == pytest.approx(1e-5, rel=0.1)


@pytest.mark.parametrize("form", ["4-bit", "8-bit", "torchao"])
def test_a_quantized_copy_loads_and_a_quantized_sibling_does_not(base_dir, tmp_path, form):
    get_peft_model(load_base(base_dir), build_config(target_modules=["q_proj"])).save_pretrained(tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*residual")
        PeftModel.from_pretrained(load_quantized(base_dir, form), tmp_path)
    sibling = load_quantized(base_dir, form)
    sibling.model.norm.weight.data *= 1.02
    with pytest.raises(ValueError, match="norm.weight.*allow_other_base"):
        PeftModel.from_pretrained(sibling, tmp_path)
