"""Choosing a reduction's strategy: its `direction`, where a row stays, and its `spread`.

From short rows to long, a row is persistent in the registers of part of a warp, a warp or a block;
persistent in the shared memory of a block or a cluster; or streamed from global memory in each
pass, by one block, by a cluster, or split over the grid and several launches.
"""

from dataclasses import replace
from typing import NamedTuple

from refuse import sizes as sz
from refuse.fusion.placement import Role
from refuse.index import ZERO, ceil_div, ceil_power
from refuse.kernel import Target
from refuse.phrases import counted
from refuse.sched.common.accesses import in_memory_order
from refuse.sched.common.choose import decide_occupancy
from refuse.sched.decisions import Chooser
from refuse.sched.reduction import direction, spread
from refuse.sched.reduction.build import ReductionConfig
from refuse.sched.reduction.final import choose_final, choose_merge
from refuse.sched.reduction.layouts import fitted_to
from refuse.sched.reduction.passes import count_passes
from refuse.sched.reduction.problem import Problem
from refuse.sched.view import SegmentView


class _Strategy(NamedTuple):
    """Its layout is for the hints of any sizes that vary."""

    config: ReductionConfig
    registers: int  # that a thread should have
    merges_once: bool = False  # see `Streamed`


def choose_reduction(view: SegmentView, chooser: Chooser) -> ReductionConfig:
    problem, target = _problem(view, chooser), view.target
    space, (layout, packed) = problem.space, direction.orient(problem, chooser)
    config = ReductionConfig(space, layout, tuple(problem.passes), "global", packed=packed)
    on_device = _on_cpu if target.has.serial else _on_gpu
    config, registers, merges_once = on_device(problem, chooser, config)
    layout = fitted_to(chooser, config.layout, space)
    blocks = decide_occupancy(chooser, target, layout.block, registers)
    config = replace(config, layout=layout, min_blocks_per_sm=blocks, decisions=chooser.take())
    if merges_once:
        merging = replace(space, members={})
        config = replace(config, merge=choose_merge(target, chooser, merging, layout.splits))
    return _with_final_launch(target, chooser, config)


def _problem(view: SegmentView, chooser: Chooser) -> Problem:
    """The segment, with its rows and columns in the order that suits memory."""
    (space,) = view.spaces
    problem = Problem(view, space)
    ordered = in_memory_order(space, problem.pattern.largest, space.row, space.col)
    if ordered is not space:
        problem = Problem(view, ordered)
    turned = direction.turned_for_a_cpu(problem, chooser)
    return Problem(view, turned) if turned else problem


def _with_final_launch(
    target: Target, chooser: Chooser, config: ReductionConfig
) -> ReductionConfig:
    space, layout = config.space, config.layout
    if layout.splits == 1:
        role, results, parts = Role.COLUMN, space.col, layout.groups * layout.thread_rows
    else:
        role, results, parts = Role.ROW, space.row, layout.splits
    late = {node: member for node, member in space.members.items() if member.role is role}
    last_pass_merges = layout.splits > 1 and bool(config.passes[-1])
    if not late or last_pass_merges:
        return config
    final = choose_final(target, chooser, replace(space, members=late), results.index, parts)
    return replace(config, final=final)


