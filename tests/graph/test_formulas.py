"""The library's formulas and views, evaluated in NumPy, against NumPy, `math` and mpmath."""

import math

import mpmath
import numpy as np
import pytest

from refuse import ir
from refuse.dtypes import BOOL, F16, F32, F64, I8, I32, I64, U8
from refuse.errors import BoundsError, ShapeError
from refuse.graph import build, formulas, interpret, special, views
from refuse.index import dense_strides
from tests.support.verify import verify

EDGES = np.array([-np.inf, -2.5, -1, -0.0, 0.0, 1e-40, 0.5, 1, 3.25, np.inf, np.nan], F32)
SMALL = np.array([-128, -7, -2, -1, 0, 1, 2, 7, 127], I8)
BLOCK = np.random.default_rng(0).normal(size=(3, 4, 5))


def evaluated(formula, *arrays):
    """The result of `formula`, or a list if it has several."""
    inputs = tuple(ir.Input(x.shape, x.dtype, dense_strides(x.shape)) for x in arrays)
    result = formula(*inputs)
    roots = [result] if isinstance(result, ir.Node) else result
    verify(ir.Graph(inputs, tuple(map(ir.Output, roots))))
    values = interpret.evaluate(roots, dict(zip(inputs, arrays, strict=True)))
    return values[0] if isinstance(result, ir.Node) else values


def assert_identical(got, want):
    np.testing.assert_array_equal(got, want, strict=True)
    zeros = want == 0
    np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(want[zeros]))


def samples(dtype):
    return EDGES.astype(dtype) if dtype.kind == "f" else SMALL.astype(dtype)


# Arithmetic


@pytest.mark.parametrize("dtype", [BOOL, U8, I8, F32], ids=str)
@pytest.mark.parametrize("op", ["absolute", "floor", "ceil", "add", "multiply", "fmax", "fmin"])
def test_an_elementwise_op_takes_every_dtype_that_its_ufunc_does(op, dtype):
    ufunc = getattr(np, op)
    operands = [samples(dtype), samples(dtype)[:, None]][: ufunc.nin]
    got = evaluated(lambda *nodes: build.elementwise(op, *nodes), *operands)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(got, ufunc(*operands), strict=True)


@pytest.mark.parametrize("dtype", [BOOL, I8, F16, F32], ids=str)
def test_the_kinds_of_numbers(dtype):
    x = samples(dtype)
    assert_identical(evaluated(formulas.is_nan, x), np.isnan(x))
    assert_identical(evaluated(formulas.is_inf, x), np.isinf(x))
    assert_identical(evaluated(formulas.is_finite, x), np.isfinite(x))


@pytest.mark.parametrize("dtype", [F16, F32, F64], ids=str)
@pytest.mark.parametrize("name", ["modf", "frexp"])
def test_the_parts_of_floats(name, dtype):
    x = np.append(samples(dtype), np.finfo(dtype).smallest_subnormal)
    for got, want in zip(evaluated(getattr(formulas, name), x), getattr(np, name)(x), strict=True):
        assert_identical(got, want)


def test_ldexp_saturates_a_wide_exponent():
    got = evaluated(formulas.ldexp, np.ones(3, F32), np.array([-(2**32), 3, 2**32]))
    assert got.tolist() == [0, 8, math.inf]


@pytest.mark.parametrize(("low", "high"), [(-1, 2), (None, 2), (-1, None), (2, -1)])
def test_clamp(low, high):
    got = evaluated(lambda x: formulas.clamp(x, low, high), EDGES)
    assert_identical(got, np.clip(EDGES, low, high))


def test_heaviside():
    at_zero = np.array(0.5, F32)
    assert_identical(evaluated(formulas.heaviside, EDGES, at_zero), np.heaviside(EDGES, at_zero))


def test_lerp_is_exact_at_both_ends():
    start, end = np.array(1e8, F32), np.array(1, F32)
    got = evaluated(formulas.lerp, start, end, np.array([0, 0.25, 1], F32))
    assert got.tolist() == [1e8, 7.5e7, 1]


@pytest.mark.parametrize("exponent", [-2, -1, 0, 0.5, 1, 2, 3, 4, 2.5])
def test_literal_powers(exponent):
    got = evaluated(lambda x: formulas.literal_power(x, exponent), abs(BLOCK))
    np.testing.assert_allclose(got, abs(BLOCK) ** exponent, rtol=1e-15)


def test_mish_keeps_both_tails():
    x = np.array([-700, -30, -1, 0, 1e-9, 3, 19, 21, 1e300, np.inf, np.nan])
    with np.errstate(invalid="ignore"):
        expected = x * np.tanh(np.logaddexp(x, 0))
    np.testing.assert_allclose(evaluated(formulas.mish, x), expected, rtol=1e-15)


def test_negative_powers_of_integers_truncate():
    bases, exponents = [-2, -1, 1, 3], [-3, -2, 0, 3]
    got = evaluated(formulas.power, np.array(bases)[:, None], np.array(exponents))
    assert got.tolist() == [[int(x**n) for n in exponents] for x in bases]


def test_division_of_integers_truncates():
    a, b = SMALL.astype(I32)[:, None], SMALL[SMALL != 0].astype(I32)
    assert_identical(evaluated(formulas.divide, a, b), np.trunc(a / b).astype(I32))


def test_lcm():
    assert_identical(evaluated(formulas.lcm, SMALL[:, None], SMALL), np.lcm(SMALL[:, None], SMALL))


def test_a_logical_shift_brings_in_zeros():
    got = evaluated(formulas.logical_right_shift, SMALL, np.array(1, I8))
    assert got.tolist() == [n % 256 >> 1 for n in SMALL.tolist()]


# Activations and special functions


