"""The main loop for sm_90a: the copy engine (TMA) feeds whole warpgroups, which run `wgmma`.

One block stays on each SM and takes tile after tile. Its last warpgroup fetches operands, so the
next tile's first steps arrive during this tile's epilogue.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from refuse import index as ix
from refuse.dtypes import I32, U8, DType, is_half
from refuse.index import ZERO, Index, Var
from refuse.kernel import Buffer, tensor
from refuse.kernel.statements import Registers, Value
from refuse.kernel.target import H100
from refuse.kernel.tensor import ROW_BYTES, WARPGROUP
from refuse.operands import Axis, as_boxes
from refuse.sched import memory
from refuse.sched.accumulators import working_type
from refuse.sched.builder import Builder
from refuse.sched.context import Step
from refuse.sched.layout import ceil_div
from refuse.sched.matmul.epilogue import PAIR, Strip
from refuse.sched.matmul.problem import Operand, Problem
from refuse.sched.memory import Access

BAND = 16  # rows of tiles that are swept together, so that a wave's operands share the cache
SLAB = 16 * 64  # 16-bit items that a warp sends off at once
MAX_STAGES = 8

# The costs that choose a tile, in cycles of one SM.
PRODUCTS_PER_CYCLE = 2048  # of 16-bit floats
LOADED_PER_CYCLE = 56  # bytes, from the L2 cache
STORED_PER_CYCLE = 48
TILE_CYCLES = 700  # to drain the tensor cores and fill them again
LAUNCH_CYCLES = 5000


class Tile(NamedTuple):
    rows: int
    cols: int  # of each product

    def __str__(self) -> str:
        return f"{self.rows}x{self.cols}"


def _axes(problem: Problem, access: Access, fast: Var, slow: Var, rows: int) -> list[Axis] | None:
    buffer = access.buffer
    found = as_boxes(
        access.address, buffer.misalignment, buffer.dtype.itemsize, fast, slow, rows, problem.z
    )
    return None if access.mask else found


def _operand_axes(problem: Problem, operand: Operand) -> list[Axis] | None:
    fast, slow = (operand.k, operand.side) if operand.along_k else (operand.side, operand.k)
    return (
        _axes(problem, operand.access, fast, slow, 64)
        if operand.access.address.stride(operand.k)
        else None
    )


def obstacle(problem: Problem, dtype: DType) -> str | None:
    """Why this main loop cannot be used, if it cannot."""
    if problem.context.target.arch != "sm_90a":
        return f"{problem.context.target.arch} has no wgmma"
    for operand in problem.operands:
        name = operand.access.buffer.name
        if operand.stored != dtype:
            return f"{name} must be converted from {operand.stored} on its way"
        if not _operand_axes(problem, operand):
            return (
                f"the copy engine needs rows of {name} that are contiguous and aligned to 16 bytes"
            )
        if not (operand.along_k or is_half(dtype)):
            return f"wgmma transposes only 16-bit floats, and {name} does not run along k"
    return (
        "the right operands lie in different orders"
        if len({x.along_k for x in problem.bs}) > 1
        else None
    )


def _cycles(problem: Problem, dtype: DType, tile: Tile) -> tuple[float, int]:
    """About how long the product takes with this tile, and the number of splits of k for that."""
    sms, width = problem.context.target.processors, tile.cols * len(problem.bs)
    tiles, steps = (
        math.prod(problem.tiles(*tile)),
        ceil_div(problem.k.extent * dtype.itemsize, ROW_BYTES),
    )
    per_step = max(
        tile.rows * width * 64 / PRODUCTS_PER_CYCLE,
        (tile.rows + width) * ROW_BYTES / LOADED_PER_CYCLE,
    )
    # Memory serves an SM more slowly, which matters for whatever only one tile reads.
    fresh = (
        width * (problem.m.extent <= tile.rows) + tile.rows * (problem.n.extent <= tile.cols)
    ) * ROW_BYTES

    def total(splits: int) -> float:
        waves, busy = ceil_div(tiles * splits, sms), min(sms, tiles * splits)
        step = max(per_step, fresh / min(32, 16 * sms / busy))
        stored = min(tile.rows, problem.m.extent) * width * (2 if splits == 1 else 4)
        finish = (
            0
            if splits == 1
            else LAUNCH_CYCLES * sms / H100.processors + stored * tiles * splits / (sms * 16)
        )
        return (
            waves * (ceil_div(steps, splits) * step + stored / STORED_PER_CYCLE + TILE_CYCLES)
            + finish
        )

    options = {
        ceil_div(steps, ceil_div(steps, max(1, waves * sms // tiles))) for waves in (1, 2, 3)
    }
    return min((total(splits), splits) for splits in {1, *options})


def choose_tile(problem: Problem, dtype: DType) -> tuple[Tile, int]:
    widths = [n for n in (256, 192, 128, 64) if n * len(problem.bs) <= 256]
    costs = {
        Tile(rows, cols): _cycles(problem, dtype, Tile(rows, cols))
        for rows in (128, 64)
        for cols in widths
    }
    best, second, *_ = ranked = sorted(costs, key=costs.__getitem__)
    reason = f"it should take {costs[best][0]:,.0f} cycles, and {second} {costs[second][0]:,.0f}"
    options = {str(tile): tile for tile in ranked}
    tile = options[problem.context.decide("tile", str(best), reason, list(options))]
    return tile, costs[tile][1]


def schedule(problem: Problem, dtype: DType) -> list[Step]:
    context = problem.context
    tile, splits = choose_tile(problem, dtype)
    depth, tiles = ROW_BYTES // dtype.itemsize, problem.tiles(*tile)
    splits = problem.split(
        splits, f"there are {math.prod(tiles):,} tiles for {context.target.processors} SMs"
    )
    steps, count = ceil_div(problem.k.extent, depth * splits), math.prod(tiles) * splits
    b = context.builder(min(count, context.target.processors), (tile.rows // 64 + 1) * WARPGROUP)
    b.kernel.resident = 1
    fragments = tile.cols // 8
    sums = Registers(working_type(problem.sum_type), 4, fragments * len(problem.bs))
    stage_bytes = (tile.rows + tile.cols * len(problem.bs)) * ROW_BYTES
    exits = _Exits(
        b, problem, tile, H100.shared_bytes - (4 if steps > 4 else 3) * (stage_bytes + 16)
    )
    stages = min((H100.shared_bytes - b.kernel.shared_bytes) // (stage_bytes + 16), MAX_STAGES)
    stages = context.decide(
        "stages", stages, f"each takes {stage_bytes:,} B of shared memory", range(2, stages + 1)
    )
    ring = b.shared(
        "ring", U8, stages * (stage_bytes + 16), alignment=1024
    )  # and two barriers each

    with b.scope(branch=True) as body:
        counter = b.fresh(I32)
        b.thread = b.bind("thread", 2 * tile.rows, b.index(b.thread))
        split, z, within = ix.unflatten(
            b.bind("tile", count, counter), (splits, tiles[0], tiles[1] * tiles[2])
        )
        down, right = _in_bands(b, within, *tiles[1:])
        m, n, k = down * tile.rows, right * tile.cols, split * (steps * depth)
        left = _boxes(b, problem, problem.a, z, m, tile.rows, k)
        rights = [box for x in problem.bs for box in _boxes(b, problem, x, z, n, tile.cols, k)]
        m += b.thread // 32 * 16
        strip = Strip(b, problem, z, m, n, fragments)
        strip.prefetch()
        layouts = problem.a.along_k, problem.bs[0].along_k
        b.emit(
            tensor.Multiply(
                sums, tuple(left), tuple(rights), layouts, b.index(ZERO + steps), ring, stages
            )
        )
        strip.load_ahead()  # while the last step is being multiplied
        b.emit(tensor.AwaitProduct())

        def fragment_of_each(fragment: Index) -> list[Value]:
            return [b.get(sums, fragment + j * fragments) for j in range(len(problem.bs))]

        with b.loop("slab", tile.cols // 64, unrolled=True) as slab:
            exits.wait()
            strip.deliver(fragment_of_each, split, slab * 8, 8, partial(exits.sinks, slab))
            exits.send(slab, z, m, n + slab * 64)
    b.emit(tensor.ForTiles(counter, b.index(ZERO + count), b.index(ZERO + b.kernel.grid), body))
    return problem.steps(b, "matmul (wgmma)")


def _in_bands(b: Builder, tile: Index, rows: int, cols: int) -> tuple[Index, Index]:
    """Walk down a band of tiles before moving right. The last band may be shorter."""
    top, offset = tile // (BAND * cols) * BAND, b.index(tile % (BAND * cols))
    height = b.let("minimum", b.index(rows - top), b.const(BAND, I32))
    right = b.let("quotient", offset, height)
    down = b.let("add", b.index(top), b.let("subtract", offset, b.let("multiply", right, height)))
    return b.bind("down", rows, down), b.bind("right", cols, right)


def _map(
    b: Builder, access: Access, axes: Sequence[Axis], rows: int, write: bool = False
) -> tensor.TensorMap:
    sizes, strides = (tuple(getattr(a.digit, name) for a in axes) for name in ("extent", "stride"))
    b.kernel.maps.append(
        tensor.TensorMap(b.use(access.buffer, write), access.address.at({}), sizes, strides, rows)
    )
    return b.kernel.maps[-1]


def _box(
    b: Builder, tensor_map: tensor.TensorMap, axes: Sequence[Axis], at: dict[Var, Index]
) -> tensor.Box:
    """A variable's leading digit does not wrap, so that the copy engine sees where it overruns."""
    digits = [
        (at[var] // d.place, d.extent if d.place * d.extent < var.extent else None)
        for var, d in axes
    ]
    return tensor.Box(tensor_map, tuple(b.cast(b.index(i % n if n else i), I32) for i, n in digits))


def _boxes(
    b: Builder, problem: Problem, operand: Operand, z: Index, start: Index, side: int, k: Index
) -> list[tensor.Box]:
    axes = _operand_axes(problem, operand)
    assert axes is not None
    one_run = operand.along_k and operand.access.address.stride(operand.side)
    rows = side if one_run else 64
    tensor_map = _map(b, operand.access, axes, rows)
    return [
        _box(b, tensor_map, axes, {problem.z: z, operand.side: start + n, operand.k: k})
        for n in range(0, side, rows)
    ]


class _Exits:
    """16-bit results leave through shared memory, 16 x 64 at a time, sent by the copy engine.

    Stored from the fragments, they would fill half a sector at a time, and the warp would wait.
    """

    def __init__(self, b: Builder, problem: Problem, tile: Tile, room: int) -> None:
        self.b, self.problem = b, problem
        stores = [] if problem.partials else problem.epilogue.stores
        found = {
            a: _axes(problem, a, problem.n, problem.m, 16)
            for a in stores
            if a.buffer.dtype.itemsize == 2
        }
        self.axes = dict([(access, axes) for access, axes in found.items() if axes][:2])
        each, per_tile = len(self.axes) * tile.rows // 16 * SLAB * 2, tile.cols // 64
        self.turns = max(
            n for n in range(1, per_tile + 1) if per_tile % n == 0 and (n == 1 or n * each <= room)
        )
        self.maps = {a: _map(b, a, axes, 16, write=True) for a, axes in self.axes.items()}
        self.slabs: dict[Access, Buffer] = {
            a: b.shared("slabs", a.buffer.dtype, self.turns * tile.rows // 16 * SLAB, 1024)
            for a in self.axes
        }
        if stores:
            how = f"{len(self.axes)} of {len(stores)} by the copy engine"
            problem.context.decide(
                "stores", how, "it takes up to two 16-bit results whose rows are aligned"
            )

    def _start(self, slab: Index) -> Index:
        return (self.b.thread // 32 * self.turns + slab % self.turns) * SLAB

    def wait(self) -> None:
        if self.axes:
            self.b.emit(tensor.AwaitBoxes((self.turns - 1) * len(self.axes)))

    def sinks(
        self, slab: Index, fragment: Index, half: int
    ) -> dict[Access, Callable[[Value], None]]:
        b = self.b
        row = b.thread % 32 // 4
        chunk = b.bind(
            "chunk", 8, b.let("bitwise_xor", b.index(fragment, size=False), b.index(row))
        )
        spot = self._start(slab) + (row + 8 * half) * 64 + chunk * 8 + b.thread % 4 * 2 + PAIR.index
        return {
            a: partial(memory.store, b, Access(slabs, spot), lane=PAIR)
            for a, slabs in self.slabs.items()
        }

    def send(self, slab: Index, z: Index, m: Index, n: Index) -> None:
        at = {self.problem.z: z, self.problem.m: m, self.problem.n: n}
        for access, axes in self.axes.items():
            box = _box(self.b, self.maps[access], axes, at)
            self.b.emit(tensor.StoreBox(box, self.slabs[access], self.b.index(self._start(slab))))
