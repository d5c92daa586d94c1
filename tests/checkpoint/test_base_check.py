"""The same model loads in any precision. A sibling needs consent."""

import shutil

import pytest
import torch
import transformers as hf
from peft import AutoPeftModel, AutoPeftModelForSequenceClassification, PeftModel, get_peft_model

from peft_loraxs import AdapterBank, allow_other_base, export_compact

from ..helpers import (
    DEVICE,
    TEXT,
    build_adapted,
    build_base,
    build_config,
    compute_deltas,
    compute_error,
    compute_output,
    load_base,
    save_base,
)


def build_shift(name, share):
    def change(model):
        weight = model.get_parameter(name).data
        weight += share * weight.square().mean().sqrt() * torch.randn_like(weight)
        return model

    return change


SIBLINGS = {
    "an adapted layer": build_shift("model.layers.1.self_attn.q_proj.weight", 0.03),
    "another layer": build_shift("model.layers.0.mlp.up_proj.weight", 0.03),
    "a norm": build_shift("model.norm.weight", 0.02),
    "the embeddings": build_shift("model.embed_tokens.weight", 0.03),
    "the output head": build_shift("lm_head.weight", 0.03),
}
LOADERS = {
    "from_pretrained": lambda model, directory: PeftModel.from_pretrained(model, directory / "exact"),
    "compact": lambda model, directory: PeftModel.from_pretrained(model, directory / "compact"),
    "native": lambda model, directory: model.load_adapter(str(directory / "exact")),
    "existing": lambda model, directory: get_peft_model(model, build_config(target_modules=["q_proj"])).load_adapter(
        directory / "exact", "default"
    ),
    "bank": lambda model, directory: AdapterBank.open(directory / "bank").attach(model),
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    model, directory = build_adapted(target_modules=["q_proj"]), tmp_path_factory.mktemp("saved")
    model.save_pretrained(directory / "exact")
    export_compact(model, directory / "compact")
    AdapterBank.create(directory / "bank", model)
    return directory


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("sibling", SIBLINGS)
def test_a_sibling_needs_an_opt_in(directory, sibling, loader):
    with pytest.raises(ValueError, match="allow_other_base"):
        LOADERS[loader](SIBLINGS[sibling](build_base()), directory)
    with allow_other_base():
        LOADERS[loader](SIBLINGS[sibling](build_base()), directory)


@pytest.mark.parametrize("saved_on", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "roberta", "t5", "vit"])
def test_any_precision_loads_on_any_other(tmp_path, kind, saved_on):
    model = build_adapted(kind, saved_on)
    model.save_pretrained(tmp_path)
    for dtype in (torch.float64, torch.bfloat16, torch.float16):
        assert (
            compute_error(
                compute_deltas(PeftModel.from_pretrained(build_base(kind, dtype), tmp_path)), compute_deltas(model)
            )
            < 0.05
        )


def test_new_tokens_another_head_and_repeated_merging_are_the_same_base(directory):
    grown = build_base()
    grown.resize_token_embeddings(140, mean_resizing=False)
    classifier = hf.LlamaForSequenceClassification(build_base().config)
    classifier.model.load_state_dict(build_base().model.state_dict())
    worn = PeftModel.from_pretrained(build_base(dtype=torch.bfloat16), directory / "exact")
    for _ in range(30):
        worn.merge_adapter()
        worn.unmerge_adapter()
    for model in (grown, classifier, worn):
        model.load_adapter(str(directory / "exact"), "again")
        assert compute_error(compute_deltas(model, "again"), compute_deltas(worn)) < 0.05


def test_an_adapter_saved_again_belongs_to_the_sibling(directory, tmp_path):
    def build_sibling():
        torch.manual_seed(1)
        return SIBLINGS["a norm"](build_base())

    with allow_other_base():
        PeftModel.from_pretrained(build_sibling(), directory / "exact").save_pretrained(tmp_path)
    PeftModel.from_pretrained(build_sibling(), tmp_path)
    with pytest.raises(ValueError, match="allow_other_base"):
        PeftModel.from_pretrained(build_base(), tmp_path)


@pytest.mark.parametrize("task", [None, "SEQ_CLS"])
def test_a_new_classifier_comes_back_with_its_head_and_names(tmp_path, task):
    path, names = save_base("bert", tmp_path / "base"), {0: "spam", 1: "ham", 2: "eggs"}
    model = get_peft_model(
        hf.AutoModelForSequenceClassification.from_pretrained(path, num_labels=3), build_config(task_type=task)
    )
    model.config.id2label = names
    assert model.classifier.weight.requires_grad
    model.save_pretrained(out := str(tmp_path / "adapter"))
    loaded = (AutoPeftModelForSequenceClassification if task else AutoPeftModel).from_pretrained(out)
    piped = hf.pipeline("text-classification", out, tokenizer=path, device="cpu")
    for other in (loaded, piped.model):
        assert compute_error(compute_output(other.to(DEVICE)), compute_output(model.to(DEVICE).eval())) < 1e-5
        assert other.config.id2label == names
    assert loaded.unload().config.num_labels == 2


def test_a_failed_load_leaves_the_class_names(tmp_path):
    build_adapted("roberta", labels=list("abcde")).save_pretrained(tmp_path)
    other = build_base("roberta", seed=1)
    with pytest.raises(ValueError, match="other base weights"):
        PeftModel.from_pretrained(other, tmp_path)
    assert other.num_labels == other.config.num_labels == compute_output(other).shape[1] == 3


def test_stop_tokens_follow_the_adapter(tmp_path):
    build_adapted(stop_token_ids=[7]).save_pretrained(tmp_path)
    model = PeftModel.from_pretrained(build_base(), tmp_path)
    assert model.generation_config.eos_token_id == [2, 7]
    model.add_adapter("plain", build_config())
    model.set_adapter("plain")
    assert model.generation_config.eos_token_id == 2


def test_saving_an_adapted_head_needs_no_base_directory(tmp_path):
    model = get_peft_model(load_base(save_base("llama", tmp_path / "base")), build_config(target_modules=["lm_head"]))
    shutil.rmtree(tmp_path / "base")
    model.save_pretrained(tmp_path / "adapter")
    assert (tmp_path / "adapter" / "adapter_model.safetensors").stat().st_size < 4 * TEXT["vocab_size"] * 32 / 4
