"""Tensors of Dynamo's graph that depend on no input, or on sizes alone, and how to work them out.

This graph is not functional yet, so a tensor also depends on whatever writes into its memory.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor, fx
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from refuse.frontends.torch import nodes
from refuse.frontends.torch.nodes import traced

# These look only at the shape, dtype and device of their first operand.
LIKE = {"new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"}


class Constants:
    def __init__(self, module: GraphModule) -> None:
        self.outer: dict[Node, Node] = {}  # what the arguments of checkpointed functions stand for
        self.position = {node: k for k, node in enumerate(self._walk(module))}
        self.aliases = defaultdict(list)
        for node in self.position:
            for memory in _memories(node):
                self.aliases[memory].append(node)
        given = enumerate(map(traced, module.graph.find_nodes(op="placeholder")))
        self.symbols = {x.node.expr: k for k, x in given if isinstance(x, SymInt)}
        self._writes: dict[Node, bool] = {}

    def _walk(self, module: GraphModule) -> Iterator[Node]:
        for node in module.graph.nodes:
            if _is_checkpoint(node):
                inner = module.get_submodule(node.args[0].target)
                pairs = zip(inner.graph.find_nodes(op="placeholder"), node.args[1:], strict=True)
                self.outer.update(pairs)
                yield from self._walk(inner)
            yield node

    def recipe(self, value: Node, reader: Node) -> tuple[Node, ...] | None:
        """The nodes to run for the value as `reader` sees it, unless an input has a part in it."""
        if reader not in self.position:  # it is in a body that may be called with other arguments
            return None
        needed = nodes.closure([value], lambda node: self._sources(node, self.position[reader]))
        ordered = sorted(needed, key=self.position.__getitem__)
        return tuple(ordered) if all(map(self._runs, ordered)) else None

    def _sources(self, node: Node, end: int) -> set[Node]:
        if _is_sizes(node) or not self._runs(node):
            return set()
        operands = [self.outer[node]] if node in self.outer else node.all_input_nodes
        aliases = (alias for memory in _memories(node) for alias in self.aliases[memory])
        users = (user for alias in aliases for user in alias.users if self.position[user] < end)
        writers = filter(self._may_write, users)
        is_alike = nodes.name(node) in LIKE and node.args and node.args[0] not in node.args[1:]
        return {*(operands[1:] if is_alike else operands), *writers}

    def _runs(self, node: Node) -> bool:
        """Whether its value follows from its operands and the graph's integer arguments."""
        leaves = tree_leaves(traced(node))
        sizes = [n for x in leaves for n in (x.shape if isinstance(x, Tensor) else [x])]
        symbols = (s for n in sizes if isinstance(n, SymInt) for s in n.node.expr.free_symbols)
        is_plain = all(nodes.has_memory(x) or isinstance(x, int | SymInt | None) for x in leaves)
        is_made = node.op.startswith("call") or node in self.outer or _is_sizes(node)
        return is_plain and is_made and self.symbols.keys() >= set(symbols)

    def _may_write(self, node: Node) -> bool:
        if node.op == "output" or _is_checkpoint(node):
            return False
        if node not in self._writes:
            try:
                with torch._subclasses.FakeTensorMode():
                    fakes = {x: _stand_in(traced(x), nodes.typical) for x in node.all_input_nodes}
                    with _Only(_only_reads):
                        _call(node, fakes.__getitem__)
                self._writes[node] = False
            except Exception:
                self._writes[node] = True
        return self._writes[node]

    def evaluate(self, recipe: Sequence[Node], value: Node, args: Sequence[Any]) -> Tensor | None:
        """For a call with these arguments. None if an op raises, or may not always do the same."""
        given = {symbol: nodes.typical(args[k]) for symbol, k in self.symbols.items()}
        values: dict[Node, Any] = {}

        def fetch(node: Node) -> Any:
            """What the recipe leaves out is a size, or a tensor whose elements do not count."""
            node = node if node in values else self.outer.get(node, node)
            if node in values:
                return values[node]
            return _stand_in(traced(node), lambda n: int(n.node.expr.subs(given)))

        try:
            with torch.no_grad(), _Only(_is_repeatable):
                for node in (node for node in recipe if not _is_sizes(node)):
                    values[node] = fetch(node) if node in self.outer else _call(node, fetch)
        except Exception:
            return None
        return values[value] if values[value].dtype == traced(value).dtype else None


def _is_checkpoint(node: Node) -> bool:
    return nodes.name(node) == "tag_activation_checkpoint"


def _is_sizes(node: Node) -> bool:
    leaves = tree_leaves(traced(node))
    return bool(leaves) and all(isinstance(x, int | SymInt) for x in leaves)


def _memories(node: Node) -> list[int]:
    return [nodes.memory(x) for x in tree_leaves(traced(node)) if nodes.has_memory(x)]


def _stand_in(fake: Any, number: Callable[[Any], int]) -> Any:
    """The same sizes, dtypes and devices, and no values."""

    def sizes(some: Any) -> Any:
        return tree_map_only(SymInt, number, some)

    def tensor(x: Tensor) -> Tensor:
        return torch.zeros((), dtype=x.dtype, device=x.device).expand(sizes(tuple(x.shape)))

    if isinstance(fake, torch.Size):
        return sizes(tuple(fake))
    return tree_map_only(Tensor, tensor, sizes(fake))


def _call(node: Node, fetch: Callable[[Node], Any]) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), fetch)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def _only_reads(op: Any) -> bool:
    """A batch norm's schema does not tell that it writes its statistics."""
    return not op._schema.is_mutable and "batch_norm" not in op.name()


def _is_repeatable(op: Any) -> bool:
    """A product is not, since autocast may be on."""
    is_random = torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.name()
    return op.namespace == "aten" and not is_random and op.overloadpacket not in nodes.PRODUCTS


class _Only(TorchDispatchMode):
    """Stops at the first op that fails a test."""

    def __init__(self, test: Callable[[Any], bool]) -> None:
        super().__init__()
        self.test = test

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.test(op):
            raise NotImplementedError(op)
        return op(*args, **(kwargs or {}))
