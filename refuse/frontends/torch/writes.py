"""Writing into an argument where the program did, so that only what changes is touched.

AOTAutograd makes each write a new tensor, gives that to later readers, and copies the last one
into the argument at the very end. For a cache that would be two copies of all of it.
"""

from typing import Any

from torch import Tensor
from torch.fx import Graph, Node, map_arg

from refuse.frontends.torch import nodes
from refuse.frontends.torch.nodes import aten, example
from refuse.frontends.torch.scatters import SCATTERS, kind

# Each of these updates the part of a tensor that a view with the same arguments reads.
VIEWS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}


def write_in_place(graph: Graph) -> set[int]:
    """Returns the positions of the arguments that are now written before the end."""
    written = set()
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        argument, updates = copy.args[0], _updates(copy)
        copy.replace_all_uses_with(argument)  # which it returns
        if not updates:
            continue
        graph.erase_node(copy)
        written.add(argument)
        for update in updates:
            users = list(update.users)
            _write(update)
            for user in users:
                user.replace_input_with(update, argument)
    graph.eliminate_dead_code(lambda node: not nodes.is_op(node) or node.is_impure())
    return {k for k, node in enumerate(graph.find_nodes(op="placeholder")) if node in written}


def keep_apart(args: list[Any], written: set[int]) -> None:
    """Dynamo does not notice when arguments come to share memory. Readers then get a copy."""
    storages = {nodes.memory(args[k]) for k in written}
    for k, x in enumerate(args):
        if k not in written and nodes.has_memory(x) and nodes.memory(x) in storages:
            args[k] = x.clone() if any(_overlap(x, args[j]) for j in written) else x


def _overlap(a: Tensor, b: Tensor) -> bool:
    a_end, b_end = (x.data_ptr() + nodes.span(x) * x.itemsize for x in (a, b))
    return a.data_ptr() < b_end and b.data_ptr() < a_end


def _is_update(node: Node) -> bool:
    is_functional = nodes.is_op(node) and not nodes.written(node)
    return is_functional and (node.target in VIEWS or kind(node) in SCATTERS)


def _updates(copy: Node) -> list[Node]:
    """The partial updates that lead from an argument to its new value, if it may take each."""
    argument, node = copy.args[:2]
    found = []
    while _is_update(node):
        old, inner = node.args[0], _innermost(node)
        is_read_later = any(reader > node and reader is not copy for reader in nodes.readers(old))
        is_own_source = old in map(nodes.base, inner.all_input_nodes[1:])
        is_returned = any(reader.op == "output" for reader in nodes.readers(node))
        if is_read_later or is_returned or (is_own_source and not _is_box(node)):
            return []
        found.append(node)
        node = old
    return found[::-1] if node is argument and argument.op == "placeholder" else []


def _innermost(update: Node) -> Node:
    """A write into a view is an update of that view, which is then put back in its place."""
    while update.target in VIEWS:
        whole, inner, *place = update.args
        if not _is_update(inner) or len(inner.users) != 1:
            break
        view = inner.args[0]
        if view.target is not VIEWS[update.target] or [*view.args] != [whole, *place]:
            break
        update = inner
    return update


def _is_box(update: Node) -> bool:
    return update.target in VIEWS and _innermost(update) is update


def _write(update: Node) -> None:
    """Our passes find the box that a slice changes. What is written through a view is PyTorch's."""
    inner, graph = _innermost(update), update.graph
    target, *others = inner.args

    def call(op: object, *args: object, like: object) -> Node:
        with graph.inserting_before(update.next if _is_box(update) else update):
            new = graph.call_function(op, args, inner.kwargs)
        new.meta = inner.meta | {"val": like}
        return new

    if _is_box(update):
        call(aten.copy_.default, target, update, like=example(target))
    elif inner.target in VIEWS:
        source, *place = others
        view = VIEWS[inner.target]
        with example(target).fake_mode:
            fake = view(example(target), *map_arg(place, example))
        call(aten.copy_.default, call(view, target, *place, like=fake), source, like=fake)
    else:
        in_place = getattr(aten, kind(inner) + "_")
        overload = inner.target._overloadname.replace("hacked_twin", "default")
        call(getattr(in_place, overload), target, *others, like=example(target))
