"""Warnings about a plan that a small change to the user's code would make much faster."""

from refuse import ir, sizes as sz
from refuse.compile import Schedule
from refuse.errors import Origin, warn
from refuse.passes.matmul_operands import suits_tensor_cores

LARGE_PRODUCT = 2**30  # multiply-adds: as in a product of two 1024 by 1024 matrices


def warn_of_promoted_products(plan: Schedule, told: set[Origin]) -> None:
    """Once for each line. It looks at the plan, as a pass may have moved a scale out of the way."""
    if plan.graph.tf32 or not plan.target.has.mma:
        return
    for node in plan.graph.live:
        line = node.origin
        if line and line.is_promoted and line not in told and _is_large_and_slow(node):
            warn(
                "this product runs without tensor cores, many times slower, because an earlier "
                "product or a Python scalar has promoted its bfloat16 operand to float32",
                hint="use jit(keep_bfloat16=True), or narrow the operand with .astype(bfloat16)",
                where=line,
            )
            told.add(line)


def _is_large_and_slow(node: ir.Node) -> bool:
    if not isinstance(node, ir.Matmul) or _in_this_call(node.size * node.depth) < LARGE_PRODUCT:
        return False
    return not suits_tensor_cores(node, tf32=False)


def _in_this_call(n: int) -> int:
    """An export has no call, so there it is the largest."""
    if isinstance(n, sz.Size) and n.region.example:
        return n.region.value(n, n.region.example)
    return sz.most(n)
