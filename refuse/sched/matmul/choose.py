"""Choosing a tile for `wgmma`, and how many blocks share it, from a model of their time."""

from __future__ import annotations

from typing import NamedTuple

from refuse import ir
from refuse.dtypes import DType
from refuse.index import ceil_div
from refuse.kernel.target import H100
from refuse.kernel.tensor import ROW_BYTES
from refuse.sched.matmul.problem import MANY_ROWS, Problem

# Costs, in cycles of one SM.
PRODUCTS_PER_CYCLE = 2048  # of 16-bit floats
INSTRUCTIONS_PER_CYCLE = 128
LOADED_PER_CYCLE = 56  # bytes, from the L2 cache
FETCHED_PER_CYCLE = 14  # bytes, from memory, when all SMs ask
MOST_FETCHED = 20  # when few do
SENT_PER_CYCLE = 48  # bytes of results, by the copy engine
STORED_PER_CYCLE = 12  # bytes of partial sums, a sector at a time
TILE_CYCLES = 700  # to drain the tensor cores and fill them again
LAUNCH_CYCLES = 5000
FUNCTIONS = {"exp", "log", "tanh", "erf", "erfc", "sin", "cos", "power"}
FUNCTION_INSTRUCTIONS = 12
SHARED_PACE = 0.9  # of two blocks on an SM, whose rings are short


class Tile(NamedTuple):
    """With two `blocks` on an SM, one multiplies while the other runs its epilogue."""

    rows: int
    cols: int  # of each product
    blocks: int = 1

    def __str__(self) -> str:
        return f"{self.rows}x{self.cols}" + " twice" * (self.blocks - 1)


def choose_tile(problem: Problem, dtype: DType) -> tuple[Tile, int]:
    sms, m = problem.context.target.processors, problem.usual_rows
    steps = ceil_div(problem.k.extent * dtype.itemsize, ROW_BYTES)
    widths = [n for n in (256, 192, 128, 64) if n * len(problem.bs) <= 256]
    tiles = [Tile(rows, cols) for rows in (128, 64) for cols in widths]
    if len(problem.epilogue.stores) == 1:  # half an SM has no room to stage a second result
        tiles.append(Tile(128, 128 // len(problem.bs), 2))
    work = _instructions(problem)

    def estimate(tile: Tile, splits: int) -> float:
        return _cycles(problem, m, steps, work, tile, splits)

    def best_splits(tile: Tile) -> int:
        filling = (max(1, waves * sms // problem.tiles(*tile[:2], m)) for waves in (1, 2, 3))
        options = sorted({1, *(ceil_div(steps, ceil_div(steps, n)) for n in filling)})
        return min(options, key=lambda splits: estimate(tile, splits))

    splits = {tile: best_splits(tile) for tile in tiles}
    candidates = [tile for tile in tiles if tile.rows < 2 * max(m, 64)]
    candidates = [tile for tile in candidates if tile.blocks == 1 or work >= FUNCTION_INSTRUCTIONS]
    if problem.varies and m == MANY_ROWS:  # two kernels then serve all, each where it is better
        candidates, m = [Tile(128, widths[0]), Tile(128, widths[0] // 2)], problem.m.extent
    cycles = {tile: estimate(tile, splits[tile]) for tile in tiles}
    best, second, *_ = sorted(candidates, key=cycles.__getitem__)
    reason = f"it should take {cycles[best]:,.0f} cycles, and {second} {cycles[second]:,.0f}"
    options = {str(tile): tile for tile in (best, second, *sorted(tiles, key=cycles.__getitem__))}
    limit = "a tile has 64 or 128 rows, and its products up to 256 columns in all"
    tile = options[problem.context.decide("tile", str(best), reason, options, limit)]
    reason = f"there are {problem.tiles(*tile[:2]):,} tiles for {sms} SMs"
    return tile, problem.split(splits[tile], steps, reason)


def _instructions(problem: Problem) -> int:
    """About how many the epilogue takes for each element."""
    nodes = {node for stage in problem.original.stages for node in stage.inlined}
    ops = [node.op for node in nodes if isinstance(node, ir.Pointwise) and node.op != "cast"]
    return sum(FUNCTION_INSTRUCTIONS if op in FUNCTIONS else 1 for op in ops)


def _cycles(problem: Problem, m: int, steps: int, work: int, tile: Tile, splits: int) -> float:
    sms, width = problem.context.target.processors, tile.cols * len(problem.bs)
    count = problem.tiles(*tile[:2], m) * splits
    multiplying = tile.rows * width * 64 / PRODUCTS_PER_CYCLE
    lines = tile.rows * problem.a.lines + tile.cols * sum(each.lines for each in problem.bs)
    loading = lines * ROW_BYTES / LOADED_PER_CYCLE
    # Memory serves an SM more slowly, which matters for whatever only one tile reads.
    rows, cols = min(tile.rows, m), min(tile.cols, problem.n.extent)
    fresh = cols * len(problem.bs) * (rows == m) + rows * (cols == problem.n.extent)
    fetching = fresh * ROW_BYTES / min(MOST_FETCHED, FETCHED_PER_CYCLE * sms / min(sms, count))
    loop = ceil_div(steps, splits) * max(multiplying, loading, fetching)
    waves, elements = ceil_div(count, sms), rows * tile.cols
    if splits > 1:
        partial = 4 * elements * len(problem.bs)
        finishing = LAUNCH_CYCLES * sms / H100.processors + partial * count / (sms * 8)
        operands = problem.z.extent * (m + problem.n.extent * len(problem.bs)) * steps * ROW_BYTES
        loops = max(waves * loop * tile.blocks, operands / (sms * FETCHED_PER_CYCLE))
        return loops + waves * (partial / STORED_PER_CYCLE + TILE_CYCLES) + finishing
    epilogue = elements * (2 / SENT_PER_CYCLE + work / INSTRUCTIONS_PER_CYCLE) + TILE_CYCLES
    if tile.blocks == 1:
        return waves * (loop + epilogue)
    return waves * max(loop, epilogue) / SHARED_PACE + min(loop, epilogue)
