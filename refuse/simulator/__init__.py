"""The `sim` back end: a GPU's schedule, with all threads in lockstep as NumPy arrays.

It compiles nothing, and is the specification of kernel IR. It raises `SimulationError` for what a
GPU would get wrong only sometimes: an access out of bounds or misaligned, a race, a barrier that
not every thread reaches, an output left unwritten. As on a GPU, one kernel may serve many sizes.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from refuse.kernel import Kernel, Target, statements as st
from refuse.kernel.emitter import NOT_COMPILED, Launch
from refuse.kernel.target import H100
from refuse.simulator.memory import Counts, GlobalMemory
from refuse.simulator.tensor import TensorBlocks

THREADS_AT_ONCE = 1 << 16


class Simulator:
    version: str | None = NOT_COMPILED

    def __init__(self, target: Target = H100, counting: bool = False) -> None:
        self.target, self.counting = target, counting
        self.counts: list[Counts] = []  # one per launch, if counting

    def translate(self, kernel: Kernel) -> bytes:
        return b""

    def load(self, kernel: Kernel, code: bytes) -> Launch:
        return partial(self.launch, kernel)

    def run(self, kernel: Kernel, arguments: Sequence[Any], stream: int = 0) -> None:
        self.launch(kernel, kernel, arguments, stream)

    def launch(self, kernel: Kernel, sizes: Kernel, arguments: Sequence[Any], stream: int) -> None:
        """Run a kernel's body with the grid, the buffers and the tensor maps of `sizes`."""
        counts = Counts() if self.counting else None
        passed = zip(kernel.buffers, sizes.buffers, arguments, strict=False)
        memory = {
            buffer: GlobalMemory(given, address, buffer in kernel.written, counts)
            for buffer, given, address in passed
        }
        maps = {
            known: replace(given, buffer=memory[known.buffer].buffer)
            for known, given in zip(kernel.maps, sizes.maps, strict=True)
        }
        for load in st.walk(kernel.body):
            if isinstance(load, st.Load | st.CopyAsync) and load.buffer in memory:
                memory[load.buffer].also_loaded = True
        scalars = dict(zip(kernel.scalars, arguments[len(kernel.buffers) :], strict=True))
        at_once = max(1, THREADS_AT_ONCE // (kernel.block * kernel.cluster)) * kernel.cluster
        with np.errstate(all="ignore"):
            for first in range(0, sizes.grid, at_once):
                blocks = range(first, min(first + at_once, sizes.grid))
                TensorBlocks(kernel, blocks, memory, scalars, counts, maps).run(kernel.body)
        for each in memory.values():
            if each.buffer in sizes.promised:
                each.check_written(sizes.promised[each.buffer])
        if counts is not None:
            counts.bytes = sum(each.bytes_touched() for each in memory.values())
            self.counts.append(counts)
