"""The main loop for sm_90a: the copy engine (TMA) feeds whole warpgroups, which run `wgmma`.

One block stays on each SM and takes tile after tile. Its last warpgroup fetches operands, so the
next tile's first steps arrive during this tile's epilogue.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from refuse.dtypes import I32, U8, DType, is_half
from refuse.index import ZERO, Index, Var, ceil_div
from refuse.kernel import tensor
from refuse.kernel.statements import Registers, Value
from refuse.kernel.target import H100
from refuse.kernel.tensor import ROW_BYTES, WARPGROUP, Box, TensorMap
from refuse.operands import Axis, as_boxes
from refuse.sched import memory
from refuse.sched.accumulators import working_type
from refuse.sched.builder import Builder
from refuse.sched.context import Step
from refuse.sched.matmul.epilogue import PAIR, Strip
from refuse.sched.matmul.problem import Corner, Operand, Problem
from refuse.sched.matmul.tiles import Tile, choose_tile
from refuse.sched.memory import Access

SLAB = 16 * 64  # 16-bit items that a warp sends off at once
MAX_STAGES = 8


def _axes(problem: Problem, access: Access, fast: Var, slow: Var, rows: int) -> list[Axis] | None:
    buffer, address, mask = access
    if mask:
        return None
    size = buffer.dtype.itemsize
    return as_boxes(address, buffer.misalignment, size, fast, slow, rows, problem.z)


def _operand_axes(problem: Problem, operand: Operand) -> list[Axis] | None:
    if not operand.access.address.stride(operand.k):
        return None
    fast, slow = (operand.k, operand.side) if operand.along_k else (operand.side, operand.k)
    return _axes(problem, operand.access, fast, slow, 64)


def obstacle(problem: Problem, dtype: DType) -> str | None:
    """Why this main loop cannot be used, if it cannot."""
    if problem.context.target.arch != "sm_90a":
        return f"{problem.context.target.arch} has no wgmma"
    for operand in problem.operands:
        name = operand.access.buffer.name
        if operand.stored != dtype:
            return f"{name} must be converted from {operand.stored} on its way"
        if not _operand_axes(problem, operand):
            return f"the copy engine needs rows of {name} to be contiguous and aligned to 16 B"
        if not (operand.along_k or is_half(dtype)):
            return f"wgmma transposes only 16-bit floats, and {name} does not run along k"
    if len({operand.along_k for operand in problem.bs}) > 1:
        return "the right operands lie in different orders"
    return None


def schedule(problem: Problem, dtype: DType) -> list[Step]:
    context, processors = problem.context, problem.context.target.processors
    tile, splits = choose_tile(problem, dtype)
    depth, count = ROW_BYTES // dtype.itemsize, problem.tiles(*tile) * splits
    steps = ceil_div(problem.k.extent, depth * splits)
    b = context.builder(min(count, processors), (tile.rows // 64 + 1) * WARPGROUP)
    b.kernel.resident = 1
    fragments = tile.cols // 8
    sums = Registers(working_type(problem.sum_type), 4, fragments * len(problem.bs))

    stage_bytes = (tile.rows + tile.cols * len(problem.bs)) * ROW_BYTES + 16  # with two barriers
    exits = _Exits(b, problem, tile, H100.shared_bytes - (4 if steps > 4 else 3) * stage_bytes)
    stages = min((H100.shared_bytes - b.kernel.shared_bytes) // stage_bytes, MAX_STAGES)
    reason = f"each takes {stage_bytes:,} B of shared memory"
    stages = context.decide("stages", stages, reason, range(2, stages + 1))
    ring = b.shared("ring", U8, stages * stage_bytes, alignment=1024)

    with b.scope(branch=True) as body:
        counter = b.fresh(I32)
        b.thread = b.bind("thread", 2 * tile.rows, b.index(b.thread))
        corner = problem.locate(b, counter, *tile, splits)
        k = corner.split * (steps * depth)
        left = _boxes(b, problem, problem.a, (corner.z, corner.m, k), tile.rows)
        rights = [_boxes(b, problem, x, (corner.z, corner.n, k), tile.cols) for x in problem.bs]
        corner = corner._replace(m=corner.m + b.thread // 32 * 16)
        strip = Strip(b, problem, corner, fragments)
        strip.prefetch()
        layouts, length = (problem.a.along_k, problem.bs[0].along_k), b.index(ZERO + steps)
        b.emit(tensor.Multiply(sums, left, sum(rights, ()), layouts, length, ring, stages))
        strip.load_ahead()  # while the last step is being multiplied
        b.emit(tensor.AwaitProduct())

        def fragment_of_each(fragment: Index) -> list[Value]:
            return [b.get(sums, fragment + j * fragments) for j in range(len(problem.bs))]

        with b.loop("slab", tile.cols // 64, unrolled=True) as slab:
            exits.wait()
            strip.deliver(fragment_of_each, slab * 8, 8, partial(exits.sinks, slab))
            exits.send(slab, corner)
    end, stride = b.index(problem.count(b, count)), b.const(processors, I32, size=True)
    b.emit(tensor.ForTiles(counter, end, stride, body))
    return problem.steps(b, "matmul (wgmma)")


def _map(b: Builder, access: Access, axes: Sequence[Axis], rows: int, write: bool) -> TensorMap:
    sizes = tuple(axis.digit.extent for axis in axes)
    strides = tuple(axis.digit.stride for axis in axes)
    buffer, offset = b.use(access.buffer, write), access.address.at({})
    b.kernel.maps.append(TensorMap(buffer, offset, sizes, strides, rows))
    return b.kernel.maps[-1]


def _box(b: Builder, tensor_map: TensorMap, axes: Sequence[Axis], at: dict[Var, Index]) -> Box:
    """A variable's leading digit does not wrap, so that the copy engine sees where it overruns."""
    corner = []
    for var, (place, extent, _) in axes:
        digit = at[var] // place
        corner.append(b.index(digit % extent if place * extent < var.extent else digit))
    return Box(tensor_map, tuple(b.cast(x, I32) for x in corner))


