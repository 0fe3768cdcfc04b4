"""Ops that work element by element, on tensors and scalars alike."""

import functools
import math
from collections.abc import Callable

import numpy as np

from refuse import ir
from refuse.dtypes import BOOL, F32, I32, I64, DType, is_float, widened
from refuse.errors import DTypeError
from refuse.frontends.nvfuser import special
from refuse.frontends.nvfuser.promotion import Value, common_dtype, may_overflow, node_of, typed
from refuse.frontends.nvfuser.table import op
from refuse.graph import build
from refuse.graph.build import where
from refuse.ir import Node, pointwise

Formula = Callable[..., Node]
Rule = Callable[[DType], DType]

# From the operands' common dtype, the one to compute in. Most ops use `widened`.


def unchanged(dtype: DType) -> DType:
    return dtype


def floating(dtype: DType) -> DType:
    return widened(dtype) if is_float(dtype) else F32


def integral(dtype: DType) -> DType:
    if is_float(dtype):
        raise DTypeError(f"expected integers or bools, not {dtype}")
    return dtype


def truth(dtype: DType) -> DType:
    return BOOL


def computed(rule: Rule, formula: Formula, *operands: Value) -> Node:
    dtype = rule(common_dtype(*operands))
    if dtype == BOOL:  # the graph has no arithmetic on bools
        numbers = (build.cast(typed(x, BOOL), I32) for x in operands)
        return build.cast(formula(*numbers), BOOL)
    if dtype == I32 and any(may_overflow(x, I32) for x in operands):  # only the result wraps
        wide = formula(*(typed(x, I64) for x in operands))
        return wide if wide.dtype == BOOL else build.cast(wide, I32)
    return formula(*(typed(x, dtype) for x in operands))


def _formula(given: str | Formula) -> Formula:
    return functools.partial(pointwise, given) if isinstance(given, str) else given


def _unary(rule: Rule, **formulas: str | Formula) -> None:
    def translation(formula: Formula) -> Formula:
        def translate(arg: Value) -> Node:
            return computed(rule, formula, arg)

        return translate

    for name, formula in formulas.items():
        op(name)(translation(_formula(formula)))


def _binary(rule: Rule, **formulas: str | Formula) -> None:
    def translation(formula: Formula) -> Formula:
        def translate(arg1: Value, arg2: Value) -> Node:
            return computed(rule, formula, arg1, arg2)

        return translate

    for name, formula in formulas.items():
        op(name)(translation(_formula(formula)))


