"""Short rows of odd width. One row is too short to align, but a block's rows are one long run.

That run crosses between global and shared memory in whole vectors, and threads pick their rows'
elements out of shared memory one by one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from refuse import index as ix, sizes as sz
from refuse.index import Var, ceil_div
from refuse.kernel import statements as st
from refuse.kernel.builder import lane_variable
from refuse.kernel.statements import Value
from refuse.sched.common import memory
from refuse.sched.common.evaluate import Coordinates
from refuse.sched.common.layout import Threads
from refuse.sched.common.memory import Access


class PackedRows:
    def __init__(self, threads: Threads, accesses: Sequence[Access]) -> None:
        self.b, self.layout = threads.b, threads.layout
        self.length = self.layout.thread_rows * self.layout.col.extent
        self.most = sz.most(self.length)
        self.start = (threads.first_row - threads.thread_row) * self.layout.col.extent
        self.own = threads.thread_row * self.layout.col.extent
        self.total = self.layout.row.extent * self.layout.col.extent
        room = ceil_div(self.most, 16) * 16
        self.copies = {a: self.b.shared("rows", a.buffer.dtype, room) for a in accesses}

    def fetch(self, loads: Sequence[Access]) -> None:
        for access in filter(self.copies.__contains__, loads):
            with self._run(access, exact=not self._may_overhang(access)) as (near, far, lane):
                memory.copy(self.b, near, far, lane)
        if self.copies:
            self.b.emit(st.AwaitCopies())
            self.b.emit(st.Barrier("block"))

    def flush(self, stores: Sequence[Access]) -> None:
        stores = list(filter(self.copies.__contains__, stores))
        if stores:
            self.b.emit(st.Barrier("block"))
        for access in stores:
            with self._run(access, exact=True) as (near, far, lane):
                memory.store(self.b, far, memory.load(self.b, near, lane), lane)

    def sinks(self, coords: Coordinates) -> dict[Access, Callable[[Value], None]]:
        return {a: partial(memory.store, self.b, self.spot(a, coords)) for a in self.copies}

    def spot(self, access: Access, coords: Coordinates) -> Access:
        col = self.layout.col
        return Access(self.copies[access], self.own + coords.values[col], coords.guards[col])

    def _may_overhang(self, access: Access) -> bool:
        """An aligned load may take all of a last vector that is only partly inside the array."""
        aligned = sz.same(access.address.const + access.buffer.misalignment, 0)
        return aligned and access.buffer not in self.b.overwritten

    @contextmanager
    def _run(self, access: Access, exact: bool) -> Iterator[tuple[Access, Access, Var]]:
        b, layout = self.b, self.layout
        lanes = min(b.target.vector_bytes // access.buffer.dtype.itemsize, layout.thread_rows)
        lane = lane_variable(lanes)
        with b.loop("step", ceil_div(self.most, layout.block * lanes), unrolled=True) as step:
            at = (step * layout.block + b.thread) * lanes + lane.index
            in_block = memory.merge_lanes(ix.below(at, self.length), lane)
            last = self.start + (at if exact else at - lane.index)
            in_array = ix.require(in_block, self.total - 1 - last)
            far = Access(access.buffer, self.start + at + access.address.const, in_array)
            yield Access(self.copies[access], at, in_block), far, lane