def _boxes(
    b: Builder, problem: Problem, operand: Operand, first: Sequence[Index], side: int
) -> tuple[Box, ...]:
    axes, (z, start, k) = _operand_axes(problem, operand), first
    assert axes is not None
    one_run = operand.along_k and operand.access.address.stride(operand.side)
    rows = side if one_run else 64
    tensor_map = _map(b, operand.access, axes, rows, write=False)
    at = ({problem.z: z, operand.side: start + n, operand.k: k} for n in range(0, side, rows))
    return tuple(_box(b, tensor_map, axes, each) for each in at)


class _Exits:
    """16-bit results leave through shared memory, 16 x 64 at a time, sent by the copy engine.

    Stored from the fragments, they would fill half a sector at a time, and the warp would wait.
    """

    def __init__(self, b: Builder, problem: Problem, tile: Tile, room: int) -> None:
        self.b, self.problem = b, problem
        stores = [] if problem.partials else problem.epilogue.stores
        narrow = [access for access in stores if access.buffer.dtype.itemsize == 2]
        found = [(a, axes) for a in narrow if (axes := _axes(problem, a, problem.n, problem.m, 16))]
        self.axes = dict(found[:2])
        length, per_tile = tile.rows // 16 * SLAB, tile.cols // 64
        most = room // max(1, 2 * length * len(self.axes))
        self.turns = max(n for n in range(1, 5) if per_tile % n == 0 and n <= max(1, most))
        self.maps = {a: _map(b, a, axes, 16, write=True) for a, axes in self.axes.items()}
        self.slabs = {
            a: b.shared("slabs", a.buffer.dtype, self.turns * length, 1024) for a in self.axes
        }
        if stores:
            how = f"{len(self.axes)} of {len(stores)} by the copy engine"
            reason = "it takes up to two 16-bit results whose rows are aligned"
            problem.context.decide("stores", how, reason)

    def _start(self, slab: Index) -> Index:
        return (self.b.thread // 32 * self.turns + slab % self.turns) * SLAB

    def wait(self) -> None:
        if self.axes:
            self.b.emit(tensor.AwaitBoxes((self.turns - 1) * len(self.axes)))

    def sinks(
        self, slab: Index, fragment: Index, half: int
    ) -> dict[Access, Callable[[Value], None]]:
        b, row = self.b, self.b.thread % 32 // 4
        swizzled = b.let("bitwise_xor", b.index(fragment, size=False), b.index(row))
        column = b.bind("chunk", 8, swizzled) * 8 + b.thread % 4 * 2 + PAIR.index
        spot = self._start(slab) + (row + 8 * half) * 64 + column
        return {
            access: partial(memory.store, b, Access(slabs, spot), lane=PAIR)
            for access, slabs in self.slabs.items()
        }

    def send(self, slab: Index, corner: Corner) -> None:
        b, problem = self.b, self.problem
        at = {problem.z: corner.z, problem.m: corner.m, problem.n: corner.n + slab * 64}
        for access, axes in self.axes.items():
            box = _box(b, self.maps[access], axes, at)
            b.emit(tensor.StoreBox(box, self.slabs[access], b.index(self._start(slab))))
