"""What a trace collects beside its nodes: captured arrays, and arithmetic on float arguments."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from refuse import ir, sizes as sz
from refuse.dtypes import F32, DType, unsigned
from refuse.errors import UnsupportedError, user_line
from refuse.frontends.numpy.positions import as_matrices, as_progression
from refuse.graph import build
from refuse.index import dense_strides
from refuse.runtime.arrays import ArrayInfo
from refuse.runtime.arrays.host import aligned_allocator
from refuse.runtime.function import HostProgram, HostStep
from refuse.sizes import Size
from refuse.sizes.region import Region

# NumPy passes its hooks nothing but the operands, and a plain array does not know the trace.
ACTIVE: ContextVar[Recording | None] = ContextVar("recording", default=None)


class Recording:
    """The state of one trace. Scalars on the host live in slots, the float arguments first."""

    def __init__(self, floats: Sequence[float], region: Region | None, keep_bfloat16: bool) -> None:
        self.float_count, self.region, self.keep_bfloat16 = len(floats), region, keep_bfloat16
        self.slots: list[Any] = list(floats)
        self.steps: list[HostStep] = []
        self.results: dict[Any, int] = {}  # the slot of each step, by its function and operands
        self.sizes: dict[int, Size] = {}  # by slot
        self.specialized: set[int] = set()
        self.has_swapped_bytes = False  # whether an array was converted from the other byte order
        self.scalars: dict[tuple[int, DType], ir.Scalar] = {}
        self.captured: dict[ir.Input, np.ndarray] = {}
        self.promoted: set[ir.Node] = set()  # bfloat16 values as float32, because NumPy says so
        self.deliberate: set[ir.Node] = set()  # values that are float32 because the user says so
        self.wanted: list[Any] = []  # tracers whose values were asked for, in vain
        self.masks: list[ir.Node] = []  # those that were read through
        self.weak: set[ir.Node] = set()  # traced values that NumPy would have as Python's floats
        self.better_known: list[ir.Node] = []  # values with which more could be done, if known
        self.slices: list[tuple[ir.Node, int, int]] = []  # a traced start, a length, and its axis's
        self._by_content: dict[tuple[DType, ir.Shape, bytes], ir.Input] = {}

    def check_active(self) -> None:
        if ACTIVE.get() is not self:
            message = "a traced value was used outside the jitted call that made it"
            hint = "return it or pass it as an argument, rather than keeping it in a variable"
            raise UnsupportedError(message, hint=hint, where=user_line())

    def new_slot(self, value: Any) -> int:
        self.slots.append(value)
        return len(self.slots) - 1

    def host_program(self, wanted: Sequence[int]) -> HostProgram:
        """From the float arguments to the values of the `wanted` slots."""
        needed = set(wanted)
        steps = []
        for step in reversed(self.steps):
            if step.result in needed:
                needed.update(step.operands)
                steps.append(step)
        slots = [self.sizes.get(k, x) if k in needed else None for k, x in enumerate(self.slots)]
        return HostProgram(tuple(slots[self.float_count :]), tuple(steps[::-1]), tuple(wanted))

    def recognised(self, shape: Iterable[int]) -> ir.Shape:
        """A shape with sizes in place of their numbers, where the function has asked for those.

        Its plan then serves this call alone, but its kernels are still those of many sizes.
        """
        region = self.region
        if not (region and region.example and region.needed):
            return tuple(shape)
        sizes: dict[int, Any] = {
            region.value(size, region.example): size for size, _ in region.needed
        }
        return tuple(sizes.get(n, n) if not sz.varies(n) and n > 1 else n for n in shape)

    def capture(self, array: np.ndarray, is_multiplied: bool = False) -> ir.Node:
        """A node with the array's present values: a formula, unless a product must read them."""
        if array.size == 0:
            return build.full(array.shape, 0, array.dtype)
        distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
        flat = distinct.ravel()
        bits = flat.view(unsigned(flat.dtype))
        if bits[0] == bits[-1] and (bits == bits[0]).all():
            return build.full(self.recognised(array.shape), flat[0].item(), array.dtype)
        shape = self.recognised(distinct.shape)
        node = as_progression(flat, math.prod(shape))
        if not (node or is_multiplied):
            node = as_matrices(distinct, shape, self._store)
        node = node or self._store(distinct, shape)
        return build.expand(build.reshape(node, shape), self.recognised(array.shape))

    def _store(self, array: np.ndarray, shape: ir.Shape) -> ir.Input:
        # Found by content, because the traced function may write to the array between two uses.
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._by_content:
            name = f"captured{len(self.captured)}"
            node = ir.Input(shape, array.dtype, dense_strides(shape), 0, name, _literals(array))
            self._by_content[key] = node
            self.captured[node] = _frozen_copy(array)
        return self._by_content[key]


def active() -> Recording:
    recording = ACTIVE.get()
    assert recording is not None
    return recording


def _literals(array: np.ndarray) -> tuple[float, ...]:
    """Those of `np.where(mask, a, b)`, which NumPy has computed if the mask is not traced."""
    if array.dtype.itemsize < 4 or array.dtype == F32 or array.size <= 2:
        return ()
    bits = array.view(unsigned(array.dtype))
    ends = np.array([bits.min(), bits.max()])
    return tuple(ends.view(array.dtype).tolist()) if np.isin(bits, ends).all() else ()


def _frozen_copy(array: np.ndarray) -> np.ndarray:
    info = ArrayInfo(array.shape, array.dtype, dense_strides(array.shape), "cpu")
    copy, _ = aligned_allocator(info)()
    copy[...] = array
    copy.flags.writeable = False
    return copy
