"""The portable main loop: any dtype and any view, in full precision, on the ordinary multipliers.

A block of 16 x 16 threads makes a square tile. Slices of both operands, a few k deep, pass through
shared memory, and each thread sums squares of 4 x 4 outputs in registers. The next slice is
loaded while this one is multiplied.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from refuse import index as ix
from refuse.dtypes import I32, DType, is_float
from refuse.index import ZERO, Index
from refuse.kernel import statements as st
from refuse.kernel.builder import Builder, lane_variable
from refuse.kernel.statements import Registers, Value
from refuse.sched.common import memory
from refuse.sched.common.evaluate import Evaluator
from refuse.sched.common.memory import Access
from refuse.sched.matmul.epilogue import Epilogue
from refuse.sched.matmul.problem import MatmulConfig, Operand, Place
from refuse.sched.matmul.slices import SharedTile
from refuse.sched.matmul.sums import Sums

THREADS, SQUARE = 256, 4
# The depth of a slice and how many are kept, from the fastest to the smallest in shared memory
SLICES = ((16, 2), (16, 1), (8, 2), (8, 1), (4, 1))
PATCH = 16 * SQUARE  # the side of what the block covers with one square per thread
LANE = lane_variable(SQUARE)


def build_fma(config: MatmulConfig, epilogue: Epilogue) -> Builder:
    problem, view, dtype = config.problem, config.problem.view, config.dtype
    side, splits, steps = config.tile.rows, config.split_k, config.steps
    patches = side // PATCH
    b = view.builder(config.blocks, THREADS, config.min_blocks_per_sm)
    split, z, top, start = problem.locate(b, b.let("block", dtype=I32), side, side, splits)
    # A warp is 4 x 8 threads, so that its reads of either slice take one turn of shared memory.
    warp_y, warp_x, y, x = ix.unflatten(b.thread, (4, 2, 4, 8))
    y, x = (warp_y * 4 + y) * SQUARE, (warp_x * 8 + x) * SQUARE
    lefts = [_Slices(b, config, operand, z, top) for operand in problem.lefts]
    rights = [_Slices(b, config, operand, z, start) for operand in problem.rights]
    sums = [Registers(dtype, SQUARE, patches * SQUARE * patches) for _ in problem.products]
    for registers in sums:
        with b.loop("step", registers.count, unrolled=True) as slot:
            b.set(registers, b.const(0, dtype), slot)

    for slices in lefts + rights:
        slices.load(split * steps)
    with b.loop("slice", steps) as step:
        for slices in lefts + rights:
            slices.publish(step)
        b.emit(st.Barrier("block"))
        for slices in lefts + rights:
            slices.load(split * steps + step + 1)
        with b.loop("k", config.depth, unrolled=True) as k:
            rows, cols = (
                [
                    [each.read(step, k, patch * PATCH + at) for patch in range(patches)]
                    for each in side
                ]
                for side, at in ((lefts, y), (rights, x))
            )
            for registers, pair in zip(sums, itertools.product(rows, cols), strict=True):
                _outer_product(b, registers, *pair)
        if config.stages == 1:
            b.emit(st.Barrier("block"))

    with b.loop("step", sums[0].count, unrolled=True) as slot:
        patch_y, row, patch_x = ix.unflatten(slot, (patches, SQUARE, patches))
        m, n = top + patch_y * PATCH + y + row, start + patch_x * PATCH + x + LANE.index
        evaluator = Evaluator(b, view, problem.space, problem.frame.coords(LANE, z, m, n))
        finished = [b.cast(b.get(each, slot), problem.sum_type) for each in sums]
        epilogue.run(evaluator, finished, split)
    return b


def slice_bytes(side: int, depth: int, dtype: DType) -> int:
    return depth * (side + SQUARE) * dtype.itemsize


def _outer_product(b: Builder, sums: Registers, rows: list[Value], cols: list[Value]) -> None:
    pairs = ((b.pick(row, (k,)), col) for row in rows for k in range(SQUARE) for col in cols)
    for slot, (x, y) in enumerate(pairs):
        b.set(sums, multiply_add(b, x, y, b.get(sums, ZERO + slot)), ZERO + slot)


def multiply_add(b: Builder, x: Value, y: Value, total: Value) -> Value:
    if is_float(total.dtype):
        return b.let("fma", x, y, total)
    return b.let("add", b.let("multiply", x, y), total)


def multiply(sums: Sums, left: SharedTile, right: SharedTile) -> None:
    """Add the product of two slices to sums whose rows a warp holds whole.

    Both are read in vectors. Those of `right` run along k if the sums are scalars, and otherwise
    along the sums' lanes.
    """
    b, share = sums.b, sums.share
    deep = lane_variable(16 // left.shape.dtype.itemsize)
    with b.loop("k", right.shape.depth // deep.extent) as step:
        k = step * deep.extent
        rows = [memory.load(b, left.spot(row, k + deep.index), deep) for row in share.rows]
        with sums.slots() as slot:
            column, steps = share.column + slot * share.stride, range(deep.extent)
            if share.lane.extent == 1:
                vector = memory.load(b, right.spot(column, k + deep.index), deep)
                factors = [b.pick(vector, (j,)) for j in steps]
            else:
                factors = [memory.load(b, right.spot(column, k + j), share.lane) for j in steps]
            for row, vector in enumerate(rows):
                total = sums.get(slot, row)
                for j, factor in enumerate(factors):
                    total = multiply_add(b, b.pick(vector, (j,)), factor, total)
                sums.set(slot, row, total)


class _Slices:
    """An operand's way into shared memory, where it lies as [stage][k][side]."""

    def __init__(
        self, b: Builder, config: MatmulConfig, operand: Operand, z: Index, start: Index
    ) -> None:
        self.b, self.operand = b, operand
        self.z, self.start, self.side = z, start, config.tile.rows
        self.depth, self.stages, dtype = config.depth, config.stages, config.dtype
        self.pitch = self.side + SQUARE  # the padding spreads a transposing store over the banks
        self.shared = b.shared("slice", dtype, self.stages * self.depth * self.pitch)
        self.held = Registers(dtype, SQUARE, ix.ceil_div(self.side * self.depth, THREADS * SQUARE))

    @contextmanager
    def _share(self) -> Iterator[tuple[Index, Index, Index]]:
        """This thread's vectors of a slice: their slot, their k and their place along the side."""
        with self.b.loop("step", self.held.count, unrolled=True) as slot:
            vector = slot * THREADS + self.b.thread
            element = vector * SQUARE + LANE.index
            if self.operand.along_k:
                at, k = ix.unflatten(element, (self.side, self.depth))
            else:
                k, at = ix.unflatten(element, (self.depth, self.side))
            with self.b.when(ix.below(vector, self.side * self.depth // SQUARE)):
                yield slot, k, at

    def load(self, step: Index) -> None:
        b, operand = self.b, self.operand
        with self._share() as (slot, k, at):
            place = Place(self.z, self.start + at, step * self.depth + k)
            value = operand.read(b, operand.coords(LANE, place))
            b.set(self.held, b.cast(value, self.held.dtype), slot)

    def publish(self, step: Index) -> None:
        with self._share() as (slot, k, at):
            memory.store(self.b, self._spot(step, k, at), self.b.get(self.held, slot), LANE)

    def read(self, step: Index, k: Index, at: Index) -> Value:
        return memory.load(self.b, self._spot(step, k, at + LANE.index), LANE)

    def _spot(self, step: Index, k: Index, at: Index) -> Access:
        return Access(self.shared, (step % self.stages * self.depth + k) * self.pitch + at)
