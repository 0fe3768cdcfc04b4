"""Ops that make, move or pick elements, and change none."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from refuse import ir, sizes as sz
from refuse.dtypes import BOOL, I64, DType, is_float, widened
from refuse.errors import ArgumentError, BoundsError, DTypeError, ShapeError, UnsupportedError
from refuse.frontends.nvfuser import layout
from refuse.frontends.nvfuser.elementwise import computed, unchanged
from refuse.frontends.nvfuser.promotion import (
    Value,
    common_dtype,
    exact,
    node_of,
    scalar_for,
    typed,
)
from refuse.frontends.nvfuser.table import Dims, Size, Sizes, op
from refuse.graph import build, views
from refuse.graph.build import checked_axes, checked_axis
from refuse.ir import Node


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
    if length < 0 or dtype == BOOL:
        raise ArgumentError(f"cannot count {length} values of {dtype}")
    wide = widened(dtype)
    result = build.cast(ir.Iota(length), wide)
    if step is not None:
        result = result * scalar_for(wide, step, "step")
    if start is not None:
        result = result + scalar_for(wide, start, "start")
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
    return exact(arg.shape[dim], I64)


# Views


@op("reshape view", lambda given: len(given.new_shape))
def reshape(arg: Node, new_shape: Sizes) -> Node:
    return build.reshape(arg, tuple(new_shape))


@op("permute")
def permute(arg: Node, dims: Sequence[int]) -> Node:
    return views.permute(arg, dims)


@op("expand", rank_of_shape)
def expand(arg: Node, shape: Sizes) -> Node:
    if len(shape) != arg.ndim:
        raise ShapeError(f"{list(shape)} does not give a size for each axis of {arg.shape}")
    return views.broadcast_in_dim(arg, shape, range(arg.ndim))


@op("broadcast", lambda given: len(given.is_broadcast_dim))
def broadcast(arg: Node, is_broadcast_dim: Sequence[int]) -> Node:
    kept = [axis for axis, is_new in enumerate(is_broadcast_dim) if not is_new]
    return views.broadcast_in_dim(arg, [-1] * len(is_broadcast_dim), kept)


@op("broadcast_in_dim", rank_of_shape)
def broadcast_in_dim(arg: Node, shape: Sizes, broadcast_dims: Sequence[int]) -> Node:
    """`broadcast_dims` are the axes of the result that `arg` already has."""
    kept = checked_axes(broadcast_dims, len(shape))
    if list(kept) != sorted(kept):
        raise ShapeError(f"broadcast_dims must rise, and {list(broadcast_dims)} do not")
    return views.broadcast_in_dim(arg, shape, kept)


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
    first = [sz.span(0, 1 if axis in axes else n) for axis, n in enumerate(arg.shape)]
    return build.squeeze(views.sliced(arg, first), axes)


def _rank_of_slice(given: Any) -> int:
    ndim, starts, ends = given.arg.ndim, given.start_indices, given.end_indices
    strides = [1] * ndim if given.strides is None else given.strides
    if not len(starts) == len(ends) == len(strides) == ndim:
        raise ShapeError(f"slice needs a start, an end and a stride for each of {ndim} axes")
    for start, end in zip(starts, ends, strict=True):
        if isinstance(start, int) and (start < 0 or (isinstance(end, int) and end < start)):
            raise ArgumentError(f"slice needs 0 <= start <= end, and got {start} and {end}")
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
        ranges.append(sz.part_of(sz.span(0, n), slice(start, end)))
    return views.sliced(arg, ranges)


# Copies


@op("pad")
def pad(arg: Node, pad_widths: Sizes, value: Value | None = None) -> Node:
    fill = 0 if value is None else scalar_for(arg.dtype, value, "the value")
    return views.pad_or_crop(arg, pad_widths, fill)


@op("cat")
def cat(tensors: Sequence[Node], dim: int = 0, manual_padding: bool = False) -> Node:
    if manual_padding:  # each is zero where the others are not
        return functools.reduce(functools.partial(computed, unchanged, operator.add), tensors)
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
    if node.dtype.kind not in "iu":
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
    return views.gather_along_axis(arg, _integers(index), checked_axis(dim, arg.ndim))


@op("select", lambda given: given.arg.ndim - 1)
def select(arg: Node, index: Value, dim: int) -> Node:
    axis, position = checked_axis(dim, arg.ndim), _integers(index)
    if position.shape:
        raise ShapeError(f"the index must be a scalar, not of shape {position.shape}")
    if isinstance(position, ir.Constant):
        return views.select(arg, axis, position.value)
    return views.take(arg, position, axis)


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
