"""The reduction scheduler: sums, norms, softmax and their backward passes, along rows or columns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from refuse import index as ix
from refuse.index import ZERO, Index, Var
from refuse.ir import Node
from refuse.kernel import statements as st
from refuse.kernel.statements import Value
from refuse.placement import Frame, Member, Role
from refuse.sched import exchange, ladder, memory
from refuse.sched.accumulators import State, Winner
from refuse.sched.context import Context, Step, traffic
from refuse.sched.evaluate import Evaluator, Place
from refuse.sched.exchange import Partials, Running
from refuse.sched.ladder import Rung
from refuse.sched.layout import Piece, Sources, Threads
from refuse.sched.packed import PackedRows
from refuse.sched.passes import Fold, Pass, sort_into_passes
from refuse.sched.streams import Streams, in_memory_order


def schedule(context: Context, frame: Frame) -> list[Step]:
    passes, streams = _survey(context, frame)
    ordered = in_memory_order(frame, streams.largest, frame.row, frame.col)
    if ordered is not frame:
        frame, (passes, streams) = ordered, _survey(context, ordered)
    rung = ladder.choose(context, frame, passes, streams)
    layout, passes = rung.layout, rung.passes
    context.decide(
        "layout",
        layout.describe(),
        f"the frame is {frame.row.extent:,} rows of {frame.col.extent:,}",
    )

    partials: dict[Node, Partials] = {}
    if layout.splits == 1:
        steps = [RowKernel(context, frame, rung, partials).build(passes, writes_rows=True)]
        columns = [m for m in frame.members.values() if m.role is Role.COLUMN]
        return (
            steps + [finish(context, frame, columns, frame.col.index, partials)]
            if columns
            else steps
        )
    steps = [
        RowKernel(context, frame, rung, partials).build([work], writes_rows=work is passes[-1])
        for work in passes
        if work
    ]
    rows = [m for m in frame.members.values() if m.role is Role.ROW]
    return (
        steps if passes[-1] else [*steps, finish(context, frame, rows, frame.row.index, partials)]
    )


def _survey(context: Context, frame: Frame) -> tuple[list[Pass], Streams]:
    passes = sort_into_passes(context, frame, run=False)
    terms = [fold.term for work in passes for fold in work.rows + work.columns]
    writes = [member for work in passes for member in work.writes if member.col == frame.col]
    return passes, Streams.of(context, writes, terms)


def finish(
    context: Context,
    frame: Frame,
    members: list[Member],
    at: Index,
    partials: Mapping[Node, Partials],
) -> Step:
    """The launch that merges partial results, which lie in the order `at`, and writes what follows."""
    some = next(iter(partials.values()))
    row = Var("result", some.count)
    variables = [var for var in (frame.row, frame.col) if at.uses(var)]
    values = {frame.row: ZERO, frame.col: ZERO}
    values.update(
        zip(variables, ix.unflatten(row.index, [v.extent for v in variables]), strict=True)
    )
    frame = replace(frame, members={m.node: m for m in members}).substitute(values, row, frame.col)
    layout = ladder.for_partials(context.target, row, some.parts)
    context.decide(
        "layout", layout.describe(), f"{some.count:,} results have {some.parts:,} partial sums each"
    )

    b = context.builder(layout.grid, layout.block)
    threads = Threads(b, layout)
    place = threads.at_row()
    written = context.written(frame)
    Evaluator(b, context, place, _resume(threads, place, partials)).write(written, threads.leader)
    moved = Streams.of(context, written).traffic + sum(p.nbytes for p in partials.values())
    step = context.step(b, "finish", [frame], moved)
    step.kernel.name = f"finish_{step.kernel.name}"
    return step


def _resume(threads: Threads, row: Place, partials: Mapping[Node, Partials]) -> dict[Node, Value]:
    summaries = (
        exchange.share(threads, [p.resume(threads, row) for p in partials.values()])
        if partials
        else []
    )
    return {
        node: acc.result(threads.b, state)
        for node, (acc, state) in zip(partials, summaries, strict=True)
    }


class RowKernel:
    """One launch that makes some passes over every row of a frame."""

    def __init__(
        self, context: Context, frame: Frame, rung: Rung, partials: dict[Node, Partials]
    ) -> None:
        self.context, self.frame, self.rung, self.partials = context, frame, rung, partials
        self.layout = layout = rung.layout
        self.b = context.builder(layout.grid, layout.block)
        self.b.kernel.cluster = layout.cluster
        self.b.kernel.resident = rung.resident or self.b.kernel.resident
        self.threads = Threads(self.b, layout)
        self.packed = PackedRows(self.threads, rung.packed)
        self.results: dict[Node, Value] = {}
        self.columns: dict[Node, list[Running]] = {}  # for each piece of the row
        self.peers_run = layout.cluster == 1

    def build(self, passes: list[Pass], writes_rows: bool) -> Step:
        b, context, threads, layout = self.b, self.context, self.threads, self.layout
        streams = [work.streams(context) for work in passes]
        per_row = [m for m in context.written(self.frame) if m.role is Role.ROW and writes_rows]
        columns = [fold for work in passes for fold in work.columns]
        if layout.cluster > 1:
            b.emit(st.Barrier("started"))
        if layout.turns > 1:
            self._wait_for_peers()
        for fold in columns:
            self.columns[fold.member.node] = [
                Running(
                    b,
                    fold.accumulator,
                    fold.accumulator.identity(b, piece.at(ZERO).lane.extent),
                    piece.rounds * piece.steps,
                )
                for piece in threads.pieces(threads.at_row())
            ]
        with b.loop("turn", layout.turns) as turn:
            row = threads.at_row(turn)
            self.results = _resume(threads, row, self.partials)
            self.packed.fetch(list(dict.fromkeys(a for each in streams for a in each.loads)))
            kept = self._keep(threads.pieces(row))
            self._prefetch(turn + 1)
            for work, each in zip(passes, streams, strict=True):
                self._make_pass(work, each, row, kept, turn)
            self.packed.flush([access for each in streams for access in each.stores])
            Evaluator(b, context, row, self.results).write(per_row, threads.leader)
        for fold in columns:
            self._suspend_columns(fold)

        moved = self._traffic([*streams, Streams.of(context, per_row)])
        name = (
            "column" if layout.across else "norm" if sum(map(bool, self.rung.passes)) > 1 else "row"
        )
        return context.step(b, name, [self.frame], moved)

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
        if self.layout.turns > 1 and self.rung.kept and self.context.forced.get("prefetch", 1):
            turn += self.context.forced.get("prefetch", 1) - 1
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
        summaries = [
            (fold.accumulator, state) for fold, state in zip(work.rows, totals, strict=True)
        ]
        for fold, (accumulator, state) in zip(
            work.rows, exchange.share(self.threads, summaries, turn), strict=True
        ):
            if layout.splits == 1:
                self.results[fold.member.node] = accumulator.result(b, state)
            else:
                partials = self.partials[fold.member.node] = Partials(
                    accumulator, layout.splits, layout.row.extent
                )
                mask = ix.require(row.valid, self.threads.member * -1)
                partials.suspend(
                    b, state, self.threads.split, row.values[layout.row], mask, row.lane.extent
                )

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
            evaluator = Evaluator(
                b, self.context, place, self.results, sources, self.packed.sinks(place)
            )
            for fold, running in zip(work.rows, sums, strict=True):
                running.add(_summary(evaluator, fold, at_once), place.guards[layout.col])
            for fold in work.columns:
                self.columns[fold.member.node][k].add(
                    _summary(evaluator, fold, False), place.guards[layout.row], slot
                )
            evaluator.write(m for m in work.writes if m.col == layout.col)
        states = [running.get() for running in sums]
        return (
            states
            if layout.across
            else [r.accumulator.fold(b, s) for r, s in zip(sums, states, strict=True)]
        )

    def _write_own_columns(self, members: list[Member], col: Var, row: Place) -> None:
        """Members whose rows have another width, such as a padded norm, get a loop of their own."""
        lanes = self.layout.lanes if self.layout.across else math.gcd(self.layout.lanes, col.extent)
        threads = Threads(self.b, replace(self.layout, col=col, lanes=lanes, head=None, steps=1))
        (piece,) = threads.pieces(row)
        for slot, _ in piece.slots():
            Evaluator(self.b, self.context, piece.at(slot), self.results).write(members)

    def _suspend_columns(self, fold: Fold) -> None:
        layout, threads = self.layout, self.threads
        parts = min(layout.groups * layout.beside, layout.row.extent)
        partials = self.partials[fold.member.node] = Partials(
            fold.accumulator, parts, layout.col.extent
        )
        for piece, running in zip(
            threads.pieces(threads.at_row()), self.columns[fold.member.node], strict=True
        ):
            for slot, _ in piece.slots():
                place = piece.at(slot)
                at = place.values[layout.col]
                partials.suspend(
                    self.b, running.get(slot), threads.first_row, at, place.valid, place.lane.extent
                )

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
        term, position = (
            evaluator.rounded(term, fold.term.node),
            fold.position.substitute(place.values),
        )
    term = b.spread(b.cast(term, accumulator.dtype), place.lane.extent)
    if at_once and term.lanes > 1:
        return accumulator.together(b, term, position, place.lane)
    return accumulator.each(b, term, position)
