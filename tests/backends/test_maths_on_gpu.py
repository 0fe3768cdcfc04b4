"""The sweeps of `test_maths`, with a real GPU's approximate instructions."""

import itertools

import numpy as np
import pytest

from refuse import ir
from refuse.dtypes import BOOL, F32, F64, U8
from refuse.frontends import as_input
from refuse.jitting.plans import PlanCache
from refuse.ops import PREDICATES
from refuse.runtime import call
from tests.support import maths_cases as cases

pytestmark = pytest.mark.gpu


def on_gpu(op, result):
    def compute(*arrays):
        arrays = [np.ascontiguousarray(x) for x in arrays]
        inputs = tuple(as_input(x) for x in arrays)
        graph = ir.Graph(inputs, (ir.Output(ir.Pointwise(op, inputs, result)),))

        def load(executable, _):
            return call.Call(executable, "cuda:0", arrays)

        launches = PlanCache().fixed(graph, load, "cuda:0").loaded
        return launches.run(arrays, [x.ctypes.data for x in arrays], ())[0]

    return compute


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("op", cases.INTERVALS)
def test_accuracy(op, dtype):
    cases.check_accuracy(op, dtype, on_gpu(op, dtype))


@pytest.mark.parametrize(("op", "dtype"), cases.exact_cases(), ids=str)
def test_exact_ops(op, dtype):
    result = U8 if op == "bitwise_count" else BOOL if op in PREDICATES else dtype
    cases.check_exact(op, dtype, on_gpu(op, result))


@pytest.mark.parametrize(
    ("source", "dtype"), list(itertools.permutations(cases.DTYPES, 2)), ids=str
)
def test_casts(source, dtype):
    cases.check_cast(source, dtype, on_gpu("cast", dtype))
