"""The scan scheduler: a team walks along each row, carrying the total so far.

Rows too few to fill the device are split. A first launch then folds each split, and the second
starts every split from the total of those before it.
"""

from __future__ import annotations

import math
from dataclasses import replace

from refuse import index as ix
from refuse import ir
from refuse.dtypes import is_float
from refuse.fusion.buffers import step_of
from refuse.fusion.placement import Frame
from refuse.index import ZERO, Index, ceil_div, ceil_power
from refuse.kernel import statements as st
from refuse.kernel.builder import Builder
from refuse.kernel.statements import Value
from refuse.phrases import counted
from refuse.sched.common.accesses import Streams, cheapest_vectors, decide_vectors
from refuse.sched.common.evaluate import Evaluator
from refuse.sched.common.layout import Layout, Threads
from refuse.sched.reduction import allreduce
from refuse.sched.reduction.accumulators import Accumulator, State
from refuse.sched.reduction.allreduce import Board, Partials, Running
from refuse.sched.view import Context, Step


class Prefix(Accumulator):
    def identity(self, b: Builder, lanes: int) -> State:
        if self.op == "add" and is_float(self.source):  # unlike 0.0, this leaves -0.0 as it is
            return (b.spread(b.const(-0.0, self.dtype), lanes),)
        return super().identity(b, lanes)


def schedule(context: Context, frame: Frame) -> list[Step]:
    member = frame.members[frame.anchor.node]
    node, written = member.node, context.written(frame)
    assert isinstance(node, ir.Scan)
    accumulator = Prefix(node.op, node.dtype)
    streams = Streams.of(context, frame, written, [member.source])
    layout = choose(context, frame, streams)
    partials = Partials(accumulator, layout.splits, frame.row.extent)

    def launch(totals_only: bool) -> Step:
        b = context.builder(layout.grid, layout.block)
        context.cap_registers(b)
        threads = Threads(b, layout)
        row = threads.at_row()
        own = Streams.of(context, frame, [], [member.source]) if totals_only else streams
        carry = Running(b, accumulator, accumulator.identity(b, row.lane.extent))
        if partials.buffers:
            earlier = partials.resume(threads, row, lambda part: (threads.split - 1 - part,))
            carry.set(allreduce.share(threads, [earlier])[0][1])
        (piece,) = threads.pieces(row)
        for slot, sources in piece.slots(own.streamed(frame.col)):
            place = piece.at(slot)
            results: dict[ir.Node, Value] = {}
            evaluator = Evaluator(b, context, frame, place, results, sources)
            term = b.cast(evaluator.evaluate(member.source), accumulator.dtype)
            valid = b.mask(place.guards[frame.col])
            term = b.spread(b.select(valid, term, accumulator.identity(b, 1)[0]), layout.lanes)
            if totals_only:
                carry.add((term,) if layout.across else accumulator.fold(b, (term,)), ())
            else:
                results[node] = accumulator.result(b, _scan(threads, carry, term, slot))
                evaluator.write(written)
        if totals_only:
            ((_, total),) = allreduce.share(threads, [(accumulator, carry.get())])
            mask = ix.require(row.valid, threads.member * -1)
            partials.suspend(b, total, threads.split, row.values[frame.row], mask, row.lane.extent)
        return context.step(b, "scan", [frame], own.traffic + partials.nbytes)

    return [launch(True), launch(False)] if layout.splits > 1 else [launch(False)]


def choose(context: Context, frame: Frame, streams: Streams) -> Layout:
    target, row, col, main = context.target, frame.row, frame.col, streams.main
    along_row, along_col = (abs(step_of(main.address, var)) if main else 0 for var in (row, col))
    across = 0 < along_row < along_col
    var = row if across else col
    vectors = cheapest_vectors(streams, target, var, peel=False)
    lanes = decide_vectors(context, streams, var, vectors, peel=False).lanes
    layout = Layout(context.usual_rows(row), col, lanes, across)
    if across:
        beside = min(ceil_power(ceil_div(layout.row.extent, lanes)), target.threads)
        team = max(1, target.warp // beside)
        layout = replace(layout, beside=beside, outer=team)
    else:
        team = min(ceil_power(ceil_div(layout.vectors, target.loads_in_flight)), target.threads)
        reason = f"each thread takes up to {target.loads_in_flight} vectors at a time"
        team = context.decide("team", team, reason, ix.powers(1, target.threads))
        layout = replace(layout, inner=team, beside=target.threads // team)
    layout = replace(layout, steps=min(target.loads_in_flight, ceil_div(layout.vectors, team)))

    rounds, threads = layout.rounds, layout.groups * layout.block
    splits = min(target.wave // (2 * threads), rounds // 4, math.isqrt(layout.vectors))
    splits = max(splits if splits >= 4 else 1, ceil_div(rounds * layout.steps, target.serial_terms))
    reason = f"whole rows give {threads:,} threads {rounds:,} rounds each"
    if context.decide("split", splits > 1, reason, [False, rounds > 1]):
        layout = replace(layout, splits=ceil_div(rounds, ceil_div(rounds, max(2, splits))))
    reason = f"the frame is {counted(row.extent, 'row')} of {col.extent:,}"
    context.decide("layout", layout.describe(), reason)
    return layout.fitted(row, col)


def _scan(threads: Threads, carry: Running, term: Value, slot: Index) -> State:
    """Each element merged with all before it: in its vector, its warp, its block and the carry."""
    b, layout, accumulator = threads.b, threads.layout, carry.accumulator

    def merge(first: Value, second: Value) -> Value:
        return accumulator.merge(b, (first,), (second,))[0]

    total = term
    if not layout.across:
        (blank,) = accumulator.identity(b, term.lanes)
        for k in range(term.lanes.bit_length() - 1):
            start = b.index(ZERO + term.lanes - 2**k, size=False)
            term = merge(b.let("window", blank, term, start), term)
        total = b.pick(term, (term.lanes - 1,))

    (before,) = carry.identity
    distances = allreduce.shuffle_distances(threads)
    for distance in distances:  # the upper half of each pair comes after all of the lower half
        other = b.shuffle(total, distance)
        before = b.select(b.mask((b.thread // distance % 2 - 1,)), merge(other, before), before)
        total = merge(total, other)
    in_warp = 1 << len(distances)
    if layout.team > in_warp:
        warp = threads.member // in_warp
        board = Board(threads, [(accumulator, (total,))], layout.team // in_warp, slot)
        board.post(warp, ix.require((), threads.member % in_warp * -1))
        b.emit(st.Barrier("block"))
        (total,) = carry.identity
        for k in range(board.parts):
            (theirs,) = board.read(0, ZERO + k)
            before = b.select(b.mask((warp - 1 - k,)), merge(theirs, before), before)
            total = merge(total, theirs)
    (so_far,) = carry.get()
    carry.set((merge(so_far, total),))
    return (merge(merge(so_far, before), term),)
