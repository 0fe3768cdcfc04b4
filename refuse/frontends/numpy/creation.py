"""New arrays, copies, and questions about shape and dtype."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refuse import ir, sizes as sz
from refuse.dtypes import F64, I64, DType, limits
from refuse.frontends.numpy import operands
from refuse.frontends.numpy.bfloat16 import deliberate, promotion
from refuse.frontends.numpy.operands import as_node, as_shape, checked_dtype
from refuse.frontends.numpy.scalars import HostScalar, specialize
from refuse.frontends.numpy.tracer import Tracer, fresh, implements
from refuse.frontends.numpy.views import contiguous, diagonal, is_contiguous
from refuse.graph import build, views
from refuse.ir import Node


def _laid_out(node: Node, order: str | None, prototype: Any = None) -> Tracer:
    """A new array in `order`, where "K" and "A" follow the prototype."""
    if order not in ("C", "F", "K", "A", None):
        raise ValueError(f"order must be one of 'C', 'F', 'A' or 'K', not {order!r}")
    if order == "F":
        return fresh(node, None)
    return fresh(node, [] if order == "C" else [prototype])


def _check_device(device: Any) -> None:
    np.empty(0, device=device)  # which takes only "cpu"


# One value everywhere


@implements(np.full)
def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, device: Any = None
) -> Tracer:
    _check_device(device)
    value = as_node(fill_value, operands.optional_dtype(dtype))
    return _laid_out(build.expand(value, as_shape(shape)), order)


@implements(np.full_like)
def full_like(
    a: Tracer,
    fill_value: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Tracer:
    filled = full(a.shape if shape is None else shape, fill_value, dtype or a.dtype, device=device)
    return _laid_out(filled.node, order, a)


def _filled(value: int) -> Callable[..., Tracer]:
    def implementation(shape: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Tracer:
        return full(shape, value, dtype or F64, *args, **kwargs)

    return implementation


def _filled_like(value: int) -> Callable[..., Tracer]:
    return lambda a, *args, **kwargs: full_like(a, value, *args, **kwargs)


implements(np.zeros, np.empty)(_filled(0))
implements(np.ones)(_filled(1))
implements(np.zeros_like, np.empty_like)(_filled_like(0))
implements(np.ones_like)(_filled_like(1))


# Patterns


@implements(np.arange)
def arange(*args: Any, dtype: Any = None, device: Any = None, **bounds: Any) -> Node:
    _check_device(device)
    if not bounds and 0 < len(args) <= 3 and all(map(_is_modest_integer, args)):
        start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
        (length,) = as_shape(max(0, -((start - stop) // step)))
        wanted = I64 if dtype is None else checked_dtype(dtype)
        ends = (start, start + length * step)
        if wanted.kind in "iu":
            lowest, highest = limits(wanted)
        else:  # NumPy steps in the float type, which is exact only so far
            highest = 2 ** (4 * wanted.itemsize + 7) if wanted.itemsize >= 4 else -1
            lowest = -highest
        if all(lowest <= end <= highest for end in ends):
            return build.cast(build.progression(start, step, length), wanted)
    known = {name: specialize(value) for name, value in bounds.items()}
    if dtype is not None:
        known["dtype"] = dtype
    return as_node(np.arange(*specialize(args), **known))


def _is_modest_integer(value: Any) -> bool:
    return operands.is_python_integer(value) and -(2**62) < value < 2**62


@implements(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    _check_device(device)
    wanted = operands.optional_dtype(dtype)
    is_rounded = wanted is not None and wanted.kind in "iu"  # so the last bit of a step matters
    varies = any(isinstance(x, HostScalar) or sz.varies(x) for x in (start, stop, num))
    if operands.holds_tracer([start, stop]) or (varies and not is_rounded):
        node, step = _spaced(start, stop, sz.integer(num), endpoint)
        if is_rounded:
            node = build.elementwise("floor", node)
    else:
        start, stop, num = specialize([start, stop, num])
        values, step = np.linspace(start, stop, num, endpoint, retstep=True, dtype=wanted)
        node = as_node(values)
    points: Any = fresh(build.cast(node, wanted or node.dtype))
    points = np.moveaxis(points, 0, axis)
    return (points, step) if retstep else points


def _spaced(start: Any, stop: Any, count: int, endpoint: bool) -> tuple[Node, Any]:
    """Points along a new first axis, and the step between them."""
    if count < 0:
        raise ValueError(f"the number of points cannot be negative, and is {count}")
    ends = [operands.operand(x) for x in (start, stop)]
    dtype = operands.result_dtype(np.linspace, *map(operands.kind_of, ends))
    first, last = ir.broadcast([operands.coerced(x, dtype) for x in ends])
    wide, gaps = build.widen(first), count - 1 if endpoint else count
    step = (build.widen(last) - wide) / max(gaps, 1)
    position = build.iota((count, *first.shape), 0)
    points = build.narrow(build.cast(position, wide.dtype) * step + wide, dtype)
    if gaps <= 0:
        return points, math.nan
    if endpoint:
        points = build.where(build.equal(position, gaps), last, points)
    return points, fresh(build.narrow(step, dtype), is_scalar=not step.shape)


def _banded(comparison: str) -> Callable[..., Tracer]:
    def implementation(
        N: int, M: Any = None, k: int = 0, dtype: Any = None, order: str = "C", device: Any = None
    ) -> Tracer:
        _check_device(device)
        rows, columns = as_shape((N, N if M is None else M))
        if rows < 0 or columns < 0:
            raise ValueError("negative dimensions are not allowed")
        band = ir.pointwise(comparison, views.diagonals(rows, columns), sz.integer(k))
        return _laid_out(build.cast(band, checked_dtype(dtype)), order)

    return implementation


eye = implements(np.eye)(_banded("equal"))
implements(np.tri)(_banded("less_equal"))
implements(np.identity)(lambda n, dtype=None: eye(n, dtype=dtype))


@implements(np.diag)
def diag(v: Tracer, k: int = 0) -> Tracer | Node:
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ValueError(f"diag takes one or two axes, not shape {v.shape}")
    by_column = views.pad_axis(v.node, 0, max(k, 0), max(-k, 0))
    return build.where(eye(by_column.size, k=k, dtype=bool).node, by_column, 0)


# Copies and conversions


@implements(np.ndarray.astype, np.astype)
def astype(
    a: Tracer,
    dtype: Any,
    order: str = "K",
    casting: str = "unsafe",
    subok: bool = True,
    copy: bool = True,
    *,
    device: Any = None,
) -> Tracer:
    _check_device(device)
    wanted = checked_dtype(dtype)
    operands.check_cast(a.dtype, wanted, casting)
    result = _converted(a, wanted, order, copy)
    deliberate(result.node)
    return result


def _converted(a: Tracer, wanted: DType, order: str, copy: bool) -> Tracer:
    if a.is_scalar:
        return fresh(build.cast(a.node, wanted), is_scalar=True)
    if copy or wanted != a.dtype:
        return _laid_out(build.cast(a.node, wanted), order, a)
    if order == "F":
        return contiguous(a.T, a.shape[::-1]).T
    return contiguous(a, a.shape) if order == "C" and not is_contiguous(a) else a


@implements(np.ndarray.copy)
def copy_method(a: Tracer, order: str = "C") -> Tracer:
    return _converted(a, a.dtype, order, copy=True)


@implements(np.copy)
def copy(a: Tracer, order: str = "K", subok: bool = False) -> Tracer:
    return _laid_out(a.node, order, a)


@implements(np.array)
def array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: int = 0
) -> Tracer:
    is_array = hasattr(object, "__dlpack__") or (
        isinstance(object, Tracer) and not object.is_scalar
    )
    if is_array and not copy:
        a = operands.as_tracer(object)
        result = _converted(a, checked_dtype(dtype or a.dtype), order, copy=False)
    else:
        node = as_node(object, operands.optional_dtype(dtype))
        result = _laid_out(node, order, object)
    if copy is False and not (is_array and result.dtype == a.dtype):
        raise ValueError("this array cannot be made without a copy, and copy=False forbids one")
    if dtype is not None:
        deliberate(result.node)
    return result[(None,) * (ndmin - result.ndim)] if ndmin > result.ndim else result


@implements(np.asarray, np.asanyarray)
def asarray(
    a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: Any = None
) -> Tracer:
    _check_device(device)
    return array(a, dtype, copy=copy, order=order)


@implements(np.from_dlpack)
def from_dlpack(x: Any, *, device: Any = None, copy: Any = None) -> Tracer:
    if not (isinstance(x, Tracer) or hasattr(x, "__dlpack__")):
        raise TypeError(f"from_dlpack takes an array, not a {type(x).__name__}")
    return asarray(x, device=device, copy=copy)


@implements(np.ascontiguousarray)
def ascontiguousarray(a: Any, dtype: Any = None) -> Tracer:
    return array(a, dtype, copy=None, order="C", ndmin=1)


# Questions that need no values


def _about_types(function: Callable[..., Any]) -> Callable[..., Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, Tracer):
            return np.broadcast_to(np.zeros((), value.dtype), (1,) * value.ndim)
        if sz.varies(value):
            return 1
        return value.example if isinstance(value, HostScalar) else value

    def implementation(*args: Any, **kwargs: Any) -> Any:
        return function(*map(plain, args), **{name: plain(x) for name, x in kwargs.items()})

    return implementation


for _function in (np.ndim, np.can_cast, np.iscomplexobj, np.isrealobj):
    implements(_function)(_about_types(_function))


@implements(np.result_type)
@_about_types
def result_type(*values: Any) -> Any:
    kinds = (x.dtype if isinstance(x, np.ndarray | np.generic) else x for x in values)
    return promotion(np.result_type)(*kinds)


implements(np.shape)(lambda a: a.shape)


@implements(np.size)
def size(a: Tracer, axis: Any = None) -> int:
    return math.prod(a.shape[k] for k in build.checked_axes(axis, a.ndim))
