"""Planning ten times the ops is about ten times the work.

Work is counted in function calls, which a busy machine does not disturb.
"""

import cProfile
import pstats

import numpy as np
import pytest

import refuse


def long_chain(x, ops):
    for step in range(ops // 2):
        x = x * 1.5 + step
    return x


def many_outputs(x, ops):
    return [x * step + 1 for step in range(ops // 2)]


def stacked_norms(x, ops):
    for _ in range(ops // 5):
        x = x / np.sqrt((x * x).sum(axis=1, keepdims=True) + 1)
    return x


def many_kernels(x, ops):
    for step in range(ops // 10):
        x = np.maximum(x @ x * 0.5 + step, 0) + x
        x = (x - x.max(axis=0)) * 2 + x.T
    return x


def calls_to_plan(program, ops):
    jitted = refuse.jit(lambda x: program(x, ops))
    with cProfile.Profile() as profile:
        plan = jitted.plan(refuse.Spec((256, 256), "float32"), arch="sm_90a")
        assert plan.kernels
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("program", [long_chain, many_outputs, stacked_norms, many_kernels])
def test_planning_is_linear(program):
    calls_to_plan(program, 20)  # imports what is imported on first use
    assert calls_to_plan(program, 5000) < 14 * calls_to_plan(program, 500)
