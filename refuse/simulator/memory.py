"""Simulated memory, which checks every access and can count what it costs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from refuse.errors import SimulationError
from refuse.kernel import Buffer
from refuse.kernel.emitter import host_view
from refuse.kernel.target import SECTOR

Array: TypeAlias = NDArray[Any]

WARP = 32
BANKS = 32  # of four bytes each; a warp's accesses to different words of one bank take turns
POISON = 0xFF  # fills whatever is unspecified: as a float it is NaN


@dataclass
class Counts:
    """What one launch did to memory."""

    bytes: int = 0  # of global memory: each element that was read or written, once
    sectors: int = 0  # requested by warps, a sector again for each request
    bank_conflicts: int = 0  # extra turns that warps took at shared memory


def poison(shape: tuple[int, ...], dtype: Any) -> Array:
    return np.full((*shape, np.dtype(dtype).itemsize), POISON, np.uint8).view(dtype)[..., 0]


def _select(x: Array, active: Array) -> Array:
    """The entries of `x` for the lanes that take part, in one row."""
    if x.shape != active.shape:
        x = np.broadcast_to(x, active.shape)
    return x.ravel() if active.all() else x[active]


class _Visitors:
    """For each element, the first and last of the threads that have touched it."""

    def __init__(self, size: int) -> None:
        self.first, self.last = np.full(size, 2**62), np.full(size, -1)
        self.met = np.ones(size, np.int32)  # the widest group of threads at a barrier since then
        self.empty = True

    def add(self, at: Array, thread: Array) -> None:
        ordered = self.met[at] > 1
        if ordered.any():  # whoever comes after this thread comes after those whom it has met
            self.forget(at[ordered & ~self._strangers(at, thread)])
            self.met[at] = 1
        np.minimum.at(self.first, at, thread)
        np.maximum.at(self.last, at, thread)
        self.empty = False

    def replace(self, at: Array, thread: Array) -> bool:
        """Make `thread` the only visitor. Returns whether two threads came for one element."""
        self.last[at] = thread
        self.first[at] = stayed = self.last[at]
        self.met[at], self.empty = 1, False
        return bool((stayed != thread).any())

    def others(self, at: Array, thread: Array) -> bool:
        """Whether any element has a visitor whom `thread` has not met at a barrier since."""
        return not self.empty and bool(self._strangers(at, thread).any())

    def _strangers(self, at: Array, thread: Array) -> Array:
        met = self.met[at]
        if met.size and met.min() == met.max():
            met = met[0]  # NumPy divides by one number many times faster than by an array
        start = thread // met * met
        return (self.first[at] < start) | (self.last[at] >= start + met)

    def forget(self, where: Array) -> None:
        if not self.empty:
            self.first[where], self.last[where] = 2**62, -1


class Memory:
    """`data`, indexed from `buffer.span.start`; for shared memory, one copy after another."""

    def __init__(self, buffer: Buffer, data: Array, mutable: bool, counts: Counts | None) -> None:
        self.buffer, self.data, self.counts = buffer, data, counts
        self.visitors = (_Visitors(data.size), _Visitors(data.size)) if mutable else None

    def fail(self, problem: str) -> SimulationError:
        space = "shared" if self.buffer.shared else "global"
        return SimulationError(f"{problem} in {space} {self.buffer.name!r}")

    def locate(
        self, index: Array, lanes: int, active: Array, overhang: bool = False
    ) -> tuple[Array, Array]:
        """Each lane's element, counted from the start of the span, and whether it takes part."""
        buffer, size = self.buffer, self.buffer.dtype.itemsize
        index = np.broadcast_to(index, (len(active), index.shape[1])).astype(np.int64)
        vector = index.shape[1] < lanes
        if vector:
            if active.shape[1] > 1:
                raise self.fail("a vector access under a mask per lane")
            address = (index + buffer.misalignment) * size + buffer.offset
            if (address % min(16, lanes * size) * active).any():
                raise self.fail("a misaligned vector access")
        if self.counts is not None:
            taking_part = np.broadcast_to(active, index.shape)
            self.count(self.counts, index, lanes if vector else 1, taking_part)
        at = (index + np.arange(lanes) if vector else index) - buffer.span.start
        if active.all() and at.min() >= 0 and at.max() < len(buffer.span):
            return at, np.ones(at.shape, bool)
        inside = (at >= 0) & (at < len(buffer.span))
        may_overhang = vector and overhang and lanes * size <= 16
        allowed = inside.any(1, keepdims=True) if may_overhang else inside
        if (outside := active & ~allowed).any():
            culprit = at[np.broadcast_to(outside, at.shape)][0] + buffer.span.start
            raise self.fail(f"an access out of bounds, at {culprit} of {buffer.span},")
        return at, active & inside

    def read(self, at: Array, active: Array, thread: Array) -> Array:
        chosen = _select(at, active)
        if self.visitors:
            writers, readers = self.visitors
            who = _select(thread, active)
            if writers.others(chosen, who):
                raise self.fail("a race: a thread reads what another wrote, with no barrier,")
            readers.add(chosen, who)
        if chosen.size == at.size:
            return self.data[at]
        result = poison(at.shape, self.data.dtype)
        result[active] = self.data[chosen]
        return result

    def write(self, at: Array, active: Array, thread: Array, value: Array) -> None:
        chosen = _select(at, active)
        if self.visitors:
            writers, readers = self.visitors
            who = _select(thread, active)
            clash = readers.others(chosen, who) or writers.others(chosen, who)
            readers.forget(chosen)
            if clash or writers.replace(chosen, who):
                raise self.fail("a race: a thread writes what another used, with no barrier,")
        self.data[chosen] = _select(value, active)

    def add(self, at: Array, active: Array, thread: Array, value: Array) -> None:
        """Atomically, so these threads do not race with each other."""
        chosen = _select(at, active)
        if self.visitors:
            self.visitors[0].add(chosen, _select(thread, active))
        np.add.at(self.data, chosen, _select(value, active))

    def barrier(self, group: int, waiting: range, active: Array) -> None:
        """The `active` ones of the threads `waiting` have met, in groups of the given size."""
        for visitors in self.visitors or ():
            if not visitors.empty:
                last = visitors.last - waiting.start
                at = np.flatnonzero((last >= 0) & (last < len(waiting)))
                at = at[active[last[at], 0]]
                visitors.met[at] = np.maximum(visitors.met[at], group)

    def count(self, counts: Counts, index: Array, lanes: int, active: Array) -> None:
        raise NotImplementedError


