"""Choosing a chain's main loop, its tile and its splits, and whether it pays at all."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from refuse import index as ix, ir, sizes as sz
from refuse.dtypes import F64, is_half
from refuse.fusion.placement import IterationSpace, Refusal
from refuse.index import Var, ceil_div
from refuse.ir import Node
from refuse.kernel.tensor import ROW_BYTES
from refuse.sched.buckets import at_least, at_most, guard_alignment
from refuse.sched.chain.loops import Units, fold_width, warp_shared_bytes
from refuse.sched.chain.masks import NO_MASKS, Masks, find_masks, reach_of
from refuse.sched.chain.problem import Chain, ChainConfig, Product, Tiling
from refuse.sched.chain.warpgroups import ring_bytes, spare_registers
from refuse.sched.common.accesses import traffic
from refuse.sched.decisions import Choices, Chooser
from refuse.sched.matmul.choose import BATCHES, instructions, why_not_wgmma
from refuse.sched.matmul.problem import StagedStores
from refuse.sched.matmul.stores import UNSTAGED, slab_bytes, staged_stores
from refuse.sched.matmul.tma import operand_axes
from refuse.sched.matmul.wgmma import REGISTERS
from refuse.sched.reduction.choose import choose_merge
from refuse.sched.view import SegmentView

ROWS = {64: 16, 1024: 512, 0: 4096}  # for sizes that vary: the largest of each bucket, and its hint
WIDTHS = (64, 128, 256, 0)
KEPT_BYTES = 512  # of each row of a left operand that stays on the chip
DEEPEST_ON_A_CPU = 4096
WARP_REGISTERS = 160  # for sums
MOST_SPLITS = 128
MOST_FED = 2
MOST_STAGES, BYTES_AHEAD = 6, 128 << 10
STEP_CYCLES = 100  # of a warpgroup, for its barriers and its rows' own arithmetic
SCATTERED_LOAD = 16  # instructions that a load into fragments is worth, as it touches eight lines

LAUNCH_SECONDS = 3e-6
CACHE_PACE = 2.2  # of the L2 cache, against memory
TILE_STEPS = 1.5  # what starting and ending a tile take
TOLERANCE = 1.25  # how much slower a chain may be that spares the memory of all its elements


class Hint(NamedTuple):
    z: int
    m: int
    n: int


class Estimate(NamedTuple):
    """The seconds of a chain, and of the kernels that it replaces."""

    chained: float
    apart: float
    spared_bytes: int
    stores_elements: bool

    @property
    def pays(self) -> bool:
        return self.chained <= self.apart * (1 if self.stores_elements else TOLERANCE)

    def __str__(self) -> str:
        times = f"{self.chained * 1e6:,.0f} µs, and separate kernels {self.apart * 1e6:,.0f} µs"
        return f"a chain should take {times}, which move {self.spared_bytes:,} B more"


def unprofitable(views: Sequence[SegmentView], forced: Choices) -> dict[Node, str]:
    """The makers of the chains that should be broken, each with the reason."""
    found = {}
    for view in views:
        if (space := view.spaces[0]).is_chain:
            try:
                config = _choose(view, Chooser({}))
                if not (estimate := _estimate(config)).pays and not forced.get("chain"):
                    raise Refusal(str(estimate))
            except Refusal as refusal:
                found |= {x.node: str(refusal) for x in space.products if not x.fold}
    return found


def choose_chain(view: SegmentView, chooser: Chooser) -> ChainConfig:
    config = _choose(view, chooser)
    chooser.decide("chain", True, str(_estimate(config)))
    config = replace(config, decisions=chooser.take())
    if config.splits == 1:
        return config
    return replace(
        config, final=choose_merge(view.target, chooser, _merging(config.chain), config.splits)
    )


def _choose(view: SegmentView, chooser: Chooser) -> ChainConfig:
    chain = Chain(view)
    hint, loop = _hint(chain), _main_loop(chain, chooser)
    masks = find_masks(view, chain.space, chain.online_passes)
    if loop == "wgmma":
        tilings = _warpgroup_tilings(chain, hint, masks)
    else:
        tilings = list(_serial_tilings(chain) if loop == "serial" else _warp_tilings(chain, hint, loop))
    if not tilings:
        raise Refusal(f"no tile of the chain's products fits on {view.target.arch}")
    options = {str(tiling): tiling for tiling in reversed(tilings)}
    reason = "of the tiles that fit in registers and shared memory, it should be the fastest"
    tiling = options[
        chooser.decide("tile", str(tilings[0]), reason, map(str, tilings), "no other fits")
    ]

    holds_rows = sz.most(chain.frame.n.extent) <= tiling.cols
    passes = chain.passes(online=False) if holds_rows else chain.online_passes
    masks = NO_MASKS if holds_rows else masks
    reach = reach_of(masks, chain.frame, tiling.rows, tiling.cols)
    config = ChainConfig(chain, loop, tiling, passes, masks, reach)
    if holds_rows:
        chooser.decide("passes", len(passes), "a tile holds whole rows, so they are made once")
    else:
        is_online = any(reduction.power for work in passes for reduction in work.rows)
        reason = (
            "sums are rescaled as the maximum grows" if is_online else "nothing waits for another"
        )
        chooser.decide(
            "passes", len(passes), "each makes the elements again" if passes[1:] else reason
        )
    if masks.keeping:
        reason = "a mask by position leaves nothing in the others"
        chooser.decide("tiles visited", f"{reach.share:.0%}", reason)
    config = replace(config, splits=_splits(config, hint, chooser))
    if not reach.is_even and config.splits == 1 and chain.sharing_batches == 1:
        is_paired = _tiles(config, hint) > view.target.processors
        reason = (
            "a long tile and a short one even out" if is_paired else "each tile has an SM to itself"
        )
        config = replace(
            config, is_paired=chooser.decide("pairs", is_paired, reason, [True, False])
        )
    return _with_pipeline(config, chooser) if loop == "wgmma" else config


def _hint(chain: Chain) -> Hint:
    """The numbers for which to decide. Sizes that registers must hold are bounded here too."""
    (z, m, n), target = chain.frame, chain.view.target
    for width in (n.extent, chain.folded.n.extent, *(x.right.k.extent for x in chain.makers)):
        at_most(width, WIDTHS)
    accesses = [*(operand.access for operand in chain.operands), *chain.pattern.stores]
    guard_alignment(accesses, target.vector_bytes // min(x.stored.itemsize for x in chain.operands))
    rows = ROWS[at_most(m.extent, list(ROWS))] if sz.varies(m.extent) else m.extent
    return Hint(at_least(z.extent, BATCHES), rows, sz.estimate(n.extent))


def _main_loop(chain: Chain, chooser: Chooser) -> str:
    target, products = chain.view.target, chain.makers + chain.folds
    if target.has.serial:
        loops, reason = ["serial"], "a thread's vectors run down the rows"
    elif not any(all(x.tensor_dtype for x in each) for each in (chain.makers, chain.folds) if each):
        loops, reason = (
            ["fma"],
            f"no tensor cores of {target.arch} multiply these in full precision",
        )
    elif obstacle := next(filter(None, (_obstacle(chain, product) for product in products)), None):
        loops, reason = ["mma", "fma"], obstacle
    else:
        loops, reason = ["wgmma", "mma", "fma"], "TMA can address every operand"
    return chooser.decide("main loop", loops[0], reason, loops)


def _obstacle(chain: Chain, product: Product) -> str | None:
    right, dtype = product.right, product.tensor_dtype
    if dtype is None or (product.left is None and not (is_half(dtype) and product.stored == dtype)):
        names = " by ".join(dict.fromkeys(map(str, (product.stored, right.stored))))
        return f"one product multiplies {names}, which wgmma cannot"
    if not right.access.address.stride(right.side):
        return f"the columns of {right.access.buffer.name} do not lie evenly"
    return why_not_wgmma(chain.view.target, product.operands, dtype)


def _depths(
    chain: Chain, sizes: Sequence[int], kept_bytes: int, slice_bytes: int
) -> tuple[int, ...]:
    """Each maker's whole depth if that is short, or else a slice. Products go 32 bytes at a time."""
    whole = (
        ceil_div(sz.most(x.right.k.extent) * n, 32) * 32
        for x, n in zip(chain.makers, sizes, strict=True)
    )
    return tuple(
        (x if x <= kept_bytes else slice_bytes) // n for x, n in zip(whole, sizes, strict=True)
    )


