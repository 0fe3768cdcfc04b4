"""The main loop for tensor cores since sm_80: `mma.sync`, fed from a ring of slices.

It takes any view. An aligned operand reaches shared memory by asynchronous copies, several slices
ahead. Any other passes through registers, one slice ahead, where it is shifted or converted.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from refuse import index as ix
from refuse.dtypes import U32, DType, is_half
from refuse.index import ZERO, Index, Var
from refuse.kernel import statements as st
from refuse.kernel import tensor
from refuse.kernel.statements import Registers, Value
from refuse.sched import memory
from refuse.sched.accumulators import working_type
from refuse.sched.builder import Builder, lane_variable
from refuse.sched.context import Step
from refuse.sched.evaluate import Place
from refuse.sched.layout import ceil_div
from refuse.sched.matmul.epilogue import Strip
from refuse.sched.matmul.problem import Operand, Problem
from refuse.sched.memory import Access, Form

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


LARGE, PAIRED, SMALL, SKINNY = (
    Tile(2, 4, 4, 64),
    Tile(4, 2, 2, 64),
    Tile(2, 2, 2, 128),
    Tile(1, 4, 1, 128),
)


def choose_tile(problem: Problem) -> Tile:
    context, rows = problem.context, problem.m.extent
    large = LARGE if len(problem.bs) == 1 else PAIRED
    count = math.prod(problem.tiles(large.rows, large.cols))
    if rows <= 32:
        tile, reason = SKINNY, f"with {rows} rows, the time goes to reading the right operand"
    elif rows > 64 and (2 * count >= context.target.processors or problem.k.extent >= 8192):
        tile, reason = large, "the largest tile loads least per product"
    else:
        tile, reason = SMALL, f"{count} tiles of {large} would leave most of the GPU idle"
    options = {str(option): option for option in (large, SMALL, SKINNY)}
    return options[context.decide("tile", str(tile), reason, list(options))]


def schedule(problem: Problem, dtype: DType) -> list[Step]:
    context, target, tile = problem.context, problem.context.target, choose_tile(problem)
    depth, tiles = tile.depth_bytes // dtype.itemsize, problem.tiles(tile.rows, tile.cols)
    resident = 512 // tile.threads
    splits = problem.split_depth(math.prod(tiles), depth, resident * target.processors)
    steps = ceil_div(problem.k.extent, depth * splits)
    stage_bytes = (tile.rows + tile.cols * len(problem.bs)) * (tile.depth_bytes + 16)
    stages = min(4, max(2, target.shared_bytes // resident // stage_bytes), steps + 1)
    stages = context.decide(
        "stages",
        stages,
        f"each takes {stage_bytes:,} B, and {resident} blocks should share an SM",
        [2, 3, 4],
    )

    b = context.builder(math.prod(tiles) * splits, tile.threads)
    b.kernel.resident = resident
    split, z, down, right = ix.unflatten(b.block, (splits, *tiles))
    warp_down, warp_across = ix.unflatten(b.thread // 32, (tile.warps_down, tile.warps_across))
    span = _Span(z, split * steps, steps, depth, stages)
    left = _Ring(b, problem, problem.a, dtype, span, down * tile.rows, tile.rows)
    rights = [
        _Ring(b, problem, operand, dtype, span, right * tile.cols, tile.cols)
        for operand in problem.bs
    ]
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
            rows = [
                left.matrices(step, k, (warp_down * tile.strips + s) * 16)
                for s in range(tile.strips)
            ]
            for ring, registers in zip(rights, sums, strict=True):
                cols = [ring.matrices(step, k, warp_across * WARP_COLUMNS + n) for n in (0, 16)]
                _multiply(
                    b,
                    registers,
                    rows,
                    [b.pick(x, (half, half + 2)) for x in cols for half in (0, 1)],
                    dtype,
                )

    with b.loop("strip", tile.strips, unrolled=True) as s:
        m, n = (
            down * tile.rows + (warp_down * tile.strips + s) * 16,
            right * tile.cols + warp_across * WARP_COLUMNS,
        )
        strip = Strip(b, problem, z, m, n, fragments)
        strip.deliver(lambda fragment: [b.get(r, s * fragments + fragment) for r in sums], split)
    return problem.steps(b, "matmul (mma)")


def _multiply(
    b: Builder, sums: Registers, rows: list[Value], cols: list[Value], dtype: DType
) -> None:
    for slot, (a, x) in enumerate(itertools.product(rows, cols)):
        total = b.fresh(sums.dtype, 4)
        b.emit(tensor.Mma(total, a, x, b.get(sums, ZERO + slot), dtype))
        b.set(sums, total, ZERO + slot)


class _Span(NamedTuple):
    """The slices that a block multiplies: `count` from the `first`, each `depth` deep."""

    z: Index
    first: Index
    count: int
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
        self.held = Registers(
            operand.stored,
            self.lane.extent,
            ceil_div(side * span.depth, b.kernel.block * self.lane.extent),
        )

    def _is_aligned(self) -> bool:
        operand, lanes = self.operand, self.lane.extent
        var = operand.k if self.along_k else operand.side
        address = operand.access.address.substitute(
            {var: Var("vector", var.extent).index * lanes + self.lane.index}
        )
        form = memory.classify(operand.access.buffer, address, self.lane, self.b.target)
        return form is Form.VECTOR and address.stride(self.lane) == 1 and var.extent % lanes == 0

    @contextmanager
    def _share(self, step: Index) -> Iterator[tuple[Index, Place, Access]]:
        """This thread's vectors of a slice: their slot, their place, and their spot in the ring."""
        b, span = self.b, self.span
        with b.loop("step", self.held.count, unrolled=True) as slot:
            y, x = ix.unflatten(
                (slot * b.kernel.block + b.thread) * self.lane.extent + self.lane.index, self.shape
            )
            at, k = (y, x) if self.along_k else (x, y)
            exists = ix.require((), self.shape[0] - 1 - y)
            place = self.problem.operand_place(
                self.operand,
                self.lane,
                span.z,
                self.start + at,
                (span.first + step) * span.depth + k,
                ix.require(exists, span.count - 1 - step),
            )
            yield slot, place, Access(self.shared, self._spot(step, y, x), exists)

    def _spot(self, step: Index, y: Index, x: Index) -> Index:
        return (step % self.stages * self.shape[0] + y) * self.pitch + x

    def copy(self, step: Index) -> None:
        if self.direct:
            with (
                self.b.when(ix.require((), self.span.count - 1 - step)),
                self._share(step) as (_, place, spot),
            ):
                memory.copy(self.b, spot, place.writing(self.operand.access), self.lane)

    def load(self, step: Index) -> None:
        if not self.direct:
            with self._share(step) as (slot, place, _):
                self.b.set(self.held, self.problem.read(self.b, self.operand, place), slot)

    def publish(self, step: Index) -> None:
        if not self.direct:
            with self._share(step) as (slot, _, spot):
                memory.store(
                    self.b,
                    spot,
                    self.b.cast(self.b.get(self.held, slot), self.shared.dtype),
                    self.lane,
                )

    def matrices(self, step: Index, k: Index, at: Index) -> Value:
        """Sixteen rows or columns from `at`, 32 bytes deep, in the order in which `Mma` takes `a`."""
        b, per_row = self.b, self.lane.extent
        second_k, lower, row = ix.unflatten(b.thread % 32, (2, 2, 8))
        at, k = at + lower * 8, (k * 2 + second_k) * per_row
        spot = self._spot(step, at + row, k) if self.along_k else self._spot(step, k + row, at)
        result = b.fresh(U32, 4)
        b.emit(tensor.LoadMatrices(result, self.shared, b.index(spot), not self.along_k))
        return result
