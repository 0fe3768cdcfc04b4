"""The epilogue: what follows a product, evaluated in the registers that hold its sums."""

from collections.abc import Sequence

from refuse import index as ix
from refuse.index import Index
from refuse.kernel.builder import SCALAR
from refuse.kernel.statements import Value
from refuse.kernel.target import SECTOR
from refuse.sched.common import memory
from refuse.sched.common.evaluate import Coordinates, Evaluator
from refuse.sched.common.memory import Access
from refuse.sched.matmul.problem import Corner, Problem
from refuse.sched.matmul.stores import EpilogueStores
from refuse.sched.matmul.sums import WORKING_REGISTERS, LoadsAhead, Sums
from refuse.sched.reduction.accumulators import Accumulator
from refuse.sched.reduction.split import Workspace, Workspaces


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
            evaluator.write(self.written)
            return
        axes = (problem.z, problem.m, problem.n)
        at = ix.flatten([coords.values[var] for var in axes], [var.extent for var in axes])
        for workspace, value in zip(self.workspaces.values(), sums, strict=True):
            state = (b.cast(value, workspace.accumulator.dtype),)
            workspace.write(b, state, split, at, coords.valid, coords.lane.extent)


class WarpTile:
    """A warp's part of the tile at `corner`, which it holds as fragments of each product."""

    def __init__(self, epilogue: Epilogue, corner: Corner, sums: Sequence[Sums]) -> None:
        self.epilogue, self.problem, self.corner = epilogue, epilogue.problem, corner
        self.sums, self.b, self.share = sums, sums[0].b, sums[0].share
        self.ahead = LoadsAhead(sums[0])

    def coords(self, slot: Index, row: int) -> Coordinates:
        (_, z, m, n), share = self.corner, self.share
        column = n + share.column + slot * share.stride
        return self.problem.frame.coords(share.lane, z, m + share.rows[row], column)

    def operands(self) -> list[Access]:
        """The loads that differ from fragment to fragment."""
        problem = self.problem
        loads = [] if self.epilogue.workspaces else problem.pattern.loads
        return [a for a in loads if a.address.uses(problem.n) and not a.has_lookup]

    def prefetch(self) -> None:
        """Ask for full-size operands while the main loop runs, so that they wait in the cache."""
        b, problem, (_, z, m, n) = self.b, self.problem, self.corner
        for access in self.operands():
            if access.address.uses(problem.m) and access.address.has_stride(problem.n, 1):
                sector = SECTOR // access.buffer.dtype.itemsize
                steps = max(1, 2 * self.sums[0].count // sector)
                with b.loop("step", steps, unrolled=True) as step:
                    column = n + (step * 4 + b.thread % 4) * sector
                    for row in self.share.rows:
                        coords = problem.frame.coords(SCALAR, z, m + row, column)
                        memory.prefetch(b, coords.reading(access), SCALAR)

    def load_ahead(self, available: int) -> None:
        """Load as many operands as there are registers `available` for, the largest first."""
        room = available - WORKING_REGISTERS - sum(4 * each.count for each in self.sums)
        operands = sorted(self.operands(), key=lambda a: -self.problem.pattern.bytes[a])
        self.ahead.load(operands, self.problem.m, self.coords, room)

    def run_epilogue(self, stores: EpilogueStores | None = None) -> None:
        b, problem = self.b, self.problem
        stores = stores or EpilogueStores(b, problem.frame)
        for slot, row, sinks in stores.sweep(self.sums[0], self.corner):
            coords, sources = self.coords(slot, row), self.ahead.sources(slot, row)
            evaluator = Evaluator(b, problem.view, problem.space, coords, {}, sources, sinks)
            sums = [each.get(slot, row) for each in self.sums]
            self.epilogue.run(evaluator, sums, self.corner.split)
