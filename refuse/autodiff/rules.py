"""The table of rules: how each kind of node hands its cotangent `g` on to its operands."""

import math
from collections.abc import Callable
from typing import Any

from refuse import ir, sizes as sz
from refuse.autodiff.derivatives import DERIVATIVES, LN2, nonzero
from refuse.autodiff.quotients import divide, product_operand
from refuse.autodiff.tape import CONVERSIONS, Tape, converted
from refuse.dtypes import BOOL, I32, I64, is_float
from refuse.errors import UnsupportedError
from refuse.graph import build, scatters, views
from refuse.graph.build import cast, equal, less, where, widen
from refuse.graph.formulas import exp, log, maximum
from refuse.ir import Node, pointwise
from refuse.passes.chains.rows import DEEPEST

_EXTREMES = ("maximum", "minimum", "fmax", "fmin")
_MOVES = ("where", "add", "subtract", "negative", *CONVERSIONS)


def _pointwise(node: ir.Pointwise, g: Node, tape: Tape) -> None:
    if node.op == "divide" and divide(node, widen(g), tape):
        return
    for arg, part in _parts(node, g):
        tape.add(arg, part)


def _parts(node: ir.Pointwise, g: Node) -> list[tuple[Node, Node]]:
    values = [g, node, *node.args]
    if node.op not in (*_MOVES, *_EXTREMES):  # a literal in a derivative needs more than 16 bits
        values = [widen(x) if is_float(x.dtype) else x for x in values]
    parts = DERIVATIVES[node.op](*values)
    pairs = zip(node.args, parts if isinstance(parts, tuple) else [parts], strict=True)
    return [(arg, part) for arg, part in pairs if part]


# Moves


def _expand(node: Node, g: Node, tape: Tape) -> None:
    """Sums wait until the last broadcast, so `slope * distance` stores no array of distances."""
    if isinstance(node, ir.Expand):
        _expand(node.source, g, tape)
    elif isinstance(node, ir.Pointwise) and node.shape and _is_of_broadcasts(node, tape):
        for arg, part in _parts(node, converted(g, node.dtype)):
            if arg in tape.wanted:
                _expand(arg, part, tape)
    else:
        tape.add(node, g)


def _is_of_broadcasts(node: Node, tape: Tape, depth: int = 6) -> bool:
    if isinstance(node, ir.Expand) or not node.shape or node not in tape.wanted:
        return True
    is_plain = isinstance(node, ir.Pointwise) and depth > 0
    if not is_plain or (ir.is_op(node, "divide") and node.operands[1] in tape.wanted):
        return False
    return all(_is_of_broadcasts(x, tape, depth - 1) for x in node.operands)


def _pad(node: ir.Pad, g: Node, tape: Tape) -> None:
    inside = [sz.span(*each) for each in zip(node.before, node.source.shape, strict=True)]
    tape.add(node.source, views.sliced(g, inside))
    if node.fill in tape.wanted:
        is_inside = views.pad(build.full(node.source.shape, True, BOOL), node.before, node.after)
        tape.add(node.fill, where(is_inside, 0, g))


def _concat(node: ir.Concat, g: Node, tape: Tape) -> None:
    for part, start in zip(node.parts, node.starts, strict=True):
        corner = build.replaced((0,) * node.ndim, node.axis, start)
        ranges = [sz.span(*each) for each in zip(corner, part.shape, strict=True)]
        tape.add(part, views.sliced(g, ranges))


def _gather(node: ir.Gather, g: Node, tape: Tape) -> None:
    tape.add_at(node.source, ir.Gather(scatters.flat_positions(node.source.shape), node.indices), g)


