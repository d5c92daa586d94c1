import pytest
import torch

from ..helpers import build_adapted, build_config, build_inputs, compute_error, compute_output

NAMES = ["b", "__base__", "default", "c", "b"]


def add_three_adapters(kind, **options):
    model = build_adapted(kind, **options)
    model.add_adapter("b", build_config(kind, lora_alpha=8, **options))
    model.add_adapter("c", build_config(kind, r=2, target_modules=r".*\.1\..*(proj|dense|\.q|fc1)"))
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def run_single_adapter(model, name, run):
    if name == "__base__":
        with model.disable_adapter():
            return run()
    model.set_adapter(name)
    return run()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"modules_to_save": ["lm_head", "embed_tokens"]}),
        ("gpt2", {}),
        ("opt", {}),
        ("roberta", {}),
        ("t5", {}),
    ],
)
def test_each_row_gets_its_own_adapter(kind, options):
    model = add_three_adapters(kind, **options)
    mixed = compute_output(model, kind, rows=5, adapter_names=NAMES)
    for row, name in enumerate(NAMES):
        assert (
            compute_error(mixed[row], run_single_adapter(model, name, lambda: compute_output(model, kind, rows=5))[row])
            < 1e-4
        )


@pytest.mark.parametrize("kind", ["llama", "t5", "opt"])
@pytest.mark.parametrize(
    "search",
    [{}, {"num_beams": 3, "num_return_sequences": 2}, {"do_sample": True, "top_k": 1, "num_return_sequences": 2}],
    ids=str,
)
def test_generation(kind, search):
    model = add_three_adapters(kind, modules_to_save=["lm_head"] if kind == "llama" else None)
    options = {"input_ids": build_inputs(rows=5)["input_ids"], "min_new_tokens": 4, "max_new_tokens": 4} | search
    mixed = model.generate(**options, adapter_names=NAMES).unflatten(0, (5, -1))
    for row, name in enumerate(NAMES):
        assert torch.equal(
            mixed[row], run_single_adapter(model, name, lambda: model.generate(**options)).unflatten(0, (5, -1))[row]
        )


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["default", "nobody", "default"], "nobody"),
        (["default"], "1 and 3"),
        (["default"] * 6, "6 and 3"),
        ("abc", "a list"),
    ],
)
def test_bad_names_raise_and_leave_no_route(names, message):
    model = build_adapted()
    expected = compute_output(model)
    with pytest.raises((ValueError, TypeError), match=message):
        compute_output(model, adapter_names=names)
    assert torch.equal(compute_output(model), expected)


def test_merged_or_training_models_reject():
    model = build_adapted()
    with pytest.raises(ValueError, match="training mode"):
        compute_output(model.train(), adapter_names=["default"] * 3)
    model.eval().merge_adapter()
    with pytest.raises(ValueError, match="merged"):
        compute_output(model, adapter_names=["__base__"] * 3)


def test_the_products_do_not_grow_with_the_number_of_adapters():
    model = build_adapted()
    for index in range(6):
        model.add_adapter(f"user{index}", build_config())

    def count_products(names):
        with torch.profiler.profile() as profile:
            compute_output(model.eval(), rows=6, adapter_names=names)
        return sum(
            event.count for event in profile.key_averages() if event.key.startswith("aten::") and "mm" in event.key
        )

    assert count_products([f"user{index}" for index in range(6)]) == count_products(["user0"] * 6) > 0


def test_a_compiled_step_with_a_static_cache_serves_any_names_without_recompiling():
    model, graphs = build_adapted(), []
    for name in "bc":
        model.add_adapter(name, build_config())
    options = {"input_ids": build_inputs()["input_ids"], "min_new_tokens": 4, "max_new_tokens": 4}
    batches = [["b", "c", "default"]] * 2 + [["c", "c", "c"], ["__base__", "default", "b"]]
    expected = [model.eval().generate(**options, adapter_names=names).tolist() for names in batches]
    root = model.get_base_model()
    root.forward = torch.compile(root.forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    counts = []
    for names, tokens in zip(batches, expected, strict=True):
        assert model.generate(**options, adapter_names=names, cache_implementation="static").tolist() == tokens
        counts.append(len(graphs))
    assert counts[1] == counts[3] > 0  # transformers sets its cache up during the first call
