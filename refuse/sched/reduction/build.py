"""The reduction scheduler: sums, norms, softmax and their gradients, along rows or columns."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from refuse import index as ix
from refuse.fusion.placement import Frame, Member, Role
from refuse.index import ZERO, Index, Var
from refuse.ir import Node
from refuse.kernel import statements as st
from refuse.kernel.statements import Value
from refuse.phrases import counted
from refuse.sched.common import memory
from refuse.sched.common.accesses import Streams, in_memory_order
from refuse.sched.common.evaluate import Evaluator, Place
from refuse.sched.common.layout import Piece, Sources, Threads
from refuse.sched.reduction import allreduce
from refuse.sched.reduction import choose as ladder
from refuse.sched.reduction.accumulators import State, Winner
from refuse.sched.reduction.allreduce import Partials, Running
from refuse.sched.reduction.choose import Rung
from refuse.sched.reduction.direction import turned_for_a_cpu
from refuse.sched.reduction.packed import PackedRows
from refuse.sched.reduction.passes import Fold, Pass, sort_into_passes
from refuse.sched.reduction.split import finish, resume
from refuse.sched.view import Context, Step, traffic


def schedule(context: Context, frame: Frame) -> list[Step]:
    passes, streams = _survey(context, frame)
    ordered = in_memory_order(frame, streams.largest, frame.row, frame.col)
    if ordered is not frame:
        frame, (passes, streams) = ordered, _survey(context, ordered)
    if not any(passes[1:]) and (turned := turned_for_a_cpu(context, frame, streams)):
        frame, (passes, streams) = turned, _survey(context, turned)
    rung = ladder.choose(context, frame, passes, streams)
    layout, passes = rung.layout, rung.passes
    reason = f"the frame is {counted(frame.row.extent, 'row')} of {frame.col.extent:,}"
    context.decide("layout", layout.describe(), reason)

    # Split rows take a launch per pass. What is complete only after the last takes one more.
    launches = [passes] if layout.splits == 1 else [[work] for work in passes if work]
    partials: dict[Node, Partials] = {}
    steps = [
        RowKernel(context, frame, rung, partials).build(own, writes_rows=own[-1] is passes[-1])
        for own in launches
    ]
    role, var = (Role.COLUMN, frame.col) if layout.splits == 1 else (Role.ROW, frame.row)
    late = [member for member in frame.members.values() if member.role is role]
    if late and (layout.splits == 1 or not passes[-1]):
        steps.append(finish(context, frame, late, var.index, partials))
    return steps


def _survey(context: Context, frame: Frame) -> tuple[list[Pass], Streams]:
    passes = sort_into_passes(context, frame, run=False)
    terms = [fold.term for work in passes for fold in work.rows + work.columns]
    writes = [member for work in passes for member in work.writes if member.col == frame.col]
    return passes, Streams.of(context, frame, writes, terms)


class RowKernel:
    """One launch that makes some passes over every row of a frame."""

    def __init__(
        self, context: Context, frame: Frame, rung: Rung, partials: dict[Node, Partials]
    ) -> None:
        self.context, self.frame, self.rung, self.partials = context, frame, rung, partials
        self.layout = layout = rung.layout
        self.b = context.builder(layout.grid, layout.block)
        self.b.kernel.cluster = layout.cluster
        context.cap_registers(self.b, rung.registers)
        self.threads = Threads(self.b, layout)
        self.packed = PackedRows(self.threads, rung.packed)
        self.results: dict[Node, Value] = {}
        self.columns: dict[Node, list[Running]] = {}  # for each piece of the row
        self.peers_run = layout.cluster == 1

    def build(self, passes: list[Pass], writes_rows: bool) -> Step:
        b, context, threads, layout = self.b, self.context, self.threads, self.layout
        streams = [work.streams(context, self.frame) for work in passes]
        per_row = [m for m in context.written(self.frame) if m.role is Role.ROW and writes_rows]
        columns = [fold for work in passes for fold in work.columns]
        if layout.cluster > 1:
            b.emit(st.Barrier("started"))
        if layout.turns > 1:
            self._wait_for_peers()
        for fold in columns:
            self._start_columns(fold)
        with b.loop("turn", layout.turns) as turn:
            row = threads.at_row(turn)
            self.results = resume(threads, row, self.partials)
            self.packed.fetch(list(dict.fromkeys(a for each in streams for a in each.loads)))
            kept = self._keep(threads.pieces(row))
            self._prefetch(turn + 1)
            for work, each in zip(passes, streams, strict=True):
                self._make_pass(work, each, row, kept, turn)
            self.packed.flush([access for each in streams for access in each.stores])
            Evaluator(b, context, self.frame, row, self.results).write(per_row, threads.leader)
        for fold in columns:
            self._suspend_columns(fold)

        moved = self._traffic([*streams, Streams.of(context, self.frame, per_row)])
        name = "norm" if sum(map(bool, self.rung.passes)) > 1 else "row"
        return context.step(b, "column" if layout.across else name, [self.frame], moved)

    def _keep(self, pieces: list[Piece]) -> dict[Piece, Sources]:
        """Load the row into its home. Peeled ends always go to registers."""
        kept = [access for access in self.rung.kept if access not in self.rung.packed]
        held = {piece: piece.to_registers(kept) for piece in pieces[1:]}
        body = pieces[0]
        sources = body.to_shared(kept) if self.rung.home == "shared" else body.to_registers(kept)
        packed = [access for access in self.rung.kept if access in self.rung.packed]
        return {body: {**sources, **body.to_registers(packed, via=self.packed.spot)}, **held}

    def _prefetch(self, turn: Index) -> None:
        """A block that takes turns has few neighbours to hide its latency, so it asks ahead."""
        if self.layout.turns > 1 and self.rung.kept:
            body = self.threads.pieces(self.threads.at_row(turn))[0]
            for slot, _ in body.slots():
                place = body.at(slot)
                for access in self.rung.kept:
                    memory.prefetch(self.b, place.reading(access), place.lane)

    def _make_pass(
        self, work: Pass, streams: Streams, row: Place, kept: dict[Piece, Sources], turn: Index
    ) -> None:
        b, layout = self.b, self.layout
        if not work:
            return
        totals: list[State] = []
        for k, (piece, held) in enumerate(kept.items()):
            states = self._sweep(work, streams, k, piece, held)
            pairs = zip(work.rows, totals, states, strict=False)
            totals = [fold.accumulator.merge(b, old, new) for fold, old, new in pairs] or states
        for col in dict.fromkeys(m.col for m in work.writes if m.col != layout.col):
            self._write_own_columns([m for m in work.writes if m.col == col], col, row)
        if not work.rows:
            return
        self._wait_for_peers()
        own = [(fold.accumulator, state) for fold, state in zip(work.rows, totals, strict=True)]
        shared = allreduce.share(self.threads, own, turn)
        for fold, (accumulator, state) in zip(work.rows, shared, strict=True):
            if layout.splits == 1:
                self.results[fold.member.node] = accumulator.result(b, state)
                continue
            partials = Partials(accumulator, layout.splits, layout.row.extent)
            at, mask = row.values[layout.row], ix.require(row.valid, self.threads.member * -1)
            partials.suspend(b, state, self.threads.split, at, mask, row.lane.extent)
            self.partials[fold.member.node] = partials

    def _sweep(
        self, work: Pass, streams: Streams, k: int, piece: Piece, held: Sources
    ) -> list[State]:
        """Do a pass's work on piece `k` of the row. Returns this thread's summary for each fold."""
        b, layout = self.b, self.layout
        # A GPU folds each vector at once, which saves registers. A CPU folds its lanes at the end.
        lanes = piece.at(ZERO).lane.extent
        at_once = b.target.is_gpu and not layout.across
        sums = [
            Running(b, f.accumulator, f.accumulator.identity(b, 1 if at_once else lanes))
            for f in work.rows
        ]
        early = [a for a in streams.streamed(layout.col) if a not in held]
        early = [a for a in early if a.address.uses(layout.row) or layout.row.extent == 1]
        for slot, sources in piece.slots(early):
            place = piece.at(slot)
            sources |= {access: partial(get, slot) for access, get in held.items()}
            sinks = self.packed.sinks(place)
            evaluator = Evaluator(b, self.context, self.frame, place, self.results, sources, sinks)
            for fold, running in zip(work.rows, sums, strict=True):
                summary = _summary(evaluator, fold, at_once)
                in_order = k == 0 and fold.position == layout.col.index
                running.add(summary, place.guards[layout.col], in_order=in_order)
            for fold in work.columns:
                running = self.columns[fold.member.node][k]
                running.add(_summary(evaluator, fold, False), place.guards[layout.row], slot)
            evaluator.write(m for m in work.writes if m.col == layout.col)
        if layout.across:
            return [running.get() for running in sums]
        return [running.accumulator.fold(b, running.get()) for running in sums]

    def _write_own_columns(self, members: list[Member], col: Var, row: Place) -> None:
        """Members whose rows have another width, such as a padded norm, get a loop of their own."""
        lanes = self.layout.lanes if self.layout.across else math.gcd(self.layout.lanes, col.extent)
        threads = Threads(self.b, replace(self.layout, col=col, lanes=lanes, head=None, steps=1))
        (piece,) = threads.pieces(row)
        for slot, _ in piece.slots():
            Evaluator(self.b, self.context, self.frame, piece.at(slot), self.results).write(members)

    def _start_columns(self, fold: Fold) -> None:
        self.columns[fold.member.node] = sums = []
        for piece in self.threads.pieces(self.threads.at_row()):
            blank = fold.accumulator.identity(self.b, piece.at(ZERO).lane.extent)
            sums.append(Running(self.b, fold.accumulator, blank, piece.rounds * piece.steps))

    def _suspend_columns(self, fold: Fold) -> None:
        """Every team leaves its sums, even one that had no row."""
        layout, threads, node = self.layout, self.threads, fold.member.node
        partials = Partials(fold.accumulator, layout.groups * layout.beside, layout.col.extent)
        self.partials[node] = partials
        for piece, sums in zip(threads.pieces(threads.at_row()), self.columns[node], strict=True):
            for slot, _ in piece.slots():
                place = piece.at(slot)
                at, mask, lane = place.values[layout.col], place.guards[layout.col], place.lane
                partials.suspend(self.b, sums.get(slot), threads.first_row, at, mask, lane.extent)

    def _wait_for_peers(self) -> None:
        if not self.peers_run:
            self.b.emit(st.Barrier("peers"))
            self.peers_run = True

    def _traffic(self, streams: list[Streams]) -> int:
        loads = [access for each in streams for access in each.loads]
        moved = traffic(loads) + traffic(access for each in streams for access in each.stores)
        if self.rung.home == "global" and self.context.target.is_gpu:
            large = [each.streamed(self.layout.col) for each in streams[:-1]]
            moved += sum(map(traffic, large)) - traffic(access for each in large for access in each)
        return moved + sum(partials.nbytes for partials in self.partials.values())


def _summary(evaluator: Evaluator, fold: Fold, at_once: bool) -> State:
    b, place, accumulator = evaluator.b, evaluator.place, fold.accumulator
    term, position = evaluator.evaluate(fold.term), ZERO
    if isinstance(accumulator, Winner):  # it compares, so it sees 16-bit values rounded
        term = evaluator.rounded(term, fold.term.node)
        position = fold.position.substitute(place.values)
    term = b.spread(b.cast(term, accumulator.dtype), place.lane.extent)
    if at_once and term.lanes > 1:
        return accumulator.together(b, term, position, place.lane)
    return accumulator.each(b, term, position)
