"""Building a scatter. No two threads have the same element, unless they add integers to it.

Rows are the updates whose indices are looked up, and columns those that share them. A thread
takes the updates that may collide one after another, or else the run that starts in its row.
"""

from dataclasses import dataclass

from refuse import index as ix, ir, sizes as sz
from refuse.dtypes import I32, widened
from refuse.fusion.placement import IterationSpace
from refuse.graph.views import number_of
from refuse.index import Var
from refuse.ir import Element, Indices
from refuse.kernel.builder import Builder
from refuse.kernel.statements import AtomicAdd, Value
from refuse.sched.common import memory
from refuse.sched.common.accesses import AccessPattern, traffic
from refuse.sched.common.evaluate import Coordinates, Evaluator
from refuse.sched.common.layout import Layout, Threads
from refuse.sched.common.memory import Access
from refuse.sched.decisions import Config
from refuse.sched.view import ScheduledKernel, SegmentView


@dataclass(frozen=True)
class Updates:
    """A scatter in terms of `row`, `col` and `step`. In a run, `step` is the row that is read."""

    view: SegmentView
    node: ir.Scatter
    space: IterationSpace
    step: Var
    index: Indices
    is_atomic: bool

    @property
    def runs(self) -> Element | None:
        runs = self.node.runs
        return Element(runs, self.index) if runs and runs.shape else None

    @property
    def value(self) -> Element:
        index = (self.step.index, *self.index[1:]) if self.runs else self.index
        return Element(self.node.updates, index)

    @property
    def old(self) -> Element:
        position, _ = self.node.destination(self.index)
        initial = self.view.staged.initials[self.node]
        return Element(initial, ix.unflatten(position, self.node.shape))

    @property
    def fill(self) -> float | None:
        """What every element is known to hold when a thread comes to it."""
        is_visited_once = self.runs or (sz.most(self.step.extent) == 1 and not self.is_atomic)
        return number_of(self.node.target) if is_visited_once else None

    @property
    def destination(self) -> Access:
        binding = self.view.bindings[self.node]
        return Access(binding.buffer, binding.address(self.old.index))

    @property
    def pattern(self) -> AccessPattern:
        entries = self.node.destination(self.index)[1].values()
        loads = self.view.loads(self.space, [self.value, *entries, *filter(None, [self.runs])])
        is_read = self.node.op != "assign" and self.fill is None
        return AccessPattern([*loads, self.destination] if is_read else loads, [self.destination])


@dataclass(frozen=True)
class ScatterConfig(Config):
    updates: Updates
    layout: Layout


def build_scatter(view: SegmentView, config: ScatterConfig) -> list[ScheduledKernel]:
    updates, layout = config.updates, config.layout
    b = view.builder(layout.grid, layout.block)
    b.overwritten.add(updates.destination.buffer)
    b.stored.add(updates.node)
    threads = Threads(b, layout)
    row = threads.at_row()
    with b.when(row.valid):
        (_by_runs if updates.runs else _in_order)(b, updates, threads, row)
    pattern = updates.pattern
    return [view.finish(b, "scatter", config, traffic(pattern.loads) + traffic(pattern.stores))]


def _in_order(b: Builder, updates: Updates, threads: Threads, row: Coordinates) -> None:
    with b.loop("update", updates.step.extent) as step:
        row, is_in_range = _located(b, updates, row.moved(updates.step, step, ()))
        with b.branch(is_in_range):
            (part,) = threads.parts(row)
            for slot, _ in part.slots():
                coords = part.at(slot)
                value = _evaluate(b, updates, coords, updates.value)
                if updates.node.op != "assign" and not updates.is_atomic:
                    value = b.let(updates.node.op, _old(b, updates, coords), value)
                _store(b, updates, coords, value)


def _by_runs(b: Builder, updates: Updates, threads: Threads, row: Coordinates) -> None:
    """A thread keeps its elements in registers, and all of its vectors' loads are in flight."""
    assert updates.runs
    op, step, zero = updates.node.op, updates.step, b.const(0, I32)
    length = b.cast(_evaluate(b, updates, row, updates.runs), I32)
    with b.branch(b.let("greater", length, zero)):
        row, is_in_range = _located(b, updates, row)
        with b.branch(is_in_range):
            (part,), first = threads.parts(row), row.values[updates.space.row]
            slots = [part.at(ix.ZERO + k) for k in range(part.unroll)]

            def values(number: ix.Index) -> list[Value]:
                at = (coords.moved(step, number, ()) for coords in slots)
                return [
                    b.spread(_evaluate(b, updates, x, updates.value), x.lane.extent) for x in at
                ]

            if op == "assign":
                results = values(first)
            else:
                pairs = zip([_old(b, updates, x) for x in slots], values(first), strict=True)
                totals = [b.variable(b.let(op, old, value)) for old, value in pairs]
                with b.loop_between("update", b.const(1, I32), length, step.extent) as number:
                    later = values(b.bind("row", step.extent, b.index(first + number)))
                    for total, value in zip(totals, later, strict=True):
                        b.set(total, b.let(op, b.get(total), value))
                results = list(map(b.get, totals))
            for coords, result in zip(slots, results, strict=True):
                _store(b, updates, coords, result)


def _located(b: Builder, updates: Updates, row: Coordinates) -> tuple[Coordinates, Value | None]:
    """The row with its indices looked up, and whether all of them are in range."""
    evaluator, valid = Evaluator(b, updates.view, updates.space, row), None
    for lookup, entry in updates.node.destination(updates.index)[1].items():
        outside = evaluator.look_up(lookup, evaluator.evaluate(entry), ())
        valid = b.both(valid, b.let("invert", outside))
    return evaluator.coords, valid


def _evaluate(b: Builder, updates: Updates, coords: Coordinates, element: Element) -> Value:
    return Evaluator(b, updates.view, updates.space, coords).evaluate(element)


def _old(b: Builder, updates: Updates, coords: Coordinates) -> Value:
    if updates.fill is None:
        return _evaluate(b, updates, coords, updates.old)
    return b.const(updates.fill, widened(updates.node.dtype))


def _store(b: Builder, updates: Updates, coords: Coordinates, value: Value) -> None:
    buffer, address, mask = access = coords.writing(updates.destination)
    value = b.cast(value, buffer.dtype)
    if updates.is_atomic:
        b.emit(AtomicAdd(b.use(buffer, write=True), b.index(address), value, b.mask(mask)))
    else:
        memory.store(b, access, value, coords.lane)
