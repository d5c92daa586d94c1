"""A tiny random model of nearly any of transformers' types, and inputs for it."""

import torch
import transformers as hf

from ..helpers import DEVICE

SIZES = {
    **dict.fromkeys(
        ("hidden_size", "d_model", "n_embd", "dim", "embedding_size", "word_embed_proj_dim", "emb_dim"), 32
    ),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "d_inner", "hidden_dim", "ffn_hidden_size"), 48),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "shared_expert_intermediate_size"), 48),
    **dict.fromkeys(("num_hidden_layers", "encoder_layers", "decoder_layers", "num_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_heads"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("head_dim", "d_kv", "d_head", "image_size"), 8),
    **dict.fromkeys(("rotary_dim", "patch_size", "attention_window"), 4),
    **dict.fromkeys(("initializer_range", "init_std"), 0.2),
    **{"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
    **{"moe_intermediate_size": 16, "num_experts_per_tok": 2, "pooler_hidden_size": 32, "pooler_output_size": 32},
}
SPECIAL = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "share_att_key": True},
    "t5": {"decoder_start_token_id": 0},
    "falcon": {"head_dim": None},
    "whisper": {"num_mel_bins": 4, "max_source_positions": 4, "suppress_tokens": [], "begin_suppress_tokens": []},
}
KINDS = (
    (hf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, hf.AutoModelForSeq2SeqLM),
    (hf.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING, hf.AutoModelForSpeechSeq2Seq),
    (hf.MODEL_FOR_MASKED_LM_MAPPING, hf.AutoModelForSequenceClassification),
    (hf.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, hf.AutoModelForImageClassification),
    (hf.MODEL_FOR_CAUSAL_LM_MAPPING, hf.AutoModelForCausalLM),
)


def build_tiny_model(model_type):
    usual = hf.AutoConfig.for_model(model_type)
    sizes = {key: value for key, value in SIZES.items() if hasattr(usual, key)} | SPECIAL.get(model_type, {})
    config = hf.AutoConfig.for_model(model_type, **{key: value for key, value in sizes.items() if value is not None})
    loader = next(loader for mapping, loader in KINDS if type(config) in mapping)
    return (hf.AutoModel if model_type == "xlnet" else loader).from_config(config).to(DEVICE).eval()


def build_batch(model, rows, length):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(rows, 3, 8, 8).to(DEVICE)}
    ids = torch.randint(3, 128, (rows, length)).to(DEVICE)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model.main_input_name == "input_features":
        inputs = {"input_features": torch.randn(rows, 4, 8).to(DEVICE)}
    return inputs | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
