"""Gradients of random programs and of random chains. A failure prints the program."""

import random
from functools import partial

import numpy as np
import pytest

import refuse
from refuse.api import Jitted
from refuse.kernel import TINY
from refuse.kernel.target import GPUS
from refuse.passes.chains import find
from tests.support import as_tuple, epsilon, examples, widen
from tests.support.interpreter import run
from tests.support.random_chains import random_chain
from tests.support.random_gradients import random_gradient

gpu, webgpu = pytest.mark.gpu, pytest.mark.webgpu


def seeds(first, count):
    return range(first, first + examples(count))


@pytest.mark.parametrize(
    ("device", "target", "dtype", "numbers"),
    [
        ("sim", None, "f8", seeds(0, 12)),
        ("sim", TINY, "f8", seeds(1000, 12)),
        ("cpu", None, "f8", seeds(2000, 12)),
        pytest.param("webgpu", None, "f4", seeds(3000, 4), marks=webgpu),
        *(pytest.param("cuda", None, "f8", seeds(n, 10), marks=gpu) for n in (4000, 5000)),
        pytest.param("cuda", TINY, "f4", seeds(6000, 10), marks=gpu),
    ],
)
def test_a_gradient_matches_finite_differences(device, target, dtype, numbers):
    for seed in numbers:
        program = random_gradient(seed)
        try:
            program.check(partial(Jitted, device=device, target=target), np.dtype(dtype))
        except Exception as error:
            error.add_note(f"seed {seed}:\n{program.source}")
            raise


def chain_gradients(function):
    def loss(q, k, v, *rest):
        results = (x for x in as_tuple(function(q, k, v, *rest)) if x.dtype.kind not in "bi")
        weights = lambda x: (np.arange(x.size, like=x).reshape(x.shape) % 7 - 2) / 4  # noqa: E731
        return sum((x * weights(x).astype(np.float32)).sum() for x in results)

    return refuse.grad(loss, (0, 1, 2))


@pytest.mark.parametrize(
    ("device", "targets", "numbers"),
    [
        ("sim", [TINY, GPUS["sm_90a"], GPUS["sm_80"]], seeds(0, 5)),
        ("cpu", [None], seeds(1000, 6)),
        *(
            pytest.param("cuda", [None, None, GPUS["sm_80"]], seeds(n, 8), marks=gpu)
            for n in range(3000, 7000, 1000)
        ),
    ],
)
def test_a_chains_gradient_matches_the_unfused_one(device, targets, numbers, monkeypatch):
    monkeypatch.setattr(find, "LIBRARY_BYTES", 0)
    monkeypatch.setattr("refuse.sched.chain.profit.Profit.pays", True)
    for seed in numbers:
        program, target = random_chain(seed), random.Random(-seed).choice(targets)
        gradients = chain_gradients(program.function)
        expected = run(gradients, *map(widen, program.arguments))
        if not all(np.isfinite(x).all() for x in expected):  # a row is all masked
            continue
        try:
            found = Jitted(gradients, device, target)(*program.arguments)
            largest = max(np.abs(x).max() for x in expected)
            for ours, exact in zip(found, expected, strict=True):
                allowed = max(4 * epsilon(ours.dtype), 1e-5) * largest + 1e-6
                assert np.abs(widen(ours) - exact).max() <= allowed
        except Exception as error:
            error.add_note(f"seed {seed}:\n{program}")
            raise
