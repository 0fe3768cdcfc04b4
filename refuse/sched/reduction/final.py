"""Choosing the layout of the launch that merges the parts of split results."""

import math
from dataclasses import replace

from refuse import index as ix, sizes as sz
from refuse.fusion.placement import IterationSpace
from refuse.index import ZERO, Index, Var, ceil_div, ceil_power, floor_power
from refuse.kernel import Target
from refuse.phrases import counted
from refuse.sched import buckets
from refuse.sched.common import choose
from refuse.sched.common.layout import Layout
from refuse.sched.decisions import Chooser
from refuse.sched.reduction.layouts import busy_rows, with_threads
from refuse.sched.reduction.split import FinalConfig


def choose_final(
    target: Target, chooser: Chooser, space: IterationSpace, at: Index, parts: int
) -> FinalConfig:
    """The launch that merges so many `parts` of each result. The results lie in the order `at`."""
    variables = [var for var in (space.row, space.col) if at.uses(var)]
    extents = [var.extent for var in variables]
    row = Var("result", math.prod(extents))
    values = dict.fromkeys((space.row, space.col), ZERO)
    values.update(zip(variables, ix.unflatten(row.index, extents), strict=True))
    return choose_merge(target, chooser, space.substitute(values, row, space.col), parts)


def choose_merge(
    target: Target, chooser: Chooser, space: IterationSpace, parts: int
) -> FinalConfig:
    """The same, for a space whose rows are the results already."""
    row = space.row
    layout = Layout(buckets.large_hint(row), Var("part", parts), outer=True)
    if target.has.serial:
        layout = replace(layout, lanes=min(8, floor_power(layout.row.extent)))
    else:
        if layout.row.extent * parts >= target.wave and sz.is_multiple(row.extent, 4):
            layout = replace(layout, lanes=4)
        rows = min(8, ceil_power(busy_rows(layout)))  # at least one sector of f32
        enough = ceil_power(target.wave // busy_rows(layout))
        busy = ceil_power(ceil_div(parts, target.loads_in_flight))
        per_row = min(busy, enough, target.threads // rows)
        layout = with_threads(target, replace(layout, thread_rows=rows), per_row, target.threads)
    layout = replace(layout, row=row)
    reason = f"it merges {parts:,} parts of {counted(row.extent, 'result')}"
    chooser.decide("layout", layout.describe(), reason)
    min_blocks = choose.occupancy(target, layout.block, 64)
    return FinalConfig(space, layout, min_blocks, decisions=chooser.take())
