"""Which scatters write straight into their target, and so touch only their own elements.

Any other starts from a copy. The target must be an argument that the function writes into, or an
earlier scatter, and whatever else reads it must have run by then.
"""

from collections.abc import Mapping

from refuse import ir, sizes as sz
from refuse.graph import scatters
from refuse.ir import LOOPS, Node

REASON = "a scatter is about to write over what it reads"


def scatters_in_place(
    graph: ir.Graph, chosen: Mapping[Node, str]
) -> tuple[set[Node], dict[Node, str]]:
    """Those scatters, and the further stages that keep what is read before them."""
    cuts: dict[Node, dict[Node, str]] = {}
    for node in graph.live:
        if isinstance(node, ir.Scatter) and isinstance(node.target, ir.Input | ir.Scatter):
            is_kept = isinstance(node.target, ir.Scatter) and node.target in graph.results
            if not is_kept and (found := _early_reads(graph, node, chosen)) is not None:
                cuts[node] = dict.fromkeys(found, REASON)
    chains = map(scatters.into_argument, graph.outputs)
    own = {node for chain in chains if cuts.keys() >= set(chain) for node in chain}
    kept = {x for x in cuts if x in own or isinstance(x.operands[0], ir.Scatter)}
    return kept, {value: why for node in kept for value, why in cuts[node].items()}


def _early_reads(
    graph: ir.Graph, node: ir.Scatter, chosen: Mapping[Node, str]
) -> list[Node] | None:
    """What to store, so that no later kernel reads the target. None if a copy is cheaper."""
    old, path = node.target, set(scatters.path(node.positions))

    def is_too_late(user: Node) -> bool:
        return user.serial >= node.serial or user in path

    users = list(graph.users[old])
    users.remove(node)
    if any(map(is_too_late, users)):
        return None
    inlined, stack = set[Node](), users  # the values that read it wherever they are evaluated
    while stack:
        value = stack.pop()
        if not (value in inlined or value in chosen or isinstance(value, LOOPS)):
            inlined.add(value)
            stack += (user for user in graph.users[value] if not is_too_late(user))
    ordered, late = sorted(inlined, key=lambda value: value.serial), set[Node]()
    for value in reversed(ordered):
        if any(is_too_late(user) or user in late for user in graph.users[value]):
            late.add(value)
    cuts, reading = [], {old}
    for value in ordered:
        if value in late and reading.intersection(value.operands):
            size, is_last = sz.estimate(value.size), any(map(is_too_late, graph.users[value]))
            if is_last and size > sz.estimate(old.size):
                return None
            if is_last or 2 * size <= sz.estimate(old.size):
                cuts.append(value)
            else:
                reading.add(value)
    return cuts
