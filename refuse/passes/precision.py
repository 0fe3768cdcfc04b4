"""Decisions about rounding. They are made on the whole graph, so every kernel computes alike."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from refuse import ir, sizes as sz
from refuse.dtypes import F32, F64, is_float, is_half
from refuse.graph.build import cast
from refuse.ir import Node, is_op
from refuse.ops import DISCONTINUOUS

_F32 = np.finfo(F32)


@dataclass(frozen=True)
class Precision:
    kept_in_f32: set[Node]  # reductions, and the small values made from them: never in 16 bits
    contracted: set[Node]  # products that are contracted into their only user's FMA
    approximate: set[Node]  # values that are rounded to 16 bits before anyone sees them


def decide_precision(graph: ir.Graph) -> Precision:
    nodes, users = graph.live, graph.users
    kept_in_f32: set[Node] = set()
    for node in nodes:
        derived = any(x in kept_in_f32 and sz.least(x.size - node.size) >= 0 for x in node.operands)
        if isinstance(node, ir.Reduce) or (
            derived and not isinstance(node, ir.Matmul | ir.Scatter)
        ):
            kept_in_f32.add(node)

    approximate: set[Node] = set()
    for node in reversed(nodes):
        shown_in_full = node in graph.results and not is_half(node.dtype)
        smooth = all(_rounds(x) or (x in approximate and not _magnifies(x)) for x in users[node])
        if smooth and is_float(node.dtype) and node.dtype != F64 and not shown_in_full:
            approximate.add(node)

    contracted = {
        node
        for node in nodes
        if is_op(node, "multiply") and is_float(node.dtype) and node not in graph.results
        if len(users[node]) == 1 and is_op(users[node][0], "add", "subtract")
    }
    return Precision(kept_in_f32, contracted, approximate - kept_in_f32)


def _rounds(user: Node) -> bool:
    return is_half(user.dtype) and (isinstance(user, ir.Matmul) or is_op(user, "cast"))


def _magnifies(user: Node) -> bool:
    """Whether a small relative error can change it wholly, as it does at a jump or in an angle."""
    return is_op(user, *DISCONTINUOUS, "sin", "cos", "tan")


def undo_accidental_float64(graph: ir.Graph) -> ir.Graph:
    """The graph with each `coerce` and `promote` a plain cast, the latter bypassed to 16 bits.

    With ml_dtypes 0.5, `np.where(mask, x, -np.inf)` makes float64 of a bfloat16 `x`, and all that
    follows is float64 too. Where such a value is cast back to 16 bits, we compute it in f32 like
    any other 16-bit value. A float64 that the user asked for, or gets to see, is left alone.
    """
    if not any(is_op(node, "coerce", "promote") for node in graph.nodes):
        return graph
    twins: dict[Node, Node] = {}  # in f32, for the float64 values that can have one
    accidents: set[Node] = set()

    def rule(node: Node, new: Callable[[Node], Node]) -> Node:
        if is_op(node, "coerce"):
            return cast(new(node.operands[0]), F64)
        if is_op(node, "promote"):
            kept = cast(new(node.operands[0]), F64)
            twins[node] = cast(new(node.operands[0]), F32)
            accidents.add(node)
            return kept
        if is_op(node, "cast") and is_half(node.dtype) and node.operands[0] in accidents:
            return cast(twins[node.operands[0]], node.dtype)
        kept, wide = ir.rebuilt(node, new), [x for x in node.operands if x.dtype == F64]
        ready = node.dtype == F64 and all(x in twins for x in wide)
        if ready and (twin := _twin(node, {x: twins.get(x, new(x)) for x in node.operands})):
            twins[node] = twin
            if accidents.intersection(wide):
                accidents.add(node)
        return kept

    return ir.rewrite(graph, rule)


def _twin(node: Node, operands: dict[Node, Node]) -> Node | None:
    match node:
        case ir.Constant():
            return f32_literal(node)
        case ir.Scalar():
            return cast(node, F32)
        case ir.Pointwise(op, args) if op != "cast" and op not in DISCONTINUOUS:
            return replace(node, args=tuple(operands[x] for x in args), type=F32)
        case ir.Pointwise() | ir.Input():
            return None
    return ir.rebuilt(node, operands.__getitem__)


def f32_literal(node: ir.Constant) -> Node | None:
    """The nearest f32, unless the number lies beyond their range."""
    size = abs(node.value)
    if np.isfinite(size) and size and not float(_F32.tiny) <= size <= float(_F32.max):
        return None
    return replace(node, value=float(F32.type(node.value)), type=F32)
