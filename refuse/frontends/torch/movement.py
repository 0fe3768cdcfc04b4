"""Ops that move elements and change none: views, joins, pads and lookups."""

import itertools
import math
from collections.abc import Sequence

from refuse.dtypes import DType
from refuse.frontends.torch.table import Value, axis_of, translates, typed, unwrapped
from refuse.graph import build, views
from refuse.ir import Node

Sizes = Sequence[int]


# Views

translates("alias detach")(lambda out, x: x)
translates("permute")(lambda out, x, dims: views.permute(x, dims))
translates("t")(lambda out, x: views.permute(x, range(x.ndim)[::-1]))
translates("unsqueeze")(lambda out, x, dim: build.unsqueeze(x, dim % (x.ndim + 1)))


@translates("view.default _unsafe_view")
def view(out: DType, x: Node, size: Sizes) -> Node:
    return build.reshape(x, tuple(x.size // -math.prod(size) if n == -1 else n for n in size))


@translates("transpose.int")
def transpose(out: DType, x: Node, first: int, second: int) -> Node:
    first, second = axis_of(x, first), axis_of(x, second)
    swapped = {first: second, second: first}
    return views.permute(x, [swapped.get(axis, axis) for axis in range(x.ndim)])


@translates("expand")
def expand(out: DType, x: Node, size: Sizes, implicit: bool = False) -> Node:
    x = build.with_rank(x, len(size))
    sizes = zip(x.shape, size, strict=True)
    return build.expand(x, tuple(have if want == -1 else want for have, want in sizes))


@translates("prims.broadcast_in_dim")
def broadcast_in_dim(out: DType, x: Node, shape: Sizes, dims: Sizes) -> Node:
    sizes = dict(zip(dims, x.shape, strict=True))
    spaced = build.reshape(x, tuple(sizes.get(axis, 1) for axis in range(len(shape))))
    return build.expand(spaced, tuple(shape))


@translates("squeeze")
def squeeze(out: DType, x: Node, dim: int | Sizes | None = None) -> Node:
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return build.squeeze(x, tuple(d % x.ndim for d in dims if x.ndim and x.shape[d] == 1))


@translates("slice.Tensor")
def sliced(
    out: DType, x: Node, dim: int = 0, start: int | None = 0, end: int | None = None, step: int = 1
) -> Node:
    return views.slice_axis(x, axis_of(x, dim), slice(start, end, step))


@translates("select.int")
def select(out: DType, x: Node, dim: int, index: int) -> Node:
    start = range(x.shape[dim])[index]
    return squeeze(out, sliced(out, x, dim, start, start + 1), dim)


@translates("split_with_sizes")
def split_with_sizes(out: DType, x: Node, sizes: Sizes, dim: int = 0) -> list[Node]:
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [sliced(out, x, dim, start, end) for start, end in ends]


@translates("split.Tensor")
def split(out: DType, x: Node, size: int, dim: int = 0) -> list[Node]:
    starts = range(0, x.shape[dim], size) if x.shape[dim] else [0]
    return [sliced(out, x, dim, start, start + size) for start in starts]


@translates("unbind.int")
def unbind(out: DType, x: Node, dim: int = 0) -> list[Node]:
    return [select(out, x, dim, index) for index in range(x.shape[dim])]


@translates("diagonal.default")
def diagonal(out: DType, x: Node, offset: int = 0, first: int = 0, second: int = 1) -> Node:
    return views.diagonal(x, offset, first, second)


# Joining, padding and rearranging

translates("tril")(lambda out, x, k=0: views.triangle(x, k, lower=True))
translates("triu")(lambda out, x, k=0: views.triangle(x, k, lower=False))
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


@translates("repeat")
def repeat(out: DType, x: Node, counts: Sizes) -> Node:
    x = build.with_rank(x, len(counts))
    for axis, count in enumerate(counts):
        x = views.tile(x, count, axis)
    return x


@translates("roll")
def roll(out: DType, x: Node, shifts: Sizes, dims: Sizes = ()) -> Node:
    if not dims:
        return build.reshape(views.roll(build.flatten(x), shifts[0], 0), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = views.roll(x, shift, axis_of(x, dim))
    return x


@translates("constant_pad_nd")
def pad(out: DType, x: Node, widths: Sizes, value: Value = 0) -> Node:
    """The widths come in pairs, from the last axis backwards. Negative ones crop."""
    widths = [*widths, *[0] * (2 * x.ndim - len(widths))]
    before, after = widths[-2::-2], widths[::-2]
    grown = [max(n, 0) for n in before], [max(n, 0) for n in after]
    x = views.pad(x, *grown, typed(value, out))
    axes = zip(before, x.shape, after, strict=True)
    return views.sliced(x, [range(max(-a, 0), n + min(b, 0)) for a, n, b in axes])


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
    ranges = [range(n) for n in x.shape]
    ranges[dim] = ranges[dim][start:end:step]
    return views.update_slice(x, ranges, build.cast(source, out))


@translates("select_scatter")
def select_scatter(out: DType, x: Node, source: Node, dim: int, index: int) -> Node:
    start = range(x.shape[dim])[index]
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
    """On the other axes, the index may be shorter than the tensor."""
    if index.size == 0:
        return build.full(index.shape, 0, out)
    x, axis, picks = build.with_rank(x, 1), axis_of(x, dim), build.with_rank(index, 1)
    indices = [build.iota(picks.shape, k) for k in range(x.ndim)]
    indices[axis] = unwrapped(picks, x.shape[axis])
    return build.reshape(views.gather(x, indices), index.shape)


@translates("index.Tensor _unsafe_index.Tensor")
def index(out: DType, x: Node, indices: Sequence[Node | None]) -> Node:
    arrays = {axis: array for axis, array in enumerate(indices) if array is not None}
    adjacent = max(arrays) - min(arrays) < len(arrays)
    return views.index_axes(x, arrays, min(arrays) if adjacent else 0)
