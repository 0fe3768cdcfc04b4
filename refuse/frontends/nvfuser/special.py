"""Functions that the graph has no op for, built from those that it has."""

import math
from functools import partial, reduce

from refuse.dtypes import F64
from refuse.graph.build import cast, where
from refuse.ir import Node, pointwise

add, subtract = partial(pointwise, "add"), partial(pointwise, "subtract")
multiply, divide = partial(pointwise, "multiply"), partial(pointwise, "divide")
log, sqrt = partial(pointwise, "log"), partial(pointwise, "sqrt")
absolute = partial(pointwise, "absolute")


def erfinv(x: Node) -> Node:
    wide = cast(x, F64)
    root = _where_erf_is(absolute(wide), subtract(1, absolute(wide)))
    return cast(pointwise("copysign", root, wide), x.dtype)


def erfcinv(x: Node) -> Node:
    wide = cast(x, F64)
    signed = subtract(1, wide)
    root = _where_erf_is(absolute(signed), pointwise("minimum", wide, subtract(2, wide)))
    return cast(pointwise("copysign", root, signed), x.dtype)


def _where_erf_is(head: Node, tail: Node) -> Node:
    """The t with erf(t) = head and erfc(t) = tail. The smaller of the two is the exact one."""
    shape = 0.147  # of Winitzki's approximation, which is good to 0.2%
    logarithm = log(multiply(tail, add(head, 1)))
    middle = add(multiply(logarithm, 0.5), 2 / (math.pi * shape))
    square = subtract(sqrt(subtract(multiply(middle, middle), divide(logarithm, shape))), middle)
    t = sqrt(pointwise("maximum", square, 0))
    for _ in range(3):  # Halley's method triples the correct digits
        near, far = subtract(pointwise("erf", t), head), subtract(tail, pointwise("erfc", t))
        excess = where(pointwise("less", head, 0.5), near, far)
        density = pointwise("exp", pointwise("negative", multiply(t, t)))
        step = divide(multiply(excess, math.sqrt(math.pi) / 2), density)
        t = subtract(t, divide(step, add(multiply(t, step), 1)))
    return where(pointwise("equal", tail, 0), math.inf, t)


_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)
_SHIFT = 10  # from here up, those terms give every digit of a float64


def lgamma(x: Node) -> Node:
    """Stirling's series, after reflecting negative numbers and shifting small ones."""
    wide = cast(x, F64)
    negative = pointwise("less", wide, 0)
    positive = where(negative, subtract(1, wide), absolute(wide))
    small = pointwise("less", positive, _SHIFT)
    rising = reduce(multiply, (add(positive, k) for k in range(_SHIFT)))
    z = where(small, add(positive, _SHIFT), positive)

    inverse = divide(1, z)
    series = multiply(inverse, _STIRLING[-1])
    for coefficient in _STIRLING[-2::-1]:
        series = multiply(add(multiply(series, inverse), coefficient), inverse)
    leading = multiply(subtract(z, 0.5), subtract(log(z), 1))
    result = add(leading, add(series, (math.log(2 * math.pi) - 1) / 2))
    result = where(small, subtract(result, log(rising)), result)

    sine = pointwise("sin", multiply(subtract(wide, pointwise("rint", wide)), math.pi))
    reflected = subtract(subtract(math.log(math.pi), log(absolute(sine))), result)
    result = where(negative, reflected, result)
    return cast(where(pointwise("equal", absolute(wide), math.inf), math.inf, result), x.dtype)
