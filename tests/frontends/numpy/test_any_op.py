"""`reduce` and `accumulate` of every ufunc whose op has an identity, on every back end."""

from dataclasses import replace

import numpy as np
import pytest

import refuse
from refuse import Spec
from refuse.api import Jitted
from refuse.dtypes import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16, is_float, is_half
from refuse.errors import ArgumentError, UnsupportedError
from refuse.kernel.target import TINY
from refuse.ops import OPS
from tests.support import assert_same, widen

LOGICAL = ["logical_and", "logical_or", "logical_xor"]
NAMES = [*(name for name, op in OPS.items() if op.identity is not None), *LOGICAL]
FLOATING = [name for name in NAMES if name in LOGICAL or "f" in OPS[name].kinds]


def usual_dtype(name):
    return BOOL if name in LOGICAL else F32 if name in FLOATING else I32


def terms(name, shape, axis, dtype, seed=0):
    """Values whose result shows a term that is missed, or a zero that is added to them.

    Ops that soon saturate get about two terms that matter in each result.
    """
    rng = np.random.default_rng(seed)
    rare = rng.random(shape) < 2 / (np.prod(shape) if axis is None else shape[axis])
    bits = 1 << rng.integers(8 * dtype.itemsize, size=shape)
    sizes, signs = rng.integers(1, 100, shape), rng.choice([-1, 1], shape)
    match name:
        case "maximum" | "fmax":
            values = np.where(rare, -sizes, -100)
        case "minimum" | "fmin":
            values = np.where(rare, sizes, 100)
        case "multiply":
            values = np.where(rare, 3, 1) * signs
        case "logaddexp" | "logaddexp2":
            values = sizes / 32 - 30
        case "gcd":
            values = np.where(rare, sizes, 120) * signs
        case "bitwise_and":
            values = np.where(rare, ~bits, -1)
        case "bitwise_or":
            values = np.where(rare, bits, 0)
        case "logical_and":
            values = np.where(rare, 0, sizes)
        case "logical_or" | "logical_xor":
            values = np.where(rare, sizes, 0)
        case _:
            values = sizes * signs
    return values.astype(dtype)


