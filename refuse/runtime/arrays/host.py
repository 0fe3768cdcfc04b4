"""NumPy's arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from refuse.runtime.arrays.base import Allocate, ArrayInfo, Library, check_subclass, checked


class NumPy(Library):
    def key_and_address(self, array: NDArray[Any]) -> tuple[Any, int]:
        return (array.shape, array.strides, array.dtype, type(array)), array.ctypes.data

    def split_key(self, key: Any) -> tuple[Any, Any, Any]:
        size = key[2].itemsize or 1
        return key[0], [n // size for n in key[1]], key[2:]

    def info(self, array: NDArray[Any]) -> ArrayInfo:
        dtype = checked(array.dtype)
        strides = tuple(n // dtype.itemsize for n in array.strides)
        return ArrayInfo(array.shape, dtype, strides, "cpu")

    def allocator(self, info: ArrayInfo) -> Allocate:
        if not info.is_dense:
            return aligned_allocator(info)
        shape, dtype = info.shape, info.dtype

        def allocate() -> tuple[Any, int]:
            array = np.empty(shape, dtype)
            return array, array.ctypes.data

        return allocate

    def is_writable(self, array: NDArray[Any]) -> bool:
        return array.flags.writeable

    def check_argument(self, array: NDArray[Any], name: str) -> None:
        check_subclass(type(array), (np.ndarray, np.memmap), name)


NUMPY = NumPy()


def aligned_allocator(info: ArrayInfo) -> Allocate:
    """Makes NumPy arrays that start on a cache line."""
    shape, dtype, strides, _ = info
    nbytes, in_bytes = len(info.span) * dtype.itemsize, [n * dtype.itemsize for n in strides]

    def allocate() -> tuple[Any, int]:
        memory = np.empty(nbytes + 64, np.uint8)
        start = memory.ctypes.data
        skipped = -start % 64
        return np.ndarray(shape, dtype, memory, skipped, in_bytes), start + skipped

    return allocate


def is_addressable(array: NDArray[Any]) -> bool:
    """Whether kernels can read a host array where it lies."""
    return array.flags.aligned and array.dtype.isnative


def is_read_only(array: Any) -> bool:
    """Whether it is a NumPy array that cannot be written, nor can any that it is a view of."""
    if not isinstance(array, np.ndarray):
        return False
    while array is not None and not (isinstance(array, np.ndarray) and array.flags.writeable):
        array = getattr(array, "base", None)
    return array is None


def addressable_copy(array: NDArray[Any]) -> NDArray[Any]:
    """Read-only, so that a function that would write into the original is refused."""
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    copy = np.array(array, dtype, subok=True)
    copy.flags.writeable = False
    return copy
