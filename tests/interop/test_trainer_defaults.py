"""A Trainer with no chosen optimizer trains LoRA-XS as `create_optimizer` and `disable_base_dropout` would."""

import json

import pytest
import torch
import transformers
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import SoftmaxLoss
from transformers import Trainer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from peft_loraxs import create_optimizer, disable_base_dropout

from ..helpers import (
    DEVICE,
    build_adapted,
    build_base,
    build_config,
    build_token_rows,
    build_tokenizer,
    build_training_args,
    run_python,
    save_base,
    save_sentence_encoder,
)


def get_rates(optimizer, model):
    rates = {x: group.get("initial_lr", group["lr"]) for group in optimizer.param_groups for x in group["params"]}
    return {name: rates[parameter] for name, parameter in model.named_parameters() if parameter.requires_grad}


def select_rates(rates, part):
    return {rate for name, rate in rates.items() if part in name}


def build_classifier(directory, **options):
    torch.manual_seed(0)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(directory, hidden_dropout_prob=0.3)
    return get_peft_model(base.to(DEVICE), build_config("roberta", init_weights=True, **options))


@pytest.fixture(scope="module")
def bert_directory(tmp_path_factory):
    return save_base("bert", tmp_path_factory.mktemp("bert"))


@pytest.mark.parametrize("learning_rate", [5e-5, 1e-3])
def test_a_lora_script_gives_the_result_of_the_two_explicit_calls(tmp_path, bert_directory, learning_rate, caplog):
    rows = [row | {"labels": index % 2} for index, row in enumerate(build_token_rows())]
    settings = {"weight_decay": 0.1, "warmup_steps": 2, "lr_scheduler_type": "cosine", "max_grad_norm": 0.1}
    args = build_training_args(tmp_path, learning_rate=learning_rate, **settings)
    actual = Trainer(build_classifier(bert_directory), args, train_dataset=rows)
    actual.train()
    expected = Trainer(build_classifier(bert_directory), args, train_dataset=rows)
    disable_base_dropout(expected.model)
    expected.optimizer = create_optimizer(expected.model, weight_decay=0.1)
    expected.train()
    torch.testing.assert_close(*({k: x.cpu() for k, x in t.model.named_parameters()} for t in (actual, expected)))
    assert caplog.text.count("configure_trainer=False") == 1


@pytest.mark.parametrize("learning_rate", [0.0, 2e-3])
def test_a_rate_outside_loras_range_is_used_as_given(tmp_path, bert_directory, learning_rate):
    trainer = Trainer(build_classifier(bert_directory), build_training_args(tmp_path, learning_rate=learning_rate))
    assert set(get_rates(trainer.create_optimizer(), trainer.model).values()) == {learning_rate}


def test_modules_other_than_a_new_head_keep_the_learning_rate(tmp_path, bert_directory):
    build_classifier(bert_directory).unload().save_pretrained(tmp_path / "classifier")
    for directory, is_new in ((bert_directory, True), (tmp_path / "classifier", False)):
        model = build_classifier(directory, modules_to_save=["word_embeddings"])
        rates = get_rates(Trainer(model, build_training_args(tmp_path, learning_rate=3e-4)).create_optimizer(), model)
        assert select_rates(rates, "word_embeddings") == {3e-4}
        assert (select_rates(rates, "classifier") != {3e-4}) == is_new
        assert min(select_rates(rates, "loraxs_R")) > 3e-3


@pytest.mark.parametrize("case", ["LoRA", "switch", "optim", "optimizer", "class"])
def test_a_choice_of_the_user_is_not_changed(tmp_path, bert_directory, case):
    model = build_classifier(bert_directory, configure_trainer=case != "switch")
    if case == "LoRA":
        model = get_peft_model(model.unload(), LoraConfig(target_modules="all-linear"))
    args = build_training_args(tmp_path, learning_rate=3e-4, **{"optim": "adamw_torch"} if case == "optim" else {})
    arguments = {
        "optimizer": {"optimizers": (torch.optim.AdamW(model.parameters(), lr=3e-4), None)},
        "class": {"optimizer_cls_and_kwargs": (torch.optim.AdamW, {"lr": 3e-4})},
    }
    optimizer = Trainer(model, args, **arguments.get(case, {})).create_optimizer()
    assert type(optimizer) is torch.optim.AdamW
    assert set(get_rates(optimizer, model).values()) == {3e-4}
    assert 0.3 in {module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)}


