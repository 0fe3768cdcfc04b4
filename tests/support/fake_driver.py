"""A stand-in for `cuda.bindings.driver`: two GPUs whose memory is the host's.

It is as strict as the driver about contexts: each thread has its own stack of them, and an object
of one cannot be used in another. Kernels run in the simulator, with the bytes that a launch packed.
Its types and enums are those of the real bindings, which also vet every call's arguments.
"""

import ctypes
import functools
import itertools
import re
import threading
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pytest

from refuse import driver
from refuse.jitting.backends import CudaEmitter, PtxEmitter
from refuse.kernel.emitter import argument_format
from refuse.runtime.devices import CudaLoader
from refuse.simulator import Simulator
from tests.support import has_gpu

bindings = pytest.importorskip("cuda.bindings")
real = pytest.importorskip("cuda.bindings.driver")

STATIC_SHARED_BYTES = 1024
DEFAULT_STREAMS = (0, 1)


class Refused(Exception):
    """Ends a call with the status of this name."""


@dataclass
class Gpu:
    name: bytes
    attributes: dict
    total_bytes: int = 1 << 26
    used_bytes: int = 0
    peak_bytes: int = 0
    largest_cluster: int = 16


def gpu(name, major, shared_kb):
    attributes = {
        "COMPUTE_CAPABILITY_MAJOR": major,
        "COMPUTE_CAPABILITY_MINOR": 0,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": shared_kb * 1024,
        "MEMORY_POOLS_SUPPORTED": 1,
        "MULTIPROCESSOR_COUNT": 108,
        "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
        "L2_CACHE_SIZE": 40 << 20,
        "MEMORY_CLOCK_RATE": 2_619_000,
        "GLOBAL_MEMORY_BUS_WIDTH": 5120,
    }
    return Gpu(name, attributes)


@dataclass
class Owned:
    """A module, function, pool, stream, event or allocation, and the GPU that it belongs to."""

    kind: str
    ordinal: int
    content: object = None

    def holds(self, start, nbytes):
        first = self.content.ctypes.data
        return first <= start and start + nbytes <= first + self.content.size


class Launch(NamedTuple):
    ordinal: int
    name: str
    stream: int
    used_bytes: int


def entry(method):
    """A function of the driver: it returns a tuple of a status and its results."""

    @functools.wraps(method)
    def call(self, *args):
        self.vet(method.__name__, args)
        self.calls.append(method.__name__)
        try:
            if method.__name__ in self.failing:
                raise Refused(self.failing[method.__name__])
            result = method(self, *args)
        except Refused as refusal:
            results = real_result_count(method.__name__)
            return (getattr(real.CUresult, f"CUDA_ERROR_{refusal}"), *[None] * results)
        results = () if result is None else result if type(result) is tuple else (result,)
        assert len(results) == real_result_count(method.__name__), method.__name__
        return (real.CUresult.CUDA_SUCCESS, *results)

    return call


@functools.cache
def real_result_count(name):
    returns = getattr(real, name).__doc__.split("Returns\n")[-1].split("See Also")[0]
    return len(re.findall(r"^\s*\w+ : ", returns, re.M))


