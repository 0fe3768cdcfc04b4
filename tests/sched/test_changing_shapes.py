"""A size that changes from call to call costs few plans, and every size gets right results."""

import math

import numpy as np
import pytest

import refuse
from refuse import nn
from refuse.api import Jitted
from refuse.dtypes import BF16, F16, F32
from refuse.frontends.numpy import frozen
from refuse.jitting import plans
from refuse.kernel.target import H100, TINY
from refuse.kernel.text import as_text
from refuse.runtime import trees
from refuse.simulator import Simulator
from tests.support import assert_same, forget_kernels, widen
from tests.support.dry_runs import dry_run


class CountingEmitter:
    """Counts the kernels that would be compiled for an H100."""

    target = H100

    def __init__(self):
        self.version, self.loaded = f"counting {np.random.default_rng().random()}", []

    def translate(self, kernel):
        return b"code"

    def load(self, kernel, code):
        self.loaded.append(kernel)


def compiles(fn, calls):
    emitter = CountingEmitter()
    dry_run(fn, calls, emitter)
    return len(emitter.loaded)


def layer_norm(x, *weights):
    return nn.layer_norm(x, x.shape[-1:], *weights)


def spec(*shape):
    return refuse.Spec(shape, BF16)


ROW_COUNTS = {
    "consecutive": range(1, 201),
    "large": range(5000, 5000 + 200 * 37, 37),
    "scattered": np.random.default_rng(0).permutation(np.geomspace(2, 1e5, 200)).astype(int),
}


@pytest.mark.parametrize("counts", ROW_COUNTS)
@pytest.mark.parametrize("width", [128, 1000, 4096])
def test_200_row_counts_through_a_norm_compile_at_most_six_kernels(counts, width):
    calls = [(spec(int(rows), width), spec(width), spec(width)) for rows in ROW_COUNTS[counts]]
    assert compiles(layer_norm, calls) <= 6


@pytest.mark.parametrize("counts", ROW_COUNTS)
def test_200_row_counts_through_a_product_compile_at_most_six_kernels(counts):
    calls = [(spec(int(rows), 1024), spec(1024, 4096), spec(4096)) for rows in ROW_COUNTS[counts]]
    assert compiles(lambda x, w, bias: nn.gelu(x @ w + bias), calls) <= 6


def test_a_growing_softmax_compiles_about_once_per_doubling():
    widths = [*range(16, 300), *range(300, 4097, 29)]
    assert compiles(nn.softmax, [(spec(32, width),) for width in widths]) <= 8 + 2


def test_a_large_growing_softmax_has_an_aligned_kernel_and_one_for_the_rest():
    widths = range(600, 16384, 77)
    assert compiles(nn.softmax, [(spec(8192, width),) for width in widths]) <= 1 + 2 * 10  # buckets


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: nn.softmax(x.T / math.sqrt(len(x))),
        lambda x: nn.softmax(x * np.arange(len(x), dtype=BF16)[:, None], 0),
        lambda x: layer_norm(x.reshape(len(x), 4, -1) + np.ones((len(x), 1, 1), BF16)),
    ],
)
def test_a_function_that_needs_the_number_shares_its_kernels(fn):
    assert compiles(fn, [(spec(rows, 64),) for rows in range(20, 60)]) <= 6


def rows_of(width, dtype=F32):
    return lambda n: [((n, width), dtype)]


@pytest.mark.parametrize("fn", [np.std, nn.softmax, layer_norm, np.argmax])
def test_a_split_row_may_change_its_length(fn, device):
    jitted, rng = refuse.jit(fn, device=device), np.random.default_rng(0)
    for n in (100_000, 80_000, 80_001, 131_072):
        x = rng.standard_normal(n).astype(F32)
        assert_same(jitted(x), fn(x), atol=1e-5)


def product(dtype):
    return lambda n: [((n, 72), dtype), ((72, 136), dtype), ((136,), dtype)]


