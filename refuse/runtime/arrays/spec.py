"""An array without its data."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refuse.errors import DTypeError, ShapeError
from refuse.runtime.arrays.base import checked
from refuse.sizes.dims import Dim, Product, factors


@dataclass(frozen=True, init=False)
class Spec:
    """Stands in for an array when planning. Strides count elements, and default to C order.

    A size or a stride may be a `Dim`, or a product of Dims and integers.
    """

    shape: tuple[Any, ...]
    dtype: np.dtype[Any]
    strides: tuple[Any, ...]

    def __init__(self, shape: Any, dtype: Any, strides: Sequence[Any] | None = None) -> None:
        try:
            sizes = tuple(map(_number, shape if isinstance(shape, Iterable) else [shape]))
            steps = _dense(sizes) if strides is None else tuple(map(_number, strides))
            dtype = checked(np.dtype(dtype))
        except TypeError as error:
            message = f"cannot make Spec({shape!r}, {dtype!r}, {strides!r}): {error}"
            raise DTypeError(message) from None
        is_negative = any(isinstance(x, int) and x < 0 for n in sizes for x in factors(n))
        if is_negative or len(steps) != len(sizes):
            needed = "sizes of at least 0 and a stride for each"
            raise ShapeError(f"a Spec needs {needed}, not {sizes} and {steps}")
        vars(self).update(shape=sizes, dtype=dtype, strides=steps)


def _number(value: Any) -> Any:
    return value if isinstance(value, Dim | Product) else operator.index(value)


def _dense(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(math.prod(n or 1 for n in shape[axis + 1 :]) for axis in range(len(shape)))
