"""Products that share a kernel with what reduces them: results, plans, and the odd values."""

import numpy as np
import pytest

import refuse
from benchmarks.chained_workloads import CHAINED
from refuse import Spec, nn
from refuse.api import Jitted
from refuse.dtypes import BF16, F16, F32, F64, I8
from refuse.errors import ArgumentError
from refuse.kernel import TINY
from refuse.kernel.target import GPUS
from refuse.passes.chains import find
from tests.support import assert_same, chains as programs, check
from tests.support.chains import CHAINS, Chained, Sizes

GPU_LIKE = ["sim", pytest.param("cuda", marks=pytest.mark.gpu)]
SMALL, LARGE = Sizes(2, 136, 328, 32), Sizes(32, 4096, 4096, 128)
H100, A100 = GPUS["sm_90a"], GPUS["sm_80"]


@pytest.fixture(autouse=True)
def _small_chains_on_the_cpu(monkeypatch):
    monkeypatch.setattr(find, "LIBRARY_BYTES", 0)


def decisions(plan):
    (kernel,) = (kernel for kernel in plan.kernels if kernel.scheduler.startswith("chain"))
    return {decision.topic: decision for decision in kernel.decisions}


def specs(name, sizes, dtype=BF16):
    shapes = CHAINS[name].shapes(*sizes)
    return [Spec(x[0], "int64") if isinstance(x[0], tuple) else Spec(x, dtype) for x in shapes]


def run(name, device, sizes=SMALL, dtype=BF16, target=TINY, **forced):
    """Checks the results of a chain, and returns its decisions."""
    case, target = CHAINS[name], None if device == "cpu" else target
    args = case.arguments(sizes, dtype)
    jitted = Jitted(case.function, device, target).force(chain=True, **forced)
    case.check(jitted(*args), args)
    return decisions(jitted.plan(*args))


# Results


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_matches_numpy(name, device):
    run(name, device)


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("device", GPU_LIKE)
def test_a_ragged_chain_on_ampere(device, name):
    assert run(name, device, Sizes(1, 70, 267, 32), F16, A100)["main loop"].value == "mma"


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["causal", "cross_entropy", "norm_of_each_head", "weights_too"])
@pytest.mark.parametrize(("dtype", "loop"), [(F16, "mma"), (F32, "fma"), (F64, "fma")])
@pytest.mark.parametrize("device", GPU_LIKE)
def test_the_loops_of_single_warps(device, dtype, loop, name):
    run(name, device, Sizes(1, 70, 267, 16), dtype, H100, main_loop=loop)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "name", ["capped_window", "bias_and_padding", "cross_entropy", "weights_too"]
)
@pytest.mark.parametrize("device", GPU_LIKE)
def test_every_tile_of_wgmma(device, name):
    sizes = Sizes(1, 300, 328, 64)
    tile = run(name, device, sizes)["tile"]
    assert len(tile.others) >= 7
    for other in tile.others:
        run(name, device, sizes, tile=other)


@pytest.mark.parametrize("name", ["capped_window", "traced_band"])
@pytest.mark.parametrize("device", GPU_LIKE)
def test_costly_steps_are_all_masked(device, name):
    sizes, tile = Sizes(1, 520, 520, 32), "64x64 overlapped"
    is_costly = name == "capped_window"
    assert run(name, device, sizes, tile=tile)["always mask"].value == is_costly
    run(name, device, sizes, tile=tile, always_mask=not is_costly)


@pytest.mark.sanitize
@pytest.mark.parametrize("size", [8, 32, 80, 96, 128, 256])
@pytest.mark.parametrize("name", ["causal", "einsum_with_heads_inside", "norm_of_each_head"])
def test_head_sizes(name, size, device):
    run(name, device, Sizes(2, 70, 264, size))


@pytest.mark.sanitize
@pytest.mark.parametrize("splits", [2, 3])
@pytest.mark.parametrize("loop", ["wgmma", "mma"])
@pytest.mark.parametrize(
    "name", ["blocks", "divided_late_with_log_sum_exp", "sink", "nearest_centroid", "variance"]
)
@pytest.mark.parametrize("device", GPU_LIKE)
def test_split_rows(device, name, loop, splits):
    """With a mask, some splits have no step of their own."""
    sizes = Sizes(1, 1000 if name == "blocks" else 40, 1000, 32)
    forced = {"main_loop": loop, "split_rows": splits}
    if name == "blocks":
        forced |= {"tile": "128x64", "split_rows": 2}
    run(name, device, sizes, F16, H100, **forced)


