"""What a right answer may be, element by element, whatever precision and order produced it.

An `Estimate` is an array with a bound on each element's error. Most bounds are 0, because the
data are small whole numbers, and then only the very value will do. An infinite bound means that
nothing can be said, as when a float16 overflows in NumPy and not in a float32 register.

Each rule takes a NumPy function and its operands' estimates, and gives the result's estimate.
NumPy's own result supplies the dtype and layout, and the same function in float64 the values.
"""

import itertools
from typing import NamedTuple

import ml_dtypes
import numpy as np

from refuse.dtypes import F32, F64, is_float, widened
from tests.support import epsilon

FUNCTION_ERROR = 8  # in ulp: 4 for refuse, and the rest for NumPy
APPROXIMATION = 2.0**-14  # relative error of the fast functions that 16-bit results may use


class Unsuitable(Exception):
    """The result would depend on rounding, or on something that NumPy leaves undefined."""


def require(condition):
    if not condition:
        raise Unsuitable


class Estimate(NamedTuple):
    array: np.ndarray
    error: np.ndarray

    @property
    def wide(self):
        return np.asarray(self.array).astype(F64)

    @property
    def is_exact(self):
        return not self.error.any()

    @property
    def is_finite(self):
        return np.isfinite(self.wide).all()

    def misses(self, actual):
        """Where `actual` is outside the bounds."""
        if not is_float(self.array.dtype):
            return actual != self.array
        return ~(distance(actual.astype(F64), self.wide) <= self.error)


def exactly(array):
    return Estimate(array, np.zeros(array.shape))


def distance(a, b):
    """|a - b|, where NaN and each infinity is near itself and infinitely far from all else."""
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, _nan_to_infinity(np.abs(a - b)))


def discrete(fn, *operands):
    """A function whose result jumps, so that its operands must be known exactly."""
    require(all(operand.is_exact for operand in operands))
    return exactly(_native(fn, operands))


def moved(fn, *operands):
    """A function that only rearranges its operands' elements, and perhaps adds constants."""
    native = _native(fn, operands)
    constants = fn(*(np.zeros(operand.error.shape) for operand in operands))
    errors = fn(*(operand.error for operand in operands))
    return Estimate(native, np.asarray(errors - constants))


def cast(fn, x):
    native = _native(fn, [x])
    if is_float(native.dtype):
        return _rounded(native, x.wide, x.error)
    if is_float(x.array.dtype) and native.dtype != bool:
        require((np.trunc(x.wide) == native).all() and (np.abs(x.wide) < 2**31).all())
    return discrete(fn, x)


def pointwise(fn, *operands, ulps=0, approximate=False):
    """A function that is at its extremes where its operands are. With `ulps`, it is never exact."""
    native = _native(fn, operands)
    if not is_float(native.dtype):
        return discrete(fn, *operands)

    truth = fn(*(operand.wide for operand in operands))
    spread = np.zeros(native.shape)
    ends = [(operand.wide - operand.error, operand.wide + operand.error) for operand in operands]
    for corner in itertools.product(*ends):
        spread = np.maximum(spread, distance(fn(*corner), truth))
    for operand in operands:
        spread = np.where(np.isinf(operand.error), np.inf, spread)

    # Where NumPy had to round, we may not have, or the other way round.
    rounds = distance(np.asarray(native).astype(F64), truth) > 0
    return _rounded(native, truth, spread, np.maximum(ulps, 2 * rounds), approximate)


def quotient(fn, *operands, approximate):
    """A division by the last operand, which says nothing where that may be on either side of 0."""
    result = pointwise(fn, *operands, ulps=2, approximate=approximate)
    divisor = operands[-1]
    near_pole = (divisor.error > 0) & (divisor.error >= np.abs(divisor.wide))
    return Estimate(result.array, np.where(near_pole, np.inf, result.error))


def extreme(fn, x):
    """A maximum or minimum over some axes."""
    native = _native(fn, [x])
    if not is_float(native.dtype):
        return exactly(native)
    spread = np.maximum(fn(x.error), -fn(-x.error))
    return _rounded(native, fn(x.wide), spread)