def _warpgroup_tilings(chain: Chain, hint: Hint, masks: Masks) -> list[Tiling]:
    """Those that fit, the fastest first."""
    target, n = chain.view.target, sz.most(chain.frame.n.extent)
    depths = _depths(chain, [x.right.stored.itemsize for x in chain.makers], KEPT_BYTES, ROW_BYTES)
    widths = [(cols, 1) for cols in ((128, 64) if chain.folds else (256, 128, 64)) if cols < n]
    if (whole := ceil_div(n, 16) * 16) <= 256:
        is_aligned = whole % 64 == 0 or all(maker.right.along_k for maker in chain.makers)
        most = 256 // whole if is_aligned and not (chain.folds or chain.tiled_loads) else 1
        widths += [(whole, k) for k in range(1, most + 1) if chain.sharing_batches % k == 0]
    addressable = tuple(x for x in chain.tiled_loads if operand_axes(x))[:MOST_FED]
    has_doubles = any(x.dtype == F64 for stage in chain.space.stages for x in stage.inlined)

    found = []
    for groups, (cols, pack) in itertools.product(REGISTERS, widths):
        fed = addressable if cols < n else ()
        overlaps = (True, False) if chain.folds and cols < n else (False,)
        for own, overlap in itertools.product(dict.fromkeys((fed, ())), overlaps):
            tiling = Tiling(64 * groups, cols, 16, depths, 2, 1, pack, own, overlap)
            spare = spare_registers(chain, tiling) - (cols * pack - 64 if has_doubles else 0)
            if spare >= 0 and ring_bytes(chain, tiling) <= target.max_shared_bytes:
                found.append(tiling)
    return sorted(found, key=lambda tiling: _cycles(chain, hint, masks, tiling))


