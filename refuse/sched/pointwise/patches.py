"""Pointwise work in which a thread takes a patch: the same columns `x` of several rows `y`.

The rows are evaluated one after another, by an evaluator that remembers its elements. What two
rows have in common is loaded or computed once: a stencil's neighbours, a broadcast operand, or the
length of a vector whose coordinates they are.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from refuse import index as ix, sizes as sz
from refuse.fusion.placement import IterationSpace
from refuse.index import ZERO, Index, Var, ceil_div
from refuse.kernel.builder import Builder, lane_variable
from refuse.kernel.statements import Value
from refuse.sched.common import memory
from refuse.sched.common.accesses import AccessPattern
from refuse.sched.common.evaluate import Coordinates, Evaluator
from refuse.sched.common.memory import Access
from refuse.sched.common.pieces import joined
from refuse.sched.decisions import Config
from refuse.sched.view import SegmentView


@dataclass(frozen=True)
class Patches(Config):
    space: IterationSpace
    pattern: AccessPattern
    axes: tuple[Var, Var, Var]  # z, y and x
    height: int
    lanes: int
    threads: int
    registers: int  # that a thread should have

    @property
    def counts(self) -> tuple[int, int, int]:
        z, y, x = self.axes
        return z.extent, ceil_div(y.extent, self.height), ceil_div(x.extent, self.lanes)

    @property
    def total(self) -> int:
        return self.counts[0] * self.counts[1] * self.counts[2]

    @property
    def grid(self) -> int:
        return ceil_div(self.total, self.threads)

    def build(self, b: Builder, view: SegmentView, block: Index) -> None:
        (z, y, x), lane = self.axes, lane_variable(self.lanes)
        b.reread.update(a.buffer for a in self.pattern.loads if a.address.has_stride(y, 1, -1))
        number = block * self.threads + b.thread
        with b.when(ix.below(number, self.total)):
            places = ix.unflatten(b.bind("patch", self.total, b.index(number)), self.counts)
            named = zip("zyx", self.counts, places, strict=True)
            at_z, at_y, at_x = (b.bind(name, n, b.index(at)) for name, n, at in named)
            first, column = at_y * self.height, at_x * self.lanes + lane.index
            top = self._top(b, first)
            guards = {x: memory.merge_lanes(ix.below(column, x.extent), lane)}
            coords = Coordinates({z: at_z, x: column}, guards, lane)
            evaluator = Evaluator(b, view, self.space, coords)
            records: dict[Access, list[Value]] = {access: [] for access in self.records}
            for row in (top + k for k in range(self.height)):
                evaluator.space = self.space.substitute({y: row}, y, x)
                values = [evaluator.stored_form(member) for member in view.written(evaluator.space)]
                for member, value in zip(view.written(self.space), values, strict=True):
                    access, is_own = view.destination(member), ix.require((), row - first)
                    b.promise(access.buffer, member.node, member.node.size)
                    if access in records:
                        records[access].append(value)
                    else:
                        spot = coords.moved(y, row, ()).writing(access, is_own)
                        memory.store(b, spot, value, lane)
            for access, rows in records.items():
                self._store_records(b, access, rows, at_x * self.lanes)

    @property
    def records(self) -> list[Access]:
        _, y, x = self.axes
        is_whole = sz.same(self.height, y.extent)
        return [access for access in self.pattern.stores if is_whole and are_records(access, y, x)]

    def _top(self, b: Builder, first: Index) -> Index:
        """A last patch that would overhang moves up, so that no load needs a row's own guard."""
        highest = self.axes[1].extent - self.height
        return first if sz.is_multiple(highest, self.height) else b.at_most("top", first, highest)

    def _store_records(
        self, b: Builder, access: Access, rows: Sequence[Value], start: Index
    ) -> None:
        """The patch is one run of memory, which leaves in whole vectors."""
        count, buffer = self.height * self.lanes, access.buffer
        lane = lane_variable(sz.gcd(count, b.target.vector_bytes // buffer.dtype.itemsize))
        for first in range(0, count, lane.extent):
            taken: dict[int, dict[int, int]] = {}
            for k in range(lane.extent):
                column, row = divmod(first + k, self.height)
                taken.setdefault(row, {})[k] = column
            value = joined(b, [(rows[row], own) for row, own in taken.items()], lane.extent)
            position = start * self.height + first + lane.index
            inside = ix.below(position, self.axes[2].extent * self.height)
            memory.store(b, Access(buffer, position + access.address.const, inside), value, lane)


def are_records(access: Access, y: Var, x: Var) -> bool:
    """Whether the array has the rows of each column side by side, and nothing between."""
    flat = x.index * y.extent + y.index
    return not access.mask and access.address - flat == ZERO + access.address.const
