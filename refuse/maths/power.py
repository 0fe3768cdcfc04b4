"""Powers and roots of floats."""

import decimal
import math
from fractions import Fraction
from functools import partial

from refuse.dtypes import F32
from refuse.maths import exponential, logarithm
from refuse.maths.control import in_f64, out_of_line
from refuse.maths.exponential import exp, exp2, exp_of_pair, normal_exp2, rough_exp2
from refuse.maths.floats import (
    FORMATS,
    LN2,
    copysign,
    fabs,
    fma,
    is_ordinary,
    moderate_sqrt,
    pieces,
    sqrt,
)
from refuse.maths.logarithm import log, log2, log_as_pair
from refuse.maths.pairs import Pair, constant_pair, exact_product
from refuse.maths.values import Value

_BY_ROOTS = (-1.5, -0.5, 1.5, 2.5)  # exponents


@in_f64
def _single_power(x: Value, y: Value) -> Value:
    return exp(y * log(x))


def _exp_of_product(y: Value, factor: Pair) -> Value:
    product = exact_product(y, factor.high)
    return exp_of_pair(Pair(product.high, fma(y, factor.low, product.low)))


def _positive_power(x: Value, y: Value) -> Value:
    """`exp(y log(x))`. Exp magnifies the error of the product, so that needs extra precision."""
    if x.dtype == F32 and x.code.machine.has_f64:
        return _single_power(x, y)
    return _exp_of_product(y, log_as_pair(x))


def _is_whole(x: Value) -> Value:
    return x.code.intrinsic("trunc", x).equals(x)


@out_of_line
def _any_power(x: Value, y: Value) -> Value:
    size = fabs(x)
    is_one = y.equals(0.0) | x.equals(1.0) | (size.equals(1.0) & fabs(y).equals(math.inf))
    result = is_one.select(1.0, _positive_power(size, y))
    is_whole = _is_whole(y)
    is_odd = is_whole & ~_is_whole(y * 0.5)
    result = is_odd.select(copysign(result, x), result)
    return (_has_no_roots(x) & ~is_whole).select(math.nan, result)


def _has_no_roots(x: Value) -> Value:
    return (x < 0.0) & (x > -math.inf)


def _by_squaring(x: Value, n: int) -> Value:
    if n < 0:
        return 1.0 / _by_squaring(x, -n)
    if n == 1:
        return x
    root = _by_squaring(x, n // 2)
    return root * root * x if n % 2 else root * root


def _by_roots(x: Value, y: float) -> Value:
    """For x >= 0. No step leaves the range of floats unless the result does."""
    if y == -0.5:
        return rsqrt(x)
    if y > 0:
        return x * sqrt(x) if y == 1.5 else x * sqrt(x) * x
    if not (x.dtype == F32 and x.code.machine.divides_slowly):
        return 1.0 / x / sqrt(x)
    root = x.code.machine.rsqrt(x, subnormals=False)
    square = root * root
    newton = fma(fma(-x, square, 1.0), 1.5, 1.0)  # cubing would triple the error of the root
    return root * x.code.intrinsic("maxnum", newton, 0.5) * square  # it is NaN for 0 and infinity


def _small_power(x: Value, y: float) -> Value:
    """For f32 x >= 0 and `|y| <= 3`, which magnifies little. Then `y n` less a whole is exact."""
    n, f, c = logarithm.reduce(x)
    n, tail = logarithm.with_special_values(x, n), f * c
    minus_whole, scale = exponential.split_off_power(fma(f + tail, exponential.LOG2_E, n), y)
    high, low = pieces(Fraction(y) / LN2, F32)
    fraction = fma(tail, high, fma(f, high, fma(n, y, minus_whole)))
    return x.code.machine.exp2(fma(f, low, fraction)) * scale


def _is_usual_base(x: Value) -> bool:
    return x.number is not None and 0 < x.number < math.inf and x.number != 1


def _is_fraction(y: Value, limit: float) -> bool:
    return y.number is not None and abs(y.number) < limit and not y.number.is_integer()


def power(x: Value, y: Value) -> Value:
    """A literal on either side rules out most cases. Whole powers of whole numbers are exact."""
    if x.number == 2:
        return exp2(y)
    if _is_usual_base(x):
        log_of_base = Fraction(decimal.Context(prec=40).ln(decimal.Decimal.from_float(x.number)))
        return _exp_of_product(y, constant_pair(log_of_base, y))
    if y.number in _BY_ROOTS:
        return _has_no_roots(x).select(math.nan, _by_roots(fabs(x), y.number))
    if _is_fraction(y, 3) and exponential.has_instruction(x):
        return _has_no_roots(x).select(math.nan, _small_power(fabs(x), y.number))
    is_small_and_whole = y.number != 0 and y.number in range(-64, 65)
    if is_small_and_whole and x.dtype == F32 and x.code.machine.has_f64:
        return in_f64(partial(_by_squaring, n=int(y.number)))(x)
    return _any_power(x, y)


def approx_power(x: Value, y: Value) -> Value:
    machine = x.code.machine
    if machine.has_exp2 and _is_usual_base(x):
        return rough_exp2(y, math.log2(x.number))
    if machine.has_log2 and _is_fraction(y, 16) and y.number not in _BY_ROOTS:
        return _has_no_roots(x).select(math.nan, rough_exp2(machine.log2(fabs(x)), y.number))
    return power(x, y)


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
    step = 2.0 ** (bias * 3 // 4)
    total = a + b
    is_large, is_small = total > threshold, total < 1 / threshold
    one = x.code.constant(1.0, x.dtype)
    factor = is_large.select(1 / step, is_small.select(step, one))
    inverse = is_large.select(step, is_small.select(1 / step, one))

    a_scaled, b_scaled = a * factor, b * factor
    result = moderate_sqrt(fma(a_scaled, a_scaled, b_scaled * b_scaled)) * inverse
    return (a.equals(math.inf) | b.equals(math.inf)).select(math.inf, result)
