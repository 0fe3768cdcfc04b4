"""Reading and writing through `x[key]`, and the `take` functions."""

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from refuse import ir, sizes as sz
from refuse.dtypes import BOOL, I64
from refuse.errors import ArgumentError, BoundsError
from refuse.frontends.numpy import tracer
from refuse.frontends.numpy.aliasing import Picked, Reshaped, Sliced
from refuse.frontends.numpy.operands import as_node, check_cast, holds_tracer, to_host, with_axis
from refuse.frontends.numpy.tracer import Tracer, destination, fresh, implements, unsupported
from refuse.frontends.numpy.ufuncs import as_mask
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


def _index_array(value: Any) -> IndexArray:
    array = as_node(value) if holds_tracer(value) else to_host(value)
    if isinstance(value, list | tuple) and array.size == 0:
        return np.zeros(array.shape, I64)
    if array.dtype.kind not in "biu":
        raise BoundsError(f"an index must be an integer, a slice or a mask, not {array.dtype}")
    return array


def _in_range(index: Any, length: int) -> Any:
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
    return _index_array(item)


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, IndexArray) and entry.dtype == BOOL


def _axes_used(entry: Any) -> int:
    if entry is None or entry is ...:
        return 0
    return entry.ndim if _is_mask(entry) else 1


def _entries(key: Any, ndim: int) -> tuple[list[Any], int]:
    """The entries with exactly one `...`, and how many axes that stands for."""
    entries = [_entry(item) for item in (key if isinstance(key, tuple) else (key,))]
    ellipses = sum(entry is ... for entry in entries)
    used = sum(map(_axes_used, entries))
    if ellipses > 1:
        raise BoundsError("an index can only have a single ellipsis")
    if used > ndim:
        raise BoundsError(f"too many indices: the array has {ndim} axes, but {used} were indexed")
    return (entries if ellipses else [*entries, ...]), ndim - used


def _select(a: Tracer, key: Any) -> Selection:
    entries, skipped = _entries(key, a.ndim)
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
        if isinstance(entry, slice):
            ranges[axis] = sz.part_of(ranges[axis], entry)
            shape.append(sz.length(ranges[axis]))
        elif isinstance(entry, int):
            i = _in_range(entry, sizes[0])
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
    has_ellipsis = any(item is ... for item in (key if isinstance(key, tuple) else (key,)))
    return Selection(view, arrays, min(starts.values()) if adjacent else 0, not has_ellipsis)


def _per_axis(array: IndexArray, sizes: Shape) -> list[IndexArray]:
    """The index arrays for the axes that one entry covers. A mask of rank 0 covers a new one."""
    if array.dtype != BOOL:
        return [_in_range(array, sizes[0])]
    if array.shape != sizes:
        raise BoundsError(f"a mask of shape {array.shape} does not match the indexed axes {sizes}")
    if isinstance(array, Node):
        return [build.with_rank(array, 1)]
    return list(np.atleast_1d(array).nonzero())


# Reading


@implements(operator.getitem)
def getitem(a: Tracer, key: Any) -> Tracer:
    view, arrays, position, is_element = _select(a, key)
    if any(map(_is_mask, arrays.values())):
        raise unsupported(
            "reading through a traced mask, which makes the shape depend on the values,",
            "use np.where(mask, x, 0), or a reduction's where=mask",
        )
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
    array = _index_array(indices)
    if mode == "raise":
        index = as_node(_in_range(array, length), I64 if array.dtype == BOOL else None)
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
    array = _index_array(indices)
    if array.dtype == BOOL:
        raise BoundsError("indices must be integers, not bool")
    return fresh(views.take_along_axis(x, as_node(_in_range(array, x.shape[axis])), axis), None)


# Writing


def _assigned(value: Any, shape: Shape, like: Tracer) -> Node:
    """`value` as it is stored: cast, broadcast, and without surplus leading axes of size 1."""
    node = as_node(value, like.dtype)
    surplus = range(node.ndim - len(shape))
    node = build.squeeze(node, tuple(axis for axis in surplus if node.shape[axis] == 1))
    return build.expand(node, shape)


