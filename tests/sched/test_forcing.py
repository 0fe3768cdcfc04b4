"""Whatever a decision offers as an alternative gives the right result, and the rest is refused."""

from dataclasses import FrozenInstanceError

import numpy as np
import pytest

import refuse
from refuse import nn
from refuse.api import Jitted
from refuse.kernel.text import as_text
from refuse.sched import SCHEDULERS, Scheduler
from refuse.sched.decisions import Chooser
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


@pytest.mark.parametrize(
    "old, new, value, fn, shapes",
    [
        ("team", "threads_per_row", 16, nn.softmax, [(64, 256)]),
        ("row_home", "memory_space", "global", nn.softmax, [(64, 256)]),
        ("steps", "unroll", 4, np.exp, [(4096, 4096)]),
        ("abreast", "rows_per_block", 8, lambda x: x.sum(0), [(65536, 1024)]),
        ("splits", "split_k", 2, np.matmul, [(256, 4096), (4096, 256)]),
    ],
)
def test_an_older_name_forces_the_same_choice(old, new, value, fn, shapes):
    specs = [refuse.Spec(shape, "float16") for shape in shapes]

    def decided(jitted):
        return {d.topic: d.value for d in jitted.plan(*specs).kernels[0].decisions}

    jitted, topic = refuse.jit(fn), new.replace("_", " ")
    assert decided(jitted)[topic] != value == decided(jitted.force(**{old: value}))[topic]
    assert decided(jitted.force(**{old: value})) == decided(jitted.force(**{new: value}))
    assert decided(jitted.force(**{old: "unheard of"}).force(**{new: value}))[topic] == value


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_is_built_from_its_configuration_alone(name, monkeypatch):
    case, chosen = CASES[name], []
    for kind, (choose, build) in SCHEDULERS.items():

        def keep(view, config, build=build):
            chosen.append((build, view, config))
            return build(view, config)

        monkeypatch.setitem(SCHEDULERS, kind, Scheduler(choose, keep))
    plan = Jitted(case.fn, "sim", case.target).plan(*case.arguments())
    monkeypatch.delattr(Chooser, "decide")
    again = [as_text(x.kernel) for build, view, config in chosen for x in build(view, config)]
    assert {as_text(x.kernel) for x in plan._schedule.kernels} <= set(again)
    with pytest.raises(FrozenInstanceError):
        chosen[0][2].decisions = ()


def test_a_cut_after_a_function_leaves_that_function_whole():
    cut = refuse.jit(lambda x: nn.softmax(x * 2) + 1).force(cut="softmax")
    assert len(cut.plan(X, arch="sm_90a").kernels) == 2


def test_a_forced_cut_adds_a_kernel_and_its_bytes(device):
    whole = refuse.jit(lambda x: np.exp(x).sum(1), device=device)
    cut = whole.force(cut="exp")
    assert (len(whole.plan(X).kernels), len(cut.plan(X).kernels)) == (1, 2)
    assert cut.plan(X).bytes_moved == whole.plan(X).bytes_moved + 2 * X.nbytes
    assert_same(cut(X), np.exp(X).sum(1))
