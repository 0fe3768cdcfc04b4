"""Matching the inputs of one call with those that a definition declares."""

import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from refuse import ir
from refuse.dtypes import I64, DType, exact_text, limits
from refuse.errors import ArgumentError, DTypeError, RangeError, RefuseError
from refuse.frontends import as_input, with_numbers
from refuse.frontends.nvfuser.layout import Promise
from refuse.frontends.nvfuser.program import Handle, Program, Statement, plain
from refuse.frontends.nvfuser.promotion import category, exact, our_dtype
from refuse.ir import Node
from refuse.runtime import arrays
from refuse.runtime.arguments import Arguments
from refuse.runtime.arrays.host import addressable_copy, is_addressable
from refuse.sizes.dims import Dim, Product
from refuse.sizes.template import Geometry


class Inputs:
    """One call's inputs, sorted into arrays, scalars passed at each launch, and sizes."""

    def __init__(self, program: Program, values: Sequence[Any]) -> None:
        if not isinstance(values, list | tuple):
            raise DTypeError(f"the inputs must be a list, not {type(values).__name__}")
        values = _with_vectors(program, values)
        if len(values) != len(program.inputs):
            message = f"the definition has {len(program.inputs)} inputs, and got {len(values)}"
            raise ArgumentError(message, hint="unused inputs count too")
        self.program = program
        self.arrays: dict[Handle, Any] = {}
        self.scalars: dict[Handle, Any] = {}
        self.sizes: dict[Handle, Any] = {}
        for position, (statement, value) in enumerate(zip(program.inputs, values, strict=True)):
            try:
                self._add(statement, value)
            except RefuseError as error:
                raise _about_input(position, error) from None

    def _add(self, statement: Statement, value: Any) -> None:
        handles = statement.results
        if statement.method == "define_tensor":
            if getattr(value, "requires_grad", False):
                value = value.detach()
            if isinstance(value, np.ndarray) and not is_addressable(value):
                value = addressable_copy(value)
            if not statement.arguments["is_cpu"]:
                self.arrays[handles[0]] = value
                return
            _check(statement, _leaf(value, ""))
            if not arrays.is_array(value) or arrays.info_of(value).device != "cpu":
                raise ArgumentError("it was defined with is_cpu=True, and is not on the CPU")
            value = arrays.to_numpy(value).item()

        is_vector = statement.method == "define_vector"
        values = plain(value) if is_vector else [plain(value)]
        if not isinstance(values, list) or len(values) != len(handles):
            raise ArgumentError(f"expected a list of {len(handles)} integers, not {value!r}")
        for handle, number in zip(handles, values, strict=True):
            kept = self.sizes if handle in self.program.sizing else self.scalars
            kept[handle] = _number(number, _dtype(statement))

    def key(self, tensors: Sequence[Any], device: str | None) -> tuple[Hashable, list[int]]:
        """All that a plan depends on, and the addresses of the tensors."""
        given = Arguments(tensors, {})
        sizes = map(exact_text, self.sizes.values())
        return (len(self.program.statements), device, *given.key, *sizes), given.addresses

    def geometry(self, tensors: Sequence[Any], device: str | None) -> Geometry:
        """The key, with its shapes, its strides and the integers that give sizes set apart."""
        integers = [x for x in self.sizes.values() if type(x) is int]
        others = (None if type(x) is int else exact_text(x) for x in self.sizes.values())
        found = Arguments(tensors, {}).geometry((len(self.program.statements), device, *others))
        return found._replace(numbers=found.numbers + integers)

    def leaves(self, numbers: Sequence[int] | None = None) -> dict[Handle, Node]:
        """A node for each input, with the `numbers` of a geometry if those are given.

        Here arrays are held to what the definition promises.
        """
        found: dict[Handle, Node] = {}
        sizes, taken = dict(self.sizes), 0
        if numbers is not None:
            varying = [handle for handle, x in sizes.items() if type(x) is int]
            sizes.update(zip(varying, numbers[len(numbers) - len(varying) :], strict=True))
        for position, statement in enumerate(self.program.inputs):
            for handle in statement.results:
                if handle in sizes:
                    found[handle] = exact(sizes[handle], _dtype(statement))
                elif handle in self.scalars:
                    found[handle] = ir.Scalar(_dtype(statement))
                else:
                    try:
                        leaf = _leaf(self.arrays[handle], f"input {position}")
                        if numbers is not None:
                            (leaf,) = with_numbers([leaf], numbers[taken:])
                            taken += 2 * leaf.ndim
                        _check(statement, leaf)
                    except RefuseError as error:
                        raise _about_input(position, error) from None
                    found[handle] = leaf
        return found


def _about_input(position: int, error: RefuseError) -> RefuseError:
    return type(error)(f"input {position}: {error.message}", hint=error.hint)


def _with_vectors(program: Program, values: Sequence[Any]) -> list[Any]:
    """The values, with a list for each vector that was given as separate integers."""
    grouped = list(values)
    for k, statement in enumerate(program.inputs):
        if statement.method != "define_vector" or k > len(grouped):
            continue
        count = len(statement.results)
        first = plain(grouped[k]) if k < len(grouped) else None
        is_one_list = isinstance(first, list) and (count > 0 or not first)
        if not is_one_list:
            grouped[k : k + count] = [grouped[k : k + count]]
    return grouped


def _dtype(statement: Statement) -> DType:
    given = statement.arguments.get("dtype")
    return I64 if given is None else our_dtype(given, statement.method)


def _leaf(value: Any, name: str) -> ir.Input:
    if not (isinstance(value, arrays.Spec) or arrays.is_array(value)):
        raise DTypeError(f"expected a tensor, not {type(value).__name__}")
    leaf = as_input(value, name)
    if any(isinstance(n, Dim | Product) for n in (*leaf.shape, *leaf.strides)):
        raise ArgumentError("a Spec for a fusion needs numbers, and this one has a Dim")
    return leaf


def _check(statement: Statement, leaf: ir.Input) -> None:
    if cause := Promise(**statement.arguments).broken_by(leaf.shape, leaf.dtype, leaf.strides):
        raise ArgumentError(cause)


def _number(value: Any, dtype: DType) -> Any:
    kind: Any = (bool, int, float)[category(dtype)]
    if not isinstance(value, numbers.Real if kind is float else kind):
        found = repr(value) if isinstance(value, numbers.Number) else type(value).__name__
        raise DTypeError(f"expected a Python {kind.__name__} for a scalar of {dtype}, not {found}")
    if kind is int and not limits(dtype)[0] <= value <= limits(dtype)[1]:
        raise RangeError(f"{value} is out of bounds for {dtype}")
    return kind(value)
