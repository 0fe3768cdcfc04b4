"""Logarithms. With `x = (1 + f) * 2**n` and f small, `log(x) = n log(2) + log(1 + f)`."""

import math
from fractions import Fraction

from refuse.dtypes import F32, I32, unsigned
from refuse.maths import coefficients, floats
from refuse.maths.control import in_f64, out_of_line, patched
from refuse.maths.exponential import approx_exp, exp_by_series, exp_of_pair
from refuse.maths.floats import LN2, LN10, fabs, fma, pieces, polynomial, split_exponent
from refuse.maths.pairs import Pair, as_pair, constant_pair, exact_product, exact_sum
from refuse.maths.values import Value


def reduce(x: Value) -> tuple[Value, Value, Value]:
    """n, f and a small c with `log(x) = n log(2) + f + f c`."""
    m, exponent = split_exponent(x)
    n = exponent.convert(x.dtype)
    f = m - 1.0
    if x.dtype == F32:
        return n, f, polynomial(f, coefficients.LOG) * f
    # A series in f would be long. But log(1 + f) = 2 arctanh(s), where s = f / (2 + f).
    inverse = 1.0 / (m + 1.0)
    s = f * inverse
    square = s * s
    series = polynomial(square, coefficients.ARCTANH) * square
    return n, f, fma(series, inverse + inverse, -s)


def with_special_values(x: Value, result: Value) -> Value:
    """Put the logarithms of zero, infinity, NaN and negative numbers into `result`."""
    bits = unsigned(x.dtype)
    is_special = x.view(bits) >= x.code.constant(math.inf, x.dtype).view(bits)
    result = is_special.select(fma(x, math.inf, math.inf), result)  # NaN unless x is +inf
    return x.equals(0.0).select(-math.inf, result)


def _log_by_instruction(x: Value) -> Value:
    """n is the rough `log2(x)`, rounded. So it also brings the special values along."""
    is_subnormal, shift = x < 2.0**-126, 1.5 * 2**23
    normal = is_subnormal.select(x * 2.0**24, x)
    shifted = x.code.machine.log2(normal, subnormals=False) + shift
    n = shifted - is_subnormal.select(shift + 24, x.code.constant(shift, F32))
    f = (normal.view(I32) - (shifted.view(I32) << 23)).view(F32) - 1.0
    return fma(n, float(LN2), fma(f, polynomial(f, coefficients.LOG) * f, f))


def log(x: Value) -> Value:
    if x.dtype == F32 and x.code.machine.has_log2:
        return _log_by_instruction(x)
    n, f, c = reduce(x)
    return with_special_values(x, fma(n, float(LN2), fma(f, c, f)))


def _log_to_base(x: Value, log_of_base: Fraction) -> Value:
    """Small terms are added first, so that powers of the base give whole numbers."""
    n, f, c = reduce(x)
    per_f, per_f_low = pieces(1 / log_of_base, x.dtype)
    per_n, per_n_low = pieces(LN2 / log_of_base, x.dtype)
    small = f * fma(c, per_f, per_f_low)
    if per_n_low:
        small = fma(n, per_n_low, small)
    return with_special_values(x, fma(n, per_n, fma(f, per_f, small)))


def log2(x: Value) -> Value:
    return _log_to_base(x, LN2)


def log10(x: Value) -> Value:
    return _log_to_base(x, LN10)


def _single_log1p(x: Value) -> Value:
    """With n from `1 + x`, f is `x / 2**n - (1 - 1 / 2**n)`, which keeps all of a small x."""
    total, unit = x + 1.0, 2**23
    least = int(F32.type(math.sqrt(0.5)).view(I32))
    minus_n = (least + unit - 1 - total.view(I32)) & -unit  # in the place of an exponent
    four_over = (minus_n + (129 << 23)).view(F32)  # `1 / 2**n` itself may be subnormal
    f = (x.view(I32) + minus_n).view(F32) - fma(four_over, -0.25, 1.0)
    small = fma(f, polynomial(f, coefficients.LOG) * f, f)
    return with_special_values(total, fma(minus_n.convert(F32), -float(LN2) / unit, small))


