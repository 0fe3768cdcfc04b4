"""Building a scan: a row's threads walk along it, carrying the total so far.

Rows too few to fill the device are split. A first launch then reduces each split, and the second
starts every split from the total of those before it.
"""

from dataclasses import dataclass

from refuse import index as ix, ir
from refuse.dtypes import is_float
from refuse.index import ZERO, Index
from refuse.kernel import statements as st
from refuse.kernel.builder import Builder
from refuse.kernel.statements import Value
from refuse.sched.common.accesses import AccessPattern
from refuse.sched.common.evaluate import Evaluator
from refuse.sched.common.layout import Layout, Threads
from refuse.sched.decisions import Config
from refuse.sched.reduction.accumulators import Accumulator, RunningState, State
from refuse.sched.reduction.allreduce import Scratch, all_reduce, is_upper, shuffle_distances
from refuse.sched.reduction.split import Workspace
from refuse.sched.view import ScheduledKernel, SegmentView


class Prefix(Accumulator):
    def identity(self, b: Builder, lanes: int) -> State:
        if self.op == "add" and is_float(self.source):  # unlike 0.0, this leaves -0.0 as it is
            return (b.spread(b.const(-0.0, self.dtype), lanes),)
        return super().identity(b, lanes)


@dataclass(frozen=True)
class ScanConfig(Config):
    layout: Layout
    min_blocks_per_sm: int


def build_scan(view: SegmentView, config: ScanConfig) -> list[ScheduledKernel]:
    (space,), layout = view.spaces, config.layout
    member = space.members[space.root.node]
    node = member.node
    assert isinstance(node, ir.Scan)
    accumulator = Prefix(node.op, node.dtype)
    workspace = Workspace(accumulator, layout.splits, space.row.extent)

    def launch(totals_only: bool) -> ScheduledKernel:
        b = view.builder(layout.grid, layout.block, config.min_blocks_per_sm)
        threads = Threads(b, layout)
        row = threads.at_row()
        written = [] if totals_only else view.written(space)
        pattern = AccessPattern.of(view, space, written, [member.source])
        carry = RunningState(b, accumulator, accumulator.identity(b, row.lane.extent))
        if workspace.fields:
            ((_, earlier),) = all_reduce(threads, [workspace.read(threads, row, threads.split)])
            carry.set(earlier)
        (part,) = threads.parts(row)
        for slot, sources in part.slots(pattern.streamed(space.col)):
            coords = part.at(slot)
            results: dict[ir.Node, Value] = {}
            evaluator = Evaluator(b, view, space, coords, results, sources)
            term = b.cast(evaluator.evaluate(member.source), accumulator.dtype)
            valid = b.mask(coords.guards[space.col])
            term = b.spread(b.select(valid, term, accumulator.identity(b, 1)[0]), layout.lanes)
            if totals_only:
                carry.add((term,) if layout.outer else accumulator.across_lanes(b, (term,)), ())
            else:
                results[node] = accumulator.result(b, _scan(threads, carry, term, slot))
                evaluator.write(written)
        if totals_only:
            ((_, total),) = all_reduce(threads, [(accumulator, carry.get())])
            mask = ix.require(row.valid, *ix.is_zero(threads.in_row))
            workspace.write(b, total, threads.split, row.values[space.row], mask, row.lane.extent)
        return view.finish(b, "scan", config, pattern.traffic + workspace.nbytes)

    return [launch(True), launch(False)] if layout.splits > 1 else [launch(False)]


def _scan(threads: Threads, carry: RunningState, term: Value, slot: Index) -> State:
    """Each element merged with all before it: in its vector, its warp, its block and the carry."""
    b, layout, accumulator = threads.b, threads.layout, carry.accumulator

    def merge(first: Value, second: Value) -> Value:
        return accumulator.merge(b, (first,), (second,))[0]

    total = term
    if not layout.outer:
        (blank,) = accumulator.identity(b, term.lanes)
        for k in range(term.lanes.bit_length() - 1):
            start = b.index(ZERO + term.lanes - 2**k, size=False)
            term = merge(b.let("window", blank, term, start), term)
        total = b.pick(term, (term.lanes - 1,))

    (before,) = carry.identity
    distances = shuffle_distances(threads)
    for distance in distances:  # the upper half of each pair comes after all of the lower half
        other = b.shuffle(total, distance)
        before = b.select(is_upper(b, distance), merge(other, before), before)
        total = merge(total, other)
    in_warp = 1 << len(distances)
    if layout.threads_per_row > in_warp:
        warp, warps = threads.in_row // in_warp, layout.threads_per_row // in_warp
        scratch = Scratch(threads, [(accumulator, (total,))], warps, slot)
        scratch.store(warp, where=ix.is_zero(threads.in_row % in_warp))
        b.emit(st.Barrier("block"))
        (total,) = carry.identity
        for k in range(scratch.parts):
            (theirs,) = scratch.read(0, ZERO + k)
            before = b.select(b.mask((warp - 1 - k,)), merge(theirs, before), before)
            total = merge(total, theirs)
    (so_far,) = carry.get()
    carry.set((merge(so_far, total),))
    return (merge(merge(so_far, before), term),)
