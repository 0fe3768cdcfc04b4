"""Scatters, in the forms that run well. No float is added atomically, so the bits never change.

A scatter's kernel gives each thread elements of its own, and the thread applies their updates in
order. That is always right. Three ways are faster:

- If at most one update can meet each element, `where` picks it, and fuses like any pointwise op.
  If the elements are few, each can afford to look at every update, and to reduce its own.
- Integers give the same sum in any order, so a GPU adds them atomically.
- If many others may collide, a GPU sorts them. Each run of equal positions then takes a thread.
"""

from collections.abc import Callable

from refuse import ir, sizes as sz
from refuse.dtypes import I32, is_float
from refuse.graph import build, scatters, sorting, views
from refuse.graph.build import cast, equal, iota, reshape, unsqueeze, where
from refuse.graph.scatters import Footprint
from refuse.graph.views import number_of
from refuse.index import dense_strides, unflatten
from refuse.ir import New, Node, pointwise
from refuse.kernel import Target
from refuse.ops import OPS, identity

FEW_STEPS = 32  # that a thread takes sooner than a sort is launched
# Comparisons that take as long as a sort, in all and for each index, and as long as an atomic.
CHEAP, PER_SORTED, PER_ATOMIC = 1 << 25, 256, 32
SPREAD = 1 << 16  # elements, over which atomics seldom wait for each other
PIECE, LONGEST_RUN = 128, 512  # updates in a row: of a run that is cut, and of one that is not


def legalize_scatters(graph: ir.Graph, target: Target) -> ir.Graph:
    if not any(isinstance(node, ir.Scatter) for node in graph.nodes):
        return graph
    writes = {x for output in graph.outputs for x in scatters.into_argument(output)}

    def rule(old: Node, new: New) -> Node:
        node = ir.rebuilt(old, new)
        if not isinstance(node, ir.Scatter):
            return node
        if node.updates.size == 0:
            return node.target
        found = scatters.footprint(node)
        is_crowded = _is_crowded(node, found, target)
        may_select = not found.colliding or (is_crowded and _has_few_elements(node, found, target))
        if old not in writes and may_select and (selection := _as_selection(node, found)):
            return selection
        if is_atomic(node, found, target):
            return node if old in writes else _spread_out(node)
        return _sorted(node, found) if is_crowded else node

    return ir.rewrite(graph, rule)


def _as_selection(node: ir.Scatter, found: Footprint) -> Node | None:
    """If each axis of the updates collides, or is a whole one of the target's, as a batch is."""
    own = list(zip(unflatten(found.position, node.shape), node.shape, strict=True))
    places = {}
    for axis in set(found.indexed + found.carried) - set(found.colliding):
        var = found.variables[axis]
        same = (k for k, (i, n) in enumerate(own) if i == var.index and sz.same(n, var.extent))
        if (place := next(same, None)) is None:
            return None
        places[axis] = place

    def spread(x: Node) -> Node:
        sizes = {place: x.shape[axis] for axis, place in places.items()}
        ordered = views.move_to_end(x, tuple(sorted(places, key=places.__getitem__)))
        steps = (build.count(x, found.colliding),) if found.colliding else ()
        return reshape(ordered, (*steps, *(sizes.get(axis, 1) for axis in range(node.ndim))))

    is_hit = equal(*_offsets(node, found, places, spread))
    updates = spread(node.updates)
    if found.colliding:
        terms = where(is_hit, build.widen(updates), identity(node.op, node.dtype))
        return build.narrow(reshape(build.reduce(node.op, terms, (0,)), node.shape), node.dtype)
    value = updates if node.op == "assign" else pointwise(node.op, node.target, updates)
    return where(build.expand(is_hit, node.shape), value, node.target)


def _offsets(
    node: ir.Scatter,
    found: Footprint,
    places: dict[int, int],
    spread: Callable[[Node], Node],
) -> tuple[Node, Node]:
    """Of each update and of each element: its position, less what the shared axes add."""
    dtype, strides = sorting.counting_type(node.size), dense_strides(node.shape)
    wanted = spread(_at_start(node.positions, found.carried))
    own = ir.constant(0, dtype)
    for axis, n in enumerate(node.shape):
        along = iota((n, *[1] * (node.ndim - axis - 1)), 0)
        along = along if sz.same(strides[axis], 1) else along * strides[axis]
        if axis not in places.values():
            own = own + cast(along, dtype)
        elif any(places.get(k) == axis for k in found.indexed):
            wanted = wanted - along
    valid = spread(_at_start(scatters.are_in_range(node.positions), found.carried))
    return where(valid, cast(wanted, dtype), -1), own


def _at_start(x: Node, axes: tuple[int, ...]) -> Node:
    return views.sliced(x, views.ranges_of(x.shape, axes, slice(1)))