FAMILIES = {
    "flat": (lambda x: x * 2 + 1, lambda n: [((n * 7,), F16)]),
    "bias": (np.add, lambda n: [((n, 24), F32), ((24,), F32)]),
    "short norm": (layer_norm, rows_of(17, F16)),
    "norm": (layer_norm, rows_of(256)),
    "long norm": (nn.softmax, rows_of(2051)),
    "column sum": (lambda x: x.sum(0), rows_of(40)),
    "both sums": (lambda x: (x - x.mean(1, keepdims=True), x.sum(0)), rows_of(64)),
    "growing softmax": (nn.softmax, lambda n: [((5, n), F32)]),
    "growing argmax": (lambda x: x.argmax(1), lambda n: [((3, 9 * n), F32)]),
    "transpose": (lambda x: x.T.copy(), rows_of(48)),
    "scan": (lambda x: x.cumsum(1), lambda n: [((4, 3 * n), F32)]),
    "half product": (lambda x, w, bias: x @ w + bias, product(F16)),
    "single product": (lambda x, w, bias: x @ w + bias, product(F32)),
}


@pytest.mark.parametrize("small_target", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_size_is_right(name, small_target, device):
    fn, shapes = FAMILIES[name]
    jitted = Jitted(fn, device, TINY if small_target and device != "cpu" else None)
    rng = np.random.default_rng(0)
    for n in (40, 41, 64, 1, 2, 3, 129, 65, 300, 40):
        arrays = [rng.standard_normal(shape).astype(dtype) for shape, dtype in shapes(n)]
        actual, expected = jitted(*arrays), fn(*map(widen, arrays))
        if not isinstance(actual, tuple):
            actual, expected = (actual,), (expected,)
        for got, want in zip(actual, expected, strict=True):
            scale = np.abs(want).max() * (1e-3 if got.dtype == F16 else 2e-6)
            assert_same(got, want.astype(got.dtype), atol=scale)


def traces_of(jitted, *args):
    before = refuse.cache_info().traces
    return jitted(*args), refuse.cache_info().traces - before


def attend(q, keys, values):
    return nn.softmax(q @ keys.mT * q.shape[-1] ** -0.5) @ values


def test_a_growing_cache_is_seldom_traced(device):
    rng, jitted, traced = np.random.default_rng(0), refuse.jit(attend, device), []
    q, (keys, values) = rng.random((2, 1, 16), F32), rng.random((2, 2, 128, 16), F32)
    for n in range(1, 100):
        result, traces = traces_of(jitted, q, keys[:, :n], values[:, :n])
        assert_same(result, attend(q, keys[:, :n], values[:, :n]))
        traced += [n] if traces else []
    assert len(traced) <= 6, traced


def in_a_set(x):
    return x * (2 if x.shape[0] in {4, 8} else 3)


def exact_type(x):
    return x * (2 if type(x.shape[0]) is int else 3)


def swallowing(x):
    try:
        return x * int(x.shape[0]) if x.shape[0] % 2 == 0 else x
    except Exception:
        return -x


USES_OF_A_SIZE = {
    "set": in_a_set,
    "type": exact_type,
    "type's kind": lambda x: x * (2 if np.issubdtype(type(x.size), np.integer) else 3),
    "type's name": lambda x: x * len(type(x.size / 2).__name__),
    "types": lambda x: x * len(set(map(type, x.shape))),
    "swallowing": swallowing,
    "isinstance": lambda x: x * (2 if isinstance(x.shape[0], int) else 3),
    "text": lambda x: (x * len(str(x.shape[0])), f"{x.shape}"),
    "len": lambda x: x / len(x),
    "loop": lambda x: sum(row for row in x),
    "list": lambda x: np.stack([x[0]] * x.shape[0]),
    "sqrt": lambda x: (x * math.sqrt(x.shape[0]), x * np.sqrt(x.shape[0]), x * x.shape[0] ** 0.5),
    "prod": lambda x: x.reshape(np.prod(x.shape)),
    "branch": lambda x: x * 2 if x.shape[0] > 6 else x[:1],
    "bits": lambda x: x * (x.shape[0] & 3) * x.shape[0].bit_length(),
    "returned": lambda x: (x.shape, x.size / 2, {"rows": x.shape[0], x.shape[0]: 1}),
    "numpy integer": lambda x: x.astype(np.int8) * (np.int16(2) * x.shape[0]),
    "table": lambda x: x * (np.arange(3, dtype=F32) / x.shape[0]),
    "power": lambda x: x ** x.shape[0],
    "halving": lambda x: x[: 1 << (x.shape[0].bit_length() - 1)],
}


@pytest.mark.parametrize("name", USES_OF_A_SIZE)
def test_a_size_acts_as_its_number(name):
    fn = USES_OF_A_SIZE[name]
    jitted = refuse.jit(fn, "sim")
    for n in (3, 5, 4, 9, 8, 10, 1, 6):
        x = np.linspace(0, 2, 3 * n, dtype=F32).reshape(n, 3)
        actual, expected = (trees.leaves([f(x)]) for f in (jitted, fn))
        assert list(map(type, actual)) == list(map(type, expected))
        assert_same(actual, expected)


def test_a_size_that_is_kept_stays_its_number():
    seen = []
    jitted = refuse.jit(lambda x: seen.append(x.shape[0]) or x * seen[-1], "sim")
    with pytest.warns(refuse.RefuseWarning, match="changes seen"):
        jitted(np.ones(5)), jitted(np.ones(7))
    assert (seen, seen[1] + 1, {seen[1]}, f"{seen[1]:03}") == ([5, 7], 8, {7}, "007")
    assert_same(refuse.jit(lambda x: x[: seen[1]] * seen[1], "sim")(np.ones(9)), np.full(7, 7.0))


def test_a_float_that_came_from_a_size_may_be_kept():
    kept = {}

    def scaled(x):
        if kept.get("rows") != x.shape[0]:
            kept.update(rows=x.shape[0], scale=1 / x.shape[0])
        return x * kept["scale"] + np.sqrt(kept["scale"] * 4), kept["scale"]

    jitted = refuse.jit(scaled, "sim")
    with pytest.warns(refuse.RefuseWarning, match="changes kept"):
        for rows, cols in (2, 3), (4, 3), (4, 5), (4, 6), (8, 7):
            y, scale = jitted(np.ones((rows, cols)))
            assert_same(y, np.full((rows, cols), 1 / rows + math.sqrt(4 / rows)))
            assert scale == 1 / rows
    assert (kept["scale"] * 2, float(kept["scale"]), repr(kept["scale"])) == (0.25, 0.125, "0.125")


def test_a_plan_says_why_its_sizes_are_fixed():
    jitted = refuse.jit(exact_type, "sim")
    for x in X[0, :5], X[0, :6], X[0, :7]:
        before = jitted.plan(x).explain()
        jitted(x)
        assert before == jitted.plan(x).explain()
    assert "Each size is planned anew: exact_type uses type()" in before


def test_a_new_size_sees_a_large_state_change_even_in_a_busy_loop(monkeypatch):
    monkeypatch.setattr(frozen, "SHARE", 10**9)
    weights = np.ones((200, 200))
    jitted = refuse.jit(lambda x: x @ weights, "cpu")
    for n in 5, 6, 7, 7, 7:
        jitted(np.ones((n, 200)))
    weights *= 2
    assert_same(jitted(np.ones((8, 200))), np.full((8, 200), 400.0))


def test_a_new_size_sees_state_that_has_changed():
    state = {"scale": 2}
    jitted = refuse.jit(lambda x: x * state["scale"], "sim")
    jitted(np.ones(5)), jitted(np.ones(6)), jitted(np.ones(7))
    state["scale"] = 3
    assert_same(jitted(np.ones(8)), np.full(8, 3.0))


def test_a_variant_holds_only_for_the_floats_that_it_has_read():
    jitted = refuse.jit(lambda x, p: x * (p if x.shape[0] < 6 else int(p)), "sim")
    for n, p in (4, 1.5), (5, 2.5), (7, 2.5), (8, 3.5), (9, 2.5), (3, 4.5):
        assert_same(jitted(np.ones(n), p), np.full(n, p if n < 6 else float(int(p))))


def test_an_error_at_a_new_size_names_its_numbers():
    jitted = refuse.jit(np.add, "sim")
    jitted(np.ones(3), np.ones(3)), jitted(np.ones(4), np.ones(4))
    with pytest.raises(refuse.RefuseError, match=r"\(5,\) \(6,\)"):
        jitted(np.ones(5), np.ones(6))
    assert_same(jitted(np.ones(5), np.ones(1)), np.full(5, 2.0))
    assert traces_of(jitted, np.ones(9), np.ones(9))[1] == 0


def test_each_layout_keeps_its_own_strides():
    jitted, memory = refuse.jit(lambda x: x.sum(1), "sim"), np.arange(4000.0)
    for n in (8, 9, 10, 11):
        whole = memory[: n * 2 * n].reshape(n, 2 * n)
        for x in whole, whole.T, whole[:, :5], whole[::-1], np.broadcast_to(whole[0], (3, 2 * n)):
            result, traces = traces_of(jitted, x)
            assert_same(result, x.sum(1))
            assert n < 11 or not traces


# Earlier calls

X = np.random.default_rng(0).standard_normal((8, 1000)).astype(F32)


@pytest.mark.parametrize("fn", [lambda x: x.sum(1), nn.softmax, lambda x: (x / 3).astype(F16)])
def test_without_dynamic_no_bit_depends_on_earlier_calls(fn, device):
    seasoned = refuse.jit(device=device, dynamic=False)(fn)
    for shape in (8, 500), (3, 1000), (8, 996):
        seasoned(np.ones(shape, F32))
    assert seasoned(X).tobytes() == refuse.jit(fn, device, dynamic=False)(X).tobytes()


@pytest.fixture
def launches(monkeypatch):
    """The kernel that the simulator runs at each launch, and the one that gives its sizes."""
    seen, launch = [], Simulator.launch

    def noting(self, kernel, sizes, *rest):
        seen.append((kernel, sizes))
        launch(self, kernel, sizes, *rest)

    monkeypatch.setattr(Simulator, "launch", noting)
    forget_kernels()
    return seen


@pytest.mark.parametrize("dynamic", [True, False])
def test_the_simulator_runs_kernels_whose_sizes_are_parameters(dynamic, launches):
    jitted = refuse.jit(lambda x: x * 2, "sim", dynamic=dynamic)
    for n in (600, 700, 800, 900):
        assert_same(jitted(X[0, :n]), X[0, :n] * 2)
    distinct = {kernel for kernel, _ in launches}
    expected = (2, True) if dynamic else (4, False)
    assert (len(distinct), any(kernel.scalars for kernel in distinct)) == expected


def test_a_plan_shows_what_runs_and_changes_nothing(launches):
    jitted = refuse.jit(lambda x: x.sum(1), "sim")
    first = jitted.plan(X).explain()
    jitted.plan(X[:, :300])
    assert jitted.plan(X).explain() == first
    jitted(X[:, :500].copy())
    (planned,) = jitted.plan(X).kernels
    jitted.profile(X), jitted(X)
    assert {sizes.grid for _, sizes in launches[1:]} == {planned.grid[0]}
    running, _ = launches[-1]
    assert running.scalars and planned.ir.splitlines()[2:] == as_text(running).splitlines()[2:]
    assert jitted.plan(X).explain() != first == jitted.plan(X, arch="sm_90a").explain()


def test_the_plan_in_use_is_the_last_to_go(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 4)
    jitted, traces = refuse.jit(np.negative, "sim", dynamic=False), refuse.cache_info().traces
    for n in range(2, 12):
        jitted(X), jitted(X[0, :n])
    assert refuse.cache_info().traces == traces + 11


@pytest.mark.parametrize(
    "fn", [np.exp, nn.softmax, lambda x: x[::2].sum(1), lambda x: x.cumsum(1), lambda x: x @ x.T]
)
def test_a_variant_reports_the_bytes_of_the_call(fn):
    jitted, x = refuse.jit(fn, "sim"), np.ones((40, 24), F32)
    jitted(x[:9, :7].copy())
    jitted(x)
    varying, fixed = jitted.plan(x), refuse.jit(fn, "sim").plan(x)
    assert "The figures are for" in varying.explain()
    assert (varying.bytes_moved, varying.min_bytes) == (fixed.bytes_moved, fixed.min_bytes)


@pytest.mark.parametrize("device", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_products_share_no_code_if_their_tensor_maps_view_other_arguments(device):
    def gated(x, y, v, w):
        return (x[0] @ v[0]) * (x[0] @ v[1]), (y[0] @ y[1]) * (y[0] @ w[1])

    args = np.random.default_rng(0).integers(-1, 2, (4, 2, 128, 128)).astype(F16)
    for got, want in zip(refuse.jit(gated, device)(*args), gated(*args), strict=True):
        assert_same(got, want)


def test_a_quotient_of_quotients_does_not_overflow(device):
    """Over all sizes, the least value of this index's numerator is near the end of 64 bits."""

    def fn(x, y):
        flat = (x + y).reshape(-1)
        return np.lib.stride_tricks.sliding_window_view(np.maximum(flat[:-1], flat[1:]), 3)

    jitted = refuse.jit(fn, device=device)
    for shape in [(254, 360), (260, 344)]:
        x = np.broadcast_to(np.arange(shape[0], dtype=np.int32)[:, None], shape)
        assert_same(jitted(x, np.ones(shape, np.int32)), fn(x, np.ones(shape, np.int32)))
