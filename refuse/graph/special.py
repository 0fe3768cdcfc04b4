"""Special functions, each worked out in its operand's precision, or in f32 for a 16-bit float.

They are written to be differentiated. A branch that is not taken gets a harmless operand, since a
zero gradient times an infinite slope is NaN, and `where` stands in for `abs` at ordinary points.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from refuse.dtypes import F32
from refuse.graph import fits
from refuse.graph.build import equal, less, narrow, where, widen
from refuse.graph.formulas import absolute, erfc, log, sqrt
from refuse.ir import Node, constant, pointwise

Formula = Callable[[Node], Node]

_log1p = functools.partial(pointwise, "log1p")
_HALF_LOG_TAU = math.log(math.tau) / 2


def _widened(formula: Callable[..., Node]) -> Callable[..., Node]:
    @functools.wraps(formula)
    def on_any_float(*args: Node) -> Node:
        return narrow(formula(*map(widen, args)), args[0].dtype)

    return on_any_float


def _split(x: Node, bound: float, below: Formula, above: Formula) -> Node:
    """One formula under `bound`, and another from there up and for NaN. Both hold at `bound`."""
    is_below = less(x, bound)
    return where(is_below, below(where(is_below, x, bound)), above(where(is_below, bound, x)))


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """The highest power comes first."""
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def _fitted(fit: fits.Fit, x: Node) -> Node:
    return _polynomial(x - fit.centre, fit.coefficients)


# The logistic function


@_widened
def logit(p: Node) -> Node:
    """log(p / (1 - p)). Around 1/2 the quotient's distance from 1 is what counts."""
    return _split(p, 0.25, lambda p: log(p / (1 - p)), lambda p: _log1p((2 * p - 1) / (1 - p)))


def log_sigmoid(x: Node) -> Node:
    return -pointwise("logaddexp", 0, -x)


# Entropies


def xlogy(x: Node, y: Node) -> Node:
    """x * log(y), which is 0 where x is, unless y is NaN."""
    return _times_logarithm(x, y, log, pole=0)


def xlog1py(x: Node, y: Node) -> Node:
    return _times_logarithm(x, y, _log1p, pole=-1)


def _times_logarithm(x: Node, y: Node, logarithm: Formula, pole: float) -> Node:
    is_zero = equal(x, 0)
    is_not_finite = pointwise("less_equal", y, pole) | equal(y, math.inf)
    product = x * logarithm(where(is_zero & is_not_finite, 1, y))
    return where(is_zero, product + 0.0, product)  # never -0, and still with its slope in x


def entropy(x: Node) -> Node:
    """-x * log(x), which is 0 at 0 and -inf below it."""
    is_outside = pointwise("less_equal", x, 0)
    inside = where(is_outside, 1, x)
    limit = where(equal(x, 0), constant(0, x.dtype), -math.inf)
    return where(is_outside, limit, -inside * log(inside))


@_widened
def relative_entropy(x: Node, y: Node) -> Node:
    """x * log(x / y)."""
    return _of_positives(x, y, lambda x, y: x * _log_ratio(x, y), at_zero=constant(0, x.dtype))


@_widened
def kl_divergence(x: Node, y: Node) -> Node:
    """x * log(x / y) - x + y. Where x is near y these terms cancel, so a series takes over."""

    def formula(x: Node, y: Node) -> Node:
        is_near = less(x * 0.5, y) & less(y * 0.5, x)
        a, b = where(is_near, x, 1), where(is_near, y, 1)
        excess = (a - b) / b
        t = excess / (excess + 2)  # so that log(a / b) is 2 * arctanh(t)
        odd = range(17 if x.dtype == F32 else 35, 1, -2)
        series = t * (a - b + a * (t * t * _polynomial(t * t, [2 / k for k in odd])))
        return where(is_near, series, x * _log_ratio(x, y) - (x - y))

    return _of_positives(x, y, formula, at_zero=y)


def _of_positives(x: Node, y: Node, formula: Callable[[Node, Node], Node], at_zero: Node) -> Node:
    """The formula if x and y are positive, `at_zero` if x is 0 and y not negative, or else inf."""
    is_outside = pointwise("less_equal", pointwise("minimum", x, y), 0)
    limit = where(equal(x, 0) & pointwise("less_equal", 0, y), at_zero, math.inf)
    return where(is_outside, limit, formula(where(is_outside, 1, x), where(is_outside, 1, y)))


