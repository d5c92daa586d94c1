import pytest
import torch

from peft_loraxs.basis import Matrix, create_bases

from ..helpers import DEVICE, compute_error, compute_reference_factors


def build_matrix(rows, columns, sigma):
    size = min(rows, columns)
    left, right = (torch.linalg.qr(torch.randn(side, size, dtype=torch.float64)).Q for side in (rows, columns))
    return (left * sigma.double() @ right.T).to(DEVICE)


def compute_bases(weights, rank, exact=False):
    return create_bases([Matrix("w", tuple(w.shape), rank, lambda w=w: w, exact) for w in weights])


def build_slow_decay(size):
    return torch.arange(1, size + 1) ** -0.25


@pytest.mark.parametrize("shape", [(9, 5), (5, 9), (1, 7), (300, 500), (700, 400), (1500, 1500)])
@pytest.mark.parametrize(
    ("dtype", "limit"), [("float64", 1e-10), ("float32", 3e-4), ("bfloat16", 3e-4), ("float16", 3e-4)]
)
def test_matches_a_full_svd(shape, dtype, limit):
    rank = min(8, *shape)
    weight = build_matrix(*shape, build_slow_decay(min(shape))).to(getattr(torch, dtype))
    left, right = compute_reference_factors(weight, rank)
    triplets = compute_bases([weight], rank)[0].triplets
    assert compute_error(triplets.right, right) < limit
    assert compute_error(triplets.left, left.T) < limit


@pytest.mark.parametrize("seed", range(12))
def test_factors_are_orthogonal_and_optimal_on_random_problems(seed):
    torch.manual_seed(seed)
    rows, columns = torch.randint(2, 450, (2,)).tolist()
    rank = int(torch.randint(1, min(rows, columns, 40) + 1, ()))
    weights = [torch.randn(rows, columns, device=DEVICE) * 10.0 ** (seed - 8) for _ in range(3)]
    for weight, basis in zip(weights, compute_bases(weights, rank), strict=True):
        right, left = basis.triplets
        assert compute_error(right @ right.T, torch.eye(rank)) < 1e-5
        assert compute_error(left, right @ weight.T) < 1e-5
        assert compute_error(basis.triplets.sigma, torch.linalg.svdvals(weight.double())[:rank]) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_small_singular_values_survive_a_huge_one(dtype):
    sigma = build_slow_decay(300)
    sigma[0] = 3000
    weight = build_matrix(400, 300, sigma).to(dtype)
    assert compute_error(compute_bases([weight], 8)[0].triplets.right, compute_reference_factors(weight, 8)[1]) < 1e-4


DEGENERATE = {
    "zero": lambda: torch.zeros(300, 320, device=DEVICE),
    "identity": lambda: torch.eye(300, device=DEVICE),
    "orthogonal": lambda: build_matrix(300, 300, torch.ones(300)),
    "rank 3": lambda: build_matrix(300, 340, torch.arange(3, -297, -1).clamp_min(0)),
    "one entry": lambda: torch.nn.functional.pad(torch.ones(1, 1, device=DEVICE), (0, 299, 0, 299)),
    "12 copies": lambda: build_matrix(500, 500, torch.cat([torch.full((12,), 2.0), build_slow_decay(488)])),
    "tie at the edge": lambda: build_matrix(300, 300, build_slow_decay(299)[[*range(16), *range(15, 299)]]),
}


@pytest.mark.parametrize("name", DEGENERATE)
def test_degenerate_weights_give_a_valid_basis_that_must_be_stored(name):
    weight = DEGENERATE[name]().float()
    basis = compute_bases([weight], 16)[0]
    assert compute_error(basis.triplets.right @ basis.triplets.right.T, torch.eye(16)) < 1e-5
    torch.testing.assert_close(
        basis.triplets.sigma, torch.linalg.svdvals(weight.double())[:16].float(), atol=1e-5, rtol=0
    )
    assert basis.must_store


def test_exact_algorithm_agrees():
    weight = torch.randn(40, 30, device=DEVICE)
    assert (
        compute_error(compute_bases([weight], 5, exact=True)[0].triplets.right, compute_reference_factors(weight, 5)[1])
        < 1e-6
    )


def test_the_callers_modes_change_nothing_and_are_left_as_they_were():
    weight = build_matrix(600, 500, build_slow_decay(500)).float()
    plain, state, threads = compute_bases([weight], 8)[0], torch.get_rng_state(), torch.get_num_threads()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(DEVICE, torch.bfloat16), torch.inference_mode():
            basis = compute_bases([weight], 8)[0]
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert compute_error(basis.triplets.right, plain.triplets.right) < 1e-6
    assert not basis.triplets.right.is_inference()
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


def test_a_weight_with_nan_is_named():
    with pytest.raises(ValueError, match="weight of w holds NaN"):
        compute_bases([torch.full((4, 4), torch.nan)], 2)


def test_the_tf32_setting_still_follows_the_users():
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
    try:
        torch.backends.fp32_precision = "tf32"
        compute_bases([torch.randn(9, 9)], 2)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        torch.backends.fp32_precision = "ieee"
        assert torch.backends.cuda.matmul.fp32_precision == torch.backends.mkldnn.matmul.fp32_precision == "ieee"
    finally:
        torch.backends.fp32_precision = "none"


def build_from_vectors(rows, columns):
    """Kronecker products make large orthogonal factors cheap, so that no full SVD is needed."""
    size = min(rows, columns)
    left, right = (
        torch.kron(
            *(torch.linalg.qr(torch.randn(*shape)).Q.contiguous() for shape in ((side // 64, size // 64), (64, 64)))
        )
        for side in (rows, columns)
    )
    return (left * build_slow_decay(size) @ right.T).to(DEVICE), right.T


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("shape", "count"), [((2048, 2048), 1), ((2112, 4160), 1), ((320, 448), 5)])
def test_the_sizes_of_large_models_on_one_and_two_threads(shape, count, threads):
    weights, expected = zip(*(build_from_vectors(*shape) for _ in range(count)), strict=True)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        matches = compute_bases(weights, 16)
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    for basis, vectors in zip(matches, expected, strict=True):
        assert compute_error((basis.triplets.right.cpu() @ vectors[:16].T).abs(), torch.eye(16)) < 1e-3
        assert compute_error(basis.triplets.sigma, build_slow_decay(16)) < 1e-5
