"""Calls a function on tracers, and gathers the graph that it built."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from refuse import ir, sizes as sz
from refuse.errors import UnsupportedError
from refuse.frontends.numpy.aliasing import Storage, may_overlap_itself
from refuse.frontends.numpy.bfloat16 import mark_promoted_products
from refuse.frontends.numpy.generator import TracedGenerator
from refuse.frontends.numpy.operands import as_node, is_foreign
from refuse.frontends.numpy.recording import ACTIVE, Recording
from refuse.frontends.numpy.scalars import HostScalar, from_size, number_or_tracer
from refuse.frontends.numpy.tracer import Tracer
from refuse.runtime.arguments import FLOATS
from refuse.runtime.function import HostProgram, Result
from refuse.sizes.region import Region

MOST_LEVELS = 4  # of an unknown result that are searched for tracers


@dataclass(frozen=True)
class Trace:
    """What a function does to arguments of given shapes and dtypes.

    The graph's inputs are the array arguments and then the `captured` arrays. Its outputs are the
    array results and then the mutated arguments. `scalars` maps the float arguments to the values
    of `graph.scalars`. It holds only while the `specialized` float arguments keep their bits.
    """

    graph: ir.Graph
    captured: tuple[np.ndarray, ...]
    scalars: HostProgram
    specialized: frozenset[int]
    results: tuple[Result, ...]


def is_traced(value: Any) -> bool:
    return isinstance(value, Tracer | HostScalar | TracedGenerator)


def trace(
    fn: Callable[..., Any],
    leaves: Sequence[Any],  # inputs, floats and generators
    has_swapped_bytes: bool = False,
    region: Region | None = None,  # of the leaves' sizes, if some vary
    keep_bfloat16: bool = False,
) -> Trace:
    """Calls `fn` with a list that has a tracer for each leaf. It returns a list of results."""
    numbers = [leaf for leaf in leaves if not isinstance(leaf, ir.Input)]
    recording = Recording(numbers, region, keep_bfloat16)
    recording.has_swapped_bytes = has_swapped_bytes
    token = ACTIVE.set(recording)
    if region:
        region.as_scalar = from_size
    try:
        inputs = [leaf for leaf in leaves if isinstance(leaf, ir.Input)]
        arrays = {leaf: _argument(leaf) for leaf in inputs}
        floats = (_host_value(k, value) for k, value in enumerate(numbers))
        tracers = [arrays[x] if isinstance(x, ir.Input) else next(floats) for x in leaves]
        return _gather(recording, arrays, fn(tracers))
    except ValueError as error:
        if type(error) is ValueError and isinstance(error.__cause__, UnsupportedError):
            raise error.__cause__ from None  # which NumPy hides, as it sets an array's element
        raise
    finally:
        ACTIVE.reset(token)
        if region:
            region.as_scalar = None


def _host_value(slot: int, value: Any) -> HostScalar | TracedGenerator:
    return HostScalar(slot, frozenset({slot})) if type(value) in FLOATS else TracedGenerator(slot)


def _argument(leaf: ir.Input) -> Tracer:
    overlaps = may_overlap_itself(leaf.shape, leaf.strides)
    why = "an argument whose elements overlap" if overlaps else ""
    storage = Storage(leaf, read_only=why, is_argument=True)
    return Tracer(storage, leaf.strides)


def _gather(recording: Recording, arrays: dict[ir.Input, Tracer], returned: list[Any]) -> Trace:
    mutated = {leaf: tracer for leaf, tracer in arrays.items() if tracer.node is not leaf}
    positions = {id(arrays[leaf]): k for k, leaf in enumerate(arrays) if leaf in mutated}
    outputs: list[ir.Output] = []
    results: list[Result] = []
    for value in map(number_or_tracer, returned):
        if id(value) in positions:
            results.append(Result("argument", positions[id(value)]))
        elif isinstance(value, HostScalar):
            value.recording.check_active()
            results.append(Result("host", recording.host_program([value.slot])))
        elif isinstance(value, TracedGenerator):
            results.append(Result("host", recording.host_program([value.slot])))
        elif _is_array(value):
            results.append(Result("output", len(outputs)))
            outputs.append(ir.Output(as_node(value)))
        elif _holds_traced(value):
            message = f"a {type(value).__name__} that holds traced values cannot be returned"
            hint = "return them in tuples, named tuples, lists, dicts or dataclasses"
            raise UnsupportedError(message, hint=hint)
        else:
            results.append(Result("fixed", value))
    outputs += [ir.Output(tracer.node, overwrites=leaf) for leaf, tracer in mutated.items()]

    used = set(ir.ancestors(output.node for output in outputs))
    captured = {node: array for node, array in recording.captured.items() if node in used}
    slots = {node: slot for (slot, _), node in recording.scalars.items() if node in used}
    unboxes = any(isinstance(recording.slots[slot], np.generic) for slot in slots.values())
    graph = ir.Graph((*arrays, *captured), tuple(outputs), tuple(slots))
    return Trace(
        graph=mark_promoted_products(graph, recording),
        captured=tuple(captured.values()),
        scalars=recording.host_program(list(slots.values()))._replace(unboxes=unboxes),
        specialized=frozenset(recording.specialized),
        results=tuple(results),
    )


def _is_array(value: Any) -> bool:
    if isinstance(value, str | bytes | type):
        return False
    return isinstance(value, Tracer | np.ndarray | np.generic) or is_foreign(value)


def _holds_traced(value: Any) -> bool:
    """Whether a tracer hides within a few levels of some object."""
    level = [value]
    for _ in range(MOST_LEVELS):
        level = gc.get_referents(*(x for x in level if not isinstance(x, type | ModuleType)))
        if any(is_traced(x) or sz.varies(x) for x in level):
            return True
    return False
