"""The epilogue: what follows a product, evaluated in the registers that hold its sums."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from refuse import index as ix
from refuse.index import ZERO, Index
from refuse.kernel.builder import SCALAR, Builder, lane_variable
from refuse.kernel.statements import Registers, Value
from refuse.kernel.target import SECTOR
from refuse.sched.common import memory
from refuse.sched.common.evaluate import Coordinates, Evaluator
from refuse.sched.common.memory import Access
from refuse.sched.matmul.problem import Corner, Problem
from refuse.sched.reduction.accumulators import Accumulator
from refuse.sched.reduction.split import Workspace, Workspaces

PAIR = lane_variable(2)  # a thread's two neighbouring columns
WORKING_REGISTERS = 32  # for addresses and arithmetic, beside sums and operands

Sinks = Callable[[Index, int], Mapping[Access, Callable[[Value], None]]]


class Epilogue:
    """With split-K it only leaves the sums in a workspace, for the final reduction."""

    def __init__(self, problem: Problem, split_k: int) -> None:
        self.problem, self.written = problem, problem.view.written(problem.space)
        split = problem.products if split_k > 1 else []
        self.workspaces: Workspaces = {
            x: Workspace(Accumulator("add", x.dtype), split_k, x.size) for x in split
        }

    def run(self, evaluator: Evaluator, sums: Sequence[Value], split: Index) -> None:
        b, coords, problem = evaluator.b, evaluator.coords, self.problem
        sums = [b.cast(value, problem.sum_type) for value in sums]
        if not self.workspaces:
            evaluator.results = dict(zip(problem.products, sums, strict=True))
            return evaluator.write(self.written)
        axes = (problem.z, problem.m, problem.n)
        at = ix.flatten([coords.values[var] for var in axes], [var.extent for var in axes])
        for workspace, value in zip(self.workspaces.values(), sums, strict=True):
            state = (b.cast(value, workspace.accumulator.dtype),)
            workspace.write(b, state, split, at, coords.valid, coords.lane.extent)
        return None


class WarpTile:
    """Sixteen rows of a tile, from `corner`, which one warp holds as `count` fragments."""

    def __init__(self, b: Builder, epilogue: Epilogue, corner: Corner, count: int) -> None:
        self.b, self.epilogue, self.problem, self.count = b, epilogue, epilogue.problem, count
        self.split, self.z, m, n = corner
        self.m, self.n = m + b.thread % 32 // 4, n + b.thread % 4 * 2
        self.held: tuple[dict[Access, Registers], ...] = ({}, {})  # for the upper and lower rows

    def coords(self, fragment: Index, half: int) -> Coordinates:
        m, n = self.m + 8 * half, self.n + fragment * 8 + PAIR.index
        return self.problem.coords(self.b, PAIR, z=self.z, m=m, n=n)

    @contextmanager
    def fragments(self, count: int) -> Iterator[Index]:
        with self.b.loop("fragment", count, unrolled=True) as fragment:
            yield fragment

    def operands(self) -> list[Access]:
        """The loads that differ from fragment to fragment."""
        problem = self.problem
        loads = [] if self.epilogue.workspaces else problem.pattern.loads
        return [a for a in loads if a.address.uses(problem.n) and not a.has_lookup]

    def prefetch(self) -> None:
        """Ask for full-size operands while the main loop runs, so that they wait in the cache."""
        b, problem = self.b, self.problem
        for access in self.operands():
            if access.address.uses(problem.m) and access.address.has_stride(problem.n, 1):
                sector, thread = SECTOR // access.buffer.dtype.itemsize, b.thread % 4
                with b.loop("step", max(1, 2 * self.count // sector), unrolled=True) as step:
                    n = self.n - thread * 2 + (step * 4 + thread) * sector
                    for half in range(2):
                        coords = problem.coords(b, SCALAR, z=self.z, m=self.m + 8 * half, n=n)
                        memory.prefetch(b, coords.reading(access), SCALAR)

    def load_ahead(self, available: int) -> None:
        """Load as many operands as there are registers `available` for, the largest first."""
        b, problem = self.b, self.problem
        room = available - WORKING_REGISTERS - 4 * self.count * len(problem.products)
        for access in sorted(self.operands(), key=lambda a: -problem.pattern.bytes[a]):
            halves = 2 if access.address.uses(problem.m) or access.mask else 1
            cost = halves * self.count * max(1, access.buffer.dtype.itemsize // 2)
            if cost > room:
                continue
            room -= cost
            for half in range(halves):
                registers = Registers(access.buffer.dtype, 2, self.count)
                self.held[half][access] = self.held[1][access] = registers
                with self.fragments(self.count) as fragment:
                    source = self.coords(fragment, half).reading(access)
                    b.set(registers, memory.load(b, source, PAIR), fragment)

    def run_epilogue(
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
                coords, own = self.coords(fragment, half), sinks(step, half)
                evaluator = Evaluator(b, problem.view, problem.space, coords, {}, sources, own)
                pairs = [b.pick(value, range(2 * half, 2 * half + 2)) for value in values]
                self.epilogue.run(evaluator, pairs, self.split)
