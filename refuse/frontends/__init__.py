"""From a user's program to a graph."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from refuse import ir
from refuse.errors import ArgumentError
from refuse.runtime.arrays import Spec, info_of, library_of
from refuse.sizes.template import Geometry, Template, arrays


def as_input(array: Any, name: str = "") -> ir.Input:
    if isinstance(array, Spec):
        return ir.Input(array.shape, array.dtype, array.strides, 0, name)
    shape, dtype, strides, _ = info_of(array)
    _, address = library_of(array).key_and_address(array)
    size = dtype.itemsize
    if address % size and all(shape):
        raise ArgumentError(f"{name or 'an array'} is not aligned to its {size}-byte elements")
    return ir.Input(shape, dtype, strides, address % 16 // size, name)


def geometry_of(inputs: Sequence[ir.Input], family: Hashable = None) -> Geometry:
    numbers = [n for x in inputs for n in (*x.shape, *x.strides)]
    return Geometry(family, tuple(x.ndim for x in inputs), numbers)


def template_of(inputs: Sequence[ir.Input]) -> Template:
    """How their shapes and strides follow from the Dims in them, if there are any."""
    _, ranks, numbers = geometry_of(inputs)
    return Template.of(ranks, numbers)


def with_numbers(inputs: Sequence[ir.Input], numbers: Sequence[int]) -> list[ir.Input]:
    """The inputs, with the shapes and strides that a geometry's numbers give."""
    places = arrays([x.ndim for x in inputs])
    return [
        replace(x, sizes=tuple(numbers[shape]), strides=tuple(numbers[strides]))
        for x, (shape, strides) in zip(inputs, places, strict=True)
    ]
