"""Each example, on a tiny model in place of its own."""

import runpy

import pytest
import transformers as hf

from peft_loraxs.data.chat import PLAIN_TEMPLATE

from .helpers import ROOT, TEXT, build_base, build_tokenizer


@pytest.mark.parametrize(
    ("example", "expected"),
    [("chat_model", "At nine."), ("text_classifier", "delivery"), ("image_classifier", "horizontal vertical")],
)
def test_the_example_learns_its_task(tmp_path, capsys, example, expected):
    wide = hf.LlamaConfig(**TEXT | {"hidden_size": 64, "initializer_range": 0.2})
    model = (
        hf.LlamaForCausalLM(wide) if example == "chat_model" else build_base("vit" if "image" in example else "bert")
    )
    model.save_pretrained(tmp_path / "base")
    words = build_tokenizer()
    words.chat_template = PLAIN_TEMPLATE
    words.save_pretrained(tmp_path / "base")
    runpy.run_path(str(ROOT / "examples" / f"{example}.py"))["main"](str(tmp_path / "base"), str(tmp_path / "out"))
    assert capsys.readouterr().out.splitlines()[-1] == expected
