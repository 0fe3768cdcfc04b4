"""Ops that work element by element, on tensors and scalars alike."""

import math
from collections.abc import Callable
from functools import partial

from refuse import ir
from refuse.dtypes import BOOL, F32, I32, I64, DType, is_float, widened
from refuse.errors import DTypeError
from refuse.frontends.nvfuser.promotion import Value, common_dtype, may_overflow, node_of, typed
from refuse.frontends.nvfuser.table import op
from refuse.graph import build, formulas, special
from refuse.graph.build import equal, where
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


def _unary(rule: Rule, **ops: str | Formula) -> None:
    def translate(formula: Formula, arg: Value) -> Node:
        return computed(rule, formula, arg)

    _enter(translate, ops)


def _binary(rule: Rule, **ops: str | Formula) -> None:
    def translate(formula: Formula, arg1: Value, arg2: Value) -> Node:
        return computed(rule, formula, arg1, arg2)

    _enter(translate, ops)


def _enter(translate: Callable[..., Node], ops: dict[str, str | Formula]) -> None:
    """Each of nvFuser's ops is given as a formula, or as the name of ours."""
    for name, ours in ops.items():
        formula = partial(build.elementwise, ours) if isinstance(ours, str) else ours
        op(name)(partial(translate, formula))


def _same_names(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


# One operand

_unary(floating, **_same_names("exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf erfc"))
_unary(floating, **_same_names("sin cos tan sinh cosh tanh"))
_unary(floating, asin="arcsin", acos="arccos", atan="arctan")
_unary(floating, asinh="arcsinh", acosh="arccosh", atanh="arctanh")
_unary(floating, erfinv=special.erfinv, erfcinv=special.erfcinv, lgamma=special.lgamma)
_unary(floating, reciprocal=lambda x: 1 / x, sigmoid=formulas.sigmoid, signbit="signbit")
_unary(floating, isnan=formulas.is_nan, isfinite=formulas.is_finite, isinf=formulas.is_inf)
_unary(floating, isposinf=lambda x: equal(x, math.inf), isneginf=lambda x: equal(x, -math.inf))
_unary(floating, isreal=lambda x: build.full(x.shape, True, BOOL))
_unary(widened, neg="negative")
_unary(unchanged, abs="absolute", sign=formulas.sign, relu=lambda x: formulas.maximum(x, 0))
_unary(unchanged, round="rint", **_same_names("ceil floor trunc"))
_unary(unchanged, frac=lambda x: x - build.elementwise("trunc", x))
_unary(lambda dtype: dtype if is_float(dtype) else F32, silu=formulas.silu)
_unary(truth, logical_not=lambda x: equal(x, 0))


@op("bitwise_not")
def bitwise_not(arg: Value) -> Node:
    return pointwise("invert", typed(arg, integral(node_of(arg).dtype)))


@op("cast")
def cast(arg: Value, dtype: DType) -> Node:
    return typed(arg, dtype)


# Two operands


def _power(x: Node, exponent: Node) -> Node:
    if isinstance(exponent, ir.Constant) and (is_float(x.dtype) or exponent.value >= 0):
        return formulas.literal_power(x, exponent.value)
    return formulas.power(x, exponent)


@op("logical_right_shift")
def logical_right_shift(arg1: Value, arg2: Value) -> Node:
    dtype = integral(common_dtype(arg1, arg2))
    return formulas.logical_right_shift(typed(arg1, dtype), typed(arg2, dtype))


_binary(widened, add="add", sub="subtract", mul="multiply", div=formulas.divide, pow=_power)
_binary(widened, mod="fmod", **_same_names("fmod remainder maximum minimum"))
_binary(widened, eq="equal", ne="not_equal")
_binary(widened, lt="less", le="less_equal", gt="greater", ge="greater_equal")
_binary(floating, truediv="divide", atan2="arctan2", nextafter="nextafter")
_binary(integral, **_same_names("bitwise_and bitwise_or bitwise_xor gcd"))
_binary(integral, bitwise_left_shift="left_shift", bitwise_right_shift="right_shift")
_binary(truth, logical_and="bitwise_and", logical_or="bitwise_or")


# More operands


@op("add_alpha")
def add_alpha(arg1: Value, arg2: Value, alpha: Value) -> Node:
    return computed(widened, lambda a, b, scale: a + b * scale, arg1, arg2, alpha)


@op("sub_alpha")
def sub_alpha(arg1: Value, arg2: Value, alpha: Value) -> Node:
    return computed(widened, lambda a, b, scale: a - b * scale, arg1, arg2, alpha)


@op("addcmul")
def addcmul(arg1: Value, arg2: Value, arg3: Value, value: Value) -> Node:
    return computed(widened, lambda x, a, b, scale: x + a * scale * b, arg1, arg2, arg3, value)


@op("lerp")
def lerp(start: Value, end: Value, weight: Value) -> Node:
    return computed(floating, formulas.lerp, start, end, weight)


@op("where")
def choose(condition: Value, arg1: Value, arg2: Value) -> Node:
    if (found := node_of(condition).dtype) != BOOL:
        raise DTypeError(f"the condition must be Bool, not {found}")
    dtype = common_dtype(arg1, arg2)
    return where(node_of(condition), typed(arg1, dtype), typed(arg2, dtype))


@op("clamp")
def clamp(arg: Value, min: Value | None = None, max: Value | None = None) -> Node:
    bounds = {name: x for name, x in (("low", min), ("high", max)) if x is not None}

    def formula(x: Node, *limits: Node) -> Node:
        return formulas.clamp(x, **dict(zip(bounds, limits, strict=True)))

    clamped = computed(unchanged, formula, arg, *bounds.values())
    return build.cast(clamped, _kept_dtype(arg, *bounds.values()))


@op("threshold")
def threshold(arg: Value, threshold: Value, value: Value) -> Node:
    dtype = _kept_dtype(arg, threshold, value)
    is_low = computed(widened, partial(pointwise, "less_equal"), arg, threshold)
    return where(is_low, typed(value, dtype), typed(arg, dtype))


def _kept_dtype(arg: Value, *limits: Value) -> DType:
    """Limits that are scalars do not promote, even if they are floats beside integers."""
    return common_dtype(arg, *(x for x in limits if isinstance(x, Node)))
