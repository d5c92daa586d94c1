"""Files saved by each released format version must keep their meaning. Never regenerate a fixture."""

import hashlib
import itertools
import json
import shutil
import sqlite3
import subprocess
import sys
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel, get_peft_model
from safetensors.torch import load, load_file

from peft_loraxs import AdapterBank, LoraXSConfig, export_compact
from peft_loraxs.basis.anchor import Anchor, match_anchor
from peft_loraxs.basis.svd import compute_top_triplets
from peft_loraxs.files import rounding

from ..helpers import DEVICE, build_adapted, build_base, compute_deltas, compute_error, compute_output, perturb_weights

FIXTURES = Path(__file__).parents[1] / "fixtures"


def load_fixture_base():
    model = build_base("mlp")
    model.load_state_dict(load_file(FIXTURES / "base.safetensors"))
    return model


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.glob("*-v[0-9]*")))
def test_saved_fixtures_give_their_recorded_output(name, tmp_path):
    recorded = load_file(FIXTURES / "expected.safetensors", DEVICE)
    if name.startswith("bank"):
        model = AdapterBank.open(shutil.copy(FIXTURES / name, tmp_path)).attach(load_fixture_base())
        result = model(recorded["input"], adapter_names=["zoë"] * 3)
    else:
        result = PeftModel.from_pretrained(load_fixture_base(), FIXTURES / name)(recorded["input"])
    assert (
        compute_error(result, recorded["output"])
        < (0.01 if "8-bit" in name else 1e-5)
        < 0.1
        < compute_error(load_fixture_base()(recorded["input"]), recorded["output"])
    )


