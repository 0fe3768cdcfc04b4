"""Elementwise ops, and ops that make a tensor from nothing."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from refuse import ir, sizes as sz
from refuse.dtypes import BOOL, F64, I64, DType, is_float, widened
from refuse.frontends.torch.table import Value, translates, typed
from refuse.graph import build, formulas
from refuse.graph.build import cast, less, narrow, where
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


def _pairs(text: str) -> list[tuple[str, str]]:
    """Each word is PyTorch's name for an op, and after a colon ours, if that differs."""
    return [(word.split(":")[0], word.split(":")[-1]) for word in text.split()]


# Arithmetic

for theirs, ours in _pairs("""
    exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf erfc sin cos tan sinh cosh tanh
    asin:arcsin acos:arccos atan:arctan asinh:arcsinh acosh:arccosh atanh:arctanh atan2:arctan2
    hypot logaddexp logaddexp2 copysign neg:negative abs:absolute mul:multiply
    maximum minimum fmax fmin clamp_min:maximum clamp_max:minimum
    bitwise_not:invert bitwise_and bitwise_or bitwise_xor
    bitwise_left_shift:left_shift bitwise_right_shift:right_shift
    __lshift__:left_shift __rshift__:right_shift
"""):
    arithmetic(theirs)(partial(build.elementwise, ours))


def scaled(x: Node, factor: Value) -> Node:
    return x if factor == 1 else build.elementwise("multiply", x, typed(factor, x.dtype))


@arithmetic("add.Tensor add.Scalar")
def add(a: Node, b: Node, alpha: Value = 1) -> Node:
    return build.elementwise("add", a, scaled(b, alpha))


@arithmetic("sub.Tensor sub.Scalar")
def subtract(a: Node, b: Node, alpha: Value = 1) -> Node:
    return a - scaled(b, alpha)


arithmetic("rsub")(lambda a, b, alpha=1: subtract(b, a, alpha))
arithmetic("prims.fma")(lambda a, b, c: add(build.elementwise("multiply", a, b), c))
arithmetic("reciprocal")(lambda x: 1 / x)
arithmetic("relu")(lambda x: formulas.maximum(x, 0))
arithmetic("clamp")(formulas.clamp)
arithmetic("sigmoid")(formulas.sigmoid)
arithmetic("silu")(formulas.silu)
arithmetic("mish")(formulas.mish)
arithmetic("gelu")(formulas.gelu)
arithmetic("sign")(formulas.sign)


@translates("pow")
def power(out: DType, base: Value, exponent: Value) -> Node:
    x = typed(base, widened(out))
    exponent = int(exponent) if sz.varies(exponent) else exponent  # type: ignore[arg-type]
    if out == BOOL:
        return pointwise("greater_equal", x, typed(exponent, BOOL))
    if exponent == -0.5:
        return narrow(pointwise("rsqrt", x), out)
    if isinstance(exponent, Node):
        return narrow(formulas.power(x, cast(exponent, x.dtype)), out)
    return narrow(formulas.literal_power(x, exponent), out)


@translates("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def divide(out: DType, a: Value, b: Value, rounding_mode: str | None = None) -> Node:
    x, y = typed(a, widened(out)), typed(b, widened(out))
    if rounding_mode == "floor":
        return narrow(pointwise("floor_divide", x, y), out)
    quotient = formulas.divide(x, y)
    if not (rounding_mode and is_float(out)):
        return narrow(quotient, out)
    if isinstance(b, Node):  # only a quotient of two tensors is first rounded to 16 bits
        quotient = narrow(quotient, out)
    return narrow(pointwise("trunc", quotient), out)


translates("floor_divide")(lambda out, a, b: divide(out, a, b, "floor"))


# Discontinuous ops. They are not widened, so that they see 16-bit operands rounded.


def _exact(op: str) -> Formula:
    return lambda out, *operands: build.elementwise(op, *(typed(x, out) for x in operands))


def _comparison(op: str) -> Formula:
    def compare(out: DType, a: Value, b: Value) -> Node:
        common = FROM_TORCH[torch.result_type(_example(a), _example(b))]
        return pointwise(op, typed(a, common), typed(b, common))

    return compare


def _example(x: Value) -> Any:
    """What PyTorch's promotion looks at: the dtype, and whether there are axes."""
    if not isinstance(x, Node):
        return sz.estimate(x)
    return torch.empty((1,) * x.ndim, dtype=TO_TORCH[x.dtype], device="meta")


for theirs, ours in _pairs("""
    floor ceil trunc round.default:rint remainder fmod
    logical_and:bitwise_and logical_or:bitwise_or logical_xor:bitwise_xor logical_not:invert
"""):
    translates(theirs)(_exact(ours))
for theirs, ours in _pairs("""
    eq:equal ne:not_equal lt:less le:less_equal gt:greater ge:greater_equal
"""):
    translates(theirs)(_comparison(ours))
translates("isnan")(lambda out, x: formulas.is_nan(x))
translates("isinf")(lambda out, x: formulas.is_inf(x))


@translates("signbit")
def sign_bit(out: DType, x: Node) -> Node:
    return pointwise("signbit", x) if is_float(x.dtype) else less(x, 0)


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
        start, end, step = (x if isinstance(x, int) else int(x) for x in (start, end, step))
    is_whole = all(isinstance(x, int) for x in (start, end, step))
    length: Any = -((start - end) // step) if is_whole else math.ceil((end - start) / step)
    if isinstance(start, int) and isinstance(step, int):
        return iota(out, length, start=start, step=step)
    return cast(scaled(cast(ir.Iota(length), F64), step) + start, out)


translates("arange.default")(lambda out, end: arange(out, 0, end))
