"""The CUDA driver: contexts, modules, memory, streams and launches. Nothing else imports it."""

from __future__ import annotations

import ctypes
import gc
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, lru_cache
from typing import Any

from refuse.errors import ArgumentError, BoundsError, DeviceError, OutOfMemoryError

OLDEST_DRIVER = 12000  # CUDA 12.0, the first to know all the PTX that we write
OLDEST_GPU = 75
ON_THE_CPU = 'pass NumPy arrays, or device="cpu", to run without a GPU'

NON_BLOCKING = 1  # a stream that does not take turns with the default stream
UNTIMED = 2  # an event that only orders work

_lock = threading.RLock()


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
        raise DeviceError(
            f"no NVIDIA driver for CUDA {_dotted(OLDEST_DRIVER)} or later was found",
            hint=ON_THE_CPU,
        ) from error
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
        return OutOfMemoryError(
            "the GPU is out of memory", hint="free some arrays, or use smaller ones"
        )
    if status.name == "CUDA_ERROR_UNSUPPORTED_PTX_VERSION":
        return DeviceError(
            "the NVIDIA driver is too old for this GPU's PTX", hint="update the driver"
        )
    return DeviceError(f"{name} failed with {status.name}")


def version() -> str:
    return _dotted(call("cuDriverGetVersion"))


def count() -> int:
    return call("cuDeviceGetCount")


_devices: dict[int, Device] = {}


def device(ordinal: int) -> Device:
    with _lock:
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
            raise DeviceError(
                f"the {self.name} is sm_{self.capability}, and refuse needs sm_{OLDEST_GPU}",
                hint=ON_THE_CPU,
            )
        self.context = call("cuDevicePrimaryCtxRetain", self.handle)
        self._context_address = int(self.context)
        self._api = api()
        self._total_bytes = call("cuDeviceTotalMem", self.handle)
        self._retired: list[Any] = []
        with self.current():
            self._pool = self._new_pool()
            # Kernels set this word of host memory, so we can read it without waiting for them.
            self.error_address = int(call("cuMemHostAlloc", 4, 0))
        self._error = ctypes.c_int32.from_address(self.error_address)
        self._error.value = 0

    def attribute(self, name: str) -> int:
        return call(
            "cuDeviceGetAttribute",
            getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"),
            self.handle,
        )

    def enter(self) -> bool:
        """Make our context current. If that changed anything, call `leave` afterwards."""
        if int(self._api.cuCtxGetCurrent()[1]) == self._context_address:
            return False
        _unpack("cuCtxPushCurrent", *self._api.cuCtxPushCurrent(self.context))
        return True

    def leave(self) -> None:
        _unpack("cuCtxPopCurrent", *self._api.cuCtxPopCurrent())

    @contextmanager
    def current(self) -> Iterator[None]:
        entered = self.enter()
        try:
            yield
        finally:
            if entered:
                self.leave()

    def run(self, name: str, *args: Any) -> Any:
        with self.current():
            return _unpack(name, *getattr(self._api, name)(*args))

    def synchronize(self) -> None:
        self.run("cuCtxSynchronize")
        self.check_indices()

    def check_indices(self) -> None:
        if self._error.value:
            self._error.value = 0
            raise BoundsError(
                f"an index array was out of bounds in an earlier call on cuda:{self.ordinal}"
            )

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
        kept = cu.cuuint64_t(self._total_bytes // 16)
        call(
            "cuMemPoolSetAttribute",
            pool,
            cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
            kept,
        )
        return pool

    def allocate(self, nbytes: int, stream: int) -> int:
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
            hint="free some arrays, or use smaller ones",
        )

    def _allocate(self, nbytes: int, stream: int) -> int:
        if self._pool is None:
            return int(self.run("cuMemAlloc", nbytes))
        return int(self.run("cuMemAllocFromPoolAsync", nbytes, self._pool, stream))

    def _reclaim(self) -> None:
        """Free the arrays that only reference cycles keep, and what the pool keeps at hand."""
        gc.collect()
        self.run("cuCtxSynchronize")
        if self._pool is not None:
            self.run("cuMemPoolTrimTo", self._pool, 0)

    def free(self, address: int, stream: int) -> None:
        if self._pool is None:
            self.run("cuMemFree", address)
        else:
            self.run("cuMemFreeAsync", address, stream)

    def upload(self, address: int, host: int, nbytes: int, stream: int) -> None:
        """The host memory may change as soon as this returns."""
        self.run("cuMemcpyHtoDAsync", address, host, nbytes, stream)
        self.run("cuStreamSynchronize", stream)

    def fill(self, address: int, nbytes: int, host: int, period: int) -> None:
        """Repeat `period` bytes of host memory."""
        self.upload(address, host, period, 0)
        while period < nbytes:
            self.run(
                "cuMemcpyDtoDAsync", address + period, address, min(period, nbytes - period), 0
            )
            period *= 2

    def download(self, host: int, address: int, nbytes: int, stream: int) -> None:
        self.run("cuMemcpyDtoHAsync", host, address, nbytes, stream)
        self.run("cuStreamSynchronize", stream)
        self.check_indices()

    # Streams

    def record(self, stream: int, flags: int = UNTIMED) -> Any:
        event = self.run("cuEventCreate", flags)
        self.run("cuEventRecord", event, stream)
        return event

    def seconds(self, work: Callable[[int], None], repeats: int) -> float:
        """How long the GPU takes over the launches of `work(stream)`, repeated.

        They are replayed as a CUDA graph, since Python is slower to launch than many are to run.
        """
        mode = self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self.current(), ExitStack() as cleanup:
            call("cuStreamSynchronize", 0)
            stream = int(call("cuStreamCreate", NON_BLOCKING))
            cleanup.callback(call, "cuStreamDestroy", stream)
            call("cuStreamBeginCapture", stream, mode)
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
                events.append(self.record(stream, 0))
                cleanup.callback(call, "cuEventDestroy", events[-1])
            call("cuStreamSynchronize", stream)
            return call("cuEventElapsedTime", *events) / 1e3

    def order(self, earlier: int, later: int) -> None:
        """What `later` is given from now on waits for all that `earlier` has been given."""
        if earlier != later and earlier + later != 1:  # 0 and 1 both name the default stream
            event = self.record(earlier)
            self.run("cuStreamWaitEvent", later, event, 0)
            self.run("cuEventDestroy", event)

    # Modules

    def load(
        self, ptx: bytes, symbol: str, cluster: int, arguments: struct.Struct, maps: int
    ) -> Function:
        cu = api()
        log = bytearray(4096)
        options = [
            cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER,
            cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ]
        with self.current():
            self._unload_retired()
            try:
                module = call("cuModuleLoadDataEx", ptx + b"\0", 2, options, [log, len(log)])
            except DeviceError as error:
                error.add_note(log.rstrip(b"\0").decode(errors="replace"))
                raise
            handle = call("cuModuleGetFunction", module, symbol.encode())
            attributes = cu.CUfunction_attribute
            # Padding for alignment may count as static shared memory, and asking for more fails.
            static = call(
                "cuFuncGetAttribute", attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle
            )
            most = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - static
            call(
                "cuFuncSetAttribute",
                handle,
                attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                most,
            )
            if cluster > 8:
                call(
                    "cuFuncSetAttribute",
                    handle,
                    attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
                    1,
                )
        function = Function(handle, arguments, maps)
        weakref.finalize(function, self._retired.append, module)
        return function

    def _unload_retired(self) -> None:
        """Unload the modules that nothing refers to: rarely, since that needs an idle GPU."""
        with _lock:
            if len(self._retired) >= 256:
                call("cuCtxSynchronize")
                while self._retired:
                    call("cuModuleUnload", self._retired.pop())


