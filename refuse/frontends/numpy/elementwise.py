"""Functions that work element by element and are no ufuncs."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from refuse.dtypes import BOOL, F64, is_float, is_half, limits
from refuse.frontends.numpy import operands
from refuse.frontends.numpy.operands import ABSENT, as_node, common_dtype, kind_of, operand
from refuse.frontends.numpy.tracer import Tracer, fresh, implements, unsupported
from refuse.frontends.numpy.ufuncs import apply
from refuse.graph import build, formulas, views
from refuse.graph.build import cast
from refuse.ir import Node, Pointwise, pointwise


def _promoted(*values: Any) -> list[Node]:
    given = [operand(x) for x in values]
    dtype = common_dtype(*map(kind_of, given))
    if dtype == F64 and all(is_half(x.dtype) for x in given if isinstance(x, Node)):
        given = [Pointwise("promote", (x,), F64) if isinstance(x, Node) else x for x in given]
    return [operands.coerced(x, dtype) for x in given]


@implements(np.where)
def where(condition: Any, *choices: Any) -> Tracer:
    if not choices:
        raise unsupported(
            "np.where with one argument, whose shape depends on the values,",
            "use np.where(mask, a, b)",
        )
    if len(choices) != 2:
        raise ValueError("either both or neither of x and y should be given")
    node = build.where(as_node(condition), *_promoted(*choices))
    return fresh(node, [condition, *choices])


@implements(np.select)
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Tracer:
    if len(condlist) != len(choicelist):
        raise ValueError("select needs as many choices as conditions")
    result, *choices = _promoted(default, *choicelist)
    for condition, choice in reversed(list(zip(map(as_node, condlist), choices, strict=True))):
        if condition.dtype != BOOL:
            raise TypeError(f"the conditions of select must hold bools, not {condition.dtype}")
        result = build.where(condition, choice, result)
    return fresh(result, None)


@implements(np.clip)
def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Node:
    x = as_node(a)
    low = a_min if min is None else min
    high = a_max if max is None else max
    if x.dtype.kind in "iu":  # a Python integer beyond the dtype's range is no bound
        lowest, highest = limits(x.dtype)
        if operands.is_python_integer(low) and low <= lowest:
            low = None
        if operands.is_python_integer(high) and high >= highest:
            high = None
    if low is None:
        return x if high is None else apply(np.minimum, x, high)
    if high is None:
        return apply(np.maximum, x, low)
    bounds = [operand(low), operand(high)]
    dtype = operands.result_dtype(np.clip, x.dtype, *map(kind_of, bounds))
    return formulas.clamp(*operands.all_coerced([x, *bounds], [dtype] * 3))


@implements(np.round, np.around)
def round_(a: Any, decimals: int = 0, out: Any = None) -> Node:
    x = as_node(a)
    decimals = operator.index(decimals)
    dtype = operands.result_dtype(np.round, x.dtype, decimals=decimals)
    if x.dtype.kind in "iu" and decimals >= 0:
        return x
    if decimals == 0:
        return cast(apply(np.rint, x), dtype)
    scale = 10.0 ** abs(decimals) if abs(decimals) <= 308 else math.inf
    x = cast(x, dtype if is_float(dtype) else F64)
    if decimals > 0:
        return cast(pointwise("rint", x * scale) / scale, dtype)
    return cast(pointwise("rint", x / scale) * scale, dtype)


@implements(getattr(np, "fix", None))  # deprecated in NumPy 2.5
def fix(x: Any, out: Any = None) -> Node:
    return apply(np.trunc, x)


@implements(np.isposinf)
def isposinf(x: Any, out: Any = None) -> Node:
    return apply(np.equal, x, math.inf)


@implements(np.isneginf)
def isneginf(x: Any, out: Any = None) -> Node:
    return apply(np.equal, x, -math.inf)


@implements(np.nan_to_num)
def nan_to_num(
    x: Tracer, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Node | Tracer:
    source = result = x.node
    if x.dtype.kind == "f":  # NumPy leaves bfloat16 alone
        largest = float(ml_dtypes.finfo(x.dtype).max)
        replacements = [
            (formulas.is_nan(source), nan),
            (isposinf(source), largest if posinf is None else posinf),
            (isneginf(source), -largest if neginf is None else neginf),
        ]
        for found, value in replacements:
            result = build.where(found, as_node(value, x.dtype), result)
    if copy or x.is_scalar:
        return result
    x.write(result)
    return x if x.ndim else result


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Node:
    x, y = operand(a), operand(b)
    if isinstance(y, Node):
        y = cast(y, common_dtype(y.dtype, float))
        tolerance: Any = apply(np.add, atol, apply(np.multiply, rtol, apply(np.absolute, y)))
    else:
        y = y * 1.0
        tolerance = atol + rtol * abs(y)
    near = apply(np.less_equal, apply(np.absolute, apply(np.subtract, x, y)), tolerance)
    close = (near & apply(np.isfinite, y)) | apply(np.equal, x, y)
    return close | (apply(np.isnan, x) & apply(np.isnan, y)) if equal_nan else close


@implements(np.sinc)
def sinc(x: Any) -> Node:
    angle = apply(np.multiply, math.pi, x)
    safe = build.where(cast(angle, BOOL), angle, 1)  # so that the gradient meets no 0 / 0
    return build.where(cast(angle, BOOL), pointwise("sin", safe) / safe, 1)


@implements(np.diff)
def diff(
    a: Any, n: int = 1, axis: int = -1, prepend: Any = ABSENT, append: Any = ABSENT
) -> Node | Tracer:
    if n == 0:
        return a
    if n < 0:
        raise ValueError(f"the order of diff must not be negative, and is {n}")
    x = as_node(a)
    axis = build.checked_axis(axis, x.ndim)
    edge = build.replaced(x.shape, axis, 1)
    parts = _promoted(*(as_node(part) for part in (prepend, x, append) if part is not ABSENT))
    x = views.concat([part if part.shape else build.expand(part, edge) for part in parts], axis)
    for _ in range(n):
        later = views.slice_axis(x, axis, slice(1, None))
        earlier = views.slice_axis(x, axis, slice(-1))
        x = pointwise("not_equal", later, earlier) if x.dtype == BOOL else later - earlier
    return x
