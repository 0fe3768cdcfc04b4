"""Pointwise work whose arrays disagree about which axis runs along memory.

A block takes a square tile. It computes with its lanes along `x`, the main array's fast axis. The
arrays that run along `y` pass through shared memory, so both kinds of access are coalesced. On a
CPU none does: its cache keeps the lines that one column of vectors reads.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from refuse import index as ix
from refuse.fusion.placement import IterationSpace
from refuse.index import Index, Var, ceil_div
from refuse.kernel import Buffer, statements as st
from refuse.kernel.builder import Builder, lane_variable
from refuse.kernel.target import LINE
from refuse.sched.common import memory
from refuse.sched.common.accesses import AccessPattern
from refuse.sched.common.evaluate import Coordinates, Evaluator
from refuse.sched.common.memory import Access
from refuse.sched.decisions import Config
from refuse.sched.view import SegmentView


@dataclass(frozen=True)
class Tiles(Config):
    space: IterationSpace
    pattern: AccessPattern
    axes: tuple[Var, Var, Var]  # z, y and x
    crossing: list[Access]
    side: int
    lanes: int

    @property
    def counts(self) -> tuple[int, int, int]:
        z, y, x = self.axes
        return z.extent, ceil_div(y.extent, self.side), ceil_div(x.extent, self.side)

    @property
    def grid(self) -> int:
        return self.counts[0] * self.counts[1] * self.counts[2]

    def build(self, b: Builder, view: SegmentView, block: Index) -> None:
        tiles = {a: b.shared("tile", a.buffer.dtype, self.side**2) for a in self.crossing}
        stores = [access for access in tiles if access in self.pattern.stores]
        loads = [access for access in tiles if access in self.pattern.loads]
        lane = lane_variable(self.lanes)
        if loads:
            with self._along_y(b, block) as (coords, y, x):
                for access in loads:
                    memory.copy(b, self._spot(tiles[access], y, x), coords.reading(access), lane)
            b.emit(st.AwaitCopies())
            b.emit(st.Barrier("block"))
        with self._along_x(b, block) as (coords, y, x):
            spots = {access: self._spot(tile, y, x) for access, tile in tiles.items()}
            sources = {a: partial(memory.load, b, spots[a], lane) for a in loads}
            sinks = {a: partial(memory.store, b, spots[a], lane=lane) for a in stores}
            evaluator = Evaluator(b, view, self.space, coords, {}, sources, sinks)
            evaluator.write(view.written(self.space))
        if stores:
            b.emit(st.Barrier("block"))
            with self._along_y(b, block) as (coords, y, x):
                for access in stores:
                    value = memory.load(b, self._spot(tiles[access], y, x), lane)
                    memory.store(b, coords.writing(access), value, lane)

    def _spot(self, tile: Buffer, y: Index, x: Index) -> Access:
        """Row `x` of the tile is rotated by `x // lanes` vectors, so a column meets every bank."""
        lanes = self.lanes
        rotation = x // lanes * max(1, 4 // (lanes * tile.dtype.itemsize))
        vector = (y // lanes + rotation) % (self.side // lanes)
        return Access(tile, x * self.side + vector * lanes + y % lanes)

    @contextmanager
    def _along_y(self, b: Builder, block: Index) -> Iterator[tuple[Coordinates, Index, Index]]:
        with self._vectors(b) as vector:
            element = vector * self.lanes + lane_variable(self.lanes).index
            x, y = ix.unflatten(element, (self.side, self.side))
            yield self._coordinates(block, y, x), y, x

    @contextmanager
    def _along_x(self, b: Builder, block: Index) -> Iterator[tuple[Coordinates, Index, Index]]:
        size = max((access.buffer.dtype.itemsize for access in self.crossing), default=1)
        per_line = min(b.target.warp, min(LINE // size, self.side) // self.lanes)  # threads
        with self._vectors(b) as vector:
            lines = self.side // (per_line * self.lanes)
            line, y, x = ix.unflatten(vector, (lines, self.side, per_line))
            x = (line * per_line + x) * self.lanes + lane_variable(self.lanes).index
            yield self._coordinates(block, y, x), y, x

    @contextmanager
    def _vectors(self, b: Builder) -> Iterator[Index]:
        steps = self.side**2 // self.lanes // b.kernel.block
        with b.loop("step", steps, unrolled=steps <= 16) as step:
            yield step * b.kernel.block + b.thread

    def _coordinates(self, block: Index, y: Index, x: Index) -> Coordinates:
        z, down, right = ix.unflatten(block, self.counts)
        coords = Coordinates({}, {}, lane_variable(self.lanes))
        values = z, down * self.side + y, right * self.side + x
        for var, value in zip(self.axes, values, strict=True):
            coords = coords.moved(var, value, ix.below(value, var.extent))
        return coords
