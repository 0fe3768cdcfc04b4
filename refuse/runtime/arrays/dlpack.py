"""DLPack capsules, by which array libraries lend each other memory."""

import ctypes
from typing import Any

import numpy as np

from refuse.dtypes import BF16, SHORT_NAMES, DType
from refuse.errors import DTypeError, UnsupportedError
from refuse.index import dense_strides
from refuse.runtime.arrays.base import UNKNOWN, ArrayInfo, BorrowedPointer

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13
LEGACY_STREAM = 1  # the protocol's name for the default stream
_READ_ONLY, _COPIED = 1, 2  # flags


def _code(dtype: DType) -> int:
    return 4 if dtype == BF16 else {"i": 0, "u": 1, "f": 2, "b": 6}[dtype.kind]


_DTYPES = {(_code(dtype), 8 * dtype.itemsize, 1): dtype for dtype in SHORT_NAMES}
_POINTER = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
_NAME = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
_pointer = _POINTER(("PyCapsule_GetPointer", ctypes.pythonapi))
_name = _NAME(("PyCapsule_GetName", ctypes.pythonapi))


class Tensor(ctypes.Structure):
    """A DLTensor. Since version 1.0 of the protocol, a header comes before it."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Header(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


def _open(capsule: Any) -> tuple[_Header | None, Tensor]:
    name = _name(capsule)
    start = _pointer(capsule, name)
    if name != b"dltensor_versioned":
        return None, Tensor.from_address(start)
    return _Header.from_address(start), Tensor.from_address(start + ctypes.sizeof(_Header))


def by_dlpack(array: Any) -> tuple[ArrayInfo, BorrowedPointer]:
    """Another library's array. If it is on a GPU, the default stream now waits for its values."""
    what = type(array).__name__
    try:
        place, ordinal = array.__dlpack_device__()
        if place not in (CPU, CUDA, PINNED, MANAGED):
            raise BufferError("it is neither on the CPU nor on a CUDA GPU")
        on_gpu = place in (CUDA, MANAGED)
        capsule = _capsule(array, LEGACY_STREAM if on_gpu else None)
        header, tensor = _open(capsule)
        if header and header.major != 1:
            raise BufferError(f"it speaks version {header.major} of DLPack")
    except BufferError as error:
        hint = "pass a plain array on one device"
        raise UnsupportedError(f"cannot read this {what}: {error}", hint=hint) from None
    dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        name = getattr(array, "dtype", f"number {tensor.code} of DLPack")
        raise DTypeError(f"arrays of dtype {name} are not supported")

    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
    pointer = BorrowedPointer((tensor.data or 0) + tensor.byte_offset)
    # A capsule that nobody has claimed gives the memory back when it is dropped.
    pointer.lender, pointer.stream = capsule, UNKNOWN
    pointer.is_writable = header is not None and not header.flags & (_READ_ONLY | _COPIED)
    return ArrayInfo(shape, dtype, strides, f"cuda:{ordinal}" if on_gpu else "cpu"), pointer


def _capsule(array: Any, stream: int | None) -> Any:
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # it is older than that keyword
        return array.__dlpack__(stream=stream)


class _Disguise:
    """Shows device memory to NumPy as if it were the host's, and keeps its owner alive."""

    def __init__(self, owner: object, info: ArrayInfo, address: int) -> None:
        size = info.dtype.itemsize
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "shape": info.shape,
            "typestr": f"|u{size}",
            "data": (address, False),
            "strides": tuple(stride * size for stride in info.strides),
        }


def export(owner: object, info: ArrayInfo, address: int, max_version: Any, is_copy: bool) -> Any:
    """NumPy builds the capsule, whose deleter must be C, and we correct its device and dtype."""
    capsule = np.asarray(_Disguise(owner, info, address)).__dlpack__(max_version=max_version)
    header, tensor = _open(capsule)
    if header and is_copy:
        header.flags |= _COPIED
    if info.device != "cpu":
        tensor.device_type, tensor.device_id = CUDA, int(info.device.removeprefix("cuda:"))
    tensor.code = _code(info.dtype)
    return capsule
