"""Every plan keeps to WebGPU's default limits. Only the last tests need an adapter."""

import re
from functools import reduce

import numpy as np
import pytest

import refuse
from benchmarks.workloads import WORKLOADS
from refuse import Spec, nn
from refuse.dtypes import F32
from refuse.emit_wgsl import default_emitter
from refuse.emit_wgsl.device import MAX_GROUPS
from refuse.errors import ArgumentError, OutOfMemoryError, ShapeError, UnsupportedError
from refuse.kernel import statements as st
from tests.support import assert_same
from tests.support.webgpu import within_defaults


def fitting_plan(fn, *specs):
    plan = refuse.jit(fn).plan(*specs, arch="webgpu")
    for kernel in (each._scheduled.kernel for each in plan.kernels):
        assert kernel.block <= 256 and kernel.shared_bytes <= 16384 and len(kernel.buffers) <= 8
        assert kernel.cluster == 1
        assert not any(isinstance(x, st.Shuffle | st.CopyAsync) for x in st.walk(kernel.body))
    return plan


@pytest.mark.parametrize("size", ["full", "other"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_fits(name, size):
    case = WORKLOADS[name].case(size)
    fitting_plan(case.function, *case.specs())


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(1, 64, 512, 512), (2, 320, 64, 64), (8, 512, 128, 128)])
def test_group_norm_with_three_outputs_is_not_cut(shape, channels_last):
    _, c, h, w = shape
    x = Spec(shape, F32, (c * h * w, 1, c * w, c) if channels_last else None)
    vector = Spec((c,), F32)
    plan = fitting_plan(
        lambda *args: nn.group_norm(args[0], 32, *args[1:], return_stats=True), x, vector, vector
    )
    assert len(plan._schedule.segmentation.segments) == 1


def pairwise(xs):
    half = len(xs) // 2
    return xs[0] if len(xs) == 1 else pairwise(xs[:half]) * 0.5 + pairwise(xs[half:]).T


MANY_ARRAYS = {
    "a sum": sum,
    "a tree": pairwise,
    "a reduction": lambda xs: reduce(np.maximum, xs[:8]).argmax(0),
    "a scan": lambda xs: sum(xs[:8]).cumsum(),
    "results": lambda xs: [xs[0] * k for k in range(20)],
    "a result on the way": lambda xs: (y := xs[0] * 2, y + sum(xs[:7])),
    "a gather": lambda xs: sum(xs[1:8])[(xs[0] > 0).astype(np.int32)],
    "an epilogue": lambda xs: xs[0] @ xs[1] + sum(xs[2:]),
    "a concatenation": lambda xs: np.concatenate([sum(xs[k::3]) for k in range(3)]) + 1,
    "a norm": lambda xs: nn.softmax(sum(xs[:6])) * sum(xs[6:12]),
}


@pytest.mark.parametrize("device", ["sim", pytest.param("webgpu", marks=pytest.mark.webgpu)])
@pytest.mark.parametrize("name", MANY_ARRAYS)
def test_a_kernel_with_too_many_buffers_is_cut(name, device):
    fn, arrays = MANY_ARRAYS[name], list(np.random.default_rng(0).standard_normal((20, 8, 8), F32))
    assert len(fitting_plan(fn, arrays).kernels) > 1
    assert_same(within_defaults(fn, device)(arrays), fn(arrays), atol=1e-5)


def test_a_cut_is_as_late_as_it_can_be_and_says_why():
    plan = fitting_plan(sum, [Spec((100,), F32)] * 13)
    assert len(plan.kernels) == 2
    assert len(fitting_plan(sum, [Spec((100,), F32)] * 7).kernels) == 1
    assert "room for 7 of a kernel's 8 buffers" in " ".join(plan.explain().split())


def test_a_gather_that_cannot_be_cut_is_refused():
    gather = refuse.jit(lambda x, indices: x[tuple(indices)])
    with pytest.raises(ShapeError, match="(?s)9 buffers.*test_limits.py.*index by fewer arrays"):
        gather.plan(Spec((2,) * 6, F32), [Spec((5,), "int32")] * 6, arch="webgpu")


def test_a_choice_that_would_not_fit_is_refused():
    with pytest.raises(ArgumentError, match="cannot force threads"):
        refuse.jit(np.exp).force(threads=512).plan(Spec((9999,), F32), arch="webgpu")
    with pytest.raises(ArgumentError, match="65,536 B of shared memory, and may have 16,384"):
        transpose = refuse.jit(lambda x: x.T.copy()).force(tile=128)
        transpose.plan(Spec((512, 512), F32), arch="webgpu")


def test_no_variable_takes_the_name_of_a_type():
    """A counter that was numbered i32 would hide the type."""
    for kernel in fitting_plan(nn.softmax, Spec((4, 99999), F32)).kernels:
        assert "for (var" in kernel.wgsl and not re.search(r"\b(var|let) [iuf]\d", kernel.wgsl)


def test_a_plan_shows_the_code_that_it_has():
    hostile = {"x\n} fn main() {": Spec((64, 64), F32)}
    fn = refuse.jit(lambda arrays: nn.softmax(*arrays.values()))
    plan = fn.plan(hostile, arch="webgpu")
    assert plan.kernels[0].wgsl.count("fn main(") == 1
    assert "on webgpu" in plan.explain() and "nominal speed" in " ".join(plan.explain().split())
    assert "WGSL" in plan.to_html() and "LLVM IR" not in plan.to_html()
    for kernel, listing in [(plan.kernels[0], "ptx"), (plan.kernels[0], "llvm")]:
        with pytest.raises(UnsupportedError, match="this plan is for webgpu"):
            getattr(kernel, listing)
    with pytest.raises(UnsupportedError, match='arch="webgpu"'):
        _ = fn.plan(hostile, arch="sm_80").kernels[0].wgsl


@pytest.mark.webgpu
def test_a_large_grid_is_folded():
    x = np.arange(32 * (MAX_GROUPS + 2) - 5, dtype=np.int32)
    expected = x + 1

    def increment(x):
        x += 1  # which a block that ran twice would show

    fn = refuse.jit(increment, device="webgpu").force(threads=32, lanes=1, unroll=1)
    assert fn.plan(x).kernels[0].grid[0] > MAX_GROUPS
    fn(x)
    assert_same(x, expected)


@pytest.mark.webgpu
def test_an_array_past_the_binding_limit_is_refused():
    most = default_emitter().device_memory.max_bytes
    grow = refuse.jit(lambda x: np.broadcast_to(x, most // 4 + 1) + 1, device="webgpu")
    with pytest.raises(OutOfMemoryError, match=f"takes {most + 4:,} B, .* at most {most:,} B"):
        grow(np.ones(1, F32))
    assert refuse.jit(np.sum, device="webgpu")(np.ones(5, F32)) == 5