def _log_ratio(x: Node, y: Node) -> Node:
    """log(x / y). The quotient may overflow, and the difference of two logarithms may cancel."""
    difference = log(x) - log(y)
    is_near = less(absolute(difference), 28 if x.dtype == F32 else 220)
    a, b = where(is_near, x, 1), where(is_near, y, 1)
    is_less = less(a, b)
    size = _log1p(where(is_less, b - a, a - b) / where(is_less, a, b))
    return where(is_near, where(is_less, -size, size), difference)


# The normal distribution


@_widened
def normal_cdf(x: Node) -> Node:
    slope = -math.sqrt(0.5)
    result = 0.5 * erfc(x * slope)
    if x.dtype != F32:
        return result
    # The lower tail magnifies the rounding of x * slope. Short factors show what that has lost.
    tail = where(less(x, -1) & less(-16, x), x, 0)
    rounded = tail * slope
    head, short_slope = pointwise("rint", tail * 64) * (1 / 64), round(slope * 4096) / 4096
    rest = (tail - head) * short_slope + tail * (slope - short_slope)
    lost = (head * short_slope - rounded) + rest
    return result * (1 - 2 * rounded * lost)


@_widened
def log_normal_cdf(x: Node) -> Node:
    def asymptotic(x: Node) -> Node:
        orders = range(4 if x.dtype == F32 else 16, -1, -1)
        terms = [(-1.0) ** k * math.prod(range(1, 2 * k, 2)) for k in orders]
        inverse = -1 / x
        return log(_polynomial(inverse * inverse, terms) * inverse) - (0.5 * x * x + _HALF_LOG_TAU)

    def direct(x: Node) -> Node:
        is_negative = less(x, 0)
        tail = normal_cdf(where(is_negative, x, -x))
        return where(is_negative, log(where(is_negative, tail, 1)), _log1p(-tail))

    return _split(x, -10, asymptotic, direct)


@_widened
def normal_quantile(p: Node) -> Node:
    return (2 * p - 1) * math.sqrt(2) * _erfinv_ratio(4 * p * (1 - p))


@_widened
def erfinv(y: Node) -> Node:
    return y * _erfinv_ratio((1 - y) * (1 + y))


@_widened
def erfcinv(q: Node) -> Node:
    return (1 - q) * _erfinv_ratio(q * (2 - q))


def _erfinv_ratio(gap: Node) -> Node:
    """erfinv(y) / y, given 1 - y * y. In w = -log(gap) it is smooth, and tends to sqrt(w)."""

    def tail(fit: fits.Fit) -> Formula:
        return lambda w: sqrt(w) * _fitted(fit, 1 / sqrt(w))

    def two_tails(w: Node) -> Node:
        return _split(w, 36, tail(fits.ERFINV_TAIL_64), tail(fits.ERFINV_FAR_64))

    is_single = gap.dtype == F32
    middle = functools.partial(_fitted, fits.ERFINV_32 if is_single else fits.ERFINV_64)
    return _split(-log(gap), 6.25, middle, tail(fits.ERFINV_TAIL_32) if is_single else two_tails)


# The gamma function

_STIRLING = (-691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_LARGE = 10  # from here up, those terms give every digit of a float64, and the last two of an f32


@_widened
def lgamma(x: Node) -> Node:
    """log(abs(gamma(x))), by reflection below -1/2."""
    is_reflected = less(x, -0.5)
    direct = _split(where(is_reflected, 1 - x, x), _LARGE, _small_lgamma, _large_lgamma)
    whole = pointwise("rint", x)
    sine = pointwise("sin", where(is_reflected, x - whole, 0.5) * math.pi)
    reflected = where(equal(x, whole), math.inf, -log(absolute(sine) * (1 / math.pi)) - direct)
    return where(is_reflected, reflected, direct)


def _small_lgamma(x: Node) -> Node:
    """Whole steps lead from x to 2 + r. With r as a factor, the zeros at 1 and 2 are exact."""
    steps = pointwise("floor", x + 0.7)
    r = x - steps
    near_two = r * _fitted(fits.LGAMMA_32 if x.dtype == F32 else fits.LGAMMA_64, r)
    factors = (where(less(k + 1, steps), x - k, 1) for k in range(1, _LARGE - 1))
    down = functools.reduce(operator.mul, factors)
    up = where(equal(steps, 0), absolute(x * (x + 1)), x)
    is_up = less(steps, 2)
    logarithm = log(where(is_up, up, down))
    return near_two + where(is_up, -logarithm, logarithm)


def _large_lgamma(x: Node) -> Node:
    inverse = 1 / x
    series = inverse * _polynomial(inverse * inverse, _STIRLING[-2 if x.dtype == F32 else 0 :])
    return (x - 0.5) * (log(x) - 1) + (series + (_HALF_LOG_TAU - 0.5))
