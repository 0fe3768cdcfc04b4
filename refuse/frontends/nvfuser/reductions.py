"""Reductions, scans and products."""

from collections.abc import Callable
from functools import partial
from typing import Any

from refuse.dtypes import I64, DType, is_float, is_half
from refuse.errors import ArgumentError, DTypeError, ShapeError
from refuse.frontends.nvfuser.elementwise import computed, unchanged
from refuse.frontends.nvfuser.promotion import Value, scalar_for
from refuse.frontends.nvfuser.table import Dims, op
from refuse.graph import build, formulas, views
from refuse.graph.build import Axes, cast, widen, with_keepdims
from refuse.ir import Node, pointwise

_OPS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def _axes(dims: Dims | None, ndim: int) -> Axes:
    axes = build.checked_axes(dims, ndim)
    if ndim and not axes:
        hint = "leave out dims to reduce every axis"
        raise ArgumentError("there is no axis to reduce", hint=hint)
    return axes


def _rank(given: Any) -> int:
    reduced = _axes(given.dims, given.arg.ndim)
    return given.arg.ndim - (0 if getattr(given, "keepdim", False) else len(reduced))


def _terms(name: str, x: Node, dtype: DType | None) -> Node:
    """`x` in the result's dtype. Unless told, sums and products of integers have 64 bits."""
    if name in ("max", "min"):
        if dtype is not None:
            raise DTypeError(f"{name} takes no dtype", hint="cast its operand")
        return x
    if dtype is not None:
        return cast(x, dtype)
    return x if is_float(x.dtype) else cast(x, I64)


def _reduction(name: str) -> Callable[..., Node]:
    def translate(
        arg: Node, dims: Dims | None = None, keepdim: bool = False, dtype: DType | None = None
    ) -> Node:
        axes, arg = _axes(dims, arg.ndim), _terms(name, arg, dtype)
        if name in ("max", "min") and build.count(arg, axes) == 0:
            raise ShapeError(f"axes {axes} of shape {arg.shape} are empty, and have no {name}")
        return with_keepdims(build.reduce(_OPS[name], arg, axes), axes, keepdim)

    return translate


def _scan(name: str) -> Callable[..., Node]:
    combine = partial(pointwise, _OPS[name])

    def translate(
        arg: Node, dim: int, init: Value | None = None, dtype: DType | None = None
    ) -> Node:
        axis, arg = build.checked_axis(dim, max(arg.ndim, 1)), _terms(name, arg, dtype)
        result = build.scan(_OPS[name], arg, axis) if arg.ndim else arg
        if init is None:
            return result
        return computed(unchanged, combine, result, scalar_for(arg.dtype, init, "init"))

    return translate


for _name in _OPS:
    op(_name, _rank)(_reduction(_name))
    op(f"cum{_name}")(_scan(_name))


# Statistics


def _floats(x: Node) -> Node:
    if not is_float(x.dtype):
        raise DTypeError(f"expected floats, not {x.dtype}", hint="cast the operand to Float")
    return x


@op("var", _rank)
def var(arg: Node, dims: Dims, correction: int = 1, keepdim: bool = False) -> Node:
    axes = _axes(dims, arg.ndim)
    return with_keepdims(formulas.variance(_floats(arg), axes, correction), axes, keepdim)


@op("var_mean", _rank, results=2)
def var_mean(arg: Node, dims: Dims, correction: int = 1, keepdim: bool = False) -> list[Node]:
    if is_half(arg.dtype):
        raise DTypeError(f"{arg.dtype} is not taken, as in nvFuser", hint="cast it to Float")
    axes = _axes(dims, arg.ndim)
    _, mean, variance = formulas.moments(_floats(arg), axes, correction=correction)
    return [with_keepdims(x, axes, keepdim) for x in (variance, mean)]


@op("welford", _rank, results=3)
def welford(arg: Node, dims: Dims) -> list[Node]:
    """The mean, the sum of squared deviations from it, and the count."""
    axes = _axes(dims, arg.ndim)
    centred, mean, _ = formulas.moments(widen(_floats(arg)), axes)
    squares = build.reduce("add", centred * centred, axes)
    sums = [build.narrow(x, arg.dtype) for x in (mean, squares)]
    count = build.full(mean.shape, build.count(arg, axes), I64)
    return [build.squeeze(x, axes) for x in (*sums, count)]


# Products. Widening their operands is free: the kernel still reads the narrow ones.


def _check_one_dtype(*operands: Node) -> None:
    if len({x.dtype for x in operands}) > 1:
        raise DTypeError(f"the operands need one dtype: {' '.join(str(x.dtype) for x in operands)}")


def _rank_of_product(given: Any) -> int:
    low, high = sorted((given.arg1.ndim, given.arg2.ndim))
    return high - 1 if low == 1 else high


@op("matmul", _rank_of_product)
def matmul(arg1: Node, arg2: Node) -> Node:
    _check_one_dtype(arg1, arg2)
    return cast(build.matmul(widen(arg1), widen(arg2)), arg1.dtype)


@op("linear", lambda given: given.arg1.ndim + given.arg2.ndim - 2)
def linear(arg1: Node, arg2: Node, bias: Node | None = None) -> Node:
    _check_one_dtype(*(x for x in (arg1, arg2, bias) if x is not None))
    if arg2.ndim not in (1, 2) or arg1.shape[-1:] != arg2.shape[-1:]:
        message = f"a weight of shape {arg2.shape} does not fit an input of shape {arg1.shape}"
        raise ShapeError(message, hint="the weight is (out_features, in_features)")
    weight = views.permute(arg2, range(arg2.ndim)[::-1])
    result = build.matmul(widen(arg1), widen(weight))
    if bias is not None:
        result = result + build.expand(widen(bias), result.shape)
    return cast(result, arg1.dtype)
