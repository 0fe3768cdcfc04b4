"""From a group of an FX graph's nodes to a `Region`, which refers to that graph no more."""

from typing import Any

import torch
from torch import fx

from refuse.frontends.torch import nodes
from refuse.frontends.torch.nodes import example
from refuse.frontends.torch.partition import Group
from refuse.frontends.torch.region import Instruction, Region, Result, Slot
from refuse.frontends.torch.settings import Settings
from refuse.runtime.arrays.pytorch import FROM_TORCH
from refuse.runtime.lru import LRUCache

MAX_REGIONS = 4096

# Keywords that only describe an op's result, as its fake tensor does too.
DESCRIPTIVE = {"dtype", "layout", "device", "pin_memory", "memory_format", "requires_grad"}

_regions: LRUCache[Region] = LRUCache(MAX_REGIONS)


def may_be_padded(node: fx.Node, ours: set[fx.Node]) -> bool:
    """Whether only we see this result of ours, and a product would like its rows aligned."""
    is_operand = any(map(nodes.is_product, nodes.readers(node)))
    return node in ours and is_operand and nodes.is_private(node, ours)


def region_of(group: Group, ours: set[fx.Node], settings: Settings) -> tuple[Region, list[fx.Node]]:
    """The region, which equal groups share, and the nodes that are its arguments."""
    own: Any = nodes.device(group.outputs[0])
    operands = dict.fromkeys(x for node in group.members for x in node.all_input_nodes)
    inside = set(group.members)
    outside = [x for x in operands if x not in inside]
    tensors = [x for x in outside if nodes.device(x) == own]
    scalars = [x for x in outside if nodes.device(x) not in (own, None)]
    arguments = tensors + scalars + [x for x in outside if nodes.device(x) is None]
    slots = {node: Slot(k) for k, node in enumerate(arguments + group.members)}

    def instruction(node: fx.Node) -> Instruction:
        kwargs = {name: x for name, x in node.kwargs.items() if name not in DESCRIPTIVE}
        kwargs.pop("non_blocking", None)
        args, kwargs = fx.map_arg((node.args, kwargs), slots.get)
        dtype = FROM_TORCH[nodes.tensors(node)[0].dtype]
        return Instruction(node.target, dtype, args, kwargs, nodes.origin(node))

    def result(node: fx.Node) -> Result:
        padded = may_be_padded(node, ours)
        overwrites = slots[node.args[0]] if nodes.written(node) else None
        return Result(slots[node], nodes.memory_order(example(node)), padded, overwrites)

    instructions, results = list(map(instruction, group.members)), list(map(result, group.outputs))
    device = settings.device if settings.device and own.type == "cpu" else str(own)
    numbers = [n for x in tensors for n in (*example(x).shape, *example(x).stride())]
    symbolic = any(isinstance(n, torch.SymInt) for n in (*numbers, *map(example, outside)))
    tuned = settings.tuned and own.type == "cuda" and not symbolic  # or each size would be planned
    counts = len(tensors), len(scalars)
    region = Region(device, settings.tf32, *counts, instructions, results, symbolic, tuned)
    key = repr(region)
    return _regions.get(key) or _regions.put(key, region), arguments
