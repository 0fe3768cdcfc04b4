"""Products of arrays, other than the ufunc `matmul`."""

import operator
from typing import Any

import numpy as np

from refuse.dtypes import F16
from refuse.errors import ShapeError
from refuse.frontends.numpy import operands
from refuse.frontends.numpy.aliasing import ReadOnly
from refuse.frontends.numpy.operands import as_node, as_tracer, common_dtype, result_dtype
from refuse.frontends.numpy.tracer import Tracer, fresh, implements, unsupported
from refuse.frontends.numpy.ufuncs import apply
from refuse.graph import build
from refuse.graph.einsum import Label, Term, contract, parse
from refuse.ir import Node


def _factor(value: Any) -> Node:
    return as_node(operands.operand(value, is_multiplied=True))


def _promoted(a: Any, b: Any) -> tuple[Node, Node]:
    left, right = _factor(a), _factor(b)
    dtype = result_dtype(np.dot, left.dtype, right.dtype)
    return operands.coerced(left, dtype), operands.coerced(right, dtype)


def _over_axes(a: Node, b: Node, a_axes: Any, b_axes: Any) -> Node:
    """Sums the product over pairs of axes. The other axes of `a` come before those of `b`."""
    left, right = build.checked_axes(a_axes, a.ndim), build.checked_axes(b_axes, b.ndim)
    if [a.shape[axis] for axis in left] != [b.shape[axis] for axis in right]:
        message = f"shapes {a.shape} and {b.shape} are not aligned on axes {left} and {right}"
        raise ShapeError(message)
    partners = dict(zip(right, left, strict=True))
    a_labels: list[Label] = list(range(a.ndim))
    b_labels: list[Label] = [partners.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    kept = [label for label in a_labels + b_labels if label not in left]
    return contract([Term(a, a_labels), Term(b, b_labels)], kept)


@implements(np.dot)
def dot(a: Any, b: Any, out: Any = None) -> Node:
    left, right = _promoted(a, b)
    if left.ndim == 0 or right.ndim == 0:
        return apply(np.multiply, left, right)
    if right.ndim <= 2:
        return build.matmul(left, right)
    return _over_axes(left, right, -1, -2)


@implements(np.vdot)
def vdot(a: Any, b: Any) -> Node:
    left, right = _promoted(a, b)
    return build.matmul(build.flatten(left), build.flatten(right))


@implements(np.inner)
def inner(a: Any, b: Any) -> Node:
    left, right = _promoted(a, b)
    axes = (-1,) if left.ndim and right.ndim else ()
    return _over_axes(left, right, axes, axes)


@implements(np.outer)
def outer(a: Any, b: Any, out: Any = None) -> Node:
    column = build.unsqueeze(build.flatten(as_node(a)), 1)
    return apply(np.multiply, column, build.flatten(as_node(b)))


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Tracer:
    if not np.iterable(axes):
        count = operator.index(axes)
        axes = (range(-count, 0), range(count))
    return fresh(_over_axes(*_promoted(a, b), *axes))


@implements(np.linalg.matmul)
def matmul(a: Any, b: Any) -> Node:
    return apply(np.matmul, a, b)


@implements(np.einsum)
def einsum(
    subscripts: Any,
    *arrays: Any,
    out: Any = None,
    dtype: Any = None,
    casting: str = "safe",
    optimize: Any = False,
) -> Node | Tracer:
    if not isinstance(subscripts, str):
        raise unsupported("einsum with lists of axes", "give the subscripts as a string")
    nodes = [_factor(x) for x in arrays]
    common = operands.optional_dtype(dtype) or common_dtype(*(x.dtype for x in nodes))
    for node in nodes:
        operands.check_cast(node.dtype, common, casting)
    convert = operands.coerced if dtype is None else build.cast
    terms, labels = parse(subscripts, [convert(node, common) for node in nodes])

    if len(terms) == 1 and labels and set(terms[0].labels) == set(labels) and out is None:
        view = ReadOnly("a view by einsum", lambda x: contract([Term(x, terms[0].labels)], labels))
        return as_tracer(arrays[0]).through(view)
    if common == F16 and len(terms) > 2 and not optimize:  # NumPy has no intermediate to overflow
        terms = [Term(build.widen(node), own) for node, own in terms]
    result = build.cast(contract(terms, labels, optimize), common)
    return fresh(result, None) if result.shape and out is None else result
