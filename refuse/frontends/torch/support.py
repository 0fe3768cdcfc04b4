"""Which nodes stay with PyTorch, and why."""

from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from refuse.dtypes import holds_exactly
from refuse.frontends.torch import (  # noqa: F401  # importing translations fills the table
    elementwise,
    movement,
    nodes,
    reductions,
    scalars,
    table,
)
from refuse.frontends.torch.decompositions import decompositions
from refuse.frontends.torch.layouts import READERS
from refuse.frontends.torch.nodes import aten, example
from refuse.runtime.arrays.pytorch import FROM_TORCH

# The first entry with a word in an op's name says why there is no translation.
KINDS = {
    "attention": "attention has a kernel of its own in PyTorch",
    "conv pool": "refuse has no convolutions or pooling",
    "sort topk median kthvalue unique": "refuse does not sort",
    "scatter index_put index_add index_copy embedding_dense": "refuse does not scatter",
    "empty": "it only allocates",
}
COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)


def sort_out(
    graph: Graph, products: str, tf32: bool, judge: scalars.Judge
) -> tuple[set[Node], dict[Node, str]]:
    """The nodes that we translate, and for each other op on tensors the reason why we do not."""
    ours: set[Node] = set()
    reasons = {}
    for node in graph.nodes:
        if nodes.is_item(node):
            if node.args[0] in ours:
                ours.add(node)
        elif isinstance(node.target, torch._ops.OperatorBase) and nodes.tensors(node):
            reason = _overflow(node, judge) or _obstacle(node)
            if not reason and nodes.is_product(node) and products != "all":
                reason = _why_not_multiply(node, tf32) if products == "auto" else "products='none'"
            if reason:
                reasons[node] = reason
            else:
                ours.add(node)
    return ours, reasons


def _obstacle(node: Node) -> str | None:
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
    if node.kwargs.get("pin_memory"):
        return "it pins memory"
    indices = filter(None, node.args[1]) if node.target is aten.index.Tensor else ()
    if any(example(x).dtype in (torch.bool, torch.uint8) for x in indices):
        return "the size of its result depends on a mask"
    users = () if nodes.is_view(node) else (x for view in nodes.views(node) for x in view.users)
    if any(map(_reads_storage, users)) and not all(map(nodes.is_compact, nodes.tensors(node))):
        return "as_strided reads the gaps in its result"
    return _why_not_overwrite(node.args[0]) if nodes.written(node) else None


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


def _reads_storage(node: Node) -> bool:
    return nodes.is_op(node) and node.target.overloadpacket.__name__ in READERS


def _why_not_overwrite(target: Node) -> str | None:
    """Kernels take their arguments to be apart in memory, unless they see the views themselves."""
    if target.op != "placeholder":
        return "it writes into a view or an intermediate"
    aliases = (view for view in nodes.views(target) if nodes.is_op(view))
    if any(table.lookup(view.target) is None for view in aliases):
        return "it writes into a tensor that PyTorch takes views of"
    return None


def _why_not_multiply(product: Node, tf32: bool) -> str | None:
    """We take a product if its kernel can do more than multiply, or cuBLAS would be slow."""
    result = example(product)
    if not _multiplies_on_gpu(product):
        return "on the CPU, nothing fuses with a product"
    is_tf32 = tf32 and result.dtype == torch.float32
    if not is_tf32 and result.dtype not in (torch.float16, torch.bfloat16):
        return f"without tensor cores, cuBLAS multiplies {result.dtype} faster"
    sizes = (nodes.typical(n) for n in example(product.args[-1]).shape[-2:])
    rows = nodes.typical(result.shape[-2]) if example(product.args[-2]).stride(-1) != 1 else 0
    if any(n * result.itemsize % 16 for n in (*sizes, rows)) or _has_epilogue(product):
        return None
    return "the product has nothing to fuse with"


def _has_epilogue(product: Node) -> bool:
    """Whether elementwise work on the product leads to a value that must be stored anyway.

    Work that also waits for a reduction or a slice of the product belongs to a later kernel.
    """
    fused = {product}
    later: set[Node] = set()
    for node in sorted(nodes.closure([product], _followers) - {product}):
        is_alike = nodes.size(node) == nodes.size(product)
        keeps_place = is_alike and (nodes.is_elementwise(node) or nodes.is_view(node))
        if keeps_place and later.isdisjoint(node.all_input_nodes):
            fused.add(node)
        else:
            later.add(node)
    return any(
        any(map(_needs_memory, nodes.readers(node)))
        for node in fused - {product}
        if not nodes.is_view(node) and example(node).itemsize <= example(product).itemsize
    )


def _followers(node: Node) -> set[Node]:
    """The users that might share a kernel with a node. A stored value is not followed far."""
    return {user for user in node.users if not _needs_memory(user)}


def _needs_memory(user: Node) -> bool:
    op = user.args[0] if nodes.is_item(user) else user
    return not nodes.is_op(op) or nodes.is_product(op) or table.lookup(op.target) is None


def _multiplies_on_gpu(product: Node) -> bool:
    return example(product).is_cuda
