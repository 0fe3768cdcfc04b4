"""How 16-bit results leave a `wgmma` kernel: through shared memory, a warp's 16 x 64 at a time.

Stored from the fragments, they would fill half a sector at a time, and the warp would wait.
The copy engine sends a slab whose rows are aligned. Otherwise the warp does, row by row.
"""

from collections.abc import Callable
from functools import partial

from refuse.index import Index
from refuse.kernel import statements as st
from refuse.kernel import tensor
from refuse.kernel.builder import SCALAR, Builder
from refuse.kernel.statements import Value
from refuse.sched.common import memory
from refuse.sched.common.memory import Access
from refuse.sched.matmul.choose import Tile
from refuse.sched.matmul.epilogue import PAIR
from refuse.sched.matmul.problem import Corner, Problem
from refuse.sched.matmul.tma import axes_of, box_at, map_of

SLAB = 16 * 64
MOST_RESULTS = 2


class Exits:
    def __init__(self, b: Builder, problem: Problem, tile: Tile, room: int) -> None:
        self.b, self.problem = b, problem
        stores = [] if problem.partials else problem.epilogue.stores
        narrow = [access for access in stores if access.buffer.dtype.itemsize == 2]
        axes = {access: axes_of(problem, access, problem.n, problem.m, 16) for access in narrow}
        staged = [a for a in narrow if axes[a] or a.address.stride(problem.n) == 1][:MOST_RESULTS]
        self.axes = {access: own for access in staged if (own := axes[access])}
        self.maps = {a: map_of(b, a, own, 16, write=True) for a, own in self.axes.items()}

        length, per_tile = tile.rows // 16 * SLAB, tile.cols // 64
        most = room // (2 * length * len(staged)) if self.axes else 1
        self.turns = max(n for n in range(1, 5) if per_tile % n == 0 and n <= max(1, most))
        self.slabs = {
            a: b.shared("slabs", a.buffer.dtype, self.turns * length, 1024) for a in staged
        }
        if stores:
            how = f"{len(self.axes)} of {len(stores)} by the copy engine"
            reason = "it takes up to two 16-bit results whose rows are aligned"
            problem.context.decide("stores", how, reason)

    def wait(self) -> None:
        """Until the slab that is to be filled next has left."""
        if self.axes:
            self.b.emit(tensor.AwaitBoxes((self.turns - 1) * len(self.axes)))
        elif self.slabs:
            self.b.emit(st.Barrier("warp"))

    def sinks(
        self, slab: Index, fragment: Index, half: int
    ) -> dict[Access, Callable[[Value], None]]:
        b, row = self.b, self.b.thread % 32 // 4
        column = self._swizzled(row, fragment) + b.thread % 4 * 2 + PAIR.index
        spot = self._start(slab) + (row + 8 * half) * 64 + column
        return {
            access: partial(memory.store, b, Access(slabs, spot), lane=PAIR)
            for access, slabs in self.slabs.items()
        }

    def send(self, slab: Index, corner: Corner) -> None:
        b, problem = self.b, self.problem
        at = {problem.z: corner.z, problem.m: corner.m, problem.n: corner.n + slab * 64}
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
            column = self._swizzled(row % 8, half * 4 + thread // 8) + thread % 8
            spot = Access(self.slabs[access], self._start(slab) + row * 64 + column)
            n = corner.n + slab * 64 + half * 32 + thread
            place = self.problem.place(b, SCALAR, z=corner.z, m=corner.m + row, n=n)
            memory.store(b, place.writing(access), memory.load(b, spot, SCALAR))

    def _start(self, slab: Index) -> Index:
        return (self.b.thread // 32 * self.turns + slab % self.turns) * SLAB

    def _swizzled(self, row: Index, chunk: Index) -> Index:
        """Where eight columns lie in a row, so that eight rows use different banks."""
        b = self.b
        moved = b.let("bitwise_xor", b.index(chunk, size=False), b.index(row, size=False))
        return b.bind("chunk", 8, moved) * 8
