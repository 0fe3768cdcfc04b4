"""A matmul segment as every main loop sees it: operands to multiply, and an epilogue to run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from refuse import index as ix
from refuse import ir
from refuse.concurrency import cached_property
from refuse.dtypes import I32, DType, widened
from refuse.fusion.buffers import step_of
from refuse.fusion.placement import Frame
from refuse.index import ZERO, Index, Mask, Var, ceil_div
from refuse.ir import Element, Indices
from refuse.kernel.builder import Builder
from refuse.kernel.statements import Value
from refuse.kernel.target import SECTOR
from refuse.passes.matmul_operands import runs_along_k
from refuse.sched.common import memory
from refuse.sched.common.accesses import Streams
from refuse.sched.common.evaluate import Evaluator, Place
from refuse.sched.common.memory import Access
from refuse.sched.reduction.accumulators import Accumulator
from refuse.sched.reduction.allreduce import Partials
from refuse.sched.reduction.split import finish
from refuse.sched.view import Context, Step, traffic

BAND = 16  # rows of tiles that are swept together, so that a wave's operands share the cache
FEW_ROWS, MANY_ROWS = 64, 2048


class Corner(NamedTuple):
    """A tile's first element, and which part of k it sums."""

    split: Index
    z: Index
    m: Index
    n: Index


@dataclass(frozen=True)
class Operand:
    """One side of a product, at (z, `side`, k). It is a view or an exact cast of `access`."""

    element: Element
    access: Access
    side: Var  # m for the left operand, n for a right one
    k: Var

    @property
    def stored(self) -> DType:
        return self.access.buffer.dtype

    @cached_property
    def along_k(self) -> bool:
        """Whether memory runs along k, rather than along `side`."""
        return runs_along_k(self.access.address, self.side, self.k)

    @cached_property
    def lines(self) -> int:
        """What a row of a box costs the copy engine: twice as much if it straddles sectors."""
        pitch = step_of(self.access.address, self.side if self.along_k else self.k)
        return 2 if pitch * self.stored.itemsize % SECTOR else 1


