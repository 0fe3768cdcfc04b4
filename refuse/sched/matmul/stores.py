"""How results leave a `wgmma` kernel: through shared memory, a warp's 16 x 64 at a time.

Stored from the fragments, they would fill a sector or less at a time, and the warp would wait.
TMA sends a slab whose rows are aligned. Otherwise the warp does, row by row.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from refuse import index as ix, sizes as sz
from refuse.index import Index
from refuse.kernel import statements as st, tensor
from refuse.kernel.builder import SCALAR, Builder
from refuse.kernel.statements import Value
from refuse.kernel.tensor import ROW_BYTES
from refuse.sched.common import memory
from refuse.sched.common.memory import Access
from refuse.sched.matmul.problem import Corner, Frame, StagedStores
from refuse.sched.matmul.sums import PAIR, Sums
from refuse.sched.matmul.tma import axes_of, box_at, map_of, swizzled

SLAB = 16 * 64
MOST_STAGED = 2  # results
UNSTAGED = StagedStores()

Sinks = dict[Access, Callable[[Value], None]]


def staged_stores(frame: Frame, stores: Sequence[Access], wide: bool = False) -> StagedStores:
    """The results of 16 bits. If there are none, one that is `wide` may have their room."""
    sized = {n: [x for x in stores if x.buffer.dtype.itemsize == n] for n in (2, 4)}
    wanted = sized[2] or (sized[4][:1] if wide else [])
    axes = {access: axes_of(access, frame.z, frame.n, frame.m, 16) for access in wanted}
    staged = [a for a in wanted if axes[a] or a.address.has_stride(frame.n, 1)][:MOST_STAGED]
    return StagedStores({access: axes[access] for access in staged})


def slab_bytes(stores: StagedStores, rows: int) -> int:
    return sum(a.buffer.dtype.itemsize for a in stores.axes) * rows // 16 * SLAB * stores.slabs


def _box_width(access: Access) -> int:
    """A slab is one box, or two side by side."""
    return ROW_BYTES // access.buffer.dtype.itemsize


class EpilogueStores:
    def __init__(
        self, b: Builder, frame: Frame, stores: StagedStores = UNSTAGED, rows: int = 0
    ) -> None:
        self.b, self.frame, (staged, self.count) = b, frame, stores
        self.axes = {access: axes for access, axes in staged.items() if axes}
        self.maps = {a: map_of(b, a, axes, 16, write=True) for a, axes in self.axes.items()}
        boxes = sum(64 // _box_width(access) for access in self.axes)
        self.pending = (self.count - 1) * boxes  # that may still be leaving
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
        whole, rest = divmod(sums.count, 8) if self.slabs else (0, sums.count)
        # A last slab that is only partly filled would overwrite the next tile, if there is one.
        is_only_tile = 8 * sums.count >= sz.most(self.frame.n.extent)
        direct = 0 if self.slabs and is_only_tile else rest
        for first, slabs, fragments in ((0, whole, 8), (whole, 1, rest - direct)):
            if slabs and fragments:
                with self.b.loop("slab", slabs, unrolled=True) as step:
                    slab = step + first
                    self._wait()
                    with self.b.loop("fragment", fragments, unrolled=True) as own:
                        yield from ((slab * 8 + own, i, self._sinks(slab, own, i)) for i in rows)
                    self._send(slab, corner._replace(m=corner.m + sums.share.top))
        if direct:
            with self.b.loop("slot", direct, unrolled=True) as slot:
                yield from ((slot + 8 * whole, row, {}) for row in rows)

    def _wait(self) -> None:
        """Until the slab that is to be filled next has left."""
        if self.axes:
            self.b.emit(tensor.AwaitBoxes(self.pending))
        else:
            self.b.emit(st.Barrier("warp"))

    def _spot(self, access: Access, slab: Index, row: Index, column: Index) -> Access:
        width = _box_width(access)
        box, chunk, within = ix.unflatten(column, (64 // width, 8, width // 8))
        place = swizzled(self.b, row % 8, chunk) * (width // 8) + within
        return Access(self.slabs[access], self._start(slab) + (box * 16 + row) * width + place)

    def _sinks(self, slab: Index, fragment: Index, half: int) -> Sinks:
        b = self.b
        row, column = b.thread % 32 // 4 + 8 * half, fragment * 8 + b.thread % 4 * 2 + PAIR.index
        spots = {access: self._spot(access, slab, row, column) for access in self.slabs}
        return {access: partial(memory.store, b, spot, lane=PAIR) for access, spot in spots.items()}

    def _send(self, slab: Index, corner: Corner) -> None:
        b = self.b
        for access, slabs in self.slabs.items():
            if access not in self.axes:
                self._send_rows(access, slab, corner)
                continue
            for column in range(0, 64, _box_width(access)):
                at = (corner.z, corner.m, corner.n + slab * 64 + column)
                corners = dict(zip(self.frame, at, strict=True))
                box = box_at(b, self.maps[access], self.axes[access], corners)
                b.emit(tensor.StoreBox(box, slabs, b.index(self._start(slab) + 16 * column)))

    def _send_rows(self, access: Access, slab: Index, corner: Corner) -> None:
        b = self.b
        b.emit(st.Barrier("warp"))
        # Unrolled in full, this would take LLVM seconds.
        with b.loop("rows", 4) as rows, b.loop("step", 8, unrolled=True) as step:
            row, column = rows * 4 + step // 2, step % 2 * 32 + b.thread % 32
            value = memory.load(b, self._spot(access, slab, row, column), SCALAR)
            n = corner.n + slab * 64 + column
            coords = self.frame.coords(SCALAR, corner.z, corner.m + row, n)
            memory.store(b, coords.writing(access), value)

    def _start(self, slab: Index) -> Index:
        return (self.b.thread // 32 * self.count + slab % self.count) * SLAB
