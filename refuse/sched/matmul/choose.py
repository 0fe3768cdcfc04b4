"""Choosing a matmul's main loop, its tile, its split-K and the stages of its pipeline."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from refuse import ir, sizes as sz
from refuse.dtypes import DType, is_half
from refuse.index import ceil_div
from refuse.kernel.target import KB, Target
from refuse.kernel.tensor import ROW_BYTES
from refuse.ops import OPS, Trait
from refuse.passes.matmul_operands import tensor_type
from refuse.sched.buckets import at_least, at_most, guard_alignment
from refuse.sched.common.choose import decide_occupancy, even_parts
from refuse.sched.decisions import Chooser, Config
from refuse.sched.matmul.fma import PATCH, SLICES, THREADS, slice_bytes
from refuse.sched.matmul.mma import mma_threads
from refuse.sched.matmul.problem import Extents, MatmulConfig, Operand, Problem, Tile
from refuse.sched.matmul.stores import slab_bytes, staged_stores
from refuse.sched.matmul.tma import operand_axes
from refuse.sched.matmul.wgmma import stage_bytes
from refuse.sched.reduction.accumulators import working_type
from refuse.sched.reduction.choose import choose_final
from refuse.sched.view import SegmentView

# For sizes that vary: the largest of each bucket, and its hint. The last bucket has no end.
ROWS = {128: 64, 1024: 512, 0: 4096}
COLUMNS = {128: 128, 1024: 512, 0: 4096}
DEPTHS = {256: 256, 2048: 1024, 0: 4096}
BATCHES = (1, 8, 64)
FEW_ROWS = 128

LARGE, PAIRED = Tile(128, 128, 64, warp_rows=64), Tile(128, 64, 64, warp_rows=32)  # of `mma`
SMALL, SKINNY = Tile(64, 64, 128, warp_rows=32), Tile(16, 128, 128, warp_rows=16)

WGMMA_SHARED_BYTES = 227 * KB  # that its tiles are made for
MAX_STAGES = 8
FUNCTION_INSTRUCTIONS = 12  # of a transcendental op, as an epilogue approximates it
SHARED_PACE = 0.9  # of two blocks on an SM, whose pipelines are short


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
    if config.split_k == 1:
        return config
    at = space.row.index * space.col.extent + space.col.index
    return replace(config, final=choose_final(target, chooser, space, at, config.split_k))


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
        if operand.stored != dtype:
            return f"{name} must be converted from {operand.stored} on its way"
        if not operand_axes(operand):
            return f"TMA needs rows of {name} to be contiguous and aligned to 16 B"
        if not (operand.along_k or is_half(dtype)):
            return f"wgmma transposes only 16-bit floats, and {name} does not run along k"
    return None


def _choose_fma(chooser: Chooser, problem: Problem, hint: Extents) -> MatmulConfig:
    target, dtype = problem.view.target, working_type(problem.sum_type)
    if dtype.itemsize > 4 or len(problem.products) > 1:
        side = chooser.decide("tile", PATCH, "the sums take twice the registers")
    else:
        large = hint.tiles(2 * PATCH, 2 * PATCH)
        wide = 4 * large >= 3 * target.processors and min(hint.m, hint.n) > PATCH
        verdict = "load least, and make" if wide else "would be partly idle, or too few:"
        reason = f"tiles of {2 * PATCH} {verdict} {large:,} blocks for {target.processors} SMs"
        side = chooser.decide("tile", 2 * PATCH if wide else PATCH, reason, [PATCH, 2 * PATCH])
    room = target.max_shared_bytes // len(problem.operands)
    fitting = ((k, n) for k, n in SLICES if n * slice_bytes(side, k, dtype) <= room)
    depth, stages = next(fitting, SLICES[-1])
    if (depth, stages) != SLICES[0]:
        reason = f"more would not fit in {target.max_shared_bytes:,} B of shared memory"
        chooser.decide("slices", f"{stages} of depth {depth}", reason)
    tile = Tile(side, side, depth * dtype.itemsize)
    split_k = _split_to_fill(chooser, problem, hint, tile, depth, 2 * target.processors)
    min_blocks = decide_occupancy(chooser, target, THREADS, 128)
    return MatmulConfig(problem, "fma", dtype, tile, split_k, min_blocks, stages)


def _choose_mma(chooser: Chooser, problem: Problem, hint: Extents, dtype: DType) -> MatmulConfig:
    target, large = problem.view.target, LARGE if len(problem.products) == 1 else PAIRED
    count = hint.tiles(large.rows, large.cols)
    if problem.m.extent <= 32:
        tile, reason = SKINNY, "with so few rows, the time goes to reading the right operand"
    elif hint.m > 64 and (2 * count >= target.processors or hint.k >= 8192):
        tile, reason = large, "the largest tile loads least per product"
    else:
        tile, reason = SMALL, f"{count} tiles of {large} would leave most of the GPU idle"
    options = {str(option): option for option in (large, SMALL, SKINNY)}
    tile = options[chooser.decide("tile", str(tile), reason, options, "this loop has three")]

    depth, blocks = tile.depth_bytes // dtype.itemsize, 512 // mma_threads(tile)
    split_k = _split_to_fill(chooser, problem, hint, tile, depth, blocks * target.processors)
    steps = ceil_div(hint.k, depth * split_k)
    each = problem.sides(tile.rows, tile.cols) * (tile.depth_bytes + 16)
    least = 3 if tile is SKINNY else 2  # few rows do too little work to hide a load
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
    options = (even_parts(steps, n) for n in near)
    limit = f"other numbers would not share out {steps:,} steps evenly, or are far off"
    return chooser.decide("split k", even_parts(steps, splits), reason, options, limit)


def _choose_wgmma(chooser: Chooser, problem: Problem, hint: Extents, dtype: DType) -> MatmulConfig:
    tile, split_k = _wgmma_tile(chooser, problem, hint, dtype)
    config = MatmulConfig(problem, "wgmma", dtype, tile, split_k, tile.blocks)
    target, each = problem.view.target, stage_bytes(problem, tile)
    steps = ceil_div(hint.k, config.depth * split_k)
    reserved = target.reserved_shared_bytes
    room = (target.max_shared_bytes + reserved) // tile.blocks - reserved

    stores = problem.pattern.stores if split_k == 1 else []
    staged = staged_stores(problem.frame, stores)
    by_tma, one_slab = sum(map(bool, staged.axes.values())), slab_bytes(staged, tile.rows)
    spare = (room - (4 if steps > 4 else 3) * each) // one_slab if by_tma else 1
    slabs = max(n for n in range(1, 5) if tile.cols // 64 % n == 0 and n <= max(1, spare))
    if stores:
        reason = "it takes up to two 16-bit results whose rows are aligned"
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
    sms = problem.view.target.processors
    steps = ceil_div(hint.k * dtype.itemsize, ROW_BYTES)
    widths = [n for n in (256, 192, 128, 64) if n * len(problem.products) <= 256]
    tiles = [Tile(rows, cols, ROW_BYTES) for rows in (128, 64) for cols in widths]
    if len(problem.pattern.stores) == 1:  # half an SM has no room to stage a second result
        tiles.append(Tile(128, 128 // len(problem.products), ROW_BYTES, blocks=2))
    work = _instructions(problem)

    def best_splits(tile: Tile) -> int:
        filling = (waves * sms // hint.tiles(tile.rows, tile.cols) for waves in (1, 2, 3))
        options = sorted({1, *(even_parts(steps, n) for n in filling)})
        return min(options, key=partial(_cycles, problem, hint, steps, work, tile))

    splits = {tile: best_splits(tile) for tile in tiles}
    candidates = [tile for tile in tiles if tile.rows < 2 * max(hint.m, 64)]
    candidates = [tile for tile in candidates if tile.blocks == 1 or work >= FUNCTION_INSTRUCTIONS]
    cycles = {tile: _cycles(problem, hint, steps, work, tile, splits[tile]) for tile in tiles}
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
    reason = f"there are {problem.extents.tiles(tile.rows, tile.cols):,} tiles for {sms} SMs"
    return tile, _decide_split_k(chooser, splits[tile], steps, reason)


def _instructions(problem: Problem) -> int:
    """About how many the epilogue takes for each element."""
    nodes = {node for stage in problem.space.stages for node in stage.inlined}
    ops = [OPS[node.op] for node in nodes if isinstance(node, ir.Pointwise) and node.op != "cast"]
    return sum(FUNCTION_INSTRUCTIONS if Trait.TRANSCENDENTAL in op.traits else 1 for op in ops)


def _cycles(
    problem: Problem, hint: Extents, steps: int, work: int, tile: Tile, splits: int
) -> float:
    target, (z, m, n, _), products = problem.view.target, hint, len(problem.products)
    sms, rate = target.processors, target.rates
    count = hint.tiles(tile.rows, tile.cols) * splits
    multiplying = tile.rows * tile.cols * products * 64 / rate.products
    lines = tile.rows * sum(each.lines for each in problem.lefts)
    lines += tile.cols * sum(each.lines for each in problem.rights)
    loading = lines * ROW_BYTES / rate.from_cache
    # Memory serves an SM more slowly, which matters for whatever only one tile reads.
    rows, cols = min(tile.rows, m), min(tile.cols, n)
    read_once = problem.sides(rows if cols == n else 0, cols if rows == m else 0)
    from_memory = min(rate.from_idle_memory, rate.from_memory * sms / min(sms, count))
    loop = ceil_div(steps, splits) * max(multiplying, loading, read_once * ROW_BYTES / from_memory)
    waves, elements = ceil_div(count, sms), rows * tile.cols
    if splits > 1:
        partial = 4 * elements * products
        finishing = rate.launch_cycles * sms + partial * count / (sms * 8)
        operands = z * problem.sides(m, n) * steps * ROW_BYTES
        loops = max(waves * loop * tile.blocks, operands / (sms * rate.from_memory))
        return loops + waves * (partial / rate.stored_by_threads + rate.tile_cycles) + finishing
    epilogue = elements * (2 / rate.stored_by_tma + work / rate.instructions) + rate.tile_cycles
    if tile.blocks == 1:
        return waves * (loop + epilogue)
    return waves * max(loop, epilogue) / SHARED_PACE + min(loop, epilogue)
