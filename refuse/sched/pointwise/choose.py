"""Choosing a pointwise layout: a flat run of vectors, rows of them, patches or tiles."""

from dataclasses import replace

from refuse import index as ix, sizes as sz
from refuse.fusion.placement import IterationSpace
from refuse.index import ZERO, Div, Var, ceil_div, ceil_power, floor_power
from refuse.kernel import Target
from refuse.kernel.builder import lane_variable
from refuse.kernel.target import LINE
from refuse.sched.buckets import guard_alignment
from refuse.sched.common import choose, memory
from refuse.sched.common.accesses import AccessPattern, in_memory_order
from refuse.sched.common.choose import Vectors, cheapest_vectors, least_cost, widest
from refuse.sched.common.layout import Layout, enough_splits
from refuse.sched.common.memory import Access, Form
from refuse.sched.decisions import Chooser
from refuse.sched.pointwise.build import Part, PointwiseConfig, Rows
from refuse.sched.pointwise.patches import Patches
from refuse.sched.pointwise.reuse import ACCESS, choose_patches
from refuse.sched.pointwise.transpose import Tiles
from refuse.sched.view import SegmentView

CPU_CHUNK = 1024  # vectors per block on a CPU: long enough to hide a block's index arithmetic
CPU_SIDE = 64
SIDES = {1: 128, 2: 64, 4: 64, 8: 32}  # by item size: a tile's side is one or two cache lines
MOST_STEPS = 8  # vectors of a tile per thread: with more, they are not all in flight at once
LEAST_ELEMENTS = 4  # of a busy thread, whose arithmetic then overlaps
LONG, MANY_LOADS = 300, 48  # instructions and words of large arrays of an element
MOST_CODE = 1200  # instructions of a thread, beyond which unrolling only costs compile time
SHORTEST = 16  # below this most of a tile would be idle, and the cache copes


def choose_pointwise(view: SegmentView, chooser: Chooser) -> PointwiseConfig:
    target = view.target
    if target.has.serial:
        options, reason = [], "a core runs a block alone"
    else:
        options = ix.powers(target.warp, target.max_block)
        reason = "several such blocks share an SM"
    limit = f"a block has a power of two of threads, from one warp to {target.max_block:,}"
    threads = chooser.decide("threads", target.threads, reason, options, limit if options else "")
    decisions = chooser.take()

    # Parts that sweep the same columns run in the same threads, and so share their loads.
    groups: dict[object, tuple[Part, ...]] = {}
    for number, space in enumerate(view.spaces):
        part = _choose_part(view, chooser, space, threads)
        sweeps = isinstance(part, Rows) and part.layout.max_groups == 1
        key = (part.space.col, part.grid) if sweeps else number
        groups[key] = (*groups.get(key, ()), part)
    registers = max(_registers(view, part) for group in groups.values() for part in group)
    min_blocks = choose.decide_occupancy(chooser, target, threads, registers)
    decisions += chooser.take()
    return PointwiseConfig(threads, min_blocks, tuple(groups.values()), decisions=decisions)


def _registers(view: SegmentView, part: Part) -> int:
    if isinstance(part, Patches):
        return part.registers
    return 128 if isinstance(part, Rows) and _is_long(view, part.space, part.pattern) else 64


