"""CUDA's contexts, memory, streams, modules and launches. Only this file imports its bindings."""

from __future__ import annotations

import ctypes
import gc
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache, lru_cache
from typing import Any

from refuse.concurrency import DRIVER_LOCK, submit
from refuse.errors import ArgumentError, BoundsError, DeviceError, OutOfMemoryError

OLDEST_DRIVER = 12000  # CUDA 12.0, the first to know all the PTX that we write
OLDEST_GPU = 75
ON_THE_CPU = 'pass NumPy arrays, or device="cpu", to run without a GPU'
USE_LESS = "free some arrays, or use smaller ones"

NON_BLOCKING = 1  # a stream that does not take turns with the default stream
SLEEPING = 1  # an event for which a thread waits without spinning
UNTIMED = 2  # an event that only orders work
RELAXED = 2  # the capture mode in which a thread may allocate and wait
MOST_RETIRED = 256  # handles, after which releasing them is worth a wait
PORTABLE_CLUSTER = 8  # blocks: every GPU that has clusters runs so many

_EMPTY_KERNEL = b".version 7.8 .target sm_90 .address_size 64 .visible .entry empty() { ret; }"

_RELEASES = {
    "memory": "cuMemFree",
    "module": "cuModuleUnload",
    "graph": "cuGraphDestroy",
    "replay": "cuGraphExecDestroy",
}
Items = Sequence[Any]


@cache
def api() -> Any:
    """The driver's functions, once it is known to work."""
    try:
        from cuda.bindings import driver as cu
    except ImportError as error:
        raise DeviceError("the package cuda-bindings is not installed", hint=ON_THE_CPU) from error
    try:
        (status,) = cu.cuInit(0)
    except Exception as error:  # the bindings' error for a missing library has changed over time
        message = f"no NVIDIA driver for CUDA {_dotted(OLDEST_DRIVER)} or later was found"
        raise DeviceError(message, hint=ON_THE_CPU) from error
    if status.name == "CUDA_ERROR_NOT_INITIALIZED":
        raise failure("cuInit", status)
    if status:
        raise DeviceError(f"the NVIDIA driver has no usable GPU: {status.name}", hint=ON_THE_CPU)
    _, found = cu.cuDriverGetVersion()
    if found < OLDEST_DRIVER:
        raise DeviceError(
            f"the NVIDIA driver is too old: it supports CUDA {_dotted(found)}, "
            f"and refuse needs {_dotted(OLDEST_DRIVER)}",
            hint=f"update the driver, or {ON_THE_CPU}",
        )
    return cu


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def call(name: str, *args: Any) -> Any:
    return _unpack(name, *getattr(api(), name)(*args))


def _unpack(name: str, status: Any, *results: Any) -> Any:
    if status:
        raise failure(name, status)
    return results[0] if len(results) == 1 else results


def failure(name: str, status: Any) -> DeviceError:
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        return OutOfMemoryError("the GPU is out of memory", hint=USE_LESS)
    if status.name == "CUDA_ERROR_UNSUPPORTED_PTX_VERSION":
        return DeviceError("the NVIDIA driver is too old for this GPU's PTX", hint="update it")
    if status.name == "CUDA_ERROR_NOT_INITIALIZED":
        return DeviceError(
            "a forked process cannot use the GPU once its parent has",
            hint='start it with multiprocessing.get_context("spawn")',
        )
    if status.name == "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT":
        return DeviceError(
            "the default stream cannot be used while a blocking stream captures a CUDA graph",
            hint="call the function once before the capture, and copy no arrays during it",
        )
    return DeviceError(f"{name} failed with {status.name}")


def procedure(name: bytes, since: int, *types: Any) -> Callable[..., int]:
    """A function as CUDA `since` had it, for the few that the bindings cannot call as we need."""
    address, _ = call("cuGetProcAddress", name, since, 0)
    return ctypes.CFUNCTYPE(ctypes.c_int, *types)(int(address))


def version() -> str:
    return _dotted(call("cuDriverGetVersion"))


def count() -> int:
    return call("cuDeviceGetCount")


def ordinal_of(address: int) -> int:
    """The GPU that some memory belongs to."""
    attribute = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return call("cuPointerGetAttribute", attribute, address)


