"""Whether a chain pays: its time, against that of kernels that pass its elements through memory.

A chain saves those bytes. It may lose by making the elements again in each pass, by tiles that are
narrow or partly idle, and by rows too few to fill the device.
"""

from typing import NamedTuple

from refuse import ir, sizes as sz
from refuse.index import ceil_div
from refuse.sched.chain.problem import ChainConfig, Product
from refuse.sched.chain.tilings import Hint, loaded_bytes

LAUNCH_SECONDS = 3e-6
CACHE_PACE = 2.2  # of the L2 cache, against memory
SCATTERED_STORE = 256  # a CPU's flops in the time that it stores one lane of a vector of rows
# How much slower a chain may be, if it spares the memory of all its elements. On a CPU, that is
# what chains are for.
TOLERANCE, SERIAL_TOLERANCE = 1.25, 3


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

    is_fast = config.main_loop != "fma"
    each = seconds(chain.makers, is_fast) * rounds + seconds(chain.folds, is_fast)
    if not target.has.serial:
        each = max(each, loaded_bytes(chain, tiling) * rounds / (CACHE_PACE * target.bandwidth))
    waves = ceil_div(hint.tiles(tiling) * config.splits, target.processors)
    steps = ceil_div(ceil_div(hint.n, tiling.cols), config.splits) * config.reach.share
    padded = waves * target.processors * steps * tiling.rows * tiling.cols * tiling.pack
    if target.has.serial and chain.per_element:
        each += SCATTERED_STORE / (target.processors * target.sm_flops)
    chained = max(padded * each, memory) + LAUNCH_SECONDS * min(config.splits, 2)

    stored = [x.node.dtype for x in chain.makers] + [x.stored for x in chain.folds]
    spared = 2 * elements * sum(dtype.itemsize for dtype in stored)
    if chain.passes(online=False)[0].writes:  # the elements are then stored in any case
        spared -= elements * stored[0].itemsize
    launches = len(stored) + any(isinstance(node, ir.Reduce) for node in chain.space.members)
    apart = max(elements * seconds(chain.makers + chain.folds, True), memory)
    apart += spared / target.bandwidth + LAUNCH_SECONDS * launches
    tolerance = SERIAL_TOLERANCE if target.has.serial else TOLERANCE
    return Profit(chained, apart, spared, 1 if chain.per_element else tolerance)