@pytest.mark.parametrize("name", ["plain", "grouped_heads", "repeated_heads_causal"])
@pytest.mark.parametrize("device", GPU_LIKE)
def test_decoding_is_split_over_the_keys(device, name):
    assert run(name, device, Sizes(2, 1, 4100, 64), target=H100)["split rows"].value > 1


@pytest.mark.parametrize("device", GPU_LIKE)
def test_tf32_and_integers_use_tensor_cores(device):
    rng = np.random.default_rng(0)
    x, w, v = (rng.integers(-3, 4, shape) for shape in ((70, 64), (300, 64), (300, 16)))
    nearest = refuse.jit(lambda x, w: (x.astype("i4") @ w.T.astype("i4")).argmax(1), device=device)
    args = x.astype(I8), w.astype(I8)
    assert_same(nearest(*args), (x @ w.T).argmax(1))
    assert decisions(nearest.plan(*args))["main loop"].value == "wgmma"
    mlp = refuse.jit(lambda x, w, v: nn.relu(x @ w.T) @ v, device=device, tf32=True).force(
        chain=True
    )
    args = [each.astype(F32) for each in (x, w, v)]
    assert_same(mlp(*args), (np.maximum(x @ w.T, 0) @ v).astype(F32), rtol=0)
    assert decisions(mlp.plan(*args))["main loop"].value == "mma"


@pytest.mark.parametrize("name", ["causal", "traced_band", "grouped_heads", "cross_entropy"])
def test_sizes_that_vary(name, device):
    case = CHAINS[name]
    jitted = refuse.jit(case.function, device=device)
    for sizes in [(2, 100, 304), (2, 130, 400), (3, 170, 520), (2, 1, 900), (2, 90, 100)]:
        args = case.arguments(Sizes(*sizes, 32), BF16)
        case.check(jitted(*args), args)


def test_the_scale_may_be_an_argument(device):
    def scaled(q, k, v, scale=0.25):
        return programs.attend(q @ k.mT * scale, v)

    args, jitted = CHAINS["plain"].arguments(SMALL, BF16), refuse.jit(scaled, device=device)
    for scale in (0.25, -0.5, 0.0):
        case = Chained(lambda *x, scale=scale: scaled(*x, scale), None)
        case.check(jitted(*args, scale), args)


def test_a_result_may_overwrite_an_operand(device):
    def in_place(q, k, v):
        q[...] = programs.causal(q, k, v)

    args = CHAINS["causal"].arguments(SMALL, F16)
    q = args[0].copy()
    refuse.jit(in_place, device=device)(q, *args[1:])
    CHAINS["causal"].check(q, args)


# Odd values


@pytest.mark.parametrize("size", [1e4, 1e6, 1e12])
def test_huge_scores_pick_one_value(size, device):
    """Folded into one FMA, the scale would leave a rounding error at the maximum."""
    q, k, v = CHAINS["plain"].arguments(SMALL, BF16)
    q, k = (q * size).astype(BF16), (k * size).astype(BF16)
    best = (q.astype(F64) @ k.astype(F64).mT).argmax(-1)
    got = refuse.jit(programs.plain, device=device).force(chain=True)(q, k, v)
    assert_same(got, np.take_along_axis(v, best[..., None], 1), rtol=0)


@pytest.mark.parametrize("name", ["causal", "sink", "empty_rows_zeroed", "sigmoid"])
def test_rows_that_are_all_masked_give_what_numpy_gives(name, device):
    run(name, device, Sizes(1, 600, 328, 32))


@pytest.mark.parametrize("odd", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["plain", "sink_as_a_column", "cross_entropy", "nearest_centroid"])
def test_an_odd_score_spoils_its_own_row(name, odd, device):
    case = CHAINS[name]
    args = case.arguments(SMALL, F16)
    args[0][..., 5, 3] = odd
    case.check(refuse.jit(case.function, device=device).force(chain=True)(*args), args)


def test_a_picked_element_keeps_its_bits(device):
    def picked(x, w, labels):
        return np.take_along_axis(-(x @ w.T), labels, 1)

    x, w = np.zeros((64, 32), F32), np.ones((300, 32), F32)
    x[1], x[2] = np.inf, -np.inf
    labels = np.arange(-32, 32)[:, None]
    got = refuse.jit(picked, device=device).force(chain=True)(x, w, labels)
    assert np.asarray(got).tobytes() == picked(x, w, labels).tobytes()


