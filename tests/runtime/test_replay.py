"""A long program runs as a CUDA graph, and follows its arguments as plain launches do."""

import gc

import numpy as np
import pytest

import refuse
from refuse.errors import DeviceError
from refuse.runtime.executable import LONG
from tests.support import assert_same, synchronize


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    return request.getfixturevalue("cu") if request.param == "fake" else None


def balanced(x, total, sign):
    for step in range(LONG):
        x = np.cumsum(x, step % 2) / 8
    total += x
    return x, np.copysign(x, sign)


def data(seed, rows=8):
    return np.random.default_rng(seed).random((rows, 16), np.float32)


def test_it_follows_arguments_and_leaves_earlier_results_alone(gpu):
    fused, total, expected = refuse.jit(balanced), refuse.to_device(data(0) * 0), data(0) * 0
    signs = [1.0, 0.0, 0.0, -0.0, 0.0, -1.0]
    inputs = [refuse.to_device(data(k)) for k in range(len(signs))]
    results = [fused(x, total, sign) for x, sign in zip(inputs, signs, strict=True)]
    for k, (result, sign) in enumerate(zip(results, signs, strict=True)):
        for got, want in zip(result, balanced(data(k), expected, sign), strict=True):
            assert_same(got.numpy(), want, rtol=1e-5)
    assert_same(total.numpy(), expected, rtol=1e-5)
    assert gpu is None or gpu.calls.count("cuGraphLaunch") == 4


def test_each_size_has_its_own_graph(gpu):
    fused = refuse.jit(balanced)
    for rows in (8, 9, 10) * 4:
        x = data(rows, rows)
        got, _ = fused(refuse.to_device(x), refuse.to_device(x), 1.0)
        assert_same(got.numpy(), balanced(x, x.copy(), 1.0)[0], rtol=1e-5)


@pytest.mark.parametrize("call", ["cuGraphAddKernelNode", "cuGraphInstantiate"])
def test_a_graph_that_fails_to_be_made_is_made_later(cu, call):
    fused, total = refuse.jit(balanced), refuse.to_device(data(0))
    x, y = refuse.to_device(data(1)), refuse.to_device(data(2))
    fused(x, total, 1.0), fused(x, total, 1.0)
    cu.failing[call] = "OUT_OF_MEMORY"
    with pytest.raises(DeviceError):
        fused(x, total, 1.0)
    cu.failing.clear()
    assert_same(fused(y, total, 1.0)[0].numpy(), balanced(data(2), data(0), 1.0)[0], rtol=1e-5)


def test_the_graph_goes_with_its_function(cu):
    fused, x = refuse.jit(balanced), refuse.to_device(data(1))
    for _ in range(3):
        fused(x, refuse.to_device(data(0)), 1.0)
    assert len(cu.all("replay")) == len(cu.all("graph")) == 1
    del fused
    gc.collect()
    synchronize(0)
    assert not cu.all("replay") + cu.all("graph")


@pytest.mark.gpu
def test_it_joins_a_capture_of_pytorch():
    torch = pytest.importorskip("torch")
    fused, x, total = refuse.jit(balanced), torch.rand(8, 16).cuda(), torch.zeros(8, 16).cuda()
    for _ in range(4):
        fused(x, total, 1.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result, _ = fused(x, total, 1.0)
    x.copy_(torch.from_numpy(data(3)))
    graph.replay()
    assert_same(result.cpu().numpy(), balanced(data(3), data(0), 1.0)[0], rtol=1e-5)
