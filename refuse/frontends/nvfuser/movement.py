"""Ops that make, move or pick elements, and change none."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from refuse import ir
from refuse.dtypes import I64, DType, is_float, widened
from refuse.errors import (
    ArgumentError,
    BoundsError,
    DTypeError,
    ShapeError,
    UnsupportedError,
)
from refuse.frontends.nvfuser import layout
from refuse.frontends.nvfuser.elementwise import computed, unchanged
from refuse.frontends.nvfuser.promotion import (
    Value,
    category,
    common_dtype,
    node_of,
    scalar_for,
    typed,
)
from refuse.frontends.nvfuser.table import Dims, Size, Sizes, op
from refuse.graph import build, views
from refuse.graph.build import checked_axes, checked_axis
from refuse.ir import Node, pointwise


def rank_of_shape(given: Any) -> int:
    return len(given.shape)


# New tensors


@op("full", rank_of_shape)
def full(shape: Sizes, fill_value: Value, dtype: DType) -> Node:
    return build.expand(typed(fill_value, dtype), tuple(shape))


@op("iota", lambda given: 1)
def iota(
    length: Size, start: Value | None = None, step: Value | None = None, dtype: DType = I64
) -> Node:
    if length < 0 or not category(dtype):
        raise ArgumentError(f"cannot count {length} values of {dtype}")
    wide = widened(dtype)
    result = build.cast(ir.Iota(length), wide)
    if step is not None:
        result = pointwise("multiply", result, scalar_for(wide, step, "step"))
    if start is not None:
        result = pointwise("add", result, scalar_for(wide, start, "start"))
    return build.cast(result, dtype)


# The same elements


@op("set real")
def identity(arg: Value) -> Node:
    return node_of(arg)


@op("segment_set")
def segment_set(arg: Node) -> Node:
    return ir.Copy(arg, boundary=True)


@op("stride_order", lambda given: len(layout.memory_order(given.stride_order, given.arg.ndim)))
def stride_order(arg: Node, stride_order: Sequence[int]) -> Node:
    """Only a result has a layout that shows, and `add_output` reads it from this call."""
    return arg


def _rank_of_size(given: Any) -> None:
    checked_axis(given.dim, given.arg.ndim)


@op("size", _rank_of_size)
def size(arg: Node, dim: int) -> Node:
    return ir.constant(arg.shape[dim], I64)


# Views


@op("reshape view", lambda given: len(given.new_shape))
def reshape(arg: Node, new_shape: Sizes) -> Node:
    known = math.prod(n for n in new_shape if n != -1)
    if list(new_shape).count(-1) == 1 and known > 0 and arg.size % known == 0:
        new_shape = [arg.size // known if n == -1 else n for n in new_shape]
    return build.reshape(arg, tuple(new_shape))


@op("permute")
def permute(arg: Node, dims: Sequence[int]) -> Node:
    return views.permute(arg, dims)


@op("expand", rank_of_shape)
def expand(arg: Node, shape: Sizes) -> Node:
    if len(shape) != arg.ndim:
        raise ShapeError(f"{list(shape)} does not give a size for each axis of {arg.shape}")
    sizes = tuple(have if want == -1 else want for have, want in zip(arg.shape, shape, strict=True))
    return build.expand(arg, sizes)


@op("broadcast", lambda given: len(given.is_broadcast_dim))
def broadcast(arg: Node, is_broadcast_dim: Sequence[int]) -> Node:
    if sum(not new for new in is_broadcast_dim) != arg.ndim:
        raise ShapeError(f"each axis of shape {arg.shape} needs one place in the result")
    sizes = iter(arg.shape)
    return build.reshape(arg, tuple(1 if new else next(sizes) for new in is_broadcast_dim))


@op("broadcast_in_dim", rank_of_shape)
def broadcast_in_dim(arg: Node, shape: Sizes, broadcast_dims: Sequence[int]) -> Node:
    """`broadcast_dims` are the axes of the result that `arg` already has."""
    kept = checked_axes(broadcast_dims, len(shape))
    if [axis % len(shape) for axis in broadcast_dims] != sorted(kept):
        raise ShapeError(f"broadcast_dims must rise, and {list(broadcast_dims)} do not")
    return expand(broadcast(arg, [axis not in kept for axis in range(len(shape))]), shape)


@op("squeeze", lambda given: given.arg.ndim - len(checked_axes(given.dims, given.arg.ndim)))
def squeeze(arg: Node, dims: Dims, squeeze_expanded: bool = False) -> Node:
    axes = checked_axes(dims, arg.ndim)
    for axis in axes:
        if arg.shape[axis] == 1:
            continue
        if layout.inferred_strides(arg)[axis]:
            raise ShapeError(f"axis {axis} of shape {arg.shape} is not a broadcast axis")
        if not squeeze_expanded:
            message = f"axis {axis} of shape {arg.shape} is expanded"
            raise ShapeError(message, hint="pass squeeze_expanded=True to drop it")
    first = [range(1 if axis in axes else n) for axis, n in enumerate(arg.shape)]
    return build.squeeze(views.sliced(arg, first), axes)


def _rank_of_slice(given: Any) -> int:
    ndim, starts, ends = given.arg.ndim, given.start_indices, given.end_indices
    strides = [1] * ndim if given.strides is None else given.strides
    if not len(starts) == len(ends) == len(strides) == ndim:
        message = f"slice needs a start, an end and a stride for each of {ndim} axes"
        raise ShapeError(message)
    for start, end in zip(starts, ends, strict=True):
        if isinstance(start, int) and (start < 0 or (isinstance(end, int) and end < start)):
            message = f"slice needs 0 <= start <= end, and got {start} and {end}"
            raise ArgumentError(message)
    return ndim


@op("slice", _rank_of_slice)
def sliced(
    arg: Node,
    start_indices: Sizes,
    end_indices: Sizes,
    strides: Sizes | None = None,
    manual_normalization: bool = False,
) -> Node:
    if any(stride != 1 for stride in strides or ()):
        raise UnsupportedError(f"strides must be 1, as in nvFuser, and are {strides}")
    ranges = []
    for start, end, n in zip(start_indices, end_indices, arg.shape, strict=True):
        if manual_normalization and not 0 <= start <= end <= n:
            raise BoundsError(f"{start}:{end} is out of bounds for an axis of size {n}")
        ranges.append(range(n)[start:end])
    return views.sliced(arg, ranges)


# Copies


@op("pad")
def pad(arg: Node, pad_widths: Sizes, value: Value | None = None) -> Node:
    """The widths are pairs from the last axis back. A negative one crops."""
    if len(pad_widths) % 2 or len(pad_widths) > 2 * arg.ndim:
        raise ShapeError(f"widths {pad_widths} are not pairs for axes of shape {arg.shape}")
    widths = [*pad_widths, *[0] * (2 * arg.ndim - len(pad_widths))]
    before, after = widths[::2][::-1], widths[1::2][::-1]
    sizes = [a + n + b for a, n, b in zip(before, arg.shape, after, strict=True)]
    if min(sizes, default=0) < 0:
        raise ShapeError(f"widths {pad_widths} crop more than shape {arg.shape} has")
    fill = 0 if value is None else scalar_for(arg.dtype, value, "the value")
    padded = views.pad(arg, [max(a, 0) for a in before], [max(b, 0) for b in after], fill)
    starts = [max(-a, 0) for a in before]
    return views.sliced(padded, [range(a, a + n) for a, n in zip(starts, sizes, strict=True)])


@op("cat")
def cat(tensors: Sequence[Node], dim: int = 0, manual_padding: bool = False) -> Node:
    if manual_padding:  # each is zero where the others are not
        add = functools.partial(computed, unchanged, functools.partial(pointwise, "add"))
        return functools.reduce(add, tensors)
    dtype = common_dtype(*tensors)
    return views.concat([build.cast(x, dtype) for x in tensors], dim)


@op("triu")
def triu(arg: Node, diagonal: int = 0) -> Node:
    if arg.ndim < 2:
        raise ShapeError(f"expected at least two axes, not shape {arg.shape}")
    return views.triangle(arg, diagonal, lower=False)


# Lookups


def _integers(index: Value) -> Node:
    node = node_of(index)
    if category(node.dtype) != 1:
        raise DTypeError(f"an index must be an integer, not {node.dtype}")
    return node


@op("index_select", lambda given: given.arg.ndim)
def index_select(arg: Node, index: Node, dim: int) -> Node:
    if index.size != max(index.shape, default=1):
        raise ShapeError(f"the index must have one axis, not shape {index.shape}")
    return views.take(arg, build.flatten(_integers(index)), checked_axis(dim, arg.ndim))


@op("take_along_axis")
def take_along_axis(arg: Node, index: Node, dim: int) -> Node:
    return views.take_along_axis(arg, _integers(index), checked_axis(dim, arg.ndim))


@op("gather")
def gather(arg: Node, index: Node, dim: int) -> Node:
    """Unlike `take_along_axis`, the result has the shape of `index`."""
    axis = checked_axis(dim, arg.ndim)
    sizes = build.replaced(index.shape, axis, arg.shape[axis])
    if index.ndim != arg.ndim or any(n > most for n, most in zip(sizes, arg.shape, strict=True)):
        raise ShapeError(f"an index of shape {index.shape} does not fit in shape {arg.shape}")
    return take_along_axis(views.sliced(arg, list(map(range, sizes))), index, axis)


@op("select", lambda given: given.arg.ndim - 1)
def select(arg: Node, index: Value, dim: int) -> Node:
    axis, position = checked_axis(dim, arg.ndim), _integers(index)
    if position.shape:
        raise ShapeError(f"the index must be a scalar, not of shape {position.shape}")
    if not isinstance(position, ir.Constant):
        return views.take(arg, position, axis)
    length = arg.shape[axis]
    if not -length <= position.value < length:
        raise BoundsError(f"index {position.value} is out of bounds for an axis of size {length}")
    start = position.value % length
    return build.squeeze(views.slice_axis(arg, axis, slice(start, start + 1)), (axis,))


@op("embedding_fwd", lambda given: given.input.ndim + 1)
def embedding(
    input: Node,
    weight: Node,
    padding_idx: Value | None = None,
    max_norm: Value | None = None,
    norm_type: Value | None = None,
    scale_grad_by_freq: Value | None = None,
    sparse: Value | None = None,
) -> Node:
    """The options other than `max_norm` concern only the gradient."""
    if max_norm is not None:
        raise UnsupportedError("max_norm, which rescales the weight in place, is not supported")
    if weight.ndim != 2 or not is_float(weight.dtype):
        raise ShapeError(f"the weight must be a matrix of floats, not {weight}")
    return views.take(weight, _integers(input), 0)
