"""Vectors of bytes on a GPU, where four share a register and LLVM would take them apart."""

from collections.abc import Sequence

from refuse.dtypes import BF16, F32, U8, U32, DType
from refuse.llvm.builder import Value

EACH = 0x01010101  # times a byte, it fills a word with that byte
TOPS = 0x80 * EACH


def is_packed(x: Value) -> bool:
    return x.dtype.kind in "iu" and x.dtype.itemsize == 1 and x.lanes >= 4


def arithmetic(op: str, args: Sequence[Value]) -> Value | None:
    """The op on whole words, if no byte then spills into its neighbour."""
    if op not in ("add", "subtract", "left_shift", "right_shift"):
        return None
    code, dtype, count = args[0].code, args[0].dtype, args[1].number
    x, y = code.align(*args)
    if not (is_packed(x) and code.machine.packs_bytes):
        return None
    a, b = x.view(U32), y.view(U32)
    if op == "add":
        words = ((a & ~TOPS) + (b & ~TOPS)) ^ ((a ^ b) & TOPS)
    elif op == "subtract":
        words = ((a | TOPS) - (b & ~TOPS)) ^ ((a ^ ~b) & TOPS)
    elif count is None or not 0 <= count < 8 or (op == "right_shift" and dtype != U8):
        return None
    elif op == "left_shift":
        words = (a & (0xFF >> count) * EACH) << count
    else:
        words = (a >> count) & (0xFF >> count) * EACH
    return words.view(dtype)


def in_mantissas(x: Value, dtype: DType, base: float) -> tuple[Value, float]:
    """Floats that equal `x + offset`, and that offset, with no conversion instruction.

    Each byte replaces the lowest byte of `base`, a float whose last bit is worth 1.
    """
    code, size = x.code, dtype.itemsize
    words, offset = x.view(U32), base
    if x.dtype.kind == "i":
        words, offset = words ^ TOPS, base + 128
    # Frozen words stay whole, so that each register of the result takes one byte permute.
    words = code.value(f"freeze {words}", U32, words.lanes)
    filler = code.constant(base, dtype).spread(x.lanes // size).view(U8)
    upper_bytes = range(x.lanes + 1, x.lanes + size)
    order = [byte for lane in range(x.lanes) for byte in (lane, *upper_bytes)]
    return words.view(U8).pick(order, filler).view(dtype), offset


def to_f32(x: Value) -> Value:
    shifted, offset = in_mantissas(x, F32, 2.0**23)
    return shifted - offset


def to_bf16(x: Value) -> Value:
    singles = to_f32(x).view(U8)
    # Eight bits fit in a bf16, so the lower halves are zero.
    upper_halves = [byte for byte in range(singles.lanes) if byte % 4 >= 2]
    return singles.pick(upper_halves).view(BF16)