class Problem:
    """`products[j][z, m, n] = sum(a[z, m, k] * bs[j][z, k, n])`, for one or two products."""

    def __init__(self, context: Context, frame: Frame) -> None:
        self.context, self.original = context, frame
        self.products = [node for node in frame.members if isinstance(node, ir.Matmul)]
        first = self.products[0]
        *batch, rows, _ = first.shape
        self.z, self.m, self.n = Var("z", math.prod(batch)), Var("m", rows), frame.col
        self.k = Var("k", first.depth)
        row = self.z.index * rows + self.m.index
        self.frame = frame.substitute({frame.row: row}, self.m, self.n)
        self.written = context.written(self.frame)
        self.epilogue = Streams.of(context, self.frame)

        lead, k = ix.unflatten(self.z.index, batch), self.k.index
        self.a = self._operand(Element(first.a, (*lead, self.m.index, k)), self.m)
        rights = (Element(product.b, (*lead, k, self.n.index)) for product in self.products)
        self.bs = [self._operand(element, self.n) for element in rights]
        self.partials: dict[ir.Node, Partials] = {}

        # If m changes from call to call, decisions are made for one of two stand-ins.
        self.varies = context.history.varies((context.number, "m"), rows)
        self.usual_rows = rows if not self.varies else FEW_ROWS if rows <= 128 else MANY_ROWS

    def _operand(self, element: Element, side: Var) -> Operand:
        (access,) = self.context.loads(self.frame, [element])
        return Operand(element, access, side, self.k)

    @property
    def operands(self) -> list[Operand]:
        return [self.a, *self.bs]

    @property
    def sum_type(self) -> DType:
        return widened(self.products[0].dtype)

    def tiles(self, rows: int, cols: int, m: int | None = None) -> int:
        down = ceil_div(m or self.m.extent, rows)
        return self.z.extent * down * ceil_div(self.n.extent, cols)

    def locate(self, b: Builder, number: Value, rows: int, cols: int, splits: int) -> Corner:
        """Where a tile lies. They are numbered down a band of tiles, before moving right."""
        down = ceil_div(self.m.extent, rows)
        columns = (splits, self.z.extent, ceil_div(self.n.extent, cols))
        width = math.prod(columns)
        if down <= BAND and not self.varies:
            split, z, x, y = ix.unflatten(b.bind("tile", width * down, number), (*columns, down))
            return Corner(split, z, y * rows, x * cols)
        tile = b.bind("tile", width * (down + BAND), number)
        top, offset = tile // (BAND * width) * BAND, b.index(tile % (BAND * width))
        height = b.let("minimum", b.index(self.count(b, down) - top), b.const(BAND, I32))
        column = b.let("quotient", offset, height)
        below = b.let("subtract", offset, b.let("multiply", column, height))
        y = b.bind("down", max(2, down), b.let("add", b.index(top), below))
        split, z, x = ix.unflatten(b.bind("column", width, column), columns)
        return Corner(split, z, y * rows, x * cols)

    def count(self, b: Builder, number: int) -> Index:
        """A number that follows from m."""
        return b.limit(number) if self.varies else ZERO + number

    def place(self, b: Builder, lane: Var, **at: Index) -> Place:
        """A place with some of z, m, n and k, each guarded by its extent."""
        place = Place({}, {}, lane)
        for name, value in at.items():
            var = getattr(self, name)
            end = ZERO + var.extent
            if var is self.m and self.varies:
                end = b.limit(var.extent, lane.extent if value.per_lane else 1)
            place = place.moved(var, value, memory.merge_lanes((end - 1 - value,), lane))
        return place

    def operand_place(
        self, b: Builder, operand: Operand, lane: Var, at: Indices, only: Mask = ()
    ) -> Place:
        z, side, k = at
        place = self.place(b, lane, z=z, k=k, **{"m" if operand is self.a else "n": side})
        return place.moved(self.k, k, ix.require(place.guards[self.k], *only))

    def read(self, b: Builder, operand: Operand, place: Place) -> Value:
        """Elements of an operand as they are stored, and zeros past the end of k."""
        value = memory.load(b, place.reading(operand.access), place.lane)
        value = b.spread(value, place.lane.extent)
        return b.select(b.mask(place.guards[self.k]), value, b.const(0, value.dtype))

    def split_depth(self, rows: int, cols: int, depth: int, slots: int) -> int:
        """Split k if the tiles alone would fill too few of the GPU's `slots` for blocks."""
        tiles, steps = self.tiles(rows, cols, self.usual_rows), ceil_div(self.k.extent, depth)
        splits = max(1, min(slots // tiles, steps // 4))
        worthwhile = steps - steps // splits >= self.context.target.split_steps
        reason = f"{tiles:,} tiles of {steps:,} steps each have {slots} slots to fill"
        return self.split(splits if worthwhile else 1, steps, reason)

    def split(self, splits: int, steps: int, reason: str) -> int:
        """Decide how many blocks share a tile, each summing some of its `steps` along k."""

        def even(n: int) -> int:
            return ceil_div(steps, ceil_div(steps, max(1, n)))

        options = [splits // 2, splits * 3 // 4, splits * 3 // 2, 2 * splits, 1, 2, 3, 4, 8]
        limit = f"other numbers would not share out {steps:,} steps evenly, or are far off"
        splits = self.context.decide("splits", even(splits), reason, map(even, options), limit)
        if splits > 1:
            for product in self.products:
                accumulator = Accumulator("add", product.dtype)
                self.partials[product] = Partials(accumulator, splits, product.size)
        return splits

    def deliver(self, evaluator: Evaluator, sums: Sequence[Value], split: Index = ZERO) -> None:
        """Run the epilogue on finished sums, or leave unfinished ones to the next launch."""
        b, place = evaluator.b, evaluator.place
        if not self.partials:
            evaluator.results = dict(zip(self.products, sums, strict=True))
            return evaluator.write(self.written)
        axes = (self.z, self.m, self.n)
        at = ix.flatten([place.values[var] for var in axes], [var.extent for var in axes])
        for partials, value in zip(self.partials.values(), sums, strict=True):
            value = b.cast(value, partials.accumulator.dtype)
            partials.suspend(b, (value,), split, at, place.valid, place.lane.extent)
        return None

    def steps(self, b: Builder, scheduler: str) -> list[Step]:
        context, frame = self.context, self.original
        own = sum(p.nbytes for p in self.partials.values()) or self.epilogue.traffic
        step = context.step(b, scheduler, [frame], traffic(x.access for x in self.operands) + own)
        step.flops = 2 * self.k.extent * sum(product.size for product in self.products)
        if not self.partials:
            return [step]
        at = frame.row.index * frame.col.extent + frame.col.index
        return [step, finish(context, frame, list(frame.members.values()), at, self.partials)]
