"""The error function and its complement."""

import math

from refuse.dtypes import F32
from refuse.maths import coefficients
from refuse.maths.control import out_of_line
from refuse.maths.exponential import LOG2_E, approx_exp, exp_of_pair, normal_exp2, small_expm1
from refuse.maths.floats import (
    LN2,
    Coefficients,
    at_most,
    copysign,
    fabs,
    fma,
    nearest_integer,
    polynomial,
    power_of_two,
    reciprocal,
    residual,
    short_pieces,
)
from refuse.maths.pairs import exact_product, exact_sum
from refuse.maths.values import Value


def _single_erfc(x: Value) -> Value:
    """`(1 - t) exp(-x**2 - slope t + a small rest)` with `t = x / (x + 2)`, for f32 x >= 0.

    The terms of the exponent are summed only after the reduction, which would otherwise round them.
    """
    x, slope = x.code.intrinsic("minimum", x, 10.1), 21 / 16
    inverse = reciprocal(x + 2.0)
    t = fma(inverse, -2.0, 1.0)
    missed = residual(-inverse, x, t) * fma(t, -1.26, 2.26)  # by `inverse`, and so by t too
    rest = fma(t, polynomial(t, coefficients.ERFC_REST), missed)

    ln2_high, ln2_low = short_pieces(LN2)
    whole, n = nearest_integer(fma(-x, x, fma(t, -slope, rest)), LOG2_E)
    r = fma(t, -slope, residual(-x, x, whole * -ln2_high)) + fma(whole, -ln2_low, rest)
    mantissa = fma(small_expm1(r), inverse, inverse)
    return mantissa * power_of_two(n + 65, F32) * 2.0**-64


@out_of_line
def _double_erfc(x: Value) -> Value:
    """`exp(-x**2) / (1 + 2 x)` times a factor that stays between 1 and 1.3, for f64 x >= 0."""
    x = at_most(x, 28.0)
    t = (exact_sum(x, -4.0) / exact_sum(x, 4.0)).rounded()
    ratio = exact_sum(polynomial(t, coefficients.ERFC), 1.0) / exact_sum(x + x, 1.0)
    bell = exp_of_pair(exact_product(x, -x))
    return fma(bell, ratio.high, bell * ratio.low)


def erfc(x: Value) -> Value:
    tail = _single_erfc(fabs(x)) if x.dtype == F32 else _double_erfc(fabs(x))
    return (x < 0.0).select(2.0 - tail, tail)


def _short_erfc(x: Value, table: Coefficients) -> Value:
    """For f32 x >= 0, with a small absolute error. The polynomial keeps falling past its fit."""
    return normal_exp2(x * polynomial(x, table))


def erf(x: Value) -> Value:
    size = fabs(x)
    near = fma(polynomial(x * x, coefficients.ERF), size, size)
    tail = _short_erfc(size, coefficients.ERFC_EXPONENT) if x.dtype == F32 else _double_erfc(size)
    return copysign((size < 1.0).select(near, 1.0 - tail), x)


def approx_erf(x: Value) -> Value:
    size = fabs(x)
    near = size * (2 / math.sqrt(math.pi))
    tail = _short_erfc(size, coefficients.ROUGH_ERFC_EXPONENT)
    return copysign((size < 0.008).select(near, 1.0 - tail), x)


def approx_erfc(x: Value) -> Value:
    t = x.code.machine.reciprocal(fma(fabs(x), 0.5, 1.0))
    tail = approx_exp(-x * x) * (t * polynomial(t, coefficients.ROUGH_ERFC))
    return (x < 0.0).select(2.0 - tail, tail)
