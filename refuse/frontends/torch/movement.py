"""Ops that move elements and change none: views, joins, pads and lookups."""

import itertools
import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from refuse.dtypes import DType, unsigned
from refuse.frontends.torch.table import Sizes, Value, axis_of, translates, typed, unwrapped
from refuse.graph import build, views
from refuse.ir import Node

# Views

translates("alias detach")(lambda out, x: x)
translates("permute")(lambda out, x, dims: views.permute(x, dims))
translates("t")(lambda out, x: views.permute(x, range(x.ndim)[::-1]))
translates("unsqueeze")(lambda out, x, dim: build.unsqueeze(x, dim % (x.ndim + 1)))
translates("view.default _unsafe_view")(lambda out, x, size: build.reshape(x, tuple(size)))
translates("select.int")(lambda out, x, dim, index: views.select(x, axis_of(x, dim), index))
translates("prims.broadcast_in_dim")(lambda out, x, *args: views.broadcast_in_dim(x, *args))


@translates("transpose.int")
def transpose(out: DType, x: Node, first: int, second: int) -> Node:
    first, second = axis_of(x, first), axis_of(x, second)
    swapped = {first: second, second: first}
    return views.permute(x, [swapped.get(axis, axis) for axis in range(x.ndim)])


@translates("expand")
def expand(out: DType, x: Node, size: Sizes, implicit: bool = False) -> Node:
    return views.broadcast_in_dim(x, size, range(len(size) - x.ndim, len(size)))


@translates("squeeze")
def squeeze(out: DType, x: Node, dim: int | Sizes | None = None) -> Node:
    if dim is None:
        dim = range(x.ndim)
    dims = [dim] if isinstance(dim, int) else dim
    return build.squeeze(x, tuple(d % x.ndim for d in dims if x.ndim and x.shape[d] == 1))


@translates("slice.Tensor")
def sliced(
    out: DType, x: Node, dim: int = 0, start: int | None = 0, end: int | None = None, step: int = 1
) -> Node:
    return views.slice_axis(x, axis_of(x, dim), slice(start, end, step))


@translates("split_with_sizes")
def split_with_sizes(out: DType, x: Node, sizes: Sizes, dim: int = 0) -> list[Node]:
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [sliced(out, x, dim, start, end) for start, end in ends]


@translates("split.Tensor")
def split(out: DType, x: Node, size: int, dim: int = 0) -> list[Node]:
    starts = [0]
    while starts[-1] + size < x.shape[dim]:
        starts.append(starts[-1] + size)
    return [sliced(out, x, dim, start, start + size) for start in starts]


@translates("unbind.int")
def unbind(out: DType, x: Node, dim: int = 0) -> list[Node]:
    return [views.select(x, axis_of(x, dim), index) for index in range(x.shape[dim])]


@translates("diagonal.default")
def diagonal(out: DType, x: Node, offset: int = 0, first: int = 0, second: int = 1) -> Node:
    return views.diagonal(x, offset, first, second)


@translates("view.dtype")
def view_bits(out: DType, x: Node, dtype: Any) -> Node:
    """The last axis grows or shrinks with the size of an item. Low bytes come first."""
    bits, have, want = build.bitcast(x, unsigned(x.dtype)), x.dtype.itemsize, out.itemsize
    if have > want:
        shifts = build.cast(build.progression(0, 8 * want, have // want), bits.dtype)
        pieces = build.cast(build.unsqueeze(bits, x.ndim) >> shifts, unsigned(out))
        bits = build.reshape(pieces, (*x.shape[:-1], x.shape[-1] * (have // want)))
    elif have < want:
        count, wide = want // have, build.cast(bits, unsigned(out))
        rows = build.reshape(wide, (*x.shape[:-1], x.shape[-1] // count, count))
        parts = (views.select(rows, x.ndim, k) * 256 ** (have * k) for k in range(count))
        bits = reduce(operator.or_, parts)
    return build.bitcast(bits, out)


# Joining, padding and rearranging

translates("tril")(lambda out, x, k=0: views.triangle(x, k, lower=True))
translates("triu")(lambda out, x, k=0: views.triangle(x, k, lower=False))
translates("repeat")(lambda out, x, counts: views.tile(x, counts))
translates("flip")(lambda out, x, dims: views.flip(x, tuple(axis_of(x, d) for d in dims)))


@translates("cat")
def cat(out: DType, tensors: Sequence[Node], dim: int = 0) -> Node:
    """A tensor of shape (0,) may stand among tensors of any rank."""
    parts = [build.cast(x, out) for x in tensors]
    filled = [x for x in parts if x.shape != (0,)]
    return views.concat(filled, dim) if filled else parts[0]


@translates("stack")
def stack(out: DType, tensors: Sequence[Node], dim: int = 0) -> Node:
    return views.stack([build.cast(x, out) for x in tensors], dim)


@translates("roll")
def roll(out: DType, x: Node, shifts: Sizes, dims: Sizes = ()) -> Node:
    if not dims:
        return build.reshape(views.roll(build.flatten(x), shifts[0], 0), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = views.roll(x, shift, axis_of(x, dim))
    return x


@translates("constant_pad_nd")
def pad(out: DType, x: Node, widths: Sizes, value: Value = 0) -> Node:
    return views.pad_or_crop(x, widths, typed(value, out))


def extend(mode: str, out: DType, x: Node, widths: Sizes) -> Node:
    for axis, before, after in zip(range(x.ndim)[::-1], widths[::2], widths[1::2], strict=False):
        x = views.extend(x, axis, max(before, 0), max(after, 0), mode)
    return views.pad_or_crop(x, [min(n, 0) for n in widths])


translates("reflection_pad1d reflection_pad2d reflection_pad3d")(partial(extend, "reflect"))
translates("replication_pad1d replication_pad2d replication_pad3d")(partial(extend, "edge"))


@translates("slice_scatter")
def slice_scatter(
    out: DType,
    x: Node,
    source: Node,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Node:
    ranges = views.ranges_of(x.shape, (axis_of(x, dim),), slice(start, end, step))
    return views.update_slice(x, ranges, build.cast(source, out))


@translates("select_scatter")
def select_scatter(out: DType, x: Node, source: Node, dim: int, index: int) -> Node:
    start = views.checked_position(index, x.shape[dim])
    return slice_scatter(out, x, build.unsqueeze(source, axis_of(x, dim)), dim, start, start + 1)


# Lookups


@translates("embedding")
def embedding(out: DType, table: Node, index: Node, *gradient_options: object) -> Node:
    return views.take(table, unwrapped(index, table.shape[0]), 0)


@translates("index_select")
def index_select(out: DType, x: Node, dim: int, index: Node) -> Node:
    source, axis = build.with_rank(x, 1), axis_of(x, dim)
    taken = views.take(source, unwrapped(build.flatten(index), source.shape[axis]), axis)
    return taken if x.ndim else build.reshape(taken, ())


@translates("gather")
def gather(out: DType, x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Node:
    if index.size == 0:
        return build.full(index.shape, 0, out)
    source, axis = build.with_rank(x, 1), axis_of(x, dim)
    picks = unwrapped(build.with_rank(index, 1), source.shape[axis])
    return build.reshape(views.gather_along_axis(source, picks, axis), index.shape)


@translates("index.Tensor _unsafe_index.Tensor")
def index(out: DType, x: Node, indices: Sequence[Node | None]) -> Node:
    arrays = {axis: array for axis, array in enumerate(indices) if array is not None}
    adjacent = max(arrays) - min(arrays) < len(arrays)
    return views.index_axes(x, arrays, min(arrays) if adjacent else 0)