def _scatter(node: ir.Scatter, g: Node, tape: Tape) -> None:
    op, target, positions, updates = node.op, node.target, node.positions, node.updates
    assert node.runs is None or not node.runs.shape, "only passes sort updates"

    def at(x: Node) -> Node:
        return scatters.read_at(x, positions)

    def scattered(op: str, x: Node, values: Node) -> Node:
        return ir.Scatter(op, x, positions, build.expand(values, positions.shape), node.runs)

    if op == "add":
        parts = g, at(g)
    elif op == "assign":
        number = scatters.flat_positions(positions.shape)
        is_last = equal(at(scattered("assign", build.full(node.shape, -1, I64), number)), number)
        own = at(g) if node.runs else where(is_last, at(g), 0)
        parts = scattered("assign", g, ir.constant(0, g.dtype)), own
    elif op in _EXTREMES:
        stays, wins = equal(target, node), equal(updates, at(node))
        ties = scattered("add", cast(stays, I32), cast(wins, I32))
        share = widen(g) / cast(ties, widen(g).dtype)
        parts = where(stays, share, 0), where(wins, at(share), 0)
    elif op == "multiply":
        is_zero = equal(updates, 0)
        zeros = scattered("add", build.full(node.shape, 0, I32), cast(is_zero, I32))
        others = at(g * scattered(op, target, where(is_zero, 1, updates)))
        alone = where(is_zero, where(equal(at(zeros), 1), others, 0), at(g * node))
        parts = scattered(op, g, updates), alone / where(is_zero, 1, updates)
    elif op == "divide":
        parts = scattered(op, g, updates), -at(g * node) / updates
    elif op in _BY_TERM:
        parts = _BY_TERM[op](g, node, target), _BY_TERM[op](at(g), at(node), updates)
    else:
        raise UnsupportedError(f"{op}.at has no gradient", hint="wrap its result in stop_gradient")
    tape.add(target, parts[0])
    tape.add(updates, parts[1])


# Loops

_BY_TERM: dict[str, Callable[[Node, Node, Node], Node]] = {  # from g, the total y, and one term x
    "hypot": lambda g, y, x: widen(g) * (widen(x) / nonzero(widen(y))),
    "logaddexp": lambda g, y, x: widen(g) * exp(widen(x) - widen(y)),
    "logaddexp2": lambda g, y, x: widen(g) * pointwise("exp2", widen(x) - widen(y)),
}


def _reduce(node: ir.Reduce, g: Node, tape: Tape) -> None:
    x = node.source
    if node.op in ("maximum", "minimum") and len(node.axes) == 1 and _is_of_a_product(x):
        # Made again, the product may round otherwise, and nothing would equal the extreme.
        winner = build.reduce("argmax" if node.op == "maximum" else "argmin", x, node.axes)
        g = where(equal(build.iota(x.shape, *node.axes), winner), g, 0)
    elif node.op in _EXTREMES:
        wins = equal(x, node)
        ties = build.reduce("add", cast(wins, widen(g).dtype), node.axes)
        g = where(wins, widen(g) / ties, 0)
    elif node.op == "multiply":
        g = widen(g) * _product_of_the_others(widen(x), node.axes)
    elif node.op != "add":
        g = _BY_TERM[node.op](g, node, x)
    tape.add(x, build.expand(g, x.shape))


def _is_of_a_product(x: Node) -> bool:
    level = {x}
    for _ in range(DEEPEST):
        if any(isinstance(node, ir.Matmul) for node in level):
            return True
        moves = (node for node in level if isinstance(node, ir.Pointwise | ir.Reshape | ir.Permute))
        level = {operand for node in moves for operand in node.operands if operand.shape}
    return False


def _product_of_the_others(x: Node, axes: build.Axes) -> Node:
    """Of those before it and those after it, since it may be 0."""
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    moved, last = views.permute(x, order), x.ndim - len(axes)
    rows = build.reshape(moved, (*moved.shape[:last], build.count(x, axes)))

    def before(rows: Node) -> Node:
        shifted = views.slice_axis(views.pad_axis(rows, last, 1, 0, 1), last, slice(-1))
        return build.scan("multiply", shifted, last)

    others = before(rows) * views.flip(before(views.flip(rows, (last,))), (last,))
    return views.unpermute(build.reshape(others, moved.shape), order)


