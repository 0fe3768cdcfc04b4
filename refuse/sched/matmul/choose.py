"""Choosing a matmul's main loop, its tile, its split-K and the stages of its pipeline."""

import math
from collections.abc import Sequence
from dataclasses import replace

from refuse import sizes as sz
from refuse.dtypes import DType, is_half
from refuse.index import ceil_div
from refuse.kernel.target import KB, Target
from refuse.kernel.tensor import ROW_BYTES
from refuse.passes.matmul_operands import DEEP, tensor_type
from refuse.sched.buckets import at_least, at_most, guard_alignment
from refuse.sched.common.choose import decide_occupancy, even_parts
from refuse.sched.decisions import Chooser, Config
from refuse.sched.matmul.fma import SLICES, SQUARE, THREADS, slice_bytes
from refuse.sched.matmul.mma import mma_threads
from refuse.sched.matmul.problem import Extents, MatmulConfig, Operand, Problem, Tile
from refuse.sched.matmul.stores import slab_bytes, staged_stores
from refuse.sched.matmul.tilings import Tilings
from refuse.sched.matmul.tma import operand_axes
from refuse.sched.matmul.wgmma import stage_bytes
from refuse.sched.reduction.accumulators import working_type
from refuse.sched.reduction.final import choose_final
from refuse.sched.view import SegmentView

# For sizes that vary: the largest of each bucket, and its hint. The last bucket has no end.
ROWS = {128: 64, 1024: 512, 0: 4096}
COLUMNS = {128: 128, 1024: 512, 0: 4096}
DEPTHS = {256: 256, 2048: 1024, 0: 4096}
BATCHES = (1, 8, 64)
FEW_ROWS = 128

LARGE, PAIRED = Tile(128, 128, 64, warp_rows=64), Tile(128, 64, 64, warp_rows=32)  # of `mma`
SMALL, SKINNY = Tile(64, 64, 128, warp_rows=32), Tile(16, 128, 128, warp_rows=16)
COMPUTING = [replace(SKINNY, rows=rows, warp_rows=min(rows, 32)) for rows in (16, 32, 64)]
# Rows and columns, for `fma`. Of those with so many rows, the first is the usual one.
FMA_TILES = [(128, 128), (64, 64), (16, 256), (256, 16), (32, 256), (32, 128), (256, 32)]
FMA_TILES += [(128, 256), (128, 64), (128, 32), (64, 128)]
TEAM_TILES = [(16, 16), (32, 32)]
MOST_DEPTH = 128  # of a slice that teams share

WGMMA_SHARED_BYTES = 227 * KB  # that its tiles are made for
MAX_STAGES = 8


