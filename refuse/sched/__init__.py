"""Scheduling one segment: its scheduler chooses a configuration, and builds kernels from that."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from refuse import ir
from refuse.errors import ArgumentError, located
from refuse.sched.decisions import PLAIN, Choices, Chooser, Config, topic_of
from refuse.sched.limits import Build, excess, fitted
from refuse.sched.matmul.build import build_matmul
from refuse.sched.matmul.choose import choose_matmul
from refuse.sched.pointwise.build import build_pointwise
from refuse.sched.pointwise.choose import choose_pointwise
from refuse.sched.reduction.build import build_reduction
from refuse.sched.reduction.choose import choose_reduction
from refuse.sched.scan.build import build_scan
from refuse.sched.scan.choose import choose_scan
from refuse.sched.scatter.build import build_scatter
from refuse.sched.scatter.choose import choose_scatter
from refuse.sched.view import ScheduledKernel, SegmentView

Tuner = Callable[[Build], list[ScheduledKernel]]
"""Picks a segment's kernels, given a function that builds them under any choices."""


class Scheduler(NamedTuple):
    choose: Callable[[SegmentView, Chooser], Config]
    build: Callable[[SegmentView, Any], list[ScheduledKernel]]


SCHEDULERS: dict[type, Scheduler] = {  # by the kind of the segment's root
    ir.Pointwise: Scheduler(choose_pointwise, build_pointwise),
    ir.Reduce: Scheduler(choose_reduction, build_reduction),
    ir.Scan: Scheduler(choose_scan, build_scan),
    ir.Matmul: Scheduler(choose_matmul, build_matmul),
    ir.Scatter: Scheduler(choose_scatter, build_scatter),
}


def _chain_scheduler() -> Scheduler:
    """Most programs have no chain, and should not wait for these imports."""
    from refuse.sched.chain import build, choose

    return Scheduler(choose.choose_chain, build.build_chain)


def chains_to_break(views: Sequence[SegmentView], forced: Choices) -> dict[ir.Node, str]:
    """The makers of the chains that do not pay, each with the reason."""
    chains = [view for view in views if view.spaces[0].is_chain]
    if not chains:
        return {}
    from refuse.sched.chain.choose import unprofitable

    return unprofitable(chains, forced)


def schedule_segment(
    view: SegmentView, forced: Choices, tuner: Tuner | None
) -> list[ScheduledKernel]:
    """A segment's kernels, or none if the device could not run them and it should be cut."""
    space, target = view.spaces[0], view.target
    kind = ir.Scan if ir.Scan in map(type, space.members) else type(space.root.node)
    by_root = SCHEDULERS.get(kind, SCHEDULERS[ir.Pointwise])
    scheduler = _chain_scheduler() if space.is_chain else by_root

    def build(
        choices: Choices, reason: str = "", by_user: Choices = forced
    ) -> list[ScheduledKernel]:
        taken = set(map(topic_of, by_user))
        ours = {topic: value for topic, value in choices.items() if topic not in taken}
        reasons = dict.fromkeys(ours, reason) if reason else {}
        own = Chooser({**ours, **by_user}, reasons)
        return scheduler.build(view, scheduler.choose(view, own))

    def checked(choices: Choices, reason: str = "") -> list[ScheduledKernel]:
        kernels = build(choices, reason) if choices else usual
        if found := excess(kernels, target):
            raise ArgumentError(f"cannot force { {**choices, **forced} }: a kernel {found.message}")
        return kernels

    usual = build({})
    if not excess(usual, target):
        return tuner(checked) if tuner else usual
    if forced and not excess(build({}, by_user={}), target):
        return checked({})  # which refuses
    with located(space.root.node.origin):
        return fitted(build, target) if len(view.inside) == 1 else []


def check_topics(forced: Choices, kernels: Sequence[ScheduledKernel]) -> None:
    decisions = [decision for kernel in kernels for decision in kernel.decisions]
    for name in (name for name in forced if name != PLAIN):
        if all(decision.topic != topic_of(name) for decision in decisions):
            topics = sorted({d.topic.replace(" ", "_") for d in decisions if d.others} | {"cut"})
            message = f"cannot force {name!r}: no kernel of this plan makes such a choice"
            raise ArgumentError(message, hint=f"it can be given {', '.join(topics)}")
