"""`Profile`: what each kernel of a plan costs when it runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from refuse.compile import Schedule
from refuse.explain.roofline import roofline
from refuse.jitting import backends
from refuse.jitting.harness import Harness
from refuse.runtime import arrays
from refuse.runtime.program import rounder
from refuse.simulator import Simulator


@dataclass(frozen=True)
class KernelProfile:
    """Real devices give `seconds`. The simulator gives `sectors` and `bank_conflicts` instead."""

    name: str
    bytes_moved: int
    roofline_seconds: float
    seconds: float | None = None
    sectors: int | None = None
    bank_conflicts: int | None = None


@dataclass(frozen=True, repr=False)
class Profile:
    """One record per launch, in order. It prints as a table."""

    name: str
    device: str
    kernels: list[KernelProfile]

    def __repr__(self) -> str:
        if not self.kernels:
            return f"{self.name} on {self.device}: no kernels"
        rows = [_cells(kernel) for kernel in self.kernels]
        table = [list(rows[0]), *(list(row.values()) for row in rows)]
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = [
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table
        ]
        return "\n".join([f"{self.name} on {self.device}", *lines])


def _cells(kernel: KernelProfile) -> dict[str, str]:
    cells = {"kernel": kernel.name, "bytes": f"{kernel.bytes_moved:,}"}
    if kernel.seconds is None:
        counts = {"sectors": kernel.sectors, "bank conflicts": kernel.bank_conflicts}
        return cells | {title: f"{count:,}" for title, count in counts.items()}
    return cells | {
        "time": f"{kernel.seconds * 1e6:,.1f} us",
        "roofline": f"{kernel.roofline_seconds * 1e6:,.1f} us",
        "reached": f"{kernel.roofline_seconds / kernel.seconds:.0%}",
    }


def profile(
    name: str,
    schedule: Schedule,
    device: str,
    given: Sequence[Any],
    scalars: Sequence[Any],
    dynamic: bool,
) -> Profile:
    """Run the kernels one by one, on copies of the arrays that are `given` for the inputs."""
    target, kernels = schedule.target, schedule.kernels
    simulator = Simulator(target, counting=True) if device == "sim" else None
    inputs = {
        schedule.bindings[x].buffer: array
        for x, array in zip(schedule.graph.inputs, given, strict=True)
    }
    numbers = zip(schedule.graph.scalars, scalars, strict=True)
    bench = Harness(
        simulator or backends.emitter(device, target),
        device,
        lambda buffer: (
            arrays.library_of(inputs[buffer]).memory(inputs[buffer]) if buffer in inputs else None
        ),
        {node: rounder(node.dtype)(number) for node, number in numbers},
    )
    records = []
    for k, scheduled in enumerate(kernels):
        work = bench.prepare([scheduled], dynamic)
        record = KernelProfile(
            scheduled.kernel.name, scheduled.bytes_moved, roofline(scheduled, target).seconds
        )
        if simulator:
            work(0)
            counts = simulator.counts[-1]
            record = replace(record, sectors=counts.sectors, bank_conflicts=counts.bank_conflicts)
        else:
            record = replace(record, seconds=bench.seconds(work))
        records.append(record)
        bench.keep_only(buffer for later in kernels[k + 1 :] for buffer in later.kernel.buffers)
    return Profile(name, device, records)
