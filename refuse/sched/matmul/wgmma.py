"""The main loop for sm_90a: the copy engine (TMA) feeds whole warpgroups, which run `wgmma`.

One block stays on each SM and takes tile after tile. Its last warpgroup fetches operands, so the
next tile's first steps arrive during this tile's epilogue.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from refuse.dtypes import I32, U8, DType, is_half
from refuse.index import ZERO, Index, ceil_div
from refuse.kernel import tensor
from refuse.kernel.builder import Builder
from refuse.kernel.statements import Registers, Value
from refuse.kernel.target import H100
from refuse.kernel.tensor import ROW_BYTES, WARPGROUP, Box
from refuse.passes.matmul_operands import Axis
from refuse.sched.matmul.choose import choose_tile
from refuse.sched.matmul.epilogue import Strip
from refuse.sched.matmul.problem import Operand, Problem
from refuse.sched.matmul.stores import Exits
from refuse.sched.matmul.tma import axes_of, box_at, map_of
from refuse.sched.reduction.accumulators import working_type
from refuse.sched.view import Step

DRIVER_BYTES = 1024  # of an SM's shared memory, for each block
MAX_STAGES = 8


def _operand_axes(problem: Problem, operand: Operand) -> list[Axis] | None:
    if not operand.access.address.stride(operand.k):
        return None
    fast, slow = (operand.k, operand.side) if operand.along_k else (operand.side, operand.k)
    return axes_of(problem, operand.access, fast, slow, 64)


def obstacle(problem: Problem, dtype: DType) -> str | None:
    """Why this main loop cannot be used, if it cannot."""
    if problem.context.target.arch != "sm_90a":
        return f"{problem.context.target.arch} has no wgmma"
    if problem.context.target.max_shared_bytes < H100.shared_bytes:
        return f"the tiles of wgmma are made for {H100.shared_bytes:,} B of shared memory"
    for operand in problem.operands:
        name = operand.access.buffer.name
        if operand.stored != dtype:
            return f"{name} must be converted from {operand.stored} on its way"
        if not _operand_axes(problem, operand):
            return f"the copy engine needs rows of {name} to be contiguous and aligned to 16 B"
        if not (operand.along_k or is_half(dtype)):
            return f"wgmma transposes only 16-bit floats, and {name} does not run along k"
    if len({operand.along_k for operand in problem.bs}) > 1:
        return "the right operands lie in different orders"
    return None


def schedule(problem: Problem, dtype: DType) -> list[Step]:
    context = problem.context
    tile, splits = choose_tile(problem, dtype)
    slots = tile.blocks * context.target.processors
    depth, count = ROW_BYTES // dtype.itemsize, problem.tiles(tile.rows, tile.cols) * splits
    steps = ceil_div(problem.k.extent, depth * splits)
    # Only a whole warpgroup can hand its registers on. Two blocks have none to lend it.
    fetching, registers = (WARPGROUP, 232) if tile.blocks == 1 else (32, 96)
    b = context.builder(min(count, slots), tile.rows // 64 * WARPGROUP + fetching)
    b.kernel.resident = tile.blocks
    fragments = tile.cols // 8
    sums = Registers(working_type(problem.sum_type), 4, fragments * len(problem.bs))

    stage_bytes = (tile.rows + tile.cols * len(problem.bs)) * ROW_BYTES + 16  # with two barriers
    room = (H100.shared_bytes + DRIVER_BYTES) // tile.blocks - DRIVER_BYTES
    exits = Exits(b, problem, tile, room - (4 if steps > 4 else 3) * stage_bytes)
    most = min((room - b.kernel.shared_bytes) // stage_bytes, MAX_STAGES)
    stages, reason = most, f"each takes {stage_bytes:,} B of shared memory"
    if steps < most:
        stages, reason = max(2, steps), "loads that run further ahead than a tile delay its stores"
    elif splits > 1 and most > 4 and any(operand.lines > 1 for operand in problem.operands):
        stages, reason = 4, "where deep rows straddle sectors, a longer ring is slower"
    stages = context.decide("stages", stages, reason, range(2, most + 1))
    ring = b.shared("ring", U8, stages * stage_bytes, alignment=1024)

    with b.scope(branch=True) as body:
        counter = b.fresh(I32)
        b.thread = b.bind("thread", 2 * tile.rows, b.index(b.thread))
        corner = problem.locate(b, counter, tile.rows, tile.cols, splits)
        k = corner.split * (steps * depth)
        left = _boxes(b, problem, problem.a, (corner.z, corner.m, k), tile.rows)
        rights = [_boxes(b, problem, x, (corner.z, corner.n, k), tile.cols) for x in problem.bs]
        corner = corner._replace(m=corner.m + b.thread // 32 * 16)
        strip = Strip(b, problem, corner, fragments)
        strip.prefetch()
        layouts, length = (problem.a.along_k, problem.bs[0].along_k), b.index(ZERO + steps)
        b.emit(tensor.Multiply(sums, left, sum(rights, ()), layouts, length, ring, stages))
        strip.load_ahead(registers)  # while the last step is being multiplied
        b.emit(tensor.AwaitProduct())

        def fragment_of_each(fragment: Index) -> list[Value]:
            return [b.get(sums, fragment + j * fragments) for j in range(len(problem.bs))]

        with b.loop("slab", tile.cols // 64, unrolled=True) as slab:
            exits.wait()
            strip.deliver(fragment_of_each, slab * 8, 8, partial(exits.sinks, slab))
            exits.send(slab, corner)
    end, stride = b.index(problem.count(b, count)), b.const(slots, I32, size=True)
    b.emit(tensor.ForTiles(counter, end, stride, body))
    return problem.steps(b, "matmul (wgmma)")


def _boxes(
    b: Builder, problem: Problem, operand: Operand, first: Sequence[Index], side: int
) -> tuple[Box, ...]:
    axes, (z, start, k) = _operand_axes(problem, operand), first
    assert axes is not None
    one_run = operand.along_k and operand.access.address.stride(operand.side)
    rows = side if one_run else 64
    tensor_map = map_of(b, operand.access, axes, rows, write=False)
    at = ({problem.z: z, operand.side: start + n, operand.k: k} for n in range(0, side, rows))
    return tuple(box_at(b, tensor_map, axes, each) for each in at)
