"""One element picked from each row is a row reduction, so the rows need not be stored.

x[i, label[i]]  ->  max(where(j == label[i], x[i, j], -inf))

A maximum, unlike a sum, keeps the sign of a zero.
"""

from functools import cache

from refuse import index as ix, ir, ops, sizes as sz
from refuse.dtypes import I32
from refuse.graph import build, views
from refuse.index import Index, Var
from refuse.ir import Node
from refuse.passes.chains.find import Chains
from refuse.passes.chains.rows import DEEPEST, New, row_constant, waiting_values


def picks_as_reductions(graph: ir.Graph, chains: Chains) -> ir.Graph:
    picks = {x for x in graph.live if isinstance(x, ir.Gather) and x.source in chains.frames}
    if not picks:
        return graph
    waiting = waiting_values(graph, chains)

    def rule(old: Node, new: New) -> Node:
        if isinstance(old, ir.Gather) and old in picks and (axis := _picked_axis(old)) is not None:
            return build.reshape(_picked(old, axis, new, waiting), old.shape)
        return ir.rebuilt(old, new)

    return ir.rewrite(graph, rule)


def _picked_axis(gather: ir.Gather) -> int | None:
    """The one axis that is looked up, if the result runs through all the others in order."""
    shape, flat = gather.source.shape, Var("flat", gather.size).index
    found = gather.lookups(ix.unflatten(flat, gather.shape), ())
    known = [i for i in found if isinstance(i, Index)]
    if len(known) != len(found) - 1:
        return None
    axis = next(k for k, i in enumerate(found) if isinstance(i, ix.Lookup))
    is_in_order = ix.flatten(known, build.replaced(shape, axis)) == flat
    is_whole = sz.same(gather.size * shape[axis], gather.source.size)
    return axis if is_in_order and is_whole and sz.most(shape[axis]) < 2**31 else None


def _picked(gather: ir.Gather, axis: int, new: New, waiting: set[Node]) -> Node:
    shape = gather.source.shape
    labels = build.reshape(new(gather.indices[axis]), build.replaced(shape, axis, 1))
    checked = views.checked_index(labels, shape[axis])
    is_picked = build.equal(build.cast(build.iota(shape, axis), I32), build.cast(checked, I32))

    @cache
    def pick(node: Node, depth: int) -> Node:
        """Work that waits for a reduction is done after the pick, which then need not wait."""
        if constant := row_constant(node, axis, new):
            return constant
        if isinstance(node, ir.Pointwise) and node in waiting and depth:
            return ir.Pointwise(node.op, tuple(pick(x, depth - 1) for x in node.args), node.dtype)
        chosen = build.where(is_picked, new(node), ops.identity("maximum", node.dtype))
        return build.reduce("maximum", chosen, (axis,))

    return pick(gather.source, DEEPEST)
