"""The workers' arithmetic, with vLLM's few hooks stood in for, so that it runs and compiles without vLLM."""

import base64
import json
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

from peft_loraxs.compat import vllm_internals
from peft_loraxs.serving.engines.vllm_worker import BASES_VARIABLE, SlotManager

RANKS = {"q": 4, "k": 3, "o": 4}
FUSED = {"qk": ["q", "k"], "o": ["o"]}


def build_manager(monkeypatch, path, factors):
    tensors = {f"{name}.{side}": factors[name][side] for name in RANKS for side in ("down", "up")}
    save_file(tensors, path, {"layers": json.dumps(list(RANKS))})
    updates = {}

    def wrap_layer(_, name, __, pairs, create_update):
        downs = [torch.nn.functional.pad(down, (0, 0, 0, 8 - len(down))) for down, _ in pairs]
        updates[name] = create_update(downs, [torch.nn.functional.pad(up, (0, 8 - up.shape[1])) for _, up in pairs])

    monkeypatch.setenv(BASES_VARIABLE, str(path))
    monkeypatch.setattr(vllm_internals, "get_vllm_name", lambda _, name: name)
    monkeypatch.setattr(vllm_internals, "list_linear_layers", lambda _: FUSED)
    monkeypatch.setattr(vllm_internals, "get_output_sizes", lambda _, name: [6] * len(FUSED[name]))
    monkeypatch.setattr(vllm_internals, "wrap_layer", wrap_layer)
    config = SimpleNamespace(
        lora_config=SimpleNamespace(max_loras=2, lora_dtype=torch.float32),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=8),
    )
    return SlotManager(torch.nn.Module(), config, torch.device("cpu")), updates


def test_one_compiled_graph_serves_any_users_and_any_number_of_tokens(monkeypatch, tmp_path):
    factors = {name: {"down": torch.randn(rank, 10), "up": torch.randn(6, rank)} for name, rank in RANKS.items()}
    users = {user: {name: torch.randn(rank, rank) for name, rank in RANKS.items()} for user in (1, 2, 3)}
    users[0] = {name: torch.zeros(rank, rank) for name, rank in RANKS.items()}  # vLLM's number for no adapter
    manager, updates = build_manager(monkeypatch, tmp_path / "bases", factors)

    def build_request(user):
        payload = base64.b64encode(torch.cat([matrix.flatten() for matrix in users[user].values()]).numpy())
        return SimpleNamespace(lora_name=str(user), lora_int_id=user, base_model_name=payload)

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def run(x):
        outputs = [updates[name].add_lora_linear(x.new_zeros(len(x), 6 * len(FUSED[name])), x) for name in FUSED]
        return torch.cat(outputs, dim=1)

    for step, owners in enumerate(([1, 1, 0, 2, 2], [3, 0, 1], [0, 0], [2, 3, 3, 2, 0, 0, 3])):
        manager.set_active_adapters(
            [build_request(user) for user in set(owners) - {0}], SimpleNamespace(index_mapping=owners)
        )
        x = torch.randn(len(owners), 10)
        deltas = [torch.cat([f["up"] @ users[user][n] @ f["down"] for n, f in factors.items()]) for user in owners]
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            torch.testing.assert_close(run(x), (torch.stack(deltas) @ x[..., None])[..., 0], atol=1e-4, rtol=1e-4)
