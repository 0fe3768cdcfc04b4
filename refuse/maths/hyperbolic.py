"""Hyperbolic functions and their inverses. Near zero, where exponentials cancel, series serve."""

import math

from refuse.maths import coefficients
from refuse.maths.exponential import LOG2_E, half_exp, normal_exp2
from refuse.maths.floats import LN2, copysign, fabs, fma, odd_series, reciprocal, sqrt
from refuse.maths.logarithm import log1p
from refuse.maths.values import Value

# From here on, adding 1 changes neither a number's square nor its logarithm.
_HUGE = 2.0**54


def sinh(x: Value) -> Value:
    size = fabs(x)
    half = half_exp(size)
    far = fma(reciprocal(half), -0.25, half)
    return copysign((size < 1.0).select(odd_series(size, coefficients.SINH), far), x)


def cosh(x: Value) -> Value:
    half = half_exp(fabs(x))
    return fma(reciprocal(half), 0.25, half)


def _far_tanh(size: Value) -> Value:
    """`1 - 2 / (exp(2 size) + 1)`."""
    return fma(reciprocal(normal_exp2(size * (2 * LOG2_E)) + 1.0), -2.0, 1.0)


def tanh(x: Value) -> Value:
    size = fabs(x)
    near = odd_series(size, coefficients.TANH)
    return copysign((size < 0.6).select(near, _far_tanh(size)), x)


def approx_tanh(x: Value) -> Value:
    size = fabs(x)
    return copysign((size < 0.009).select(size, _far_tanh(size)), x)


def _log1p_or_log_of_twice(excess: Value, x: Value) -> Value:
    """`log1p(excess)`, which for huge x is known to be `log(2 x)` and may have overflowed."""
    is_huge = x > _HUGE
    result = log1p(is_huge.select(x, excess))
    return is_huge.select(result + float(LN2), result)


def arcsinh(x: Value) -> Value:
    size = fabs(x)
    excess = fma(size, size / (sqrt(fma(size, size, 1.0)) + 1.0), size)
    return copysign(_log1p_or_log_of_twice(excess, size), x)


def arccosh(x: Value) -> Value:
    above = x - 1.0
    excess = above + sqrt(fma(above, above, above + above))
    return (x < 1.0).select(math.nan, _log1p_or_log_of_twice(excess, x))


def arctanh(x: Value) -> Value:
    size = fabs(x)
    twice = size + size
    ratio = twice / (1.0 - size)
    # The same ratio, but with its rounding errors scaled down by `size`.
    excess = (size < 0.5).select(fma(ratio, size, twice), ratio)
    return copysign(log1p(excess) * 0.5, x)
