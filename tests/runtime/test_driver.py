"""The driver and the runtime above it, against a fake with two GPUs."""

import copy
import ctypes
import gc
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import refuse
from refuse import driver, nn
from refuse.dtypes import BF16, F32, SHORT_NAMES
from refuse.runtime import tensor_maps
from refuse.runtime.arrays import dlpack
from refuse.sched import link
from tests.support import assert_same, check, synchronize
from tests.support.fake_driver import bindings

X = np.random.default_rng(0).standard_normal((24, 40)).astype(F32)
NO_ARGUMENTS = struct.Struct("")


def centre(x):
    return x - x.mean(-1, keepdims=True)


def works(device="cuda"):
    check(centre, X, device=device, atol=1e-6)


# Contexts


def test_each_gpu_has_its_own_modules_and_memory(cu):
    fused = refuse.jit(centre)
    for name in ("cuda:1", "cuda:0", "cuda:1"):
        y = fused(refuse.to_device(X, name))
        assert name in repr(y)
        assert_same(y.numpy(), centre(X), atol=1e-6)
    assert [launch.ordinal for launch in cu.launches] == [1, 0, 1]
    older, newer = cu.all("module")
    assert (older.ordinal, newer.ordinal) == (1, 0)
    assert b".target sm_80" in older.content and b".target sm_90a" in newer.content


def test_twin_gpus_share_code_and_not_modules(cu):
    cu.gpus[1] = copy.deepcopy(cu.gpus[0])
    works("cuda:0")
    before = refuse.cache_info().compiles
    works("cuda:1")
    assert refuse.cache_info().compiles == before
    assert [module.ordinal for module in cu.all("module")] == [0, 1]


@pytest.mark.parametrize("theirs", [0, 1])
def test_the_callers_context_is_restored(cu, theirs):
    cu.stack.append(theirs)
    works("cuda:1")
    assert cu.stack == [theirs]
    cu.failing["cuLaunchKernel"] = "LAUNCH_FAILED"
    with pytest.raises(refuse.RefuseError, match="cuLaunchKernel failed with CUDA_ERROR_LAUNCH"):
        works("cuda:1")
    assert cu.stack.pop() == theirs


def test_threads_call_and_load_in_the_right_context(cu):
    def several_kernels(x):
        return centre(centre(x).T.cumsum(-1))

    fused = refuse.jit(several_kernels)

    def work(k):
        return fused(refuse.to_device(X + k, f"cuda:{k % 2}")).numpy(), list(cu.stack)

    with ThreadPoolExecutor(4) as pool:
        for k, (y, stack) in enumerate(pool.map(work, range(6))):
            assert_same(y, several_kernels(X + k), atol=1e-4)
            assert not stack
    assert len(cu.launches) == 3 * len(cu.all("module")) > 6


def test_arrays_on_different_devices(cu):
    add = refuse.jit(lambda a, b: a + b)
    first, second = refuse.to_device(X), refuse.to_device(X, "cuda:1")
    with pytest.raises(ValueError, match=r"(?=.*a is on cuda:0)(?=.*b is on cuda:1)"):
        add(first, second)
    with pytest.raises(ValueError, match="b is on cuda:0 and a is on cpu"):
        add(X, first)
    for asked in ("cuda:0", "cpu"):
        with pytest.raises(ValueError, match=f"x is on cuda:1, and device='{asked}'"):
            refuse.jit(centre, device=asked)(second)
    assert_same(add(refuse.to_device(first, "cuda:1"), second).numpy(), X + X)
    assert refuse.to_device(second, "cuda:1") is second


def test_host_arrays_join_device_arrays_if_asked(cu):
    y = refuse.jit(np.add, device="cuda")(X[0], refuse.to_device(X, "cuda:1"))
    assert "cuda:1" in repr(y)
    assert_same(y.numpy(), X[0] + X)


# Failures


