"""A matmul segment as every main loop sees it: operands to multiply, and an epilogue to run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from refuse import index as ix
from refuse import ir
from refuse.dtypes import DType, widened
from refuse.index import ZERO, Index, Mask, Var
from refuse.ir import Element
from refuse.kernel.statements import Value
from refuse.operands import runs_along_k
from refuse.placement import Frame
from refuse.sched import memory, reduction
from refuse.sched.accumulators import Accumulator
from refuse.sched.builder import Builder
from refuse.sched.context import Context, Step, traffic
from refuse.sched.evaluate import Evaluator, Place
from refuse.sched.exchange import Partials
from refuse.sched.layout import ceil_div
from refuse.sched.memory import Access
from refuse.sched.streams import Streams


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


class Problem:
    """`products[j][z, m, n] = sum(a[z, m, k] * bs[j][z, k, n])`, for one or two products."""

    def __init__(self, context: Context, frame: Frame) -> None:
        self.context, self.original = context, frame
        self.products = [node for node in frame.members if isinstance(node, ir.Matmul)]
        first = self.products[0]
        *batch, rows, cols = first.shape
        self.z, self.m, self.n = Var("z", math.prod(batch)), Var("m", rows), frame.col
        self.k = Var("k", first.depth)
        self.frame = frame.substitute(
            {frame.row: self.z.index * rows + self.m.index}, self.m, self.n
        )
        self.written = context.written(self.frame)
        self.epilogue = Streams.of(context, self.written)

        lead, k = ix.unflatten(self.z.index, batch), self.k.index
        self.a = self._operand(Element(first.a, (*lead, self.m.index, k)), self.m)
        self.bs = [
            self._operand(Element(p.b, (*lead, k, self.n.index)), self.n) for p in self.products
        ]
        self.partials: dict[ir.Node, Partials] = {}

    def _operand(self, element: Element, side: Var) -> Operand:
        (access,) = self.context.loads([element])
        return Operand(element, access, side, self.k)

    @property
    def operands(self) -> list[Operand]:
        return [self.a, *self.bs]

    @property
    def sum_type(self) -> DType:
        return widened(self.products[0].dtype)

    def tiles(self, rows: int, cols: int) -> tuple[int, int, int]:
        return self.z.extent, ceil_div(self.m.extent, rows), ceil_div(self.n.extent, cols)

    def place(self, lane: Var, **at: Index) -> Place:
        """A place with some of z, m, n and k, each guarded by its extent."""
        place = Place({}, {}, lane)
        for name, value in at.items():
            var = getattr(self, name)
            place = place.moved(var, value, memory.merge_lanes((var.high - value,), lane))
        return place

    def operand_place(
        self, operand: Operand, lane: Var, z: Index, at: Index, k: Index, only: Mask = ()
    ) -> Place:
        place = self.place(lane, z=z, k=k, **{"m" if operand is self.a else "n": at})
        return place.moved(self.k, k, ix.require(place.guards[self.k], *only))

    def read(self, b: Builder, operand: Operand, place: Place) -> Value:
        """Elements of an operand as they are stored, and zeros past the end of k."""
        value = b.spread(
            memory.load(b, place.reading(operand.access), place.lane), place.lane.extent
        )
        return b.select(b.mask(place.guards[self.k]), value, b.const(0, value.dtype))

    def split_depth(self, tiles: int, depth: int, slots: int) -> int:
        """Split k if the tiles alone would fill too few of the GPU's `slots` for blocks."""
        steps = ceil_div(self.k.extent, depth)
        splits = max(1, min(slots // tiles, steps // 4))
        worthwhile = steps - steps // splits >= self.context.target.split_steps
        splits = ceil_div(steps, ceil_div(steps, splits)) if worthwhile else 1
        return self.split(
            splits, f"{tiles:,} tiles of {steps:,} steps each have {slots} slots to fill"
        )

    def split(self, splits: int, reason: str) -> int:
        """Decide how many blocks share a tile, each summing a part of k."""
        splits = self.context.decide(
            "splits", splits, reason, {1, splits // 2 or 1, 2 * splits}, anything=True
        )
        if splits > 1:
            count = self.z.extent * self.m.extent * self.n.extent
            self.partials = {
                p: Partials(Accumulator("sum", p.dtype), splits, count) for p in self.products
            }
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
        return [
            step,
            reduction.finish(context, frame, list(frame.members.values()), at, self.partials),
        ]
