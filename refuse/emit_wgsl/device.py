"""A WebGPU device, through `wgpu`: its memory, its pipelines and its queue.

Through Python, a dispatch takes 7 us, a submit 45 us, and a new buffer or bind group as long again.
So launches wait for `submit`, freed buffers are used again, and so are the bind groups of both.
"""

import os
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refuse.errors import DeviceError, OutOfMemoryError
from refuse.index import ceil_div
from refuse.kernel import Kernel
from refuse.kernel.emitter import Launch, argument_format

MAX_GROUPS = 65535  # of workgroups, along one axis of a dispatch
MAX_BIND_GROUPS = 4096  # that are kept
OFFSET_BITS = 32  # of an address. Those above them number its buffer.

_HEADER = struct.Struct("<II")  # the grid, and a zero that the shader's compiler cannot see


def open_device() -> "Device":
    """The fastest adapter, with its own limits."""
    try:
        import wgpu
    except ImportError as error:
        message = f'device="webgpu" needs the wgpu package: {error}'
        hint = "pip install wgpu, or in refuse's checkout pip install '.[webgpu]'"
        raise DeviceError(message, hint=hint) from None
    try:
        adapter = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
        return Device(wgpu, adapter.request_device_sync())
    except (RuntimeError, wgpu.GPUError) as error:
        hint = (
            "install your GPU's driver, and on Linux the Vulkan loader (Debian's libvulkan1); "
            "without a GPU, Mesa's lavapipe (mesa-vulkan-drivers) runs shaders on the CPU"
        )
        cause = " ".join(str(error).split())
        raise DeviceError(f"WebGPU has no adapter here: {cause}", hint=hint) from None


@dataclass(slots=True)
class _Bound:
    group: Any
    uniforms: Any
    data: bytes  # what they hold
    batch: int  # the last that used them


