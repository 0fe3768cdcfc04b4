"""From a graph to its launches: segment it, and hand each segment to the scheduler for its kind."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from refuse import ir
from refuse.kernel import Buffer, Target
from refuse.sched import matmul, pointwise, reduction, scan
from refuse.sched.context import Context, Step
from refuse.segment import Cut, Segment, segment
from refuse.simplify import simplify
from refuse.storage import Storage, lay_out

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


def schedule(graph: ir.Graph, target: Target, forced: Mapping[str, Any] | None = None) -> Schedule:
    storage = lay_out(simplify(graph, target))
    segmentation = segment(storage, target)
    crossing = {cut.value for cut in segmentation.cuts}
    steps = []
    for each in segmentation.segments:
        inside = {stage.node for stage in each.stages}
        steps += schedule_segment(Context(storage, target, inside, crossing, forced or {}), each)
    return Schedule(target, storage, steps, segmentation.cuts)


def schedule_segment(context: Context, each: Segment) -> list[Step]:
    scheduler = _SCHEDULERS.get(type(each.anchor))
    return (
        scheduler(context, each.frames[0])
        if scheduler
        else pointwise.schedule(context, each.frames)
    )