@pytest.mark.parametrize("device", ["sim", "cpu"])
def test_a_label_out_of_range_is_reported(device):
    x, w, labels = CHAINS["cross_entropy"].arguments(SMALL, F16)
    labels[7] = len(w)
    with pytest.raises(IndexError):
        refuse.jit(programs.cross_entropy, device=device).force(chain=True)(x, w, labels)


def test_weights_that_could_overflow_float16_are_divided_first(device):
    def unshifted(q, k, v):
        e = np.exp((q @ k.mT).astype(F32) + 20)
        return (e / e.sum(-1, keepdims=True)).astype(v.dtype) @ v

    args = CHAINS["plain"].arguments(SMALL, F16)
    args[0] /= 4
    jitted = refuse.jit(unshifted, device=device).force(chain=True)
    Chained(lambda q, k, v: nn.softmax(q @ k.mT) @ v, None).check(jitted(*args), args)
    assert decisions(jitted.plan(*args))["passes"].value == 2


def masked_before_and_after(s, v, keeps):
    e = np.where(keeps, np.exp(s - np.where(keeps, s, -np.inf).max(-1, keepdims=True)), 0)
    return normalised(e, v)


def normalised(e, v):
    return (e / e.sum(-1, keepdims=True)).astype(v.dtype) @ v


def powers(s):
    return np.exp(s - s.max(-1, keepdims=True))


def shifted_where_finite(s, v, keeps):
    peak = (s := np.where(np.tri(*s.shape, -70), np.inf, s)).max(-1, keepdims=True)
    peak = np.where(np.isfinite(peak), peak, 0)
    return np.log(np.exp(s - peak).sum(-1, keepdims=True)) + peak


def norm_without_overflow(s, v, keeps):
    top = abs(s := s * 1e25).max(-1, keepdims=True)
    return np.sqrt(np.square(s / top).sum(-1, keepdims=True))


