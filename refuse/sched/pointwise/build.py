"""Building a pointwise kernel: each thread evaluates the results at its own coordinates."""

from dataclasses import dataclass

from refuse import index as ix, sizes as sz
from refuse.fusion.placement import IterationSpace
from refuse.index import Index
from refuse.kernel.builder import Builder
from refuse.sched.common.accesses import AccessPattern, traffic
from refuse.sched.common.evaluate import Evaluator
from refuse.sched.common.layout import Layout, Threads
from refuse.sched.decisions import Config, Decision
from refuse.sched.pointwise.patches import Patches
from refuse.sched.pointwise.transpose import Tiles
from refuse.sched.view import ScheduledKernel, SegmentView

UNROLLED_ROWS = 16


@dataclass(frozen=True)
class Rows(Config):
    """An iteration space that is visited row by row; a flat one has a single row."""

    space: IterationSpace
    pattern: AccessPattern
    layout: Layout

    @property
    def grid(self) -> int:
        return self.layout.grid

    def build(self, b: Builder, view: SegmentView, block: Index) -> None:
        layout, written = self.layout, view.written(self.space)
        threads, waves = Threads(b, layout, block), layout.grid_iterations
        early = self.pattern.streamed(layout.col)
        with b.loop("wave", waves, unrolled=sz.most(waves) <= UNROLLED_ROWS) as wave:
            for k, part in enumerate(threads.parts(threads.at_row(wave))):
                is_peeled = k > 0
                with b.when(ix.is_zero(threads.split) if is_peeled else ()):
                    for slot, sources in part.slots(early):
                        evaluator = Evaluator(b, view, self.space, part.at(slot), sources=sources)
                        evaluator.write(written)


Part = Rows | Patches | Tiles


@dataclass(frozen=True)
class PointwiseConfig(Config):
    threads: int
    min_blocks_per_sm: int
    # Horizontal fusion gives each group a range of blocks. Its parts run in the same threads.
    groups: tuple[tuple[Part, ...], ...]

    @property
    def sections(self) -> tuple[tuple[Decision, ...], ...]:
        return self.decisions, *(part.decisions for group in self.groups for part in group)


def build_pointwise(view: SegmentView, config: PointwiseConfig) -> list[ScheduledKernel]:
    grid = sum(group[0].grid for group in config.groups)
    b = view.builder(grid, config.threads, config.min_blocks_per_sm)
    start, shared_bytes = 0, 0
    for group in config.groups:
        count, b.kernel.shared_bytes = group[0].grid, 0  # a block has one group's tiles
        with b.when(ix.within((), b.block - start, count)):
            block = b.bind("block", count, b.index(b.block - start))
            for part in group:
                part.build(b, view, block)
        start, shared_bytes = start + count, max(shared_bytes, b.kernel.shared_bytes)
    b.kernel.shared_bytes = shared_bytes

    parts = [part for group in config.groups for part in group]
    moved = traffic(access for part in parts for access in part.pattern.loads)
    moved += traffic(access for part in parts for access in part.pattern.stores)
    name = "transpose" if any(isinstance(part, Tiles) for part in parts) else "pointwise"
    return [view.finish(b, name, config, moved)]
