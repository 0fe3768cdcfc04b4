"""Nodes that change no value, and only tell a gradient where to start and where to stop."""

from refuse import ir, sizes as sz
from refuse.ir import New, Node


def distinct(x: Node) -> Node:
    """The same value as a node of its own, whose uses can be told from the other uses of `x`."""
    return ir.Reshape(x, x.shape)


def stopped(x: Node) -> Node:
    """The same bits. No gradient passes through a bitcast."""
    return ir.Pointwise("bitcast", (x,), x.dtype)


def drop_markers(graph: ir.Graph) -> ir.Graph:
    def rule(old: Node, new: New) -> Node:
        return new(old.operands[0]) if is_marker(old) else ir.rebuilt(old, new)

    return ir.rewrite(graph, rule) if any(map(is_marker, graph.nodes)) else graph


def is_marker(node: Node) -> bool:
    if isinstance(node, ir.Reshape):
        return sz.same(node.shape, node.source.shape)
    return ir.is_op(node, "bitcast") and node.dtype == node.operands[0].dtype


def number_of(node: Node) -> float | None:
    """The literal that fills the node, if one does. What is differentiated by is none."""
    while (isinstance(node, ir.View) and not is_marker(node)) or ir.is_widening(node):
        node = node.operands[0]
    return node.value if isinstance(node, ir.Constant) and not sz.varies(node.value) else None