@implements(operator.setitem)
def setitem(a: Tracer, key: Any, value: Any) -> None:
    view, arrays, position, _ = _select(destination(a), key)
    if arrays:
        _scatter(view, arrays, position, value)
        return
    # `x[key] += y` ends by assigning the view to itself.
    is_itself = isinstance(value, Tracer) and value.storage is a.storage
    if not (is_itself and value.view_ops == view.view_ops):
        view.write(_assigned(value, view.shape, view))


def _scatter(view: Tracer, arrays: dict[int, IndexArray], position: int, value: Any) -> None:
    """Assigns through index arrays, as a gather: each element looks up who writes to it."""
    first = min(arrays)
    indices = list(arrays.values())
    common: Shape
    if len(indices) == 1 and _is_mask(indices[0]):
        indexed, common = list(range(first, first + indices[0].ndim)), (1,)
    else:
        indexed, common = list(arrays), views.index_shape(indices)
    carried = [axis for axis in range(view.ndim) if axis not in indexed]
    sizes = tuple(view.shape[axis] for axis in indexed)
    rest = tuple(view.shape[axis] for axis in carried)

    count = math.prod(common)
    new = _assigned(value, (*rest[:position], *common, *rest[position:]), view)
    if new.size == 0:
        return
    hit, writer = _writers(indices, sizes, common)
    if count == 1:
        new = build.reshape(new, rest)
    elif isinstance(new, ir.Expand) and sz.same(new.source.size, 1):
        new = build.reshape(new.source, ())
    else:
        new = build.reshape(new, (*rest[:position], count, *rest[position:]))
        new = views.index_axes(new, {position: writer}, 0)
    hit = build.reshape(hit, sizes + (1,) * len(rest))
    order = indexed + carried
    view.write(views.unpermute(build.where(hit, new, views.permute(view.node, order)), order))


def _writers(indices: list[IndexArray], sizes: Shape, common: Shape) -> tuple[Node, Node]:
    """Per element of the indexed axes: whether it is written, and by which index in C order."""
    count = math.prod(common)
    if all(isinstance(index, np.ndarray) for index in indices):
        last = np.full(sizes, -1)
        last[tuple(np.asarray(index) for index in indices)] = np.arange(count).reshape(common)
        return as_node(last >= 0), as_node(np.maximum(last, 0))

    nodes = [as_node(index) for index in indices]
    only = build.full(sizes, 0, I64)
    if len(nodes) == 1 and _is_mask(nodes[0]):
        return nodes[0], only
    # With np.arange(n) on an axis of size n, a row can be written by its own index alone.
    own = [k for k, x in enumerate(nodes) if isinstance(x, ir.Iota) and x.shape == (sizes[k],)]
    if any(map(_is_mask, nodes)) or not (count == 1 or (own and common == nodes[own[0]].shape)):
        raise unsupported(
            "assignment through these traced indices",
            "compare the indices with np.arange(n), and choose with np.where",
        )
    writer = build.iota(sizes, own[0]) if count > 1 else only
    matches = []
    for axis, node in enumerate(nodes):
        flat = build.flatten(build.expand(node, common))
        target = views.checked_index(views.gather(flat, [writer]), sizes[axis])
        matches.append(build.equal(target, build.iota(sizes, axis)))
    return functools.reduce(operator.and_, matches), writer


@implements(np.ndarray.fill)
def fill(a: Tracer, value: Any) -> None:
    setitem(a, ..., _assigned(value, (), a))


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    target = destination(dst)
    weak = isinstance(src, int) or (not hasattr(src, "shape") and target.dtype.kind not in "biu")
    if not weak:
        check_cast(as_node(src).dtype, target.dtype, casting)
    new = _assigned(src, target.shape, target)
    if where is not True:
        new = build.where(build.expand(as_mask(where), target.shape), new, target.node)
    target.write(new)
