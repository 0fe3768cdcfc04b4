"""The everyday programs of the benchmarks give NumPy's results."""

import numpy as np
import pytest

import refuse
from benchmarks.everyday import PROGRAMS
from refuse.dtypes import is_float
from tests.support import as_tuple, epsilon, widen


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_matches_numpy(name):
    case = PROGRAMS[name]["small"]
    args = case.arrays()
    results = as_tuple(refuse.jit(case.function, device="cpu")(*args))
    # NumPy rounds 16-bit floats at every step, so it gives the dtypes, and float64 the values.
    dtypes = [result.dtype for result in as_tuple(case.function(*args))]
    precise = as_tuple(case.function(*map(widen, args)))
    for position, (got, dtype, want) in enumerate(zip(results, dtypes, precise, strict=True)):
        assert (got.dtype, got.shape) == (dtype, want.shape)
        tolerance = max(2 * epsilon(dtype), 1e-4) if is_float(dtype) else 0
        want = np.ravel(want).astype(np.float64)
        errors = np.abs(np.ravel(got).astype(np.float64) - want)
        misses = errors[~(errors <= tolerance * (np.abs(want) + np.abs(want).mean()))]
        if case.jumps and position == 0:
            assert case.jumps.excuse(misses, want.size)
        else:
            assert misses.size == 0
