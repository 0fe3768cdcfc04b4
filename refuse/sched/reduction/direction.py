"""Pointing a reduction's vectors and warps along memory, whichever way its rows lie."""

from __future__ import annotations

from dataclasses import replace

from refuse import index as ix
from refuse.fusion.buffers import LINE, step_of
from refuse.fusion.placement import Frame, Role
from refuse.index import ceil_div, ceil_power
from refuse.kernel.target import SECTOR
from refuse.sched.common.accesses import Streams, cheapest_vectors, decide_vectors, steady_vectors
from refuse.sched.common.layout import Layout
from refuse.sched.common.memory import Access
from refuse.sched.sizes import SMALL
from refuse.sched.view import Context

MOST_SUMS = 8  # per thread: more leave too few registers for loads in flight
CPU_LINES = 8  # that a core reads side by side, where rows are too wide to read whole
LEAST_TURNED = 128  # elements each way: a smaller array is not worth a second kernel
MOST_PACKED = 4  # arrays that pass through shared memory


def turned_for_a_cpu(context: Context, frame: Frame, streams: Streams) -> Frame | None:
    """A core cannot prefetch down a column, so it should read rows and keep a sum per column."""
    row, col, main, members = frame.row, frame.col, streams.largest, frame.members.values()
    if context.target.is_gpu or not main or main.address.stride(row) != 1:
        return None
    fits = LEAST_TURNED <= row.extent <= context.target.column_results
    fits = fits and col.extent >= LEAST_TURNED
    if not fits or any(m.col != col or m.role is Role.COLUMN for m in members):
        return None
    context.decide("direction", "by rows", "the sums of all columns fit in the cache")
    turned = frame.substitute({}, col, row)
    for node, member in turned.members.items():
        if member.role is Role.ROW:
            turned.members[node] = replace(member, role=Role.COLUMN)
    return turned


def orient(
    context: Context, frame: Frame, streams: Streams, columns: bool
) -> tuple[Layout, list[Access]]:
    """A layout whose `beside` is the least that coalesces, and the accesses to pack, if any.

    Its variables are stand-ins where sizes vary. With `columns`, it keeps sums for each column.
    """
    row, col, target, main = frame.row, frame.col, context.target, streams.largest
    usual_row = context.usual_rows(row)
    layout = Layout(usual_row, context.usual_width(col, row.extent))
    along_row, along_col = (abs(step_of(main.address, var)) if main else 0 for var in (row, col))
    size = main.buffer.dtype.itemsize if main else 4
    across = bool(along_row) and not 0 < along_col <= along_row and not columns
    var, usual = (row, layout.row) if across else (col, layout.col)
    if var == usual:
        vectors = cheapest_vectors(streams, target, var, peel=not across)
    else:
        large = row.extent * ceil_power(col.extent) > SMALL
        vectors = steady_vectors(streams, target, var, usual.extent, large)

    if across:
        reason = f"neighbouring rows are {along_row * size} B apart, columns {along_col * size:,} B"
        context.decide("direction", "across rows", reason)
        if target.is_gpu and vectors.lanes > MOST_SUMS:
            vectors = vectors._replace(lanes=MOST_SUMS, reason="each lane keeps a sum of its own")
        lanes = decide_vectors(context, streams, row, vectors, peel=False).lanes
        contiguous = all(a.address.stride(row) in (0, 1) for a in streams.bytes)
        if not target.is_gpu and contiguous and usual_row.extent > target.column_results:
            lanes *= CPU_LINES
        abreast = ceil_power(ceil_div(usual_row.extent, lanes))
        beside = min(abreast, ceil_div(LINE, lanes * size), target.warp)
        return replace(layout, lanes=lanes, across=True, beside=beside), []

    free = target.is_gpu and not columns  # to put several rows in a block as it likes
    ragged = vectors.head is not None or vectors.lanes * size < 8
    flat = row.index * col.extent + col.index
    dense = [a for a in streams.major if a.address - a.address.const == flat and not a.mask]
    short = var == usual and col.extent < target.short_row
    if free and ragged and short and main in dense and len(dense) <= MOST_PACKED:
        reason = f"rows of {col.extent} are short and unaligned, but a block's rows are one run"
        if context.decide("packed", True, reason, [False]):
            return layout, dense

    vectors = decide_vectors(context, streams, col, vectors)
    layout = replace(layout, lanes=vectors.lanes, head=vectors.head)
    turned = [a for a in streams.stores if a in streams.major and a.address.stride(row) == 1]
    if free and turned and along_row > 1:
        beside = min(SECTOR // turned[0].buffer.dtype.itemsize, ceil_power(usual_row.extent), 16)
        reason = f"{turned[0].buffer.name} is transposed, so {beside} rows share its sectors"
        context.decide("direction", "slabs", reason)
        return replace(layout, beside=beside, inner=target.warp // beside), []
    digits = ix.digits(main.address, col) if main else None
    run = digits[-1].extent if digits else col.extent
    if free and run < col.extent and along_row == run * along_col and run * size < LINE:
        beside = min(ceil_power(min(ceil_div(LINE, run * size), usual_row.extent)), target.warp)
        context.decide("direction", "slabs", f"a row comes in pieces of {run * size} B")
        reason = "so many rows side by side fill a cache line"
        if beside > 2 and 1 < beside * col.extent * size / target.on_chip_bytes <= 2:
            beside, reason = beside // 2, "they fill half a cache line; more would not fit on chip"
        beside = context.decide("abreast", beside, reason, ix.powers(2, target.warp))
        return replace(layout, beside=beside, inner=max(1, run // layout.lanes)), []
    return layout, []
