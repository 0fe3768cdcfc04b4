"""PyTorch, CuPy and JAX on a GPU. Slow kernels go first, so that a missing wait shows."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import refuse
from refuse import driver, nn
from refuse.dtypes import BF16, F32
from tests.runtime.test_libraries import ByDLPack, ByInterface, double, double_in_place
from tests.support import assert_same, forget_kernels, succeeds_in_a_fork, synchronize

pytestmark = pytest.mark.gpu
X = np.random.default_rng(0).standard_normal((512, 256)).astype(F32)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def stall(torch, stream=0):
    """Keep a stream busy for about 50 ms."""
    on = torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()
    with torch.cuda.stream(on):
        torch.cuda._sleep(100_000_000)


def several_kernels(x):
    return nn.softmax(x @ x.T / 64).cumsum(0) * X[:, 0], x.sum()


# PyTorch


def test_threads_on_their_own_streams(torch):
    fused = refuse.jit(several_kernels)

    def work(k):
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            source = torch.from_numpy(X * k / 4).cuda()
            x = torch.zeros_like(source)
            fused(x)
            stall(torch, stream.cuda_stream)
            x.copy_(source)
            results = [fused(x) for _ in range(50)]
            assert all(torch.equal(y, results[0][0]) for y, _ in results)
            return [y.cpu().numpy() for y in results[0]]

    with ThreadPoolExecutor(4) as pool:
        for k, results in enumerate(pool.map(work, range(4))):
            assert_same(results, several_kernels(X * k / 4), rtol=1e-3, atol=1e-3)


def test_a_call_does_not_wait(torch):
    fused, x = refuse.jit(several_kernels), torch.from_numpy(X).cuda()
    fused(x)
    for _ in range(10):
        stall(torch)
    fused(x)
    assert not torch.cuda.current_stream().query()


CAPTURED = {
    "several kernels": several_kernels,
    "tensor cores": lambda x: nn.relu(x.astype(np.float16) @ x.T.astype(np.float16)),
    "cluster": lambda x: nn.softmax(x.reshape(1, -1)),
    "gather": lambda x: x[x[:, 0].argmax()] + x,
}


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("name", CAPTURED)
def test_capture_in_pytorchs_graph(torch, name, warm):
    forget_kernels()
    fused, graph = refuse.jit(CAPTURED[name]), torch.cuda.CUDAGraph()
    x = torch.zeros(X.shape, device="cuda")
    if warm:
        fused(x)
    with torch.cuda.graph(graph):
        results = fused(x)
    del fused
    forget_kernels()
    gc.collect()
    synchronize(0)
    x.copy_(torch.from_numpy(X))
    graph.replay()
    torch.testing.assert_close(results, refuse.jit(CAPTURED[name])(x), rtol=0, atol=0)


def test_capture_with_tuning_and_a_device_array(torch):
    fused = refuse.jit(lambda x, y: nn.softmax(x + y), autotune=True)
    x, y, graph = torch.zeros(X.shape, device="cuda"), refuse.to_device(X), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fused(x, y)
    x.copy_(torch.from_numpy(X))
    graph.replay()
    assert_same(result.cpu().numpy(), nn.softmax(X + X))


@pytest.mark.parametrize("warm", [False, True])
def test_capture_of_device_arrays_alone(torch, warm):
    fused, x, graph = refuse.jit(several_kernels), refuse.to_device(X / 2), torch.cuda.CUDAGraph()
    if warm:
        fused(x)
    with torch.cuda.graph(graph):
        results = fused(x)
    refuse.jit(double_in_place)(x)
    graph.replay()
    assert_same([y.numpy() for y in results], several_kernels(X), rtol=1e-3, atol=1e-3)


def test_retired_memory_waits_for_every_stream_and_spares_a_capture(torch):
    gpu, busy, graph = driver.device(0), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    x = torch.zeros(8, device="cuda")
    refuse.jit(lambda x: np.tanh(x) - 7)(refuse.to_device(X)).__dlpack__()
    forget_kernels()
    gc.collect()
    assert {kind for kind, _, _ in gpu._retired} == {"memory", "module"}
    with ThreadPoolExecutor(1) as other, torch.cuda.graph(graph, capture_error_mode="thread_local"):
        x += 1
        other.submit(stall, torch, busy.cuda_stream).result()
        other.submit(gpu._release_retired).result()
        assert other.submit(busy.query).result()
    graph.replay()
    assert x.sum().item() == 8


def test_retired_memory_is_not_freed_under_its_borrower(torch):
    gpu, busy = driver.device(0), torch.cuda.Stream()
    synchronize(0)
    refuse.to_device(X).__dlpack__()
    stall(torch, busy.cuda_stream)
    gpu._release_retired()
    assert busy.query()


def test_a_forked_child_is_told_to_spawn():
    fused, x = refuse.jit(double), refuse.to_device(X)
    fused(x)

    def child():
        with pytest.raises(refuse.RefuseError, match="spawn"):
            fused(x)

    assert succeeds_in_a_fork(child)


def test_a_captured_tensor_is_watched(torch):
    x, weight = torch.ones(4, device="cuda"), torch.arange(4.0, device="cuda")
    fused = refuse.jit(lambda x: x * weight)
    assert fused(x).tolist() == fused(x).tolist() == [0, 1, 2, 3]
    weight += 1
    with pytest.warns(refuse.RefuseWarning, match="weight changed"):
        fused(x)


def test_gpu_memory_stays_flat(torch):
    fused, x = refuse.jit(several_kernels), torch.from_numpy(X).cuda()
    fused(x)
    before = torch.cuda.memory_allocated()
    for _ in range(1000):
        fused(x)
    assert torch.cuda.memory_allocated() <= before


def test_running_out_of_memory(torch):
    fused = refuse.jit(lambda x: x[:, None] + x)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        fused(torch.ones(1 << 19, device="cuda"))
    assert isinstance(caught.value, refuse.RefuseError)
    assert fused(torch.ones(4, device="cuda")).sum() == 32


def test_tensors_on_two_devices(torch):
    with pytest.raises(ValueError, match="a is on cuda:0 and b is on cpu"):
        refuse.jit(lambda a, b: a + b)(torch.ones(4, device="cuda"), torch.ones(4))


def test_a_device_array_is_lent_in_order(torch, cupy):
    fused, x = refuse.jit(double), refuse.to_device(X)
    fused(x)
    for k, borrow in enumerate((torch.from_dlpack, cupy.from_dlpack, cupy.asarray), 2):
        with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
            x = refuse.to_device(X * k)
            stall(torch)
            y = fused(x)
            theirs = borrow(y)
            assert theirs.__cuda_array_interface__["data"][0] == y._address
            del y
            assert_same(np.array(theirs.tolist(), F32), double(X * k))


# CuPy


@pytest.mark.parametrize("dtype", [F32, np.float16, np.int8, bool], ids=str)
def test_cupy_arrays_come_back_as_cupy_arrays(cupy, dtype):
    host = (X * 9).astype(dtype)
    for view in (lambda x: x, lambda x: x.T[::-2, 1:], lambda x: x[:0], lambda x: x[1, 1, ...]):
        y = refuse.jit(double)(view(cupy.asarray(host)))
        assert type(y) is cupy.ndarray and y.flags.c_contiguous
        assert_same(y.get(), double(view(host)))


def test_cupy_and_pytorch_on_different_streams(torch, cupy):
    def add_into(a, b):
        b += a

    fused, theirs = refuse.jit(add_into), cupy.cuda.Stream(non_blocking=True)
    with torch.cuda.stream(torch.cuda.Stream()), theirs:
        a, b = torch.ones(1024, device="cuda"), cupy.zeros(1024, F32)
        fused(a, b)
        b *= 2
        stall(torch, theirs.ptr)
        b *= 2
        fused(a, b)
        assert (b.get() == 5).all()
        stall(torch, torch.cuda.current_stream().cuda_stream)
        fused(a, b)
        assert (b.get() == 6).all()


def test_capture_in_cupys_graph(cupy):
    fused, stream = refuse.jit(several_kernels), cupy.cuda.Stream(non_blocking=True)
    with stream:
        x = cupy.zeros(X.shape, F32)
        fused(x)
        stream.begin_capture()
        results = fused(x)
        graph = stream.end_capture()
        x.set(X)
        graph.launch()
        assert_same([y.get() for y in results], several_kernels(X), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("as_ours", [False, True])
def test_other_arrays_in_cupys_graph(cupy, non_blocking, as_ours):
    fused, stream = refuse.jit(several_kernels), cupy.cuda.Stream(non_blocking=non_blocking)
    ours, dropped = refuse.to_device(X * 0), refuse.to_device(X)
    with stream:
        x = cupy.asarray(ours)
        fused(ours if as_ours else ByInterface(x))
        stream.begin_capture()
        results = fused(ours if as_ours else ByInterface(x))
        del dropped
        graph = stream.end_capture()
        x.set(X)
        graph.launch()
        stream.synchronize()
    assert_same([y.numpy() for y in results], several_kernels(X), rtol=1e-3, atol=1e-3)


def test_a_copy_by_dlpack(cupy):
    x = refuse.to_device(X)
    copy = cupy.from_dlpack(x, copy=True)
    refuse.jit(double_in_place)(x)
    assert_same((copy.get(), np.from_dlpack(x, device="cpu")), (X, X + X))


@pytest.mark.parametrize("lender", [ByInterface, ByDLPack])
def test_an_unknown_library_on_its_own_stream(torch, cupy, lender):
    fused, theirs = refuse.jit(double_in_place), cupy.cuda.Stream(non_blocking=True)
    with theirs:
        x = cupy.zeros(1024, F32)
        fused(lender(x))
        x += 1
        stall(torch, theirs.ptr)
        x += 1
        fused(lender(x))
        assert (x.get() == 4).all()
        stall(torch)
        fused(lender(x))
        assert (x.get() == 8).all()


# JAX


@pytest.mark.parametrize("dtype", [F32, BF16, np.int8, bool], ids=str)
def test_jax_arrays_come_back_as_jax_arrays(jax, dtype):
    for host in (X.astype(dtype), X[0, 0, ...].astype(dtype), X[:0].astype(dtype)):
        x = jax.numpy.asarray(host)
        y = refuse.jit(double)(x)
        assert isinstance(y, jax.Array) and y.devices() == x.devices()
        assert_same(y, host + host)


def test_jax_takes_a_result_without_a_copy(jax, monkeypatch):
    adopt, seen = jax.numpy.from_dlpack, []
    monkeypatch.setattr(jax.numpy, "from_dlpack", lambda x: seen.append(x) or adopt(x))
    assert refuse.jit(double)(jax.numpy.asarray(X)).unsafe_buffer_pointer() == seen[0]._address


def test_jax_and_refuse_wait_for_each_other(jax, torch):
    fused, add = refuse.jit(double), jax.jit(lambda x, n: x + n)
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 300, lambda _, y: y[::-1] + 1, x))
    zeros = jax.numpy.zeros(1 << 24, F32)
    for n in range(3):
        assert (np.asarray(fused(slow(add(zeros, n)))) == 2 * (300 + n)).all()
        stall(torch)
        y = fused(add(zeros, n))  # whose argument JAX would at once reuse for these
        others = [add(zeros, -1) for _ in range(4)]
        assert (np.asarray(add(y, others[0])) == 2 * n - 1).all()


def test_jax_may_donate_an_argument_after_the_call(jax, torch):
    fused, overwrite = refuse.jit(double), jax.jit(lambda x: x * 0, donate_argnums=0)
    for _ in range(2):
        x = jax.numpy.asarray(X)
        stall(torch)
        y = fused(x)
        assert_same((overwrite(x), y), (X * 0, X + X))
