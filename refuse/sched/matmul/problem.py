"""A matmul segment as every main loop sees it: operands to multiply, and an epilogue to run."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from refuse import index as ix, ir, sizes as sz
from refuse.concurrency import cached_property
from refuse.dtypes import BOOL, I32, U8, DType, widened
from refuse.fusion.placement import IterationSpace
from refuse.index import ZERO, Index, Mask, Var, ceil_div, step_of
from refuse.ir import Element
from refuse.kernel.builder import Builder
from refuse.kernel.statements import Buffer, Value
from refuse.kernel.target import SECTOR
from refuse.passes.matmul_operands import Axis, runs_along_k, stored_base
from refuse.sched.common import memory
from refuse.sched.common.accesses import AccessPattern
from refuse.sched.common.evaluate import Coordinates, Evaluator
from refuse.sched.common.layout import Loaded
from refuse.sched.common.memory import Access
from refuse.sched.decisions import Config
from refuse.sched.reduction.split import FinalConfig
from refuse.sched.view import SegmentView

GROUP_ROWS = 16  # of tiles that are swept together, so that a wave's operands share the cache
NOTHING = Access(Buffer("nothing", I32, range(1)), ZERO)  # what a formula of positions loads


class Corner(NamedTuple):
    """A tile's first element, and which part of k it sums."""

    split: Index
    z: Index
    m: Index
    n: Index


class Extents(NamedTuple):
    z: int
    m: int
    n: int
    k: int

    def tiles(self, rows: int, cols: int) -> int:
        return self.z * ceil_div(self.m, rows) * ceil_div(self.n, cols)


class Place(NamedTuple):
    """Where a slice of an operand starts."""

    z: Index
    side: Index
    k: Index

    def moved(self, side: Index | int, k: Index | int) -> Place:
        return Place(self.z, self.side + side, self.k + k)


def guarded(lane: Var, at: Mapping[Var, Index]) -> Coordinates:
    """Coordinates, each of which is valid below its variable's extent."""
    guards = {var: memory.merge_lanes((var.extent - 1 - at[var],), lane) for var in at}
    return Coordinates({var: at[var] for var in at}, guards, lane)


class Frame(NamedTuple):
    """The variables of a batch of matrices."""

    z: Var
    m: Var
    n: Var

    def coords(self, lane: Var, z: Index, m: Index, n: Index) -> Coordinates:
        return guarded(lane, {self.z: z, self.m: m, self.n: n})


class Formula(NamedTuple):
    """An operand that is computed as it is wanted."""

    view: SegmentView
    space: IterationSpace
    element: Element
    loads: list[Access]


@dataclass(frozen=True)
class Operand:
    """One side of a product, at (`z`, `side`, `k`).

    It is a view or an exact cast of `access`, or else has a `formula`, whose largest load that is.
    """

    access: Access
    z: Var
    side: Var  # m for a left operand, n for a right one
    k: Var
    formula: Formula | None = field(default=None, compare=False)

    def at(self, place: Place) -> dict[Var, Index]:
        return {self.z: place.z, self.side: place.side, self.k: place.k}

    def coords(self, lane: Var, place: Place, only: Mask = ()) -> Coordinates:
        coords = guarded(lane, self.at(place))
        return coords.moved(self.k, place.k, ix.require(coords.guards[self.k], *only))

    def read(self, b: Builder, coords: Coordinates, loaded: Loaded | None = None) -> Value:
        """Its elements as they are stored, and zeros past the end of k. Some may be `loaded`."""
        if self.formula:
            view, space, element, _ = self.formula
            evaluator = Evaluator(b, view, space, coords, sources=loaded or {})
            value = b.cast(evaluator.evaluate(element), self.stored)
        elif loaded:
            value = loaded[self.access]()
        else:
            value = memory.load(b, coords.reading(self.access), coords.lane)
        value = b.spread(value, coords.lane.extent)
        return b.select(b.mask(coords.guards[self.k]), value, b.const(0, value.dtype))

    @property
    def loads(self) -> list[Access]:
        return self.formula.loads if self.formula else [self.access]

    @property
    def stored(self) -> DType:
        """Its type in memory, or the one that it would have there."""
        dtype = self.formula.element.node.dtype if self.formula else self.access.buffer.dtype
        return U8 if dtype == BOOL else dtype

    @cached_property
    def along_k(self) -> bool:
        """Whether memory runs along k, rather than along `side`."""
        return runs_along_k(self.access.address, self.side, self.k)

    @cached_property
    def lines(self) -> int:
        """What a row of a box costs TMA: twice as much if it straddles sectors."""
        pitch = step_of(self.access.address, self.side if self.along_k else self.k)
        return 2 if pitch * self.stored.itemsize % SECTOR else 1


