"""Online softmax and Welford's variance: a reduction that need not wait for another.

A variance waits for the mean, and a softmax's sum for the maximum. If the row is not at hand in
registers, that wait costs a second trip to memory or a second exchange between blocks.
"""

from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from refuse import index as ix, ir, sizes as sz
from refuse.dtypes import is_float, is_half, widened
from refuse.fusion.placement import IterationSpace, Role, ScheduledStage
from refuse.index import ZERO, Index
from refuse.ir import Element, is_op
from refuse.kernel.builder import Builder
from refuse.kernel.statements import Value
from refuse.sched.common.evaluate import Evaluator
from refuse.sched.reduction.accumulators import Accumulator, ArgMax, OnlineSoftmax, State, Welford
from refuse.sched.view import SegmentView

MOST_FACTORS = 6
DOT_LANES = 16  # from which a sum of products is too much arithmetic for memory to hide


class Reduction(NamedTuple):
    """A reduction, as `accumulator` applied to `term`.

    An online softmax sums its `power`, which is `exp(term - max(term))`, times other `factors`.
    """

    member: ScheduledStage
    accumulator: Accumulator
    term: Element
    power: Element | None = None
    factors: tuple[Element, ...] = ()

    @property
    def inputs(self) -> tuple[Element, ...]:
        return self.term, *self.factors

    @property
    def position(self) -> Index:
        """Where the term stands among those that the reduction takes."""
        node = self.member.node
        assert isinstance(node, ir.Reduce)
        index, shape = self.member.index, node.source.shape
        return ix.flatten([index[axis] for axis in node.axes], [shape[axis] for axis in node.axes])

    def as_product(self, evaluator: Evaluator) -> list[Value]:
        """The term's two factors, if this sum is all that uses their product."""
        node, staged = self.term.node, evaluator.view.staged
        is_plain_sum = self.accumulator == Accumulator("add", node.dtype) and is_float(node.dtype)
        is_only_user = len(staged.graph.users[node]) == 1 and node not in staged.graph.results
        if not (is_plain_sum and is_op(node, "multiply") and is_only_user) or node in staged.stages:
            return []
        return [evaluator.evaluate(factor) for factor in evaluator.view.needs(self.term)]

    def state(self, evaluator: Evaluator, at_once: bool) -> State:
        """Of the term where the evaluator is: for each lane, or for all `at_once`."""
        b, coords, accumulator = evaluator.b, evaluator.coords, self.accumulator
        if at_once and coords.lane.extent >= DOT_LANES and (factors := self.as_product(evaluator)):
            return (_dot(b, *(b.spread(x, coords.lane.extent) for x in factors)),)
        term, position = evaluator.evaluate(self.term), ZERO
        if isinstance(accumulator, ArgMax):  # it compares, so it sees 16-bit values rounded
            term = evaluator.rounded(term, self.term.node)
            position = self.position.substitute(coords.values)
        term = b.spread(b.cast(term, accumulator.dtype), coords.lane.extent)
        at_once = at_once and term.lanes > 1
        if self.power and self.factors:
            assert isinstance(accumulator, OnlineSoftmax)
            alone = replace(evaluator, _known={self.power: b.const(1.0, accumulator.dtype)})
            weight = b.cast(alone.evaluate(self.member.source), accumulator.sum_type)
            weight = b.spread(weight, term.lanes)
            return accumulator.weighted(b, term, weight) if at_once else (term, weight)
        if at_once:
            return accumulator.together(b, term, position, coords.lane)
        return accumulator.each(b, term, position)


def _dot(b: Builder, x: Value, y: Value) -> Value:
    first, *others = ([b.pick(side, (k,)) for side in (x, y)] for k in range(x.lanes))
    return reduce(lambda total, pair: b.let("fma", *pair, total), others, b.let("multiply", *first))


def as_online(view: SegmentView, space: IterationSpace, member: ScheduledStage) -> Reduction | None:
    """The online form of a row's sum or of a fold, if it has one."""
    if not (member.fold or (_op(member.node) == "add" and member.role is Role.ROW)):
        return None
    matcher = Matcher(view, space)
    return matcher.softmax(member, member.source, ()) or matcher.variance(member)


