"""The main loop for tensor cores since sm_80: `mma.sync`, fed by a pipeline of slices."""

import itertools

from refuse import index as ix
from refuse.dtypes import I32, U32, DType, is_half
from refuse.index import Index
from refuse.kernel import tensor
from refuse.kernel.builder import Builder
from refuse.kernel.statements import Value
from refuse.sched.matmul.epilogue import Epilogue, WarpTile
from refuse.sched.matmul.problem import MatmulConfig, Operand, Tile
from refuse.sched.matmul.slices import Pipeline, Shape, SharedTile, Slices
from refuse.sched.matmul.sums import Sums, quads
from refuse.sched.reduction.accumulators import working_type

WARP_COLUMNS = 32


def mma_threads(tile: Tile) -> int:
    return 32 * (tile.rows // tile.warp_rows) * (tile.cols // WARP_COLUMNS)


def mma_shape(operand: Operand, side: int, depth: int, dtype: DType) -> Shape:
    return Shape(side, depth, dtype, operand.along_k or not is_half(dtype))  # only those transpose


def build_mma(config: MatmulConfig, epilogue: Epilogue) -> Builder:
    problem, tile, depth, stages = config.problem, config.tile, config.depth, config.stages
    b = problem.view.builder(config.blocks, mma_threads(tile), config.min_blocks_per_sm)
    corner = problem.locate(b, b.let("block", dtype=I32), tile.rows, tile.cols, config.split_k)
    warps = tile.rows // tile.warp_rows, tile.cols // WARP_COLUMNS
    down, across = ix.unflatten(b.thread // 32, warps)
    share = quads(b, down * tile.warp_rows, tile.warp_rows, start=across * WARP_COLUMNS)
    lefts, rights = (
        [Slices(b, x, mma_shape(x, side, depth, config.dtype), stages) for x in operands]
        for operands, side in ((problem.lefts, tile.rows), (problem.rights, tile.cols))
    )
    sum_type = working_type(problem.sum_type)
    sums = [Sums.of(b, share, sum_type, WARP_COLUMNS) for _ in problem.products]
    for each in sums:
        each.clear()

    pipeline = Pipeline(b, lefts + rights, lambda i: config.places(corner, i), config.steps, stages)
    with b.loop("slice", config.steps) as step:
        pipeline.advance(step)
        for own, (left, right) in zip(sums, itertools.product(lefts, rights), strict=True):
            multiply(own, left, right)
    WarpTile(epilogue, corner, sums).run_epilogue()
    return b


def multiply(sums: Sums, left: SharedTile | Sums, right: SharedTile) -> None:
    """Add the product of two slices. Fragments of 16-bit floats are a left operand as they are."""
    b, share, dtype = sums.b, sums.share, right.shape.dtype
    with b.loop("k", right.shape.depth * dtype.itemsize // 32, unrolled=True) as k:
        strips = {}
        for row in range(0, len(share.rows), 2):
            if isinstance(left, Sums):
                strips[row] = tuple(left.get(k * 2 + j, row + i) for j in (0, 1) for i in (0, 1))
            else:
                strips[row] = (_matrices(left, share.top + 8 * row, k, is_left=True),)
        starts = (share.start + n for n in range(0, 8 * sums.count, 16))
        pairs = [_matrices(right, start, k, is_left=False) for start in starts]
        columns = [b.pick(pair, half) for pair in pairs for half in ((0, 1), (2, 3))]
        for (row, a), (slot, x) in itertools.product(strips.items(), enumerate(columns)):
            b.emit(tensor.Mma(sums.registers, b.index(sums.place(slot, row), False), a, x, dtype))


def _matrices(tile: SharedTile, side: Index, step: Index, is_left: bool) -> Value:
    """Sixteen rows or columns from `side`, 32 bytes deep, ordered as `Mma` takes them."""
    b, along_k = tile.b, tile.shape.along_k
    *halves, row = ix.unflatten(b.thread % 32, (2, 2, 8))
    second_k, lower = halves if is_left else reversed(halves)
    side, k = side + lower * 8, (step * 2 + second_k) * (16 // tile.shape.dtype.itemsize)
    spot = tile.spot(side + row, k) if along_k else tile.spot(side, k + row)
    result = b.fresh(U32, 4)
    b.emit(tensor.LoadMatrices(result, spot.buffer, b.index(spot.address), not along_k))
    return result
