"""The back end for each device name."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from refuse import driver, emit_cpu, emit_ptx, emit_wgsl
from refuse.errors import ArgumentError, DTypeError
from refuse.index import floor_power
from refuse.kernel import DeviceMemory, Emitter, Kernel, Target
from refuse.kernel.target import GPUS, host, named
from refuse.llvm import native
from refuse.runtime import cpu
from refuse.runtime.devices import PLUGGED_IN, CudaLoader, gpu_of, is_built_in, plugged_in
from refuse.simulator import Simulator


def register_emitter(name: str, emitter: Emitter) -> None:
    """Make `jit(fn, device=name)` hand its kernels to `emitter`.

    They run on the host's arrays, unless it has a `device_memory`.
    """
    if not (isinstance(name, str) and name.isidentifier()):
        raise ArgumentError(f"{name!r} cannot name a device", hint='use one word, such as "mine"')
    if not (
        isinstance(getattr(emitter, "target", None), Target)
        and isinstance(getattr(emitter, "version", 0), str | None)
        and all(callable(getattr(emitter, method, None)) for method in ("translate", "load"))
        and not isinstance(emitter, type)
    ):
        hint = "pass an object with `target`, `version`, `translate` and `load`"
        raise DTypeError(f"{emitter!r} is not an emitter", hint=hint)
    memory = getattr(emitter, "device_memory", None)
    methods = [method for method in vars(DeviceMemory) if not method.startswith("_")]
    if memory is not None and not all(callable(getattr(memory, x, None)) for x in methods):
        raise DTypeError(f"{memory!r} is no device memory", hint=f"it needs {', '.join(methods)}")
    if is_built_in(name) or name.startswith("cuda"):
        raise ArgumentError(f"the device name {name!r} is refuse's own", hint="choose another")
    registered = PLUGGED_IN.setdefault(name, _Registered(name, emitter))
    if not (isinstance(registered, _Registered) and registered.emitter is emitter):
        raise ArgumentError(f"another emitter is registered as {name!r}", hint="choose another")


class _Registered:
    """Someone else's emitter. Its name keeps its entries in the disk cache apart from others'."""

    def __init__(self, name: str, emitter: Emitter) -> None:
        self.name, self.emitter = name, emitter
        self.target, self.load = emitter.target, emitter.load
        self.device_memory = getattr(emitter, "device_memory", None)
        self.version = None if emitter.version is None else f"{name}: {emitter.version}"

    def translate(self, kernel: Kernel) -> bytes:
        code = self.emitter.translate(kernel)
        if not isinstance(code, bytes):
            raise DTypeError(f"{self.name}'s translate gave {type(code).__name__}, and not bytes")
        return code


def target_named(arch: str) -> Target:
    return emitter_for(arch).target


def emitter_for(arch: str) -> Emitter:
    """One that translates for an architecture, which this machine need not have."""
    if arch == "webgpu":
        return _made(emit_wgsl.WgslEmitter, emit_wgsl.WEBGPU)
    return emitter("cpu") if arch == "cpu" else _made(PtxEmitter, named(arch))


def must_translate_each(emitter: Emitter) -> bool:
    """Whether its code may depend on a kernel's grid and the sizes of its buffers."""
    return isinstance(emitter, _Registered) and emitter.version is None


def emitter(device: str, target: Target | None = None) -> Emitter:
    """Always the same object for one device and target, since it is the key to compiled kernels."""
    if not is_built_in(device):
        found = plugged_in(device)
        if isinstance(found, emit_wgsl.WebGpuEmitter) and target not in (None, found.target):
            return _made(emit_wgsl.WebGpuEmitter, found.device_memory, target)
        return found
    if gpu := gpu_of(device):
        return _made(CudaEmitter, gpu, target or describe(gpu))
    return _made(CpuEmitter) if device == "cpu" else _made(Simulator, target or GPUS["sm_90a"])


@cache
def _made(kind: Callable[..., Any], *args: Any) -> Emitter:
    return kind(*args)


@cache
def describe(gpu: driver.Device) -> Target:
    """The newest architecture we know that the GPU runs, with this card's own sizes."""
    known = [target for target in GPUS.values() if target.has.compute_capability <= gpu.capability]
    clock, width = gpu.attribute("MEMORY_CLOCK_RATE"), gpu.attribute("GLOBAL_MEMORY_BUS_WIDTH")
    peak = 2e3 * clock * width / 8  # bytes per second: the clock is in kHz, and both edges count
    newest = known[-1]
    cluster = newest.max_cluster
    if cluster > 1:  # a part of a GPU, or a small one, runs fewer blocks together
        cluster = floor_power(min(cluster, gpu.largest_cluster()))
    return replace(
        newest,
        max_cluster=cluster,
        processors=gpu.attribute("MULTIPROCESSOR_COUNT"),
        resident_threads=gpu.attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
        shared_bytes=gpu.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        cache_bytes=gpu.attribute("L2_CACHE_SIZE"),
        bandwidth=0.9 * peak if peak else newest.bandwidth,  # a copy gets 90% of it
    )


class PtxEmitter:
    loads_ir = False

    def __init__(self, target: Target) -> None:
        self.target = target
        self.version: str | None = f"{native.VERSION} {target.arch}"

    def translate(self, kernel: Kernel) -> bytes:
        return emit_ptx.to_ptx(kernel, self.target).encode()


class CudaEmitter(PtxEmitter):
    def __init__(self, gpu: driver.Device, target: Target) -> None:
        super().__init__(target)
        self.load, self.version = CudaLoader(gpu), f"{self.version} CUDA {driver.version()}"


class CpuEmitter:
    loads_ir = False

    def __init__(self) -> None:
        self.target, self.translate, self.load = host(cpu.CORES), emit_cpu.to_object, cpu.load

    @property
    def version(self) -> str:  # asking loads LLVM
        return f"{native.VERSION} {emit_cpu.features()}"
