"""The array API of a traced array, compared with that of a NumPy array."""

import numpy as np
import pytest

import refuse
from refuse.errors import RefuseError, UnsupportedError
from tests import support
from tests.frontends.numpy.test_arrays import arguments
from tests.support.interpreter import Interpreted, check, run


def function(source):
    return eval(f"lambda x, m, v, i: (lambda xp: ({source},))(x.__array_namespace__())")


def each(names, operands):
    return ", ".join(f"xp.{name}({operands})" for name in names.split())


NEW_ARRAYS = [
    "xp.zeros((2, 4), dtype=xp.float32, device=x.device)",
    "xp.ones(shape=4)",
    "xp.full((4,), 2.5)",
    "xp.full(4, v[0])",
    "xp.arange(4.0)",
    "xp.arange(1, stop=9, step=2, dtype=xp.float32, device='cpu')",
    "xp.linspace(0, 1, 4)",
    "xp.linspace(0, 1, num=4, endpoint=False, dtype=xp.float32)",
    "xp.eye(3, 4, k=1)",
    "xp.asarray([1.0, 2, 3, 4], device=None)",
    "xp.asarray(np.ones(4), copy=True)",
    "xp.asarray([v, v])",
    "xp.from_dlpack(v, copy=True)",
    "xp.meshgrid(np.arange(4.0), np.arange(2.0))[0]",
    "xp.zeros_like(np.ones(4))",
    "xp.full_like(np.ones(4), 3)",
    "xp.tril(np.ones((4, 4)))",
]


@pytest.mark.parametrize("source", NEW_ARRAYS)
def test_a_new_array_can_be_written_into(source):
    def fn(x, m, v, i):
        (new,) = function(source)(x, m, v, i)
        new[..., 1:] += v[1:]
        return new

    check(fn, *arguments())


UNARY = """abs acos acosh asin asinh atan atanh ceil conj cos cosh exp expm1 floor imag isfinite
isinf isnan log log1p log2 log10 logical_not negative positive real reciprocal round sign signbit
sin sinh sqrt square tan tanh trunc"""
BINARY = """add atan2 copysign divide equal floor_divide greater greater_equal hypot less less_equal
logaddexp logical_and logical_or logical_xor maximum minimum multiply nextafter not_equal pow
remainder subtract"""
CALLS = [
    each(UNARY, "x / 2"),
    each(BINARY, "x, v"),
    each("bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift", "i, 1"),
    each("all any argmax argmin count_nonzero max mean min prod sum", "x, axis=1, keepdims=True"),
    each("std var", "x, axis=(0, 2), correction=1"),
    each("cumulative_sum cumulative_prod", "m, axis=1, include_initial=True"),
    each("matrix_transpose linalg.matrix_transpose tril triu ones_like flip", "x"),
    each("linalg.diagonal linalg.trace linalg.matrix_norm linalg.vector_norm", "x"),
    each("matmul linalg.matmul", "x, m") + ", " + each("vecdot linalg.vecdot", "x, v"),
    each("tensordot linalg.tensordot", "x, m, axes=1") + ", xp.linalg.cross(i, v[:3])",
    "xp.bitwise_invert(i), xp.clip(x, min=1, max=2), xp.clip(x), xp.where(x > 2, x, 0.0)",
    "xp.astype(x, xp.int8, copy=False, device=x.device), xp.diff(x, axis=1, n=2)",
    "xp.linspace(0, 9, 7, dtype=int), *xp.linspace(0, [1, 2], 3, retstep=True, axis=1)",
    "xp.take(x, i, axis=1), xp.take_along_axis(m, i[None], axis=1), xp.asarray(x, copy=False)",
    "*xp.broadcast_arrays(x, v), xp.broadcast_to(v, (2, 4)), xp.concat([m, m], axis=None)",
    "xp.expand_dims(x, axis=1), xp.moveaxis(x, 0, 2), xp.permute_dims(x, (1, 0, 2)), x.mT",
    "xp.repeat(x, 2, axis=0), xp.reshape(x, (-1, 2), copy=True), xp.roll(x, 1, axis=2)",
    "xp.squeeze(x[:1], axis=0), xp.stack([v, v], axis=1), xp.tile(v, (2, 2)), *xp.unstack(x)",
    "xp.empty((2, 0)), xp.empty_like(x[:0]), x.to_device(x.device)",
    "xp.can_cast(x, xp.float64), xp.isdtype(x.dtype, 'real floating'), xp.finfo(x.dtype).eps",
    "xp.zeros(1, dtype=xp.result_type(x, i, 1.0)), xp.iinfo(i.dtype).max, xp.pi, xp.e, xp.inf",
    "v[xp.newaxis], xp.ones(1, dtype=xp.__array_namespace_info__().default_dtypes()['integral'])",
    "xp.__array_api_version__ == np.__array_api_version__, x.device == 'cpu', xp.nan",
]


