"""Elementwise ops, and ops that make a tensor from nothing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from refuse import ir
from refuse.dtypes import BOOL, F64, I64, DType, is_float, widened
from refuse.frontends.torch.table import Value, translates, typed
from refuse.graph import build
from refuse.graph.build import cast, narrow, where
from refuse.ir import Node, pointwise
from refuse.runtime.arrays.pytorch import FROM_TORCH, TO_TORCH

Formula = Callable[..., Node]


def arithmetic(names: str) -> Callable[[Formula], Formula]:
    """Enters a formula whose operands are promoted to the result's dtype, or f32 for 16 bits."""

    def enter(formula: Formula) -> Formula:
        @translates(names)
        def translation(out: DType, *operands: Value | None, **options: Any) -> Node:
            wide = [x if x is None else typed(x, widened(out)) for x in operands]
            return narrow(formula(*wide, **options), out)

        return formula

    return enter


def _op(name: str) -> Formula:
    return lambda *operands: pointwise(name, *operands)


def _pairs(text: str) -> list[tuple[str, str]]:
    """Each word is PyTorch's name for an op, and after a colon ours, if that differs."""
    return [(word.split(":")[0], word.split(":")[-1]) for word in text.split()]


# Arithmetic

for theirs, ours in _pairs("""
    exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf erfc sin cos tan sinh cosh tanh
    asin:arcsin acos:arccos atan:arctan asinh:arcsinh acosh:arccosh atanh:arctanh atan2:arctan2
    hypot logaddexp logaddexp2 copysign neg:negative maximum minimum
    clamp_min:maximum clamp_max:minimum bitwise_not:invert bitwise_and bitwise_or bitwise_xor
    bitwise_left_shift:left_shift bitwise_right_shift:right_shift
    __lshift__:left_shift __rshift__:right_shift
"""):
    arithmetic(theirs)(_op(ours))


@arithmetic("mul")
def multiply(a: Node, b: Node) -> Node:
    return pointwise("bitwise_and" if a.dtype == BOOL else "multiply", a, b)


def scaled(x: Node, factor: Value) -> Node:
    return x if factor == 1 else multiply(x, typed(factor, x.dtype))


@arithmetic("add.Tensor add.Scalar")
def add(a: Node, b: Node, alpha: Value = 1) -> Node:
    return pointwise("bitwise_or" if a.dtype == BOOL else "add", a, scaled(b, alpha))


@arithmetic("sub.Tensor sub.Scalar")
def subtract(a: Node, b: Node, alpha: Value = 1) -> Node:
    return pointwise("subtract", a, scaled(b, alpha))


arithmetic("rsub")(lambda a, b, alpha=1: subtract(b, a, alpha))
arithmetic("prims.fma")(lambda a, b, c: add(multiply(a, b), c))
arithmetic("reciprocal")(lambda x: pointwise("divide", 1, x))
arithmetic("abs")(lambda x: x if x.dtype.kind in "bu" else pointwise("absolute", x))
arithmetic("relu")(lambda x: pointwise("maximum", x, 0))
arithmetic("fmax")(lambda a, b: pointwise("fmax" if is_float(a.dtype) else "maximum", a, b))
arithmetic("fmin")(lambda a, b: pointwise("fmin" if is_float(a.dtype) else "minimum", a, b))


