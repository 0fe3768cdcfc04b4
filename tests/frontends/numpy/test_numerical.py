"""Cross products, covariances, finite differences and convolutions, compared with NumPy."""

import itertools

import numpy as np
import pytest

import refuse
from refuse.dtypes import BOOL, F16, F32, F64, I8, I64
from refuse.errors import RefuseError, UnsupportedError
from tests import support
from tests.frontends.numpy.test_arrays import arguments, function
from tests.support.interpreter import Interpreted, check, run

pytestmark = pytest.mark.filterwarnings("ignore:Arrays of 2-dimensional", "ignore::RuntimeWarning")

CALLS = [
    "np.cross(x[..., :3], v[1:]), np.cross(x, x[::-1], axis=1), np.cross(m[:3], i, 0, axisc=0)",
    "np.linalg.cross(x, x[:1, ::-1], axis=1), np.cross(v[:3], [1, 0, 2])",
    "np.kron(m, x), np.kron(x, v), np.kron(v, i), np.kron(m, 2), np.kron(v[0], v[1])",
    "np.kron(np.eye(2), m.T), np.kron(m[:0], m)",
    "np.cov(m), np.cov(m, rowvar=False), np.cov(v), np.cov(m, m[0], bias=True), np.cov(m, ddof=2)",
    "np.cov(m, v, False), np.cov(m[:1], rowvar=False), np.cov(m[:0]), np.cov(m, dtype='f4')",
    "np.cov(m, fweights=[1, 2, 0, 3, 1]), np.cov(m.T, aweights=v), np.cov(m, ddof=7)",
    "np.cov(m[:, :3], fweights=abs(i), aweights=[0.5, 1, 2]), np.cov(v, aweights=v, dtype='f4')",
    "np.corrcoef(m), np.corrcoef(v), np.corrcoef(m, v, False), np.corrcoef(m, dtype='f4')",
    "*np.gradient(x), np.gradient(v, 0.1), *np.gradient(m, 2, 0.5), np.gradient(x, axis=-1)",
    "*np.gradient(m, np.float64(0.3), edge_order=2), np.gradient(m, v[0], axis=0)",
    "*np.gradient(m, [0, 1, 3, 7], np.arange(5) / 2), np.gradient(x, i, axis=1, edge_order=2)",
    "np.gradient(x, [0.5, 2.0], axis=0), np.gradient(v, [1, 2, 4, 4.5], edge_order=2)",
    "np.polyval(v, x), np.polyval([1, 2, 3], x), np.polyval([0.5, 2], m), np.polyval(v, 2)",
    "np.polyval(m, m[0]), np.polyval([], x), np.polyval(v, v[0]), np.polyval(np.poly1d([2, 1]), v)",
    "np.convolve(v, [1, 2]), np.convolve(v, 3), np.convolve(i, v, 'same'), np.correlate(m[0], v)",
    "np.linspace(v, m.T, 4), np.linspace(0, v[0], 3, False), np.linspace(v, 9, 1, axis=1)",
    "*np.linspace(v, 9, 3, retstep=True), np.linspace(v, 9, 0), np.linspace(v, 9, 3, dtype=int)",
    "np.linalg.outer(v, i), np.linalg.vecdot(x, x, axis=1), np.linalg.diagonal(x, offset=1)",
    "np.linalg.trace(x), *(np.linalg.matrix_power(x[..., :3], n) for n in (0, 1, 2, 5))",
    "*(np.linalg.matrix_norm(x, ord=p) for p in ('fro', 1, -1, np.inf, -np.inf))",
    "np.linalg.norm(x, 1, (2, 0), True), np.linalg.matrix_norm(x, keepdims=True)",
]


@pytest.mark.parametrize("source", CALLS)
def test_call(source):
    fn = function(source)
    for dtype in (F16, F32, F64, I8, I64):
        args = arguments(dtype)
        with np.errstate(all="ignore"):
            got, want = run(fn, *args), fn(*args)
        atol = {F16: 1e-2, F64: 1e-12}.get(dtype, 1e-6)  # some of these cancel
        support.assert_same(got, want, atol=atol)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) >= "2.5.0", reason="NumPy has dropped them")
def test_cross_products_of_pairs():
    fn = function("np.cross(m[:, :2], v[:2]), np.cross(x, v[:3], 0), np.cross(v[:3], m[:, :2])")
    with pytest.warns(DeprecationWarning):
        Interpreted(fn, *arguments())
    check(fn, *arguments())


