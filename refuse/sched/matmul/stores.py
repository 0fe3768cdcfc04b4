"""How 16-bit results leave a `wgmma` kernel: through shared memory, a warp's 16 x 64 at a time.

Stored from the fragments, they would fill half a sector at a time, and the warp would wait.
TMA sends a slab whose rows are aligned. Otherwise the warp does, row by row.
"""

from collections.abc import Callable
from functools import partial

from refuse.index import Index
from refuse.kernel import statements as st, tensor
from refuse.kernel.builder import SCALAR, Builder
from refuse.kernel.statements import Value
from refuse.sched.common import memory
from refuse.sched.common.memory import Access
from refuse.sched.matmul.epilogue import PAIR
from refuse.sched.matmul.problem import Corner, MatmulConfig
from refuse.sched.matmul.tma import box_at, map_of

SLAB = 16 * 64


class EpilogueStores:
    def __init__(self, b: Builder, config: MatmulConfig) -> None:
        self.b, self.problem, (staged, self.count) = b, config.problem, config.stores
        self.axes = {access: axes for access, axes in staged.items() if axes}
        self.maps = {a: map_of(b, a, axes, 16, write=True) for a, axes in self.axes.items()}
        length = self.count * config.tile.rows // 16 * SLAB
        self.slabs = {a: b.shared("slabs", a.buffer.dtype, length, 1024) for a in staged}

    def wait(self) -> None:
        """Until the slab that is to be filled next has left."""
        if self.axes:
            self.b.emit(tensor.AwaitBoxes((self.count - 1) * len(self.axes)))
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
            coords = self.problem.coords(b, SCALAR, z=corner.z, m=corner.m + row, n=n)
            memory.store(b, coords.writing(access), memory.load(b, spot, SCALAR))

    def _start(self, slab: Index) -> Index:
        return (self.b.thread // 32 * self.count + slab % self.count) * SLAB

    def _swizzled(self, row: Index, chunk: Index) -> Index:
        """Where eight columns lie in a row, so that eight rows use different banks."""
        b = self.b
        moved = b.let("bitwise_xor", b.index(chunk, size=False), b.index(row, size=False))
        return b.bind("chunk", 8, moved) * 8
