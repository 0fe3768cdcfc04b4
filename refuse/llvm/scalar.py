"""Every scalar op as LLVM IR, the same for all targets."""

import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from refuse.dtypes import F32, I16, DType, is_half
from refuse.llvm import convert
from refuse.llvm.builder import Value
from refuse.llvm.maths import (
    angles,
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

Lowerings: TypeAlias = dict[str, Callable[..., Value]]


def apply(op: str, args: Sequence[Value], dtype: DType) -> Value:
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
    "where": Value.select,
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

_INTEGER: Lowerings = {
    "absolute": integers.absolute,
    "floor_divide": integers.floor_divide,
    "remainder": integers.remainder,
    "fmod": integers.fmod,
    "power": integers.power,
    "left_shift": integers.left_shift,
    "right_shift": integers.right_shift,
    "bitwise_count": integers.bitwise_count,
    "gcd": integers.gcd,
}

_FLOAT: Lowerings = {
    "maximum": _intrinsic("maximum"),
    "minimum": _intrinsic("minimum"),
    "fmax": _intrinsic("maxnum"),
    "fmin": _intrinsic("minnum"),
    "rint": _intrinsic("rint"),
    "floor": _intrinsic("floor"),
    "ceil": _intrinsic("ceil"),
    "trunc": _intrinsic("trunc"),
    "fma": floats.fma,
    "absolute": floats.fabs,
    "sqrt": floats.sqrt,
    "signbit": floats.signbit,
    "copysign": floats.copysign,
    "nextafter": floats.nextafter,
    "ldexp": floats.ldexp,
    "divide": operator.truediv,
    "floor_divide": division.floor_divide,
    "remainder": division.remainder,
    "fmod": division.fmod,
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "logaddexp": logarithm.logaddexp,
    "logaddexp2": logarithm.logaddexp2,
    "power": power.power,
    "rsqrt": power.rsqrt,
    "cbrt": power.cbrt,
    "hypot": power.hypot,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "arcsin": angles.arcsin,
    "arccos": angles.arccos,
    "arctan": angles.arctan,
    "arctan2": angles.arctan2,
    "sinh": hyperbolic.sinh,
    "cosh": hyperbolic.cosh,
    "tanh": hyperbolic.tanh,
    "arcsinh": hyperbolic.arcsinh,
    "arccosh": hyperbolic.arccosh,
    "arctanh": hyperbolic.arctanh,
    "erf": error_function.erf,
    "erfc": error_function.erfc,
    "approx_divide": division.approx_divide,
    "approx_exp": exponential.approx_exp,
    "flushing_exp": exponential.flushing_exp,
    "divide_by_large": division.divide_by_large,
    "approx_erfc": error_function.approx_erfc,
    "approx_tanh": hyperbolic.approx_tanh,
    "approx_erf": error_function.approx_erf,
}

_BY_KIND: dict[str, Lowerings] = {
    "b": {"maximum": operator.or_, "minimum": operator.and_},
    "i": {"maximum": _intrinsic("smax"), "minimum": _intrinsic("smin"), **_INTEGER},
    "u": {"maximum": _intrinsic("umax"), "minimum": _intrinsic("umin"), **_INTEGER},
    "f": _FLOAT,
}
