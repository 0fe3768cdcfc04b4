"""Other uses of a frame, as reductions of its rows, so that the rows need not be stored.

    x[i, label[i]]  ->  max(where(j == label[i], x[i, j], -inf))
    x.sum()         ->  x.sum(-1).sum()

A maximum, unlike a sum, keeps the sign of a zero.
"""

from functools import cache
from typing import NamedTuple

from refuse import index as ix, ir, ops, sizes as sz
from refuse.dtypes import I32
from refuse.graph import build, views
from refuse.index import Index, Var
from refuse.ir import New, Node
from refuse.passes.chains.find import Chains, spans_rows
from refuse.passes.chains.rows import DEEPEST, row_constant, waiting_values


class _Pick(NamedTuple):
    source: Node
    axis: int
    labels: Node | tuple[int, int]  # or their start and step, as on a diagonal


def as_row_reductions(graph: ir.Graph, chains: Chains) -> ir.Graph:
    waiting = waiting_values(graph, chains)

    def rule(old: Node, new: New) -> Node:
        makers = chains.frames.get(old.operands[0], ()) if old.operands else ()
        if makers and isinstance(old, ir.Gather | ir.Slice) and (pick := _as_pick(old)):
            return build.reshape(_picked(pick, new, waiting), old.shape)
        if isinstance(old, ir.Reduce) and any(_spans_lines(old, maker) for maker in makers):
            rows = build.reduce(old.op, build.widen(new(old.source)), old.axes[-1:])
            return build.narrow(build.reduce(old.op, rows, old.axes[:-1]), old.dtype)
        return ir.rebuilt(old, new)

    return ir.rewrite(graph, rule)


def _spans_lines(node: ir.Reduce, product: Node) -> bool:
    """Whole rows, or else the whole columns of several batches, as a key's bias does."""
    *batches, last = node.axes
    is_alike = node.op == "add" and sz.same(node.source.shape, product.shape)
    return spans_rows(node, product) or (is_alike and bool(batches) and last == product.ndim - 2)


def _as_pick(node: ir.Gather | ir.Slice) -> _Pick | None:
    """If it takes one element from each row, in order."""
    row, source = Var("row", node.size), node.source
    index = ix.unflatten(row.index, node.shape)
    found = node.lookups(index, ()) if isinstance(node, ir.Gather) else node.source_index(index)
    known = [i for i in found if isinstance(i, Index)]
    if len(known) == len(found):
        return _as_diagonal(source, row, ix.flatten(known, source.shape))
    axis = next(k for k, i in enumerate(found) if isinstance(i, ix.Lookup))
    has_one_lookup = isinstance(node, ir.Gather) and len(known) == len(found) - 1
    if has_one_lookup and _has_rows(source, row, axis):
        is_in_order = ix.flatten(known, build.replaced(source.shape, axis)) == row.index
        return _Pick(source, axis, node.operands[1 + axis]) if is_in_order else None
    return None


def _as_diagonal(source: Node, row: Var, position: Index) -> _Pick | None:
    while isinstance(source, ir.Reshape) and not _has_rows(source, row, -1):
        source = source.source
    column = position - row.index * source.shape[-1]
    step, (low, high) = column.stride(row) or 0, column.bounds
    is_line = column == row.index * step + column.const
    is_inside = sz.least(low) >= 0 and sz.least(source.shape[-1] - high) > 0
    if is_line and is_inside and _has_rows(source, row, -1):
        return _Pick(source, source.ndim - 1, (column.const, step))
    return None


def _has_rows(source: Node, row: Var, axis: int) -> bool:
    length = source.shape[axis]
    return sz.same(row.extent * length, source.size) and 1 < sz.most(length) < 2**31


def _picked(pick: _Pick, new: New, waiting: set[Node]) -> Node:
    (source, axis, given), shape = pick, pick.source.shape
    if isinstance(given, Node):
        labels = views.checked_index(new(given), shape[axis])
    else:
        labels = build.progression(*given, source.size // shape[axis])
    labels = build.cast(build.reshape(labels, build.replaced(shape, axis, 1)), I32)
    is_picked = build.equal(build.cast(build.iota(shape, axis), I32), labels)

    @cache
    def picked(node: Node, depth: int) -> Node:
        """Work that waits for a reduction is done after the pick, which then need not wait."""
        if constant := row_constant(node, axis, new):
            return constant
        if isinstance(node, ir.Pointwise) and node in waiting and depth:
            return ir.Pointwise(node.op, tuple(picked(x, depth - 1) for x in node.args), node.dtype)
        chosen = build.where(is_picked, new(node), ops.identity("maximum", node.dtype))
        return build.reduce("maximum", chosen, (axis,))

    return picked(source, DEEPEST)
