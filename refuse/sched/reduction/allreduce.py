"""Merging the summaries that a row's threads hold: by shuffles, shared memory, and across launches.

Every merge happens in a fixed order, so a repeated call gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from refuse import index as ix
from refuse.index import ZERO, Index, Mask, ceil_div
from refuse.kernel import Buffer
from refuse.kernel import statements as st
from refuse.kernel.builder import Builder, lane_variable
from refuse.kernel.statements import Registers
from refuse.sched.common import memory
from refuse.sched.common.evaluate import Place
from refuse.sched.common.layout import Threads
from refuse.sched.common.memory import Access
from refuse.sched.reduction.accumulators import Accumulator, State

Summary = tuple[Accumulator, State]


class Running:
    """Summaries in a thread's registers, one per slot, into which it merges as it goes."""

    def __init__(self, b: Builder, accumulator: Accumulator, first: State, slots: int = 1) -> None:
        self.b, self.accumulator, self.identity = b, accumulator, first
        self.registers = [Registers(value.dtype, value.lanes, slots) for value in first]
        with b.loop("step", slots, unrolled=True) as slot:
            self.set(first, slot)

    def get(self, slot: Index = ZERO) -> State:
        return tuple(self.b.get(registers, slot) for registers in self.registers)

    def set(self, state: State, slot: Index = ZERO) -> None:
        for registers, value in zip(self.registers, state, strict=True):
            self.b.set(registers, value, slot)

    def add(self, state: State, valid: Mask, slot: Index = ZERO, in_order: bool = False) -> None:
        """Merge a summary in. An idle thread merges the identity instead."""
        b, condition = self.b, self.b.mask(valid)
        pairs = zip(state, self.identity, strict=True)
        state = tuple(b.select(condition, x, none) for x, none in pairs)
        merge = self.accumulator.append if in_order else self.accumulator.merge
        self.set(merge(b, self.get(slot), state), slot)


