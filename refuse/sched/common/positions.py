"""Values that are made of positions alone, as index expressions.

`j - i` is then 32-bit arithmetic with known bounds, where the graph has 64-bit arrays.
"""

import math
from collections.abc import Callable

from refuse import ir, sizes as sz
from refuse.dtypes import is_float, is_half, limits
from refuse.index import ZERO, Index
from refuse.ir import Element, Node
from refuse.kernel.builder import Builder
from refuse.kernel.statements import Value

DEEPEST = 16
EXACT_FLOATS = 1 << 23  # whole numbers below this add exactly in f32

Needs = Callable[[Element], list[Element] | None]
"""An element's operands, or None if it is not computed in place."""
Unknown = Callable[[Element], Index | None]
"""A variable to stand for an element that is not made of positions, if one may."""


def as_index(
    element: Element, needs: Needs, unknown: Unknown = lambda _: None, depth: int = DEEPEST
) -> Index | None:
    found = _from_operands(element, needs, unknown, depth)
    found = unknown(element) if found is None else found
    return found if found is not None and _fits(found, element.node) else None


def _from_operands(element: Element, needs: Needs, unknown: Unknown, depth: int) -> Index | None:
    node = element.node
    if node.dtype.kind == "b" or is_half(node.dtype) or depth <= 0:
        return None
    if (operands := needs(element)) is None:
        return None
    if isinstance(node, ir.Iota):
        return element.index[0]
    if isinstance(node, ir.Constant):
        return _number(node)
    if not (isinstance(node, ir.View) or ir.is_op(node, *_ops_on(node))):
        return None
    args = []
    for operand in operands:
        if (arg := as_index(operand, needs, unknown, depth - len(operands))) is None:
            return None
        args.append(arg)
    return _apply(getattr(node, "op", "cast"), *args)


def _fits(index: Index, node: Node) -> bool:
    least, most = (-EXACT_FLOATS, EXACT_FLOATS) if is_float(node.dtype) else limits(node.dtype)
    low, high = index.bounds
    return sz.least(low) >= max(least, -(2**62)) and sz.most(high) <= min(most, 2**62)


def compared(b: Builder, op: str, difference: Index) -> Value:
    """`op(difference, 0)`. What differs within a thread goes to the right, as a literal."""
    own = b.literal_part(difference)
    pair = b.index(difference - own), b.index(own * -1, size=False)
    wider = max((side.dtype for side in pair), key=lambda dtype: dtype.itemsize)
    return b.let(op, *(b.cast(side, wider) for side in pair))


def converted(b: Builder, index: Index, cast: Node) -> Value:
    """A thread converts to a float once, and adds a literal for each of its elements."""
    own = b.literal_part(index)
    if not (own.terms and is_float(cast.dtype) and _fits(own, cast) and _fits(index - own, cast)):
        return b.cast(b.index(index), cast.dtype)
    parts = b.index(index - own), b.index(own, size=False)
    return b.let("add", *(b.cast(part, cast.dtype) for part in parts))


def _ops_on(node: Node) -> tuple[str, ...]:
    """The others could make a float's zero negative."""
    exact = ("cast", "add", "subtract")
    on_integers = ("negative", "multiply", "floor_divide", "remainder")
    return exact if is_float(node.dtype) else exact + on_integers


def _number(node: ir.Constant) -> Index | None:
    if not is_float(node.dtype):
        return ZERO + node.value
    is_negative_zero = node.value == 0 and math.copysign(1, node.value) < 0
    return ZERO + int(node.value) if node.value.is_integer() and not is_negative_zero else None


def _apply(op: str, x: Index, y: Index = ZERO) -> Index | None:
    match op:
        case "cast" | "add":
            return x + y
        case "subtract":
            return x - y
        case "negative":
            return x * -1
        case "multiply" if not (x.terms and y.terms):
            return x * y.const if x.terms else y * x.const
        case "floor_divide" | "remainder" if (
            not (y.terms or sz.varies(y.const)) and 0 < y.const < 2**31
        ):
            return x // y.const if op == "floor_divide" else x % y.const
    return None
