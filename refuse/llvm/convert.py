"""Conversions between dtypes. A float result is rounded once, to nearest with ties to even."""

from refuse import dtypes
from refuse.dtypes import BF16, BOOL, F16, F32, F64, I32, I64, U8, U32, U64, DType, is_float
from refuse.llvm.builder import Value, type_name
from refuse.llvm.maths.floats import at_most, fabs, is_nan


def cast(x: Value, dtype: DType) -> Value:
    """`x.astype(dtype)`."""
    if x.dtype == dtype:
        return x
    if dtypes.is_half(x.dtype):
        return cast(_widen_bf16(x) if x.dtype == BF16 else _widen_f16(x), dtype)
    if dtype == BOOL:
        return x.differs(0)
    if dtypes.is_half(dtype):
        return _to_half(x, dtype)
    if is_float(x.dtype) and is_float(dtype):
        return x.instruction("fpext" if dtype == F64 else "fptrunc", dtype)
    if is_float(x.dtype):
        return _float_to_integer(x, dtype)
    if is_float(dtype):
        return x.instruction("sitofp" if x.dtype.kind == "i" else "uitofp", dtype)
    return _resize_integer(x, dtype)


def bitcast(x: Value, dtype: DType) -> Value:
    """`x.view(dtype)`. A bool is one bit here, not a byte, so it converts instead."""
    return cast(x, dtype) if BOOL in (x.dtype, dtype) else x.view(dtype)


def _resize_integer(x: Value, dtype: DType) -> Value:
    if x.dtype == BOOL or dtype.itemsize > x.dtype.itemsize:
        return x.instruction("sext" if x.dtype.kind == "i" else "zext", dtype)
    if dtype.itemsize < x.dtype.itemsize:
        return x.instruction("trunc", dtype)
    return x.view(dtype)


def _float_to_integer(x: Value, dtype: DType) -> Value:
    """As on x86: truncate to an i32 or i64, whose least value stands for all misfits, then wrap."""
    wide = I64 if dtype in (U32, I64, U64) else I32
    limit = 2 ** (8 * wide.itemsize - 1)
    result = (fabs(x) < limit).select(x.instruction("fptosi", wide), -limit)
    if dtype == U64:
        is_upper_half = (x >= limit) & (x < 2 * limit)
        return is_upper_half.select(x.instruction("fptoui", U64), result.view(U64))
    return _resize_integer(result, dtype)


def _native_type(half: DType, lanes: int) -> str:
    scalar = "half" if half == F16 else "bfloat"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _to_native(x: Value) -> str:
    """A 16-bit float as an operand of LLVM's own type for it."""
    native = _native_type(x.dtype, x.lanes)
    return f"{native} {x.code.let(f'bitcast {x} to {native}')}"


def _from_native(instruction: str, like: Value, half: DType) -> Value:
    """The result of an instruction that gives LLVM's own type, with as many lanes as `like`."""
    code, lanes = like.code, like.lanes
    native = f"{_native_type(half, lanes)} {code.let(instruction)}"
    return code.value(f"bitcast {native} to {type_name(half, lanes)}", half, lanes)


def _widen_bf16(x: Value) -> Value:
    if x.lanes == 1:
        return (x.instruction("zext", U32) << 16).view(F32)
    # A GPU register holds two elements. Working on it whole saves unpacking them.
    words = x.view(U32)
    even, odd = words << 16, words & 0xFFFF0000
    if words.lanes == 1:
        return x.code.vector([even, odd]).view(F32)
    order = [lane // 2 + lane % 2 * words.lanes for lane in range(x.lanes)]
    return even.pick(order, odd).view(F32)


def _widen_f16(x: Value) -> Value:
    if x.code.machine.has_conversion(F16):
        return x.code.value(f"fpext {_to_native(x)} to {type_name(F32, x.lanes)}", F32, x.lanes)
    bits = x.instruction("zext", U32)
    moved = (bits & 0x7FFF) << 13
    finite = (moved.view(F32) * 2.0 ** (127 - 15)).view(U32)
    size = (moved >= 0x7C00 << 13).select(moved | 0x7F800000, finite)
    return (size | (bits & 0x8000) << 16).view(F32)


def _to_half(x: Value, half: DType) -> Value:
    is_native = x.code.machine.has_conversion(half)
    if x.dtype == BOOL:
        return x.select(x.code.constant(1, half), 0)
    if x.dtype.itemsize == 1 and x.lanes >= 4:
        if half == BF16:
            return _bytes_to_bf16(x)
        if is_native:
            return _bytes_to_f16(x)
    single = _to_f32_for_rounding(x, half)
    if is_native:
        return _from_native(f"fptrunc {single} to {_native_type(half, x.lanes)}", x, half)
    bits = _round_to_bf16(single) if half == BF16 else _round_to_f16(single)
    return bits.instruction("trunc", half)


def _to_f32_for_rounding(x: Value, half: DType) -> Value:
    """An f32 that rounds to the same 16-bit float as x does.

    Rounding to nearest twice can make a tie out of what was none. So this rounds to odd: it
    truncates, and sets the last bit if anything was lost.
    """
    if x.dtype == F32 or x.dtype.itemsize < 4:
        return cast(x, F32)
    if half == F16 and x.dtype != F64:
        return cast(x, F32)  # an integer that f32 cannot hold overflows anyway
    if x.dtype in (I64, U64):
        odd = (x | ((x & 0x7FF) + 0x7FF)) & ~0x7FF
        x = (fabs(cast(x, F64)) < 2.0**53).select(x, odd)
    exact = cast(x, F64)
    nearest = cast(exact, F32)
    back = cast(nearest, F64)
    truncated = nearest.view(U32) - cast(fabs(back) > fabs(exact), U32)
    return (truncated | cast(back.differs(exact), U32)).view(F32)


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


def _bytes_in_mantissas(x: Value, dtype: DType, base: float) -> tuple[Value, float]:
    """Floats that equal `x + offset`, and that offset, with no conversion instruction.

    Each byte replaces the lowest byte of `base`, a float whose last bit is worth 1.
    """
    code, size = x.code, dtype.itemsize
    words, offset = x.view(U32), base
    if x.dtype.kind == "i":
        words, offset = words ^ 0x80808080, base + 128
    # Frozen words stay whole, so that each register of the result takes one byte permute.
    words = code.value(f"freeze {words}", U32, words.lanes)
    filler = code.constant(base, dtype).spread(x.lanes // size).view(U8)
    upper_bytes = range(x.lanes + 1, x.lanes + size)
    order = [byte for lane in range(x.lanes) for byte in (lane, *upper_bytes)]
    return words.view(U8).pick(order, filler).view(dtype), offset


def _bytes_to_f16(x: Value) -> Value:
    shifted, offset = _bytes_in_mantissas(x, F16, 2.0**10)
    return _from_native(f"fsub {_to_native(shifted)}, splat (half {offset})", x, F16)


def _bytes_to_bf16(x: Value) -> Value:
    shifted, offset = _bytes_in_mantissas(x, F32, 2.0**23)
    singles = (shifted - offset).view(U8)
    # Eight bits fit in a bf16, so the lower halves are zero.
    upper_halves = [byte for byte in range(singles.lanes) if byte % 4 >= 2]
    return singles.pick(upper_halves).view(BF16)