def tanh_gelu(x):
    return x / 2 * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * (x + 0.044715 * x**3)))


ACTIVATIONS = {
    "sigmoid": (formulas.sigmoid, mpmath.sigmoid),
    "silu": (formulas.silu, lambda x: x * mpmath.sigmoid(x)),
    "gelu": (formulas.gelu, lambda x: x * mpmath.ncdf(x)),
    "tanh gelu": (lambda x: formulas.gelu(x, "tanh"), tanh_gelu),
}


def exactly(function, x):
    with mpmath.workdps(120):
        return [float(function(mpmath.mpf(value))) for value in x.tolist()]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_accurate_in_its_tails_on_nodes_and_on_arrays(name):
    formula, reference = ACTIVATIONS[name]
    x = np.linspace(-12, 12, 25)
    np.testing.assert_allclose(evaluated(formula, x), exactly(reference, x), rtol=1e-12)
    for dtype in (F32, F64):
        with np.errstate(over="ignore"):
            assert_identical(formula(x.astype(dtype)), evaluated(formula, x.astype(dtype)))


@pytest.mark.parametrize("formula", [formulas.silu, formulas.gelu])
def test_an_activation_at_minus_infinity_depends_on_what_it_gates(formula):
    x = np.array([-np.inf])
    assert np.isnan(evaluated(formula, x))
    assert_identical(evaluated(lambda x: formula(x, gated=formulas.maximum(x, -1)), x), 0 / x)


@pytest.mark.parametrize(
    ("formula", "reference", "points"),
    [
        (special.erfinv, mpmath.erfinv, [-1, -0.999999, -0.3, 0, 1e-20, 0.5, 1 - 2**-53, 1]),
        (special.erfcinv, lambda x: mpmath.erfinv(1 - x), [0, 1e-30, 0.2, 1, 1.7, 2]),
        (special.lgamma, lambda x: mpmath.loggamma(x).real, [-20.3, -0.5, 1e-9, 3, 10, 1e20]),
    ],
)
def test_special_functions(formula, reference, points):
    x = np.array(points, F64)
    np.testing.assert_allclose(evaluated(formula, x), exactly(reference, x), rtol=1e-13)


def test_lgamma_at_its_poles_and_at_infinity():
    assert (evaluated(special.lgamma, np.array([-np.inf, -3, 0, np.inf])) == np.inf).all()


# Statistics


@pytest.mark.parametrize("correction", [0, 1])
def test_moments_of_what_a_mask_picks(correction):
    mask, axes = BLOCK[0] > -1, (0, 2)
    centred, mean, variance = evaluated(
        lambda x, mask: formulas.moments(x, axes, mask, correction), BLOCK, mask
    )
    options = {"axis": axes, "keepdims": True, "where": mask}
    np.testing.assert_allclose(mean, BLOCK.mean(**options))
    np.testing.assert_allclose(centred, BLOCK - mean)
    np.testing.assert_allclose(variance, BLOCK.var(ddof=correction, **options))


def test_moments_of_an_array_are_numpys():
    _, mean, variance = formulas.moments(BLOCK, (1,))
    assert_identical(mean, BLOCK.mean(1, keepdims=True))
    assert_identical(variance, BLOCK.var(1, keepdims=True))


def test_statistics_of_float16_do_not_overflow_on_the_way():
    x = np.array([900, 1100] * 50, F16)
    assert evaluated(lambda x: formulas.mean(x, (0,)), x) == 1000
    assert evaluated(lambda x: formulas.variance(x, (0,)), x) == 10_000


# Shapes and views

VIEWS = {
    "reshape": (lambda x: build.reshape(x, (-1, 6)), BLOCK.reshape(-1, 6)),
    "broadcast_in_dim": (
        lambda x: views.broadcast_in_dim(x, (3, 2, -1, 5), (0, 2, 3)),
        np.broadcast_to(BLOCK[:, None], (3, 2, 4, 5)),
    ),
    "move_to_end": (lambda x: views.move_to_end(x, (1, 0)), BLOCK.T),
    "select": (lambda x: views.select(x, 1, -1), BLOCK[:, -1]),
    "tile": (lambda x: views.tile(x, (2, 1, 1, 3)), np.tile(BLOCK, (2, 1, 1, 3))),
    "pad_or_crop": (
        lambda x: views.pad_or_crop(x, [-1, 2, 1, -3]),
        np.pad(BLOCK[:, :1, 1:], [(0, 0), (1, 0), (0, 2)]),
    ),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views(name):
    view, want = VIEWS[name]
    assert_identical(evaluated(view, BLOCK), want)


def test_a_gather_by_a_smaller_index_has_its_shape():
    index = np.array([[[3, 0], [1, 1]]], I64)
    got = evaluated(lambda x, index: views.gather_along_axis(x, index, 1), BLOCK, index)
    assert_identical(got, np.take_along_axis(BLOCK[:1, :, :2], index, 1))


@pytest.mark.parametrize(
    ("view", "error"),
    [
        (lambda x: build.reshape(x, (-1, 7)), ShapeError),
        (lambda x: build.reshape(x, (-1, -1)), ShapeError),
        (lambda x: views.broadcast_in_dim(x, (3, 4, 5), (0, 1)), ShapeError),
        (lambda x: views.pad_or_crop(x, [-3, -3]), ShapeError),
        (lambda x: views.pad_or_crop(x, [1]), ShapeError),
        (lambda x: views.gather_along_axis(x, build.iota((4, 4, 5), 1), 1), ShapeError),
        (lambda x: views.select(x, 0, 3), BoundsError),
    ],
)
def test_a_view_that_does_not_fit_is_refused(view, error):
    with pytest.raises(error):
        evaluated(view, BLOCK)
