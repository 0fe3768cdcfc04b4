"""A benchmark harness. It times launches on scratch memory, so no array of the user's is harmed."""

import ctypes
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refuse import driver
from refuse.dtypes import U8
from refuse.kernel import Buffer, Emitter
from refuse.runtime.arrays import ArrayInfo, DeviceArray, library_of, resident
from refuse.runtime.devices import gpu_of, launcher, memory_of
from refuse.runtime.executable import KernelLaunch
from refuse.sched.view import ScheduledKernel

Work = Callable[[int], None]
"""Launches some kernels on the stream that it is given."""

BURST_SECONDS = 1e-3  # long enough for a clock, and too short to heat a GPU
BURSTS = 3
MOST_REPEATS = 50  # in a burst


@dataclass
class Harness:
    """Memory for buffers, made when a kernel first needs it and filled by `contents`.

    `contents` gives a buffer's first elements, which repeat to its end, or None for any.
    """

    emitter: Emitter
    device: str
    contents: Callable[[Buffer], NDArray[Any] | None]
    scalars: Mapping[Any, Any]  # by node

    def __post_init__(self) -> None:
        self.gpu, self.device_memory = gpu_of(self.device), memory_of(self.device)
        self.memory: dict[Buffer, tuple[Any, int]] = {}

    def bind(self, kernels: Sequence[ScheduledKernel], emitted: Sequence[KernelLaunch]) -> Work:
        launches = []
        for scheduled, each in zip(kernels, emitted, strict=True):
            launch = launcher(each.code, self.emitter.load)
            addresses = map(self._address, scheduled.kernel.buffers)
            scalars = (self.scalars[node] for node in scheduled.scalars)
            launches.append((launch, scheduled.kernel, (*addresses, *scalars, *each.constants)))

        def work(stream: int) -> None:
            for launch, kernel, arguments in launches:
                launch(kernel, arguments, stream)

        return work

    def keep_only(self, buffers: Iterable[Buffer]) -> None:
        self.memory = {buffer: self.memory[buffer] for buffer in buffers if buffer in self.memory}

    def seconds(self, work: Work) -> float:
        """The time of one run, in the fastest of a few bursts of runs."""
        once = max(self._burst_seconds(work, 1), BURST_SECONDS / MOST_REPEATS)
        repeats = max(round(BURST_SECONDS / once), 1)
        return min(self._burst_seconds(work, repeats) for _ in range(BURSTS)) / repeats

    def _burst_seconds(self, work: Work, repeats: int) -> float:
        if self.gpu:
            return _cuda_seconds(self.gpu, work, repeats)
        if self.device_memory is not None:
            return self.device_memory.seconds(work, repeats)
        return _host_seconds(work, repeats)

    def _address(self, buffer: Buffer) -> int:
        if buffer not in self.memory:
            self.memory[buffer] = self._allocate(buffer)
        return self.memory[buffer][1]

    def _allocate(self, buffer: Buffer) -> tuple[Any, int]:
        size, nbytes = buffer.dtype.itemsize, buffer.nbytes
        room = ArrayInfo((nbytes + 32,), U8, (1,), self.device)
        owner = DeviceArray(room) if self.gpu else np.empty(room.shape, U8)
        _, start = library_of(owner).key_and_address(owner)
        lead = ((buffer.misalignment + buffer.span.start) * size - start) % 16
        pattern = self.contents(buffer)
        if pattern is not None and nbytes:
            pattern = pattern.view(U8)[:nbytes]
            if self.gpu:
                _fill(self.gpu, start + lead, nbytes, pattern)
            else:
                owner[lead : lead + nbytes] = np.resize(pattern, nbytes)  # type: ignore[index]
        address = start + lead - buffer.span.start * size
        if self.device_memory is None:
            return owner, address
        copy = resident.upload(room, start, self.device, start % 16)
        return copy, copy._address + address - start


def _fill(gpu: driver.Device, address: int, nbytes: int, pattern: NDArray[Any]) -> None:
    """The pattern is sent once, and the GPU doubles it."""
    filled = pattern.nbytes
    gpu.upload(address, pattern.ctypes.data, filled, 0)
    while filled < nbytes:
        gpu.copy(address + filled, address, min(filled, nbytes - filled))
        filled *= 2


def _cuda_seconds(gpu: driver.Device, work: Work, repeats: int) -> float:
    """The launches are replayed as a CUDA graph, as Python starts many slower than they run."""
    cu, call = driver.api(), driver.call
    with driver.Current(gpu), ExitStack() as cleanup:
        call("cuStreamSynchronize", 0)
        stream = gpu.new_stream()
        cleanup.callback(call, "cuStreamDestroy", stream)
        call("cuStreamBeginCapture", stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            for _ in range(repeats):
                work(stream)
        finally:
            graph = call("cuStreamEndCapture", stream)
            cleanup.callback(call, "cuGraphDestroy", graph)
        replay = call("cuGraphInstantiate", graph, 0)
        cleanup.callback(call, "cuGraphExecDestroy", replay)
        events = []
        for _ in range(2):  # the first replay warms up, and hides the second's launch
            call("cuGraphLaunch", replay, stream)
            events.append(gpu.record(stream, 0))
            cleanup.callback(call, "cuEventDestroy", events[-1])
        call("cuStreamSynchronize", stream)
        # The bindings look for a later version of this, which older drivers lack.
        elapsed = driver.procedure(b"cuEventElapsedTime", 2000, *[ctypes.c_void_p] * 3)
        milliseconds = ctypes.c_float()
        if status := elapsed(ctypes.byref(milliseconds), *map(int, events)):
            raise driver.failure("cuEventElapsedTime", cu.CUresult(status))
        return milliseconds.value / 1e3


def _host_seconds(work: Work, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        work(0)
    return time.perf_counter() - start
