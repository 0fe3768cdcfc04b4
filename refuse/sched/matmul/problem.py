"""A matmul segment as every main loop sees it: operands to multiply, and an epilogue to run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from refuse import index as ix, ir, sizes as sz
from refuse.concurrency import cached_property
from refuse.dtypes import I32, DType, widened
from refuse.index import Index, Mask, Var, ceil_div, step_of
from refuse.ir import Element, Indices
from refuse.kernel.builder import Builder
from refuse.kernel.statements import Value
from refuse.kernel.target import SECTOR
from refuse.passes.matmul_operands import Axis, runs_along_k
from refuse.sched.common import memory
from refuse.sched.common.accesses import AccessPattern
from refuse.sched.common.evaluate import Coordinates
from refuse.sched.common.memory import Access
from refuse.sched.decisions import Config
from refuse.sched.reduction.split import FinalConfig
from refuse.sched.view import SegmentView

GROUP_ROWS = 16  # of tiles that are swept together, so that a wave's operands share the cache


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


@dataclass(frozen=True)
class Operand:
    """One side of a product, at (z, `side`, k). It is a view or an exact cast of `access`."""

    element: Element
    access: Access
    side: Var  # m for the left operand, n for a right one
    k: Var

    @property
    def stored(self) -> DType:
        return self.access.buffer.dtype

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
    """`products[j][z, m, n] = sum(a[z, m, k] * bs[j][z, k, n])`, for one or two products."""

    def __init__(self, view: SegmentView) -> None:
        (space,) = view.spaces
        self.view = view
        self.products = [node for node in space.members if isinstance(node, ir.Matmul)]
        first = self.products[0]
        *batch, rows, _ = first.shape
        self.z, self.m, self.n = Var("z", math.prod(batch)), Var("m", rows), space.col
        self.k = Var("k", first.depth)
        row = self.z.index * rows + self.m.index
        self.space = space.substitute({space.row: row}, self.m, self.n)
        self.pattern = AccessPattern.of(view, self.space)  # of the epilogue

        lead, k = ix.unflatten(self.z.index, batch), self.k.index
        self.a = self._operand(Element(first.a, (*lead, self.m.index, k)), self.m)
        rights = (Element(product.b, (*lead, k, self.n.index)) for product in self.products)
        self.bs = [self._operand(element, self.n) for element in rights]

    def _operand(self, element: Element, side: Var) -> Operand:
        (access,) = self.view.loads(self.space, [element])
        return Operand(element, access, side, self.k)

    @property
    def operands(self) -> list[Operand]:
        return [self.a, *self.bs]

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

    def coords(self, b: Builder, lane: Var, **at: Index) -> Coordinates:
        """Coordinates for some of z, m, n and k, each guarded by its extent."""
        coords = Coordinates({}, {}, lane)
        for name, value in at.items():
            var = getattr(self, name)
            coords = coords.moved(var, value, memory.merge_lanes((var.extent - 1 - value,), lane))
        return coords

    def operand_coords(
        self, b: Builder, operand: Operand, lane: Var, at: Indices, only: Mask = ()
    ) -> Coordinates:
        z, side, k = at
        coords = self.coords(b, lane, z=z, k=k, **{"m" if operand is self.a else "n": side})
        return coords.moved(self.k, k, ix.require(coords.guards[self.k], *only))

    def read(self, b: Builder, operand: Operand, coords: Coordinates) -> Value:
        """Elements of an operand as they are stored, and zeros past the end of k."""
        value = memory.load(b, coords.reading(operand.access), coords.lane)
        value = b.spread(value, coords.lane.extent)
        return b.select(b.mask(coords.guards[self.k]), value, b.const(0, value.dtype))


@dataclass(frozen=True)
class Tile:
    rows: int
    cols: int  # of each product
    depth_bytes: int = 0  # along k, in one step of the main loop
    warp_rows: int = 0  # for `mma`: the rows of one warp's part
    blocks: int = 1  # for `wgmma`: with two on an SM, one multiplies during the other's epilogue

    def __str__(self) -> str:
        return f"{self.rows}x{self.cols} twice" if self.blocks == 2 else f"{self.rows}x{self.cols}"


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

    @property
    def blocks(self) -> int:
        return self.problem.extents.tiles(self.tile.rows, self.tile.cols) * self.split_k

    @property
    def depth(self) -> int:
        """The elements of k in one step."""
        return self.tile.depth_bytes // self.dtype.itemsize

    @property
    def steps(self) -> int:
        return ceil_div(self.problem.k.extent, self.depth * self.split_k)
