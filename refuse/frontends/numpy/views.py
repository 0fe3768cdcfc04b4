"""Functions whose results share memory with their argument.

NumPy itself checks the arguments and works out the new axes, on an array that takes no memory.
"""

import itertools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from refuse import ir, sizes as sz
from refuse.errors import ArgumentError, ShapeError, warn
from refuse.frontends.numpy import aliasing
from refuse.frontends.numpy.aliasing import Permuted, ReadOnly, Reshaped, Sliced
from refuse.frontends.numpy.operands import (
    as_shape,
    as_tracer,
    checked_dtype,
    hollow,
    integers,
    with_units,
)
from refuse.frontends.numpy.tracer import Tracer, fresh, implements, unsupported
from refuse.graph import build, views
from refuse.index import dense_strides
from refuse.ir import Node, Shape

# Order of axes


def _permuting(function: Callable[..., Any]) -> Callable[..., Tracer]:
    def implementation(a: Tracer, *args: Any, **kwargs: Any) -> Tracer:
        numbered = hollow(tuple(range(a.ndim)))  # axis k has size k
        return a.through(Permuted(function(numbered, *args, **kwargs).shape))

    return implementation


_TRANSPOSES = (np.transpose, np.ndarray.transpose, np.matrix_transpose, np.linalg.matrix_transpose)
for _function in (*_TRANSPOSES, np.swapaxes, np.moveaxis, np.rollaxis):
    implements(_function)(_permuting(_function))


# Shapes


def reshaped(a: Tracer, shape: Shape, copy: bool | None = None) -> Tracer:
    """A view where NumPy makes one, and a copy where it copies."""
    if copy:
        return fresh(build.reshape(a.node, shape))
    old, new = (tuple(n for n in each if not sz.same(n, 1)) for each in (a.shape, shape))
    if sz.same(old, new) or a.size == 0:
        return a.through(Reshaped(shape))
    if a.layout is None:
        return _view_or_copy(a, shape)
    if aliasing.reshaped_strides(a.shape, a.layout, shape) is not None:
        return a.through(Reshaped(shape))
    if copy is None and any(map(sz.varies, a.shape + a.layout)):  # it is a view at some sizes
        return _view_or_copy(a, shape)
    if copy is False:
        raise ArgumentError("unable to avoid a copy while reshaping")
    return fresh(build.reshape(a.node, shape))


def _view_or_copy(a: Tracer, shape: Shape) -> Tracer:
    node = build.reshape(a.node, shape)
    return Tracer(a.storage.twin(node, a.view_ops), layout=None)


def _reversed_axes(a: Tracer) -> Tracer:
    return a.through(Permuted(tuple(reversed(range(a.ndim)))))


def _is_fortran(order: str | None) -> bool:
    if order not in ("C", "F", None):
        raise unsupported(f"order={order!r}", "use order='C' or order='F'")
    return order == "F"


@implements(np.reshape)
def reshape(a: Tracer, shape: Any, order: str = "C", *, copy: bool | None = None) -> Tracer:
    wanted = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if any(map(sz.varies, a.shape + wanted)):
        sizes = build.reshaped(a.shape, tuple(-1 if n < 0 else n for n in as_shape(shape)))
    else:
        sizes = hollow(a.shape).reshape(shape).shape
    if _is_fortran(order):
        return _reversed_axes(reshaped(_reversed_axes(a), sizes[::-1], copy))
    return reshaped(a, sizes, copy)


@implements(np.ndarray.reshape)
def reshape_method(a: Tracer, *shape: Any, order: str = "C", copy: bool | None = None) -> Tracer:
    return reshape(a, shape[0] if len(shape) == 1 else shape, order, copy=copy)


def is_contiguous(a: Tracer) -> bool | None:
    """Whether NumPy's array would be C-contiguous, if that is known."""
    if a.layout is None:
        return None
    axes = zip(a.shape, a.layout, dense_strides(a.shape), strict=True)
    others = [n for n, have, want in axes if not sz.same(have, want)]
    if any(sz.varies(n) for n in others + [*a.layout]) and any(sz.most(n) > 1 for n in others):
        return None
    return all(n == 1 for n in others)


def contiguous(a: Tracer, shape: Shape) -> Tracer:
    """A view of a C-contiguous array, and a copy of any other."""
    known = is_contiguous(a)
    return _view_or_copy(a, shape) if known is None else reshaped(a, shape, copy=not known)


@implements(np.ravel)
def ravel(a: Tracer, order: str = "C") -> Tracer:
    return contiguous(_reversed_axes(a) if _is_fortran(order) else a, (a.size,))


@implements(np.ndarray.flatten)
def flatten(a: Tracer, order: str = "C") -> Node:
    return build.flatten(ravel(a, order).node)


@implements(np.squeeze)
def squeeze(a: Tracer, axis: Any = None) -> Tracer:
    dropped = range(a.ndim) if axis is None else build.checked_axes(axis, max(a.ndim, 1))
    shape = tuple(1 if k in dropped and n == 1 else n for k, n in enumerate(a.shape))
    return reshaped(a, with_units(partial(np.squeeze, axis=axis), shape))