class Device:
    def __init__(self, wgpu: Any, device: Any) -> None:
        self.wgpu, self.device, self.queue = wgpu, device, device.queue
        self.limits: dict[str, int] = device.limits
        info = device.adapter.info
        self.api = info["backend_type"]
        self.name = f"{info['device']}, through {self.api}"
        self.is_software = info["adapter_type"] == "CPU"
        sizes = self.limits["max-storage-buffer-binding-size"], self.limits["max-buffer-size"]
        self.max_bytes = min(*sizes, 2**31) // 256 * 256

        self._lock, self._process = threading.RLock(), os.getpid()
        self._buffers: dict[int, Any] = {}  # by address
        self._addresses = count(1 << OFFSET_BITS, 1 << OFFSET_BITS)
        self._freed: deque[int] = deque()  # by finalisers, which may run at any time
        self._idle: dict[int, list[int]] = {}  # by size, the least recently wanted first
        self._idle_bytes = self._all_bytes = self._most_used = 0
        self._bound: dict[tuple[Any, ...], _Bound] = {}
        self._launches: list[tuple[Any, Any, int]] = []
        self._batch, self._has_writes = 0, False

    @contextmanager
    def _using(self) -> Iterator[None]:
        if os.getpid() != self._process:
            hint = 'start processes with multiprocessing\'s "spawn" method'
            raise DeviceError("a forked process cannot use its parent's WebGPU device", hint=hint)
        with self._lock:
            try:
                yield
            except self.wgpu.GPUOutOfMemoryError as error:
                raise OutOfMemoryError(f"{self.name} is out of memory") from error
            except self.wgpu.GPUError as error:
                raise DeviceError(f"{self.name} reported: {error}") from error

    # Memory

    def allocate(self, nbytes: int) -> int:
        if nbytes > self.max_bytes:
            raise OutOfMemoryError(
                f"an array takes {nbytes:,} B, and {self.name} binds at most {self.max_bytes:,} B",
                hint="work on the arrays in parts",
            )
        step = max(256, 2 ** nbytes.bit_length() // 16)  # so that near sizes share buffers
        size = min(max(1, ceil_div(nbytes, step)) * step, self.max_bytes)
        with self._using():
            while self._freed:
                address = self._freed.popleft()
                self._idle.setdefault(self._buffers[address].size, []).append(address)
                self._idle_bytes += self._buffers[address].size
            if idle := self._idle.pop(size, None):
                self._idle[size] = idle
                self._idle_bytes -= size
                return idle.pop()
            self._most_used = max(self._most_used, self._all_bytes - self._idle_bytes + size)
            try:
                return self._create(size, idle_bytes=self._most_used)
            except self.wgpu.GPUError:
                return self._create(size, idle_bytes=0)

    def _create(self, size: int, idle_bytes: int) -> int:
        """A new buffer, once no more than so many bytes lie idle."""
        while self._idle_bytes > idle_bytes:
            self.submit()
            for address in self._idle.pop(next(iter(self._idle))):
                buffer = self._buffers.pop(address)
                self._idle_bytes -= buffer.size
                self._all_bytes -= buffer.size
                buffer.destroy()
        if not idle_bytes:  # memory is short, and a destroyed buffer stays until its work is done
            self.queue.on_submitted_work_done_sync()
        usage = self.wgpu.BufferUsage
        buffer = self.device.create_buffer(
            size=size, usage=usage.STORAGE | usage.COPY_SRC | usage.COPY_DST
        )
        address = next(self._addresses)
        self._buffers[address] = buffer
        self._all_bytes += size
        return address

    def free(self, address: int) -> None:
        self._freed.append(address)

    def write(self, address: int, data: NDArray[np.uint8]) -> None:
        """WebGPU copies whole words, and before all the launches of the next submit."""
        data = np.pad(data, (0, -len(data) % 4)) if len(data) % 4 else data
        with self._using():
            if self._launches:
                self.submit()
            self.queue.write_buffer(self._buffers[address], 0, data)
            self._has_writes = True

    def read(self, address: int, nbytes: int) -> NDArray[np.uint8]:
        with self._using():
            self.submit()
            data = self.queue.read_buffer(self._buffers[address], 0, nbytes + -nbytes % 4)
        return np.frombuffer(data, np.uint8, nbytes)

    # Launches

    def load(self, kernel: Kernel, code: bytes) -> Launch:
        kinds = ["storage" if x in kernel.written else "read-only-storage" for x in kernel.buffers]
        entries = [
            {"binding": k, "visibility": self.wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for k, kind in enumerate(["uniform", *kinds])
        ]
        with self._using():
            layout = self.device.create_bind_group_layout(entries=entries)
            pipeline = self.device.create_compute_pipeline(
                layout=self.device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": self.device.create_shader_module(code=code.decode())},
            )
        pack, buffers = argument_format(kernel).pack, len(kernel.buffers)

        def launch(kernel: Kernel, arguments: Sequence[Any], stream: int) -> None:
            data = _HEADER.pack(kernel.grid, 0) + pack(*arguments)
            with self._using():
                group = self._bind(layout, arguments[:buffers], data)
                self._launches.append((pipeline, group, kernel.grid))

        return launch

    def _bind(self, layout: Any, addresses: Sequence[int], data: bytes) -> Any:
        key = layout, *addresses
        bound = self._bound.pop(key, None)
        if bound is None or (bound.data != data and bound.batch == self._batch):
            usage = self.wgpu.BufferUsage.UNIFORM | self.wgpu.BufferUsage.COPY_DST
            uniforms = self.device.create_buffer(size=len(data) + -len(data) % 16, usage=usage)
            starts = (address - address % 2**OFFSET_BITS for address in addresses)
            buffers = [uniforms, *(self._buffers[start] for start in starts)]
            entries = [{"binding": k, "resource": {"buffer": x}} for k, x in enumerate(buffers)]
            group = self.device.create_bind_group(layout=layout, entries=entries)
            bound = _Bound(group, uniforms, b"", self._batch)
        if bound.data != data:
            self.queue.write_buffer(bound.uniforms, 0, data)
        bound.data, bound.batch = data, self._batch
        self._bound[key] = bound  # last, as the most recently used
        if len(self._bound) > MAX_BIND_GROUPS:
            del self._bound[next(iter(self._bound))]
        return bound.group

    def submit(self) -> None:
        with self._using():
            if self._launches or self._has_writes:
                self.queue.submit([self._commands()])

    def _commands(self) -> Any:
        launches, self._launches = self._launches, []
        self._batch += 1
        self._has_writes = False
        encoder = self.device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for pipeline, group, grid in launches:
            rows = max(1, ceil_div(grid, MAX_GROUPS))
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, group)
            compute.dispatch_workgroups(ceil_div(grid, rows), rows)
        compute.end()
        return encoder.finish()

    def seconds(self, work: Callable[[int], None], repeats: int) -> float:
        """By the host's clock, less what it takes to wait for no work at all."""

        def until_done() -> float:
            commands, start = self._commands(), time.perf_counter()
            self.queue.submit([commands])
            self.queue.on_submitted_work_done_sync()
            return time.perf_counter() - start

        with self._using():
            until_done()
            waiting = min(until_done() for _ in range(3))
            for _ in range(repeats):
                work(0)
            return max(until_done() - waiting, 1e-6)