def test_no_bindings(cu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(bindings, "driver")
        patch.setitem(sys.modules, "cuda.bindings.driver", None)
        with pytest.raises(refuse.RefuseError, match=r"(?s)cuda-bindings is not installed.*cpu"):
            works()
        works("cpu")
    works()


def test_no_driver(cu):
    def missing(flags):
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    cu.cuInit = missing
    with pytest.raises(refuse.RefuseError, match=r"(?s)no NVIDIA driver.*cpu"):
        refuse.to_device(X)
    works("cpu")
    assert refuse.jit(centre).plan(X, arch="sm_80").kernels


def test_no_gpu(cu):
    cu.failing["cuInit"] = "NO_DEVICE"
    with pytest.raises(refuse.RefuseError, match="no usable GPU: CUDA_ERROR_NO_DEVICE"):
        works()
    cu.failing.clear()
    works()


@pytest.mark.parametrize("first", ["cuInit", "cuCtxGetCurrent"])
def test_a_forked_child_is_told_to_spawn(cu, first):
    if first != "cuInit":
        works()
    cu.failing[first] = "NOT_INITIALIZED"
    with pytest.raises(refuse.RefuseError, match=r"(?s)forked.*spawn"):
        works()


def test_too_old_a_driver(cu):
    cu.version = 11080
    with pytest.raises(refuse.RefuseError, match=r"too old.*CUDA 11\.8.*needs 12\.0"):
        works()
    cu.version, cu.failing["cuModuleLoadDataEx"] = 12000, "UNSUPPORTED_PTX_VERSION"
    with pytest.raises(refuse.RefuseError, match="too old for this GPU's PTX"):
        works()
    cu.failing.clear()
    works()


def test_too_old_a_gpu(cu):
    cu.gpus[1].attributes["COMPUTE_CAPABILITY_MAJOR"] = 6
    with pytest.raises(refuse.RefuseError, match="Stand-in A100 is sm_60, and refuse needs sm_75"):
        works("cuda:1")
    works("cuda:0")


def test_no_such_device(cu):
    for attempt in (works, lambda name: refuse.to_device(X, name)):
        with pytest.raises(refuse.RefuseError, match="no cuda:2: this machine has 2 GPUs"):
            attempt("cuda:2")
    with pytest.raises(ValueError, match="needs a GPU"):
        refuse.to_device(X, "cpu")
    works("cuda:1")


def test_the_drivers_log_explains_bad_ptx(cu):
    with pytest.raises(refuse.RefuseError, match="CUDA_ERROR_INVALID_PTX") as caught:
        driver.device(0).load(b"nonsense", "kernel", 1, NO_ARGUMENTS, 0)
    assert caught.value.__notes__ == ["no usable target"]


@pytest.mark.parametrize("pools", [1, 0])
def test_out_of_memory(cu, pools):
    gpu = cu.gpus[0]
    gpu.total_bytes, gpu.attributes["MEMORY_POOLS_SUPPORTED"] = 4 * X.nbytes, pools
    x = refuse.to_device(X)
    for copies in (4, 1000):
        message = f"{copies * X.nbytes:,} B are wanted, and {3 * X.nbytes:,} of"
        with pytest.raises(MemoryError, match=message) as caught:
            refuse.jit(np.tile)(x, (copies, 1))
        assert isinstance(caught.value, refuse.RefuseError)
    assert gpu.used_bytes == X.nbytes
    works()


def test_garbage_is_collected_before_memory_runs_out(cu):
    cu.gpus[0].total_bytes = X.nbytes
    gc.disable()
    try:
        cycle = [refuse.to_device(X)]
        cycle.append(cycle)
        del cycle
        assert_same(refuse.to_device(X).numpy(), X)
    finally:
        gc.enable()


def test_an_index_out_of_range_is_reported_once(cu):
    take = refuse.jit(lambda x, rows: x[rows], device="cuda")
    good, bad = np.array([3, -24]), np.array([3, 24])
    with pytest.raises(IndexError):
        take(X, bad)
    x, other = refuse.to_device(X), refuse.to_device(X, "cuda:1")
    for notice in (lambda y: y.numpy(), lambda y: take(x, good)):
        y = take(x, refuse.to_device(bad))
        other.numpy()
        with pytest.raises(IndexError, match="earlier call on cuda:0"):
            notice(y)
        assert_same(take(x, good).numpy(), X[good])


# Moving arrays

VIEWS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T,
    "misaligned": lambda x: x.reshape(-1)[3:-2],
    "stepped": lambda x: x[1::2, 1::3],
    "reversed": lambda x: x[::-1, -2::-1],
    "broadcast": lambda x: np.broadcast_to(x[1, 1:], (5, 39)),
    "rank 0": lambda x: x[2, 3, ...],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("dtype", SHORT_NAMES, ids=str)
def test_round_trips(cu, dtype):
    for view in VIEWS.values():
        host = view(np.abs(X * 9).astype(dtype))
        there = refuse.to_device(host)
        assert (there.shape, there.dtype, there.ndim) == (host.shape, dtype, host.ndim)
        back = there.numpy()
        assert_same(back, host, rtol=0)
        assert back.flags.c_contiguous and back.flags.writeable
    del there
    assert cu.gpus[0].used_bytes == 0


def test_to_device_takes_what_numpy_takes(cu):
    assert_same(refuse.to_device([[1, 2]]).numpy(), np.array([[1, 2]]))
    assert_same(refuse.to_device(X.astype(">f4")).numpy(), X)
    with pytest.raises(TypeError, match="complex64"):
        refuse.to_device(X.astype(np.complex64))
    with pytest.raises(TypeError, match=r"\.numpy\(\)"):
        np.asarray(refuse.to_device(X))


def test_a_copy_has_its_own_memory(cu):
    x = refuse.to_device(X, "cuda:1")
    twin = copy.deepcopy(x)
    refuse.jit(lambda x: np.negative(x, out=x))(x)
    assert_same((x.numpy(), twin.numpy()), (-X, X))
    assert "cuda:1" in repr(twin)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [np.int8, BF16, np.float64], ids=str)
