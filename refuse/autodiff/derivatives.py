"""The derivative of each pointwise op: from its cotangent `g`, its result `y` and its operands.

Each gives one part for each operand, or None for zeros. Tied operands of a maximum share evenly.
"""

import math
from collections.abc import Callable
from typing import Any

from refuse import ir
from refuse.autodiff.tape import CONVERSIONS
from refuse.graph.build import equal, less, where
from refuse.graph.formulas import exp, is_nan, literal_power, log, rsqrt, sigmoid, sign
from refuse.graph.views import number_of
from refuse.ir import Node, pointwise

LN2, LN10, ERF_SLOPE = math.log(2), math.log(10), 2 / math.sqrt(math.pi)


def _extreme(loses: str, skips_nan: bool = False) -> Callable[..., Any]:
    def share(g: Node, own: Node, other: Node) -> Node:
        is_lost = pointwise(loses, own, other)
        if skips_nan:
            is_lost |= is_nan(own)
        return where(is_lost, 0, where(equal(own, other), g * 0.5, g))

    return lambda g, y, a, b: (share(g, a, b), share(g, b, a))


def _power(g: Node, y: Node, x: Node, n: Node) -> tuple[Node | None, Node | None]:
    number = number_of(n)
    if number == 0:
        return None, None
    if number is not None:
        return g * (literal_power(x, number - 1) * number), None
    lower = pointwise("power", x, where(equal(n, 0) & equal(x, 0), 1, n - 1))
    return g * (n * lower), g * (y * log(where(equal(x, 0), 1, x)))


def _arctan2(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    radius = nonzero(pointwise("hypot", a, b))
    return g * (b / radius) / radius, -g * (a / radius) / radius


def _copysign(g: Node, y: Node, x: Node, other: Node) -> tuple[Node, None]:
    return g * sign(x) * pointwise("copysign", ir.constant(1, g.dtype), other), None


def nonzero(length: Node) -> Node:
    """A divisor that gives the length of a zero vector a gradient of 0."""
    return where(equal(length, 0), math.inf, length)


def _sqrt(g: Node, y: Node, x: Node) -> Node:
    return g * 0.5 / (nonzero(y) if _is_sum_of_squares(x) else y)


def _is_sum_of_squares(x: Node) -> bool:
    while isinstance(x, ir.Reshape) or ir.is_op(x, "cast", "demote", "divide"):
        x = x.operands[0]
    if not (isinstance(x, ir.Reduce) and x.op == "add"):
        return False
    return ir.is_op(x.source, "multiply") and len(set(x.source.operands)) == 1


DERIVATIVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["rint", "floor", "ceil", "trunc", "bitcast"], lambda g, y, x: None),
    **dict.fromkeys(CONVERSIONS, lambda g, y, x: g),
    "where": lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "negative": lambda g, y, x: -g,
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -(g / b) * y),
    "absolute": lambda g, y, x: where(less(x, 0), -g, where(equal(x, 0), 0, g)),
    "maximum": _extreme("less"),
    "minimum": _extreme("greater"),
    "fmax": _extreme("less", skips_nan=True),
    "fmin": _extreme("greater", skips_nan=True),
    "floor_divide": lambda g, y, a, b: (None, None),
    "remainder": lambda g, y, a, b: (g, -g * pointwise("floor_divide", a, b)),
    "fmod": lambda g, y, a, b: (g, -g * pointwise("rint", (a - y) / b)),
    "copysign": _copysign,
    "nextafter": lambda g, y, a, b: (g, None),
    "ldexp": lambda g, y, x, n: (pointwise("ldexp", g, n), None),
    "power": _power,
    "sqrt": _sqrt,
    "rsqrt": lambda g, y, x: g * y * (y * y * -0.5),
    "cbrt": lambda g, y, x: g / (y * y * 3),
    "hypot": lambda g, y, a, b: (g * (a / nonzero(y)), g * (b / nonzero(y))),
    "exp": lambda g, y, x: g * y,
    "exp2": lambda g, y, x: g * (y * LN2),
    "expm1": lambda g, y, x: g * exp(x),
    "log": lambda g, y, x: g / x,
    "log2": lambda g, y, x: g / (x * LN2),
    "log10": lambda g, y, x: g / (x * LN10),
    "log1p": lambda g, y, x: g / (x + 1),
    "logaddexp": lambda g, y, a, b: (g * sigmoid(a - b), g * sigmoid(b - a)),
    "logaddexp2": lambda g, y, a, b: (g * sigmoid((a - b) * LN2), g * sigmoid((b - a) * LN2)),
    "erf": lambda g, y, x: g * (exp(-(x * x)) * ERF_SLOPE),
    "erfc": lambda g, y, x: g * (exp(-(x * x)) * -ERF_SLOPE),
    "sin": lambda g, y, x: g * pointwise("cos", x),
    "cos": lambda g, y, x: -g * pointwise("sin", x),
    "tan": lambda g, y, x: g * (y * y + 1),
    "arcsin": lambda g, y, x: g * rsqrt((1 - x) * (1 + x)),
    "arccos": lambda g, y, x: -g * rsqrt((1 - x) * (1 + x)),
    "arctan": lambda g, y, x: g / (x * x + 1),
    "arctan2": _arctan2,
    "sinh": lambda g, y, x: g * pointwise("cosh", x),
    "cosh": lambda g, y, x: g * pointwise("sinh", x),
    "tanh": lambda g, y, x: g * (1 - y * y),
    "arcsinh": lambda g, y, x: g / pointwise("hypot", x, 1),
    "arccosh": lambda g, y, x: g * rsqrt(x - 1) * rsqrt(x + 1),
    "arctanh": lambda g, y, x: g / ((1 - x) * (1 + x)),
}
