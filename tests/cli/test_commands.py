import csv
import json
import math
import subprocess
import sys
from unittest.mock import Mock

import peft
import pytest
import torch
import transformers
import yaml
from peft import PeftModel

from peft_loraxs import AdapterBank, get_adapter_vector

from ..helpers import (
    ROOT,
    build_base,
    build_tokenizer,
    compute_error,
    compute_output,
    load_base,
    save_base,
    write_jsonl,
)
from ..interop.test_lora import authors  # noqa: F401

CHAT = [{"role": "user", "content": "ab"}, {"role": "assistant", "content": "cdcd"}]
TASKS = {
    "text": ("gpt2", [{"text": "abcabcabc"}]),
    "completion": ("llama", [{"prompt": "ab", "completion": "cdcd"}]),
    "messages": ("llama", [{"messages": CHAT}]),
    "seq2seq": ("t5", [{"prompt": "ab", "completion": "cdcd"}]),
    "names": ("bert", [{"text": "aaaa", "label": "yes"}, {"text": "zz", "label": "no"}]),
    "pairs": (
        "llama",
        [{"premise": "a", "hypothesis": "bb", "label": 3}, {"premise": "z", "hypothesis": "y", "label": 7}],
    ),
    "several": ("bert", [{"text": "aaaa", "labels": ["x", "y"]}, {"text": "zz", "labels": ["z"]}]),
    "scores": ("bert", [{"text": "aaaa", "label": 0.5}, {"text": "zz", "label": -1.5}]),
}


def build_flags(tmp_path, task):
    kind, rows = TASKS[task]
    model, data = save_base(kind, tmp_path / "base"), write_jsonl(tmp_path / "data.jsonl", rows * 48)
    return "--model_name_or_path", model, "--dataset", data, "--output_dir", tmp_path / "out"


@pytest.mark.parametrize("task", TASKS)
def test_train_then_evaluate_and_generate(loraxs, tmp_path, task):
    data, out = tmp_path / "data.jsonl", tmp_path / "out"
    loraxs("train", *build_flags(tmp_path, task), "--eval_dataset", data, "--num_train_epochs", 4)
    saved = json.loads((out / "eval_results.json").read_text())
    torch.manual_seed(99)  # whatever the base checkpoint lacks is drawn differently now
    results = json.loads(loraxs("evaluate", "--adapter", out, "--dataset", data, "--compare_with_base"))
    assert results["eval_loss"] == pytest.approx(saved["eval_loss"], rel=1e-3, abs=1e-5)
    guessing = 1.0 if task == "scores" else results.get("base_loss", math.log(2))  # a new head has no base to compare
    assert results["eval_loss"] < 0.9 * guessing
    assert saved.get("eval_accuracy") == (1 if task in ("names", "pairs", "several") else None)
    prompt = {"pairs": ["z", "--text_pair", "y"], "text": ["abc"]}.get(task, ["ab" if "base_loss" in results else "zz"])
    completion = loraxs("generate", "--adapter", out, "--max_new_tokens", 6, "--prompt", *prompt)
    if task in ("names", "pairs"):
        assert json.loads(completion)["label"] == {"names": "no", "pairs": "7"}[task]
    elif task == "several":
        assert json.loads(completion)["labels"] == ["z"]
    elif task == "scores":
        assert json.loads(completion)["score"] < 0
    else:
        assert completion == decode_greedily(out, "user:\nab\nassistant:\n" if task == "messages" else prompt[0]) + "\n"


def decode_greedily(directory, prompt):
    """Token by token, with no cache and none of the command's code."""
    model, words = peft.AutoPeftModelForCausalLM, transformers.AutoTokenizer.from_pretrained(directory)
    is_seq2seq = peft.PeftConfig.from_pretrained(directory).task_type == "SEQ_2_SEQ_LM"
    model = (peft.AutoPeftModelForSeq2SeqLM if is_seq2seq else model).from_pretrained(directory)
    ids, completion = words(prompt).input_ids, []
    while len(completion) < 6 and completion[-1:] != [words.eos_token_id]:
        inputs = (
            {"input_ids": [ids], "decoder_input_ids": [[0, *completion]]}
            if is_seq2seq
            else {"input_ids": [ids + completion]}
        )
        completion.append(int(model(**{key: torch.tensor(x) for key, x in inputs.items()}).logits[0, -1].argmax()))
    assert len(completion) > 1
    return words.decode(completion, skip_special_tokens=True)


