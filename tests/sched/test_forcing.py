"""Whatever a decision offers as an alternative gives the right result, and the rest is refused."""

import numpy as np
import pytest

import refuse
from refuse import nn
from refuse.api import Jitted
from tests.sched.test_schedules import outcome
from tests.support import assert_same, widen
from tests.support.schedule_cases import CASES

X = np.random.default_rng(0).standard_normal((64, 256)).astype(np.float32)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("device", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_nearest_alternative_of_each_decision_is_right(name, device):
    case = CASES[name]
    jitted = Jitted(case.fn, device, case.target)
    usual = outcome(jitted, case.arguments())
    for decision in jitted.plan(*case.arguments()).kernels[0].decisions:
        if not decision.others or (decision.topic, device) == ("registers", "sim"):
            continue
        try:
            forced = outcome(jitted.force(**{decision.topic: decision.others[0]}), case.arguments())
        except refuse.RefuseError as error:  # it also meets another kernel, which cannot take it
            assert "cannot force" in str(error)
            continue
        for got, want in zip(forced, usual, strict=True):
            scale = np.abs(widen(np.asarray(want))).max() * (8e-3 if got.itemsize == 2 else 4e-6)
            assert_same(got, want, atol=float(scale))


@pytest.mark.parametrize(
    "choice, cause",
    [
        ({"threads": 100}, "power of two"),
        ({"lanes": 3}, "lanes"),
        ({"memory_space": "disk"}, "here it can be 'registers'"),
        ({"tile": "64x64"}, "no kernel of this plan makes such a choice"),
        ({"cut": "tanh"}, "no later work reads a value made there"),
    ],
)
def test_an_impossible_choice_is_refused_with_its_cause(choice, cause):
    with pytest.raises(refuse.RefuseError, match=cause):
        refuse.jit(nn.softmax, device="sim").force(**choice)(X)


def test_a_cut_after_a_function_leaves_that_function_whole():
    cut = refuse.jit(lambda x: nn.softmax(x * 2) + 1).force(cut="softmax")
    assert len(cut.plan(X, arch="sm_90a").kernels) == 2


def test_a_forced_cut_adds_a_kernel_and_its_bytes(device):
    whole = refuse.jit(lambda x: np.exp(x).sum(1), device=device)
    cut = whole.force(cut="exp")
    assert (len(whole.plan(X).kernels), len(cut.plan(X).kernels)) == (1, 2)
    assert cut.plan(X).bytes_moved == whole.plan(X).bytes_moved + 2 * X.nbytes
    assert_same(cut(X), np.exp(X).sum(1))
