"""Every scalar op and conversion, as a shader."""

import warnings

import numpy as np
import pytest

import refuse
from refuse import nn
from refuse.dtypes import BF16, F16, F32, F64, I8, I32, I64, U16, U32, U64, is_float
from tests.support import assert_same, check, maths_cases
from tests.webgpu.errors import FUNCTIONS, SMALLEST, as_function, is_subnormal, operands, ulp_errors

pytestmark = pytest.mark.webgpu

# Where the manual promises other than 4 ulp
MAX_ULP = {"divide": 0.51, "sqrt": 0.51}
DTYPES = [dtype for dtype in maths_cases.DTYPES if dtype != F64]
EXACT = [
    (op, dtype)
    for op, dtype in maths_cases.exact_cases()
    if dtype != F64 and not (is_float(dtype) and op in FUNCTIONS)
    if dtype.kind in "bf" or dtype in (I8, U16, I32, U32, I64, U64)
]


def run(op, *arrays, dtype=None):
    return refuse.jit(as_function(op, dtype), device="webgpu")(*arrays)


def assert_none(is_wrong, arrays, actual):
    rows = [([x[k] for x in arrays], actual[k]) for k in np.flatnonzero(is_wrong)[:5]]
    assert not rows, f"{is_wrong.sum()} wrong; (operands, actual): {rows}"


def differs(actual, expected):
    assert actual.dtype == expected.dtype
    with np.errstate(all="ignore"):
        return (actual != expected) & ((actual == actual) | (expected == expected))


@pytest.mark.parametrize("op", FUNCTIONS)
def test_a_function_is_accurate(op):
    arrays = operands(op, F32, 2000)
    actual = run(op, *arrays)
    errors = ulp_errors(op, arrays, actual)
    assert_none(errors > MAX_ULP.get(op, maths_cases.MAX_ULP), arrays, actual)


@pytest.mark.parametrize(("op", "dtype"), EXACT, ids=str)
def test_an_exact_op_is_numpys(op, dtype):
    arrays = operands(op, dtype, 300)
    actual, expected = run(op, *arrays), maths_cases.exact(op, *arrays)
    is_wrong = differs(actual, expected.astype(actual.dtype))
    if is_float(expected.dtype):  # a result may be flushed before it is rounded
        is_wrong &= ~((np.abs(expected) <= 2.0**-126) & (actual == 0))
    if is_float(dtype) and op in ("fmod", "remainder", "floor_divide"):
        is_wrong &= (np.abs(arrays[1]) > SMALLEST) | (arrays[1] == 0)
    assert_none(is_wrong, arrays, actual)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts_round_once(source):
    x = maths_cases.cast_inputs(source)
    x = x[~is_subnormal(x)]
    results = refuse.jit(lambda x: [x.astype(dtype) for dtype in DTYPES], device="webgpu")(x)
    for dtype, actual in zip(DTYPES, results, strict=True):
        expected, is_defined = maths_cases.exact_cast(x, dtype)
        assert_none(differs(actual, expected) & is_defined, [x], actual)


@pytest.mark.parametrize(("source", "dtype"), [(F64, F32), (F32, F64), (F16, F64)], ids=str)
def test_float64_converts(source, dtype):
    x = maths_cases.cast_inputs(source)
    actual, (expected, _) = run("cast", x, dtype=dtype), maths_cases.exact_cast(x, dtype)
    assert_none(differs(actual, expected) & ~is_subnormal(x), [x], actual)


@pytest.mark.parametrize(("source", "dtype"), [(F32, I32), (U16, BF16), (I64, F64)], ids=str)
def test_a_view_keeps_the_bits(source, dtype):
    x = np.arange(-50, 50).astype(dtype).view(source)
    check(lambda x: x.view(dtype), x, device="webgpu", rtol=0)


def test_exact_quotients_and_roots_are_exact():
    k = np.arange(1, 4001, dtype=F32)
    check(lambda k, m: (k / k, m / k, np.sqrt(k * k), m // k), k, k * 7, device="webgpu", rtol=0)


def test_the_compiler_rearranges_nothing():
    def fn(x, y):
        rounded = (x + 12582912.0) - 12582912.0
        return (x + y) - x, rounded, x - x, x * 0.0, x * 1e30 * 1e-30, x != x, ~(x < y), x / x

    x = np.array([1e8, 2.5, np.inf, np.nan, 1e20, 0], F32)
    check(fn, x, np.ones_like(x), device="webgpu", rtol=0)


@pytest.mark.parametrize("width", [5, 300, 70_000])
def test_nan_and_infinities_pass_through_reductions(width):
    x = np.random.default_rng(0).standard_normal((7, width), F32)
    x[1, -1], x[2, 0], x[3, 2], x[4], x[5, 1:] = np.nan, np.inf, -np.inf, -np.inf, np.nan

    def fn(x):
        extremes = x.max(1), x.min(1), x.argmax(1), np.fmax.reduce(x, 1)
        tests = np.isnan(x).any(1), np.isfinite(x).all(1), np.isinf(x).sum(1)
        return *extremes, *tests, nn.softmax(x), x.var(1), np.nanvar(x, 1)

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        assert_same(refuse.jit(fn, device="webgpu")(x), fn(x))
