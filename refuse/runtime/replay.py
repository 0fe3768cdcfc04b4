"""A long program as a CUDA graph, which the host starts sooner than it launches the kernels.

Nothing is frozen in it: a launch whose arguments have changed since the last run is set anew.
"""

import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from refuse import driver
from refuse.kernel import Kernel
from refuse.kernel.emitter import Launch

PLAIN_RUNS = 2  # after which it is worth making a graph


class Replay:
    def __init__(self, gpu: driver.Device, launches: Sequence[Launch]) -> None:
        self.gpu, self.launches, self.runs = gpu, launches, 0
        self._lock = threading.Lock()
        self._graph: Any = None
        self._executable: Any = None
        self._nodes: list[tuple[Any, Any]] = []  # each with its description
        self._arguments: list[Sequence[Any] | None] = [None] * len(launches)

    def is_due(self) -> bool:
        self.runs += 1
        return self.runs > PLAIN_RUNS

    def run(
        self, kernels: Sequence[Kernel], arguments: Sequence[Sequence[Any]], stream: int
    ) -> None:
        with self._lock:
            self._graph = self._graph or self._owned("graph", self.gpu.run("cuGraphCreate", 0))
            for k, (own, last) in enumerate(zip(arguments, self._arguments, strict=True)):
                if own != last or kernels[k].scalars:  # since 0.0 equals -0.0
                    node: Any = partial(self._set, k)
                    self.launches[k](kernels[k], own, node)
                    self._arguments[k] = own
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
            return driver.call("cuGraphExecKernelNodeSetParams", self._executable, *self._nodes[k])
        if k < len(self._nodes):  # an earlier run failed before the graph was whole
            return self.gpu.run("cuGraphKernelNodeSetParams", *self._nodes[k])
        new = driver.api().CUDA_KERNEL_NODE_PARAMS()
        new.func, new.sharedMemBytes, new.kernelParams = function, shared, table
        new.gridDimX, new.gridDimY, new.gridDimZ = grid, 1, 1
        new.blockDimX, new.blockDimY, new.blockDimZ = block, 1, 1
        after = [node for node, _ in self._nodes[-1:]]
        node = self.gpu.run("cuGraphAddKernelNode", self._graph, after, len(after), new)
        return self._nodes.append((node, new))
