"""Building a pointwise kernel: each thread evaluates the results at its own coordinates."""

from collections.abc import Iterator
from dataclasses import dataclass

from refuse import index as ix, sizes as sz
from refuse.fusion.placement import IterationSpace
from refuse.index import Index, Mask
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
    # Horizontal fusion gives each group blocks of its own. Its parts run in the same threads.
    groups: tuple[tuple[Part, ...], ...]

    @property
    def sections(self) -> tuple[tuple[Decision, ...], ...]:
        return self.decisions, *(part.decisions for group in self.groups for part in group)


def build_pointwise(view: SegmentView, config: PointwiseConfig) -> list[ScheduledKernel]:
    grid = sum(group[0].grid for group in config.groups)
    b = view.builder(grid, config.threads, config.min_blocks_per_sm)
    shared_bytes = 0
    for group, (mask, number) in zip(config.groups, _shares(b.block, config), strict=True):
        b.kernel.shared_bytes = 0  # a block has one group's tiles
        with b.when(mask):
            block = b.bind("block", group[0].grid, b.index(number))
            for part in group:
                part.build(b, view, block)
        shared_bytes = max(shared_bytes, b.kernel.shared_bytes)
    b.kernel.shared_bytes = shared_bytes

    parts = [part for group in config.groups for part in group]
    moved = traffic(access for part in parts for access in part.pattern.loads)
    moved += traffic(access for part in parts for access in part.pattern.stores)
    name = "transpose" if any(isinstance(part, Tiles) for part in parts) else "pointwise"
    return [view.finish(b, name, config, moved)]


def _shares(block: Index, config: PointwiseConfig) -> Iterator[tuple[Mask, Index]]:
    """Which blocks each group has, and their numbers in it.

    Groups of one size take turns, so that the cache still has what they share.
    """
    counts = [group[0].grid for group in config.groups]
    take_turns, start = all(sz.same(count, counts[0]) for count in counts), 0
    for k, count in enumerate(counts):
        if take_turns:
            yield ix.within((), block % len(counts) - k, 1), block // len(counts)
        else:
            yield ix.within((), block - start, count), block - start
        start += count
