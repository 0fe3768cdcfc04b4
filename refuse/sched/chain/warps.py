"""How a chain multiplies on any GPU: each warp by itself, with tensor cores or without."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from refuse.dtypes import DType, is_half
from refuse.index import ZERO, Index, Var
from refuse.kernel import statements as st
from refuse.kernel.builder import SCALAR, lane_variable
from refuse.sched.chain.loop import MainLoop
from refuse.sched.chain.problem import Chain, ChainConfig, Product, Tiling
from refuse.sched.chain.sweep import Sweep
from refuse.sched.chain.walk import Step, Tile, tiles
from refuse.sched.common import memory
from refuse.sched.matmul import fma, mma
from refuse.sched.matmul.problem import Place
from refuse.sched.matmul.slices import Pipeline, Shape, SharedTile, Slices
from refuse.sched.matmul.stores import EpilogueStores
from refuse.sched.matmul.sums import PAIR, Sums, quads


class Units:
    """How a warp multiplies all of a chain's makers, or all of its folds."""

    def __init__(self, products: Sequence[Product], main_loop: str) -> None:
        have_types = {bool(x.tensor_dtype) for x in products} == {True}
        self.on_tensor_cores = main_loop == "mma" and have_types
        kinds = {(x.sum_type.itemsize, x.right.along_k) for x in products}
        size, self.along_k = kinds.pop() if len(kinds) == 1 else (4, True)
        own = SCALAR if self.along_k else lane_variable(16 // size)
        self.lane: Var = PAIR if self.on_tensor_cores else own

    def dtype(self, product: Product) -> DType:
        dtype = product.tensor_dtype if self.on_tensor_cores else None
        return dtype or product.sum_type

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


def keeps_weights(making: Units, folding: Units, fold: Product) -> bool:
    """Whether the fragments that one product leaves are the next one's operand as they are."""
    return making.on_tensor_cores and folding.on_tensor_cores and is_half(folding.dtype(fold))


def warp_shared_bytes(chain: Chain, main_loop: str, tiling: Tiling) -> int:
    making, folding = Units(chain.makers, main_loop), Units(chain.folds, main_loop)
    total = 0 if chain.view.target.has.shuffles else 4 * tiling.rows * 32
    for maker, depth in tiling.depths:
        left, right = making.shapes(maker, tiling.rows, tiling.cols, depth)
        stays = tiling.keeps_left(maker)
        total += left.nbytes * (1 if stays else tiling.stages) + right.nbytes * tiling.stages
    for fold in chain.folds:
        left, right = folding.shapes(fold, tiling.rows, chain.fold_width(16), tiling.cols)
        total += right.nbytes * tiling.stages
        if not keeps_weights(making, folding, fold):
            total += left.nbytes
    return total


class WarpLoop(MainLoop):
    """Each warp holds whole rows of a tile."""

    def __init__(self, config: ChainConfig) -> None:
        chain, tiling, stages = config.chain, config.tiling, config.tiling.stages
        self.config, self.chain, threads = config, chain, tiling.rows // tiling.warp_rows * 32
        min_blocks = 1 if chain.view.target.has.launch_bounds else 0
        self.b = b = chain.view.builder(config.blocks, threads, min_blocks)
        self.making = Units(chain.makers, config.main_loop)
        self.folding = Units(chain.folds, config.main_loop)
        self.stores = [EpilogueStores(b, frame) for frame in (chain.frame, chain.folded)]
        share, own = (
            quads(b, b.thread // 32 * tiling.warp_rows, tiling.warp_rows, units.lane)
            for units in (self.making, self.folding)
        )
        width = chain.fold_width(16)
        self.scores = {x.node: Sums.of(b, share, x.sum_type, tiling.cols) for x in chain.makers}
        self.folded = {x.node: Sums.of(b, own, x.sum_type, width) for x in chain.folds}
        self.lefts: dict[Product, Slices] = {}
        self.rights: dict[Product, Slices] = {}
        self.weights: dict[Product, Sums | SharedTile] = {}
        for maker, depth in tiling.depths:
            left, right = self.making.shapes(maker, tiling.rows, tiling.cols, depth)
            left_stages = 1 if tiling.keeps_left(maker) else stages
            self.lefts[maker] = Slices(b, maker.operands[0], left, left_stages)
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
            for maker in filter(self.config.tiling.keeps_left, self.chain.makers):
                place = Place(self.tile.z, self.tile.m, ZERO)
                self.lefts[maker].load(ZERO, place, ())
                self.lefts[maker].publish(ZERO, place)
            yield self.tile

    @contextmanager
    def round(self, tile: Tile, folds: Sequence[Product]) -> Iterator[None]:
        b, makers = self.b, list(filter(self.config.tiling.keeps_left, self.chain.makers))

        def places(number: Index) -> list[Place]:
            column = tile.column(number)
            to_make, to_fold = Place(tile.z, column, ZERO), Place(tile.z, ZERO, column)
            return [to_make] * len(makers) + [to_fold] * len(folds)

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
            if self.config.tiling.keeps_left(maker):
                self.making.multiply(sums, left, right)
                continue
            slices, stages = self.config.tiling.slices(maker), self.config.tiling.stages
            places = self.config.tiling.places(maker, self.tile.z, self.tile.m, step.column)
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
