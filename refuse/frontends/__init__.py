"""From a user's program to a graph."""

from typing import Any

from refuse import ir
from refuse.errors import ArgumentError
from refuse.runtime.arrays import Spec, info_of, library_of


def as_input(array: Any, name: str = "") -> ir.Input:
    if isinstance(array, Spec):
        return ir.Input(array.shape, array.dtype, array.strides, 0, name)
    shape, dtype, strides, _ = info_of(array)
    _, address = library_of(array).key_and_address(array)
    size = dtype.itemsize
    if address % size and all(shape):
        raise ArgumentError(f"{name or 'an array'} is not aligned to its {size}-byte elements")
    return ir.Input(shape, dtype, strides, address % 16 // size, name)
