"""Sine, cosine and tangent. With `|x| = quadrant * pi/2 + r`, each comes from sin(r) and cos(r)."""

import math
from collections.abc import Callable

from refuse.dtypes import F32, F64, I32, I64, U64
from refuse.llvm.builder import Value
from refuse.llvm.maths import coefficients, floats
from refuse.llvm.maths.control import in_f64, patched
from refuse.llvm.maths.floats import PI, fabs, fma, pieces, polynomial, signbit
from refuse.llvm.maths.integers import high_product

# Up to here, three floats hold enough of pi.
_MODERATE = {F32: 2.0**17, F64: 2.0**30}


def _reduce_moderate(size: Value) -> tuple[Value, Value]:
    whole, quadrant = floats.nearest_integer(size, 2 / math.pi)
    r = size
    for piece in pieces(PI / 2, size.dtype, 3):
        r = fma(whole, -piece, r)
    return r, quadrant


def _turns_word(position: Value) -> Value:
    code, words = position.code, coefficients.TURNS_PER_RADIAN
    name = "refuse_turns_per_radian"
    items = ", ".join(str(code.constant(word, U64)) for word in words)
    code.module.globals[name] = f"@{name} = internal constant [{len(words)} x i64] [{items}]"
    address = code.let(f"getelementptr i64, ptr @{name}, {position}")
    return code.value(f"load i64, ptr {address}", U64)


def _fraction_of_turn(size: Value) -> tuple[Value, Value]:
    """The first 128 bits after the point of `size / (2 pi)`, by Payne and Hanek's method.

    With `size = m * 2**e`, the first e bits of 1 / (2 pi) give only whole turns and are skipped.
    """
    bits = size.view(U64)
    m = (bits & (2**52 - 1)) | 2**52
    skipped = (bits >> 52) - 1075 + 64  # the table starts with a word of zeros
    words = [_turns_word((skipped >> 6) + k) for k in range(4)]
    first, second, third = (
        size.code.intrinsic("fshl", words[k], words[k + 1], skipped) for k in range(3)
    )
    partial = m * second
    low = partial + high_product(m, third)
    carry = (low < partial).instruction("zext", U64)
    return m * first + high_product(m, second) + carry, low


def _reduce_huge(size: Value) -> tuple[Value, Value]:
    """For one f64 of at least 1."""
    high, low = _fraction_of_turn(size)
    quadrant = (high + 2**61) >> 62
    units = (high - (quadrant << 62)).view(I64)  # of 2**-64 turns
    head = units.instruction("sitofp", F64)
    tail = (units - head.instruction("fptosi", I64)).instruction("sitofp", F64)
    tail = fma(low.instruction("uitofp", F64), 2.0**-64, tail)
    unit, unit_low = pieces(2 * PI / 2**64, F64)
    r = fma(head, unit, fma(head, unit_low, tail * unit))
    return r, quadrant.instruction("trunc", I32)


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
    limit = _MODERATE[x.dtype]
    is_huge = (size > limit) & (size < math.inf)

    def huge_body(lane: Value) -> Value:
        return function(*_reduce_huge(lane))

    @in_f64
    def huge_lane(lane: Value) -> Value:
        return code.subroutine(f"refuse_huge{function.__name__}", F64, huge_body, lane)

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
