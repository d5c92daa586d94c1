"""Each faster form of a batch gives the loss and the gradients of the plain, padded one."""

import pytest
import torch
from peft import get_peft_model
from transformers import Trainer

from peft_loraxs import get_adapter_vector
from peft_loraxs.inference import Predictor
from peft_loraxs.tasks import batching, create_task, packed_rows
from peft_loraxs.tasks.base import EncodingOptions
from peft_loraxs.training import train_adapter, trainer

from ..helpers import build_adapted, build_base, build_config, build_tokenizer, build_training_args, compute_error
from ..mixed_batch.tiny_architectures import build_tiny_model
from ..serving.test_other_models import DECODERS


def compute_gradient(model, loss):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([x.flatten() for x in torch.autograd.grad(loss, parameters, materialize_grads=True)])


def build_examples(prefix_length):
    prefix, examples = torch.randint(5, 99, (prefix_length,)).tolist(), []
    for length in (2, 9, 5, 14):
        ids = prefix + torch.randint(5, 99, (length,)).tolist()
        labels = [-100 if 3 < index < len(ids) - 2 else token for index, token in enumerate(ids)]
        examples.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels})
    return examples


@pytest.mark.parametrize("model_type", DECODERS)
def test_packed_rows_a_shared_prefix_and_chunked_logits(model_type, monkeypatch):
    monkeypatch.setattr(packed_rows, "_CPU_LOGITS", 500)
    monkeypatch.setattr(packed_rows, "_ACCELERATOR_LOGITS", 500)
    model = get_peft_model(build_tiny_model(model_type), build_config(target_parameters=[])).eval()
    task = create_task(model, build_tokenizer(), EncodingOptions())
    for prefix_length in (0, 17):
        batch = task.build_batch(build_examples(prefix_length))
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        expected = torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="sum")
        expected_gradient = compute_gradient(model, expected)
        with task.prepare_step(batch):
            loss = task.compute_example_losses(model, batch).sum()
            assert compute_error(compute_gradient(model, loss), expected_gradient) < 1e-3
        assert loss.item() == pytest.approx(expected.item(), rel=1e-5)


def test_a_classifiers_batch_split_by_length(monkeypatch):
    monkeypatch.setattr(batching, "get_pass_cost", lambda _: 0)
    task = create_task(model := build_adapted("roberta"), build_tokenizer(), EncodingOptions())
    batch = task.build_batch([example | {"labels": i % 3} for i, example in enumerate(build_examples(0))])
    assert len(list(batching.split_by_length(batch))) == 4
    expected, loss = 4 * model(**batch).loss, task.compute_example_losses(model, batch).sum()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert compute_error(compute_gradient(model, loss), compute_gradient(model, expected)) < 1e-4


def test_bfloat16_weights_reach_the_same_loss_and_leave_the_base_exact(tmp_path, llama_dir, monkeypatch):
    rows = [{"prompt": f"{index}+1=", "completion": str(index + 1)} for index in range(16)]
    exact = train_adapter(llama_dir, rows, tmp_path / "exact", eval_dataset=rows)
    monkeypatch.setattr(trainer, "_MIN_HIDDEN_SIZE", 0)
    monkeypatch.setattr(trainer, "has_fast_bfloat16", lambda _: True)
    rounded = train_adapter(llama_dir, rows, tmp_path / "rounded", eval_dataset=rows)
    assert 0 < abs(rounded.metrics["eval_loss"] / exact.metrics["eval_loss"] - 1) < 0.01
    assert torch.equal(rounded.model.lm_head.weight, exact.model.lm_head.weight)


@pytest.mark.parametrize("feature", ["router loss", "neftune"])
def test_a_step_equals_that_of_a_plain_trainer(tmp_path, feature):
    base = build_base("mixtral" if feature == "router loss" else "llama")
    if feature == "router loss":
        base.config.output_router_logits, base.router_aux_loss_coef = True, 5.0
    options = {
        "max_steps": 1,
        "warmup_steps": 0,
        "optim": "sgd",
        "learning_rate": 0.1,
        "per_device_train_batch_size": 1,
    }
    options |= {"neftune_noise_alpha": 5.0} if feature == "neftune" else {}
    magnitudes = []
    base.model.layers[0].register_forward_pre_hook(lambda _, inputs: magnitudes.append(inputs[0].abs().max().item()))
    if feature == "neftune":
        base.get_input_embeddings().weight.data.zero_()
        options["per_device_train_batch_size"] = 8
    model = train_adapter(
        base, [{"text": "abcdefg"}] * 8, tmp_path / "actual", tokenizer=build_tokenizer(), r=4, **options
    ).model
    if feature == "neftune":
        assert max(magnitudes) == pytest.approx(5.0 / (8 * 32) ** 0.5, rel=0.01)
        return
    token_ids = [*build_tokenizer()("abcdefg").input_ids, 2]
    expected = get_peft_model(base, build_config(init_weights=True))
    args = build_training_args(tmp_path / "expected", **options)
    Trainer(expected, args, train_dataset=[{"input_ids": token_ids, "labels": token_ids}]).train()
    assert compute_error(get_adapter_vector(model), get_adapter_vector(expected)) < 1e-4


def test_a_float16_checkpoint_is_not_trained_in_float16_without_a_loss_scaler(tmp_path):
    build_base(dtype=torch.float16).save_pretrained(tmp_path / "base")
    build_tokenizer().save_pretrained(tmp_path / "base")
    model = train_adapter(tmp_path / "base", [{"text": "abc"}], tmp_path / "adapter", dtype="auto", max_steps=1).model
    assert torch.float16 not in {parameter.dtype for parameter in model.parameters()}
    assert Predictor.from_pretrained(tmp_path / "adapter", dtype="auto").model.dtype == torch.float16
