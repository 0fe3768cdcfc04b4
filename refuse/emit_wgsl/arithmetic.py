"""A shader's own float instructions, and the correction that makes two of them trustworthy.

WGSL's `/` and `sqrt` may be 2.5 ulp off: on an H100, `k / k` is not always 1. One step of Newton's
method on the exact residual makes each result right wherever a float can hold it.
"""

import math
from typing import Any

from refuse.maths.floats import fabs, fma, is_nan, is_ordinary, residual
from refuse.maths.values import Machine, Value

# The low bits of a residual would be flushed to zero, so operands below `_TINY` are scaled up.
_TINY, _SCALE = 2.0**-78, 2.0**48


class Shader(Machine):
    has_exp2, has_fma, has_f64 = True, False, False

    def exp2(self, x: Any) -> Value:
        return is_nan(x).select(x, x.code.call("exp2", x))

    def reciprocal(self, x: Any) -> Value:
        return x.code.call("reciprocal", x)

    def rsqrt(self, x: Any, subnormals: bool = True) -> Value:
        return x.code.call("inverseSqrt", x)

    def divide(self, x: Any, y: Any) -> Value:
        factor = (fabs(y) > 2.0**126).select(0.25, y.code.constant(1.0, y.dtype))
        return x * factor * self.reciprocal(y * factor)  # which would otherwise be subnormal


def divide(x: Value, y: Value) -> Value:
    one = x.code.constant(1.0, x.dtype)
    x_is_tiny, size = fabs(x) < _TINY, fabs(y)
    y_factor = (size < _TINY).select(_SCALE, (size > 1 / _TINY).select(1 / _SCALE, one))
    a, b = x * x_is_tiny.select(_SCALE, one), y * y_factor
    inverse = x.code.machine.reciprocal(b)
    guess = a * inverse
    better = fma(residual(-guess, b, a), inverse, guess)
    quotient = is_nan(better).select(guess, better)  # a zero or an infinity was involved
    return quotient * (y_factor * x_is_tiny.select(1 / _SCALE, one))


def square_root(x: Value) -> Value:
    is_tiny, one = x < _TINY, x.code.constant(1.0, x.dtype)
    square = x * is_tiny.select(_SCALE, (x > 1 / _TINY).select(1 / _SCALE, one))
    inverse = x.code.machine.rsqrt(square)
    guess = square * inverse
    better = fma(residual(-guess, guess, square), inverse * 0.5, guess)
    root = better * is_tiny.select(_SCALE**-0.5, (x > 1 / _TINY).select(_SCALE**0.5, one))
    return (x < 0.0).select(math.nan, is_ordinary(x).select(root, x))
