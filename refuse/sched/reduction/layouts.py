"""What the choosers of reductions, scans and final launches all do to a layout."""

from dataclasses import replace

from refuse import index as ix
from refuse.fusion.placement import IterationSpace
from refuse.index import ceil_div, floor_power
from refuse.kernel import Target
from refuse.phrases import counted
from refuse.sched.common.layout import Layout
from refuse.sched.common.memory import Access
from refuse.sched.decisions import Chooser


def fitted_to(chooser: Chooser, for_hints: Layout, space: IterationSpace) -> Layout:
    layout = replace(for_hints, row=space.row, col=space.col)
    sizes = f"{counted(layout.row.extent, 'row')} of {layout.col.extent:,}"
    chooser.decide("layout", layout.describe(), f"the iteration space is {sizes}")
    return layout


def steps_of(access: Access | None, space: IterationSpace) -> tuple[int, int]:
    """How far apart neighbouring rows lie in memory, and neighbouring columns."""
    if access is None:
        return 0, 0
    return abs(ix.step_of(access.address, space.row)), abs(ix.step_of(access.address, space.col))


def busy_rows(layout: Layout) -> int:
    """How many rows of threads the rows keep busy."""
    return ceil_div(layout.row.extent, layout.lanes if layout.outer else 1)


def with_threads(target: Target, layout: Layout, per_row: int, block: int) -> Layout:
    """Give a row so many threads, and fill a block of at least `block` threads with more rows.

    In a slab, they grow to cover whole pieces, so that a thread stays with its channels.
    """
    rows = max(layout.thread_rows, block // per_row)
    if layout.thread_rows == 1 and not layout.outer:
        return replace(layout, fast=per_row, thread_rows=rows)
    fast = min(per_row, floor_power(layout.fast))
    slow = per_row // fast
    grown = layout.fast * rows * slow
    if 2 * fast > layout.fast and grown % target.warp == 0 and grown <= target.max_block:
        fast = layout.fast
    return replace(layout, fast=fast, slow=slow, thread_rows=rows)
