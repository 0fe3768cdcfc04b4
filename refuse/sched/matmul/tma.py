"""Describing an access to TMA, the unit that moves boxes of a tensor map, and feeding a ring."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from refuse import sizes as sz
from refuse.dtypes import F32, I32, U8
from refuse.index import Index, Var, ceil_div
from refuse.kernel import tensor
from refuse.kernel.builder import Builder
from refuse.kernel.statements import Value
from refuse.kernel.tensor import ROW_BYTES, Box, Ring, SharedMatrix, TensorMap
from refuse.passes.matmul_operands import Axis, tma_axes
from refuse.sched.common.memory import Access
from refuse.sched.matmul.problem import Operand, Place


def axes_of(access: Access, z: Var, fast: Var, slow: Var, rows: int) -> list[Axis] | None:
    buffer, address, mask = access
    if mask:
        return None
    return tma_axes(address, buffer.misalignment, buffer.dtype.itemsize, fast, slow, rows, z)


def operand_axes(operand: Operand) -> list[Axis] | None:
    if not operand.access.address.stride(operand.k):
        return None
    fast, slow = (operand.k, operand.side) if operand.along_k else (operand.side, operand.k)
    return axes_of(operand.access, operand.z, fast, slow, 64)


def map_of(
    b: Builder, access: Access, axes: Sequence[Axis], rows: int, write: bool, tf32: bool = False
) -> TensorMap:
    sizes = tuple(axis.digit.extent for axis in axes)
    strides = tuple(axis.digit.stride for axis in axes)
    buffer, offset = b.use(access.buffer, write), access.address.at({})
    b.kernel.maps.append(TensorMap(buffer, offset, sizes, strides, rows, tf32))
    return b.kernel.maps[-1]


def box_at(b: Builder, tensor_map: TensorMap, axes: Sequence[Axis], at: dict[Var, Index]) -> Box:
    """A variable's leading digit does not wrap, so that TMA sees where it overruns."""
    corner = []
    for var, (place, extent, _) in axes:
        digit = at[var] // place
        corner.append(b.index(digit if sz.same(place * extent, var.extent) else digit % extent))
    return Box(tensor_map, tuple(b.cast(x, I32) for x in corner))


def swizzled(b: Builder, row: Index, chunk: Index) -> Index:
    """Where 16 bytes lie in one of eight rows, so that the rows use different banks."""
    return b.bind("chunk", 8, b.let("bitwise_xor", *(b.index(x, size=False) for x in (chunk, row))))


def stack_bytes(operand: Operand, side: int, depth: int) -> int:
    rows, across = (side, depth) if operand.along_k else (depth, side)
    return rows * ceil_div(across * operand.stored.itemsize, ROW_BYTES) * ROW_BYTES


class Stack:
    """Slices of operands that lie alike, each `side` by `depth`, joined along their sides.

    Several `senders` are the blocks of a cluster. All want these slices, and each fetches a part.
    Float32 is rounded for the tensor cores, unless threads are to read it and so want it `exact`.
    """

    def __init__(
        self,
        b: Builder,
        operands: Sequence[Operand],
        side: int,
        depth: int,
        senders: int = 1,
        exact: bool = False,
    ) -> None:
        self.b, self.operands, self.side, self.depth = b, operands, side, depth
        self.along_k, self.dtype, self.senders = operands[0].along_k, operands[0].stored, senders
        self.nbytes = len(operands) * stack_bytes(operands[0], side, depth)
        self.panel_bytes = (side * len(operands) if self.along_k else depth) * ROW_BYTES
        self.has_rows, self.maps = sz.most(operands[0].side.extent) > 1, {}
        tf32 = self.dtype == F32 and not exact
        for operand in dict.fromkeys(operands):
            axes, one_run = operand_axes(operand), operand.access.address.stride(operand.side)
            assert axes is not None
            rows = depth
            if self.along_k:
                rows = side if one_run or side % 64 else 64
            self.maps[operand] = map_of(b, operand.access, axes, rows // senders, False, tf32), axes

    def boxes(self, places: Sequence[Place]) -> Iterator[Box]:
        width = ROW_BYTES // self.dtype.itemsize
        for panel in range(0, self.depth, width if self.along_k else self.depth):
            for operand, place in zip(self.operands, places, strict=True):
                tensor_map, axes = self.maps[operand]
                sides = range(0, self.side, tensor_map.rows if self.along_k else width)
                ks = [panel] if self.along_k else range(0, self.depth, tensor_map.rows)
                for number, (side, k) in enumerate(itertools.product(sides, ks)):
                    box = box_at(self.b, tensor_map, axes, operand.at(place.moved(side, k)))
                    yield replace(box, sender=number % self.senders) if self.senders > 1 else box


class Feed:
    """A ring, each of whose stages holds these stacks."""

    def __init__(self, b: Builder, stacks: Sequence[Stack], stages: int) -> None:
        self.b, self.stacks, self.dtype = b, stacks, stacks[0].dtype
        self.depth_bytes = stacks[0].depth * self.dtype.itemsize
        *offsets, each = itertools.accumulate((stack.nbytes for stack in stacks), initial=0)
        self.ring = Ring(b.shared("ring", U8, stages * each, alignment=1024), stages, each)
        self.matrices = [
            SharedMatrix(self.ring, offset, stack.along_k, stack.panel_bytes)
            for stack, offset in zip(stacks, offsets, strict=True)
        ]

    def fill(self, places: Sequence[Place]) -> None:
        """There is a place for each operand of each stack."""
        waiting = iter(places)
        boxes = [x.boxes([next(waiting) for _ in x.operands]) for x in self.stacks]
        self.b.emit(tensor.Fill(self.ring, tuple(itertools.chain(*boxes))))

    def read(self, number: int, side: Index, first: Index, k: Index, lane: Var) -> Value:
        """Elements from `first + k` of a stack that runs along k, in the stage acquired last.

        `first` is a literal once loops are unrolled, and `k` stays within its panel.
        """
        b, stack = self.b, self.stacks[number]
        start, byte = (i * stack.dtype.itemsize for i in (first, k - lane.index))
        step = self.matrices[number].offset + start // ROW_BYTES * stack.panel_bytes
        if stack.has_rows:
            chunk = swizzled(b, side % 8, (start + byte) // 16 % 8)
            byte = side * ROW_BYTES + chunk * 16 + (start + byte) % 16
        else:  # the first row is not swizzled
            step += start % ROW_BYTES
        result = b.fresh(stack.dtype, lane.extent)
        b.emit(tensor.LoadStage(result, self.ring, *(b.index(i, size=False) for i in (byte, step))))
        return result

    def acquire(self) -> None:
        self.b.emit(tensor.Acquire(self.ring))

    def release(self, age: int = 0) -> None:
        self.b.emit(tensor.Release(self.ring, age))
