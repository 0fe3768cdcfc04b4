"""Choosing where a row lives while it is reduced.

The rungs, from short rows to long: the registers of part of a warp, a warp or a block; the shared
memory of a block or a cluster; and global memory, from which it is streamed in each pass, by one
block, by a cluster, or split over the grid and several launches.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from refuse import index as ix
from refuse.index import Var
from refuse.kernel import Target
from refuse.placement import Frame
from refuse.sched.context import Context
from refuse.sched.layout import Layout, ceil_div, ceil_power, floor_power
from refuse.sched.memory import Access
from refuse.sched.passes import Pass, sort_into_passes
from refuse.sched.streams import Streams, choose_vectors
from refuse.storage import step_of

Home = Literal["registers", "shared", "global"]

LINE = 128  # bytes: what a block reads of memory should come in runs of whole cache lines
PORTABLE_CLUSTER = 8  # larger clusters leave more SMs of a GPU's partitions unused
SLACK = 2048  # bytes of an SM's shared memory per block that go to the driver and the exchanges
BLOCKS_PER_SM = 16  # enough blocks for the fast SMs to make up for the slow ones


@dataclass
class Rung:
    layout: Layout
    passes: list[Pass]
    home: Home
    kept: list[Access]  # the loads that stay in that home between passes
    packed: list[Access]  # short unaligned rows, which cross to shared memory as one run per block
    resident: int = 0


def choose(context: Context, frame: Frame, passes: list[Pass], streams: Streams) -> Rung:
    target = context.target
    layout, packed = _direction(context, frame, passes, streams)
    kept = streams.streamed(frame.col)
    columns = any(work.columns for work in passes)
    if not target.is_gpu:
        return _on_cpu(context, frame, layout, passes, columns)

    row_bytes = frame.col.extent * layout.block_rows * sum(a.buffer.dtype.itemsize for a in kept)
    # Each element in registers is an f32; wide values, many operands or column sums take more.
    crowded = columns or len(kept) > 2 or any(a.buffer.dtype.itemsize > 4 for a in kept)
    steps = max(1, target.register_elements // (2 if crowded else 1) // layout.lanes)
    steps = steps if packed else min(steps, 4 * target.loads_in_flight)
    capacity = target.max_threads // layout.beside * steps
    if columns:
        context.decide("row home", "registers", "column sums stay in registers, beside the row")
        return _with_columns(context, layout, passes, kept, steps)

    running = sort_into_passes(context, frame, run=True)
    trips = sum(map(bool, running))
    home: Home
    if packed or (
        layout.vectors <= capacity and (sum(map(bool, passes)) > 1 or layout.vectors <= 8 * steps)
    ):
        home, reason = (
            "registers",
            f"{layout.vectors:,} vectors are within the {capacity:,} that a block holds",
        )
    elif trips == 1:
        home, reason = "global", "the row is needed only once"
    elif kept and row_bytes <= (room := target.max_cluster * _half_an_sm(target) * 15 // 16):
        home, reason = (
            "shared",
            f"{row_bytes:,} B are too many for registers, and within {room:,} B",
        )
    else:
        home, reason = (
            "global",
            f"{row_bytes:,} B do not fit on chip, so they are read {trips} times",
        )
    home = context.decide("row home", home, reason)
    if home == "registers":
        return Rung(_in_registers(context, layout, steps, bool(packed)), passes, home, kept, packed)
    if sum(map(bool, passes)) > trips:
        context.decide(
            "passes", trips, f"running statistics spare {sum(map(bool, passes)) - trips}"
        )
    if home == "shared":
        return _in_shared(context, layout, running, kept, row_bytes)
    return Rung(_streamed(context, layout, trips), running, home, [], [])


def _direction(
    context: Context, frame: Frame, passes: list[Pass], streams: Streams
) -> tuple[Layout, list[Access]]:
    """Point vectors and warps along memory. The layout's `beside` is the least that coalesces."""
    row, col, target, main = frame.row, frame.col, context.target, streams.largest
    along_row, along_col = (abs(step_of(main.address, var)) if main else 0 for var in (row, col))
    size = main.buffer.dtype.itemsize if main else 4
    columns = any(work.columns for work in passes)
    if along_row and not 0 < along_col <= along_row and not columns:
        context.decide(
            "direction",
            "across rows",
            f"neighbouring rows are {along_row * size} B apart, columns {along_col * size:,} B",
        )
        vectors = choose_vectors(context, streams, row, peel=False)
        lanes = context.decide("lanes", vectors.lanes, vectors.reason)
        beside = min(
            ceil_power(ceil_div(row.extent, lanes)), ceil_div(LINE, lanes * size), target.warp
        )
        return Layout(row, col, lanes, across=True, beside=beside), []

    vectors = choose_vectors(context, streams, col)
    ragged = vectors.head is not None or vectors.lanes * size < 8
    dense = [
        a
        for a in streams.major
        if a.address - a.address.const == row.index * col.extent + col.index and not a.mask
    ]
    if (
        ragged
        and main in dense
        and col.extent < target.short_row
        and target.is_gpu
        and not columns
        and len(dense) <= 4
    ):
        context.decide(
            "lanes",
            1,
            f"rows of {col.extent} are short and unaligned: they reach shared memory as one run of vectors",
        )
        return Layout(row, col), dense
    lanes = context.decide("lanes", vectors.lanes, vectors.reason)
    layout = Layout(row, col, lanes, head=vectors.head)
    digits = ix.digits(main.address, col) if main else None
    run = digits[-1].extent if digits else col.extent
    if (
        run < col.extent
        and along_row == run * along_col
        and run * size < LINE
        and target.is_gpu
        and not columns
    ):
        beside = min(ceil_power(ceil_div(LINE, run * size)), ceil_power(row.extent), target.warp)
        context.decide(
            "direction",
            "slabs",
            f"a row comes in pieces of {run * size} B, so {beside} rows are read side by side",
        )
        return replace(layout, beside=beside, inner=floor_power(run // lanes)), []
    return layout, []


def _with_team(layout: Layout, team: int, block: int) -> Layout:
    """Give a row `team` threads, and fill a block of at least `block` threads with more rows."""
    inner = min(team, layout.inner) if layout.across or layout.beside > 1 else team
    return replace(
        layout, inner=inner, outer=team // inner, beside=max(layout.beside, block // team)
    )


def _threads_per_row(layout: Layout) -> int:
    """What a launch has, in all, for each thread of a team."""
    return ceil_div(layout.row.extent, layout.lanes if layout.across else 1)


def _in_registers(context: Context, layout: Layout, steps: int, packed: bool) -> Layout:
    target, vectors = context.target, layout.vectors
    most = min(max(1, target.threads // layout.beside), ceil_power(vectors))
    team = ceil_power(ceil_div(vectors, steps))
    reason = f"each thread holds up to {steps} vectors"
    if layout.beside == 1 and not layout.across and not packed:
        team = max(team, min(floor_power(vectors), LINE // target.vector_bytes))
    while team < most and 2 * _threads_per_row(layout) * team < target.wave:
        team, reason = 2 * team, f"{layout.row.extent:,} rows are too few to fill the GPU otherwise"
    team = context.decide("team", team, reason)
    # Small blocks wait least at a barrier, but a GPU starts only about one block per nanosecond.
    share = ceil_div(vectors, team)
    block = min(
        max(target.threads * 2 // ceil_power(share), target.threads // 2), target.max_threads
    )
    block = context.decide(
        "threads",
        block if not packed else max(block, target.threads),
        f"a block then moves {block * share:,} vectors",
    )
    block = max(block, 16 * team) if packed and 16 * team <= target.max_threads else block
    return replace(_with_team(layout, team, block), steps=ceil_div(vectors, team))


def _half_an_sm(target: Target) -> int:
    """Two blocks must fit on an SM, so that one loads while the other reduces."""
    return target.shared_bytes // 2 - min(SLACK, target.shared_bytes // 16)


def _in_shared(
    context: Context, layout: Layout, passes: list[Pass], kept: list[Access], row_bytes: int
) -> Rung:
    target = context.target
    team = (
        context.decide("threads", target.threads, "several such blocks share an SM")
        // layout.beside
    )
    cluster = min(
        ceil_power(ceil_div(row_bytes, target.row_shared_bytes)),
        PORTABLE_CLUSTER,
        target.max_cluster,
    )
    if row_bytes > cluster * target.shared_bytes // 3 - SLACK * cluster:
        cluster = target.max_cluster
    reason = f"each block then keeps {ceil_div(row_bytes, cluster):,} B"
    while (
        cluster < target.max_cluster
        and layout.groups * cluster < target.processors
        and layout.vectors >= 8 * team * cluster
    ):
        cluster, reason = (
            2 * cluster,
            f"{layout.row.extent:,} rows are too few to fill the GPU otherwise",
        )
    cluster = context.decide("cluster", cluster, reason)
    slots = ceil_div(layout.vectors, team * cluster)
    steps = max(
        n
        for n in range(1, target.loads_in_flight + 1)
        if ceil_div(slots, n) * n <= slots * 17 // 16
    )
    layout = replace(_with_team(layout, team, 1), cluster=cluster, steps=steps)
    resident = min(
        target.shared_bytes // (ceil_div(row_bytes, cluster) + SLACK), 1024 // layout.block
    )
    return Rung(layout, passes, "shared", kept, [], resident)


def _streamed(context: Context, layout: Layout, trips: int) -> Layout:
    target, vectors = context.target, layout.vectors
    steps = target.loads_in_flight * (1 if layout.lanes > 1 else 2)
    steps = context.decide(
        "steps", min(steps, vectors), "that many loads in flight cover the latency of memory"
    )
    threads = context.decide("threads", target.threads, "several such blocks share an SM")
    if layout.across:  # few long runs of memory beat many short ones
        wide = min(ceil_power(_threads_per_row(layout)), target.warp)
        layout = replace(
            layout,
            beside=context.decide("abreast", max(layout.beside, wide), "a warp reads one run"),
        )
    most = max(1, threads // layout.beside)
    team = min(most, floor_power(vectors // steps // 2))
    if layout.across:
        team = min(team, ceil_power(ceil_div(2 * target.wave, _threads_per_row(layout))))
    while team < min(most, vectors // steps) and 2 * _threads_per_row(layout) * team < target.wave:
        team *= 2
    team = context.decide(
        "team", team, f"a row has {vectors:,} vectors, and there are {layout.row.extent:,} rows"
    )
    layout = replace(_with_team(layout, team, threads), steps=steps)

    rounds, groups = layout.rounds, layout.groups
    wanted = context.forced.get("blocks per SM", BLOCKS_PER_SM) * target.processors
    parts = max(1, min(wanted // groups, rounds // 2))
    cluster = min(
        floor_power(parts),
        PORTABLE_CLUSTER if trips == 1 else target.max_cluster,
        target.max_cluster,
    )
    # A second launch costs a few microseconds, and for a norm it is a second kernel.
    fills = groups * cluster >= target.processors * (4 if trips == 1 else 0.9)
    alone = (
        fills or parts == cluster or rounds <= 8 * cluster
    ) and rounds * steps <= cluster * target.serial_terms
    if context.decide(
        "split",
        not alone,
        f"{groups * cluster:,} blocks would take {ceil_div(rounds, cluster):,} rounds each on {target.processors} SMs",
    ):
        parts = max(parts, ceil_div(rounds * steps, target.serial_terms))
        if trips > 1:  # every block of the next pass merges all the parts again
            parts = min(parts, max(2, floor_power(int(vectors**0.5)) // 2))
        return replace(layout, splits=ceil_div(rounds, ceil_div(rounds, parts)))
    return replace(
        layout, cluster=context.decide("cluster", cluster, f"it makes {groups * cluster:,} blocks")
    )


def _with_columns(
    context: Context, layout: Layout, passes: list[Pass], kept: list[Access], steps: int
) -> Rung:
    """A few blocks take turns through the rows, each keeping its own column sums."""
    target, vectors = context.target, layout.vectors
    team = ceil_power(ceil_div(vectors, steps))
    cluster = min(ceil_div(team, target.max_threads), PORTABLE_CLUSTER, target.max_cluster)
    team = max(min(team // cluster, target.max_threads), min(floor_power(vectors), target.warp))
    team = context.decide("team", team, f"each thread holds up to {steps} vectors")
    layout = replace(
        _with_team(layout, team, target.threads),
        cluster=cluster,
        steps=ceil_div(vectors, team * cluster),
    )
    resident = context.decide(
        "blocks per SM", max(1, 512 // layout.block), "each thread may have 128 registers"
    )
    return Rung(
        _taking_turns(layout, resident * target.processors // cluster),
        passes,
        "registers",
        kept,
        [],
        resident,
    )


def _taking_turns(layout: Layout, groups: int) -> Layout:
    """A thread's rows must all be peeled alike, so that its columns stay the same."""
    period = 1 if layout.head is None else max(1, layout.lanes // layout.beside)
    groups = max(period, groups // period * period)
    return replace(layout, max_groups=groups) if groups < layout.groups else layout


def _on_cpu(
    context: Context, frame: Frame, layout: Layout, passes: list[Pass], columns: bool
) -> Rung:
    target = context.target
    context.decide("row home", "global", "the cache keeps a row between passes")
    if columns:
        groups = max(2 * target.processors, ceil_div(layout.groups, target.serial_terms))
        return Rung(_taking_turns(layout, groups), passes, "global", [], [])
    splits = ceil_div(layout.vectors, target.serial_terms)
    if context.decide("split", splits > 1, f"a row has {layout.vectors:,} vectors"):
        return Rung(
            replace(layout, splits=splits),
            sort_into_passes(context, frame, run=True),
            "global",
            [],
            [],
        )
    return Rung(layout, passes, "global", [], [])


def for_partials(target: Target, row: Var, parts: int) -> Layout:
    """The layout of a launch that only merges `parts` summaries per row, and finishes."""
    layout = Layout(row, Var("part", parts), across=True)
    if not target.is_gpu:
        return replace(layout, lanes=min(8, floor_power(row.extent)))
    if row.extent >= target.wave // 2 and row.extent % 4 == 0:
        layout = replace(layout, lanes=4)
    beside = min(8, ceil_power(row.extent))  # one sector of f32
    team = min(target.threads // beside, ceil_power(ceil_div(parts, target.loads_in_flight)))
    team = min(team, ceil_power(target.wave // _threads_per_row(layout)))
    return _with_team(replace(layout, beside=beside), team, target.threads)
