"""Copies that move elements about: joining, padding, rolling and repeating."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refuse import ir, sizes as sz
from refuse.frontends.numpy import operands
from refuse.frontends.numpy.operands import (
    as_node,
    as_shape,
    hollow,
    integers,
    to_host,
    with_axis,
    with_units,
)
from refuse.frontends.numpy.tracer import Tracer, fresh, implements, unsupported
from refuse.graph import build, views
from refuse.ir import Node
from refuse.runtime import trees

# Joining


def _promoted(arrays: Sequence[Any], dtype: Any, casting: str) -> list[Node]:
    parts = [as_node(x) for x in arrays]
    dtypes = [part.dtype for part in parts]  # with bfloat16, even repeats sway NumPy's promotion
    common = operands.common_dtype(*dtypes) if dtype is None else operands.checked_dtype(dtype)
    for source in dict.fromkeys(dtypes):
        operands.check_cast(source, common, casting)
    convert = operands.coerced if dtype is None else build.cast
    return [convert(part, common) for part in parts]


@implements(np.concatenate)
def concatenate(
    arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Node:
    parts = _promoted(arrays, dtype, casting)
    if axis is None:
        return views.concat([build.flatten(part) for part in parts], 0)
    return views.concat(parts, axis)


@implements(np.stack)
def stack(
    arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Node:
    return views.stack(_promoted(arrays, dtype, casting), axis)


def _stacking(at_least: Callable[[np.ndarray], np.ndarray], axis: int) -> Callable[..., Node]:
    def implementation(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> Node:
        parts = _promoted(tup, dtype, casting)
        parts = [build.reshape(part, with_units(at_least, part.shape)) for part in parts]
        return views.concat(parts, min(axis, parts[0].ndim - 1))

    return implementation


implements(np.vstack)(_stacking(np.atleast_2d, 0))
implements(np.hstack)(_stacking(np.atleast_1d, 1))
implements(np.dstack)(_stacking(np.atleast_3d, 2))
implements(np.column_stack)(_stacking(lambda x: x if x.ndim > 1 else x.reshape(x.size, 1), 1))


@implements(np.append)
def append(arr: Any, values: Any, axis: Any = None) -> Node:
    return concatenate([arr, values], axis)


# Padding


@implements(np.pad)
def pad(
    array: Tracer,
    pad_width: Any,
    mode: Any = "constant",
    *,
    constant_values: Any = None,
    reflect_type: str = "even",
) -> Tracer:
    if mode not in ("constant", "empty", "edge", "wrap", "reflect", "symmetric"):
        raise unsupported(f"pad with mode={mode!r}", "use constant, edge, reflect or wrap")
    if reflect_type != "even":
        raise unsupported(f"pad with reflect_type={reflect_type!r}")
    if constant_values is not None and mode != "constant":
        raise ValueError(f"mode {mode!r} takes no constant_values")
    x = array.node
    widths = _widths(pad_width, x.ndim)
    if mode in ("constant", "empty"):
        fills = as_node(0 if constant_values is None else constant_values, x.dtype)
        return fresh(_pad_with(x, widths, fills), [array])
    for axis, (before, after) in enumerate(widths):
        x = views.extend(x, axis, before, after, mode)
    return fresh(x, [array])


def _widths(pad_width: Any, ndim: int) -> list[list[int]]:
    if isinstance(pad_width, dict):
        by_axis = {build.checked_axis(axis, ndim): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(ndim)]
    if any(map(sz.varies, trees.leaves(pad_width))):
        return _broadcast(integers(pad_width), (ndim, 2))
    widths = to_host(pad_width)
    if widths.dtype.kind not in "iu":
        raise TypeError(f"pad_width must hold integers, not {widths.dtype}")
    return np.broadcast_to(widths, (ndim, 2)).tolist()


def _broadcast(nest: Any, shape: tuple[int, ...]) -> Any:
    """Nested lists that hold sizes, repeated to a shape. NumPy is shown only their positions."""
    leaves, count = trees.leaves(nest), itertools.count()
    positions = np.broadcast_to(trees.map_leaves(lambda *_: next(count), nest), shape)
    return trees.map_leaves(lambda k, _: leaves[k], positions.tolist())


def _pad_with(x: Node, widths: list[list[int]], fills: Node) -> Node:
    if fills.size == 1:
        before, after = [pair[0] for pair in widths], [pair[1] for pair in widths]
        return views.pad(x, before, after, build.reshape(fills, ()))
    fills = build.expand(fills, (x.ndim, 2))
    for axis, pair in enumerate(widths):
        for side, (left, right) in enumerate([(pair[0], 0), (0, pair[1])]):
            fill = views.sliced(fills, [range(axis, axis + 1), range(side, side + 1)])
            x = views.pad_axis(x, axis, left, right, build.reshape(fill, ()))
    return x


# Rolling and repeating


@implements(np.roll)
def roll(a: Tracer, shift: Any, axis: Any = None) -> Tracer:
    x = a.node if axis is not None else build.flatten(a.node)
    totals = [0] * x.ndim
    distances = trees.leaves(integers(shift))
    for which, k in np.broadcast(range(len(distances)), 0 if axis is None else axis):
        distance = distances[which]
        totals[build.checked_axis(k, x.ndim)] += distance if sz.varies(distance) else int(distance)
    for k, total in enumerate(totals):
        x = views.roll(x, total, k)
    return fresh(build.reshape(x, a.shape), [a])


@implements(np.tile)
def tile(A: Any, reps: Any) -> Tracer:
    return fresh(views.tile(as_node(A), as_shape(reps)), [A])


@implements(np.repeat)
def repeat(a: Tracer, repeats: Any, axis: Any = None) -> Tracer:
    x, axis = with_axis(a, axis)
    if sz.varies(repeats):
        return fresh(views.repeat(x, sz.integer(repeats), axis))
    counts = to_host(repeats)
    if counts.size == 1:
        return fresh(views.repeat(x, int(counts.item()), axis))
    return fresh(views.take(x, as_node(np.arange(x.shape[axis]).repeat(repeats)), axis))


@implements(np.tril)
def tril(m: Tracer, k: int = 0) -> Node:
    return views.triangle(m.node, sz.integer(k), lower=True)


@implements(np.triu)
def triu(m: Tracer, k: int = 0) -> Node:
    return views.triangle(m.node, sz.integer(k), lower=False)


@implements(np.meshgrid)
def meshgrid(*xi: Any, sparse: bool = False, indexing: Any = "xy") -> tuple[Tracer, ...]:
    vectors = [build.flatten(as_node(x)) for x in xi]
    grids = np.meshgrid(*[hollow((2,))] * len(vectors), sparse=True, indexing=indexing)
    pairs = zip(vectors, grids, strict=True)
    nodes = [build.reshape(x, tuple(x.size if n > 1 else 1 for n in to.shape)) for x, to in pairs]
    shape = ir.broadcast_shape(*(node.shape for node in nodes))
    return tuple(fresh(node if sparse else build.expand(node, shape)) for node in nodes)
