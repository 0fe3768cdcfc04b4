"""Decisions about rounding. They are made on the whole graph, so every kernel computes alike."""

from dataclasses import dataclass

from refuse import ir, sizes as sz
from refuse.dtypes import F64, is_float, is_half
from refuse.ir import Node, is_op
from refuse.ops import DISCONTINUOUS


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
        follows_one = derived and not isinstance(node, ir.Matmul | ir.Scatter)
        if isinstance(node, ir.Reduce) or follows_one:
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
