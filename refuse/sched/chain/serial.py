"""How a chain multiplies on a CPU.

Vectors run down the rows. So no reduction crosses lanes, and a right operand is read a scalar at a
time, from any layout. Only the left operands are packed, once for each tile.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from refuse.dtypes import I32
from refuse.index import ZERO, Index
from refuse.kernel import statements as st
from refuse.kernel.builder import lane_variable
from refuse.sched.chain.loop import MainLoop
from refuse.sched.chain.problem import ChainConfig, Product
from refuse.sched.chain.sweep import Sweep
from refuse.sched.chain.walk import Step, Tile, tiles
from refuse.sched.common import memory
from refuse.sched.matmul import fma
from refuse.sched.matmul.problem import Operand, Place
from refuse.sched.matmul.stores import EpilogueStores
from refuse.sched.matmul.sums import Share, Sums


class SerialLoop(MainLoop):
    AT_ONCE = 4  # columns, whose sums stay in registers
    LANE = lane_variable(16)

    def __init__(self, config: ChainConfig) -> None:
        self.config, self.chain, tiling = config, config.chain, config.tiling
        self.b = b = self.chain.view.builder(config.blocks, 1)
        rows = tuple(self.LANE.index + top for top in range(0, tiling.rows, self.LANE.extent))
        share = Share(rows, ZERO, 1, self.LANE, distances=())
        width = self.chain.fold_width(self.AT_ONCE)
        makers, folds = self.chain.makers, self.chain.folds
        self.scores = {x.node: Sums.of(b, share, x.sum_type, tiling.cols) for x in makers}
        self.folded = {x.node: Sums.of(b, share, x.sum_type, width) for x in folds}
        self.lefts = [Sums.of(b, share, x.sum_type, n) for x, n in tiling.depths]
        self.stores = [EpilogueStores(b, frame) for frame in (self.chain.frame, self.chain.folded)]

    @contextmanager
    def tiles(self) -> Iterator[Tile]:
        b = self.b
        with tiles(b, self.config) as self.tile:
            for maker, held in zip(self.chain.makers, self.lefts, strict=True):
                left = maker.operands[0]
                with b.loop("k", left.k.extent) as k:
                    for row, side in enumerate(held.share.rows):
                        place = Place(self.tile.z, self.tile.m + side, k)
                        held.set(k, row, left.read(b, left.coords(self.LANE, place)))
            yield self.tile

    @contextmanager
    def round(self, tile: Tile, folds: Sequence[Product]) -> Iterator[None]:
        yield

    @contextmanager
    def make(self, step: Step, sweep: Sweep | None) -> Iterator[None]:
        for maker, left in zip(self.chain.makers, self.lefts, strict=True):
            self.scores[maker.node].clear()
            self._multiply(self.scores[maker.node], left, maker.right, step.column, ZERO)
        yield

    def fold(self, step: Step, sweep: Sweep, folds: Sequence[Product]) -> None:
        sweep.rescale(step)
        for fold in folds:
            weights = sweep.weights[fold.node]
            with weights.slots() as slot:
                for row in range(len(weights.share.rows)):
                    weights.set(slot, row, self.b.cast(weights.get(slot, row), fold.stored))
            self._multiply(self.folded[fold.node], weights, fold.right, ZERO, step.column)

    def _multiply(
        self, sums: Sums, left: Sums, right: Operand, start: Index, first_k: Index
    ) -> None:
        """A column past the end repeats the last one, which spares each load a test."""
        b, rows, z = self.b, range(len(sums.share.rows)), self.tile.z
        dtype, width = sums.registers.dtype, right.side.extent

        def at_most(index: Index, limit: int) -> st.Value:
            value = b.index(index)
            return b.let("minimum", value, b.const(limit, value.dtype, size=True))

        depth = b.cast(at_most(right.k.extent - first_k, left.count), I32)
        with b.loop("columns", sums.count // self.AT_ONCE) as group:
            slots = [group * self.AT_ONCE + j for j in range(self.AT_ONCE)]
            sides = [b.bind("side", width, at_most(start + x, width - 1)) for x in slots]
            totals = [[b.variable(sums.get(slot, row)) for row in rows] for slot in slots]
            with b.loop_between("k", b.const(0, I32), depth, left.count) as k:
                vectors = [b.cast(left.get(k, row), dtype) for row in rows]
                for side, own in zip(sides, totals, strict=True):
                    address = right.access.address.substitute(right.at(Place(z, side, first_k + k)))
                    x = b.cast(memory.load(b, right.access._replace(address=address)), dtype)
                    for vector, total in zip(vectors, own, strict=True):
                        b.set(total, fma.multiply_add(b, vector, x, b.get(total)))
            for slot, own in zip(slots, totals, strict=True):
                for row, total in enumerate(own):
                    sums.set(slot, row, b.get(total))
