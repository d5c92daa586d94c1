"""The transformers engine on classifiers, on single adapters, and on models that cannot share a running batch."""

from unittest.mock import Mock

import pytest
import torch
import transformers as hf
from peft import get_peft_model

from peft_loraxs import AdapterBank, get_adapter_vector
from peft_loraxs.cli.main import main
from peft_loraxs.mixed_batch.architectures import ONE_PASS_MODEL_TYPES

from ..helpers import build_config, build_tokenizer, load_base, save_base
from ..mixed_batch.tiny_architectures import build_tiny_model
from .servers import open_client

DECODERS = [
    name
    for name in sorted(ONE_PASS_MODEL_TYPES)
    if (config := hf.CONFIG_MAPPING[name]) in hf.MODEL_FOR_CAUSAL_LM_MAPPING
    and config not in hf.MODEL_FOR_MASKED_LM_MAPPING
    and config not in hf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
]


@pytest.mark.parametrize("kind", [*DECODERS, "t5", "mamba"])
def test_a_directory_is_served_as_generate_would(tmp_path, kind):
    base = build_tiny_model(kind)
    if getattr(base.config, "sliding_window", None):
        base.config.sliding_window = 3
    base.save_pretrained(tmp_path / "base")
    build_tokenizer().save_pretrained(tmp_path / "base")
    task = "SEQ_2_SEQ_LM" if kind == "t5" else "CAUSAL_LM"
    model = get_peft_model(
        type(base).from_pretrained(tmp_path / "base"), build_config(task_type=task, target_parameters=[])
    )
    model.eval().save_pretrained(tmp_path / "tuned")
    prompts = [[5, 6], [7, 8, 9, 10, 11, 12]]
    with open_client(tmp_path / "tuned") as client:
        assert client.get("/v1/models").json()["data"][1]["id"] == "tuned"
        body = {"model": "tuned", "prompt": prompts, "max_tokens": 5, "temperature": 0, "logprobs": 0}
        choices = client.post("/v1/completions", json=body).json()["choices"]
        assert client.post("/v1/completions", json=body | {"best_of": 3}).status_code == 400
    for prompt, choice in zip(prompts, choices, strict=True):
        steps = model.generate(
            input_ids=torch.tensor([prompt]), max_new_tokens=5, output_logits=True, return_dict_in_generate=True
        )
        expected = [logits[0].log_softmax(0).max().item() for logits in steps.logits]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)


def test_a_model_that_cannot_run_fails_the_start_of_the_server(tmp_path, llama_dir, monkeypatch):
    get_peft_model(load_base(llama_dir), build_config()).save_pretrained(tmp_path)
    client = open_client(tmp_path)
    monkeypatch.setattr(hf.LlamaModel, "forward", Mock(side_effect=torch.OutOfMemoryError("no memory")))
    with pytest.raises(torch.OutOfMemoryError), client:
        pass


def test_each_customer_is_classified_into_their_own_classes(tmp_path):
    path, expected = save_base("roberta", tmp_path / "base"), {}
    for name, labels in {"ann": ["no", "yes"], "bob": list("vwxyz")}.items():
        model = get_peft_model(
            hf.AutoModelForSequenceClassification.from_pretrained(path), build_config("roberta", labels=labels)
        )
        model.classifier.out_proj.weight.data.normal_()
        bank = AdapterBank.open(tmp_path / "bank") if expected else AdapterBank.create(tmp_path / "bank", model)
        bank[name] = get_adapter_vector(model)
        chances = model.eval()(**build_tokenizer()("short", return_tensors="pt")).logits[0].softmax(0).tolist()
        expected[name] = dict(zip(labels, chances, strict=True))
    with open_client(tmp_path / "bank") as client:
        for name, chances in expected.items():
            (first, _) = client.post("/v1/classify", json={"model": name, "input": ["short", "a longer one"]}).json()[
                "data"
            ]
            assert first["probabilities"] == pytest.approx(chances, abs=1e-5)
            assert first["label"] == max(chances, key=chances.get)
        assert client.post("/v1/completions", json={"model": "ann", "prompt": "a"}).status_code == 400


@pytest.mark.parametrize(
    ("arguments", "version", "message"),
    [
        (["--host", "0.0.0.0"], "", "needs --api_key"),
        (["--prot", "1"], "", "not a flag"),
        (["--engine", "vllm"], "0.20.0", "works with vLLM"),
    ],
)
def test_bad_flags_are_rejected_before_anything_starts(monkeypatch, arguments, version, message):
    monkeypatch.setattr("peft_loraxs.compat.vllm_internals.version", lambda _: version)
    monkeypatch.delenv("LORAXS_API_KEY", raising=False)
    with pytest.raises(SystemExit, match=message):
        main(["serve", "--adapter", "absent", *arguments])


@pytest.mark.parametrize(
    "settings",
    [{"suppress_tokens": list(range(100))}, {"no_repeat_ngram_size": 1, "bad_words_ids": [[i] for i in range(3, 90)]}],
)
def test_the_generation_config_applies_as_in_generate(tmp_path, settings):
    hf.GenerationConfig(eos_token_id=2, **settings).save_pretrained(base := save_base("llama", tmp_path / "base"))
    model = get_peft_model(load_base(base), build_config()).eval()
    model.save_pretrained(tmp_path / "tuned")
    expected = model.generate(input_ids=torch.tensor([[5, 6]], device=model.device), max_new_tokens=20)[0, 2:]
    with open_client(tmp_path / "tuned") as client:
        body = {"model": "tuned", "prompt": [5, 6], "max_tokens": 20, "temperature": 0}
        actual = client.post("/v1/completions", json=body).json()["choices"][0]["text"]
    assert actual == build_tokenizer().decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("kind", DECODERS)
def test_a_sliding_window_applies_only_where_the_forward_pass_applies_it(tmp_path, kind):
    base = build_tiny_model(kind)
    base.config.sliding_window = 3
    base.save_pretrained(tmp_path / "base")
    build_tokenizer().save_pretrained(tmp_path / "base")
    model = get_peft_model(type(base).from_pretrained(tmp_path / "base"), build_config(target_parameters=[])).eval()
    model.save_pretrained(tmp_path / "tuned")
    prompt = list(range(5, 15))
    expected = model(input_ids=torch.tensor([prompt]), use_cache=False).logits[0, -1].log_softmax(0).max().item()
    with open_client(tmp_path / "tuned") as client:
        body = {"model": "tuned", "prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 0}
        (choice,) = client.post("/v1/completions", json=body).json()["choices"]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([expected], abs=1e-4)
