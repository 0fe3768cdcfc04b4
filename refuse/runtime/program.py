"""A compiled graph, ready to run: which buffers to allocate, what to launch, and when to free."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from refuse import index as ix
from refuse.compile import Schedule
from refuse.dtypes import F64, U8, DType, is_float
from refuse.errors import BoundsError
from refuse.jitting.kernels import compile_all
from refuse.kernel import Buffer, Emitter, Kernel
from refuse.kernel.emitter import Launch
from refuse.runtime import devices
from refuse.runtime.arrays import library_of
from refuse.runtime.arrays.base import Allocate, ArrayInfo, Library
from refuse.sched.view import INDEX_ERROR

# An allocation takes the host half as long as a launch, so small intermediates share one.
SCRATCH_BYTES = 4 << 20
ALIGNMENT = 256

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

    The graph's last inputs are the `constants`, which are arrays on the device.
    """

    def __init__(
        self,
        schedule: Schedule,
        emitter: Emitter,
        device: str,
        library: Library,
        constants: Sequence[Any] = (),
        dynamic: bool = True,
    ) -> None:
        graph, steps = schedule.graph, schedule.steps
        self.gpu, self.constants = devices.gpu_of(device), constants
        self.rounding = [rounder(scalar.dtype) for scalar in graph.scalars]
        passed = schedule.inputs[: len(schedule.inputs) - len(constants)]
        slots: dict[Any, int] = {x: k for k, x in enumerate([*passed, *graph.scalars])}
        self.rest: list[Any] = []

        def new_slot(key: Any, value: Any = 0) -> int:
            self.rest.append(value)
            return slots.setdefault(key, len(slots))

        def memory(nbytes: int) -> Allocate:
            return library.allocator(ArrayInfo((nbytes,), U8, (1,), device))

        for buffer, constant in zip(schedule.inputs[len(passed) :], constants, strict=True):
            new_slot(buffer, library_of(constant).key_and_address(constant)[1])
        allocators = _output_allocators(schedule, device, library)
        self.results = [new_slot(buffer) for buffer in allocators]
        last_use = {buffer: step for step in steps for buffer in step.kernel.buffers}
        self.checks_on_host = INDEX_ERROR in last_use and not self.gpu
        self.error_slot = new_slot(INDEX_ERROR, self.gpu.error_address if self.gpu else 0)

        offsets, total = _pack(buffer for buffer in last_use if buffer not in slots)
        self.scratch = [(new_slot(buffer), offset) for buffer, offset in offsets.items()]
        self.allocate_scratch = memory(total)
        large = {buffer: memory(buffer.nbytes) for buffer in last_use if buffer not in slots}
        allocators |= large
        for buffer in large:
            new_slot(buffer)

        self.steps = []
        compiled = compile_all(emitter, [step.kernel for step in steps], dynamic)
        for step, (launch, extra) in zip(steps, compiled, strict=True):
            buffers = step.kernel.buffers
            arguments = [slots[x] for x in (*buffers, *step.scalars)]
            arguments += [new_slot(object(), number) for number in extra]
            allocations = [(slots[x], allocators.pop(x)) for x in buffers if x in allocators]
            finished = [slots[x] for x in buffers if x in large and last_use[x] is step]
            kernel = _without_body(step.kernel, emitter)
            self.steps.append(_Step(allocations, launch, kernel, _picker(arguments), finished))
        self.empty = [(slots[buffer], allocate) for buffer, allocate in allocators.items()]

    def run(self, addresses: list[int], scalars: Sequence[Any], stream: int) -> list[Any]:
        """Returns the fresh outputs."""
        if scalars:
            addresses = addresses + [f(x) for f, x in zip(self.rounding, scalars, strict=True)]
        slots = addresses + self.rest
        arrays: dict[int, Any] = {}
        if self.checks_on_host:
            error = ctypes.c_int32()
            slots[self.error_slot] = ctypes.addressof(error)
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
        if self.checks_on_host and error.value:
            raise BoundsError("an index array is out of bounds")
        return [arrays[slot] for slot in self.results]


def _output_allocators(schedule: Schedule, device: str, library: Library) -> dict[Buffer, Allocate]:
    allocators = {}
    for output, buffer in zip(schedule.graph.outputs, schedule.outputs, strict=True):
        if output.overwrites is None:
            shape = output.node.shape
            strides = ix.dense_strides(shape) if output.strides is None else output.strides
            allocators[buffer] = library.allocator(
                ArrayInfo(shape, output.node.dtype, strides, device)
            )
    return allocators


def _pack(buffers: Iterable[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Offsets for the smallest buffers, as many as fit in the scratch memory, and their total."""
    offsets, total = {}, 0
    for buffer in sorted(buffers, key=lambda buffer: buffer.nbytes):
        if total + buffer.nbytes > SCRATCH_BYTES:
            break
        offsets[buffer] = total
        total += buffer.nbytes + -buffer.nbytes % ALIGNMENT
    return offsets, total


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


def _without_body(kernel: Kernel, emitter: Emitter) -> Kernel:
    """Compiled code needs only the launch's sizes, and a function may keep thousands of shapes."""
    return kernel if emitter.version is None else replace(kernel, body=[])
