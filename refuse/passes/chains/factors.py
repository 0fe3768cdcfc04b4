"""A factor that is constant along a row moves out of that row's sum.

    (p / p.sum(-1, keepdims=True)) @ v  ->  (p @ v) / p.sum(-1, keepdims=True)
    (q * c) @ k                         ->  (q @ k) * c

After the first, the product need not wait for the sum. After the second, `q * c` is never stored.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from refuse import ir
from refuse.dtypes import F16, is_float, is_half
from refuse.graph import build
from refuse.ir import Node, is_op
from refuse.passes.chains.find import Chains
from refuse.passes.chains.rows import (
    DEEPEST,
    New,
    number_of,
    row_constant,
    source_axis,
    viewed,
    waiting_values,
)


@dataclass(frozen=True)
class _Term:
    """`rest`, multiplied or divided by each factor, and 0 in rows where `keeps` never holds."""

    rest: Node
    factors: tuple[tuple[str, Node], ...] = ()
    keeps: Node | None = None
    is_bounded: bool = False  # whether `rest` has the factor `exp(x - max(x))`, which is at most 1
    is_power: bool = False  # whether it has no other
    rounds: bool = False  # whether it is narrowed to 16 bits on the way

    def scaled(self, total: Node, axis: int) -> Node:
        for op, factor in self.factors:
            total = ir.pointwise(op, total, build.cast(factor, total.dtype))
        if self.keeps is None:
            return total
        return build.where(build.reduce("maximum", self.keeps, (axis,)), total, 0)


def move_scales(graph: ir.Graph, chains: Chains) -> ir.Graph:
    """Out of the products that make a frame: the scalars that multiply their operands."""

    def rule(old: Node, new: New) -> Node:
        if old not in chains.makers or not is_float(old.dtype):
            return ir.rebuilt(old, new)
        terms = []
        for side, operand in enumerate(old.operands):
            term = _Factoring(new, lambda x: not x.shape, set()).of(operand, old.ndim - 1 - side)
            terms.append(_Term(new(operand)) if term.rounds else term)
        return _product(old, terms) if any(x.factors for x in terms) else ir.rebuilt(old, new)

    return ir.rewrite(graph, rule)


def move_row_factors(graph: ir.Graph, chains: Chains) -> ir.Graph:
    """Out of the sums and the folds of a frame, where those would have to wait for them."""
    waiting = waiting_values(graph, chains)
    powers = {x for x in waiting if is_op(x, "exp") and x in chains.frames}

    def factored(node: Node, axis: int, new: New) -> _Term | None:
        if node not in waiting or node not in chains.frames:
            return None
        term = _Factoring(new, lambda x: True, powers).of(node, axis)
        may_overflow = not term.is_bounded and (term.rounds or node.dtype == F16)
        return term if term.factors and not may_overflow else None

    def rule(old: Node, new: New) -> Node:
        if (side := chains.folds.get(old)) is not None:
            if term := factored(old.operands[side], old.ndim - 1 - side, new):
                other = _Term(new(old.operands[1 - side]))
                return _product(old, [other, term] if side else [term, other])
        elif isinstance(old, ir.Reduce) and old.op == "add" and is_float(old.dtype):
            axis, *more = old.axes
            if not more and (term := factored(old.source, axis, new)):
                return term.scaled(build.reduce("add", term.rest, old.axes), axis)
        return ir.rebuilt(old, new)

    return ir.rewrite(graph, rule)


def _product(old: Node, terms: list[_Term]) -> Node:
    """It is made in f32: without its factors, it might not fit in 16 bits."""
    total: Node = ir.Matmul(*(build.widen(term.rest) for term in terms))
    for side, term in enumerate(terms):
        total = term.scaled(total, old.ndim - 1 - side)
    return build.narrow(total, old.dtype)


@dataclass
class _Factoring:
    new: New
    may_move: Callable[[Node], bool]
    powers: set[Node]

    def of(self, node: Node, axis: int, depth: int = DEEPEST) -> _Term:
        found = self._inside(node, axis, depth - 1) if depth and node.shape else None
        is_power = node in self.powers
        return found or _Term(self.new(node), is_bounded=is_power, is_power=is_power)

    def _inside(self, node: Node, axis: int, depth: int) -> _Term | None:
        if isinstance(node, ir.View) and (own := source_axis(node, axis)) is not None:
            term, length = self.of(node.source, own, depth), node.shape[axis]
            factors = tuple((op, viewed(node, x, axis, 1)) for op, x in term.factors)
            keeps = term.keeps and viewed(node, term.keeps, axis, length)
            rest = viewed(node, term.rest, axis, length)
            return replace(term, rest=rest, factors=factors, keeps=keeps)
        if is_op(node, "cast", "demote") and is_float(node.operands[0].dtype):
            return self._converted(node, self.of(node.operands[0], axis, depth))
        if isinstance(node, ir.Pointwise) and node.op in ("multiply", "divide"):
            return self._combined(node, axis, depth)
        if is_op(node, "where"):
            return self._masked(node, axis, depth)
        return None

    def _converted(self, node: Node, term: _Term) -> _Term:
        assert isinstance(node, ir.Pointwise)
        rest = term.rest
        if ir.is_widening(rest) and rest.operands[0].dtype == node.dtype:
            return replace(term, rest=rest.operands[0])
        rounds = term.rounds or is_half(node.dtype)
        return replace(term, rest=ir.Pointwise(node.op, (rest,), node.dtype), rounds=rounds)

    def _combined(self, node: ir.Pointwise, axis: int, depth: int) -> _Term:
        x, y = node.args
        for inner, other in [(x, y), (y, x)] if node.op == "multiply" else [(x, y)]:
            factor = row_constant(other, axis, self.new)
            if factor and inner.shape and self.may_move(factor):
                term = self.of(inner, axis, depth)
                return replace(term, factors=(*term.factors, (node.op, factor)))
        first = self.of(x, axis, depth // 2)
        second = self.of(y, axis, depth // 2) if node.op == "multiply" else _Term(self.new(y))
        if first.keeps or second.keeps:  # a NaN in the other would be lost
            return _Term(self.new(node))
        rest = ir.Pointwise(node.op, (first.rest, second.rest), node.dtype)
        is_bounded, rounds = first.is_bounded or second.is_bounded, first.rounds or second.rounds
        return _Term(rest, first.factors + second.factors, None, is_bounded, False, rounds)

    def _masked(self, node: Node, axis: int, depth: int) -> _Term | None:
        """`where(c, p, 0)` is `p * c`, but for the NaN of a row that is all masked."""
        condition, chosen, otherwise = node.operands
        is_inverted = number_of(chosen) == 0
        term = self.of(otherwise if is_inverted else chosen, axis, depth)
        if not (term.is_power and (is_inverted or number_of(otherwise) == 0)):
            return None
        keeps = build.expand(self.new(condition), node.shape)
        keeps = ir.pointwise("invert", keeps) if is_inverted else keeps
        rest = term.rest * build.cast(keeps, node.dtype)
        return replace(term, rest=rest, keeps=keeps, is_power=False)
