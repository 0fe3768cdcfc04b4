"""Which thread visits which element of a frame. Pointwise work, reductions and scans all use this.

The threads that share a row are its *team*. A thread's number is `(outer, beside, inner)`: `inner`
and `outer` count through the team, and `beside` through the block's rows. Keeping the team in
`inner` makes a warp run along a row; keeping it in `outer` makes it run across rows, down columns.
A row that is too long for a block is shared by a `cluster` of blocks, or cut into `splits`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from refuse import index as ix
from refuse.index import ZERO, Index, Var, ceil_div, ceil_power
from refuse.kernel import statements as st
from refuse.kernel.builder import SCALAR, Builder, lane_variable
from refuse.kernel.statements import Registers, Value
from refuse.phrases import counted
from refuse.sched.common import memory
from refuse.sched.common.evaluate import Place
from refuse.sched.common.memory import Access


@dataclass(frozen=True)
class Layout:
    row: Var
    col: Var
    lanes: int = 1
    across: bool = False  # whether a vector's lanes are different rows, not different columns
    head: Index | None = None  # columns peeled off a row's start, in terms of `row`, to align it
    inner: int = 1
    beside: int = 1
    outer: int = 1
    cluster: int = 1
    splits: int = 1
    steps: int = 1  # vectors that a thread takes at once, unrolled
    max_groups: int | None = None  # if fewer blocks than this cover the rows, they take turns
    varying: tuple[Var, ...] = ()  # those of `row` and `col` whose extents change between calls

    def fitted(self, row: Var, col: Var) -> Layout:
        """A layout that was decided for stand-ins, with the true variables in their place."""
        varying = tuple(true for true, own in ((row, self.row), (col, self.col)) if true != own)
        return replace(self, row=row, col=col, varying=varying)

    @property
    def team(self) -> int:
        return self.inner * self.outer

    @property
    def block(self) -> int:
        return self.team * self.beside

    @property
    def block_rows(self) -> int:
        return self.beside * (self.lanes if self.across else 1)

    @property
    def groups(self) -> int:
        return self.max_groups or self._enough_for_rows(self.block_rows)

    @property
    def turns(self) -> int:
        return self._enough_for_rows(self.block_rows * self.max_groups) if self.max_groups else 1

    def _enough_for_rows(self, each: int) -> int:
        """A count of 1 would vanish from the kernel, which then could serve no more rows."""
        return max(ceil_div(self.row.extent, each), 1 + (self.row in self.varying))

    @property
    def vectors(self) -> int:
        """How many vectors a row has, not counting what is peeled."""
        if self.across:
            return self.col.extent
        whole, rest = divmod(self.col.extent, self.lanes)
        return whole + (rest > 0 and self.head is None)

    @property
    def rounds(self) -> int:
        return ceil_div(self.vectors, self.team * self.cluster * self.splits * self.steps)

    @property
    def grid(self) -> int:
        return self.groups * self.splits * self.cluster

    def describe(self) -> str:
        team, blocks = counted(self.team, "thread"), self.cluster * self.splits
        spread = f"{blocks} blocks of {team}" if blocks > 1 else team
        each = counted(self.rounds * self.steps, "vector")
        return f"{counted(self.block_rows, 'row')} per block, {spread} per row, {each} each"


class Threads:
    """A layout's coordinates, for the thread that runs the kernel being built."""

    def __init__(self, b: Builder, layout: Layout, block: Index | None = None) -> None:
        self.b, self.layout = b, layout
        block = b.block if block is None else block
        shape = (layout.outer, layout.beside, layout.inner)
        self.outer, self.beside, self.inner = ix.unflatten(b.thread, shape)
        self.member = self.outer * layout.inner + self.inner
        groups, splits, cluster = layout.groups, layout.splits, layout.cluster
        if layout.across:  # either way, neighbouring blocks take neighbouring memory
            self.split, group, self.rank = ix.unflatten(block, (splits, groups, cluster))
        else:
            group, self.split, self.rank = ix.unflatten(block, (groups, splits, cluster))
        self.lane = lane_variable(layout.lanes)
        self.first_row = group * layout.beside + self.beside
        if layout.col in layout.varying:  # or else some widths would merge with it, and some not
            self.first_row = b.bind("row", groups * layout.beside, b.index(self.first_row))
        self.rows = self._extent(layout.row, layout.lanes if layout.across else 1)
        # A CPU masks single lanes cheaply, so there one kernel serves every width.
        whole_vectors = not layout.across and (b.target.is_gpu or layout.head is not None)
        self.cols = self._extent(layout.col, layout.lanes if whole_vectors else 1)

    def _extent(self, var: Var, lanes: int) -> Index:
        return self.b.limit(var.extent, lanes) if var in self.layout.varying else ZERO + var.extent

    @property
    def leader(self) -> ix.Mask:
        """Holds in one thread of each row."""
        return ix.require((), self.member * -1, self.rank * -1, self.split * -1)

    def at_row(self, turn: Index = ZERO) -> Place:
        layout = self.layout
        row = turn * (layout.groups * layout.beside) + self.first_row
        if layout.across:
            row = row * layout.lanes + self.lane.index
        guard = memory.merge_lanes((self.rows - 1 - row,), self.lane)
        return Place({layout.row: row}, {layout.row: guard}, self.lane if layout.across else SCALAR)

    def pieces(self, row: Place) -> list[Piece]:
        """The aligned body of a row, and then its peeled ends if it has any."""
        layout, col, cols = self.layout, self.layout.col, self.cols
        team = layout.team * layout.cluster
        member = self.rank * layout.team + self.member
        head = ZERO if layout.head is None else layout.head.substitute(row.values)
        lanes = 1 if layout.across else layout.lanes

        def body(slot: Index) -> Place:
            vector = (self.split * (layout.rounds * layout.steps) + slot) * team + member
            first = head + vector * lanes
            here = first if layout.across else first + self.lane.index
            last = here if layout.head is None else first + (lanes - 1)
            guard = memory.merge_lanes((cols - 1 - last,), self.lane)
            return row.moved(col, here, guard, self.lane)

        pieces = [Piece(self.b, layout.rounds, layout.steps, body, col in layout.varying)]
        if layout.head is None:
            return pieces
        # The tail and then the head, one element each, as if the row were a ring.
        tail = (cols - head) % lanes
        most = min((head + tail).bounds[1], 2 * (lanes - 1))  # bounds may be far from tight

        def ends(slot: Index) -> Place:
            k = slot * team + member
            here = cols - tail + k if head == ZERO else (k - tail + col.extent) % col.extent
            return row.moved(col, here, ix.require((), head + tail - 1 - k, self.split * -1))

        return pieces + [Piece(self.b, 1, ceil_div(most, team), ends)] * (most > 0)


