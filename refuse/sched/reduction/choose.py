"""Choosing where a row lives while it is reduced.

The rungs, from short rows to long: the registers of part of a warp, a warp or a block; the shared
memory of a block or a cluster; and global memory, from which it is streamed in each pass, by one
block, by a cluster, or split over the grid and several launches.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from refuse.fusion.buffers import LINE
from refuse.fusion.placement import Frame
from refuse.index import ZERO, ceil_div, ceil_power, floor_power, powers
from refuse.phrases import counted
from refuse.sched.common.accesses import Streams
from refuse.sched.common.layout import Layout
from refuse.sched.common.memory import Access
from refuse.sched.reduction.direction import orient
from refuse.sched.reduction.passes import Pass, sort_into_passes
from refuse.sched.view import STAND_IN, Context

PORTABLE_CLUSTER = 8  # larger clusters leave more SMs of a GPU's partitions unused
SLACK = 2048  # bytes of an SM's shared memory per block that go to the driver and the exchanges
BLOCKS_PER_SM = 8  # enough blocks for the fast SMs to make up for the slow ones
LARGEST_BLOCK = 1024


@dataclass
class Rung:
    layout: Layout
    passes: list[Pass]
    home: str  # "registers", "shared" or "global"
    kept: list[Access] = field(default_factory=list)  # the loads that stay there between passes
    packed: list[Access] = field(default_factory=list)  # see PackedRows
    registers: int = 64  # per thread


def choose(context: Context, frame: Frame, passes: list[Pass], streams: Streams) -> Rung:
    columns = any(work.columns for work in passes)
    layout, packed = orient(context, frame, streams, columns)
    if context.target.is_gpu:
        rung = _on_gpu(context, frame, Rung(layout, passes, "registers", [], packed), streams)
    else:
        rung = _on_cpu(context, frame, layout, passes)
    return replace(rung, layout=rung.layout.fitted(frame.row, frame.col))


def _on_gpu(context: Context, frame: Frame, rung: Rung, streams: Streams) -> Rung:
    target, layout = context.target, rung.layout
    rung.kept = kept = streams.streamed(frame.col)
    columns = any(work.columns for work in rung.passes)
    # Each element in registers is an f32; wide values, many operands or column sums take more.
    crowded = columns or len(kept) > 2 or any(a.buffer.dtype.itemsize > 4 for a in kept)
    steps = max(1, target.register_elements // (2 if crowded else 1) // layout.lanes)
    steps = steps if rung.packed else min(steps, 4 * target.loads_in_flight)
    if columns:
        context.decide("row home", "registers", "column sums stay in registers, beside the row")
        return _with_columns(context, rung, steps)

    running = sort_into_passes(context, frame, run=True)
    plain, trips = _count(rung.passes), _count(running)
    row_bytes = layout.col.extent * layout.block_rows * sum(a.buffer.dtype.itemsize for a in kept)
    capacity = target.max_threads // layout.beside * steps
    room = target.on_chip_bytes
    fits = {
        "registers": layout.vectors <= 2 * capacity or bool(rung.packed),
        "shared": 0 < row_bytes <= room and not rung.packed,
        "global": not rung.packed,
    }
    if rung.packed or layout.vectors <= (capacity if plain > 1 else min(capacity, 8 * steps)):
        home = "registers"
        reason = f"{layout.vectors:,} vectors are within the {capacity:,} that a block holds"
    elif trips == 1:
        home, reason = "global", "the row is needed only once"
    elif fits["shared"]:
        home = "shared"
        reason = f"{row_bytes:,} B are too many for registers, and within {room:,} B"
    else:
        home, reason = "global", f"{row_bytes:,} B do not fit on chip, and are read {trips} times"
    limit = (
        f"a row has {layout.vectors:,} vectors in {row_bytes:,} B; a block's registers hold "
        f"{2 * capacity:,} vectors at most, and shared memory {room:,} B"
    )
    home = context.decide("row home", home, reason, filter(fits.get, fits), limit)
    if home == "registers":
        weights = sum(a.address.uses(frame.col) for a in streams.loads) - len(kept)
        return replace(rung, layout=_in_registers(context, rung, steps, weights))
    if plain > trips:
        reason = f"running statistics spare {plain - trips}"
        if context.decide("passes", trips, reason, [plain]) == trips:
            rung.passes = running
    if home == "shared":
        return _in_shared(context, rung, row_bytes)
    return Rung(_streamed(context, layout, _count(rung.passes)), rung.passes, home)


def _count(passes: list[Pass]) -> int:
    return sum(map(bool, passes))


def with_team(layout: Layout, team: int, block: int) -> Layout:
    """Give a row `team` threads, and fill a block of at least `block` threads with more rows.

    In a slab, the team grows to cover whole pieces, so that a thread stays with its channels.
    """
    beside = max(layout.beside, block // team)
    if layout.beside == 1 and not layout.across:
        return replace(layout, inner=team, beside=beside)
    inner = min(team, floor_power(layout.inner))
    outer = team // inner
    if 2 * inner > layout.inner and layout.inner * beside * outer % 32 == 0:
        inner = layout.inner if layout.inner * beside * outer <= LARGEST_BLOCK else inner
    return replace(layout, inner=inner, outer=outer, beside=beside)


def teams(layout: Layout) -> int:
    """How many teams the rows keep busy."""
    return ceil_div(layout.row.extent, layout.lanes if layout.across else 1)


def _too_few(layout: Layout) -> str:
    return f"{counted(layout.row.extent, 'row')} would not fill the GPU otherwise"


def _decide_threads(context: Context, threads: int, reason: str, least: int = 1) -> int:
    options = powers(max(least, context.target.warp), LARGEST_BLOCK)
    limit = f"a block has a power of two of threads, here from {options[0]} to {options[-1]}"
    return context.decide("threads", max(threads, options[0]), reason, options, limit)


def _in_registers(context: Context, rung: Rung, steps: int, weights: int) -> Layout:
    """A thread can hold `steps` vectors, but half as many suit it beside several `weights`."""
    target, layout = context.target, rung.layout
    vectors = layout.vectors
    team = least = ceil_power(ceil_div(vectors, steps))
    stays_busy = vectors > team and 8 * (-vectors % (2 * team)) <= vectors  # if twice as large
    stays_small = 2 * team * layout.beside <= target.threads
    if weights > 1 and not rung.packed and stays_busy and stays_small:
        team *= 2
    reason = f"each thread holds up to {counted(ceil_div(vectors, team), 'vector')}"
    if layout.beside == 1 and not layout.across and not rung.packed:
        team = max(team, min(floor_power(vectors), LINE // target.vector_bytes))
    most = min(max(1, target.threads // layout.beside), ceil_power(vectors))
    while team < most and 2 * teams(layout) * team < target.wave:
        team, reason = 2 * team, _too_few(layout)
    options = powers(least // 2, min(ceil_power(vectors), LARGEST_BLOCK // layout.beside))
    limit = f"a team is a power of two, and shares {vectors:,} vectors, {2 * steps} at most each"
    team = context.decide("team", team, reason, options, limit)

    # Small blocks wait least at a barrier, but a GPU starts only about one block per nanosecond.
    share = ceil_div(vectors, team)
    block = max(target.threads * 2 // ceil_power(share), target.threads // 2)
    if rung.packed:  # sixteen rows of any width end on a whole vector
        block = max(block, target.threads, 16 * team)
    block = max(min(block, target.max_threads), team * layout.beside)
    reason = f"a block then moves {block * share:,} vectors"
    layout = with_team(layout, team, _decide_threads(context, block, reason, team * layout.beside))
    return replace(layout, steps=ceil_div(vectors, layout.team))


def _in_shared(context: Context, rung: Rung, row_bytes: int) -> Rung:
    target, layout = context.target, rung.layout
    threads = _decide_threads(context, target.threads, "several such blocks share an SM")
    layout = with_team(layout, threads // layout.beside, 1)
    share = min(target.row_shared_bytes, target.on_chip_bytes // target.max_cluster)
    cluster = min(ceil_power(ceil_div(row_bytes, share)), target.max_cluster)
    reason = f"each block then keeps {ceil_div(row_bytes, cluster):,} B"
    while cluster < target.max_cluster and layout.groups * cluster < target.processors:
        if layout.vectors < 8 * layout.team * cluster:
            break
        cluster, reason = 2 * cluster, _too_few(layout)
    most = target.shared_bytes * 7 // 8
    options = powers(ceil_div(row_bytes, most), target.max_cluster)
    limit = f"up to {target.max_cluster} blocks share {row_bytes:,} B, and each keeps {most:,} B"
    cluster = context.decide("cluster", cluster, reason, options, limit)

    slots = ceil_div(layout.vectors, layout.team * cluster)
    most_steps = target.loads_in_flight * (1 if layout.lanes > 1 else 2)
    spare = max(slots // 16, slots > 8)  # slots that may stay empty, to make the rounds even
    steps = max(n for n in range(1, most_steps + 1) if -slots % n <= spare)
    resident = max(1, target.shared_bytes // (ceil_div(row_bytes, cluster) + SLACK))
    registers = 64 if resident * layout.block > 768 else 80
    layout = replace(layout, cluster=cluster, steps=steps)
    return replace(rung, layout=layout, home="shared", registers=registers)


def _streamed(context: Context, layout: Layout, trips: int) -> Layout:
    target, vectors = context.target, layout.vectors
    steps = min(target.loads_in_flight * (1 if layout.lanes > 1 else 2), vectors)
    reason = "that many loads in flight cover the latency of memory"
    steps = context.decide("steps", steps, reason, powers(1, min(16, vectors)))
    threads = _decide_threads(context, target.threads, "several such blocks share an SM")
    if layout.across:  # few long runs of memory beat many short ones
        wide = max(layout.beside, min(ceil_power(teams(layout)), target.warp))
        beside = context.decide("abreast", wide, "a warp reads one run", powers(1, threads))
        layout = replace(layout, beside=beside)
    most = max(1, threads // layout.beside)
    team = min(most, floor_power(vectors // steps // 2))
    if layout.across:
        team = min(team, ceil_power(ceil_div(2 * target.wave, teams(layout))))
    while team < min(most, vectors // steps) and 2 * teams(layout) * team < target.wave:
        team *= 2
    reason = f"they share out {counted(layout.row.extent, 'row')} of {vectors:,} vectors"
    limit = f"a team is a power of two, and here a block has room for {most}"
    team = context.decide("team", team, reason, powers(1, most), limit)
    return _spread(context, replace(with_team(layout, team, threads), steps=steps), trips)


def _spread(context: Context, layout: Layout, trips: int) -> Layout:
    """Share a streamed row between blocks, if the rows alone are too few: a cluster, or splits."""
    target, rounds, groups = context.target, layout.rounds, layout.groups
    if rounds < 4:
        return layout
    reason = "so the faster SMs make up for the slower"
    wanted = context.decide("blocks per SM", BLOCKS_PER_SM, reason, powers(1, 32))
    parts = max(1, min(wanted * target.processors // groups, rounds // 2))
    largest = min(floor_power(rounds), target.max_cluster)
    cluster = min(floor_power(parts), largest, PORTABLE_CLUSTER if trips == 1 else largest)
    # A second launch costs a few microseconds, and for a norm it is a second kernel.
    fills = groups * cluster >= target.processors * (4 if trips == 1 else 0.9)
    terms = rounds * layout.steps
    alone = fills or parts == cluster or rounds <= 8 * cluster
    alone = alone and terms <= cluster * target.serial_terms
    blocks, each = counted(groups * cluster, "block"), counted(ceil_div(rounds, cluster), "round")
    reason = f"unsplit, the {target.processors} SMs get {blocks} of {each}"
    if not context.decide("split", not alone, reason, [True, False]):
        reason = f"it makes {blocks}"
        limit = f"a cluster is a power of two, and here {largest} blocks at most"
        cluster = context.decide("cluster", cluster, reason, powers(1, largest), limit)
        return replace(layout, cluster=cluster)
    parts = max(2, parts, ceil_div(terms, target.serial_terms))
    if trips > 1:  # every block of the next pass merges all the parts again
        parts = min(parts, max(2, floor_power(math.isqrt(layout.vectors)) // 2))
    return replace(layout, splits=ceil_div(rounds, ceil_div(rounds, parts)))


def _with_columns(context: Context, rung: Rung, steps: int) -> Rung:
    """A few blocks take turns through the rows, each keeping its own column sums."""
    target, layout = context.target, rung.layout
    vectors = layout.vectors
    team = ceil_power(ceil_div(vectors, steps))
    cluster = min(ceil_div(team, target.max_threads), PORTABLE_CLUSTER, target.max_cluster)
    team = max(min(team // cluster, target.max_threads), min(floor_power(vectors), target.warp))
    reason = f"each thread holds up to {steps} vectors"
    team = context.decide("team", team, reason, powers(team // 2, min(2 * team, LARGEST_BLOCK)))
    layout = with_team(layout, team, target.threads)
    layout = replace(layout, cluster=cluster, steps=ceil_div(vectors, team * cluster))
    options = [n for n in range(1, 9) if n * layout.block <= LARGEST_BLOCK]
    reason = "more would leave a thread too few registers"
    resident = context.decide("blocks per SM", max(1, 512 // layout.block), reason, options)
    layout = _taking_turns(layout, resident * target.processors // cluster)
    return replace(rung, layout=layout, registers=min(255, 8192 // (resident * layout.block) * 8))


def _taking_turns(layout: Layout, groups: int) -> Layout:
    """A thread's rows must all be peeled alike, so that its columns stay the same."""
    period = 1 if layout.head is None else max(1, layout.lanes // layout.beside)
    groups = max(period, groups // period * period)
    few = layout.groups <= groups and layout.row.name != STAND_IN
    return layout if few else replace(layout, max_groups=groups)


def _on_cpu(context: Context, frame: Frame, layout: Layout, passes: list[Pass]) -> Rung:
    target = context.target
    context.decide("row home", "global", "the cache keeps a row between passes")
    if any(work.columns for work in passes):
        groups = max(2 * target.processors, ceil_div(frame.row.extent, target.serial_terms))
        return Rung(_taking_turns(layout, groups), passes, "global")
    splits = ceil_div(layout.vectors, target.serial_terms)
    if not context.decide("split", splits > 1, f"a row has {layout.vectors:,} vectors"):
        return Rung(layout, passes, "global")
    ragged = frame.col.extent % layout.lanes or layout.col.name == STAND_IN  # now, or next call
    if ragged and not layout.across:  # lanes share Welford's one count
        layout = replace(layout, head=ZERO)
    return Rung(replace(layout, splits=splits), sort_into_passes(context, frame, True), "global")
