import pytest
import torch
from peft import get_peft_model
from torch import nn

from peft_loraxs import get_adapter_vector, set_adapter_vector

from ..helpers import (
    DEVICE,
    Reference,
    build_adapted,
    build_base,
    build_config,
    build_inputs,
    build_reference_twin,
    compute_error,
    compute_output,
    get_layers,
)

LIMITS = {torch.float64: 1e-6, torch.float32: 2e-4, torch.bfloat16: 0.06, torch.float16: 0.01}


def compute_logits(model, kind, dtype=torch.float32):
    result = model(**build_inputs(kind, dtype=dtype))
    return getattr(result, "logits", result)


def get_gradients(model):
    return torch.cat([p.grad.flatten() for name, p in model.named_parameters() if ".R" in name or "loraxs_R" in name])


@pytest.mark.parametrize("dtype", LIMITS, ids=str)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "roberta", "t5", "vit", "mlp"])
def test_forward_gradients_and_merge_match_the_reference(kind, dtype):
    model = build_adapted(kind, dtype, lora_alpha=2)
    twin = build_reference_twin(build_base(kind, dtype), model, scaling=0.5)
    ours, theirs = compute_logits(model, kind, dtype), compute_logits(twin, kind, torch.float64)
    weights = torch.randn_like(theirs)
    for result in (ours, theirs):
        (result * weights).sum().backward()
    limit = 1e-12 if (kind, dtype) == ("mlp", torch.float64) else LIMITS[dtype]  # the others use float32 inside
    assert ours.dtype == dtype
    assert compute_error(ours, theirs) < limit
    assert compute_error(get_gradients(model), get_gradients(twin)) < 4 * limit
    assert compute_error(compute_output(model.merge_and_unload(), kind, dtype=dtype), theirs) < limit
    assert compute_error(compute_output(build_base(kind, dtype), kind, dtype=dtype), theirs) > 1.5 * limit


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_twin_training_run_agrees_step_by_step(kind):
    model = build_adapted(kind, init_weights=True)
    losses = []
    for contender in (model, build_reference_twin(build_base(kind), model)):
        optimizer = torch.optim.AdamW([p for p in contender.parameters() if p.requires_grad], lr=0.02)
        losses.append([])
        for _ in range(15):
            loss = contender(**build_inputs(), labels=build_inputs()["input_ids"]).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses[-1].append(loss.item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert losses[0][-1] < 0.95 * losses[0][0]


def test_first_and_second_derivatives_are_right():
    layer = get_layers(build_adapted("mlp", torch.float64, lora_alpha=3))["0"]
    x = torch.randn(2, 3, 12, dtype=torch.float64, device=DEVICE, requires_grad=True)

    def call(x, matrix):
        return torch.func.functional_call(layer, {"loraxs_R.default.weight": matrix}, x)

    arguments = (x, layer.get_R().requires_grad_())
    assert torch.autograd.gradcheck(call, arguments)
    assert torch.autograd.gradgradcheck(call, arguments)
    per_row = torch.vmap(torch.func.grad(lambda row: layer(row).sum()))(x.detach())
    torch.testing.assert_close(per_row, torch.autograd.grad(layer(x).sum(), x)[0])


@pytest.mark.parametrize("shape", [(12,), (0, 12), (2, 0, 12), (2, 3, 4, 12)])
def test_any_leading_shape(shape):
    model = build_adapted("mlp")
    x = torch.randn(shape, device=DEVICE)
    expected = Reference(build_base("mlp").double()[0], get_layers(model)["0"].get_R(), 1.0)(x.double())
    torch.testing.assert_close(get_layers(model)["0"](x), expected.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("owner", ["base_layer", "loraxs_R.default"])
def test_hooks_run_and_change_no_result(owner):
    model, seen = build_adapted(), []
    expected = compute_output(model)
    layer = next(iter(get_layers(model).values()))
    layer.get_submodule(owner).register_forward_hook(lambda _, __, y: seen.append((y, y.clone())))
    assert compute_error(compute_output(model), expected) < 1e-5
    assert len(seen) == 1
    assert torch.equal(*seen[0])


def test_a_trainable_base_weight_and_bias_get_their_gradients():
    layer = get_layers(build_adapted("mlp"))["0"]
    layer.base_layer.requires_grad_()
    x = torch.randn(5, 12, device=DEVICE)
    layer(x).sum().backward()
    torch.testing.assert_close(layer.base_layer.weight.grad, x.sum(0).expand(20, 12))
    assert layer.base_layer.bias.grad.tolist() == [5] * 20


def test_dropout_acts_on_the_adapters_input_only_in_training():
    layer = get_layers(build_adapted("mlp", lora_dropout=0.5))["0"]
    x = torch.randn(5, 12, device=DEVICE)
    assert compute_error(layer(x), layer.base_layer(x) + x @ layer.get_delta_weight().T) < 1e-5
    torch.manual_seed(1)
    expected = layer.base_layer(x) + nn.functional.dropout(x, 0.5) @ layer.get_delta_weight().T
    torch.manual_seed(1)
    assert compute_error(layer.train()(x), expected) < 1e-5


@pytest.mark.parametrize("mode", ["checkpointing", "reentrant", "autocast", "compile", "after inference"])
def test_training_modes_give_the_same_gradients(mode):
    def run(model):
        compute_logits(model.train(), "llama").float().square().mean().backward()
        return get_gradients(model)

    model, twin = build_adapted(), build_adapted()
    set_adapter_vector(twin, get_adapter_vector(model))
    if mode in ("checkpointing", "reentrant"):
        model.activation_checkpointing_enable({"use_reentrant": mode == "reentrant"})
    elif mode == "compile":
        model.compile(fullgraph=True, backend="aot_eager")
    with torch.autocast(DEVICE, torch.bfloat16, enabled=mode in ("autocast", "after inference")):
        if mode == "after inference":
            with torch.inference_mode():
                compute_output(model)
        ours = run(model)
    assert ours.dtype == torch.float32
    assert compute_error(ours, run(twin)) < (0.1 if mode in ("autocast", "after inference") else 1e-4)


def test_only_the_projection_is_kept_for_backward():
    layer, retained = get_layers(build_adapted("mlp"))["0"], []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: retained.append(tensor.shape), lambda _: None):
        layer(torch.randn(999, 12, device=DEVICE, requires_grad=True))
    assert [shape for shape in retained if 999 in shape] == [(999, 4)]


def test_torchs_fused_encoder_does_not_skip_the_adapter():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=True), 2)
    model, x = get_peft_model(encoder, build_config("mlp")), torch.randn(2, 5, 16)
    assert set(get_layers(model)) == {f"layers.{i}.linear{j}" for i in (0, 1) for j in (1, 2)}
    with torch.no_grad():
        assert compute_error(model.eval()(x), model.train()(x)) < 1e-5


def test_unloading_leaves_no_trace():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), 2)

    def get_attributes():
        return [{k: v for k, v in vars(m).items() if k != "_modules"}.__repr__() for m in encoder.modules()]

    before = get_attributes()
    get_peft_model(encoder.requires_grad_(False), build_config("mlp")).unload().requires_grad_()
    assert get_attributes() == before


CHANGES = {
    "R.data": lambda model: [layer.adapters["default"].weight.data.mul_(-1) for layer in get_layers(model).values()],
    "scale": lambda model: [layer.set_scale("default", 0.1) for layer in get_layers(model).values()],
    "dtype": lambda model: model.double(),
    "vector": lambda model: set_adapter_vector(model, torch.randn_like(get_adapter_vector(model))),
}


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("change", CHANGES)
def test_generation_follows_every_change(change, kind):
    model = build_adapted(kind)
    for _ in range(2):
        matches = model.generate(**build_inputs(), max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
        expected = model(matches.sequences[:, :-1]).logits[:, -2:]
        assert matches.logits[1].dtype == torch.float32
        assert compute_error(torch.stack(matches.logits, 1), expected) < 1e-5
        CHANGES[change](model)
