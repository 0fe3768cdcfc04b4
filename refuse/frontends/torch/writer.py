"""Building the graph that runs. FX turns it into Python that drops each value when it is dead."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from refuse.frontends.torch import nodes
from refuse.frontends.torch.nodes import example
from refuse.frontends.torch.region import Region
from refuse.runtime.arrays.pytorch import strided_view

Boxed = Callable[[list[Any]], Any]
"""A function that empties its list of arguments, so that each is freed after its last use."""


class Writer:
    def __init__(self, module: fx.GraphModule, ours: set[fx.Node]) -> None:
        self.module, self.ours, self.graph = module, ours, fx.Graph()
        self.bodies: dict[str, Boxed] = {}  # compiled, by their names
        args = self.graph.placeholder("arguments")
        given = module.graph.find_nodes(op="placeholder")
        self.values = {node: self.graph.call_method("pop", (args,)) for node in reversed(given)}

    def value(self, node: fx.Node) -> fx.Node:
        """The node's value. If no region has made it, PyTorch does."""
        if node not in self.values:
            self.values[node] = self._new(node)
        return self.values[node]

    def _new(self, node: fx.Node) -> fx.Node:
        if node.op == "get_attr" and node.target in self.bodies:
            compiled = self.bodies[node.target]

            def body() -> Callable[..., Any]:
                return lambda *args: compiled([*args])

            return self.graph.call_function(body)
        steps = []
        while self._is_plain_view(node):
            steps.append(node)
            node = node.args[0]
        if steps:
            return self.graph.call_function(_viewer(steps[::-1]), (self.value(node),))
        return self.graph.node_copy(node, self.value)

    def _is_plain_view(self, node: fx.Node) -> bool:
        if not (node in self.ours and nodes.is_view(node) and len(node.all_input_nodes) == 1):
            return False
        ends = example(node), example(node.args[0])
        are_fixed = all(isinstance(x, Tensor) and nodes.is_fixed(x) for x in ends)
        return are_fixed and ends[0].dtype == ends[1].dtype

    def call(self, region: Region, arguments: list[fx.Node], outputs: list[fx.Node]) -> None:
        results = self.graph.call_function(region.caller(), tuple(map(self.value, arguments)))
        fresh = [node for node in outputs if not nodes.written(node)]
        for k, node in enumerate(fresh):
            self.values[node] = self.graph.call_function(operator.getitem, (results, k))

    def finish(self) -> Boxed:
        return fx.GraphModule(self.module, self.graph).forward


def _viewer(steps: list[fx.Node]) -> Callable[[Tensor], Tensor]:
    """Takes several views at once, in a tenth of the time, if the tensor lies as was predicted."""
    old, new = example(steps[0].args[0]), example(steps[-1])
    expected, calls = old.stride(), [(x.target, x.args[1:], x.kwargs) for x in steps]
    place = tuple(new.shape), new.stride(), new.storage_offset() - old.storage_offset()

    def view(x: Tensor) -> Tensor:
        if x.stride() == expected:
            return strided_view(x, *place)
        for op, args, kwargs in calls:
            x = op(x, *args, **kwargs)
        return x

    return view
