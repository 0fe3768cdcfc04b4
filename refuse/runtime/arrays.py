"""The array libraries: how to look at each one's arrays, make new ones, and find its stream."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from refuse.dtypes import SHORT_NAMES, DType
from refuse.errors import ArgumentError, DTypeError, UnsupportedError, warn
from refuse.index import dense_strides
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

    @property
    def span(self) -> range:
        """The elements that it reaches, counted from its first."""
        return new_home("", self.dtype, self.shape, self.strides).buffer.span

    @property
    def is_dense(self) -> bool:
        return self.strides == dense_strides(self.shape)


class Loan(int):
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

    lends = False  # whether its addresses are Loans, and its results are `adopt`ed arrays of ours

    def glance(self, array: Any) -> tuple[Any, int]:
        """Quickly: anything hashable that changes when `facts` do, and the array's address."""
        raise NotImplementedError

    def facts(self, array: Any) -> Facts:
        raise NotImplementedError

    def allocator(self, facts: Facts) -> Allocate:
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
        """Raise if computing with the array would lose something. `glance` must show that too."""

    def check_copy(self, array: Any) -> None:
        """Raise if a copy of the array's values would lose something."""

    def version(self, array: Any) -> Hashable | None:
        """Something that changes whenever an array on a GPU is written to, if that can be known."""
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
        raise ArgumentError(
            f"strides of {tuple(strides)} bytes do not step over whole {dtype} elements",
            hint="pass a contiguous copy",
        )
    return tuple(stride // dtype.itemsize for stride in strides)


class NumPy(Library):
    def glance(self, array: NDArray[Any]) -> tuple[Any, int]:
        return (array.shape, array.strides, array.dtype, type(array)), array.ctypes.data

    def facts(self, array: NDArray[Any]) -> Facts:
        dtype = checked(array.dtype)
        return Facts(array.shape, dtype, tuple(n // dtype.itemsize for n in array.strides), "cpu")

    def allocator(self, facts: Facts) -> Allocate:
        if not facts.is_dense:
            return aligned_allocator(facts)
        shape, dtype = facts.shape, facts.dtype

        def allocate() -> tuple[Any, int]:
            array = np.empty(shape, dtype)
            return array, array.ctypes.data

        return allocate

    def is_writable(self, array: NDArray[Any]) -> bool:
        return array.flags.writeable

    def check_argument(self, array: NDArray[Any], name: str) -> None:
        check_subclass(type(array), (np.ndarray, np.memmap), name)


NUMPY = NumPy()


def aligned_allocator(facts: Facts) -> Allocate:
    """Makes NumPy arrays that start on a cache line."""
    shape, dtype, strides, _ = facts
    nbytes, in_bytes = len(facts.span) * dtype.itemsize, [n * dtype.itemsize for n in strides]

    def allocate() -> tuple[Any, int]:
        memory = np.empty(nbytes + 64, np.uint8)
        start = memory.ctypes.data
        return np.ndarray(shape, dtype, memory, -start % 64, in_bytes), start + -start % 64

    return allocate


def is_addressable(array: NDArray[Any]) -> bool:
    """Whether kernels can read a host array where it lies."""
    return array.flags.aligned and array.dtype.isnative


def addressable_copy(array: NDArray[Any]) -> NDArray[Any]:
    """Read-only, so that a function that would write into the original is refused."""
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    copy = np.array(array, dtype, subok=True)
    copy.flags.writeable = False
    return copy


def _identify(kind: type) -> Library | None:
    """The library whose array type this is. None is imported unless the user already has."""
    from refuse.runtime import device_array, foreign

    def derives(module: str, name: str) -> bool:
        return issubclass(kind, getattr(sys.modules.get(module), name, ()))

    if derives("numpy", "matrix") or derives("numpy.ma", "MaskedArray"):
        message = f"a {kind.__name__} does not compute like a plain array"
        raise DTypeError(message, hint="convert it with np.asarray")
    if issubclass(kind, np.ndarray):
        return NUMPY
    if kind is device_array.DeviceArray:
        return device_array.LIBRARY
    if derives("torch", "Tensor"):
        from refuse.runtime.pytorch import LIBRARY

        return LIBRARY
    if derives("cupy", "ndarray"):
        return foreign.CUPY
    if derives("jax.core", "Tracer"):
        message = "refuse.jit cannot run inside jax.jit, jax.grad or jax.vmap"
        raise UnsupportedError(message, hint="call it outside, on JAX's arrays")
    if derives("jax", "Array"):
        return foreign.JAX
    if hasattr(kind, "__dlpack__") or hasattr(kind, "__cuda_array_interface__"):
        return foreign.OTHER
    return None


by_type: Callable[[type], Library | None] = lru_cache(1024)(_identify)


def find_library(value: Any) -> Library | None:
    found = by_type(type(value))
    if found is None and "__cuda_array_interface__" in getattr(value, "__dict__", ()):
        from refuse.runtime.foreign import OTHER

        return None if isinstance(value, type) else OTHER
    return found


def library_of(array: Any) -> Library:
    found = find_library(array)
    if found is None:
        raise DTypeError(f"a {type(array).__name__} is not an array")
    return found


def facts_of(array: Any) -> Facts:
    return library_of(array).facts(array)


def is_array(value: Any) -> bool:
    return find_library(value) is not None


def on_host(facts: Facts, address: int) -> NDArray[Any]:
    """A NumPy view of host memory. It does not keep the memory alive."""
    span, size = facts.span, facts.dtype.itemsize
    if not span:
        return np.empty(facts.shape, facts.dtype)
    memory = (ctypes.c_char * (len(span) * size)).from_address(address + span.start * size)
    strides = [n * size for n in facts.strides]
    return np.ndarray(facts.shape, facts.dtype, memoryview(memory), -span.start * size, strides)


def memory_of(array: Any) -> NDArray[Any]:
    """A copy on the host of all the memory that an array reaches, gaps included."""
    library = library_of(array)
    facts, (_, address) = library.facts(array), library.glance(array)
    span = facts.span
    memory = np.empty(len(span), facts.dtype)
    start = address + span.start * memory.itemsize
    if span and (gpu := backends.gpu_of(facts.device)):
        gpu.download(memory.ctypes.data, start, memory.nbytes, library.stream(gpu.ordinal))
    elif span:
        ctypes.memmove(memory.ctypes.data, start, memory.nbytes)
    return memory


def host_copy(array: Any) -> NDArray[Any]:
    """A copy on the host, with the same strides, of any library's array."""
    library = library_of(array)
    library.check_copy(array)
    facts, memory = library.facts(array), memory_of(array)
    if facts.is_dense or not facts.span:
        return memory.reshape(facts.shape)
    size = memory.itemsize
    start, strides = -facts.span.start * size, [n * size for n in facts.strides]
    return np.ndarray(facts.shape, facts.dtype, memory.view(np.uint8), start, strides)


def to_numpy(array: Any) -> NDArray[Any]:
    """A C-contiguous copy on the host."""
    return np.asarray(host_copy(array), order="C")
