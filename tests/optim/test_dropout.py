import pytest
import torch
import transformers
from peft import get_peft_model

from peft_loraxs import LoraXSConfig, disable_base_dropout

from ..helpers import DEVICE, TEXT, build_adapted, build_inputs, compute_error, compute_output

SMALL = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
OWN_SETTINGS = {
    "bert": {},
    "roberta": {},
    "electra": {},
    "deberta-v2": {"pooler_dropout": 0.1, "pooler_hidden_size": 32},
    "distilbert": {"hidden_dim": 48},
    "modernbert": {"attention_dropout": 0.1, "mlp_dropout": 0.1, "cls_token_id": 1, "sep_token_id": 2},
    "gpt2": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "llama": {"attention_dropout": 0.1},
    "falcon": {"hidden_dropout": 0.1, "attention_dropout": 0.1},
    "bart": {"decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "activation_dropout": 0.1},
    "t5": SMALL | {"classifier_dropout": 0.1},
}


@pytest.mark.parametrize("kind", OWN_SETTINGS)
def test_training_mode_then_computes_what_evaluation_does(kind):
    settings = transformers.AutoConfig.for_model(kind, **TEXT | OWN_SETTINGS[kind])
    base = transformers.AutoModelForSequenceClassification.from_config(settings).to(DEVICE)
    model = get_peft_model(base, LoraXSConfig(r=2, task_type="SEQ_CLS", init_weights=False))
    ids = torch.nn.functional.pad(build_inputs()["input_ids"], (0, 1), value=TEXT["eos_token_id"])
    expected = model.eval()(input_ids=ids).logits
    assert compute_error(model.train()(input_ids=ids).logits, expected) > 1e-3
    disable_base_dropout(model)
    assert compute_error(model(input_ids=ids).logits, expected) < 1e-5


def test_the_adapters_own_dropout_stays():
    model = build_adapted(lora_dropout=0.5).train()
    disable_base_dropout(model)
    assert compute_error(compute_output(model), compute_output(model)) > 0.01