def _same_names(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


# One operand


def _rounding(name: str) -> Formula:
    return lambda x: pointwise(name, x) if is_float(x.dtype) else x


def _magnitude(x: Node) -> Node:
    return x if x.dtype.kind == "u" else pointwise("absolute", x)


def _sign(x: Node) -> Node:
    above, below = (build.cast(pointwise(side, x, 0), x.dtype) for side in ("greater", "less"))
    return pointwise("subtract", above, below)


def _over_one_plus_exp(numerator: ir.Operand, x: Node) -> Node:
    exponential = pointwise("exp", pointwise("negative", x))
    return pointwise("divide", numerator, pointwise("add", exponential, 1))


_unary(floating, **_same_names("exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf erfc"))
_unary(floating, **_same_names("sin cos tan sinh cosh tanh"))
_unary(floating, asin="arcsin", acos="arccos", atan="arctan")
_unary(floating, asinh="arcsinh", acosh="arccosh", atanh="arctanh")
_unary(floating, erfinv=special.erfinv, erfcinv=special.erfcinv, lgamma=special.lgamma)
_unary(
    floating,
    reciprocal=lambda x: pointwise("divide", 1, x),
    sigmoid=lambda x: _over_one_plus_exp(1, x),
    signbit="signbit",
    isnan=build.is_nan,
    isfinite=lambda x: pointwise("less", _magnitude(x), math.inf),
    isinf=lambda x: pointwise("equal", _magnitude(x), math.inf),
    isposinf=lambda x: pointwise("equal", x, math.inf),
    isneginf=lambda x: pointwise("equal", x, -math.inf),
    isreal=lambda x: build.full(x.shape, True, BOOL),
)
_unary(widened, neg="negative")
_unary(
    unchanged,
    abs=_magnitude,
    sign=_sign,
    relu=lambda x: pointwise("maximum", x, 0),
    ceil=_rounding("ceil"),
    floor=_rounding("floor"),
    trunc=_rounding("trunc"),
    round=_rounding("rint"),
    frac=lambda x: pointwise("subtract", x, _rounding("trunc")(x)),
)
_unary(lambda dtype: dtype if is_float(dtype) else F32, silu=lambda x: _over_one_plus_exp(x, x))
_unary(truth, logical_not=lambda x: pointwise("equal", x, 0))


@op("bitwise_not")
def bitwise_not(arg: Value) -> Node:
    return pointwise("invert", typed(arg, integral(node_of(arg).dtype)))


@op("cast")
def cast(arg: Value, dtype: DType) -> Node:
    return typed(arg, dtype)


# Two operands


def _divide(a: Node, b: Node) -> Node:
    """Integers truncate toward zero."""
    if is_float(a.dtype):
        return pointwise("divide", a, b)
    return pointwise("floor_divide", pointwise("subtract", a, pointwise("fmod", a, b)), b)


def _power(x: Node, exponent: Node) -> Node:
    if isinstance(exponent, ir.Constant) and (is_float(x.dtype) or exponent.value >= 0):
        return build.power(x, exponent.value)
    if x.dtype.kind != "i":
        return pointwise("power", x, exponent)
    # A negative power of an integer truncates to 0, unless the base is 1 or -1.
    negative = pointwise("less", exponent, 0)
    power = pointwise("power", x, where(negative, pointwise("bitwise_and", exponent, 1), exponent))
    vanishes = pointwise("bitwise_and", negative, pointwise("not_equal", _magnitude(x), 1))
    return where(vanishes, 0, power)


@op("logical_right_shift")
def shift_zeros_in(arg1: Value, arg2: Value) -> Node:
    dtype = integral(common_dtype(arg1, arg2))
    unsigned = np.dtype(f"u{dtype.itemsize}")
    bits, count = (build.cast(typed(x, dtype), unsigned) for x in (arg1, arg2))
    return build.cast(pointwise("right_shift", bits, count), dtype)


_binary(widened, add="add", sub="subtract", mul="multiply", div=_divide, pow=_power)
_binary(widened, mod="fmod", **_same_names("fmod remainder maximum minimum"))
_binary(widened, eq="equal", ne="not_equal")
_binary(widened, lt="less", le="less_equal", gt="greater", ge="greater_equal")
_binary(floating, truediv="divide", atan2="arctan2", nextafter="nextafter")
_binary(integral, **_same_names("bitwise_and bitwise_or bitwise_xor gcd"))
_binary(integral, bitwise_left_shift="left_shift", bitwise_right_shift="right_shift")
_binary(truth, logical_and="bitwise_and", logical_or="bitwise_or")


# More operands


def _scaled(name: str) -> Formula:
    return lambda a, b, scale: pointwise(name, a, pointwise("multiply", b, scale))


@op("add_alpha")
def add_alpha(arg1: Value, arg2: Value, alpha: Value) -> Node:
    return computed(widened, _scaled("add"), arg1, arg2, alpha)


@op("sub_alpha")
def sub_alpha(arg1: Value, arg2: Value, alpha: Value) -> Node:
    return computed(widened, _scaled("subtract"), arg1, arg2, alpha)


@op("addcmul")
def addcmul(arg1: Value, arg2: Value, arg3: Value, value: Value) -> Node:
    def formula(x: Node, a: Node, b: Node, scale: Node) -> Node:
        return _scaled("add")(x, pointwise("multiply", a, scale), b)

    return computed(widened, formula, arg1, arg2, arg3, value)


@op("lerp")
def lerp(start: Value, end: Value, weight: Value) -> Node:
    def from_the_nearer_end(a: Node, b: Node, t: Node) -> Node:
        gap = pointwise("subtract", b, a)
        from_b = _scaled("subtract")(b, gap, pointwise("subtract", 1, t))
        return where(pointwise("less", t, 0.5), _scaled("add")(a, gap, t), from_b)

    return computed(floating, from_the_nearer_end, start, end, weight)


@op("where")
def choose(condition: Value, arg1: Value, arg2: Value) -> Node:
    if (found := node_of(condition).dtype) != BOOL:
        raise DTypeError(f"the condition must be Bool, not {found}")
    dtype = common_dtype(arg1, arg2)
    return where(node_of(condition), typed(arg1, dtype), typed(arg2, dtype))


@op("clamp")
def clamp(arg: Value, min: Value | None = None, max: Value | None = None) -> Node:
    bounds = {name: x for name, x in (("maximum", min), ("minimum", max)) if x is not None}

    def formula(x: Node, *limits: Node) -> Node:
        for name, limit in zip(bounds, limits, strict=True):
            x = pointwise(name, x, limit)
        return x

    clamped = computed(unchanged, formula, arg, *bounds.values())
    return build.cast(clamped, _kept_dtype(arg, *bounds.values()))


@op("threshold")
def threshold(arg: Value, threshold: Value, value: Value) -> Node:
    dtype = _kept_dtype(arg, threshold, value)
    is_low = computed(widened, _formula("less_equal"), arg, threshold)
    return where(is_low, typed(value, dtype), typed(arg, dtype))


def _kept_dtype(arg: Value, *limits: Value) -> DType:
    """Limits that are scalars do not promote, even if they are floats beside integers."""
    return common_dtype(arg, *(x for x in limits if isinstance(x, Node)))
