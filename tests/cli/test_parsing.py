"""Flags and config files become the keywords of the Python API, and its messages name flags."""

import pytest
from transformers import TrainingArguments

from peft_loraxs.cli.parsing import format_flags, parse_flags
from peft_loraxs.serving.admission import ServeOptions
from peft_loraxs.training import TrainOptions


def parse_train_flags(*arguments):
    options = parse_flags("train", ["--dataset", "007", *arguments], TrainOptions, TrainingArguments)
    assert options.pop("dataset") == "007"
    return options


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--learning_rate", "1e-3", "--max_steps=-1"], {"learning_rate": 0.001, "max_steps": -1}),
        (["--base_dropout", "--chat", "No", "--r", "null"], {"base_dropout": True, "chat": False}),
        (["--target_modules", "[q_proj,0]"], {"target_modules": ["q_proj", "0"]}),
        (["--target_modules", "[qv]_proj"], {"target_modules": "[qv]_proj"}),
        (["--modules_to_save", "[a,", "b]"], {"modules_to_save": ["a", "b"]}),
        (["--modules_to_save", "lm_head"], {"modules_to_save": ["lm_head"]}),
        (["--lr_scheduler_kwargs", '{"min_lr": 0.1}'], {"lr_scheduler_kwargs": {"min_lr": 0.1}}),
        (
            ["--save_strategy", "no", "--resume_from_checkpoint"],
            {"save_strategy": "no", "resume_from_checkpoint": "true"},
        ),
    ],
)
def test_values_get_the_types_of_their_keywords(arguments, expected):
    assert parse_train_flags(*arguments) == expected


def test_a_config_holds_the_same_values_and_a_flag_overrides_it(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("save_strategy: no\nlearning_rate: 1e-3\nr: 4\nchat: yes\nteacher:\ntarget_modules: [a]\nseed: 1\n")
    expected = {"save_strategy": "no", "learning_rate": 0.001, "r": 8, "chat": True, "target_modules": ["a"], "seed": 1}
    assert parse_train_flags("--r", "8", "--config", str(path)) == expected


@pytest.mark.parametrize("arguments", [["--r", "1.5"], ["--pooling", "max"], ["--chat", "maybe"], ["--rank", "1"]])
def test_an_invalid_flag_is_named(arguments, capsys):
    with pytest.raises(SystemExit):
        parse_train_flags(*arguments)
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]


def test_serve_passes_unknown_flags_on():
    arguments, others = ["--bank", "b", "--max-model-len", "9", "--allowed_hosts", "x", "y", "--api-key", "k"], []
    assert parse_flags("serve", arguments, ServeOptions, other_arguments=others) == {
        "adapter": "b",
        "allowed_hosts": ["x", "y"],
        "api_key": "k",
    }
    assert others == ["--max-model-len", "9"]


def test_keywords_in_a_message_are_shown_as_flags():
    message = "Pass `max_length=64`, `overwrite=True`, `pooling='mean'` or `label_column=`, and a `label`."
    assert (
        format_flags(message) == "Pass --max_length 64, --overwrite, --pooling mean or --label_column, and a `label`."
    )
