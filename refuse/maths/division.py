"""Division of floats. Remainders and floored quotients are NumPy's, bit for bit."""

import math

from refuse.dtypes import F32
from refuse.maths import floats
from refuse.maths.control import any_lane, out_of_line, patched
from refuse.maths.floats import FORMATS, copysign, fabs, fma, residual, split_exponent
from refuse.maths.values import Value


def _short_fmod(a: Value, b: Value, quotient: Value) -> Value:
    """The exact remainder of positive numbers, while floats can count up to their quotient."""
    rest = residual(-a.code.intrinsic("trunc", quotient), b, a)
    rest = (rest < 0.0).select(rest + b, rest)  # the quotient was rounded up to a whole number
    return (a < b).select(a, rest)


@out_of_line
def _long_fmod(a: Value, b: Value) -> Value:
    """Long division of positive numbers, in which a digit is nearly a whole mantissa."""
    digit_bits = FORMATS[a.dtype].mantissa - 1
    _, b_exponent = split_exponent(b)
    rest = a.code.variable(((a < math.inf) & (b > 0.0)).select(a, math.nan))
    with a.code.while_(lambda: any_lane(rest.get() >= b)):
        dividend = rest.get()
        _, exponent = split_exponent(dividend)
        divisor = floats.ldexp(b, floats.at_least(exponent - b_exponent - digit_bits, 0))
        rest.set(_short_fmod(dividend, divisor, dividend / divisor))
    return rest.get()


def fmod(x: Value, y: Value) -> Value:
    a, b = fabs(x), fabs(y)
    quotient = a / b
    is_long = quotient >= 2.0 ** FORMATS[x.dtype].mantissa
    rest = patched(_short_fmod(a, b, quotient), is_long, lambda: _long_fmod(a, b))
    return copysign(rest, x)


def _has_wrong_sign(rest: Value, y: Value) -> Value:
    return rest.differs(0.0) & (rest < 0.0).differs(y < 0.0)


def remainder(x: Value, y: Value) -> Value:
    rest = fmod(x, y)
    return copysign(_has_wrong_sign(rest, y).select(rest + y, rest), y)


def floor_divide(x: Value, y: Value) -> Value:
    rest = fmod(x, y)
    nearly_whole = (x - rest) / y
    nearly_whole = _has_wrong_sign(rest, y).select(nearly_whole - 1.0, nearly_whole)
    whole = x.code.intrinsic("floor", nearly_whole)
    whole = (nearly_whole - whole > 0.5).select(whole + 1.0, whole)
    sign = (floats.bits_of(x) ^ floats.bits_of(y)).view(x.dtype)
    return y.equals(0.0).select(x / y, copysign(whole, sign))


def divide(x: Value, y: Value) -> Value:
    """`x / y`. The lanes share one test of the range, where a GPU would branch for each."""
    code = x.code
    is_exact = y.number is not None and abs(math.frexp(y.number)[0]) == 0.5
    if x.dtype != F32 or max(x.lanes, y.lanes) == 1 or is_exact or not code.machine.divides_slowly:
        return x / y
    quotient, is_right = _by_shared_divisor(x, y) if y.lanes == 1 else _by_newton(*code.align(x, y))
    result = code.variable(quotient)
    with code.when(any_lane(~is_right)):
        result.set(_divide_in_full(x, y))
    return result.get()


@out_of_line
def _divide_in_full(x: Value, y: Value) -> Value:
    return x / y


def _corrected(x: Value, y: Value, inverse: Value) -> Value:
    """With a good reciprocal and an exact remainder, this rounds correctly (Markstein)."""
    guess = x * inverse
    return fma(-fma(guess, y, -x), inverse, guess)


def _by_shared_divisor(x: Value, y: Value) -> tuple[Value, Value]:
    """Scaling both sides keeps the remainder from underflowing."""
    factor = copysign(2.0**64, y)  # a positive divisor also keeps the sign of a zero
    a, b = x * factor, y * factor
    quotient = _corrected(a, b, ((b >= 2.0**24) & (b <= 2.0**126)).select(1.0 / b, math.nan))
    return quotient, fabs(fabs(quotient) - 2.0**-125) >= 2.0**-125  # zero or normal, and not NaN


def _by_newton(x: Value, y: Value) -> tuple[Value, Value]:
    """The steps of `div.rn`, as every GPU's assembler writes them, and so as exact.

    They keep the sign of a zero only if y is positive.
    """
    rough = floats.reciprocal(y)
    inverse = fma(fma(-y, rough, 1.0), rough, rough)  # NaN if y is 0, subnormal or infinite
    quotient, least = _corrected(x, y, inverse), 2.0**-100
    is_large = (fabs(x) >= least) & (fabs(quotient) >= least)
    return quotient, is_large | (x.equals(0.0) & (inverse > 0.0))


def approx_divide(x: Value, y: Value) -> Value:
    code = x.code
    if y.lanes >= x.lanes:
        return code.machine.divide(*code.align(x, y))
    # One reciprocal serves all lanes. That of a subnormal may overflow, so scale both sides.
    one = code.constant(1.0, y.dtype)
    factor = (fabs(y) < 2.0**-126).select(2.0**24, one)
    return x * factor * code.machine.divide(one, y * factor)


def divide_by_large(x: Value, y: Value) -> Value:
    """`1 / y` may be subnormal, but its square root never is, so nothing needs scaling."""
    if not x.code.machine.has_exp2:
        return x / y
    root = x.code.machine.rsqrt(y, subnormals=False)
    return x * root * root
