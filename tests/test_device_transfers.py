"""The copies and host reads of a step do not grow with rows, users or layers. Only a simulated device counts them."""

import sys

import pytest
import torch
import transformers
from peft import get_peft_model

from peft_loraxs import AdapterBank
from peft_loraxs.inference import Predictor
from peft_loraxs.serving.engines.transformers_engine import TransformersEngine
from peft_loraxs.training import train_bank

from .helpers import TEXT, build_config, build_tokenizer
from .serving.test_scheduling import run_requests

pytestmark = pytest.mark.skipif("simulated_device" not in sys.modules, reason="There is no simulated device")
SIZES = [(2, 2), (12, 4)]  # users and layers


def save_model(directory, layer_count, model_class=transformers.LlamaForCausalLM):
    model_class(model_class.config_class(**TEXT | {"num_hidden_layers": layer_count})).save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    return directory


def count_transfers(function, *arguments, **options):
    counters = sys.modules["simulated_device"].counters
    counters.clear()
    function(*arguments, **options)
    return counters["uploads"] + counters["downloads"] + counters["host reads"]


def test_a_decoding_step(tmp_path):
    counts = []
    for user_count, layer_count in SIZES:
        base = transformers.AutoModelForCausalLM.from_pretrained(save_model(tmp_path / str(layer_count), layer_count))
        bank = AdapterBank.create(tmp_path / f"bank{layer_count}", get_peft_model(base, build_config()))
        bank.update({str(index): torch.randn(bank.vector_size) for index in range(user_count)})
        predictor = Predictor.from_pretrained(bank)
        sampling = {"temperature": 1.0, "repetition_penalty": 1.2, "frequency_penalty": 0.1}
        short, long = (
            count_transfers(
                run_requests, TransformersEngine(predictor), bank, [(x, 9, length) for x in bank], **sampling
            )
            for length in (3, 5)
        )
        counts.append((long - short) / 2)
    assert 0 < counts[1] <= counts[0] < 30


@pytest.mark.parametrize("is_joint", [True, False])
def test_a_training_step(tmp_path, is_joint):
    counts = []
    for size, layer_count in SIZES:
        base = save_model(tmp_path / str(layer_count), layer_count)
        rows = [{"user": str(x * is_joint), "prompt": "a" * (20 + x), "completion": "b"} for x in range(size)]
        options = {"r": 4, "per_device_train_batch_size": size}
        short, long = (
            count_transfers(train_bank, base, rows, tmp_path / f"{size}-{steps}", "user", max_steps=steps, **options)
            for steps in (5, 7)
        )
        counts.append((long - short) / 2)
    assert 0 < counts[1] <= counts[0] < 40


def test_a_batch_of_classifiers(tmp_path):
    counts = []
    for user_count, layer_count in SIZES:
        base = save_model(tmp_path / str(layer_count), layer_count, transformers.BertModel)
        rows = [
            {"user": str(x), "text": label * 3, "label": label}
            for x in range(user_count)
            for label in "abc"[: 2 + x % 2]
        ]
        train_bank(base, rows, tmp_path / f"bank{layer_count}", "user", r=4)
        predictor = Predictor.from_pretrained(tmp_path / f"bank{layer_count}")
        counts.append(count_transfers(predictor.classify_texts, ["abc"] * user_count, list(predictor.bank)))
    assert 0 < counts[1] <= counts[0] < 20