def _is_long(view: SegmentView, space: IterationSpace, pattern: AccessPattern) -> bool:
    """Whether one element keeps so many values alive that a thread should take few."""
    words = sum(max(1, access.buffer.dtype.itemsize // 4) for access in pattern.major)
    return words > MANY_LOADS or view.instructions_in(space) > LONG


def _choose_part(view: SegmentView, chooser: Chooser, space: IterationSpace, threads: int) -> Part:
    target, size = view.target, space.col.extent
    pattern = AccessPattern.of(view, space)
    ordered = in_memory_order(space, pattern.main, space.col)
    if ordered is not space:
        space, pattern = ordered, AccessPattern.of(view, ordered)
    if not target.has.serial:
        guard_alignment(list(pattern.bytes), widest(pattern, target))
    if tiles := _choose_tiles(view, chooser, space, pattern, threads):
        return tiles

    vectors = cheapest_vectors(pattern, target, space.col)
    run, swept = _shortest_run(space.col, pattern), _swept_width(view, space.col, pattern)
    width, reason, cost = _best_width(view, space, pattern, vectors, run)
    if swept:
        width, reason = swept
    elif patches := choose_patches(view, chooser, space, pattern, cost, threads):
        return patches
    limit = "a row is all elements, or ends where an address first jumps"
    chosen = chooser.decide("row width", width, reason, [size, run or size], limit)
    width, sweep = chosen, bool(swept) and sz.same(chosen, width)
    if not sz.same(width, size):
        space, pattern, vectors = _cut(view, space, width)
    if not target.has.serial and view.instructions_in(space) > LONG and vectors.lanes > 1:
        reason = "one element has work enough, and more would take too many registers"
        vectors = vectors._replace(lanes=1, head=None, reason=reason)
    _, lanes, head, _ = choose.decide_vectors(chooser, pattern, target, space.col, vectors)
    layout = Layout(space.row, space.col, lanes, head=head, max_groups=1 if sweep else None)

    if target.has.serial:
        layout = replace(layout, splits=enough_splits(layout.vectors, CPU_CHUNK))
        return Rows(space, pattern, layout, decisions=chooser.take())
    unroll, reason = _unroll(view, space, pattern, layout)
    if not sz.varies(layout.vectors):
        each = ceil_div(layout.vectors, _threads_per_row(target, layout, unroll, threads))
        if 0 < each < unroll:
            unroll, reason = each, "a row has no more for each of its threads"
    unroll = chooser.decide("unroll", 1 if sweep else unroll, reason, ix.powers(1, 16))
    per_row = threads if sweep else _threads_per_row(target, layout, unroll, threads)
    splits = enough_splits(layout.vectors, per_row * unroll)
    layout = replace(layout, fast=per_row, thread_rows=threads // per_row)
    layout = replace(layout, splits=splits, unroll=unroll)
    return Rows(space, pattern, layout, decisions=chooser.take())


def _unroll(
    view: SegmentView, space: IterationSpace, pattern: AccessPattern, layout: Layout
) -> tuple[int, str]:
    if _is_long(view, space, pattern):
        return 1, "more would take too many registers"
    target, wanted = view.target, view.target.bytes_in_flight
    size = layout.row.extent * layout.col.extent
    each = layout.lanes * pattern.fresh_bytes(layout.col, size)
    code = layout.lanes * (view.instructions_in(space) + len(pattern.loads))
    streamed = [access.buffer for access in pattern.streamed(layout.col)]
    is_busy = choose.is_busy(view, space, pattern)
    if is_busy and len(set(streamed)) == len(streamed):
        wanted *= 2  # a thread that computes for so long has loads in flight less often
    unroll = floor_power(min(ceil_div(wanted, each or wanted), 2 * target.loads_in_flight))
    unroll = max(unroll, LEAST_ELEMENTS // layout.lanes) if is_busy else unroll
    unroll = min(unroll, floor_power(MOST_CODE // max(1, code)))
    most = min(floor_power(sz.most(size) // layout.lanes // target.wave), sz.most(layout.vectors))
    if most < unroll:
        return most, "with more, there would be too few threads to fill the GPU"
    if not each:
        return unroll, "there is no large load to issue early"
    return unroll, f"{wanted} B of loads hide latency, and one vector of each array is {each} B"


def _best_width(
    view: SegmentView, space: IterationSpace, pattern: AccessPattern, flat: Vectors, run: int | None
) -> tuple[int, str, float]:
    """Where to break the elements into rows, why, and what the accesses then cost."""
    if run and flat.cost > least_cost(pattern, widest(pattern, view.target)):
        vectors = _cut(view, space, run)[2]
        each = vectors.cost + view.instructions_in(space) / ACCESS
        cost = vectors.cost + _idle_share(view.target, run, vectors) * each
        if cost < flat.cost and (not sz.varies(run) or run >= view.target.short_row):
            reason = f"an element takes {cost:.1f} instructions by rows, and {flat.cost:.1f} flat"
            return run, reason, cost
    return space.col.extent, "one flat run needs the least index arithmetic", flat.cost


def _idle_share(target: Target, width: int, vectors: Vectors) -> float:
    """How many lanes idle for each that works, if rows are shared out between whole warps."""
    if sz.varies(width) or target.has.serial:
        return 0
    count = ceil_div(width, vectors.lanes)
    threads = min(ceil_power(count), target.warp)
    peeled = 0 if vectors.head is None else 1
    lanes = ceil_div(count, threads) * vectors.lanes + peeled
    return lanes * threads / width - 1


def _threads_per_row(target: Target, layout: Layout, unroll: int, threads: int) -> int:
    """The most threads per row that leave at most an eighth of them idle, but a warp if need be."""
    slots, warp = ceil_div(layout.vectors, unroll), target.warp
    if sz.varies(slots):
        return threads if layout.row.index == ZERO or slots >= 4 * threads else warp
    count = min(threads, ceil_power(slots))
    while count > warp and ceil_div(slots, count) * count > slots * 9 // 8:
        count //= 2
    return count


def _cut(
    view: SegmentView, flat: IterationSpace, width: int
) -> tuple[IterationSpace, AccessPattern, Vectors]:
    row, col = Var("row", flat.col.extent // width), Var("col", width)
    space = flat.substitute({flat.col: row.index * width + col.index}, row, col)
    pattern = AccessPattern.of(view, space)
    return space, pattern, cheapest_vectors(pattern, view.target, col)


def _shortest_run(flat: Var, pattern: AccessPattern) -> int | None:
    """The distance at which some address or bound first jumps."""
    indices = (i for access in pattern.bytes for i in (access.address, *access.mask))
    atoms = (atom for i in indices for atom, _ in i.terms if isinstance(atom, Div))
    runs = (atom.divisor for atom in atoms if atom.numerator == flat.index)
    return min((x for x in runs if sz.is_multiple(flat.extent, x)), key=sz.rank, default=None)


def _swept_width(view: SegmentView, flat: Var, pattern: AccessPattern) -> tuple[int, str] | None:
    """If a broadcast operand would leave the cache between rows, a thread should sweep them all."""
    target = view.target
    for access in pattern.loads:
        digits = ix.digits(access.address, flat)
        if digits and len(digits) > 1 and sz.same(digits[0].stride, 0):
            width, rows = digits[0].place, sz.estimate(digits[0].extent)
            moved, rereads = sz.estimate(pattern.traffic), pattern.bytes[access] * (rows - 1)
            between = moved // rows
            evicted = 4 * between > target.cache_bytes and 16 * rereads > moved
            if evicted and width >= 4 * target.wave:
                return width, (
                    f"{between:,} B pass between two uses of {access.buffer.name}, so a flat run "
                    f"would read {rereads:,} B more; a thread keeps its columns for all {rows} rows"
                )
    return None


def _choose_tiles(
    view: SegmentView, chooser: Chooser, space: IterationSpace, pattern: AccessPattern, threads: int
) -> Tiles | None:
    """Tiles, if a large array runs along another axis than the fastest."""
    target, flat = view.target, space.col
    strays = [access for access in pattern.major if _strays(access, flat)]
    fast = (d for a in strays for d in ix.digits(a.address, flat) or () if sz.same(d.stride, 1))
    large = (d for d in fast if d.place >= SHORTEST and d.extent >= SHORTEST)
    digit = next(large, None) if target.shared_bytes or target.has.serial else None
    if digit is None:
        return None
    z = Var("z", flat.extent // (digit.place * digit.extent))
    y, x = Var("y", digit.extent), Var("x", digit.place)
    position = ix.flatten((z.index, y.index, x.index), (z.extent, y.extent, x.extent))
    space = space.substitute({flat: position}, y, x)
    pattern = AccessPattern.of(view, space)
    major = [access for access in pattern.major if not access.has_lookup]
    crossing = [a for a in major if a.address.has_stride(y, 1) and a.address.uses(x)]
    if not crossing:
        return None
    size = max(access.buffer.dtype.itemsize for access in crossing)
    side = SIDES[size]
    if target.has.serial:
        reason = "the cache then keeps the lines that are read across"
        side = chooser.decide("tile", CPU_SIDE, reason, ix.powers(16, 256))
        lanes = widest(pattern, target)
        return Tiles(space, pattern, (z, y, x), [], side, lanes, decisions=chooser.take())
    crossing = crossing[: max(1, target.shared_bytes // 8 // (side * side * size))]

    def aligned(access: Access, lanes: int) -> bool:
        along, lane = y if access in crossing else x, lane_variable(lanes)
        address = access.address.substitute({along: along.index * lanes + lane.index})
        form = memory.classify(access.buffer, address, lane, target)
        return sz.is_multiple(along.extent, lanes) and form in (Form.VECTOR, Form.UNIFORM)

    lanes = widest(pattern, target)
    while lanes > 1 and not all(aligned(a, lanes) for a in major if a in crossing + pattern.stores):
        lanes //= 2
    narrowest = max(32, LINE // size)
    if side * side > threads * lanes * MOST_STEPS:
        side = narrowest
    names = ", ".join(access.buffer.name for access in crossing)
    reason = f"it turns {names} round in shared memory, and {side * size} B are whole cache lines"
    side = chooser.decide("tile", side, reason, ix.powers(narrowest, 128))
    lanes = min(lanes, side * side // threads)
    reason = "it is the widest vector that is aligned in both directions"
    lanes = chooser.decide("lanes", lanes, reason, ix.powers(1, lanes))
    return Tiles(space, pattern, (z, y, x), crossing, side, lanes, decisions=chooser.take())


def _strays(access: Access, flat: Var) -> bool:
    """Whether neighbouring elements are far apart in this array."""
    first, second = (access.address.at({flat: k}, sz.estimate) for k in (0, 1))
    return abs(second - first) > 1
