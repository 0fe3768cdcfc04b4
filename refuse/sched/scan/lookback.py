"""A scan in one pass: each block keeps its part of a row on chip while it asks earlier blocks.

Every block signals its total as soon as it has it. Blocks form groups, with a block for each
thread, and the last of a group signals the group's total. So a block adds up the totals before it
in its group, and those of all earlier groups. No wait is more than two deep, and the order of the
sums never changes.
"""

from refuse import index as ix, sizes as sz
from refuse.dtypes import U64, unsigned
from refuse.index import Index, Mask, ceil_div
from refuse.kernel import Buffer, signals
from refuse.kernel.builder import Builder
from refuse.kernel.statements import Value
from refuse.sched.common import memory
from refuse.sched.common.layout import Layout, Threads
from refuse.sched.common.memory import Access
from refuse.sched.decisions import Config
from refuse.sched.reduction.accumulators import Accumulator, RunningState, State
from refuse.sched.reduction.allreduce import all_reduce
from refuse.sched.view import ScheduledKernel, SegmentView


class Lookback:
    """A block has one row. A signal holds 32 bits of a total, above a 1 that says it is sent."""

    def __init__(self, accumulator: Accumulator, layout: Layout) -> None:
        self.accumulator, self.layout = accumulator, layout
        self.groups = ceil_div(layout.splits, layout.block)
        self.words = accumulator.dtype.itemsize // 4
        self.count = layout.row.extent * (layout.splits + self.groups) * self.words
        self.buffer = Buffer("signals", U64, sz.span(0, self.count))

    def clear(self, view: SegmentView) -> ScheduledKernel:
        block = view.target.threads
        b = view.builder(ceil_div(self.count, block), block)
        at = b.block * block + b.thread
        memory.store(b, Access(self.buffer, at, ix.below(at, self.count)), b.const(0, U64))
        scheduled = view.finish(b, "clear", Config(), self.buffer.nbytes)
        b.kernel.name = "clear_signals"
        return scheduled

    def exchange(self, threads: Threads, total: State) -> State:
        """Given this block's total, that of all blocks before it in the row."""
        b, accumulator, size = threads.b, self.accumulator, self.layout.block
        blocks = threads.first_row * (self.layout.splits + self.groups)
        groups, own = blocks + self.layout.splits, b.thread
        group, rank = threads.split // size, threads.split % size

        self._send(b, blocks + threads.split, total, ix.is_zero(own))
        theirs = self._receive(b, blocks + group * size + own, ix.below(own, rank))
        ((_, in_group),) = all_reduce(threads, [(accumulator, theirs)])
        if sz.most(self.groups) == 1:
            return in_group
        is_last = ix.require(ix.is_zero(own), rank - (size - 1))
        self._send(b, groups + group, accumulator.merge(b, in_group, total), is_last)
        running = RunningState(b, accumulator, accumulator.identity(b, 1))
        with b.loop("loop", ceil_div(self.groups, size)) as turn:
            other = turn * size + own
            running.add(self._receive(b, groups + other, ix.below(other, group)), ())
        ((_, earlier),) = all_reduce(threads, [(accumulator, running.get())])
        return accumulator.merge(b, earlier, in_group)

    def _send(self, b: Builder, at: Index, state: State, mask: Mask) -> None:
        bits = b.cast(b.let("bitcast", state[0], dtype=unsigned(state[0].dtype)), U64)
        for k in range(self.words):
            word = b.let("bitwise_or", _shifted(b, bits, 32 - 32 * k), b.const(1, U64))
            index = b.index(at * self.words + k)
            b.emit(signals.Send(b.use(self.buffer, write=True), index, word, b.mask(mask)))

    def _receive(self, b: Builder, at: Index, mask: Mask) -> State:
        """The identity, where the mask fails."""
        bits, dtype = b.const(0, U64), self.accumulator.dtype
        for k in range(self.words):
            word = b.fresh(U64)
            b.emit(signals.Receive(word, self.buffer, b.index(at * self.words + k), b.mask(mask)))
            half = b.let("right_shift", word, b.const(32, U64))
            bits = b.let("bitwise_or", bits, _shifted(b, half, 32 * k))
        value = b.let("bitcast", b.cast(bits, unsigned(dtype)), dtype=dtype)
        return (b.select(b.mask(mask), value, self.accumulator.identity(b, 1)[0]),)


def _shifted(b: Builder, x: Value, bits: int) -> Value:
    return b.let("left_shift", x, b.const(bits, U64)) if bits else x
