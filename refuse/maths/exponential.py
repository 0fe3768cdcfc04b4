"""Exponentials. With `x = n log(2) + r` and r small, `exp(x) = 2**n exp(r)`."""

from refuse.dtypes import F32, F64
from refuse.maths import coefficients, floats
from refuse.maths.floats import FORMATS, LN2, clamp, fabs, fma, pieces, scale
from refuse.maths.pairs import Pair
from refuse.maths.values import Value

LOG2_E = float(1 / LN2)

# Beyond this, in either direction, exp is 0 or infinite.
_LIMIT = {F32: 110.0, F64: 760.0}


def has_instruction(x: Value) -> bool:
    return x.dtype == F32 and x.code.machine.has_exp2


def small_expm1(r: Value) -> Value:
    return fma(floats.polynomial(r, coefficients.EXP), r * r, r)


def _reduce(x: Value, low: Value | None = None) -> tuple[Value, Value]:
    """q and an i32 n with `exp(x + low) = (1 + q) * 2**n`."""
    ln2_high, ln2_low = floats.pieces_to_multiply(LN2, x)
    whole, n = floats.nearest_integer(x, LOG2_E)
    r = fma(whole, -ln2_high, x)  # exact
    r = fma(whole, -ln2_low, r) if low is None else r + fma(whole, -ln2_low, low)
    return small_expm1(r), n


def split_off_power(x: Value, factor: float) -> tuple[Value, Value]:
    """-n and `2**n`, for the whole n nearest to the f32 `x * factor` that keeps 2**n normal.

    The `exp2` instruction is left with whatever n cannot hold, so overflow, subnormal results,
    infinities and NaN need no code of their own.
    """
    zero = 1.5 * 2**23 + 127  # adding it rounds, and leaves a biased exponent in the lowest bits
    share = x.code.machine.saturate(fma(x, factor / 253, 126 / 253))
    shifted = fma(share, 253.0, zero - 126)
    return zero - shifted, (floats.bits_of(shifted) << 23).view(F32)


def _exp_by_instruction(x: Value) -> Value:
    """`2**n * exp2(x / log(2) - n)`."""
    high, low = pieces(1 / LN2, F32)
    minus_n, power = split_off_power(x, high)
    if x.code.machine.has_fma:
        fraction = fma(x, low, fma(x, high, minus_n))
    else:
        ln2_high, ln2_low = floats.pieces_to_multiply(LN2, x)
        fraction = fma(minus_n, ln2_low, fma(minus_n, ln2_high, x)) * high
    return x.code.machine.exp2(fraction) * power


def exp(x: Value) -> Value:
    if has_instruction(x):
        return _exp_by_instruction(x)
    if x.dtype != F32:
        return exp_by_series(x)
    vanishes = x < -_LIMIT[F32]  # as masked scores do, and some CPUs take long to underflow
    return vanishes.select(0.0, exp_by_series(vanishes.select(0.0, x)))


def exp_by_series(x: Value) -> Value:
    """Within about 1 ulp, which leaves room for a function that is applied to it."""
    q, n = _reduce(clamp(x, _LIMIT[x.dtype]))
    return scale(q + 1.0, n)


def half_exp(x: Value) -> Value:
    """`exp(x) / 2` for x >= 0, which overflows later than exp does."""
    q, n = _reduce(floats.at_most(x, _LIMIT[x.dtype]))
    return scale(q + 1.0, n - 1)


def exp_of_pair(x: Pair) -> Value:
    limit = _LIMIT[x.high.dtype]
    low = (fabs(x.high) < limit).select(x.low, 0.0)
    q, n = _reduce(clamp(x.high, limit), low)
    return scale(q + 1.0, n)


def exp2(x: Value) -> Value:
    if has_instruction(x):
        is_subnormal = x < -126.0
        result = x.code.machine.exp2(is_subnormal.select(x + 32.0, x))
        return is_subnormal.select(result * 2.0**-32, result)
    x = clamp(x, _LIMIT[x.dtype] * LOG2_E)
    whole, n = floats.nearest_integer(x, 1.0)
    return scale(small_expm1((x - whole) * float(LN2)) + 1.0, n)


def normal_exp2(x: Value) -> Value:
    """`2**x`, where only results in the range of normal numbers need be right."""
    if has_instruction(x):
        return x.code.machine.exp2(x)
    x = clamp(x, FORMATS[x.dtype].bias - 1)
    whole, n = floats.nearest_integer(x, 1.0)
    power = floats.power_of_two(n, x.dtype)
    return fma(small_expm1((x - whole) * float(LN2)), power, power)


def expm1(x: Value) -> Value:
    # Work on half the result: 2**n may overflow where the result does not.
    highest = (FORMATS[x.dtype].bias + 1.25) * float(LN2)
    q, n = _reduce(floats.at_most(floats.at_least(x, -50.0), highest))
    half_power = floats.power_of_two(n - 1, x.dtype)
    result = fma(q, half_power, half_power - 0.5) * 2.0
    return (fabs(x) < 2.0**-60).select(x, result)


def rough_exp2(x: Value, factor: float) -> Value:
    """`2**(x * factor)`, on a machine that has the instruction."""
    root = x.code.machine.exp2(x * (factor / 2))
    return root * root  # reaches the subnormals, which the instruction would flush


def approx_exp(x: Value) -> Value:
    return rough_exp2(x, LOG2_E) if has_instruction(x) else exp(x)


def approx_expm1(x: Value) -> Value:
    if not has_instruction(x):
        return expm1(x)
    return (fabs(x) < 0.012).select(x * fma(x, 0.5, 1.0), flushing_exp(x) - 1.0)


def flushing_exp(x: Value) -> Value:
    return x.code.machine.exp2(x * LOG2_E) if has_instruction(x) else exp(x)


def flushing_exp2(x: Value) -> Value:
    return x.code.machine.exp2(x) if has_instruction(x) else exp2(x)
