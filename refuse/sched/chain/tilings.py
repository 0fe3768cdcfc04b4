"""The tiles that a chain's main loop could take on a device, the best first."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from refuse import sizes as sz
from refuse.dtypes import F64
from refuse.index import ceil_div
from refuse.kernel.tensor import ROW_BYTES, WARPGROUP
from refuse.sched.chain.masks import Masks
from refuse.sched.chain.problem import Chain, Depths, Tiling
from refuse.sched.chain.reach import reach_of
from refuse.sched.chain.serial import SerialLoop
from refuse.sched.chain.warpgroups import ring_bytes, spare_registers
from refuse.sched.chain.warps import Units, warp_shared_bytes
from refuse.sched.matmul.sums import WORKING_REGISTERS
from refuse.sched.matmul.tma import operand_axes
from refuse.sched.matmul.wgmma import REGISTERS

WIDEST = 256  # columns of a tile
KEPT_BYTES = 512  # of each row of a left operand that stays on the chip
MOST_FED = 2
WARP_REGISTERS = 160  # for sums
DEEPEST_ON_A_CPU = 32 << 10  # bytes of a row of a left operand, which waits on the stack

# Fitted to an H100. The first two count instructions.
ELEMENT_WORK = 4
SCATTERED_LOAD = 16  # into fragments, which touches eight lines
STEP_CYCLES = 50  # of a warpgroup, for its barriers
RESCALE_CYCLES = 1.5  # of a warpgroup, for each folded column
EXPOSED = 0.75  # the part of its waits that one more warpgroup leaves unhidden
ALONE = 1.15  # how much slower a single warpgroup is than that suggests
LEFT_READS = 16  # columns' worth of a product's time, to read its left operand from shared memory


class Hint(NamedTuple):
    """The sizes for which to decide."""

    z: int
    m: int
    n: int

    def tiles(self, tiling: Tiling) -> int:
        return ceil_div(self.z, tiling.pack) * ceil_div(self.m, tiling.rows)


def warpgroup_tilings(chain: Chain, hint: Hint, masks: Masks) -> list[Tiling]:
    n = sz.most(chain.frame.n.extent)
    depths = _depths(chain, [x.right.stored.itemsize for x in chain.makers], KEPT_BYTES, ROW_BYTES)
    fed = tuple(x for x in chain.tiled_loads if operand_axes(x))[:MOST_FED]
    ways = itertools.product(dict.fromkeys((fed, ())), (True, False) if chain.folds else (False,))
    shapes = [
        Tiling(0, cols, 16, depths, fed=own, overlaps=overlaps)
        for (own, overlaps), cols in itertools.product(ways, (WIDEST, 128, 96, 64))
        if cols < n and (cols < WIDEST or not chain.folds)
        if cols % 64 == 0 or not (own or chain.per_element)  # which move in boxes of 64 columns
    ]
    if (whole := ceil_div(n, 16) * 16) <= WIDEST:
        is_aligned = whole % 64 == 0 or all(maker.right.along_k for maker in chain.makers)
        most = WIDEST // whole if is_aligned and not chain.folds else 1
        packs = (k for k in range(1, most + 1) if chain.sharing_batches % k == 0)
        shapes += [Tiling(0, whole, 16, depths, pack=pack) for pack in packs]
    tilings = (shape._replace(rows=64 * groups) for groups in REGISTERS for shape in shapes)
    fitting = (tiling for tiling in tilings if _fits_warpgroups(chain, tiling))
    return sorted(fitting, key=lambda tiling: _cycles(chain, hint, masks, tiling))


def _fits_warpgroups(chain: Chain, tiling: Tiling) -> bool:
    target, cols = chain.view.target, tiling.cols * tiling.pack
    has_doubles = any(x.dtype == F64 for stage in chain.space.stages for x in stage.inlined)
    # ptxas wants the sums of each instruction to fit before any registers are lent.
    at_launch = target.register_file // (2 * tiling.rows + WARPGROUP) - WORKING_REGISTERS
    return (
        spare_registers(chain, tiling) >= (cols - 64 if has_doubles else 0)
        and max(cols, chain.fold_width(8)) // 2 <= at_launch
        and ring_bytes(chain, tiling) <= target.max_shared_bytes
    )


def _cycles(chain: Chain, hint: Hint, masks: Masks, tiling: Tiling) -> float:
    """A model of an SM's time."""
    (sms, rate), groups = (chain.view.target.processors, chain.view.target.rates), tiling.rows // 64
    cols, width = tiling.cols * tiling.pack, chain.fold_width(8) * len(chain.folds)
    elements = tiling.rows * cols
    depth = sum(sz.estimate(x.right.k.extent) * x.right.stored.itemsize / 2 for x in chain.makers)
    multiplying = elements * (depth * (1 + LEFT_READS / cols) + width) / rate.products
    gathers = (x for x in chain.pattern.loads if x.has_lookup and x.address.uses(chain.frame.n))
    scattered = len(chain.tiled_loads) - len(tiling.fed) + len(list(gathers))
    can_load_ahead = spare_registers(chain, tiling) >= scattered * cols // 2
    work = ELEMENT_WORK + SCATTERED_LOAD * scattered * (1 if can_load_ahead else 2)
    reducing = elements * work / rate.instructions + groups * (STEP_CYCLES + RESCALE_CYCLES * width)
    exposed = EXPOSED ** (groups - 1) + (0.5 if chain.folds and not tiling.overlaps else 0)
    busy = max(multiplying, reducing) + exposed * min(multiplying, reducing)
    busy *= ALONE if groups == 1 else 1
    step = max(busy, elements * loaded_bytes(chain, tiling) / rate.from_cache)

    tiles, steps = hint.tiles(tiling), ceil_div(hint.n, tiling.cols)
    if steps == 1:
        return ceil_div(tiles, sms) * step
    visited = steps * reach_of(masks, chain.frame, tiling.rows, tiling.cols).share
    unsplit = ceil_div(tiles, sms) * visited * step * len(chain.online_passes)
    split = 1.05 * ((tiles / sms * visited + 1) * step + sms * rate.launch_cycles)
    return min(unsplit, split) if len(chain.online_passes) == 1 else unsplit


