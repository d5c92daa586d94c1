"""Tiny models, and a float64 reference that shares no code with the package."""

import copy
import json
import os
import socket
import string
import subprocess
import sys
from pathlib import Path

import tokenizers
import torch
import transformers as hf
from peft import get_peft_model
from torch import nn
from transformers.convert_slow_tokenizer import bytes_to_unicode

from peft_loraxs import LoraXSConfig, LoraXSLayer

DEVICE = os.environ.get("ACCELERATE_TORCH_DEVICE", "cuda" if torch.cuda.is_available() else "cpu")
ROOT = Path(__file__).parent.parent
TOKENS = {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = TOKENS | SIZES | {"initializer_range": 0.1}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
MOE = {"num_key_value_heads": 2, "num_local_experts": 3, "num_experts_per_tok": 2, "experts_implementation": "eager"}
BUILDERS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, num_key_value_heads=2)),
    "tied": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, tie_word_embeddings=True)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**TOKENS, n_embd=32, n_layer=2, n_head=4, initializer_range=0.1)),
    "opt": lambda: hf.OPTForCausalLM(hf.OPTConfig(**TEXT, ffn_dim=48, word_embed_proj_dim=32, init_std=0.1)),
    "roberta": lambda: hf.RobertaForSequenceClassification(hf.RobertaConfig(**TEXT, **NO_DROPOUT, num_labels=3)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT, **NO_DROPOUT)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(**TOKENS, d_model=32, d_ff=48, d_kv=8, num_layers=2, num_heads=4, decoder_start_token_id=0)
    ),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=8, patch_size=4, num_labels=3)),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**TEXT, **MOE)),
    "gpt_oss": lambda: hf.GptOssForCausalLM(hf.GptOssConfig(**TEXT, **MOE, head_dim=8)),
    "mlp": lambda: nn.Sequential(nn.Linear(12, 20), nn.ReLU(inplace=True), nn.Linear(20, 7, bias=False)),
}
TASKS = {"roberta": "SEQ_CLS", "t5": "SEQ_2_SEQ_LM", "vit": None, "mlp": None, "bert": None}


def build_base(kind="llama", dtype=torch.float32, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return BUILDERS[kind]().to(DEVICE, dtype).eval()


def build_config(kind="llama", **options):
    return LoraXSConfig(**{"r": 4, "init_weights": False, "task_type": TASKS.get(kind, "CAUSAL_LM")} | options)


def build_adapted(kind="llama", dtype=torch.float32, **options):
    return get_peft_model(build_base(kind, dtype), build_config(kind, **options)).eval()


def build_inputs(kind="llama", rows=3, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    if kind in ("mlp", "vit"):
        key, shape = ("input", (12,)) if kind == "mlp" else ("pixel_values", (3, 8, 8))
        return {key: torch.randn(rows, *shape, generator=generator).to(DEVICE, dtype)}
    ids = torch.randint(3, 128, (rows, 6), generator=generator).to(DEVICE)
    return {"input_ids": ids} | ({"decoder_input_ids": ids[:, :4]} if kind == "t5" else {})


def compute_output(model, kind="llama", rows=3, dtype=torch.float32, **options):
    with torch.no_grad():
        result = model(**build_inputs(kind, rows, dtype), **options)
    return getattr(result, "logits", result)


def get_layers(model):
    return {module.name: module for module in model.modules() if isinstance(module, LoraXSLayer)}


def compute_deltas(model, adapter="default"):
    return torch.cat([layer.get_delta_weight(adapter).flatten().cpu() for layer in get_layers(model).values()])


def compute_error(actual, expected):
    return float((actual.detach().cpu().double() - expected.detach().cpu().double()).norm() / expected.detach().norm())


def compute_reference_factors(weight, rank):
    """UΣ and Vᵀ from a full SVD, with the documented sign: each right vector's largest entry is positive."""
    u, s, vh = torch.linalg.svd(weight.detach().double(), full_matrices=False)
    signs = vh[:rank].gather(1, vh[:rank].abs().argmax(1, keepdim=True)).sign()
    return u[:, :rank] * s[:rank] * signs.T, vh[:rank] * signs


class Reference(nn.Module):
    """The equation as written, with ΔW built in full."""

    def __init__(self, layer, matrix, scaling):
        super().__init__()
        self.weight = (layer.weight.T if isinstance(layer, hf.Conv1D) else layer.weight).detach()
        self.bias = None if layer.bias is None else layer.bias.detach()
        self.left, self.right = compute_reference_factors(self.weight, len(matrix))
        self.R, self.scaling = nn.Parameter(matrix.detach().double().clone()), scaling

    def forward(self, x):
        return nn.functional.linear(x, self.weight + self.scaling * self.left @ self.R @ self.right, self.bias)


def build_reference_twin(base_model, model, scaling=1.0):
    twin = copy.deepcopy(base_model).double().requires_grad_(False)
    for name, layer in get_layers(model).items():
        twin.set_submodule(name, Reference(twin.get_submodule(name), layer.get_R(), scaling))
    return twin


def perturb_weights(model, noise):
    """Relative noise on every matrix, as quantization brings."""
    generator = torch.Generator().manual_seed(2)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data += noise * weight.std() * torch.randn(weight.shape, generator=generator).to(weight)
    return model


def build_tokenizer():
    symbols = ["<pad>", "<s>", "</s>", "<unk>", *map(bytes_to_unicode().get, string.printable.encode())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, [], unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=256, **specials)


def save_base(kind, directory):
    build_base(kind).save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    return str(directory)


def load_base(directory, **options):
    return hf.AutoModelForCausalLM.from_pretrained(directory, **{"device_map": DEVICE} | options)


def build_token_rows(count=16, seed=3):
    ids = torch.randint(3, 128, (count, 8), generator=torch.Generator().manual_seed(seed)).tolist()
    return [{"input_ids": row, "labels": row} for row in ids]


def build_training_args(directory, **options):
    defaults = {"per_device_train_batch_size": 4, "max_steps": 6, "learning_rate": 0.05, "save_strategy": "no"}
    quiet = {"disable_tqdm": True, "dataloader_pin_memory": False}
    return hf.TrainingArguments(str(directory), **defaults | quiet | options)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def run_python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def save_sentence_encoder(directory, prompts=None):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    body = modules.Transformer(save_base("bert", directory / "body"))
    model = SentenceTransformer(modules=[body, modules.Pooling(32, "mean"), modules.Normalize()], prompts=prompts)
    model.save(str(directory / "encoder"))
    return str(directory / "encoder")