def test_host_arrays_keep_their_strides_and_alignment(cu, view, dtype):
    check(lambda x: x + x, VIEWS[view]((X * 9).astype(dtype)), device="cuda", rtol=0)
    assert cu.gpus[0].used_bytes == 0


@pytest.mark.parametrize("view", [view for view in VIEWS if view != "broadcast"])
def test_mutation_is_copied_back(cu, view):
    def update(x):
        x *= 2
        return x

    actual, expected = X.copy(), X.copy()
    given = VIEWS[view](actual)
    assert refuse.jit(update, device="cuda")(given) is given
    update(VIEWS[view](expected))
    assert_same(actual, expected, rtol=0)


def test_tensors_on_the_host_come_back_as_tensors(cu):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X).bfloat16().T
    twice, positive, peak = refuse.jit(lambda x: (x + x, x > 0, x.max()), device="cuda")(x)
    assert torch.equal(twice, x + x) and torch.equal(positive, x > 0) and torch.equal(peak, x.max())
    assert_same(refuse.to_device(x).numpy(), X.astype(BF16).T, rtol=0)


def test_scalars_and_captured_arrays_reach_the_kernel(cu):
    def fn(x, y, scale, shift):
        return x * scale + X, y + shift

    for scale in (0.1, -3.0):
        check(fn, X, X.astype(np.float64), scale, 1e-300, device="cuda:1", atol=1e-6)


def test_one_module_serves_several_shapes(cu):
    for size in (100, 104, 108, 112):
        check(np.negative, X.ravel()[:size], device="cuda")
    assert len(cu.all("module")) == 2


def test_large_shared_memory_and_clusters_are_asked_for(cu):
    x = np.random.default_rng(0).standard_normal((1, 1 << 18)).astype(F32)
    (kernel,) = refuse.jit(nn.softmax, device="cuda").plan(x).kernels
    assert (
        kernel._scheduled.kernel.cluster > 8 and kernel._scheduled.kernel.shared_bytes > 48 * 1024
    )
    check(nn.softmax, x, device="cuda")


@pytest.mark.parametrize("most", [1, 6, 8])
def test_clusters_are_no_larger_than_the_card_runs(cu, most):
    cu.gpus[0].largest_cluster = most
    x = np.random.default_rng(0).standard_normal((1, 1 << 18)).astype(F32)
    plan = refuse.jit(nn.softmax, device="cuda").plan(x)
    assert max(kernel._scheduled.kernel.cluster for kernel in plan.kernels) <= most
    check(nn.softmax, x, device="cuda")


def test_tensor_maps_are_aligned(cu):
    view = "UINT16", 2, (64, 64), (1, 64), (64, 8)
    maps = [tensor_maps._tensor_map.__wrapped__(16 * k, *view) for k in range(20)]
    assert {ctypes.addressof(each) % 64 for each in maps} == {0}


def test_kernels_are_timed_by_what_the_oldest_driver_has(cu):
    (kernel,) = refuse.jit(centre).profile(refuse.to_device(X)).kernels
    assert kernel.seconds == 0.25e-3 / 4


def test_modules_that_nothing_uses_are_unloaded(cu):
    gpu, ptx = driver.device(0), b".target sm_80 .entry k("
    kept = gpu.load(ptx, "k", 1, NO_ARGUMENTS, 0)
    for _ in range(300):
        gpu.load(ptx, "k", 1, NO_ARGUMENTS, 0)
        gpu.tidy()
    assert len(cu.all("module")) < 100
    module, _ = cu.objects[int(kept._handle)].content
    assert int(module) in cu.objects


# Memory


def chain(x):
    for k in range(6):
        x = x.cumsum(k % 2) / 8
    return x


def test_small_intermediates_share_an_allocation(cu):
    x = refuse.to_device(X)
    cu.calls.clear()
    y = refuse.jit(chain)(x)
    assert (len(cu.launches), cu.calls.count("cuMemAllocFromPoolAsync")) == (6, 2)
    assert cu.gpus[0].used_bytes == 2 * X.nbytes
    assert_same(y.numpy(), chain(X), atol=1e-5)


