"""A benchmark harness. It times launches on scratch memory, so no array of the user's is harmed."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refuse.dtypes import U8
from refuse.kernel import Buffer, Emitter
from refuse.runtime.arrays import ArrayInfo, DeviceArray, library_of, resident
from refuse.runtime.devices import gpu_of, launcher, memory_of
from refuse.runtime.executable import KernelLaunch
from refuse.sched.view import ScheduledKernel

Work = Callable[[int], None]
"""Launches some kernels on the stream that it is given."""

BURST_SECONDS = 1e-3  # long enough for a clock, and too short to heat a GPU
MOST_REPEATS = 50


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

    def seconds(self, work: Work, bursts: int = 3) -> float:
        """The time of one run, in the fastest of a few bursts of runs."""
        device = self.gpu or self.device_memory
        clock = _host_seconds if device is None else device.seconds
        repeats = round(BURST_SECONDS / max(clock(work, 1), BURST_SECONDS / MOST_REPEATS)) or 1
        return min(clock(work, repeats) for _ in range(bursts)) / repeats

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
                self.gpu.fill(start + lead, nbytes, pattern.ctypes.data, pattern.nbytes)
            else:
                owner[lead : lead + nbytes] = np.resize(pattern, nbytes)  # type: ignore[index]
        address = start + lead - buffer.span.start * size
        if self.device_memory is None:
            return owner, address
        copy = resident.upload(room, start, self.device, start % 16)
        return copy, copy._address + address - start


def _host_seconds(work: Work, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        work(0)
    return time.perf_counter() - start
