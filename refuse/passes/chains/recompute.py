"""A frame that several kernels want is made again in each, so that it is never stored.

A chain reduces its frame in one direction, at one time. The gradient of attention wants the scores
three times: along the rows for the result, along them again once that result's cotangent is known,
and along the columns. Each such *group* of reductions gets products of its own.

The copies equal their originals, so nothing may simplify the graph after this.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from refuse import ir, sizes as sz
from refuse.dtypes import is_float, is_half
from refuse.graph import build
from refuse.graph.views import number_of
from refuse.index import variables_of
from refuse.ir import Element, New, Node, is_op
from refuse.kernel import Target
from refuse.passes.chains.find import MOST_PRODUCTS, WIDEST_FOLD, Chains, find_chains, fold_width
from refuse.passes.matmul_operands import stored_base
from refuse.passes.simplify import simplify

DEEPEST_PRODUCT = 256  # a deeper one takes longer to make again than to store and reread

Sizes = tuple[int, ...]


@dataclass(eq=False)
class _Group:
    """Reductions and folds that could share a kernel."""

    along: int | None  # the axis of the first maker that they run along
    bit: int
    members: list[Node] = field(default_factory=list)
    widths: list[int] = field(default_factory=list)  # of the folds
    makers: set[Node] = field(default_factory=set)

    def has_room(self, widths: list[int], makers: tuple[Node, ...]) -> bool:
        own, count = self.widths + widths, len(self.makers.union(makers))
        is_narrow = len(own) < 2 or sum(map(sz.most, own)) <= WIDEST_FOLD
        return max(len(own), count) <= MOST_PRODUCTS and len(set(own)) <= 1 and is_narrow


def sizes_of(product: Node) -> Sizes:
    return tuple(sorted(map(sz.estimate, (*product.shape, product.operands[0].shape[-1]))))


def recompute_frames(graph: ir.Graph, target: Target, stored: Collection[Sizes]) -> ir.Graph:
    """Products whose sizes are among those `stored` are made only once."""
    if not (groups := _groups(graph, chains := find_chains(graph, target), stored)):
        return graph
    graph = simplify(_with_row_values_stored(graph, chains, groups))
    chains = find_chains(graph, target)
    groups, copies = _groups(graph, chains, stored), defaultdict[_Group, dict[Node, Node]](dict)

    def rule(old: Node, new: New) -> Node:
        if old not in groups:
            return ir.rebuilt(old, new)
        own, frame = copies[groups[old]], _frame_of(old, chains)
        assert frame
        for node in _made_with(frame, chains):
            if node not in own:
                is_maker = isinstance(node, ir.Matmul)  # whose operands stay in memory
                own[node] = ir.rebuilt(node, new if is_maker else lambda x: own.get(x) or new(x))
        return ir.rebuilt(old, lambda x: own[x] if x is frame else new(x))

    return ir.rewrite(graph, rule, _together(graph, groups))


def _together(graph: ir.Graph, groups: dict[Node, _Group]) -> list[Node]:
    """The nodes, with all members of a group before anything that reads one of them."""
    order: dict[Node, None] = {}
    for node in graph.nodes:
        stack = groups[node].members[::-1] if node in groups else [node]
        while stack:
            if missing := [x for x in stack[-1].operands if x not in order]:
                stack += missing
            else:
                order[stack.pop()] = None
    return list(order)


def _frame_of(node: Node, chains: Chains) -> Node | None:
    """The frame that it reduces or folds, if it does."""
    side = 0 if isinstance(node, ir.Reduce) else chains.folds.get(node)
    if side is None or node.operands[side] not in chains.frames:
        return None
    return node.operands[side]


def _made_with(frame: Node, chains: Chains) -> list[Node]:
    """The makers behind a frame, and all the work of its size, operands first."""
    found, stack = {frame}, [frame]
    while stack:
        node = stack.pop()
        if isinstance(node, ir.Matmul):
            continue
        for x in set(node.operands) - found:
            is_elementwise = isinstance(x, ir.Pointwise | ir.View) and sz.same(x.size, frame.size)
            if x in chains.frames or is_elementwise:
                found.add(x)
                stack.append(x)
    return sorted(found, key=lambda node: node.serial)


def _groups(graph: ir.Graph, chains: Chains, sizes: Collection[Sizes]) -> dict[Node, _Group]:
    """The reductions and folds of the frames that several groups want, each with its group."""
    stored, count = _stored_anyway(graph, chains, sizes), 0
    groups: dict[Node, list[_Group]] = defaultdict(list)  # by their first maker
    # As bits: the groups that a value depends on, and those that another kernel has read since.
    behind, finished = defaultdict[Node, int](int), defaultdict[Node, int](int)
    for node in graph.live:
        for x in node.operands:
            behind[node] |= behind[x]
            finished[node] |= finished[x]
        own, frame = 0, _frame_of(node, chains)
        if frame and not stored.intersection(makers := chains.frames[frame]):
            known, along = groups[makers[0]], _direction(node, chains)
            widths = [fold_width(node, chains.folds[node])] if node in chains.folds else []
            unfinished = (x for x in known if x.along == along and not x.bit & finished[node])
            group = next((x for x in unfinished if x.has_room(widths, makers)), None)
            if group is None:
                group = _Group(along, 1 << count)
                known.append(group)
                count += 1
            group.members.append(node)
            group.widths += widths
            group.makers.update(makers)
            own = group.bit
            behind[node] |= own
        if node in chains.folds:
            finished[node] |= behind[node]
        elif isinstance(node, ir.LOOPS):
            finished[node] |= behind[node] & ~own
    shared = {group for each in groups.values() if len(each) > 1 for group in each}
    return {member: group for group in shared for member in group.members}


def _stored_anyway(graph: ir.Graph, chains: Chains, sizes: Collection[Sizes]) -> set[Node]:
    """The makers of the frames that something wants whole, or that are too dear to make again."""
    found = {x for x in chains.makers if sz.estimate(x.operands[0].shape[-1]) > DEEPEST_PRODUCT}
    found.update(x for x in chains.makers if sizes_of(x) in sizes)
    for node, makers in chains.frames.items():
        others = (x for x in graph.users[node] if x not in chains.frames or x in chains.makers)
        is_reduced = all(
            _frame_of(x, chains) is node and _direction(x, chains) is not None for x in others
        )
        # Another kernel may add in another order, and then finds nothing equal to a maximum.
        compares_floats = is_op(node, "equal") and is_float(node.operands[0].dtype)
        is_searched = compares_floats and all(number_of(x) is None for x in node.operands)
        if node in graph.results or not is_reduced or is_searched:
            found.update(makers)
    for makers in chains.frames.values():
        if found.intersection(makers):
            found.update(makers)
    return found


def _direction(node: Node, chains: Chains) -> int | None:
    """Which one of the first maker's last two axes it runs along."""
    frame = _frame_of(node, chains)
    assert frame
    axes = variables_of(frame.shape)
    reduced = node.axes if isinstance(node, ir.Reduce) else (frame.ndim - 1 - chains.folds[node],)
    element, first = Element(frame, tuple(var.index for var in axes)), chains.frames[frame][0]
    while element.node is not first:
        needs = element.node.needs(element.index, ())
        element = next(x for x in needs if first in chains.frames.get(x.node, ()))
    used = [k for k, i in enumerate(element.index) if any(i.uses(axes[axis]) for axis in reduced)]
    return used[0] if len(used) == 1 and used[0] >= first.ndim - 2 else None


