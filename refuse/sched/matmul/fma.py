"""The portable main loop: any dtype and any view, in full precision, on the ordinary multipliers.

A block of 16 x 16 threads makes a square tile. Slices of both operands, a few k deep, pass through
shared memory, and each thread sums squares of 4 x 4 outputs in registers. The next slice is
loaded while this one is multiplied.
"""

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
from refuse.sched.matmul.problem import MatmulConfig, Operand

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
    left = _Slices(b, config, problem.a, z, top)
    rights = [_Slices(b, config, operand, z, start) for operand in problem.bs]
    sums = [Registers(dtype, SQUARE, patches * SQUARE * patches) for _ in rights]
    for registers in sums:
        with b.loop("step", registers.count, unrolled=True) as slot:
            b.set(registers, b.const(0, dtype), slot)

    for slices in (left, *rights):
        slices.load(split * steps)
    with b.loop("slice", steps) as step:
        for slices in (left, *rights):
            slices.publish(step)
        b.emit(st.Barrier("block"))
        for slices in (left, *rights):
            slices.load(split * steps + step + 1)
        with b.loop("k", config.depth, unrolled=True) as k:
            rows = [left.read(step, k, patch * PATCH + y) for patch in range(patches)]
            for slices, registers in zip(rights, sums, strict=True):
                cols = [slices.read(step, k, patch * PATCH + x) for patch in range(patches)]
                _outer_product(b, registers, rows, cols)
        if config.stages == 1:
            b.emit(st.Barrier("block"))

    with b.loop("step", sums[0].count, unrolled=True) as slot:
        patch_y, row, patch_x = ix.unflatten(slot, (patches, SQUARE, patches))
        m, n = top + patch_y * PATCH + y + row, start + patch_x * PATCH + x + LANE.index
        evaluator = Evaluator(b, view, problem.space, problem.coords(b, LANE, z=z, m=m, n=n))
        finished = [b.cast(b.get(each, slot), problem.sum_type) for each in sums]
        epilogue.run(evaluator, finished, split)
    return b


def slice_bytes(side: int, depth: int, dtype: DType) -> int:
    return depth * (side + SQUARE) * dtype.itemsize


def _outer_product(b: Builder, sums: Registers, rows: list[Value], cols: list[Value]) -> None:
    pairs = ((b.pick(row, (k,)), col) for row in rows for k in range(SQUARE) for col in cols)
    for slot, (x, y) in enumerate(pairs):
        total = b.get(sums, ZERO + slot)
        if is_float(sums.dtype):
            total = b.let("fma", x, y, total)
        else:
            total = b.let("add", b.let("multiply", x, y), total)
        b.set(sums, total, ZERO + slot)


class _Slices:
    """An operand's way into shared memory, where it lies as [stage][k][side]."""

    def __init__(
        self, b: Builder, config: MatmulConfig, operand: Operand, z: Index, start: Index
    ) -> None:
        self.b, self.problem, self.operand = b, config.problem, operand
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
        b, problem, operand = self.b, self.problem, self.operand
        with self._share() as (slot, k, at):
            element = self.z, self.start + at, step * self.depth + k
            value = problem.read(b, operand, problem.operand_coords(b, operand, LANE, element))
            b.set(self.held, b.cast(value, self.held.dtype), slot)

    def publish(self, step: Index) -> None:
        with self._share() as (slot, k, at):
            memory.store(self.b, self._spot(step, k, at), self.b.get(self.held, slot), LANE)

    def read(self, step: Index, k: Index, at: Index) -> Value:
        return memory.load(self.b, self._spot(step, k, at + LANE.index), LANE)

    def _spot(self, step: Index, k: Index, at: Index) -> Access:
        return Access(self.shared, (step % self.stages * self.depth + k) * self.pitch + at)
