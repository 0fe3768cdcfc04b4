"""Operands on their way through shared memory to warps that multiply, a slice at a time.

Any view will do. An aligned operand arrives by asynchronous copies, several slices ahead. Any other
passes through registers, one slice ahead, where it is shifted, converted or computed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from refuse import index as ix, sizes as sz
from refuse.dtypes import DType
from refuse.index import ZERO, Index, Mask, Var, ceil_div
from refuse.kernel import Target, statements as st
from refuse.kernel.builder import Builder, lane_variable
from refuse.kernel.statements import Registers, Value
from refuse.sched.common import memory
from refuse.sched.common.evaluate import Coordinates
from refuse.sched.common.layout import Loaded
from refuse.sched.common.memory import Access, Form
from refuse.sched.matmul.problem import Operand, Place

MOST_HELD = 2  # loads of a computed operand that are made a slice ahead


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


class Held:
    """Registers in which a thread's `count` vectors of an operand arrive, a slice ahead."""

    def __init__(self, b: Builder, operand: Operand, lane: Var, count: int) -> None:
        self.b, self.operand, self.count = b, operand, count
        buffer = operand.access.buffer
        largest = [access for access in operand.loads if access.buffer is buffer][:MOST_HELD]
        self.registers = {x: Registers(buffer.dtype, lane.extent, count) for x in largest}

    def load(self, slot: Index, coords: Coordinates) -> None:
        for access, registers in self.registers.items():
            self.b.set(registers, memory.load(self.b, coords.reading(access), coords.lane), slot)

    def read(self, slot: Index, coords: Coordinates, dtype: DType) -> Value:
        b = self.b
        loaded: Loaded = {x: partial(b.get, held, slot) for x, held in self.registers.items()}
        return b.cast(self.operand.read(b, coords, loaded), dtype)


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
        self.held = Held(b, operand, self.lane, vectors)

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
        if not self.direct:
            with self._share(step, place, wanted) as (slot, coords, _):
                self.held.load(slot, coords)

    def publish(self, step: Index, place: Place) -> None:
        self.step = step
        if not self.direct:
            with self._share(step, place, ()) as (slot, coords, spot):
                value = self.held.read(slot, coords, self.shared.dtype)
                memory.store(self.b, spot, value, self.lane)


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