def _on_gpu(problem: Problem, chooser: Chooser, config: ReductionConfig) -> _Strategy:
    target, layout, packed = problem.target, config.layout, bool(config.packed)
    kept = tuple(problem.pattern.streamed(problem.space.col))
    persistent = replace(config, memory_space="registers", kept=kept)
    # Each element in registers is an f32; wide values, many operands or column sums take more.
    sizes = [access.buffer.dtype.itemsize for access in kept]
    words = 2 if problem.has_columns else min(ceil_power(ceil_div(max(1, sum(sizes)), 4)), 4)
    held = max(1, target.register_elements // words // layout.lanes)
    held = held if packed else min(held, 4 * target.loads_in_flight)  # vectors per thread
    if problem.has_columns:
        chooser.decide("memory space", "registers", "column sums stay there, beside the row")
        layout, registers = spread.with_columns(problem, chooser, layout, held)
        return _Strategy(replace(persistent, layout=layout), registers)

    online = problem.online_passes
    plain, fewest = count_passes(config.passes), count_passes(online)
    row_bytes = layout.col.extent * layout.rows_per_block * sum(sizes)
    memory_space = "global"
    if not layout.adjacent:
        memory_space = _memory_space(problem, chooser, config, row_bytes, held, fewest)
    if memory_space == "registers":
        weights = sum(a.address.uses(problem.space.col) for a in problem.pattern.loads) - len(kept)
        layout = spread.in_registers(problem, chooser, layout, packed, held, weights)
        return _Strategy(replace(persistent, layout=layout), 64)
    reason = f"online softmax or Welford's variance spares {plain - fewest}"
    is_online = plain > fewest and chooser.decide("passes", fewest, reason, [plain]) == fewest
    passes = online if is_online else config.passes
    if memory_space == "global":
        layout, merges_once = spread.streamed(problem, chooser, layout, count_passes(passes))
        registers = 128 if layout.adjacent else 64
        return _Strategy(replace(config, layout=layout, passes=passes), registers, merges_once)
    layout, registers = spread.in_shared(problem, chooser, layout, row_bytes)
    in_shared = replace(persistent, layout=layout, passes=passes, memory_space="shared")
    return _Strategy(in_shared, registers)


def _memory_space(
    problem: Problem,
    chooser: Chooser,
    config: ReductionConfig,
    row_bytes: int,
    held: int,
    passes: int,
) -> str:
    layout, packed, room = config.layout, bool(config.packed), problem.target.on_chip_bytes
    capacity, vectors = problem.target.max_threads // layout.thread_rows * held, layout.vectors
    fits = {
        "registers": vectors <= 2 * capacity or packed,
        "shared": 0 < row_bytes <= room and not packed,
        "global": not packed,
    }
    warp = problem.target.warp
    worth_holding = capacity if count_passes(config.passes) > 1 else min(capacity, warp * held)
    if packed or vectors <= worth_holding:
        best = "registers"
        reason = f"a persistent block holds {capacity:,} vectors, and a row has {vectors:,}"
    elif passes == 1:
        best, reason = "global", "the row is needed only once"
    elif fits["shared"]:
        best, blocks = "shared", counted(problem.target.max_cluster, "block")
        reason = f"{row_bytes:,} B are too many for registers, and {blocks} can keep {room:,} B"
    else:
        best = "global"
        reason = f"{row_bytes:,} B do not fit on chip, and are read {passes} times"
    limit = (
        f"a row has {vectors:,} vectors in {row_bytes:,} B; a block's registers hold "
        f"{2 * capacity:,} vectors at most, and shared memory {room:,} B"
    )
    return chooser.decide("memory space", best, reason, filter(fits.get, fits), limit)


def _on_cpu(problem: Problem, chooser: Chooser, config: ReductionConfig) -> _Strategy:
    target, space, layout = problem.target, problem.space, config.layout
    chooser.decide("memory space", "global", "the cache keeps a row between passes")
    splits = ceil_div(layout.vectors, target.serial_terms)
    if problem.has_columns:
        least, needed = 2 * target.processors, ceil_div(space.row.extent, target.serial_terms)
        groups = least + needed if sz.varies(needed) else max(least, needed)
        config = replace(config, layout=spread.grid_stride(problem, layout, groups))
    elif chooser.decide("split", splits > 1, f"a row has {layout.vectors:,} vectors"):
        ragged = not sz.is_multiple(space.col.extent, layout.lanes)
        if ragged and not layout.outer:  # lanes share Welford's one count
            layout = replace(layout, head=ZERO)
        layout = replace(layout, splits=splits)
        config = replace(config, layout=layout, passes=problem.online_passes)
    return _Strategy(config, registers=0)
