"""Choosing which way a reduction's warps point: along its rows, across them, or in slabs."""

from collections.abc import Sequence
from dataclasses import replace

from refuse import index as ix, sizes as sz
from refuse.fusion.placement import IterationSpace, Role
from refuse.index import ceil_div, ceil_power, powers
from refuse.kernel.target import LINE, SECTOR
from refuse.sched import buckets
from refuse.sched.common import choose
from refuse.sched.common.choose import Vectors, decide_vectors
from refuse.sched.common.layout import Layout
from refuse.sched.common.memory import Access
from refuse.sched.decisions import PLAIN, Chooser
from refuse.sched.reduction import pairs
from refuse.sched.reduction.layouts import steps_of
from refuse.sched.reduction.passes import count_passes
from refuse.sched.reduction.problem import Problem

MOST_SUMS = 8  # per thread: more leave too few registers for loads in flight
MOST_PACKED = 4  # arrays that pass through shared memory
CPU_LINES = 8  # that a core reads side by side, where rows are too wide to read whole
LEAST_TURNED = 128  # elements each way: a smaller array is not worth a second kernel


def turned_for_a_cpu(problem: Problem, chooser: Chooser) -> IterationSpace | None:
    """A core cannot prefetch down a column, so it reads rows and keeps a sum per column."""
    space, main = problem.space, problem.pattern.largest
    row, col = space.row, space.col
    if not problem.target.has.serial or any(problem.passes[1:]) or _is_all_pairs(problem, chooser):
        return None
    is_outer = main is not None and main.address.has_stride(row, 1)
    is_plain = all(m.col == col and m.role is not Role.COLUMN for m in space.members.values())
    if not (is_outer and is_plain and col.extent >= LEAST_TURNED):
        return None
    if not LEAST_TURNED <= row.extent <= problem.target.column_results:
        return None
    chooser.decide("direction", "by rows", "the sums of all columns fit in the cache")
    turned = space.substitute({}, col, row)
    for node, member in turned.members.items():
        if member.role is Role.ROW:
            turned.members[node] = replace(member, role=Role.COLUMN)
    return turned


def orient(problem: Problem, chooser: Chooser) -> tuple[Layout, tuple[Access, ...]]:
    """A layout with the fewest rows of threads that coalesce, and the accesses to pack."""
    target, pattern = problem.target, problem.pattern
    row, col = problem.space.row, problem.space.col
    main = pattern.largest
    along_row, along_col = steps_of(main, problem.space)
    if not along_row and along_col > 1:  # it is the same for neighbouring rows: ask the others
        along_row = max(steps_of(access, problem.space)[0] for access in pattern.major)
    size = main.buffer.dtype.itemsize if main else 4
    outer = bool(along_row) and not 0 < along_col <= along_row and not problem.has_columns
    if _is_all_pairs(problem, chooser):
        return pairs.choose_rows(problem.view, chooser, problem.space, pattern, problem.sums), ()
    var = row if outer else col
    may_differ = sz.varies(var.extent) and not target.has.serial
    is_large = may_differ and row.extent * col.extent > buckets.SMALL
    width = buckets.width_hint(col, target, _widths(problem, outer, is_large))
    layout = Layout(buckets.rows_hint(row, target), width)
    if sz.varies(var.extent):
        vectors = choose.dynamic_vectors(pattern, target, var, is_large, peel=not outer)
    else:
        vectors = choose.cheapest_vectors(pattern, target, var, peel=not outer)
    if outer:
        steps = f"rows are {along_row * size} B apart, columns {along_col * size:,} B"
        chooser.decide("direction", "across rows", f"it is an outer reduction: {steps}")
        return _outer(problem, chooser, layout, vectors, size), ()

    free = not (target.has.serial or problem.has_columns)  # to put several rows in a block
    ragged = vectors.head is not None or vectors.lanes * size < target.vector_bytes
    flat = row.index * col.extent + col.index
    dense = [a for a in pattern.major if a.address - a.address.const == flat and not a.mask]
    short = (is_large or width == col) and sz.least(col.extent) < target.short_row
    if free and ragged and short and main in dense and len(dense) <= MOST_PACKED:
        reason = f"rows of {col.extent} are short and unaligned, but a block's rows are one run"
        if chooser.decide("packed", True, reason, [False]):
            width = buckets.width_hint(col, target, buckets.PACKED_WIDTHS)
            return replace(layout, col=width), tuple(dense)
    is_brief = size >= 4 and sz.most(col.extent) < 4 * target.short_row
    if free and vectors.head is not None and is_brief and problem.is_busy:
        reason = "peeled ends would add much to the arithmetic of so short a row"
        vectors = vectors._replace(lanes=1, head=None, reason=reason)
    vectors = decide_vectors(chooser, pattern, target, col, vectors)
    layout = replace(layout, lanes=vectors.lanes, head=vectors.head)
    return (_in_slabs(problem, chooser, layout, main) if free and main else layout), ()


