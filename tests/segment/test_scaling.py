"""Planning ten times the ops is about ten times the work.

Work is counted in function calls, which a busy machine does not disturb.
"""

import cProfile
import pstats
from functools import partial, reduce

import numpy as np
import pytest

import refuse
from refuse.kernel.specialize import signature
from refuse.kernel.statements import walk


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
    assert calls_to_plan(program, 2000) < 14 * calls_to_plan(program, 200)


# Programs whose indices and masks could multiply at each step. Each takes a matrix and a length.


def shrinking_writes(x, steps):
    for i in range(steps):
        x[i + 1 :] += 1


def writes_from_both_ends(x, steps):
    for i in range(steps):
        x[: -i - 1] *= 2
        x[:, i + 1 :] += 1


def writes_between_sums(x, steps):
    for i in range(steps):
        x[:, i + 1 :] -= x.sum(1, keepdims=True)


def pads_that_move_nothing(x, steps):
    for i in range(1, steps):
        x = np.pad(x[i:], ((i, 0), (0, 0))) + np.pad(x[:-i], ((0, i), (0, 0)))
    return x


def shuffles(x, steps):
    for i in range(steps):
        x = np.roll(x.reshape([6, 10, 15, 8][i % 4], -1).T, i) + 1
    return x


def softmaxes(x, steps):
    for _ in range(steps):
        x = refuse.nn.softmax(x)
    return x


def long_chain_of_views(x, steps):
    for _ in range(steps * 10):
        x = x[::-1].T
    return x


def statements_and_calls(fn, *specs):
    with cProfile.Profile() as profile:
        kernels = refuse.jit(fn).plan(*specs, arch="sm_90a").kernels
    statements = sum(len(list(walk(kernel._scheduled.kernel.body))) for kernel in kernels)
    return np.array([statements, pstats.Stats(profile).total_calls])


@pytest.mark.parametrize(
    "program",
    [
        shrinking_writes,
        writes_from_both_ends,
        writes_between_sums,
        pads_that_move_nothing,
        shuffles,
        softmaxes,
        long_chain_of_views,
    ],
)
def test_masks_and_indices_do_not_multiply(program):
    spec = refuse.Spec((120, 120), "float32")
    few, many = (statements_and_calls(partial(program, steps=n), spec) for n in (12, 48))
    assert (many < 8 * few).all() and many[1] < 5_000_000


HIGH_RANKS = {
    "sum": lambda x: x.sum(tuple(range(0, x.ndim, 2))),
    "transpose": lambda x: x.transpose(np.random.default_rng(0).permutation(x.ndim)) * 2,
    "roll": lambda x: np.roll(x, 1, tuple(range(x.ndim))) + x,
}


@pytest.mark.parametrize("name", HIGH_RANKS)
def test_divisions_do_not_multiply(name):
    assert statements_and_calls(HIGH_RANKS[name], refuse.Spec((3,) * 18, "f4"))[1] < 2_000_000
    x = np.arange(2**16, dtype=np.int32).reshape((2,) * 16)
    assert np.array_equal(refuse.jit(HIGH_RANKS[name])(x), HIGH_RANKS[name](x))


def test_the_peeled_ends_of_a_row_are_few():
    """The bounds of this row's misalignment are hundreds of times too wide."""

    def fn(x, picks, w):
        rows = np.repeat(x[picks], 4, 0)
        return np.maximum(rows @ w, rows @ rows.mT)

    specs = ((17, 7, 15), "f4"), (1, "i8"), ((4, 15, 7), "f4", (105, 1, 15))
    kernels = refuse.jit(fn).plan(*(refuse.Spec(*x) for x in specs), arch="sm_90a").kernels
    assert max(kernel.llvm.count("\n") for kernel in kernels) < 2000


def heat(x):
    p = np.pad(x, 1)
    return x + 0.1 * (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * x)


def life(x):
    p = np.pad(x, 1)
    around = sum(p[i : i + len(x), j : j + len(x)] for i in range(3) for j in range(3)) - x
    return ((around == 3) | (around == 2) & (x == 1)).astype(x.dtype)


@pytest.mark.parametrize("step", [heat, life])
def test_equal_steps_of_a_padded_stencil_share_a_kernel(step):
    fused = refuse.jit(lambda x: reduce(lambda y, _: step(y), range(60), x))
    kernels = fused.plan(refuse.Spec((64, 64), "float32"), arch="sm_90a").kernels
    assert len({str(signature(kernel._scheduled.kernel)) for kernel in kernels}) == 1
