"""The parts of a float, and the small steps that the maths functions are made of."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import numpy as np

from refuse.dtypes import F32, F64, I32, I64, DType
from refuse.maths.values import Operand, Value

Coefficients: TypeAlias = Mapping[DType, Sequence[float]]


class Format(NamedTuple):
    bits: DType  # the signed integer of the same size
    mantissa: int  # the number of bits after the point
    bias: int


FORMATS = {F32: Format(I32, 23, 127), F64: Format(I64, 52, 1023)}
HALF_MANTISSA = 12  # bits, of an f32

LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254")
LN10 = Fraction("2.302585092994045684017991454684364207601101488628772976")
PI = Fraction("3.141592653589793238462643383279502884197169399375105821")


def pieces(number: Fraction, dtype: DType, count: int = 2) -> list[float]:
    """Floats of `dtype`, largest first, whose sum is `number` to `count` times the precision."""
    result = []
    for _ in range(count):
        result.append(float(dtype.type(float(number))))
        number -= Fraction(result[-1])
    return result


def short_pieces(number: Fraction, count: int = 2) -> list[float]:
    """Pieces whose products with a small whole number are exact in f32, but for the last."""
    result = []
    for _ in range(count - 1):
        fraction, exponent = math.frexp(number)
        result.append(math.ldexp(round(fraction * 2**HALF_MANTISSA), exponent - HALF_MANTISSA))
        number -= Fraction(result[-1])
    return [*result, float(number)]


def pieces_to_multiply(number: Fraction, like: Value, count: int = 2) -> list[float]:
    """Pieces whose products with a small whole number lose nothing in an `fma`, but for the last.

    If the machine may round those products, they are more and shorter.
    """
    if like.code.machine.has_fma:
        return pieces(number, like.dtype, count)
    return short_pieces(number, 2 * count - 2)


def fma(a: Value, b: Operand, c: Operand) -> Value:
    return a.code.intrinsic("fma", a, b, c)


def residual(a: Value, b: Value, c: Value) -> Value:
    """`a * b + c` for terms that nearly cancel, so that the product must not be rounded.

    Without a true `fma` this is Dekker's method: products of half mantissas are exact.
    """
    if a.code.machine.has_fma:
        return fma(a, b, c)
    (a_high, a_low), (b_high, b_low), product = halves(a), halves(b), a * b
    lost = fma(a_high, b_low, fma(a_high, b_high, -product))
    return (product + c) + fma(a_low, b_low, fma(a_low, b_high, lost))


def halves(x: Value) -> tuple[Value, Value]:
    """Two f32 that add up to x, each with half of its mantissa."""
    high = (bits_of(x) & -(1 << HALF_MANTISSA)).view(F32)
    return high, x - high


def fabs(x: Value) -> Value:
    return x.code.intrinsic("fabs", x)


def sqrt(x: Value) -> Value:
    return x.code.intrinsic("sqrt", x)


def approx_sqrt(x: Value) -> Value:
    return x.code.machine.sqrt(x)


def moderate_sqrt(x: Value) -> Value:
    """`sqrt(x)` within 0.6 ulp and with no branch, for x that is 0, or finite and above 2**-110."""
    if x.dtype == F64 or not x.code.machine.divides_slowly:
        return sqrt(x)
    inverse = x.code.machine.rsqrt(x + 2.0**-126, subnormals=False)
    root = x * inverse
    return fma(fma(-root, root, x), inverse * 0.5, root)


def copysign(magnitude: Operand, sign: Value) -> Value:
    return sign.code.intrinsic("copysign", magnitude, sign)


def bits_of(x: Value) -> Value:
    return x.view(FORMATS[x.dtype].bits)


def signbit(x: Value) -> Value:
    return bits_of(x) < 0


def is_nan(x: Value) -> Value:
    return x.differs(x)


def is_ordinary(x: Value) -> Value:
    """Whether x is finite and not zero."""
    size = fabs(x)
    return (size > 0.0) & (size < math.inf)


def at_most(x: Value, limit: Operand) -> Value:
    """The lesser of the two. A NaN in x stays."""
    return (x > limit).select(limit, x)


def at_least(x: Value, limit: Operand) -> Value:
    """The greater of the two. A NaN in x stays."""
    return (x < limit).select(limit, x)


def clamp(x: Value, limit: float) -> Value:
    return at_most(at_least(x, -limit), limit)


def reciprocal(x: Value) -> Value:
    """`1 / x` within 1 ulp, where subnormals do not matter."""
    return x.code.machine.reciprocal(x) if x.dtype == F32 else 1.0 / x


def polynomial(x: Value, table: Coefficients) -> Value:
    *lower, highest = table[x.dtype]
    result = x.code.constant(highest, x.dtype)
    for coefficient in reversed(lower):
        result = fma(result, x, coefficient)
    return result


def odd_series(x: Value, table: Coefficients) -> Value:
    """`x + x**3 P(x**2)`. The sign of a zero may be lost."""
    square = x * x
    return fma(polynomial(square, table) * square, x, x)


def nearest_integer(x: Value, factor: float) -> tuple[Value, Value]:
    """`rint(x * factor)` as a float and as an i32, for products below 2**22.

    Adding a large number pushes the fraction out and leaves the integer in the lowest bits.
    """
    large = 1.5 * 2.0 ** FORMATS[x.dtype].mantissa
    shifted = fma(x, factor, large)
    if x.dtype == F64:
        return shifted - large, bits_of(shifted).convert(I32)
    return shifted - large, bits_of(shifted) - bits_of(x.code.constant(large, F32))


def power_of_two(n: Value, dtype: DType) -> Value:
    """`2**n` for an i32 n in the range of normal numbers."""
    bits, mantissa, bias = FORMATS[dtype]
    biased = n + bias
    if bits != I32:
        biased = biased.convert(bits)
    return (biased << mantissa).view(dtype)


def scale(x: Value, n: Value) -> Value:
    """`x * 2**n`, rounded once, for x near 1 and n up to nearly twice the range of exponents."""
    half = n >> 1
    return x * power_of_two(half, x.dtype) * power_of_two(n - half, x.dtype)


def split_exponent(x: Value) -> tuple[Value, Value]:
    """m and an i32 n with `x = m * 2**n` and `sqrt(1/2) <= m < sqrt(2)`, for finite x > 0."""
    bits, mantissa, _ = FORMATS[x.dtype]
    least = int(x.dtype.type(math.sqrt(0.5)).view(bits))
    is_subnormal = x < float(np.finfo(x.dtype).smallest_normal)
    normal = is_subnormal.select(x * 2.0**mantissa, x)
    origin = is_subnormal.select(least + (mantissa << mantissa), x.code.constant(least, bits))
    distance = bits_of(normal) - origin
    m = ((distance & (2**mantissa - 1)) + least).view(x.dtype)
    n = distance >> mantissa
    return m, n if bits == I32 else n.convert(I32)


def ldexp(x: Value, n: Value) -> Value:
    bias = FORMATS[x.dtype].bias
    m, exponent = split_exponent(fabs(x))
    total = clamp(exponent + clamp(n, 4 * bias), 2 * bias - 8)
    return is_ordinary(x).select(copysign(scale(m, total), x), x)


def nextafter(x: Value, towards: Value) -> Value:
    x, towards = x.code.align(x, towards)
    bits = bits_of(x)
    shrinks = (x < towards).equals(bits < 0)
    result = shrinks.select(bits - 1, bits + 1).view(x.dtype)
    least = float(np.finfo(x.dtype).smallest_subnormal)
    result = x.equals(0.0).select(copysign(least, towards), result)
    result = x.equals(towards).select(towards, result)
    return (is_nan(x) | is_nan(towards)).select(math.nan, result)
