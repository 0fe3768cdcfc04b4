"""A reduction kernel's work, sorted into passes over the row: each waits for the one before."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from refuse import ir
from refuse.fusion.placement import IterationSpace, Role, ScheduledStage
from refuse.ir import Element, Node
from refuse.sched.common.accesses import AccessPattern
from refuse.sched.reduction.accumulators import Accumulator, ArgMax
from refuse.sched.reduction.online import Reduction, as_online
from refuse.sched.view import SegmentView


@dataclass(frozen=True)
class Pass:
    rows: list[Reduction] = field(default_factory=list)
    columns: list[Reduction] = field(default_factory=list)
    writes: list[ScheduledStage] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.rows or self.columns or self.writes)

    def scans(self, view: SegmentView, space: IterationSpace) -> list[ScheduledStage]:
        """Those that it needs, in order. Each pass runs its own again."""
        found: list[ScheduledStage] = []
        wanted = [*self._terms, *(member.result for member in self.writes)]
        scans = (m for m in space.members.values() if isinstance(m.node, ir.Scan))
        for member in sorted(scans, key=lambda member: -view.staged.order[member.node]):
            if member.result in view.leaves(space, wanted):
                found.insert(0, member)
                wanted.append(member.source)
        return found

    @property
    def _terms(self) -> list[Element]:
        return [x for each in self.rows + self.columns for x in each.inputs]

    def pattern(self, view: SegmentView, space: IterationSpace) -> AccessPattern:
        scanned = [member.source for member in self.scans(view, space)]
        return AccessPattern.of(view, space, self.writes, self._terms + scanned)


def sort_into_passes(view: SegmentView, space: IterationSpace, online: bool) -> list[Pass]:
    """The last pass reduces no row, and may be empty. `online` reductions save passes."""
    ready: dict[Node, int] = {}  # the first pass in which each row's result is known
    passes = [Pass()]

    def earliest(element: Element) -> int:
        leaves = view.leaves(space, [element])
        return max((ready.get(leaf.node, 0) for leaf in leaves), default=0)

    order = view.staged.order
    for member in sorted(space.members.values(), key=lambda member: order[member.node]):
        node = member.node
        if isinstance(node, ir.Scan):
            ready[node] = earliest(member.source)
        if not (isinstance(node, ir.Reduce) or member.fold):
            continue
        reduction = Reduction(member, _accumulator(view, node), member.source)
        when, found = earliest(member.source), as_online(view, space, member) if online else None
        if found and (sooner := max(map(earliest, found.inputs))) < when:
            reduction, when = found, sooner
        if member.role is Role.COLUMN:
            passes[when].columns.append(reduction)
            continue
        passes[when].rows.append(reduction)
        ready[node] = when + 1
        if len(passes) == when + 1:
            passes.append(Pass())

    writes = [m for m in view.written(space) if m.role is Role.ELEMENT]
    for member in writes:
        if not view.overwrites(member):
            passes[earliest(member.result)].writes.append(member)
    for member in filter(view.overwrites, writes):  # after every read of the old value
        last = max((k for k, work in enumerate(passes) if work), default=0)
        passes[max(last, *(earliest(m.result) for m in writes))].writes.append(member)
    return passes


def count_passes(passes: Sequence[Pass]) -> int:
    return sum(1 for work in passes if work)


def _accumulator(view: SegmentView, node: Node) -> Accumulator:
    if not isinstance(node, ir.Reduce):
        return Accumulator("add", node.dtype)
    if node.op in ir.ARG_REDUCTIONS:
        return ArgMax(ir.ARG_REDUCTIONS[node.op], node.source.dtype, node.length)
    return Accumulator(node.op, node.dtype, wide=view.target.wide_sums)