def test_the_switch_is_not_saved_and_can_be_set_on_a_loaded_adapter(tmp_path):
    build_adapted(configure_trainer=False).save_pretrained(tmp_path)
    assert "configure_trainer" not in json.loads((tmp_path / "adapter_config.json").read_text())
    model = PeftModel.from_pretrained(build_base(), tmp_path, is_trainable=True)
    assert type(Trainer(model, build_training_args(tmp_path)).create_optimizer()) is not torch.optim.AdamW
    model.peft_config["default"].configure_trainer = False
    assert type(Trainer(model, build_training_args(tmp_path)).create_optimizer()) is torch.optim.AdamW


def test_a_schedules_minimum_rate_keeps_its_ratio(tmp_path):
    schedule = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 1e-5}}
    args = build_training_args(tmp_path, learning_rate=1e-4, **schedule)
    trainer = Trainer(build_adapted(), args, train_dataset=build_token_rows())
    trainer.train()
    (group,) = trainer.optimizer.param_groups
    assert group["lr"] == pytest.approx(group["initial_lr"] / 10)


def test_a_checkpoint_of_adamw_names_the_switch_and_resumes_with_it(tmp_path):
    def train_model(configure_trainer, checkpoint=None):
        model = build_adapted(configure_trainer=configure_trainer, modules_to_save=["model.norm"])
        args = build_training_args(tmp_path, save_strategy="steps", save_steps=3)
        return Trainer(model, args, train_dataset=build_token_rows()).train(checkpoint).global_step

    train_model(False)
    with pytest.raises(ValueError, match="configure_trainer=False"):
        train_model(True, str(tmp_path / "checkpoint-3"))
    assert train_model(False, str(tmp_path / "checkpoint-3")) == 6


def test_a_preference_trainer_gets_a_quarter_of_the_rate(tmp_path):
    derived = create_optimizer(build_adapted()).param_groups[0]["lr"]
    data = Dataset.from_list([{"prompt": "a", "completion": "b", "chosen": "b", "rejected": "c"}])
    for trainer_class, config_class, factor in ((SFTTrainer, SFTConfig, 1), (DPOTrainer, DPOConfig, 0.25)):
        args = config_class(tmp_path, bf16=False)
        trainer = trainer_class(
            build_base(), args=args, train_dataset=data, processing_class=build_tokenizer(), peft_config=build_config()
        )
        assert trainer.create_optimizer().param_groups[0]["lr"] == pytest.approx(factor * derived)


@pytest.mark.parametrize("mapping", [{}, {"classifier": 1e-2}], ids=str)
def test_a_loss_of_sentence_transformers_trains_its_own_parameters(tmp_path, mapping):
    model = SentenceTransformer(str(save_sentence_encoder(tmp_path / "encoder")), device=DEVICE)
    model.add_adapter(build_config("bert", init_weights=True))
    loss = SoftmaxLoss(model, 32, num_labels=2)
    before = loss.classifier.weight.detach().clone()
    args = SentenceTransformerTrainingArguments(
        tmp_path, max_steps=2, save_strategy="no", learning_rate=1e-4, learning_rate_mapping=mapping
    )
    data = Dataset.from_dict({"first": ["a", "b"], "second": ["c", "d"], "label": [0, 1]})
    trainer = SentenceTransformerTrainer(model, args, data, loss=loss)
    trainer.train()
    rates = get_rates(trainer.optimizer, loss)
    assert select_rates(rates, "classifier") == {mapping.get("classifier", 1e-4)}
    assert (select_rates(rates, "loraxs_R") == {1e-4}) == bool(mapping)
    assert not torch.equal(loss.classifier.weight.cpu(), before.cpu())


def test_the_import_does_not_import_trainer_and_a_later_one_is_patched(tmp_path):
    """The other tests import Trainer first."""
    program = f"""
import sys, peft, peft_loraxs, torch
assert "transformers.trainer" not in sys.modules
from transformers import Trainer, TrainingArguments
model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(9, 9)), peft_loraxs.LoraXSConfig(r=2))
print(type(Trainer(model, TrainingArguments({str(tmp_path)!r})).create_optimizer()).__name__)
"""
    assert run_python("-c", program).splitlines()[-1] == "LoraXSOptimizer"
