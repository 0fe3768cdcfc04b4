"""Which thread visits which element, for pointwise work, reductions and scans alike.

A thread's number is `(slow, thread_row, fast)`: `fast` and `slow` count through the threads of one
row, and `thread_row` through the block's rows. Keeping a row's threads in `fast` makes a warp run
along the row; keeping them in `slow` makes it run across rows, as an outer reduction needs. A row
that is too long for a block is shared by a `cluster` of blocks, or cut into `splits`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from refuse import index as ix, sizes as sz
from refuse.index import ZERO, Index, Var, ceil_div
from refuse.kernel import statements as st
from refuse.kernel.builder import SCALAR, Builder, lane_variable
from refuse.kernel.statements import Registers, Value
from refuse.phrases import counted
from refuse.sched.common import memory
from refuse.sched.common.evaluate import Coordinates
from refuse.sched.common.memory import Access


@dataclass(frozen=True)
class Layout:
    row: Var
    col: Var
    lanes: int = 1
    outer: bool = False  # whether a vector's lanes are different rows, not different columns
    head: Index | None = None  # columns peeled off a row's start, in terms of `row`, to align it
    lead: Index | None = None  # or else idle lanes before its start, which keep it in one piece
    batch: int | None = None  # if set, rows come in runs of so many, and no vector lies in two
    fast: int = 1
    thread_rows: int = 1
    slow: int = 1
    cluster: int = 1
    splits: int = 1
    unroll: int = 1  # vectors that a thread takes in one iteration
    adjacent: bool = False  # whether those are neighbours, so that they can share their loads
    max_groups: int | None = None  # if set, so many cover the rows, in a grid-stride loop

    @property
    def threads_per_row(self) -> int:
        return self.fast * self.slow

    @property
    def block(self) -> int:
        return self.threads_per_row * self.thread_rows

    @property
    def rows_per_block(self) -> int:
        return self.thread_rows * (self.lanes if self.outer else 1)

    @property
    def groups(self) -> int:
        rows = self.row.extent
        if self.batch:
            rows = rows // self.batch * ceil_div(self.batch, self.lanes) * self.lanes
        return self.max_groups or ceil_div(rows, self.rows_per_block)

    @property
    def grid_iterations(self) -> int:
        if self.max_groups is None:
            return 1
        return ceil_div(self.row.extent, self.rows_per_block * self.max_groups)

    def first_column(self, row: Coordinates) -> Index:
        """Where a row's first vector starts: within a vector of 0, even past the last row.

        `head` and `lead` were simplified for the rows that exist. A thread that has none still
        loads what all rows share, guarded only by its column.
        """
        if self.head is not None:
            return self.head.substitute(row.values) % self.lanes
        return ZERO if self.lead is None else self.lead.substitute(row.values) % self.lanes * -1

    @property
    def vectors(self) -> int:
        """How many vectors a row has, not counting what is peeled."""
        if self.outer:
            return self.col.extent
        if self.head is None:
            return ceil_div(self.col.extent + (self.lead or ZERO).bounds[1], self.lanes)
        return self.col.extent // self.lanes

    @property
    def iterations(self) -> int:
        each = self.threads_per_row * self.cluster * self.unroll
        if sz.same(self.splits, enough_splits(self.vectors, each)):
            return 1
        count = ceil_div(self.vectors, each * self.splits)
        return count if sz.most(count) > 1 else 1

    @property
    def grid(self) -> int:
        return self.groups * self.splits * self.cluster

    def describe(self) -> str:
        threads, blocks = counted(self.threads_per_row, "thread"), self.cluster * self.splits
        spread = f"{blocks:,} blocks of {threads}" if sz.most(blocks) > 1 else threads
        each = counted(self.iterations * self.unroll, "vector")
        return f"{counted(self.rows_per_block, 'row')} per block, {spread} per row, {each} each"


def enough_splits(vectors: int, each: int) -> int:
    """For a row whose blocks take `each` vectors. One is needed even if all of it is peeled."""
    return ceil_div(vectors, each) if sz.least(vectors) else vectors // each + 1


class Threads:
    """A layout's coordinates, for the thread that runs the kernel being built."""

    def __init__(self, b: Builder, layout: Layout, block: Index | None = None) -> None:
        self.b, self.layout = b, layout
        block = b.block if block is None else block
        shape = (layout.slow, layout.thread_rows, layout.fast)
        self.slow, self.thread_row, self.fast = ix.unflatten(b.thread, shape)
        self.in_row = self.slow * layout.fast + self.fast
        groups, splits, cluster = layout.groups, layout.splits, layout.cluster
        if layout.outer:  # either way, neighbouring blocks take neighbouring memory
            self.split, group, self.cluster_rank = ix.unflatten(block, (splits, groups, cluster))
        else:
            group, self.split, self.cluster_rank = ix.unflatten(block, (groups, splits, cluster))
        self.lane = lane_variable(layout.lanes)
        self.first_row = group * layout.thread_rows + self.thread_row

    @property
    def leader(self) -> ix.Mask:
        """Holds in one thread of each row."""
        return ix.is_zero(self.in_row, self.cluster_rank, self.split)

    def at_row(self, wave: Index = ZERO) -> Coordinates:
        layout = self.layout
        row = wave * (layout.groups * layout.thread_rows) + self.first_row
        if layout.batch:
            return self._in_batch(row, layout.batch)
        if layout.outer:
            row = row * layout.lanes + self.lane.index
        guard = memory.merge_lanes(ix.below(row, layout.row.extent), self.lane)
        lane = self.lane if layout.outer else SCALAR
        return Coordinates({layout.row: row}, {layout.row: guard}, lane)

    def _in_batch(self, vector: Index, size: int) -> Coordinates:
        """A last vector that would overhang moves back, and idles in the lanes that it repeats."""
        b, lane, var = self.b, self.lane, self.layout.row
        each = ceil_div(size, lane.extent)
        batch, first = vector // each, vector % each * lane.extent
        row = b.at_most("top", first, size - lane.extent) + lane.index
        guard = ix.require(ix.below(batch, var.extent // size), row - first)
        return Coordinates({var: batch * size + row}, {var: guard}, lane)

    def parts(self, row: Coordinates) -> list[RowPart]:
        """The aligned body of a row, and then its peeled ends if it has any."""
        layout, col, cols = self.layout, self.layout.col, ZERO + self.layout.col.extent
        stride = layout.threads_per_row * layout.cluster
        start = self.cluster_rank * layout.threads_per_row + self.in_row
        head = layout.first_column(row)
        lanes = 1 if layout.outer else layout.lanes
        run = layout.unroll if layout.adjacent else 1

        def body(slot: Index) -> Coordinates:
            turn = self.split * (layout.iterations * layout.unroll) + slot
            vector = (turn // run * stride + start) * run + turn % run
            first = head + vector * lanes
            here = first if layout.outer else first + self.lane.index
            last = here if layout.head is None else first + (lanes - 1)
            guard = ix.require(ix.below(last, cols), *([here] if layout.lead else []))
            guard = memory.merge_lanes(guard, self.lane)
            return row.moved(col, here, guard, self.lane)

        parts = [RowPart(self.b, layout.iterations, layout.unroll, body, layout.adjacent)]
        if layout.head is None:
            return parts
        # The tail and then the head, one element each, as if the row were a ring.
        tail = (cols - head) % lanes
        most = min(sz.most((head + tail).bounds[1]), 2 * (lanes - 1))  # bounds may be loose

        def ends(slot: Index) -> Coordinates:
            k = slot * stride + start
            here = cols - tail + k if head == ZERO else (k - tail + col.extent) % col.extent
            guard = ix.require(ix.below(k, head + tail), *ix.is_zero(self.split))
            return row.moved(col, here, guard)

        return [*parts, RowPart(self.b, 1, ceil_div(most, stride), ends)] if most > 0 else parts


Loaded = dict[Access, Callable[[], Value]]
Sources = Mapping[Access, Callable[[Index], Value]]
"""Loads made ahead of their use: each gives its value at one of a thread's slots."""


@dataclass(eq=False)
class RowPart:
    """A thread's share of a row's body or ends: `iterations * unroll` slots."""

    b: Builder
    iterations: int
    unroll: int
    at: Callable[[Index], Coordinates]
    literal: bool = False  # whether each step is written out, so that equal values in two are one
    arriving: bool = False  # whether copies to shared memory are under way, a group per iteration

    def slots(self, early: Sequence[Access] = ()) -> Iterator[tuple[Index, Loaded]]:
        """Loop over the slots. Each iteration first issues all of its `early` loads."""
        with self.b.loop("loop", self.iterations) as iteration:
            if self.arriving:  # closing an empty group makes the oldest one due
                self.b.emit(st.AwaitCopies(sz.most(self.iterations)))
            first = iteration * self.unroll
            ahead = self.to_registers(early, first) if self.unroll > 1 else {}
            for step in self._unrolled():
                yield first + step, {access: partial(get, step) for access, get in ahead.items()}
        self.arriving = False

    def _unrolled(self) -> Iterator[Index]:
        """If only the last step can pass the end of the row, the others are spared the test."""
        if self.literal:
            yield from (ZERO + step for step in range(self.unroll))
            return
        last, at = self.unroll - 1, self.at
        is_straight = last > 0 and sz.same(self.iterations, 1) and self.b.target.has.unrolling
        apart = is_straight and len(at(ZERO + last - 1).valid) < len(at(ZERO + last).valid)
        with self.b.loop("step", last if apart else self.unroll, unrolled=True) as step:
            yield step
        if apart:
            yield ZERO + last

    def to_registers(
        self,
        accesses: Sequence[Access],
        first: Index = ZERO,
        via: Callable[[Access, Coordinates], Access] | None = None,
    ) -> Sources:
        """Load one iteration of each access, from global memory unless `via` redirects it."""
        b = self.b
        if not accesses or not b.target.has.unrolling:
            return {}
        lane = self.at(ZERO).lane
        held = {a: Registers(a.buffer.dtype, lane.extent, self.unroll) for a in accesses}
        for step in self._unrolled():
            coords = self.at(first + step)
            for access, registers in held.items():
                source = via(access, coords) if via else coords.reading(access)
                b.set(registers, memory.load(b, source, lane), step)
        return {access: partial(b.get, registers) for access, registers in held.items()}

    def to_shared(self, accesses: Sequence[Access]) -> Sources:
        """Copy every slot of each access. A thread reads back only its own, so needs no barrier."""
        b, lane, block = self.b, self.at(ZERO).lane, self.b.kernel.block
        iterations = sz.most(self.iterations)  # a fixed number of groups can be awaited in turn
        length = iterations * self.unroll * block * lane.extent
        copies = {access: b.shared("row", access.buffer.dtype, length) for access in accesses}

        def spot(access: Access, slot: Index) -> Access:
            return Access(copies[access], (slot * block + b.thread) * lane.extent + lane.index)

        def read(access: Access, slot: Index) -> Value:
            return memory.load(b, spot(access, slot), lane)

        self.arriving = True
        with b.loop("loop", iterations) as iteration:
            for step in self._unrolled():
                slot = iteration * self.unroll + step
                for access in accesses:
                    memory.copy(b, spot(access, slot), self.at(slot).reading(access), lane)
            b.emit(st.AwaitCopies(iterations))
        return {access: partial(read, access) for access in accesses}