@arithmetic("clamp")
def clamp(x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    x = x if low is None else pointwise("maximum", x, low)
    return x if high is None else pointwise("minimum", x, high)


@arithmetic("sign")
def sign(x: Node) -> Node:
    return where(pointwise("less", x, 0), typed(-1, x.dtype), cast(_positive(x), x.dtype))


def _positive(x: Node) -> Node:
    return pointwise("greater", x, 0)


@translates("pow")
def power(out: DType, base: Value, exponent: Value) -> Node:
    x = typed(base, widened(out))
    if out == BOOL:
        return pointwise("greater_equal", x, typed(exponent, BOOL))
    if exponent == -0.5:
        return narrow(pointwise("rsqrt", x), out)
    if not isinstance(exponent, Node):
        return narrow(build.power(x, exponent), out)
    n = cast(exponent, x.dtype)
    if out.kind != "i":
        return narrow(pointwise("power", x, n), out)
    # A negative power of an integer is truncated, which leaves only those of 1 and -1.
    is_unit = pointwise("equal", pointwise("absolute", x), 1)
    inverse = where(is_unit, pointwise("power", x, pointwise("bitwise_and", n, 1)), 0)
    return where(pointwise("less", n, 0), inverse, pointwise("power", x, n))


@translates("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def divide(out: DType, a: Value, b: Value, rounding_mode: str | None = None) -> Node:
    x, y = typed(a, widened(out)), typed(b, widened(out))
    if rounding_mode == "floor":
        return narrow(pointwise("floor_divide", x, y), out)
    if not is_float(out):
        return pointwise("floor_divide", subtract(x, pointwise("fmod", x, y)), y)
    quotient = pointwise("divide", x, y)
    if not rounding_mode:
        return narrow(quotient, out)
    if isinstance(b, Node):  # only a quotient of two tensors is first rounded to 16 bits
        quotient = narrow(quotient, out)
    return narrow(pointwise("trunc", quotient), out)


translates("floor_divide")(lambda out, a, b: divide(out, a, b, "floor"))


# Activations


@arithmetic("sigmoid")
def sigmoid(x: Node) -> Node:
    return _over_one_plus_exp(1, pointwise("negative", x))


@arithmetic("silu")
def silu(x: Node) -> Node:
    return _over_one_plus_exp(x, pointwise("negative", x))


def _over_one_plus_exp(numerator: Value, x: Node) -> Node:
    return pointwise("divide", numerator, pointwise("add", pointwise("exp", x), 1))


@arithmetic("gelu")
def gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "none":
        return multiply(scaled(x, 0.5), pointwise("erfc", scaled(x, -math.sqrt(0.5))))
    slope = -2 * math.sqrt(2 / math.pi)
    factor = pointwise("add", scaled(multiply(x, x), slope * 0.044715), slope)
    return _over_one_plus_exp(x, multiply(x, factor))


# Ops that jump. They are not widened, so that they see 16-bit operands rounded.


def _rounding(op: str) -> Formula:
    return lambda out, x: pointwise(op, x) if is_float(out) else x


def _exact(op: str) -> Formula:
    return lambda out, a, b: pointwise(op, typed(a, out), typed(b, out))


def _comparison(op: str) -> Formula:
    def compare(out: DType, a: Value, b: Value) -> Node:
        common = FROM_TORCH[torch.result_type(_example(a), _example(b))]
        return pointwise(op, typed(a, common), typed(b, common))

    return compare


def _example(x: Value) -> Any:
    """What PyTorch's promotion looks at: the dtype, and whether there are axes."""
    if not isinstance(x, Node):
        return x
    return torch.empty((1,) * x.ndim, dtype=TO_TORCH[x.dtype], device="meta")


for theirs, ours in _pairs("floor ceil trunc round.default:rint"):
    translates(theirs)(_rounding(ours))
for theirs, ours in _pairs("""
    remainder fmod logical_and:bitwise_and logical_or:bitwise_or logical_xor:bitwise_xor
"""):
    translates(theirs)(_exact(ours))
for theirs, ours in _pairs("eq:equal ne:not_equal lt:less le:less_equal gt:greater"):
    translates(theirs)(_comparison(ours))
translates("ge")(_comparison("greater_equal"))
translates("logical_not")(lambda out, x: pointwise("invert", cast(x, BOOL)))
translates("isnan")(lambda out, x: build.is_nan(x))


@translates("isinf")
def is_infinite(out: DType, x: Node) -> Node:
    if not is_float(x.dtype):
        return build.full(x.shape, False, BOOL)
    return pointwise("equal", pointwise("absolute", x), math.inf)


@translates("signbit")
def sign_bit(out: DType, x: Node) -> Node:
    return pointwise("signbit", x) if is_float(x.dtype) else pointwise("less", x, 0)


# Choosing and copying


@translates("where.self")
def choose(out: DType, condition: Node, a: Value, b: Value) -> Node:
    return where(condition, typed(a, out), typed(b, out))


@translates("masked_fill")
def masked_fill(out: DType, x: Node, mask: Node, value: Value) -> Node:
    return choose(out, mask, value, x)


@translates("_to_copy clone lift_fresh_copy prims.convert_element_type")
def convert(out: DType, x: Node, dtype: Any = None) -> Node:
    return cast(x, out)


@translates("copy copy_ fill full_like")
def fill(out: DType, like: Node, source: Value, non_blocking: bool = False) -> Node:
    return build.expand(typed(source, out), like.shape)


@translates("full")
def full(out: DType, size: Sequence[int], value: Value) -> Node:
    return build.expand(typed(value, out), tuple(size))


translates("scalar_tensor")(lambda out, value: typed(value, out))
translates("zeros")(lambda out, size: full(out, size, 0))
translates("ones")(lambda out, size: full(out, size, 1))
translates("zeros_like")(lambda out, like: fill(out, like, 0))
translates("ones_like")(lambda out, like: fill(out, like, 1))


@translates("prims.iota")
def iota(out: DType, length: int, *, start: int, step: int) -> Node:
    return cast(build.progression(start, step, length), out)


@translates("arange.start arange.start_step")
def arange(out: DType, start: float, end: float, step: float = 1) -> Node:
    if out == I64:
        start, end, step = int(start), int(end), int(step)
    length = math.ceil((end - start) / step)
    if isinstance(start, int) and isinstance(step, int):
        return iota(out, length, start=start, step=step)
    return cast(pointwise("add", scaled(cast(ir.Iota(length), F64), step), start), out)


translates("arange.default")(lambda out, end: arange(out, 0, end))
