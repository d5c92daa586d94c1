from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import PeftModel, get_peft_model

from peft_loraxs.basis import Triplets
from peft_loraxs.basis.cache import BasisCache, compute_content_key

from ..helpers import build_adapted, build_base, build_config, compute_deltas, compute_error, get_layers


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("LORAXS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compute_update():
    return compute_deltas(build_adapted(init_weights="identity"))


def test_a_warm_start_and_load_need_no_svd_and_give_the_same_bits(directory, tmp_path, solves):
    cold = compute_update()
    assert len(solves) == 14
    build_adapted(init_weights="identity").save_pretrained(tmp_path / "adapter")
    assert torch.equal(compute_deltas(PeftModel.from_pretrained(build_base(), tmp_path / "adapter")), cold)
    assert len(solves) == 14


def test_one_changed_value_misses(directory, solves):
    compute_update()
    model = build_base()
    model.model.layers[0].mlp.up_proj.weight.data[3, 5] += 1e-3
    get_peft_model(model, build_config())
    assert len(solves) == 15


@pytest.mark.parametrize("damage", ["truncate", "flip", "swap", "empty"])
def test_broken_entries_change_no_result(directory, damage):
    cold = compute_update()
    paths = sorted(directory.iterdir())
    contents = [path.read_bytes() for path in paths]
    for path, data, other in zip(paths, contents, contents[1:] + contents[:1], strict=True):
        flipped = data[:40] + bytes([data[40] ^ 1]) + data[41:]
        path.write_bytes({"truncate": data[:50], "flip": flipped, "swap": other, "empty": b""}[damage])
    assert compute_error(compute_update(), cold) < 1e-6


def test_a_well_formed_wrong_entry_fails_its_residual(directory):
    weight, cache = torch.randn(20, 10), BasisCache()
    right = torch.eye(10)[:2]
    cache.store_entry(key := compute_content_key(weight, 2, False), Triplets(right, right @ weight.T))
    assert cache.load_entry(key, weight, 2) is None


def test_an_unwritable_cache_changes_no_result(directory):
    cold = compute_deltas(build_adapted("mlp", init_weights="identity"))
    for path in directory.iterdir():
        path.unlink()
    directory.rmdir()
    directory.write_text("a file, where the directory should be")
    assert torch.equal(compute_deltas(build_adapted("mlp", init_weights="identity")), cold)


def test_size_is_bounded_and_other_files_are_left(directory, monkeypatch):
    monkeypatch.setenv("LORAXS_CACHE_MB", "0.005")
    directory.mkdir()
    (directory / "notes.basis").write_bytes(bytes(10_000))
    compute_update()
    sizes = [path.stat().st_size for path in directory.iterdir() if path.name != "notes.basis"]
    assert 0 < sum(sizes) <= 0.005 * 2**20
    assert (directory / "notes.basis").exists()


def test_writers_and_readers_at_once_see_whole_entries_or_none(directory):
    weight = torch.randn(300, 200)
    u, s, vh = torch.linalg.svd(weight, full_matrices=False)
    triplets, key = Triplets(vh[:50], (u * s).T[:50]), compute_content_key(weight, 50, False)
    BasisCache().store_entry(key, triplets)

    def run_worker(_):
        BasisCache().store_entry(key, triplets)
        return BasisCache().load_entry(key, weight, 50)

    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(matches.right, triplets.right) for matches in pool.map(run_worker, range(60)))
    assert len(list(directory.iterdir())) == 1


@pytest.mark.parametrize("rank", [4, 2])
def test_a_second_adapter_costs_no_svd_even_without_the_cache(solves, rank):
    model = build_adapted()
    model.add_adapter("second", build_config(r=rank, init_weights="identity"))
    assert len(solves) == 14
    assert (
        compute_error(compute_deltas(model, "second"), compute_deltas(build_adapted(r=rank, init_weights="identity")))
        < 1e-4
    )
    if rank == 4:
        assert all(x.adapters["second"].bases[0] is x.adapters["default"].bases[0] for x in get_layers(model).values())