@dataclass
class Matcher:
    view: SegmentView
    space: IterationSpace

    def plain(self, element: Element) -> Element:
        """The element behind the views and casts that leave its value as it is."""
        while self.is_computed(element := self.space.source_of(element)):
            node = element.node
            if not (ir.is_same_register(node) or isinstance(node, ir.View | ir.Copy)):
                break
            (element,) = self.view.needs(element)
        return element

    def is_computed(self, element: Element) -> bool:
        view, node = self.view, element.node
        return not (view.is_loaded(node) or (is_half(node.dtype) and view.is_rounded(node)))

    def operands(self, element: Element | None, op: str) -> list[Element] | list[None]:
        if element and self.is_computed(element) and is_op(element.node, op):
            return [self.plain(needed) for needed in self.view.needs(element)]
        return [None, None]

    def reduces(self, result: Element | None, op: str, x: Element | None) -> bool:
        other = self.space.members.get(result.node) if result and self.is_computed(result) else None
        if other is None or other.role is not Role.ROW:
            return False
        return _op(other.node) == op and self.plain(other.source) == x

    def softmax(
        self, member: ScheduledStage, term: Element, factors: tuple[Element, ...]
    ) -> Reduction | None:
        """Look for the power among the factors of a term. Only a chain may round it on the way."""
        term = self.plain(term)
        if not (self.is_computed(term) and isinstance(term.node, ir.Pointwise)):
            return None
        op, needs = term.node.op, self.view.needs(term)
        if op == "exp":
            return self._power(member, term, factors)
        if op == "cast" and self.space.is_chain and is_float(term.node.dtype):
            return self.softmax(member, needs[0], factors)
        if len(factors) >= MOST_FACTORS:
            return None
        sides = {"multiply": (0, 1), "divide": (0,)}.get(op, ())
        found = (self.softmax(member, needs[k], (*factors, needs[1 - k])) for k in sides)
        return next(filter(None, found), None)

    def _power(
        self, member: ScheduledStage, power: Element, factors: tuple[Element, ...]
    ) -> Reduction | None:
        gap, scale = self.operands(power, "exp")[0], 1.0
        scaled, by = sorted(self.operands(gap, "multiply"), key=lambda x: _literal(x) is not None)
        if 0 < (number := _literal(by) or 0) < np.inf:
            gap, scale = scaled, number
        x, peak = self.operands(gap, "subtract")
        raised, floor = self.operands(peak, "maximum")
        is_floored = _literal(floor) == float(np.finfo(widened(power.node.dtype)).min)
        peak = raised if is_floored else peak
        if not (x and peak and self.reduces(peak, "maximum", x)):
            return None
        if any(leaf.node is peak.node for leaf in self.view.leaves(self.space, factors)):
            return None
        dtype = max(member.node.dtype, x.node.dtype, key=lambda dtype: dtype.itemsize)
        is_wide = self.view.target.wide_sums and not member.fold
        accumulator = OnlineSoftmax("add", dtype, scale, is_floored, wide=is_wide)
        return Reduction(member, accumulator, x, power, factors)

    def variance(self, member: ScheduledStage) -> Reduction | None:
        deviation, again = self.operands(self.plain(member.source), "multiply")
        x, mean = self.operands(deviation, "subtract")
        total, count = self.operands(mean, "divide")
        whole = count is not None and _is_number(count.node, self.space.col.extent)
        if x and deviation == again and whole and self.reduces(total, "add", x) and not member.fold:
            accumulator = Welford("add", member.node.dtype, wide=self.view.target.wide_sums)
            return Reduction(member, accumulator, x)
        return None


def _literal(element: Element | None) -> float | None:
    node = element and element.node
    return node.value if isinstance(node, ir.Constant) and not sz.varies(node.value) else None


def _is_number(node: ir.Node, size: int) -> bool:
    if not sz.varies(size):
        return isinstance(node, ir.Constant) and node.value == node.dtype.type(size)
    exact = node.operands[0] if is_op(node, "cast") else node
    return isinstance(exact, ir.Constant) and sz.same(exact.value, size)


def _op(node: ir.Node) -> str | None:
    return node.op if isinstance(node, ir.Reduce) else None