Loaded = dict[Access, Callable[[], Value]]
Sources = Mapping[Access, Callable[[Index], Value]]
"""Loads made ahead of their use: each gives its value at one of a thread's slots."""


@dataclass(eq=False)
class Piece:
    """A thread's share of part of a row: `rounds * steps` slots, each at some place."""

    b: Builder
    rounds: int
    steps: int
    at: Callable[[Index], Place]
    varies: bool = False  # whether the same kernel may run with fewer or more rounds
    arriving: bool = False  # whether copies to shared memory are under way, a group per round

    def slots(self, early: Sequence[Access] = ()) -> Iterator[tuple[Index, Loaded]]:
        """Loop over the slots. Each round first issues all of its `early` loads."""
        with self.b.loop("round", self.rounds) as round_:
            if self.arriving:  # closing an empty group makes the oldest one due
                self.b.emit(st.AwaitCopies(self.rounds))
            first = round_ * self.steps
            ahead = self.to_registers(early, first) if self.steps > 1 else {}
            for step in self._steps():
                yield first + step, {access: partial(get, step) for access, get in ahead.items()}
        self.arriving = False

    def _steps(self) -> Iterator[Index]:
        """If only the last step can pass the end of the row, the others are spared the test."""
        last = self.steps - 1
        apart = last > 0 and self.rounds == 1 and self.b.target.is_gpu
        apart = apart and len(self.at(ZERO + last - 1).valid) < len(self.at(ZERO + last).valid)
        with self.b.loop("step", self.steps - apart, unrolled=True) as step:
            yield step
        if apart:
            yield ZERO + last

    def to_registers(
        self,
        accesses: Sequence[Access],
        first: Index = ZERO,
        via: Callable[[Access, Place], Access] | None = None,
    ) -> Sources:
        """Load one round's worth of each access, from global memory unless `via` redirects it."""
        b = self.b
        if not accesses or not b.target.is_gpu:
            return {}
        lane = self.at(ZERO).lane
        held = {a: Registers(a.buffer.dtype, lane.extent, self.steps) for a in accesses}
        for step in self._steps():
            place = self.at(first + step)
            for access, registers in held.items():
                source = via(access, place) if via else place.reading(access)
                b.set(registers, memory.load(b, source, lane), step)
        return {access: partial(b.get, registers) for access, registers in held.items()}

    def to_shared(self, accesses: Sequence[Access]) -> Sources:
        """Copy every slot of each access. A thread reads back only its own, so needs no barrier."""
        b, lane, block = self.b, self.at(ZERO).lane, self.b.kernel.block
        room = ceil_power(self.rounds) if self.varies else self.rounds
        length = room * self.steps * block * lane.extent
        copies = {access: b.shared("row", access.buffer.dtype, length) for access in accesses}

        def spot(access: Access, slot: Index) -> Access:
            return Access(copies[access], (slot * block + b.thread) * lane.extent + lane.index)

        def read(access: Access, slot: Index) -> Value:
            return memory.load(b, spot(access, slot), lane)

        self.arriving = not self.varies
        with b.loop("round", self.rounds) as round_:
            for step in self._steps():
                slot = round_ * self.steps + step
                for access in accesses:
                    memory.copy(b, spot(access, slot), self.at(slot).reading(access), lane)
            if self.arriving:
                b.emit(st.AwaitCopies(self.rounds))
        if not self.arriving:
            b.emit(st.AwaitCopies())
        return {access: partial(read, access) for access in accesses}
