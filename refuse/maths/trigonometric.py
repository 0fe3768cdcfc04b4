"""Sine, cosine and tangent. With `|x| = quadrant * pi/2 + r`, each comes from sin(r) and cos(r)."""

import math
from collections.abc import Callable, Sequence

from refuse.dtypes import F32, F64, I32, SHORT_NAMES, unsigned
from refuse.maths import coefficients, floats
from refuse.maths.control import in_f64, patched
from refuse.maths.floats import FORMATS, PI, fabs, fma, pieces, polynomial, signbit
from refuse.maths.integers import high_product
from refuse.maths.values import Value

# Up to here, three floats hold enough of pi.
_MODERATE = {F32: 2.0**17, F64: 2.0**30}


def _reduce_moderate(size: Value) -> tuple[Value, Value]:
    whole, quadrant = floats.nearest_integer(size, 2 / math.pi)
    r = size
    for piece in floats.pieces_to_multiply(PI / 2, size, 3):
        r = fma(whole, -piece, r)
    return r, quadrant


def _turns_word(position: Value) -> Value:
    words: Sequence[int] = coefficients.TURNS_PER_RADIAN
    if position.dtype.itemsize == 4:  # an f32's exponent reaches no further
        words = [half for word in words[:5] for half in divmod(word, 2**32)]
    return position.code.lookup("refuse_turns_per_radian", words, position.dtype, position)


def _fraction_of_turn(size: Value) -> tuple[Value, Value]:
    """The first two words after the point of `size / (2 pi)`, by Payne and Hanek's method.

    With `size = m * 2**e`, the first e bits of 1 / (2 pi) give only whole turns and are skipped.
    """
    _, mantissa, bias = FORMATS[size.dtype]
    bits, width = size.view(unsigned(size.dtype)), 8 * size.dtype.itemsize
    m = (bits & (2**mantissa - 1)) | 2**mantissa
    skipped = (bits >> mantissa) - (bias + mantissa - 64)  # the table starts with 64 zeros
    words = [_turns_word(skipped // width + k) for k in range(4)]
    first, second, third = (
        size.code.intrinsic("fshl", words[k], words[k + 1], skipped) for k in range(3)
    )
    partial = m * second
    low = partial + high_product(m, third)
    carry = (low < partial).convert(low.dtype)
    return m * first + high_product(m, second) + carry, low


def _reduce_huge(size: Value) -> tuple[Value, Value]:
    """For one float of at least 1."""
    dtype, width = size.dtype, 8 * size.dtype.itemsize
    high, low = _fraction_of_turn(size)
    quadrant = (high + 2 ** (width - 3)) >> (width - 2)
    units = (high - (quadrant << (width - 2))).view(FORMATS[dtype].bits)  # of 2**-width turns
    head = units.convert(dtype)
    tail = (units - head.convert(units.dtype)).convert(dtype)
    tail = fma(low.convert(dtype), 2.0**-width, tail)
    unit, unit_low = pieces(2 * PI / 2**width, dtype)
    r = fma(head, unit, fma(head, unit_low, tail * unit))
    return r, quadrant.convert(I32)


def _small_sin_and_cos(r: Value) -> tuple[Value, Value]:
    square, sine = r * r, floats.odd_series(r, coefficients.SIN)
    return sine, fma(polynomial(square, coefficients.COS), square, 1.0)


def _sine(r: Value, quadrant: Value) -> Value:
    sine, cosine = _small_sin_and_cos(r)
    result = (quadrant & 1).equals(0).select(sine, cosine)
    return (quadrant & 2).equals(0).select(result, -result)


def _cosine(r: Value, quadrant: Value) -> Value:
    return _sine(r, quadrant + 1)


def _tangent(r: Value, quadrant: Value) -> Value:
    sine, cosine = _small_sin_and_cos(r)
    is_even = (quadrant & 1).equals(0)
    return is_even.select(sine, -cosine) / is_even.select(cosine, sine)


def _periodic(function: Callable[[Value, Value], Value], x: Value) -> Value:
    """`function(r, quadrant)` for the reduction of `|x|` that suits its size."""
    code, size = x.code, fabs(x)
    limit = _MODERATE[x.dtype] if code.machine.has_fma else 2.0**floats.HALF_MANTISSA
    is_huge = (size > limit) & (size < math.inf)

    def huge_body(lane: Value) -> Value:
        return function(*_reduce_huge(lane))

    @in_f64
    def huge_lane(lane: Value) -> Value:
        name = f"refuse_huge{function.__name__}_{SHORT_NAMES[lane.dtype]}"
        return code.subroutine(name, lane.dtype, huge_body, lane)

    def huge() -> Value:
        safe = is_huge.select(size, limit)  # other lanes must not read outside the table
        return code.each_lane(huge_lane, safe)

    return patched(function(*_reduce_moderate(size)), is_huge, huge)


def sin(x: Value) -> Value:
    result = _periodic(_sine, x)
    return signbit(x).select(-result, result)


def cos(x: Value) -> Value:
    return _periodic(_cosine, x)


def tan(x: Value) -> Value:
    result = _periodic(_tangent, x)
    return signbit(x).select(-result, result)
