"""Inputs and references for the scalar ops, for any back end.

Every check takes `compute(*arrays) -> array`, which applies one op to 1-d arrays.
"""

import functools
import itertools
import math
from fractions import Fraction

import mpmath
import numpy as np

from refuse.dtypes import BF16, BOOL, F16, F32, F64, I32, SHORT_NAMES, is_float, is_half
from refuse.ops import OPS

MAX_ULP = 4
DTYPES = list(SHORT_NAMES)
INTEGERS = [dtype for dtype in DTYPES if dtype.kind in "iu"]
HAS_LONG_DOUBLE = np.finfo(np.longdouble).nmant > 60

# The functions that round, each with the interval in which most happens.
INTERVALS = {
    **dict.fromkeys(["exp", "expm1", "sinh", "cosh"], (-760, 760)),
    **dict.fromkeys(["log", "log2", "log10", "rsqrt", "cbrt"], (0, 20)),
    **dict.fromkeys(["sin", "cos", "tan"], (-2e5, 2e5)),
    **dict.fromkeys(["arcsin", "arccos", "arctanh"], (-1, 1)),
    **dict.fromkeys(["tanh", "erf", "arctan", "arcsinh", "arctan2", "hypot"], (-20, 20)),
    **dict.fromkeys(["logaddexp", "logaddexp2", "power"], (-40, 40)),
    "exp2": (-1100, 1100),
    "log1p": (-1, 20),
    "arccosh": (1, 20),
    "erfc": (-6, 28),
}
CONVERSIONS = ("cast", "coerce", "bitcast", "demote", "promote")
EXACT = [op for op in OPS if op not in {*INTERVALS, *CONVERSIONS, "philox"}]


def dtypes_of(op):
    kinds = OPS[op].kinds.replace("i", "iu")
    return [dtype for dtype in DTYPES if dtype.kind in kinds and not is_half(dtype)]


def operand_dtypes(op, dtype):
    mixed = {"where": [BOOL, dtype, dtype], "ldexp": [dtype, I32]}
    return mixed.get(op, [dtype] * OPS[op].arity)


def exact_cases():
    """The ops and dtypes whose results are NumPy's to the last bit."""
    cases = [(op, dtype) for op in EXACT for dtype in dtypes_of(op)]
    return cases + [("power", dtype) for dtype in INTEGERS]


def _bits(x):
    return x.view(f"u{x.itemsize}")


def _random_bits(rng, dtype, count):
    return np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)


def _with_neighbours(x):
    return np.concatenate([x, (_bits(x) + 1).view(x.dtype), (_bits(x) - 1).view(x.dtype)])


def _quiet(x):
    """Without signalling NaNs, on which platforms differ."""
    return np.where(np.isnan(x), x.dtype.type(np.nan), x)