class FakeDriver:
    vetted = set()

    def __init__(self):
        self.gpus = [gpu(b"Stand-in H100", 9, 227), gpu(b"Stand-in A100", 8, 163)]
        self.version = 13000
        self.failing = {}  # by the name of a function, the status that it gives
        self.calls, self.launches = [], []
        self.waits = []  # pairs of a stream and the one that it waits for
        self.mistakes = []  # kept as well as refused, since a finaliser swallows errors
        self.objects, self.pinned, self.kernels = {}, [], {}
        self.capturing = {}  # by stream, the launches of the graph that it is capturing
        self.blocking = set()  # the streams that take turns with the default stream
        self.idle = threading.Event()  # while it is clear, no event completes
        self.idle.set()
        number, pointer = ctypes.c_int, ctypes.c_void_p
        exchange = ctypes.CFUNCTYPE(number, ctypes.POINTER(number))
        elapsed = ctypes.CFUNCTYPE(number, ctypes.POINTER(ctypes.c_float), pointer, pointer)
        encode = ctypes.CFUNCTYPE(number, pointer, number, number, *[pointer] * 5, *[number] * 4)
        self.symbols = {
            (b"cuThreadExchangeStreamCaptureMode", 10010): exchange(self.exchange_mode),
            (b"cuEventElapsedTime", 2000): elapsed(self.elapsed_time),
            (b"cuTensorMapEncodeTiled", 12000): encode(self.encode_tensor_map),
        }
        self._handles = itertools.count(1000)
        self._thread = threading.local()
        self._may_vet = not has_gpu()

    def __getattr__(self, name):
        if re.match("cu[A-Z]", name):
            raise AttributeError(f"the fake driver has no {name}")
        return getattr(real, name)

    def install(self, monkeypatch):
        monkeypatch.setattr(bindings, "driver", self)
        monkeypatch.setattr(driver, "api", functools.cache(driver.api.__wrapped__))
        monkeypatch.setattr(driver, "_devices", {})
        monkeypatch.setattr(CudaEmitter, "loads_ir", True)  # we simulate it
        load, translate = CudaLoader.__call__, PtxEmitter.translate

        def load_and_tell(loader, compiled, code):
            """PTX cannot run here, so note which kernel it stands for, and on what buffers."""
            if compiled.body:  # a file's has none, and was noted when it was translated
                self.kernels[code] = compiled
            launch = load(loader, compiled, code)

            def launch_and_tell(kernel, *rest):
                self._thread.kernel = kernel
                launch(kernel, *rest)

            return launch_and_tell

        def translate_and_tell(emitter, kernel):
            code = translate(emitter, kernel)
            self.kernels[code] = kernel
            return code

        monkeypatch.setattr(CudaLoader, "__call__", load_and_tell)
        monkeypatch.setattr(PtxEmitter, "translate", translate_and_tell)

    def vet(self, name, args):
        """The real bindings convert their arguments before they find that there is no driver."""
        key = (name, *map(type, args))
        if self._may_vet and key not in self.vetted:
            self.vetted.add(key)
            try:
                getattr(real, name)(*args)
            except RuntimeError:
                return

    def mistake(self, status, what):
        self.mistakes.append(what)
        return Refused(status)

    # Contexts and what belongs to them

    @property
    def stack(self):
        return vars(self._thread).setdefault("stack", [])

    @property
    def current(self):
        if not self.stack:
            raise self.mistake("INVALID_CONTEXT", "no context is current")
        return self.stack[-1]

    def new(self, kind, content=None):
        handle = next(self._handles)
        self.objects[handle] = Owned(kind, self.current, content)
        return handle

    def own(self, kind, handle):
        found = self.objects.get(int(handle))
        if not found or (found.kind, found.ordinal) != (kind, self.current):
            raise self.mistake("INVALID_HANDLE", f"not a {kind} of cuda:{self.current}")
        return found

    def all(self, kind):
        return [each for each in list(self.objects.values()) if each.kind == kind]

    def stream(self, handle):
        if int(handle) not in DEFAULT_STREAMS:
            self.own("stream", handle)
        elif self.blocking & self.capturing.keys():
            raise self.mistake("STREAM_CAPTURE_IMPLICIT", "the default stream spoils a capture")
        return self.current

    def unsafe(self):
        """A call that a capture forbids, unless the thread's mode is relaxed."""
        if self.capturing and getattr(self._thread, "mode", 0) != driver.RELAXED:
            raise self.mistake("STREAM_CAPTURE_UNSUPPORTED", "an unsafe call during a capture")

    def exchange_mode(self, pointer):
        pointer[0], self._thread.mode = getattr(self._thread, "mode", 0), pointer[0]
        return 0

    def elapsed_time(self, milliseconds, start, end):
        milliseconds[0] = 0.25
        return 0

    def encode_tensor_map(self, address, *description):
        return 0 if address % 64 == 0 else int(real.CUresult.CUDA_ERROR_INVALID_VALUE)

    def new_stream(self, ordinal):
        """Another library's stream."""
        handle = next(self._handles)
        self.objects[handle] = Owned("stream", ordinal)
        return handle

    def check_range(self, start, nbytes):
        for memory in self.all("memory"):
            if memory.holds(start, nbytes) and memory.ordinal == self.current:
                return
        raise self.mistake("ILLEGAL_ADDRESS", f"{nbytes} B are not memory of cuda:{self.current}")

    @entry
    def cuInit(self, flags):
        assert flags == 0

    @entry
    def cuDriverGetVersion(self):
        return self.version

    @entry
    def cuGetProcAddress(self, symbol, version, flags):
        return ctypes.cast(self.symbols[symbol, version], ctypes.c_void_p).value, 0

    @entry
    def cuDeviceGetCount(self):
        return len(self.gpus)

    @entry
    def cuDeviceGet(self, ordinal):
        return real.CUdevice(range(len(self.gpus))[ordinal])

    @entry
    def cuDeviceGetName(self, length, device):
        return (self.gpus[int(device)].name + b"\0").ljust(length)

    @entry
    def cuDeviceGetAttribute(self, attribute, device):
        return self.gpus[int(device)].attributes[attribute.name[len("CU_DEVICE_ATTRIBUTE_") :]]

    @entry
    def cuDeviceTotalMem(self, device):
        return self.gpus[int(device)].total_bytes

    @entry
    def cuDevicePrimaryCtxRetain(self, device):
        return real.CUcontext(1 + int(device))

    @entry
    def cuCtxGetCurrent(self):
        return real.CUcontext(1 + self.stack[-1] if self.stack else 0)

    @entry
    def cuCtxPushCurrent(self, context):
        self.stack.append(int(context) - 1)

    @entry
    def cuCtxPopCurrent(self):
        return real.CUcontext(1 + self.stack.pop())

    @entry
    def cuCtxSynchronize(self):
        if self.capturing:
            raise self.mistake("STREAM_CAPTURE_UNSUPPORTED", "a wait for a capturing stream")
        self.stream(0)

    # Memory

    def allocate(self, nbytes):
        self.unsafe()
        owner = self.gpus[self.current]
        if not nbytes:
            raise self.mistake("INVALID_VALUE", "an allocation of no bytes")
        if owner.used_bytes + nbytes > owner.total_bytes:
            raise Refused("OUT_OF_MEMORY")
        owner.used_bytes += nbytes
        owner.peak_bytes = max(owner.peak_bytes, owner.used_bytes)
        padded = np.full(nbytes + 256, 0xFF, np.uint8)
        memory = padded[-padded.ctypes.data % 256 :][:nbytes]
        self.objects[memory.ctypes.data] = Owned("memory", self.current, memory)
        return real.CUdeviceptr(memory.ctypes.data)

    def free(self, address):
        self.unsafe()
        memory = self.own("memory", address).content
        memory[:] = 0xFF
        self.gpus[self.current].used_bytes -= memory.size
        del self.objects[int(address)]

    @entry
    def cuMemGetInfo(self):
        owner = self.gpus[self.current]
        return owner.total_bytes - owner.used_bytes, owner.total_bytes

    @entry
    def cuPointerGetAttribute(self, attribute, address):
        assert attribute.name.endswith("DEVICE_ORDINAL")
        (memory,) = [x for x in self.all("memory") if x.holds(address, 1)]
        return memory.ordinal

    @entry
    def cuMemHostAlloc(self, nbytes, flags):
        self.pinned.append(Owned("pinned", self.current, np.full(nbytes, 0xFF, np.uint8)))
        return self.pinned[-1].content.ctypes.data

    @entry
    def cuMemFreeHost(self, address):
        self.unsafe()
        self.pinned = [each for each in self.pinned if each.content.ctypes.data != address]

    @entry
    def cuMemPoolCreate(self, properties):
        assert self.gpus[self.current].attributes["MEMORY_POOLS_SUPPORTED"]
        assert properties.location.id == self.current
        assert properties.location.type == real.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        assert properties.allocType == real.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        return real.CUmemoryPool(self.new("pool"))

    @entry
    def cuMemPoolSetAttribute(self, pool, attribute, value):
        self.own("pool", pool)

    @entry
    def cuMemPoolTrimTo(self, pool, kept):
        self.own("pool", pool)

    @entry
    def cuMemAlloc(self, nbytes):
        return self.allocate(nbytes)

    @entry
    def cuMemAllocFromPoolAsync(self, nbytes, pool, stream):
        self.own("pool", pool)
        self.stream(stream)
        return self.allocate(nbytes)

    @entry
    def cuMemFree(self, address):
        self.free(address)

    @entry
    def cuMemFreeAsync(self, address, stream):
        self.stream(stream)
        self.free(address)

    @entry
    def cuMemcpyHtoDAsync(self, address, host, nbytes, stream):
        self.stream(stream)
        self.check_range(address, nbytes)
        ctypes.memmove(address, host, nbytes)

    @entry
    def cuMemcpyDtoHAsync(self, host, address, nbytes, stream):
        self.stream(stream)
        self.check_range(address, nbytes)
        ctypes.memmove(host, address, nbytes)

    @entry
    def cuMemcpyDtoDAsync(self, to, address, nbytes, stream):
        self.check_range(to, nbytes)
        self.check_range(address, nbytes)
        ctypes.memmove(to, address, nbytes)

    # Streams

    @entry
    def cuStreamIsCapturing(self, stream):
        if int(stream) in DEFAULT_STREAMS and self.blocking & self.capturing.keys():
            raise Refused("STREAM_CAPTURE_IMPLICIT")  # which spoils nothing
        return real.CUstreamCaptureStatus(int(int(stream) in self.capturing))

    @entry
    def cuStreamSynchronize(self, stream):
        self.unsafe()
        self.stream(stream)

    @entry
    def cuStreamCreate(self, flags):
        return real.CUstream(self.new("stream"))

    @entry
    def cuStreamDestroy(self, stream):
        del self.objects[int(stream)]

    @entry
    def cuStreamBeginCapture(self, stream, mode):
        self.capturing[stream] = []

    @entry
    def cuStreamEndCapture(self, stream):
        return real.CUgraph(self.new("graph", self.capturing.pop(stream)))

    @entry
    def cuGraphInstantiate(self, graph, flags):
        return real.CUgraphExec(self.new("replay", self.own("graph", graph).content.copy()))

    @entry
    def cuGraphLaunch(self, replay, stream):
        launches = self.own("replay", replay).content
        self.stream(stream)
        if isinstance(launches, dict):
            return self.replay(launches.values())
        return self.replay(launches[:1])  # it was captured, and one launch is enough for a clock

    @entry
    def cuGraphCreate(self, flags):
        return real.CUgraph(self.new("graph", {}))

    @entry
    def cuGraphAddKernelNode(self, graph, after, count, description):
        launches = self.own("graph", graph).content
        assert [int(node) for node in after] == list(launches)[-1:]
        launches[node := next(self._handles)] = self.described(description)
        return real.CUgraphNode(node)

    @entry
    def cuGraphKernelNodeSetParams(self, node, description):
        (graph,) = (each for each in self.all("graph") if int(node) in each.content)
        graph.content[int(node)] = self.described(description)

    @entry
    def cuGraphExecKernelNodeSetParams(self, replay, node, description):
        self.own("replay", replay).content[int(node)] = self.described(description)

    def described(self, x):
        sizes = x.gridDimX, x.gridDimY, x.gridDimZ, x.blockDimX, x.blockDimY, x.blockDimZ
        return self.checked(x.func, *sizes, x.sharedMemBytes, x.kernelParams, x.extra)

    @entry
    def cuGraphDestroy(self, graph):
        del self.objects[int(graph)]

    @entry
    def cuGraphExecDestroy(self, replay):
        del self.objects[int(replay)]

    @entry
    def cuEventCreate(self, flags):
        return real.CUevent(self.new("event"))

    @entry
    def cuEventRecord(self, event, stream):
        self.stream(stream)
        self.own("event", event).content = stream

    @entry
    def cuStreamWaitEvent(self, stream, event, flags):
        self.stream(stream)
        if {stream, self.own("event", event).content} & self.capturing.keys():
            raise self.mistake("STREAM_CAPTURE_ISOLATION", "a graph is ordered with other work")
        self.waits.append((stream, self.own("event", event).content))

    @entry
    def cuEventSynchronize(self, event):
        self.unsafe()
        self.own("event", event)
        assert self.idle.wait(10)

    @entry
    def cuEventDestroy(self, event):
        self.own("event", event)
        del self.objects[int(event)]

    # Modules

    @entry
    def cuModuleLoadDataEx(self, image, count, options, values):
        assert image.endswith(b"\0") and count == len(options) == len(values)
        wanted = re.search(rb"\.target sm_(\d+)\d", image)
        major = self.gpus[self.current].attributes["COMPUTE_CAPABILITY_MAJOR"]
        if not wanted or int(wanted[1]) > major:
            log = values[options.index(real.CUjit_option.CU_JIT_ERROR_LOG_BUFFER)]
            log[:16] = b"no usable target"
            raise Refused("INVALID_PTX")
        return real.CUmodule(self.new("module", image[:-1]))

    @entry
    def cuModuleUnload(self, module):
        self.own("module", module)
        del self.objects[int(module)]

    @entry
    def cuModuleGetFunction(self, module, symbol):
        if b".entry " + symbol + b"(" not in self.own("module", module).content:
            raise self.mistake("NOT_FOUND", f"no kernel is called {symbol}")
        attributes = {
            "SHARED_SIZE_BYTES": STATIC_SHARED_BYTES,
            "MAX_DYNAMIC_SHARED_SIZE_BYTES": 48 * 1024 - STATIC_SHARED_BYTES,
            "NON_PORTABLE_CLUSTER_SIZE_ALLOWED": 0,
        }
        return real.CUfunction(self.new("function", (module, attributes)))

    @entry
    def cuFuncGetAttribute(self, attribute, function):
        _, attributes = self.own("function", function).content
        return attributes[attribute.name[len("CU_FUNC_ATTRIBUTE_") :]]

    @entry
    def cuFuncSetAttribute(self, function, attribute, value):
        _, attributes = self.own("function", function).content
        most = self.gpus[self.current].attributes["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"]
        if value > most - STATIC_SHARED_BYTES:
            raise self.mistake("INVALID_VALUE", "more shared memory than there is")
        attributes[attribute.name[len("CU_FUNC_ATTRIBUTE_") :]] = value

    @entry
    def cuOccupancyMaxPotentialClusterSize(self, function, launch):
        _, attributes = self.own("function", function).content
        allowed = 16 if attributes["NON_PORTABLE_CLUSTER_SIZE_ALLOWED"] else 8
        return min(allowed, self.gpus[self.current].largest_cluster)

    @entry
    def cuLaunchKernel(self, function, grid, gy, gz, block, by, bz, shared, stream, table, extra):
        self.stream(stream)
        launch = self.checked(function, grid, gy, gz, block, by, bz, shared, table, extra)
        used = self.gpus[self.current].used_bytes
        self.launches.append(Launch(self.current, launch[2].name, int(stream), used))
        if int(stream) in self.capturing:
            self.capturing[int(stream)].append(launch)
        else:
            self.replay([launch])

    def checked(self, function, grid, gy, gz, block, by, bz, shared, table, extra):
        module, attributes = self.own("function", function).content
        compiled = self.kernels[self.own("module", module).content]
        allowed = 16 if attributes["NON_PORTABLE_CLUSTER_SIZE_ALLOWED"] else 8
        largest_cluster = min(allowed, self.gpus[self.current].largest_cluster)
        if not (
            (gy, gz, block, by, bz, extra) == (1, 1, compiled.block, 1, 1, 0)
            and 0 < grid < 2**31
            and grid % compiled.cluster == 0
            and compiled.cluster <= largest_cluster
            and self._thread.kernel.shared_bytes <= shared
            and shared <= attributes["MAX_DYNAMIC_SHARED_SIZE_BYTES"]
        ):
            raise self.mistake("INVALID_VALUE", "a launch that the kernel does not allow")

        layout = argument_format(compiled)
        pointers = (ctypes.c_void_p * (layout.size // 8)).from_address(table)
        arguments = layout.unpack(b"".join(ctypes.string_at(pointer, 8) for pointer in pointers))
        kernel = replace(self._thread.kernel, grid=grid)
        for buffer, address in zip(kernel.buffers, arguments, strict=False):
            self.check_buffer(buffer, address)
        return module, compiled, kernel, arguments

    def replay(self, graph):
        for module, compiled, kernel, arguments in graph:
            assert int(module) in self.objects
            Simulator().launch(compiled, kernel, arguments, 0)

    def check_buffer(self, buffer, address):
        size = buffer.dtype.itemsize
        if not buffer.span or any(address == each.content.ctypes.data for each in self.pinned):
            return
        if address % 16 != buffer.misalignment * size:
            raise self.mistake("MISALIGNED_ADDRESS", f"{buffer.name} is not aligned as planned")
        start = address + buffer.span.start * size
        lead = start % 16  # vectors may hang over both ends
        self.check_range(start - lead, -(-(lead + buffer.nbytes) // 16) * 16)
