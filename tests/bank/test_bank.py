import copy
import itertools
import random
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from peft import PeftModel, get_peft_model

from peft_loraxs import AdapterBank, BankError, LoraXSConfig, allow_other_base, get_adapter_vector, set_adapter_vector
from peft_loraxs.bank.records import BankSettings, RecordStore
from peft_loraxs.bank.revisions import StoredEntry, write_entries
from peft_loraxs.bank.storage import sqlite_connections
from peft_loraxs.basis import Basis, Triplets

from ..helpers import (
    DEVICE,
    build_adapted,
    build_base,
    build_config,
    build_inputs,
    compute_deltas,
    compute_error,
    compute_output,
    get_layers,
    perturb_weights,
    run_python,
)

SIZE = 14 * 16


@pytest.fixture
def bank(tmp_path):
    with AdapterBank.create(tmp_path / "odd ?#%name.bank", build_adapted(lora_alpha=2)) as bank:
        bank.update({name: 0.3 * torch.randn(SIZE) for name in "abc"})
        yield bank


def compute_expected_output(vector, kind="llama", rows=3):
    model = build_adapted(kind, lora_alpha=2)
    set_adapter_vector(model, vector)
    return compute_output(model, kind, rows)


def test_it_is_a_mapping_from_any_text(bank):
    names = ["", "A", "a ", "1", "01", "x\0y", "x", "'; DROP TABLE adapters; --", "../é/😀", "\ud800", "n" * 5000]
    vectors = {name: torch.randn(SIZE) for name in names}
    bank.update(vectors)
    del bank["b"]
    bank.close()
    assert [path.name for path in bank.path.parent.iterdir()] == [bank.path.name]
    reopened = AdapterBank.open(bank.path)
    assert sorted(reopened) == sorted([*names, "a", "c"])
    assert len(reopened) == len(names) + 2
    assert all(torch.equal(reopened[name], vector) for name, vector in vectors.items())
    assert "b" not in reopened
    with pytest.raises(KeyError, match="b"):
        reopened.delete_many(["a", "b"])
    assert "a" in reopened
    reopened.update((str(index), vectors[""]) for index in range(2500))
    assert len(list(reopened)) == len(reopened)
    reopened.clear()
    assert not reopened


@pytest.mark.parametrize(
    ("name", "vector", "message"),
    [
        ("x", torch.zeros(SIZE + 1), "length 224"),
        ("x", torch.full((SIZE,), torch.nan), "NaN"),
        ("x", torch.full((SIZE,), 1e300, dtype=torch.float64), "too large"),
        ("__base__", torch.zeros(SIZE), "base model"),
        (7, torch.zeros(SIZE), "text"),
        ("n" * 70_000, torch.zeros(SIZE), "65536 bytes"),
    ],
    ids=range(6),
)
def test_one_bad_item_undoes_a_bulk_write(bank, name, vector, message):
    before = bank["a"]
    with pytest.raises((ValueError, TypeError), match=message):
        bank.update([("a", torch.zeros(SIZE)), ("new", torch.zeros(SIZE)), (name, vector)])
    assert torch.equal(bank["a"], before)
    assert len(bank) == 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(tmp_path, dtype):
    vector = torch.randn(SIZE)
    AdapterBank.create(tmp_path / "half", build_adapted(), dtype)["a"] = vector
    assert torch.equal(AdapterBank.open(tmp_path / "half")["a"], vector.to(dtype).float())


@pytest.mark.parametrize("size", [1200, 2048, 2100, 3072, 4096, 4200, 6144, 8192, 13_440, 33_000])
def test_the_file_is_at_most_a_tenth_larger_than_its_payload(tmp_path, size):
    store, count = RecordStore(tmp_path / "bank", read_only=False), 24_000_000 // size
    store.create_bank([b"x"] * 3, BankSettings(), size)
    with store.begin_write() as transaction:
        write_entries(transaction, {f"user-{index}".encode(): StoredEntry(bytes(size)) for index in range(count)}, {})
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.1 * count * size


