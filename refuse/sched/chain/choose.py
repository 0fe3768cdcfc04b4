"""Choosing a chain's main loop, its tile, its splits and the stages of its pipeline."""

from collections.abc import Sequence
from dataclasses import replace

from refuse import sizes as sz
from refuse.dtypes import is_half
from refuse.fusion.placement import Refusal
from refuse.index import ceil_div
from refuse.ir import Node
from refuse.sched.buckets import at_least, at_most, guard_alignment
from refuse.sched.chain.masks import NO_MASKS, Masks, find_masks
from refuse.sched.chain.problem import Chain, ChainConfig, Product, Tiling
from refuse.sched.chain.profit import profit_of
from refuse.sched.chain.reach import Reach, reach_of
from refuse.sched.chain.tilings import Hint, serial_tilings, warp_tilings, warpgroup_tilings
from refuse.sched.chain.warpgroups import ring_bytes
from refuse.sched.chain.warps import Units
from refuse.sched.decisions import Choices, Chooser
from refuse.sched.matmul.choose import why_not_wgmma
from refuse.sched.matmul.problem import StagedStores
from refuse.sched.matmul.stores import UNSTAGED, slab_bytes, staged_stores
from refuse.sched.reduction.final import choose_merge
from refuse.sched.view import SegmentView

# For sizes that vary: the largest of each bucket, and its hint. The last bucket has no end.
ROWS = {64: 16, 1024: 512, 0: 4096}
COLUMNS = {256: 256, 2048: 1024, 0: 16384}
WIDTHS = (64, 128, 256, 0)
ALL_ROWS = (1, 256, 2048, 16384)  # the least of each bucket
MOST_SPLITS = 128
MOST_STAGES, BYTES_AHEAD = 6, 128 << 10
PACES = {"wgmma": 1, "mma": 2, "fma": 32, "serial": 32}  # the time of a product, against wgmma's
UNCACHED_PACE = 1.15
COSTLY_ELEMENT = 40  # instructions, as with a soft cap


def unprofitable(views: Sequence[SegmentView], forced: Choices) -> dict[Node, str]:
    """The makers of the chains that should be broken, each with the reason."""
    found: dict[Node, str] = {}
    for chain in map(Chain, views):
        try:
            profit = profit_of(_choose(chain, Chooser({})), _hint(chain))
            if not (profit.pays or forced.get("chain")):
                raise Refusal(str(profit))
        except Refusal as refusal:
            found |= {maker.node: str(refusal) for maker in chain.makers}
    return found


def choose_chain(view: SegmentView, chooser: Chooser) -> ChainConfig:
    config = _choose(chain := Chain(view), chooser)
    chooser.decide("chain", True, str(profit_of(config, _hint(chain))))
    if len(chain.twins) > 1:
        reason = "other kernels reduce the same matrix at another time, or in another direction"
        chooser.decide("matrix", "made again", reason)
    config = replace(config, decisions=chooser.take())
    if config.splits == 1:
        return config
    space, stored_where = chain.merging
    final = choose_merge(view.target, chooser, space, config.splits)
    return replace(config, final=replace(final, stored_where=stored_where))


def _choose(chain: Chain, chooser: Chooser) -> ChainConfig:
    hint, loop = _hint(chain), _main_loop(chain, chooser)
    masks = find_masks(chain.view, chain.space, chain.online_passes)
    tiling = _tiling(chain, hint, loop, masks, chooser)
    if sz.most(chain.frame.n.extent) <= tiling.cols:
        passes, masks = chain.passes(online=False), NO_MASKS
        reason = "a tile holds whole rows, so their elements are made once"
    elif len(passes := chain.online_passes) > 1:
        reason = "each waits for the one before, and makes the elements again"
    elif any(reduction.power for reduction in passes[0].rows):
        reason = "the sums are rescaled whenever the maximum grows"
    else:
        reason = "no reduction waits for another"
    chooser.decide("passes", len(passes), reason)
    reach = reach_of(masks, chain.frame, tiling.rows, tiling.cols)
    if masks.keeping or masks.has_conditions:
        chooser.decide("tiles visited", *_visited(masks, reach))

    config = ChainConfig(chain, loop, tiling, passes, masks, reach)
    config = replace(config, splits=_splits(config, hint, chooser))
    if not reach.is_even and config.splits == 1 and chain.sharing_batches == 1:
        pairs = hint.tiles(tiling) > chain.view.target.processors
        reason = "a long tile and a short one even out" if pairs else "each tile has its own SM"
        config = replace(config, is_paired=chooser.decide("pairs", pairs, reason, [True, False]))
    if masks.keeping and tiling.overlaps and reach.most_masked not in (0, 1):
        every = (cost := chain.element_cost) >= COSTLY_ELEMENT
        gain = "would gain little, and be slow to compile" if every else "is worth compiling"
        reason = f"at {cost} instructions for each element, a loop without the mask {gain}"
        every = chooser.decide("always mask", every, reason, [True, False])
        config = replace(config, masks_every_step=every)
    return _with_pipeline(config, chooser) if loop == "wgmma" else config


