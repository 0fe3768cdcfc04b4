"""Split reductions: blocks leave partial states in a workspace, and a later launch merges them."""

from dataclasses import dataclass, field, replace

from refuse import index as ix, sizes as sz
from refuse.fusion.placement import IterationSpace
from refuse.index import ZERO, Index, Mask, ceil_div
from refuse.ir import Node
from refuse.kernel import Buffer
from refuse.kernel.builder import Builder, lane_variable
from refuse.kernel.statements import Value
from refuse.sched.common import memory
from refuse.sched.common.accesses import AccessPattern
from refuse.sched.common.evaluate import Coordinates, Evaluator
from refuse.sched.common.layout import Layout, Threads
from refuse.sched.common.memory import Access
from refuse.sched.decisions import Config
from refuse.sched.reduction.accumulators import Accumulator, RunningState, State
from refuse.sched.reduction.allreduce import Partial, all_reduce
from refuse.sched.view import ScheduledKernel, SegmentView


@dataclass
class Workspace:
    """Global memory in which one launch leaves `parts` states of each of `count` results.

    The fields of a state that have one dtype share a buffer, since a launch may bind only a few.
    """

    accumulator: Accumulator
    parts: int
    count: int
    repeat: int = 1  # how many results of the final reduction each of them serves
    fields: list[tuple[Buffer, int]] = field(default_factory=list)  # and where in it each starts

    @property
    def is_whole(self) -> bool:
        return sz.same(self.parts, 1)

    @property
    def pitch(self) -> int:
        return ceil_div(self.count, 4) * 4 if sz.most(self.count) > 1 else 1  # to align vectors

    @property
    def nbytes(self) -> int:
        return sum(self.parts * self.count * buffer.dtype.itemsize for buffer, _ in self.fields)

    def write(
        self, b: Builder, state: State, part: Index, at: Index, mask: Mask, lanes: int
    ) -> None:
        if not self.fields:
            dtypes, length = [x.dtype for x in state], self.parts * self.pitch
            spans = {x: sz.span(0, dtypes.count(x) * length) for x in dtypes}
            buffers = {x: Buffer("partials", x, span, workspace=True) for x, span in spans.items()}
            self.fields = [(buffers[x], dtypes[:k].count(x) * length) for k, x in enumerate(dtypes)]
        address = part * self.pitch + at
        for (buffer, start), value in zip(self.fields, state, strict=True):
            memory.store(b, Access(buffer, address + start, mask), value, lane_variable(lanes))

    def load(
        self, threads: Threads, row: Coordinates, part: Index = ZERO, only: Mask = ()
    ) -> State:
        address = part * self.pitch + row.values[threads.layout.row] // self.repeat
        mask = ix.require(only, *row.valid)
        accesses = (Access(buffer, address + start, mask) for buffer, start in self.fields)
        return tuple(memory.load(threads.b, access, row.lane) for access in accesses)

    def read(self, threads: Threads, row: Coordinates, before: Index | None = None) -> Partial:
        """A row's threads divide its parts, or those `before` one. Follow with `all_reduce`."""
        b, per_row, lanes = threads.b, threads.layout.threads_per_row, row.lane.extent
        identity = tuple(b.spread(value, lanes) for value in self.accumulator.identity(b, lanes))
        running = RunningState(b, self.accumulator, identity)
        each = ceil_div(self.parts, per_row)
        unroll = min(sz.most(each), 2 * b.target.loads_in_flight)
        with b.loop("loop", ceil_div(each, unroll)) as first, b.loop("step", unroll, True) as step:
            part = (first * unroll + step) * per_row + threads.in_row
            wanted = () if before is None else (before - 1 - part,)
            exists = ix.require(wanted, *ix.below(part, self.parts))
            running.add(self.load(threads, row, part, exists), exists)
        return self.accumulator, running.get()


Workspaces = dict[Node, Workspace]


def merge_workspaces(
    threads: Threads, row: Coordinates, workspaces: Workspaces
) -> dict[Node, Value]:
    """The results whose parts an earlier launch has left."""
    states = _merged(threads, row, workspaces)
    return {node: workspaces[node].accumulator.result(threads.b, x) for node, x in states.items()}


def _merged(threads: Threads, row: Coordinates, workspaces: Workspaces) -> dict[Node, State]:
    whole = {node: x.load(threads, row) for node, x in workspaces.items() if x.is_whole}
    parted = {node: x.read(threads, row) for node, x in workspaces.items() if node not in whole}
    merged = all_reduce(threads, list(parted.values())) if parted else []
    return whole | {node: state for node, (_, state) in zip(parted, merged, strict=True)}


@dataclass(frozen=True)
class FinalConfig(Config):
    """The final reduction. Its rows are the results, and its members what follows from them."""

    space: IterationSpace
    layout: Layout
    min_blocks_per_sm: int
    stored_where: dict[Node, Mask] = field(default_factory=dict)  # if several results share it


def build_final(view: SegmentView, config: FinalConfig, workspaces: Workspaces) -> ScheduledKernel:
    space, layout = config.space, config.layout
    b = view.builder(layout.grid, layout.block, config.min_blocks_per_sm)
    threads = Threads(b, layout)
    row = threads.at_row()
    results = merge_workspaces(threads, row, workspaces)
    evaluator = Evaluator(b, view, space, row, results)
    evaluator.write(view.written(space), threads.leader, config.stored_where)
    moved = AccessPattern.of(view, space).traffic + sum(x.nbytes for x in workspaces.values())
    scheduled = view.finish(b, "finish", config, moved, [space])
    b.kernel.name = f"finish_{b.kernel.name}"
    return scheduled


def build_merge(view: SegmentView, config: FinalConfig, workspaces: Workspaces) -> ScheduledKernel:
    """Merge the parts once, between two passes, and leave whole states in their place."""
    layout = config.layout
    b = view.builder(layout.grid, layout.block, config.min_blocks_per_sm)
    threads = Threads(b, layout)
    row, parted = threads.at_row(), {n: x for n, x in workspaces.items() if not x.is_whole}
    at, mask = row.values[layout.row], ix.require(row.valid, *threads.leader)
    for node, state in _merged(threads, row, parted).items():
        workspaces[node] = Workspace(parted[node].accumulator, 1, parted[node].count)
        workspaces[node].write(b, state, ZERO, at, mask, row.lane.extent)
    moved = sum(x.nbytes + workspaces[node].nbytes for node, x in parted.items())
    scheduled = view.finish(b, "merge", config, moved)
    b.kernel.name = f"merge_{b.kernel.name}"
    return replace(scheduled, segment_nodes=[])