_devices: dict[int, Device] = {}


def device(ordinal: int) -> Device:
    with DRIVER_LOCK:
        if ordinal not in _devices:
            if not 0 <= ordinal < count():
                raise ArgumentError(f"there is no cuda:{ordinal}: this machine has {count()} GPUs")
            _devices[ordinal] = Device(ordinal)
        return _devices[ordinal]


class Device:
    """One GPU and its primary context, which PyTorch, CuPy and JAX share with us."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self.handle = ordinal, call("cuDeviceGet", ordinal)
        self.name = call("cuDeviceGetName", 256, self.handle).split(b"\0")[0].decode()
        major, minor = (self.attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.capability = 10 * major + minor
        if self.capability < OLDEST_GPU:
            message = f"the {self.name} is sm_{self.capability}, and refuse needs sm_{OLDEST_GPU}"
            raise DeviceError(message, hint=ON_THE_CPU)
        self.context = call("cuDevicePrimaryCtxRetain", self.handle)
        self._context_address = int(self.context)
        self._api = api()
        self._total_bytes = call("cuDeviceTotalMem", self.handle)
        self._stream_object = lru_cache(256)(self._api.CUstream)  # making one takes 0.6 us
        pointer = ctypes.c_void_p
        self._exchange_mode = procedure(b"cuThreadExchangeStreamCaptureMode", 10010, pointer)
        self._retired: list[tuple[str, Any, int]] = []
        self._is_untidy = False
        self._keeper = ThreadPoolExecutor(1, "refuse")
        with Current(self):
            self._pool = self._new_pool()
            # Kernels set this word of host memory, so we can read it without waiting for them.
            self.error_address = int(call("cuMemHostAlloc", 4, 0))
        self._error = ctypes.c_int32.from_address(self.error_address)
        self._error.value = 0

    def attribute(self, name: str) -> int:
        attribute = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return call("cuDeviceGetAttribute", attribute, self.handle)

    def enter(self) -> bool:
        """Make our context current. If that changed anything, call `leave` afterwards."""
        status, current = self._api.cuCtxGetCurrent()
        if status:
            raise failure("cuCtxGetCurrent", status)
        if int(current) == self._context_address:
            return False
        _unpack("cuCtxPushCurrent", *self._api.cuCtxPushCurrent(self.context))
        return True

    def leave(self) -> None:
        _unpack("cuCtxPopCurrent", *self._api.cuCtxPopCurrent())

    def run(self, name: str, *args: Any) -> Any:
        with Current(self):
            return _unpack(name, *getattr(self._api, name)(*args))

    def check_indices(self) -> None:
        """Raise if a kernel has met an index out of range since the last check."""
        if self._error.value:
            self._error.value = 0
            message = f"an index array was out of bounds in an earlier call on cuda:{self.ordinal}"
            raise BoundsError(message)

    # Memory

    def _new_pool(self) -> Any:
        """A pool of our own, which keeps some freed memory at hand and returns the rest."""
        if not self.attribute("MEMORY_POOLS_SUPPORTED"):
            return None
        cu = api()
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.ordinal
        pool = call("cuMemPoolCreate", properties)
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        call("cuMemPoolSetAttribute", pool, threshold, cu.cuuint64_t(self._total_bytes // 16))
        return pool

    def allocate(self, nbytes: int, stream: int | None) -> int:
        """Memory for work on one stream, or on any."""
        nbytes = max(16, -(-nbytes // 16) * 16)  # so that a vector over the last element fits
        if nbytes <= self._total_bytes:  # or a pool would take all there is before it gave up
            with suppress(OutOfMemoryError):
                return self._allocate(nbytes, stream)
            self._reclaim()
            with suppress(OutOfMemoryError):
                return self._allocate(nbytes, stream)
        free, total = self.run("cuMemGetInfo")
        raise OutOfMemoryError(
            f"cuda:{self.ordinal} is out of memory: {nbytes:,} B are wanted, "
            f"and {free:,} of {total:,} B are free",
            hint=USE_LESS,
        )

    def _allocate(self, nbytes: int, stream: int | None) -> int:
        if self._pool is None or stream is None:
            return int(self.run("cuMemAlloc", nbytes))
        return int(self.run("cuMemAllocFromPoolAsync", nbytes, self._pool, stream))

    def _reclaim(self) -> None:
        """Free the arrays that only reference cycles keep, and what the pool keeps at hand."""
        gc.collect()
        self._release_retired()
        with Current(self):
            if self._pool is not None and not self._is_default_stream_barred():
                self.run("cuStreamSynchronize", 0)
                self.run("cuMemPoolTrimTo", self._pool, 0)

    def free(self, address: int, nbytes: int) -> None:
        """Free memory that only the default stream has used."""
        if self._pool is None:
            self.run("cuMemFree", address)
            return
        with Current(self):
            if self._is_default_stream_barred():
                self.retire("memory", address, nbytes)
            else:
                _unpack("cuMemFreeAsync", *self._api.cuMemFreeAsync(address, 0))

    def retire(self, kind: str, handle: Any, nbytes: int = 0) -> None:
        """Note one of the `_RELEASES` that nothing refers to, and any stream may still be using.

        Releasing it needs an idle GPU. Finalisers call this, and must not wait for that: they run
        at any time, even in the middle of someone's graph capture.
        """
        self._retired.append((kind, handle, nbytes))
        are_many = len(self._retired) >= MOST_RETIRED
        if are_many or sum(size for _, _, size in self._retired) > self._total_bytes // 64:
            self._is_untidy = True

    def tidy(self) -> None:
        """Release what is retired, if that is much. The caller must not be capturing a graph."""
        if self._is_untidy:
            self._release_retired()

    def _release_retired(self) -> None:
        with DRIVER_LOCK:
            self._is_untidy = False
            idle = [self._retired.pop() for _ in range(len(self._retired))]
        # We do not know the streams. Freeing pinned memory waits for the work of them all, and
        # unlike cuCtxSynchronize it leaves alone a capture that another thread is making.
        self.run("cuMemFreeHost", self.run("cuMemHostAlloc", 1, 0))
        for kind, handle, _ in idle:
            self.run(_RELEASES[kind], handle)

    def upload(self, address: int, host: int, nbytes: int, stream: int) -> None:
        """The host memory may change as soon as this returns."""
        self.run("cuMemcpyHtoDAsync", address, host, nbytes, stream)
        self.run("cuStreamSynchronize", stream)

    def copy(self, address: int, source: int, nbytes: int) -> None:
        self.run("cuMemcpyDtoDAsync", address, source, nbytes, 0)

    def download(self, host: int, address: int, nbytes: int, stream: int) -> None:
        self.run("cuMemcpyDtoHAsync", host, address, nbytes, stream)
        self.run("cuStreamSynchronize", stream)
        self.check_indices()

    # Streams

    def new_stream(self) -> int:
        return int(self.run("cuStreamCreate", NON_BLOCKING))

    def is_capturing(self, stream: int) -> bool:
        """Whether launches on the stream are going into a CUDA graph."""
        _, capture = self._api.cuStreamIsCapturing(self._stream_object(stream))
        return bool(capture)

    def _is_default_stream_barred(self) -> bool:
        """While a blocking stream captures a graph, work on the default one would spoil it."""
        error, _ = self._api.cuStreamIsCapturing(self._stream_object(0))
        return bool(error)

    def keep(self, things: object, stream: int) -> None:
        """Keep objects alive until the stream has done all that it has been given."""

        def wait(event: Any, things: object) -> None:
            self.run("cuEventSynchronize", event)
            self.run("cuEventDestroy", event)

        submit(self._keeper, wait, self.record(stream, UNTIMED | SLEEPING), things)

    def record(self, stream: int, flags: int = UNTIMED) -> Any:
        event = self.run("cuEventCreate", flags)
        self.run("cuEventRecord", event, stream)
        return event

    def order(self, earlier: int, later: int) -> None:
        """What `later` is given from now on waits for all that `earlier` has been given."""
        are_both_default = {earlier, later} == {0, 1}  # which has two names
        if earlier != later and not are_both_default:
            event = self.record(earlier)
            self.run("cuStreamWaitEvent", later, event, 0)
            self.run("cuEventDestroy", event)

    # Modules

    def load(
        self, ptx: bytes, symbol: str, cluster: int, arguments: struct.Struct, maps: int
    ) -> Function:
        with Current(self):
            module = _load_module(ptx)
            handle, _ = self._function(module, symbol, cluster > PORTABLE_CLUSTER)
        function = Function(self, handle, arguments, maps)
        weakref.finalize(function, self.retire, "module", module)
        return function

    def largest_cluster(self) -> int:
        """How many blocks can form a cluster on this card, if each fills an SM."""
        with Current(self), ExitStack() as cleanup:
            module = _load_module(_EMPTY_KERNEL)
            cleanup.callback(call, "cuModuleUnload", module)
            launch = self._api.CUlaunchConfig()
            handle, launch.sharedMemBytes = self._function(module, "empty", large_clusters=True)
            launch.gridDimX, launch.gridDimY, launch.gridDimZ = 1024, 1, 1
            launch.blockDimX, launch.blockDimY, launch.blockDimZ = 1024, 1, 1
            return call("cuOccupancyMaxPotentialClusterSize", handle, launch)

    def _function(self, module: Any, symbol: str, large_clusters: bool) -> tuple[Any, int]:
        """A kernel that may have all the shared memory there is, and how much that is."""

        def attribute(name: str) -> Any:
            return getattr(self._api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")

        handle = call("cuModuleGetFunction", module, symbol.encode())
        # Padding for alignment may count as static shared memory, and asking for more fails.
        static = call("cuFuncGetAttribute", attribute("SHARED_SIZE_BYTES"), handle)
        most = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - static
        call("cuFuncSetAttribute", handle, attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES"), most)
        if large_clusters:
            call("cuFuncSetAttribute", handle, attribute("NON_PORTABLE_CLUSTER_SIZE_ALLOWED"), 1)
        return handle, most


class Current:
    """In this block a GPU's context is current, and our calls are no part of any graph capture."""

    def __init__(self, gpu: Device) -> None:
        self.gpu, self.mode = gpu, ctypes.byref(ctypes.c_int(RELAXED))

    def __enter__(self) -> None:
        self.entered = self.gpu.enter()
        self.gpu._exchange_mode(self.mode)

    def __exit__(self, *error: object) -> None:
        self.gpu._exchange_mode(self.mode)
        if self.entered:
            self.gpu.leave()


