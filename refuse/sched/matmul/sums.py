"""A tile of values in registers, and which of them each thread holds."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

from refuse import index as ix
from refuse.dtypes import DType
from refuse.index import ZERO, Index, Var
from refuse.kernel.builder import Builder, lane_variable
from refuse.kernel.statements import Registers, Value
from refuse.sched.common import memory
from refuse.sched.common.evaluate import Coordinates
from refuse.sched.common.memory import Access

PAIR = lane_variable(2)  # a thread's two neighbouring columns of a fragment
QUAD = 4  # neighbouring threads that share their rows
WORKING_REGISTERS = 32  # for addresses and arithmetic, beside sums and operands


@dataclass(frozen=True)
class Share:
    """In each of its `rows` of a tile, a thread holds `column` and every `stride`-th after it."""

    rows: tuple[Index, ...]
    column: Index
    stride: int
    lane: Var
    top: Index = ZERO  # its warp's first row
    start: Index = ZERO  # and first column
    distances: tuple[int, ...] = (1, 2)  # to the threads that hold the rest of its rows


def quads(b: Builder, top: Index, rows: int, lane: Var = PAIR, start: Index = ZERO) -> Share:
    """A warp takes so many rows, eight at a time. With pairs of lanes, these are fragments."""
    quad, in_quad = b.thread % 32 // QUAD, b.thread % QUAD
    own = tuple(top + quad + first for first in range(0, rows, 32 // QUAD))
    column = start + in_quad * lane.extent + lane.index
    return Share(own, column, QUAD * lane.extent, lane, top, start)


@dataclass(frozen=True)
class Sums:
    """A thread's share of a tile: `count` slots in each of its rows."""

    b: Builder
    share: Share
    registers: Registers
    count: int
    first: Index = ZERO

    @classmethod
    def of(cls, b: Builder, share: Share, dtype: DType, columns: int) -> Sums:
        count = ix.ceil_div(columns, share.stride)
        return cls(b, share, Registers(dtype, share.lane.extent, count * len(share.rows)), count)

    def part(self, which: Index | int, parts: int) -> Sums:
        """One of several tiles that lie side by side."""
        count = self.count // parts
        return replace(self, count=count, first=self.first + which * count)

    def slots(self) -> AbstractContextManager[Index]:
        return self.b.loop("slot", self.count, unrolled=True)

    def place(self, slot: Index | int, row: int) -> Index:
        return (self.first + slot) * len(self.share.rows) + row

    def get(self, slot: Index | int, row: int) -> Value:
        return self.b.get(self.registers, self.place(slot, row))

    def set(self, slot: Index | int, row: int, value: Value) -> None:
        self.b.set(self.registers, self.b.cast(value, self.registers.dtype), self.place(slot, row))

    def clear(self) -> None:
        with self.b.loop("step", self.registers.count, unrolled=True) as slot:
            self.b.set(self.registers, self.b.const(0, self.registers.dtype), slot)


class LoadsAhead:
    """Operands of the work on a tile, which are loaded while its product is under way."""

    def __init__(self, sums: Sums) -> None:
        self.sums = sums
        self.held: list[dict[Access, Registers]] = [{} for _ in sums.share.rows]

    def load(
        self, accesses: Iterable[Access], m: Var, at: Callable[[Index, int], Coordinates], room: int
    ) -> None:
        """Load as many as there is `room` for in registers. Some are the same for every `m`."""
        b, count, lane = self.sums.b, self.sums.count, self.sums.share.lane
        for access in accesses:
            rows = len(self.held) if access.address.uses(m) or access.mask else 1
            cost = rows * count * max(1, access.buffer.dtype.itemsize * lane.extent // 4)
            if cost > room:
                continue
            room -= cost
            for row in range(rows):
                registers = Registers(access.buffer.dtype, lane.extent, count)
                for held in self.held[row:]:
                    held[access] = registers
                with self.sums.slots() as slot:
                    b.set(registers, memory.load(b, at(slot, row).reading(access), lane), slot)

    def sources(self, slot: Index, row: int) -> dict[Access, Callable[[], Value]]:
        return {access: partial(self.sums.b.get, x, slot) for access, x in self.held[row].items()}
