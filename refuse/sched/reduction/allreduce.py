"""All-reduce: merging the states of a row's threads, by shuffles and through shared memory.

Every merge happens in a fixed order, so a repeated call gives the same bits.
"""

from collections.abc import Sequence

from refuse import index as ix
from refuse.index import ZERO, Index, Mask, ceil_div
from refuse.kernel import Buffer, statements as st
from refuse.kernel.builder import Builder, lane_variable
from refuse.kernel.statements import Value
from refuse.sched.common import memory
from refuse.sched.common.layout import Threads
from refuse.sched.common.memory import Access
from refuse.sched.reduction.accumulators import Accumulator, RunningState, State

Partial = tuple[Accumulator, State]


def shuffle_distances(threads: Threads) -> list[int]:
    """The bits of a thread's number that count through its row without leaving its warp."""
    layout = threads.layout
    if layout.fast.bit_count() > 1:
        return []
    rows = range(layout.fast, layout.fast * layout.thread_rows)
    in_warp = min(layout.block, threads.b.target.warp)
    return [bit for bit in ix.powers(1, in_warp // 2) if bit not in rows]


def all_reduce(threads: Threads, partials: Sequence[Partial], wave: Index = ZERO) -> list[Partial]:
    """Give every thread the merged states of all the threads of its row."""
    b, layout, in_row = threads.b, threads.layout, threads.in_row
    distances = shuffle_distances(threads)
    in_warp, per_row = 1 << len(distances), layout.threads_per_row
    merged = [butterfly(b, each, distances) for each in partials]
    if layout.fast.bit_count() > 1:
        merged = _without_shuffles(threads, merged, wave)
    elif per_row > in_warp:
        scratch = Scratch(threads, merged, per_row // in_warp, wave)
        scratch.store(in_row // in_warp, where=ix.is_zero(in_row % in_warp))
        b.emit(st.Barrier("block"))
        merged = scratch.merged()
    if layout.cluster > 1:
        scratch = Scratch(threads, merged, layout.cluster, wave)
        with b.loop("step", ceil_div(layout.cluster, per_row), unrolled=True) as step:
            peer = step * per_row + in_row
            scratch.store(threads.cluster_rank, where=ix.below(peer, layout.cluster), in_block=peer)
        b.emit(st.Barrier("cluster"))
        merged = scratch.merged()
    return merged


def _without_shuffles(threads: Threads, partials: list[Partial], wave: Index) -> list[Partial]:
    """If `fast` is no power of two, a row's threads straddle warps: merge over `slow` first."""
    b, layout = threads.b, threads.layout
    columns = layout.thread_rows * layout.fast
    scratch = Scratch(threads, partials, layout.slow, wave, (b.thread % columns, columns))
    scratch.store(threads.slow)
    b.emit(st.Barrier("block"))
    with b.when(ix.is_zero(threads.slow)):
        scratch = Scratch(threads, scratch.merged(), layout.fast, wave)
        scratch.store(threads.fast)
    b.emit(st.Barrier("block"))
    return scratch.merged()


def is_upper(b: Builder, distance: int) -> Value | None:
    """Whether this thread is the later one of the two that shuffle at this distance."""
    return b.mask(ix.below(ZERO, b.thread // distance % 2))


def butterfly(b: Builder, partial: Partial, distances: Sequence[int]) -> Partial:
    accumulator, state = partial
    for distance in distances:
        other = tuple(b.shuffle(value, distance) for value in state)
        if not accumulator.symmetric:  # both threads must merge in the same order
            upper = is_upper(b, distance)
            pairs = list(zip(state, other, strict=True))
            state = tuple(b.select(upper, theirs, mine) for mine, theirs in pairs)
            other = tuple(b.select(upper, mine, theirs) for mine, theirs in pairs)
        state = accumulator.merge(b, state, other)
    return accumulator, state


class Scratch:
    """Shared memory in which each of a row's `parts` stores its states for the others.

    A grid-stride loop alternates between two buffers, which saves a barrier before reuse.
    """

    def __init__(
        self,
        threads: Threads,
        partials: Sequence[Partial],
        parts: int,
        wave: Index,
        group: tuple[Index, int] | None = None,  # which of how many, if not the block's rows
    ) -> None:
        self.threads, self.partials, self.parts = threads, partials, parts
        self.group, self.groups = group or (threads.thread_row, threads.layout.thread_rows)
        self.side = wave % 2 if wave.terms else ZERO
        length = (2 if wave.terms else 1) * parts * self.groups
        self.buffers = [
            [threads.b.shared("scratch", value.dtype, length * value.lanes) for value in state]
            for _, state in partials
        ]

    def _spot(self, buffer: Buffer, lanes: int, part: Index, mask: Mask = ()) -> Access:
        entry = (self.side * self.parts + part) * self.groups + self.group
        return Access(buffer, entry * lanes + lane_variable(lanes).index, mask)

    def store(self, part: Index, where: Mask = (), in_block: Index | None = None) -> None:
        for buffers, (_, state) in zip(self.buffers, self.partials, strict=True):
            for buffer, value in zip(buffers, state, strict=True):
                spot = self._spot(buffer, value.lanes, part, where)
                memory.store(self.threads.b, spot, value, lane_variable(value.lanes), in_block)

    def read(self, which: int, part: Index) -> State:
        fields = zip(self.buffers[which], self.partials[which][1], strict=True)
        spots = [(self._spot(buffer, x.lanes, part), x.lanes) for buffer, x in fields]
        return tuple(memory.load(self.threads.b, spot, lane_variable(n)) for spot, n in spots)

    def merged(self) -> list[Partial]:
        """A warp's threads read different parts, and then merge those among themselves."""
        b = self.threads.b
        distances = shuffle_distances(self.threads)[: self.parts.bit_length() - 1]
        distances = distances if b.target.has.shuffles else []  # each would take two barriers
        at_once = 1 << len(distances)
        mine = self.threads.in_row % at_once
        merged = []
        for k, (accumulator, _) in enumerate(self.partials):
            running = RunningState(b, accumulator, self.read(k, mine))
            if self.parts > at_once:
                with b.loop("part", self.parts // at_once - 1, unrolled=True) as step:
                    running.add(self.read(k, (step + 1) * at_once + mine), ())
            merged.append(butterfly(b, (accumulator, running.get()), distances))
        return merged
