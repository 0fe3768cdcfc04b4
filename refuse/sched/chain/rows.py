"""A thread's rows of one tile: their results so far, and the stores that end the tile."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from refuse import index as ix
from refuse.index import ZERO, Index
from refuse.ir import Node
from refuse.kernel.builder import SCALAR
from refuse.kernel.statements import Value
from refuse.sched.chain.problem import ChainConfig
from refuse.sched.chain.walk import Tile
from refuse.sched.common.evaluate import Coordinates, Evaluator
from refuse.sched.matmul.problem import Corner, Frame, guarded
from refuse.sched.matmul.stores import EpilogueStores
from refuse.sched.matmul.sums import Share, Sums
from refuse.sched.reduction.accumulators import Accumulator, State
from refuse.sched.reduction.split import Workspace, Workspaces


@dataclass
class Rows:
    """A thread's rows of one tile, and all that is known about them so far."""

    config: ChainConfig
    tile: Tile
    z: Index
    scores: Mapping[Node, Sums]  # what the makers leave, in each step
    folded: Mapping[Node, Sums]
    stores: Sequence[EpilogueStores]  # of the frame, and of what follows the folds
    workspaces: Workspaces

    def __post_init__(self) -> None:
        self.b, self.chain = self.tile.b, self.config.chain
        self.sums = next(iter(self.scores.values()))
        self.share = self.sums.share
        self.numbers = range(len(self.share.rows))
        self.lane = self.share.lane if self.share.rows[0].per_lane else SCALAR  # of a row's values
        self.results: list[dict[Node, Value]] = [{} for _ in self.numbers]
        # For each fold: how to finish it, and what else belongs to the state of each row.
        self.fold_states: dict[Node, tuple[Accumulator, list[State]]] = {}

    def at_row(self, row: int) -> Coordinates:
        z, m, _ = self.chain.frame
        return guarded(self.lane, {z: self.z, m: self.tile.m + self.share.rows[row]})

    def at(self, frame: Frame, share: Share, start: Index, slot: Index, row: int) -> Coordinates:
        column = start + share.column + slot * share.stride
        return frame.coords(share.lane, self.z, self.tile.m + share.rows[row], column)

    def evaluator(self, coords: Coordinates, row: int, more: Mapping[Node, Value]) -> Evaluator:
        results = {**self.results[row], **more}
        return Evaluator(self.b, self.chain.view, self.chain.space, coords, results)

    def corner(self, column: Index) -> Corner:
        return Corner(self.tile.split, self.z, self.tile.m, column)

    def keep(self, node: Node, accumulator: Accumulator, state: State, row: int) -> None:
        """A row's reduction is complete, or else this block's part of it is."""
        if self.config.splits == 1:
            self.results[row][node] = accumulator.result(self.b, state)
        else:
            coords = self.at_row(row)
            self._leave(node, accumulator, state, coords, ix.require(coords.valid, *self._leader))

    @property
    def _leader(self) -> ix.Mask:
        return ix.is_zero(self.b.thread % (1 << len(self.share.distances)))

    def _leave(
        self, node: Node, accumulator: Accumulator, state: State, coords: Coordinates, mask: ix.Mask
    ) -> None:
        axes = [var for var in self.chain.folded if var in coords.values]
        at = ix.flatten([coords.values[var] for var in axes], [var.extent for var in axes])
        repeat = 1 if node in self.folded else self.chain.folded.n.extent
        workspace = Workspace(accumulator, self.config.splits, node.size, repeat)
        workspace = self.workspaces.setdefault(node, workspace)
        workspace.write(self.b, state, self.tile.split, at, mask, coords.lane.extent)

    def finish(self) -> None:
        """Store the rows' own results, and what follows from the folds."""
        b, chain, is_whole = self.b, self.chain, self.config.splits == 1
        if is_whole:
            for row in self.numbers:
                self.evaluator(self.at_row(row), row, {}).write(chain.per_row, self._leader)
        if not self.folded:
            return
        first = next(iter(self.folded.values()))
        for slot, row, sinks in self.stores[1].sweep(first, self.corner(ZERO)):
            coords, totals = self.at(chain.folded, first.share, ZERO, slot, row), {}
            for node, (accumulator, rest) in self.fold_states.items():
                state = (*rest[row], b.cast(self.folded[node].get(slot, row), accumulator.dtype))
                if is_whole:
                    totals[node] = accumulator.result(b, state)
                else:
                    self._leave(node, accumulator, state, coords, coords.valid)
            if is_whole:
                replace(self.evaluator(coords, row, totals), sinks=sinks).write(chain.after_fold)
