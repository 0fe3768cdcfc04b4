"""Which library an array belongs to."""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refuse.errors import DTypeError, UnsupportedError
from refuse.runtime.arrays.base import ArrayInfo, Library
from refuse.runtime.arrays.device import OURS, DeviceArray
from refuse.runtime.arrays.foreign import CUPY, JAX, OTHER
from refuse.runtime.arrays.host import NUMPY
from refuse.runtime.arrays.resident import RESIDENT, ResidentArray
from refuse.runtime.arrays.spec import Spec

__all__ = ["CUPY", "NUMPY", "OTHER", "OURS", "ArrayInfo", "DeviceArray", "Library", "Spec"]


def _identify(kind: type) -> Library | None:
    """The library whose array type this is. None is imported unless the user already has."""

    def derives(module: str, name: str) -> bool:
        return issubclass(kind, getattr(sys.modules.get(module), name, ()))

    if derives("numpy", "matrix") or derives("numpy.ma", "MaskedArray"):
        message = f"a {kind.__name__} does not compute like a plain array"
        raise DTypeError(message, hint="convert it with np.asarray")
    if issubclass(kind, np.ndarray):
        return NUMPY
    if kind is DeviceArray:
        return OURS
    if kind is ResidentArray:
        return RESIDENT
    if derives("torch", "Tensor"):
        from refuse.runtime.arrays.pytorch import LIBRARY

        return LIBRARY
    if derives("cupy", "ndarray"):
        return CUPY
    if derives("jax.core", "Tracer"):
        message = "refuse.jit cannot run inside jax.jit, jax.grad or jax.vmap"
        raise UnsupportedError(message, hint="call it outside, on JAX's arrays")
    if derives("jax", "Array"):
        return JAX
    if hasattr(kind, "__dlpack__") or hasattr(kind, "__cuda_array_interface__"):
        return OTHER
    return None


by_type: Callable[[type], Library | None] = lru_cache(1024)(_identify)


def find_library(value: Any) -> Library | None:
    found = by_type(type(value))
    if found is None and "__cuda_array_interface__" in getattr(value, "__dict__", ()):
        return None if isinstance(value, type) else OTHER
    return found


def library_of(array: Any) -> Library:
    found = find_library(array)
    if found is None:
        raise DTypeError(f"a {type(array).__name__} is not an array")
    return found


def info_of(array: Any) -> ArrayInfo:
    return library_of(array).info(array)


def is_array(value: Any) -> bool:
    return find_library(value) is not None


def to_numpy(array: Any) -> NDArray[Any]:
    """A C-contiguous copy on the host."""
    return np.asarray(library_of(array).host_copy(array), order="C")
