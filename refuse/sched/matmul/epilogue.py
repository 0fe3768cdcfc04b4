"""The epilogue of a tensor-core kernel, evaluated where the sums are: in their fragments."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from refuse.index import ZERO, Index
from refuse.kernel.statements import Registers, Value
from refuse.sched import memory
from refuse.sched.builder import SCALAR, Builder, lane_variable
from refuse.sched.evaluate import Evaluator, Place
from refuse.sched.matmul.problem import Problem
from refuse.sched.memory import Access

PAIR = lane_variable(2)  # a thread's two neighbouring columns
SPARE_REGISTERS = 72  # what a thread has left for operands, beside its sums and its addresses

Sinks = Callable[[Index, int], Mapping[Access, Callable[[Value], None]]]


class Strip:
    """Sixteen rows of a tile, from (`z`, `m`, `n`), which one warp holds as `count` fragments."""

    def __init__(
        self, b: Builder, problem: Problem, z: Index, m: Index, n: Index, count: int
    ) -> None:
        self.b, self.problem, self.z, self.count = b, problem, z, count
        self.m, self.n = m + b.thread % 32 // 4, n + b.thread % 4 * 2
        self.held: dict[tuple[Access, int], Registers] = {}

    def place(self, fragment: Index, half: int) -> Place:
        return self.problem.place(
            PAIR, z=self.z, m=self.m + 8 * half, n=self.n + fragment * 8 + PAIR.index
        )

    @contextmanager
    def fragments(self, count: int) -> Iterator[Index]:
        with self.b.loop("fragment", count, unrolled=True) as fragment:
            yield fragment

    def operands(self) -> list[Access]:
        """The loads that differ from fragment to fragment."""
        problem = self.problem
        loads = [] if problem.partials else problem.epilogue.loads
        return [
            a
            for a in loads
            if a.address.uses(problem.n) and not any(i.has_lookup for i in (a.address, *a.mask))
        ]

    def prefetch(self) -> None:
        """Ask for full-size operands while the main loop runs, so that they wait in the cache."""
        for access in self.operands():
            if access.address.uses(self.problem.m) and access.address.stride(self.problem.n) == 1:
                sector = 32 // access.buffer.dtype.itemsize
                thread = self.b.thread % 4
                with self.b.loop("step", max(1, 2 * self.count // sector), unrolled=True) as step:
                    n = self.n - thread * 2 + (step * 4 + thread) * sector
                    for half in range(2):
                        place = self.problem.place(SCALAR, z=self.z, m=self.m + 8 * half, n=n)
                        memory.prefetch(self.b, place.reading(access), SCALAR)

    def load_ahead(self) -> None:
        """Load as many operands as there are registers for, the largest first."""
        room = SPARE_REGISTERS + 128 - 4 * self.count * len(self.problem.products)
        for access in sorted(self.operands(), key=lambda a: -self.problem.epilogue.bytes[a]):
            halves = 2 if access.address.uses(self.problem.m) or access.mask else 1
            cost = halves * self.count * max(1, access.buffer.dtype.itemsize // 2)
            if cost > room:
                continue
            room -= cost
            for half in range(2):
                registers = self.held[access, half] = (
                    Registers(access.buffer.dtype, 2, self.count)
                    if half < halves
                    else self.held[access, 0]
                )
                if half < halves:
                    with self.fragments(self.count) as fragment:
                        self.b.set(
                            registers,
                            memory.load(self.b, self.place(fragment, half).reading(access), PAIR),
                            fragment,
                        )

    def deliver(
        self,
        sums: Callable[[Index], Sequence[Value]],
        split: Index,
        first: Index = ZERO,
        count: int | None = None,
        sinks: Sinks = lambda fragment, half: {},
    ) -> None:
        """Finish `count` fragments from the `first`, whose values for each product `sums` gives."""
        b, problem = self.b, self.problem
        with self.fragments(count or self.count) as step:
            fragment = first + step
            values = sums(fragment)
            for half in range(2):
                sources = {
                    a: partial(b.get, r, fragment) for (a, h), r in self.held.items() if h == half
                }
                evaluator = Evaluator(
                    b, problem.context, self.place(fragment, half), {}, sources, sinks(step, half)
                )
                pairs = [b.pick(value, range(2 * half, 2 * half + 2)) for value in values]
                problem.deliver(
                    evaluator, [b.cast(pair, problem.sum_type) for pair in pairs], split
                )
