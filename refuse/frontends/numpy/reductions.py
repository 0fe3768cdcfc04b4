"""Reductions, statistics and scans."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refuse import ir
from refuse.dtypes import BOOL, I64, DType, is_float, widened
from refuse.errors import ArgumentError, ShapeError
from refuse.frontends.numpy import operands
from refuse.frontends.numpy.operands import ABSENT, as_node, optional_dtype, result_dtype
from refuse.frontends.numpy.scalars import specialize
from refuse.frontends.numpy.tracer import implements, unsupported
from refuse.frontends.numpy.ufuncs import apply, as_mask
from refuse.graph import build, formulas, views
from refuse.graph.build import Axes, cast, with_keepdims
from refuse.ir import Node, pointwise
from refuse.ops import OPS, Trait, identity

_LOGICAL = {"logical_or": "maximum", "logical_and": "minimum", "logical_xor": "bitwise_xor"}


def _op(ufunc: np.ufunc, method: str) -> str:
    """The op by which a ufunc reduces and accumulates."""
    op = _LOGICAL.get(ufunc.__name__, ufunc.__name__)
    if op not in OPS or OPS[op].identity is None:
        raise unsupported(f"{ufunc.__name__}.{method}")
    return op


def _axes(axis: Any, x: Node) -> Axes:
    if x.ndim == 0 and axis in (0, -1):
        return ()
    return build.checked_axes(axis, x.ndim)


# Reductions


@implements(np.ufunc.reduce)
def reduce(
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = ABSENT,
    where: Any = True,
) -> Node:
    op, x = _op(ufunc, "reduce"), as_node(array)
    axes = _axes(axis, x)
    x = cast(x, result_dtype(ufunc.reduce, x.dtype, dtype=optional_dtype(dtype)))
    start = None if initial is ABSENT or initial is None else as_node(initial, x.dtype)
    if start is not None and start.shape:
        raise ShapeError(f"initial must be a scalar, not of shape {start.shape}")

    is_empty = build.count(x, axes) == 0
    if where is not True or is_empty:
        neutral = _identity(ufunc, x.dtype) or start
        if neutral is None:
            what = "an empty axis" if is_empty else "a where= mask"
            message = f"{ufunc.__name__} has no identity, so reducing over {what} needs initial="
            raise ArgumentError(message)
        if is_empty:
            x = build.expand(neutral, tuple(1 if k in axes else n for k, n in enumerate(x.shape)))
        else:
            x = build.where(build.expand(as_mask(where), x.shape), x, neutral)

    result = build.reduce(op, x, axes)
    if not axes and op != "add" and Trait.DROPS_SIGN in OPS[op].traits:
        result = pointwise(op, identity(op, x.dtype), result)
    if start is not None:
        result = apply(ufunc, start, result)
    return with_keepdims(result, axes, keepdims)


def _identity(ufunc: np.ufunc, dtype: DType) -> Node | None:
    if ufunc.identity is None:
        return None
    return ir.constant(np.array(ufunc.identity).astype(dtype).item(), dtype)


def _without_nan(a: Any, replacement: float) -> Node:
    x = as_node(a)
    return build.where(formulas.is_nan(x), replacement, x) if is_float(x.dtype) else x


def _arithmetic(ufunc: np.ufunc, skip_nan: bool = False) -> Callable[..., Node]:
    def implementation(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = ABSENT,
        where: Any = True,
    ) -> Node:
        x = _without_nan(a, ufunc.identity) if skip_nan else a
        return reduce(ufunc, x, axis, dtype, None, keepdims, initial, where)

    return implementation


def _selecting(ufunc: np.ufunc) -> Callable[..., Node]:
    def implementation(
        a: Any,
        axis: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = ABSENT,
        where: Any = True,
    ) -> Node:
        return reduce(ufunc, a, axis, None, None, keepdims, initial, where)

    return implementation


def _selecting_numbers(ufunc: np.ufunc, loser: float) -> Callable[..., Node]:
    def implementation(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Node:
        x = as_node(a)
        best = reduce(ufunc, _without_nan(x, loser), axis, keepdims=keepdims)
        if not is_float(x.dtype):
            return best
        all_nan = reduce(np.logical_and, formulas.is_nan(x), axis, keepdims=keepdims)
        return build.where(all_nan, math.nan, best)

    return implementation


def _position(op: str) -> Callable[..., Node]:
    def implementation(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Node:
        if isinstance(axis, tuple | list):
            raise TypeError(f"{op} takes one axis or None, not {axis}")
        x = as_node(a)
        axes = _axes(axis, x)
        return with_keepdims(build.reduce(op, x, axes), axes, keepdims)

    return implementation


implements(np.sum)(_arithmetic(np.add))
implements(np.prod)(_arithmetic(np.multiply))
implements(np.nansum)(_arithmetic(np.add, skip_nan=True))
implements(np.nanprod)(_arithmetic(np.multiply, skip_nan=True))
implements(np.max, np.amax)(_selecting(np.maximum))
implements(np.min, np.amin)(_selecting(np.minimum))
implements(np.any)(_selecting(np.logical_or))
implements(np.all)(_selecting(np.logical_and))
implements(np.nanmax)(_selecting_numbers(np.maximum, -math.inf))
implements(np.nanmin)(_selecting_numbers(np.minimum, math.inf))
implements(np.argmax)(_position("argmax"))
implements(np.argmin)(_position("argmin"))


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Node:
    highest = reduce(np.maximum, a, axis, keepdims=keepdims)
    return apply(np.subtract, highest, reduce(np.minimum, a, axis, keepdims=keepdims))


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    return reduce(np.add, as_node(a, BOOL), axis, keepdims=keepdims)


@implements(np.trace)
def trace(
    a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None
) -> Node:
    return reduce(np.add, views.diagonal(as_node(a), offset, axis1, axis2), -1, dtype)


# Statistics. They work in f32 on 16-bit floats.


def _prepared(function: Any, a: Any, dtype: Any) -> tuple[Node, DType]:
    """The operand in the dtype to work in, and the dtype of the result."""
    x = as_node(a)
    result = result_dtype(function, x.dtype, dtype=optional_dtype(dtype))
    if not is_float(result):
        raise unsupported(f"{function.__name__} with dtype={result}", "use astype on the result")
    return cast(x if dtype is None else cast(x, result), widened(result)), result


def _chosen(x: Node, where: Any, skip_nan: bool) -> Node | None:
    """The mask of the elements that count, or None for all."""
    if skip_nan:
        return build.equal(x, x) & as_mask(where)
    return None if where is True else as_mask(where)


def _mean(skip_nan: bool) -> Callable[..., Node]:
    def implementation(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        *,
        where: Any = True,
    ) -> Node:
        x, result = _prepared(np.mean, a, dtype)
        axes = build.checked_axes(axis, x.ndim)
        mean = formulas.mean(x, axes, _chosen(x, where, skip_nan))
        return with_keepdims(build.narrow(mean, result), axes, keepdims)

    return implementation


def _deviation(function: Any, skip_nan: bool) -> Callable[..., Node]:
    def implementation(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: Any = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        mean: Any = None,
        correction: Any = None,
    ) -> Node:
        if correction is not None and ddof != 0:
            raise ArgumentError("give ddof or correction, not both")
        x, result = _prepared(function, a, dtype)
        axes = build.checked_axes(axis, x.ndim)
        chosen = _chosen(x, where, skip_nan)
        if chosen:
            x = build.where(chosen, x, 0)  # so that the gradient meets no NaN
        centre = None if mean is None else as_node(mean, x.dtype)
        lost = float(ddof if correction is None else correction)
        *_, spread = formulas.moments(x, axes, chosen, lost, centre)
        if chosen and skip_nan:  # NumPy gives NaN, not infinity, when too few numbers are left
            counts = cast(build.reduce("add", cast(chosen, I64), axes), spread.dtype)
            spread = build.where(pointwise("greater", counts, lost), spread, math.nan)
        if function is np.std:
            spread = formulas.sqrt(spread)
        return with_keepdims(build.narrow(spread, result), axes, keepdims)

    return implementation


implements(np.mean)(_mean(skip_nan=False))
implements(np.nanmean)(_mean(skip_nan=True))
implements(np.var)(_deviation(np.var, skip_nan=False))
implements(np.std)(_deviation(np.std, skip_nan=False))
implements(np.nanvar)(_deviation(np.var, skip_nan=True))
implements(np.nanstd)(_deviation(np.std, skip_nan=True))


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Node:
    x, result = _prepared(np.mean, a, None)
    axes = build.checked_axes(axis, x.ndim)
    if weights is None:
        return with_keepdims(build.narrow(formulas.mean(x, axes), result), axes, keepdims)
    w = as_node(weights)
    result = operands.common_dtype(result, w.dtype)
    x, w = (operands.coerced(each, widened(result)) for each in (x, w))
    if w.shape != x.shape:
        if w.shape != tuple(x.shape[k] for k in axes):
            message = f"weights of shape {w.shape} do not fit axes {axes} of shape {x.shape}"
            raise ShapeError(message)
        others = [k for k in range(x.ndim) if k not in axes]
        w = views.unpermute(build.with_rank(w, x.ndim), [*others, *axes])
    mean = build.reduce("add", x * w, axes) / build.reduce("add", w, axes)
    return with_keepdims(build.narrow(mean, result), axes, keepdims)


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Node:
    node = as_node(x)
    axes = build.checked_axes(axis, node.ndim)
    if len(axes) not in (1, 2) and (axis is not None or ord is not None):
        raise ShapeError(f"a norm takes one or two axes, not {len(axes)}")
    if len(axes) == 2 and ord not in (None, "fro", "f"):
        return with_keepdims(_norm_by_sums(node, axes, specialize(ord)), axes, keepdims)
    order = specialize(ord) if len(axes) == 1 and ord is not None else 2
    return vector_norm(node, axis=axes, keepdims=keepdims, ord=order)


def _norm_by_sums(x: Node, axes: Axes, order: Any) -> Node:
    """The largest or the least sum of magnitudes, over a matrix's columns or its rows."""
    if order in (2, -2, "nuc"):
        raise unsupported(f"the matrix norm of order {order}")
    if order not in (1, -1, math.inf, -math.inf):
        raise ArgumentError(f"invalid norm order {order!r} for matrices")
    summed, compared = axes if abs(order) == 1 else axes[::-1]
    sums = vector_norm(x, axis=summed, keepdims=True, ord=1)
    return vector_norm(sums, axis=compared, keepdims=True, ord=order * math.inf)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Node:
    order = specialize(ord)
    if isinstance(order, str):
        raise ArgumentError(f"invalid norm order {order!r} for vectors")
    node = as_node(x)
    axes = build.checked_axes(axis, node.ndim)
    dtype = result_dtype(np.linalg.norm, node.dtype)
    node = cast(node, widened(dtype))
    size = formulas.absolute(node)
    if order == math.inf:
        result = reduce(np.maximum, size, axes, keepdims=True, initial=None if node.size else 0)
    elif order == -math.inf:
        result = reduce(np.minimum, size, axes, keepdims=True)
    elif order == 0:
        result = build.reduce("add", cast(cast(node, BOOL), node.dtype), axes)
    else:
        powers = formulas.literal_power(node if order == 2 else size, order)
        result = formulas.literal_power(build.reduce("add", powers, axes), 1 / order)
    return with_keepdims(build.narrow(result, dtype), axes, keepdims)


# Scans


@implements(np.ufunc.accumulate)
def accumulate(
    ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Node:
    op, x = _op(ufunc, "accumulate"), as_node(array)
    x = cast(x, result_dtype(ufunc.accumulate, x.dtype, dtype=optional_dtype(dtype)))
    return build.scan(op, x, build.checked_axis(axis, x.ndim))


def _cumulative(ufunc: np.ufunc) -> Callable[..., Node]:
    def implementation(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        *,
        include_initial: bool = False,
    ) -> Node:
        x, axis = operands.with_axis(a, axis)
        result = accumulate(ufunc, x, axis, dtype)
        return views.pad_axis(result, axis, 1, 0, ufunc.identity) if include_initial else result

    return implementation


implements(np.cumsum, np.cumulative_sum)(_cumulative(np.add))
implements(np.cumprod, np.cumulative_prod)(_cumulative(np.multiply))
