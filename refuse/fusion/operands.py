"""Which operands of a product are computed on their way into it, and never stored.

Each tile of the result computes its own part of such an operand again, and passes it through the
threads' registers. That pays where few tiles need an element: for unpacked or scaled weights and a
few rows, or for centred data and its few columns.
"""

from collections.abc import Collection

from refuse import ir, sizes as sz
from refuse.fusion.stages import footprint
from refuse.graph.backing import Backing
from refuse.index import ceil_div
from refuse.ir import LOOPS, Node
from refuse.ops import OPS
from refuse.passes.matmul_operands import stored_base, suits_tensor_cores

MOST_ROWS = 64  # with more, tensor cores wait for an operand that TMA does not bring
TILE = 128  # the side of a tile without tensor cores
MOST_TILES = 4
MOST_INSTRUCTIONS = 64  # per element, in all tiles together: storing and rereading takes as long
MOST_NODES = 96
UNSTORABLE = 1 << 34  # bytes of a virtual value that are worth any amount of recomputation


def is_computed_on_the_way(
    graph: ir.Graph, product: Node, side: int, stages: Collection[Node], backing: Backing
) -> bool:
    base = stored_base(product.operands[side])
    ops, leaves = _formula(base, stages)
    if backing.is_virtual(base) and base.nbytes > UNSTORABLE:
        return True
    is_plain = len(ops) <= MOST_NODES and not any(isinstance(x, ir.Gather) for x in ops)
    is_epilogue = any(isinstance(x, ir.Matmul) and sz.same(x.size, base.size) for x in leaves)
    if base in graph.results or is_epilogue or not is_plain:
        return False
    # A reduction of the same elements could store the operand without reading them again.
    allowance = 1.25 if any(isinstance(x, LOOPS) for x in leaves) else 2.5
    if sum(map(footprint, leaves)) > allowance * sz.estimate(base.nbytes):
        return False
    cost = sum(OPS[x.op].cost for x in ops if isinstance(x, ir.Pointwise))
    tiles = MOST_INSTRUCTIONS // max(1, cost)
    across = product.shape[-1 - side]
    if suits_tensor_cores(product, graph.tf32):
        return tiles > 0 and across <= MOST_ROWS
    return ceil_div(across, TILE) <= min(tiles, MOST_TILES)


def _formula(value: Node, stages: Collection[Node]) -> tuple[set[Node], set[Node]]:
    """The nodes that would be inlined, and the arrays that they would read."""
    ops, leaves, stack = set[Node](), set[Node](), [value]
    while stack and len(ops) <= MOST_NODES:
        node = stack.pop()
        if node in stages or isinstance(node, ir.Input):
            leaves.add(node)
        elif node not in ops:
            ops.add(node)
            stack += node.operands
    return ops, leaves
