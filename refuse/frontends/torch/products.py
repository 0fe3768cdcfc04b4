"""Which products are ours, and which of those share a region with what makes their operands."""

from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from refuse.frontends.torch import nodes, table
from refuse.frontends.torch.nodes import example
from refuse.frontends.torch.settings import Settings
from refuse.passes.chains.find import WIDEST_FOLD


@dataclass
class Chains:
    makers: set[Node]  # the products whose elements need never be stored
    folds: dict[Node, Node]  # those that fold such elements, each with the operand that holds them

    def __contains__(self, product: Node) -> bool:
        return product in self.makers or product in self.folds


def is_thin(product: Node) -> bool:
    """With one row or one column it is a reduction, and fuses as any other does."""
    return any(isinstance(n, int) and n == 1 for n in example(product).shape[-2:])


def find_chains(graph: Graph, able: set[Node]) -> Chains:
    """All that reads a maker's elements is a reduction, a lookup or one narrow product, which we
    are `able` to translate. Whether a chain then pays is for the planner to say."""
    chains = Chains(set(), {})
    products = [x for x in graph.nodes if x in able and nodes.is_product(x) and not is_thin(x)]
    for product in sorted(products, key=nodes.size, reverse=True):
        frame = nodes.closure([product], lambda x: set(filter(_keeps_elements, able & {*x.users})))
        readers = {user for node in frame for user in node.users} - frame
        own = set(filter(nodes.is_product, readers))
        is_free = len(own) <= 1 and not any(x in chains for x in (product, *own))
        is_large = all(nodes.size(product) > nodes.size(x) for x in readers)
        if readers <= able and is_free and is_large and all(_is_narrow(x, frame) for x in own):
            chains.makers.add(product)
            chains.folds |= {x: x.args[-2 if x.args[-2] in frame else -1] for x in own}
    return chains


def _keeps_elements(node: Node) -> bool:
    ends_the_frame = nodes.is_product(node) or nodes.shrinks(node) or nodes.written(node)
    return nodes.is_view(node) or not ends_the_frame


def _is_narrow(fold: Node, frame: set[Node]) -> bool:
    return nodes.typical(example(fold).shape[-1 if fold.args[-2] in frame else -2]) <= WIDEST_FOLD


def why_not_multiply(product: Node, settings: Settings, chains: Chains) -> str | None:
    """We take a product if its kernel can do more than multiply, or cuBLAS would be slow."""
    result = example(product)
    if settings.products != "auto":
        return "products='none'" if settings.products == "none" else None
    if not settings.is_on_gpu(product):
        return "on the CPU, nothing fuses with a product"
    if is_thin(product) or (product in chains and result.dtype != torch.float64):
        return None
    is_tf32 = settings.tf32 and result.dtype == torch.float32
    if not is_tf32 and result.dtype not in nodes.HALVES:
        return f"without tensor cores, cuBLAS multiplies {result.dtype} faster"
    left, right = map(example, product.args[-2:])
    row_lengths = [*right.shape[-2:]]
    if left.stride(-1) != 1:  # it is transposed
        row_lengths.append(result.shape[-2])
    is_misaligned = any(nodes.typical(n) * result.itemsize % 16 for n in row_lengths)
    if is_misaligned or _has_epilogue(product):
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
