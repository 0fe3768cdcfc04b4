"""Building a scan: a row's threads walk along it, carrying the total so far.

Rows too few to fill the device are split, and each split starts from the total of those before it.
A block learns that by `lookback`, or else from a first launch that reduces every split.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from refuse import index as ix, ir
from refuse.index import Index
from refuse.sched.common.accesses import AccessPattern
from refuse.sched.common.evaluate import Evaluator
from refuse.sched.common.layout import Layout, Threads
from refuse.sched.decisions import Config
from refuse.sched.reduction.accumulators import State
from refuse.sched.reduction.allreduce import all_reduce
from refuse.sched.reduction.build import ReductionConfig, build_reduction
from refuse.sched.reduction.split import Workspace
from refuse.sched.scan.lookback import Lookback
from refuse.sched.scan.prefix import Prefix, RunningScan
from refuse.sched.view import ScheduledKernel, SegmentView


@dataclass(frozen=True)
class ScanConfig(Config):
    layout: Layout
    min_blocks_per_sm: int
    looks_back: bool = False


def build_scan(view: SegmentView, config: ScanConfig | ReductionConfig) -> list[ScheduledKernel]:
    if isinstance(config, ReductionConfig):  # several loops, which make passes over whole rows
        return [replace(x, scheduler="scan") for x in build_reduction(view, config)]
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
        scan = RunningScan(threads, member)
        carry = scan.carry
        (part,) = threads.parts(row)
        streamed = pattern.streamed(space.col)
        kept = part.to_registers(streamed) if lookback else {}

        def walk() -> Iterator[tuple[Index, Evaluator]]:
            for slot, sources in part.slots(() if lookback else streamed):
                sources |= {access: partial(get, slot) for access, get in kept.items()}
                yield slot, Evaluator(b, view, space, part.at(slot), sources=sources)

        def total() -> State:
            for term in (scan.term(evaluator) for _, evaluator in walk()):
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
        for slot, evaluator in walk():
            scan.advance(evaluator, slot)
            evaluator.write(written)
        return view.finish(b, "scan", config, pattern.traffic + workspace.nbytes)

    if lookback:
        return [lookback.clear(view), launch(False)]
    return [launch(True), launch(False)] if layout.splits > 1 else [launch(False)]
