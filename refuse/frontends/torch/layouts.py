"""Giving `as_strided` and its relatives the memory that the program expects them to read.

Our results have the strides that tracing predicts. From contiguous operands those are eager
mode's. From others they may not be, and nothing short of running an op tells which it has.

All this looks at Dynamo's graph, where `contiguous` and writes in place are still to be seen.
"""

import dis
import itertools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from refuse.frontends.torch import nodes
from refuse.index import dense_strides

READERS = {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter"}
READERS |= {"_reshape_alias", "resize_", "resize_as_"}
_QUESTIONS = {"stride", "is_contiguous"}


def settle_layouts(module: GraphModule) -> bool:
    """Whether the graph may be compiled. If not, it must run as it is. Either way it may change."""
    read = _read_as_memory(module)
    is_in_subgraph = any(map(_readers, nodes.modules(module)[1:]))
    is_hidden = is_in_subgraph or not all(map(_tensors, read))  # as under vmap
    if not read and not is_hidden:
        return True
    memory = _Memory(module)
    lineage = nodes.closure(read, memory.laid_out_after)
    may_move = any(map(memory.may_move_when_written, lineage))
    if not (is_hidden or may_move or any(map(memory.is_in_doubt, lineage))):
        return True
    if not _asks_for_strides():
        return False
    # Dynamo has answered with the predicted strides, and the program has built on the answer.
    if are_layouts_known(module):
        for owner in sorted(set(map(memory.owner, read))):
            hold_to_prediction(owner)
        module.recompile()
    return not may_move


def _read_as_memory(module: GraphModule) -> list[Node]:
    read = [node.all_input_nodes[0] for node in _readers(module)]
    stopped_early = getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False)
    if stopped_early and any(READERS.intersection(code.co_names) for code in nodes.traced_code()):
        # The reader may come after the break.
        read += filter(_tensors, module.graph.output_node().all_input_nodes)
    return read


def _readers(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if nodes.name(node) in READERS]


def _tensors(node: Node) -> list[Tensor]:
    value = nodes.traced(node)
    values = value if isinstance(value, tuple | list) else [value]
    return list(filter(nodes.has_memory, values))


class _Memory:
    """Which nodes share their memory."""

    def __init__(self, module: GraphModule) -> None:
        self.aliases: dict[Node, list[Node]] = {}
        by_storage: dict[Any, list[Node]] = defaultdict(list)
        for node in module.graph.nodes:
            value = nodes.traced(node)
            storage = nodes.memory(value) if nodes.has_memory(value) else node
            by_storage[storage].append(node)
            self.aliases[node] = by_storage[storage]

    def owner(self, node: Node) -> Node:
        return self.aliases[node][0]

    def laid_out_after(self, node: Node) -> set[Node]:
        """The operands whose layouts this node's may follow."""
        if nodes.name(node) == "contiguous" and self.owner(node) is node:
            return set()
        return {operand for operand in node.all_input_nodes if _tensors(operand)}

    def is_in_doubt(self, node: Node) -> bool:
        if _is_given(node) or self.owner(node) is not node:
            return False
        involved = (x for each in (node, *self.laid_out_after(node)) for x in _tensors(each))
        return not all(map(_is_contiguous, involved))

    def may_move_when_written(self, node: Node) -> bool:
        """AOTAutograd replaces a write by an op that makes a new tensor, in a layout of its own."""
        if not any(x._version for x in _tensors(node)):
            return False
        aliases = (alias for alias in self.aliases[node] if nodes.name(alias) not in READERS)
        is_contiguous = all(_is_contiguous(x) for alias in aliases for x in _tensors(alias))
        return not (is_contiguous and all(map(nodes.is_compact, _tensors(self.owner(node)))))


def _is_given(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def _is_contiguous(tensor: Tensor) -> bool:
    """Axes of size 1 count too, as their strides may speak for channels-last."""
    shape, strides = (tuple(map(nodes.typical, x)) for x in (tensor.shape, tensor.stride()))
    return strides == dense_strides(shape)


def are_layouts_known(module: GraphModule) -> bool:
    """After an op like `transpose_`, a fake tensor no longer shows the layout it was made with."""
    return not any(_changes_strides(x) for each in nodes.modules(module) for x in each.graph.nodes)


def _changes_strides(node: Node) -> bool:
    name = nodes.name(node)
    if not name.endswith("_"):
        return False
    op = getattr(getattr(nodes.aten, name, None), "default", None)
    return torch.Tag.inplace_view in getattr(op, "tags", ())


def hold_to_prediction(node: Node, trust: bool = False) -> None:
    """Copy it into the layout that Dynamo saw, unless we `trust` a later trace that has that."""
    fake = nodes.traced(node)
    if _is_given(node) or not (nodes.has_memory(fake) and nodes.is_compact(fake)):
        return
    users = list(node.users)
    held = nodes.insert_after(node, _in_order, (node, nodes.memory_order(fake), trust))
    for user in users:
        user.replace_input_with(node, held)


def _in_order(x: Tensor, order: tuple[int, ...], trust: bool) -> Tensor:
    if trust:
        held = x.permute(order).contiguous().permute([order.index(k) for k in range(x.ndim)])
        return nodes.aten._unsafe_view(held, held.shape)
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


# Dynamo leaves no node where the program asks for a layout, so only the bytecode tells.


def _asks_for_strides() -> bool:
    """Whether it asks about any tensor but its own arguments, whose strides are no prediction."""
    for depth, code in enumerate(nodes.traced_code()):
        instructions = list(dis.get_instructions(code))
        rebound = {each.argval for each in instructions if each.opname == "STORE_FAST"}
        arguments = set() if depth else set(code.co_varnames[: code.co_argcount]) - rebound
        for subject, each in itertools.pairwise(instructions):
            is_method = each.opname == "LOAD_METHOD" or "NULL|self" in each.argrepr
            is_argument = subject.opname.startswith("LOAD_FAST") and subject.argval in arguments
            if is_method and each.argval in _QUESTIONS and not is_argument:
                return True
    return False
