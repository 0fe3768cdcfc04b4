"""Functions of sampled data: finite differences, polynomials and convolutions."""

from typing import Any

import numpy as np

from refuse import sizes as sz
from refuse.dtypes import BOOL, F64, is_float
from refuse.errors import ArgumentError, ShapeError
from refuse.frontends.numpy import operands
from refuse.frontends.numpy.operands import as_node, as_tracer, holds_tracer, to_host
from refuse.frontends.numpy.scalars import HostScalar
from refuse.frontends.numpy.tracer import Tracer, fresh, implements, is_really, unsupported
from refuse.frontends.numpy.ufuncs import apply
from refuse.graph import build, views
from refuse.ir import Node

# Finite differences


@implements(np.gradient)
def gradient(f: Any, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    x = as_node(f)
    axes = build.checked_axes(axis, x.ndim)
    if not spacings or (len(spacings) == 1 and _is_scalar(spacings[0])):
        spacings = (spacings or (1.0,)) * len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient got {len(spacings)} spacings for {len(axes)} axes")
    if edge_order > 2:
        raise ArgumentError(f"edge_order must be 1 or 2, not {edge_order}")
    if x.dtype.kind in "iu":
        x = operands.coerced(x, F64)
    slopes = [_slopes(x, k, given, edge_order) for k, given in zip(axes, spacings, strict=True)]
    results = tuple(fresh(node, [f]) for node in slopes)
    return results[0] if len(results) == 1 else results


def _is_scalar(value: Any) -> bool:
    if isinstance(value, HostScalar) or sz.varies(value):
        return True
    return (as_node(value) if holds_tracer(value) else to_host(value)).ndim == 0


def _slopes(x: Node, axis: int, spacing: Any, edge_order: int) -> Node:
    n = x.shape[axis]
    if n <= edge_order:
        raise ShapeError(f"a gradient of order {edge_order} needs more elements than {n}")

    def part(start: int | None, stop: int | None) -> Any:
        return fresh(views.slice_axis(x, axis, slice(start, stop)))

    def at(k: int) -> Any:
        return fresh(build.unsqueeze(views.select(x, axis, k), axis))

    steps = spacing if _is_scalar(spacing) else _steps(spacing, n)
    if _is_scalar(steps):
        inner = (part(2, None) - part(None, -2)) / (2.0 * steps)
        gaps = [steps] * 4
    else:
        column = steps.reshape((-1,) + (1,) * (x.ndim - axis - 1))
        g, h, middle = column[:-1], column[1:], part(1, -1)
        if isinstance(steps, Tracer):  # if they prove equal, NumPy does not read the middle point
            middle = np.where((steps == steps[0]).all() & ~np.isfinite(middle), 0, middle)
        outer = g / (h * (g + h)) * part(2, None) - h / (g * (g + h)) * part(None, -2)
        inner = outer + (h - g) / (g * h) * middle
        gaps = [steps[k] for k in ((0, 0, -1, -1) if edge_order == 1 else (0, 1, -2, -1))]
    if edge_order == 1:
        first, last = (at(1) - at(0)) / gaps[0], (at(-1) - at(-2)) / gaps[3]
    else:
        first = _end_slope(at(0), at(1), at(2), gaps[0], gaps[1])
        last = -_end_slope(at(-1), at(-2), at(-3), gaps[3], gaps[2])
    dtype = x.dtype if x.dtype.kind == "f" else F64
    return views.concat([operands.coerced(each.node, dtype) for each in (first, inner, last)], axis)


def _steps(coordinates: Any, n: int) -> Any:
    """The gaps between some coordinates, or one number if they are known to be equal."""
    points: Any = as_tracer(coordinates) if holds_tracer(coordinates) else to_host(coordinates)
    if points.shape != (n,):
        raise ShapeError(f"coordinates of shape {points.shape} do not fit an axis of size {n}")
    steps = np.diff(points.astype(F64) if points.dtype.kind in "iu" else points)
    return steps if isinstance(steps, Tracer) or (steps != steps[0]).any() else steps[0]


def _end_slope(end: Any, second: Any, third: Any, g: Any, h: Any) -> Any:
    """At the end of a parabola through three points, which are `g` and then `h` apart."""
    g, h = g * 1.0, h * 1.0
    return -(1 / g + 1 / (g + h)) * end + (1 / g + 1 / h) * second - g / h / (g + h) * third


# Polynomials


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Node:
    if is_really(x, np.poly1d):
        raise unsupported("polyval at a poly1d")
    point = as_node(x)
    total = build.full(point.shape, 0, point.dtype)
    for coefficient in as_tracer(p) if holds_tracer(p) else to_host(p):
        total = apply(np.add, apply(np.multiply, total, point), coefficient)
    return total


# Convolutions


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: Any = "full") -> Node:
    signal, taps = _vectors(np.convolve, *(build.with_rank(as_node(x), 1) for x in (a, v)))
    if taps.size > signal.size:
        signal, taps = taps, signal
    return _slide(signal, views.flip(taps, (0,)), mode)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: Any = "valid") -> Node:
    signal, taps = _vectors(np.correlate, as_node(a), as_node(v))
    if taps.size > signal.size:
        return views.flip(_slide(taps, signal, mode), (0,))
    return _slide(signal, taps, mode)


def _vectors(function: Any, a: Node, v: Node) -> tuple[Node, Node]:
    if any(x.ndim != 1 or x.size == 0 for x in (a, v)):
        message = f"{function.__name__} takes vectors that are not empty"
        raise ShapeError(f"{message}, not shapes {a.shape} and {v.shape}")
    dtype = operands.result_dtype(function, a.dtype, v.dtype)
    return operands.coerced(a, dtype), operands.coerced(v, dtype)


def _slide(signal: Node, taps: Node, mode: Any) -> Node:
    """out[i] = sum(signal[i + j - before] * taps[j]), over the elements that exist."""
    width = taps.size
    probe = np.correlate(np.ones(3), np.ones(2), mode)  # NumPy reads the mode
    margins = {2: (0, 0), 3: (width // 2, (width - 1) // 2), 4: (width - 1, width - 1)}
    before, after = margins[probe.size]

    def windows(x: Node) -> Node:
        return views.windows(views.pad_axis(x, 0, before, after), 0, width)

    terms = build.elementwise("multiply", windows(build.widen(signal)), build.widen(taps))
    if is_float(signal.dtype) and probe.size > 2:  # padding times an infinite tap would be NaN
        terms = build.where(windows(build.full(signal.shape, True, BOOL)), terms, 0)
    return build.narrow(build.squeeze(build.reduce("add", terms, (1,)), (1,)), signal.dtype)
