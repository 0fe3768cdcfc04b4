"""The sweeps of `test_maths`, with a real GPU's approximate instructions."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import refuse
from refuse import ir
from refuse.dtypes import BOOL, F32, F64, U8
from refuse.frontends import as_input
from refuse.jitting.plans import PlanCache
from refuse.ops import APPROXIMATE, PREDICATES
from refuse.passes.precision import decide_precision
from refuse.runtime import call
from tests.support import maths_cases as cases

pytestmark = pytest.mark.gpu


def on_gpu(op, result, literal=None):
    """A `literal` is the position and value of one more operand."""

    def compute(*arrays):
        arrays = [np.ascontiguousarray(x) for x in arrays]
        inputs = tuple(as_input(x) for x in arrays)
        operands = list(inputs)
        if literal:
            operands.insert(literal[0], ir.constant(literal[1], result))
        node = ir.pointwise(op, *operands) if literal else ir.Pointwise(op, inputs, result)
        graph = ir.Graph(inputs, (ir.Output(node),))

        def load(executable, _):
            return call.Call(executable, "cuda:0", arrays)

        launches = PlanCache().fixed(graph, load, "cuda:0").loaded
        return launches.run(arrays, [x.ctypes.data for x in arrays], ())[0]

    return compute


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("op", cases.INTERVALS)
def test_accuracy(op, dtype):
    cases.check_accuracy(op, dtype, on_gpu(op, dtype))


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize(("op", "literal"), cases.LITERALS, ids=str)
def test_accuracy_with_a_literal(op, literal, dtype):
    cases.check_literal(op, literal, dtype, on_gpu(op, dtype, literal))


@pytest.fixture
def approximating(monkeypatch):
    """Every op takes its short form, although its result is shown in f32."""

    def decide(graph):
        return replace(decide_precision(graph), approximate=set(graph.nodes))

    monkeypatch.setattr("refuse.compile.decide_precision", decide)


@pytest.mark.parametrize("op", APPROXIMATE)
def test_approximations(op, approximating):
    arrays = cases.inputs(op, F32)
    cases.check_approximation(op, arrays, on_gpu(op, F32)(*arrays))


@pytest.mark.parametrize(("op", "literal"), cases.LITERALS, ids=str)
def test_approximations_with_a_literal(op, literal, approximating):
    x, arrays, _ = cases.literal_sweep(op, literal, F32)
    cases.check_approximation(op, arrays, on_gpu(op, F32, literal)(x))


def test_a_shared_divisor_rounds_correctly():
    divide = refuse.jit(np.divide, device="cuda")
    cases.check_quotients(lambda x, y: divide(x[:, None].repeat(64, 1), y[:, None])[:, 5])


def test_a_vector_of_divisors_rounds_correctly():
    """All lanes are alike, so that none sends the others down the slow path."""
    divide = refuse.jit(np.divide, device="cuda")
    cases.check_quotients(lambda x, y: divide(x.repeat(4), y.repeat(4))[1::4], count=500_000)


@pytest.mark.parametrize(("op", "dtype"), cases.exact_cases(), ids=str)
def test_exact_ops(op, dtype):
    result = U8 if op == "bitwise_count" else BOOL if op in PREDICATES else dtype
    cases.check_exact(op, dtype, on_gpu(op, result))


@pytest.mark.parametrize(
    ("source", "dtype"), list(itertools.permutations(cases.DTYPES, 2)), ids=str
)
def test_casts(source, dtype):
    cases.check_cast(source, dtype, on_gpu("cast", dtype))
