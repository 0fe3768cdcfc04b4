"""Virtual values: far larger than any array behind them, as all pairs or all windows are.

They cost nothing while they stay in registers, and may not fit in memory at all.
"""

from collections.abc import Iterable

from refuse import ir, sizes as sz
from refuse.ir import Node

VIRTUAL = 4  # times as many elements as the largest array that the value is made from


class Backing:
    """For each value, about how many elements the largest array behind it has."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._elements: dict[Node, int] = {}
        for node in nodes:
            self._elements[node] = min(sz.estimate(node.size), self._behind(node))

    def _behind(self, node: Node) -> int:
        if isinstance(node, ir.Input):  # its strides may repeat elements
            steps = zip(node.shape, node.strides, strict=True)
            return 1 + sum((sz.estimate(n) - 1) * abs(sz.estimate(step)) for n, step in steps)
        if isinstance(node, (*ir.LOOPS, ir.Copy)) or not node.operands:
            return sz.estimate(node.size)
        combined = sum if isinstance(node, ir.Concat) else max
        return combined(self._elements[x] for x in node.operands)

    def is_virtual(self, node: Node, times: int = VIRTUAL) -> bool:
        return self._elements[node] * times <= sz.estimate(node.size)
