"""A plan in words."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterator

from refuse.dtypes import SHORT_NAMES
from refuse.ir import Node
from refuse.sched import Schedule
from refuse.sched.context import Step

WIDTH = 100


def report(name: str, schedule: Schedule, min_bytes: int) -> str:
    return "\n".join(_lines(name, schedule, min_bytes))


def amount(nbytes: float) -> str:
    unit = max(0, min(4, (len(str(int(nbytes))) - 1) // 3))
    return f"{nbytes / 1000**unit:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def describe(node: Node) -> str:
    what = getattr(node, "op", None) or type(node).__name__.lower()
    where = f" ({os.path.basename(node.origin.file)}:{node.origin.line})" if node.origin else ""
    return f"{what} {SHORT_NAMES[node.dtype]}{list(node.shape)}{where}"


def _wrapped(text: str) -> str:
    return textwrap.fill(text, WIDTH, initial_indent="  ", subsequent_indent="      ")


def _lines(name: str, schedule: Schedule, min_bytes: int) -> Iterator[str]:
    steps = schedule.steps
    moved = amount(sum(step.bytes_moved for step in steps))
    yield f"{name} on {schedule.target.arch}: {counted(len(steps), 'kernel')}, {moved} moved; the minimum is {amount(min_bytes)}"
    for number, step in enumerate(steps, 1):
        yield ""
        yield from _kernel(number, step)
    if schedule.cuts:
        yield "\nCuts between kernels"
    for cut in schedule.cuts:
        stage = schedule.storage.stages.get(cut.value)
        computed = f" It is computed once because {stage.reason}." if stage else ""
        yield _wrapped(
            f"{describe(cut.value)} goes through memory to {describe(cut.user)}: {cut.reason}.{computed}"
        )


def _kernel(number: int, step: Step) -> Iterator[str]:
    kernel = step.kernel
    launch = f"{counted(kernel.grid, 'block')} of {counted(kernel.block, 'thread')}"
    yield f"Kernel {number}, {kernel.name}: {step.scheduler} scheduler, {launch}, {amount(step.bytes_moved)}"
    for topic, value, reason, _ in step.decisions:
        yield _wrapped(
            f"{topic}: { ({True: 'yes', False: 'no'}[value] if isinstance(value, bool) else value) }, because {reason}"
        )
