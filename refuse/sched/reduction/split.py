"""The launch that merges the partial results of many blocks, and writes what follows from them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from refuse import index as ix
from refuse.fusion.placement import Frame, Member
from refuse.index import ZERO, Index, Var, ceil_div, ceil_power, floor_power
from refuse.ir import Node
from refuse.kernel import Target
from refuse.kernel.statements import Value
from refuse.phrases import counted
from refuse.sched.common.accesses import Streams
from refuse.sched.common.evaluate import Evaluator, Place
from refuse.sched.common.layout import Layout, Threads
from refuse.sched.reduction import allreduce
from refuse.sched.reduction.allreduce import Partials
from refuse.sched.reduction.choose import teams, with_team
from refuse.sched.view import Context, Step

AllPartials = Mapping[Node, Partials]


def finish(
    context: Context, frame: Frame, members: list[Member], at: Index, partials: AllPartials
) -> Step:
    """The partial results lie in the order `at`."""
    some = next(iter(partials.values()))
    row = Var("result", some.count)
    variables = [var for var in (frame.row, frame.col) if at.uses(var)]
    parts = ix.unflatten(row.index, [var.extent for var in variables])
    values = {frame.row: ZERO, frame.col: ZERO, **dict(zip(variables, parts, strict=True))}
    frame = replace(frame, members={m.node: m for m in members}).substitute(values, row, frame.col)
    layout = _choose(context.target, context.usual_rows(row, "results"), some)
    layout = layout.fitted(row, layout.col)
    reason = f"it merges {some.parts:,} parts of {counted(some.count, 'result')}"
    context.decide("layout", layout.describe(), reason)

    b = context.builder(layout.grid, layout.block)
    b.kernel.resident = context.blocks_per_sm(layout.block, 64)
    threads = Threads(b, layout)
    place = threads.at_row()
    written = context.written(frame)
    results = resume(threads, place, partials)
    Evaluator(b, context, frame, place, results).write(written, threads.leader)
    moved = Streams.of(context, frame).traffic + sum(p.nbytes for p in partials.values())
    step = context.step(b, "finish", [frame], moved)
    step.kernel.name = f"finish_{step.kernel.name}"
    return step


def _choose(target: Target, row: Var, partials: Partials) -> Layout:
    layout = Layout(row, Var("part", partials.parts), across=True)
    if not target.is_gpu:
        return replace(layout, lanes=min(8, floor_power(row.extent)))
    if row.extent * partials.parts >= target.wave and partials.count % 4 == 0:
        layout = replace(layout, lanes=4)
    beside = min(8, ceil_power(teams(layout)))  # at least one sector of f32
    team = ceil_power(ceil_div(partials.parts, target.loads_in_flight))
    team = min(team, target.threads // beside, ceil_power(target.wave // teams(layout)))
    return with_team(replace(layout, beside=beside), team, target.threads)


def resume(threads: Threads, row: Place, partials: AllPartials) -> dict[Node, Value]:
    """The results whose parts an earlier launch has left."""
    if not partials:
        return {}
    summaries = allreduce.share(threads, [each.resume(threads, row) for each in partials.values()])
    merged = zip(partials, summaries, strict=True)
    return {node: accumulator.result(threads.b, state) for node, (accumulator, state) in merged}
