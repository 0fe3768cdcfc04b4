"""Small changes to an FX graph that make its regions simpler, faster or more exact."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from refuse.frontends.torch import nodes
from refuse.frontends.torch.nodes import aten, example
from refuse.frontends.torch.region import MIN_PADDED_ROW

EXTREMES = (aten.amax.default, aten.amin.default, aten.max.default, aten.min.default)


def preserve_saved_arguments(forward: Graph, results: int) -> None:
    """If the forward pass overwrites an argument that it also saves, it must save a copy."""
    saved = {nodes.base(x) for x in forward.output_node().args[0][results:] if isinstance(x, Node)}
    for write in forward.find_nodes(op="call_function", target=aten.copy_.default):
        if (old := write.args[0]) in saved and old.op == "placeholder":
            _copied(old)
            write.update_arg(0, old)


def save_operands_of_extremes(joint: Graph) -> None:
    """The gradient of a maximum goes to the elements that equal it, so those must keep their bits.

    Computed again, a product might join an FMA that it did not before, and then none would.
    """
    for extreme in (node for node in joint.nodes if node.target in EXTREMES):
        if any(reader.target is aten.eq.Tensor for reader in nodes.readers(extreme)):
            source = nodes.base(extreme.args[0])
            if source.target is aten.abs.default:  # which a norm's gradient takes for itself
                source = nodes.base(source.args[0])
            if nodes.is_op(source):
                source.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def recompute_signs(joint: Graph) -> None:
    """ReLU's gradient tests its result. After a norm, it had better test the norm's input again:
    the norm's own gradient reads that anyway, so the result need not be read at all."""
    tangents = (x for x in joint.find_nodes(op="placeholder") if x.name.startswith("tangents"))
    backward = nodes.closure(tangents, lambda node: set(node.users))
    for test in joint.find_nodes(op="call_function", target=aten.le.Scalar):
        relu, limit = test.args
        while relu.target is aten.alias.default:
            relu = relu.args[0]
        is_gradient = relu.target is aten.relu.default and limit == 0 and backward >= {*test.users}
        if is_gradient and _is_normalized(relu.args[0]):
            test.update_arg(0, relu.args[0])


def _is_normalized(value: Node) -> bool:
    """Whether it is one tensor of its size, shifted and scaled, whose statistics are taken."""

    def operands(node: Node) -> set[Node]:
        is_affine = nodes.is_cast(node) or nodes.name(node) in ("add", "sub", "mul")
        return {x for x in node.all_input_nodes if is_affine and nodes.size(x) == nodes.size(value)}

    path = nodes.closure([value], operands)
    has_one_source = sum(not operands(node) for node in path) == 1
    path |= {user for node in path for user in node.users if nodes.is_cast(user)}
    return has_one_source and any(nodes.name(x) == "var_mean" for node in path for x in node.users)


def widen_totals(joint: Graph) -> None:
    """A 16-bit total that is divided by is saved in float32, as is one that is divided by it.

    A weighted mean is in range long after the sum of its weights has overflowed.
    """
    for quotient in joint.find_nodes(op="call_function", target=aten.div.Tensor):
        narrow = example(quotient)
        if not (_is_half_total(quotient.args[1]) and narrow.dtype.itemsize == 2):
            continue
        for total in filter(_is_half_total, quotient.all_input_nodes):
            wide = nodes.insert_after(total, aten.sum.default, total.args, {"dtype": torch.float32})
            wide.meta["val"] = example(total).float()
            quotient.replace_input_with(total, wide)
        if narrow.ndim == 0:  # else its axes outrank the totals, and it has 16 bits as before
            options = {"dtype": narrow.dtype}
            rounded = nodes.insert_after(quotient, aten._to_copy.default, (quotient,), options)
            quotient.replace_all_uses_with(rounded, lambda user, new=rounded: user is not new)
            quotient.meta["val"] = narrow.float()


def _is_half_total(node: Any) -> bool:
    is_total = isinstance(node, Node) and node.target is aten.sum.default
    return is_total and example(node).dtype in nodes.HALVES


def align_operands(graph: Graph, ours: set[Node]) -> None:
    """Copy a misaligned argument once for all the products that read it, and not once for each.

    Only our products read the copy, so its region is free to pad its rows.
    """
    for node in graph.find_nodes(op="placeholder"):
        readers = nodes.readers(node)
        is_shared = len(readers) > 1 and all(map(nodes.is_product, readers))
        if is_shared and nodes.is_private(node, ours) and _is_misaligned(example(node)):
            ours.add(_copied(node))


def _is_misaligned(tensor: Tensor) -> bool:
    """Whether it has rows that are long enough to be padded, and that start off 16 bytes."""
    if tensor.ndim < 2:
        return False
    row = nodes.row_bytes(tensor)
    return row > MIN_PADDED_ROW and row % 16 != 0


def _copied(node: Node) -> Node:
    users = list(node.users)
    with node.graph.inserting_before(min(users)):
        copy = node.graph.call_function(aten.clone.default, (node,))
    copy.meta = dict(node.meta)
    for user in users:
        user.replace_input_with(node, copy)
    return copy