def test_inspect_and_export(loraxs, tmp_path):
    out, base = tmp_path / "out", tmp_path / "base"
    loraxs(
        "train", *build_flags(tmp_path, "completion"), "--max_steps", 3, "--r", 4, "--target_modules", "[q_proj,v_proj]"
    )
    printed = loraxs("inspect", "--adapter", out, "--model_name_or_path", base, "--plot", tmp_path / "plot.png")
    model = PeftModel.from_pretrained(load_base(base), out)
    layer = model.model.model.layers[1].self_attn.v_proj
    strength = layer.get_delta_weight().norm() / torch.linalg.svdvals(layer.weight)[:4].norm()
    assert f"model.layers.1.self_attn.v_proj     4  {strength:8.4f}  anchored  0.00" in printed
    assert "4 layers of rank [4], 64 values" in printed
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    for form in ("lora", "merged"):
        loraxs("export", "--adapter", out, "--format", form, "--output_dir", tmp_path / form)
        assert compute_error(compute_output(load_base(tmp_path / form)), compute_output(model)) < 1e-5
    with pytest.raises(SystemExit, match="not empty"):
        loraxs("export", "--adapter", out, "--output_dir", base)


def test_import(loraxs, tmp_path, authors):  # noqa: F811
    base = save_base("roberta", tmp_path / "base")
    loraxs("import", "--adapter", authors[0], "--model_name_or_path", base, "--output_dir", tmp_path / "out")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    assert compute_error(compute_output(model.to(authors[1].device)), compute_output(authors[1])) < 1e-5


