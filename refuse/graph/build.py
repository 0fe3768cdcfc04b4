"""The basic builders: shapes, leaves, casts, elementwise ops, reductions and products.

Builders check their arguments, broadcast, and skip what would change nothing. They never promote:
each front end has its own rules for that, and casts first.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from refuse import ir, sizes as sz
from refuse.dtypes import BOOL, F32, I32, I64, DType, is_float, is_half, widened
from refuse.errors import ArgumentError, AxisError, ShapeError
from refuse.ir import Node, Operand, Shape, broadcast_shape, constant, pointwise
from refuse.ops import OPS, Trait

Axes = tuple[int, ...]

_WITHOUT_NAN = {"fmax": "maximum", "fmin": "minimum"}


# Axes and shapes


def checked_axis(axis: int, ndim: int) -> int:
    """`axis`, counted from the front."""
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        raise AxisError(f"axis {axis} is out of bounds for array of dimension {ndim}")
    return axis % ndim


def checked_axes(axes: int | Iterable[int] | None, ndim: int) -> Axes:
    """Distinct axes counted from the front, in the order given. None stands for all."""
    if axes is None:
        return tuple(range(ndim))
    given = list(axes) if isinstance(axes, Iterable) else [axes]
    found = tuple(checked_axis(axis, ndim) for axis in given)
    if len(set(found)) < len(found):
        raise ArgumentError(f"an axis is repeated in {tuple(given)}")
    return found


def replaced(values: Sequence[int], axis: int, *new: int) -> Shape:
    """`values` with any number of `new` entries in place of the one at `axis`."""
    return (*values[:axis], *new, *values[axis + 1 :])


def can_expand(shape: Shape, target: Shape) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(sz.same(n, 1) or n in (want, 1) for n, want in pairs)


def expand(x: Node, shape: Shape) -> Node:
    if sz.same(x.shape, shape):
        return x
    if not can_expand(x.shape, shape) or any(n < 0 for n in shape):
        raise ShapeError(f"cannot broadcast shape {x.shape} to {shape}")
    return ir.Expand(x, shape)


def reshaped(old: Shape, shape: Shape) -> Shape:
    """One size may be -1, which stands for what the others leave."""
    size = math.prod(old)
    if shape.count(-1) == 1:
        known = -math.prod(shape)
        if known > 0 and size % known == 0:
            shape = replaced(shape, shape.index(-1), size // known)
    if math.prod(shape) != size or any(n < 0 for n in shape):
        raise ShapeError(f"cannot reshape shape {old} into {shape}")
    return shape


def reshape(x: Node, shape: Shape) -> Node:
    shape = reshaped(x.shape, shape)
    return x if sz.same(x.shape, shape) else ir.Reshape(x, shape)


def flatten(x: Node) -> Node:
    return reshape(x, (x.size,))


def squeeze(x: Node, axes: Axes) -> Node:
    return reshape(x, tuple(n for axis, n in enumerate(x.shape) if axis not in axes))


def unsqueeze(x: Node, axis: int) -> Node:
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def with_rank(x: Node, ndim: int) -> Node:
    """`x` with leading axes of size 1, so that it has at least `ndim` axes."""
    return reshape(x, (1,) * (ndim - x.ndim) + x.shape)


# Leaves, casts and elementwise ops


def full(shape: Shape, value: Any, dtype: DType) -> Node:
    return expand(constant(value, dtype), shape)


def iota(shape: Shape, axis: int) -> Node:
    """out[i] = i[axis]."""
    alone = (shape[axis],) + (1,) * (len(shape) - axis - 1)
    return expand(reshape(ir.Iota(shape[axis]), alone), shape)


def progression(start: int, step: int, length: int) -> Node:
    """out[i] = start + step * i, as int64."""
    node: Node = ir.Iota(length)
    if not sz.same(step, 1):
        node = node * step
    return node if sz.same(start, 0) else node + start


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else ir.Pointwise("cast", (x,), dtype)


def bitcast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else ir.Pointwise("bitcast", (x,), dtype)


def widen(x: Node) -> Node:
    """A 16-bit float as f32, and anything else as it is."""
    return cast(x, widened(x.dtype))


def narrow(x: Node, dtype: DType) -> Node:
    """The way back from `widen`. Unlike a cast, it rounds only where it must."""
    if x.dtype == F32 and is_half(dtype):
        return ir.Pointwise("demote", (x,), dtype)
    return cast(x, dtype)


def where(condition: Node, a: Operand, b: Operand) -> Node:
    args = ir.broadcast([cast(condition, BOOL), *ir.as_nodes([a, b])])
    return ir.Pointwise("where", args, args[1].dtype)


def less(a: Operand, b: Operand) -> Node:
    return pointwise("less", a, b)


def equal(a: Operand, b: Operand) -> Node:
    return pointwise("equal", a, b)


def elementwise(op: str, x: Node, *others: Operand) -> Node:
    """`pointwise`, also on the integers and bools that the op's ufunc takes and `OPS` does not."""
    if is_float(x.dtype):
        return pointwise(op, x, *others)
    if op in ("rint", "floor", "ceil", "trunc") or (op == "absolute" and x.dtype.kind in "bu"):
        return x
    if x.dtype == BOOL and op in ("add", "multiply"):
        return pointwise("bitwise_or" if op == "add" else "bitwise_and", x, *others)
    return pointwise(_WITHOUT_NAN.get(op, op), x, *others)


