"""What the key of `x[key]` selects, reading through it, and the `take` functions."""

import operator
from typing import Any, NamedTuple

import numpy as np

from refuse import sizes as sz
from refuse.dtypes import BOOL, I64
from refuse.errors import ArgumentError, BoundsError
from refuse.frontends.numpy import tracer
from refuse.frontends.numpy.aliasing import Picked, Reshaped, Sliced
from refuse.frontends.numpy.masked import Masked, unknown_shape
from refuse.frontends.numpy.operands import as_node, holds_tracer, to_host, with_axis
from refuse.frontends.numpy.slices import traced_slice
from refuse.frontends.numpy.tracer import Tracer, fresh, implements
from refuse.graph import build, formulas, views
from refuse.ir import Node, Shape, pointwise
from refuse.sizes import Size

IndexArray = Node | np.ndarray  # traced, or known now


class Selection(NamedTuple):
    """A key in two parts: the view that its slices and integers give, and arrays that index that.

    A traced mask is filed under the first of the axes that it covers.
    """

    view: Tracer
    arrays: dict[int, IndexArray]
    position: int  # where the shape of the arrays goes among the other axes
    is_element: bool  # whether a result of rank 0 is a scalar

    def only_mask(self) -> tuple[int, Node]:
        (first, mask), *others = self.arrays.items()
        if others or not isinstance(mask, Node):
            raise unknown_shape()
        return first, mask


def as_index(value: Any) -> IndexArray:
    array = as_node(value) if holds_tracer(value) or isinstance(value, Node) else to_host(value)
    if isinstance(value, list | tuple) and array.size == 0:
        return np.zeros(array.shape, I64)
    if array.dtype.kind not in "biu":
        raise BoundsError(f"an index must be an integer, a slice or a mask, not {array.dtype}")
    return array


def in_range(index: Any, length: int) -> Any:
    """A known index or array of them, checked. It counts from the front, if the length is fixed."""
    if isinstance(index, Node):
        return index
    if isinstance(index, int):
        return views.checked_position(index, length)
    if index.size:
        for extreme in (index.min(), index.max()):
            views.checked_position(int(extreme), length)
    return index.astype(I64) if sz.varies(length) else index.astype(I64) % max(length, 1)


def _entry(item: Any) -> Any:
    """One entry of a key, as None, `...`, a slice, an int, a traced scalar or an index array."""
    if item is None or item is ... or isinstance(item, slice):
        return item
    if tracer.is_really(item, int | np.integer | Size) and not isinstance(item, bool):
        return sz.integer(item)
    if isinstance(item, Tracer) and item.is_scalar and item.dtype.kind in "iu":
        return item
    return as_index(item)


def is_mask(entry: Any) -> bool:
    return isinstance(entry, IndexArray) and entry.dtype == BOOL


def _axes_used(entry: Any) -> int:
    if entry is None or entry is ...:
        return 0
    return entry.ndim if is_mask(entry) else 1


def _entries(items: tuple[Any, ...], ndim: int) -> tuple[list[Any], int]:
    """The entries with exactly one `...`, and how many axes that stands for."""
    entries = [_entry(item) for item in items]
    ellipses = sum(entry is ... for entry in entries)
    used = sum(map(_axes_used, entries))
    if ellipses > 1:
        raise BoundsError("an index can only have a single ellipsis")
    if used > ndim:
        raise BoundsError(f"too many indices: the array has {ndim} axes, but {used} were indexed")
    return (entries if ellipses else [*entries, ...]), ndim - used


def select(a: Tracer, key: Any) -> Selection:
    items = key if isinstance(key, tuple) else (key,)
    entries, skipped = _entries(items, a.ndim)
    ranges = [sz.span(0, n) for n in a.shape]
    shape: list[int] = []
    arrays: dict[int, IndexArray] = {}
    starts = {}  # for each integer or array: its place in the key, and in `shape`
    axis = 0
    for place, entry in enumerate(entries):
        width = skipped if entry is ... else _axes_used(entry)
        sizes = a.shape[axis : axis + width]
        if isinstance(entry, int | Tracer | IndexArray):
            starts[place] = len(shape)
        if isinstance(entry, slice) and holds_tracer([entry.start, entry.stop, entry.step]):
            start, length = traced_slice(entry)
            a.recording.slices.append((start, length, sizes[0]))
            a = a.through(Picked(axis, start, length))
            ranges[axis] = sz.part_of(sz.span(0, length), slice(None, None, entry.step))
            shape.append(sz.length(ranges[axis]))
        elif isinstance(entry, slice):
            ranges[axis] = sz.part_of(ranges[axis], entry)
            shape.append(sz.length(ranges[axis]))
        elif isinstance(entry, int):
            i = in_range(entry, sizes[0])
            ranges[axis] = sz.span(i, 1)
        elif isinstance(entry, Tracer):
            a = a.through(Picked(axis, entry.node))
            ranges[axis] = range(1)
        elif entry is ...:
            shape += sizes
        else:
            if entry is not None:
                arrays.update(enumerate(_per_axis(entry, sizes), len(shape)))
            shape += sizes or (1,)  # None and a mask of rank 0 each add an axis
        axis += width

    view = a.through(Sliced(tuple(ranges))).through(Reshaped(tuple(shape)))
    adjacent = bool(starts) and max(starts) - min(starts) < len(starts)
    has_ellipsis = any(item is ... for item in items)
    return Selection(view, arrays, min(starts.values()) if adjacent else 0, not has_ellipsis)


def _per_axis(array: IndexArray, sizes: Shape) -> list[IndexArray]:
    """The index arrays for the axes that one entry covers. A mask of rank 0 covers a new one."""
    if array.dtype != BOOL:
        return [in_range(array, sizes[0])]
    if array.shape != sizes:
        raise BoundsError(f"a mask of shape {array.shape} does not match the indexed axes {sizes}")
    if isinstance(array, Node):
        return [build.with_rank(array, 1)]
    return list(np.atleast_1d(array).nonzero())


# Reading


@implements(operator.getitem)
def getitem(a: Tracer, key: Any) -> Tracer | Masked:
    view, arrays, position, is_element = selection = select(a, key)
    if any(map(is_mask, arrays.values())):
        first, mask = selection.only_mask()
        if position != first:
            raise unknown_shape()
        return Masked.of(view.node, mask, first)
    if arrays:
        indices = {axis: as_node(array) for axis, array in arrays.items()}
        node = views.index_axes(view.node, indices, position)
        return fresh(node, None, is_scalar=is_element and not node.shape)
    if view.ndim == 0 and (is_element or a.is_scalar):
        return fresh(view.node, is_scalar=is_element)
    return view


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Node:
    x, axis = with_axis(a, axis)
    length = x.shape[axis]
    array = as_index(indices)
    if mode == "raise":
        index = as_node(in_range(array, length), I64 if array.dtype == BOOL else None)
    elif mode == "wrap":
        index = pointwise("remainder", as_node(array, I64), length)
    elif mode == "clip":
        index = formulas.maximum(formulas.minimum(as_node(array, I64), length - 1), 0)
    else:
        raise ArgumentError(f"mode must be raise, wrap or clip, not {mode!r}")
    return views.take(x, index, axis)


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Tracer:
    x = as_node(arr) if axis is not None else build.flatten(as_node(arr))
    axis = build.checked_axis(axis or 0, x.ndim)
    array = as_index(indices)
    if array.dtype == BOOL:
        raise BoundsError("indices must be integers, not bool")
    return fresh(views.take_along_axis(x, as_node(in_range(array, x.shape[axis])), axis), None)