def _visited(masks: Masks, reach: Reach) -> tuple[str, str]:
    if masks.limits:
        return "varies", "each tile reads the limits of its mask"
    if reach.share < 1:
        return f"{reach.share:.0%}", "a mask of positions leaves nothing in the others"
    if masks.keeping:
        return "100%", "the mask empties no tile"
    return "100%", "a mask empties a tile only by -inf, or by 0 where no maximum is taken"


def _hint(chain: Chain) -> Hint:
    """Sizes that registers or shared memory may have to hold are bounded here too."""
    (z, m, n), target = chain.frame, chain.view.target
    for width in (n.extent, *(product.length for product in chain.makers + chain.folds)):
        at_most(width, WIDTHS)
    accesses = [*(operand.access for operand in chain.operands), *chain.pattern.stores]
    guard_alignment(accesses, target.vector_bytes // min(x.stored.itemsize for x in chain.operands))
    sizes = ((m.extent, ROWS), (n.extent, COLUMNS))
    rows, cols = (table[at_most(x, list(table))] if sz.varies(x) else x for x, table in sizes)
    if not sz.varies(total := z.extent * m.extent):
        return Hint(z.extent, rows, cols)
    batches = ceil_div(2 * at_least(total, ALL_ROWS), rows) if sz.varies(z.extent) else z.extent
    return Hint(batches, rows, cols)


def _main_loop(chain: Chain, chooser: Chooser) -> str:
    target, groups = chain.view.target, (chain.makers, chain.folds)
    obstacles = (_obstacle(chain, product) for group in groups for product in group)
    if target.has.serial:
        loops, reason = ["serial"], "a thread's vectors run down the rows"
    elif not any(Units(group, "mma").on_tensor_cores for group in groups):
        loops, reason = ["fma"], f"{target.arch} has no tensor cores that we can use for these"
    elif obstacle := next(filter(None, obstacles), None):
        loops, reason = ["mma", "fma"], obstacle
    else:
        loops, reason = ["wgmma", "mma", "fma"], "TMA can address every operand"
    return chooser.decide("main loop", loops[0], reason, loops)


def _obstacle(chain: Chain, product: Product) -> str | None:
    """Why `wgmma` cannot make this product, if it cannot."""
    right, dtype = product.right, product.tensor_dtype
    if dtype is None or not (product.left or (is_half(dtype) and product.stored == dtype)):
        names = " by ".join(dict.fromkeys(map(str, (product.stored, right.stored))))
        return f"wgmma cannot multiply {names} here in full precision"
    if not right.access.address.stride(right.side):
        return f"the columns of {right.access.buffer.name} are not evenly spaced"
    return why_not_wgmma(chain.view.target, product.operands, dtype)


def _tiling(chain: Chain, hint: Hint, loop: str, masks: Masks, chooser: Chooser) -> Tiling:
    if loop == "wgmma":
        tilings = warpgroup_tilings(chain, hint, masks)
    else:
        tilings = serial_tilings(chain) if loop == "serial" else warp_tilings(chain, hint, loop)
    if not tilings:
        lengths = " and ".join(f"{x.length:,}" for x in chain.makers + chain.folds)
        raise Refusal(f"{chain.view.target.arch} has no room for a chain's rows of {lengths}")
    names = [str(tiling) for tiling in tilings]
    reason = "of those that fit in registers and shared memory, it should be the fastest"
    return tilings[names.index(chooser.decide("tile", names[0], reason, names, "no other fits"))]


def _splits(config: ChainConfig, hint: Hint, chooser: Chooser) -> int:
    """Rows are split to fill the device, and so that the cache holds the left operands in use."""
    chain, tiling, target = config.chain, config.tiling, config.chain.view.target
    if config.holds_rows or len(config.passes) > 1:
        return 1
    warps = tiling.rows // tiling.warp_rows
    slots = target.processors * (max(1, 8 // warps) if config.main_loop in ("mma", "fma") else 1)
    tiles = hint.tiles(tiling)
    steps = max(1, round(ceil_div(hint.n, tiling.cols) * config.reach.share))
    rows, rate = min(tiling.rows, hint.m), target.rates
    length = sum(sz.estimate(x.length) for x in chain.makers + chain.folds)
    step = tiling.rows * tiling.cols * length * PACES[config.main_loop] / rate.products
    if rows < tiling.rows:  # as in decoding: one warpgroup then works through a tile's elements
        step = max(step, tiling.rows * tiling.cols * chain.element_cost / rate.instructions)
    partials = 8 * rows * (1 + chain.fold_width()) / rate.stored_by_threads
    sliced = (maker for maker in chain.makers if not tiling.keeps_left(maker))
    left = rows * sum(sz.estimate(maker.length) * maker.stored.itemsize for maker in sliced)

    def cycles(splits: int) -> float:
        pace = 1 if left * min(tiles, slots / splits) <= target.cache_bytes / 3 else UNCACHED_PACE
        each = ceil_div(steps, splits) * step * pace + 2 * rate.tile_cycles
        if splits == 1:
            return ceil_div(tiles, slots) * each
        merging = rate.launch_cycles * target.processors + partials * tiles * splits / slots
        return (ceil_div(tiles * splits, slots) * (each + partials) + merging) * (1 + splits / 500)

    options = range(1, min(steps, MOST_SPLITS) + 1)
    best = 1 if chain.folds and tiles >= slots else min(options, key=cycles)  # to spare memory
    reason = f"{tiles:,} tiles of {steps:,} steps each have {slots} slots to fill"
    near = (n for n in (1, 2, 3, 4, best // 2, 2 * best) if n in options)
    return chooser.decide("split rows", best, reason, near, "other numbers are far off")


def _with_pipeline(config: ChainConfig, chooser: Chooser) -> ChainConfig:
    """Share out the rest of shared memory: to stages, to the next tile's rows, and to slabs."""
    chain, tiling, view = config.chain, config.tiling, config.chain.view
    stored = chain.per_element, chain.after_fold if config.splits == 1 else []
    frames = zip((chain.frame, chain.folded), stored, strict=True)
    stores = [staged_stores(frame, [*map(view.destination, members)]) for frame, members in frames]

    def fits(tiling: Tiling, stores: Sequence[StagedStores]) -> bool:
        slabs = sum(slab_bytes(each, tiling.rows) for each in stores)
        return ring_bytes(chain, tiling) + slabs <= view.target.max_shared_bytes

    if not fits(tiling, stores):
        stores = [UNSTAGED, UNSTAGED]
    most = max(n for n in range(2, MOST_STAGES + 1) if fits(tiling._replace(stages=n), stores))
    each = ring_bytes(chain, tiling._replace(stages=3)) - ring_bytes(chain, tiling)
    wanted = max(2, BYTES_AHEAD // each) if all(map(tiling.keeps_left, chain.makers)) else 4
    reason = f"each takes {each:,} B of shared memory"
    if len(chain.folds) > 1:
        wanted, reason = 2, "with two folds, registers are too short to keep count of more"
    stages = chooser.decide("stages", min(most, wanted), reason, range(2, most + 1))
    tiling = tiling._replace(stages=stages)
    if fits(ahead := tiling._replace(left_stages=2), stores):
        tiling = ahead
    for k, width in enumerate((tiling.cols, chain.fold_width())):
        for slabs in (n for n in range(2, 5) if ceil_div(width, 64) % n == 0):
            more = [*stores[:k], stores[k]._replace(slabs=slabs), *stores[k + 1 :]]
            if any(stores[k].axes.values()) and fits(tiling, more):
                stores = more
    reason = "one warpgroup then multiplies while another reduces"
    turns = tiling.rows > 64 and chooser.decide("turns", True, reason, [True, False])
    return replace(config, tiling=tiling, takes_turns=turns, stores=tuple(stores))
