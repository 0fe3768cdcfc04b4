"""Choosing a tile for `wgmma`, and how many blocks share it, from a model of their time."""

from __future__ import annotations

from typing import NamedTuple

from refuse.dtypes import DType
from refuse.index import ceil_div
from refuse.kernel.target import H100
from refuse.kernel.tensor import ROW_BYTES
from refuse.sched.matmul.problem import MANY_ROWS, Problem

# Costs, in cycles of one SM.
PRODUCTS_PER_CYCLE = 2048  # of 16-bit floats
LOADED_PER_CYCLE = 56  # bytes, from the L2 cache
STORED_PER_CYCLE = 48
TILE_CYCLES = 700  # to drain the tensor cores and fill them again
LAUNCH_CYCLES = 5000


class Tile(NamedTuple):
    rows: int
    cols: int  # of each product

    def __str__(self) -> str:
        return f"{self.rows}x{self.cols}"


def choose_tile(problem: Problem, dtype: DType) -> tuple[Tile, int]:
    sms, m = problem.context.target.processors, problem.usual_rows
    steps = ceil_div(problem.k.extent * dtype.itemsize, ROW_BYTES)
    widths = [n for n in (256, 192, 128, 64) if n * len(problem.bs) <= 256]
    tiles = [Tile(rows, cols) for rows in (128, 64) for cols in widths]

    def best_splits(tile: Tile) -> int:
        filling = (max(1, waves * sms // problem.tiles(*tile, m)) for waves in (1, 2, 3))
        options = sorted({1, *(ceil_div(steps, ceil_div(steps, n)) for n in filling)})
        return min(options, key=lambda splits: _cycles(problem, m, steps, tile, splits))

    splits = {tile: best_splits(tile) for tile in tiles}
    candidates = tiles
    if problem.varies and m == MANY_ROWS:  # two kernels then serve all, each where it is better
        candidates, m = [Tile(128, widths[0]), Tile(128, widths[0] // 2)], problem.m.extent
    cycles = {tile: _cycles(problem, m, steps, tile, splits[tile]) for tile in tiles}
    best, second, *_ = sorted(candidates, key=cycles.__getitem__)
    reason = f"it should take {cycles[best]:,.0f} cycles, and {second} {cycles[second]:,.0f}"
    options = {str(tile): tile for tile in sorted(tiles, key=cycles.__getitem__)}
    limit = "a tile has 64 or 128 rows, and its products up to 256 columns in all"
    tile = options[problem.context.decide("tile", str(best), reason, options, limit)]
    reason = f"there are {problem.tiles(*tile):,} tiles for {sms} SMs"
    return tile, problem.split(splits[tile], steps, reason)


def _cycles(problem: Problem, m: int, steps: int, tile: Tile, splits: int) -> float:
    sms, width = problem.context.target.processors, tile.cols * len(problem.bs)
    count = problem.tiles(*tile, m) * splits
    multiplying = tile.rows * width * 64 / PRODUCTS_PER_CYCLE
    loading = (tile.rows + width) * ROW_BYTES / LOADED_PER_CYCLE
    # Memory serves an SM more slowly, which matters for whatever only one tile reads.
    fresh = width * (m <= tile.rows) + tile.rows * (problem.n.extent <= tile.cols)
    fetching = fresh * ROW_BYTES / min(32, 16 * sms / min(sms, count))
    stored = min(tile.rows, m) * width * (2 if splits == 1 else 4)
    each = ceil_div(steps, splits) * max(multiplying, loading, fetching)
    total = ceil_div(count, sms) * (each + stored / STORED_PER_CYCLE + TILE_CYCLES)
    if splits == 1:
        return total
    return total + LAUNCH_CYCLES * sms / H100.processors + stored * count / (sms * 16)