def _cycles(chain: Chain, hint: Hint, masks: Masks, tiling: Tiling) -> float:
    """A model of an SM's time. The more warpgroups, the better they hide each other's waits."""
    target, groups, cols = chain.view.target, tiling.rows // 64, tiling.cols * tiling.pack
    rate, elements = target.rates, tiling.rows * cols
    depth = sum(sz.estimate(x.right.k.extent) * x.right.stored.itemsize / 2 for x in chain.makers)
    multiplying = elements * (depth + fold_width(chain, 8) * len(chain.folds)) / rate.products
    unfed = sum(x not in tiling.fed for x in chain.tiled_loads)
    reducing = elements * (instructions(chain.space) / 2 + SCATTERED_LOAD * unfed) / rate.instructions
    reducing += groups * STEP_CYCLES
    hidden = 1 - 0.5 ** (groups - 1 + tiling.overlaps)
    busy = max(multiplying, reducing) + (1 - hidden) * min(multiplying, reducing)
    step = max(busy, elements * _loaded_bytes(chain, tiling) / rate.from_cache)

    tiles = ceil_div(hint.z, tiling.pack) * ceil_div(hint.m, tiling.rows)
    share = reach_of(masks, chain.frame, tiling.rows, tiling.cols).share
    steps = ceil_div(hint.n, tiling.cols) * share
    if steps > 1 and len(chain.online_passes) > 1:
        return ceil_div(tiles, target.processors) * (steps * len(chain.online_passes) * step + rate.tile_cycles)
    whole = ceil_div(tiles, target.processors) * (steps * step + rate.tile_cycles)
    split = (tiles / target.processors * steps + 1) * step + target.processors * rate.launch_cycles
    return min(whole, 1.05 * split) if steps > 1 else whole


def _loaded_bytes(chain: Chain, tiling: Tiling) -> float:
    """Of the products' operands, for each element that is made."""
    loaded = sum(fold_width(chain, 1) * x.right.stored.itemsize / tiling.rows for x in chain.folds)
    for maker, depth in zip(chain.makers, tiling.depths, strict=True):
        k = maker.right.k.extent
        left = 0 if depth >= sz.most(k) else 1 / (tiling.cols * tiling.pack)
        loaded += sz.estimate(k) * maker.right.stored.itemsize * (1 / tiling.rows + left)
    return loaded


def _staged(chain: Chain) -> tuple[StagedStores, StagedStores]:
    frame = [chain.view.destination(member) for member in chain.per_element]
    folded = [chain.view.destination(member) for member in chain.after_fold]
    return staged_stores(chain.frame, frame), staged_stores(chain.folded, folded)


