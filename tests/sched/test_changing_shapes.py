"""A size that changes from call to call costs few compiles, and every size gets right results."""

import numpy as np
import pytest

import refuse
from refuse import nn
from refuse.api import Jitted
from refuse.compile import schedule
from refuse.dtypes import BF16, F16, F32
from refuse.jitting import plans
from refuse.jitting.kernels import emit_all
from refuse.kernel.target import H100, TINY
from refuse.kernel.text import as_text
from refuse.sched.sizes import SizeHistory
from refuse.simulator import Simulator
from tests.support import assert_same, forget_kernels, widen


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
    emitter, history, jitted = CountingEmitter(), SizeHistory(), refuse.jit(fn)
    for specs in calls:
        graph = jitted._trace(specs, {}).graph
        emit_all(emitter, True, schedule(graph, H100, history=history).kernels)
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
    assert compiles(nn.softmax, [(spec(8192, width),) for width in widths]) <= 4 + 2 * 5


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
    jitted, traces = refuse.jit(np.negative, "sim"), refuse.cache_info().traces
    for n in range(2, 12):
        jitted(X), jitted(X[0, :n])
    assert refuse.cache_info().traces == traces + 11
