"""The benchmark workloads are right, and fuse into as few launches as they should."""

import numpy as np
import pytest

import refuse
from benchmarks.chained_workloads import CHAINED
from benchmarks.workloads import WORKLOADS, instance_norm_bwd
from refuse import Spec, nn
from refuse.dtypes import is_float
from tests.support import as_tuple, assert_same, check, epsilon, widen
from tests.support.chains import Chained


def launches(fn, *specs):
    return len(refuse.jit(fn).plan(*specs, arch="sm_90a").kernels)


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_matches_numpy(name, device):
    case = WORKLOADS[name].case("small")
    args = case.arrays()
    results = as_tuple(refuse.jit(case.function, device=device)(*args))
    # NumPy rounds 16-bit floats at every step, so it gives the dtypes, and float64 the values.
    dtypes = [result.dtype for result in as_tuple(case.function(*args))]
    precise = as_tuple(case.function(*map(widen, args)))
    for result, dtype, values in zip(results, dtypes, precise, strict=True):
        tolerance = max(epsilon(dtype), 1e-5) if is_float(dtype) else 0
        typical = np.abs(values).mean()
        assert_same(result, values.astype(dtype), rtol=tolerance, atol=tolerance * typical)


@pytest.mark.parametrize("size", ["full", "other"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_needs_few_launches(name, size):
    workload = WORKLOADS[name]
    case = workload.case(size)
    assert launches(case.function, *case.specs()) == workload.launches


@pytest.mark.parametrize("name", CHAINED)
@pytest.mark.parametrize("device", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_chained_workload_matches_numpy(device, name):
    case = CHAINED[name].case("small")
    args = case.arrays()
    Chained(case.function, None).check(refuse.jit(case.function, device=device)(*args), args)


def test_instance_norm_backward_with_few_channels_is_one_kernel():
    shape = (2, 4, 128, 128, 128)
    gradient = Spec(shape, "float32", (1, 0, 0, 0, 0))
    per_channel = Spec(shape[:2], "float32")
    x = Spec(shape, "float32")
    assert launches(instance_norm_bwd, gradient, x, per_channel, per_channel) == 1


def sum_and_broadcast(a, b):
    return a + b, np.broadcast_to(a, (9, 5)).reshape(45)


def sum_and_pad(a, b):
    return a + b, np.pad(a, ((4, 4), (0, 0))).reshape(45)


@pytest.mark.parametrize("fn", [sum_and_broadcast, sum_and_pad])
def test_siblings_of_different_shapes_are_one_kernel(fn, device):
    rng = np.random.default_rng(0)
    a, b = rng.random((1, 5), np.float32), rng.random((7, 1, 5), np.float32)
    assert launches(fn, a, b) == 1
    check(fn, a, b, device=device, rtol=0)


# Each takes x of shape (N, C, L), and a weight and bias per channel or per position: C == L.
NORMS = {
    "group_norm": lambda x, w, b: nn.group_norm(x, 4, w, b, 1e-5, return_stats=True),
    "softmax": lambda x, w, b: nn.softmax(x, -1),
    "layer_norm": lambda x, w, b: nn.layer_norm(x, w.shape, w, b),
    "rms_norm": lambda x, w, b: nn.rms_norm(x, w.shape, w),
    "instance_norm": lambda x, w, b: nn.instance_norm(x, weight=w, bias=b),
}


def alone(norm):
    return norm


def with_pointwise_work(norm):
    def fn(x, w, b):
        y, *statistics = as_tuple(norm(np.tanh(x) * 2 + b, w, b))
        return nn.silu(y) + x, *statistics

    return fn


def with_views(norm):
    def fn(x, w, b):
        shifted = np.pad(x[::-1, :, 1:], ((0, 0), (0, 0), (0, 1)))
        y, *statistics = as_tuple(norm(shifted, w, b))
        return y.reshape(len(y), -1, 4).swapaxes(0, 1), *statistics

    return fn


@pytest.mark.parametrize("surround", [alone, with_pointwise_work, with_views])
@pytest.mark.parametrize("name", NORMS)
class TestNorms:
    def test_is_one_kernel(self, name, surround):
        x, vector = Spec((64, 256, 256), "float32"), Spec((256,), "float32")
        assert launches(surround(NORMS[name]), x, vector, vector) == 1

    def test_matches_numpy(self, name, surround, device):
        rng = np.random.default_rng(0)
        args = [rng.standard_normal(shape, np.float32) for shape in [(3, 12, 12), 12, 12]]
        check(surround(NORMS[name]), *args, device=device, atol=1e-5)