def _with_pipeline(config: ChainConfig, chooser: Chooser) -> ChainConfig:
    """Share out the rest of shared memory: to the left operands, the slabs and the stages."""
    chain, tiling, room = config.chain, config.tiling, config.chain.view.target.max_shared_bytes
    stores = list(_staged(chain))
    if config.splits > 1:
        stores[1] = UNSTAGED

    def fits(tiling: Tiling, stores: Sequence[StagedStores]) -> bool:
        return ring_bytes(chain, tiling) + sum(slab_bytes(x, tiling.rows) for x in stores) <= room

    if not fits(tiling, stores):
        stores = [UNSTAGED, UNSTAGED]
    most = max(n for n in range(2, MOST_STAGES + 1) if fits(tiling._replace(stages=n), stores))
    is_sliced = not all(map(config.keeps_left, chain.makers))
    each = ring_bytes(chain, tiling._replace(stages=3)) - ring_bytes(chain, tiling)
    stages = min(most, 4 if is_sliced else max(2, BYTES_AHEAD // each))
    reason = f"each takes {each:,} B of shared memory"
    tiling = tiling._replace(stages=chooser.decide("stages", stages, reason, range(2, most + 1)))
    if fits(twice := tiling._replace(left_stages=2), stores):
        tiling = twice
    for k, width in enumerate((tiling.cols, fold_width(chain, 8))):
        for slabs in (n for n in range(2, 5) if ceil_div(width, 64) % n == 0):
            trial = [*stores[:k], stores[k]._replace(slabs=slabs), *stores[k + 1 :]]
            if any(stores[k].axes.values()) and fits(tiling, trial):
                stores = trial
    takes_turns = tiling.rows > 64 and chooser.decide(
        "turns", True, "one warpgroup then multiplies while another reduces", [True, False]
    )
    return replace(config, tiling=tiling, takes_turns=takes_turns, stores=(stores[0], stores[1]))


def _warp_tilings(chain: Chain, hint: Hint, loop: str) -> Iterator[Tiling]:
    """The best first. Those that leave room for a second block on the SM come before all others."""
    target, n = chain.view.target, sz.most(chain.frame.n.extent)
    making, folding = Units(chain.makers, loop), Units(chain.folds, loop)
    sizes = [making.dtype(maker).itemsize for maker in chain.makers]
    least = 16 if making.on_tensor_cores or (chain.folds and folding.on_tensor_cores) else 8
    shapes = [(128, 32), (128, 16), (64, 16), (32, 16), (32, 8), (16, 16), (16, 8), (8, 8)]
    shapes = [
        (rows, each)
        for rows, each in shapes
        if each >= least and rows // each * 32 <= target.max_block
    ]
    shapes = [x for x in shapes if x[0] < 2 * hint.m] or shapes[-1:]
    widths = [cols for cols in (128, 64, 32, 16) if cols < n and (cols < 128 or not chain.folds)]
    widths = [ceil_div(n, 16) * 16, *widths] if n <= 256 else widths

    def registers(each: int, cols: int) -> int:
        words = sum(x.sum_type.itemsize // 4 * cols for x in chain.makers)
        words += sum(x.sum_type.itemsize // 4 * fold_width(chain, 16) for x in chain.folds)
        return words * each // 32

    feeds = [(KEPT_BYTES, 128, 2), (0, 128, 2), (KEPT_BYTES, 128, 1), (0, 64, 1), (0, 32, 1)]
    found = []
    for (rows, each), cols, (kept, sliced, stages) in itertools.product(shapes, widths, feeds):
        tiling = Tiling(rows, cols, each, _depths(chain, sizes, kept, sliced), stages)
        nbytes = warp_shared_bytes(chain, loop, tiling)
        if registers(each, cols) <= WARP_REGISTERS and nbytes <= target.max_shared_bytes:
            is_small = cols < min(32, n) or rows < min(64, hint.m) or stages == 1
            found.append((is_small, 2 * nbytes > target.shared_bytes, len(found), tiling))
    yield from (tiling for *_, tiling in sorted(found))


def _serial_tilings(chain: Chain) -> Iterator[Tiling]:
    depths = tuple(
        sz.most(at_most(x.right.k.extent, (DEEPEST_ON_A_CPU, 0)) and x.right.k.extent)
        for x in chain.makers
    )
    if all(0 < depth <= DEEPEST_ON_A_CPU for depth in depths):
        yield Tiling(32, min(64, ceil_div(sz.most(chain.frame.n.extent), 4) * 4), 32, depths)


def _tiles(config: ChainConfig, hint: Hint) -> int:
    return ceil_div(hint.z, config.tiling.pack) * ceil_div(hint.m, config.tiling.rows)


def _blocks_per_sm(config: ChainConfig) -> int:
    """How many it takes to keep one busy."""
    return (
        max(1, 8 * config.tiling.warp_rows // config.tiling.rows)
        if config.main_loop in ("mma", "fma")
        else 1
    )


def _splits(config: ChainConfig, hint: Hint, chooser: Chooser) -> int:
    """Rows are split to fill the device, and so that the cache holds the left operands in use."""
    if config.holds_rows or len(config.passes) > 1:
        return 1
    chain, target = config.chain, config.chain.view.target
    tiles, slots = _tiles(config, hint), target.processors * _blocks_per_sm(config)
    steps = max(1, round(ceil_div(hint.n, config.tiling.cols) * config.reach.share))
    sliced = [x.operands[0] for x in chain.makers if not config.keeps_left(x)]
    left = sum(sz.estimate(x.k.extent) * x.stored.itemsize for x in sliced) * min(
        config.tiling.rows, hint.m
    )
    depth = sum(sz.estimate(x.right.k.extent) for x in chain.makers) + fold_width(chain, 1)
    launch = 2048 * 128 / depth / config.tiling.cols  # in steps

    def cost(splits: int) -> float:
        each = ceil_div(steps, splits) + TILE_STEPS * min(1, 256 / depth)
        is_cached = left * min(tiles, slots / splits) <= target.cache_bytes / 3
        return (
            ceil_div(tiles * splits, slots) * each * (1 if is_cached else 1.15)
            + (splits > 1) * launch
        )

    options = range(1, min(steps, MOST_SPLITS) + 1)
    best = min(options, key=lambda splits: cost(splits) * (1 + 0.002 * splits))
    reason = f"{tiles:,} tiles of {steps:,} steps each have {slots} slots to fill"
    near = (n for n in (1, 2, 3, 4, best // 2, 2 * best) if n in options)
    return chooser.decide("split rows", best, reason, near, "other numbers are far off")


def _merging(chain: Chain) -> IterationSpace:
    """The space of the final reduction, which has a row for each of the folds' results."""
    space, extents = chain.space, [var.extent for var in chain.folded]
    result = Var("result", math.prod(extents))
    values = dict(zip(chain.folded, ix.unflatten(result.index, extents), strict=True))
    merged, once = space.substitute(values, result, space.col), ix.is_zero(values[chain.folded.n])
    for node, member in space.members.items():
        if member in chain.per_element:
            del merged.members[node]
        elif member in chain.per_row:
            merged.members[node] = replace(
                merged.members[node], mask=ix.require(merged.members[node].mask, *once)
            )
    return merged


def _estimate(config: ChainConfig) -> Estimate:
    chain, tiling, target = config.chain, config.tiling, config.chain.view.target
    z, m, n = hint = _hint(chain)
    rounds, width = len(config.rounds), fold_width(chain, 1)

    def seconds(product: Product, on_tensor_cores: bool) -> float:
        """For each of the frame's elements, on the whole device."""
        rate, dtype = target.processors * target.sm_flops / 2, product.tensor_dtype
        if dtype and on_tensor_cores:
            rate = target.tensor_flops * 2 / dtype.itemsize
        return 2 * (sz.estimate(product.right.k.extent) if product.left else width) / rate

    fast = config.main_loop != "fma"
    multiplying = sum(seconds(x, fast) for x in chain.makers) * rounds + sum(
        seconds(x, fast) for x in chain.folds
    )
    loaded = _loaded_bytes(chain, tiling) * rounds
    waves = ceil_div(_tiles(config, hint) * config.splits, target.processors)
    columns = (
        ceil_div(ceil_div(n, tiling.cols), config.splits)
        * tiling.cols
        * tiling.pack
        * config.reach.share
    )
    padded = waves * target.processors * tiling.rows * columns
    scale = z * m * n / sz.estimate(chain.makers[0].node.size)
    needed = traffic([*(x.access for x in chain.operands), *chain.pattern.loads]) + traffic(
        chain.pattern.stores
    )
    memory = sz.estimate(needed) * scale / target.bandwidth
    per_element = max(
        multiplying, 0 if target.has.serial else loaded / (CACHE_PACE * target.bandwidth)
    )
    chained = max(padded * per_element, memory) + LAUNCH_SECONDS * (1 + (config.splits > 1))

    sizes = [x.node.dtype.itemsize for x in chain.makers] + [x.stored.itemsize for x in chain.folds]
    spared = 2 * z * m * n * sum(sizes)
    products = z * m * n * sum(seconds(x, True) for x in chain.makers + chain.folds)
    launches = len(sizes) + any(isinstance(node, ir.Reduce) for node in chain.space.members)
    apart = max(products, memory) + spared / target.bandwidth + LAUNCH_SECONDS * launches
    return Estimate(chained, apart, spared, bool(chain.per_element))
