"""`Profile`: what each kernel of a plan costs when it runs."""

from dataclasses import dataclass, replace
from typing import Any

from refuse.compile import Schedule
from refuse.explain.model import roofline
from refuse.explain.text import table
from refuse.jitting import backends
from refuse.jitting.harness import Harness
from refuse.jitting.kernels import emit_all
from refuse.kernel import Buffer
from refuse.runtime.arrays import library_of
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
    _is_nominal: bool = False  # whether the rooflines are a guess

    def __repr__(self) -> str:
        if not self.kernels:
            return f"{self.name} on {self.device}: no kernels"
        rows = [_cells(kernel, self._is_nominal) for kernel in self.kernels]
        cells = [list(rows[0]), *(list(row.values()) for row in rows)]
        alignment = "<" + ">" * (len(rows[0]) - 1)
        return "\n".join([f"{self.name} on {self.device}", *table(cells, alignment)])


def _cells(kernel: KernelProfile, is_nominal: bool) -> dict[str, str]:
    cells = {"kernel": kernel.name, "bytes": f"{kernel.bytes_moved:,}"}
    if kernel.seconds is None:
        counts = {"sectors": kernel.sectors, "bank conflicts": kernel.bank_conflicts}
        return cells | {title: f"{count:,}" for title, count in counts.items()}
    cells["time"] = f"{kernel.seconds * 1e6:,.1f} us"
    if is_nominal:
        return cells | {"speed": f"{kernel.bytes_moved / kernel.seconds / 1e9:,.1f} GB/s"}
    return cells | {
        "roofline": f"{kernel.roofline_seconds * 1e6:,.1f} us",
        "reached": f"{kernel.roofline_seconds / kernel.seconds:.0%}",
    }


def profile(
    name: str, schedule: Schedule, device: str, given: list[Any], scalars: list[Any], dynamic: bool
) -> Profile:
    """Run the kernels one by one, on copies of the arrays that are `given` for the inputs."""
    graph, target, kernels = schedule.graph, schedule.target, schedule.kernels
    simulator = Simulator(target, counting=True) if device == "sim" else None
    emitter = simulator or backends.emitter(device, target)
    inputs = dict(zip((schedule.bindings[x].buffer for x in graph.inputs), given, strict=True))
    numbers = {x: rounder(x.dtype)(n) for x, n in zip(graph.scalars, scalars, strict=True)}

    def contents(buffer: Buffer) -> Any:
        return library_of(inputs[buffer]).memory(inputs[buffer]) if buffer in inputs else None

    harness = Harness(emitter, device, contents, numbers)
    records = []
    for k, scheduled in enumerate(kernels):
        work = harness.bind([scheduled], emit_all(emitter, dynamic, [scheduled]))
        least = max(roofline(scheduled, target))
        record = KernelProfile(scheduled.kernel.name, scheduled.bytes_moved, least)
        if simulator:
            work(0)
            counts = simulator.counts[-1]
            record = replace(record, sectors=counts.sectors, bank_conflicts=counts.bank_conflicts)
        else:
            record = replace(record, seconds=harness.seconds(work))
        records.append(record)
        harness.keep_only(buffer for later in kernels[k + 1 :] for buffer in later.kernel.buffers)
    return Profile(name, device, records, target.is_nominal)
