"""Decisions about rounding. They are made on the whole graph, so every kernel computes alike."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from refuse import ir
from refuse.dtypes import F64, holds_exactly, is_float, is_half
from refuse.ir import Node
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


def users_of(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """Each node's users, once per use."""
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for operand in node.operands:
            users[operand].append(node)
    return users


def is_widening(node: Node) -> bool:
    """Whether this is a cast that changes no value."""
    return is_op(node, "cast") and holds_exactly(node.dtype, node.operands[0].dtype)


def is_op(node: Node, *ops: str) -> bool:
    return isinstance(node, ir.Pointwise) and node.op in ops


def _rounds(user: Node) -> bool:
    return is_half(user.dtype) and (isinstance(user, ir.Matmul) or is_op(user, "cast"))


def _jumps(user: Node) -> bool:
    return isinstance(user, ir.Pointwise) and user.op in DISCONTINUOUS
