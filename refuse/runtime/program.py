"""An executable, loaded on a device: it allocates buffers, launches kernels, and frees."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from refuse.dtypes import F64, U8, DType, is_float
from refuse.errors import BoundsError
from refuse.kernel import Kernel
from refuse.kernel.emitter import Launch
from refuse.kernel.library import LibraryCall
from refuse.runtime.arrays import library_of
from refuse.runtime.arrays.base import Allocate, ArrayInfo, Library
from refuse.runtime.devices import gpu_of, launcher, loader
from refuse.runtime.executable import Executable
from refuse.runtime.resizing import changed, kernel_at, library_call_at
from refuse.sizes.formulas import Values, at, has_refs

# A CUDA graph points at a program's code and constants, and nothing tells us when it is gone.
_in_graphs: set[Program] = set()


class _Step(NamedTuple):
    allocations: list[tuple[int, Allocate]]
    launch: Launch
    kernel: Kernel
    arguments: Callable[[list[Any]], Sequence[Any]]
    finished: list[int]  # the slots of the buffers that no later launch uses


class Program:
    """A run fills a table of slots: the inputs' addresses, the scalars, then all else it passes.

    The last inputs are the `constants`, which are arrays on the device.
    """

    def __init__(
        self, executable: Executable, device: str, library: Library, constants: Sequence[Any] = ()
    ) -> None:
        self.executable, self.gpu, self.constants = executable, gpu_of(device), constants
        self.rounding = list(map(rounder, executable.scalars))
        passed, scalars = len(executable.inputs) - len(constants), len(executable.scalars)
        slots = [k if k < passed else k + scalars for k in range(len(executable.buffers))]
        self.rest = [library_of(x).key_and_address(x)[1] for x in constants]

        self.library, self.varying = library, {}  # the buffers whose sizes vary, by slot
        scratch = ArrayInfo((executable.scratch_bytes,), U8, (1,), device)
        self.allocate_scratch = library.allocator(scratch)
        self.scratch: list[tuple[int, int]] = []
        self.results: list[int] = []
        self.host_error_slot = None
        allocations, finished = defaultdict(list), defaultdict(list)  # by launch; None for empty
        for slot, x in zip(slots, executable.buffers, strict=True):
            if not x.is_input:
                self.rest.append(self.gpu.error_address if self.gpu and x.kind == "error" else 0)
            if x.kind in ("output", "intermediate"):
                first = x.lifetime[0] if x.lifetime else None
                info = ArrayInfo(x.shape, x.dtype, x.strides, device)
                if has_refs(*x.shape, *x.strides):
                    self.varying[slot] = info
                allocate: Any = None if slot in self.varying else library.allocator(info)
                allocations[first].append((slot, allocate))
            if x.kind == "output":
                self.results.append(slot)
            elif x.kind == "intermediate":
                finished[x.lifetime[-1]].append(slot)
            elif x.kind == "scratch":
                self.scratch.append((slot, x.offset))
            elif x.kind == "error" and not self.gpu:
                self.host_error_slot = slot
        self.empty = allocations[None]

        self.steps = []
        for k, each in enumerate(executable.launches):
            start = passed + scalars + len(self.rest)
            self.rest += each.constants
            arguments = [*(slots[x] for x in each.buffers), *(passed + x for x in each.scalars)]
            picker = _picker([*arguments, *range(start, start + len(each.constants))])
            launch = launcher(each.code, loader(device))
            self.steps.append(_Step(allocations[k], launch, each.sizes, picker, finished[k]))

    def resized(self, values: Values) -> Program:
        """The program of a variant, ready to run at the sizes of one call."""

        def allocators(known: list[tuple[int, Allocate]]) -> list[tuple[int, Allocate]]:
            return [(slot, allocate or allocator(*self.varying[slot])) for slot, allocate in known]

        def allocator(shape: Any, dtype: DType, strides: Any, device: str) -> Allocate:
            info = ArrayInfo(at(shape, values), dtype, at(strides, values), device)
            return self.library.allocator(info)

        steps = []
        for step, (code, *_) in zip(self.steps, self.executable.launches, strict=True):
            allocations, launch, kernel, arguments, finished = step
            if type(code) is LibraryCall:
                launch = library_call_at(code, values).launch
            kernel = kernel_at(kernel, values, self.gpu is not None)
            steps.append(_Step(allocators(allocations), launch, kernel, arguments, finished))
        rest = [*at(self.rest, values)]
        return changed(self, steps=steps, rest=rest, empty=allocators(self.empty))

    def run(self, addresses: list[int], scalars: Sequence[Any], stream: int) -> list[Any]:
        """Returns the fresh outputs."""
        if scalars:
            addresses = addresses + [f(x) for f, x in zip(self.rounding, scalars, strict=True)]
        slots = addresses + self.rest
        arrays: dict[int, Any] = {}
        if self.host_error_slot is not None:
            error = ctypes.c_int32()
            slots[self.host_error_slot] = ctypes.addressof(error)
        gpu = self.gpu
        entered = gpu and gpu.enter()
        try:
            if stream and gpu and gpu.is_capturing(stream):
                _in_graphs.add(self)
            elif gpu:
                gpu.tidy()
            if self.scratch:
                arrays[-1], start = self.allocate_scratch()
                for slot, offset in self.scratch:
                    slots[slot] = start + offset
            for allocations, launch, kernel, arguments, finished in self.steps:
                for slot, allocate in allocations:
                    arrays[slot], slots[slot] = allocate()
                launch(kernel, arguments(slots), stream)
                for slot in finished:
                    del arrays[slot]
            for slot, allocate in self.empty:
                arrays[slot], _ = allocate()
        finally:
            if entered and gpu:
                gpu.leave()
        if self.host_error_slot is not None and error.value:
            raise BoundsError("an index array is out of bounds")
        return [arrays[slot] for slot in self.results]


def _picker(slots: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))


def rounder(dtype: DType) -> Callable[[Any], Any]:
    """Rounds a scalar argument as NumPy would, before a kernel widens it again."""
    if dtype == F64 or not is_float(dtype):
        return lambda number: number

    def rounded(number: float) -> float:
        if abs(number) < 6e4:
            return float(dtype.type(number))
        with np.errstate(over="ignore"):
            return float(dtype.type(number))

    return rounded