@pytest.mark.parametrize("source", CALLS, ids=lambda source: source[:30])
def test_call(source):
    check(function(source), *arguments())


def test_limits_of_an_array():
    assert run(function("xp.finfo(x).bits, xp.iinfo(i).bits"), *arguments()) == (32, 32)


OF_VECTORS = """sort argsort nonzero unique_all unique_counts unique_inverse unique_values fft.fft
fft.rfft fft.irfftn fft.fftshift"""
OF_MATRICES = "cholesky det eigh eigvalsh inv matrix_rank pinv qr slogdet svd svdvals"
REFUSED = [
    *(f"xp.{name}(v)" for name in OF_VECTORS.split()),
    *(f"xp.linalg.{name}(m[:, :4])" for name in OF_MATRICES.split()),
    "xp.linalg.solve(m[:, :4], v)",
    "xp.linalg.matrix_power(m[:, :4], -1)",
    "xp.linalg.matrix_norm(m, ord=2)",
    "xp.searchsorted(v, x)",
    "xp.repeat(v[:3], i)",
    "xp.zeros(3, dtype=xp.complex64)",
]


@pytest.mark.parametrize("source", REFUSED)
def test_the_rest_is_refused_at_the_users_line(source):
    with pytest.raises(UnsupportedError, match="<string>|test_array_api|interpreter"):
        Interpreted(function(source), *arguments())


@pytest.mark.parametrize(
    "source",
    [
        "x.__array_namespace__(api_version='1999.12')",
        "x.to_device('gpu')",
        "xp.zeros(2, device='gpu')",
        "xp.asarray(x, device='gpu')",
        "xp.asarray([1], copy=False)",
        "xp.asarray(x, dtype=xp.int8, copy=False)",
        "xp.ones(-1)",
    ],
)
def test_errors_derive_from_numpys(source):
    with pytest.raises(ValueError):
        function(source)(*arguments())
    with pytest.raises(ValueError) as ours:
        Interpreted(function(source), *arguments())
    assert isinstance(ours.value, RefuseError)


def test_a_namespace_that_is_kept_makes_plain_arrays():
    kept = []
    Interpreted(lambda x: kept.append(x.__array_namespace__()), np.ones(2))
    assert type(kept[0].zeros(2)) is np.ndarray


def test_new_arrays_follow_sizes_and_floats(device):
    def fn(x, end):
        xp, (n,) = x.__array_namespace__(), x.shape
        table = xp.zeros((2, n), dtype=x.dtype)
        table[0] = x * xp.linspace(0, end, n)
        table[1, 1:] = xp.arange(n - 1)
        return table

    jitted = refuse.jit(fn, device=device)
    for n in (37, 45, 43):
        args, traces = (np.ones(n, np.float32), 10 / n), refuse.cache_info().traces
        support.assert_same(jitted(*args), fn(*args))
    assert refuse.cache_info().traces == traces
