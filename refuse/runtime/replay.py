"""A long program as a CUDA graph, which the host starts sooner than it launches the kernels.

Nothing is frozen in it: a launch whose arguments have changed since the last run is set anew.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, count
from operator import ne
from typing import Any, NamedTuple

from refuse import driver
from refuse.kernel import Kernel
from refuse.kernel.emitter import Launch

PLAIN_RUNS = 2  # after which it is worth making a graph


class Step(NamedTuple):
    launch: Launch
    slots: frozenset[int]  # of a run's table, which it takes
    arguments: Callable[[list[Any]], Sequence[Any]]  # picks them, in order
    allocations: list[tuple[int, int]]  # each a slot, and the number of its allocator
    finished: list[int]  # the slots of the buffers that no later launch uses


class Replay:
    """The slots of the `scalars` count as changed in every run, since 0.0 equals -0.0."""

    def __init__(self, gpu: driver.Device, steps: Sequence[Step], scalars: range) -> None:
        self.gpu, self.steps, self.scalars, self.runs = gpu, steps, scalars, 0
        self._lock = threading.Lock()
        self._graph: Any = None
        self._executable: Any = None
        self._nodes: list[tuple[Any, Any]] = []  # each with its description
        self._slots: list[Any] = []  # as the nodes have them, if that is known

    def is_due(self) -> bool:
        self.runs += 1
        return self.runs > PLAIN_RUNS

    def run(self, kernels: Sequence[Kernel], slots: list[Any], stream: int) -> None:
        with self._lock:
            self._graph = self._graph or self._owned("graph", self.gpu.run("cuGraphCreate", 0))
            last, self._slots = self._slots, []
            changed = {*compress(count(), map(ne, slots, last)), *self.scalars}
            for k, step in enumerate(self.steps):
                if not last or not changed.isdisjoint(step.slots):
                    node: Any = partial(self._set, k)
                    step.launch(kernels[k], step.arguments(slots), node)
            self._slots = slots
            if self._executable is None:
                made = self.gpu.run("cuGraphInstantiate", self._graph, 0)
                self._executable = self._owned("replay", made)
            driver.call("cuGraphLaunch", self._executable, stream)

    def _owned(self, kind: str, handle: Any) -> Any:
        weakref.finalize(self, self.gpu.retire, kind, handle)
        return handle

    def _set(self, k: int, function: Any, grid: int, block: int, shared: int, table: int) -> None:
        """The driver copies the arguments that the table points at."""
        if self._executable is not None:
            driver.call("cuGraphExecKernelNodeSetParams", self._executable, *self._nodes[k])
            return
        if k < len(self._nodes):  # an earlier run failed before the graph was whole
            self.gpu.run("cuGraphKernelNodeSetParams", *self._nodes[k])
            return
        new = driver.api().CUDA_KERNEL_NODE_PARAMS()
        new.func, new.sharedMemBytes, new.kernelParams = function, shared, table
        new.gridDimX, new.gridDimY, new.gridDimZ = grid, 1, 1
        new.blockDimX, new.blockDimY, new.blockDimZ = block, 1, 1
        after = [node for node, _ in self._nodes[-1:]]
        node = self.gpu.run("cuGraphAddKernelNode", self._graph, after, len(after), new)
        self._nodes.append((node, new))
