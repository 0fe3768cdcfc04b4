"""Common subexpression elimination, and the empty and trivial cases: later passes meet neither."""

from collections.abc import Callable
from typing import Any

from refuse import ir, sizes as sz
from refuse.dtypes import exact_text, is_float
from refuse.graph.markers import is_marker
from refuse.ir import New, Node
from refuse.ops import COMMUTATIVE, OPS, Trait, identity

Make = Callable[..., Node]


def simplify(graph: ir.Graph) -> ir.Graph:
    known: dict[tuple[Any, ...], Node] = {}

    def make(kind: type[Node], *fields: Any) -> Node:
        """Build a node, unless an equal one exists or a rule offers something simpler."""
        key = _key(kind, fields)
        if key not in known:
            built = kind(*fields)
            known[key] = _simpler(built, make) or built
        return known[key]

    def rule(node: Node, new: New) -> Node:
        is_argument = isinstance(node, ir.Input | ir.Scalar)
        return node if is_argument else make(type(node), *ir.arguments(node, new))

    return ir.rewrite(graph, rule)


def drop_markers(graph: ir.Graph) -> ir.Graph:
    def rule(old: Node, new: New) -> Node:
        return new(old.operands[0]) if is_marker(old) else ir.rebuilt(old, new)

    return ir.rewrite(graph, rule) if any(map(is_marker, graph.nodes)) else graph


def _key(kind: type[Node], fields: tuple[Any, ...]) -> tuple[Any, ...]:
    if kind is ir.Constant:
        return fields if sz.varies(fields[0]) else (exact_text(fields[0]), fields[1])
    if kind is ir.Pointwise and fields[0] in COMMUTATIVE:
        return (fields[0], frozenset(fields[1]))
    return (kind, *fields)


def _simpler(node: Node, make: Make) -> Node | None:
    def filled(value: float) -> Node:
        constant = make(ir.Constant, node.dtype.type(value).item(), node.dtype)
        return make(ir.Expand, constant, node.shape)

    if 0 in node.shape:  # nothing will ask for its elements
        return None
    match node:
        case ir.Reduce(length=0):
            return filled(identity(node.op, node.dtype))
        case ir.Matmul(depth=0):
            return filled(0)
        case ir.Reduce() if sz.most(node.length) > 1:
            return None
        case ir.Reduce(op="argmax" | "argmin"):
            return filled(0)
        case ir.Reduce() if not sz.same(node.source.shape, node.shape):  # a size that must be 1
            source = make(ir.Reshape, node.source, node.shape)
            return make(ir.Reduce, node.op, source, node.axes)
        case ir.Reduce(op="add") if not is_float(node.dtype):
            return node.source
        case ir.Reduce() if Trait.DROPS_SIGN in OPS[node.op].traits:
            start = filled(identity(node.op, node.dtype))
            return make(ir.Pointwise, node.op, (node.source, start), node.dtype)
        case ir.Reduce():
            return node.source
        case ir.Scan() if sz.most(node.shape[node.axis]) == 1:
            return node.source
        case ir.Pad() if node.source.size == 0:
            return make(ir.Expand, node.fill, node.shape)
        case ir.Concat() if len(node.parts) == 1:
            return node.parts[0]
        case ir.Concat() if not all(part.size for part in node.parts):
            return make(ir.Concat, tuple(part for part in node.parts if part.size), node.axis)
        case ir.Reshape(source=ir.Reshape() as inner):
            return make(ir.Reshape, inner.source, node.shape)
        case ir.Permute(source=ir.Permute() as inner):
            axes = tuple(inner.axes[axis] for axis in node.axes)
            is_undone = axes == tuple(range(node.ndim))
            return inner.source if is_undone else make(ir.Permute, inner.source, axes)
        case ir.Reshape() | ir.Expand() if sz.same(node.shape, node.source.shape):
            return node.source
        case ir.Pointwise(op="cast" | "demote", args=(ir.Concat() as whole,)) if not any(
            isinstance(part, ir.Concat) for part in whole.parts
        ):  # cast the parts instead, so that each can be stored straight into its slice
            parts = tuple(make(ir.Pointwise, node.op, (p,), node.dtype) for p in whole.parts)
            return make(ir.Concat, parts, whole.axis)
    return None
