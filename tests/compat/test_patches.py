"""What happens when a release of PEFT or transformers changes under us, or a config is hostile."""

import json

import peft
import pytest
from peft.tuners.tuners_utils import BaseTuner

from peft_loraxs import LoraXSConfig

from ..helpers import ROOT, build_adapted, build_base, get_layers, run_python

WITHOUT_HOOKS = """
import peft, pytest, torch, transformers
del transformers.integrations.peft.PeftAdapterMixin.load_adapter
del transformers.utils.PushToHubMixin._upload_modified_files
original = peft.PeftModel.from_pretrained.__func__
peft.PeftModel.from_pretrained = classmethod(lambda cls, renamed, path: original(cls, renamed, path))
import peft_loraxs, sys
def build_base():
    return torch.nn.Sequential(torch.nn.Linear(4, 4))
peft.get_peft_model(build_base(), peft.LoraConfig(target_modules=["0"])).save_pretrained(sys.argv[1])
peft.PeftModel.from_pretrained(renamed=build_base(), path=sys.argv[1])
with pytest.raises(ImportError, match="PreTrainedModel.load_adapter"):
    peft.get_peft_model(build_base(), peft_loraxs.LoraXSConfig(r=2))
"""


def test_a_rename_upstream_breaks_neither_the_import_nor_lora(tmp_path):
    run_python("-c", WITHOUT_HOOKS, tmp_path, cwd=ROOT)


@pytest.mark.parametrize(
    ("owner", "hook"),
    [(peft.PeftModel, "_enable_peft_forward_hooks"), (BaseTuner, "_remap_adapter_state_dict_for_load")],
)
def test_a_hook_that_is_gone_is_named(monkeypatch, owner, hook):
    monkeypatch.delattr(owner, hook)
    with pytest.raises(ImportError, match=hook):
        build_adapted()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("target_modules", "(.*)*x"),
        ("exclude_modules", ".*" * 30 + "x"),
        ("alpha_pattern", {"(.|.|.)+x": 1}),
        ("modules_to_save", ["(.+)+x"]),
        ("rank_pattern", {f"layer{index}": 4 for index in range(50_000)}),
        ("target_modules", "a" * 200_000),
    ],
    ids=range(6),
)
def test_a_config_that_would_hang_the_load_is_rejected(tmp_path, monkeypatch, field, value):
    monkeypatch.setattr("peft_loraxs.config._SECONDS_TO_MATCH", 0.5)
    build_adapted().save_pretrained(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {field: value}))
    with pytest.raises(ValueError, match=f"{field} (has|is too long)|regexes"):
        peft.PeftModel.from_pretrained(build_base(), tmp_path)


def test_an_ordinary_nested_regex_is_accepted():
    model = peft.get_peft_model(build_base(), LoraXSConfig(target_modules=r"^(?!.*visual)(\w+\.)*1\..*?(?:q|v)_proj"))
    assert len(get_layers(model)) == 2
