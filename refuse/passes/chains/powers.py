"""Exponentials that are shifted by their row's maximum, in the form that can be summed online.

With `m = max(x)`, and any `r` that is made from it, such as a log-sum-exp:

    exp(x - r)  ->  exp(x - m) * exp(m - r)

The second factor is constant along the row. And where the result is a product's 16-bit operand, a
positive scale moves past the maximum, to where it shares the exponential's own multiplication:

    exp(y * c - max(y * c))  ->  exp((y - max(y)) * c)
"""

import math
from typing import NamedTuple

import numpy as np

from refuse import ir, sizes as sz
from refuse.dtypes import F64, is_float, is_half
from refuse.graph import build, formulas
from refuse.ir import Node, is_op
from refuse.passes.chains.find import Chains
from refuse.passes.chains.rows import DEEPEST, New, number_of, row_constant, waiting_values
from refuse.passes.matmul_operands import stored_base

MOST_SCALE = 2.0**10  # so that a dozen of them multiply within the range of f32


class _Scaled(NamedTuple):
    """`base`, or -inf where a mask says so, and then multiplied or divided by positive numbers."""

    base: Node
    masks: tuple[tuple[Node, bool], ...] = ()  # each with the value that keeps an element
    steps: tuple[tuple[str, float], ...] = ()

    def unscaled(self, new: New) -> Node:
        x = build.widen(new(self.base))
        for mask, keeps in self.masks:
            x = build.where(new(mask), *((x, -math.inf) if keeps else (-math.inf, x)))
        return x

    def scale(self, x: Node) -> Node:
        for op, number in self.steps:
            x = ir.pointwise(op, x, number)
        return x


def shift_powers(graph: ir.Graph, chains: Chains) -> ir.Graph:
    waiting = waiting_values(graph, chains)
    operands = (stored_base(fold.operands[side]) for fold, side in chains.folds.items())
    narrow = {maker for x in operands if is_half(x.dtype) for maker in chains.frames.get(x, ())}

    def scaled(x: Node) -> _Scaled:
        may_move = x.dtype != F64 and bool(narrow.intersection(chains.frames.get(x, ())))
        found = _as_scaled(x, DEEPEST) if may_move else None
        return found if found and found.steps else _Scaled(_bare(x))

    def rule(old: Node, new: New) -> Node:
        if _is_peak(old) and (x := scaled(old.operands[0])).steps:
            assert isinstance(old, ir.Reduce)
            peak = build.reduce("maximum", x.unscaled(new), old.axes)
            return build.narrow(x.scale(peak), old.dtype)
        if is_op(old, "exp") and old in waiting and old in chains.frames:
            shifted, shifts = _bare(old.operands[0]), []
            while is_op(shifted, "subtract") and _is_shift(shifted.operands[1], waiting, chains):
                shifts.append(shifted.operands[1])
                shifted = _bare(shifted.operands[0])
            x = scaled(shifted)
            for peak in _peaks_behind(shifts):
                source = scaled(peak.source)
                is_alone = len(shifts) == 1 and _bare(shifts[0], ir.Expand, ir.Reshape) is peak
                is_exact = is_alone and source == x
                if source[:2] == x[:2] and (power := _power(x, peak, shifts, is_exact, new)):
                    return build.narrow(power, old.dtype)
        return ir.rebuilt(old, new)

    return ir.rewrite(graph, rule)


def _power(
    x: _Scaled, peak: ir.Reduce, shifts: list[Node], is_exact: bool, new: New
) -> Node | None:
    """`exp(x - sum(shifts))`. It `is_exact` if the only shift is the maximum of x."""
    (axis, *more), y = peak.axes, x.unscaled(new)
    rows = [row for shift in shifts if (row := row_constant(shift, axis, new))]
    if more or len(rows) < len(shifts) or not sz.same(y.shape, peak.source.shape):
        return None
    top, scale = build.reduce("maximum", y, peak.axes), 1.0
    for op, number in x.steps:
        scale = scale * number if op == "multiply" else scale / number

    def power(shift: Node) -> Node:
        return formulas.exp((y - shift) * scale if x.steps else y - shift)

    if is_exact:
        return power(top)
    lowest = float(np.finfo(y.dtype).min)  # so that a row that is all masked gives zeros
    gap = formulas.maximum(x.scale(top), lowest)
    for row in reversed(rows):
        gap = gap - build.cast(row, y.dtype)
    return power(formulas.maximum(top, lowest)) * formulas.exp(gap)


def _as_scaled(x: Node, depth: int) -> _Scaled:
    x = _bare(x)
    if isinstance(x, ir.Pointwise) and depth:
        numbers = [number_of(arg) for arg in x.args]
        for side in {"multiply": (0, 1), "divide": (0,)}.get(x.op, ()):
            if 1 / MOST_SCALE < (number := numbers[1 - side] or 0) < MOST_SCALE:
                inner = _as_scaled(x.args[side], depth - 1)
                return inner._replace(steps=(*inner.steps, (x.op, number)))
        if x.op == "where" and -math.inf in numbers[1:]:
            keeps = numbers[2] == -math.inf
            inner = _as_scaled(x.args[1 if keeps else 2], depth - 1)
            if inner.steps:
                return inner._replace(masks=(*inner.masks, (x.args[0], keeps)))
    return _Scaled(x)


def _bare(x: Node, *views: type) -> Node:
    """The value behind some views, and the casts that leave it the same f32 register."""
    while isinstance(x, views) or ir.is_same_register(x):
        x = x.operands[0]
    return x


def _is_peak(node: Node) -> bool:
    return isinstance(node, ir.Reduce) and node.op == "maximum" and is_float(node.dtype)


def _is_shift(node: Node, waiting: set[Node], chains: Chains) -> bool:
    return node in waiting and node not in chains.frames


def _peaks_behind(shifts: list[Node]) -> list[ir.Reduce]:
    found, level = [], shifts
    for _ in range(DEEPEST):
        found += [x for x in level if isinstance(x, ir.Reduce) and _is_peak(x)]
        inner = (x for node in level if not isinstance(node, ir.LOOPS) for x in node.operands)
        level = list(dict.fromkeys(inner))
    return found
