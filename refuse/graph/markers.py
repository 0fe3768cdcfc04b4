"""Nodes that change no value, and only tell a gradient where to start and where to stop."""

from refuse import ir, sizes as sz
from refuse.ir import Node


def distinct(x: Node) -> Node:
    """The same value as a node of its own, whose uses can be told from the other uses of `x`."""
    return ir.Reshape(x, x.shape)


def stopped(x: Node) -> Node:
    """The same bits. No gradient passes through a bitcast."""
    return ir.Pointwise("bitcast", (x,), x.dtype)


def is_marker(node: Node) -> bool:
    if isinstance(node, ir.Reshape):
        return sz.same(node.shape, node.source.shape)
    return ir.is_op(node, "bitcast") and node.dtype == node.operands[0].dtype