def test_files_that_must_not_be_used_or_replaced(bank, tmp_path):
    with pytest.raises(FileExistsError):
        AdapterBank.create(bank.path, build_adapted())
    with pytest.raises(FileNotFoundError):
        AdapterBank.open(tmp_path / "absent")
    with pytest.raises(BankError, match="read-only"):
        AdapterBank.open(bank.path, read_only=True)["a"] = torch.zeros(SIZE)
    for content in (b"", b"not a database" * 99):
        (tmp_path / "other").write_bytes(content)
        with pytest.raises(BankError, match="not an adapter bank"):
            AdapterBank.open(tmp_path / "other")
    with closing(sqlite3.connect(bank.path)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(BankError, match="newer bank format"):
        AdapterBank.open(bank.path)


def test_damage_is_noticed_and_spares_the_other_entries(bank):
    needle, other = bank["b"].numpy().tobytes()[-40:], bank["a"]
    bank.close()
    data = bank.path.read_bytes()
    bank.path.write_bytes(data.replace(needle, bytes(40)))
    with AdapterBank.open(bank.path) as damaged:
        with pytest.raises(BankError, match="'b' fails its checksum"):
            damaged["b"]
        assert torch.equal(damaged["a"], other)
    bank.path.write_bytes(data[: len(data) // 2])
    with pytest.raises(BankError, match="damaged"):
        AdapterBank.open(bank.path)


WRITER = """
import resource, signal, sys, torch
from peft_loraxs import AdapterBank, BankError
bank = AdapterBank.open(sys.argv[1])
def many():
    for index in range(20_000):
        yield f"bulk{index}", torch.ones(bank.vector_size)
    print("half way", flush=True)
    sys.stdin.read()
bank["confirmed"] = torch.ones(bank.vector_size)
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
try:
    bank.update(many())
except BankError as error:
    print(error)
"""


def test_a_full_disk_loses_nothing(bank):
    assert "disk" in run_python("-c", WRITER, bank.path, 2_000_000, stdin=subprocess.DEVNULL)
    assert sorted(bank) == ["a", "b", "c", "confirmed"]


def test_serving_mixes_bank_names_with_the_models_own_and_sees_updates(bank):
    model = bank.attach(build_adapted(r=2))
    for vector in (bank["a"], torch.randn(SIZE)):
        AdapterBank.open(bank.path)["a"] = vector
        mixed = compute_output(copy.deepcopy(model), adapter_names=["a", "default", "__base__"])
        for row, expected in enumerate(
            [compute_expected_output(vector), compute_output(model), compute_output(build_base())]
        ):
            assert compute_error(mixed[row], expected[row]) < 1e-4
    with pytest.raises(ValueError, match="non-existing adapter.*nobody"):
        compute_output(model, adapter_names=["a", "nobody", "b"])


def test_threads_never_see_each_others_adapter(bank):
    model = bank.attach(build_base())

    def generate(name):
        options = {} if name is None else {"adapter_names": [name] * 3}
        return model.generate(**build_inputs(), max_new_tokens=4, min_new_tokens=4, **options).tolist()

    names = ["a", "b", "c", None]
    expected = [generate(name) for name in names]
    assert len(set(map(str, expected))) == 4
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate, names * 5)) == expected * 5


def test_the_banks_head_is_served_and_exported(tmp_path):
    source = build_adapted("roberta")
    source.classifier.out_proj.bias.data += torch.arange(3, device=DEVICE)
    bank = AdapterBank.create(tmp_path / "bank", source)
    bank["a"] = get_adapter_vector(source)
    mixed = compute_output(bank.attach(build_base("roberta")), adapter_names=["a", "__base__", "a"])
    assert (
        max(
            compute_error(mixed[0], compute_output(source)[0]),
            compute_error(mixed[1], compute_output(build_base("roberta"))[1]),
        )
        < 1e-4
    )
    bank.export_adapter("a", tmp_path / "a")
    assert (
        compute_error(
            compute_output(PeftModel.from_pretrained(build_base("roberta"), tmp_path / "a")), compute_output(source)
        )
        < 1e-5
    )


def test_a_bank_from_another_base_is_rejected_and_the_model_unchanged(bank):
    for other in (
        build_base(seed=1),
        build_base("gpt2"),
        get_peft_model(build_base(), build_config(target_modules=["q_proj"])),
    ):
        before = str(other)
        with pytest.raises(ValueError, match="other base|another base|not found"):
            bank.attach(other)
        assert str(other) == before


def test_a_bank_serves_on_moved_weights_and_lends_its_basis(bank):
    with pytest.raises(ValueError, match="allow_other_base"):
        bank.attach(perturb_weights(build_base(), 0.01))
    with allow_other_base():
        model = bank.attach(perturb_weights(build_base(), 0.01))
    served = compute_output(model, adapter_names=["a"] * 3)
    assert compute_error(served, compute_expected_output(bank["a"])) < 0.15
    set_adapter_vector(model, bank["a"])
    assert compute_error(compute_output(model), served) < 1e-5


def test_an_import_converts_signs_and_scale_and_rejects_other_bases(bank, tmp_path):
    model, signs = build_adapted(lora_alpha=16), torch.tensor([[-1], [1], [-1], [1]], device=DEVICE)
    for layer in get_layers(model).values():
        adapter = layer.adapters["default"]
        adapter.set_bases([Basis.from_weight_svd(Triplets(*(part * signs for part in adapter.bases[0].triplets)), 4)])
    model.save_pretrained(tmp_path / "in")
    bank.import_adapter("imported", tmp_path / "in")
    bank.export_adapter("imported", tmp_path / "out")
    assert (
        compute_error(compute_deltas(PeftModel.from_pretrained(build_base(), tmp_path / "out")), compute_deltas(model))
        < 1e-5
    )
    with pytest.raises(FileExistsError):
        bank.export_adapter("a", tmp_path / "out")
    others = {"another basis": get_peft_model(build_base(seed=1), build_config()), "rank 4": build_adapted(r=3)}
    for message, other in (others | {"same layers": build_adapted(target_modules=["q_proj"])}).items():
        other.save_pretrained(tmp_path / message)
        with pytest.raises(ValueError, match=message):
            bank.import_adapter("bad", tmp_path / message)
    assert "bad" not in bank


@pytest.mark.parametrize(("dtype", "limit"), [("int8", 0.008), ("int4", 0.11)])
def test_few_bits_are_close_small_and_stable(tmp_path, dtype, limit):
    bank = AdapterBank.create(tmp_path / "bank", build_adapted(r=8, rank_pattern={"q_proj": 3}), dtype)
    bank["a"] = vector = torch.randn(bank.vector_size)
    stored = AdapterBank.open(bank.path)["a"]
    assert 0 < compute_error(stored, vector) < limit
    assert bank.vector_bytes == 4 * 14 + bank.vector_size * int(dtype[3:]) // 8
    bank["a"] = stored.clone()
    bank.export_adapter("a", tmp_path / "a")
    bank.import_adapter("b", tmp_path / "a")
    assert torch.equal(bank["a"], stored)
    assert torch.equal(bank["b"], stored)


def build_trained_classifier(names):
    model = get_peft_model(build_base("roberta"), build_config("roberta", labels=names))
    model.classifier.out_proj.weight.data.normal_()
    return model.eval()


@pytest.mark.parametrize("way", ["vector", "directory", "other bank"])
def test_a_head_stays_with_its_vector(tmp_path, way):
    bank, shard = (AdapterBank.create(tmp_path / name, build_adapted("roberta")) for name in ("bank", "shard"))
    model = build_trained_classifier(list("vwxyz"))
    if way == "directory":
        model.save_pretrained(tmp_path / "in")
        bank.import_adapter("a", tmp_path / "in")
    else:
        (bank if way == "vector" else shard)["a"] = get_adapter_vector(model)
        bank.update(shard)
    bank["a"] = bank["a"] * 1  # a computed vector replaces R alone
    bank.export_adapter("a", tmp_path / "out")
    set_adapter_vector(other := build_adapted("roberta"), bank["a"])
    exported = PeftModel.from_pretrained(build_base("roberta"), tmp_path / "out")
    served = compute_output(bank.attach(build_base("roberta")), adapter_names=["a"] * 3)
    assert (
        max(
            compute_error(result, compute_output(model))
            for result in (served, compute_output(other), compute_output(exported))
        )
        < 1e-5
    )
    assert bank.labels("a") == list(exported.config.id2label.values()) == list(other.config.id2label.values())
    assert bank.labels("a") == list("vwxyz")


def test_a_vector_keeps_its_meaning_or_is_rejected(bank, tmp_path):
    model = build_adapted(lora_alpha=16)
    bank["scaled"] = get_adapter_vector(model)
    assert (
        compute_error(compute_output(bank.attach(build_base()), adapter_names=["scaled"] * 3), compute_output(model))
        < 1e-5
    )
    untrained = bank.attach(build_adapted(lora_alpha=16, init_weights=True))
    set_adapter_vector(untrained, bank["scaled"].clone())
    untrained.save_pretrained(tmp_path / "saved")
    assert (
        compute_error(
            compute_output(PeftModel.from_pretrained(build_base(), tmp_path / "saved")), compute_output(model)
        )
        < 1e-5
    )
    stranger = get_peft_model(build_base(seed=1), build_config())
    with pytest.raises(ValueError, match="another basis"):
        bank["bad"] = get_adapter_vector(stranger)
    with pytest.raises(ValueError, match="another basis"):
        set_adapter_vector(stranger, bank["a"])
    torch.save(bank["a"], tmp_path / "vector.pt")
    assert torch.equal(torch.load(tmp_path / "vector.pt"), bank["a"])


@pytest.mark.parametrize("kind", ["scale", "base", "sibling", "rank"])
def test_banks_of_another_kind_cannot_be_joined(bank, tmp_path, kind):
    other = build_base(seed=kind == "base")
    other.model.norm.weight.data *= 1.1 if kind == "sibling" else 1
    options = {"lora_alpha": 8 if kind == "scale" else 2, "r": 3 if kind == "rank" else 4}
    shard = AdapterBank.create(tmp_path / "shard", get_peft_model(other, build_config(**options)))
    shard["new"] = torch.zeros(shard.vector_size)
    with pytest.raises(ValueError, match="scales|basis|other base|rank"):
        bank.update(shard)
    assert "new" not in bank


def test_attaching_leaves_a_given_basis_and_serves_no_placeholder(bank):
    model = build_adapted(init_weights=True)
    layer = next(iter(get_layers(model).values()))
    layer.set_basis_from(torch.randn(32, 32))
    given = layer.get_factors().Vh
    assert torch.equal(layer.get_factors().Vh if bank.attach(model) else None, given)
    for served in (model, bank.attach(build_base())):
        with pytest.raises(ValueError, match="non-existing adapter.*default"):
            compute_output(served, adapter_names=["default"] * 3)


def test_a_long_16_bit_vector_is_read_whole(tmp_path):
    model = get_peft_model(torch.nn.Sequential(torch.nn.Linear(300, 300)), LoraXSConfig(r=260))
    bank, vector = AdapterBank.create(tmp_path / "bank", model, torch.float16), torch.randn(260**2)
    bank["a"] = vector
    assert torch.equal(bank["a"], vector.half().float())


def test_every_write_and_checkpoint_waits_for_the_file_lock(bank):
    """The lock is what excludes the WAL-reset bug of SQLite before 3.51.3."""
    with ThreadPoolExecutor(1) as pool:
        with sqlite_connections.lock_writers(bank.path):
            write = pool.submit(bank.update, new=torch.ones(SIZE))
            with pytest.raises(TimeoutError):
                write.result(0.3)
            assert "new" not in bank
        write.result()
    assert "new" in bank


def test_many_small_updates_to_an_int4_entry_neither_vanish_nor_drift(tmp_path):
    bank = AdapterBank.create(tmp_path / "bank", build_adapted(r=8), "int4")
    bank["a"] = torch.randn(bank.vector_size)
    start, step = bank["a"], 0.01 * torch.randn(bank.vector_size)
    for _ in range(50):
        bank["a"] = bank["a"] + step
    assert compute_error(bank["a"] - start, 50 * step) < 0.15


def test_an_import_with_a_repeated_class_name_is_rejected(tmp_path):
    bank = AdapterBank.create(tmp_path / "bank", build_adapted("roberta"))
    build_adapted("roberta", labels=["a", "b", "a"]).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="'a' more than once"):
        bank.import_adapter("ann", tmp_path / "adapter")


@pytest.mark.parametrize("seed", range(4))
def test_a_deletion_erases_the_copies_that_rebuilt_pages_keep(tmp_path, seed):
    generator = random.Random(seed)
    bank = AdapterBank.create(tmp_path / "bank", build_adapted())
    names = [f"customer-{generator.getrandbits(64):016x}@example.com" for _ in range(1500)]
    bank.update((name, torch.randn(bank.vector_size)) for name in names)
    bank.backup(tmp_path / "copy")
    deleted = generator.sample(names, 500)
    for page in itertools.batched(deleted, 50):
        AdapterBank.open(tmp_path / "copy").delete_many(page)
    content = b"".join(path.read_bytes() for path in tmp_path.glob("copy*"))
    assert [name for name in deleted if name.encode() in content] == []
