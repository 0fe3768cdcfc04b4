"""The array libraries: how to look at each one's arrays, make new ones, and find its stream."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from refuse.dtypes import SHORT_NAMES, DType
from refuse.errors import DTypeError
from refuse.index import dense_strides
from refuse.kernel.emitter import host_view
from refuse.runtime import backends
from refuse.storage import new_home

Allocate = Callable[[], tuple[Any, int]]
"""Makes an array, and gives it with its address."""


class Facts(NamedTuple):
    """All that a plan may depend on, of one array. Strides count elements."""

    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]
    device: str  # "cpu" or "cuda:N"


class Library:
    """What we need of an array library. The defaults suit most."""

    def glance(self, array: Any) -> tuple[Any, int]:
        """Quickly: anything hashable that changes when `facts` do, and the array's address."""
        raise NotImplementedError

    def facts(self, array: Any) -> Facts:
        raise NotImplementedError

    def allocator(
        self, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...], device: str
    ) -> Allocate:
        raise NotImplementedError

    def stream(self, ordinal: int) -> int:
        """The stream on which the library is now queueing work for a GPU."""
        return 0

    def from_numpy(self, array: NDArray[Any]) -> Any:
        """The same host memory, as one of the library's arrays."""
        return array

    def is_writable(self, array: Any) -> bool:
        return True

    def check(self, arrays: list[Any]) -> Callable[[], None] | None:
        """Something to check at every call with arrays like these."""
        return None

    def mutated(self, array: Any) -> None:
        """Tell the library that we wrote into its array."""


def checked(dtype: Any) -> DType:
    if dtype not in SHORT_NAMES:
        raise DTypeError(
            f"arrays of dtype {dtype} are not supported",
            hint="convert to bool, an integer, float16, bfloat16, float32 or float64",
        )
    return dtype


class NumPy(Library):
    def glance(self, array: NDArray[Any]) -> tuple[Any, int]:
        return (array.shape, array.strides, array.dtype), array.ctypes.data

    def facts(self, array: NDArray[Any]) -> Facts:
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return Facts(array.shape, checked(array.dtype), strides, "cpu")

    def allocator(
        self, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...], device: str
    ) -> Allocate:
        length = len(new_home("", dtype, shape, strides).buffer.span)
        dense, in_bytes = strides == dense_strides(shape), [n * dtype.itemsize for n in strides]

        def allocate() -> tuple[Any, int]:
            array = (
                np.empty(shape, dtype)
                if dense
                else np.ndarray(shape, dtype, np.empty(length, dtype).view(np.uint8), 0, in_bytes)
            )
            return array, array.ctypes.data

        return allocate

    def is_writable(self, array: NDArray[Any]) -> bool:
        return array.flags.writeable


NUMPY = NumPy()


def is_addressable(array: NDArray[Any]) -> bool:
    """Whether kernels can read a host array where it lies."""
    size = array.itemsize or 1
    return (
        array.dtype.isnative
        and array.flags.aligned
        and not any(stride % size for stride in array.strides)
    )


def addressable_copy(array: NDArray[Any]) -> NDArray[Any]:
    """Read-only, so that a function that would write into the original is refused."""
    copy = np.array(
        array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder(), order="C"
    )
    copy.flags.writeable = False
    return copy


def _identify(kind: type) -> Library | None:
    """The library whose array type this is. None is imported unless the user already has."""
    from refuse.runtime import device_array

    if issubclass(kind, np.ndarray):
        if issubclass(
            kind, np.matrix | getattr(sys.modules.get("numpy.ma"), "MaskedArray", np.matrix)
        ):
            raise DTypeError(
                f"a {kind.__name__} does not compute like a plain array",
                hint="convert it with np.asarray",
            )
        return NUMPY
    if kind is device_array.DeviceArray:
        return device_array.LIBRARY
    if "torch" in sys.modules and issubclass(kind, sys.modules["torch"].Tensor):
        from refuse.runtime.pytorch import LIBRARY

        return LIBRARY
    return None


library_of: Callable[[type], Library | None] = cache(_identify)


def is_array(value: Any) -> bool:
    return library_of(type(value)) is not None


def on_host(facts: Facts, address: int) -> NDArray[Any]:
    """A NumPy view of host memory. It does not keep the memory alive."""
    if not all(facts.shape):
        return np.empty(facts.shape, facts.dtype)
    buffer = new_home("", facts.dtype, facts.shape, facts.strides).buffer
    size = facts.dtype.itemsize
    memory = host_view(buffer, address).view(np.uint8)
    return np.ndarray(
        facts.shape,
        facts.dtype,
        memory,
        -buffer.span.start * size,
        [n * size for n in facts.strides],
    )


def memory_of(array: Any) -> NDArray[Any]:
    """A copy on the host of all the memory that an array reaches, gaps included."""
    library = library_of(type(array))
    assert library is not None
    facts, (_, address) = library.facts(array), library.glance(array)
    span = new_home("", facts.dtype, facts.shape, facts.strides).buffer.span
    memory = np.empty(len(span), facts.dtype)
    start = address + span.start * memory.itemsize
    if span and (gpu := backends.gpu_of(facts.device)):
        gpu.download(memory.ctypes.data, start, memory.nbytes, library.stream(gpu.ordinal))
    elif span:
        ctypes.memmove(memory.ctypes.data, start, memory.nbytes)
    return memory


def to_numpy(array: Any) -> NDArray[Any]:
    """A C-contiguous copy on the host, of any library's array."""
    library = library_of(type(array))
    assert library is not None
    facts, memory = library.facts(array), memory_of(array)
    if facts.strides == dense_strides(facts.shape):
        return memory.reshape(facts.shape)
    span = new_home("", facts.dtype, facts.shape, facts.strides).buffer.span
    return on_host(facts, memory.ctypes.data - span.start * memory.itemsize).copy()
