"""An executable, loaded on a device: it allocates buffers, launches kernels, and frees."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from refuse.concurrency import cached_property
from refuse.dtypes import F64, I32, U8, DType, is_float
from refuse.errors import BoundsError
from refuse.kernel import Kernel
from refuse.runtime.arrays import library_of, resident
from refuse.runtime.arrays.base import ArrayInfo, Library
from refuse.runtime.devices import gpu_of, launcher, loader, memory_of
from refuse.runtime.executable import LONG, Executable
from refuse.runtime.replay import Replay, Step
from refuse.runtime.resizing import changed, resizer
from refuse.sizes.formulas import Values, at, has_refs

# A CUDA graph points at a program's code and constants, and nothing tells us when it is gone.
_in_graphs: set[Program] = set()


class Program:
    """A run fills a table of slots: the inputs' addresses, the scalars, then all else it passes.

    The last inputs are the `constants`, which are arrays on the device. If sizes vary, only what
    `resized` returns can run.
    """

    def __init__(
        self, executable: Executable, device: str, library: Library, constants: Sequence[Any] = ()
    ) -> None:
        self.executable, self.device = executable, device
        self.library, self.constants = library, constants
        self.gpu, self.memory = gpu_of(device), memory_of(device)
        self.rounding = list(map(rounder, executable.scalars))
        passed = len(executable.inputs) - len(constants)
        scalars = range(passed, passed + len(executable.scalars))  # their slots
        slots = [k if k < passed else k + len(scalars) for k in range(len(executable.buffers))]
        # The first contents of the slots that follow the scalars.
        self.rest = [library_of(x).key_and_address(x)[1] for x in constants]

        # Arrays that are alike share an allocator, and this has its number. The scratch's is 0.
        self.layouts = {ArrayInfo((executable.scratch_bytes,), U8, (1,), device): 0}
        self.scratch: list[tuple[int, int]] = []  # each a slot and an offset
        self.results: list[int] = []
        self.error_slot = None  # unless the GPU has a word of its own for that
        allocations, finished = defaultdict(list), defaultdict(list)  # by launch; None for empty
        for slot, x in zip(slots, executable.buffers, strict=True):
            if x.is_input:
                continue
            self.rest.append(self.gpu.error_address if self.gpu and x.kind == "error" else 0)
            binds_whole_allocations = self.memory is not None
            kind = "intermediate" if x.kind == "scratch" and binds_whole_allocations else x.kind
            if kind in ("output", "intermediate"):
                info = ArrayInfo(x.shape, x.dtype, x.strides, device)
                layout = self.layouts.setdefault(info, len(self.layouts))
                allocations[x.lifetime[0] if x.lifetime else None].append((slot, layout))
            if kind == "output":
                self.results.append(slot)
            elif kind == "intermediate":
                finished[x.lifetime[-1]].append(slot)
            elif kind == "scratch":
                self.scratch.append((slot, x.offset))
            elif kind == "error" and not self.gpu:
                self.error_slot = slot
        self.empty = allocations[None]
        self.allocators: list[Any] = [
            None if has_refs(*x.shape, *x.strides) else library.allocator(x) for x in self.layouts
        ]

        self.steps = []
        for k, each in enumerate(executable.launches):
            start = scalars.stop + len(self.rest)
            self.rest += each.constants
            arguments = [*(slots[x] for x in each.buffers), *(passed + x for x in each.scalars)]
            picker = _picker([*arguments, *range(start, start + len(each.constants))])
            launch = launcher(each.code, loader(device))
            self.steps.append(
                Step(launch, frozenset(arguments), picker, allocations[k], finished[k])
            )
        self.kernels = [each.sizes for each in executable.launches]
        self.allocations = [each for own in allocations.values() for each in own]
        # A graph cannot free an intermediate between two launches.
        is_replayed = len(self.steps) >= LONG and not any(finished.values())
        self.replay = Replay(self.gpu, self.steps, scalars) if self.gpu and is_replayed else None

    def resized(self, values: Values) -> Program:
        """The program of a variant, ready to run at the sizes of one call."""
        allocators = self.allocators.copy()
        for (shape, dtype, strides, device), k in self.layouts.items():
            if allocators[k] is None:
                info = ArrayInfo(at(shape, values), dtype, at(strides, values), device)
                allocators[k] = self.library.allocator(info)
        kernels = [resize(values) for resize in self._resizers]
        rest, old = [*at(self.rest, values)], self.replay
        replay = Replay(old.gpu, old.steps, old.scalars) if old else None
        return changed(self, allocators=allocators, kernels=kernels, rest=rest, replay=replay)

    @cached_property
    def _resizers(self) -> list[Callable[[Values], Kernel]]:
        return [resizer(each.sizes, each.code) for each in self.executable.launches]

    def run(self, addresses: list[int], scalars: Sequence[Any], stream: int) -> list[Any]:
        """Returns the fresh outputs."""
        gpu, replay = self.gpu, self.replay
        if replay:  # which keeps the addresses, and must not keep their lenders
            addresses = list(map(int, addresses))
        if scalars:
            addresses = addresses + [f(x) for f, x in zip(self.rounding, scalars, strict=True)]
        slots = addresses + self.rest
        arrays: dict[int, Any] = {}
        if self.error_slot is not None:
            error: Any = np.zeros((), I32)
            error = error if self.memory is None else resident.dense_copy(error, self.device)
            _, slots[self.error_slot] = library_of(error).key_and_address(error)
        entered = gpu and gpu.enter()
        try:
            if stream and gpu and gpu.is_capturing(stream):
                _in_graphs.add(self)
                replay = None
            elif gpu:
                gpu.tidy()
            allocators = self.allocators
            if self.scratch:
                arrays[-1], start = allocators[0]()
                for slot, offset in self.scratch:
                    slots[slot] = start + offset
            if replay and replay.is_due():
                for slot, layout in self.allocations:
                    arrays[slot], slots[slot] = allocators[layout]()
                replay.run(self.kernels, slots, stream)
            else:
                self._launch_each(arrays, slots, stream)
        finally:
            if entered and gpu:
                gpu.leave()
        if self.memory is not None:
            self.memory.submit()
        if self.error_slot is not None and (error if self.memory is None else error.numpy()):
            raise BoundsError("an index array is out of bounds")
        return [arrays[slot] for slot in self.results]

    def _launch_each(self, arrays: dict[int, Any], slots: list[Any], stream: int) -> None:
        allocators, kernels = self.allocators, self.kernels
        for k, (launch, _, arguments, allocations, finished) in enumerate(self.steps):
            for slot, layout in allocations:
                arrays[slot], slots[slot] = allocators[layout]()
            launch(kernels[k], arguments(slots), stream)
            for slot in finished:
                del arrays[slot]
        for slot, layout in self.empty:
            arrays[slot], _ = allocators[layout]()


def _picker(slots: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """Gives a sequence even for one slot, where `itemgetter` would give the bare item."""
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))


def rounder(dtype: DType) -> Callable[[Any], Any]:
    """Rounds a scalar argument as NumPy would, before a kernel widens it again."""
    if dtype == F64 or not is_float(dtype):
        return lambda number: number

    def rounded(number: float) -> float:
        if abs(number) < 6e4:  # which no float overflows at, and `errstate` is slow
            return float(dtype.type(number))
        with np.errstate(over="ignore"):
            return float(dtype.type(number))

    return rounded
