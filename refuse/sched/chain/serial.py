"""How a chain multiplies on a CPU.

Vectors run down the rows. So no reduction crosses lanes, and a right operand is read a scalar at a
time. The left operands are packed once for each tile, and a right one only if its rows lie so far
apart that they would evict each other from the cache.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from refuse import sizes as sz
from refuse.dtypes import I32
from refuse.index import ZERO, Index, ceil_div, step_of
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

PACKED_PITCH = 1024  # bytes
PACKED_DEPTH = 64


def is_packed(right: Operand) -> bool:
    pitch = sz.estimate(step_of(right.access.address, right.k)) * right.stored.itemsize
    return not right.along_k and abs(pitch) >= PACKED_PITCH


class SerialLoop(MainLoop):
    AT_ONCE = 4  # columns, whose sums stay in registers

    def __init__(self, config: ChainConfig) -> None:
        self.config, self.chain, tiling = config, config.chain, config.tiling
        self.b = b = self.chain.view.builder(config.blocks, 1)
        self.lane = lane = lane_variable(tiling.warp_rows)
        rows = tuple(lane.index + top for top in range(0, tiling.rows, lane.extent))
        share = Share(rows, ZERO, 1, lane, distances=())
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
                        held.set(k, row, left.read(b, left.coords(self.lane, place)))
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
        b, z, width, depth = self.b, self.tile.z, right.side.extent, right.k.extent

        def direct(group: Index, k: Index) -> list[st.Value]:
            """A column past the end repeats the last one, which spares each load a test."""
            columns = (start + group * self.AT_ONCE + j for j in range(self.AT_ONCE))
            sides = (b.bind("side", width, self._at_most(x, width - 1)) for x in columns)
            places = (right.at(Place(z, side, first_k + k)) for side in sides)
            addresses = map(right.access.address.substitute, places)
            return [memory.load(b, right.access._replace(address=x)) for x in addresses]

        length = self._at_most(depth - first_k, left.count)
        if not is_packed(right):
            self._add(sums, left, ZERO, length, direct)
            return
        groups, lane = sums.count // self.AT_ONCE, lane_variable(self.AT_ONCE)
        packed = st.Registers(sums.registers.dtype, lane.extent, PACKED_DEPTH * groups)

        def from_packed(group: Index, k: Index) -> list[st.Value]:
            values = b.get(packed, group * PACKED_DEPTH + k)
            return [b.pick(values, (j,)) for j in range(lane.extent)]

        with b.loop("slice", ceil_div(left.count, PACKED_DEPTH)) as number:
            first = number * PACKED_DEPTH
            rest = b.let("subtract", length, self._at_most(first, left.count))
            own = b.let("minimum", rest, b.const(PACKED_DEPTH, I32))
            with self._along_k(own, PACKED_DEPTH) as k, b.loop("columns", groups) as group:
                place = Place(z, start + group * lane.extent + lane.index, first_k + first + k)
                values = b.cast(right.read(b, right.coords(lane, place)), packed.dtype)
                b.set(packed, values, group * PACKED_DEPTH + k)
            self._add(sums, left, first, own, from_packed)

    def _add(
        self,
        sums: Sums,
        left: Sums,
        first: Index,
        depth: st.Value,
        read: Callable[[Index, Index], list[st.Value]],
    ) -> None:
        """Add the product of some of `left`'s slots with what `read` gives for a group and k."""
        b, dtype = self.b, sums.registers.dtype
        with b.loop("columns", sums.count // self.AT_ONCE) as group:
            slots = [group * self.AT_ONCE + j for j in range(self.AT_ONCE)]
            for row in range(len(sums.share.rows)):
                totals = [b.variable(sums.get(slot, row)) for slot in slots]
                with self._along_k(depth, left.count) as k:
                    vector = b.cast(left.get(first + k, row), dtype)
                    for x, total in zip(read(group, k), totals, strict=True):
                        b.set(total, fma.multiply_add(b, vector, b.cast(x, dtype), b.get(total)))
                for slot, total in zip(slots, totals, strict=True):
                    sums.set(slot, row, b.get(total))

    def _along_k(self, depth: st.Value, most: int) -> AbstractContextManager[Index]:
        return self.b.loop_between("k", self.b.const(0, I32), depth, most)

    def _at_most(self, index: Index, limit: int) -> st.Value:
        value = self.b.index(index)
        least = self.b.let("minimum", value, self.b.const(limit, value.dtype, size=True))
        return self.b.cast(least, I32) if sz.most(limit) < 2**31 else least
