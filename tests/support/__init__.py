"""What the tests share: the list of devices, and ways to compare results with NumPy's."""

import functools
import multiprocessing
import os
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import refuse
from refuse import driver
from refuse.dtypes import F64, is_float, is_half
from refuse.jitting import kernels

ROOT = Path(__file__).parents[2]
DEVICES = ["sim", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@functools.cache
def has_gpu():
    try:
        refuse.to_device(np.zeros(1))
    except refuse.RefuseError:
        return False
    return True


def examples(count):
    """`count` Hypothesis examples, times REFUSE_TEST_SCALE."""
    return max(1, round(count * float(os.environ.get("REFUSE_TEST_SCALE", "1"))))


def forget_kernels():
    """Empty the process's kernel cache, which every jitted function and every test shares."""
    kernels._versions.entries.clear()


def synchronize(ordinal):
    """Wait for a GPU, release all that is retired, and raise any error that its kernels noted."""
    gpu = driver.device(ordinal)
    gpu.run("cuCtxSynchronize")
    gpu._release_retired()
    gpu.check_indices()


def succeeds_in_a_fork(work, seconds=60):
    child = multiprocessing.get_context("fork").Process(target=work)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of our threads
        child.start()
    child.join(seconds)
    child.kill()
    return child.exitcode == 0


def function_of(source):
    """The `function` that the source of a random program defines."""
    names = {"np": np, "nn": refuse.nn}
    exec(source, names)
    return names["function"]


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def widen(x):
    """A float array as float64, and anything else as it is."""
    return x.astype(F64) if isinstance(x, np.ndarray) and is_float(x.dtype) else x


def epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def assert_same(actual, expected, rtol=None, atol=0.0):
    """Results have the expected shapes, dtypes and values. NaN equals NaN.

    Floats may differ by `rtol`: if not given, 1e-2 for 16-bit floats and 1e-4 for others.
    """
    actual, expected = as_tuple(actual), as_tuple(expected)
    assert len(actual) == len(expected)
    for position, pair in enumerate(zip(actual, expected, strict=True)):
        got, want = map(np.asarray, pair)
        which = f"result {position}"
        assert (got.shape, got.dtype) == (want.shape, want.dtype), which
        if not is_float(want.dtype):
            np.testing.assert_array_equal(got, want, err_msg=which)
            continue
        usual = 1e-2 if is_half(want.dtype) else 1e-4
        allowed = usual if rtol is None else rtol
        np.testing.assert_allclose(widen(got), widen(want), allowed, atol, err_msg=which)


def check(fn, *args, device, rtol=None, atol=0.0):
    """`fn` gives the same with and without `jit`.

    On "cuda", NumPy arguments reach the GPU with their strides and misalignment.
    """
    with np.errstate(all="ignore"):
        expected = fn(*args)
        actual = refuse.jit(fn, device=device)(*args)
    assert_same(actual, expected, rtol, atol)
