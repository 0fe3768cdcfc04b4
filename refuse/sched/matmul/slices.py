"""Operands on their way through shared memory to warps that multiply, a slice at a time.

Any view will do. An aligned operand arrives by asynchronous copies, several slices ahead. Any other
passes through registers, one slice ahead, where it is shifted or converted. One that is computed
is only asked into the cache ahead.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from refuse import index as ix, sizes as sz
from refuse.dtypes import DType
from refuse.index import ZERO, Index, Mask, Var, ceil_div
from refuse.kernel import Target, statements as st
from refuse.kernel.builder import Builder, lane_variable
from refuse.kernel.statements import Registers
from refuse.sched.common import memory
from refuse.sched.common.evaluate import Coordinates
from refuse.sched.common.memory import Access, Form
from refuse.sched.matmul.problem import Operand, Place

AHEAD = 2  # further slices, by which the requests for a computed operand lead


class Shape(NamedTuple):
    """A slice in shared memory. Its rows are padded by a vector, to avoid bank conflicts."""

    side: int
    depth: int
    dtype: DType
    along_k: bool

    @property
    def rows(self) -> int:
        return self.side if self.along_k else self.depth

    @property
    def width(self) -> int:
        return self.depth if self.along_k else self.side

    @property
    def pitch(self) -> int:
        return self.width + 16 // self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.rows * self.pitch * self.dtype.itemsize


class SharedTile:
    def __init__(self, b: Builder, shape: Shape, stages: int = 1) -> None:
        self.b, self.shape, self.stages = b, shape, stages
        self.shared = b.shared("ring", shape.dtype, stages * shape.rows * shape.pitch)
        self.step = ZERO  # whose slice is ready

    def spot(self, side: Index, k: Index, step: Index | None = None) -> Access:
        y, x = (side, k) if self.shape.along_k else (k, side)
        stage = (self.step if step is None else step) % self.stages
        return Access(self.shared, (stage * self.shape.rows + y) * self.shape.pitch + x)


def is_aligned(target: Target, operand: Operand, var: Var, lane: Var) -> bool:
    """Whether the operand lies in whole, aligned vectors along `var`."""
    buffer, address, _ = operand.access
    vector = Var("vector", var.extent).index * lane.extent + lane.index
    address = address.substitute({var: vector})
    is_vector = memory.classify(buffer, address, lane, target) is Form.VECTOR
    return is_vector and address.has_stride(lane, 1) and sz.is_multiple(var.extent, lane.extent)


class Slices(SharedTile):
    """One operand's ring of slices."""

    def __init__(self, b: Builder, operand: Operand, shape: Shape, stages: int) -> None:
        size = shape.dtype.itemsize
        if operand.formula and shape.along_k:  # whose bytes are loaded in whole vectors too
            size = min(size, operand.access.buffer.dtype.itemsize)
        self.operand, self.lane = operand, lane_variable(16 // size)
        may_copy = b.target.has.async_copy and stages > 1 and not operand.formula
        along = operand.k if shape.along_k else operand.side
        is_plain = may_copy and operand.stored == shape.dtype
        self.direct = is_plain and is_aligned(b.target, operand, along, self.lane)
        super().__init__(b, shape, stages if self.direct else min(stages, 2))
        vectors = ceil_div(shape.side * shape.depth, b.kernel.block * self.lane.extent)
        self.held = Registers(operand.stored, self.lane.extent, vectors)

    @contextmanager
    def _share(
        self, step: Index, place: Place, wanted: Mask
    ) -> Iterator[tuple[Index, Coordinates, Access]]:
        """This thread's vectors of a slice: their slot, coordinates and spot in the ring."""
        b, lane, shape = self.b, self.lane, self.shape
        with b.loop("step", self.held.count, unrolled=True) as slot:
            vector = slot * b.kernel.block + b.thread
            y, x = ix.unflatten(vector * lane.extent + lane.index, (shape.rows, shape.width))
            side, k = (y, x) if shape.along_k else (x, y)
            exists = ix.below(y, shape.rows)
            coords = self.operand.coords(lane, place.moved(side, k), ix.require(exists, *wanted))
            yield slot, coords, self.spot(side, k, step)._replace(mask=exists)

    def copy(self, step: Index, place: Place, wanted: Mask) -> None:
        if self.direct:
            with self.b.when(wanted), self._share(step, place, ()) as (_, coords, spot):
                memory.copy(self.b, spot, coords.writing(self.operand.access), self.lane)

    def load(self, step: Index, place: Place, wanted: Mask) -> None:
        if self.operand.formula:
            place = place.moved(0, AHEAD * self.shape.depth)
        if not self.direct:
            with self._share(step, place, wanted) as (slot, coords, _):
                if self.operand.formula:
                    self.operand.prefetch(self.b, coords)
                else:
                    self.b.set(self.held, self.operand.read(self.b, coords), slot)

    def publish(self, step: Index, place: Place) -> None:
        b, operand, self.step = self.b, self.operand, step
        if not self.direct:
            with self._share(step, place, ()) as (slot, coords, spot):
                value = operand.read(b, coords) if operand.formula else b.get(self.held, slot)
                memory.store(b, spot, b.cast(value, self.shared.dtype), self.lane)


class Pipeline:
    """Some operands that move on together, through so many `steps` that lie at `places`."""

    def __init__(
        self,
        b: Builder,
        operands: Sequence[Slices],
        places: Callable[[Index], Sequence[Place]],
        steps: Index | int,
        stages: int,
    ) -> None:
        self.b, self.operands, self.places = b, operands, places
        self.steps, self.stages = steps, stages
        if stages > 1:
            with b.loop("stage", stages - 1, unrolled=True) as stage:
                self._fetch(Slices.copy, stage)
                b.emit(st.AwaitCopies(pending=stages))
        self._fetch(Slices.load, ZERO)

    def advance(self, step: Index) -> None:
        """Make this step's slices ready for all threads, and ask for later ones."""
        b, stages = self.b, self.stages
        if stages == 1:
            b.emit(st.Barrier("block"))
        for operand, place in zip(self.operands, self.places(step), strict=True):
            operand.publish(step, place)
        self._fetch(Slices.load, step + 1)
        if stages > 1:
            b.emit(st.AwaitCopies(pending=stages - 2, close=False))
        b.emit(st.Barrier("block"))
        if stages > 1:  # into the stage that everyone has just finished with
            self._fetch(Slices.copy, step + (stages - 1))
            b.emit(st.AwaitCopies(pending=stages))

    def _fetch(self, how: Callable[[Slices, Index, Place, Mask], None], step: Index) -> None:
        if (wanted := ix.below(step, self.steps)) != ix.NEVER:
            for operand, place in zip(self.operands, self.places(step), strict=True):
                how(operand, step, place, wanted)
