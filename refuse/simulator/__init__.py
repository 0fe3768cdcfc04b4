"""The `sim` back end: a GPU's schedule, with all threads in lockstep as NumPy arrays.

It compiles nothing, and is the specification of kernel IR. It raises `SimulationError` for what a
GPU would get wrong only sometimes: an access out of bounds or misaligned, a race, a barrier that
not every thread reaches, an output left unwritten.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from refuse.kernel import Kernel, Target
from refuse.kernel import statements as st
from refuse.kernel.emitter import Launch
from refuse.kernel.target import H100
from refuse.simulator.memory import Counts, GlobalMemory
from refuse.simulator.tensor import TensorBlocks

THREADS_AT_ONCE = 1 << 16


class Simulator:
    version: str | None = None

    def __init__(self, target: Target = H100, counting: bool = False) -> None:
        self.target, self.counting = target, counting
        self.counts: list[Counts] = []  # one per launch, if counting

    def translate(self, kernel: Kernel) -> bytes:
        return b""

    def load(self, kernel: Kernel, code: bytes) -> Launch:
        return self.run

    def run(self, kernel: Kernel, arguments: Sequence[Any], stream: int = 0) -> None:
        counts = Counts() if self.counting else None
        memory = {
            buffer: GlobalMemory(buffer, address, buffer in kernel.written, counts)
            for buffer, address in zip(kernel.buffers, arguments, strict=False)
        }
        for load in st.walk(kernel.body):
            if isinstance(load, st.Load | st.CopyAsync) and load.buffer in memory:
                memory[load.buffer].also_loaded = True
        scalars = dict(zip(kernel.scalars, arguments[len(kernel.buffers) :], strict=True))
        at_once = max(1, THREADS_AT_ONCE // (kernel.block * kernel.cluster)) * kernel.cluster
        with np.errstate(all="ignore"):
            for first in range(0, kernel.grid, at_once):
                blocks = range(first, min(first + at_once, kernel.grid))
                TensorBlocks(kernel, blocks, memory, scalars, counts).run(kernel.body)
        for buffer, owed in kernel.promised.items():
            memory[buffer].check_written(owed)
        if counts is not None:
            counts.bytes = sum(each.bytes_touched() for each in memory.values())
            self.counts.append(counts)
