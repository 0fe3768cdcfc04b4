"""What a chain asks of its main loop."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from refuse.ir import Node
from refuse.kernel.builder import Builder
from refuse.sched.chain.problem import ChainConfig, Product
from refuse.sched.chain.sweep import Read, Sweep
from refuse.sched.chain.walk import Step, Tile
from refuse.sched.common.memory import Access
from refuse.sched.matmul.stores import EpilogueStores
from refuse.sched.matmul.sums import Sums


class MainLoop(Protocol):
    b: Builder
    config: ChainConfig
    scores: dict[Node, Sums]
    folded: dict[Node, Sums]
    stores: Sequence[EpilogueStores]
    fed: Mapping[Access, Read] = {}  # loads that wait in shared memory

    def __init__(self, config: ChainConfig) -> None: ...

    def tiles(self) -> AbstractContextManager[Tile]:
        """Loop over the block's tiles of rows."""

    def round(self, tile: Tile, folds: Sequence[Product]) -> AbstractContextManager[None]:
        """Around a tile's steps. After it, `folded` holds the sums of these folds."""

    def make(self, step: Step, sweep: Sweep | None) -> AbstractContextManager[None]:
        """Inside it, `scores` holds the step's elements."""

    def fold(self, step: Step, sweep: Sweep, folds: Sequence[Product]) -> None:
        """Add the sweep's weights, times the step's right operands, to `folded`."""
