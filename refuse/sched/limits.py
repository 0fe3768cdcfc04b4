"""Holding every launch to the limits of its device, whichever scheduler made it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from refuse.errors import ArgumentError, ShapeError
from refuse.kernel import Target
from refuse.sched.view import Build, Choices, Step, alternatives, credit


class Excess(NamedTuple):
    """A launch needs `ratio` times what the device allows."""

    ratio: float
    message: str


def excess(steps: Sequence[Step], target: Target) -> Excess | None:
    """The limit that these launches pass furthest, if they pass any."""
    found = [
        Excess(needed / max(most, 1), f"would need {needed:,} {what}, and may have {most:,}")
        for kernel in (step.kernel for step in steps)
        for needed, most, what in (
            (kernel.block, target.max_block, "threads in a block"),
            (kernel.shared_bytes, target.max_shared_bytes, "B of shared memory"),
            (kernel.cluster, target.max_cluster, "blocks in a cluster"),
            (kernel.grid, target.max_grid, "blocks"),
            (kernel.parameter_bytes, target.parameter_bytes, "B of parameters"),
        )
        if needed > most
    ]
    return max(found, default=None)


def checked(build: Build, choices: Choices, target: Target) -> list[Step]:
    """The launches under choices that the user or the autotuner has made."""
    steps = build(choices)
    if found := excess(steps, target):
        raise ArgumentError(f"cannot force {dict(choices)}: a kernel {found.message}")
    return steps


def fitted(build: Build, choices: Choices, target: Target) -> list[Step]:
    """The launches of a segment that cannot be cut, with its decisions changed until they fit."""
    ours: dict[str, Any] = {}
    steps = build(choices)
    first = excess(steps, target)
    while first and (worst := excess(steps, target)):
        for topic, value in alternatives(steps):
            with suppress(ArgumentError):  # these choices do not go together
                other = build({**ours, topic: value, **choices})
                left = excess(other, target)
                if left is None or left.ratio < worst.ratio:
                    steps, ours[topic] = other, value
                    break
        else:
            hint = "work on the arrays in parts"
            raise ShapeError(f"on {target.arch}, a kernel {first.message}", hint=hint)
        credit(steps, ours, f"left alone, the kernel {first.message}")
    return steps
