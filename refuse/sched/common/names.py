"""Naming a kernel after what it computes, as in `gemm_add_gelu`."""

from collections.abc import Sequence

from refuse import ir
from refuse.ir import Node

MOST_WORDS = 4


def kernel_name(nodes: Sequence[Node]) -> str:
    """Loops come first and moves last. A function of `refuse.nn` stands for all of its ops."""
    ranked = sorted(nodes, key=_rank)
    words = dict.fromkeys(filter(None, map(_word, ranked)))
    return "_".join(list(words)[:MOST_WORDS]) or "copy"


def _rank(node: Node) -> int:
    if isinstance(node, ir.LOOPS):
        return 0
    return 1 if isinstance(node, ir.Pointwise) else 2


def _word(node: Node) -> str | None:
    match node:
        case ir.Matmul():
            return "gemm"
        case ir.Pointwise(op="cast" | "demote"):
            return None
        case ir.Pointwise() | ir.Reduce() | ir.Scan() | ir.Gather() | ir.Pad() | ir.Concat():
            word = ir.op_name(node)
        case ir.Scatter():
            word = ir.op_name(node)
        case _:
            return None
    call = node.origin.call if node.origin else ""
    return word if call in ("", "linear", "addmm") else call