@pytest.mark.parametrize("flag_first", [False, True])
def test_a_flag_beats_the_config_and_the_result_is_saved(loraxs, tmp_path, flag_first):
    (tmp_path / "c.yaml").write_text("r: 2\nmax_steps: 1\nlearning_rate: 1e-3\n")
    order = ("--r", 3, "--config", tmp_path / "c.yaml") if flag_first else ("--config", tmp_path / "c.yaml", "--r=3")
    loraxs("train", *order, *build_flags(tmp_path, "text"))
    resolved = yaml.safe_load((tmp_path / "out" / "loraxs_config.yaml").read_text())
    assert (resolved["r"], resolved["max_steps"], resolved["learning_rate"]) == (3, 1, 1e-3)
    loraxs("train", "--config", tmp_path / "out" / "loraxs_config.yaml", "--output_dir", tmp_path / "again")
    assert len({(tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("out", "again")}) == 1


def test_an_earlier_run_is_kept_resumed_or_replaced_as_asked(loraxs, tmp_path):
    arguments, out = ("train", *build_flags(tmp_path, "text"), "--max_steps", 2), tmp_path / "out"
    loraxs(*arguments, "--eval_dataset", tmp_path / "data.jsonl")
    with pytest.raises(SystemExit, match="not empty"):
        loraxs(*arguments)
    loraxs(*arguments, "--max_steps", 4, "--resume_from_checkpoint", "true")
    assert sorted(path.name for path in out.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]
    with pytest.raises(SystemExit, match="r must be"):
        loraxs(*arguments, "--overwrite_output_dir", "--r", 0)
    assert (out / "checkpoint-4").exists()
    loraxs(*arguments, "--overwrite_output_dir")
    assert not (out / "checkpoint-4").exists()
    assert not (out / "eval_results.json").exists()


@pytest.mark.parametrize("recipe", ["quickstart", "glue", "maths", "commonsense"])
def test_each_recipe_runs_on_a_tiny_model(loraxs, tmp_path, monkeypatch, recipe):
    monkeypatch.chdir(ROOT)
    columns = {"glue": ("sentence", "label"), "maths": ("query", "response"), "commonsense": ("instruction", "output")}
    model = save_base("bert" if recipe == "glue" else "llama", tmp_path / "base")
    arguments = ["--model_name_or_path", model, "--output_dir", tmp_path / "out", "--max_steps", 2, "--max_length", 200]
    if recipe in columns:
        data = write_jsonl(
            tmp_path / "d.jsonl", [dict(zip(columns[recipe], pair, strict=True)) for pair in ("a0", "b1")]
        )
        arguments += ["--dataset", data, "--eval_dataset", data]
    loraxs("train", "--config", f"configs/{recipe}.yaml", *arguments)
    settings = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert settings["r"] == {"maths": 128, "glue": 16}.get(recipe, 32)
    assert json.loads((tmp_path / "out" / "eval_results.json").read_text())["eval_loss"] > 0


def test_bad_input_gets_a_message_and_no_traceback(loraxs, tmp_path, capsys):
    arguments = build_flags(tmp_path, "names")
    (tmp_path / "c.yaml").write_text("learning_rat: 1\n")
    with pytest.raises(SystemExit):
        loraxs("train", *arguments, "--config", tmp_path / "c.yaml")
    assert "learning_rat" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="e.jsonl, line 1, has the label 'maybe'"):
        loraxs(
            "train", *arguments, "--eval_dataset", write_jsonl(tmp_path / "e.jsonl", [{"text": "a", "label": "maybe"}])
        )
    with pytest.raises(SystemExit, match="is an encoder"):
        loraxs("train", *arguments, "--dataset", write_jsonl(tmp_path / "t.jsonl", [{"text": "a"}]))
    command = [sys.executable, "-m", "peft_loraxs.cli", "train", *arguments, "--dataset", "absent.csv"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith("loraxs: absent.csv does not exist.\n")
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--resume_from_checkpoint", "false"], "not empty"),
        (["--resume_from_checkpoint", "--seed", 1], "other seed"),
        (["--resume_from_checkpoint", "--max_train_samples", 50], "other data"),
        (["--overwrite_output_dir", "--learning_rate", 1e30, "--save_steps", 1], "diverged"),
        (["--overwrite_output_dir", "--lr_scheduler_type", "cosine_with_min_lr"], "min_lr"),
        (["--overwrite_output_dir", "--adam_beta1", 0.5], "no effect"),
    ],
    ids=range(6),
)
def test_a_run_that_fails_leaves_the_directory_as_it_was(loraxs, tmp_path, extra, message):
    arguments = "train", *build_flags(tmp_path, "names"), "--max_steps", 3
    loraxs(*arguments)
    before = read_files(tmp_path / "out")
    with pytest.raises(SystemExit, match=message):
        loraxs(*arguments, *extra)
    assert read_files(tmp_path / "out") == before
    with pytest.raises(SystemExit, match="diverged"):
        loraxs(*arguments, "--output_dir", tmp_path / "new", "--learning_rate", 1e30)
    assert not (tmp_path / "new").exists()


def test_overwriting_spares_the_users_files_and_a_killed_overwrite_resumes(loraxs, tmp_path, monkeypatch):
    arguments, out = ("train", *build_flags(tmp_path, "names"), "--overwrite_output_dir"), tmp_path / "out"
    loraxs(*arguments, "--max_steps", 3)
    (out / "checkpoint-77").mkdir()
    mine = {out / name: b"mine" for name in ("README.md", "notes.txt", "checkpoint-77/notes")}
    for path, content in mine.items():
        path.write_bytes(content)
    before, second = read_files(out), (*arguments, "--max_steps", 4, "--save_steps", 2, "--r", 4)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="interrupted"):
        patch.setattr("peft_loraxs.training.single._save_adapter", Mock(side_effect=KeyboardInterrupt))
        loraxs(*second)
    assert before.items() <= read_files(out).items()
    loraxs(*second, "--resume_from_checkpoint", "--max_steps", 6)
    assert mine.items() <= read_files(out).items()
    assert json.loads((out / "adapter_config.json").read_text())["r"] == 4
    assert sorted(path.name for path in out.iterdir() if path.is_dir()) == [f"checkpoint-{n}" for n in (4, 6, 77)]


def test_going_on_from_an_adapter_with_a_new_class(loraxs, tmp_path):
    loraxs("train", *build_flags(tmp_path, "names"), "--max_steps", 40)
    data = write_jsonl(tmp_path / "more.jsonl", [{"text": "mmm", "label": "maybe"}, {"text": "zz", "label": "No"}])
    loraxs("train", "--adapter", tmp_path / "out", "--dataset", data, "--output_dir", tmp_path / "on", "--max_steps", 1)
    model = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "on")
    assert model.config.id2label == {0: "no", 1: "yes", 2: "maybe"}
    assert json.loads(loraxs("predict", "--adapter", tmp_path / "on", "--prompt", "aaaa"))["label"] == "yes"


