"""Calling a function so that it can be differentiated, however its arguments and results nest."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from refuse import ir
from refuse.autodiff import pull_back
from refuse.dtypes import is_float
from refuse.errors import ORIGIN, ArgumentError, DTypeError, ShapeError, located, user_line
from refuse.frontends.numpy.calls import is_array_or_spec
from refuse.frontends.numpy.operands import as_node
from refuse.frontends.numpy.tracer import Tracer, fresh, unsupported
from refuse.graph import markers
from refuse.ir import Node
from refuse.runtime import trees


@dataclass(frozen=True)
class Pullback:
    """From a cotangent of a call's result to those of its primals."""

    results: dict[str, Node | None]  # by their paths; None for one that is not a traced float
    arguments: list[Node]
    primals: Any  # their nest, with a tracer for each of the arguments, and otherwise None

    def __call__(self, cotangent: Any) -> tuple[Any, ...]:
        given = dict(trees.named_leaves(cotangent))
        with located(ORIGIN.get() or user_line()):
            if given.keys() != self.results.keys():
                raise ArgumentError("a cotangent must nest as the function's result does")
            pairs = [
                (x, given[at]) for at, x in self.results.items() if x and given[at] is not None
            ]
            cotangents = [_as_cotangent(value, node) for node, value in pairs]
            found = iter(pull_back([node for node, _ in pairs], cotangents, self.arguments))

        def gradient(leaf: Tracer | None, _: str) -> Tracer | None:
            return None if leaf is None else fresh(next(found), None, leaf.is_scalar)

        return trees.map_leaves(gradient, self.primals)

    @property
    def _graph(self) -> ir.Graph:
        nodes = (*filter(None, self.results.values()), *self.arguments)
        return ir.Graph((), tuple(map(ir.Output, nodes)))

    @property
    def leaves(self) -> list[Node]:
        """All that the call has read."""
        return [node for node in self._graph.nodes if isinstance(node, ir.Input | ir.Scalar)]

    def over(self, leaves: Mapping[Node, Node]) -> "Pullback":
        """The same, in a later trace that has other nodes for its leaves."""
        graph = ir.rewrite(self._graph, lambda old, new: leaves.get(old) or ir.rebuilt(old, new))
        nodes = (output.node for output in graph.outputs)
        results = {path: node and next(nodes) for path, node in self.results.items()}
        return replace(self, results=results, arguments=list(nodes))


class _Primal(NamedTuple):
    given: Any  # what the caller has passed
    old: Node  # what its storage held then
    copy: Tracer  # what the function gets
    marker: Node  # the copy's first value, by which the gradient is taken


def call_watched(
    fn: Callable[..., tuple[Any, Any]], primals: dict[str, Any]
) -> tuple[Any, Pullback, Any]:
    """`fn` gives a value and an aux. It gets copies, whose uses can be told from any others."""
    originals: list[_Primal] = []

    def watched(leaf: Any, path: str) -> Any:
        if leaf is None or _is_setting(leaf, path):
            return leaf
        node = _as_float(leaf, path)
        own = fresh(markers.distinct(node), [leaf], isinstance(leaf, np.generic | float))
        own.storage.is_argument = isinstance(leaf, Tracer) and leaf.storage.is_argument
        old = leaf.storage.node if isinstance(leaf, Tracer) else node
        originals.append(_Primal(leaf, old, own, own.node))
        return own

    given = tuple(trees.map_leaves(watched, x, name) for name, x in primals.items())
    nest = trees.map_leaves(lambda leaf, _: leaf if isinstance(leaf, Tracer) else None, given)
    before = trees.outline(given)
    value, aux = fn(*given)
    if trees.outline(given) != before:
        message = "a function changes a list or dict that it is differentiated by"
        raise ArgumentError(message, hint="change a copy of it", where=user_line())
    for leaf, old, *_ in originals:
        if isinstance(leaf, Tracer) and leaf.storage.node is not old:
            what = "writing into an array by another name, while it is differentiated by,"
            raise unsupported(what, "write into the function's own argument, or after the call")
    for leaf, _, own, marker in originals:
        if isinstance(leaf, Tracer) and own.node is not marker:
            leaf.write(own.node)
    results = {
        path: leaf.node if isinstance(leaf, Tracer) and is_float(leaf.dtype) else None
        for path, leaf in trees.named_leaves(value)
    }
    return value, Pullback(results, [x.marker for x in originals], nest), aux


def _as_cotangent(value: Any, result: Node) -> Node:
    node = as_node(value, result.dtype)
    if node.shape != result.shape:
        raise ShapeError(f"a cotangent of shape {node.shape} is for a result of {result.shape}")
    return node


def _is_setting(leaf: Any, path: str) -> bool:
    """Whether it is a dataclass's field, or a part of one, that is no float and no array."""
    is_data = isinstance(leaf, Tracer | float | np.floating) or is_array_or_spec(leaf)
    return not is_data and "." in re.sub(r"\[.*?]", "", path)


def _as_float(leaf: Any, path: str) -> Node:
    is_number = isinstance(leaf, int | float | np.generic)
    if is_number or isinstance(leaf, Tracer) or is_array_or_spec(leaf):
        node = as_node(leaf)
        if is_float(node.dtype):
            return node
        hint = "convert it to a float, or leave it out of argnums"
        message = f"a gradient is taken by floats, and {path} is {node.dtype}"
    else:
        hint = "nest its arrays in tuples, lists, dicts or dataclasses, or leave it out of argnums"
        message = f"a gradient is taken by arrays, and {path} is a {type(leaf).__name__}"
    raise DTypeError(message, hint=hint, where=user_line())
