"""The back end for each device name."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from refuse import driver, emit_ptx
from refuse.emit_cpu import CpuEmitter
from refuse.errors import ArgumentError
from refuse.kernel import Emitter, Kernel, Target
from refuse.kernel.emitter import Launch, argument_format
from refuse.kernel.target import GPUS
from refuse.kernel.tensor import TensorMap
from refuse.llvm import native
from refuse.simulator import Simulator


def check_name(device: object) -> None:
    if device is not None and not re.fullmatch(r"cpu|sim|cuda(:\d+)?", str(device)):
        raise ArgumentError(
            f"unknown device {device!r}", hint='choose "cuda", "cuda:N", "cpu" or "sim"'
        )


def gpu_of(device: str) -> driver.Device | None:
    return driver.device(int(device[5:])) if device.startswith("cuda:") else None


@cache
def emitter(device: str, target: Target | None = None) -> Emitter:
    if gpu := gpu_of(device):
        return CudaEmitter(gpu, target or describe(gpu))
    return CpuEmitter() if device == "cpu" else Simulator(target or GPUS["sm_90a"])


def describe(gpu: driver.Device) -> Target:
    """The newest architecture we know that the GPU runs, with this card's own sizes."""
    known = [target for target in GPUS.values() if target.capability <= gpu.capability]
    clock, width = gpu.attribute("MEMORY_CLOCK_RATE"), gpu.attribute("GLOBAL_MEMORY_BUS_WIDTH")
    return replace(
        known[-1],
        processors=gpu.attribute("MULTIPROCESSOR_COUNT"),
        resident_threads=gpu.attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        shared_bytes=gpu.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        cache_bytes=gpu.attribute("L2_CACHE_SIZE"),
        bandwidth=0.9 * 2e3 * clock * width / 8
        or known[-1].bandwidth,  # a copy gets 90% of the pins
    )


class CudaEmitter:
    def __init__(self, gpu: driver.Device, target: Target) -> None:
        self.gpu, self.target = gpu, target
        self.version: str | None = f"{native.VERSION} {target.arch} CUDA {driver.version()}"

    def translate(self, kernel: Kernel) -> bytes:
        return emit_ptx.to_ptx(kernel, self.target).encode()

    def load(self, kernel: Kernel, code: bytes) -> Launch:
        symbol, arguments = emit_ptx.ENTRY + kernel.name, argument_format(kernel)
        start = self.gpu.load(code, symbol, kernel.cluster, arguments, len(kernel.maps)).launch

        def launch(kernel: Kernel, arguments: Sequence[Any], stream: int) -> None:
            maps = kernel.maps and [
                _encoded(x, arguments[kernel.buffers.index(x.buffer)]) for x in kernel.maps
            ]
            start(kernel.grid, kernel.block, kernel.shared_bytes, arguments, stream, maps)

        return launch


def _encoded(view: TensorMap, address: int) -> Any:
    size = view.buffer.dtype.itemsize
    return driver.tensor_map(address + view.offset * size, size, view.sizes, view.strides, view.box)