class GlobalMemory(Memory):
    def __init__(self, buffer: Buffer, address: int, mutable: bool, counts: Counts | None) -> None:
        data = host_view(buffer, address)
        super().__init__(buffer, data, mutable and not buffer.flag, counts)
        self.also_loaded = False
        self.was_read = np.zeros(data.size if counts else 0, bool)

    def read(self, at: Array, active: Array, thread: Array) -> Array:
        if self.counts:
            self.was_read[at[active]] = True
        return super().read(at, active, thread)

    def barrier(self, group: int, waiting: range, active: Array) -> None:
        if self.also_loaded:  # only then can order matter, and keeping track of it is slow
            super().barrier(group, waiting, active)

    def written(self) -> int:
        return int((self.visitors[0].last >= 0).sum()) if self.visitors else 0

    def check_written(self, owed: int) -> None:
        if self.written() != owed:
            raise self.fail(f"{owed - self.written()} of {owed} elements are left unwritten")

    def bytes_touched(self) -> int:
        return (int(self.was_read.sum()) + self.written()) * self.buffer.dtype.itemsize

    def count(self, counts: Counts, index: Array, lanes: int, active: Array) -> None:
        size = self.buffer.dtype.itemsize
        for offset in range(0, lanes * size, 16):
            sector = ((index + self.buffer.misalignment) * size + offset) // SECTOR
            counts.sectors += int(_distinct(sector, active, WARP)[1].sum())


class SharedMemory(Memory):
    def __init__(self, buffer: Buffer, blocks: int, counts: Counts | None) -> None:
        super().__init__(buffer, poison((blocks * len(buffer.span),), buffer.dtype), True, counts)
        self.arriving = np.zeros(self.data.size, bool)

    def read(self, at: Array, active: Array, thread: Array) -> Array:
        if self.arriving[_select(at, active)].any():
            raise self.fail("a load of a copy that was not awaited,")
        return super().read(at, active, thread)

    def barrier(self, group: int, waiting: range, active: Array) -> None:
        if not active.all():
            super().barrier(group, waiting, active)
            return
        for visitors in self.visitors or ():  # all of whom are among those waiting
            np.maximum(visitors.met, group, out=visitors.met)

    def expect(self, at: Array, active: Array, thread: Array, value: Array) -> Callable[[], None]:
        """Start a copy, and return what completes it."""
        chosen = _select(at, active)

        def arrive() -> None:
            self.arriving[chosen] = False
            self.write(at, active, thread, value)

        self.write(at, active, thread, value)
        self.arriving[chosen] = True
        return arrive

    def count(self, counts: Counts, index: Array, lanes: int, active: Array) -> None:
        size = self.buffer.dtype.itemsize
        words = max(1, min(16, lanes * size) // 4)  # wide accesses serve fewer threads at once
        address, banks = index * size + self.buffer.offset, BANKS // words
        unit, fresh = _distinct(address // (4 * words), active, WARP // words)
        turns = np.stack([((unit % banks == k) & fresh).sum(1) for k in range(banks)]).max(0)
        counts.bank_conflicts += int(np.maximum(turns - 1, 0).sum()) * max(1, lanes * size // 16)


def _distinct(unit: Array, active: Array, threads: int) -> tuple[Array, Array]:
    """Per instruction and group of threads: the units in order, and which of them are new."""
    nothing = np.iinfo(np.int64).min
    ordered = np.sort(np.where(active, unit, nothing).T.reshape(-1, threads), axis=1)
    return ordered, np.diff(ordered, axis=1, prepend=nothing) != 0