def log1p(x: Value) -> Value:
    if x.dtype == F32:
        return _single_log1p(x)
    total = x + 1.0
    lost = x - (total - 1.0)
    n, f, c = reduce(total)
    small = fma(f, c, lost / total)
    result = with_special_values(total, fma(n, float(LN2), f + small))
    return total.equals(1.0).select(x, result)


def log_as_pair(x: Value) -> Pair:
    """The logarithm, to about 11 more bits. Special values are in the high part."""
    m, exponent = split_exponent(x)
    s = as_pair(m - 1.0) / exact_sum(m, 1.0)
    square = s * s
    tail = exact_product(square.rounded(), polynomial(square.high, coefficients.ARCTANH_TAIL))
    arctanh = s + s * square * (constant_pair(Fraction(1, 3), x) + tail)
    n = as_pair(exponent.convert(x.dtype))
    result = n * constant_pair(LN2, x) + Pair(arctanh.high * 2.0, arctanh.low * 2.0)
    return Pair(with_special_values(x, result.high), result.low)


def _log_of_sum(x: Value, y: Value, log_of_base: Fraction) -> Value:
    """`larger + log(1 + base**(smaller - larger))`, with the logarithm in that base.

    The two terms cancel in a result near 0. There the error is in ulp of the larger operand.
    """

    def times(pair: Pair, factor: Fraction) -> Pair:
        return pair if factor == 1 else pair * constant_pair(factor, x)

    x_leads = x > y
    larger, smaller = x_leads.select(x, y), x_leads.select(y, x)
    ratio = exp_of_pair(times(exact_sum(smaller, -larger), log_of_base))
    total = exact_sum(ratio, 1.0)
    n, f, c = reduce(total.high)
    ln2 = constant_pair(LN2, x)
    logarithm = Pair(n * ln2.high, n * ln2.low) + Pair(f, fma(f, c, total.low / total.high))
    result = (times(logarithm, 1 / log_of_base) + as_pair(larger)).rounded()
    result = (ratio > 0.0).select(result, larger + ratio)  # an infinite gap, or NaN
    return x.equals(y).select(x + float(LN2 / log_of_base), result)


@in_f64
@out_of_line
def _logaddexp(x: Value, y: Value) -> Value:
    return _log_of_sum(x, y, Fraction(1))


def logaddexp(x: Value, y: Value) -> Value:
    if 0 not in (x.number, y.number):
        return _logaddexp(x, y)
    other = y if x.number == 0 else x  # softplus, in which nothing cancels
    return floats.at_least(other, 0.0) + log1p(exp_by_series(-fabs(other)))


@in_f64
@out_of_line
def logaddexp2(x: Value, y: Value) -> Value:
    return _log_of_sum(x, y, LN2)


def _rough_log(x: Value, excess: Value, log_of_base: Fraction, subnormals: bool = True) -> Value:
    """The instruction's error is absolute, so near 1 a series in `excess = x - 1` takes over."""
    factor = float(1 / log_of_base)
    near = excess * fma(excess, -factor / 2, factor)
    far = x.code.machine.log2(x, subnormals) * float(LN2 / log_of_base)
    return (fabs(excess) < 0.0085).select(near, far)


def approx_log(x: Value) -> Value:
    return _rough_log(x, x - 1.0, Fraction(1)) if x.code.machine.has_log2 else log(x)


def approx_log2(x: Value) -> Value:
    return _rough_log(x, x - 1.0, LN2) if x.code.machine.has_log2 else log2(x)


def approx_log10(x: Value) -> Value:
    return _rough_log(x, x - 1.0, LN10) if x.code.machine.has_log2 else log10(x)


def approx_log1p(x: Value) -> Value:
    if not x.code.machine.has_log2:
        return log1p(x)
    return _rough_log(x + 1.0, x, Fraction(1), subnormals=False)


def approx_logaddexp(x: Value, y: Value) -> Value:
    if not x.code.machine.has_log2:
        return logaddexp(x, y)
    term = approx_log1p(approx_exp(-fabs(x - y)))
    result = x.code.intrinsic("maxnum", x, y) + term
    if 0 in (x.number, y.number):
        return result
    is_sound = fabs(result) >= x.code.intrinsic("minnum", term, 2.0**-6)  # it has not cancelled
    return patched(result, ~is_sound, lambda: logaddexp(x, y))
