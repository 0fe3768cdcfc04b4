"""The error function and its complement."""

import math

from refuse.dtypes import F32
from refuse.maths import coefficients
from refuse.maths.control import out_of_line
from refuse.maths.exponential import approx_exp, exp_of_pair, gaussian, normal_exp2
from refuse.maths.floats import (
    Coefficients,
    at_most,
    copysign,
    fabs,
    fma,
    polynomial,
    reciprocal,
    signbit,
)
from refuse.maths.pairs import exact_product, exact_sum
from refuse.maths.values import Value


@out_of_line
def _positive_erfc(x: Value) -> Value:
    """`exp(-x**2) / (1 + 2 x)` times a factor that stays between 1 and 1.3."""
    x = at_most(x, 28.0)
    if not x.code.machine.has_fma:  # pairs would take three times as long
        t = fma(x + x, reciprocal(x + 4.0), -1.0)
        share = gaussian(x) * reciprocal(fma(x, 2.0, 1.0))
        return fma(polynomial(t, coefficients.ERFC), share, share)
    t = (exact_sum(x, -4.0) / exact_sum(x, 4.0)).rounded()
    ratio = exact_sum(polynomial(t, coefficients.ERFC), 1.0) / exact_sum(x + x, 1.0)
    bell = exp_of_pair(exact_product(x, -x))
    return fma(bell, ratio.high, bell * ratio.low)


def erfc(x: Value) -> Value:
    tail = _positive_erfc(fabs(x))
    return signbit(x).select(2.0 - tail, tail)


def _short_erfc(x: Value, table: Coefficients) -> Value:
    """For f32 x >= 0, with a small absolute error. The polynomial keeps falling past its fit."""
    return normal_exp2(x * polynomial(x, table))


def erf(x: Value) -> Value:
    size = fabs(x)
    near = fma(polynomial(x * x, coefficients.ERF), size, size)
    tail = _short_erfc(size, coefficients.ERFC_EXPONENT) if x.dtype == F32 else _positive_erfc(size)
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
