"""Masks that are functions of position: which tiles they empty, and which they leave whole.

A condition counts if every reduction gets its identity wherever it fails. Its comparisons are
inequalities in the row and the column, and bounding those over a tile's rows gives two ranges of
steps: where it may hold, and where it must.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from refuse import index as ix, ir, ops, sizes as sz
from refuse.dtypes import BOOL, is_float, widened
from refuse.fusion.placement import IterationSpace
from refuse.index import ZERO, Div, Index, Var, ceil_div
from refuse.ir import Element
from refuse.sched.matmul.problem import Frame
from refuse.sched.reduction.passes import Pass
from refuse.sched.view import SegmentView

DEEPEST = 48
MOST_CONDITIONS = 8


class Pair(NamedTuple):
    """`op(first, second)`, where `op` is "minimum" or "maximum"."""

    op: str
    first: Bound
    second: Bound


Bound: TypeAlias = Index | Pair
"""A number. As a condition, it holds where it is not negative: `and` is then the minimum."""


def least(*bounds: Bound) -> Bound:
    return functools.reduce(functools.partial(Pair, "minimum"), dict.fromkeys(bounds))


def greatest(*bounds: Bound) -> Bound:
    return functools.reduce(functools.partial(Pair, "maximum"), dict.fromkeys(bounds))


def reckon(
    bound: Bound, leaf: Callable[[Index], Any], apply: Callable[[str, Any, Any], Any]
) -> Any:
    if isinstance(bound, Index):
        return leaf(bound)
    return apply(bound.op, reckon(bound.first, leaf, apply), reckon(bound.second, leaf, apply))


def negated(condition: Bound) -> Bound:
    swap = {"minimum": greatest, "maximum": least}
    return reckon(condition, lambda x: -1 - x, lambda op, x, y: swap[op](x, y))


class Masks(NamedTuple):
    keeping: dict[Element, bool]  # each condition, and its value where elements are kept
    condition: Bound  # that all of them have it


NO_MASKS = Masks({}, ZERO)


def find_masks(view: SegmentView, space: IterationSpace, passes: Sequence[Pass]) -> Masks:
    reductions = [reduction for work in passes for reduction in work.rows]
    keeping, conditions = {}, []
    if not any(work.writes for work in passes):
        found = _conditions(view, space, [reduction.member.source for reduction in reductions])
        for element, condition in list(found.items())[:MOST_CONDITIONS]:
            for keeps in (True, False):
                constant = _Constants(view, space, {element: _Constant(not keeps)})
                if all(constant.is_identity(x.member.source, x.accumulator.op) for x in reductions):
                    keeping[element] = keeps
                    conditions.append(condition if keeps else negated(condition))
                    break
    return Masks(keeping, least(*conditions) if conditions else ZERO)


def _needs(view: SegmentView, space: IterationSpace, element: Element) -> list[Element]:
    is_computed = isinstance(element.node, ir.Pointwise | ir.View | ir.Copy)
    needs = view.needs(element) if is_computed and not view.is_loaded(element.node) else []
    return [space.source_of(needed) for needed in needs]


def _conditions(
    view: SegmentView, space: IterationSpace, terms: Sequence[Element]
) -> dict[Element, Bound]:
    """The largest bools among the terms' operands that depend on position alone."""

    @functools.cache
    def condition(element: Element, depth: int) -> Bound | None:
        needs, op = _needs(view, space, element), getattr(element.node, "op", "view")
        if element.node.dtype != BOOL or not needs or not depth:
            return None
        if op in ops.COMPARISONS:
            return _compared(op, *(sides(x) for x in needs))
        inner = [found for x in needs if (found := condition(x, depth - 1)) is not None]
        join = {"view": least, "bitwise_and": least, "bitwise_or": greatest, "invert": negated}
        return join[op](*inner) if op in join and len(inner) == len(needs) else None  # type: ignore[operator]

    def sides(element: Element) -> list[Index]:
        """The element is the greatest of these."""
        while isinstance(element.node, ir.View) and (needs := _needs(view, space, element)):
            (element,) = needs
        is_size = ir.is_op(element.node, "absolute") and not view.is_loaded(element.node)
        index = view.position(view.needs(element)[0] if is_size else element)
        return [] if index is None or index.has_lookup else [index, index * -1][: 1 + is_size]

    found, stack = {}, [space.source_of(term) for term in terms]
    seen = set(stack)
    while stack:
        element = stack.pop()
        if (own := condition(element, DEEPEST // 4)) is not None:
            found[element] = own
            continue
        fresh = [x for x in _needs(view, space, element) if x not in seen]
        seen.update(fresh)
        stack += fresh
    return found


def _compared(op: str, xs: list[Index], ys: list[Index]) -> Bound | None:
    if not (xs and ys):
        return None
    at_least = greatest(*(least(*(x - y for y in ys)) for x in xs))
    at_most = greatest(*(least(*(y - x for x in xs)) for y in ys))
    holds = {"greater_equal": at_least, "less_equal": at_most, "equal": least(at_least, at_most)}
    opposites = {"less": "greater_equal", "greater": "less_equal", "not_equal": "equal"}
    return holds[op] if op in holds else negated(holds[opposites[op]])


class _Constant(NamedTuple):
    number: Any
    may_be_nan: bool = False  # instead, since what was not known was taken to be finite


class _Constants:
    """Constant folding, given some elements. It lets `0 * x` be 0, and `-inf + x` be -inf."""

    def __init__(
        self, view: SegmentView, space: IterationSpace, given: dict[Element, _Constant | None]
    ) -> None:
        self.view, self.space, self.known = view, space, given

    def is_identity(self, term: Element, op: str) -> bool:
        found = self.of(self.space.source_of(term), DEEPEST)
        return found is not None and found.number == ops.identity(op, term.node.dtype)

    def of(self, element: Element, depth: int) -> _Constant | None:
        if element not in self.known:
            node, needs = element.node, _needs(self.view, self.space, element) if depth else []
            args = [self.of(needed, depth - 1) for needed in needs]
            if isinstance(node, ir.Constant) and not sz.varies(node.value):
                self.known[element] = _Constant(node.value)
            elif isinstance(node, ir.Pointwise) and args:
                self.known[element] = _fold(node, args)
            else:
                self.known[element] = args[0] if args else None
        return self.known[element]


def _fold(node: ir.Pointwise, args: list[_Constant | None]) -> _Constant | None:
    op, known = node.op, [arg for arg in args if arg]
    numbers, may_be_nan = [arg and arg.number for arg in args], any(x.may_be_nan for x in known)
    if op == "where":
        if args[0]:
            return args[1 if numbers[0] else 2]
        return _Constant(numbers[1], may_be_nan) if args[1] and numbers[1] == numbers[2] else None
    drops_nan = op in ops.DISCONTINUOUS or op in ("fmax", "fmin", "copysign", "power")
    if op == "bitcast" or (may_be_nan and (drops_nan or not is_float(node.dtype))):
        return None
    if len(known) == len(args):
        with np.errstate(all="ignore"):
            arrays = [
                np.array(n, widened(x.dtype)) for n, x in zip(numbers, node.args, strict=True)
            ]
            return _Constant(ops.compute(op, arrays, widened(node.dtype)).item(), may_be_nan)
    if not known:
        return None
    (number, _), is_first = known[0], args[0] is not None
    if node.dtype == BOOL:
        return known[0] if (op, number) in (("bitwise_and", False), ("bitwise_or", True)) else None
    if op in ("add", "subtract") and math.isinf(number):
        return _Constant(number if is_first or op == "add" else -number, True)
    if number == 0 and (op == "multiply" or (op == "divide" and is_first)):
        return _Constant(number, is_float(node.dtype))
    return None


class Span(NamedTuple):
    """The steps from `low` up to `high`."""

    low: Bound
    high: Bound


class Reach(NamedTuple):
    """The steps that a tile of rows must visit, and those among them that need no mask."""

    down: Var  # which tile that is
    visited: Span
    whole: Span
    share: float = 1.0  # of all steps, that are visited
    most_masked: int | None = None  # steps of one tile, if that is known
    is_even: bool = True  # whether all tiles take about as long


def reach_of(masks: Masks, frame: Frame, rows: int, cols: int) -> Reach:
    (z, m, n), down = frame, Var("down", ceil_div(frame.m.extent, rows))
    steps = ZERO + ceil_div(n.extent, cols)
    first = down.index * rows
    last = first + (min(rows, sz.most(m.extent)) - 1)

    def spans(index: Index) -> tuple[Span, Span]:
        """Of `index >= 0`."""
        terms = [(atom, k) for atom, k in index.terms if n in atom.variables]
        rest = index - Index(tuple(terms))
        low, high = (_extreme(rest, m, first, last, best) for best in (False, True))
        if not terms:  # all steps or none
            return Span(ZERO, (high + 1) * sz.most(steps.const)), Span(
                ZERO, (low + 1) * sz.most(steps.const)
            )
        (atom, k), *more = terms
        inner, unit = (atom.numerator, atom.divisor) if isinstance(atom, Div) else (ix.of(atom), 1)
        if more or sz.varies(k) or (inner - n.index).terms:
            return Span(ZERO, steps), Span(ZERO, ZERO)
        if k > 0:
            may, must = ((bound // k) * -unit - inner.const for bound in (high, low))
            return Span(may // cols, steps), Span((must + (cols - 1)) // cols, steps)
        may, must = ((bound // -k + 1) * unit - inner.const for bound in (high, low))
        return Span(ZERO, (may + (cols - 1)) // cols), Span(ZERO, must // cols)

    visited, whole = (
        reckon(masks.condition, spans, _joined) if masks.keeping else [Span(ZERO, steps)] * 2
    )
    reach = Reach(down, visited, whole._replace(high=least(whole.high, ZERO + n.extent // cols)))
    if not masks.keeping:
        return reach._replace(most_masked=0 if sz.is_multiple(n.extent, cols) else 1)

    def sampled(bound: Bound) -> Any:
        at = {down: np.arange(min(sz.estimate(down.extent), 1 << 16))}
        found = reckon(bound, lambda x: x.at(at, sz.estimate), lambda op, *x: getattr(np, op)(*x))
        return np.clip(found, 0, sz.estimate(steps.const))

    low, high, start, stop = map(sampled, (*reach.visited, *reach.whole))
    counts = np.maximum(high - low, 1)
    masked = counts - np.maximum(np.minimum(stop, high) - np.maximum(start, low), 0)
    leaves = reckon(masks.condition, lambda x: [x], lambda op, x, y: x + y)
    numbers = (m.extent, n.extent, *(x.const for x in leaves))
    is_exact = not (any(map(sz.varies, numbers)) or any(x.uses(z) for x in leaves))
    return reach._replace(
        share=float(counts.mean()) / sz.estimate(steps.const),
        most_masked=int(masked.max()) if is_exact and down.extent <= 1 << 16 else None,
        is_even=bool(counts.mean() > 0.8 * counts.max()),
    )


def _joined(op: str, first: tuple[Span, Span], second: tuple[Span, Span]) -> tuple[Span, Span]:
    (may, must), (may_too, must_too) = first, second
    if op == "minimum":
        both = (
            Span(greatest(x.low, y.low), least(x.high, y.high))
            for x, y in zip(first, second, strict=True)
        )
        return next(both), next(both)

    def hull(x: Span, y: Span) -> Span:
        return Span(least(x.low, y.low), greatest(x.high, y.high))

    have_no_gap = must.low == must_too.low or must.high == must_too.high
    moving = max(must, must_too, key=lambda span: span.low != ZERO)
    return hull(may, may_too), hull(must, must_too) if have_no_gap else moving


def _extreme(index: Index, var: Var, first: Index, last: Index, best: bool) -> Index:
    """A bound on the index while `var` runs from `first` to `last`: from above if `best`."""
    total = ZERO + index.const
    for atom, k in index.terms:
        rises = best == (k > 0)
        if isinstance(atom, Div) and var in atom.variables:
            total += _extreme(atom.numerator, var, first, last, rises) // atom.divisor * k
        else:
            total += ((last if rises else first) if atom == var else ix.of(atom)) * k
    return total
