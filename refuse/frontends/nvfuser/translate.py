"""From a recorded definition and one call's inputs to a graph."""

import math
from collections.abc import Mapping
from typing import Any

from refuse import index as ix, ir, sizes as sz
from refuse.dtypes import BOOL, F64, I64, U64, is_float
from refuse.errors import ArgumentError, DTypeError, RefuseError, ShapeError, located
from refuse.frontends.numpy.aliasing import may_overlap_itself
from refuse.frontends.nvfuser import layout
from refuse.frontends.nvfuser.program import Handle, Program, Scalar, Statement, annotation
from refuse.frontends.nvfuser.promotion import DataType, Number, Value, folded, our_dtype
from refuse.frontends.nvfuser.table import RANDOM_STATE, TABLE, Op, Size, Sizes
from refuse.graph import build
from refuse.ir import Node


def translate(program: Program, inputs: Mapping[Handle, Node]) -> ir.Graph:
    """`inputs` has a leaf for each input. A seed and an offset may follow them as scalars."""
    translator = _Translator(program, inputs)
    for statement in program.statements:
        try:
            with located(statement.origin):
                translator.run(statement)
        except RefuseError as error:
            defined = f"\n  defined at {statement.origin}" if statement.origin else ""
            raise type(error)(f"{statement}: {error.message}{defined}", hint=error.hint) from None
    leaves = [*inputs.values(), *translator.random_state]
    return ir.Graph(
        inputs=tuple(x for x in leaves if isinstance(x, ir.Input)),
        outputs=tuple(translator.outputs),
        scalars=tuple(x for x in leaves if isinstance(x, ir.Scalar)),
    )


class _Translator:
    def __init__(self, program: Program, inputs: Mapping[Handle, Node]) -> None:
        self.program = program
        self.nodes = dict(inputs)
        self.sizes: dict[Handle, Node] = {}  # scalars that give a size, worked out in float64
        self.outputs: list[ir.Output] = []
        self.random_state = [ir.Scalar(U64) for _ in RANDOM_STATE] if program.draws else []
        self.draws = 0

    def run(self, statement: Statement) -> None:
        arguments = statement.arguments
        if statement.method == "add_output":
            self.outputs.append(self.output(**arguments))
        elif statement.method.startswith("ops."):
            self.apply(statement)
        elif not statement.is_input:
            dtype = our_dtype(arguments["dtype"], "define_scalar")
            self.nodes[statement.results[0]] = ir.constant(arguments["value"], dtype)

    def apply(self, statement: Statement) -> None:
        name = statement.method.removeprefix("ops.")
        op = TABLE[name]
        given = statement.arguments.items()
        arguments = {key: self.converted(x, annotation(name, key)) for key, x in given}
        if op.draws(arguments):
            seed, offset = self.random_state
            own_offset = offset + self.draws
            arguments |= {"rng_seed": Number(seed), "rng_offset": Number(own_offset)}
            self.draws += 1

        results = op.translate(**arguments)
        results = [results] if op.results == 1 else results
        for handle, node in zip(statement.results, results, strict=True):
            self.nodes[handle] = folded(node) if isinstance(handle, Scalar) else node
        if statement.results[0] in self.program.sizing:
            self.work_out_size(statement, op, arguments)

    def work_out_size(self, statement: Statement, op: Op, arguments: dict[str, Any]) -> None:
        """A `Float` has too few digits for a size, so its op is done again on doubles."""
        (handle,) = statement.results
        gives_float = is_float(self.nodes[handle].dtype)
        for key, given in statement.arguments.items():
            if isinstance(arguments[key], Number):
                node = self.sizes.get(given, arguments[key].node)
                widens = gives_float and node.dtype != BOOL
                arguments[key] = Number(build.cast(node, F64) if widens else node)
        self.sizes[handle] = folded(op.translate(**arguments))

    def converted(self, value: Any, kind: Any) -> Any:
        """An argument, in the form that a parameter of this kind takes."""
        if isinstance(value, list):
            return [self.converted(item, kind) for item in value]
        if isinstance(value, Scalar) and kind in (Size, Sizes):
            return _size(value, self.sizes.get(value, self.nodes[value]))
        if isinstance(value, Handle):
            return Number(self.nodes[value]) if isinstance(value, Scalar) else self.nodes[value]
        if isinstance(value, DataType):
            return our_dtype(value, "dtype")
        if kind == Value:
            dtype = {bool: BOOL, int: I64}.get(type(value), F64)
            return Number(ir.constant(value, dtype))
        return value

    def output(self, output: Handle, alias_input: Handle | None = None) -> ir.Output:
        node = self.nodes[output]
        if alias_input is not None:
            old = self.nodes[alias_input]
            assert isinstance(old, ir.Input)
            if node.shape != old.shape:
                raise ShapeError(f"shape {node.shape} cannot overwrite shape {old.shape}")
            if may_overlap_itself(old.shape, old.strides):
                raise ArgumentError(f"{old.name} cannot be overwritten, as its elements overlap")
            return ir.Output(build.cast(node, old.dtype), overwrites=old)
        maker = self.program.makers[output]
        if maker.method == "ops.stride_order":
            order = layout.memory_order(maker.arguments["stride_order"], node.ndim)
        else:
            order = layout.inferred_order(node)
        return ir.Output(node, ix.dense_strides(node.shape, order))


def _size(handle: Scalar, node: Node) -> int:
    """A float is truncated, unless only rounding keeps it from being whole, as in 49 * (1 / 49)."""
    if not isinstance(node, ir.Constant):  # a float that is made from sizes that vary
        node = folded(sz.replaced(node, int))
    assert isinstance(node, ir.Constant)
    if sz.varies(node.value):
        return node.value
    if node.dtype == BOOL or not math.isfinite(node.value):
        raise DTypeError(f"a size must be an integer, and {handle} is {node.value}")
    nearest = round(node.value)
    return nearest if math.isclose(node.value, nearest, rel_tol=1e-14) else int(node.value)
