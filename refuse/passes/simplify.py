"""Merge equal nodes, and remove the empty and trivial cases, so that later passes meet neither."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from refuse import ir
from refuse.dtypes import exact_text, is_float, widened
from refuse.ir import Node
from refuse.kernel import Target
from refuse.ops import COMMUTATIVE, OPS, Trait, identity
from refuse.passes.matmul_operands import repack

Make = Callable[..., Node]

FEW_RESULTS = 64  # a product with so few results per batch would leave nearly all of a tile idle


def simplify(graph: ir.Graph, target: Target) -> ir.Graph:
    known: dict[tuple[Any, ...], Node] = {}
    renamed: dict[Node, Node] = {}

    def make(kind: type[Node], *fields: Any) -> Node:
        """Build a node, unless an equal one exists or a rule offers something simpler."""
        key = _key(kind, fields)
        if key not in known:
            built = kind(*fields, origin=node.origin)
            known[key] = _simpler(built, make) or for_target(built) or built
        return known[key]

    def for_target(built: Node) -> Node | None:
        if not (isinstance(built, ir.Matmul) and built.size):
            return None
        if _is_thin(built, target):
            return _untiled(built, make)
        return repack(built, graph.tf32, make) if target.capability >= 80 else None

    for node in ir.ancestors(output.node for output in graph.outputs):
        if isinstance(node, ir.Input | ir.Scalar):
            renamed[node] = node
        else:
            renamed[node] = make(type(node), *ir.arguments(node, renamed.__getitem__))
    return replace(graph, outputs=tuple(replace(o, node=renamed[o.node]) for o in graph.outputs))


def _key(kind: type[Node], fields: tuple[Any, ...]) -> tuple[Any, ...]:
    if kind is ir.Constant:
        return (exact_text(fields[0]), fields[1])
    if kind is ir.Pointwise and fields[0] in COMMUTATIVE:
        return (fields[0], frozenset(fields[1]))
    return (kind, *fields)


def _simpler(node: Node, make: Make) -> Node | None:
    def filled(value: float) -> Node:
        constant = make(ir.Constant, node.dtype.type(value).item(), node.dtype)
        return make(ir.Expand, constant, node.shape)

    if node.size == 0:  # nothing will ask for its elements
        return None
    match node:
        case ir.Reduce(length=0):
            return filled(identity(node.op, node.dtype))
        case ir.Reduce(length=1, op="argmax" | "argmin") | ir.Matmul(depth=0):
            return filled(0)
        case ir.Reduce(length=1, op="add") if not is_float(node.dtype):
            return node.source
        case ir.Reduce(length=1) if Trait.DROPS_SIGN in OPS[node.op].traits:
            start = filled(identity(node.op, node.dtype))
            return make(ir.Pointwise, node.op, (node.source, start), node.dtype)
        case ir.Reduce(length=1):
            return node.source
        case ir.Scan() if node.shape[node.axis] == 1:
            return node.source
        case ir.Pad() if node.source.size == 0:
            return make(ir.Expand, node.fill, node.shape)
        case ir.Concat() if len(node.parts) == 1:
            return node.parts[0]
        case ir.Concat() if not all(part.size for part in node.parts):
            return make(ir.Concat, tuple(part for part in node.parts if part.size), node.axis)
        case ir.Reshape(source=ir.Reshape() as inner):
            return make(ir.Reshape, inner.source, node.shape)
        case ir.Reshape() | ir.Expand() if node.shape == node.source.shape:
            return node.source
        case ir.Pointwise(op="cast" | "demote", args=(ir.Concat() as whole,)) if not any(
            isinstance(part, ir.Concat) for part in whole.parts
        ):  # cast the parts instead, so that each can be stored straight into its slice
            parts = tuple(make(ir.Pointwise, node.op, (p,), node.dtype) for p in whole.parts)
            return make(ir.Concat, parts, whole.axis)
    return None


def _is_thin(node: ir.Matmul, target: Target) -> bool:
    """Whether tiles would be mostly idle. A CPU's BLAS is quick on all but inner products."""
    *_, m, n = node.shape
    return min(m, n) == 1 or m * n <= FEW_RESULTS if target.is_gpu else m == n == 1


def _untiled(node: ir.Matmul, make: Make) -> Node:
    """A product as a reduction, which fuses with its operands and runs at the speed of memory."""
    *batch, m, n = node.shape
    wide, depth = widened(node.dtype), node.depth

    def spread(operand: Node, shape: tuple[int, ...]) -> Node:
        for dtype in (node.dtype, wide) if wide != node.dtype else ():  # rounded, then widened
            operand = make(ir.Pointwise, "cast", (operand,), dtype)
        return make(ir.Expand, make(ir.Reshape, operand, (*batch, *shape)), (*batch, m, depth, n))

    factors = spread(node.a, (m, depth, 1)), spread(node.b, (1, depth, n))
    terms = make(ir.Pointwise, "multiply", factors, wide)
    total = make(ir.Reshape, make(ir.Reduce, "add", terms, (len(batch) + 1,)), node.shape)
    return total if wide == node.dtype else make(ir.Pointwise, "demote", (total,), node.dtype)
