"""A factor that is constant along a row moves out of that row's sum.

    (p / p.sum(-1, keepdims=True)) @ v  ->  (p @ v) / p.sum(-1, keepdims=True)
    (q * c) @ k                         ->  (q @ k) * c

After the first, the product need not wait for the sum. After the second, `q * c` is never stored.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from refuse import ir
from refuse.dtypes import F16, F64, is_float, is_half
from refuse.graph import build
from refuse.graph.views import number_of, source_axis
from refuse.ir import New, Node, is_op
from refuse.passes.chains import rows
from refuse.passes.chains.find import Chains
from refuse.passes.chains.powers import MOST_SCALE, Shifted, bare, find_shifted
from refuse.passes.chains.rows import DEEPEST, Factor, row_constant, viewed


class _Term(NamedTuple):
    """A sum of it is a sum of `rest`, to which the `factors` are then applied.

    A factor may be there to keep a value in range. So it moves only if `rest` has a power, which
    is at most 1. And `rest` goes into a type of less range only if it is one, whose largest is 1.
    """

    rest: Node
    factors: tuple[Factor, ...] = ()
    has_power: bool = False
    is_power: bool = False

    def finish(self, total: Node) -> Node:
        dtype = total.dtype
        for factor in self.factors:
            total = factor.apply(total)
        return build.cast(total, dtype)


def move_scales(graph: ir.Graph, chains: Chains) -> ir.Graph:
    """Out of the products that make a frame: the scalars that multiply their operands."""

    def rule(old: Node, new: New) -> Node:
        if old in chains.makers and is_float(old.dtype):
            factoring = _Factoring(new, only_scalars=True)
            terms = [factoring.of(x, old.ndim - 1 - side) for side, x in enumerate(old.operands)]
            if any(term.factors for term in terms):
                return _product(old, terms)
        return ir.rebuilt(old, new)

    return ir.rewrite(graph, rule)


def move_row_factors(graph: ir.Graph, chains: Chains) -> ir.Graph:
    """Out of the sums and the folds of a frame, where those would have to wait for them."""
    waiting, shifted = rows.waiting_values(graph, chains), find_shifted(graph, chains)

    def factored(node: Node, axis: int, new: New) -> _Term | None:
        if node not in waiting or node not in chains.frames:
            return None
        term = _Factoring(new, shifted).of(node, axis)
        return term if term.has_power else None

    def rule(old: Node, new: New) -> Node:
        if old in shifted and shifted[old].moves_scale:  # for all its users, so that they agree
            return build.narrow(shifted[old].split(new)[0], old.dtype)
        if (side := chains.folds.get(old)) is not None:
            if term := factored(old.operands[side], old.ndim - 1 - side, new):
                other = _Term(new(old.operands[1 - side]))
                return _product(old, [other, term] if side else [term, other])
        elif isinstance(old, ir.Reduce) and old.op == "add" and is_float(old.dtype):
            axis, *more = old.axes
            if not more and (term := factored(old.source, axis, new)):
                total = build.reduce("add", term.rest, old.axes)
                if (own := shifted.get(bare(old.source))) and own.shifts:
                    # A maximum of inf makes the total NaN. The factor alone then gives the result.
                    total = build.where(build.equal(total, total), total, 1)
                return term.finish(total)
        return ir.rebuilt(old, new)

    return ir.rewrite(graph, rule)


def _product(old: Node, terms: list[_Term]) -> Node:
    """It is made in f32: without its factors, it might not fit in 16 bits."""
    total: Node = ir.Matmul(*(build.widen(term.rest) for term in terms))
    for term in terms:
        total = term.finish(total)
    return build.narrow(total, old.dtype)


def _is_scale(node: Node) -> bool:
    """An argument or a literal. One far from 1, or made from data, may keep a product in range."""
    if (number := number_of(node)) is None:
        return isinstance(bare(node), ir.Scalar)
    return not node.shape and 1 / MOST_SCALE < abs(number) < MOST_SCALE


@dataclass
class _Factoring:
    new: New
    shifted: Mapping[Node, Shifted] = field(default_factory=dict)
    only_scalars: bool = False

    def of(self, node: Node, axis: int, depth: int = DEEPEST) -> _Term:
        found = self._inside(node, axis, depth - 1) if depth and node.shape else None
        return found or _Term(self.new(node))

    def _inside(self, node: Node, axis: int, depth: int) -> _Term | None:
        if node in self.shifted and self.shifted[node].axis == axis:
            power, factors = self.shifted[node].split(self.new)
            return _Term(build.narrow(power, node.dtype), factors, has_power=True, is_power=True)
        if isinstance(node, ir.View) and (own := source_axis(node, axis)) is not None:
            term = self.of(node.source, own, depth)
            factors = tuple(x._replace(value=viewed(node, x.value, axis, 1)) for x in term.factors)
            return term._replace(
                rest=viewed(node, term.rest, axis, node.shape[axis]), factors=factors
            )
        if not isinstance(node, ir.Pointwise):
            return None
        if is_op(node, "cast", "demote") and is_float(node.args[0].dtype):
            return self._converted(node, self.of(node.args[0], axis, depth))
        if node.op in ("multiply", "divide"):
            return self._scaled(node, axis, depth) or self._weighted(node, axis, depth)
        return self._masked(node, axis, depth) if node.op == "where" else None

    def _converted(self, node: ir.Pointwise, term: _Term) -> _Term | None:
        rest = term.rest
        if ir.is_widening(rest) and rest.operands[0].dtype == node.dtype:
            return term._replace(rest=rest.operands[0])
        loses_range = node.dtype == F16 or rest.dtype == F64
        if (loses_range and not term.is_power) or (self.only_scalars and is_half(node.dtype)):
            return None
        return term._replace(rest=ir.Pointwise(node.op, (rest,), node.dtype))

    def _scaled(self, node: ir.Pointwise, axis: int, depth: int) -> _Term | None:
        """By a value that is constant along the row."""
        x, y = node.args
        for inner, other in [(x, y), (y, x)] if node.op == "multiply" else [(x, y)]:
            factor = row_constant(other, axis, self.new)
            if factor and inner.shape and (not self.only_scalars or _is_scale(factor)):
                term = self.of(inner, axis, depth)
                return term._replace(factors=(*term.factors, Factor(node.op, factor)))
        return None

    def _weighted(self, node: ir.Pointwise, axis: int, depth: int) -> _Term | None:
        """By one that is not."""
        if node.dtype == F16:
            return None
        terms = [_Term(self.new(x)) for x in node.args]
        for side in range(2 if node.op == "multiply" else 1):
            if (term := self.of(node.args[side], axis, depth // 2)).has_power:  # as the walk forks
                terms[side] = term
        first, second = terms
        rest = ir.Pointwise(node.op, (first.rest, second.rest), node.dtype)
        return _Term(rest, first.factors + second.factors, first.has_power or second.has_power)

    def _masked(self, node: ir.Pointwise, axis: int, depth: int) -> _Term | None:
        """`where(c, p, 0)` is `p * c` for a row that is normalised, unless it is all masked."""
        condition, chosen, otherwise = node.args
        is_inverted = number_of(chosen) == 0
        if node.dtype == F16 or not (is_inverted or number_of(otherwise) == 0):
            return None
        term = self.of(otherwise if is_inverted else chosen, axis, depth)
        if not (term.is_power and term.factors):
            return None
        keeps = build.expand(self.new(condition), node.shape)
        keeps = ir.pointwise("invert", keeps) if is_inverted else keeps
        factors = *term.factors, Factor.zero_unless_any(keeps, axis)
        return _Term(term.rest * build.cast(keeps, node.dtype), factors, has_power=True)
