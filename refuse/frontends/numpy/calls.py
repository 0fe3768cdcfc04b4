"""Tracing one call of a function, whose arguments and results may be nested."""

import inspect
import sys
import types
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from refuse import ir, sizes as sz
from refuse.concurrency import cached_property
from refuse.errors import UnsupportedError
from refuse.frontends import as_input, with_numbers
from refuse.frontends.numpy.held.loan import Loan, LostWriteError, Role
from refuse.frontends.numpy.held.places import Held
from refuse.frontends.numpy.tracing import is_traced, trace
from refuse.index import dense_strides
from refuse.jitting.kernels import COUNTERS
from refuse.runtime import arrays, trees
from refuse.runtime.arguments import (
    Arguments,
    is_data,
    is_hashable,
    is_host_value,
    is_settings,
    is_whole,
)
from refuse.runtime.arrays import NUMPY, Spec
from refuse.runtime.arrays.host import addressable_copy, is_addressable
from refuse.runtime.function import Convention, Result
from refuse.sizes.region import Region


class Traced(NamedTuple):
    graph: ir.Graph
    captured: Sequence[Any]
    convention: Convention
    specialized: tuple[int, ...]  # the float arguments whose values it has read
    used: Sequence[Held] = ()  # the idle arrays that it uses, which follow its other inputs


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
    """A function, with arguments that may be Specs, and the arrays that its objects lend it."""

    fn: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tf32: bool
    keep_bfloat16: bool
    is_constant: Callable[[Any], bool] = is_whole  # of a dataclass among the arguments
    unkeyed: int = 0  # 1 if the first argument is the object of a method, which never nests
    loan: Loan | None = None

    @cached_property
    def named(self) -> list[tuple[str, Any]]:
        names = positional_names(self.fn, len(self.args))
        return [*zip(names, self.args, strict=False), *self.kwargs.items()]

    @cached_property
    def leaves(self) -> list[tuple[str, Any]]:
        """Each leaf of the arguments, with the name by which the function knows it."""
        found = self.named[: self.unkeyed]
        seen: trees.Seen = {}
        for name, value in self.named[self.unkeyed :]:
            found += trees.named_leaves(value, name, self.is_constant, seen)
        return found

    def arguments(self) -> Arguments:
        return Arguments(self.args[self.unkeyed :], self.kwargs, self.is_constant)

    def copied_classes(self) -> set[type]:
        """Those of the dataclasses that nest."""
        seen: dict[int, Any] = {}
        trees.named_leaves((self.args[self.unkeyed :], self.kwargs), "", self.is_constant, seen)
        return {hollow.kind for hollow in seen.values()}

    def roots(self, given: Arguments) -> list[Any]:
        """All that the function's state can be reached from."""
        return [self.fn, *self.args[: self.unkeyed], *given.objects]

    @cached_property
    def arrays(self) -> list[tuple[str, Any]]:
        passed = [(held.name, held.value) for held in self._held("passed")]
        return [(name, x) for name, x in (*self.leaves, *passed) if is_array_or_spec(x)]

    @cached_property
    def inputs(self) -> list[ir.Input]:
        return [
            as_input(addressable_copy(x) if _must_be_copied(x) else x, name)
            for name, x in self.arrays
        ]

    def _held(self, *roles: Role) -> list[Held]:
        return self.loan.of(*roles) if self.loan else []

    def trace(self, numbers: Sequence[int] = (), region: Region | None = None) -> Traced:
        """Given a region, the arrays' shapes and strides are these `numbers`."""
        beside = {as_input(held.value, held.name): held for held in self._held("idle")}
        beside |= {_dense_input(held): held for held in self._held("stored")}
        inputs = iter([*(with_numbers(self.inputs, numbers) if region else self.inputs), *beside])
        values = [value for _, value in self.leaves if _gets_a_tracer(value)]
        values += [held.value for held in self._held("passed", "idle", "stored")]
        leaves = [value if is_host_value(value) else next(inputs) for value in values]
        is_swapped = any(_must_be_copied(x) and not x.dtype.isnative for _, x in self.arrays)
        structures = []

        def run(tracers: list[Any]) -> list[Any]:
            by_id = self._stand_ins(values, tracers)
            given = self._copied(tracers)  # before the loan changes what the arguments hold
            with self.loan.lending(by_id) if self.loan else nullcontext():
                returned = self._call(given)
                structures.append(trees.Structure.of(returned, self._is_fixed))
                return trees.leaves(returned, self._is_fixed)

        COUNTERS.traces += 1
        found = trace(run, leaves, is_swapped, region, self.keep_bfloat16)
        (structure,) = structures
        convention = Convention(found.scalars, found.results, structure)
        graph = replace(found.graph, tf32=self.tf32)
        traced = Traced(graph, found.captured, convention, tuple(sorted(found.specialized)))
        return self._pruned(traced, beside) if beside else traced

    def _stand_ins(self, values: list[Any], tracers: list[Any]) -> dict[int, Any]:
        """By the id of each value. A tensor in an attribute or a hashable dataclass stays one."""
        by_id = dict(zip(map(id, values), tracers, strict=True))
        tensor = getattr(sys.modules.get("torch"), "Tensor", ())
        if pairs := [x for x in zip(values, tracers, strict=True) if isinstance(x[0], tensor)]:
            from refuse.frontends.numpy.held.tensors import as_tensor

            bare = {*map(id, trees.leaves((self.args[self.unkeyed :], self.kwargs), is_hashable))}
            for value, tracer in pairs:
                by_id[id(value)] = as_tensor(tracer, type(value), is_shared=id(value) in bare)
        return by_id

    def _copied(self, tracers: list[Any]) -> Any:
        """The positional and the keyword arguments, with the first of these tracers in them."""
        remaining = iter(tracers)
        return trees.map_leaves(
            lambda value, _: next(remaining) if _gets_a_tracer(value) else value,
            (self.args[self.unkeyed :], self.kwargs),
            is_leaf=self.is_constant,
            seen={},
        )

    def _call(self, given: Any) -> Any:
        whole = {id(x) for _, x in self.leaves}

        def is_leaf(record: Any) -> bool:
            return id(record) in whole

        positional, keywords = given
        before = trees.outline(given, is_leaf)
        returned = self.fn(*self.args[: self.unkeyed], *positional, **keywords)
        if trees.outline(given, is_leaf) != before:
            raise UnsupportedError(
                f"{self.name} changes a list or dict that it is given, or a field of a dataclass, "
                "which would be lost",
                hint="return the new value, or write into the array: x[key][...] = value",
            )
        return returned

    def _is_fixed(self, record: Any) -> bool:
        """Whether a dataclass among the results is returned as the object that it is."""
        owner = self.fn.__self__ if isinstance(self.fn, types.MethodType) else self.fn
        is_given = record is owner or any(record is x for _, x in self.leaves)
        return is_given or is_settings(record, lambda x: is_traced(x) or sz.varies(x) or is_data(x))

    def _pruned(self, traced: Traced, beside: dict[ir.Input, Held]) -> Traced:
        """Without the idle and stored arrays that it does not use."""
        graph, convention = traced.graph, traced.convention
        written = {x.overwrites for x in graph.outputs if x.overwrites}
        needed = {*written, *graph.nodes}
        inputs = tuple(x for x in graph.inputs if x in needed or x not in beside)
        results = tuple(
            Result("argument", inputs.index(graph.inputs[x.value])) if x.source == "argument" else x
            for x in convention.results
        )
        graph, convention = replace(graph, inputs=inputs), convention._replace(results=results)
        used = [held for x, held in beside.items() if x in needed]
        if not self._held("stored"):
            return Traced(graph, traced.captured, convention, traced.specialized, used)
        for x in written & beside.keys():
            message = f"{self.name} writes into {x.name}, which a file would hold as a constant"
            raise LostWriteError(message, hint="pass that array as an argument")
        captured = [*(arrays.to_numpy(held.value) for held in used), *traced.captured]
        return Traced(graph, captured, convention, traced.specialized)


def _dense_input(held: Held) -> ir.Input:
    shape, dtype, *_ = arrays.info_of(held.value)
    return ir.Input(shape, dtype, dense_strides(shape), 0, held.name)


def _gets_a_tracer(value: Any) -> bool:
    return is_host_value(value) or is_array_or_spec(value)


def _must_be_copied(array: Any) -> bool:
    return arrays.find_library(array) is NUMPY and not is_addressable(array)
