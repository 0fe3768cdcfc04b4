"""Running a graph on users' arrays: choosing the device, and moving only what must move."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refuse import ir
from refuse.errors import ArgumentError
from refuse.kernel import Emitter
from refuse.runtime import arrays, device_array
from refuse.runtime.arrays import NUMPY, Library
from refuse.runtime.program import Program
from refuse.sched import Schedule


def library(array: Any) -> Library:
    found = arrays.library_of(type(array))
    assert found is not None
    return found


def as_input(array: Any, name: str = "") -> ir.Input:
    shape, dtype, strides, _ = library(array).facts(array)
    _, address = library(array).glance(array)
    if address % dtype.itemsize and all(shape):
        raise ArgumentError(
            f"{name or 'an array'} is not aligned to its {dtype.itemsize}-byte elements"
        )
    return ir.Input(shape, dtype, strides, address % 16 // dtype.itemsize, name)


def choose_device(asked: str | None, given: Sequence[Any], names: Sequence[str]) -> str:
    """Where the arrays live, unless the user has asked. Host arrays go to a GPU only if asked."""
    homes = {
        library(array).facts(array).device: name
        for array, name in zip(given[::-1], names[::-1], strict=True)
    }
    gpus = sorted(set(homes) - {"cpu"})
    if len(gpus) > 1 or (len(homes) > 1 and asked is None):
        (first, one), (second, other), *_ = sorted(
            homes.items(), key=lambda item: item[0] not in gpus
        )
        raise ArgumentError(
            f"{one} is on {first} and {other} is on {second}", hint="move the arrays to one device"
        )
    if asked is None or asked == "cuda":
        return gpus[0] if gpus else "cpu" if asked is None else "cuda:0"
    if gpus and gpus[0] != asked:
        raise ArgumentError(
            f"{homes[gpus[0]]} is on {gpus[0]}, and device={asked!r} was asked for",
            hint="move the array, or leave out device=",
        )
    return asked


class Call:
    """A program, for arrays of the same libraries and devices as the `examples`."""

    def __init__(
        self,
        schedule: Schedule,
        emitter: Emitter,
        device: str,
        examples: Sequence[Any],
        captured: Sequence[Any] = (),
    ) -> None:
        self.device, graph = device, schedule.graph
        self.libraries = libraries = [library(array) for array in examples]
        self.facts = [lib.facts(array) for lib, array in zip(libraries, examples, strict=True)]
        self.names = [node.name for node in graph.inputs]
        on_gpu = device.startswith("cuda")
        self.uploaded = [
            k for k, facts in enumerate(self.facts) if on_gpu and facts.device == "cpu"
        ]
        resident = [lib for k, lib in enumerate(libraries) if k not in self.uploaded]
        # Results are of the first array's kind, unless some arrays are on the GPU and it is not.
        self.kind = (resident + libraries + [NUMPY])[0]
        self.downloads = on_gpu and not resident
        owner = device_array.LIBRARY if self.downloads else self.kind
        self.program = Program(schedule, emitter, device, owner)
        self.gpu, self.stream = self.program.gpu, owner.stream
        others = [*resident, *[device_array.LIBRARY] * bool(self.uploaded)]
        self.others = [lib for lib in dict.fromkeys(others) if lib is not owner and on_gpu]
        checks = (
            lib.check([x for x in examples if library(x) is lib])
            for lib in dict.fromkeys(libraries)
        )
        self.checks = [check for check in checks if check]

        self.captured = [device_array.to_device(x, device) if on_gpu else x for x in captured]
        if on_gpu and owner is not device_array.LIBRARY:
            for constant in self.captured:
                constant._lend()
        self.constants = [library(x).glance(x)[1] for x in self.captured]
        self.mutated = [graph.inputs.index(o.overwrites) for o in graph.outputs if o.overwrites]
        size = [buffer.dtype.itemsize for buffer in schedule.inputs]
        self.spans = [
            (x.span.start * n, x.span.stop * n) for x, n in zip(schedule.inputs, size, strict=True)
        ]
        self.plain = not (
            self.uploaded or self.downloads or self.others or self.checks or self.mutated
        )

    def __call__(
        self, given: Sequence[Any], addresses: list[int], scalars: Sequence[Any]
    ) -> list[Any]:
        gpu = self.gpu
        stream = self.stream(gpu.ordinal) if gpu else 0
        if gpu:
            gpu.check_indices()
        if self.plain:
            return self.program.run(addresses + self.constants, scalars, stream)

        for check in self.checks:
            check()
        self._check_mutation(given, addresses)
        copies = {
            k: device_array.upload(self.facts[k], addresses[k], self.device) for k in self.uploaded
        }
        places = [
            copies[k]._address if k in copies else address for k, address in enumerate(addresses)
        ]
        for other in self.others:
            assert gpu is not None
            gpu.order(other.stream(gpu.ordinal), stream)
        results = self.program.run(places + self.constants, scalars, stream)
        for other in self.others:
            assert gpu is not None
            gpu.order(stream, other.stream(gpu.ordinal))
        for k in self.mutated:
            if k in copies:
                arrays.on_host(self.facts[k], addresses[k])[...] = copies[k].numpy()
            self.libraries[k].mutated(given[k])
        return (
            [self.kind.from_numpy(result.numpy()) for result in results]
            if self.downloads
            else results
        )

    def _check_mutation(self, given: Sequence[Any], addresses: list[int]) -> None:
        for k in self.mutated:
            if not self.libraries[k].is_writable(given[k]):
                raise ArgumentError(
                    f"the function writes into {self.names[k]}, which is read-only",
                    hint="pass a writable array, or return a new one",
                )
        if not self.mutated:
            return
        # Sorted by start, an array overlaps an earlier one if it starts before the furthest end.
        ranges = sorted(
            (address + span[0], address + span[1], k)
            for k, (address, span) in enumerate(zip(addresses, self.spans, strict=False))
            if span[0] < span[1]
        )
        written = set(self.mutated)
        furthest = {True: (0, 0), False: (0, 0)}  # among the written arrays, and among all
        for start, stop, k in ranges:
            end, other = furthest[k not in written]
            if start < end:
                raise ArgumentError(
                    f"{self.names[other]} and {self.names[k]} overlap in memory, "
                    "and the function writes into one",
                    hint="pass a copy of one of them",
                )
            for group in {False, k in written}:
                furthest[group] = max(furthest[group], (stop, k))
