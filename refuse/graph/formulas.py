"""Functions that the graph has no op for, built from those that it has.

Operands have one dtype. A formula on `Values` takes NumPy arrays too, and then runs in NumPy.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from refuse import ir, sizes as sz
from refuse.dtypes import BOOL, I32, I64, is_float, limits, unsigned
from refuse.graph import build
from refuse.graph.build import Axes, cast, equal, less, narrow, where, widen
from refuse.ir import Node, Operand, pointwise

Values = Any  # a node, or a NumPy array


def _function(op: str, in_numpy: Callable[[np.ndarray], Values]) -> Callable[[Values], Values]:
    return lambda x: pointwise(op, x) if isinstance(x, Node) else in_numpy(x)


def _on_each(function: Callable[[float], float], x: np.ndarray) -> Values:
    """Nearly twice as fast as `np.vectorize`."""
    return np.fromiter(map(function, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)[()]


exp, log, sqrt = _function("exp", np.exp), _function("log", np.log), _function("sqrt", np.sqrt)
rsqrt = _function("rsqrt", lambda x: 1 / np.sqrt(x))
erf = _function("erf", partial(_on_each, math.erf))
erfc = _function("erfc", partial(_on_each, math.erfc))
maximum, minimum = partial(pointwise, "maximum"), partial(pointwise, "minimum")
absolute = partial(build.elementwise, "absolute")


# Arithmetic


def clamp(x: Node, low: Operand | None = None, high: Operand | None = None) -> Node:
    """Where the bounds cross, `high` wins."""
    raised = x if low is None else maximum(x, low)
    return raised if high is None else minimum(raised, high)


def lerp(start: Node, end: Node, weight: Node) -> Node:
    """start + weight * (end - start), from the nearer end so that both ends are exact."""
    gap = end - start
    from_end = end - gap * (1 - weight)
    return where(less(weight, 0.5), start + gap * weight, from_end)


def heaviside(x: Node, at_zero: Node) -> Node:
    step = where(is_nan(x), x, cast(pointwise("greater", x, 0), x.dtype))
    return where(equal(x, 0), at_zero, step)


def sign(x: Node) -> Node:
    """-1, 0 or 1. Unlike NumPy's, it is 0 for NaN."""
    positive = cast(pointwise("greater", x, 0), x.dtype)
    return positive if x.dtype.kind in "bu" else where(less(x, 0), -1, positive)


def literal_power(x: Node, exponent: float) -> Node:
    """x ** exponent, by cheaper ops where they are as good."""
    if exponent == 0:
        return build.full(x.shape, 1, x.dtype)
    if exponent == 1:
        return x
    if exponent in (2, 3, 4):
        square = x * x
        return square if exponent == 2 else square * (x if exponent == 3 else square)
    if is_float(x.dtype):
        if exponent == 0.5:
            return sqrt(x)
        if exponent in (-1, -2):  # invert first: x * x overflows where x ** -2 is subnormal
            return literal_power(1 / x, -exponent)
    return pointwise("power", x, exponent)


def power(x: Node, exponent: Node) -> Node:
    """x ** exponent. A negative power of an integer truncates to 0, unless x is 1 or -1."""
    if x.dtype.kind != "i":
        return pointwise("power", x, exponent)
    negative = less(exponent, 0)  # which the op, like NumPy's, need not take
    result = pointwise("power", x, where(negative, exponent & 1, exponent))
    return where(negative & pointwise("not_equal", absolute(x), 1), 0, result)


def divide(a: Node, b: Node) -> Node:
    """a / b as in C: integers truncate toward zero."""
    if is_float(a.dtype):
        return a / b
    return pointwise("floor_divide", a - pointwise("fmod", a, b), b)


def lcm(a: Node, b: Node) -> Node:
    # The magnitude of the least integer has no signed form.
    x, y = (cast(absolute(n), unsigned(a.dtype)) for n in (a, b))
    return cast(pointwise("floor_divide", x, pointwise("gcd", x, y)) * y, a.dtype)


def logical_right_shift(x: Node, count: Node) -> Node:
    """Shifts zeros in, whatever the sign."""
    return cast(cast(x, unsigned(x.dtype)) >> cast(count, unsigned(x.dtype)), x.dtype)


# The kinds and the parts of floats


def is_nan(x: Node) -> Node:
    return pointwise("not_equal", x, x)


