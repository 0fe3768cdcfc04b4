"""Pointwise work whose arrays disagree about which axis runs along memory.

A block takes a square tile. It computes with its lanes along `x`, the main array's fast axis. The
arrays that run along `y` pass through shared memory, so both kinds of access are coalesced.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from refuse import index as ix
from refuse.fusion.buffers import LINE
from refuse.fusion.placement import Frame
from refuse.index import Index, Var, ceil_div
from refuse.kernel import Buffer
from refuse.kernel import statements as st
from refuse.kernel.builder import Builder, lane_variable
from refuse.sched.common import memory
from refuse.sched.common.accesses import Streams, widest
from refuse.sched.common.evaluate import Evaluator, Place
from refuse.sched.common.memory import Access, Form
from refuse.sched.view import Context

SIDES = {1: 128, 2: 64, 4: 64, 8: 32}  # by item size: a tile's side is one or two cache lines
MOST_STEPS = 8  # vectors of a tile per thread: with more, they are not all in flight at once
SHORTEST = 16  # below this most of a tile would be idle, and the cache copes


@dataclass
class Tiles:
    frame: Frame
    streams: Streams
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

    def build(self, b: Builder, context: Context, block: Index) -> None:
        tiles = {a: b.shared("tile", a.buffer.dtype, self.side**2) for a in self.crossing}
        stores = [access for access in tiles if access in self.streams.stores]
        loads = [access for access in tiles if access in self.streams.loads]
        lane = lane_variable(self.lanes)
        if loads:
            with self._along_y(b, block) as (place, y, x):
                for access in loads:
                    memory.copy(b, self._spot(tiles[access], y, x), place.reading(access), lane)
            b.emit(st.AwaitCopies())
            b.emit(st.Barrier("block"))
        with self._along_x(b, block) as (place, y, x):
            spots = {access: self._spot(tile, y, x) for access, tile in tiles.items()}
            sources = {a: partial(memory.load, b, spots[a], lane) for a in loads}
            sinks = {a: partial(memory.store, b, spots[a], lane=lane) for a in stores}
            evaluator = Evaluator(b, context, self.frame, place, {}, sources, sinks)
            evaluator.write(context.written(self.frame))
        if stores:
            b.emit(st.Barrier("block"))
            with self._along_y(b, block) as (place, y, x):
                for access in stores:
                    value = memory.load(b, self._spot(tiles[access], y, x), lane)
                    memory.store(b, place.writing(access), value, lane)

    def _spot(self, tile: Buffer, y: Index, x: Index) -> Access:
        """Row `x` of the tile is rotated by `x // lanes` vectors, so a column meets every bank."""
        lanes = self.lanes
        turn = x // lanes * max(1, 4 // (lanes * tile.dtype.itemsize))
        vector = (y // lanes + turn) % (self.side // lanes)
        return Access(tile, x * self.side + vector * lanes + y % lanes)

    @contextmanager
    def _along_y(self, b: Builder, block: Index) -> Iterator[tuple[Place, Index, Index]]:
        with self._vectors(b) as vector:
            element = vector * self.lanes + lane_variable(self.lanes).index
            x, y = ix.unflatten(element, (self.side, self.side))
            yield self._place(block, y, x), y, x

    @contextmanager
    def _along_x(self, b: Builder, block: Index) -> Iterator[tuple[Place, Index, Index]]:
        size = max(access.buffer.dtype.itemsize for access in self.crossing)
        abreast = min(b.target.warp, min(LINE // size, self.side) // self.lanes)  # on one line
        with self._vectors(b) as vector:
            lines = self.side // (abreast * self.lanes)
            line, y, x = ix.unflatten(vector, (lines, self.side, abreast))
            x = (line * abreast + x) * self.lanes + lane_variable(self.lanes).index
            yield self._place(block, y, x), y, x

    @contextmanager
    def _vectors(self, b: Builder) -> Iterator[Index]:
        steps = self.side**2 // self.lanes // b.kernel.block
        with b.loop("step", steps, unrolled=steps <= 16) as step:
            yield step * b.kernel.block + b.thread

    def _place(self, block: Index, y: Index, x: Index) -> Place:
        z, down, right = ix.unflatten(block, self.counts)
        place = Place({}, {}, lane_variable(self.lanes))
        values = z, down * self.side + y, right * self.side + x
        for var, value in zip(self.axes, values, strict=True):
            place = place.moved(var, value, ix.require((), var.high - value))
        return place


def choose(context: Context, frame: Frame, streams: Streams, threads: int) -> Tiles | None:
    """Tiles, if a large array runs along another axis than the frame's fastest."""
    target, flat = context.target, frame.col
    strays = [access for access in streams.major if _strays(access, flat)]
    fast = (d for a in strays for d in ix.digits(a.address, flat) or () if d.stride == 1)
    digit = next((d for d in fast if min(d.place, d.extent) >= SHORTEST), None)
    if digit is None or not target.is_gpu:
        return None
    z = Var("z", flat.extent // (digit.place * digit.extent))
    y, x = Var("y", digit.extent), Var("x", digit.place)
    position = ix.flatten((z.index, y.index, x.index), (z.extent, y.extent, x.extent))
    frame = frame.substitute({flat: position}, y, x)
    streams = Streams.of(context, frame)
    large = [access for access in streams.major if not access.has_lookup]
    crossing = [a for a in large if a.address.stride(y) == 1 and a.address.uses(x)]
    if not crossing:
        return None
    size = max(access.buffer.dtype.itemsize for access in crossing)
    side = SIDES[size]
    crossing = crossing[: max(1, target.shared_bytes // 8 // (side * side * size))]

    def aligned(access: Access, lanes: int) -> bool:
        along, lane = y if access in crossing else x, lane_variable(lanes)
        address = access.address.substitute({along: along.index * lanes + lane.index})
        form = memory.classify(access.buffer, address, lane, target)
        return along.extent % lanes == 0 and form in (Form.VECTOR, Form.UNIFORM)

    lanes = widest(streams, target)
    while lanes > 1 and not all(aligned(a, lanes) for a in large if a in crossing + streams.stores):
        lanes //= 2
    narrowest = max(32, LINE // size)
    if side * side > threads * lanes * MOST_STEPS:
        side = narrowest
    names = ", ".join(access.buffer.name for access in crossing)
    reason = f"it turns {names} round in shared memory, and {side * size} B are whole cache lines"
    side = context.decide("tile", side, reason, ix.powers(narrowest, 128))
    lanes = min(lanes, side * side // threads)
    reason = "it is the widest vector that is aligned in both directions"
    lanes = context.decide("lanes", lanes, reason, ix.powers(1, lanes))
    return Tiles(frame, streams, (z, y, x), crossing, side, lanes)


def _strays(access: Access, flat: Var) -> bool:
    """Whether neighbours in the frame are far apart in this array."""
    return abs(access.address.at({flat: 1}) - access.address.at({})) > 1
