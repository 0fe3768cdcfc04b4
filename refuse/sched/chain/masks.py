"""Finding a chain's masks: conditions on position, without which an element changes no result.

A condition is one if every reduction gets its identity wherever it fails. Constant folding shows
that: `exp(-inf - x)` is 0, as are `sigmoid(-inf)` and `0 * x`. It may involve *limits*, such as a
sequence's length: integers that are known only when the kernel runs, but hold for a whole tile.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from refuse import ir, ops, sizes as sz
from refuse.dtypes import BOOL, is_float, widened
from refuse.fusion.placement import IterationSpace
from refuse.index import ZERO, Index, Var
from refuse.ir import Element
from refuse.sched.common.positions import Unknown
from refuse.sched.reduction.passes import Pass
from refuse.sched.view import SegmentView

DEEPEST = 48
MOST_CONDITIONS, MOST_LIMITS = 8, 5
LARGEST_LIMIT = 1 << 24  # with a larger one, sums might wrap, so nothing is skipped.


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


def indices_of(bound: Bound) -> list[Index]:
    return reckon(bound, lambda x: [x], lambda op, x, y: x + y)


def negated(condition: Bound) -> Bound:
    swap = {"minimum": greatest, "maximum": least}
    return reckon(condition, lambda x: -1 - x, lambda op, x, y: swap[op](x, y))


class Masks(NamedTuple):
    keeping: dict[Element, bool]  # each condition, and its value where elements are kept
    condition: Bound  # that all of them have it
    limits: dict[Element, Var]  # each with a variable, which is `LARGEST_LIMIT` more
    has_conditions: bool = False  # on the row and the column, whether masks or not


NO_MASKS = Masks({}, ZERO, {})


def find_masks(view: SegmentView, space: IterationSpace, passes: Sequence[Pass]) -> Masks:
    reductions = [reduction for work in passes for reduction in work.rows]
    limits: dict[Element, Var] = {}

    def as_limit(element: Element) -> Index | None:
        is_fixed = not any(i.uses(space.row) or i.uses(space.col) for i in element.index)
        if element.node.dtype.kind != "i" or element.mask or not is_fixed:
            return None
        if not all(view.is_loaded(leaf.node) for leaf in view.leaves(space, [element])):
            return None
        if element not in limits and len(limits) == MOST_LIMITS:
            return None
        var = limits.setdefault(element, Var(f"limit{len(limits)}", 2 * LARGEST_LIMIT + 1))
        return var.index - LARGEST_LIMIT

    if any(work.writes for work in passes):
        return NO_MASKS
    keeping, conditions = {}, []
    found = _conditions(view, space, [x.member.source for x in reductions], as_limit)
    for element, condition in list(found.items())[:MOST_CONDITIONS]:
        for keeps in (True, False):
            constant = _Constants(view, space, {element: _Constant(not keeps)})
            if all(constant.is_identity(x.member.source, x.accumulator.op) for x in reductions):
                keeping[element] = keeps
                conditions.append(condition if keeps else negated(condition))
                break
    condition = least(*conditions) if conditions else ZERO
    used = {x: var for x, var in limits.items() if any(i.uses(var) for i in indices_of(condition))}
    sides = (i for x in found if not ir.is_op(x.node, "equal") for i in indices_of(found[x]))
    has_conditions = any(i.uses(space.row) and i.uses(space.col) for i in sides)
    return Masks(keeping, condition, used, has_conditions)


def _needs(view: SegmentView, space: IterationSpace, element: Element) -> list[Element]:
    is_computed = isinstance(element.node, ir.Pointwise | ir.View | ir.Copy)
    needs = view.needs(element) if is_computed and not view.is_loaded(element.node) else []
    return [space.source_of(needed) for needed in needs]


def _conditions(
    view: SegmentView, space: IterationSpace, terms: Sequence[Element], as_limit: Unknown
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
        is_absolute = ir.is_op(element.node, "absolute") and not view.is_loaded(element.node)
        index = view.position(view.needs(element)[0] if is_absolute else element, as_limit)
        if index is None or index.has_lookup:
            return []
        return [index, index * -1] if is_absolute else [index]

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
        dtypes = [widened(x.dtype) for x in node.args]
        with np.errstate(all="ignore"):
            arrays = list(map(np.array, numbers, dtypes))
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
