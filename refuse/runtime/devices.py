"""Devices by name, and loading code on each."""

import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from refuse import driver
from refuse.concurrency import COMPILER_LOCK
from refuse.errors import ArgumentError
from refuse.kernel import DeviceMemory, Emitter, Kernel
from refuse.kernel.emitter import ENTRY, Launch, argument_format
from refuse.kernel.library import LibraryCall
from refuse.runtime.executable import Code
from refuse.runtime.resizing import launch_library
from refuse.runtime.tensor_maps import encoded

_BUILT_IN = re.compile(r"cpu|sim|cuda(:\d+)?")
PLUGGED_IN: dict[str, Emitter] = {}  # the emitters that are known only by their protocol

Load = Callable[[Kernel, bytes], Launch]
_loaded: weakref.WeakKeyDictionary[Code, dict[Load, Launch]] = weakref.WeakKeyDictionary()


def is_built_in(device: str) -> bool:
    return bool(_BUILT_IN.fullmatch(device))


def check_name(device: object) -> None:
    others = dict.fromkeys(("webgpu", *PLUGGED_IN))
    if device is not None and not (is_built_in(str(device)) or str(device) in others):
        names = ", ".join(f'"{name}"' for name in ("cuda", "cuda:N", "cpu", "sim", *others))
        raise ArgumentError(f"unknown device {device!r}", hint=f"choose one of {names}")


def gpu_of(device: str) -> driver.Device | None:
    return driver.device(int(device[5:])) if device.startswith("cuda:") else None


def loader(device: str) -> Load:
    if gpu := gpu_of(device):
        return CudaLoader(gpu)
    return _built_in(device) if is_built_in(device) else plugged_in(device).load


def plugged_in(device: str) -> Emitter:
    """The emitter of a device that is not built in. "webgpu" is ours, unless a user's took it."""
    if device == "webgpu" and device not in PLUGGED_IN:
        from refuse.emit_wgsl import default_emitter

        with COMPILER_LOCK:
            PLUGGED_IN.setdefault(device, default_emitter())
    return PLUGGED_IN[device]


def memory_of(device: str) -> DeviceMemory | None:
    """Its emitter's own, if it has any."""
    return None if is_built_in(device) else getattr(plugged_in(device), "device_memory", None)


@cache
def _built_in(device: str) -> Load:
    """These two are imported only if they are used."""
    if device == "cpu":
        from refuse.runtime.cpu import load

        return load
    from refuse.simulator import Simulator

    return Simulator().load


def launcher(code: Code | LibraryCall, load: Load) -> Launch:
    """Code is loaded once, and stays so for as long as an executable or a cache holds it."""
    if isinstance(code, LibraryCall):
        return partial(launch_library, code)
    loaded = _loaded.setdefault(code, {})
    if load not in loaded:
        loaded[load] = load(code.kernel, code.text)
    return loaded[load]


@dataclass(frozen=True)
class CudaLoader:
    gpu: driver.Device

    def __call__(self, kernel: Kernel, code: bytes) -> Launch:
        symbol, arguments = ENTRY + kernel.name, argument_format(kernel)
        start = self.gpu.load(code, symbol, kernel.cluster, arguments, len(kernel.maps)).launch
        places = [kernel.buffers.index(x.buffer) for x in kernel.maps]

        def launch(kernel: Kernel, arguments: Sequence[Any], stream: int) -> None:
            maps: Sequence[Any] = ()
            if places:
                maps = [encoded(x, arguments[k]) for x, k in zip(kernel.maps, places, strict=True)]
            start(kernel.grid, kernel.block, kernel.shared_bytes, arguments, stream, maps)

        return launch
