"""The arrays of CuPy and JAX, and any others that offer DLPack or the CUDA array interface."""

import sys
from typing import Any

import numpy as np

from refuse import driver
from refuse.dtypes import BF16
from refuse.errors import OutOfMemoryError, UnsupportedError
from refuse.index import dense_strides
from refuse.runtime.arrays import base
from refuse.runtime.arrays.base import UNKNOWN, Allocate, ArrayInfo, BorrowedPointer, Library
from refuse.runtime.arrays.device import DEFAULT_STREAM, OURS, DeviceArray
from refuse.runtime.arrays.dlpack import by_dlpack
from refuse.runtime.arrays.host import aligned_allocator


class CuPy(Library):
    """As with PyTorch, we allocate from its pool and launch on its current stream."""

    def key_and_address(self, array: Any) -> tuple[Any, int]:
        memory = array.data
        return (array.shape, array.strides, array.dtype, memory.device_id, type(array)), memory.ptr

    def split_key(self, key: Any) -> tuple[Any, Any, Any]:
        return key[0], base.in_elements(key[1], key[2]), key[2:]

    def info(self, array: Any) -> ArrayInfo:
        dtype = base.checked(array.dtype)
        strides = base.in_elements(array.strides, dtype)
        return ArrayInfo(array.shape, dtype, strides, f"cuda:{array.data.device_id}")

    def allocator(self, info: ArrayInfo) -> Allocate:
        cupy, (shape, dtype, strides, _) = sys.modules["cupy"], info
        nbytes, in_bytes = len(info.span) * dtype.itemsize, [n * dtype.itemsize for n in strides]
        is_dense = info.is_dense

        def allocate() -> tuple[Any, int]:
            try:  # on the device of the current context, which is ours
                memory = cupy.cuda.alloc(nbytes)
            except MemoryError as error:
                raise OutOfMemoryError(str(error), hint=driver.USE_LESS) from error
            return cupy.ndarray(shape, dtype, memory, None if is_dense else in_bytes), memory.ptr

        return allocate

    def check_argument(self, array: Any, name: str) -> None:
        base.check_subclass(type(array), (sys.modules["cupy"].ndarray,), name)

    def stream(self, ordinal: int) -> int:
        return sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr


class Other(Library):
    """We borrow its arrays, work on the default stream, and return arrays of our own."""

    lends = True

    def borrow(self, array: Any) -> tuple[ArrayInfo, BorrowedPointer]:
        # This interface names the lender's stream, which DLPack does not.
        if interface := getattr(array, "__cuda_array_interface__", None):
            return _by_interface(array, interface)
        return by_dlpack(array)

    def key_and_address(self, array: Any) -> tuple[Any, int]:
        info, pointer = self.borrow(array)
        return (self, info), pointer

    def split_key(self, key: Any) -> tuple[Any, Any, Any]:
        return super().split_key(key[1])

    def info(self, array: Any) -> ArrayInfo:
        return self.borrow(array)[0]

    def allocator(self, info: ArrayInfo) -> Allocate:
        if info.device.startswith("cuda"):
            return OURS.allocator(info)
        return aligned_allocator(info)  # JAX would copy any other

    def is_writable(self, array: Any) -> bool:
        return self.borrow(array)[1].is_writable


def _by_interface(array: Any, interface: dict[str, Any]) -> tuple[ArrayInfo, BorrowedPointer]:
    if interface.get("mask") is not None:
        raise UnsupportedError("masked arrays are not supported", hint="pass the mask on its own")
    shape, (address, read_only) = tuple(interface["shape"]), interface["data"]
    typestr, steps = interface["typestr"], interface.get("strides")
    dtype = BF16 if typestr == BF16.str else base.checked(np.dtype(typestr))
    strides = dense_strides(shape) if steps is None else base.in_elements(steps, dtype)
    gpu = driver.device(driver.ordinal_of(address) if address else 0)
    pointer = BorrowedPointer(address or 0)
    pointer.lender, pointer.stream = array, interface.get("stream")
    pointer.is_writable = not read_only
    if pointer.stream is not None and not gpu.is_capturing(pointer.stream):  # or we launch on it
        gpu.order(pointer.stream, DEFAULT_STREAM)
    return ArrayInfo(shape, dtype, strides, f"cuda:{gpu.ordinal}"), pointer


class Jax(Other):
    """It shows nobody its streams or its allocator, so arrays go both ways by DLPack."""

    def borrow(self, array: Any) -> tuple[ArrayInfo, BorrowedPointer]:
        info, pointer = by_dlpack(array)
        # A call waits for its kernels, since JAX may be given the array to overwrite next.
        pointer.is_writable, pointer.stream = False, UNKNOWN
        return info, pointer

    def version(self, array: Any) -> int:
        return 0  # its arrays never change

    def adopt(self, array: Any) -> Any:
        jax = sys.modules["jax"]
        if isinstance(array, DeviceArray):
            return jax.numpy.from_dlpack(array)
        return jax.device_put(array, jax.devices("cpu")[0], may_alias=True)


CUPY, OTHER, JAX = CuPy(), Other(), Jax()
