"""Whether a chain pays: its time, against that of kernels that pass its elements through memory.

A chain saves those bytes. It may lose by making the elements again in each pass, by tiles that are
narrow or partly idle, and by rows too few to fill the device.
"""

from typing import NamedTuple

from refuse import ir, sizes as sz
from refuse.dtypes import F32
from refuse.index import ceil_div
from refuse.sched.chain.problem import Chain, ChainConfig, Product
from refuse.sched.chain.tilings import Hint, loaded_bytes
from refuse.sched.chain.warps import warp_shared_bytes

LAUNCH_SECONDS = 3e-6
CACHE_PACE = 2.2  # of the L2 cache, against memory
SCATTERED_STORE = 256  # a CPU's flops in the time that it stores one lane of a vector of rows
TURNED_BYTES = 8  # that a GPU moves in the time of one element that lies across the frame's rows
# How much slower a chain may be, if it spares the memory of all its elements. That is what it is
# for on a CPU, and where an earlier chain has already left the same elements unstored.
TOLERANCE, MEMORY_TOLERANCE = 1.25, 3
BUSY_WARPS = 8  # that keep an SM at work
TF32_PACE = 1.5  # a warp's weights pass through shared memory, and no load transposes them


class Profit(NamedTuple):
    chained: float  # seconds
    apart: float
    spared_bytes: int
    tolerance: float

    @property
    def pays(self) -> bool:
        return self.chained <= self.apart * self.tolerance

    def __str__(self) -> str:
        times = f"{self.chained * 1e6:,.0f} µs, and separate kernels {self.apart * 1e6:,.0f} µs"
        return f"a chain should take {times}, moving {self.spared_bytes:,} B more"


def profit_of(config: ChainConfig, hint: Hint) -> Profit:
    chain, tiling, target = config.chain, config.tiling, config.chain.view.target
    elements, rounds = hint.z * hint.m * hint.n, len(config.rounds)
    scale = elements / sz.estimate(chain.makers[0].node.size)  # where sizes vary
    memory = sz.estimate(chain.least_bytes) * scale / target.bandwidth

    def seconds(products: list[Product], on_tensor_cores: bool) -> float:
        """For each of the frame's elements, on the whole device."""
        total = 0.0
        for product in products:
            rate, dtype = target.processors * target.sm_flops / 2, product.tensor_dtype
            rate = target.tensor_flops * 2 / dtype.itemsize if dtype and on_tensor_cores else rate
            total += 2 * sz.estimate(product.length) / rate
        return total

    waves = ceil_div(hint.tiles(tiling) * config.splits, target.processors)
    is_fast = config.main_loop != "fma"
    each = seconds(chain.makers, is_fast) * rounds + seconds(chain.folds, is_fast)
    if config.main_loop == "mma" and all(x.tensor_dtype == F32 for x in chain.makers + chain.folds):
        each = _in_tf32(config, each, waves)
    if not target.has.serial:
        each = max(each, loaded_bytes(chain, tiling) * rounds / (CACHE_PACE * target.bandwidth))
    steps = ceil_div(ceil_div(hint.n, tiling.cols), config.splits) * config.reach.share
    padded = waves * target.processors * steps * tiling.rows * tiling.cols * tiling.pack
    if target.has.serial and chain.per_element:
        each += SCATTERED_STORE / (target.processors * target.sm_flops)
    if not target.has.serial:
        each += TURNED_BYTES * _turned_accesses(chain) / target.bandwidth
    chained = max(padded * each, memory) + LAUNCH_SECONDS * min(config.splits, 2)

    stored = [x.node.dtype for x in chain.makers] + [x.stored for x in chain.folds]
    spared = 2 * elements * sum(dtype.itemsize for dtype in stored)
    if chain.passes(online=False)[0].writes:  # the elements are then stored in any case
        spared -= elements * stored[0].itemsize
    launches = len(stored) + any(isinstance(node, ir.Reduce) for node in chain.space.members)
    apart = max(elements * seconds(chain.makers + chain.folds, True), memory)
    apart += spared / target.bandwidth + LAUNCH_SECONDS * launches
    is_for_memory = target.has.serial or chain.makers[0].node in chain.twins[1:]
    tolerance = MEMORY_TOLERANCE if is_for_memory else TOLERANCE
    return Profit(chained, apart, spared, 1 if chain.per_element else tolerance)


def _turned_accesses(chain: Chain) -> int:
    """A thread holds neighbours in a row. These lie apart in memory, so each goes alone."""
    _, m, n = chain.frame
    addresses = (x.address for x in (*chain.pattern.loads, *chain.pattern.stores))
    return sum(x.has_stride(m, 1) and x.uses(n) and not x.has_stride(n, 1) for x in addresses)


def _in_tf32(config: ChainConfig, products: float, blocks: int) -> float:
    """An element's time. A warp's products wait for its other work, and few warps hide little."""
    chain, tiling, target = config.chain, config.tiling, config.chain.view.target
    products *= TF32_PACE * (2 if target.has.wgmma else 1)
    work = chain.element_cost * len(config.rounds) / (target.processors * target.sm_flops / 2)
    resident = min(blocks, max(1, target.shared_bytes // warp_shared_bytes(chain, "mma", tiling)))
    return (products + work) * max(1, BUSY_WARPS / (resident * tiling.rows // tiling.warp_rows))