def _with_row_values_stored(graph: ir.Graph, chains: Chains, users: Iterable[Node]) -> ir.Graph:
    """What is constant along a row would otherwise be worked out for each element of a column."""
    work = {x for node in users for x in _work_of(node, chains)}
    frames = (_frame_of(node, chains) for node in chains.folds)
    rounded = {m for x in frames if x and is_half(stored_base(x).dtype) for m in chains.frames[x]}

    def stored(row: Node) -> Node:
        is_computed = isinstance(stored_base(row), ir.Pointwise) and is_float(row.dtype)
        is_row = sum(sz.most(n) > 1 for n in row.shape[-2:]) < 2
        return ir.Copy(row) if is_computed and row.shape and is_row else row

    def rule(old: Node, new: New) -> Node:
        if old in work and isinstance(old, ir.Expand):
            return ir.Expand(stored(new(old.source)), old.shape)
        is_rough = old in work and bool(rounded.intersection(chains.frames.get(old, ())))
        if is_rough and is_op(old, "divide") and isinstance(row := old.operands[1], ir.Expand):
            inverse = stored(1 / build.widen(new(row.source)))
            return build.narrow(build.widen(new(old.operands[0])) * inverse, old.dtype)
        return ir.rebuilt(old, new)

    return ir.rewrite(graph, rule)


def _work_of(node: Node, chains: Chains) -> list[Node]:
    frame = _frame_of(node, chains)
    return _made_with(frame, chains) if frame else []
