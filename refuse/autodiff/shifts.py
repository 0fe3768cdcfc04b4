"""A maximum that only keeps exponentials in range changes no result, and so gets no gradient.

Nothing looks for a softmax. We add a little to the maximum and follow the effect, which is a shift
of `x - max`, and then a scale of `exp(x - max)` and of its sums. If every path ends in a quotient
or a difference that cancels it, the true cotangent is 0, and computing it would only add noise.
"""

import heapq
import math
from typing import NamedTuple

from refuse import index as ix, ir, sizes as sz
from refuse.autodiff.tape import CONVERSIONS, Tape
from refuse.graph.views import number_of
from refuse.index import Index
from refuse.ir import Node

MOST_NODES = 128  # that the effect is followed through


class _Effect(NamedTuple):
    """Each element moves by `rate * d`, or is scaled by `exp` of that, where d is for `row`."""

    is_scale: bool
    rate: float
    row: Index  # which of the maximum's elements, in terms of the node's axes
    factors: tuple[tuple[str, Node], ...] = ()  # further scalars that multiply or divide the rate


class _UnknownEffectError(Exception):
    pass


def cancels(peak: Node, tape: Tape) -> bool:
    """Whether this is a maximum or a minimum on which no result depends."""
    is_bounded = ir.is_op(peak, "maximum", "minimum", "where")  # as against a row of -inf
    if not any(map(_is_extreme, peak.operands if is_bounded else [peak])):
        return False
    row = ix.flatten(_index_of(peak), peak.shape)
    effects = {peak: _Effect(is_scale=False, rate=1, row=row)}
    waiting, seen = [(peak.serial, peak)], {peak}
    try:
        while waiting:
            _, node = heapq.heappop(waiting)
            effect = effects.get(node) or _effect_on(node, effects)
            if not effect.rate:
                continue
            if node in tape.results or len(seen) > MOST_NODES:
                return False
            effects[node] = effect
            for user in set(tape.users[node]) - seen:
                seen.add(user)
                heapq.heappush(waiting, (user.serial, user))
    except _UnknownEffectError:
        return False
    return True


def _index_of(node: Node) -> ir.Indices:
    return tuple(var.index for var in ix.variables_of(node.shape))


def _is_extreme(node: Node) -> bool:
    while isinstance(node, ir.Reshape) or ir.is_same_register(node):
        node = node.operands[0]
    return isinstance(node, ir.Reduce) and node.op in ("maximum", "minimum")


def _require(condition: bool) -> None:
    if not condition:
        raise _UnknownEffectError


def _effect_on(node: Node, effects: dict[Node, _Effect]) -> _Effect:
    known = [(k, x, effects[x]) for k, x in enumerate(node.operands) if x in effects]
    side, operand, effect = known[0]
    if isinstance(node, ir.Pointwise):
        _require(all(other._replace(rate=effect.rate) == effect for *_, other in known))
        return _through(node, effect, [effects[x].rate if x in effects else 0 for x in node.args])
    axes = ix.variables_of(operand.shape)
    if isinstance(node, ir.View):
        index = node.source_index(_index_of(node))
        return effect._replace(row=effect.row.substitute(dict(zip(axes, index, strict=True))))
    if isinstance(node, ir.Matmul):
        summed = [axes[-1] if side == 0 else axes[-2]]
    else:
        _require(isinstance(node, ir.Reduce) and node.op == "add")
        summed = [var for var, n in zip(axes, node.shape, strict=True) if sz.same(n, 1)]
    _require(effect.is_scale and len(known) == 1 and not any(map(effect.row.uses, summed)))
    return effect


def _through(node: ir.Pointwise, effect: _Effect, rates: list[float]) -> _Effect:
    op, is_scale = node.op, effect.is_scale
    if op in CONVERSIONS or (op == "negative" and is_scale):
        return effect
    if op in (("log", "log2") if is_scale else ("exp", "exp2")):
        unit = {"exp2": math.log(2), "log2": 1 / math.log(2)}.get(op, 1)
        return effect._replace(is_scale=not is_scale, rate=effect.rate * unit)
    if op in (("multiply", "divide") if is_scale else ("add", "subtract", "negative")):
        sign = 1 if op in ("multiply", "add") else -1
        rate = sum(rates[:-1]) + sign * rates[-1]
        return effect._replace(rate=0 if abs(rate) < 1e-12 * abs(effect.rate) else rate)
    if op in ("add", "subtract", "where"):  # every term must have the effect, or be immune to it
        terms = zip(node.args[-2:], rates[-2:], strict=True)
        immune = (0,) if is_scale else (math.inf, -math.inf)
        _require(all(rate == effect.rate or number_of(x) in immune for x, rate in terms))
        return effect
    _require(op in ("multiply", "divide") and (not rates[1] or (op == "multiply" and not rates[0])))
    scalar = node.args[0 if rates[1] else 1]
    if (number := number_of(scalar)) and math.isfinite(number):
        return effect._replace(rate=effect.rate * (number if op == "multiply" else 1 / number))
    _require(not scalar.shape)
    return effect._replace(factors=(*effect.factors, (op, scalar)))
