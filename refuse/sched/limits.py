"""Holding every launch to the limits of its device, whichever scheduler made it."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, zip_longest
from typing import Any, NamedTuple, Protocol

from refuse import sizes as sz
from refuse.errors import ArgumentError, ShapeError
from refuse.kernel import Target
from refuse.sched.decisions import Choices
from refuse.sched.view import ScheduledKernel


class Build(Protocol):
    def __call__(self, choices: Choices, reason: str = "") -> list[ScheduledKernel]:
        """A segment's kernels, under choices of our own for which there is this `reason`."""


def alternatives(kernels: Sequence[ScheduledKernel]) -> list[tuple[str, Any]]:
    """Every other choice: first the nearest of each decision, then the next nearest, and so on."""
    queues = [[(d.topic, other) for other in d.others] for k in kernels for d in k.decisions]
    return list(dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*queues)))))


class Excess(NamedTuple):
    """A launch needs `ratio` times what the device allows."""

    ratio: float
    message: str


def excess(kernels: Sequence[ScheduledKernel], target: Target) -> Excess | None:
    """The limit that these launches pass furthest, if they pass any."""
    found = [
        Excess(sz.least(n) / max(most, 1), f"would need {n:,} {what}, and may have {most:,}")
        for kernel in (each.kernel for each in kernels)
        for n, most, what in (
            (kernel.block, target.max_block, "threads in a block"),
            (kernel.shared_bytes, target.max_shared_bytes, "B of shared memory"),
            (kernel.cluster, target.max_cluster, "blocks in a cluster"),
            (kernel.grid, target.max_grid, "blocks"),
            (kernel.parameter_bytes, target.parameter_bytes, "B of parameters"),
            (len(kernel.buffers), target.max_buffers, "buffers"),
        )
        if n > most
    ]
    return max(found, default=None)


def fitted(build: Build, target: Target) -> list[ScheduledKernel]:
    """The kernels of a segment that cannot be cut, with its decisions changed until they fit."""
    ours: dict[str, Any] = {}
    kernels = build(ours)
    first = excess(kernels, target)
    while first and (worst := excess(kernels, target)):
        for topic, value in alternatives(kernels):
            with suppress(ArgumentError):  # these choices do not go together
                other = build({**ours, topic: value}, f"left alone, the kernel {first.message}")
                left = excess(other, target)
                if left is None or left.ratio < worst.ratio:
                    kernels, ours[topic] = other, value
                    break
        else:
            is_about_buffers = any(len(x.kernel.buffers) > target.max_buffers for x in kernels)
            hint = "index by fewer arrays" if is_about_buffers else "work on the arrays in parts"
            raise ShapeError(f"on {target.arch}, a kernel {first.message}", hint=hint)
    return kernels