@pytest.mark.parametrize(
    ("names", "is_retained"), [(["c", "A", "b"], True), (["x", "y", "z"], False), (["a", "b"], False)]
)
def test_a_base_that_is_a_classifier(loraxs, tmp_path, names, is_retained):
    model = build_base("roberta")
    model.config.id2label = dict(enumerate("cab"))
    model.save_pretrained(tmp_path / "base")
    build_tokenizer().save_pretrained(tmp_path / "base")
    data = write_jsonl(tmp_path / "data.jsonl", [{"text": name, "label": name} for name in names])
    still = "--max_steps", 1, "--learning_rate", 0, "--head_learning_rate", 0
    loraxs(
        "train", "--model_name_or_path", tmp_path / "base", "--dataset", data, "--output_dir", tmp_path / "out", *still
    )
    tuned = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "out").to(model.device)
    assert list(tuned.config.id2label.values()) == (list("cab") if is_retained else names)
    assert torch.allclose(compute_output(tuned), compute_output(model) if is_retained else torch.tensor(0.0), atol=1e-5)


@pytest.mark.parametrize("task", ["names", "completion"])
def test_answering_a_file_keeps_its_rows_and_columns(loraxs, tmp_path, task):
    loraxs("train", *build_flags(tmp_path, task), "--max_steps", 20)
    texts = ["aaaa", "=SUM(A1)", "zz", "a much longer one", "-5"]
    (tmp_path / "in.csv").write_text("Id;Text;Answer\n" + "".join(f"00{i};{text};x\n" for i, text in enumerate(texts)))
    actual = "generate", "--adapter", tmp_path / "out", "--max_new_tokens", 4
    loraxs(*actual, "--dataset", tmp_path / "in.csv", "--output_file", tmp_path / "out.csv", "--batch_size", 2)
    rows = list(csv.DictReader((tmp_path / "out.csv").open(newline="")))
    safe = [text.replace("=", "'=") for text in texts]
    assert [(row["Id"], row["Text"], row["Answer"]) for row in rows] == [(f"00{i}", x, "x") for i, x in enumerate(safe)]
    for row, text in zip(rows, texts, strict=True):
        alone = loraxs(*actual, f"--prompt={text}")[:-1]
        if task == "names":
            assert row["predicted_label"] == json.loads(alone)["label"]
            assert float(row["probability"]) == pytest.approx(json.loads(alone)["probability"], abs=1e-4)
        else:
            assert row["model_answer"].removeprefix("'") == alone
    with pytest.raises(SystemExit, match="exists"):
        loraxs(*actual, "--dataset", tmp_path / "in.csv", "--output_file", tmp_path / "in.csv")


@pytest.mark.parametrize(("task", "budget"), [("names", 9_000), ("completion", 7_000), ("completion", 20_000)])
def test_a_budget_is_met_and_mostly_used(loraxs, tmp_path, task, budget):
    loraxs("train", *build_flags(tmp_path, task), "--max_steps", 2, "--max_bytes", budget)
    assert 0.6 * budget < sum(path.stat().st_size for path in (tmp_path / "out").glob("adapter_*")) <= budget
    with pytest.raises(SystemExit, match="too small"):
        loraxs("train", *build_flags(tmp_path, task), "--overwrite_output_dir", "--max_bytes", 2000)


@pytest.mark.parametrize("into_bank", [False, True])
def test_the_bases_dropout_is_off_unless_asked_for(loraxs, tmp_path, into_bank):
    rows = [{"text": "abcabcabc", "user": "ann"}] * 8  # all alike, so that only dropout can depend on the seed
    run = "train", "--model_name_or_path", save_base("gpt2", tmp_path / "base"), "--max_steps", 3
    run += "--dataset", write_jsonl(tmp_path / "data.jsonl", rows)

    def train_with_seed(seed, *extra):
        out = tmp_path / f"{seed}-{len(extra)}"
        index = ("--bank", out, "--adapter_column", "user") if into_bank else ("--output_dir", out)
        loraxs(*run, *index, "--seed", seed, *extra)
        if into_bank:
            return AdapterBank.open(out)["ann"]
        return get_adapter_vector(PeftModel.from_pretrained(build_base("gpt2"), out))

    assert (
        compute_error(train_with_seed(1), train_with_seed(2))
        < 1e-3
        < 0.1
        < compute_error(train_with_seed(1, "--base_dropout", "true"), train_with_seed(3))
    )


