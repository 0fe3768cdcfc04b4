"""What compiled functions did: which kernels were ours, and which ops were left to PyTorch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from refuse.explain import Plan
from refuse.frontends.torch.region import WATCHERS, Compiled, Region
from refuse.jitting.plans import Entry

OPEN: list[Report] = []


class Report:
    """Records all that runs through the back end, on any thread, inside a `with` block."""

    def __init__(self) -> None:
        self._fallbacks: Counter[tuple[str, str]] = Counter()
        self._replays = 0
        self._calls: Counter[tuple[Region, Entry[Compiled]]] = Counter()
        self._plans: dict[tuple[Region, Entry[Compiled]], Plan] = {}

    def __enter__(self) -> Report:
        OPEN.append(self)
        WATCHERS.append(self._watch)
        return self

    def __exit__(self, *exception: object) -> None:
        OPEN.remove(self)
        WATCHERS.remove(self._watch)

    def _watch(self, region: Region, entry: Entry[Compiled]) -> None:
        self._calls[region, entry] += 1

    @property
    def fallbacks(self) -> dict[tuple[str, str], int]:
        """How often PyTorch ran each op, by the op's name and the reason."""
        return dict(self._fallbacks.most_common())

    @property
    def plans(self) -> dict[Plan, int]:
        """How often each of our plans ran, in the order of their first runs."""
        for call in self._calls:
            if call not in self._plans:
                region, entry = call
                schedule = region.plans.review(entry)
                self._plans[call] = Plan(f"region {len(self._plans) + 1}", schedule)
        return {self._plans[call]: count for call, count in self._calls.items()}

    def __str__(self) -> str:
        plans, fallbacks = self.plans, self.fallbacks
        launches = sum(len(plan.kernels) * count for plan, count in plans.items())
        lines = [f"Kernels launched by refuse: {launches}"]
        for plan, count in plans.items():
            lines.append(f"{count:6} x {', '.join(kernel.name for kernel in plan.kernels)}")
        lines.append(f"Ops left to PyTorch: {sum(fallbacks.values())}")
        lines += [f"{count:6} x {op}: {reason}" for (op, reason), count in fallbacks.items()]
        if self._replays:
            lines.append(f"CUDA graphs replayed: {self._replays}")
        return "\n".join(lines)


@contextmanager
def set_aside() -> Iterator[Report]:
    """Records what a CUDA graph is to do. The reports that are open learn of it at each replay."""
    before = {each: (each._fallbacks.copy(), each._calls.copy()) for each in OPEN}
    try:
        with Report() as own:
            yield own
    finally:
        for each, counts in before.items():
            each._fallbacks, each._calls = counts


def repeat(recorded: Report) -> None:
    for each in OPEN:
        each._fallbacks.update(recorded._fallbacks)
        each._calls.update(recorded._calls)
        each._replays += 1
