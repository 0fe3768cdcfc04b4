"""What the rewrites of a chain ask about its rows."""

from typing import NamedTuple

from refuse import ir
from refuse.graph import build
from refuse.graph.views import source_axis
from refuse.ir import New, Node
from refuse.passes.chains.find import Chains

DEEPEST = 12  # ops through which a rewrite looks


class Factor(NamedTuple):
    """A value that is constant along a row, and what it does to the row's sum."""

    op: str  # "multiply" or "divide" by the value, or keep the sum only "where" it holds
    value: Node

    @staticmethod
    def zero_unless_any(keeps: Node, axis: int) -> "Factor":
        return Factor("where", build.reduce("maximum", keeps, (axis,)))

    def apply(self, total: Node) -> Node:
        if self.op == "where":
            return build.where(self.value, total, 0)
        dtype = max(total.dtype, self.value.dtype, key=lambda dtype: dtype.itemsize)
        return ir.pointwise(self.op, build.cast(total, dtype), build.cast(self.value, dtype))


def waiting_values(graph: ir.Graph, chains: Chains) -> set[Node]:
    """The values that are known only once a frame has been reduced."""
    found: set[Node] = set()
    for node in graph.live:
        reduces = isinstance(node, ir.Reduce) and node.source in chains.frames
        if reduces or (not isinstance(node, ir.Matmul) and found.intersection(node.operands)):
            found.add(node)
    return found


def viewed(view: Node, source: Node, axis: int, length: int) -> Node:
    """The same view of another source, which has this `length` along the view's `axis`."""
    shape = build.replaced(view.shape, axis, length)
    if not source.shape:
        return source
    if isinstance(view, ir.Permute):
        return ir.Permute(source, view.axes)
    if isinstance(view, ir.Reshape):
        return build.reshape(source, shape)
    return build.expand(source, shape)


def row_constant(node: Node, axis: int, new: New, depth: int = DEEPEST // 3) -> Node | None:
    """If the node does not change along `axis`, its value: of length 1 there, or of rank 0."""
    if not node.shape:
        return new(node)
    if isinstance(node, ir.View) and (own := source_axis(node, axis)) is not None:
        inner = row_constant(node.source, own, new, depth)
        return inner and viewed(node, inner, axis, 1)
    if isinstance(node, ir.Expand):
        return viewed(node, new(node.source), axis, 1)
    if isinstance(node, ir.Pointwise) and depth:
        args = [x for arg in node.args if (x := row_constant(arg, axis, new, depth - 1))]
        if len(args) == len(node.args):
            return ir.Pointwise(node.op, tuple(args), node.dtype)
    return None
