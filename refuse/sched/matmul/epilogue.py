"""The epilogue of a tensor-core kernel, evaluated where the sums are: in their fragments."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from refuse.index import ZERO, Index
from refuse.kernel.builder import SCALAR, Builder, lane_variable
from refuse.kernel.statements import Registers, Value
from refuse.sched.common import memory
from refuse.sched.common.evaluate import Evaluator, Place
from refuse.sched.common.memory import Access
from refuse.sched.matmul.problem import Corner, Problem

PAIR = lane_variable(2)  # a thread's two neighbouring columns
WORKING_REGISTERS = 32  # for addresses and arithmetic, beside sums and operands

Sinks = Callable[[Index, int], Mapping[Access, Callable[[Value], None]]]


class Strip:
    """Sixteen rows of a tile, from `corner`, which one warp holds as `count` fragments."""

    def __init__(self, b: Builder, problem: Problem, corner: Corner, count: int) -> None:
        self.b, self.problem, self.count = b, problem, count
        self.split, self.z, m, n = corner
        self.m, self.n = m + b.thread % 32 // 4, n + b.thread % 4 * 2
        self.held: tuple[dict[Access, Registers], ...] = ({}, {})  # for the upper and lower rows

    def place(self, fragment: Index, half: int) -> Place:
        m, n = self.m + 8 * half, self.n + fragment * 8 + PAIR.index
        return self.problem.place(self.b, PAIR, z=self.z, m=m, n=n)

    @contextmanager
    def fragments(self, count: int) -> Iterator[Index]:
        with self.b.loop("fragment", count, unrolled=True) as fragment:
            yield fragment

    def operands(self) -> list[Access]:
        """The loads that differ from fragment to fragment."""
        problem = self.problem
        loads = [] if problem.partials else problem.epilogue.loads
        return [a for a in loads if a.address.uses(problem.n) and not a.has_lookup]

    def prefetch(self) -> None:
        """Ask for full-size operands while the main loop runs, so that they wait in the cache."""
        b, problem = self.b, self.problem
        for access in self.operands():
            if access.address.uses(problem.m) and access.address.stride(problem.n) == 1:
                sector, thread = 32 // access.buffer.dtype.itemsize, b.thread % 4
                with b.loop("step", max(1, 2 * self.count // sector), unrolled=True) as step:
                    n = self.n - thread * 2 + (step * 4 + thread) * sector
                    for half in range(2):
                        place = problem.place(b, SCALAR, z=self.z, m=self.m + 8 * half, n=n)
                        memory.prefetch(b, place.reading(access), SCALAR)

    def load_ahead(self, available: int) -> None:
        """Load as many operands as there are registers `available` for, the largest first."""
        b, problem = self.b, self.problem
        room = available - WORKING_REGISTERS - 4 * self.count * len(problem.products)
        for access in sorted(self.operands(), key=lambda a: -problem.epilogue.bytes[a]):
            halves = 2 if access.address.uses(problem.m) or access.mask else 1
            cost = halves * self.count * max(1, access.buffer.dtype.itemsize // 2)
            if cost > room:
                continue
            room -= cost
            for half in range(halves):
                registers = Registers(access.buffer.dtype, 2, self.count)
                self.held[half][access] = self.held[1][access] = registers
                with self.fragments(self.count) as fragment:
                    source = self.place(fragment, half).reading(access)
                    b.set(registers, memory.load(b, source, PAIR), fragment)

    def deliver(
        self,
        sums: Callable[[Index], Sequence[Value]],
        first: Index = ZERO,
        count: int | None = None,
        sinks: Sinks = lambda fragment, half: {},
    ) -> None:
        """Finish `count` fragments from the `first`, whose values for each product `sums` gives."""
        b, problem = self.b, self.problem
        with self.fragments(count or self.count) as step:
            fragment = first + step
            values = sums(fragment)
            for half, held in enumerate(self.held):
                sources = {access: partial(b.get, x, fragment) for access, x in held.items()}
                place, exits = self.place(fragment, half), sinks(step, half)
                evaluator = Evaluator(b, problem.context, problem.frame, place, {}, sources, exits)
                pairs = [b.pick(value, range(2 * half, 2 * half + 2)) for value in values]
                problem.deliver(evaluator, [b.cast(x, problem.sum_type) for x in pairs], self.split)