OUT_OF_RANGE = {
    "large scores that are masked": lambda s, v, keeps: masked_before_and_after(
        np.where(keeps, s, s + 1000), v, keeps
    ),
    "NaNs that are masked": lambda s, v, keeps: masked_before_and_after(
        np.where(keeps, s, np.nan), v, keeps
    ),
    "empty rows": lambda s, v, keeps: normalised(np.where(keeps, powers(s), 0), v),
    "empty rows that stay 0": lambda s, v, keeps: np.where(keeps, nn.softmax(s), 0).astype(F16) @ v,
    "small weights that are kept": lambda s, v, keeps: normalised(powers(s * 4) * keeps, v),
    "normalised again": lambda s, v, keeps: normalised(np.tril(nn.softmax(s * 4)), v),
    "shifted by the mean": lambda s, v, keeps: normalised(np.exp(4 * s - s.mean(-1)[:, None]), v),
    "a large gate": lambda s, v, keeps: (nn.softmax(s / 9) * (keeps * 1e5)).astype(F16) @ v,
    "exactly 0 at the maximum": lambda s, v, keeps: (
        (s * 0.3 - (s * 0.3).max(-1, keepdims=True) == 0).astype(F16) @ v
    ),
    "tiny weights": lambda s, v, keeps: normalised(np.exp(s.astype(F64) - 200), v.astype(F32)),
    "tiny weights that are kept": lambda s, v, keeps: normalised(
        powers(s.astype(F64) * 30) * keeps, v.astype(F32)
    ),
    "a tiny factor": lambda s, v, keeps: normalised(
        np.exp((t := s.astype(F64)) - (t.max(-1, keepdims=True) + 200)), v.astype(F32)
    ),
    "only the mask is a product's": lambda s, v, keeps: np.where(
        np.isfinite((t := np.where(s > 0, keeps.astype(F32) * 0.5, -np.inf)).max(-1)[:, None]),
        normalised(powers(t), v),
        0,
    ),
    "infinite scores": shifted_where_finite,
    "a norm": norm_without_overflow,
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_a_factor_that_keeps_a_value_in_range_stays(name, device):
    def fn(q, k, v, keeps):
        return OUT_OF_RANGE[name](programs.wide(q) @ programs.wide(k).T, v, keeps)

    rng = np.random.default_rng(0)
    args = [(rng.integers(-8, 9, (n, 32)) / 4).astype(F16) / 2 for n in (136, 328, 328)]
    args.append(rng.random((136, 328)) < np.linspace(-0.02, 0.1, 136)[:, None])
    Chained(fn, None).check(refuse.jit(fn, device=device).force(chain=True)(*args), args)


def test_scales_that_prevent_an_overflow_stay(device):
    x = np.full((70, 32), 1e20, F32)
    jitted = refuse.jit(lambda x: ((x * 1e-20) @ (x * 1e-20).T).max(1), device=device)
    assert_same(jitted.force(chain=True)(x), np.full(70, 32, F32))
    jitted = refuse.jit(lambda x: ((y := x / x.max()) @ y.T).max(1), device=device)
    assert_same(jitted.force(chain=True)(x), np.full(70, 32, F32))


@pytest.mark.parametrize("window", [0, 1, 100, 2**24, 2**24 + 1, 2**40, -5, -(2**40)])
def test_a_limit_may_be_any_number(window, device):
    def windowed(q, k, v, window):
        i, j = programs.positions(s := programs.scores(q, k))
        return programs.attend(programs.hidden((j <= i) & (i - j < window), s), v)

    args = [*CHAINS["plain"].arguments(Sizes(1, 400, 400, 32), BF16), np.array([window])]
    jitted = refuse.jit(windowed, device=device).force(chain=True)
    Chained(windowed, None).check(jitted(*args), args)
    assert decisions(jitted.plan(*args))["tiles visited"].value == "varies"


def test_a_cache_is_not_read_far_past_its_length(device):
    q, k, v, _ = CHAINS["lengths"].arguments(Sizes(2, 4, 2000, 32), BF16)
    args, spoilt = [q, k, v, np.array([40, 700]).reshape(2, 1, 1)], v.copy()
    spoilt[0, 256:] = spoilt[1, 768:] = np.nan
    jitted = refuse.jit(programs.lengths, device=device).force(chain=True)
    CHAINS["lengths"].check(jitted(q, k, spoilt, args[3]), args)


# Plans


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("name", sorted(set(CHAINS) - {"weights_too"}))
@pytest.mark.filterwarnings("ignore:this product runs without tensor cores")  # without_casts does
def test_nothing_as_large_as_the_scores_is_stored(name, arch):
    case = CHAINS[name]
    sizes = LARGE._replace(m=1024, n=2048) if name == "captured_distances" else LARGE
    plan = refuse.jit(case.function).plan(*specs(name, sizes), arch=arch)
    assert len(plan.kernels) <= 2 + case.others and decisions(plan)
    assert plan.bytes_moved < (1.15 + 2 * case.others) * plan.min_bytes


@pytest.mark.parametrize("arch", ["cpu", "webgpu", "sm_75", "sm_90a"])
@pytest.mark.parametrize("name", ["causal", "sigmoid", "log_sum_exp"])
def test_float32_is_fused_everywhere(name, arch):
    plan = refuse.jit(CHAINS[name].function).plan(*specs(name, LARGE, F32), arch=arch)
    assert decisions(plan) and plan.bytes_moved < 1.1 * plan.min_bytes


def test_the_division_stays_in_a_chain_however_many_keys_it_has():
    arguments = specs("causal", LARGE._replace(m=1024, n=1 << 20))
    assert len(refuse.jit(CHAINS["causal"].function).plan(*arguments, arch="sm_90a").kernels) == 1


@pytest.mark.parametrize("size", ["full", "other"])
@pytest.mark.parametrize("name", CHAINED)
def test_a_workload_stores_no_scores(name, size):
    case = CHAINED[name].case(size)
    plan = refuse.jit(case.function).plan(*case.specs(), arch="sm_90a")
    assert len(plan.kernels) <= 2 and plan.bytes_moved < 1.1 * plan.min_bytes


@pytest.mark.parametrize(
    ("name", "visited"),
    [
        ("causal", "52%"),
        ("causal_by_adding", "52%"),
        ("relu_with_tril", "52%"),
        ("sigmoid", "52%"),
        ("prefix", "52%"),
        ("capped_window", "6%"),
        ("traced_band", "9%"),
        ("blocks", "7%"),
    ],
)
def test_empty_tiles_are_skipped(name, visited):
    jitted = refuse.jit(CHAINS[name].function).force(tile="128x128 overlapped")
    made = decisions(jitted.plan(*specs(name, LARGE), arch="sm_90a"))
    assert made["tiles visited"].value == visited
    assert visited != "52%" or made["pairs"].value


def test_a_captured_bias_may_hold_its_mask(device):
    def with_slopes(q, k, v):
        i, j = programs.positions(s := programs.scores(q, k))
        bias = np.where(j <= i, np.array([0.5, 0.1])[:, None, None] * (j - i), -np.inf)
        return programs.attend(s + bias.astype(s.dtype), v)

    args = CHAINS["plain"].arguments(Sizes(2, 400, 400, 32), BF16)
    jitted = refuse.jit(with_slopes, device=device)
    Chained(with_slopes, None).check(jitted(*args), args)
    assert "tiles visited" in decisions(jitted.plan(*args))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("device", GPU_LIKE)
def test_tma_brings_a_bias_of_32_bits_unrounded(device, dtype):
    def biased(q, k, v, bias):
        return programs.attend(programs.scores(q, k) + (bias - 40000).astype(np.float32), v)

    bias = np.random.default_rng(0).integers(39996, 40004, (136, 328)).astype(dtype)
    args = [*CHAINS["plain"].arguments(SMALL, BF16), bias]
    jitted = Jitted(biased, device, TINY).force(chain=True)
    Chained(biased, None).check(jitted(*args), args)
    (kernel,) = jitted.plan(*args).kernels
    assert [x.tf32 for x in kernel._scheduled.kernel.maps if x.buffer.name == "bias"] == [False]


@pytest.mark.parametrize("depths", [(520, 16), (16, 520)])
@pytest.mark.parametrize("device", GPU_LIKE)
def test_a_deep_maker_beside_a_shallow_one(device, depths):
    def function(q, k, q2, k2):
        wide = [x.astype(np.float32) for x in (q, k, q2, k2)]
        return (wide[0] @ wide[1].T + wide[2] @ wide[3].T).max(-1)

    rng = np.random.default_rng(0)
    args = [rng.integers(-2, 3, (rows, n)).astype(F16) for n in depths for rows in (128, 200)]
    jitted = Jitted(function, device, H100).force(chain=True)
    assert_same(jitted(*args), function(*args), rtol=0)
    assert decisions(jitted.plan(*args))["main loop"].value == "wgmma"


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("device", GPU_LIKE)
def test_split_rows_store_a_value_that_their_folds_use_too(device, in_place):
    def with_a_sink(q, k, v, sink):
        peak = np.maximum((s := q @ k.T).max(-1, keepdims=True), sink)
        total = (e := np.exp(s - peak)).sum(-1, keepdims=True) + np.exp(sink - peak)
        result = e / total @ v
        if in_place:
            sink[...] = total
        return result, total

    rng = np.random.default_rng(0)
    args = [rng.standard_normal(shape, F32) for shape in ((70, 8), (400, 8), (400, 24), (70, 1))]
    copies = [x.copy() for x in args]
    found = refuse.jit(with_a_sink, device=device).force(chain=True, split_rows=2)(*copies)
    expected = with_a_sink(*args)
    for got, want in zip((*found, copies[3]), (*expected, args[3]), strict=True):
        assert_same(got, want, rtol=1e-4, atol=1e-5)


def test_decoding_between_two_limits_is_split():
    def padded(q, k, v, start, end):
        _, j = programs.positions(s := programs.scores(q, k))
        return programs.attend(programs.hidden((start <= j) & (j < end), s), v)

    limits = [Spec((8, 1, 1), "int32")] * 2
    plan = refuse.jit(padded).plan(*specs("plain", Sizes(8, 1, 32768, 64)), *limits, arch="sm_90a")
    assert decisions(plan)["split rows"].value >= 8


def test_a_slice_that_spares_little_costs_no_copy():
    arrays = Spec((8, 1024, 4096), F16), Spec((4096, 4096), F16)
    assert len(refuse.jit(lambda x, w: (x @ w)[:, :-1]).plan(*arrays, arch="sm_90a").kernels) == 1


def test_a_slice_that_may_have_one_row_is_exported(tmp_path):
    x = Spec((refuse.Dim("b", max=2), refuse.Dim("t", max=4), 16), F32)
    fn = refuse.jit(lambda x, w: (x[:, :-1] @ w).max(-1).sum())
    fn.export(tmp_path / "loss.refuse", x, Spec((16, 80), F32), arch="cpu")
    assert (
        refuse.load(tmp_path / "loss.refuse")(np.ones((1, 2, 16), F32), np.ones((16, 80), F32))
        == 16
    )


def test_a_finite_mask_skips_nothing():
    name = "causal_by_a_large_number"
    plan = refuse.jit(CHAINS[name].function).plan(*specs(name, LARGE), arch="sm_90a")
    visited = decisions(plan)["tiles visited"]
    assert visited.value == "100%" and "-inf" in visited.reason


def test_the_report_gives_the_test_of_profit():
    x, narrow, wide = (Spec((n, 4096), F16) for n in (65536, 128, 4096))
    normed = refuse.jit(lambda x, w: nn.layer_norm(x @ w.T, len(w)))
    fused, apart = (normed.plan(x, w, arch="sm_90a") for w in (narrow, wide))
    assert (len(fused.kernels), len(apart.kernels)) == (1, 2)
    assert all("a chain should take" in " ".join(x.explain().split()) for x in (fused, apart))
    assert len(normed.force(chain=True).plan(x, wide, arch="sm_90a").kernels) == 1
    assert len(normed.force(chain=False).plan(x, narrow, arch="sm_90a").kernels) == 2


def test_the_choices_of_separate_kernels_can_still_be_forced():
    jitted, args = refuse.jit(programs.plain), specs("plain", LARGE)
    assert len(jitted.force(threads_per_row=64).plan(*args, arch="sm_90a").kernels) == 3
    with pytest.raises(ArgumentError, match="overlapped"):
        jitted.force(tile="3x3").plan(*args, arch="sm_90a")


# Products that are split, joined, or share an operand


def halves(x, w, bias):
    gate, up = np.split(x @ w + bias, 2, -1)
    return np.maximum(gate, 0) * up


def interleaved(x, w, bias):
    both = x @ w
    return both[..., ::2] * both[..., 1::2]


def shared_right(x, w, bias):
    return (x @ w) * (x[::-1] @ w)


def trimmed(x, w, bias):
    return np.maximum(x @ w + bias, 0)[1:, 3:-1, :100]


def last_rows(x, w, bias):
    return (x @ np.broadcast_to(w, (2, *w.shape)) - bias)[:, -1]


def joined(x, w, bias):
    return np.maximum(np.concatenate([x @ w[:, :64], x[::-1] @ w[:, 64:]], -1) + bias, 0)


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize(
    ("fn", "kernels"),
    [(halves, 1), (interleaved, 1), (shared_right, 1), (joined, 2), (trimmed, 1), (last_rows, 1)],
)
def test_parts_of_products_stay_in_their_tiles(fn, kernels, dtype, device):
    rng = np.random.default_rng(0)
    args = [rng.integers(-1, 2, shape).astype(dtype) for shape in ((2, 70, 40), (40, 176), (176,))]
    check(fn, *args, device=device, rtol=0)
    assert len(refuse.jit(fn).plan(*args, arch="sm_90a").kernels) == kernels


@pytest.mark.parametrize("loop", ["wgmma", "mma", "fma"])
@pytest.mark.parametrize("device", GPU_LIKE)
def test_two_left_operands_in_every_main_loop(device, loop):
    rng = np.random.default_rng(0)
    args = [rng.integers(-1, 2, shape).astype(F16) for shape in ((200, 136), (200, 136), (136, 72))]
    jitted = Jitted(lambda x, y, w: x @ w - 2 * (y @ w), device, TINY, {"main loop": loop})
    assert_same(jitted(*args), (args[0] - 2 * args[1]) @ args[2], rtol=0)
    assert len(jitted.plan(*args).kernels) == 1


def test_a_weighted_sum_of_powers_reads_a_long_row_once(device):
    def weighted(x, w):
        e = np.exp(x - x.max(-1, keepdims=True))
        return (e * w).sum(-1) / e.sum(-1)

    x, w = np.random.default_rng(0).uniform(1, 9, (2, 3, 40_001)).astype(F32)
    jitted = Jitted(weighted, device, None if device == "cpu" else TINY)
    assert_same(jitted(x, w), weighted(x, w))
    plan = refuse.jit(weighted).plan(*[Spec((64, 1 << 22), F32)] * 2, arch="sm_90a")
    assert plan.bytes_moved < 1.01 * plan.min_bytes
