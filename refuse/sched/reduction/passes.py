"""A reduction kernel's work, sorted into passes over the row: each waits for the one before."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from refuse import index as ix
from refuse import ir
from refuse.fusion.placement import Frame, Member, Role
from refuse.index import Index
from refuse.ir import Element, Node
from refuse.sched.common.accesses import Streams
from refuse.sched.reduction import online
from refuse.sched.reduction.accumulators import Accumulator, Winner
from refuse.sched.view import Context


class Fold(NamedTuple):
    """A reduction, as `accumulator` applied to `term`."""

    member: Member
    accumulator: Accumulator
    term: Element

    @property
    def position(self) -> Index:
        """Where the term stands among those that the reduction folds."""
        node = self.member.node
        assert isinstance(node, ir.Reduce)
        index, shape = self.member.index, node.source.shape
        return ix.flatten([index[axis] for axis in node.axes], [shape[axis] for axis in node.axes])


@dataclass
class Pass:
    rows: list[Fold] = field(default_factory=list)
    columns: list[Fold] = field(default_factory=list)
    writes: list[Member] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.rows or self.columns or self.writes)

    def streams(self, context: Context, frame: Frame) -> Streams:
        terms = [fold.term for fold in self.rows + self.columns]
        return Streams.of(context, frame, self.writes, terms)


def sort_into_passes(context: Context, frame: Frame, run: bool) -> list[Pass]:
    """The last pass folds no row, and may be empty. With `run`, running statistics save passes."""
    ready: dict[Node, int] = {}  # the first pass in which each row's result is known
    passes = [Pass()]

    def earliest(element: Element) -> int:
        leaves = context.leaves(frame, [element])
        return max((ready.get(leaf.node, 0) for leaf in leaves), default=0)

    order = context.storage.order
    for member in sorted(frame.members.values(), key=lambda member: order[member.node]):
        node = member.node
        if not isinstance(node, ir.Reduce):
            continue
        found = online.recognise(context, frame, member) if run else None
        fold = Fold(member, *(found or (_accumulator(context, node), member.source)))
        when = earliest(fold.term)
        if member.role is Role.COLUMN:
            passes[when].columns.append(fold)
            continue
        passes[when].rows.append(fold)
        ready[node] = when + 1
        passes += [Pass()] * (len(passes) == when + 1)

    writes = [m for m in context.written(frame) if m.role is Role.ELEMENT]
    for member in writes:
        if not context.overwrites(member):
            passes[earliest(member.result)].writes.append(member)
    for member in filter(context.overwrites, writes):  # after every read of the old value
        last = max(k for k, work in enumerate(passes) if work)
        passes[max(last, *(earliest(m.result) for m in writes))].writes.append(member)
    return passes


def _accumulator(context: Context, node: ir.Reduce) -> Accumulator:
    if node.op in ir.ARG_REDUCTIONS:
        return Winner(ir.ARG_REDUCTIONS[node.op], node.source.dtype, node.length)
    return Accumulator(node.op, node.dtype, wide=context.target.wide_sums)