def is_inf(x: Node) -> Node:
    return equal(absolute(x), math.inf) if is_float(x.dtype) else build.full(x.shape, False, BOOL)


def is_finite(x: Node) -> Node:
    return less(absolute(x), math.inf) if is_float(x.dtype) else build.full(x.shape, True, BOOL)


def modf(x: Node) -> tuple[Node, Node]:
    """The fraction and the whole part, each with the sign of x."""
    whole = pointwise("trunc", x)
    return pointwise("copysign", where(is_inf(x), 0, x - whole), x), whole


def frexp(x: Node) -> tuple[Node, Node]:
    """The m of magnitude in [0.5, 1) and the int32 e with x = m * 2 ** e."""
    info = ml_dtypes.finfo(x.dtype)
    subnormal = less(absolute(x), float(info.smallest_normal))
    normal = where(subnormal, x * 2.0**info.nmant, x)
    bits = build.bitcast(absolute(normal), np.dtype(f"i{x.dtype.itemsize}"))
    biased = cast(bits >> info.nmant, I32)
    bias = where(subnormal, ir.constant(info.minexp - info.nmant, I32), info.minexp)
    exponent = where(is_finite(x) & pointwise("not_equal", x, 0), biased + bias, 0)
    return ldexp(x, -exponent), exponent


def ldexp(x: Node, exponent: Node) -> Node:
    """x * 2 ** exponent, for an exponent of any signed integer dtype."""
    if exponent.dtype.itemsize > I32.itemsize:
        exponent = clamp(exponent, *limits(I32))
    return pointwise("ldexp", x, cast(exponent, I32))


# Activations. Each multiplies `gated`, or else x, by a function of x that rises from 0 to 1.


def sigmoid(x: Values) -> Values:
    return silu(x, gated=1)


def silu(x: Values, gated: Values = None) -> Values:
    """x * sigmoid(x). Schedulers recognise the divisor `1 + exp(...)`."""
    return (x if gated is None else gated) / (1 + exp(-x))


def mish(x: Node) -> Node:
    """x * tanh(log(1 + exp(x))), with one exponential and one division."""
    grown = exp(minimum(x, 20))  # from there on the gate is 1, in float64 too
    excess = grown * (grown + 2)
    return x * (excess / (excess + 2))


def gelu(x: Values, approximate: str = "none", gated: Values = None) -> Values:
    """x times the normal distribution function of x, or its approximation by "tanh"."""
    gated = x if gated is None else gated
    # For negative x, both 1 + erf and 1 + tanh would cancel.
    if approximate == "none":
        return 0.5 * gated * erfc(x * -math.sqrt(0.5))
    slope = -2 * math.sqrt(2 / math.pi)
    return gated / (1 + exp(x * (slope + slope * 0.044715 * (x * x))))


# Statistics. They keep their axes, and schedulers recognise them by this spelling.


def mean(x: Values, axes: Axes, mask: Node | None = None, correction: float = 0) -> Values:
    """The sum of the elements that `mask` picks, over their number less `correction`."""
    if not isinstance(x, Node):
        assert mask is None and not correction, "only nodes take these"
        return x.mean(axes, keepdims=True)
    if mask is None:
        total, count = build.reduce("add", widen(x), axes), build.count(x, axes)
        if not sz.varies(count):
            return narrow(total / max(count - correction, 0), x.dtype)
        divisor = ir.constant(count, total.dtype)
        if correction:
            divisor = maximum(divisor - correction, 0)
        return narrow(total / divisor, x.dtype)
    picked, wide = build.expand(mask, x.shape), widen(x)
    counts = cast(build.reduce("add", cast(picked, I64), axes), wide.dtype)
    if correction:
        counts = maximum(counts - correction, 0)
    return narrow(build.reduce("add", where(picked, wide, 0), axes) / counts, x.dtype)


def moments(
    x: Values, axes: Axes, mask: Node | None = None, correction: float = 0, centre: Values = None
) -> tuple[Values, Values, Values]:
    """x less its mean, that mean, and the variance. A `centre` takes the place of the mean."""
    centre = mean(x, axes, mask) if centre is None else centre
    centred = x - centre
    return centred, centre, mean(centred * centred, axes, mask, correction)


def variance(x: Node, axes: Axes, correction: float = 0) -> Node:
    *_, spread = moments(widen(x), axes, correction=correction)
    return narrow(spread, x.dtype)
