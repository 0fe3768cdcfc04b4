"""From a graph to its launches: segment it, and hand each segment to the scheduler for its kind."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from refuse import ir
from refuse.boundaries import cut_after
from refuse.errors import ArgumentError
from refuse.kernel import Buffer, Target
from refuse.promotion import narrow
from refuse.sched import matmul, pointwise, reduction, scan
from refuse.sched.context import Context, Step
from refuse.sched.history import History
from refuse.segment import Cut, segment
from refuse.simplify import simplify
from refuse.storage import Storage, lay_out
from refuse.writes import trim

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
    graph: ir.Graph,
    target: Target,
    forced: Choices | None = None,
    tuner: Tuner | None = None,
    history: History | None = None,
) -> Schedule:
    """`forced` choices hold for every kernel that meets them. A `tuner` adds some per segment.

    Graphs that share a `history` get kernels that also serve other sizes, where sizes change.
    """
    choices = dict(forced or {})
    graph = narrow(trim(graph))
    if "cut" in choices:
        graph = cut_after(graph, choices.pop("cut"))
    storage = lay_out(simplify(graph, target))
    segmentation = segment(storage, target)
    crossing = {cut.value for cut in segmentation.cuts}

    def build(number: int, more: Choices) -> list[Step]:
        each = segmentation.segments[number]
        inside = {stage.node for stage in each.stages}
        sizes = (history or History(), number)
        context = Context(storage, target, inside, crossing, {**more, **choices}, *sizes)
        if scheduler := _SCHEDULERS.get(type(each.anchor)):
            return scheduler(context, each.frames[0])
        return pointwise.schedule(context, each.frames)

    steps = []
    for number in range(len(segmentation.segments)):
        steps += tuner(partial(build, number)) if tuner else build(number, {})
    _check_topics(choices, steps)
    return Schedule(target, storage, steps, segmentation.cuts)


def _check_topics(forced: Choices, steps: list[Step]) -> None:
    decisions = [decision for step in steps for decision in step.decisions]
    for topic in forced.keys() - {decision.topic for decision in decisions}:
        open_topics = sorted({d.topic.replace(" ", "_") for d in decisions if d.others} | {"cut"})
        raise ArgumentError(
            f"cannot force {topic!r}: no kernel of this plan makes such a choice",
            hint=f"it can be given {', '.join(open_topics)}",
        )
