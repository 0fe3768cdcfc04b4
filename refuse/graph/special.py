"""The inverse error functions and the logarithm of the gamma function, worked out in float64."""

import functools
import math
import operator

from refuse.dtypes import F64
from refuse.graph.build import cast, equal, less, where
from refuse.graph.formulas import absolute, erf, erfc, exp, is_inf, log, maximum, minimum, sqrt
from refuse.ir import Node, pointwise


def erfinv(x: Node) -> Node:
    wide = cast(x, F64)
    root = _where_erf_is(absolute(wide), 1 - absolute(wide))
    return cast(pointwise("copysign", root, wide), x.dtype)


def erfcinv(x: Node) -> Node:
    wide = cast(x, F64)
    signed = 1 - wide
    root = _where_erf_is(absolute(signed), minimum(wide, 2 - wide))
    return cast(pointwise("copysign", root, signed), x.dtype)


def _where_erf_is(head: Node, tail: Node) -> Node:
    """The t with erf(t) = head and erfc(t) = tail. The smaller of the two is the exact one."""
    shape = 0.147  # of Winitzki's approximation, which is good to 0.2%
    logarithm = log(tail * (head + 1))
    middle = logarithm * 0.5 + 2 / (math.pi * shape)
    t = sqrt(maximum(sqrt(middle * middle - logarithm / shape) - middle, 0))
    for _ in range(3):  # Halley's method triples the correct digits
        near, far = erf(t) - head, tail - erfc(t)
        excess = where(less(head, 0.5), near, far)
        density = exp(-(t * t))
        step = excess * (math.sqrt(math.pi) / 2) / density
        t = t - step / (t * step + 1)
    return where(equal(tail, 0), math.inf, t)


_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)
_SHIFT = 10  # from here up, those terms give every digit of a float64


def lgamma(x: Node) -> Node:
    """Stirling's series, after reflecting negative numbers and shifting small ones."""
    wide = cast(x, F64)
    negative = less(wide, 0)
    positive = where(negative, 1 - wide, absolute(wide))
    small = less(positive, _SHIFT)
    rising = functools.reduce(operator.mul, (positive + k for k in range(_SHIFT)))
    z = where(small, positive + _SHIFT, positive)

    inverse = 1 / z
    series = inverse * _STIRLING[-1]
    for coefficient in _STIRLING[-2::-1]:
        series = (series * inverse + coefficient) * inverse
    of_z = (z - 0.5) * (log(z) - 1) + (series + (math.log(2 * math.pi) - 1) / 2)
    of_positive = where(small, of_z - log(rising), of_z)

    sine = pointwise("sin", (wide - pointwise("rint", wide)) * math.pi)
    result = where(negative, math.log(math.pi) - log(absolute(sine)) - of_positive, of_positive)
    return cast(where(is_inf(wide), math.inf, result), x.dtype)
