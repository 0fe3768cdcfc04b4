"""The main loop for sm_90a: TMA feeds whole warpgroups, which run `wgmma`.

The kernel is persistent: one block stays on each SM and takes tile after tile. It uses warp
specialisation: its last warpgroup only fetches operands, so the next tile's first steps arrive
during this tile's epilogue.
"""

from collections.abc import Sequence
from functools import partial

from refuse import sizes as sz
from refuse.dtypes import I32, U8
from refuse.index import Index
from refuse.kernel import tensor
from refuse.kernel.builder import Builder
from refuse.kernel.statements import Registers, Value
from refuse.kernel.tensor import ROW_BYTES, WARPGROUP, Box
from refuse.sched.matmul.epilogue import Epilogue, WarpTile
from refuse.sched.matmul.problem import MatmulConfig, Operand, Problem, Tile
from refuse.sched.matmul.stores import EpilogueStores
from refuse.sched.matmul.tma import box_at, map_of, operand_axes
from refuse.sched.reduction.accumulators import working_type


def stage_bytes(problem: Problem, tile: Tile) -> int:
    return (tile.rows + tile.cols * len(problem.bs)) * ROW_BYTES + 16  # with two barriers


def build_wgmma(config: MatmulConfig, epilogue: Epilogue) -> Builder:
    problem, tile, splits, stages = config.problem, config.tile, config.split_k, config.stages
    depth, steps, count = config.depth, config.steps, config.blocks
    slots = tile.blocks * problem.view.target.processors
    # Only a whole warpgroup can hand its registers on. Two blocks have none to lend it.
    fetching, registers = (WARPGROUP, 232) if tile.blocks == 1 else (32, 96)
    threads = tile.rows // 64 * WARPGROUP + fetching
    grid = min(sz.most(count), slots)  # a block that gets no tile just leaves
    b = problem.view.builder(grid, threads, config.min_blocks_per_sm)
    fragments = tile.cols // 8
    sums = Registers(working_type(problem.sum_type), 4, fragments * len(problem.bs))
    stores = EpilogueStores(b, config)
    ring = b.shared("ring", U8, stages * stage_bytes(problem, tile), alignment=1024)

    with b.scope(branch=True) as body:
        counter = b.fresh(I32)
        b.thread = b.bind("thread", 2 * tile.rows, b.index(b.thread))
        corner = problem.locate(b, counter, tile.rows, tile.cols, splits)
        k = corner.split * (steps * depth)
        left = _boxes(b, problem, problem.a, (corner.z, corner.m, k), tile.rows)
        rights = [_boxes(b, problem, x, (corner.z, corner.n, k), tile.cols) for x in problem.bs]
        corner = corner._replace(m=corner.m + b.thread // 32 * 16)
        warp_tile = WarpTile(b, epilogue, corner, fragments)
        warp_tile.prefetch()
        layouts, length = (problem.a.along_k, problem.bs[0].along_k), b.const(steps, I32, size=True)
        b.emit(tensor.Multiply(sums, left, sum(rights, ()), layouts, length, ring, stages))
        warp_tile.load_ahead(registers)  # while the last step is being multiplied
        b.emit(tensor.AwaitProduct())

        def fragment_of_each(fragment: Index) -> list[Value]:
            return [b.get(sums, fragment + j * fragments) for j in range(len(problem.bs))]

        with b.loop("slab", tile.cols // 64, unrolled=True) as slab:
            stores.wait()
            warp_tile.run_epilogue(fragment_of_each, slab * 8, 8, partial(stores.sinks, slab))
            stores.send(slab, corner)
    end, stride = b.const(count, I32, size=True), b.const(slots, I32, size=True)
    b.emit(tensor.ForTiles(counter, end, stride, body))
    return b


def _boxes(
    b: Builder, problem: Problem, operand: Operand, first: Sequence[Index], side: int
) -> tuple[Box, ...]:
    axes, (z, start, k) = operand_axes(problem, operand), first
    assert axes is not None
    one_run = operand.along_k and operand.access.address.stride(operand.side)
    rows = side if one_run else 64
    tensor_map = map_of(b, operand.access, axes, rows, write=False)
    at = ({problem.z: z, operand.side: start + n, operand.k: k} for n in range(0, side, rows))
    return tuple(box_at(b, tensor_map, axes, each) for each in at)
