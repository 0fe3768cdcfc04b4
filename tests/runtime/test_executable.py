"""A compiled function is data, which a process without the compiler can run."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import refuse
from refuse import nn
from refuse.runtime import trees
from refuse.runtime.arguments import Arguments
from tests.support import ROOT, assert_same

ELSEWHERE = """
import pickle, sys
from refuse.runtime.arguments import Arguments
from refuse.runtime.call import Call
from refuse.runtime.function import Function

executable, convention, device, captured, args = pickle.load(sys.stdin.buffer)
given = Arguments(args, {})
results = Function(Call(executable, device, given.arrays, captured), convention).run(given)
pickle.dump((results, args, set(sys.modules)), sys.stdout.buffer)
"""
COMPILER = {
    "ir",
    "graph",
    "passes",
    "fusion",
    "segment",
    "sched",
    "compile",
    "jitting",
    "frontends",
}

TABLE = np.linspace(1, 2, 64, dtype=np.float32)


def step(x, layer, rate):
    hidden = nn.softmax(x @ layer["w"] * TABLE)
    x[:, :8] -= rate / 2 * hidden[layer["order"], :8]
    return {"loss": hidden.sum(0).max(), "kept": [hidden.cumsum(1), rate + 1]}


def arguments():
    rng = np.random.default_rng(0)
    x, w = rng.random((40, 32), np.float32), rng.random((32, 64), np.float32)
    return x, {"w": w, "order": rng.permutation(40)}, 0.25


def test_an_executable_runs_in_a_process_without_the_compiler(device):
    jitted, args = refuse.jit(step, device=device), arguments()
    jitted(*arguments())
    entry = jitted._find(Arguments(args, {}))
    function = entry.loaded.function
    executable = function.call.program.executable
    sent = pickle.dumps((executable, function.convention, entry.device, [TABLE], args))
    answer = subprocess.check_output([sys.executable, "-c", ELSEWHERE], input=sent, cwd=ROOT)
    results, changed, modules = pickle.loads(answer)

    expected = step(*args)
    assert results.keys() == expected.keys()
    for got, want in zip(trees.leaves(results), trees.leaves(expected), strict=True):
        assert_same(np.asarray(got), np.asarray(want), atol=1e-5)
    assert_same(changed[0], args[0], atol=1e-6)
    assert not COMPILER & {name.split(".")[1] for name in modules if name.startswith("refuse.")}
    assert device != "cuda" or "llvmlite" not in modules


@pytest.mark.parametrize("kwargs", [{}, {"z": [np.ones(5), 6.0], "a": {2: np.ones(7), 1: 8.0}}])
def test_a_call_and_a_trace_take_the_leaves_in_one_order(kwargs):
    args = ({"b": np.ones(1), "a": (2.0, [np.ones(3)])}, None, [[], 4.0])
    given, leaves = Arguments(args, kwargs), trees.leaves((args, kwargs))
    assert list(map(len, given.arrays)) == [len(x) for x in leaves if type(x) is np.ndarray]
    assert given.floats == [x for x in leaves if type(x) is float]
