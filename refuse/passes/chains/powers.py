"""Exponentials that are shifted by their row's maximum, in the form that can be summed online.

A *power* is `exp(x - m)`, with `m = max(x)`, so the largest in a row is 1. For any `r` that is made
from `m`, such as a log-sum-exp, `exp(x - r)` is a power times the row's factor `exp(m - r)`.

Where the result is a product's 16-bit operand, a positive scale moves past the maximum, to where it
shares the exponential's own multiplication:

    exp(y * c - max(y * c))  ->  exp((y - max(y)) * c)
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from refuse import ir, sizes as sz
from refuse.dtypes import BOOL, F64, is_float, is_half
from refuse.graph import build, formulas
from refuse.graph.views import number_of
from refuse.ir import New, Node, is_op
from refuse.passes.chains.find import Chains
from refuse.passes.chains.rows import DEEPEST, Factor, row_constant, waiting_values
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


class Shifted(NamedTuple):
    """`exp((x - sum(shifts)) * scale)`, and 0 wherever `keeps` fails."""

    x: _Scaled
    axis: int
    shifts: list[Node]  # none, if it is shifted by exactly the maximum
    scale: float = 1.0
    keeps: Node | None = None

    @property
    def moves_scale(self) -> bool:
        """Whether it is a power as it stands, but for a scale that should move."""
        return bool(self.x.steps) and not (self.shifts or self.keeps)

    def split(self, new: New) -> tuple[Node, tuple[Factor, ...]]:
        """Its power, and the factors that take a sum of those to a sum of its own."""
        y, scale, factors = self.x.unscaled(new), self.scale, []
        top = build.reduce("maximum", y, (self.axis,))
        for op, number in self.x.steps:
            scale = scale * number if op == "multiply" else scale / number
        if self.shifts:
            lowest = float(np.finfo(y.dtype).min)  # so that a row that is all masked gives zeros
            gap = formulas.maximum(self.x.scale(top), lowest)
            for shift in reversed(self.shifts):
                row = row_constant(shift, self.axis, new)
                assert row
                gap = gap - build.cast(row, y.dtype)
            factors.append(Factor("multiply", formulas.exp(gap)))
            top = formulas.maximum(top, lowest)
        if self.keeps:
            factors.append(
                Factor.zero_unless_any(build.expand(new(self.keeps), y.shape), self.axis)
            )
        return formulas.exp(y - top if scale == 1 else (y - top) * scale), tuple(factors)


def find_shifted(graph: ir.Graph, chains: Chains) -> dict[Node, Shifted]:
    waiting, scaled = waiting_values(graph, chains), _scaling(chains)

    def shifted(exp: Node, keeps: Node | None) -> Shifted | None:
        outer, shifts = _as_scaled(exp.operands[0], DEEPEST), []
        inner = outer.base
        while is_op(inner, "subtract") and _is_shift(inner.operands[1], waiting, chains):
            shifts.append(inner.operands[1])
            inner = bare(inner.operands[0])
        for peak in _peaks_behind(shifts):
            (axis, *more), source = peak.axes, bare(peak.source)
            if keeps and not _is_masked(source, keeps, inner):
                continue
            x, own = scaled(source if keeps else inner), scaled(source)
            if more or outer.masks or x[:2] != own[:2] or not sz.same(exp.shape, source.shape):
                continue
            if not all(row_constant(shift, axis, lambda x: x) for shift in shifts):
                continue
            if x == own and [bare(shift, ir.Expand, ir.Reshape) for shift in shifts] == [peak]:
                scale = math.prod(n if op == "multiply" else 1 / n for op, n in outer.steps)
                return Shifted(x, axis, [], scale, keeps)
            if not outer.steps:
                return Shifted(x, axis, shifts, keeps=keeps)
        return None

    found = {}
    for node in filter(chains.frames.__contains__, waiting):
        is_masked = is_op(node, "where") and number_of(node.operands[2]) == 0
        keeps, exp = (node.operands[0], bare(node.operands[1])) if is_masked else (None, node)
        if is_op(exp, "exp") and (own := shifted(exp, keeps)):
            found[node] = own
    return found


def move_peak_scales(graph: ir.Graph, chains: Chains) -> ir.Graph:
    """`max(y * c)` becomes `max(y) * c`, which the powers share, once nothing else wants `y * c`.

    Were another user left, `y * c - max(y) * c` could become an FMA, which is not 0 at the maximum.
    """
    scaled = _scaling(chains)

    def is_private(node: Node, base: Node) -> bool:
        while node is not base and len(graph.users[node]) == 1 and node not in graph.results:
            node = next(x for x in node.operands if x.dtype != BOOL and number_of(x) is None)
        return node is base

    def rule(old: Node, new: New) -> Node:
        if isinstance(old, ir.Reduce) and _is_peak(old) and old.source in chains.frames:
            x = scaled(old.source)
            if x.steps and is_private(old.source, x.base):
                peak = build.reduce("maximum", x.unscaled(new), old.axes)
                return build.narrow(x.scale(peak), old.dtype)
        return ir.rebuilt(old, new)

    return ir.rewrite(graph, rule)


def _scaling(chains: Chains) -> Callable[[Node], _Scaled]:
    """A function that parts a value from its scale, if that may move."""
    operands = (stored_base(fold.operands[side]) for fold, side in chains.folds.items())
    narrow = {maker for x in operands if is_half(x.dtype) for maker in chains.frames.get(x, ())}

    def scaled(x: Node) -> _Scaled:
        may_move = x.dtype != F64 and bool(narrow.intersection(chains.frames.get(x, ())))
        return _as_scaled(x, DEEPEST) if may_move else _Scaled(bare(x))

    return scaled


def _is_masked(node: Node, keeps: Node, x: Node) -> bool:
    """Whether it is `where(keeps, x, -inf)`."""
    if not is_op(node, "where"):
        return False
    condition, chosen, otherwise = node.operands
    return condition is keeps and bare(chosen) is x and number_of(otherwise) == -math.inf


def _as_scaled(x: Node, depth: int) -> _Scaled:
    x = bare(x)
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


def bare(x: Node, *views: type) -> Node:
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
