import copy

import numpy as np
import pytest
import torch
import transformers
from peft import get_peft_model

from peft_loraxs import LoraXSConfig, create_optimizer, get_adapter_vector
from peft_loraxs.optim import steps

from ..helpers import TEXT, build_adapted, build_inputs, compute_deltas, compute_error, get_layers


def run_plain_soap(grads, beta1, beta2):
    """One matrix at a time, in NumPy."""
    size = len(grads[0])
    mean, variance, left, right, p, q = np.zeros((6, size, size))

    def compute_axes(covariance):
        return np.linalg.eigh(covariance / covariance.diagonal().max() + np.diag(np.linspace(1e-5, 2e-5, size)))[1]

    for step, grad in enumerate(grads, 1):
        mean = beta1 * mean + (1 - beta1) * grad
        left, right = beta2 * left + grad @ grad.T, beta2 * right + grad.T @ grad
        if step in (1, 2, 4, 8) or step % 10 == 0:
            variance = (compute_axes(left).T @ p) ** 2 @ variance @ (q.T @ compute_axes(right)) ** 2
            p, q = compute_axes(left), compute_axes(right)
        variance = beta2 * variance + (1 - beta2) * (p.T @ grad @ q) ** 2
        spread = variance / (1 - beta2**step)
        yield p @ (p.T @ mean @ q / (1 - beta1**step) / (spread**0.5 + 1e-3 * spread.mean() ** 0.5)) @ q.T


def test_the_batch_matches_one_matrix_at_a_time():
    grads, moments = torch.randn(25, 3, 5, 5, dtype=torch.float64), torch.zeros(steps.MOMENTS, 3, 5, 5).double()
    ours = torch.stack([steps.compute_direction(g, moments, [t] * 3, (0.9, 0.99)) for t, g in enumerate(grads, 1)])
    for index in range(3):
        expected = torch.tensor(np.array(list(run_plain_soap(grads[:, index].numpy(), 0.9, 0.99))))
        assert compute_error(ours[:, index], expected) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_small_steps_of_a_16_bit_head_add_up_and_survive_a_resume(dtype):
    model = build_adapted("roberta", dtype)
    bias = model.classifier.out_proj.bias
    bias.data.fill_(1)
    optimizer = create_optimizer(model, head_lr=1e-4)
    for step in range(200):
        bias.grad = torch.full_like(bias, 1e-5)  # its square underflows in float16
        optimizer.step()
        if step % 2:
            state, optimizer = copy.deepcopy(optimizer.state_dict()), create_optimizer(model, head_lr=1e-4)
            optimizer.load_state_dict(state)
    assert bias.tolist() == pytest.approx([0.98] * 3, abs=2e-3)


def test_a_classifiers_rate_follows_the_size_of_its_input():
    rates = []
    for scale in (1.0, 4.0):
        body = transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**TEXT, num_labels=9))
        body.model.norm.weight.data *= scale
        model = get_peft_model(body, LoraXSConfig(task_type="SEQ_CLS")).train()
        rates.append(create_optimizer(model).param_groups[1]["lr"])
        assert all(module.training for module in model.modules())
    # After an RMS norm, the mean absolute value is about 0.8.
    assert rates == pytest.approx([0.3 * 3 / (0.8 * 32), 0.3 * 3 / (0.8 * 32 * 4)], rel=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_float32_head_on_a_16_bit_body_gets_its_rate(dtype):
    model = build_adapted("roberta", dtype, init_weights=True)
    model.classifier.float()
    expected = [group["lr"] for group in create_optimizer(build_adapted("roberta", init_weights=True)).param_groups]
    assert [group["lr"] for group in create_optimizer(model).param_groups] == pytest.approx(expected, rel=0.02)


def train(model, optimizer, steps, kind="llama"):
    labels = torch.arange(3, device=model.device) if kind == "roberta" else build_inputs()["input_ids"]
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(**build_inputs(), labels=labels).loss
        loss.backward()
        optimizer.step()
    return loss.item()


def test_the_derived_rate_makes_alpha_irrelevant():
    models = [build_adapted(init_weights=True, lora_alpha=alpha) for alpha in (4, 64)]
    losses = [train(model, create_optimizer(model), 10) for model in models]
    assert compute_error(compute_deltas(models[0]), compute_deltas(models[1])) < 0.02
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize("multiple", [None, 3])
def test_each_layer_steps_at_the_documented_rate_of_its_own_spectrum(multiple):
    model = build_adapted(init_weights=True, lora_alpha=8, rank_pattern={"up_proj": 7})
    expected = []
    for layer in get_layers(model).values():
        rank = len(layer.get_R())
        sigma = torch.linalg.svdvals(layer.weight)[:rank]
        expected.append(float(0.45 * sigma[-1] / sigma.square().mean().sqrt() / (8 / rank * (rank + 5))))
        layer.adapters["default"].weight.grad = torch.eye(
            rank, device=sigma.device
        )  # its first step is the rate itself
    create_optimizer(model, lr=multiple and multiple * np.exp(np.log(expected).mean())).step()
    steps = [-float(layer.get_R()[0, 0]) / (multiple or 1) for layer in get_layers(model).values()]
    assert steps == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize(("blocks", "share"), [(12, 1), (16, 0.75), (24, 0.5), (40, 0.5)])
def test_the_rate_falls_with_the_number_of_adapted_blocks(blocks, share):
    block = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    rates = []
    for count in (1, blocks):
        stack = torch.nn.ModuleDict({"h2": torch.nn.ModuleList(copy.deepcopy(block) for _ in range(count))})
        rates.append(create_optimizer(get_peft_model(stack, LoraXSConfig(r=2))).param_groups[0]["lr"])
    assert rates[1] == pytest.approx(share * rates[0], rel=1e-4)


def test_a_head_gets_adamw_at_its_own_rate():
    ours, theirs = (build_adapted("roberta", init_weights=True) for _ in range(2))
    train(ours, create_optimizer(ours, lr=0.0, head_lr=0.01), 4, "roberta")
    head = theirs.classifier.modules_to_save["default"]
    train(theirs, torch.optim.AdamW(head.parameters(), 0.01, weight_decay=0), 4, "roberta")
    assert compute_error(ours.classifier.dense.weight, head.dense.weight) < 1e-6
    assert not get_adapter_vector(ours).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_it_trains_layers_of_different_ranks_under_a_scheduler(dtype):
    model = build_adapted(dtype=dtype, init_weights=True, rank_pattern={"q_proj": 1, "up_proj": 9})
    optimizer = create_optimizer(model, weight_decay=0.01)
    first = train(model, optimizer, 1)
    assert train(model, optimizer, 15) < 0.9 * first
    before = get_adapter_vector(model)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 0)
    train(model, optimizer, 1)
    assert torch.equal(get_adapter_vector(model), before)


def test_bad_input():
    with pytest.raises(ValueError, match="is_trainable"):
        create_optimizer(build_adapted(inference_mode=True))
    with pytest.raises(ValueError, match="head_lr"):
        create_optimizer(build_adapted(), head_lr=-1)
