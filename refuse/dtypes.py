"""The element types. They are NumPy's own dtype objects, in every layer."""

import struct
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
I8: DType = np.dtype(np.int8)
I16: DType = np.dtype(np.int16)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
U8: DType = np.dtype(np.uint8)
U16: DType = np.dtype(np.uint16)
U32: DType = np.dtype(np.uint32)
U64: DType = np.dtype(np.uint64)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)

SHORT_NAMES: dict[DType, str] = {
    dtype: {BOOL: "bool", BF16: "bf16"}.get(dtype, f"{dtype.kind}{8 * dtype.itemsize}")  # as "f32"
    for dtype in (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64)
}
_HALVES = frozenset({F16, BF16})
_FLOATS = _HALVES | {F32, F64}


def is_float(dtype: DType) -> bool:
    return dtype in _FLOATS


def is_half(dtype: DType) -> bool:
    return dtype in _HALVES


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` runs in: 16-bit floats are computed in f32."""
    return F32 if dtype in _HALVES else dtype


def unsigned(dtype: DType) -> DType:
    """The unsigned integer of the same size."""
    return np.dtype(f"u{dtype.itemsize}")


def holds_exactly(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is also a value of `wide`."""
    if is_float(wide) and not is_float(narrow):
        return wide.itemsize > narrow.itemsize
    if is_float(narrow):
        return wide == narrow or (is_float(wide) and wide.itemsize > narrow.itemsize)
    return bool(np.can_cast(narrow, wide))


def wrapped(number: int, dtype: DType) -> int:
    """The signed integer that has the same bits as `number`, as far as `dtype` holds them."""
    half = 1 << (8 * dtype.itemsize - 1)
    return (number + half) % (2 * half) - half


def exact_text(number: Any) -> str:
    """A key for a number. Unlike `==` it tells 0.0 from -0.0, and unlike `repr` nan from -nan."""
    return repr(number) if number == number else struct.pack("d", number).hex()


def limits(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value."""
    if is_float(dtype):
        return -np.inf, np.inf
    if dtype == BOOL:
        return False, True
    return np.iinfo(dtype).min, np.iinfo(dtype).max
