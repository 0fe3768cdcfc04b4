"""Tracing one call of a function, whose arguments and results may be nested."""

import inspect
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from refuse import ir
from refuse.concurrency import cached_property
from refuse.errors import UnsupportedError
from refuse.frontends import as_input, with_numbers
from refuse.frontends.numpy.tracing import trace
from refuse.jitting.kernels import COUNTERS
from refuse.runtime import arrays, trees
from refuse.runtime.arguments import is_host_value
from refuse.runtime.arrays import NUMPY, Spec
from refuse.runtime.arrays.host import addressable_copy, is_addressable
from refuse.runtime.function import Convention
from refuse.sizes.region import Region


class Traced(NamedTuple):
    graph: ir.Graph
    captured: Sequence[Any]
    convention: Convention
    specialized: tuple[int, ...]  # the float arguments whose values it has read


def is_array_or_spec(value: Any) -> bool:
    return isinstance(value, Spec) or arrays.is_array(value)


def positional_names(fn: Callable[..., Any], count: int) -> list[str]:
    """The names of its parameters, and more up to `count`."""
    code = getattr(inspect.unwrap(fn), "__code__", None)
    first = 1 if isinstance(fn, types.MethodType) else 0
    names = list(code.co_varnames[first : code.co_argcount]) if code else []
    return names + [f"args[{k}]" for k in range(count - len(names))]


def named_parameters(fn: Callable[..., Any]) -> list[str]:
    """Any other keyword goes to its `**kwargs`."""
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return list(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) if code else []


@dataclass
class Invocation:
    """A function, with arguments that may be Specs."""

    fn: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tf32: bool
    keep_bfloat16: bool

    @cached_property
    def named(self) -> list[tuple[str, Any]]:
        names = positional_names(self.fn, len(self.args))
        return [*zip(names, self.args, strict=False), *self.kwargs.items()]

    @cached_property
    def leaves(self) -> list[tuple[str, Any]]:
        """Each leaf of the arguments, with the name by which the function knows it."""
        found: list[tuple[str, Any]] = []
        for name, value in self.named:
            trees.map_leaves(lambda leaf, path: found.append((path, leaf)), value, name)
        return found

    @cached_property
    def arrays(self) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in self.leaves if is_array_or_spec(value)]

    @cached_property
    def inputs(self) -> list[ir.Input]:
        return [
            as_input(addressable_copy(x) if _must_be_copied(x) else x, name)
            for name, x in self.arrays
        ]

    def trace(self, numbers: Sequence[int] = (), region: Region | None = None) -> Traced:
        """Given a region, the arrays' shapes and strides are these `numbers`."""
        inputs = iter(with_numbers(self.inputs, numbers) if region else self.inputs)
        values = (value for _, value in self.leaves if _is_traced(value))
        leaves = [value if is_host_value(value) else next(inputs) for value in values]
        is_swapped = any(_must_be_copied(x) and not x.dtype.isnative for _, x in self.arrays)
        structures = []

        def run(tracers: list[Any]) -> list[Any]:
            remaining = iter(tracers)
            positional, keywords = trees.map_leaves(
                lambda value, _: next(remaining) if _is_traced(value) else value,
                (self.args, self.kwargs),
            )
            before = trees.outline((positional, keywords))
            returned = self.fn(*positional, **keywords)
            if trees.outline((positional, keywords)) != before:
                raise UnsupportedError(
                    f"{self.name} changes a list or dict that it is given, which would be lost",
                    hint="return the new value, or write into the array: x[key][...] = value",
                )
            structures.append(trees.Structure.of(returned))
            return trees.leaves(returned)

        COUNTERS.traces += 1
        found = trace(run, leaves, is_swapped, region, self.keep_bfloat16)
        convention = Convention(found.scalars, found.results, *structures)
        graph = replace(found.graph, tf32=self.tf32)
        return Traced(graph, found.captured, convention, tuple(sorted(found.specialized)))


def _is_traced(value: Any) -> bool:
    return is_host_value(value) or is_array_or_spec(value)


def _must_be_copied(array: Any) -> bool:
    return arrays.find_library(array) is NUMPY and not is_addressable(array)
