"""The arrays of CuPy and JAX, and any others that offer DLPack or the CUDA array interface."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from refuse import driver
from refuse.dtypes import BF16
from refuse.errors import OutOfMemoryError, UnsupportedError
from refuse.index import dense_strides
from refuse.runtime import arrays, device_array, dlpack
from refuse.runtime.arrays import Allocate, Facts, Library, Loan, checked, in_elements
from refuse.runtime.device_array import DEFAULT_STREAM, DeviceArray


class CuPy(Library):
    """As with PyTorch, we allocate from its pool and launch on its current stream."""

    def glance(self, array: Any) -> tuple[Any, int]:
        memory = array.data
        return (array.shape, array.strides, array.dtype, memory.device_id, type(array)), memory.ptr

    def facts(self, array: Any) -> Facts:
        dtype = checked(array.dtype)
        strides = in_elements(array.strides, dtype)
        return Facts(array.shape, dtype, strides, f"cuda:{array.data.device_id}")

    def allocator(self, facts: Facts) -> Allocate:
        cupy, (shape, dtype, strides, _) = sys.modules["cupy"], facts
        nbytes, in_bytes = len(facts.span) * dtype.itemsize, [n * dtype.itemsize for n in strides]
        is_dense = facts.is_dense

        def allocate() -> tuple[Any, int]:
            try:  # on the device of the current context, which is ours
                memory = cupy.cuda.alloc(nbytes)
            except MemoryError as error:
                raise OutOfMemoryError(str(error), hint=driver.USE_LESS) from error
            return cupy.ndarray(shape, dtype, memory, None if is_dense else in_bytes), memory.ptr

        return allocate

    def check_argument(self, array: Any, name: str) -> None:
        arrays.check_subclass(type(array), (sys.modules["cupy"].ndarray,), name)

    def stream(self, ordinal: int) -> int:
        return sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr


class Other(Library):
    """We borrow its arrays, work on the default stream, and return arrays of our own."""

    lends = True

    def borrow(self, array: Any) -> tuple[Facts, Loan]:
        # This interface names the lender's stream, which DLPack does not.
        if interface := getattr(array, "__cuda_array_interface__", None):
            return _borrow_by_interface(array, interface)
        return dlpack.borrow(array)

    def glance(self, array: Any) -> tuple[Any, int]:
        facts, loan = self.borrow(array)
        return (self, facts), loan

    def facts(self, array: Any) -> Facts:
        return self.borrow(array)[0]

    def allocator(self, facts: Facts) -> Allocate:
        if facts.device.startswith("cuda"):
            return device_array.LIBRARY.allocator(facts)
        return arrays.aligned_allocator(facts)  # JAX would copy any other

    def is_writable(self, array: Any) -> bool:
        return self.borrow(array)[1].is_writable


def _borrow_by_interface(array: Any, interface: dict[str, Any]) -> tuple[Facts, Loan]:
    if interface.get("mask") is not None:
        raise UnsupportedError("masked arrays are not supported", hint="pass the mask on its own")
    shape, (address, read_only) = tuple(interface["shape"]), interface["data"]
    dtype = BF16 if interface["typestr"] == BF16.str else checked(np.dtype(interface["typestr"]))
    steps = interface.get("strides")
    strides = dense_strides(shape) if steps is None else in_elements(steps, dtype)
    gpu = driver.device(driver.ordinal_of(address) if address else 0)
    loan = Loan(address or 0)
    loan.lender, loan.is_writable, loan.stream = array, not read_only, interface.get("stream")
    if loan.stream is not None and not gpu.is_capturing(loan.stream):  # or we launch on it
        gpu.order(loan.stream, DEFAULT_STREAM)
    return Facts(shape, dtype, strides, f"cuda:{gpu.ordinal}"), loan


class Jax(Other):
    """It shows nobody its streams or its allocator, so arrays go both ways by DLPack."""

    def borrow(self, array: Any) -> tuple[Facts, Loan]:
        facts, loan = dlpack.borrow(array)
        # A call waits for its kernels, since JAX may be given the array to overwrite next.
        loan.is_writable, loan.stream = False, arrays.UNKNOWN
        return facts, loan

    def version(self, array: Any) -> int:
        return 0  # its arrays never change

    def adopt(self, array: Any) -> Any:
        jax = sys.modules["jax"]
        if isinstance(array, DeviceArray):
            return jax.numpy.from_dlpack(array)
        return jax.device_put(array, jax.devices("cpu")[0], may_alias=True)


CUPY, OTHER, JAX = CuPy(), Other(), Jax()


def capturing_stream(gpu: driver.Device, addresses: Sequence[int]) -> int:
    """The one that captures a graph, of the streams that arguments name or libraries use; or 0."""
    streams = [x.stream for x in addresses if type(x) is Loan and x.stream != arrays.UNKNOWN]
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        streams.append(cast(Library, arrays.by_type(torch.Tensor)).stream(gpu.ordinal))
    if "cupy" in sys.modules:
        streams.append(CUPY.stream(gpu.ordinal))
    for stream in streams:
        if stream and gpu.is_capturing(stream):
            return stream
    return 0
