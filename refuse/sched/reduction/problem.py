"""A reduction as its choosers see it: its passes, and the memory that they touch."""

from refuse.fusion.placement import IterationSpace
from refuse.sched.common import choose
from refuse.sched.common.accesses import AccessPattern
from refuse.sched.reduction.passes import Pass, sort_into_passes
from refuse.sched.view import SegmentView


class Problem:
    def __init__(self, view: SegmentView, space: IterationSpace) -> None:
        self.view, self.space, self.target = view, space, view.target
        self.passes = sort_into_passes(view, space, online=False)
        self.has_columns = any(work.columns for work in self.passes)
        self.sums = sum(len(work.rows) for work in self.passes)  # of each row
        terms = [each.term for work in self.passes for each in work.rows + work.columns]
        writes = [m for work in self.passes for m in work.writes if m.col == space.col]
        self.pattern = AccessPattern.of(view, space, writes, terms)

    @property
    def is_busy(self) -> bool:
        return choose.is_busy(self.view, self.space, self.pattern)

    @property
    def online_passes(self) -> tuple[Pass, ...]:
        return tuple(sort_into_passes(self.view, self.space, online=True))
