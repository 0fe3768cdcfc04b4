"""The error of each maths function on this machine's adapter, and in Chromium if it is on PATH.

python -m tests.webgpu.errors
"""

from contextlib import nullcontext

import numpy as np

import refuse
from refuse import ir
from refuse.dtypes import BOOL, F32, is_float
from refuse.frontends.numpy.tracer import fresh
from refuse.ops import PREDICATES
from tests.support import maths_cases
from tests.support.browser import find_chromium, open_browser

FUNCTIONS = [*maths_cases.INTERVALS, "divide", "sqrt"]
SMALLEST = 2.0**-100  # below it, a result is right only to within 2**-124


def as_function(op, dtype=None):
    """One op of the graph, which NumPy may not have."""

    def fn(*arrays):
        result = dtype or (BOOL if op in PREDICATES else arrays[op == "where"].dtype)
        return fresh(ir.Pointwise(op, tuple(x.node for x in arrays), result))

    return fn


def is_subnormal(x):
    """As an f32, which is how the device holds it."""
    if not is_float(x.dtype):
        return np.zeros(x.shape, bool)
    with np.errstate(all="ignore"):
        size = np.abs(x.astype(np.float64))
    return (size > 0) & (size < 2.0**-126)


def operands(op, dtype, count):
    arrays = maths_cases.inputs(op, dtype, count)
    is_kept = ~np.any([is_subnormal(x) for x in arrays], axis=0)
    return [x[is_kept] for x in arrays]


def ulp_errors(op, arrays, actual):
    """The sign of a zero does not count, in an operand or in a result."""
    expected = maths_cases.precise(op, *arrays)
    with np.errstate(all="ignore"):
        errors = maths_cases.ulp_errors(op, arrays, actual, expected)
        if op.startswith("logaddexp"):  # whose two terms may cancel, as they do in NumPy
            scale = np.maximum(np.abs(expected), np.abs(np.maximum(*arrays))).astype(F32)
            errors = np.fmin(errors, np.abs(actual - expected) / np.spacing(scale))
        is_flushed = (np.abs(expected) < SMALLEST) & (np.abs(actual - expected) <= 2.0**-124)
    return np.where(is_flushed, 0, errors)


def main():
    with open_browser() if find_chromium() else nullcontext() as browser:
        for op in FUNCTIONS:
            fn, arrays = as_function(op), operands(op, F32, 30_000)
            results = [refuse.jit(fn, device="webgpu")(*arrays)]
            results += [browser.run(fn, *arrays)] if browser else []
            print(f"{op:11}", *(f"{ulp_errors(op, arrays, x).max():5.1f}" for x in results))


if __name__ == "__main__":
    main()
