"""How 16-bit results leave a `wgmma` kernel: through shared memory, a warp's 16 x 64 at a time.

Stored from the fragments, they would fill half a sector at a time, and the warp would wait.
TMA sends a slab whose rows are aligned. Otherwise the warp does, row by row.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from refuse.index import Index
from refuse.kernel import statements as st, tensor
from refuse.kernel.builder import SCALAR, Builder
from refuse.kernel.statements import Value
from refuse.sched.common import memory
from refuse.sched.common.memory import Access
from refuse.sched.matmul.problem import Corner, Frame, StagedStores
from refuse.sched.matmul.sums import PAIR, Sums
from refuse.sched.matmul.tma import axes_of, box_at, map_of, swizzled

SLAB = 16 * 64
MOST_STAGED = 2  # results
UNSTAGED = StagedStores()

Sinks = dict[Access, Callable[[Value], None]]


def staged_stores(frame: Frame, stores: Sequence[Access]) -> StagedStores:
    narrow = [access for access in stores if access.buffer.dtype.itemsize == 2]
    axes = {access: axes_of(access, frame.z, frame.n, frame.m, 16) for access in narrow}
    staged = [a for a in narrow if axes[a] or a.address.has_stride(frame.n, 1)][:MOST_STAGED]
    return StagedStores({access: axes[access] for access in staged})


def slab_bytes(stores: StagedStores, rows: int) -> int:
    return 2 * rows // 16 * SLAB * len(stores.axes) * stores.slabs


class EpilogueStores:
    def __init__(
        self, b: Builder, frame: Frame, stores: StagedStores = UNSTAGED, rows: int = 0
    ) -> None:
        self.b, self.frame, (staged, self.count) = b, frame, stores
        self.axes = {access: axes for access, axes in staged.items() if axes}
        self.maps = {a: map_of(b, a, axes, 16, write=True) for a, axes in self.axes.items()}
        self.pending = (self.count - 1) * len(self.axes)  # boxes that may still be leaving
        length = self.count * rows // 16 * SLAB
        self.slabs = {a: b.shared("slabs", a.buffer.dtype, length, 1024) for a in staged}

    def only(self, accesses: Iterable[Access]) -> "EpilogueStores":
        """The same, for a sweep that stores only these. It waits until all slabs have left."""
        own, wanted = copy.copy(self), set(accesses)
        own.slabs = {access: slabs for access, slabs in self.slabs.items() if access in wanted}
        own.pending = self.pending if own.slabs == self.slabs else 0
        return own

    def sweep(self, sums: Sums, corner: Corner) -> Iterator[tuple[Index, int, Sinks]]:
        """Loop over a tile's slots and rows, each with what takes its staged results."""
        rows = range(len(sums.share.rows))
        if not self.slabs:
            with sums.slots() as slot:
                yield from ((slot, row, {}) for row in rows)
            return
        whole, rest = divmod(sums.count, 8)
        for first, slabs, fragments in ((0, whole, 8), (whole, 1, rest)):
            if slabs and fragments:
                with self.b.loop("slab", slabs, unrolled=True) as step:
                    slab = step + first
                    self._wait()
                    with self.b.loop("fragment", fragments, unrolled=True) as own:
                        yield from ((slab * 8 + own, i, self._sinks(slab, own, i)) for i in rows)
                    self._send(slab, corner._replace(m=corner.m + sums.share.top))

    def _wait(self) -> None:
        """Until the slab that is to be filled next has left."""
        if self.axes:
            self.b.emit(tensor.AwaitBoxes(self.pending))
        else:
            self.b.emit(st.Barrier("warp"))

    def _sinks(self, slab: Index, fragment: Index, half: int) -> Sinks:
        b, row = self.b, self.b.thread % 32 // 4
        column = swizzled(b, row, fragment) * 8 + b.thread % 4 * 2 + PAIR.index
        spot = self._start(slab) + (row + 8 * half) * 64 + column
        return {
            access: partial(memory.store, b, Access(slabs, spot), lane=PAIR)
            for access, slabs in self.slabs.items()
        }

    def _send(self, slab: Index, corner: Corner) -> None:
        b, at = (
            self.b,
            dict(zip(self.frame, (corner.z, corner.m, corner.n + slab * 64), strict=True)),
        )
        for access, slabs in self.slabs.items():
            if access in self.axes:
                box = box_at(b, self.maps[access], self.axes[access], at)
                b.emit(tensor.StoreBox(box, slabs, b.index(self._start(slab))))
            else:
                self._send_rows(access, slab, corner)

    def _send_rows(self, access: Access, slab: Index, corner: Corner) -> None:
        b, thread = self.b, self.b.thread % 32
        b.emit(st.Barrier("warp"))
        # Unrolled in full, this would take LLVM seconds.
        with b.loop("rows", 4) as rows, b.loop("step", 8, unrolled=True) as step:
            row, half = rows * 4 + step // 2, step % 2
            column = swizzled(b, row % 8, half * 4 + thread // 8) * 8 + thread % 8
            spot = Access(self.slabs[access], self._start(slab) + row * 64 + column)
            n = corner.n + slab * 64 + half * 32 + thread
            coords = self.frame.coords(SCALAR, corner.z, corner.m + row, n)
            memory.store(b, coords.writing(access), memory.load(b, spot, SCALAR))

    def _start(self, slab: Index) -> Index:
        return (self.b.thread // 32 * self.count + slab % self.count) * SLAB
