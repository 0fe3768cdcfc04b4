"""Every ufunc on every dtype, at the values where implementations go wrong."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from refuse import ir
from refuse.dtypes import BF16, BOOL, F32, SHORT_NAMES, is_float, limits
from refuse.errors import RefuseError
from tests.support.interpreter import Interpreted, check, run

DTYPES = list(SHORT_NAMES)
UFUNCS = sorted(
    {u for u in vars(np).values() if isinstance(u, np.ufunc) and not u.signature} - {np.isnat},
    key=lambda ufunc: ufunc.__name__,
)
# NumPy's own loops disagree about the sign of a zero from these.
EITHER_ZERO = {np.maximum, np.minimum, np.fmax, np.fmin}


def edge_values(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if is_float(dtype):
        info = ml_dtypes.finfo(dtype)
        sizes = [0, info.smallest_subnormal, info.smallest_normal, 0.3, 1, 2.5, 7, info.max, np.inf]
        sizes = np.array([float(size) for size in sizes])
        return np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype)
    lowest, highest = limits(dtype)
    values = [lowest, lowest + 1, -6, -1, 0, 1, 2, 4, 9, highest - 1, highest]
    return np.array([value for value in values if value >= lowest], dtype)


def check_or_raise(fn, *args, note=""):
    """As `check`, and where NumPy raises, we raise the same kind of error."""
    try:
        with np.errstate(all="ignore"):
            fn(*args)
    except (TypeError, ValueError, OverflowError) as error:
        kind = next(k for k in (TypeError, ValueError, OverflowError) if isinstance(error, k))
        with pytest.raises(kind) as caught:
            run(fn, *args)
        assert isinstance(caught.value, RefuseError), note
        return None, None
    return check(fn, *args, note=note)


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_ufunc_on_every_dtype(ufunc):
    for dtype in DTYPES:
        values = edge_values(dtype)
        args = [values] if ufunc.nin == 1 else [values[:, None], values]
        if ufunc is np.power and dtype.kind == "i":
            args[1] = values[values >= 0]
        got, want = check_or_raise(ufunc, *args, note=str(dtype))
        if isinstance(want, np.ndarray) and is_float(want.dtype) and ufunc not in EITHER_ZERO:
            zero = want == 0
            assert (np.signbit(got[zero]) == np.signbit(want[zero])).all(), dtype


@pytest.mark.parametrize("ufunc", [np.add, np.divide, np.less, np.equal, np.ldexp, np.logical_xor])
def test_promotion_of_every_pair(ufunc):
    for left, right in itertools.product(DTYPES, repeat=2):
        a, b = edge_values(left)[:, None], edge_values(right)
        check_or_raise(ufunc, a, b, note=f"{left} {right}")


@pytest.mark.parametrize("number", [True, 3, -7, 1000, 2**63, -(2**70), 0.3, 1e300, np.float64(2)])
def test_python_numbers_are_weak(number):
    functions = [
        lambda x: x + number,
        lambda x: number / x,
        lambda x: (x < number, number <= x, x == number, x != number),
        lambda x: np.clip(x, None, number),
    ]
    for dtype, (k, fn) in itertools.product(DTYPES, enumerate(functions)):
        if dtype not in (BF16, BOOL) or abs(number) < 2**63:
            check_or_raise(fn, edge_values(dtype), note=f"{dtype} function {k}")


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, 5, -1, -2, 0.5, 2.0, 2.5, np.int8(2)])
def test_literal_powers(exponent):
    for dtype in DTYPES:
        values = edge_values(dtype)
        if exponent == 0.5 and dtype == BF16:  # ml_dtypes has no short cut to sqrt
            values = values[values != -np.inf]
        check_or_raise(lambda x: x**exponent, values, note=str(dtype))


def test_small_powers_need_no_pow():
    traced = Interpreted(lambda x: (x**2, x**3, x**4, x**-2, x**0.5, x**-1), np.ones(3, F32))
    ops = {node.op for node in traced.nodes if isinstance(node, ir.Pointwise)}
    assert ops == {"multiply", "divide", "sqrt"}


ELEMENTWISE = [
    "np.where(x > 1, x, 0), np.where(x, 2, x[::-1]), np.where(x > 1, 0.5, x), np.where(x, 1, 2)",
    "np.clip(x, 1, 4), x.clip(max=2), x.clip(0.5), np.clip(x, x[::-1], 3), np.clip(x, -300, 300)",
    "np.select([x > 2, x > 0], [x, x[::-1]], 1)",
    "np.nan_to_num(x), np.nan_to_num(x, nan=1, posinf=2, neginf=3)",
    "np.isclose(x[:, None], x), np.isclose(x, x, equal_nan=True), np.isclose(x, 1, atol=1.5)",
    "np.isposinf(x), np.isneginf(x), x.real, x.imag, np.sinc(x[2:5])",
    "np.diff(x), np.diff(x, 2, prepend=x[0], append=x[:2])",
    "np.round(x), x.round(1), np.round(x[2:6], -1)",
    "np.add(x, x, dtype='f8'), np.multiply(x, 2, dtype='i2')",
    "np.add.outer(x, x[:3]), np.less.outer(x, 2)",
    "*divmod(x, 3), abs(x), x // 2, x % 2",
    "-x, +x",
    "~x, x & 1, 1 | x, x ^ x, x << 1, x >> 1",
    "x.astype(bool), x.astype('f2'), x.astype(float), x.view(f'u{x.itemsize}')",
]


@pytest.mark.parametrize("source", ELEMENTWISE)
def test_elementwise_function(source):
    fn = eval(f"lambda x: ({source},)")
    for dtype in DTYPES:
        check_or_raise(fn, edge_values(dtype), note=str(dtype))
