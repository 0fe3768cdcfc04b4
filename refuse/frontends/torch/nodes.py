"""Helpers for the nodes of an FX graph, and the fake tensors that they carry."""

import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node

from refuse.errors import Origin

aten = torch.ops.aten

PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
HALVES = (torch.float16, torch.bfloat16)
UNKNOWN_SIZE = 1024  # taken for a size that depends on data


def example(node: Node) -> Any:
    """A fake tensor, a tuple of them, a symbolic number, or None."""
    return node.meta.get("val")


def traced(node: Node) -> Any:
    """The same in Dynamo's graph, which comes before AOTAutograd's."""
    return node.meta.get("example_value")


def traced_code() -> list[CodeType]:
    """The function that is being compiled, and then those that it calls."""
    context = TracingContext.try_get()
    return context.traced_code if context else []


def name(node: Node) -> str:
    """That of the method, function or op which the node calls."""
    called = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    return called.partition(".")[0]


def modules(module: GraphModule) -> list[GraphModule]:
    """It, and then the bodies of its checkpoints and its control flow."""
    return [each for each in module.modules() if isinstance(each, GraphModule)]


def named_calls(module: GraphModule, function: Any, parameters: Sequence[str]) -> list[Node]:
    """Turns the function's arguments into keywords, and lists its calls on plain tensors."""
    found = [x for each in modules(module) for x in each.graph.nodes if x.target is function]
    for call in found:
        call.args, call.kwargs = (), dict(zip(parameters, call.args, strict=False)) | call.kwargs
    return [x for x in found if all(map(_is_plain, map(traced, (x, *x.all_input_nodes))))]


def _is_plain(value: Any) -> bool:
    is_number = isinstance(value, int | float | torch.SymInt | torch.SymFloat)
    return is_number or (isinstance(value, FakeTensor) and has_memory(value))


def has_memory(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and torch._C._has_storage(value) and not value.is_nested


def memory(tensor: torch.Tensor) -> int:
    """A number that it shares with its views, and with nothing else."""
    return torch._C._storage_id(tensor)


def span(tensor: torch.Tensor) -> int:
    """The elements from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((n - 1) * step for n, step in steps) if tensor.numel() else 0


def tensors(node: Node) -> list[torch.Tensor]:
    value = example(node)
    values = value if isinstance(value, tuple | list) else [value]
    return [x for x in values if isinstance(x, torch.Tensor)]


def typical(size: Any) -> int:
    """The value that a size had when it was traced. Asking for it this way adds no guard."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    formula = size.node.expr
    return int(formula.subs(dict.fromkeys(formula.free_symbols, UNKNOWN_SIZE)))


def shape_of(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(map(typical, tensor.shape))


def size(node: Node) -> int:
    return max((math.prod(shape_of(x)) for x in tensors(node)), default=0)


def is_fixed(tensor: torch.Tensor) -> bool:
    """Whether it lies alike in every call."""
    numbers = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    return all(isinstance(n, int) for n in numbers)


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The axes, slowest first."""
    keys = [(typical(tensor.stride(k)), typical(n) > 1) for k, n in enumerate(tensor.shape)]
    return tuple(sorted(range(tensor.ndim), key=keys.__getitem__, reverse=True))


def is_compact(tensor: torch.Tensor) -> bool:
    """Whether it fills its storage, as our results do."""
    room = typical(tensor.untyped_storage().nbytes()) // tensor.itemsize
    return room == math.prod(shape_of(tensor))


def row_bytes(tensor: torch.Tensor) -> int:
    """The length of its fastest axis."""
    return typical(tensor.shape[memory_order(tensor)[-1]]) * tensor.itemsize


def device(node: Node) -> torch.device | None:
    return next((x.device for x in tensors(node)), None)


def origin(node: Node) -> Origin:
    """The innermost line outside PyTorch that made the node, or the op that it is a gradient of."""
    frames = re.findall(r'^ *File "(.*)", line (\d+)', node.stack_trace or "", re.MULTILINE)
    library = os.path.dirname(torch.__file__) + os.sep
    outside = [frame for frame in frames if not frame[0].startswith(library)]
    file, line = (outside or frames or [("<torch.compile>", 1)])[-1]
    return Origin(file, int(line))


def is_op(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)


def is_item(node: Node) -> bool:
    """Whether the node picks one result of an op that has several."""
    return node.target is operator.getitem


def is_view(node: Node) -> bool:
    if is_item(node):
        return is_view(node.args[0])
    return is_op(node) and (node.target.is_view or node.target is aten._unsafe_view.default)


def is_product(node: Node) -> bool:
    return is_op(node) and node.target.overloadpacket in PRODUCTS


def is_attention(node: Node) -> bool:
    """Of the kind that is ours: see `attention`."""
    return is_op(node) and node.target.name() == "refuse::attend"


def shrinks(node: Node) -> bool:
    """Whether this is a reduction, which is best done while its operand is being read anyway."""
    op = node.args[0] if is_item(node) else node
    largest = max(map(size, op.all_input_nodes), default=0)
    return size(node) < largest and not is_product(node)


def is_elementwise(node: Node) -> bool:
    return is_cast(node) or (is_op(node) and torch.Tag.pointwise in node.target.tags)


def is_cast(node: Node) -> bool:
    return node.target in (aten._to_copy.default, torch.ops.prims.convert_element_type.default)


def has_mask(indices: Iterable[Node | None]) -> bool:
    """Whether any index of an `index` or an `index_put` picks elements by truth values."""
    return any(example(x).dtype in (torch.bool, torch.uint8) for x in indices if x is not None)


def arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Each parameter of an op's schema, with what a call gives for it, or else None."""
    for k, parameter in enumerate(op._schema.arguments):
        yield parameter, args[k] if k < len(args) else kwargs.get(parameter.name)


def written(node: Node) -> list[Node]:
    """The arguments that the node writes into."""
    if not (is_op(node) and node.target._schema.is_mutable):
        return []
    found: list[Node] = []
    for parameter, given in arguments(node.target, node.args, node.kwargs):
        if parameter.alias_info and parameter.alias_info.is_write:
            torch.fx.map_arg(given, found.append)
    return found


def base(node: Node) -> Node:
    """The tensor whose memory this one is a view of, or else itself."""
    while is_view(node):
        node = node.args[0]
    return node


def views(node: Node) -> Iterator[Node]:
    """The node, and all views of it."""
    waiting = [node]
    while waiting:
        view = waiting.pop()
        yield view
        waiting += [user for user in view.users if is_view(user) and user.args[0] is view]


def readers(node: Node) -> list[Node]:
    """The nodes that use a tensor's elements, directly or through views."""
    return [user for view in views(node) for user in view.users if not is_view(user)]


def is_private(node: Node, ours: set[Node]) -> bool:
    """Whether PyTorch never sees the tensor, which leaves its layout to us."""
    return all(ours.issuperset(view.users) for view in views(node))


def insert_after(
    node: Node, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
) -> Node:
    """A new call, which has the node's fake tensor and its line."""
    with node.graph.inserting_after(node):
        new = node.graph.call_function(function, args, kwargs)
    new.meta = dict(node.meta)
    return new


def closure(start: Iterable[Node], step: Callable[[Node], set[Node]]) -> set[Node]:
    """The nodes at the start, and all that any number of steps reach."""
    found = set(start)
    waiting = list(found)
    while waiting:
        new = step(waiting.pop()) - found
        found |= new
        waiting += new
    return found
