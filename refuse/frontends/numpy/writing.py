"""Writing through `x[key]`, `ufunc.at`, and the other functions that scatter."""

import math
import operator
from typing import Any

import numpy as np

from refuse import ir, sizes as sz
from refuse.dtypes import BOOL, F64, I64, is_float
from refuse.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from refuse.frontends.numpy.indexing import Selection, as_index, in_range, is_mask, select
from refuse.frontends.numpy.masked import Masked
from refuse.frontends.numpy.operands import as_node, check_cast, kind_of, operand, result_dtype
from refuse.frontends.numpy.recording import active
from refuse.frontends.numpy.tracer import Tracer, destination, implements, unsupported
from refuse.frontends.numpy.ufuncs import as_mask
from refuse.graph import build, formulas, scatters, views
from refuse.ir import Node, Shape, pointwise
from refuse.ops import OPS, PREDICATES

SPARSE = 4  # a write is sparse if it picks at most one element in so many
_LOGICAL = {f"logical_{name}": f"bitwise_{name}" for name in ("and", "or", "xor")}


def _assigned(value: Any, shape: Shape, like: Tracer) -> Node:
    """`value` as it is stored: cast, broadcast, and without surplus leading axes of size 1."""
    node = as_node(value, like.dtype)
    surplus = range(node.ndim - len(shape))
    node = build.squeeze(node, tuple(axis for axis in surplus if node.shape[axis] == 1))
    return build.expand(node, shape)


@implements(operator.setitem)
def setitem(a: Tracer, key: Any, value: Any) -> None:
    view, arrays, *_ = selection = select(destination(a), key)
    if any(map(is_mask, arrays.values())):
        _assign_masked(selection, value)
    elif not arrays:
        # `x[key] += y` ends by assigning the view to itself.
        is_itself = isinstance(value, Tracer) and value.storage is a.storage
        if not (is_itself and value.view_ops == view.view_ops):
            view.write(_assigned(value, view.shape, view))
    elif any(isinstance(x, Node) for x in arrays.values()) or _is_sparse_write(selection):
        _scatter("assign", selection, value)
    else:
        _assign_known(selection, value)


def _is_sparse_write(selection: Selection) -> bool:
    """Whether known indices pick so little of an argument that the rest should be left alone."""
    view, arrays, *_ = selection
    count, whole = math.prod(views.index_shape(arrays.values())), build.count(view.node, (*arrays,))
    return view.storage.is_argument and SPARSE * count <= sz.estimate(whole)


def _assign_masked(selection: Selection, value: Any) -> None:
    view, (first, mask) = selection.view, selection.only_mask()
    trailing = view.ndim - first - mask.ndim
    if isinstance(value, Masked):
        if selection.position != first or not value.is_by(mask, trailing):
            raise value.error
        new = _assigned(value.values, view.shape, view)
    else:
        before, after = view.shape[:first], view.shape[first + mask.ndim :]
        rest = (*before, *after)
        new = _assigned(value, (*rest[: selection.position], 1, *rest[selection.position :]), view)
        new = build.reshape(new, (*before, *[1] * mask.ndim, *after))
    view.write(build.where(build.reshape(mask, mask.shape + (1,) * trailing), new, view.node))


def _assign_known(selection: Selection, value: Any) -> None:
    """As a gather, which fuses: each element looks up who writes to it."""
    view, arrays, position, _ = selection
    indexed, common = list(arrays), views.index_shape(arrays.values())
    carried = [axis for axis in range(view.ndim) if axis not in indexed]
    sizes, rest = (tuple(view.shape[axis] for axis in axes) for axes in (indexed, carried))
    count = math.prod(common)
    new = _assigned(value, (*rest[:position], *common, *rest[position:]), view)
    if new.size == 0:
        return
    last = np.full(sizes, -1)
    last[tuple(map(np.asarray, arrays.values()))] = np.arange(count).reshape(common)
    if count == 1:
        new = build.reshape(new, rest)
    elif isinstance(new, ir.Expand) and sz.same(new.source.size, 1):
        new = build.reshape(new.source, ())
    else:
        new = build.reshape(new, (*rest[:position], count, *rest[position:]))
        new = views.index_axes(new, {position: as_node(np.maximum(last, 0))}, 0)
    hit, order = build.reshape(as_node(last >= 0), sizes + (1,) * len(rest)), indexed + carried
    view.write(views.unpermute(build.where(hit, new, views.permute(view.node, order)), order))