def _load_module(ptx: bytes) -> Any:
    option, log = api().CUjit_option, bytearray(4096)
    options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    try:
        return call("cuModuleLoadDataEx", ptx + b"\0", 2, options, [log, len(log)])
    except DeviceError as error:
        error.add_note(log.rstrip(b"\0").decode(errors="replace"))
        raise


class Function:
    """A loaded kernel, which takes `arguments` of 8 bytes each and then some tensor maps."""

    def __init__(self, gpu: Device, handle: Any, arguments: struct.Struct, maps: int) -> None:
        self._handle, self._pack, self._count = handle, arguments.pack_into, arguments.size // 8
        self._values = (ctypes.c_uint64 * self._count)()
        first = ctypes.addressof(self._values)
        addresses = range(first, first + arguments.size, 8)
        self._pointers = (ctypes.c_uint64 * (self._count + maps))(*addresses)
        self._table, self._lock = ctypes.addressof(self._pointers), threading.Lock()
        self._launch, self._stream_object = api().cuLaunchKernel, gpu._stream_object

    def launch(
        self, grid: int, block: int, shared: int, arguments: Items, stream: Any, maps: Items = ()
    ) -> None:
        """In place of a stream, a node of a graph may take the launch: see `Replay`."""
        with self._lock:
            self._pack(self._values, 0, *arguments)
            if maps:
                self._pointers[self._count :] = [ctypes.addressof(each) for each in maps]
            if callable(stream):
                return stream(self._handle, grid, block, shared, self._table)
            on = self._stream_object(stream)
            result = self._launch(self._handle, grid, 1, 1, block, 1, 1, shared, on, self._table, 0)
        if result[0]:
            raise failure("cuLaunchKernel", result[0])
        return None
