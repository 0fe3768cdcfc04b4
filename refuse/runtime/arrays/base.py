"""What we need of an array library: to look at its arrays, make new ones, and find its stream."""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from refuse import index as ix
from refuse.dtypes import SHORT_NAMES, DType
from refuse.errors import ArgumentError, DTypeError, warn
from refuse.index import dense_strides
from refuse.runtime.devices import gpu_of

Allocate = Callable[[], tuple[Any, int]]
"""Makes an array, and gives it with its address."""


class ArrayInfo(NamedTuple):
    """All that a plan may depend on, of one array. Strides count elements."""

    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]
    device: str  # "cpu", "cuda:N", or the name of an emitter that has memory of its own

    @property
    def span(self) -> range:
        """The elements that it reaches, counted from its first."""
        return ix.span(self.shape, self.strides)

    @property
    def is_dense(self) -> bool:
        return self.strides == dense_strides(self.shape)


class BorrowedPointer(int):
    """An address in another library's array, which stays valid while this object lives."""

    lender: object
    is_writable: bool
    # The stream on which the lender goes on using the array: None if on none, or UNKNOWN.
    stream: int | None


UNKNOWN = -1

# What a subclass of arrays may define, and still compute as its base does.
_BOOKKEEPING = {
    f"__{name}__"
    for name in """module doc dict weakref slots annotations new init array_finalize array_priority
    repr str format reduce reduce_ex getstate setstate copy deepcopy hash firstlineno
    static_attributes""".split()  # noqa: SIM905
}


class Library:
    """What we need of an array library. The defaults suit most."""

    lends = False  # whether its addresses are borrowed, and it adopts our arrays as results

    def key_and_address(self, array: Any) -> tuple[Any, int]:
        """Quickly: anything hashable that changes when `info` does, and the array's address."""
        raise NotImplementedError

    def split_key(self, key: Any) -> tuple[Sequence[int], Sequence[int], Hashable]:
        """The shape, the strides in elements, and all else that the key holds."""
        shape, dtype, strides, device = key
        return shape, strides, (self, dtype, device)

    def info(self, array: Any) -> ArrayInfo:
        raise NotImplementedError

    def allocator(self, info: ArrayInfo) -> Allocate:
        raise NotImplementedError

    def stream(self, ordinal: int) -> int:
        """The stream on which the library is now queueing work for a GPU."""
        return 0

    def adopt(self, array: Any) -> Any:
        """The memory of a NumPy array or a DeviceArray, as one of the library's arrays."""
        return array

    def is_writable(self, array: Any) -> bool:
        return True

    def check_argument(self, array: Any, name: str) -> None:
        """Raise if computing with the array would lose something. Its key must tell that too."""

    def check_copy(self, array: Any) -> None:
        """Raise if a copy of the array's values would lose something."""

    def version(self, array: Any) -> Hashable | None:
        """Something that changes whenever an array on a GPU is written to, if that can be known."""
        return None

    def mutated(self, array: Any) -> None:
        """Tell the library that we wrote into its array."""

    def memory(self, array: Any) -> NDArray[Any]:
        """A copy on the host of all the memory that an array reaches, gaps included."""
        info, (_, address) = self.info(array), self.key_and_address(array)
        span = info.span
        memory = np.empty(len(span), info.dtype)
        start = address + span.start * memory.itemsize
        if span and (gpu := gpu_of(info.device)):
            gpu.download(memory.ctypes.data, start, memory.nbytes, self.stream(gpu.ordinal))
        elif span:
            ctypes.memmove(memory.ctypes.data, start, memory.nbytes)
        return memory

    def host_copy(self, array: Any) -> NDArray[Any]:
        """A copy on the host, with the same strides."""
        self.check_copy(array)
        info, memory = self.info(array), self.memory(array)
        if info.is_dense or not info.span:
            return memory.reshape(info.shape)
        size = memory.itemsize
        start, strides = -info.span.start * size, [n * size for n in info.strides]
        return np.ndarray(info.shape, info.dtype, memory.view(np.uint8), start, strides)


def checked(dtype: Any) -> DType:
    if dtype not in SHORT_NAMES:
        hint = "convert to bool, an integer, float16, bfloat16, float32 or float64"
        raise DTypeError(f"arrays of dtype {dtype} are not supported", hint=hint)
    return dtype


def check_subclass(kind: type, plain: tuple[type, ...], name: str) -> None:
    """Warn if a subclass of a library's arrays computes in ways of its own, which tracing skips."""
    added = (base for base in kind.__mro__ if not any(base in x.__mro__ for x in plain))
    own = sorted({x for base in added for x in vars(base) if hasattr(plain[0], x)} - _BOOKKEEPING)
    if own:
        warn(
            f"{name} is a {kind.__name__}, and is computed with as a plain {plain[0].__name__}: "
            f"its own {', '.join(own)} will not run",
            hint="convert it before the call",
        )


def in_elements(strides: Sequence[int], dtype: DType) -> tuple[int, ...]:
    if any(stride % dtype.itemsize for stride in strides):
        message = f"strides of {tuple(strides)} bytes do not step over whole {dtype} elements"
        raise ArgumentError(message, hint="pass a contiguous copy")
    return tuple(stride // dtype.itemsize for stride in strides)


def on_host(info: ArrayInfo, address: int) -> NDArray[Any]:
    """A NumPy view of host memory. It does not keep the memory alive."""
    span, size = info.span, info.dtype.itemsize
    if not span:
        return np.empty(info.shape, info.dtype)
    memory = (ctypes.c_char * (len(span) * size)).from_address(address + span.start * size)
    strides = [n * size for n in info.strides]
    return np.ndarray(info.shape, info.dtype, memoryview(memory), -span.start * size, strides)
