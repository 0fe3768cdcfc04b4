"""The main loop for tensor cores since sm_80: `mma.sync`, fed from a ring of slices.

It takes any view. An aligned operand reaches shared memory by asynchronous copies, several slices
ahead. Any other passes through registers, one slice ahead, where it is shifted or converted.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from refuse import index as ix
from refuse.dtypes import I32, U32, DType, is_half
from refuse.index import ZERO, Index, Var, ceil_div
from refuse.kernel import statements as st
from refuse.kernel import tensor
from refuse.kernel.builder import Builder, lane_variable
from refuse.kernel.statements import Registers, Value
from refuse.sched.common import memory
from refuse.sched.common.evaluate import Place
from refuse.sched.common.memory import Access, Form
from refuse.sched.matmul.epilogue import Strip
from refuse.sched.matmul.problem import Operand, Problem
from refuse.sched.reduction.accumulators import working_type
from refuse.sched.view import Step

WARP_COLUMNS = 32


class Tile(NamedTuple):
    warps_down: int
    warps_across: int
    strips: int  # of 16 rows, per warp
    depth_bytes: int

    @property
    def rows(self) -> int:
        return self.warps_down * self.strips * 16

    @property
    def cols(self) -> int:
        return self.warps_across * WARP_COLUMNS

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across

    def __str__(self) -> str:
        return f"{self.rows}x{self.cols}"


LARGE, PAIRED = Tile(2, 4, 4, 64), Tile(4, 2, 2, 64)
SMALL, SKINNY = Tile(2, 2, 2, 128), Tile(1, 4, 1, 128)


def choose_tile(problem: Problem) -> Tile:
    context, rows = problem.context, problem.usual_rows
    large = LARGE if len(problem.bs) == 1 else PAIRED
    count = problem.tiles(large.rows, large.cols, rows)
    if problem.m.extent <= 32:
        tile, reason = SKINNY, "with so few rows, the time goes to reading the right operand"
    elif rows > 64 and (2 * count >= context.target.processors or problem.k.extent >= 8192):
        tile, reason = large, "the largest tile loads least per product"
    else:
        tile, reason = SMALL, f"{count} tiles of {large} would leave most of the GPU idle"
    options = {str(option): option for option in (large, SMALL, SKINNY)}
    return options[context.decide("tile", str(tile), reason, options, "this loop has three")]


def schedule(problem: Problem, dtype: DType) -> list[Step]:
    context, target, tile = problem.context, problem.context.target, choose_tile(problem)
    depth, resident = tile.depth_bytes // dtype.itemsize, 512 // tile.threads
    splits = problem.split_depth(tile.rows, tile.cols, depth, resident * target.processors)
    steps = ceil_div(problem.k.extent, depth * splits)
    stage_bytes = (tile.rows + tile.cols * len(problem.bs)) * (tile.depth_bytes + 16)
    least = 3 if tile is SKINNY else 2  # few rows do too little work to hide a load
    stages = min(4, max(least, target.shared_bytes // resident // stage_bytes), steps + 1)
    stages = min(stages, max(2, target.max_shared_bytes // stage_bytes))
    reason = f"each takes {stage_bytes:,} B, and several blocks should share an SM"
    stages = context.decide("stages", stages, reason, range(2, 7), "a ring has 2 to 6 stages")

    b = context.builder(problem.tiles(tile.rows, tile.cols) * splits, tile.threads)
    context.cap_registers(b, 128)
    corner = problem.locate(b, b.let("block", dtype=I32), tile.rows, tile.cols, splits)
    warp_down, warp_across = ix.unflatten(b.thread // 32, (tile.warps_down, tile.warps_across))
    y, x = warp_down * tile.strips * 16, warp_across * WARP_COLUMNS
    span = _Span(corner.z, corner.split * steps, steps, depth, stages)
    left = _Ring(b, problem, problem.a, dtype, span, corner.m, tile.rows)
    rights = [_Ring(b, problem, each, dtype, span, corner.n, tile.cols) for each in problem.bs]
    rings, fragments = [left, *rights], WARP_COLUMNS // 8
    sums = [Registers(working_type(problem.sum_type), 4, tile.strips * fragments) for _ in rights]
    for registers in sums:
        with b.loop("step", registers.count, unrolled=True) as slot:
            b.set(registers, b.const(0, registers.dtype), slot)

    with b.loop("stage", stages - 1, unrolled=True) as stage:
        for ring in rings:
            ring.copy(stage)
        b.emit(st.AwaitCopies(pending=stages))
    for ring in rings:
        ring.load(ZERO)
    with b.loop("slice", steps) as step:
        for ring in rings:
            ring.publish(step)
            ring.load(step + 1)
        b.emit(st.AwaitCopies(pending=stages - 2, close=False))
        b.emit(st.Barrier("block"))
        for ring in rings:  # into the stage that everyone has just finished with
            ring.copy(step + (stages - 1))
        b.emit(st.AwaitCopies(pending=stages))
        with b.loop("k", tile.depth_bytes // 32, unrolled=True) as k:
            rows = [left.matrices(step, k, y + 16 * s) for s in range(tile.strips)]
            for ring, registers in zip(rights, sums, strict=True):
                pairs = [ring.matrices(step, k, x + n) for n in (0, 16)]
                cols = [b.pick(pair, (half, half + 2)) for pair in pairs for half in (0, 1)]
                _multiply(b, registers, rows, cols, dtype)

    with b.loop("strip", tile.strips, unrolled=True) as s:
        own = corner._replace(m=corner.m + y + s * 16, n=corner.n + x)
        strip = Strip(b, problem, own, fragments)
        strip.deliver(lambda fragment: [b.get(r, s * fragments + fragment) for r in sums])
    return problem.steps(b, "matmul (mma)")


def _multiply(
    b: Builder, sums: Registers, rows: list[Value], cols: list[Value], dtype: DType
) -> None:
    for slot, (a, x) in enumerate(itertools.product(rows, cols)):
        total = b.fresh(sums.dtype, 4)
        b.emit(tensor.Mma(total, a, x, b.get(sums, ZERO + slot), dtype))
        b.set(sums, total, ZERO + slot)


class _Span(NamedTuple):
    """The slices that a block multiplies: `length` from the `first`, each `depth` deep."""

    z: Index
    first: Index
    length: int
    depth: int
    stages: int


class _Ring:
    """An operand's slices in shared memory. Each row is padded, so that eight meet every bank."""

    def __init__(
        self,
        b: Builder,
        problem: Problem,
        operand: Operand,
        dtype: DType,
        span: _Span,
        start: Index,
        side: int,
    ) -> None:
        self.b, self.problem, self.operand, self.span, self.start = b, problem, operand, span, start
        self.along_k = operand.along_k or not is_half(dtype)  # only 16-bit matrices transpose
        self.shape = (side, span.depth) if self.along_k else (span.depth, side)
        self.pitch = self.shape[1] + 16 // dtype.itemsize
        self.lane = lane_variable(16 // dtype.itemsize)
        self.direct = operand.stored == dtype and self._is_aligned()
        self.stages = span.stages if self.direct else 2
        self.shared = b.shared("ring", dtype, self.stages * self.shape[0] * self.pitch)
        vectors = ceil_div(side * span.depth, b.kernel.block * self.lane.extent)
        self.held = Registers(operand.stored, self.lane.extent, vectors)

    def _is_aligned(self) -> bool:
        (buffer, address, _), lane = self.operand.access, self.lane
        var = self.operand.k if self.along_k else self.operand.side
        vector = Var("vector", var.extent).index * lane.extent + lane.index
        address = address.substitute({var: vector})
        form = memory.classify(buffer, address, lane, self.b.target)
        return form is Form.VECTOR and address.stride(lane) == 1 and var.extent % lane.extent == 0

    @contextmanager
    def _share(self, step: Index) -> Iterator[tuple[Index, Place, Access]]:
        """This thread's vectors of a slice: their slot, their place, and their spot in the ring."""
        b, span, lane = self.b, self.span, self.lane
        with b.loop("step", self.held.count, unrolled=True) as slot:
            vector = slot * b.kernel.block + b.thread
            y, x = ix.unflatten(vector * lane.extent + lane.index, self.shape)
            at, k = (y, x) if self.along_k else (x, y)
            exists = ix.require((), self.shape[0] - 1 - y)
            element = span.z, self.start + at, (span.first + step) * span.depth + k
            wanted = ix.require(exists, span.length - 1 - step)
            place = self.problem.operand_place(b, self.operand, lane, element, wanted)
            yield slot, place, Access(self.shared, self._spot(step, y, x), exists)

    def _spot(self, step: Index, y: Index, x: Index) -> Index:
        return (step % self.stages * self.shape[0] + y) * self.pitch + x

    def copy(self, step: Index) -> None:
        if self.direct:
            exists = ix.require((), self.span.length - 1 - step)
            with self.b.when(exists), self._share(step) as (_, place, spot):
                memory.copy(self.b, spot, place.writing(self.operand.access), self.lane)

    def load(self, step: Index) -> None:
        if not self.direct:
            with self._share(step) as (slot, place, _):
                self.b.set(self.held, self.problem.read(self.b, self.operand, place), slot)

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