@pytest.mark.parametrize("slide", [np.convolve, np.correlate])
def test_every_mode_and_length(slide):
    def fn(a, v):
        return [slide(a, v, mode) for mode in ("full", "same", "valid")]

    for n, width in itertools.product((1, 2, 5, 6), repeat=2):
        check(fn, np.arange(1.0, n + 1) ** 2, np.arange(2.0, width + 2))
    check(fn, np.ones(5), np.array([np.inf, 1, 2]))
    for dtype in (BOOL, I8, F16):
        check(fn, np.array([0, 90, 0, 0, 70]).astype(dtype), np.array([3, 0, 2]).astype(dtype))


def test_even_coordinates_skip_the_middle_point():
    f = np.array([1, 2, np.nan, 4, 6])
    check(np.gradient, f, np.arange(5.0))
    check(np.gradient, f, np.arange(5.0) ** 2)


def test_traced_weights_that_numpy_refuses_give_nan():
    m, bad = np.eye(3), np.array([1, 2, -1.0])
    assert np.isnan(run(lambda m, w: np.cov(m, aweights=w), m, bad)).all()
    assert np.isnan(run(lambda m, w: np.cov(m, fweights=w), m, bad + 1.5)).all()


MISTAKES = [
    "np.cross(v, v)",
    "np.cross(v[0], i)",
    "np.cross(i, i, axisa=1)",
    "np.cross(i, i, axisc=1)",
    "np.cross(i > 0, i > 1)",
    "np.cross(m[:, :3], m[:2, :3])",
    "np.linalg.cross(v[:2], v[:2])",
    "np.cov(x)",
    "np.cov(m, v)",
    "np.cov(m, ddof=0.5)",
    "np.cov(m, dtype=int)",
    "np.cov(m, fweights=v.astype(int))",
    "np.cov(v, fweights=[1, 1, 1, 0.5])",
    "np.cov(v, aweights=[1, 1, 1, -1])",
    "np.cov(v, aweights=[0, 0, 0, 0])",
    "np.gradient(m, 1, 2, 3)",
    "np.gradient(m, v)",
    "np.gradient(v, i)",
    "np.gradient(v, m)",
    "np.gradient(v[:1])",
    "np.gradient(v > 1)",
    "np.gradient(x, edge_order=2)",
    "np.gradient(v, edge_order=3)",
    "np.gradient(v, axis=1)",
    "np.polyval(v[0], x)",
    "np.convolve(m, v)",
    "np.convolve(v[:0], v)",
    "np.convolve(v, v, 'most')",
    "np.correlate(v, v[0])",
    "np.linspace(v, 1, -1)",
    "np.linspace(v, 1, 2.5)",
    "np.linalg.outer(m, v)",
    "np.linalg.matrix_power(m, 2)",
    "np.linalg.matrix_norm(m, ord=3)",
]


@pytest.mark.parametrize("source", MISTAKES)
def test_errors_derive_from_numpys(source):
    fn = function(source)
    with pytest.raises((TypeError, ValueError, RuntimeError, ZeroDivisionError)) as numpys:
        fn(*arguments())
    with pytest.raises(TypeError if "UFunc" in numpys.type.__name__ else numpys.type) as ours:
        Interpreted(fn, *arguments())
    assert isinstance(ours.value, RefuseError)
    assert not isinstance(ours.value, UnsupportedError)


def several(points, taps, step, dtype=F32):
    signal = points[:, 0]
    return (
        np.cross(points, points[::-1]),
        np.kron(points, taps),
        np.corrcoef(points, rowvar=False, dtype=dtype),
        np.gradient(points, step, axis=0, edge_order=2),
        np.polyval(taps, signal),
        np.convolve(signal, taps, "same"),
        np.correlate(signal, signal, "full"),
    )


def test_on_a_device_as_sizes_and_floats_change(device):
    rng, jitted = np.random.default_rng(0), refuse.jit(several, device=device)
    for n in (37, 45, 43):
        args = rng.random((n, 3), F32), rng.random(4, F32), 10 / n
        traces = refuse.cache_info().traces
        support.assert_same(jitted(*args), several(*args), atol=1e-5)
    assert refuse.cache_info().traces == traces


@pytest.mark.webgpu
def test_float32_needs_no_float64():
    rng = np.random.default_rng(0)
    support.check(
        several, rng.random((9, 3), F32), rng.random(4, F32), 0.5, device="webgpu", atol=1e-5
    )


def test_gradients_match_finite_differences():
    def loss(points, taps):
        return sum(np.sin(each).sum() for each in several(points, taps, 0.5, F64))

    rng = np.random.default_rng(0)
    args, nudges = ([rng.random((6, 3)), rng.random(4)] for _ in range(2))
    up, down = (loss(*map(lambda x, dx, h=h: x + h * dx, args, nudges)) for h in (1e-6, -1e-6))
    slope = sum(map(np.vdot, run(refuse.grad(loss, (0, 1)), *args), nudges))
    assert slope == pytest.approx((up - down) / 2e-6, rel=1e-6)
