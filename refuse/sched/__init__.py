"""From a graph to its launches: segment it, and hand each segment to the scheduler for its kind."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from refuse import ir
from refuse.kernel import Buffer, Target
from refuse.sched import matmul, pointwise, reduction, scan
from refuse.sched.context import Context, Step
from refuse.segment import Cut, Segment, segment
from refuse.simplify import simplify
from refuse.storage import Storage, lay_out

Choices = Mapping[str, Any]
"""Values to put in place of decisions, by topic."""
Tuner = Callable[[Callable[[Choices], list[Step]]], list[Step]]
"""Picks a segment's launches, given a function that builds them under any choices."""

_SCHEDULERS = {ir.Reduce: reduction.schedule, ir.Scan: scan.schedule, ir.Matmul: matmul.schedule}


@dataclass
class Schedule:
    target: Target
    storage: Storage
    steps: list[Step]
    cuts: list[Cut]

    @property
    def graph(self) -> ir.Graph:
        return self.storage.graph

    @property
    def inputs(self) -> list[Buffer]:
        return [self.storage.homes[node].buffer for node in self.graph.inputs]

    @property
    def outputs(self) -> list[Buffer]:
        return [self.storage.homes[node].buffer for node in self.storage.results]


def schedule(
    graph: ir.Graph, target: Target, forced: Choices | None = None, tuner: Tuner | None = None
) -> Schedule:
    """`forced` choices hold for every kernel that meets them. A `tuner` adds to them, per segment."""
    forced = forced or {}
    storage = lay_out(simplify(graph, target))
    segmentation = segment(storage, target)
    crossing = {cut.value for cut in segmentation.cuts}

    def build(each: Segment, more: Choices) -> list[Step]:
        inside = {stage.node for stage in each.stages}
        context = Context(storage, target, inside, crossing, {**more, **forced})
        if scheduler := _SCHEDULERS.get(type(each.anchor)):
            return scheduler(context, each.frames[0])
        return pointwise.schedule(context, each.frames)

    steps = []
    for each in segmentation.segments:
        steps += tuner(partial(build, each)) if tuner else build(each, {})
    return Schedule(target, storage, steps, segmentation.cuts)
