"""Conversions between dtypes. A float result is rounded once, to nearest with ties to even."""

from refuse.dtypes import BF16, BOOL, F16, F32, F64, I32, I64, U16, U32, U64, DType, is_half
from refuse.maths.floats import at_most, fabs, is_nan
from refuse.maths.values import Value


def cast(x: Value, dtype: DType) -> Value:
    """`x.astype(dtype)`."""
    if x.dtype == dtype:
        return x
    if is_half(x.dtype):
        return cast(_widen(x), dtype)
    if dtype == BOOL:
        return x.differs(0)
    if is_half(dtype):
        single = to_f32_for_rounding(x, dtype)
        bits = _round_to_bf16(single) if dtype == BF16 else _round_to_f16(single)
        return bits.convert(U16).view(dtype)
    if x.dtype.kind == "f" and dtype.kind != "f":
        return _float_to_integer(x, dtype)
    return x.convert(dtype)


def bitcast(x: Value, dtype: DType) -> Value:
    """`x.view(dtype)`. A bool is one bit here, not a byte, so it converts instead."""
    return cast(x, dtype) if BOOL in (x.dtype, dtype) else x.view(dtype)


def _float_to_integer(x: Value, dtype: DType) -> Value:
    """As on x86: truncate to an i32 or i64, whose least value stands for all misfits, then wrap."""
    wide = I64 if dtype in (U32, I64, U64) else I32
    limit = 2 ** (8 * wide.itemsize - 1)
    is_narrow = x.dtype == F32 and dtype.itemsize < 4  # so all misfits give 0
    if is_narrow and (clamped := x.code.machine.to_int32(x)) is not None:
        return clamped.equals(limit - 1).select(0, clamped).convert(dtype)
    result = (fabs(x) < limit).select(x.convert(wide), -limit)
    if dtype == U64:
        is_upper_half = (x >= limit) & (x < 2 * limit)
        return is_upper_half.select(x.convert(U64), result.view(U64))
    return result.convert(dtype)


def _widen(x: Value) -> Value:
    """No subnormal f32 is computed with, since some machines flush those."""
    bits = x.view(U16).convert(U32)
    if x.dtype == BF16:
        return (bits << 16).view(F32)
    moved = (bits & 0x7FFF) << 13
    subnormal = ((moved | (127 - 14) << 23).view(F32) - 2.0**-14).view(U32)
    finite = (moved < 0x400 << 13).select(subnormal, moved + ((127 - 15) << 23))
    size = (moved >= 0x7C00 << 13).select(moved | 0x7F800000, finite)
    return (size | (bits & 0x8000) << 16).view(F32)


def to_f32_for_rounding(x: Value, half: DType) -> Value:
    """An f32 that rounds to the same 16-bit float as x does.

    Rounding to nearest twice can make a tie out of what was none. So this rounds to odd: it
    truncates, and sets the last bit if anything was lost.
    """
    if x.dtype == F64:
        nearest = x.convert(F32)
        back = nearest.convert(F64)
        truncated = nearest.view(U32) - (fabs(back) > fabs(x)).convert(U32)
        return (truncated | back.differs(x).convert(U32)).view(F32)
    if x.dtype.kind in "iu" and half != F16:  # in which an integer too long for f32 overflows
        size = fabs(x.convert(F32))
        for length in range(24, 8 * x.dtype.itemsize, 14):  # each step leaves 11 to 24 bits
            lost = 2 ** (length - 10) - 1
            x = (size < 2.0**length).select(x, (x | ((x & lost) + lost)) & ~lost)
    return cast(x, F32)


def _shift_rounding(bits: Value, count: int) -> Value:
    """`bits / 2**count`, to nearest with ties to even."""
    return (bits + (2 ** (count - 1) - 1) + ((bits >> count) & 1)) >> count


def _round_to_bf16(x: Value) -> Value:
    return is_nan(x).select(0x7FC0, _shift_rounding(x.view(U32), 16))


def _round_to_f16(x: Value) -> Value:
    size = fabs(x)
    normal = at_most(_shift_rounding(size.view(U32) - ((127 - 15) << 23), 13), 0x7C00)
    subnormal = (size + 0.5).view(U32) & 0x7FF  # the last bit of 0.5 is worth the least f16
    bits = is_nan(x).select(0x7E00, (size < 2.0**-14).select(subnormal, normal))
    return bits | (x.view(U32) >> 16) & 0x8000