def test_a_compact_export_reports_its_loss(loraxs, tmp_path):
    loraxs("train", *build_flags(tmp_path, "completion"), "--max_steps", 20)
    data, small = ("--dataset", tmp_path / "data.jsonl"), tmp_path / "small"
    printed = loraxs(
        "export", "--adapter", tmp_path / "out", "--format", "compact", "--bits", 2, "--output_dir", small, *data
    )
    report = json.loads(printed.splitlines()[0])
    for key, directory in (("exact_loss", tmp_path / "out"), ("compact_loss", small)):
        assert report[key] == pytest.approx(json.loads(loraxs("evaluate", "--adapter", directory, *data))["eval_loss"])
    assert report["exact_loss"] != report["compact_loss"]


@pytest.mark.parametrize("task", ["names", "completion"])
def test_a_lora_is_distilled_from_inputs_alone(loraxs, tmp_path, task):
    is_classifier, path = task == "names", save_base(TASKS[task][0], tmp_path / "base")
    loader = transformers.AutoModelForSequenceClassification if is_classifier else transformers.AutoModelForCausalLM
    body = loader.from_pretrained(path, **{"num_labels": 3} if is_classifier else {})
    body.save_pretrained(path)  # with a pooler
    lora = peft.LoraConfig(r=2, init_lora_weights=False, task_type="SEQ_CLS" if is_classifier else "CAUSAL_LM")
    teacher = peft.get_peft_model(body, lora).eval()
    teacher.save_pretrained(tmp_path / "lora")
    data = write_jsonl(tmp_path / "inputs.jsonl", [{"text": text} for text in ("aaaa", "zzzz", "abcd", "1234")])
    short = ["--max_new_tokens", 3] * (not is_classifier) + ["--max_steps", 60, "--r", 32]
    loraxs("train", "--teacher", tmp_path / "lora", "--dataset", data, "--output_dir", tmp_path / "out", *short)
    ids = build_tokenizer()(["aaaa", "1234"], return_tensors="pt").input_ids

    def compute_distance(model):
        ours, theirs = (each(ids).logits.log_softmax(-1) for each in (model, teacher))
        return (theirs.exp() * (theirs - ours)).sum(-1).view(2, -1)[:, -1].mean()

    untaught = loader.from_pretrained(path)
    if is_classifier:
        torch.nn.init.zeros_(untaught.classifier.weight)
    assert compute_distance(loader.from_pretrained(tmp_path / "out")) < 0.1 * compute_distance(untaught)
    with pytest.raises(SystemExit, match="--teacher"):
        loraxs("import", "--adapter", tmp_path / "lora", "--output_dir", tmp_path / "no")


def test_flags_have_their_effect_and_the_help_is_short(loraxs, tmp_path, monkeypatch, capsys):
    trainers, train = [], transformers.Trainer.train
    monkeypatch.setattr(transformers.Trainer, "train", lambda self, **x: trainers.append(self) or train(self, **x))
    monkeypatch.setenv("HOME", str(tmp_path))
    extra = (
        "--optim",
        "adamw_torch",
        "--head_learning_rate",
        1e-5,
        "--activation_checkpointing",
        "--learning_rate",
        0.02,
    )
    loraxs("train", *build_flags(tmp_path, "names"), "--max_steps", 1, *extra, "--output_dir", "~/home")
    assert {group["initial_lr"] for group in trainers[0].optimizer.param_groups} == {0.02, 1e-5}
    assert trainers[0].model.is_activation_checkpointing
    assert (tmp_path / "home" / "adapter_config.json").exists()
    with pytest.raises(SystemExit):
        loraxs("train", "--help")
    assert len(capsys.readouterr().out.splitlines()) < 25
