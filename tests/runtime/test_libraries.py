"""Other libraries' arrays on the host, and their protocols against the stand-in driver."""

import gc
import sys
import threading
import weakref
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import refuse
from refuse import driver, nn
from refuse.dtypes import BF16, F32
from refuse.runtime import call, program
from refuse.runtime.arrays import device as device_array, foreign
from tests.support import assert_same, forget_kernels, synchronize

X = np.random.default_rng(0).standard_normal((24, 40)).astype(F32)


def double(x):
    return x + x


def double_in_place(x):
    x += x


# PyTorch


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_tensors_come_back_as_tensors(torch):
    x = torch.from_numpy(X).bfloat16().T[1:]
    y, peak = refuse.jit(lambda x: (x + x, x.max()))(x)
    assert torch.equal(y, x + x) and y.is_contiguous() and torch.equal(peak, x.max())


def test_a_gradient_is_never_lost_silently(torch):
    fused, w = refuse.jit(lambda x, w: x * w), torch.nn.Parameter(torch.ones(40))
    x = torch.from_numpy(X)
    for _ in range(2):  # neither call may borrow the other's plan
        with torch.no_grad():
            assert torch.equal(fused(x, w), x)
        assert torch.allclose(torch.autograd.grad(fused(x, w).sum(), w)[0], x.sum(0), atol=1e-5)
        assert not fused(x, w.detach()).requires_grad
        with pytest.raises(refuse.RefuseError, match="w requires grad"):
            fused(X, w)
    assert fused.plan(x, w).kernels
    assert nn.softmax(w).requires_grad
    with torch.no_grad(), pytest.raises(refuse.RefuseError, match="pass it as an argument"):
        refuse.jit(lambda x: x * w)(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_nor_is_a_tangent(torch):
    fused, x, forward = refuse.jit(double), torch.from_numpy(X), torch.autograd.forward_ad
    with forward.dual_level():
        assert torch.equal(fused(x), x + x)
        with pytest.raises(refuse.RefuseError, match="would lose its gradient"):
            fused(forward.make_dual(x, x))
    with pytest.raises(refuse.RefuseError, match="no strided memory"):
        torch.func.vmap(fused)(x)


def test_autograd_notices_a_write(torch):
    w, x = torch.ones(4, requires_grad=True), torch.ones(4)
    loss = (w * x).sum()
    refuse.jit(double_in_place)(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        y = torch.ones(4)
        refuse.jit(double_in_place)(y)
    assert torch.equal(x, y) and y.sum() == 8


def test_tensors_that_are_not_plain_memory(torch):
    fused, z = refuse.jit(double), torch.ones(4, dtype=torch.complex64) * 1j
    assert torch.equal(fused(z.imag), 2 * z.imag)
    for tensor, why in (
        (z.conj().imag, "negated lazily"),
        (z, "complex64"),
        (torch.eye(4).to_sparse(), "no strided memory"),
        (torch.ones(4, device="meta"), "on meta"),
    ):
        with pytest.raises(refuse.RefuseError, match=why):
            fused(tensor)


# JAX


@pytest.fixture
def jax():
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        yield jax


@pytest.mark.parametrize("dtype", [F32, BF16, np.int8, bool], ids=str)
def test_jax_arrays_come_back_as_jax_arrays(jax, dtype):
    for host in (X.astype(dtype), X[0, 0, ...].astype(dtype), X[:0].astype(dtype)):
        y = refuse.jit(double)(jax.numpy.asarray(host))
        assert isinstance(y, jax.Array)
        assert_same(y, host + host)


def test_jax_takes_a_result_without_a_copy(jax, monkeypatch):
    put, seen = jax.device_put, []
    monkeypatch.setattr(jax, "device_put", lambda x, *a, **k: seen.append(x) or put(x, *a, **k))
    y = refuse.jit(double)(jax.numpy.asarray(X))
    assert y.unsafe_buffer_pointer() == seen[-1].ctypes.data


def test_what_jax_forbids(jax):
    x = jax.numpy.asarray(X)
    with pytest.raises(ValueError, match="read-only"):
        refuse.jit(double_in_place)(x)
    for transform in (jax.jit, jax.grad, jax.vmap):
        with pytest.raises(refuse.RefuseError, match=r"inside jax\.jit"):
            transform(refuse.jit(np.sum))(x)
    assert_same(refuse.jit(lambda y: y + x)(X), X + X)


# DLPack and the CUDA array interface


class ByDLPack:
    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream=None, **options):
        self.streams.append(stream)
        return self.array.__dlpack__(stream=stream, **options)


class ByOldDLPack(ByDLPack):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream)