def choose_matmul(view: SegmentView, chooser: Chooser) -> Config:
    """The fastest main loop that the operands and the device allow."""
    (space,), target = view.spaces, view.target
    if target.has.library_matmul:
        chooser.decide("main loop", "BLAS", "on the CPU, NumPy's own is the fastest at hand")
        return Config(decisions=chooser.take())
    problem = Problem(view)
    stored = [operand.stored for operand in problem.operands]
    accesses = [*(operand.access for operand in problem.operands), *problem.pattern.stores]
    guard_alignment(accesses, target.vector_bytes // min(x.itemsize for x in stored))
    hint = _hint(problem)
    dtype = tensor_type(problem.products[0].dtype, stored, view.staged.graph.tf32)
    if dtype is None:
        names = " by ".join(dict.fromkeys(map(str, stored)))
        loops, reason = ["fma"], f"tensor cores cannot multiply {names} in full precision"
    elif not target.has.mma:
        loops, reason = ["fma"], f"{target.arch} lacks the tensor cores that we use"
    elif obstacle := _obstacle(problem, dtype):
        loops, reason = ["mma", "fma"], obstacle
    else:
        loops, reason = ["wgmma", "mma", "fma"], "TMA can address every operand"
    loop = chooser.decide("main loop", loops[0], reason, loops)
    if loop == "fma" or dtype is None:
        config = _choose_fma(chooser, problem, hint)
    else:
        config = (_choose_wgmma if loop == "wgmma" else _choose_mma)(chooser, problem, hint, dtype)
    config = replace(config, decisions=chooser.take())
    if config.parts == 1:
        return config
    at = space.row.index * space.col.extent + space.col.index
    return replace(config, final=choose_final(target, chooser, space, at, config.parts))


def _hint(problem: Problem) -> Extents:
    """The numbers for which to decide. Once tiles fill the device, more of them change little."""
    z, m, n, k = problem.extents
    has_few_rows = sz.varies(m) and m <= FEW_ROWS
    if _may_grow(problem):
        large = Extents(*map(sz.estimate, problem.extents))
        return large._replace(m=ROWS[FEW_ROWS]) if has_few_rows else large
    sizes = ((m, ROWS), (n, COLUMNS), (k, DEPTHS))
    hints = (table[at_most(x, list(table))] if sz.varies(x) else x for x, table in sizes)
    return Extents(at_least(z, BATCHES), *hints)


def _may_grow(problem: Problem) -> bool:
    """Whether the number of the largest tiles varies, and at least nearly fills the device."""
    tiles = problem.extents.tiles(128, 256)
    return sz.varies(tiles) and tiles >= problem.view.target.processors * 3 // 4


def _obstacle(problem: Problem, dtype: DType) -> str | None:
    if len({operand.along_k for operand in problem.rights}) > 1:
        return "the right operands lie in different orders"
    return why_not_wgmma(problem.view.target, problem.operands, dtype)


def why_not_wgmma(target: Target, operands: Sequence[Operand], dtype: DType) -> str | None:
    if not target.has.wgmma:
        return f"{target.arch} has no wgmma"
    if target.max_shared_bytes < WGMMA_SHARED_BYTES:
        return f"the tiles of wgmma are made for {WGMMA_SHARED_BYTES:,} B of shared memory"
    for operand in operands:
        name = operand.access.buffer.name
        if operand.formula:
            return f"an operand is computed from {name} on its way"
        if operand.stored != dtype:
            return f"{name} must be converted from {operand.stored} on its way"
        if not operand_axes(operand):
            return f"TMA needs rows of {name} to be contiguous and aligned to 16 B"
        if not (operand.along_k or is_half(dtype)):
            return f"wgmma transposes only 16-bit floats, and {name} does not run along k"
    return None


def _choose_fma(chooser: Chooser, problem: Problem, hint: Extents) -> MatmulConfig:
    target, dtype = problem.view.target, working_type(problem.sum_type)
    rows, cols = _fma_tile(chooser, problem, hint, dtype)

    def fits(depth: int, stages: int) -> bool:
        sides = [rows] * len(problem.lefts) + [cols] * len(problem.rights)
        return stages * sum(slice_bytes(x, depth, dtype) for x in sides) <= target.max_shared_bytes

    teams = max(1, THREADS * SQUARE**2 // (rows * cols))
    slices = [(k * teams, n) for k, n in SLICES if k * teams <= MOST_DEPTH]
    options = {f"{n} of depth {k}": (k, n) for k, n in slices if fits(k, n) or k == slices[-1][0]}
    are_copied = target.has.async_copy and not any(x.formula for x in problem.operands)
    is_long = min(hint.k, hint.k * hint.tiles(rows, cols) // target.processors) >= 2048
    deepest = 32 if are_copied and is_long and dtype.itemsize == 4 else 16
    best = next(name for name, (k, _) in options.items() if k <= deepest * teams)
    reason = f"deep ones wait less often, but start late; a block has {target.max_shared_bytes:,} B"
    depth, stages = options[chooser.decide("slices", best, reason, options)]
    tile = Tile(rows, cols, depth * dtype.itemsize)
    blocks = 1 if rows * cols > 128 * 128 else 2
    split_k = _split_to_fill(chooser, problem, hint, tile, depth, blocks * target.processors)
    min_blocks = decide_occupancy(chooser, target, THREADS, 128 if blocks == 2 else 255)
    return MatmulConfig(problem, "fma", dtype, tile, split_k, min_blocks, stages, teams=teams)


def _fma_tile(chooser: Chooser, problem: Problem, hint: Extents, dtype: DType) -> tuple[int, int]:
    sms, large = problem.view.target.processors, hint.tiles(128, 128)
    is_crowded = dtype.itemsize > 4 or len(problem.products) > 1
    tiles = [tile for tile in FMA_TILES if tile[0] * tile[1] <= 64 * 64 or not is_crowded]
    if max(hint.m, hint.n) <= 32 and hint.k >= DEEP:
        best = next(tile for tile in TEAM_TILES if tile[0] >= max(hint.m, hint.n))
        reason = "there are so few results that teams of threads share out k"
    elif min(hint.m, hint.n) <= 32 < max(hint.m, hint.n) // 2:
        best = min(tiles, key=lambda tile: (hint.tiles(*tile) * math.prod(tile), sum(tile)))
        reason = "a square tile would be mostly idle"
    elif is_crowded:
        best, reason = (64, 64), "the sums take twice the registers"
    else:
        is_enough = 4 * large >= 3 * sms or large * hint.k >= 256 * sms  # once k is split
        wide = is_enough and min(hint.m, hint.n) > 64
        verdict = "load least, and make" if wide else "would be partly idle, or too few:"
        best = (128, 128) if wide else (64, 64)
        reason = f"tiles of 128 {verdict} {large:,} blocks for {sms} SMs"
    tiles += TEAM_TILES
    rows = chooser.decide("tile", best[0], reason, (rows for rows, _ in tiles))
    widths = [cols for height, cols in tiles if height == rows]
    cols, reason = best[1] if rows == best[0] else widths[0], f"{THREADS} threads share the tile"
    return rows, chooser.decide("tile columns", cols, reason, widths)


def _choose_mma(chooser: Chooser, problem: Problem, hint: Extents, dtype: DType) -> MatmulConfig:
    target, large = problem.view.target, LARGE if len(problem.products) == 1 else PAIRED
    is_computed = len(problem.products) == 1 and problem.rights[0].formula is not None
    count = hint.tiles(large.rows, large.cols)
    tiles = [large, SMALL, *(COMPUTING if is_computed else [SKINNY])]
    if is_computed and hint.m <= COMPUTING[-1].rows:
        tile = next(tile for tile in COMPUTING if tile.rows >= hint.m)
        reason = "each element of the right operand is then computed once"
    elif problem.m.extent <= 32:
        tile, reason = SKINNY, "with so few rows, the time goes to reading the right operand"
    elif hint.m > 64 and (2 * count >= target.processors or hint.k >= 8192):
        tile, reason = large, "the largest tile loads least per product"
    else:
        tile, reason = SMALL, f"{count} tiles of {large} would leave most of the GPU idle"
    options = {str(option): option for option in tiles}
    tile = options[chooser.decide("tile", str(tile), reason, options, "this loop has no others")]

    depth, blocks = tile.depth_bytes // dtype.itemsize, 512 // mma_threads(tile)
    split_k = _split_to_fill(chooser, problem, hint, tile, depth, blocks * target.processors)
    steps = ceil_div(hint.k, depth * split_k)
    each = problem.sides(tile.rows, tile.cols) * (tile.depth_bytes + 16)
    least = 3 if tile.rows <= 32 else 2  # few rows do too little work to hide a load
    stages = min(4, max(least, target.shared_bytes // blocks // each), steps + 1)
    stages = min(stages, max(2, target.max_shared_bytes // each))
    reason = f"each takes {each:,} B, and several blocks should share an SM"
    stages = chooser.decide("stages", stages, reason, range(2, 7), "a pipeline has 2 to 6 stages")
    min_blocks = decide_occupancy(chooser, target, mma_threads(tile), 128)
    return MatmulConfig(problem, "mma", dtype, tile, split_k, min_blocks, stages)


def _split_to_fill(
    chooser: Chooser, problem: Problem, hint: Extents, tile: Tile, depth: int, slots: int
) -> int:
    """Split k if the tiles alone would fill too few of the GPU's `slots` for blocks."""
    tiles, steps = hint.tiles(tile.rows, tile.cols), ceil_div(hint.k, depth)
    splits = max(1, min(slots // tiles, steps // 4))
    worthwhile = steps - steps // splits >= problem.view.target.split_steps
    reason = f"{tiles:,} tiles of {steps:,} steps each have {slots} slots to fill"
    return _decide_split_k(chooser, splits if worthwhile else 1, steps, reason)


def _decide_split_k(chooser: Chooser, splits: int, steps: int, reason: str) -> int:
    near = [splits // 2, splits * 3 // 4, splits * 3 // 2, 2 * splits, 1, 2, 3, 4, 8]
    near += [asked] if type(asked := chooser.asked("split k")) is int else []
    options = (even_parts(steps, n) for n in near)
    limit = f"other numbers would not share out {steps:,} steps evenly"
    return chooser.decide("split k", even_parts(steps, splits), reason, options, limit)


def _choose_wgmma(chooser: Chooser, problem: Problem, hint: Extents, dtype: DType) -> MatmulConfig:
    tile, split_k = _wgmma_tile(chooser, problem, hint, dtype)
    config = MatmulConfig(problem, "wgmma", dtype, tile, split_k, tile.blocks)
    target, each = problem.view.target, stage_bytes(problem, tile, config.depth)
    steps = ceil_div(hint.k, config.depth * split_k)
    reserved = target.reserved_shared_bytes
    room = (target.max_shared_bytes + reserved) // tile.blocks - reserved

    stores = problem.pattern.stores if split_k == 1 else []
    staged = staged_stores(problem.frame, stores, wide=True)
    if 3 * each + slab_bytes(staged, tile.rows) > room:
        staged = staged_stores(problem.frame, stores)
    by_tma, one_slab = sum(map(bool, staged.axes.values())), slab_bytes(staged, tile.rows)
    spare = (room - (4 if steps > 4 else 3) * each) // one_slab if by_tma else 1
    slabs = max(n for n in range(1, 5) if tile.cols // 64 % n == 0 and n <= max(1, spare))
    if stores:
        reason = "it takes two results of 16 bits or one of 32, if their rows are aligned"
        chooser.decide("stores", f"{by_tma} of {len(stores)} by TMA", reason)

    most = min((room - slabs * one_slab) // each, MAX_STAGES)
    stages, reason = most, f"each takes {each:,} B of shared memory"
    if steps < most:
        stages, reason = max(2, steps), "loads that run further ahead than a tile delay its stores"
    elif split_k > 1 and most > 4 and any(operand.lines > 1 for operand in problem.operands):
        stages, reason = 4, "where deep rows straddle sectors, a longer pipeline is slower"
    stages = chooser.decide("stages", stages, reason, range(2, most + 1))
    return replace(config, stages=stages, stores=staged._replace(slabs=slabs))


def _wgmma_tile(
    chooser: Chooser, problem: Problem, hint: Extents, dtype: DType
) -> tuple[Tile, int]:
    """A tile and its split-K, from a model of their time."""
    sms, model = problem.view.target.processors, Tilings(problem, hint, ROW_BYTES // dtype.itemsize)
    tiles = model.possible()
    splits = {tile: model.best_splits(tile) for tile in tiles}
    cycles = {tile: model.cycles(tile, splits[tile]) for tile in tiles}
    candidates = filter(model.is_promising, tiles)
    best, second, *others = sorted(candidates, key=cycles.__getitem__)
    reason = f"it should take {cycles[best]:,.0f} cycles, and {second} {cycles[second]:,.0f}"
    if _may_grow(problem):  # three kernels then serve all, each where its last wave wastes least
        half = (x for x in (second, *others) if 2 * x.rows * x.cols <= best.rows * best.cols)
        few = dict.fromkeys((best, second, next(half, best)))

        def true_cycles(tile: Tile) -> int:
            true, hinted = (x.tiles(tile.rows, tile.cols) for x in (problem.extents, hint))
            return ceil_div(true, sms) * round(cycles[tile] / ceil_div(hinted, sms))

        best = min(few, key=true_cycles)
        second = next(tile for tile in few if tile != best)
        reason = f"at these sizes its waves take no longer than those of {second}"
        splits = dict.fromkeys(tiles, 1)
    options = {str(tile): tile for tile in (best, second, *sorted(tiles, key=cycles.__getitem__))}
    limit = "a tile has 64 or 128 rows, and its products up to 256 columns in all"
    tile = options[chooser.decide("tile", str(best), reason, options, limit)]
    reason = f"there are {tile.count(problem.extents):,} tiles for {sms} SMs"
    if splits[tile] == 1 and not _may_grow(problem) and 2 * tile.count(hint) <= sms:
        reason += ", but a split would gain less than its second launch costs"
    return tile, _decide_split_k(chooser, splits[tile], model.steps, reason)