def build_probes(size):
    stream = hashlib.shake_128(b"peft_loraxs").digest(4 * size)
    return np.array([[2 * (stream[4 * i + j // 8] >> j % 8 & 1) - 1 for j in range(32)] for i in range(size)])


def read_file(tensors):
    """A reader from docs/format.md alone. Yields each layer's name, R, and the fields of its record."""
    content = load(zlib.decompress(tensors.pop("base_model.model.loraxs_metadata").numpy().tobytes()))
    fields = {key: field.numpy() for key, field in content.items()}
    index = json.loads(fields["index"].tobytes())
    assert index["transposed"]
    fields["anchors"] = fields["anchors"].T.view("i1")
    fields["sigmas"] = np.cumsum(-fields["sigmas"].T.flatten().view("<i4"), dtype="<i4").view("<f4")
    upper_halves = fields["fingerprints"].T.flatten().view("<u2").astype("<u4")
    fields["fingerprints"] = (upper_halves << 16).view("<f4").reshape(-1, 32)
    rank, bits, count = index["layers"][0][2], index["bits"], len(index["layers"])
    if bits:
        steps, packed = fields["matrices"][: 4 * count].view("<f4"), fields["matrices"][4 * count :]
        codes = np.unpackbits(packed, bitorder="little").reshape(-1, bits) @ 2 ** np.arange(bits)
        matrices = (codes.reshape(count, rank, rank) - (2**bits - 1) / 2) * steps[:, None, None]
    stored = fields.get("stored")
    for i, (name, _, _) in enumerate(index["layers"]):
        matrix = matrices[i] if bits else tensors.pop(f"base_model.model.{name}.loraxs_R.weight").numpy()
        (coarseness, rows, columns), actual = fields["headers"][i], slice(i * rank, (i + 1) * rank)
        basis = None
        if rows:
            right, left, stored = np.split(stored, [rank * columns, rank * (columns + rows)])
            basis = right.reshape(rank, columns), left.reshape(rank, rows)
        fingerprint = fields["fingerprints"][i]
        yield name, matrix, fields["sigmas"][actual], fields["anchors"][actual], coarseness, fingerprint, basis


def update_on_unchanged(weight, matrix, sigmas, anchor, coarseness, fingerprint, basis):
    _, sigma, right = np.linalg.svd(weight)
    np.testing.assert_allclose(sigmas, sigma[: len(matrix)], rtol=2e-4)
    steps = (28 * right[: len(matrix)] @ build_probes(weight.shape[1])).clip(-127, 127) / coarseness
    steps[:, np.flatnonzero(anchor.any(0))[-1] + 1 :] = 0
    signs = np.sign((steps * anchor).sum(1, keepdims=True))
    assert abs(steps * signs - anchor).max() <= 0.55
    right, left = basis or (signs * right[: len(matrix)], signs * right[: len(matrix)] @ weight.T)
    np.testing.assert_allclose(fingerprint, build_probes(len(weight)).T @ weight @ right.sum(0), rtol=0.01, atol=1e-4)
    return left.T @ matrix @ right


@pytest.mark.parametrize(("save_basis", "bits"), [(False, None), (True, None), (False, 8), (False, 4), (False, 2)])
def test_the_documented_format_is_enough_for_another_reader(tmp_path, save_basis, bits):
    model, merged = build_adapted("gpt2", lora_alpha=2, save_basis=save_basis), build_base("gpt2")
    export_compact(model, tmp_path, bits) if bits else model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    alpha = json.loads((tmp_path / "adapter_config.json").read_text())["lora_alpha"]
    checksum = sum(zlib.crc32(x.numpy().tobytes()) for key, x in tensors.items() if "loraxs_R" in key)
    assert tensors["base_model.model.loraxs_metadata"][-8:].numpy().view("<u4").tolist() == [0, checksum % 2**32]
    for name, matrix, *record in read_file(tensors):
        weight = merged.get_submodule(name).weight.data.T
        update = update_on_unchanged(weight.cpu().double().numpy(), matrix, *record)
        weight += alpha / len(matrix) * torch.tensor(update).to(weight)
    assert not tensors
    assert (
        compute_error(compute_output(merged), compute_output(PeftModel.from_pretrained(build_base("gpt2"), tmp_path)))
        < 1e-4
    )


KILLED_MIGRATION = """
import os, sys
from peft_loraxs import AdapterBank
def iter_items():
    yield "new", bank["zoë"]
    os._exit(9)
bank = AdapterBank.open(sys.argv[1])
bank.update(iter_items())
"""


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.glob("bank-v*")))
def test_an_older_bank_migrates_whole_and_copies_to_each_store(name, tmp_path, location):
    bank = AdapterBank.open(shutil.copy(FIXTURES / name, tmp_path))
    before = dict(bank)
    bank.backup(location)
    for target in (bank, AdapterBank.open(location)):
        target["zoë"] = 2 * before["zoë"]
        target.restore_revision("zoë")
        assert sorted(target) == sorted(before)
        for key, vector in before.items():
            assert torch.equal(target[key], vector)
            torch.testing.assert_close((target[key].head or {}).get("tensors"), (vector.head or {}).get("tensors"))
    with closing(sqlite3.connect(bank.path)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (5,)


def test_a_kill_during_a_migration_leaves_the_older_bank(tmp_path):
    path = shutil.copy(FIXTURES / "bank-v1.sqlite", tmp_path)
    before = dict(AdapterBank.open(path))
    assert subprocess.run([sys.executable, "-c", KILLED_MIGRATION, path]).returncode == 9
    AdapterBank.open(path)["other"] = before["zoë"]
    assert sorted(AdapterBank.open(path)) == sorted([*before, "other"])


def test_a_head_of_bank_format_2_is_written_back_unchanged(tmp_path):
    bank = AdapterBank.open(shutil.copy(FIXTURES / "bank-v2-8-bit-head.sqlite", tmp_path))
    before = bank["zoë"]
    bank["zoë"] = before
    assert torch.equal(bank["zoë"].origin["head"]["tensors"]["2.weight"], before.origin["head"]["tensors"]["2.weight"])


def test_format_1_loads_on_moved_weights_and_is_saved_in_the_newest_format(tmp_path):
    model = PeftModel.from_pretrained(perturb_weights(load_fixture_base(), 0.02), FIXTURES / "adapter-v1")
    assert (
        compute_error(
            compute_deltas(model),
            compute_deltas(PeftModel.from_pretrained(load_fixture_base(), FIXTURES / "adapter-v1")),
        )
        < 0.1
    )
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["format_version"] == 5


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize("seed", range(8))
def test_rounded_values_round_to_themselves(bits, seed):
    torch.manual_seed(seed)
    sizes = (torch.randint(1, 12, (6,)) ** 2).tolist()
    parts = [torch.randn(size) ** (1 + seed % 3) * 10.0 ** (4 * index - 12) for index, size in enumerate(sizes)]
    parts[seed % 6].zero_()
    data = rounding.pack_vector(torch.cat(parts), sizes, bits)
    values = rounding.unpack_vector(data, sizes, bits)
    assert len(data) == rounding.get_packed_size(sizes, bits)
    assert torch.equal(rounding.unpack_vector(rounding.pack_vector(values, sizes, bits), sizes, bits), values)
    for part, rounded in zip(parts, values.split(sizes), strict=True):
        assert len(rounded.unique()) <= 2**bits
        assert (rounded - part).double().square().mean().sqrt() <= part.abs().max() / (2**bits - 1) * 1.01


@pytest.mark.parametrize("step", [0.01, 0.1])
def test_small_changes_to_rounded_values_add_up(step):
    sizes, direction = [256] * 20, torch.randn(5120).sign()
    start = values = rounding.unpack_vector(rounding.pack_vector(torch.randn(5120), sizes, 4), sizes, 4)
    for _ in range(50):
        values = rounding.unpack_vector(rounding.pack_vector(values + step * direction, sizes, 4, values), sizes, 4)
    assert ((values - start) * direction).mean().item() == pytest.approx(50 * step, rel=0.1)


def test_a_compact_files_metadata_is_smaller_than_its_vector(tmp_path):
    layers = torch.nn.Sequential(*(torch.nn.Linear(96, 96) for _ in range(36)))
    model = get_peft_model(layers, LoraXSConfig(r=28, init_weights=False))
    export_compact(model, tmp_path, bits=4)
    assert (tmp_path / "adapter_model.safetensors").stat().st_size < 2 * (36 * 28**2 // 2)


@pytest.mark.parametrize("seed", range(8))
def test_anchors_of_any_precision_identify_their_own_basis_alone(seed):
    torch.manual_seed(seed)
    rank = int(torch.randint(1, 70, ()))
    (triplets,) = compute_top_triplets([torch.randn(90, 90)], rank)
    exact, signs = Anchor.from_triplets(triplets), torch.randn(rank).sign()
    format_3 = Anchor(exact.sigma, (exact.sketch / 3).round().to(torch.int8), 3)
    anchors = [exact, exact.to_compact(), format_3, format_3.to_compact()]
    for first, second in itertools.product(anchors, repeat=2):
        negated = second._replace(sketch=second.sketch * signs[:, None].to(torch.int8))
        assert torch.equal(first.find_signs(negated), signs)
        assert first.find_signs(second._replace(sketch=second.sketch.roll(1, dims=1))) is None
    for anchor in anchors:
        assert torch.equal(match_anchor(anchor, triplets).right, triplets.right)
        torch.testing.assert_close(anchor.to_compact().to_compact(), anchor.to_compact(), rtol=0, atol=0)


def test_a_format_4_bank_keeps_its_revisions_and_keys(tmp_path):
    bank = AdapterBank.open(shutil.copy(FIXTURES / "bank-v4.sqlite", tmp_path))
    assert [revision.number for revision in bank.list_revisions("zoë")] == [1, 2]
    assert torch.equal(bank.get_revision("zoë", 1), 2 * bank["zoë"])
    assert [key.name for key in bank.list_keys()] == ["zoë"]


def test_rollbacks_reach_the_revisions_of_format_4(tmp_path):
    bank = AdapterBank.open(shutil.copy(FIXTURES / "bank-v4.sqlite", tmp_path))
    bank.set_max_revisions(9)
    second = bank["zoë"]
    bank["zoë"] = 3 * second
    for expected in (second, 2 * second):
        bank.restore_revision("zoë")
        assert torch.equal(bank["zoë"], expected)
    assert [revision.parent for revision in bank.list_revisions("zoë")] == [None, 1, 2, 1, None]


def test_a_format_5_bank_keeps_its_zero_and_shared_vectors(tmp_path):
    bank = AdapterBank.open(shutil.copy(FIXTURES / "bank-v5.sqlite", tmp_path))
    for number, factor in enumerate([0, 2, 1, 2, 1], 1):
        assert torch.equal(bank.get_revision("zoë", number), factor * bank["zoë"])


def test_an_older_banks_pooled_adapter_starts_no_user_until_shared_and_can_be_removed(tmp_path):
    path = shutil.copy(FIXTURES / "bank-v3-8-bit-head.sqlite", tmp_path)
    with closing(sqlite3.connect(path, autocommit=True)) as database:
        (data,) = database.execute("SELECT data FROM adapters").fetchone()
        for name, value in ((b"pooled/vector", data), (b"pooled/head", b"")):
            database.execute("INSERT INTO shared VALUES (?, ?, ?)", (name, zlib.crc32(name + value), value))
    bank = AdapterBank.open(path)
    before, plain = bank["zoë"], torch.ones(bank.vector_size)
    assert torch.equal(bank.pooled, before)
    with pytest.raises(ValueError, match="share_pooled"):
        bank["new"] = plain
    bank.share_pooled()
    bank["new"] = plain
    heads = {name: bank[name].head["tensors"] for name in bank}
    bank.remove_pooled()
    bank = AdapterBank.open(path)
    assert bank.pooled is None
    assert not any(tensor.any() for tensor in bank.schema.shared.others.values())
    torch.testing.assert_close({name: bank[name].head["tensors"] for name in bank}, heads, rtol=0, atol=0)
    assert (bank.labels("zoë"), bank["zoë"].tolist()) == (before.labels, before.tolist())
