"""The main loop for tensor cores since sm_80: `mma.sync`, fed by a multi-stage pipeline of slices.

It takes any view. An aligned operand reaches shared memory by asynchronous copies, several slices
ahead. Any other passes through registers, one slice ahead, where it is shifted or converted.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from refuse import index as ix, sizes as sz
from refuse.dtypes import I32, U32, DType, is_half
from refuse.index import ZERO, Index, Var, ceil_div
from refuse.kernel import statements as st, tensor
from refuse.kernel.builder import Builder, lane_variable
from refuse.kernel.statements import Registers, Value
from refuse.sched.common import memory
from refuse.sched.common.evaluate import Coordinates
from refuse.sched.common.memory import Access, Form
from refuse.sched.matmul.epilogue import Epilogue, WarpTile
from refuse.sched.matmul.problem import Corner, MatmulConfig, Operand, Tile
from refuse.sched.reduction.accumulators import working_type

WARP_COLUMNS = 32


def mma_threads(tile: Tile) -> int:
    return 32 * (tile.rows // tile.warp_rows) * (tile.cols // WARP_COLUMNS)


def build_mma(config: MatmulConfig, epilogue: Epilogue) -> Builder:
    problem, tile, dtype = config.problem, config.tile, config.dtype
    steps, stages, strips = config.steps, config.stages, tile.warp_rows // 16
    b = problem.view.builder(config.blocks, mma_threads(tile), config.min_blocks_per_sm)
    corner = problem.locate(b, b.let("block", dtype=I32), tile.rows, tile.cols, config.split_k)
    warps = tile.rows // tile.warp_rows, tile.cols // WARP_COLUMNS
    warp_down, warp_across = ix.unflatten(b.thread // 32, warps)
    y, x = warp_down * tile.warp_rows, warp_across * WARP_COLUMNS
    pipelines = [_Pipeline(b, config, operand, corner) for operand in problem.operands]
    (left, *rights), fragments = pipelines, WARP_COLUMNS // 8
    sums = [Registers(working_type(problem.sum_type), 4, strips * fragments) for _ in rights]
    for registers in sums:
        with b.loop("step", registers.count, unrolled=True) as slot:
            b.set(registers, b.const(0, registers.dtype), slot)

    with b.loop("stage", stages - 1, unrolled=True) as stage:
        for pipeline in pipelines:
            pipeline.copy(stage)
        b.emit(st.AwaitCopies(pending=stages))
    for pipeline in pipelines:
        pipeline.load(ZERO)
    with b.loop("slice", steps) as step:
        for pipeline in pipelines:
            pipeline.publish(step)
            pipeline.load(step + 1)
        b.emit(st.AwaitCopies(pending=stages - 2, close=False))
        b.emit(st.Barrier("block"))
        for pipeline in pipelines:  # into the stage that everyone has just finished with
            pipeline.copy(step + (stages - 1))
        b.emit(st.AwaitCopies(pending=stages))
        with b.loop("k", tile.depth_bytes // 32, unrolled=True) as k:
            rows = [left.matrices(step, k, y + 16 * s) for s in range(strips)]
            for pipeline, registers in zip(rights, sums, strict=True):
                pairs = [pipeline.matrices(step, k, x + n) for n in (0, 16)]
                cols = [b.pick(pair, (half, half + 2)) for pair in pairs for half in (0, 1)]
                _multiply(b, registers, rows, cols, dtype)

    with b.loop("strip", strips, unrolled=True) as s:
        own = corner._replace(m=corner.m + y + s * 16, n=corner.n + x)
        warp_tile = WarpTile(b, epilogue, own, fragments)
        warp_tile.run_epilogue(lambda fragment: [b.get(r, s * fragments + fragment) for r in sums])
    return b


def _multiply(
    b: Builder, sums: Registers, rows: list[Value], cols: list[Value], dtype: DType
) -> None:
    for slot, (a, x) in enumerate(itertools.product(rows, cols)):
        total = b.fresh(sums.dtype, 4)
        b.emit(tensor.Mma(total, a, x, b.get(sums, ZERO + slot), dtype))
        b.set(sums, total, ZERO + slot)


class _Pipeline:
    """An operand's ring of slices in shared memory. Rows are padded, to avoid bank conflicts."""

    def __init__(self, b: Builder, config: MatmulConfig, operand: Operand, corner: Corner) -> None:
        self.b, self.config, self.problem, self.operand = b, config, config.problem, operand
        is_left, dtype, depth = operand is config.problem.a, config.dtype, config.depth
        self.corner, self.start = corner, corner.m if is_left else corner.n
        side = config.tile.rows if is_left else config.tile.cols
        self.along_k = operand.along_k or not is_half(dtype)  # only 16-bit matrices transpose
        self.shape = (side, depth) if self.along_k else (depth, side)
        self.pitch = self.shape[1] + 16 // dtype.itemsize
        self.lane = lane_variable(16 // dtype.itemsize)
        self.direct = operand.stored == dtype and self._is_aligned()
        self.stages = config.stages if self.direct else 2
        self.shared = b.shared("ring", dtype, self.stages * self.shape[0] * self.pitch)
        vectors = ceil_div(side * depth, b.kernel.block * self.lane.extent)
        self.held = Registers(operand.stored, self.lane.extent, vectors)

    def _is_aligned(self) -> bool:
        (buffer, address, _), lane = self.operand.access, self.lane
        var = self.operand.k if self.along_k else self.operand.side
        vector = Var("vector", var.extent).index * lane.extent + lane.index
        address = address.substitute({var: vector})
        form = memory.classify(buffer, address, lane, self.b.target)
        is_whole = sz.is_multiple(var.extent, lane.extent)
        return form is Form.VECTOR and address.has_stride(lane, 1) and is_whole

    @contextmanager
    def _share(self, step: Index) -> Iterator[tuple[Index, Coordinates, Access]]:
        """This thread's vectors of a slice: their slot, coordinates and spot in the ring."""
        b, corner, lane, steps = self.b, self.corner, self.lane, self.config.steps
        with b.loop("step", self.held.count, unrolled=True) as slot:
            vector = slot * b.kernel.block + b.thread
            y, x = ix.unflatten(vector * lane.extent + lane.index, self.shape)
            at, k = (y, x) if self.along_k else (x, y)
            exists = ix.below(y, self.shape[0])
            element = (
                corner.z,
                self.start + at,
                (corner.split * steps + step) * self.config.depth + k,
            )
            wanted = ix.require(exists, steps - 1 - step)
            coords = self.problem.operand_coords(b, self.operand, lane, element, wanted)
            yield slot, coords, Access(self.shared, self._spot(step, y, x), exists)

    def _spot(self, step: Index, y: Index, x: Index) -> Index:
        return (step % self.stages * self.shape[0] + y) * self.pitch + x

    def copy(self, step: Index) -> None:
        if self.direct:
            exists = ix.below(step, self.config.steps)
            with self.b.when(exists), self._share(step) as (_, coords, spot):
                memory.copy(self.b, spot, coords.writing(self.operand.access), self.lane)

    def load(self, step: Index) -> None:
        if not self.direct:
            with self._share(step) as (slot, coords, _):
                self.b.set(self.held, self.problem.read(self.b, self.operand, coords), slot)

    def publish(self, step: Index) -> None:
        if not self.direct:
            with self._share(step) as (slot, _, spot):
                value = self.b.cast(self.b.get(self.held, slot), self.shared.dtype)
                memory.store(self.b, spot, value, self.lane)

    def matrices(self, step: Index, k: Index, at: Index) -> Value:
        """Sixteen rows or columns from `at`, 32 bytes deep, ordered as `Mma` takes `a`."""
        b, per_row = self.b, self.lane.extent
        second_k, lower, row = ix.unflatten(b.thread % 32, (2, 2, 8))
        at, k = at + lower * 8, (k * 2 + second_k) * per_row
        spot = self._spot(step, at + row, k) if self.along_k else self._spot(step, k + row, at)
        result = b.fresh(U32, 4)
        b.emit(tensor.LoadMatrices(result, self.shared, b.index(spot), not self.along_k))
        return result
