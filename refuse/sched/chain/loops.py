"""How a chain multiplies where each warp or thread does so by itself, and what every loop offers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from refuse import sizes as sz
from refuse.dtypes import I32, DType, is_half
from refuse.index import ZERO, Index, Var, ceil_div
from refuse.ir import Node
from refuse.kernel import statements as st
from refuse.kernel.builder import SCALAR, Builder, lane_variable
from refuse.sched.chain.problem import Chain, ChainConfig, Product, Tiling
from refuse.sched.chain.rows import Sweep
from refuse.sched.chain.walk import Step, Tile, tiles
from refuse.sched.common import memory
from refuse.sched.common.memory import Access
from refuse.sched.matmul import fma, mma
from refuse.sched.matmul.problem import Operand, Place
from refuse.sched.matmul.slices import Pipeline, Shape, SharedTile, Slices
from refuse.sched.matmul.stores import EpilogueStores
from refuse.sched.matmul.sums import PAIR, Share, Sums, quads
from refuse.sched.matmul.tma import Feed


class MainLoop(Protocol):
    b: Builder
    config: ChainConfig
    scores: dict[Node, Sums]
    folded: dict[Node, Sums]
    stores: Sequence[EpilogueStores]
    fed: Mapping[Access, Feed] = {}  # loads that wait in shared memory

    def __init__(self, config: ChainConfig) -> None: ...

    def tiles(self) -> AbstractContextManager[Tile]:
        """Loop over the block's tiles of rows."""

    def round(self, tile: Tile, folds: Sequence[Product]) -> AbstractContextManager[None]:
        """Around a tile's steps. After it, `folded` holds the sums of these folds."""

    def make(self, step: Step, sweep: Sweep | None) -> AbstractContextManager[None]:
        """Inside it, `scores` holds the step's elements."""

    def fold(self, step: Step, sweep: Sweep, folds: Sequence[Product]) -> None:
        """Add the sweep's weights, times the step's right operands, to `folded`."""


