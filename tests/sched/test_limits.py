"""Every plan can be launched on its target. No GPU is needed."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import refuse
from benchmarks.workloads import WORKLOADS
from refuse import Spec, nn
from refuse.api import Jitted
from refuse.errors import UnsupportedError
from refuse.kernel.target import GPUS, H100, KB
from tests.support import assert_same, examples
from tests.support.programs import programs, quietly
from tests.support.tangles import LARGE, shapes, tangles

# From the CUDA programming guide: a block's shared memory in KB, and the blocks of a cluster.
LIMITS = {
    "sm_75": (64, 1),
    "sm_80": (163, 1),
    "sm_86": (99, 1),
    "sm_89": (99, 1),
    "sm_90": (227, 16),
    "sm_90a": (227, 16),
    "sm_100": (227, 16),
    "sm_120": (99, 8),
}


def plan_for_every_arch(fn, *args):
    for arch in GPUS:
        shared_kb, cluster = LIMITS[arch]
        for planned in refuse.jit(fn).plan(*args, arch=arch).kernels:
            kernel = planned._scheduled.kernel
            assert planned.shared_bytes <= shared_kb * KB, arch
            assert 0 < kernel.block <= 1024 and 0 < kernel.grid < 2**31, arch
            assert kernel.cluster <= cluster and kernel.grid % kernel.cluster == 0, arch
            assert 8 * len(kernel.buffers + kernel.scalars) + 128 * len(kernel.maps) <= 4 * KB


@pytest.mark.parametrize("size", ["full", "other"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads(name, size):
    case = WORKLOADS[name].case(size)
    plan_for_every_arch(case.function, *case.specs())


@settings(max_examples=examples(25))
@given(st.sampled_from(["everything", "matmuls", "norms"]).flatmap(programs))
def test_random_programs(program):
    fn, args = program.load()
    with quietly():
        try:
            plan_for_every_arch(fn, *args)
        except UnsupportedError:
            assert program.mutates


@settings(max_examples=examples(12))
@given(tangles(), shapes(LARGE))
def test_large_random_programs(tangle, shape):
    plan_for_every_arch(tangle.function(), *tangle.specs(shape))


def gated(x, a, b):
    return nn.silu(x @ a) * (x @ b)


def many_columns(x):
    return [(x + k).argmax(0) for k in range(40)]


def many_transposes(x):
    return [x[k:].T + 1 for k in range(20)]


def many_split_sums(*arrays):
    return [(sum(arrays[k::64]) * arrays[0]).argmax() for k in range(64)]


GREEDY = {
    "gated": (gated, Spec((8, 4096), "f2"), *[Spec((4096, 4096), "f2")] * 2),
    "columns": (many_columns, Spec((4096, 512), "f4")),
    "transposes": (many_transposes, Spec((2048, 2048), "f4")),
    "parameters": (many_split_sums, *[Spec(1 << 24, "f4")] * 190),
}


@pytest.mark.parametrize("name", GREEDY)
def test_programs_that_ask_for_much(name):
    plan_for_every_arch(*GREEDY[name])


def test_a_kernel_that_needs_too_much_is_cut(device):
    x = np.random.default_rng(0).integers(0, 1000, (300, 64)).astype(np.float32)
    small = None if device == "cpu" else replace(H100, shared_bytes=24 * KB)
    assert_same(Jitted(many_columns, device, small)(x), many_columns(x))
    if small:
        kernels = Jitted(many_columns, device, small).plan(x).kernels
        assert len(kernels) > len(Jitted(many_columns, device, H100).plan(x).kernels)
        assert max(kernel.shared_bytes for kernel in kernels) <= 24 * KB


def test_a_kernel_that_cannot_be_cut_takes_other_choices():
    x = np.random.default_rng(0).integers(-3, 4, (256, 256)).astype(np.float16)
    jitted = Jitted(lambda x: x @ x, "sim", replace(H100, shared_bytes=18 * KB))
    assert_same(jitted(x), x @ x, rtol=0)
    assert max(kernel.shared_bytes for kernel in jitted.plan(x).kernels) <= 18 * KB
    assert "left alone, the kernel would need" in " ".join(jitted.plan(x).explain().split())


def test_what_cannot_fit_is_refused():
    x = np.ones((256, 256), np.float16)
    with pytest.raises(refuse.RefuseError, match="B of shared memory, and may have 1,024"):
        Jitted(lambda x: x @ x, "sim", replace(H100, shared_bytes=KB))(x)
    with pytest.raises(refuse.RefuseError, match="blocks, and may have 2,147,483,647"):
        refuse.jit(np.negative).plan(Spec(2**47, "f4"), arch="sm_90a")
    with pytest.raises(ValueError, match="cannot force .*stages.* of shared memory"):
        refuse.jit(gated).force(stages=3).plan(*GREEDY["gated"][1:], arch="sm_86")


def test_sizes_become_parameters_only_while_there_is_room():
    narrow, launched = replace(H100, parameter_bytes=32), []
    jitted = Jitted(lambda x: x[1:] * 3, "sim", narrow)
    with pytest.MonkeyPatch.context() as patch:
        run = refuse.simulator.Simulator.launch
        patch.setattr(
            refuse.simulator.Simulator,
            "launch",
            lambda self, kernel, *rest: launched.append(kernel) or run(self, kernel, *rest),
        )
        for n in (700, 900, 1100):
            x = np.arange(n * 7).reshape(n, 7)[:, :5]
            assert_same(jitted(x), x[1:] * 3)
    assert len(launched) == 3 and max(kernel.parameter_bytes for kernel in launched) <= 32
