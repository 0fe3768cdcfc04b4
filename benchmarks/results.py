"""What was measured: as a table to read, and as JSON to plot."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.cases import Case

PEERS = ("eager", "compile", "xla")
EXPERT = "expert"  # a kernel written by hand, where PyTorch has one


@dataclass
class Result:
    """One case. The dictionaries are keyed by contender: "refuse", a peer, or "copy"."""

    name: str
    function: str
    dtype: str  # of the first operand
    shapes: list[tuple[int, ...]]
    device: str = ""
    nbytes: int = 0  # each input and output once
    microseconds: dict[str, float] = field(default_factory=dict)
    launches: dict[str, int] = field(default_factory=dict)
    kernels: dict[str, dict[str, float]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # the largest, over refuse's tolerance

    @classmethod
    def of(cls, case: Case) -> Result:
        shapes = [operand.shape for operand in case.operands]
        return cls(case.name, case.function.__name__, case.operands[0].dtype, shapes)

    def time(self, contender: str) -> float:
        return self.microseconds.get(contender, math.nan)

    def percent_of_copy(self, contender: str = "refuse") -> float:
        return 100 * self.time("copy") / self.time(contender)

    def speed_up(self) -> float:
        """How many times as fast as the best peer refuse is."""
        peers = [self.time(peer) for peer in (*PEERS, EXPERT) if peer in self.microseconds]
        return min(peers, default=math.nan) / self.time("refuse")


def save(results: Sequence[Result], path: Path) -> None:
    path.write_text(json.dumps([asdict(result) for result in results], indent=1))


def load(path: Path) -> list[Result]:
    return [Result(**fields) for fields in json.loads(path.read_text())]


def geometric_mean(values: Iterable[float]) -> float:
    """Of the values that are not NaN."""
    known = [value for value in values if not math.isnan(value)]
    return statistics.geometric_mean(known) if known else math.nan


def row(label: str, *cells: Any, digits: int = 1) -> str:
    """A line of a table. NaN shows as a dash."""

    def text(cell: Any) -> str:
        if isinstance(cell, float):
            return "-" if math.isnan(cell) else f"{cell:.{digits}f}"
        return str(cell)

    return f"{label:<28}" + "".join(f"{text(cell):>10}" for cell in cells)


def ratio(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.2f}x"


def report_failures(results: Sequence[Result]) -> int:
    """Print what went wrong, and return the exit status: only our own failures count."""
    for result in results:
        for contender, message in result.failures.items():
            print(f"FAILED {result.name}, {contender}: {message}")
    return int(any("refuse" in result.failures for result in results))