def loaded_bytes(chain: Chain, tiling: Tiling) -> float:
    """Of the products' operands, for each element that is made."""
    loaded = sum(chain.fold_width() * x.right.stored.itemsize / tiling.rows for x in chain.folds)
    for maker in chain.makers:
        left = 0 if tiling.keeps_left(maker) else 1 / (tiling.cols * tiling.pack)
        each = sz.estimate(maker.right.k.extent) * maker.right.stored.itemsize
        loaded += each * (1 / tiling.rows + left)
    return loaded


def warp_tilings(chain: Chain, hint: Hint, main_loop: str) -> list[Tiling]:
    """Large tiles load least, but should leave room for a second block on the SM."""
    target, n = chain.view.target, sz.most(chain.frame.n.extent)
    making, folding = Units(chain.makers, main_loop), Units(chain.folds, main_loop)
    sizes = [making.dtype(maker).itemsize for maker in chain.makers]
    least = 16 if making.on_tensor_cores or folding.on_tensor_cores else 8
    heights = [(128, 32), (128, 16), (64, 16), (32, 16), (32, 8), (16, 16), (16, 8), (8, 8)]
    heights = [(rows, each) for rows, each in heights if each >= least]
    heights = [(rows, each) for rows, each in heights if rows < 2 * hint.m] or heights[-1:]
    widths = [ceil_div(n, 16) * 16] if n <= WIDEST else []
    widths += [cols for cols in ((64, 32, 16) if chain.folds else (128, 64, 32, 16)) if cols < n]
    widths += [8] if least == 8 and making.along_k and n > 8 else []
    feeds = [(KEPT_BYTES, 128, 2), (0, 128, 2), (KEPT_BYTES, 128, 1), (0, 64, 1), (0, 32, 1)]

    ranks = {}
    for (rows, each), cols, (kept, sliced, stages) in itertools.product(heights, widths, feeds):
        tiling = Tiling(rows, cols, each, _depths(chain, sizes, kept, sliced), stages)
        row_bytes = sum(x.sum_type.itemsize * cols for x in chain.makers)
        row_bytes += sum(x.sum_type.itemsize * chain.fold_width(16) for x in chain.folds)
        nbytes = warp_shared_bytes(chain, main_loop, tiling)
        if row_bytes * each // (32 * 4) <= WARP_REGISTERS and nbytes <= target.max_shared_bytes:
            is_small = cols < min(32, n) or rows < min(64, hint.m) or stages == 1
            is_alone = 2 * nbytes > target.shared_bytes
            ranks[tiling] = is_small, -rows * cols if is_small else is_alone
    return sorted(ranks, key=ranks.__getitem__)


def serial_tilings(chain: Chain) -> list[Tiling]:
    if any(maker.length * maker.sum_type.itemsize > DEEPEST_ON_A_CPU for maker in chain.makers):
        return []
    depths = tuple((maker, sz.most(maker.right.k.extent)) for maker in chain.makers)
    cols = ceil_div(sz.most(chain.frame.n.extent), SerialLoop.AT_ONCE) * SerialLoop.AT_ONCE
    lanes = 64 // max(x.sum_type.itemsize for x in chain.makers + chain.folds)
    return [Tiling(32, cols if cols <= WIDEST else 64, lanes, depths)]


def _depths(chain: Chain, sizes: Sequence[int], kept_bytes: int, slice_bytes: int) -> Depths:
    """Each maker's whole depth if that is short, or else a slice. Both come in 32 bytes."""
    depths = []
    for maker, size in zip(chain.makers, sizes, strict=True):
        whole = ceil_div(sz.most(maker.right.k.extent) * size, 32) * 32
        depths.append((maker, (whole if whole <= kept_bytes else slice_bytes) // size))
    return tuple(depths)
