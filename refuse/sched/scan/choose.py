"""Choosing a scan's layout, and whether blocks share a row."""

import math
from dataclasses import replace

from refuse import sizes as sz
from refuse.fusion.placement import Role
from refuse.index import ZERO, ceil_div, ceil_power, powers
from refuse.ir import LOOPS
from refuse.phrases import counted
from refuse.sched import buckets
from refuse.sched.common import choose
from refuse.sched.common.accesses import AccessPattern
from refuse.sched.common.choose import decide_occupancy, decide_vectors
from refuse.sched.common.layout import Layout, enough_splits
from refuse.sched.decisions import Chooser
from refuse.sched.reduction.build import ReductionConfig
from refuse.sched.reduction.layouts import busy_rows, fitted_to, steps_of
from refuse.sched.reduction.passes import sort_into_passes
from refuse.sched.scan.build import ScanConfig
from refuse.sched.view import SegmentView


def choose_scan(view: SegmentView, chooser: Chooser) -> ScanConfig | ReductionConfig:
    (space,), target = view.spaces, view.target
    loops = [member for member in space.members.values() if isinstance(member.node, LOOPS)]
    elements = [member for member in view.written(space) if member.role is Role.ELEMENT]
    pattern = AccessPattern.of(view, space, elements, [member.source for member in loops])
    along_row, along_col = steps_of(pattern.main, space)
    outer = 0 < along_row < along_col
    var = space.row if outer else space.col
    if not target.has.serial:
        buckets.guard_alignment(pattern.major, choose.widest(pattern, target), var.extent)
    vectors = choose.cheapest_vectors(pattern, target, var, peel=not outer)
    _, lanes, head, _ = decide_vectors(chooser, pattern, target, var, vectors, peel=not outer)
    lead = None if head is None or head == ZERO else (head * -1) % lanes
    hints = buckets.rows_hint(space.row, target), buckets.width_hint(space.col, target)
    layout = Layout(*hints, lanes, outer, lead=lead)
    if outer:
        rows = min(ceil_power(busy_rows(layout)), target.threads)
        per_row = max(1, target.warp // rows)
        layout = replace(layout, thread_rows=rows, slow=per_row)
    else:
        per_row = min(ceil_power(ceil_div(layout.vectors, target.loads_in_flight)), target.threads)
        reason = f"each thread takes up to {target.loads_in_flight} vectors at a time"
        per_row = chooser.decide("threads per row", per_row, reason, powers(1, target.threads))
        layout = replace(layout, fast=per_row, thread_rows=target.threads // per_row)
    slots = ceil_div(layout.vectors, per_row)
    layout = replace(layout, unroll=ceil_div(slots, ceil_div(slots, target.loads_in_flight)))

    if len(loops) > 1:
        layout, passes = fitted_to(chooser, layout, space), sort_into_passes(view, space, False)
        min_blocks = decide_occupancy(chooser, target, layout.block)
        kept = tuple(pattern.streamed(space.col)) if sz.same(layout.iterations, 1) else ()
        config = ReductionConfig(
            space, layout, tuple(passes), "registers" if kept else "global", kept
        )
        return replace(config, min_blocks_per_sm=min_blocks, decisions=chooser.take())
    iterations, threads = layout.iterations, layout.groups * layout.block
    may_look_back = target.has.signals and layout.thread_rows == 1 and not outer
    filling = min(target.wave // (2 * threads), iterations // 4, math.isqrt(layout.vectors))
    for_accuracy = ceil_div(iterations * layout.unroll, target.serial_terms)
    splits = max(filling if filling >= 4 or may_look_back else 1, for_accuracy)
    reason = f"whole rows give {threads:,} threads {counted(iterations, 'iteration')} each"
    is_split = chooser.decide("split", splits > 1, reason, [False, iterations > 1])
    reason = "a block can wait for earlier ones, so the row is read once"
    looks_back = is_split and may_look_back and chooser.decide("look back", True, reason, [False])
    if looks_back:
        room = target.loads_in_flight * (1 if view.instructions_in(space) > 4 else 2)
        held = room // max(1, len(pattern.streamed(space.col)))
        reason = "a thread keeps so many vectors while it waits"
        unroll = chooser.decide("unroll", max(1, held), reason, powers(1, 16))
        layout = replace(layout, unroll=unroll, col=space.col)
        layout = replace(layout, splits=enough_splits(layout.vectors, layout.block * unroll))
    elif is_split:
        layout = replace(layout, splits=choose.even_parts(iterations, max(2, splits)))
    layout = fitted_to(chooser, layout, space)
    min_blocks = decide_occupancy(chooser, target, layout.block)
    return ScanConfig(layout, min_blocks, looks_back, decisions=chooser.take())
