"""The `webgpu` back end: kernel IR to WGSL, which runs on any GPU through `wgpu`, or in a browser.

It is an emitter like any that a user could register, and knows nothing of the rest of the compiler.
"""

from dataclasses import replace
from functools import cache

from refuse.emit_wgsl.device import Device, open_device
from refuse.emit_wgsl.lower import to_wgsl
from refuse.kernel import Capabilities, Kernel, Target
from refuse.kernel.target import KB

__all__ = ["WEBGPU", "WebGpuEmitter", "WgslEmitter", "default_emitter", "to_wgsl"]

# The limits that every WebGPU device has. None says how large or how fast it is, so we plan for a
# large one: a small one loses little by getting more blocks than it needs.
WEBGPU = Target(
    arch="webgpu",
    processors=128,
    max_threads=256,
    max_block=256,
    shared_bytes=16 * KB,
    row_shared_bytes=16 * KB,
    max_cluster=1,
    portable_cluster=1,
    max_buffers=8,
    bandwidth=5e11,
    sm_flops=1e11,
    is_nominal=True,
    capabilities=Capabilities(fast_exp=True, shuffles=False, float64=False, lane_stores=False),
)


class WgslEmitter:
    """Translates, which needs no device."""

    loads_ir = False

    def __init__(self, target: Target) -> None:
        self.target = target
        self.version: str | None = f"WGSL {target.has}"

    def translate(self, kernel: Kernel) -> bytes:
        return to_wgsl(kernel, self.target).encode()


class WebGpuEmitter(WgslEmitter):
    """Runs on a device too, for whose own limits it plans unless it is given a target."""

    def __init__(self, device: Device, target: Target | None = None) -> None:
        super().__init__(target or describe(device))
        self.device_memory, self.load = device, device.load


def describe(device: Device) -> Target:
    limits = device.limits
    block = min(
        limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]
    )
    return replace(
        WEBGPU,
        max_threads=min(block, Target.max_threads),
        max_block=block,
        capabilities=replace(WEBGPU.has, lane_stores=device.api == "Vulkan"),  # which promises more
        shared_bytes=limits["max-compute-workgroup-storage-size"],
        max_buffers=min(
            limits["max-storage-buffers-per-shader-stage"],
            limits["max-bindings-per-bind-group"] - 1,
        ),
    )


@cache
def default_emitter() -> WebGpuEmitter:
    return WebGpuEmitter(open_device())
