"""What a trace collects beside its nodes: captured arrays, and arithmetic on float arguments."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from refuse import ir
from refuse.dtypes import I64, DType
from refuse.errors import UnsupportedError, user_line
from refuse.graph import build
from refuse.index import dense_strides
from refuse.runtime.arrays import ArrayInfo
from refuse.runtime.arrays.host import aligned_allocator
from refuse.runtime.function import HostProgram, HostStep

# NumPy passes its hooks nothing but the operands, and a plain array does not know the trace.
ACTIVE: ContextVar[Recording | None] = ContextVar("recording", default=None)


class Recording:
    """The state of one trace. Scalars on the host live in slots, the float arguments first."""

    def __init__(self, floats: Sequence[float]) -> None:
        self.float_count = len(floats)
        self.slots: list[Any] = list(floats)
        self.steps: list[HostStep] = []
        self.specialized: set[int] = set()
        self.has_swapped_bytes = False  # whether an array was converted from the other byte order
        self.scalars: dict[tuple[int, DType], ir.Scalar] = {}
        self.captured: dict[ir.Input, np.ndarray] = {}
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
        return HostProgram(tuple(self.slots[self.float_count :]), tuple(steps[::-1]), tuple(wanted))

    def capture(self, array: np.ndarray) -> ir.Node:
        """A node with the array's present values. It is stored only if no formula gives them."""
        if array.size == 0:
            return build.full(array.shape, 0, array.dtype)
        distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
        flat = distinct.ravel()
        bits = flat.view(f"u{flat.itemsize}")
        if bits[0] == bits[-1] and (bits == bits[0]).all():
            return build.full(array.shape, flat[0].item(), array.dtype)
        node = _as_progression(flat) or self._store(distinct)
        return build.expand(build.reshape(node, distinct.shape), array.shape)

    def _store(self, array: np.ndarray) -> ir.Input:
        # Found by content, because the traced function may write to the array between two uses.
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._by_content:
            name = f"captured{len(self.captured)}"
            node = ir.Input(array.shape, array.dtype, dense_strides(array.shape), name=name)
            self._by_content[key] = node
            self.captured[node] = _frozen_copy(array)
        return self._by_content[key]


def active() -> Recording:
    recording = ACTIVE.get()
    assert recording is not None
    return recording


def _as_progression(flat: np.ndarray) -> ir.Node | None:
    if flat.dtype.kind not in "iu":
        return None
    wide = flat.astype(I64, copy=False)
    steps = np.diff(wide)
    if (steps != steps[0]).any():
        return None
    return build.cast(build.progression(int(wide[0]), int(steps[0]), flat.size), flat.dtype)


def _frozen_copy(array: np.ndarray) -> np.ndarray:
    info = ArrayInfo(array.shape, array.dtype, dense_strides(array.shape), "cpu")
    copy, _ = aligned_allocator(info)()
    copy[...] = array
    copy.flags.writeable = False
    return copy
