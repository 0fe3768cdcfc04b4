"""Which nodes stay with PyTorch, and why."""

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from refuse.dtypes import holds_exactly
from refuse.frontends.torch import (  # noqa: F401  # importing translations fills the table
    elementwise,
    movement,
    nodes,
    products,
    reductions,
    scalars,
    table,
    windows,
)
from refuse.frontends.torch.decompositions import decompositions
from refuse.frontends.torch.layouts import READERS
from refuse.frontends.torch.nodes import aten, example
from refuse.frontends.torch.scatters import why_not_scatter
from refuse.frontends.torch.settings import Settings
from refuse.runtime.arrays.pytorch import FROM_TORCH

# The first entry with a word in an op's name says why there is no translation.
KINDS = {
    "attention": "attention has a kernel of its own in PyTorch",
    "conv": "refuse has no convolutions",
    "pool": "PyTorch is faster on windows like these",
    "sort topk median kthvalue unique": "refuse does not sort",
    "empty": "it only allocates",
}
CONTROL_FLOW = (
    "cond",
    "while_loop",
    "while_loop_stack_output",
    "invoke_subgraph",
    "map_impl",
    "scan",
)
COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)


class Shares(NamedTuple):
    ours: set[Node]
    reasons: dict[Node, str]  # for each other op on tensors
    chains: products.Chains


def sort_out(graph: Graph, settings: Settings, judge: scalars.Judge) -> Shares:
    ops = [x for x in graph.nodes if isinstance(x.target, torch._ops.OperatorBase)]
    found = {
        node: _overflow(node, judge) or _obstacle(node, settings.is_on_gpu(node))
        for node in ops
        if nodes.tensors(node)
    }

    def translated() -> set[Node]:
        able = {node for node, reason in found.items() if not reason}
        return able | {user for node in able for user in node.users if nodes.is_item(user)}

    chains = products.find_chains(graph, translated())
    for node in filter(nodes.is_product, translated()):
        found[node] = products.why_not_multiply(node, settings, chains)
    return Shares(translated(), {node: why for node, why in found.items() if why}, chains)


def _obstacle(node: Node, on_gpu: bool) -> str | None:
    if nodes.name(node) in CONTROL_FLOW:
        return "it only calls its bodies, which are compiled"
    if not nodes.is_op(node):
        return "it runs a graph or a kernel of its own"
    if table.lookup(node.target) is None:
        return _kind(node)
    for tensor in (x for each in (node, *node.all_input_nodes) for x in nodes.tensors(each)):
        if tensor.dtype not in FROM_TORCH:
            return f"refuse has no {tensor.dtype}"
        plain = tensor.layout == torch.strided and not tensor.is_neg() and not tensor.is_nested
        if not plain or tensor.device.type not in ("cpu", "cuda"):
            return "a tensor is not plain memory of a CPU or a CUDA GPU"
    for operand in node.all_input_nodes:
        for tensor in nodes.tensors(operand):
            is_scalar = tensor.ndim == 0 and tensor.device.type == "cpu"
            if tensor.device != nodes.device(node) and not is_scalar:
                return "it copies between devices"
    if node.target is aten.view.dtype and torch.bool in (node.args[1], example(node.args[0]).dtype):
        return "our truth values are 0 or 1, and these bytes may be anything"
    if node.kwargs.get("pin_memory"):
        return "it pins memory"
    if node.target is aten.index.Tensor and nodes.has_mask(node.args[1]):
        return "the size of its result depends on a mask"
    if _has_gaps_that_are_read(node):
        return "as_strided reads the gaps in its result"
    reason = _why_not_overwrite(node.args[0]) if nodes.written(node) else None
    return reason or why_not_scatter(node, on_gpu)


def _overflow(node: Node, judge: scalars.Judge) -> str | None:
    """Why an op that we would translate, or PyTorch decompose, cannot take its numbers."""
    is_known = nodes.is_op(node) and (table.lookup(node.target) or node.target in decompositions())
    dtypes = [x.dtype for each in (node, *node.all_input_nodes) for x in nodes.tensors(each)]
    if not (is_known and all(each in FROM_TORCH for each in dtypes)):
        return None
    args, kwargs = map_arg((node.args, node.kwargs), example)
    dtype = dtypes[0]
    if node.target.overloadpacket in COMPARISONS:
        dtype = torch.result_type(*map(_without_symbols, args))
    if node.target is aten.masked_fill.Tensor and not dtype.is_floating_point:
        may_wrap = not holds_exactly(FROM_TORCH[dtype], FROM_TORCH[args[2].dtype])
        return f"its value may not fit in {dtype}" if may_wrap else None
    if scalars.all_fit(node.target, args, kwargs, dtype, judge):
        return None
    return f"a number does not fit in {dtype}"


def _without_symbols(operand: Any) -> Any:
    """What promotes alike, and can be looked at without a guard."""
    if isinstance(operand, torch.Tensor):
        return torch.empty((1,) * operand.ndim, dtype=operand.dtype, device="meta")
    return 0.0 if isinstance(operand, float | torch.SymFloat) else 0


def _kind(node: Node) -> str:
    if torch.Tag.nondeterministic_seeded in node.target.tags and "attention" not in node.name:
        return "random numbers come from PyTorch's generator"
    name = node.target.__name__
    found = (reason for words, reason in KINDS.items() if any(w in name for w in words.split()))
    return next(found, "refuse has no translation for it")


def _has_gaps_that_are_read(node: Node) -> bool:
    if nodes.is_view(node):
        return False
    users = (user for view in nodes.views(node) for user in view.users)
    is_read_as_memory = any(nodes.is_op(x) and nodes.name(x) in READERS for x in users)
    return is_read_as_memory and not all(map(nodes.is_compact, nodes.tensors(node)))


def _why_not_overwrite(target: Node) -> str | None:
    """Kernels take their arguments to be apart in memory, unless they see the views themselves."""
    if target.op != "placeholder":
        return "it writes into a view or an intermediate"
    aliases = (view for view in nodes.views(target) if nodes.is_op(view))
    if any(table.lookup(view.target) is None for view in aliases):
        return "it writes into a tensor that PyTorch takes views of"
    return None
