"""Reductions, scans and products."""

from collections.abc import Sequence
from functools import partial

from refuse.dtypes import BOOL, DType, widened
from refuse.frontends.torch.elementwise import add, scaled
from refuse.frontends.torch.table import axis_of, translates
from refuse.graph import build, formulas
from refuse.graph.build import Axes, cast, narrow, widen, with_keepdims
from refuse.ir import Node
from refuse.ops import OPS

Dims = int | Sequence[int] | None


def _axes(x: Node, dim: Dims) -> Axes:
    """No axes at all stand for every axis."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return tuple(d % x.ndim for d in dims if x.ndim)


def reduce(op: str, out: DType, x: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    axes = _axes(x, dim)
    return with_keepdims(narrow(build.reduce(op, widen(cast(x, out)), axes), out), axes, keepdim)


translates("sum")(partial(reduce, "add"))
translates("prod")(partial(reduce, "multiply"))
translates("amax max.default")(partial(reduce, "maximum"))
translates("amin min.default")(partial(reduce, "minimum"))


def truth(op: str, out: DType, x: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    """Unlike other reductions, `any` and `all` take an empty list of axes at its word."""
    truths = cast(x, BOOL)
    return cast(truths if dim == [] else reduce(op, BOOL, truths, dim, keepdim), out)


translates("any")(partial(truth, "maximum"))
translates("all")(partial(truth, "minimum"))


def arg_reduce(op: str, out: DType, x: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    axes = _axes(x, dim)
    return with_keepdims(build.reduce(op, x, axes), axes, keepdim)


def extreme(op: str, out: DType, x: Node, dim: int, keepdim: bool = False) -> tuple[Node, Node]:
    arg_op = f"arg{OPS[op].reduction}"
    return reduce(op, out, x, dim, keepdim), arg_reduce(arg_op, out, x, dim, keepdim)


translates("argmax")(partial(arg_reduce, "argmax"))
translates("argmin")(partial(arg_reduce, "argmin"))
translates("max.dim")(partial(extreme, "maximum"))
translates("min.dim")(partial(extreme, "minimum"))


@translates("mean")
def mean(out: DType, x: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    axes = _axes(x, dim)
    return with_keepdims(narrow(formulas.mean(cast(x, widened(out)), axes), out), axes, keepdim)


@translates("var.correction")
def variance(
    out: DType, x: Node, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Node:
    axes = _axes(x, dim)
    spread = formulas.variance(x, axes, 1 if correction is None else correction)
    return with_keepdims(spread, axes, keepdim)


@translates("var_mean.correction")
def variance_and_mean(
    out: DType, x: Node, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Node, Node]:
    return variance(out, x, dim, correction, keepdim), mean(out, x, dim, keepdim)


def scan(op: str, out: DType, x: Node, dim: int) -> Node:
    x = cast(x, out)
    return narrow(build.scan(op, widen(x), axis_of(x, dim)), out) if x.ndim else x


translates("cumsum")(partial(scan, "add"))
translates("cumprod")(partial(scan, "multiply"))


@translates("mm.default bmm.default")
def product(out: DType, a: Node, b: Node) -> Node:
    return build.matmul(a, b)


@translates("addmm.default baddbmm.default")
def add_product(out: DType, x: Node, a: Node, b: Node, beta: float = 1, alpha: float = 1) -> Node:
    """Where `beta` is 0, `x` is ignored, its NaNs included."""
    total = scaled(widen(build.matmul(a, b)), alpha)
    return narrow(add(total, widen(x), beta) if beta else total, out)
