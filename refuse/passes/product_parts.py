"""Moving slices and concatenations out of the way of a product's epilogue.

    g, u = split(x @ w, 2); f(g, u)   ->  f(x @ w[:, :n], x @ w[:, n:])
    (x @ w)[:-1]                      ->  x[:-1] @ w
    f(concatenate([a @ b, c @ d]))    ->  concatenate([f(a @ b), f(c @ d)])

All compute every element exactly as before.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from refuse import index as ix, ir, sizes as sz
from refuse.graph import build, views
from refuse.index import Var
from refuse.ir import New, Node
from refuse.passes.chains.find import WIDEST_FOLD, products_behind
from refuse.passes.chains.rows import DEEPEST

MOST_PARTS = 8
FEW_COLUMNS = 8  # beside a product's, such as the logit of an attention sink


def split_products(graph: ir.Graph) -> ir.Graph:
    """A product that is only used in sets of columns becomes one for each, where that helps."""
    behind = products_behind(graph)
    parts: dict[Node, tuple[Node, range]] = {}
    for whole in behind:
        slices = [] if isinstance(whole, ir.View) else list(_first_slices(graph, whole))
        is_shared_out = sz.same(sum(x.size for x in slices), whole.size)
        if 1 < len(slices) <= MOST_PARTS and is_shared_out and _private_way(graph, whole, behind):
            found = {x: (whole, own) for x in slices if (own := _columns(x, whole))}
            if len(found) == len(slices) and _gain_by_splitting(graph, slices):
                parts |= found

    def rule(old: Node, new: New) -> Node:
        if old not in parts:
            return ir.rebuilt(old, new)
        whole, columns = parts[old]

        @functools.cache
        def part(node: Node) -> Node:
            shape = (*node.shape[:-1], sz.length(columns))
            if isinstance(node, ir.Matmul):
                return ir.Matmul(new(node.a), _part(new(node.b), node.ndim - 1, columns))
            if node in behind and isinstance(node, ir.Pointwise):
                return ir.Pointwise(node.op, tuple(map(part, node.args)), node.dtype)
            if node in behind:
                return build.reshape(part(node.operands[0]), shape)
            return _part(new(node), node.ndim - 1, columns)

        return build.reshape(part(whole), old.shape)

    return ir.rewrite(graph, rule) if parts else graph


def trim_products(graph: ir.Graph) -> ir.Graph:
    """A product that is used only through one slice makes only that."""
    behind = products_behind(graph)

    def is_trimmed(node: ir.Slice) -> bool:
        """Other slices could leave an operand that tensor cores cannot address."""
        whole = node.source
        is_alone = whole in behind and len(graph.users[whole]) == 1 and whole not in graph.results
        is_plain = node.ndim > 1 and sz.same((node.starts[-1], *node.steps), (0, *[1] * node.ndim))
        if not (is_alone and is_plain and node.size and _gain_by_trimming(graph, node)):
            return False
        way = _private_way(graph, whole, behind)
        products = (x for x in way or () if isinstance(x, ir.Matmul))
        return bool(way) and all(x.ndim == 2 or sz.same(x.shape, whole.shape) for x in products)

    trimmed = {node for node in graph.live if isinstance(node, ir.Slice) and is_trimmed(node)}

    def rule(old: Node, new: New) -> Node:
        if not (isinstance(old, ir.Slice) and old in trimmed):
            return ir.rebuilt(old, new)
        shape, spans = old.source.shape, list(map(sz.span, old.starts, old.shape))

        @functools.cache
        def part(node: Node) -> Node:
            if isinstance(node, ir.Matmul):
                depth, batch = sz.span(0, node.depth), spans[: node.ndim - 2]
                a = build.reshape(new(node.a), (*shape[:-1], node.depth))
                b = _parts(new(node.b), [*batch, depth, spans[-1]])
                return build.matmul(_parts(a, [*spans[:-1], depth]), b)
            if node in behind and isinstance(node, ir.Pointwise):
                return ir.Pointwise(node.op, tuple(map(part, node.args)), node.dtype)
            if node in behind:
                return part(node.operands[0])
            return _parts(build.reshape(new(node), shape), spans) if node.shape else new(node)

        return part(old.source)

    return ir.rewrite(graph, rule) if trimmed else graph


def _first_slices(graph: ir.Graph, node: Node) -> Iterator[Node]:
    """The slices through which others use a node, and any view of it that they use whole."""
    stack = [node]
    while stack:
        users = dict.fromkeys(graph.users[view := stack.pop()])
        is_passed_on = view not in graph.results and all(isinstance(x, ir.View) for x in users)
        if isinstance(view, ir.Slice) or not is_passed_on:
            yield view
        else:
            stack += users


def _gain_by_splitting(graph: ir.Graph, slices: Sequence[Node]) -> bool:
    """Whether they are halves that meet, or one has short rows that are reduced."""
    first, *others = after = [_following(graph, x, ir.Reshape | ir.Permute) for x in slices]
    if len(slices) == 2 and sz.same(slices[0].size, slices[1].size) and first & others[0]:
        return True
    users = (user for nodes in after for node in nodes for user in graph.users[node])
    return any(isinstance(x, ir.Reduce) and sz.most(x.length) <= WIDEST_FOLD for x in users)


def _gain_by_trimming(graph: ir.Graph, part: ir.Slice) -> bool:
    """It may cost a copy of an operand. That pays for half the work, or for a chain."""
    users = (user for node in _following(graph, part, ir.Reshape) for user in graph.users[node])
    is_small = 2 * sz.estimate(part.size) <= sz.estimate(part.source.size)
    return is_small or any(isinstance(user, ir.Reduce) for user in users)


def _private_way(graph: ir.Graph, whole: Node, behind: Mapping[Node, object]) -> set[Node] | None:
    """The nodes from its product on, if they keep the columns and lead to `whole` alone."""
    way, level = {whole}, {whole}
    for _ in range(DEEPEST):
        inner = (x for node in level if not isinstance(node, ir.Matmul) for x in node.operands)
        level = {x for x in inner if x in behind}
        way |= level
    kinds = ir.Matmul | ir.Pointwise | ir.Reshape
    keeps = all(isinstance(x, kinds) and sz.same(x.shape[-1:], whole.shape[-1:]) for x in way)
    before = way - {whole}
    is_private = all(way.issuperset(graph.users[x]) and x not in graph.results for x in before)
    return way if keeps and is_private and not level else None


def _columns(view: Node, whole: Node) -> range | None:
    """The columns of `whole` that the view shows, if it shows them in every row and in order."""
    rows = whole.size // whole.shape[-1]
    if not sz.is_multiple(view.size, rows):
        return None
    row, col = Var("row", rows), Var("col", width := view.size // rows)
    node, index = view, ix.unflatten(row.index * width + col.index, view.shape)
    while node is not whole:
        ((node, index, _),) = node.needs(index, ())
    rest = ix.flatten(index, whole.shape) - row.index * whole.shape[-1]
    step = rest.stride(col)
    return sz.span(rest.const, width, step) if step and rest.variables == {col} else None


def _following(graph: ir.Graph, node: Node, kinds: Any = ir.Pointwise) -> set[Node]:
    """The node, and the pointwise work or these kinds of view that follow it closely."""
    found, level = {node}, {node}
    for _ in range(2 * DEEPEST):
        users = (user for each in level for user in graph.users[each])
        level = {user for user in users if isinstance(user, kinds | ir.Pointwise)} - found
        found |= level
    return found


def _part(x: Node, axis: int, positions: range) -> Node:
    """A slice along one axis. What is broadcast along it stays a broadcast."""
    if not x.shape:
        return x
    shape = build.replaced(x.shape, axis, sz.length(positions))
    if isinstance(x, ir.Expand) and build.with_rank(x.source, x.ndim).shape[axis] == 1:
        return build.expand(x.source, shape)
    ranges = [positions if k == axis else sz.span(0, n) for k, n in enumerate(x.shape)]
    return views.sliced(x, ranges)


def _parts(x: Node, spans: Sequence[range]) -> Node:
    for axis, positions in enumerate(spans):
        x = _part(x, axis, positions)
    return x


def distribute_over_parts(graph: ir.Graph) -> ir.Graph:
    """Work on a concatenation of products is done on each part."""
    behind = products_behind(graph)
    joined: dict[Node, ir.Concat] = {}  # the values to make part by part, and what gives the parts
    for node in graph.live:
        if isinstance(node, ir.Concat) and len(node.parts) <= MOST_PARTS and node not in joined:
            joined |= dict.fromkeys(_distributed(graph, node, behind) - set(joined), node)
    parts: dict[Node, list[Node]] = {}

    def rule(old: Node, new: New) -> Node:
        whole = joined.get(old) or next((joined[x] for x in old.operands if x in joined), None)
        if whole is None:
            return ir.rebuilt(old, new)
        axis = whole.axis
        spans = [sz.span(n, x.shape[axis]) for n, x in zip(whole.starts, whole.parts, strict=True)]

        def parts_of(x: Node) -> list[Node]:
            return parts[x] if joined.get(x) is whole else [_part(new(x), axis, s) for s in spans]

        if old is whole:
            parts[old] = [new(part) for part in whole.parts]
        elif isinstance(old, ir.Pointwise) and old in joined:
            each = zip(*map(parts_of, old.args), strict=True)
            parts[old] = [ir.Pointwise(old.op, args, old.dtype) for args in each]
        elif isinstance(old, ir.Reduce) and _reduces_along(old, axis):
            totals = (build.reduce(old.op, part, old.axes) for part in parts[old.source])
            return functools.reduce(functools.partial(ir.pointwise, old.op), totals)
        elif isinstance(old, ir.Slice) and set(old.steps) == {1}:
            for start, part in zip(whole.starts, parts[old.source], strict=True):
                corner = build.replaced((0,) * old.ndim, axis, start)
                if sz.same((old.starts, old.shape), (corner, part.shape)):
                    return part
        return ir.Concat(tuple(parts[old]), axis) if old in parts else ir.rebuilt(old, new)

    return ir.rewrite(graph, rule) if joined else graph


def _distributed(graph: ir.Graph, whole: ir.Concat, behind: Mapping[Node, object]) -> set[Node]:
    """The concatenation and the work after it, unless a reduction would read it whole anyway."""
    others = [part for part in whole.parts if part not in behind]
    if len(others) == len(whole.parts):
        return set()
    found: set[Node] = {whole}
    for node in sorted(_following(graph, whole), key=lambda x: x.serial):
        if found.intersection(node.operands) and node not in behind:
            found.add(node)
    reductions = [x for node in found for x in graph.users[node] if isinstance(x, ir.Reduce)]
    is_one_product = len(others) == len(whole.parts) - 1
    is_narrow = all(sz.most(part.shape[whole.axis]) <= FEW_COLUMNS for part in others)
    may_reduce = is_one_product and is_narrow
    if reductions and not (may_reduce and all(_reduces_along(x, whole.axis) for x in reductions)):
        return set()
    return found if reductions or len(found) > 1 else set()


def _reduces_along(node: ir.Reduce, axis: int) -> bool:
    return node.axes == (axis,) and node.op in ("add", "maximum", "minimum")
