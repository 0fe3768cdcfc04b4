"""The portable main loop: any dtype and any view, in full precision, on the ordinary multipliers.

A block of 256 threads makes a tile. Slices of both operands, a few k deep, pass through shared
memory, and each thread sums squares of 4 x 4 outputs in registers. The next slice is loaded while
this one is multiplied. A tile with fewer squares than threads is made by several teams, which
take the k in turn, and whose sums are added up as those of split-K are.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from refuse import index as ix
from refuse.dtypes import I32, DType, is_float
from refuse.index import ZERO, Index, Var
from refuse.kernel import statements as st
from refuse.kernel.builder import SCALAR, Builder, lane_variable
from refuse.kernel.statements import Registers, Value
from refuse.sched.common import memory
from refuse.sched.common.evaluate import Coordinates, Evaluator
from refuse.sched.common.memory import Access
from refuse.sched.matmul.epilogue import Epilogue
from refuse.sched.matmul.problem import MatmulConfig, Operand, Place
from refuse.sched.matmul.slices import Held, SharedTile, is_aligned
from refuse.sched.matmul.sums import Sums

THREADS, SQUARE = 256, 4
# The depth of a slice and how many are kept, from the fastest to the smallest in shared memory
SLICES = ((32, 2), (16, 2), (16, 1), (8, 2), (8, 1), (4, 1))
UNROLLED = 16  # steps of k: more only take longer to compile
LANE = lane_variable(SQUARE)


def build_fma(config: MatmulConfig, epilogue: Epilogue) -> Builder:
    problem, view, dtype = config.problem, config.problem.view, config.dtype
    tile, splits, steps = config.tile, config.split_k, config.steps
    b = view.builder(config.blocks, THREADS, config.min_blocks_per_sm)
    corner = problem.locate(b, b.let("block", dtype=I32), tile.rows, tile.cols, splits)
    split, z, top, start = corner
    down = min(tile.rows // SQUARE, max(16, THREADS * SQUARE // tile.cols))  # threads
    across = THREADS // (down * config.teams)
    # A warp is 4 x 8 threads, so that its reads of either slice take one turn of shared memory.
    wide = min(8, across)
    tall = min(32 // wide, down)
    grid = (config.teams, down // tall, across // wide, tall, wide)
    team, warp_y, warp_x, y, x = ix.unflatten(b.thread, grid)
    ys = [(warp_y * tall + y) * SQUARE + k for k in range(0, tile.rows, down * SQUARE)]
    xs = [(warp_x * wide + x) * SQUARE + k for k in range(0, tile.cols, across * SQUARE)]
    lefts = [_Slices(b, config, each, Place(z, top, ZERO), tile.rows) for each in problem.lefts]
    rights = [_Slices(b, config, each, Place(z, start, ZERO), tile.cols) for each in problem.rights]
    sums = [Registers(dtype, SQUARE, len(ys) * SQUARE * len(xs)) for _ in problem.products]
    for registers in sums:
        with b.loop("step", registers.count, unrolled=True) as slot:
            b.set(registers, b.const(0, dtype), slot)

    copied = [slices for slices in lefts + rights if slices.direct]
    held = [slices for slices in lefts + rights if not slices.direct]

    def fetch(step: Index) -> None:
        for slices in held:
            slices.load(split * steps + step)
        with b.when(ix.below(step, steps) if copied else ()):
            for slices in copied:
                slices.copy(step, split * steps + step)

    fetch(ZERO)
    with b.loop("slice", steps) as step:
        for slices in held:
            slices.publish(step, split * steps + step)
        if copied:
            b.emit(st.AwaitCopies(pending=0))
        b.emit(st.Barrier("block"))
        fetch(step + 1)
        own = config.depth // config.teams
        run = min(own, UNROLLED)
        with b.loop("loop", own // run) as part, b.loop("k", run, unrolled=True) as turn:
            k = (part * run + turn) * config.teams + team
            rows = [[each.read(step, k, at) for at in ys] for each in lefts]
            cols = [[each.read(step, k, at) for at in xs] for each in rights]
            for registers, pair in zip(sums, itertools.product(rows, cols), strict=True):
                _outer_product(b, registers, *pair)
        if config.stages == 1:
            b.emit(st.Barrier("block"))

    with b.loop("step", sums[0].count, unrolled=True) as slot:
        square_y, row, square_x = ix.unflatten(slot, (len(ys), SQUARE, len(xs)))
        m = top + ys[0] + square_y * (down * SQUARE) + row
        n = start + xs[0] + square_x * (across * SQUARE) + LANE.index
        evaluator = Evaluator(b, view, problem.space, problem.frame.coords(LANE, z, m, n))
        finished = [b.cast(b.get(each, slot), problem.sum_type) for each in sums]
        epilogue.run(evaluator, finished, split * config.teams + team)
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
        self, b: Builder, config: MatmulConfig, operand: Operand, start: Place, side: int
    ) -> None:
        self.b, self.operand, self.start, self.side = b, operand, start, side
        self.depth, self.stages, dtype = config.depth, config.stages, config.dtype
        self.pitch = side + SQUARE  # the padding spreads a transposing store over the banks
        self.shared = b.shared("slice", dtype, self.stages * self.depth * self.pitch)
        self.held = Held(b, operand, LANE, ix.ceil_div(self.side * self.depth, THREADS * SQUARE))
        operand_fits = operand.stored == dtype and not operand.formula
        self.direct = b.target.has.async_copy and operand_fits and self.stages > 1

    @contextmanager
    def _share(self, lane: Var = LANE) -> Iterator[tuple[Index, Index, Index]]:
        """This thread's vectors of a slice: their slot, their k and their place along the side."""
        count = self.side * self.depth // lane.extent
        with self.b.loop("step", ix.ceil_div(count, THREADS), unrolled=True) as slot:
            vector = slot * THREADS + self.b.thread
            element = vector * lane.extent + lane.index
            if self.operand.along_k:
                run = min(16, self.depth)  # a warp that took more of a row would use few banks
                part, at, k = ix.unflatten(element, (self.depth // run, self.side, run))
                k += part * run
            else:
                k, at = ix.unflatten(element, (self.depth, self.side))
            with self.b.when(ix.below(vector, count)):
                yield slot, k, at

    def _coords(self, number: Index, k: Index, at: Index, lane: Var = LANE) -> Coordinates:
        return self.operand.coords(lane, self.start.moved(at, number * self.depth + k))

    def copy(self, step: Index, number: Index) -> None:
        """Straight from memory: in vectors, or one by one if they must be turned or realigned."""
        operand, lane = self.operand, lane_variable(16 // self.shared.dtype.itemsize)
        if operand.along_k or not is_aligned(self.b.target, operand, operand.side, lane):
            lane = SCALAR
        with self._share(lane) as (_, k, at):
            source = self._coords(number, k, at, lane).writing(operand.access)
            memory.copy(self.b, self._spot(step, k, at), source, lane)

    def load(self, number: Index) -> None:
        """Ask for the slice that has this `number` along all of k."""
        with self._share() as (slot, k, at):
            self.held.load(slot, self._coords(number, k, at))

    def publish(self, step: Index, number: Index) -> None:
        with self._share() as (slot, k, at):
            value = self.held.read(slot, self._coords(number, k, at), self.shared.dtype)
            memory.store(self.b, self._spot(step, k, at), value, LANE)

    def read(self, step: Index, k: Index, at: Index) -> Value:
        return memory.load(self.b, self._spot(step, k, at + LANE.index), LANE)

    def _spot(self, step: Index, k: Index, at: Index) -> Access:
        return Access(self.shared, (step % self.stages * self.depth + k) * self.pitch + at)
