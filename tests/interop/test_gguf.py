"""The export against llama.cpp itself, on a base model that this test converts."""

import json
import shutil
import subprocess
import urllib.request

import gguf
import pytest
import torch
import transformers as hf
from peft import get_peft_model

from peft_loraxs.interop.exports import export_gguf

from ..helpers import TEXT, build_adapted, build_config, build_inputs, compute_error
from ..serving.servers import find_free_port, wait_until_healthy


def write_base(model, path):
    kind, shape = model.config.model_type, model.config
    architecture = gguf.MODEL_ARCH[{"mistral": "llama"}.get(kind, kind).upper()]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_context_length(64)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_feed_forward_length(shape.intermediate_size)
    writer.add_block_count(shape.num_hidden_layers)
    writer.add_head_count(shape.num_attention_heads)
    writer.add_head_count_kv(shape.num_key_value_heads)
    writer.add_layer_norm_rms_eps(shape.rms_norm_eps)
    writer.add_rope_freq_base(shape.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"t{index}" for index in range(shape.vocab_size)])
    names = gguf.get_tensor_name_map(architecture, shape.num_hidden_layers)
    for key, tensor in model.state_dict().items():
        if architecture == gguf.MODEL_ARCH.LLAMA and key.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor[[head + row for head in range(0, len(tensor), 8) for row in (0, 4, 1, 5, 2, 6, 3, 7)]]
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight", ".bias")), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.skipif(shutil.which("llama-server") is None, reason="llama.cpp is not on the PATH")
@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
def test_llama_cpp_gives_the_adapters_probabilities(tmp_path, kind):
    base = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **TEXT, num_key_value_heads=2, head_dim=8))
    write_base(base.eval(), tmp_path / "base.gguf")
    ids, port = build_inputs()["input_ids"][:1].cpu(), find_free_port()
    plain = base(ids).logits[0, -1].log_softmax(0)
    model = get_peft_model(base, build_config(lora_alpha=6, rank_pattern={"v_proj": 2}))
    export_gguf(model, tmp_path / "adapter.gguf")
    command = [
        "llama-server",
        "-m",
        tmp_path / "base.gguf",
        "--lora",
        tmp_path / "adapter.gguf",
        "--port",
        str(port),
        "-t",
        "1",
    ]
    with subprocess.Popen(command) as server:
        try:
            wait_until_healthy(port, lambda: server.poll() is None)
            body = json.dumps({"prompt": ids[0].tolist(), "n_predict": 1, "n_probs": 128, "temperature": 0}).encode()
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/completion", body) as reply:
                top = json.load(reply)["completion_probabilities"][0]["top_logprobs"]
        finally:
            server.kill()
    served = torch.tensor([entry["logprob"] for entry in sorted(top, key=lambda entry: entry["id"])])
    assert compute_error(served, model(ids).logits[0, -1].log_softmax(0)) < 2e-3 < 0.05 < compute_error(served, plain)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("gpt2", {}, "not GPT2"),
        ("llama", {"modules_to_save": ["norm"]}, "full modules"),
        ("tied", {"target_modules": ["lm_head"]}, "lm_head"),
    ],
)
def test_what_is_not_mapped_is_rejected(tmp_path, kind, options, message):
    with pytest.raises(ValueError, match=message):
        export_gguf(build_adapted(kind, **options), tmp_path / "adapter.gguf")
    assert not list(tmp_path.iterdir())