def _has_few_elements(node: ir.Scatter, found: Footprint, target: Target) -> bool:
    """And whether they start from the op's identity, as counts and gradients do."""
    is_blank = node.op != "assign" and number_of(node.target) == identity(node.op, node.dtype)
    steps, size = map(sz.estimate, (build.count(node.updates, found.colliding), node.size))
    sorted_ = PER_SORTED * sz.estimate(build.count(node.updates, found.indexed))
    added = PER_ATOMIC * sz.estimate(node.updates.size)
    budget = added if is_atomic(node, found, target) else sorted_
    return is_blank and steps * size <= max(CHEAP, budget)


def is_atomic(node: ir.Scatter, found: Footprint, target: Target) -> bool:
    is_count = node.op == "add" and node.dtype.kind in "iu" and node.dtype.itemsize >= 4
    return target.has.atomics and is_count and not node.runs and _is_crowded(node, found, target)


def _spread_out(node: ir.Scatter) -> Node:
    """Neighbouring updates go to different copies of a small target, which are then summed."""
    copies = min(SPREAD, sz.estimate(node.updates.size)) // sz.estimate(node.size)
    if copies < 2:
        return node
    shape, numbers = (copies, node.size), scatters.flat_positions(node.updates.shape)
    places = where(scatters.are_in_range(node.positions), node.positions, node.size)
    indices = [pointwise("remainder", numbers, copies), places]
    positions = views.gather(scatters.flat_positions(shape), indices)
    counts = ir.Scatter("add", build.full(shape, 0, node.dtype), positions, node.updates)
    return node.target + reshape(build.reduce("add", counts, (0,)), node.shape)


def _is_crowded(node: ir.Scatter, found: Footprint, target: Target) -> bool:
    is_associative = node.op == "assign" or OPS[node.op].identity is not None
    if target.has.serial or not is_associative or not found.colliding:
        return False
    steps = build.count(node.updates, found.colliding)
    is_parallel = sz.estimate(node.updates.size) >= sz.estimate(steps) * target.wave // 8
    return not is_parallel and steps > FEW_STEPS


def _sorted(node: ir.Scatter, found: Footprint) -> Node:
    count = build.count(node.updates, found.indexed)
    widths = tuple(node.updates.shape[axis] for axis in found.carried)

    def as_rows(x: Node) -> Node:
        return reshape(views.move_to_end(x, found.indexed + found.carried), (count, *widths))

    carried = {found.variables[axis] for axis in found.carried}
    unit = 0  # by a multiple of which any two rows' positions differ
    for atom, k in found.position.terms:
        if atom not in carried:
            unit = sz.gcd(unit, k) if unit else abs(k)
    unit = unit if unit and sz.is_multiple(node.size, unit) else 1
    first, nowhere = build.flatten(_at_start(node.positions, found.carried)), node.size // unit
    valid = build.flatten(_at_start(scatters.are_in_range(node.positions), found.carried))
    keys = where(valid, pointwise("floor_divide", first, unit), nowhere)
    keys = ir.Copy(cast(keys, sorting.counting_type(nowhere)))
    order = sorting.argsort(keys, nowhere + 1)
    rows = (views.take(as_rows(x), order, 0) for x in (node.positions, node.updates))
    return _by_runs(node.op, node.target, ir.Copy(views.take(keys, order, 0)), *rows)


def _by_runs(op: str, target: Node, keys: Node, positions: Node, updates: Node) -> Node:
    """A long run is cut into pieces. The later ones are combined apart, and then scattered too."""
    (count, *widths), fill = updates.shape, -1

    def applied(target: Node, positions: Node, lengths: Node) -> Node:
        runs = build.expand(reshape(lengths, (count, *[1] * len(widths))), updates.shape)
        return ir.Scatter(op, target, positions, updates, runs)

    def differs(shift: int) -> Node:
        padded = views.pad_axis(keys, 0, 1, 1, fill)
        return pointwise("not_equal", keys, views.sliced(padded, [sz.span(1 + shift, count)]))

    if op == "assign":  # only the last one counts
        return applied(target, positions, cast(differs(1), I32))
    is_short = count <= LONGEST_RUN
    pieces = unsqueeze(keys, 0) if is_short else sorting.in_chunks(keys, PIECE, fill)
    alike = cast(equal(unsqueeze(pieces, 2), unsqueeze(pieces, 1)), I32)
    lengths = views.slice_axis(build.flatten(build.reduce("add", alike, (2,))), 0, slice(count))
    is_first = differs(-1)
    if is_short:
        return applied(target, positions, where(is_first, lengths, 0))

    number, shape = ir.Iota(count), (pieces.shape[0], *widths)
    goes_on = equal(pointwise("remainder", number, PIECE), 0) & pointwise("invert", is_first)
    nothing = -0.0 if op == "add" and is_float(target.dtype) else identity(op, target.dtype)
    own = views.repeat(scatters.flat_positions(shape), PIECE, 0)
    rests = applied(
        build.full(shape, nothing, target.dtype),
        views.slice_axis(own, 0, slice(count)),
        where(goes_on, lengths, 0),
    )
    started = applied(target, positions, where(is_first, lengths, 0))
    keys, positions = (views.slice_axis(x, 0, slice(None, None, PIECE)) for x in (keys, positions))
    return _by_runs(op, started, keys, positions, rests)
