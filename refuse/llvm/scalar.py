"""Every scalar op as LLVM IR: `maths`, with quicker ways to and from 16-bit floats."""

from collections.abc import Sequence

from refuse.dtypes import BF16, BOOL, F16, F32, U32, DType, is_half
from refuse.llvm import packed
from refuse.llvm.builder import Value, type_name
from refuse.maths import convert, table


def apply(op: str, args: Sequence[Value], dtype: DType) -> Value:
    """`op(*args)` as a value of `dtype`. Scalars and vectors may be mixed."""
    if op != "cast" or args[0].dtype == dtype:
        words = packed.arithmetic(op, args)
        return table.apply(op, args, dtype) if words is None else words
    if dtype == F32 and packed.is_packed(args[0]) and args[0].code.machine.packs_bytes:
        return packed.to_f32(args[0])
    x = _widen(args[0]) if is_half(args[0].dtype) else args[0]
    return _to_half(x, dtype) if is_half(dtype) else table.apply(op, [x], dtype)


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


def _widen(x: Value) -> Value:
    if x.dtype == F16 and x.code.machine.has_conversion(F16):
        return x.code.value(f"fpext {_to_native(x)} to {type_name(F32, x.lanes)}", F32, x.lanes)
    if x.dtype == F16 or x.lanes == 1:
        return table.apply("cast", [x], F32)
    # A GPU register holds two elements. Working on it whole saves unpacking them.
    words = x.view(U32)
    even, odd = words << 16, words & 0xFFFF0000
    if words.lanes == 1:
        return x.code.vector([even, odd]).view(F32)
    order = [lane // 2 + lane % 2 * words.lanes for lane in range(x.lanes)]
    return even.pick(order, odd).view(F32)


def _to_half(x: Value, half: DType) -> Value:
    is_native = x.code.machine.has_conversion(half)
    if x.dtype == BOOL:
        return x.select(x.code.constant(1, half), 0)
    if packed.is_packed(x):
        if half == BF16:
            return packed.to_bf16(x)
        if is_native:
            return _bytes_to_f16(x)
    if not is_native:
        return table.apply("cast", [x], half)
    single = convert.to_f32_for_rounding(x, half)
    return _from_native(f"fptrunc {single} to {_native_type(half, x.lanes)}", x, half)


def _bytes_to_f16(x: Value) -> Value:
    shifted, offset = packed.in_mantissas(x, F16, 2.0**10)
    return _from_native(f"fsub {_to_native(shifted)}, splat (half {offset})", x, F16)
