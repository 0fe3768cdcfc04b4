"""Calls of ufuncs: NumPy's promotion, and those ufuncs that the graph has no op for."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refuse import ir, sizes as sz
from refuse.dtypes import BF16, BOOL, F16, I64, U8, U64, DType, is_float, limits
from refuse.errors import ArgumentError
from refuse.frontends.numpy import operands, scipy_special, tracer
from refuse.frontends.numpy.bfloat16 import deliberate, promotion
from refuse.frontends.numpy.operands import Kind, as_node, example, kind_of, operand
from refuse.frontends.numpy.recording import active
from refuse.frontends.numpy.scalars import specialize
from refuse.frontends.numpy.tracer import Tracer, destination, fresh, implements, unsupported
from refuse.graph import build, formulas, views
from refuse.graph.build import cast, checked_axis, equal, less, where
from refuse.ir import Node, pointwise
from refuse.ops import OPS, PREDICATES

COMPARISONS = {name for name in PREDICATES if OPS[name].arity == 2}
_OPERATORS = {"add", "subtract", "multiply", "divide", "negative", "absolute", "power", "square"}


@implements(np.ufunc.__call__)
def call(
    ufunc: np.ufunc,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: str = "same_kind",
    order: str = "K",
    subok: bool = True,
    **core_axes: Any,
) -> Any:
    targets: list[Tracer | None] = [None] * ufunc.nout
    if isinstance(out, tuple):
        targets = [None if x is None else destination(x) for x in out]
    out_dtypes = [None if target is None else target.dtype for target in targets]
    nodes = _results(ufunc, inputs, operands.optional_dtype(dtype), casting, out_dtypes, core_axes)
    mask = None if where is True else as_mask(where)

    results = []
    for node, target in zip(nodes, targets, strict=True):
        if target is None:
            if mask is not None:  # NumPy leaves the other elements unset
                node = build.where(mask, node, 0)
            layout_from = None if order == "F" else [*inputs, where]
            results.append(fresh(node, layout_from, not node.shape and out is not ...))
            continue
        node = cast(node, target.dtype)
        if mask is not None:
            node = build.where(mask, node, target.node)
        target.write(build.expand(node, target.shape))
        results.append(target)
    return results[0] if ufunc.nout == 1 else tuple(results)


@implements(np.ufunc.outer)
def outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    left, right = as_node(a), as_node(b)
    left = build.reshape(left, left.shape + (1,) * right.ndim)
    return call(ufunc, fresh(left, [a]), fresh(right, [b]), **options)


def as_mask(value: Any) -> Node:
    """The argument `where=`."""
    mask = as_node(value)
    if mask.shape and mask.dtype != BOOL:
        raise TypeError(f"where= must hold bools, not {mask.dtype}")
    return cast(mask, BOOL)


def apply(ufunc: np.ufunc, *inputs: Any, dtype: DType | None = None) -> Node:
    """`ufunc(*inputs)`, for use within other operations."""
    casting = "same_kind" if dtype is None else "unsafe"
    return _results(ufunc, inputs, dtype, casting, [None], {})[0]


def _results(
    ufunc: np.ufunc,
    inputs: Sequence[Any],
    dtype: DType | None,
    casting: str,
    out_dtypes: Sequence[DType | None],
    core_axes: dict[str, Any],
) -> list[Node]:
    name, of_scipy = ufunc.__name__, scipy_special.formula_of(ufunc)
    if not (of_scipy or name in LOWERINGS or name in OPS):
        raise unsupported(f"the ufunc {name}")
    if extra := core_axes.keys() - ({"axis"} if name == "vecdot" else set()):
        raise unsupported(f"{name} with {', '.join(sorted(extra))}=", "use astype and moveaxis")
    if name in ("power", "float_power"):
        inputs = [inputs[0], specialize(inputs[1])]
    given = [operand(x, is_multiplied=ufunc.signature is not None) for x in inputs]
    loop = _loop(ufunc, dtype, casting, *map(kind_of, given), *out_dtypes)
    if name in COMPARISONS and (known := _compare_out_of_range(name, given, loop[0])):
        return [known]

    if dtype is None:
        args = operands.all_coerced(given, loop)
    else:
        args = [deliberate(as_node(x, wanted)) for x, wanted in zip(given, loop, strict=False)]
    if name == "power" and not is_float(loop[0]):
        _check_exponent(inputs[1])
    results = [of_scipy(*args)] if of_scipy else _lower(name, args, core_axes)
    is_traced = any(isinstance(x, Node) for x in given)
    are_weak = not any(isinstance(kind_of(x), np.dtype) for x in given)
    if name in _OPERATORS and dtype is None and is_traced and are_weak:
        active().weak.update(results)  # as arithmetic on Python's numbers gives another
    return results


def _lower(name: str, args: Sequence[Node], core_axes: dict[str, Any]) -> list[Node]:
    """The results of a ufunc on operands that have the dtypes of its loop."""
    dtype = args[0].dtype
    if name in COMPARISONS and dtype != args[1].dtype:
        return [_compare_mixed_signs(name, *args)]
    if not is_float(dtype) and name in _ON_INTEGERS:
        return [_ON_INTEGERS[name](*args)]
    if name not in LOWERINGS:
        return [build.elementwise(name, *args)]
    results = LOWERINGS[name](*args, **core_axes)
    return [results] if isinstance(results, Node) else list(results)


@promotion
@functools.lru_cache(maxsize=None, typed=True)
def _loop(ufunc: np.ufunc, dtype: DType | None, casting: Any, *kinds: Kind) -> tuple[DType, ...]:
    """The dtypes of the inputs and outputs of the loop that NumPy would run."""
    signature = (None,) * ufunc.nin + (dtype,) * ufunc.nout
    loop = ufunc.resolve_dtypes(kinds, signature=signature, casting=casting)
    return tuple(map(operands.checked_dtype, loop))


def _check_exponent(exponent: Any) -> None:
    """Integers have no negative powers. An exponent that is traced cannot be checked."""
    if tracer.is_really(exponent, int | np.integer | np.ndarray) and np.any(exponent < 0):
        message = "integers to negative integer powers are not allowed"
        raise ArgumentError(message, hint="make the base a float first")


# Comparisons


def _compare_out_of_range(name: str, given: Sequence[Any], dtype: DType) -> Node | None:
    """A Python integer that `dtype` cannot hold compares the same way with every element."""
    if dtype.kind not in "iu":
        return None
    lowest, highest = limits(dtype)
    if not any(isinstance(x, int) and not lowest <= x <= highest for x in given):
        return None
    shape = ir.broadcast_shape(*(x.shape for x in given if isinstance(x, Node)))
    examples = (example(x.dtype) if isinstance(x, Node) else sz.least(x) for x in given)
    answer = getattr(np, name)(*examples)
    return build.full(shape, answer.item(), BOOL)


def _compare_mixed_signs(name: str, a: Node, b: Node) -> Node:
    """int64 against uint64, exactly."""
    signed = a if a.dtype == I64 else b
    if_negative = getattr(np, name)(*((-1, 0) if signed is a else (0, -1)))
    unsigned = pointwise(name, cast(a, U64), cast(b, U64))
    return where(less(signed, 0), bool(if_negative), unsigned)


# Ufuncs made of other ops


def _logical(op: str) -> Callable[..., Node]:
    return lambda *args: pointwise(op, *(cast(x, BOOL) for x in args))


def _sign(x: Node) -> Node:
    zero_or_nan = x if x.dtype == BF16 else formulas.absolute(x)  # only ml_dtypes keeps -0
    return where(pointwise("greater", x, 0), 1, where(less(x, 0), -1, zero_or_nan))


def _integer_reciprocal(x: Node) -> Node:
    with np.errstate(all="ignore"):
        of_zero = np.reciprocal(np.zeros(1, x.dtype)).item()  # differs between processors
    truncated = where(equal(formulas.absolute(x), 1), x, 0)
    return where(equal(x, 0), of_zero, truncated)


def _power(x: Node, exponent: Node) -> Node:
    is_converted = ir.is_op(exponent, "cast", "coerce") and is_float(x.dtype)
    literal = exponent.operands[0] if is_converted else exponent
    if isinstance(literal, ir.Constant) and literal.value in (-2, -1, 0, 0.5, 1, 2, 3, 4):
        return formulas.literal_power(x, literal.value)
    return pointwise("power", x, exponent)


def _scaled(factor: float) -> Callable[[Node], Node]:
    return lambda x: build.narrow(build.widen(x) * factor, x.dtype)


def _spacing(x: Node) -> Node:
    # NumPy steps away from zero, except that float16 always steps up.
    outwards = ir.constant(math.inf, x.dtype)
    if x.dtype == BF16:
        outwards = pointwise("copysign", outwards, x)
    elif x.dtype != F16:
        outwards = where(less(x, 0), -math.inf, outwards)
    gap = pointwise("nextafter", x, outwards) - x
    return where(formulas.is_finite(x), gap, math.nan)


def _vecdot(a: Node, b: Node, axis: int = -1) -> Node:
    return build.vecdot(*(views.move_to_end(x, (checked_axis(axis, x.ndim),)) for x in (a, b)))


LOWERINGS: dict[str, Callable[..., Any]] = {
    "bitwise_count": lambda x: cast(pointwise("bitwise_count", x), U8),
    **dict.fromkeys(("conjugate", "positive"), lambda x: x),
    **dict.fromkeys(("deg2rad", "radians"), _scaled(math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), _scaled(180 / math.pi)),
    "divmod": lambda a, b: (pointwise("floor_divide", a, b), pointwise("remainder", a, b)),
    "fabs": formulas.absolute,
    "float_power": lambda a, b: pointwise("power", a, b),
    "frexp": formulas.frexp,
    "heaviside": formulas.heaviside,
    "isfinite": formulas.is_finite,
    "isinf": formulas.is_inf,
    "isnan": formulas.is_nan,
    "lcm": formulas.lcm,
    "ldexp": formulas.ldexp,
    "logical_and": _logical("bitwise_and"),
    "logical_not": _logical("invert"),
    "logical_or": _logical("bitwise_or"),
    "logical_xor": _logical("bitwise_xor"),
    "matmul": build.matmul,
    "matvec": build.matvec,
    "modf": formulas.modf,
    "power": _power,
    "reciprocal": lambda x: 1 / x,
    "sign": _sign,
    "spacing": _spacing,
    "square": lambda x: x * x,
    "vecdot": _vecdot,
    "vecmat": build.vecmat,
}

_ON_INTEGERS: dict[str, Callable[..., Node]] = {
    "isnan": lambda x: build.full(x.shape, False, BOOL),
    "reciprocal": _integer_reciprocal,
    "sign": formulas.sign,
}
