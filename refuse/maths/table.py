"""Which function computes each scalar op, the same for all targets."""

import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

from refuse.dtypes import F32, I16, DType, is_half
from refuse.maths import (
    angles,
    convert,
    division,
    error_function,
    exponential,
    floats,
    hyperbolic,
    integers,
    logarithm,
    power,
    trigonometric,
)
from refuse.maths.values import Value

Lowerings: TypeAlias = dict[str, Callable[..., Value]]


def apply(op: str, args: Sequence[Value], dtype: DType) -> Any:
    """`op(*args)` as a value of `dtype`. Scalars and vectors may be mixed."""
    if op == "cast":
        return convert.cast(args[0], dtype)
    if op == "bitcast":
        return convert.bitcast(args[0], dtype)
    if op == "nextafter" and is_half(dtype):
        return _next_half(*args[0].code.align(*args))
    lowering = _ANY_KIND.get(op) or _BY_KIND[args[0].dtype.kind][op]
    return convert.cast(lowering(*args), dtype)


def _next_half(x: Value, towards: Value) -> Value:
    """The direction is found in f32, and the step is taken on the 16 bits."""
    wide, goal, bits = convert.cast(x, F32), convert.cast(towards, F32), x.view(I16)
    result = (wide < goal).equals(bits < 0).select(bits - 1, bits + 1)
    result = wide.equals(0.0).select(towards.view(I16) & -0x8000 | 1, result)
    result = (wide.equals(goal) | floats.is_nan(goal)).select(towards.view(I16), result)
    return floats.is_nan(wide).select(bits, result).view(x.dtype)


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda *args: args[0].code.intrinsic(name, *args)


_ANY_KIND: Lowerings = {
    "where": lambda condition, a, b: condition.select(a, b),
    "equal": Value.equals,
    "not_equal": Value.differs,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
}


def _from(module: ModuleType, ops: str) -> Lowerings:
    """Each of these ops is lowered by the module's function of that name."""
    return {op: getattr(module, op) for op in ops.split()}


_INTEGER: Lowerings = {
    **_from(integers, "absolute floor_divide remainder fmod power gcd"),
    **_from(integers, "left_shift right_shift bitwise_count high_product"),
}

_FLOAT: Lowerings = {
    **{op: _intrinsic(op) for op in ("maximum", "minimum", "rint", "floor", "ceil", "trunc")},
    "fmax": _intrinsic("maxnum"),
    "fmin": _intrinsic("minnum"),
    "absolute": floats.fabs,
    **_from(floats, "fma sqrt approx_sqrt signbit copysign nextafter ldexp"),
    **_from(division, "divide floor_divide remainder fmod approx_divide divide_by_large"),
    **_from(exponential, "exp exp2 expm1 approx_exp approx_expm1 flushing_exp flushing_exp2"),
    **_from(logarithm, "log log2 log10 log1p logaddexp logaddexp2"),
    **_from(logarithm, "approx_log approx_log2 approx_log10 approx_log1p approx_logaddexp"),
    **_from(power, "power approx_power rsqrt cbrt hypot"),
    **_from(trigonometric, "sin cos tan"),
    **_from(angles, "arcsin arccos arctan arctan2"),
    **_from(hyperbolic, "sinh cosh tanh arcsinh arccosh arctanh approx_tanh"),
    **_from(error_function, "erf erfc approx_erf approx_erfc"),
}

_BY_KIND: dict[str, Lowerings] = {
    "b": {"maximum": operator.or_, "minimum": operator.and_},
    "i": {"maximum": _intrinsic("smax"), "minimum": _intrinsic("smin"), **_INTEGER},
    "u": {"maximum": _intrinsic("umax"), "minimum": _intrinsic("umin"), **_INTEGER},
    "f": _FLOAT,
}
