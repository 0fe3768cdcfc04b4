"""What a CUDA graph could not repeat."""

import torch
from torch.fx import GraphModule, Node

from refuse.frontends.torch import nodes
from refuse.frontends.torch.layouts import READERS
from refuse.frontends.torch.nodes import example

_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_COPIES = {"_to_copy", "copy", "copy_", "device_put"}
_MOVING = {"set_", "resize_", "resize_storage_bytes_"}
_STRAIGHT = {"invoke_subgraph", "auto_functionalized", "auto_functionalized_v2", "flex_attention"}
_STRAIGHT |= {"triton_kernel_wrapper_functional", "flex_attention_backward"}


def why_not_record(module: GraphModule, gpus: int) -> tuple[Node, str] | None:
    for node in (node for each in nodes.modules(module) for node in each.graph.nodes):
        if node.op == "call_function" and (reason := _obstacle(node)):
            return node, f"{nodes.name(node)} {reason}"
    output = module.graph.output_node()
    for node in output.all_input_nodes:
        if _is_on_host(node):
            return node, "it returns a tensor on the CPU"
    for node in (*module.graph.find_nodes(op="placeholder"), *output.all_input_nodes):
        if any(x.is_conj() or x.is_neg() or not nodes.has_memory(x) for x in nodes.tensors(node)):
            return node, "it takes, returns or saves a tensor that is more than its memory"
    return (output.prev, "it uses several GPUs") if gpus > 1 else None


def _obstacle(node: Node) -> str | None:
    name, operands = nodes.name(node), node.all_input_nodes
    if isinstance(node.target, torch._ops.HigherOrderOperator) and name not in _STRAIGHT:
        return "runs on the host"
    op = node.args[0] if name.startswith("auto_functionalized") else node.target
    if not isinstance(op, torch._ops.OpOverload):
        return None
    if torch.Tag.cudagraph_unsafe in op.tags or "c10d" in op.namespace or _is_a_solver(name):
        return "cannot be recorded"
    if name in READERS and nodes.base(operands[0]).op == "placeholder":
        return "reads the memory around an argument"
    if name.startswith("_scaled_dot_product_efficient_attention") and _has_dropout(node):
        return "keeps the seed of its dropout on the host"
    if name in _MOVING:
        return "moves a tensor"
    if not _keeps_to_numbers_on_the_host(node, op):
        return "works on the CPU"
    has_mask = any(example(x).dtype == torch.bool for x in operands[1:] if nodes.tensors(x))
    waits = _WAITING.intersection(op.tags) and (name != "index" or has_mask)
    return "waits for a value from the GPU" if waits and any(map(_is_on_gpu, operands)) else None


def _keeps_to_numbers_on_the_host(node: Node, op: torch._ops.OpOverload) -> bool:
    """Tensors of rank 0 there are as good as the numbers by which a recording is found."""
    involved = [node, *node.all_input_nodes]
    hosted = [x for each in filter(_is_on_host, involved) for x in nodes.tensors(each)]
    is_transfer = nodes.name(node) in _COPIES and any(map(_is_on_gpu, involved))
    changes = torch.Tag.nondeterministic_seeded in op.tags or nodes.written(node)
    is_plain = not (is_transfer or (changes and _is_on_host(node)))
    return not hosted or (is_plain and all(x.ndim == 0 for x in hosted))


def _is_a_solver(name: str) -> bool:
    """These check on the host whether they succeeded, and do not recover from a failed capture."""
    return name.removeprefix("_").startswith(("linalg_", "cholesky")) and "norm" not in name


def _is_on_gpu(node: Node) -> bool:
    return any(x.is_cuda for x in nodes.tensors(node))


def _is_on_host(node: Node) -> bool:
    return nodes.device(node) == torch.device("cpu")


def _has_dropout(node: Node) -> bool:
    given = nodes.arguments(node.target, node.args, node.kwargs)
    return any(value for parameter, value in given if parameter.name == "dropout_p")
