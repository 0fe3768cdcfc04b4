"""Which thread touches which element, found by running one block's address arithmetic alone.

No array is allocated and long loops are cut short, so any size takes milliseconds. An index array
is taken to hold 0, 1, 2, ...
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refuse.dtypes import is_float
from refuse.kernel import Buffer, Kernel, statements as st, tensor
from refuse.simulator.memory import WARP, Array
from refuse.simulator.tensor import TensorBlocks

TMA = -1  # stands where a thread's number would


class Request(NamedTuple):
    """One instruction: each of the `threads` touches `width` elements from its own of `starts`."""

    threads: Array
    starts: Array
    width: int


Requests = list[Request]


def requests(
    kernel: Kernel, block: int, iterations: int, sizes: Sequence[int] = ()
) -> dict[Buffer, Requests]:
    """A block's reads and writes of global memory, and its writes to shared memory, in order.

    The `sizes` are the values of the kernel's last scalars.
    """
    probe = _Probe(kernel, block, iterations)
    for scalar, size in zip(kernel.scalars[::-1], sizes[::-1], strict=False):
        probe.values[scalar] = np.full((1, 1), size, scalar.dtype)
    with np.errstate(all="ignore"):
        probe.run(kernel.body)
    return dict(probe.requests)


def _is_shown(statement: st.Statement) -> bool:
    if isinstance(statement, st.Load):
        return not statement.buffer.shared
    return isinstance(statement, st.Store | st.CopyAsync | tensor.StoreBox | tensor.Fill)


class _Probe(TensorBlocks):
    def __init__(self, kernel: Kernel, block: int, iterations: int) -> None:
        super().__init__(kernel, range(block, block + 1), {}, {}, None, {x: x for x in kernel.maps})
        self.iterations = iterations
        self.requests: dict[Buffer, Requests] = defaultdict(list)

    def value(self, value: st.Value) -> Array:
        """Whatever was not worth computing is zero."""
        if isinstance(value, st.Const) or value in self.values:
            return super().value(value)
        return np.zeros((1, value.lanes), value.dtype)

    def execute(self, statement: st.Statement) -> None:
        value = self.value
        match statement:
            case st.Let(result) | st.Pick(result) if not is_float(result.dtype):
                super().execute(statement)
            case st.If():
                super().execute(statement)
            case st.For(counter, count, body, unrolled) if any(map(_is_shown, st.walk(body))):
                whole = int(value(count).max())
                for k in range(whole if unrolled else min(whole, self.iterations)):
                    self.values[counter] = np.full((1, 1), k, counter.dtype)
                    self.run_where(k < value(count), body)
            case tensor.Producer(body=body) | tensor.Consumers(body=body):
                multiplies = self.thread % self.kernel.block < tensor.consumers(self.kernel.block)
                self.iterations = 1  # one tile, and one slice of it
                self.run_where(multiplies == isinstance(statement, tensor.Consumers), body)
            case st.Load(result, buffer, index, mask) if not buffer.shared:
                self.record(buffer, index, result.lanes, mask)
                self.values[result] = self.elements(index, result.lanes).astype(result.dtype)
            case st.Store(buffer, index, new, mask, None):
                self.record(buffer, index, new.lanes, mask)
            case st.CopyAsync(destination, to, buffer, index, lanes, mask):
                self.record(buffer, index, lanes, mask)
                self.record(destination, to, lanes, None)
            case tensor.Fill(_, boxes):
                for box in boxes:
                    self.record_box(box, 0)
            case tensor.StoreBox(box):
                for warp in np.flatnonzero(self.active[::WARP, 0]):
                    self.record_box(box, int(warp) * WARP)

    def elements(self, index: st.Value, lanes: int) -> Array:
        return self.value(index) + (np.arange(lanes) if index.lanes < lanes else 0)

    def record(self, buffer: Buffer, index: st.Value, lanes: int, mask: st.Value | None) -> None:
        active = self.active if mask is None else self.active & self.value(mask)
        whole = index.lanes < lanes and active.shape[1] == 1
        at, width = (self.value(index), lanes) if whole else (self.elements(index, lanes), 1)
        threads, at, active = np.broadcast_arrays(self.thread % self.kernel.block, at, active)
        for lane in np.flatnonzero(active.any(0)):
            chosen = active[:, lane]
            starts = at[chosen, lane].astype(np.int64)
            self.requests[buffer].append(Request(threads[chosen, lane], starts, width))

    def record_box(self, box: tensor.Box, thread: int) -> None:
        corner = [int(self.everyone(x)[thread, 0]) for x in box.corner]
        width, rows = box.map.box[:2]
        at, inside = self.locate_box(box.map, corner, (width, rows))
        if inside.any():
            starts = at[inside[:, 0], 0] + box.map.buffer.span.start
            threads = np.full(len(starts), TMA)
            self.requests[box.map.buffer].append(Request(threads, starts, int(inside[0].sum())))