def _widths(problem: Problem, outer: bool, is_large: bool) -> Sequence[int]:
    """The buckets for a width that varies."""
    if count_passes(problem.passes) > 1:
        return buckets.FINE_WIDTHS if is_large and not outer else buckets.WIDTHS
    return buckets.COARSE_WIDTHS if outer else buckets.WIDTHS


def _outer(
    problem: Problem, chooser: Chooser, layout: Layout, vectors: Vectors, size: int
) -> Layout:
    target, pattern, row = problem.target, problem.pattern, problem.space.row
    most = MOST_SUMS // 2 if problem.sums > 1 else MOST_SUMS
    if not target.has.serial and vectors.lanes > most:
        vectors = vectors._replace(lanes=most, reason="each lane keeps sums of its own")
    lanes = decide_vectors(chooser, pattern, target, row, vectors, peel=False).lanes
    contiguous = all(a.address.has_stride(row, 0, 1) for a in pattern.bytes)
    if target.has.serial and contiguous and layout.row.extent > target.column_results:
        lanes *= CPU_LINES
    needed = ceil_power(ceil_div(layout.row.extent, lanes))
    thread_rows = min(needed, ceil_div(LINE, lanes * size), target.warp)
    return replace(layout, lanes=lanes, outer=True, thread_rows=thread_rows)


def _in_slabs(problem: Problem, chooser: Chooser, layout: Layout, main: Access) -> Layout:
    """Several rows side by side in a warp, where one row alone would waste sectors."""
    target, pattern = problem.target, problem.pattern
    row, col = problem.space.row, problem.space.col
    (along_row, along_col), size = steps_of(main, problem.space), main.buffer.dtype.itemsize
    turned = [a for a in pattern.stores if a in pattern.major and a.address.has_stride(row, 1)]
    if turned and along_row > 1:
        buffer, most = turned[0].buffer, min(16, target.warp)
        rows = min(SECTOR // buffer.dtype.itemsize, ceil_power(layout.row.extent), most)
        reason = f"{buffer.name} is transposed, so {rows} rows share its sectors"
        chooser.decide("direction", "slabs", reason)
        return replace(layout, thread_rows=rows, fast=target.warp // rows)
    digits = ix.digits(main.address, col)
    run = digits[-1].extent if digits else col.extent
    is_piece = not sz.varies(run) and run < layout.col.extent and run * size < LINE
    if not (is_piece and along_row == run * along_col):
        return layout
    rows = min(ceil_power(min(ceil_div(LINE, run * size), layout.row.extent)), target.warp)
    chooser.decide("direction", "slabs", f"a row comes in pieces of {run * size} B")
    reason = "so many rows side by side fill a cache line"
    if rows > 2 and 1 < rows * layout.col.extent * size / target.on_chip_bytes <= 2:
        rows, reason = rows // 2, "they fill half a cache line; more would not fit on chip"
    rows = chooser.decide("rows per block", rows, reason, powers(2, target.warp))
    return replace(layout, thread_rows=rows, fast=max(1, run // layout.lanes))


def _is_all_pairs(problem: Problem, chooser: Chooser) -> bool:
    are_pairs = pairs.is_all_pairs(problem.space, problem.pattern, problem.passes)
    return are_pairs and not chooser.asked(PLAIN)
