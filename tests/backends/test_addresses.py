"""Every address is right in the integer widths that a GPU really uses. No GPU is needed."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import refuse
from benchmarks.workloads import WORKLOADS
from refuse.kernel import builder
from refuse.kernel.target import H100
from tests.support import check, examples
from tests.support.dry_runs import dry_run
from tests.support.gpu_addresses import AddressChecker
from tests.support.tangles import LARGE, shapes, tangles


def check_addresses(fn, *calls):
    checker = AddressChecker(H100)
    for plan in dry_run(fn, calls, checker):
        checker.check(plan)
    return checker.checks


def windows(x):
    return sliding_window_view(x, 3, 0)


def test_windows_down_the_rows_of_an_image(device):
    check(windows, np.arange(1080 * 1920, dtype=np.int32).reshape(1080, 1920), device=device)


def circular_windows(x):
    """Its address has a remainder, whose two terms are each far larger than their sum."""
    rows = np.tile(x, (4, 1))[: 3 * (len(x) + 1)].reshape(3, len(x) + 1, -1)
    return np.moveaxis(rows[:, :-1], 0, -1)


@pytest.mark.parametrize("fn", [windows, circular_windows])
@pytest.mark.parametrize("shape", [(1080, 1920), (10_000, 20_000), (70_000, 70_000)])
def test_the_addresses_of_windows(shape, fn):
    assert check_addresses(fn, [refuse.Spec(shape, "int32")])


def test_a_sum_that_wraps_would_be_seen(monkeypatch):
    monkeypatch.setattr(builder, "_adds_without_wrapping", lambda index, steps: True)
    monkeypatch.setattr("refuse.sched.pointwise.choose.choose_patches", lambda *_: None)
    with pytest.raises(AssertionError, match=r"touches x\["):
        check_addresses(circular_windows, [refuse.Spec((10_000, 20_000), "int32")])


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_stay_inside_their_arrays(name):
    case = WORKLOADS[name].case("other")
    plan = refuse.jit(case.function).plan(*case.specs(), arch="sm_90a")
    by_the_copy_engine = all("wgmma" in kernel.scheduler for kernel in plan.kernels)
    assert check_addresses(case.function, case.specs()) or by_the_copy_engine


@settings(max_examples=examples(12))
@given(tangles(), st.lists(shapes(LARGE), min_size=1, max_size=3))
def test_large_strided_arrays(tangle, sizes):
    assert check_addresses(tangle.function(), *map(tangle.specs, sizes))
