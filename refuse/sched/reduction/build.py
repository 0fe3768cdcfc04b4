"""Building a reduction kernel: sums, norms, softmax and their gradients, by rows or columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from refuse import index as ix, sizes as sz
from refuse.fusion.placement import IterationSpace, Role, ScheduledStage
from refuse.index import ZERO, Index, Var
from refuse.ir import Node
from refuse.kernel import statements as st
from refuse.kernel.statements import Value
from refuse.sched.common import memory
from refuse.sched.common.accesses import AccessPattern, traffic
from refuse.sched.common.evaluate import Coordinates, Evaluator
from refuse.sched.common.layout import Layout, RowPart, Sources, Threads
from refuse.sched.common.memory import Access
from refuse.sched.decisions import Config
from refuse.sched.reduction import split
from refuse.sched.reduction.accumulators import RunningState, State
from refuse.sched.reduction.allreduce import all_reduce
from refuse.sched.reduction.online import Reduction
from refuse.sched.reduction.packed import PackedRows
from refuse.sched.reduction.passes import Pass, count_passes
from refuse.sched.reduction.split import FinalConfig, Workspace, Workspaces
from refuse.sched.scan.prefix import RunningScan
from refuse.sched.view import ScheduledKernel, SegmentView

Kept = dict[RowPart, Sources]  # the loads that stay on the chip between passes


@dataclass(frozen=True)
class ReductionConfig(Config):
    space: IterationSpace
    layout: Layout
    passes: tuple[Pass, ...]
    # Where a row stays between passes. In "registers" or "shared" memory the kernel is persistent;
    # from "global" memory it streams the row in each pass.
    memory_space: str
    kept: tuple[Access, ...] = ()  # the loads that stay there
    packed: tuple[Access, ...] = ()  # see PackedRows
    min_blocks_per_sm: int = 0
    merge: FinalConfig | None = None  # between the launches of split rows
    final: FinalConfig | None = None  # for what is complete only when every block has finished


def build_reduction(view: SegmentView, config: ReductionConfig) -> list[ScheduledKernel]:
    """Split rows take a launch for each pass."""
    passes = config.passes
    launches = [passes] if config.layout.splits == 1 else [(work,) for work in passes if work]
    workspaces: Workspaces = {}
    kernels = []
    for own in launches:
        if workspaces and config.merge:
            kernels.append(split.build_merge(view, config.merge, workspaces))
        kernels.append(_RowKernel(view, config, workspaces).build(own))
    if config.final:
        kernels.append(split.build_final(view, config.final, workspaces))
    return kernels


class _RowKernel:
    """One launch that makes some passes over every row."""

    def __init__(self, view: SegmentView, config: ReductionConfig, workspaces: Workspaces) -> None:
        self.view, self.config, self.workspaces = view, config, workspaces
        self.space, self.layout = config.space, config.layout
        self.b = view.builder(self.layout.grid, self.layout.block, config.min_blocks_per_sm)
        self.b.kernel.cluster = self.layout.cluster
        self.threads = Threads(self.b, self.layout)
        self.packed = PackedRows(self.threads, config.packed)
        self.results: dict[Node, Value] = {}
        self.columns: dict[Node, list[RunningState]] = {}  # for each part of the row
        self.peers_run = self.layout.cluster == 1

    def build(self, passes: Sequence[Pass]) -> ScheduledKernel:
        b, view, space, threads, layout = self.b, self.view, self.space, self.threads, self.layout
        patterns = [work.pattern(view, space) for work in passes]
        is_last = passes[-1] is self.config.passes[-1]
        per_row = [m for m in view.written(space) if m.role is Role.ROW and is_last]
        columns = [reduction for work in passes for reduction in work.columns]
        if layout.adjacent:
            b.reread.update(access.buffer for each in patterns for access in each.loads)
        if layout.cluster > 1:
            b.emit(st.Barrier("started"))
        if sz.most(layout.grid_iterations) > 1:
            self._wait_for_peers()
        for reduction in columns:
            self._start_columns(reduction)
        with b.loop("wave", layout.grid_iterations) as wave:
            row = threads.at_row(wave)
            self.results = split.merge_workspaces(threads, row, self.workspaces)
            self.packed.fetch(list(dict.fromkeys(a for each in patterns for a in each.loads)))
            kept = self._keep(threads.parts(row))
            self._prefetch(wave + 1)
            for work, pattern in zip(passes, patterns, strict=True):
                self._make_pass(work, pattern, row, kept, wave)
            self.packed.flush([access for each in patterns for access in each.stores])
            Evaluator(b, view, space, row, self.results).write(per_row, threads.leader)
        for reduction in columns:
            self._write_columns(reduction)

        moved = self._traffic([*patterns, AccessPattern.of(view, space, per_row)])
        name = "norm" if count_passes(self.config.passes) > 1 else "row"
        return view.finish(b, "column" if layout.outer else name, self.config, moved)

    def _keep(self, parts: list[RowPart]) -> Kept:
        """Load the row into its memory space. Peeled ends always go to registers."""
        config, (body, *ends) = self.config, parts
        kept = [access for access in config.kept if access not in config.packed]
        held = {part: part.to_registers(kept) for part in ends}
        load = body.to_shared if config.memory_space == "shared" else body.to_registers
        packed = [access for access in config.kept if access in config.packed]
        return {body: {**load(kept), **body.to_registers(packed, via=self.packed.spot)}, **held}

    def _prefetch(self, wave: Index) -> None:
        """A grid-stride loop has few blocks to hide its latency, so it asks ahead."""
        if sz.most(self.layout.grid_iterations) > 1 and self.config.kept:
            body = self.threads.parts(self.threads.at_row(wave))[0]
            for slot, _ in body.slots():
                coords = body.at(slot)
                for access in self.config.kept:
                    memory.prefetch(self.b, coords.reading(access), coords.lane)

    def _make_pass(
        self, work: Pass, pattern: AccessPattern, row: Coordinates, kept: Kept, wave: Index
    ) -> None:
        b, layout, threads = self.b, self.layout, self.threads
        if not work:
            return
        totals: list[State] = []
        for k, (part, held) in enumerate(kept.items()):
            states = self._sweep(work, pattern, k, part, held)
            if totals:
                pairs = zip(work.rows, totals, states, strict=True)
                states = [each.accumulator.merge(b, old, new) for each, old, new in pairs]
            totals = states
        for col in dict.fromkeys(m.col for m in work.writes if m.col != layout.col):
            self._write_own_columns([m for m in work.writes if m.col == col], col, row)
        if not work.rows:
            return
        self._wait_for_peers()
        own = [(each.accumulator, state) for each, state in zip(work.rows, totals, strict=True)]
        merged = all_reduce(threads, own, wave)
        for reduction, (accumulator, state) in zip(work.rows, merged, strict=True):
            if layout.splits == 1:
                self.results[reduction.member.node] = accumulator.result(b, state)
                continue
            workspace = Workspace(accumulator, layout.splits, layout.row.extent)
            at, mask = row.values[layout.row], ix.require(row.valid, *ix.is_zero(threads.in_row))
            workspace.write(b, state, threads.split, at, mask, row.lane.extent)
            self.workspaces[reduction.member.node] = workspace

    def _sweep(
        self, work: Pass, pattern: AccessPattern, k: int, part: RowPart, held: Sources
    ) -> list[State]:
        """Do a pass's work on part `k` of the row. Returns the state of each reduction."""
        b, layout = self.b, self.layout
        # A GPU reduces each vector at once, which saves registers. A CPU merges its lanes last.
        is_ragged = layout.head is None and not sz.is_multiple(layout.col.extent, layout.lanes)
        at_once = not (b.target.has.serial or layout.outer or is_ragged or layout.lead)
        scans = [RunningScan(self.threads, x) for x in work.scans(self.view, self.space)]
        lanes = 1 if at_once else part.at(ZERO).lane.extent
        sums = [RunningState(b, x.accumulator, x.accumulator.identity(b, lanes)) for x in work.rows]
        early = [a for a in pattern.streamed(layout.col) if a not in held]
        early = [a for a in early if a.address.uses(layout.row) or layout.row.index == ZERO]
        for slot, sources in part.slots(() if layout.adjacent else early):
            coords = part.at(slot)
            sources |= {access: partial(get, slot) for access, get in held.items()}
            sinks = self.packed.sinks(coords)
            evaluator = Evaluator(b, self.view, self.space, coords, self.results, sources, sinks)
            for scan in scans:
                scan.advance(evaluator, slot)
            for reduction, running in zip(work.rows, sums, strict=True):
                if layout.adjacent and (factors := reduction.as_product(evaluator)):
                    running.multiply_add(factors[0], factors[1], coords.guards[layout.col])
                    continue
                state = reduction.state(evaluator, at_once)
                in_order = k == 0 and reduction.position == layout.col.index
                running.add(state, coords.guards[layout.col], in_order=in_order)
            for reduction in work.columns:
                running = self.columns[reduction.member.node][k]
                running.add(reduction.state(evaluator, False), coords.guards[layout.row], slot)
            evaluator.write(m for m in work.writes if m.col == layout.col)
        if layout.outer:
            return [running.get() for running in sums]
        return [running.accumulator.across_lanes(b, running.get()) for running in sums]

    def _write_own_columns(self, members: list[ScheduledStage], col: Var, row: Coordinates) -> None:
        """Members whose rows have another width, such as a padded norm, get a loop of their own."""
        lanes = self.layout.lanes if self.layout.outer else sz.gcd(col.extent, self.layout.lanes)
        threads = Threads(self.b, replace(self.layout, col=col, lanes=lanes, head=None, unroll=1))
        (part,) = threads.parts(row)
        for slot, _ in part.slots():
            Evaluator(self.b, self.view, self.space, part.at(slot), self.results).write(members)

    def _start_columns(self, reduction: Reduction) -> None:
        accumulator = reduction.accumulator
        self.columns[reduction.member.node] = sums = []
        for part in self.threads.parts(self.threads.at_row()):
            blank = accumulator.identity(self.b, part.at(ZERO).lane.extent)
            slots = sz.most(part.iterations) * part.unroll
            sums.append(RunningState(self.b, accumulator, blank, slots))

    def _write_columns(self, reduction: Reduction) -> None:
        """Every row of threads leaves its sums, even one that had no row to reduce."""
        layout, threads, node = self.layout, self.threads, reduction.member.node
        count = layout.groups * layout.thread_rows
        workspace = Workspace(reduction.accumulator, count, layout.col.extent)
        self.workspaces[node] = workspace
        for part, sums in zip(threads.parts(threads.at_row()), self.columns[node], strict=True):
            for slot, _ in part.slots():
                coords = part.at(slot)
                at, mask, lane = coords.values[layout.col], coords.guards[layout.col], coords.lane
                workspace.write(self.b, sums.get(slot), threads.first_row, at, mask, lane.extent)

    def _wait_for_peers(self) -> None:
        if not self.peers_run:
            self.b.emit(st.Barrier("peers"))
            self.peers_run = True

    def _traffic(self, patterns: list[AccessPattern]) -> int:
        loads = [access for each in patterns for access in each.loads]
        moved = traffic(loads) + traffic(access for each in patterns for access in each.stores)
        if self.config.memory_space == "global" and not self.view.target.has.serial:
            large = [each.streamed(self.layout.col) for each in patterns[:-1]]
            moved += sum(map(traffic, large)) - traffic(access for each in large for access in each)
        return moved + sum(workspace.nbytes for workspace in self.workspaces.values())
