"""A compiled graph, ready to run: which buffers to allocate, what to launch, and when to free."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from refuse import index as ix
from refuse.dtypes import F64, U8, DType, is_float
from refuse.errors import BoundsError
from refuse.kernel import Emitter, Kernel
from refuse.kernel.emitter import Launch
from refuse.runtime import backends
from refuse.runtime.arrays import Allocate, Library
from refuse.runtime.compiler import compile_all
from refuse.sched import Schedule
from refuse.sched.context import INDEX_ERROR


class _Step(NamedTuple):
    allocations: list[tuple[int, Allocate]]
    launch: Launch
    kernel: Kernel
    arguments: Callable[[list[Any]], Sequence[Any]]
    finished: list[int]  # the slots of the buffers that no later launch uses


class Program:
    """A run fills a table of slots: the inputs' addresses, the scalars, then all else it passes."""

    def __init__(self, schedule: Schedule, emitter: Emitter, device: str, library: Library) -> None:
        graph, steps = schedule.graph, schedule.steps
        self.gpu = backends.gpu_of(device)
        self.rounding = [rounder(scalar.dtype) for scalar in graph.scalars]
        slots: dict[Any, int] = {x: k for k, x in enumerate([*schedule.inputs, *graph.scalars])}
        self.rest: list[Any] = []

        def new_slot(key: Any, value: Any = 0) -> int:
            self.rest.append(value)
            return slots.setdefault(key, len(slots))

        allocators = {}
        for output, buffer in zip(graph.outputs, schedule.outputs, strict=True):
            if output.overwrites is None:
                shape = output.node.shape
                strides = ix.dense_strides(shape) if output.strides is None else output.strides
                allocators[buffer] = library.allocator(shape, output.node.dtype, strides, device)
                new_slot(buffer)
        fresh = list(allocators)
        self.results = [slots[buffer] for buffer in fresh]
        last_use = {buffer: step for step in steps for buffer in step.kernel.buffers}
        self.checks_indices = INDEX_ERROR in last_use
        self.error_slot = new_slot(INDEX_ERROR, self.gpu.error_address if self.gpu else 0)

        self.steps = []
        for step, (launch, extra) in zip(
            steps, compile_all(emitter, [s.kernel for s in steps]), strict=True
        ):
            buffers = step.kernel.buffers
            for buffer in buffers:
                if buffer not in slots:
                    allocators[buffer] = library.allocator((buffer.nbytes,), U8, (1,), device)
                    new_slot(buffer)
            passed = [slots[x] for x in (*buffers, *step.scalars)] + [
                new_slot(object(), x) for x in extra
            ]
            allocations = [(slots[x], allocators.pop(x)) for x in buffers if x in allocators]
            done = [slots[x] for x in buffers if last_use[x] is step and slots[x] > self.error_slot]
            arguments = (
                itemgetter(*passed)
                if len(passed) > 1
                else itemgetter(slice(passed[0], passed[0] + 1))
            )
            self.steps.append(
                _Step(allocations, launch, _without_body(step.kernel, emitter), arguments, done)
            )
        self.empty = [(slots[buffer], allocate) for buffer, allocate in allocators.items()]

    def run(self, addresses: list[int], scalars: Sequence[Any], stream: int) -> list[Any]:
        """Returns the fresh outputs."""
        gpu = self.gpu
        rounded = (
            [convert(x) for convert, x in zip(self.rounding, scalars, strict=True)]
            if scalars
            else []
        )
        slots = addresses + rounded + self.rest
        arrays: dict[int, Any] = {}
        if self.checks_indices and not gpu:
            error = ctypes.c_int32()
            slots[self.error_slot] = ctypes.addressof(error)
        entered = gpu and gpu.enter()
        try:
            for allocations, launch, kernel, arguments, finished in self.steps:
                for slot, allocate in allocations:
                    arrays[slot], slots[slot] = allocate()
                launch(kernel, arguments(slots), stream)
                for slot in finished:
                    del arrays[slot]
        finally:
            if gpu and entered:
                gpu.leave()
        for slot, allocate in self.empty:
            arrays[slot], _ = allocate()
        if self.checks_indices and not gpu and error.value:
            raise BoundsError("an index array is out of bounds")
        return [arrays[slot] for slot in self.results]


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
