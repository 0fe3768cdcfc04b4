"""The portable main loop: any dtype and any view, in full precision, on the ordinary multipliers.

A block of 16 x 16 threads makes a square tile. Slices of both operands, a few k deep, pass through
shared memory, and each thread sums squares of 4 x 4 outputs in registers. The next slice is
loaded while this one is multiplied.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from refuse import index as ix
from refuse.dtypes import I32, is_float
from refuse.index import ZERO, Index, ceil_div
from refuse.kernel import statements as st
from refuse.kernel.builder import Builder, lane_variable
from refuse.kernel.statements import Registers, Value
from refuse.sched.common import memory
from refuse.sched.common.evaluate import Evaluator
from refuse.sched.common.memory import Access
from refuse.sched.matmul.problem import Operand, Problem
from refuse.sched.reduction.accumulators import working_type
from refuse.sched.view import Step

THREADS, SQUARE, DEPTH = 256, 4, 16
PATCH = 16 * SQUARE  # the side of what the block covers with one square per thread
LANE = lane_variable(SQUARE)


def choose_side(problem: Problem) -> int:
    context, processors = problem.context, problem.context.target.processors
    if working_type(problem.sum_type).itemsize > 4 or len(problem.bs) > 1:
        return context.decide("tile", PATCH, "the sums take twice the registers")
    large = problem.tiles(2 * PATCH, 2 * PATCH, problem.usual_rows)
    wide = 4 * large >= 3 * processors and min(problem.usual_rows, problem.n.extent) > PATCH
    verdict = "load least, and make" if wide else "would be partly idle, or too few:"
    reason = f"tiles of {2 * PATCH} {verdict} {large:,} blocks for {processors} SMs"
    return context.decide("tile", PATCH * (1 + wide), reason, [PATCH, 2 * PATCH])


def schedule(problem: Problem) -> list[Step]:
    context, side = problem.context, choose_side(problem)
    dtype, patches = working_type(problem.sum_type), side // PATCH
    splits = problem.split_depth(side, side, DEPTH, 2 * context.target.processors)
    steps = ceil_div(problem.k.extent, DEPTH * splits)

    b = context.builder(problem.tiles(side, side) * splits, THREADS)
    context.cap_registers(b, 128)
    split, z, top, start = problem.locate(b, b.let("block", dtype=I32), side, side, splits)
    # A warp is 4 x 8 threads, so that its reads of either slice take one turn of shared memory.
    warp_y, warp_x, y, x = ix.unflatten(b.thread, (4, 2, 4, 8))
    y, x = (warp_y * 4 + y) * SQUARE, (warp_x * 8 + x) * SQUARE
    left = _Slices(b, problem, problem.a, z, top, side)
    rights = [_Slices(b, problem, operand, z, start, side) for operand in problem.bs]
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
        with b.loop("k", DEPTH, unrolled=True) as k:
            rows = [left.read(step, k, patch * PATCH + y) for patch in range(patches)]
            for slices, registers in zip(rights, sums, strict=True):
                cols = [slices.read(step, k, patch * PATCH + x) for patch in range(patches)]
                _outer_product(b, registers, rows, cols)

    with b.loop("step", sums[0].count, unrolled=True) as slot:
        patch_y, row, patch_x = ix.unflatten(slot, (patches, SQUARE, patches))
        m, n = top + patch_y * PATCH + y + row, start + patch_x * PATCH + x + LANE.index
        evaluator = Evaluator(b, context, problem.frame, problem.place(b, LANE, z=z, m=m, n=n))
        problem.deliver(evaluator, [b.cast(b.get(r, slot), problem.sum_type) for r in sums], split)
    return problem.steps(b, "matmul (fma)")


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
    """An operand's way into shared memory, where it lies as [two buffers][k][side]."""

    def __init__(
        self, b: Builder, problem: Problem, operand: Operand, z: Index, start: Index, side: int
    ) -> None:
        self.b, self.problem, self.operand = b, problem, operand
        self.z, self.start, self.side = z, start, side
        dtype = working_type(problem.sum_type)
        self.pitch = side + SQUARE  # the padding spreads a transposing store over the banks
        self.shared = b.shared("slice", dtype, 2 * DEPTH * self.pitch)
        self.held = Registers(dtype, SQUARE, side * DEPTH // (THREADS * SQUARE))

    @contextmanager
    def _share(self) -> Iterator[tuple[Index, Index, Index]]:
        """This thread's vectors of a slice: their slot, their k and their place along the side."""
        with self.b.loop("step", self.held.count, unrolled=True) as slot:
            element = (slot * THREADS + self.b.thread) * SQUARE + LANE.index
            if self.operand.along_k:
                at, k = ix.unflatten(element, (self.side, DEPTH))
            else:
                k, at = ix.unflatten(element, (DEPTH, self.side))
            yield slot, k, at

    def load(self, step: Index) -> None:
        b, problem, operand = self.b, self.problem, self.operand
        with self._share() as (slot, k, at):
            element = self.z, self.start + at, step * DEPTH + k
            value = problem.read(b, operand, problem.operand_place(b, operand, LANE, element))
            b.set(self.held, b.cast(value, self.held.dtype), slot)

    def publish(self, step: Index) -> None:
        with self._share() as (slot, k, at):
            memory.store(self.b, self._spot(step, k, at), self.b.get(self.held, slot), LANE)

    def read(self, step: Index, k: Index, at: Index) -> Value:
        return memory.load(self.b, self._spot(step, k, at + LANE.index), LANE)

    def _spot(self, step: Index, k: Index, at: Index) -> Access:
        return Access(self.shared, (step % 2 * DEPTH + k) * self.pitch + at)
