"""DLPack capsules, by which array libraries lend each other memory."""

import ctypes
from typing import Any

import numpy as np

from refuse.dtypes import BF16, DType

CUDA = 2
_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}
_BFLOAT = 4

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)


class Tensor(ctypes.Structure):
    """The first fields of a DLTensor."""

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


def tensor_in(capsule: Any) -> Tensor:
    name = _name(capsule)
    header = 32 if name == b"dltensor_versioned" else 0  # a version, an owner, a deleter and flags
    return Tensor.from_address(_pointer(capsule, name) + header)


class _Disguise:
    """Shows device memory to NumPy as if it were the host's, and keeps its owner alive."""

    def __init__(self, owner: object, interface: dict[str, Any]) -> None:
        self.owner, self.__array_interface__ = owner, interface


def export(
    owner: Any, address: int, strides: tuple[int, ...], ordinal: int, max_version: Any
) -> Any:
    """NumPy builds the capsule, whose deleter must be C, and we correct its device and dtype."""
    dtype: DType = owner.dtype
    size = dtype.itemsize
    interface = {
        "shape": owner.shape,
        "typestr": f"|u{size}",
        "data": (address, False),
        "version": 3,
    }
    interface["strides"] = tuple(stride * size for stride in strides)
    capsule = np.asarray(_Disguise(owner, interface)).__dlpack__(max_version=max_version)
    tensor = tensor_in(capsule)
    tensor.device_type, tensor.device_id = CUDA, ordinal
    tensor.code = _BFLOAT if dtype == BF16 else _CODES[dtype.kind]
    return capsule
