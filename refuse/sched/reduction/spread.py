"""Choosing how widely a row is spread: over threads, over a cluster, or split over the grid."""

import math
from dataclasses import replace
from typing import NamedTuple

from refuse.index import ceil_div, ceil_power, floor_power, powers
from refuse.kernel import Target
from refuse.kernel.target import LINE
from refuse.phrases import counted
from refuse.sched.common import choose
from refuse.sched.common.layout import Layout
from refuse.sched.decisions import Chooser
from refuse.sched.reduction import pairs
from refuse.sched.reduction.layouts import busy_rows, with_threads
from refuse.sched.reduction.problem import Problem

BLOCKS_PER_SM = 8  # enough blocks for the fast SMs to make up for the slow ones
MOST_MERGED = 8  # parts that a thread reads in less time than a launch takes


def _threads(problem: Problem, chooser: Chooser, threads: int, reason: str, least: int = 1) -> int:
    least, most = ceil_power(max(least, problem.target.warp)), problem.target.max_block
    limit = f"a block has a power of two of threads, here from {least} to {most}"
    return chooser.decide("threads", max(threads, least), reason, powers(least, most), limit)


def in_registers(
    problem: Problem, chooser: Chooser, layout: Layout, packed: bool, held: int, weights: int
) -> Layout:
    """A thread can hold `held` vectors, but half as many suit it beside several `weights`."""
    target, vectors, rows = problem.target, layout.vectors, layout.thread_rows
    per_row = least = ceil_power(ceil_div(vectors, held))
    stays_busy = vectors > least and 8 * (-vectors % (2 * least)) <= vectors  # if twice as many
    stays_small = 2 * least * rows <= target.threads
    if weights > 1 and not packed and stays_busy and stays_small:
        per_row *= 2
    reason = f"each thread holds up to {counted(ceil_div(vectors, per_row), 'vector')}"
    if rows == 1 and not layout.outer and not packed:
        run = LINE // 2 if problem.is_busy else LINE  # fewer threads exchange less
        per_row = max(per_row, min(floor_power(vectors), run // target.vector_bytes))
    most = min(max(1, target.threads // rows), ceil_power(vectors))
    while per_row < most and 2 * busy_rows(layout) * per_row < target.wave:
        per_row, reason = 2 * per_row, _too_few(layout)
    options = powers(least // 2, min(ceil_power(vectors), target.max_block // rows))
    limit = f"a power of two of threads share {vectors:,} vectors, {2 * held} at most each"
    per_row = chooser.decide("threads per row", per_row, reason, options, limit)

    # Small blocks wait least at a barrier, but a GPU starts about one block per nanosecond.
    share = ceil_div(vectors, per_row)
    block = max(target.threads * 2 // ceil_power(share), target.threads // 2)
    if packed:  # sixteen rows of any width end on a whole vector
        block = max(block, target.threads, 16 * per_row)
    block = max(min(block, target.max_threads), per_row * rows)
    block = _threads(
        problem, chooser, block, f"a block then moves {block * share:,} vectors", per_row * rows
    )
    layout = with_threads(target, layout, per_row, block)
    return replace(layout, unroll=ceil_div(vectors, layout.threads_per_row))


def in_shared(
    problem: Problem, chooser: Chooser, layout: Layout, row_bytes: int
) -> tuple[Layout, int]:
    target = problem.target
    threads = _threads(problem, chooser, target.threads, "several such blocks share an SM")
    layout = with_threads(target, layout, threads // layout.thread_rows, 1)
    share = min(target.row_shared_bytes, target.on_chip_bytes // target.max_cluster)
    cluster = min(ceil_power(ceil_div(row_bytes, share)), target.max_cluster)
    reason = f"each block then keeps {ceil_div(row_bytes, cluster):,} B"
    while cluster < target.max_cluster and layout.groups * cluster < target.processors:
        if layout.vectors < 8 * layout.threads_per_row * cluster:
            break
        cluster, reason = 2 * cluster, _too_few(layout)
    room, largest = target.shared_bytes * 7 // 8, target.max_cluster
    options = powers(ceil_div(row_bytes, room), largest)
    limit = f"up to {largest} blocks share {row_bytes:,} B, and each keeps {room:,} B"
    cluster = chooser.decide("cluster", cluster, reason, options, limit)

    slots = ceil_div(layout.vectors, layout.threads_per_row * cluster)
    spare = max(slots // 16, 1 if slots > 8 else 0)  # may stay empty, to even out iterations
    unroll = max(n for n in range(1, _in_flight(target, layout) + 1) if -slots % n <= spare)
    beside_row = 2 * target.reserved_shared_bytes  # the driver's, and the all-reduce's scratch
    blocks = max(1, target.shared_bytes // (ceil_div(row_bytes, cluster) + beside_row))
    registers = 64 if blocks * layout.block > 768 else 80
    return replace(layout, cluster=cluster, unroll=unroll), registers


class Streamed(NamedTuple):
    layout: Layout
    merges_once: bool = False  # whether a launch of its own merges the splits between two passes


def streamed(problem: Problem, chooser: Chooser, layout: Layout, passes: int) -> Streamed:
    target, vectors, busy = problem.target, layout.vectors, busy_rows(layout)
    arrays = len({access.buffer for access in problem.pattern.streamed(problem.space.col)})
    unroll = min(max(2, floor_power(_in_flight(target, layout) // max(1, arrays))), vectors)
    reason = "that many loads in flight cover the latency of memory"
    if layout.adjacent:
        most = pairs.elements_at_once(problem.view, problem.space) // layout.lanes
        unroll = floor_power(min(8, vectors, most))
        reason = "neighbouring columns share their vectors, and the loop's overhead"
    unroll = chooser.decide("unroll", unroll, reason, powers(1, min(16, vectors)))
    threads = _threads(problem, chooser, target.threads, "several such blocks share an SM")
    if layout.outer:
        rows = chooser.decide("rows per block", *_strip(problem, layout), powers(1, threads))
        layout = replace(layout, thread_rows=rows)
    most = max(1, threads // layout.thread_rows)
    per_row = min(most, floor_power(vectors // unroll // 2))
    if layout.outer:
        per_row = min(per_row, ceil_power(ceil_div(2 * target.wave, busy)))
    while per_row < min(most, vectors // unroll) and 2 * busy * per_row < target.wave:
        per_row *= 2
    reason = f"they share out {counted(layout.row.extent, 'row')} of {vectors:,} vectors"
    limit = f"a row has a power of two of threads, and here a block has room for {most}"
    per_row = chooser.decide("threads per row", per_row, reason, powers(1, most), limit)
    layout = replace(with_threads(target, layout, per_row, threads), unroll=unroll)
    if layout.iterations < 4:
        return Streamed(layout)
    return _over_blocks(problem, chooser, layout, passes)


def _strip(problem: Problem, layout: Layout) -> tuple[int, str]:
    """How many threads of a streamed outer reduction lie side by side, and why."""
    target, busy, least = problem.target, busy_rows(layout), layout.thread_rows
    rows = min(ceil_power(busy), target.warp)
    if layout.adjacent or rows <= least:
        return least, "a warp reads one run"
    is_small = busy * layout.vectors <= 4 * target.wave
    if is_small and 4 * ceil_div(busy, rows) * target.portable_cluster < 3 * target.processors:
        return rows // 2, "wider strips of so small an array would leave SMs idle"
    return rows, "few long runs of memory beat many short ones"


def _over_blocks(problem: Problem, chooser: Chooser, layout: Layout, passes: int) -> Streamed:
    """Share a streamed row between blocks, if the rows are too few: a cluster, or splits."""
    target, iterations, groups = problem.target, layout.iterations, layout.groups
    wanted, reason = BLOCKS_PER_SM, "so the faster SMs make up for the slower"
    if groups * target.portable_cluster < 4 * target.processors and not layout.adjacent:
        wanted, reason = 4, "they all run at once, and leave few parts to merge"
    wanted = chooser.decide("blocks per SM", wanted, reason, powers(1, 32))
    splits = max(1, min(wanted * target.processors // groups, iterations // 2))
    largest = min(floor_power(iterations), target.max_cluster)
    usual = min(largest, target.portable_cluster) if passes == 1 else largest
    cluster = min(floor_power(splits), usual)
    terms, blocks = iterations * layout.unroll, counted(groups * cluster, "block")

    # A second launch costs a few microseconds, and for a norm it is a second kernel.
    blocks_per_sm = 4 if passes == 1 or layout.outer else 0.9
    underfills_gpu = groups * cluster < target.processors * blocks_per_sm
    worth_a_launch = splits > cluster and iterations > (4 if passes == 1 else 8) * cluster
    loses_accuracy = terms > cluster * target.serial_terms
    each = counted(ceil_div(iterations, cluster), "iteration")
    reason = f"unsplit, the {target.processors} SMs get {blocks} of {each}"
    if loses_accuracy:
        reason += f", and a thread would add more than {target.serial_terms:,} terms in a row"
    split = (underfills_gpu and worth_a_launch) or loses_accuracy
    if layout.adjacent and splits > 1:
        split, reason = True, "clusters of blocks with so many registers leave SMs idle"
    if not chooser.decide("split", split, reason, [True, False]):
        limit = f"a cluster is a power of two, and here {largest} blocks at most"
        options = powers(1, largest)
        cluster = chooser.decide("cluster", cluster, f"it makes {blocks}", options, limit)
        return Streamed(replace(layout, cluster=cluster))
    splits = max(2, splits, ceil_div(terms, target.serial_terms))
    merges_once = False
    if passes > 1:
        parts = ceil_div(splits, layout.threads_per_row)
        reason = f"otherwise every thread of the next pass would merge {counted(parts, 'part')}"
        merges_once = chooser.decide("merge launch", parts > MOST_MERGED, reason, [True, False])
        if not merges_once:
            splits = min(splits, max(2, floor_power(math.isqrt(layout.vectors)) // 2))
    return Streamed(replace(layout, splits=choose.even_parts(iterations, splits)), merges_once)


def with_columns(
    problem: Problem, chooser: Chooser, layout: Layout, held: int
) -> tuple[Layout, int]:
    """A few persistent blocks stride through the rows, each keeping its own column sums."""
    target, vectors = problem.target, layout.vectors
    needed = ceil_power(ceil_div(vectors, held))
    least, most = min(floor_power(vectors), target.warp), target.max_threads
    cluster = min(ceil_div(needed, most), target.portable_cluster, target.max_cluster)
    per_row = max(min(needed // cluster, most), least)
    reason = f"each holds up to {held} vectors"
    if 4 * layout.row.extent * per_row <= target.wave and 2 * per_row <= min(most, vectors):
        per_row, reason = 2 * per_row, _too_few(layout)
    options = powers(per_row // 2, min(2 * per_row, target.max_block))
    per_row = chooser.decide("threads per row", per_row, reason, options)
    layout = with_threads(target, layout, per_row, target.threads)
    layout = replace(layout, cluster=cluster, unroll=ceil_div(vectors, per_row * cluster))
    options = [n for n in range(1, 9) if n * layout.block <= target.max_block]
    reason = "more occupancy would leave a thread too few registers"
    blocks = chooser.decide("blocks per SM", max(1, 512 // layout.block), reason, options)
    registers = min(255, target.register_file // (blocks * layout.block) // 8 * 8)
    return grid_stride(problem, layout, blocks * target.processors // cluster), registers


def grid_stride(problem: Problem, layout: Layout, groups: int) -> Layout:
    """A thread's rows must all be peeled alike, so that its columns stay the same."""
    period = 1 if layout.head is None else max(1, layout.lanes // layout.thread_rows)
    groups = max(period, groups // period * period)
    always_enough = layout.row == problem.space.row and layout.groups <= groups
    return layout if always_enough else replace(layout, max_groups=groups)


def _in_flight(target: Target, layout: Layout) -> int:
    return target.loads_in_flight * (1 if layout.lanes > 1 else 2)


def _too_few(layout: Layout) -> str:
    return f"{counted(layout.row.extent, 'row')} would not fill the GPU otherwise"
