"""Finding the held arrays whose values a trace needed."""

import dis
import gc
import itertools
import traceback
from collections.abc import Collection, Iterable
from types import FunctionType, ModuleType, TracebackType
from typing import Any

from refuse import ir
from refuse.errors import is_ours
from refuse.frontends.numpy.generator import TracedGenerator
from refuse.frontends.numpy.held.places import Held
from refuse.frontends.numpy.masked import Masked, unknown_shape
from refuse.frontends.numpy.recording import Recording
from refuse.frontends.numpy.scalars import HostScalar
from refuse.frontends.numpy.slices import is_cut_short
from refuse.frontends.numpy.tracer import Tracer
from refuse.frontends.numpy.tracing import MOST_LEVELS, is_traced
from refuse.runtime.arrays import to_numpy


class Blame:
    """It is made before the function runs, while each stand-in is still a bare input."""

    def __init__(self, recording: Recording, stand_ins: dict[Held, Any]) -> None:
        self._recording, self._stand_ins = recording, stand_ins
        self._held: dict[Any, Held] = {_node(x): held for held, x in stand_ins.items()}

    def sources(self, values: Iterable[Any]) -> set[Held]:
        """What is held, of all that these tracers or nodes are computed from."""
        nodes = ir.ancestors(filter(None, map(_node, values)))
        return {self._held[node] for node in nodes if node in self._held}

    def alone(self, values: Iterable[Any]) -> set[Held]:
        """The sources of those values that would be known, if nothing held were traced."""
        nodes = [*filter(None, map(_node, values))] if self._held else []
        unknown: set[ir.Node] = set()
        for node in ir.ancestors(nodes):
            if self._is_argument(node) or not unknown.isdisjoint(node.operands):
                unknown.add(node)
        return self.sources(node for node in nodes if node not in unknown)

    def _is_argument(self, node: ir.Node) -> bool:
        is_known = node in self._held or node in self._recording.captured
        return isinstance(node, ir.Input) and not is_known

    def is_written(self, held: Held) -> bool:
        return _node(self._stand_ins[held]) not in self._held

    def of_success(self) -> set[Held]:
        """Those on which the function may have taken another course than on the real thing."""
        found = self.alone(self._recording.better_known) | self._of_slices()
        found |= self.alone(self._recording.wanted)  # whose errors it has caught
        return {held for held in found if not self.is_written(held)}

    def _of_slices(self) -> set[Held]:
        """Only a constant slice can be cut short. A lone position that fits may be advanced."""
        slices = self._recording.slices
        if self._recording.region or not (found := self.alone(x for x, *_ in slices)):
            return set()  # a trace with fixed sizes has come first
        lone = {
            node: int(to_numpy(held.value))
            for node, held in self._held.items()
            if held in found and held.device and not node.shape and node.dtype.kind in "iu"
        }
        short = self.alone(x for x, length, n in slices if is_cut_short(x, length, n, lone))
        return short | {held for held in found if held.device and held.value.shape}

    def of_failure(self, error: Exception) -> set[Held]:
        if found := self.alone(self._recording.wanted):
            return found
        if _first_line(error) == _first_line(unknown_shape()):
            return self.alone(self._recording.masks)
        if not isinstance(error, TypeError | AttributeError):  # NumPy would raise it too
            return set()
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if not is_ours(frames[-1]):
            return self._in_expression(error.__traceback__)
        for frame in itertools.takewhile(is_ours, reversed(frames)):
            values = [x for value in frame.f_locals.values() for x in _with_items(value)]
            indices = [x for x in values if isinstance(x, Tracer) and x.dtype.kind in "biu"]
            if found := self.alone(indices) or self.alone(values):
                return found
        return set()

    def _in_expression(self, trace: TracebackType | None) -> set[Held]:
        """Those that the failing expression names, as native code has no frame to look at."""
        assert trace is not None
        while trace.tb_next:
            trace = trace.tb_next
        steps = list(dis.get_instructions(trace.tb_frame.f_code))
        start, stop = span([x for x in steps if x.offset <= trace.tb_lasti][-1])
        inside = [x for x in steps if start <= span(x)[0] and span(x)[1] <= stop]
        names = {x for step in inside for x in _with_items(step.argval) if type(x) is str}
        variables = [x for name, x in trace.tb_frame.f_locals.items() if name in names]
        return self.alone(variables) | {x for x in self._stand_ins if x.attribute in names}


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def span(step: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    first, last, start, stop = (n or 0 for n in step.positions or (0, 0, 0, 0))
    return (first, start), (last, stop)


def _with_items(value: Any) -> Iterable[Any]:
    return value if type(value) in (tuple, list) else [value]


def _node(value: Any) -> ir.Node | None:
    if issubclass(type(value), Tracer):
        return value.storage.node
    if type(value) is TracedGenerator:
        return value.seed
    if type(value) is Masked:
        return value.values.storage.node
    return value if issubclass(type(value), ir.Node) else None


def tracers_in(value: Any, skipped: Collection[int] = ()) -> list[Any]:
    """Those within a few levels of an object, but not behind the objects with `skipped` ids."""
    found, level = [], [value]
    for _ in range(MOST_LEVELS + 1):
        found += [x for x in level if (is_traced(x) or type(x) is Masked) and not _is_size(x)]
        level = [x for x in level if id(x) not in skipped and not is_traced(x)]
        level = [*{id(part): part for x in level for part in _parts(x)}.values()]
    return found


def _parts(value: Any) -> Iterable[Any]:
    if type(value) is FunctionType:
        return value.__closure__ or ()
    is_ours = str(type(value).__module__).startswith("refuse.")
    return () if is_ours or issubclass(type(value), type | ModuleType) else gc.get_referents(value)


def _is_size(value: Any) -> bool:
    """A scalar that is made of sizes goes on acting as its number."""
    return type(value) is HostScalar and value.sources <= value.recording.sizes.keys()