def _scan(node: ir.Scan, g: Node, tape: Tape) -> None:
    op, axis = node.op, node.axis
    g, x, y = widen(g), widen(node.source), widen(node)

    def from_here_on(terms: Node, op: str = "add") -> Node:
        return views.flip(build.scan(op, views.flip(terms, (axis,)), axis), (axis,))

    if op in _EXTREMES:  # the latest element that equals the extreme
        here = where(equal(node.source, node), build.iota(x.shape, axis), 0)
        winners = build.scan("maximum", here, axis)
        positions = views.take_along_axis(scatters.flat_positions(x.shape), winners, axis)
        tape.add_at(node.source, positions, g)
        return
    if op == "multiply":  # only the first zero has a gradient: later ones meet that one
        is_zero = equal(x, 0)
        is_first = is_zero & equal(build.scan("add", cast(is_zero, I64), axis), 1)
        without = build.scan(op, where(is_first, 1, x), axis)
        g = where(is_first, from_here_on(g * without), from_here_on(g * y) / where(is_zero, 1, x))
    elif op == "hypot":
        g = x * from_here_on(g / nonzero(y))
    elif op != "add":  # sums of exp(x - y) would overflow, so each sign is summed as logarithms
        if op == "logaddexp2":
            x, y = x * LN2, y * LN2

        def positive(g: Node) -> Node:
            terms = where(less(0, g), log(maximum(g, 1e-37)) - y, -1e30)
            return exp(x + from_here_on(terms, "logaddexp"))

        g = positive(g) - positive(-g)
    else:
        g = from_here_on(g)
    tape.add(node.source, g)


def _matmul(node: ir.Matmul, g: Node, tape: Tape) -> None:
    """A weight's product comes second, so that its kernel may go on to update that weight."""
    g = product_operand(g, node)
    sides = [(node.a, g, _swapped(node.b)), (node.b, _swapped(node.a), g)]
    for operand, left, right in sorted(sides, key=lambda side: _is_weight(side[0])):
        if source := _shared_by_batches(operand, node):
            whole = ir.Matmul(_batches_along_k(left), _swapped(_batches_along_k(_swapped(right))))
            tape.add(source, build.reshape(whole, source.shape))
        elif _is_transposed(operand):  # so that its source's cotangent comes out in C order
            tape.add(operand, _swapped(ir.Matmul(_swapped(right), _swapped(left))))
        else:
            tape.add(operand, ir.Matmul(left, right))


def _shared_by_batches(x: Node, product: ir.Matmul) -> Node | None:
    """The one matrix that it repeats, if a cotangent for each batch would be the largest array."""
    if not (isinstance(x, ir.Expand) and sz.same(x.source.size, math.prod(x.shape[-2:]))):
        return None
    others = sum(sz.estimate(each.size) for each in (product, *product.operands) if each is not x)
    is_matrix = sz.same(x.source.shape[-2:], x.shape[-2:])
    return x.source if is_matrix and sz.estimate(x.size) > others else None


def _batches_along_k(x: Node) -> Node:
    *batch, rows, depth = x.shape
    rows_first = views.permute(x, (x.ndim - 2, *range(x.ndim - 2), x.ndim - 1))
    return build.reshape(rows_first, (rows, math.prod(batch) * depth))


def _is_weight(x: Node) -> bool:
    while isinstance(x, ir.View) or ir.is_op(x, "cast"):
        x = x.operands[0]
    return isinstance(x, ir.Input)


def _swapped(x: Node) -> Node:
    axes = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
    return x.source if isinstance(x, ir.Permute) and x.axes == axes else ir.Permute(x, axes)


def _is_transposed(x: Node) -> bool:
    while ir.is_widening(x) or isinstance(x, ir.Expand | ir.Reshape):
        x = x.operands[0]
    return isinstance(x, ir.Permute) and x.axes[-2] == x.ndim - 1


RULES: dict[type, Callable[[Any, Node, Tape], None]] = {
    ir.Pointwise: _pointwise,
    ir.Expand: _expand,
    ir.Copy: lambda node, g, tape: tape.add(node.source, g),
    ir.Reshape: lambda node, g, tape: tape.add(node.source, build.reshape(g, node.source.shape)),
    ir.Permute: lambda node, g, tape: tape.add(node.source, views.unpermute(g, node.axes)),
    ir.Slice: lambda node, g, tape: tape.add_slice(node, g),
    ir.Pad: _pad,
    ir.Concat: _concat,
    ir.Gather: _gather,
    ir.Scatter: _scatter,
    ir.Reduce: _reduce,
    ir.Scan: _scan,
    ir.Matmul: _matmul,
}
