"""Cuts that the user forces, to see what a fusion is worth."""

from refuse import ir
from refuse.errors import ArgumentError
from refuse.ir import New, Node


def cut_after(graph: ir.Graph, where: object) -> ir.Graph:
    """End a kernel after each op or `nn` function that is named `where`, or after that line."""
    nodes, users = graph.nodes, ir.users_of(graph.nodes)
    named = {node for node in nodes if where in _names(node)}
    inside = set(named)  # and the views between them
    for node in reversed(nodes):
        if isinstance(node, ir.View) and users[node] and inside.issuperset(users[node]):
            inside.add(node)
    ends = {node for node in named if not inside.issuperset(users[node])}
    if not ends:
        known = {name for node in nodes if users[node] for name in _names(node)}
        message = f"cannot force a cut after {where!r}: no later work reads a value made there"
        hint = f"name an op or a line, out of {', '.join(sorted(map(repr, known))) or 'none'}"
        raise ArgumentError(message, hint=hint)
    stored: dict[Node, Node] = {}  # for users on the other side of the cut

    def rule(node: Node, new: New) -> Node:
        rebuilt = ir.rebuilt(node, new if node in inside else stored.__getitem__)
        stored[node] = ir.Copy(rebuilt, boundary=True) if node in ends else rebuilt
        return rebuilt

    return ir.rewrite(graph, rule)


def _names(node: Node) -> list[object]:
    if not isinstance(node, ir.Pointwise | ir.Reduce | ir.Scan | ir.Matmul):
        return []
    op = ir.op_name(node)
    return list(filter(None, [op, node.origin.line, node.origin.call] if node.origin else [op]))