def shuffle_distances(threads: Threads) -> list[int]:
    """The bits of a thread's number that count through its team without leaving its warp."""
    layout = threads.layout
    if layout.inner.bit_count() > 1:
        return []
    rows = range(layout.inner, layout.inner * layout.beside)
    in_warp = min(layout.block, threads.b.target.warp)
    return [bit for bit in ix.powers(1, in_warp // 2) if bit not in rows]


def share(threads: Threads, summaries: Sequence[Summary], turn: Index = ZERO) -> list[Summary]:
    """Give every thread the merged summaries of its whole team."""
    b, layout = threads.b, threads.layout
    distances = shuffle_distances(threads)
    in_warp = 1 << len(distances)
    merged = [_butterfly(b, summary, distances) for summary in summaries]
    if layout.inner.bit_count() > 1:
        merged = _without_shuffles(threads, merged, turn)
    elif layout.team > in_warp:
        board = Board(threads, merged, layout.team // in_warp, turn)
        board.post(threads.member // in_warp, ix.require((), threads.member % in_warp * -1))
        b.emit(st.Barrier("block"))
        merged = board.merged()
    if layout.cluster > 1:
        board = Board(threads, merged, layout.cluster, turn)
        with b.loop("step", ceil_div(layout.cluster, layout.team), unrolled=True) as step:
            peer = step * layout.team + threads.member
            board.post(threads.rank, ix.require((), layout.cluster - 1 - peer), peer)
        b.emit(st.Barrier("cluster"))
        merged = board.merged()
    return merged


def _without_shuffles(threads: Threads, summaries: list[Summary], turn: Index) -> list[Summary]:
    """A team whose `inner` is no power of two straddles warps: merge over `outer`, then `inner`."""
    b, layout = threads.b, threads.layout
    across = layout.beside * layout.inner
    board = Board(threads, summaries, layout.outer, turn, (b.thread % across, across))
    board.post(threads.outer, ())
    b.emit(st.Barrier("block"))
    with b.when(ix.require((), threads.outer * -1)):
        board = Board(threads, board.merged(), layout.inner, turn)
        board.post(threads.inner, ())
    b.emit(st.Barrier("block"))
    return board.merged()


def _butterfly(b: Builder, summary: Summary, distances: Sequence[int]) -> Summary:
    accumulator, state = summary
    for distance in distances:
        other = tuple(b.shuffle(value, distance) for value in state)
        if not accumulator.symmetric:  # both threads must merge in the same order
            upper = b.mask((b.thread // distance % 2 - 1,))
            pairs = list(zip(state, other, strict=True))
            state = tuple(b.select(upper, theirs, mine) for mine, theirs in pairs)
            other = tuple(b.select(upper, mine, theirs) for mine, theirs in pairs)
        state = accumulator.merge(b, state, other)
    return accumulator, state


class Board:
    """Shared memory on which each of a team's `parts` posts its summaries for the others.

    A block that takes turns alternates between two boards, which saves a barrier before reuse.
    """

    def __init__(
        self,
        threads: Threads,
        summaries: Sequence[Summary],
        parts: int,
        turn: Index,
        place: tuple[Index, int] | None = None,  # which of how many teams, if not the rows'
    ) -> None:
        self.threads, self.summaries, self.parts = threads, summaries, parts
        self.team, self.teams = place or (threads.beside, threads.layout.beside)
        self.side = turn % 2 if turn.terms else ZERO
        length = (2 if turn.terms else 1) * parts * self.teams
        self.buffers = [
            [threads.b.shared("board", value.dtype, length * value.lanes) for value in state]
            for _, state in summaries
        ]

    def _spot(self, buffer: Buffer, lanes: int, part: Index, mask: Mask = ()) -> Access:
        entry = (self.side * self.parts + part) * self.teams + self.team
        return Access(buffer, entry * lanes + lane_variable(lanes).index, mask)

    def post(self, part: Index, mask: Mask, peer: Index | None = None) -> None:
        for buffers, (_, state) in zip(self.buffers, self.summaries, strict=True):
            for buffer, value in zip(buffers, state, strict=True):
                spot = self._spot(buffer, value.lanes, part, mask)
                memory.store(self.threads.b, spot, value, lane_variable(value.lanes), peer)

    def read(self, which: int, part: Index) -> State:
        fields = zip(self.buffers[which], self.summaries[which][1], strict=True)
        spots = [(self._spot(buffer, x.lanes, part), x.lanes) for buffer, x in fields]
        return tuple(memory.load(self.threads.b, spot, lane_variable(n)) for spot, n in spots)

    def merged(self) -> list[Summary]:
        """A warp's threads read different parts, and then merge those among themselves."""
        b = self.threads.b
        distances = shuffle_distances(self.threads)[: self.parts.bit_length() - 1]
        abreast = 1 << len(distances)
        mine = self.threads.member % abreast
        merged = []
        for k, (accumulator, _) in enumerate(self.summaries):
            running = Running(b, accumulator, self.read(k, mine))
            if self.parts > abreast:
                with b.loop("part", self.parts // abreast - 1, unrolled=True) as step:
                    running.add(self.read(k, (step + 1) * abreast + mine), ())
            merged.append(_butterfly(b, (accumulator, running.get()), distances))
        return merged


@dataclass
class Partials:
    """Global memory in which one launch leaves `parts` summaries of each of `count` results."""

    accumulator: Accumulator
    parts: int
    count: int
    buffers: list[Buffer] = field(default_factory=list)

    @property
    def pitch(self) -> int:
        return ceil_div(self.count, 4) * 4 if self.count > 1 else 1  # so that vectors are aligned

    @property
    def nbytes(self) -> int:
        return sum(self.parts * self.count * buffer.dtype.itemsize for buffer in self.buffers)

    def suspend(
        self, b: Builder, state: State, part: Index, at: Index, mask: Mask, lanes: int
    ) -> None:
        span = range(self.parts * self.pitch)
        self.buffers = self.buffers or [Buffer("partials", value.dtype, span) for value in state]
        address = part * self.pitch + at
        for buffer, value in zip(self.buffers, state, strict=True):
            memory.store(b, Access(buffer, address, mask), value, lane_variable(lanes))

    def resume(
        self, threads: Threads, row: Place, wanted: Callable[[Index], Mask] = lambda _: ()
    ) -> Summary:
        """The team divides the parts among its threads. Follow with `share`."""
        b, team, lanes = threads.b, threads.layout.team, row.lane.extent
        identity = tuple(b.spread(value, lanes) for value in self.accumulator.identity(b, lanes))
        running = Running(b, self.accumulator, identity)
        each = ceil_div(self.parts, team)
        steps = min(each, 2 * b.target.loads_in_flight)
        with b.loop("round", ceil_div(each, steps)) as round_, b.loop("step", steps, True) as step:
            part = (round_ * steps + step) * team + threads.member
            exists = ix.require(wanted(part), self.parts - 1 - part)
            address = part * self.pitch + row.values[threads.layout.row]
            mask = ix.require(exists, *row.valid)
            loaded = (memory.load(b, Access(x, address, mask), row.lane) for x in self.buffers)
            running.add(tuple(loaded), exists)
        return self.accumulator, running.get()
