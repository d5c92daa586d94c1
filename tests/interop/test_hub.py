import os
import threading
from pathlib import Path

from huggingface_hub import ModelCard

from ..helpers import ROOT, run_python
from .hub_server import Hub

ROUND_TRIP = r"""
import re, sys, pytest
from huggingface_hub import ModelCard
from peft import PeftModel, get_peft_model
from peft_loraxs.cli.main import main
from tests.helpers import DEVICE, build_config, compute_error, load_base, compute_output

model = get_peft_model(load_base("org/base"), build_config())
model.push_to_hub("me/method", tags=["mine"])
model.save_pretrained(sys.argv[1])
open(sys.argv[1] + "/loraxs_config.yaml", "w").close()
main(["push", "--adapter", sys.argv[1], "--hub_model_id", "me/command"])
data = sys.argv[1] + ".txt"
open(data, "w").write("some text")
train = ["train", "--model_name_or_path", "org/base", "--dataset", data, "--output_dir", sys.argv[1] + "-run"]
main([*train, "--max_steps", "1", "--push_to_hub", "--hub_model_id", "me/trained"])
card = ModelCard.load("me/trained")
(snippet,) = re.findall(r"```python\n(.*?)```", card.text, re.DOTALL)
assert sys.argv[1] not in card.content
exec(snippet, {})
for repo in ("me/method", "me/command"):
    scope = {}
    exec(re.search(r"```python\n(.*?)```", ModelCard.load(repo).text, re.DOTALL)[1], scope)
    for loaded in (scope["model"], PeftModel.from_pretrained(load_base("org/base"), repo), load_base(repo)):
        assert compute_error(compute_output(loaded.to(DEVICE)), compute_output(model)) < 1e-5
main(["push", "--adapter", sys.argv[1], "--hub_model_id", "me/public", "--hub_private_repo", "false"])
native = load_base("me/method")
def save_and_push(repo_id, private):
    native.save_pretrained(data + "-saved", push_to_hub=True, repo_id=repo_id, private=private)
for push in (model.push_to_hub, native.push_to_hub, save_and_push):
    with pytest.raises(ValueError, match="exists and is public"):
        push("me/public", private=True)
main(["inspect", "--adapter", "me/command"])
"""


def test_push_then_load_by_repo_id_and_by_the_cards_snippet(llama_dir, tmp_path):
    with Hub() as hub:
        hub.repos["org/base"] = {path.name: path.read_bytes() for path in Path(llama_dir).iterdir()}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        env |= {
            "HF_ENDPOINT": hub.url,
            "HF_TOKEN": "dummy",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HOME": str(tmp_path / "home"),
        }
        try:
            printed = run_python("-c", ROUND_TRIP, tmp_path / "adapter", env=env, cwd=ROOT)
        finally:
            hub.shutdown()
    assert "224 values in R" in printed
    assert hub.private_repos == {"me/command", "me/trained"}
    for repo in ("me/method", "me/command"):
        assert set(hub.repos[repo]) == {"README.md", "adapter_config.json", "adapter_model.safetensors"}
        card = ModelCard(hub.repos[repo]["README.md"].decode())
        assert (card.data.base_model, card.data.library_name) == ("org/base", "peft")
        assert {"lora-xs", "mine" if repo == "me/method" else "peft"} <= set(card.data.tags)
        assert card.text.count("KeyError: 'LORAXS'") == 1
