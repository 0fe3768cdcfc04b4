"""The inverse trigonometric functions."""

import math
from fractions import Fraction

from refuse.maths import coefficients, floats
from refuse.maths.floats import PI, copysign, fabs, fma, odd_series, pieces, signbit
from refuse.maths.values import Value


def _subtract_from(constant: Fraction, angle: Value) -> Value:
    high, low = pieces(constant, angle.dtype)
    return high - (angle - low)


def _small_arcsin(size: Value) -> tuple[Value, Value]:
    """Whether size is at most 1/2, and then arcsin(size), otherwise arccos(size)."""
    is_near = size <= 0.5
    half_chord = floats.moderate_sqrt(fma(size, -0.5, 0.5))
    angle = odd_series(is_near.select(size, half_chord), coefficients.ARCSIN)
    return is_near, is_near.select(angle, angle + angle)


def arcsin(x: Value) -> Value:
    is_near, angle = _small_arcsin(fabs(x))
    return copysign(is_near.select(angle, _subtract_from(PI / 2, angle)), x)


def arccos(x: Value) -> Value:
    is_near, angle = _small_arcsin(fabs(x))
    near = _subtract_from(PI / 2, copysign(angle, x))
    far = (x < 0.0).select(_subtract_from(PI, angle), angle)
    return is_near.select(near, far)


def _first_quadrant(slope: Value, is_steep: Value) -> Value:
    """arctan(slope), or where steep arctan(1 / slope), for a slope between 0 and 1."""
    angle = odd_series(slope, coefficients.ARCTAN)
    return is_steep.select(_subtract_from(PI / 2, angle), angle)


def arctan(x: Value) -> Value:
    size = fabs(x)
    is_steep = size > 1.0
    return copysign(_first_quadrant(is_steep.select(floats.reciprocal(size), size), is_steep), x)


def arctan2(y: Value, x: Value) -> Value:
    rise, run = fabs(y), fabs(x)
    is_steep = rise > run
    smaller, larger = is_steep.select(run, rise), is_steep.select(rise, run)
    slope = smaller / larger
    slope = (rise.equals(math.inf) & run.equals(math.inf)).select(1.0, slope)
    slope = (rise + run).equals(0.0).select(0.0, slope)
    angle = _first_quadrant(slope, is_steep)
    return copysign(signbit(x).select(_subtract_from(PI, angle), angle), y)
