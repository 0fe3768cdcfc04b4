"""Building a scan: a row's threads walk along it, carrying the total so far.

Rows too few to fill the device are split, and each split starts from the total of those before it.
A block learns that by `lookback`, or else from a first launch that reduces every split.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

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
from refuse.sched.scan.lookback import Lookback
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
    looks_back: bool = False


def build_scan(view: SegmentView, config: ScanConfig) -> list[ScheduledKernel]:
    (space,), layout = view.spaces, config.layout
    member = space.members[space.root.node]
    node = member.node
    assert isinstance(node, ir.Scan)
    accumulator = Prefix(node.op, node.dtype)
    workspace = Workspace(accumulator, layout.splits, space.row.extent)
    lookback = Lookback(accumulator, layout) if config.looks_back else None

    def launch(totals_only: bool) -> ScheduledKernel:
        b = view.builder(layout.grid, layout.block, config.min_blocks_per_sm)
        threads = Threads(b, layout)
        row = threads.at_row()
        written = [] if totals_only else view.written(space)
        pattern = AccessPattern.of(view, space, written, [member.source])
        carry = RunningState(b, accumulator, accumulator.identity(b, row.lane.extent))
        (part,) = threads.parts(row)
        streamed = pattern.streamed(space.col)
        kept = part.to_registers(streamed) if lookback else {}

        def terms() -> Iterator[tuple[Index, Evaluator, Value]]:
            for slot, sources in part.slots(() if lookback else streamed):
                sources |= {access: partial(get, slot) for access, get in kept.items()}
                evaluator = Evaluator(b, view, space, part.at(slot), sources=sources)
                term = b.cast(evaluator.evaluate(member.source), accumulator.dtype)
                valid = b.mask(evaluator.coords.guards[space.col])
                term = b.select(valid, term, accumulator.identity(b, 1)[0])
                yield slot, evaluator, b.spread(term, layout.lanes)

        def total() -> State:
            for _, _, term in terms():
                carry.add((term,) if layout.outer else accumulator.across_lanes(b, (term,)), ())
            return all_reduce(threads, [(accumulator, carry.get())])[0][1]

        if totals_only:
            mask = ix.require(row.valid, *ix.is_zero(threads.in_row))
            workspace.write(b, total(), threads.split, row.values[space.row], mask, row.lane.extent)
            return view.finish(b, "scan", config, pattern.traffic + workspace.nbytes)
        if lookback:
            carry.set(lookback.exchange(threads, total()))
        elif workspace.fields:
            ((_, earlier),) = all_reduce(threads, [workspace.read(threads, row, threads.split)])
            carry.set(earlier)
        for slot, evaluator, term in terms():
            evaluator.results = {node: accumulator.result(b, _scan(threads, carry, term, slot))}
            evaluator.write(written)
        return view.finish(b, "scan", config, pattern.traffic + workspace.nbytes)

    if lookback:
        return [lookback.clear(view), launch(False)]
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