class Function:
    """A loaded kernel, which takes `arguments` of 8 bytes each and then some tensor maps."""

    def __init__(self, handle: Any, arguments: struct.Struct, maps: int) -> None:
        self._handle, self._pack, self._count = handle, arguments.pack_into, arguments.size // 8
        self._values = (ctypes.c_uint64 * self._count)()
        first = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_uint64 * (self._count + maps))(
            *range(first, first + arguments.size, 8)
        )
        self._table, self._lock = ctypes.addressof(self._pointers), threading.Lock()
        self._launch = api().cuLaunchKernel

    def launch(
        self,
        grid: int,
        block: int,
        shared: int,
        arguments: Sequence[Any],
        stream: int,
        maps: Sequence[Any] = (),
    ) -> None:
        with self._lock:
            self._pack(self._values, 0, *arguments)
            if maps:
                self._pointers[self._count :] = [each.getPtr() for each in maps]
            (status,) = self._launch(
                self._handle, grid, 1, 1, block, 1, 1, shared, stream, self._table, 0
            )
        if status:
            raise failure("cuLaunchKernel", status)


@lru_cache(4096)
def tensor_map(
    address: int,
    itemsize: int,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
) -> Any:
    """Describe an array to the copy engine, with the 128-byte swizzle. It rounds f32 to TF32."""
    cu = api()
    kind = {1: "UINT8", 2: "UINT16", 4: "TFLOAT32"}[itemsize]
    return call(
        "cuTensorMapEncodeTiled",
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
        len(sizes),
        address,
        [cu.cuuint64_t(n) for n in sizes],
        [cu.cuuint64_t(n * itemsize) for n in strides[1:]],
        [cu.cuuint32_t(n) for n in box],
        [cu.cuuint32_t(1) for _ in box],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
