"""A report as plain text."""

import re
import textwrap
from collections.abc import Iterator, Sequence

from refuse.explain.model import NEXT_PART, KernelReport, Report, source_line
from refuse.explain.words import amount, duration, place, printable

WIDTH = 100
MANY_KERNELS = 4  # from here on, a table comes first
MAX_SOURCE_LINES = 12


def as_report(report: Report) -> str:
    return "\n".join(_lines(report))


def table(rows: Sequence[Sequence[str]], alignment: str) -> Iterator[str]:
    """`alignment` has a `<` or a `>` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, alignment, widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip()


def _wrapped(text: str, lead: str = "") -> str:
    """Lines never break between a number and its unit."""
    glued = re.sub(r"(?<=\d) (?=([kMGTP]?(B|FLOP)|[nµm]?s)\b)", "\0", text)
    lines = textwrap.fill(glued, WIDTH, initial_indent=lead, subsequent_indent=" " * len(lead))
    return lines.replace("\0", " ")


def _lines(report: Report) -> Iterator[str]:
    yield f"{report.name} on {report.target.arch}"
    yield _wrapped(report.headline)
    if report.schedule.serves:
        yield _wrapped(printable(report.schedule.serves))
    if len(report.launches) >= MANY_KERNELS:
        yield ""
        yield from _summary(report)
    for launch in report.launches:
        crossings = launch.cuts
        yield ""
        if earlier := report.repeats.get(launch):
            yield f"Kernel {launch.number}, {launch.name}, is like kernel {earlier.number}."
            yield from (_wrapped(crossing.what, "  Cut: ") for crossing in crossings)
            continue
        for crossing in crossings:
            yield _wrapped(f"{crossing.what} {crossing.why}", "Cut: ")
        if crossings:
            yield ""
        yield from _kernel(launch)


def _summary(report: Report) -> Iterator[str]:
    rows = [("", "kernel", "scheduler", "moves", "roofline", "runs", "share")]
    for launch, runs in report.kinds.items():
        scheduled, share = launch.scheduled, runs * launch.seconds / report.seconds
        costs = amount(scheduled.bytes_moved), duration(launch.seconds), str(runs), f"{share:.0%}"
        rows.append((str(launch.number), launch.name, scheduled.scheduler, *costs))
    return table(rows, "><<>>>>")


def _kernel(launch: KernelReport) -> Iterator[str]:
    yield f"Kernel {launch.number}, {launch.name}"
    yield from _source(launch)
    yield _wrapped(f"The {launch.scheduled.scheduler} scheduler launches {launch.shape}.", "  ")
    width = max((len(choice.topic) for choice in launch.scheduled.decisions), default=0)
    for k, part in enumerate(launch.parts):
        if k > 0:
            yield f"  {NEXT_PART}"
        for topic, value, reason, others in part:
            rather = f", not {others[0]}" if others and value not in ("yes", "no") else ""
            yield _wrapped(f"{value}{rather}: {reason}", f"    {topic:{width}}  ")
    yield _wrapped(f"{launch.traffic} {launch.bound}", "  ")


def _source(launch: KernelReport) -> Iterator[str]:
    shown = launch.origins[:MAX_SOURCE_LINES]
    rows = [(place(origin), source_line(origin).strip()) for origin in shown]
    for line in table(rows, "<<"):
        yield f"  {line}" if len(line) + 2 <= WIDTH else f"  {line[: WIDTH - 5]}..."
    if more := len(launch.origins) - len(shown):
        yield f"  and {more} more"