def edges(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if is_float(dtype):
        info = np.finfo(dtype)
        sizes = [0, info.smallest_subnormal, info.smallest_normal, info.eps, 0.1, 0.5, 1, 1.5, 2]
        sizes += [2.5, 3, 4, 1 + info.eps, 1 - info.epsneg, 1 / info.eps + 1, 2 / info.eps]
        sizes = np.array([*sizes, 1e10, info.max / 3, info.max, np.inf, np.nan], dtype)
        return np.concatenate([sizes, -sizes])
    width = 8 * dtype.itemsize
    sizes = [0, 1, 2, 3, 6, 7, 21, width - 1, width, width + 1, 2 ** (width // 2)]
    sizes += [2 ** (width - 1) - 1, 2 ** (width - 1)]
    return np.array([sign * n % 2**64 for n in sizes for sign in (1, -1)], np.uint64).astype(dtype)


def _all_combinations(*arrays):
    return [grid.ravel() for grid in np.meshgrid(*arrays)]


def _random(rng, dtype, count, interval=(-40, 40)):
    """Values of every size, and more in the interval, near 0 and near 1."""
    if dtype == BOOL:
        return rng.random(count) < 0.5
    if not is_float(dtype):
        small = rng.integers(-70, 70, count).astype(dtype)
        return np.concatenate([_random_bits(rng, dtype, count), small])
    small = rng.uniform(-1, 1, count) * 2.0 ** rng.uniform(-60, 0, count)
    subnormal = rng.uniform(-2, 2, count) * np.finfo(dtype).smallest_normal
    parts = [rng.uniform(*interval, count), rng.uniform(-2, 2, count), rng.normal(0, 30, count)]
    parts += [small, 1 + small, subnormal, _quiet(_random_bits(rng, dtype, count))]
    return np.concatenate([part.astype(dtype) for part in parts])


def _hard_inputs(op, dtype, rng, count):
    """Where a function's argument reduction cancels, or its result is about to leave the range."""
    info = np.finfo(dtype)
    if op in ("sin", "cos", "tan"):
        multiples = np.rint(2.0 ** rng.uniform(0, 40, count)) * (np.pi / 2)
        closest = [16367173 * 2.0**72, 6381956970095103 * 2.0**797]  # to a multiple of pi/2
        return [np.concatenate([multiples, closest])]
    if op == "power":
        near_one = 1 + rng.uniform(-0.3, 0.42, count) * rng.choice([1, 1e-2, 1e-6], count)
        x = np.concatenate([near_one, np.abs(_random_bits(rng, dtype, count))]).astype(dtype)
        exponents = rng.uniform(info.minexp - info.nmant - 2, info.maxexp + 1, len(x))
        y = exponents / np.log2(x)
        return [np.concatenate([x, -x]), np.concatenate([y, np.rint(y)])]
    if OPS[op].arity == 2:
        x = _random_bits(rng, dtype, count)
        return [x, x * rng.uniform(-2, 2, count)]
    ends = np.array([info.max, info.smallest_normal, info.smallest_subnormal], F64)
    logs = np.concatenate([np.log(ends), np.log2(ends), np.log(ends) + np.log(2)])
    return [np.concatenate([logs, rng.choice(logs, count) + rng.uniform(-1, 1, count)])]


def inputs(op, dtype, count=2000):
    """The operands of an op: all combinations of edge values, then seeded random ones."""
    rng = np.random.default_rng(0)
    dtypes = operand_dtypes(op, dtype)
    groups = [_all_combinations(*map(edges, dtypes))]
    with np.errstate(all="ignore"):
        random = [_random(rng, each, count, INTERVALS.get(op, (-40, 40))) for each in dtypes]
        size = max(map(len, random))
        if op == "ldexp":
            random[1] = (rng.uniform(-2.2, 2.2, size) * np.finfo(dtype).maxexp).astype(I32)
        groups.append([np.resize(x, size) for x in random])
        if len(dtypes) > 1:
            groups.append([rng.permutation(x) for x in groups[-1]])
        if op in INTERVALS and is_float(dtype):
            groups.append([_quiet(x).astype(dtype) for x in _hard_inputs(op, dtype, rng, count)])
    return [np.concatenate(parts) for parts in zip(*groups, strict=True)]


def _by_mpmath(op, *arrays):
    """Long doubles from mpmath. Where they are no wider than f64, this adds half an ulp."""
    function = getattr(mpmath, op)

    def one(x):
        if not 0 < abs(x) < 30:
            return getattr(math, op)(x)
        value = function(x)
        mantissa, exponent = mpmath.frexp(value)
        high = float(mantissa)
        return np.ldexp(np.longdouble(high) + float(mantissa - high), exponent)

    with mpmath.workprec(80):
        return np.array([one(x) for x in arrays[0].tolist()], np.longdouble)


def precise(op, *arrays):
    """The op in a wider type than that of its operands."""
    is_double = arrays[0].dtype == F64
    if op in ("erf", "erfc"):
        if is_double:
            return _by_mpmath(op, *arrays)
        return np.array([getattr(math, op)(x) for x in arrays[0].tolist()])
    wide = [x.astype(np.longdouble if is_double else F64) for x in arrays]
    with np.errstate(all="ignore"):
        return 1 / np.sqrt(*wide) if op == "rsqrt" else getattr(np, op)(*wide)


@functools.cache
def sweep(op, dtype, count=2000):
    """Operands and precise results."""
    is_slow = op in ("erf", "erfc") and dtype == F64
    arrays = inputs(op, dtype, count // 8 if is_slow else count)
    return arrays, precise(op, *arrays)


def ulp_errors(op, arrays, actual, expected):
    """The error of each result. A wrong NaN or sign counts as infinitely wrong."""
    info = np.finfo(actual.dtype)
    may_cancel = op.startswith("logaddexp") and actual.dtype == F64
    with np.errstate(all="ignore"):
        size = np.abs(expected)
        if may_cancel:
            # The larger operand and a logarithm are added, and may cancel, as they do in NumPy.
            size = np.maximum(size, np.abs(np.maximum(*arrays)))
        _, exponent = np.frexp(np.clip(size, info.smallest_normal, info.max))
        ulp = np.ldexp(np.ones_like(expected), exponent - 1 - info.nmant)
        errors = np.abs(actual - expected) / ulp
        errors[actual == expected.astype(actual.dtype)] = 0
        errors[np.isnan(errors)] = np.inf
        errors[(expected == 0) & (actual != 0)] = np.inf
        if not may_cancel:
            errors[np.signbit(actual) != np.signbit(expected)] = np.inf
    errors[np.isnan(actual) & np.isnan(expected)] = 0
    return errors


def _assert_none(is_wrong, arrays, actual, expected):
    rows = [([x[k] for x in arrays], actual[k], expected[k]) for k in np.flatnonzero(is_wrong)[:5]]
    assert not rows, f"{is_wrong.sum()} wrong; (operands, actual, expected): {rows}"


def check_accuracy(op, dtype, compute, count=2000):
    """Returns the worst error in ulp."""
    arrays, expected = sweep(op, dtype, count)
    actual = compute(*arrays)
    errors = ulp_errors(op, arrays, actual, expected)
    _assert_none(errors > MAX_ULP, arrays, actual, expected)
    return float(errors.max())


# Ops with one literal operand, and its position. Each kind is lowered in a way of its own.
EXPONENTS = [-0.5, -1.5, 1.5, 2.5, -2.5, 1 / 3, 0.75, 2.2, 2.99, -2.99, 1e-3, 15.3, -3, 5, -12, 64]
LITERALS = [
    *[("power", (1, y)) for y in [*EXPONENTS, 0, 65, np.inf, np.nan]],
    *[("power", (0, x)) for x in (2, 10, 0.9, 10000, 1.0001, 1e-30, 1, 0, -2, np.inf)],
    *[("logaddexp", (side, 0)) for side in (0, 1)],
]


def literal_sweep(op, literal, dtype, count=2000):
    """The operand that varies, both operands, and precise results."""
    (side, number), info = literal, np.finfo(dtype)
    x = inputs("exp", dtype, count)[0]
    if op == "power":  # results of every size
        logs = np.linspace(info.minexp - info.nmant - 2, info.maxexp + 1, count)
        with np.errstate(all="ignore"):
            spread = 2 ** (logs / number) if side else logs / np.log2(abs(number))
            x = np.concatenate([x, spread.astype(dtype)])
    arrays = [x, np.full_like(x, number)][:: 1 if side else -1]
    return x, arrays, precise(op, *arrays)


def check_literal(op, literal, dtype, compute, count=2000):
    """Returns the worst error in ulp."""
    x, arrays, expected = literal_sweep(op, literal, dtype, count)
    actual = compute(x)
    errors = ulp_errors(op, arrays, actual, expected)
    _assert_none(errors > MAX_ULP, arrays, actual, expected)
    return float(errors.max())


def check_approximation(op, arrays, actual):
    """Returns the absolute errors."""
    expected = precise(op, *arrays)
    errors = ulp_errors(op, arrays, actual, expected)
    with np.errstate(all="ignore"):
        distances = np.abs(actual - expected)
        is_close = (distances <= 2.0**-15 * np.abs(expected)) & np.isfinite(errors)
    _assert_none(~is_close & (errors > MAX_ULP), arrays, actual, expected)
    return distances


def shared_divisions(count):
    """Numerators and divisors. Many quotients are next to a tie, or to an end of the range."""
    rng = np.random.default_rng(0)
    y = (rng.uniform(-1, 1, count) * 2.0 ** rng.integers(-50, 70, count)).astype(F32)
    y[::5] = (_bits(y[::5]) | 0x7FFFFF).view(F32)  # whose reciprocals are the hardest
    exponents = rng.choice([-150, -149, -140, -126, -125, -124, -90, -20, 0, 20, 127], count)
    ties = (rng.integers(2**23, 2**24, count) + 0.5) * 2.0 ** (exponents - 23)
    with np.errstate(all="ignore"):
        x = _with_neighbours(np.concatenate([ties * y, 2.0**exponents * y]).astype(F32))
    usual = inputs("divide", F32, count // 8)
    return np.concatenate([_quiet(x), usual[0]]), np.concatenate([np.tile(y, 6), usual[1]])


def check_quotients(compute, count=20_000):
    arrays = shared_divisions(count)
    actual, expected = compute(*arrays), exact("divide", *arrays)
    _assert_none(_differs(actual, expected), arrays, actual, expected)


def _integer_power(x, y):
    truncated = np.where((x == 1) | (x == -1), np.power(x, y & 1), 0)
    return np.where(y < 0, truncated, np.power(x, np.maximum(y, 0))).astype(x.dtype)


def exact(op, *arrays):
    with np.errstate(all="ignore"):
        return _integer_power(*arrays) if op == "power" else getattr(np, op)(*arrays)


def _differs(actual, expected):
    assert actual.dtype == expected.dtype
    with np.errstate(all="ignore"):
        return (_bits(actual) != _bits(expected)) & ~(np.isnan(actual) & np.isnan(expected))


def check_exact(op, dtype, compute, count=300):
    arrays = inputs(op, dtype, count)
    actual, expected = compute(*arrays), exact(op, *arrays)
    is_wrong = _differs(actual, expected)
    if op in ("maximum", "minimum", "fmax", "fmin", "nextafter"):
        is_wrong &= (arrays[0] != 0) | (arrays[1] != 0)  # NumPy's choice of zero varies by platform
    _assert_none(is_wrong, arrays, actual, expected)


def _ties(rng, dtype, count):
    """Values at and next to the midpoints between 16-bit floats."""
    parts = []
    for half in (F16, BF16):
        lower = _random_bits(rng, half, count)
        upper = (_bits(lower) + 1).view(half)
        midpoints = (lower.astype(F64) + upper.astype(F64)) / 2
        parts.append(_with_neighbours(midpoints.astype(dtype)))
    return np.concatenate(parts)


@functools.cache
def cast_inputs(dtype):
    if dtype == BOOL:
        return edges(dtype)
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        parts = [edges(dtype), _random(rng, dtype, 200), _ties(rng, dtype, 400)]
        if is_float(dtype):
            ends = np.array([65504, 65520, 2.0**-25, 2.0**-14, *2.0 ** np.arange(65)], dtype)
            parts += [_with_neighbours(ends), _with_neighbours(-ends)]
    return np.concatenate(parts)


def _nearest_bf16(number):
    """As an f64. ml_dtypes goes through f32, and so rounds twice."""
    if number == 0 or not math.isfinite(number):
        return number
    step = Fraction(2) ** (max(math.frexp(number)[1], -125) - 8)
    return math.copysign(min(abs(round(Fraction(number) / step) * step), 2**128), number)


def exact_cast(x, dtype):
    """The expected results, and where they are defined."""
    everywhere = np.ones(len(x), bool)
    with np.errstate(all="ignore"):
        if dtype == BF16 and x.itemsize >= 4:
            return np.array([_nearest_bf16(number) for number in x.tolist()]).astype(
                BF16
            ), everywhere
        if is_half(x.dtype):
            x = x.astype(F32)
        if not (is_float(x.dtype) and dtype.kind in "iu"):
            return x.astype(dtype), everywhere
        # Out of range, NumPy's results depend on the platform. These are the ones that wrap.
        limit = 2.0**31 if dtype.itemsize < 4 or dtype == I32 else 2.0**63
        wrapped = x.astype(np.int64).astype(dtype)
        if dtype == np.uint64:
            return np.where(x < 0, wrapped, x.astype(dtype)), (x >= -limit) & (x < 2 * limit)
        return wrapped, (x >= -limit) & (x < limit)


def check_cast(source, dtype, compute):
    x = cast_inputs(source)
    actual, (expected, is_defined) = compute(x), exact_cast(x, dtype)
    _assert_none(_differs(actual, expected) & is_defined, [x], actual, expected)


def bitcast_pairs():
    return [(a, b) for a, b in itertools.permutations(DTYPES, 2) if a.itemsize == b.itemsize]
