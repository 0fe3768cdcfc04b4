"""Choosing for a reduction over all pairs, whose rows and columns each come from a small array.

Arithmetic sets its pace. So a thread keeps several rows in registers, as the lanes of its vectors,
and uses each column that it loads for all of them.
"""

from collections.abc import Sequence
from dataclasses import replace

from refuse import index as ix, sizes as sz
from refuse.fusion.placement import IterationSpace
from refuse.index import ceil_div, ceil_power, floor_power, powers
from refuse.sched import buckets
from refuse.sched.common.accesses import AccessPattern
from refuse.sched.common.choose import widest
from refuse.sched.common.layout import Layout
from refuse.sched.decisions import Chooser
from refuse.sched.reduction.layouts import steps_of
from refuse.sched.reduction.passes import Pass
from refuse.sched.view import SegmentView

USES = 16  # of each element, from which arithmetic sets the pace
MOST_ROWS = 8  # of a thread
ROW_REGISTERS = 48  # that those may keep
MOST_CODE = 768  # instructions in one iteration: more gain nothing, and compile slowly


def is_all_pairs(space: IterationSpace, pattern: AccessPattern, passes: Sequence[Pass]) -> bool:
    row, col = space.row, space.col
    if any(work.columns or work.writes for work in passes):
        return False
    elements = (n // access.buffer.dtype.itemsize for access, n in pattern.bytes.items())
    if max(elements, default=1) * USES > sz.estimate(row.extent * col.extent):
        return False
    windows = [a for a in pattern.loads if a.address.uses(row) and a.address.uses(col)]
    return all(steps_of(access, space)[0] <= 4 and not access.has_lookup for access in windows)


def choose_rows(
    view: SegmentView, chooser: Chooser, space: IterationSpace, pattern: AccessPattern, sums: int
) -> Layout:
    """The rows of a thread and of a warp, each of which has so many `sums`."""
    row, col, target = space.row, space.col, view.target
    chooser.decide("direction", "all pairs", "rows and columns each come from a small array")
    hints = buckets.rows_hint(row, target), buckets.width_hint(col, target, buckets.COARSE_WIDTHS)
    layout, (rows, cols) = Layout(*hints, outer=True), (hint.extent for hint in hints)
    if target.has.serial:
        return replace(layout, lanes=min(widest(pattern, target), floor_power(rows)))
    own = [a for a in pattern.loads if a.address.uses(row) and not a.address.uses(col)]
    each, most = len(own) + 2 * sums, min(MOST_ROWS, floor_power(rows))
    busy = min(rows * cols // (16 * target.wave), cols // 32)  # with more, threads would be too few
    lanes = floor_power(min(most, ROW_REGISTERS // each, busy, elements_at_once(view, space)))
    reason = f"each is a row, and takes about {each} registers"
    lanes = chooser.decide("lanes", lanes, reason, powers(1, most))
    thread_rows = min(ceil_power(ceil_div(rows, lanes)), target.warp)
    batch = _ragged_batch(space, pattern, lanes)
    return replace(layout, lanes=lanes, adjacent=True, thread_rows=thread_rows, batch=batch)


def elements_at_once(view: SegmentView, space: IterationSpace) -> int:
    """The most that one iteration should take."""
    return MOST_CODE // (1 + view.instructions_in(space))


def _ragged_batch(space: IterationSpace, pattern: AccessPattern, lanes: int) -> int | None:
    """How many rows meet the same columns, if a vector could lie in two such batches."""
    if sz.varies(space.row.extent):
        return None
    rows = (ix.digits(a.address, space.row) for a in pattern.loads if a.address.uses(space.col))
    batches = (x[-1].extent for x in rows if x and len(x) > 1 and sz.same(x[-1].stride, 0))
    return next((n for n in batches if n > lanes and n % lanes), None)
