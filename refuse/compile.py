"""From a graph to its launches: segment it, and hand each segment to the scheduler for its kind."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

from refuse import ir
from refuse.errors import ArgumentError
from refuse.fusion.buffers import Storage, lay_out
from refuse.kernel import Buffer, Target
from refuse.passes.cuts import cut_after
from refuse.passes.simplify import simplify
from refuse.passes.writes import trim
from refuse.promotion import narrow
from refuse.sched import limits, matmul
from refuse.sched.pointwise import choose as pointwise
from refuse.sched.reduction import build as reduction
from refuse.sched.reduction import scan
from refuse.sched.sizes import History
from refuse.sched.view import Build, Choices, Context, Step
from refuse.segment import Cut, Segment, segment

Tuner = Callable[[Build], list[Step]]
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
    choices, history = dict(forced or {}), history or History()
    graph = narrow(trim(graph))
    if "cut" in choices:
        graph = cut_after(graph, choices.pop("cut"))
    laid_out = lay_out(simplify(graph, target))
    most_stages: dict[ir.Node, int] = {}  # that may share a kernel with each stage
    for attempt in itertools.count():
        # The segmenter moves the results that overwrite arguments, so it gets a copy.
        storage = replace(laid_out, homes=dict(laid_out.homes), results=list(laid_out.results))
        segmentation = segment(storage, target, most_stages)
        crossing = {cut.value for cut in segmentation.cuts}
        steps, too_large = [], []
        for number, each in enumerate(segmentation.segments):
            inside = {stage.node for stage in each.stages}
            context = Context(storage, target, inside, crossing, {}, history, (attempt, number))
            if launches := _launches(context, each, choices, tuner):
                steps += launches
            else:
                too_large.append(inside)
        if not too_large:
            break
        most_stages |= {node: len(inside) // 2 for inside in too_large for node in inside}
    _check_topics(choices, steps)
    return Schedule(target, storage, steps, segmentation.cuts)


def _launches(context: Context, each: Segment, forced: Choices, tuner: Tuner | None) -> list[Step]:
    """A segment's launches, or none if the device could not run them and it should be cut."""
    target = context.target

    def build(choices: Choices) -> list[Step]:
        own = replace(context, forced=choices, decisions=[])
        if scheduler := _SCHEDULERS.get(type(each.anchor)):
            return scheduler(own, each.frames[0])
        return pointwise.schedule(own, each.frames)

    def checked(choices: Choices) -> list[Step]:
        return limits.checked(build, {**choices, **forced}, target)

    steps = build(forced)
    if not limits.excess(steps, target):
        return tuner(lambda choices: checked(choices) if choices else steps) if tuner else steps
    if forced and not limits.excess(build({}), target):
        return checked({})  # which refuses
    return limits.fitted(build, forced, target) if len(each.stages) == 1 else []


def _check_topics(forced: Choices, steps: list[Step]) -> None:
    decisions = [decision for step in steps for decision in step.decisions]
    for topic in forced.keys() - {decision.topic for decision in decisions}:
        open_topics = sorted({d.topic.replace(" ", "_") for d in decisions if d.others} | {"cut"})
        raise ArgumentError(
            f"cannot force {topic!r}: no kernel of this plan makes such a choice",
            hint=f"it can be given {', '.join(open_topics)}",
        )
