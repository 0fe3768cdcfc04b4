"""Short axes are written out, so that no loop is spent on them and what follows can fuse.

    x.sum(-1)                      x[..., 0] + x[..., 1] + x[..., 2]
    (w[..., None] * d).sum(1)      stack([(w * d[..., k]).sum(1) for k in range(3)], -1)

The first is pointwise work. The three sums of the second run side by side, and compute `w` once.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

from refuse import ir, sizes as sz
from refuse.dtypes import I64, is_float
from refuse.errors import ORIGIN
from refuse.graph import build, views
from refuse.graph.backing import VIRTUAL, Backing
from refuse.index import variables_of
from refuse.ir import Element, New, Node
from refuse.kernel import Target
from refuse.ops import OPS, Trait, identity
from refuse.passes.chains.find import Chains, find_chains, fold_width
from refuse.passes.matmul_operands import DEEP, as_sum, suits_tensor_cores
from refuse.passes.simplify import simplify

FEW = 4  # so many terms are cheap even if each element of the row adds them up again
SHORT = 8  # longer rows in memory are better read by threads side by side
MOST_TERMS = 64  # of a virtual row, such as a window
FEW_RESULTS = 400  # of a product, which would leave nine tenths of a tile idle
MOST_OPS, MOST_INSTRUCTIONS = 640, 1000  # in all terms together

Rules = dict[Node, Callable[[Any], Node]]  # what each of some nodes becomes


class _Survey(NamedTuple):
    """What the rules ask of a graph. It holds until one of them changes that."""

    graph: ir.Graph
    target: Target
    chains: Chains
    backing: Backing

    @property
    def products(self) -> list[ir.Matmul]:
        return [x for x in self.graph.live if isinstance(x, ir.Matmul)]

    @property
    def reductions(self) -> list[ir.Reduce]:
        """Those of a chain already share the kernel that makes their terms."""
        chained = self.chains.frames
        return [x for x in self.graph.live if isinstance(x, ir.Reduce) and x.source not in chained]

    def has_fast_multiplier(self, product: Node) -> bool:
        return self.target.has.library_matmul or suits_tensor_cores(product, self.graph.tf32)


def unroll_short_axes(graph: ir.Graph, target: Target) -> ir.Graph:
    """A product may become a sum, which may be short, and leave a virtual operand to the next."""
    products = _shallow_products, _short_reductions, _narrow_products
    survey = None
    for find in (*products, _short_reductions, _few_components):
        if not any(isinstance(node, ir.Reduce | ir.Matmul) for node in graph.live):
            break
        survey = survey or _Survey(graph, target, find_chains(graph, target), Backing(graph.live))
        if rules := find(survey):
            graph, survey = _rewritten(graph, rules), None
    return graph


def _rewritten(graph: ir.Graph, rules: Rules) -> ir.Graph:
    def rule(old: Node, new: New) -> Node:
        return rules[old](ir.rebuilt(old, new)) if old in rules else ir.rebuilt(old, new)

    return simplify(ir.rewrite(graph, rule))


def _shallow_products(survey: _Survey) -> Rules:
    """Colours times a matrix of 3 x 3, or inner products of points, unless a chain folds them."""
    rules: Rules = {}
    chains = survey.chains
    folds = (x for x, side in chains.folds.items() if sz.most(fold_width(x, side)) > FEW)
    chained = {maker for x in folds for maker in chains.frames[x.operands[chains.folds[x]]]}
    for node in (x for x in survey.products if x not in chained):
        is_helped = survey.has_fast_multiplier(node)
        if not sz.varies(node.depth) and node.depth <= (FEW if is_helped else SHORT):
            rules[node] = as_sum
    return rules


def _narrow_products(survey: _Survey) -> Rules:
    """A few vectors times a matrix, or few results, unless a faster multiplier suits them."""
    rules: Rules = {}
    _, _, chains, backing = survey
    for node in (x for x in survey.products if x not in chains.makers and x not in chains.folds):
        is_helped = survey.has_fast_multiplier(node)
        is_virtual = backing.is_virtual(max(node.operands, key=lambda x: sz.estimate(x.size)))
        is_narrow = any(not sz.varies(n) and n <= FEW for n in node.shape[-2:])
        results = node.shape[-2] * node.shape[-1]
        is_tiny = sz.most(results) <= FEW_RESULTS and sz.most(node.depth) < DEEP
        if (is_narrow and is_virtual) or ((is_narrow or is_tiny) and not is_helped):
            rules[node] = as_sum
    return rules


def _short_reductions(survey: _Survey) -> Rules:
    rules: Rules = {}
    graph, target, _, backing = survey
    overwritten = [x.overwrites for x in graph.outputs if x.overwrites]
    for node in survey.reductions:
        source, length = node.source, node.length
        if sz.varies(length) or length > (MOST_TERMS if backing.is_virtual(source) else SHORT):
            continue
        is_result_virtual = backing.is_virtual(source, VIRTUAL * length)
        is_in_place = any(sz.same(x.size, source.size) for x in overwritten)
        is_shared = length <= FEW and not (is_in_place or target.has.serial)  # by a patch
        if not (is_shared or is_result_virtual) and _is_broadcast(graph, node):
            continue
        if target.has.serial and length > 2 * SHORT and not _has_windows(source):
            continue  # a CPU would gather each term from rows that lie far apart
        rules[node] = partial(_as_arithmetic, is_only_user=len(graph.users[source]) == 1)
    return rules


def _few_components(survey: _Survey) -> Rules:
    """Reductions that keep a short axis, along which alone some operand is broadcast."""
    rules: Rules = {}
    graph, _, _, backing = survey
    for node in survey.reductions:
        source = node.source
        for axis, n in enumerate(node.shape):
            if sz.varies(n) or not (1 < n <= FEW and backing.is_virtual(source, n)):
                continue
            shared = build.replaced(source.shape, axis, 1)
            grown = (x.source for x in _elementwise_behind(source) if isinstance(x, ir.Expand))
            is_shared = any(sz.same(build.with_rank(x, node.ndim).shape, shared) for x in grown)
            if is_shared and not _is_broadcast(graph, node, source.size):
                is_only_user = len(graph.users[source]) == 1
                rules[node] = partial(_by_component, axis=axis, is_only_user=is_only_user)
    return rules


def _elementwise_behind(node: Node) -> Iterator[Node]:
    """The value, the pointwise ops that make it, and their operands."""
    seen, stack = {node}, [node]
    while stack and len(seen) <= MOST_OPS:
        yield (node := stack.pop())
        if isinstance(node, ir.Pointwise):
            stack += (fresh := {x for x in node.operands if x.shape} - seen)
            seen |= fresh


def _has_windows(node: Node) -> bool:
    """Whether the value is more than operands that are broadcast against each other."""
    leaves = (x for x in _elementwise_behind(node) if not isinstance(x, ir.Pointwise))
    return not all(isinstance(x, ir.Expand) for x in leaves)


def _is_broadcast(graph: ir.Graph, node: Node, size: int = 0) -> bool:
    """Whether pointwise work on the value leads to a larger array, of at least this `size`."""
    seen, stack = {node}, [node]
    while stack and len(seen) <= MOST_OPS:
        for user in set(graph.users[stack.pop()]) - seen:
            grows = isinstance(user, ir.Expand | ir.Pointwise)
            if sz.same(user.size, node.size):
                seen.add(user)
                stack.append(user)
            elif grows and sz.estimate(user.size) >= sz.estimate(size):
                return True
    return False


def _stays_small(node: ir.Reduce) -> bool:
    """Whether one kernel could evaluate all its terms, which earlier unrolling may have grown."""
    source, length = node.source, node.length
    index = tuple(var.index for var in variables_of(source.shape))
    seen, stack, times = set[Element](), [Element(source, index)], Counter[Node]()
    while stack and length * times.total() <= MOST_OPS and len(seen) <= 2 * MOST_OPS:
        own, at, _ = stack.pop()
        if isinstance(own, ir.Reduce) and length > FEW and sz.same(own.source.size, source.size):
            return False  # a loop over the same terms is there anyway
        if isinstance(own, ir.Pointwise) and own.shape:
            times[own] += 1
        if sum(i.size for i in at) <= 2 * MOST_TERMS:  # a more intricate one is cut later
            needs = dict.fromkeys(Element(x.node, x.index) for x in own.needs(at, ()))
            stack += (x for x in needs if x not in seen)
            seen.update(needs)
    cost = sum(OPS[x.op].cost * n for x, n in times.items() if isinstance(x, ir.Pointwise))
    is_brief = length <= SHORT or length * cost <= MOST_INSTRUCTIONS
    return not stack and is_brief and length * max(times.values(), default=0) <= MOST_TERMS


def _pieces(x: Node, axes: tuple[int, ...], is_only_user: bool) -> list[Node]:
    """`x` at each position of some axes, in C order. A product is cut so that FMAs can form."""
    if is_only_user and ir.is_op(x, "multiply"):
        count = build.count(x, axes)
        sides = (
            _pieces(side, axes, False) if side.shape else [side] * count for side in x.operands
        )
        return [a * b for a, b in zip(*sides, strict=True)]
    pieces = []
    for position in itertools.product(*(range(x.shape[axis]) for axis in axes)):
        at = dict(zip(axes, position, strict=True))
        spans = (sz.span(at[k], 1) if k in at else sz.span(0, n) for k, n in enumerate(x.shape))
        pieces.append(views.sliced(x, list(spans)))
    return pieces


def _by_component(node: ir.Reduce, axis: int, is_only_user: bool) -> Node:
    parts = _pieces(node.source, (axis,), is_only_user)
    return views.concat([ir.Reduce(node.op, part, node.axes) for part in parts], axis)


def _as_arithmetic(node: ir.Reduce, is_only_user: bool) -> Node:
    if not _stays_small(node):
        return node
    if node.origin and not node.origin.call:  # which kernels and reports then name
        ORIGIN.set(replace(node.origin, call=f"unrolled_{ir.op_name(node)}"))
    terms = _pieces(node.source, node.axes, is_only_user and node.op == "add")
    if node.op in ir.ARG_REDUCTIONS:
        return _winner(terms, "less_equal" if node.op == "argmax" else "greater_equal")
    if Trait.DROPS_SIGN in OPS[node.op].traits and (is_float(node.dtype) or node.op != "add"):
        terms.insert(0, ir.constant(identity(node.op, node.dtype), node.dtype))
    return reduce(lambda total, term: ir.pointwise(node.op, total, term), terms)


def _winner(terms: list[Node], no_better: str) -> Node:
    """The position of the first best term. NaN beats every number."""
    best, position = terms[0], build.full(terms[0].shape, 0, I64)
    for k, term in enumerate(terms[1:], 1):
        stays = ir.pointwise(no_better, term, best)
        if is_float(term.dtype):
            stays |= ir.pointwise("not_equal", best, best)
        best, position = build.where(stays, best, term), build.where(stays, position, k)
    return position
