"""The everyday programs of the benchmarks give NumPy's results."""

import re

import numpy as np
import pytest

import refuse
from benchmarks.everyday import PROGRAMS
from refuse.api import Jitted
from refuse.dtypes import is_float
from refuse.kernel import TINY
from tests.support import as_tuple, epsilon, widen


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_matches_numpy(name, device):
    case = PROGRAMS[name]["small"]
    args = case.arrays()
    results = as_tuple(Jitted(case.function, device, None if device == "cpu" else TINY)(*args))
    # NumPy rounds 16-bit floats at every step, so it gives the dtypes, and float64 the values.
    dtypes = [result.dtype for result in as_tuple(case.function(*args))]
    precise = as_tuple(case.function(*map(widen, args)))
    for position, (got, dtype, want) in enumerate(zip(results, dtypes, precise, strict=True)):
        assert (got.dtype, got.shape) == (dtype, want.shape)
        tolerance = max(2 * epsilon(dtype), 1e-4) if is_float(dtype) else 0
        want = np.ravel(want).astype(np.float64)
        errors = np.abs(np.ravel(got).astype(np.float64) - want)
        misses = errors[~(errors <= tolerance * (np.abs(want) + np.abs(want).mean()))]
        if case.jumps and position == 0:
            assert case.jumps.excuse(misses, want.size)
        else:
            assert misses.size == 0


def test_a_million_points_meet_a_million_in_little_memory():
    points, weights = refuse.Spec((10**6, 3), "float32"), refuse.Spec((10**6,), "float32")
    for name, arguments in [
        ("gaussian_kernel_sum", (points, points, weights)),
        ("n_body", (points, weights)),
        ("kmeans_assign", (points, points)),
    ]:
        plan = refuse.jit(PROGRAMS[name]["full"].function).plan(*arguments, arch="sm_90a")
        assert plan.bytes_moved < 10**12 // 100


def test_the_roofline_counts_arithmetic():
    x = refuse.Spec((10**5,), "float32")
    plan = refuse.jit(lambda x: np.exp(x[:, None] - x).sum(1)).plan(x, arch="sm_90a")
    assert re.search(r"[\d.]+ ms.* instructions", " ".join(plan.explain().split()))


def test_a_plan_for_sizes_that_vary_has_the_roofline_of_its_call():
    def fn(a, b, v):
        return np.exp(-((a[:, None] - b) ** 2).sum(-1)) @ v

    jitted = refuse.jit(fn, device="sim")
    for n in (40, 41, 50, 57):
        arguments = [np.ones(shape, np.float32) for shape in ((n, 8), (n + 9, 8), (n + 9, 600))]
        jitted(*arguments)
    varying, fixed = (f.plan(*arguments).explain() for f in (jitted, refuse.jit(fn, device="sim")))
    assert "The figures are for" in " ".join(varying.split())
    assert varying.splitlines()[1].startswith(fixed.splitlines()[1])


@pytest.mark.parametrize(
    "name, choice",
    [
        ("blur_5x5", {"unroll": 2}),
        ("kmeans_assign", {"memory_space": "registers"}),
        ("int8_linear_16", {"main_loop": "wgmma"}),
        ("covariance", {"split_k": 7}),
    ],
)
def test_a_choice_that_the_usual_plan_lacks_gets_a_plainer_one(name, choice):
    case, ((topic, value),) = PROGRAMS[name]["full"], choice.items()
    plan = refuse.jit(case.function).force(**choice).plan(*case.specs(), arch="sm_90a")
    assert (topic.replace("_", " "), value) in [x[:2] for k in plan.kernels for x in k.decisions]
