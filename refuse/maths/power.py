"""Powers and roots of floats."""

import math

from refuse.dtypes import F32
from refuse.maths.control import in_f64, out_of_line
from refuse.maths.exponential import exp, exp_of_pair, normal_exp2
from refuse.maths.floats import FORMATS, copysign, fabs, fma, is_ordinary, sqrt
from refuse.maths.logarithm import log, log2, log_as_pair
from refuse.maths.pairs import Pair, exact_product
from refuse.maths.values import Value


@in_f64
def _single_power(x: Value, y: Value) -> Value:
    return exp(y * log(x))


def _positive_power(x: Value, y: Value) -> Value:
    """`exp(y log(x))`. Exp magnifies the error of the product, so that needs extra precision."""
    if x.dtype == F32 and x.code.machine.has_f64:
        return _single_power(x, y)
    logarithm = log_as_pair(x)
    product = exact_product(y, logarithm.high)
    return exp_of_pair(Pair(product.high, fma(y, logarithm.low, product.low)))


def _is_whole(x: Value) -> Value:
    return x.code.intrinsic("trunc", x).equals(x)


@out_of_line
def power(x: Value, y: Value) -> Value:
    size = fabs(x)
    is_one = y.equals(0.0) | x.equals(1.0) | (size.equals(1.0) & fabs(y).equals(math.inf))
    result = is_one.select(1.0, _positive_power(size, y))
    is_whole = _is_whole(y)
    is_odd = is_whole & ~_is_whole(y * 0.5)
    result = is_odd.select(copysign(result, x), result)
    is_complex = (x < 0.0) & (x > -math.inf) & ~is_whole
    return is_complex.select(math.nan, result)


def rsqrt(x: Value) -> Value:
    return x.code.machine.rsqrt(x) if x.dtype == F32 else 1.0 / sqrt(x)


def cbrt(x: Value) -> Value:
    size = fabs(x)
    guess = normal_exp2(log2(size) * (1 / 3))
    root = fma(size / (guess * guess) - guess, 1 / 3, guess)  # one step of Newton's method
    return is_ordinary(x).select(copysign(root, x), x)


def hypot(x: Value, y: Value) -> Value:
    a, b = fabs(x), fabs(y)

    # Scale very large and very small operands, so that their squares stay in range.
    bias = FORMATS[x.dtype].bias
    threshold = 2.0 ** (bias * 2 // 5)
    step = 2.0 ** (bias * 7 // 10)
    total = a + b
    is_large, is_small = total > threshold, total < 1 / threshold
    one = x.code.constant(1.0, x.dtype)
    factor = is_large.select(1 / step, is_small.select(step, one))
    inverse = is_large.select(step, is_small.select(1 / step, one))

    a_scaled, b_scaled = a * factor, b * factor
    result = sqrt(fma(a_scaled, a_scaled, b_scaled * b_scaled)) * inverse
    return (a.equals(math.inf) | b.equals(math.inf)).select(math.inf, result)