def test_others_are_freed_after_their_last_reader(cu, monkeypatch):
    monkeypatch.setattr(link, "SCRATCH_BYTES", X.nbytes - 1)
    x = refuse.to_device(X)
    y = refuse.jit(chain)(x)
    assert [launch.used_bytes // X.nbytes for launch in cu.launches] == [2, 3, 3, 3, 3, 3]
    assert cu.gpus[0].used_bytes == 2 * X.nbytes
    assert_same(y.numpy(), chain(X), atol=1e-5)


def test_a_fused_norm_allocates_only_its_result(cu):
    refuse.jit(lambda x: nn.gelu(nn.layer_norm(x.T * 2, 24)))(refuse.to_device(X))
    assert cu.gpus[0].peak_bytes == 2 * X.nbytes


def test_partial_sums_are_small_and_freed(cu):
    x = refuse.to_device(np.ones(1 << 21, F32))
    total = refuse.jit(np.sum)(x)
    assert total.numpy() == 1 << 21 and len(cu.launches) == 2
    assert cu.gpus[0].used_bytes == (4 << 21) + 16 < cu.gpus[0].peak_bytes < 1.01 * (4 << 21)


def test_a_repeated_call_on_the_device_neither_waits_nor_copies(cu):
    fused, x = refuse.jit(centre), refuse.to_device(X)
    fused(x)
    cu.calls.clear()
    fused(x)
    work = [name for name in cu.calls if not name.endswith(("Current", "IsCapturing"))]
    assert work == ["cuMemAllocFromPoolAsync", "cuLaunchKernel", "cuMemFreeAsync"]


# Lending memory


@pytest.mark.parametrize("max_version", [None, (1, 0)])
@pytest.mark.parametrize(
    ("dtype", "code"), [("i1", 0), ("u2", 1), ("f2", 2), ("f8", 2), (BF16, 4), ("?", 6)], ids=str
)
def test_dlpack(cu, dtype, code, max_version):
    host = np.abs(X).astype(dtype)
    x = refuse.to_device(host, "cuda:1")
    assert x.__dlpack_device__() == (2, 1)
    capsule = x.__dlpack__(max_version=max_version)
    assert ("dltensor_versioned" in repr(capsule)) == bool(max_version)
    del x  # the capsule keeps the memory

    _, tensor = dlpack._open(capsule)
    assert (tensor.device_type, tensor.device_id, tensor.byte_offset) == (2, 1, 0)
    assert (tensor.code, tensor.bits, tensor.lanes) == (code, 8 * host.itemsize, 1)
    assert tensor.shape[: tensor.ndim] == [24, 40]
    assert not tensor.strides or tensor.strides[:2] == [40, 1]
    assert cu.objects[tensor.data].content.tobytes() == host.tobytes()
    del capsule
    synchronize(1)
    assert cu.gpus[1].used_bytes == 0


def test_dlpack_orders_the_borrowers_stream(cu):
    x, stream = refuse.to_device(X, "cuda:1"), cu.new_stream(1)
    for unordered in (None, 1, -1):
        x.__dlpack__(stream=unordered)
    assert not cu.waits
    x.__dlpack__(stream=stream)
    assert cu.waits == [(stream, 0)] and not cu.all("event")
    cu.calls.clear()
    del x
    assert not cu.calls
    synchronize(1)
    assert cu.calls.index("cuMemFreeHost") < cu.calls.index("cuMemFree")  # which waits for all


def test_lent_memory_does_not_pile_up(cu):
    large = np.zeros(cu.gpus[0].total_bytes // 256, np.uint8)
    for _ in range(20):
        refuse.to_device(large).__dlpack__()
    assert cu.gpus[0].peak_bytes == 5 * large.nbytes
    assert cu.calls.count("cuMemFreeHost") == 3


def test_dlpack_copies_if_asked(cu):
    x = refuse.to_device(X, "cuda:1")
    capsule = x.__dlpack__(copy=True, max_version=(1, 0))
    refuse.jit(lambda x: np.negative(x, out=x))(x)
    header, tensor = dlpack._open(capsule)
    assert (header.flags, tensor.device_type, tensor.device_id) == (2, 2, 1)
    assert cu.objects[tensor.data].content.tobytes() == X.tobytes()
    assert_same(np.from_dlpack(x, device="cpu"), -X)
    for options in ({"copy": False, "dl_device": (1, 0)}, {"dl_device": (2, 0)}):
        with pytest.raises(BufferError):
            x.__dlpack__(**options)


def test_cuda_array_interface(cu):
    x = refuse.to_device(X.T)
    interface = x.__cuda_array_interface__
    address, read_only = interface.pop("data")
    assert cu.objects[address].content.tobytes() == X.T.tobytes() and not read_only
    expected = {"version": 3, "shape": (40, 24), "typestr": "<f4", "strides": None, "stream": 1}
    assert interface == expected
    assert refuse.to_device(X[:0]).__cuda_array_interface__["data"] == (0, False)