# Reductions. They keep their axes, at size 1.


def count(x: Node, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def reduce(op: str, x: Node, axes: Axes) -> Node:
    """See `ir.Reduce`. Over nothing it gives the identity; `argmax` and `argmin` raise."""
    if op in ir.ARG_REDUCTIONS and count(x, axes) == 0:
        raise ShapeError(f"attempt to get {op} of an empty sequence")
    if not axes:
        return full(x.shape, 0, I64) if op in ir.ARG_REDUCTIONS else x
    return ir.Reduce(combiner(op, x.dtype), x, tuple(sorted(axes)))


def scan(op: str, x: Node, axis: int) -> Node:
    """out[0] = x[0], and out[i] = op(out[i - 1], x[i]) along `axis`."""
    if sz.most(x.shape[axis]) <= 1:
        return x
    result = ir.Scan(combiner(op, x.dtype), x, axis)
    if Trait.DROPS_SIGN in OPS[op].traits and op != "add":  # a scan's sum starts from -0.0
        return where(equal(iota(x.shape, axis), 0), x, result)
    return result


def combiner(op: str, dtype: DType) -> str:
    """The op that reduces this dtype. Bools add by `or` and multiply by `and`."""
    if dtype == BOOL and op in ("add", "multiply"):
        return "maximum" if op == "add" else "minimum"
    return op if is_float(dtype) else _WITHOUT_NAN.get(op, op)


def with_keepdims(reduced: Node, axes: Axes, keepdims: bool) -> Node:
    return reduced if keepdims else squeeze(reduced, axes)


# Products


def matmul(a: Node, b: Node) -> Node:
    """a @ b, with vectors and broadcast batches."""
    if not a.shape or not b.shape or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        hint = "the last axis of the first must match the last but one of the second"
        raise ShapeError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}", hint=hint)
    if a.dtype == BOOL:
        return cast(matmul(cast(a, I32), cast(b, I32)), BOOL)
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    shape = batch + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ())
    a, b = with_rank(a, 2), (b if b.ndim > 1 else unsqueeze(b, 1))
    rows, depth, columns = a.shape[-2], a.shape[-1], b.shape[-1]
    if sz.same(math.prod(b.shape[:-2]), 1):
        a, b = reshape(a, (math.prod(a.shape[:-1]), depth)), reshape(b, (depth, columns))
    else:
        a, b = expand(a, (*batch, rows, depth)), expand(b, (*batch, depth, columns))
    return reshape(ir.Matmul(a, b), shape)


def vecdot(a: Node, b: Node) -> Node:
    """The inner products along the last axes. The other axes are broadcast."""
    product = matmul(unsqueeze(a, a.ndim - 1), unsqueeze(b, b.ndim))
    return reshape(product, product.shape[:-2])


def matvec(matrix: Node, vector: Node) -> Node:
    if matrix.ndim < 2 or vector.ndim < 1:
        raise ShapeError(f"shapes {matrix.shape} and {vector.shape} are no matrix and vector")
    product = matmul(matrix, unsqueeze(vector, vector.ndim))
    return squeeze(product, (product.ndim - 1,))


def vecmat(vector: Node, matrix: Node) -> Node:
    if matrix.ndim < 2 or vector.ndim < 1:
        raise ShapeError(f"shapes {vector.shape} and {matrix.shape} are no vector and matrix")
    product = matmul(unsqueeze(vector, vector.ndim - 1), matrix)
    return squeeze(product, (product.ndim - 2,))
