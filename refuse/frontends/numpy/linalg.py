"""Cross and Kronecker products, and the small functions of `np.linalg`."""

import itertools
import operator
from typing import Any

import numpy as np

from refuse.errors import ShapeError
from refuse.frontends.numpy import creation, operands, products, reductions
from refuse.frontends.numpy.operands import as_node
from refuse.frontends.numpy.tracer import Tracer, fresh, implements, unsupported
from refuse.frontends.numpy.ufuncs import apply, call
from refuse.frontends.numpy.views import diagonal
from refuse.graph import build, views
from refuse.ir import Node


class _LinAlgError(ShapeError, np.linalg.LinAlgError):
    """A matrix has the wrong shape."""


@implements(np.cross)
def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None
) -> Tracer:
    if axis is not None:
        axisa = axisb = axisc = axis
    left, right = as_node(a), as_node(b)
    dtype = operands.common_dtype(left.dtype, right.dtype)
    u = _components(operands.coerced(left, dtype), axisa)
    v = _components(operands.coerced(right, dtype), axisb)
    np.cross(np.ones(len(u), dtype), np.ones(len(v), dtype))  # it refuses bools, and warns of pairs

    def minor(i: int, j: int) -> Node:
        """u[i] * v[j] - u[j] * v[i], without the term that a pair lacks."""
        if i >= len(u) or j >= len(v):
            return -(u[j] * v[i])
        return u[i] * v[j] - u[j] * v[i] if j < len(u) and i < len(v) else u[i] * v[j]

    if len(u) == len(v) == 2:
        return fresh(minor(0, 1))
    vectors: Any = fresh(views.stack([minor(1, 2), minor(2, 0), minor(0, 1)], -1))
    return np.moveaxis(vectors, -1, axisc)


def _components(x: Node, axis: int) -> list[Node]:
    if x.ndim == 0:
        raise ShapeError("a cross product takes vectors, not scalars")
    axis = build.checked_axis(axis, x.ndim)
    if x.shape[axis] not in (3, 2):
        raise ShapeError(f"a cross product takes vectors of 2 or 3 elements, not {x.shape[axis]}")
    return [views.select(x, axis, k) for k in range(3 if x.shape[axis] == 3 else 2)]


@implements(np.linalg.cross)
def strict_cross(x1: Any, x2: Any, *, axis: int = -1) -> Tracer:
    nodes = as_node(x1), as_node(x2)
    lengths = [x.shape[build.checked_axis(axis, x.ndim)] for x in nodes]
    if lengths != [3, 3]:
        raise ShapeError(f"linalg.cross takes vectors of 3 elements, not of {lengths}")
    return cross(*nodes, axis=axis)


@implements(np.kron)
def kron(a: Any, b: Any) -> Node:
    left, right = as_node(a), as_node(b)
    ndim = max(left.ndim, right.ndim)
    blocks, block = (build.with_rank(x, ndim).shape for x in (left, right))
    left = build.reshape(left, tuple(itertools.chain(*((n, 1) for n in blocks))))
    right = build.reshape(right, tuple(itertools.chain(*((1, n) for n in block))))
    return build.reshape(apply(np.multiply, left, right), tuple(map(operator.mul, blocks, block)))


@implements(np.linalg.outer)
def outer(x1: Any, x2: Any) -> Node:
    a, b = as_node(x1), as_node(x2)
    if (a.ndim, b.ndim) != (1, 1):
        raise ShapeError(f"linalg.outer takes vectors, not shapes {a.shape} and {b.shape}")
    return products.outer(a, b)


implements(np.linalg.vecdot)(lambda x1, x2, *, axis=-1: call(np.vecdot, x1, x2, axis=axis))
implements(np.linalg.diagonal)(lambda x, *, offset=0: diagonal(x, offset, -2, -1))


@implements(np.linalg.trace)
def trace(x: Tracer, *, offset: int = 0, dtype: Any = None) -> Node:
    return reductions.trace(x, offset, -2, -1, dtype)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Tracer, *, keepdims: bool = False, ord: Any = "fro") -> Node:
    return reductions.norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.matrix_power)
def matrix_power(a: Tracer, n: Any) -> Tracer | Node:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise _LinAlgError(f"only square matrices have powers, and the shape is {a.shape}")
    n = operator.index(n)
    if n < 0:
        raise unsupported("a negative power of a matrix")
    if n == 0:
        return build.expand(creation.eye(a.shape[-1], dtype=a.dtype).node, a.shape)
    power = a
    for bit in f"{n:b}"[1:]:
        power = power @ power @ a if bit == "1" else power @ power
    return power
