"""More stages, for a device on which a kernel may bind only a few buffers."""

from refuse import ir
from refuse.fusion.stages import StagedGraph
from refuse.ir import LOOPS, Node

_ERROR_FLAG = "the buffer in which a gather reports an index that is out of range"


def cuts_for_buffers(staged: StagedGraph, most: int) -> dict[Node, str]:
    """Values to store, so that a kernel of any one stage binds at most so many buffers.

    Where a value would read too many arrays, the operand that reads the most is stored.
    """
    if len(staged.graph.inputs) + len(staged.stages) + 3 <= most:
        return {}
    cuts: dict[Node, str] = {}
    reads: dict[Node, frozenset[object]] = {}  # by what inlines the value
    stored = {*staged.graph.inputs, *staged.stages, *staged.parts}

    def base(node: Node) -> Node:
        while isinstance(node, ir.View) and node not in stored:
            node = node.source
        return node

    def arrays(node: Node) -> frozenset[object]:
        return frozenset({node}) if node in stored or node in cuts else reads[node]

    for node in staged.graph.live:
        own = frozenset({_ERROR_FLAG} if isinstance(node, ir.Gather | ir.Scatter) else ())
        room = most - (2 if isinstance(node, LOOPS) else 1)  # for its result, or its workspaces
        operands = list(map(base, node.operands))
        while len(needed := own.union(*map(arrays, operands))) > room:
            largest = max(operands, key=lambda x: len(arrays(x)))
            if len(arrays(largest)) == 1:
                break
            cuts[largest] = f"its user has room for {room} of a kernel's {most} buffers"
        reads[node] = needed
    return cuts
