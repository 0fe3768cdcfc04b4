"""Which thread visits which element of a frame. Pointwise work, reductions and scans all use this.

The threads that share a row are its *team*. A thread's number is `(outer, beside, inner)`: `inner`
and `outer` count through the team, and `beside` through the block's rows. Keeping the team in
`inner` makes a warp run along a row; keeping it in `outer` makes it run across rows, down columns.
A row that is too long for a block is shared by a `cluster` of blocks, or cut into `splits`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from refuse import index as ix
from refuse.index import ZERO, Index, Var
from refuse.kernel import statements as st
from refuse.kernel.statements import Registers, Value
from refuse.sched import memory
from refuse.sched.builder import SCALAR, Builder, lane_variable
from refuse.sched.evaluate import Place
from refuse.sched.memory import Access


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << (max(n, 1) - 1).bit_length()


def floor_power(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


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
        needed = ceil_div(self.row.extent, self.block_rows)
        return needed if self.max_groups is None else self.max_groups

    @property
    def turns(self) -> int:
        return ceil_div(self.row.extent, self.block_rows * self.groups)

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
        rows = f"{self.block_rows} rows per block" if self.block_rows > 1 else "one row per block"
        blocks = self.cluster * self.splits
        spread = f"{blocks} blocks of {self.team} threads" if blocks > 1 else f"{self.team} threads"
        return f"{rows}, {spread} per row, {self.rounds * self.steps} vectors each"


class Threads:
    """A layout's coordinates, for the thread that runs the kernel being built."""

    def __init__(self, b: Builder, layout: Layout, block: Index | None = None) -> None:
        self.b, self.layout = b, layout
        block = b.block if block is None else block
        outer, self.beside, inner = ix.unflatten(
            b.thread, (layout.outer, layout.beside, layout.inner)
        )
        self.member = outer * layout.inner + inner
        groups, splits, cluster = layout.groups, layout.splits, layout.cluster
        if layout.across:  # either way, neighbouring blocks take neighbouring memory
            self.split, group, self.rank = ix.unflatten(block, (splits, groups, cluster))
        else:
            group, self.split, self.rank = ix.unflatten(block, (groups, splits, cluster))
        self.lane = lane_variable(layout.lanes)
        self.first_row = group * layout.beside + self.beside

    @property
    def leader(self) -> ix.Mask:
        """Holds in one thread of each row."""
        return ix.require((), self.member * -1, self.rank * -1, self.split * -1)

    def at_row(self, turn: Index = ZERO) -> Place:
        layout = self.layout
        row = turn * (layout.groups * layout.beside) + self.first_row
        if layout.across:
            row = row * layout.lanes + self.lane.index
        guard = memory.merge_lanes((layout.row.high - row,), self.lane)
        return Place({layout.row: row}, {layout.row: guard}, self.lane if layout.across else SCALAR)

    def pieces(self, row: Place) -> list[Piece]:
        """The aligned body of a row, and then its peeled ends if it has any."""
        layout, col = self.layout, self.layout.col
        team = layout.team * layout.cluster
        member = self.rank * layout.team + self.member
        head = ZERO if layout.head is None else layout.head.substitute(row.values)
        lanes = 1 if layout.across else layout.lanes

        def body(slot: Index) -> Place:
            first = (
                head
                + ((self.split * (layout.rounds * layout.steps) + slot) * team + member) * lanes
            )
            here = first if layout.across else first + self.lane.index
            last = here if layout.head is None else first + (lanes - 1)
            return row.moved(
                col, here, memory.merge_lanes((col.high - last,), self.lane), self.lane
            )

        pieces = [Piece(self.b, layout.rounds, layout.steps, body)]
        if layout.head is None:
            return pieces
        # The tail and then the head, one element each, as if the row were a ring.
        tail = (col.extent - head) % lanes
        most = (head + tail).bounds[1]
        steps = ceil_div(most, team)

        def ends(slot: Index) -> Place:
            k = slot * team + member
            here = (k - tail + col.extent) % col.extent
            return row.moved(col, here, ix.require((), head + tail - 1 - k, self.split * -1))

        return pieces + [Piece(self.b, 1, steps, ends)] * (most > 0)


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

    def slots(self, early: Sequence[Access] = ()) -> Iterator[tuple[Index, Loaded]]:
        """Loop over the slots. Each round first issues all of its `early` loads."""
        with self.b.loop("round", self.rounds) as round_:
            first = round_ * self.steps
            ahead = self.to_registers(early, first) if self.steps > 1 else {}
            for step in self._steps():
                yield first + step, {access: partial(get, step) for access, get in ahead.items()}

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
        b, held = self.b, {}
        if not accesses or not b.target.is_gpu:
            return {}
        for step in self._steps():
            place = self.at(first + step)
            for access in accesses:
                value = memory.load(
                    b, via(access, place) if via else place.reading(access), place.lane
                )
                b.set(
                    held.setdefault(access, Registers(value.dtype, place.lane.extent, self.steps)),
                    value,
                    step,
                )
        return {access: partial(b.get, registers) for access, registers in held.items()}

    def to_shared(self, accesses: Sequence[Access]) -> Sources:
        """Copy every slot of each access. A thread reads back only its own, so needs no barrier."""
        b, lane, block = self.b, self.at(ZERO).lane, self.b.kernel.block
        length = self.rounds * self.steps * block * lane.extent
        copies = {access: b.shared("row", access.buffer.dtype, length) for access in accesses}

        def spot(access: Access, slot: Index) -> Access:
            return Access(copies[access], (slot * block + b.thread) * lane.extent + lane.index)

        def read(access: Access, slot: Index) -> Value:
            return memory.load(b, spot(access, slot), lane)

        for slot, _ in self.slots():
            for access in accesses:
                memory.copy(b, spot(access, slot), self.at(slot).reading(access), lane)
        b.emit(st.AwaitCopies())
        return {access: partial(read, access) for access in accesses}