def check(jitted, *args):
    """Floats are held to NumPy's float64 result, as refuse groups the terms in its own way."""
    fn = jitted.__wrapped__
    with np.errstate(all="ignore"):
        results, native, precise = jitted(*args), fn(*args), fn(*map(widen, args))
        for got, usual, exact in zip(results, native, precise, strict=True):
            want = np.asarray(exact).astype(usual.dtype)
            assert_same(got, want, rtol=None if is_half(want.dtype) else 1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_ragged_rows_and_columns_and_all_of_them(name, device):
    ufunc = getattr(np, name)

    def fn(rows, columns, everything):
        reduced = ufunc.reduce(rows, 1), ufunc.reduce(columns, 0), ufunc.reduce(everything, None)
        return *reduced, ufunc.accumulate(rows, 1), ufunc.accumulate(columns, 0)

    args = [terms(name, (13, 37), axis, usual_dtype(name)) for axis in (1, 0, None)]
    check(refuse.jit(fn, device=device), *args)


@pytest.mark.parametrize("name", NAMES)
def test_long_rows_and_columns_that_are_split(name, device):
    ufunc = getattr(np, name)

    def fn(row, columns):
        return ufunc.reduce(row), ufunc.accumulate(row), ufunc.reduce(columns)

    if device == "cpu":
        jitted, shapes = refuse.jit(fn, device=device), [(270_001,), (4201, 67)]
    else:
        jitted, shapes = Jitted(fn, device, replace(TINY, serial_terms=4)), [(20_001,), (701, 5)]
    args = [terms(name, shape, 0, usual_dtype(name)) for shape in shapes]
    assert len(jitted.plan(*args).kernels) == 6  # each takes a second launch
    check(jitted, *args)


@pytest.mark.parametrize("name", FLOATING)
def test_nan_and_infinities(name, device):
    ufunc = getattr(np, name)
    specials = [np.nan, np.inf, -np.inf, 0.0]
    rows = []
    for first in specials:
        rows.append(np.full(37, first, F32))
        for second in specials:
            for places in ([0, 20], [17, 36]):
                rows.append(terms(name, (37,), 0, F32, seed=len(rows)))
                rows[-1][places] = first, second
    jitted = refuse.jit(lambda x: (ufunc.reduce(x, 1), ufunc.accumulate(x, 1)), device=device)
    check(jitted, np.array(rows))


SMALL_TYPES = [
    ("add", I8),
    ("add", BOOL),
    ("multiply", U8),
    ("multiply", BOOL),
    ("maximum", I8),
    ("minimum", U16),
    ("fmax", I16),
    ("fmin", F16),
    ("gcd", I8),
    ("gcd", U16),
    ("bitwise_and", U8),
    ("bitwise_and", I16),
    ("bitwise_or", I8),
    ("bitwise_xor", U16),
    ("bitwise_xor", BOOL),
    ("logical_xor", I8),
]


@pytest.mark.parametrize(("name", "dtype"), SMALL_TYPES, ids=str)
def test_small_types(name, dtype, device):
    ufunc, kept = getattr(np, name), None if name in LOGICAL or is_float(dtype) else dtype

    def fn(x):
        return ufunc.reduce(x, 1), ufunc.reduce(x, 1, kept), ufunc.accumulate(x, 1, kept)

    check(refuse.jit(fn, device=device), terms(name, (13, 37), 1, dtype))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("hypot", F16), ("logaddexp", BF16), ("logaddexp2", F64), ("gcd", I64)],
    ids=str,
)
def test_other_widths(name, dtype, device):
    ufunc = getattr(np, name)
    jitted = refuse.jit(lambda x: (ufunc.reduce(x, 1), ufunc.accumulate(x, 1)), device=device)
    check(jitted, terms(name, (13, 37), 1, dtype))


def test_axes_of_no_element_or_of_one(device):
    def fn(*arrays):
        results = []
        for name, x in zip(NAMES, arrays, strict=True):
            ufunc = getattr(np, name)
            initial = {"initial": 5} if ufunc.identity is None else {}
            results += [ufunc.reduce(x[:, :0], 1, **initial), ufunc.accumulate(x[:, :0], 1)]
            results += [ufunc.reduce(x[:0], 1), ufunc.reduce(x, 1), ufunc.accumulate(x, 1)]
        return results

    column = np.array([[-3], [0], [2]])
    check(refuse.jit(fn, device=device), *(column.astype(usual_dtype(name)) for name in NAMES))


@pytest.mark.parametrize("name", ["maximum", "minimum", "fmax", "fmin"])
def test_an_empty_axis_is_an_error_where_numpy_has_no_identity(name):
    with pytest.raises(ArgumentError, match=f"{name} has no identity"):
        refuse.jit(lambda x: getattr(np, name).reduce(x, 1)).plan(Spec((3, 0), F32))


@pytest.mark.parametrize("method", [np.subtract.reduce, np.lcm.accumulate])
def test_an_op_without_an_identity_is_unsupported(method):
    with pytest.raises(UnsupportedError, match=f"{method.__self__.__name__}.{method.__name__}"):
        refuse.jit(lambda x: method(x)).plan(Spec(8, I32))


@pytest.mark.parametrize("name", NAMES)
def test_it_fuses_with_the_work_around_it_as_a_sum_does(name):
    ufunc, spec = getattr(np, name), Spec((512, 256), usual_dtype(name))
    functions = [
        lambda x: x * ufunc.reduce(x * x, 1, keepdims=True),
        lambda x: ufunc.accumulate(x * x, 1) * x,
    ]
    assert [len(refuse.jit(fn).plan(spec, arch="sm_90a").kernels) for fn in functions] == [1, 1]