class Units:
    """How a warp multiplies all of a chain's makers, or all of its folds."""

    def __init__(self, products: Sequence[Product], main_loop: str) -> None:
        self.on_tensor_cores = main_loop == "mma" and all(x.tensor_dtype for x in products)
        kinds = {(x.sum_type.itemsize, x.right.along_k) for x in products}
        size, self.along_k = kinds.pop() if len(kinds) == 1 else (4, True)
        own = SCALAR if self.along_k else lane_variable(16 // size)
        self.lane: Var = PAIR if self.on_tensor_cores else own

    def dtype(self, product: Product) -> DType:
        return (
            product.tensor_dtype
            if self.on_tensor_cores and product.tensor_dtype
            else product.sum_type
        )

    def shapes(self, product: Product, rows: int, side: int, depth: int) -> tuple[Shape, Shape]:
        """Of its left and its right operand in shared memory."""
        dtype = self.dtype(product)
        left = Shape(rows, depth, dtype, True)
        if not self.on_tensor_cores:
            return left, Shape(side, depth, dtype, self.along_k)
        left = mma.mma_shape(product.left, rows, depth, dtype) if product.left else left
        return left, mma.mma_shape(product.right, side, depth, dtype)

    def multiply(self, sums: Sums, left: SharedTile | Sums, right: SharedTile) -> None:
        if self.on_tensor_cores:
            return mma.multiply(sums, left, right)
        assert isinstance(left, SharedTile)
        return fma.multiply(sums, left, right)


def fold_width(chain: Chain, unit: int) -> int:
    return ceil_div(sz.most(chain.folded.n.extent), unit) * unit


def keeps_weights(making: Units, folding: Units, fold: Product) -> bool:
    """Whether the fragments that one product leaves are the next one's operand as they are."""
    return making.on_tensor_cores and folding.on_tensor_cores and is_half(folding.dtype(fold))


def warp_shared_bytes(chain: Chain, main_loop: str, tiling: Tiling) -> int:
    making, folding = Units(chain.makers, main_loop), Units(chain.folds, main_loop)
    total = 0 if chain.view.target.has.shuffles else 4 * tiling.rows * 32
    for maker, depth in zip(chain.makers, tiling.depths, strict=True):
        left, right = making.shapes(maker, tiling.rows, tiling.cols, depth)
        stays = depth >= sz.most(maker.right.k.extent)
        total += left.nbytes * (1 if stays else tiling.stages) + right.nbytes * tiling.stages
    for fold in chain.folds:
        left, right = folding.shapes(fold, tiling.rows, fold_width(chain, 16), tiling.cols)
        total += right.nbytes * tiling.stages + (
            0 if keeps_weights(making, folding, fold) else left.nbytes
        )
    return total


class WarpLoop(MainLoop):
    """Each warp holds whole rows of a tile. It runs anywhere, with tensor cores or without."""

    def __init__(self, config: ChainConfig) -> None:
        chain, tiling, stages = config.chain, config.tiling, config.tiling.stages
        self.config, self.chain, threads = config, chain, tiling.rows // tiling.warp_rows * 32
        self.b = b = chain.view.builder(
            config.blocks, threads, int(chain.view.target.has.launch_bounds)
        )
        self.making, self.folding = (
            Units(x, config.main_loop) for x in (chain.makers, chain.folds)
        )
        self.stores = [EpilogueStores(b, frame) for frame in (chain.frame, chain.folded)]
        share, own = (
            quads(b, b.thread // 32 * tiling.warp_rows, tiling.warp_rows, units.lane)
            for units in (self.making, self.folding)
        )
        width = fold_width(chain, 16)
        self.scores = {x.node: Sums.of(b, share, x.sum_type, tiling.cols) for x in chain.makers}
        self.folded = {x.node: Sums.of(b, own, x.sum_type, width) for x in chain.folds}
        self.lefts: dict[Product, Slices] = {}
        self.rights: dict[Product, Slices] = {}
        self.weights: dict[Product, Sums | SharedTile] = {}
        for maker, depth in zip(chain.makers, tiling.depths, strict=True):
            left, right = self.making.shapes(maker, tiling.rows, tiling.cols, depth)
            self.lefts[maker] = Slices(
                b, maker.operands[0], left, 1 if config.keeps_left(maker) else stages
            )
            self.rights[maker] = Slices(b, maker.right, right, stages)
        for fold in chain.folds:
            left, right = self.folding.shapes(fold, tiling.rows, width, tiling.cols)
            self.rights[fold] = Slices(b, fold.right, right, stages)
            if keeps_weights(self.making, self.folding, fold):
                self.weights[fold] = Sums.of(b, share, left.dtype, tiling.cols)
            else:
                self.weights[fold] = SharedTile(b, left)

    @contextmanager
    def tiles(self) -> Iterator[Tile]:
        with tiles(self.b, self.config) as self.tile:
            self.b.emit(st.Barrier("block"))
            for maker in filter(self.config.keeps_left, self.chain.makers):
                self.lefts[maker].load(ZERO, Place(self.tile.z, self.tile.m, ZERO), ())
                self.lefts[maker].publish(ZERO)
            yield self.tile

    @contextmanager
    def round(self, tile: Tile, folds: Sequence[Product]) -> Iterator[None]:
        b, makers = self.b, list(filter(self.config.keeps_left, self.chain.makers))

        def places(number: Index) -> list[Place]:
            column = tile.column(number)
            return [Place(tile.z, column, ZERO)] * len(makers) + [
                Place(tile.z, ZERO, column)
            ] * len(folds)

        count = 1 if self.config.holds_rows else b.bind("steps", self.config.steps + 1, tile.count)
        operands = [self.rights[product] for product in (*makers, *folds)]
        self.pipeline = Pipeline(b, operands, places, count, self.config.tiling.stages)
        yield
        b.emit(st.Barrier("block"))

    @contextmanager
    def make(self, step: Step, sweep: Sweep | None) -> Iterator[None]:
        self.pipeline.advance(step.number)
        for maker in self.chain.makers:
            sums, left, right = self.scores[maker.node], self.lefts[maker], self.rights[maker]
            sums.clear()
            if self.config.keeps_left(maker):
                self.making.multiply(sums, left, right)
                continue
            slices, stages = self.config.slices(maker), self.config.tiling.stages
            places = self.config.places(maker, self.tile.z, self.tile.m, step.column)
            pipeline = Pipeline(self.b, [left, right], places, slices, stages)
            with self.b.loop("slice", slices) as number:
                pipeline.advance(number)
                self.making.multiply(sums, left, right)
        yield

    def fold(self, step: Step, sweep: Sweep, folds: Sequence[Product]) -> None:
        b = self.b
        sweep.rescale(step)
        for fold in folds:
            made, left = sweep.weights[fold.node], self.weights[fold]
            with made.slots() as slot:
                for row, side in enumerate(made.share.rows):
                    value = b.cast(made.get(slot, row), fold.stored)
                    if isinstance(left, Sums):
                        left.set(slot, row, value)
                    else:
                        spot = left.spot(side, made.share.column + slot * made.share.stride)
                        memory.store(b, spot, b.cast(value, left.shape.dtype), made.share.lane)
            if isinstance(left, SharedTile):
                b.emit(st.Barrier("warp" if b.target.has.shuffles else "block"))
            self.folding.multiply(self.folded[fold.node], left, self.rights[fold])


class SerialLoop(MainLoop):
    """A CPU's vectors run down the rows. So they never cross lanes, and right operands are scalars."""

    AT_ONCE = 4  # columns, whose sums stay in registers
    LANE = lane_variable(16)

    def __init__(self, config: ChainConfig) -> None:
        self.config, self.chain, tiling = config, config.chain, config.tiling
        self.b = b = self.chain.view.builder(config.blocks, 1)
        rows = tuple(self.LANE.index + top for top in range(0, tiling.rows, self.LANE.extent))
        share, width = (
            Share(rows, ZERO, 1, self.LANE, distances=()),
            fold_width(self.chain, self.AT_ONCE),
        )
        makers, folds = self.chain.makers, self.chain.folds
        self.scores = {x.node: Sums.of(b, share, x.sum_type, tiling.cols) for x in makers}
        self.folded = {x.node: Sums.of(b, share, x.sum_type, width) for x in folds}
        self.lefts = [
            Sums.of(b, share, x.sum_type, n) for x, n in zip(makers, tiling.depths, strict=True)
        ]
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

        def at_most(index: Index, limit: int) -> st.Value:
            value = b.index(index)
            return b.let("minimum", value, b.const(limit, value.dtype, size=True))

        depth = b.cast(at_most(right.k.extent - first_k, left.count), I32)
        with b.loop("columns", sums.count // self.AT_ONCE) as group:
            slots = [group * self.AT_ONCE + j for j in range(self.AT_ONCE)]
            sides = [
                b.bind("side", right.side.extent, at_most(start + x, right.side.extent - 1))
                for x in slots
            ]
            totals = [[b.variable(sums.get(slot, row)) for row in rows] for slot in slots]
            with b.loop_between("k", b.const(0, I32), depth, left.count) as k:
                vectors = [b.cast(left.get(k, row), sums.registers.dtype) for row in rows]
                for side, own in zip(sides, totals, strict=True):
                    address = right.access.address.substitute(right.at(Place(z, side, first_k + k)))
                    x = b.cast(
                        memory.load(b, right.access._replace(address=address)), sums.registers.dtype
                    )
                    for vector, total in zip(vectors, own, strict=True):
                        b.set(total, fma.multiply_add(b, vector, x, b.get(total)))
            for slot, own in zip(slots, totals, strict=True):
                for row, total in enumerate(own):
                    sums.set(slot, row, b.get(total))