def _scatter(op: str, selection: Selection, value: Any) -> None:
    view, arrays, position, _ = selection
    indices = {axis: as_node(array) for axis, array in arrays.items()}

    def pick(x: Node) -> Node:
        return views.index_axes(x, indices, position) if indices else x

    updates = _assigned(value, pick(view.node).shape, view)
    view.storage.scatter(view.view_ops, op, pick, updates, _are_distinct(selection))


def _are_distinct(selection: Selection) -> bool:
    arrays, sizes = selection.arrays, [selection.view.shape[axis] for axis in selection.arrays]
    if any(isinstance(x, Node) for x in arrays.values()) or any(map(sz.varies, sizes)):
        return False
    flat = np.ravel_multi_index(tuple(map(np.asarray, arrays.values())), sizes) if arrays else 0
    return np.unique(flat).size == np.size(flat)


@implements(np.ufunc.at)
def at(ufunc: np.ufunc, a: Any, indices: Any, *b: Any) -> None:
    selection, op = select(destination(a), indices), ufunc.__name__
    if len(b) != ufunc.nin - 1:
        raise ValueError(f"{op}.at takes {ufunc.nin - 1} operands after its indices")
    if any(map(is_mask, selection.arrays.values())):  # which repeats no element
        setitem(a, indices, ufunc(a[indices], *b))
        return
    op = _LOGICAL.get(op, op) if a.dtype == BOOL else op
    if op not in OPS or op in PREDICATES or op == "ldexp" or len(b) != 1:
        raise unsupported(f"{ufunc.__name__}.at", "use that of add, multiply, maximum or the like")
    value = operand(b[0])
    dtype = result_dtype(ufunc, a.dtype, kind_of(value))
    is_modular = op in ("add", "subtract", "multiply") and {dtype.kind, a.dtype.kind} <= set("iu")
    if not (dtype == a.dtype or is_modular or (is_float(a.dtype) and is_float(dtype))):
        hint = f"convert the values to {a.dtype} first"
        raise unsupported(f"{op}.at in {dtype} on an array of {a.dtype}", hint)
    updates = as_node(value, a.dtype)
    if op == "subtract":
        op, updates = "add", -updates
    _scatter(op, selection, updates)


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    target, index = destination(arr), as_index(indices)
    shape = target.shape if axis is not None else (target.size,)
    axis = build.checked_axis(axis or 0, len(shape))
    if index.dtype == BOOL:
        raise BoundsError("indices must be integers, not bool")
    node = as_node(in_range(index, shape[axis]))

    def pick(x: Node) -> Node:
        return views.take_along_axis(build.reshape(x, shape), node, axis)

    updates = _assigned(values, pick(target.node).shape, target)
    target.storage.scatter(target.view_ops, "assign", pick, updates)


@implements(np.put, np.ndarray.put)
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    target, index = destination(a), build.flatten(as_node(as_index(ind), I64))
    if mode == "wrap":
        index = pointwise("remainder", index, target.size)
    elif mode == "clip":
        index = formulas.clamp(index, 0, target.size - 1)
    elif mode != "raise":
        raise ArgumentError(f"mode must be raise, wrap or clip, not {mode!r}")
    values = build.flatten(as_node(v, target.dtype))
    if values.size:
        put_along_axis(target, index, views.cycle(values, 0, 0, index.size), None)


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Node:
    """The result has `minlength` bins: a larger entry is an index out of range."""
    bins, length = as_node(x), sz.integer(minlength)
    if bins.ndim != 1:
        raise ShapeError(f"bincount takes one axis, not shape {bins.shape}")
    if is_float(bins.dtype):
        raise DTypeError(f"bincount counts integers, not {bins.dtype}")
    if length < 0:
        raise ArgumentError("minlength must not be negative")
    if length == 0 and bins.size:
        what = "bincount without minlength, whose shape depends on the values,"
        raise unsupported(what, "give the number of bins as minlength")
    updates = ir.constant(1, I64) if weights is None else as_node(weights, F64)
    if weights is not None and updates.shape != bins.shape:
        raise ShapeError(f"weights of shape {updates.shape} do not match shape {bins.shape}")
    active().better_known.append(bins)  # NumPy would add bins for a larger entry
    bins = build.cast(bins, I64)
    bins = build.where(build.less(bins, 0), length, bins)  # which do not count from the end
    positions = views.take(scatters.flat_positions((length,)), bins, 0)
    return scatters.scatter("add", build.full((length,), 0, updates.dtype), positions, updates)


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