class ByInterface:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


def test_dlpack_on_the_host():
    x = X.copy()
    for kind in (ByDLPack, ByOldDLPack):
        assert_same(refuse.jit(double)(kind(x.T[1::2])), double(x.T[1::2]))
    refuse.jit(double_in_place)(ByDLPack(x))
    assert_same(x, X + X)
    x.flags.writeable = False
    for lender in (ByDLPack(x), ByOldDLPack(X)):
        with pytest.raises(ValueError, match="read-only"):
            refuse.jit(double_in_place)(lender)
    with pytest.raises(TypeError, match="not supported"):
        refuse.jit(double)(ByDLPack(X.astype(complex)))


def test_dlpack_orders_our_stream_and_we_wait_before_giving_back(cu):
    fused, lender = refuse.jit(double), ByDLPack(refuse.to_device(X, "cuda:1"))
    y = fused(lender)
    assert set(lender.streams) == {1}
    assert "cuStreamSynchronize" in cu.calls[cu.calls.index("cuLaunchKernel") :]
    assert "cuda:1" in repr(y)
    assert_same(y.numpy(), X + X)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_the_interface_orders_streams_both_ways_without_waiting(cu, dtype):
    host, theirs, fused = X.astype(dtype), cu.new_stream(1), refuse.jit(double)
    turned = {"shape": host.T.shape, "strides": host.T.strides}
    lender = ByInterface(refuse.to_device(host, "cuda:1"), stream=theirs, **turned)
    fused(lender)
    cu.calls.clear(), cu.waits.clear()
    y = fused(lender)
    assert cu.waits == [(0, theirs), (theirs, 0)]
    kinds = ("cuStreamWait", "cuStreamSync", "cuLaunch", "cuMemcpy")
    work = [name for name in cu.calls if name.startswith(kinds)]
    assert work == ["cuStreamWaitEvent", "cuLaunchKernel", "cuStreamWaitEvent"]
    assert_same(y.numpy(), double(host.T))


def test_a_lender_lives_until_our_kernels_finish(cu):
    lender, gone = ByInterface(refuse.to_device(X), stream=None), threading.Event()
    weakref.finalize(lender, gone.set)
    cu.idle.clear()
    refuse.jit(double)(lender)
    del lender
    gc.collect()
    assert not gone.is_set() and not cu.waits
    cu.idle.set()
    assert gone.wait(10)


def test_interfaces_that_cannot_be_used(cu):
    x = refuse.to_device(X)
    for changes, why in (
        ({"mask": x}, "masked"),
        ({"strides": (6, 4)}, "whole float32 elements"),
        ({"typestr": ">f4"}, "not supported"),
        ({"data": (x._address, True)}, "read-only"),
    ):
        with pytest.raises(refuse.RefuseError, match=why):
            refuse.jit(double_in_place)(ByInterface(x, **changes))
    with pytest.raises(ValueError, match="x1 is on cuda:0 and x2 is on cuda:1"):
        refuse.jit(lambda x1, x2: x1 + x2)(ByInterface(x), ByDLPack(refuse.to_device(X, "cuda:1")))


# CUDA graphs


@pytest.fixture
def capture(cu, monkeypatch):
    """Runs a function as a library would whose current stream is capturing a graph."""
    monkeypatch.setattr(program, "_in_graphs", set())
    monkeypatch.setattr(call, "_in_graphs", {})

    def capture(action):
        stream = cu.new_stream(0)
        with monkeypatch.context() as patch:
            patch.setattr(device_array.OURS, "stream", lambda ordinal: stream)
            cu.capturing[stream] = []
            try:
                return action(), cu.capturing[stream]
            finally:
                del cu.capturing[stream]

    return capture


