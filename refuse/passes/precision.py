"""Decisions about rounding. They are made on the whole graph, so every kernel computes alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from refuse import ir
from refuse.dtypes import F64, is_float, is_half
from refuse.ir import Node, is_op, users_of
from refuse.ops import DISCONTINUOUS


@dataclass(frozen=True)
class Precision:
    statistics: set[Node]  # reductions and the small values made from them: never stored in 16 bits
    contracted: set[Node]  # products that become part of their only user's FMA
    approximate: set[Node]  # values that are rounded to 16 bits before anyone sees them


def decide(nodes: Sequence[Node], outputs: set[Node]) -> Precision:
    users = users_of(nodes)
    statistics: set[Node] = set()
    for node in nodes:
        derived = any(x in statistics and x.size >= node.size for x in node.operands)
        if isinstance(node, ir.Reduce) or (derived and not isinstance(node, ir.Matmul)):
            statistics.add(node)

    coarse: set[Node] = set()
    for node in reversed(nodes):
        shown_in_full = node in outputs and not is_half(node.dtype)
        smooth = all(_rounds(x) or (x in coarse and not _jumps(x)) for x in users[node])
        if smooth and is_float(node.dtype) and node.dtype != F64 and not shown_in_full:
            coarse.add(node)

    contracted = {
        node
        for node in nodes
        if is_op(node, "multiply") and is_float(node.dtype) and node not in outputs
        if len(users[node]) == 1 and is_op(users[node][0], "add", "subtract")
    }
    return Precision(statistics, contracted, coarse - statistics)


def _rounds(user: Node) -> bool:
    return is_half(user.dtype) and (isinstance(user, ir.Matmul) or is_op(user, "cast"))


def _jumps(user: Node) -> bool:
    return isinstance(user, ir.Pointwise) and user.op in DISCONTINUOUS