class Problem:
    """`sum(left[z, m, k] * right[z, k, n])`, for one product or for two that share an operand."""

    def __init__(self, view: SegmentView) -> None:
        (space,) = view.spaces
        self.view = view
        self.products = [node for node in space.members if isinstance(node, ir.Matmul)]
        first = self.products[0]
        *batch, rows, _ = first.shape
        self.z, self.m, self.n = Var("z", math.prod(batch)), Var("m", rows), space.col
        self.k, self.frame = Var("k", first.depth), Frame(self.z, self.m, self.n)
        row = self.z.index * rows + self.m.index
        self.space = space.substitute({space.row: row}, self.m, self.n)
        self.pattern = AccessPattern.of(view, self.space)  # of the epilogue

        lead, k = ix.unflatten(self.z.index, batch), self.k.index
        lefts = (Element(x.a, (*lead, self.m.index, k)) for x in self.products)
        rights = (Element(x.b, (*lead, k, self.n.index)) for x in self.products)
        self.lefts = [self._operand(element, self.m) for element in dict.fromkeys(lefts)]
        self.rights = [self._operand(element, self.n) for element in dict.fromkeys(rights)]

    def _operand(self, element: Element, side: Var) -> Operand:
        view, base = self.view, stored_base(element.node)
        pattern = AccessPattern(view.loads(self.space, [element]), [])
        while element.node is not base:
            (element,) = view.needs(element)
        formula = Formula(view, self.space, element, pattern.loads)
        access = pattern.largest or NOTHING
        return Operand(access, self.z, side, self.k, None if view.is_loaded(base) else formula)

    @property
    def operands(self) -> list[Operand]:
        return self.lefts + self.rights

    def sides(self, rows: int, cols: int) -> int:
        """The sides of all operands together, for a tile of this shape."""
        return rows * len(self.lefts) + cols * len(self.rights)

    @property
    def sum_type(self) -> DType:
        return widened(self.products[0].dtype)

    @property
    def extents(self) -> Extents:
        return Extents(self.z.extent, self.m.extent, self.n.extent, self.k.extent)

    def locate(self, b: Builder, number: Value, rows: int, cols: int, splits: int) -> Corner:
        """Where a tile lies. Their order is grouped: down a few rows of tiles, then right."""
        down = ceil_div(self.m.extent, rows)
        columns = (splits, self.z.extent, ceil_div(self.n.extent, cols))
        width = math.prod(columns)
        if sz.most(down) <= GROUP_ROWS:
            split, z, x, y = ix.unflatten(b.bind("tile", width * down, number), (*columns, down))
            return Corner(split, z, y * rows, x * cols)
        tile = b.bind("tile", width * (down + GROUP_ROWS), number)
        top = tile // (GROUP_ROWS * width) * GROUP_ROWS
        at = (tile % (GROUP_ROWS * width), down - top, top)
        offset, left, first = (b.cast(b.index(index), I32) for index in at)
        height = b.let("minimum", left, b.const(GROUP_ROWS, I32))
        column = b.let("quotient", offset, height)
        below = b.let("subtract", offset, b.let("multiply", column, height))
        y = b.bind("down", down, b.let("add", first, below))
        split, z, x = ix.unflatten(b.bind("column", width, column), columns)
        return Corner(split, z, y * rows, x * cols)


@dataclass(frozen=True)
class Tile:
    rows: int
    cols: int  # of each product
    depth_bytes: int = 0  # along k, in one step of the main loop
    warp_rows: int = 0  # for `mma`: the rows of one warp's part
    blocks: int = 1  # for `wgmma`: with two on an SM, one multiplies during the other's epilogue
    cluster: int = 1  # for `wgmma`: a pair of tiles, one above the other, share their right operand

    def __str__(self) -> str:
        how = " twice" if self.blocks == 2 else " paired" if self.cluster == 2 else ""
        return f"{self.rows}x{self.cols}{how}"

    def count(self, extents: Extents) -> int:
        return extents.tiles(self.rows * self.cluster, self.cols) * self.cluster


class StagedStores(NamedTuple):
    """The results that leave a `wgmma` kernel through shared memory. See `stores`."""

    axes: Mapping[Access, list[Axis] | None] = {}  # those of a tensor map, if TMA takes it
    slabs: int = 1  # per warp and result


@dataclass(frozen=True)
class MatmulConfig(Config):
    problem: Problem
    main_loop: str
    dtype: DType  # in which it multiplies
    tile: Tile
    split_k: int  # how many blocks share a tile, each summing a part of k
    min_blocks_per_sm: int
    stages: int = 2  # of the pipeline that brings operands to shared memory
    stores: StagedStores = StagedStores()
    final: FinalConfig | None = None  # which adds up the parts of split-K
    teams: int = 1  # of a block's threads, each of which makes the whole tile for its share of k

    @property
    def parts(self) -> int:
        return self.split_k * self.teams

    @property
    def blocks(self) -> int:
        return self.tile.count(self.problem.extents) * self.split_k

    @property
    def depth(self) -> int:
        """The elements of k in one step."""
        return self.tile.depth_bytes // self.dtype.itemsize

    @property
    def steps(self) -> int:
        return ceil_div(self.problem.k.extent, self.depth * self.split_k)

    def places(self, corner: Corner, step: Index) -> list[Place]:
        """Where each operand's slice lies, in one step of a tile's loop."""
        k = (corner.split * self.steps + step) * self.depth
        sides = [corner.m if x.side is self.problem.m else corner.n for x in self.problem.operands]
        return [Place(corner.z, side, k) for side in sides]