def test_a_graph_outlives_the_function_that_was_captured_at_its_first_call(cu, capture):
    x, lent = refuse.to_device(X), [ByInterface(refuse.to_device(X))]

    def first_call():
        lent.clear()
        return refuse.jit(lambda x: x * X)(x)

    y, graph = capture(first_call)
    forget_kernels()
    gc.collect()
    synchronize(0)
    refuse.jit(double_in_place)(x)
    cu.replay(graph)
    assert_same(y.numpy(), 2 * X * X)


def test_retired_memory_waits_until_a_capture_is_over(cu, capture):
    x, gpu, fused = refuse.to_device(X), driver.device(0), refuse.jit(lambda x: x * X + 3)
    for _ in range(driver.MOST_RETIRED):
        gpu.retire("memory", gpu.allocate(16, 0), 16)
    y, graph = capture(lambda: fused(x))
    assert len(gpu._retired) >= driver.MOST_RETIRED
    cu.replay(graph)
    assert_same((y.numpy(), fused(x).numpy()), (X * X + 3,) * 2)
    assert not gpu._retired


@pytest.mark.parametrize("blocking", [False, True])
def test_an_array_that_names_a_capturing_stream_is_captured(cu, blocking):
    x, stream = refuse.to_device(X), cu.new_stream(0)
    cu.blocking = {stream} if blocking else set()
    graph = cu.capturing[stream] = []
    y = refuse.jit(lambda x: x.cumsum(0).sum(1))(ByInterface(x, stream=stream))
    del cu.capturing[stream]
    refuse.jit(double_in_place)(x)
    cu.replay(graph)
    assert len(graph) == 2
    assert_same(y.numpy(), (2 * X).cumsum(0).sum(1), atol=1e-4)


def test_a_device_array_joins_the_capture_of_a_library(cu, monkeypatch):
    x, stream = refuse.to_device(X), cu.new_stream(0)
    monkeypatch.setitem(sys.modules, "cupy", ModuleType("cupy"))
    monkeypatch.setattr(foreign.CUPY, "stream", lambda ordinal: stream)
    graph = cu.capturing[stream] = []
    y = refuse.jit(double)(x)
    with pytest.raises(ValueError, match="x is on the CPU, and a CUDA graph"):
        refuse.jit(double, device="cuda")(X)
    del cu.capturing[stream]
    refuse.jit(double_in_place)(x)
    cu.replay(graph)
    assert_same(y.numpy(), 4 * X)


def test_dropping_an_array_spares_the_capture_of_a_blocking_stream(cu):
    x, stream = refuse.to_device(X), cu.new_stream(0)
    cu.blocking, cu.capturing[stream] = {stream}, []
    del x
    del cu.capturing[stream]
    synchronize(0)
    assert cu.gpus[0].used_bytes == 0


def test_a_call_spares_the_capture_of_another_thread(cu):
    x, gpu = refuse.to_device(X), driver.device(0)
    for _ in range(driver.MOST_RETIRED):
        gpu.retire("memory", gpu.allocate(16, 0), 16)
    cu.capturing[cu.new_stream(0)] = []
    assert_same(refuse.jit(double)(x).numpy(), X + X)
    assert not gpu._retired


def test_a_graph_cannot_take_a_host_array(cu, capture):
    x = refuse.to_device(X)
    with pytest.raises(ValueError, match="b is on the CPU, and a CUDA graph"):
        capture(lambda: refuse.jit(lambda a, b: a + b, device="cuda")(x, X))


def test_a_graph_keeps_the_copy_of_an_attribute_on_the_host(cu, capture):
    x, model, stream = refuse.to_device(X), SimpleNamespace(w=X.copy()), cu.new_stream(0)
    fused = refuse.jit(lambda x: x * model.w)
    fused(ByInterface(x, stream=stream))
    graph = cu.capturing[stream] = []
    y = fused(ByInterface(x, stream=stream))
    model.w += 1
    with pytest.raises(ValueError, match=r"model\.w is on the CPU"):
        fused(ByInterface(x, stream=stream))
    del cu.capturing[stream]
    fused(ByInterface(x, stream=stream))
    gc.collect()
    cu.replay(graph)
    assert len(graph) == 1
    assert_same(y.numpy(), X * X)