@implements(np.expand_dims)
def expand_dims(a: Tracer, axis: Any) -> Tracer:
    return reshaped(a, with_units(partial(np.expand_dims, axis=axis), a.shape))


def _at_least(function: Callable[..., Any]) -> Callable[..., Any]:
    def implementation(*arrays: Any) -> Any:
        tracers = map(as_tracer, arrays)
        results = tuple(reshaped(a, with_units(function, a.shape)) for a in tracers)
        return results[0] if len(results) == 1 else results

    return implementation


for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    implements(_function)(_at_least(_function))


# Parts


def _along(a: Tracer, axes: build.Axes, part: slice) -> Tracer:
    return a.through(Sliced(views.ranges_of(a.shape, axes, part)))


@implements(np.flip)
def flip(m: Tracer, axis: Any = None) -> Tracer:
    if m.ndim == 0:
        return fresh(m.node, is_scalar=True)
    return _along(m, build.checked_axes(axis, m.ndim), slice(None, None, -1))


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.array_split)
def array_split(ary: Tracer, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    axis = build.checked_axis(axis, ary.ndim)
    cuts = integers(indices_or_sections)
    if not isinstance(cuts, list):
        sections = int(cuts)
        if sections <= 0:
            raise ArgumentError("the number of sections must be larger than 0")
        size, larger = divmod(ary.shape[axis], sections)
        cuts = [k * size + min(k, larger) for k in range(1, sections)]
    bounds = itertools.pairwise([0, *cuts, None])
    return [_along(ary, (axis,), slice(start, stop)) for start, stop in bounds]


@implements(np.split)
def split(ary: Tracer, indices_or_sections: Any, axis: int = 0) -> list[Tracer]:
    parts = array_split(ary, indices_or_sections, axis)
    if not np.iterable(indices_or_sections) and parts[0].shape != parts[-1].shape:
        message = f"axis {axis} of shape {ary.shape} does not split into {len(parts)} equal parts"
        raise ShapeError(message, hint="np.array_split allows unequal ones")
    return parts


implements(np.vsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, 0))
implements(np.dsplit)(lambda ary, indices_or_sections: split(ary, indices_or_sections, 2))


@implements(np.hsplit)
def hsplit(ary: Tracer, indices_or_sections: Any) -> list[Tracer]:
    return split(ary, indices_or_sections, 1 if ary.ndim > 1 else 0)


@implements(np.unstack)
def unstack(x: Tracer, *, axis: int = 0) -> tuple[Tracer, ...]:
    return tuple(_permuting(np.moveaxis)(x, axis, 0))


# Views that cannot be written to


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Tracer:
    sizes = as_shape(shape)
    read, in_numpy = partial(build.expand, shape=sizes), partial(np.broadcast_to, shape=sizes)
    return as_tracer(array).through(ReadOnly("a broadcast", read, in_numpy))


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Tracer, ...]:
    arrays = [as_tracer(x) for x in args]
    shape = ir.broadcast_shape(*(a.shape for a in arrays))
    return tuple(a if a.shape == shape else broadcast_to(a, shape) for a in arrays)


@implements(np.diagonal)
def diagonal(a: Tracer, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    how = operator.index(offset), axis1, axis2
    in_numpy = operator.methodcaller("diagonal", *how)
    return a.through(ReadOnly("a diagonal", lambda x: views.diagonal(x, *how), in_numpy))


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Tracer, window_shape: Any, axis: Any = None) -> Tracer:
    widths = tuple(map(operator.index, as_shape(window_shape)))
    axes = range(x.ndim) if axis is None else as_shape(axis)
    in_numpy = partial(np.lib.stride_tricks.sliding_window_view, window_shape=widths, axis=axis)
    stand_ins = [max(widths, default=0) * len(widths) if sz.varies(n) else n for n in x.shape]
    in_numpy(np.broadcast_to(False, stand_ins))
    windows = [(k % x.ndim, width) for k, width in zip(axes, widths, strict=True)]

    def read(node: Node) -> Node:
        for k, width in windows:
            if width > node.shape[k]:
                raise ShapeError(f"a window of {width} does not fit in an axis of {node.shape[k]}")
            node = views.windows(node, k, width)
        return node

    return x.through(ReadOnly("a view of windows", read, in_numpy))


# Other meanings of the same memory


@implements(np.ndarray.view)
def view(a: Tracer, dtype: Any = None) -> Tracer:
    new = a.dtype if dtype is None else checked_dtype(dtype)
    if new.itemsize != a.itemsize:
        raise unsupported(f"a view of {a.dtype} as {new}", "view it as a dtype of the same size")
    if a.recording.has_swapped_bytes and new != a.dtype and a.itemsize > 1:
        warn(
            f"an array of the other byte order was converted, so a view as {new} sees other bytes",
            hint="convert it before the call, with x.astype(x.dtype.newbyteorder())",
        )
    return a.through(aliasing.Reinterpreted(new))


implements(np.real)(lambda val: val)


@implements(np.imag)
def imag(val: Tracer) -> Tracer:
    return val.through(ReadOnly("an imaginary part", lambda x: build.full(x.shape, 0, x.dtype)))