def total(fn, x, *, terms, ulps=0, approximate=False):
    """A sum, running sum or mean of at most `terms` elements, added in any order."""
    native = _native(fn, [x])
    if not is_float(native.dtype):
        return exactly(native)
    size = np.where(np.isfinite(x.wide), np.abs(x.wide), 0) + x.error
    require(_cannot_overflow(size))
    spread = fn(x.error)
    if not _adds_exactly(size.sum(), x):
        spread = spread + terms * epsilon(widened(native.dtype)) * fn(size)
    return _rounded(native, fn(x.wide), spread, ulps, approximate)


def soft_maximum(fn, x, *, terms):
    """A reduction or scan of at most `terms` elements by `hypot` or a `logaddexp`, in any order.

    Each step rounds a partial result, and no later step makes that error larger.
    """
    native = _native(fn, [x])
    require(x.is_exact and _cannot_overflow(x.wide[np.isfinite(x.wide)]))
    truth = fn(x.wide)
    size = np.where(np.isfinite(truth), np.abs(truth) + 1, 0)  # a logarithm may cancel to 0
    return _rounded(native, truth, terms * FUNCTION_ERROR * epsilon(widened(native.dtype)) * size)


def product(fn, a, b):
    """A matrix product."""
    native = _native(fn, [a, b])
    if not is_float(native.dtype):
        return exactly(native)
    require(_cannot_overflow(a.wide) and _cannot_overflow(b.wide))
    a_size, b_size = np.abs(a.wide) + a.error, np.abs(b.wide) + b.error
    spread = fn(a_size, b.error) + fn(a.error, b_size)
    size = fn(a_size, b_size)
    if not _adds_exactly(size, a, b):
        terms = a.array.shape[-1]
        spread = spread + terms * epsilon(widened(native.dtype)) * size
    return _rounded(native, fn(a.wide, b.wide), spread)


def deviation(fn, x, *, terms, power, approximate):
    """A standard deviation or a vector's length (`power` 1), or a variance (`power` 2)."""
    native = _native(fn, [x])
    require(x.array.size and _cannot_overflow(x.wide))
    truth = fn(x.wide)
    root = truth ** (1 / power)
    noise = (terms + 2) * epsilon(widened(native.dtype))
    shift = terms**0.5 * x.error.max() + noise * (root + 2 * np.abs(x.wide).max())
    underflow = np.finfo(F32).smallest_normal ** 0.5
    spread = (root + shift + underflow) ** power - truth
    return _rounded(native, truth, spread, FUNCTION_ERROR, approximate)


def _native(fn, operands):
    try:
        return fn(*(operand.array for operand in operands))
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        raise Unsuitable from error


def _cannot_overflow(values):
    return (np.abs(values) < 1e15).all()


def _adds_exactly(size, *operands):
    """Whether float32 holds every partial sum of these operands' products."""
    in_quarters = all(x.is_exact and (x.wide * 4 % 1 == 0).all() for x in operands)
    return in_quarters and np.all(size < 2**19)


def _rounded(native, truth, spread, ulps=0, approximate=False):
    """The estimate of a float that is within `spread` of `truth` before it is rounded."""
    dtype, truth = native.dtype, np.asarray(truth)
    best = truth.astype(dtype)
    if isinstance(native, np.ndarray):
        array = np.empty_like(native)  # the layout decides which reshapes are views
        array[...] = best
    else:
        array = best[()]

    limits = ml_dtypes.finfo(dtype)
    relative = epsilon(dtype) + ulps * epsilon(widened(dtype))
    least = float(limits.smallest_subnormal) * (1 + ulps)
    if approximate:
        relative, least = relative + APPROXIMATION, least + 2.0**-126
    error = spread + relative * (np.abs(truth) + spread) + least

    # A float64 with no more digits than a float32 was not rounded either.
    fits = (best.astype(F64) == truth) & (truth.astype(F32) == truth)
    error = np.where(fits & (spread == 0) & (ulps == 0), 0, error)
    error = np.where(np.abs(truth) + error > float(limits.max), np.inf, error)
    error = np.where(np.isfinite(truth), error, np.where(np.isfinite(spread), 0, np.inf))
    return Estimate(array, _nan_to_infinity(error))


def _nan_to_infinity(values):
    return np.where(np.isnan(values), np.inf, values)
