"""An array without its data."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refuse.errors import DTypeError, ShapeError
from refuse.index import dense_strides
from refuse.runtime.arrays.base import checked


@dataclass(frozen=True, init=False)
class Spec:
    """Stands in for an array when planning. Strides count elements, and default to C order."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]

    def __init__(
        self, shape: int | Sequence[int], dtype: Any, strides: Sequence[int] | None = None
    ) -> None:
        try:
            sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
            steps = dense_strides(sizes) if strides is None else tuple(map(operator.index, strides))
            dtype = checked(np.dtype(dtype))
        except TypeError as error:
            message = f"cannot make Spec({shape!r}, {dtype!r}, {strides!r}): {error}"
            raise DTypeError(message) from None
        if min(sizes, default=0) < 0 or len(steps) != len(sizes):
            needed = "sizes of at least 0 and a stride for each"
            raise ShapeError(f"a Spec needs {needed}, not {sizes} and {steps}")
        vars(self).update(shape=sizes, dtype=dtype, strides=steps)
