"""Compiling kernels, as few as possible: in memory, on disk, and one for many shapes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from refuse.concurrency import COMPILER_LOCK, at_once, submit
from refuse.dtypes import exact_text
from refuse.kernel import Emitter, Kernel
from refuse.kernel.emitter import NOT_COMPILED, Launch
from refuse.kernel.specialize import Supply, generalise, restless, signature
from refuse.runtime import disk

T = TypeVar("T")

MAX_STRUCTURES = 1024
MAX_PARAMETERS = 96  # numbers that one kernel takes in place of constants


@dataclass
class Counters:
    traces: int = 0
    compiles: int = 0
    disk_hits: int = 0


COUNTERS = Counters()


class LRUCache(Generic[T]):
    """A table that forgets its least recently used entries. Reading it takes no lock."""

    def __init__(self, limit: int) -> None:
        self.limit, self.clock = limit, itertools.count()
        self.entries: dict[Hashable, list[Any]] = {}  # the time of its last use, and a value

    def get(self, key: Hashable) -> T | None:
        entry = self.entries.get(key)
        if entry is None:
            return None
        entry[0] = next(self.clock)
        return entry[1]

    def put(self, key: Hashable, value: T) -> T:
        self.entries[key] = [next(self.clock), value]
        if len(self.entries) > self.limit:
            oldest, _ = min(self.entries.copy().items(), key=lambda item: item[1][0])
            self.entries.pop(oldest, None)
        return value


@dataclass
class _Version:
    """A compiled kernel. It serves any numbers that match `fixed` where it is not `varying`."""

    fixed: list[str]
    varying: set[int]
    supply: Supply
    launch: Future[Launch] = field(default_factory=Future)

    def misfits(self, numbers: list[str]) -> set[int]:
        return {
            k for k, (a, b) in enumerate(zip(self.fixed, numbers, strict=True)) if a != b
        } - self.varying


_versions: LRUCache[list[_Version]] = LRUCache(MAX_STRUCTURES)


def compile_all(
    emitter: Emitter, kernels: Sequence[Kernel], dynamic: bool = True
) -> list[tuple[Launch, list[Any]]]:
    """For each kernel, a launcher and the further arguments that it takes: none unless `dynamic`.

    Loading runs in other threads, so the driver's JIT overlaps with the next translation.
    """
    with COMPILER_LOCK, ThreadPoolExecutor(8) as pool:
        start = partial(submit, pool) if len(kernels) > 1 else at_once
        pending = [_find(emitter, kernel, dynamic, start) for kernel in kernels]
        return [(launch.result(), extra) for launch, extra in pending]


def as_launch(library: Callable[[Sequence[Any]], None]) -> Launch:
    """A kernel that a library runs, such as a CPU's matmul, needs no compiling."""
    return lambda kernel, arguments, stream: library(arguments)


def _find(
    emitter: Emitter, kernel: Kernel, dynamic: bool, start: Callable[..., Future[Launch]]
) -> tuple[Future[Launch], list[Any]]:
    if kernel.library:
        return at_once(as_launch, kernel.library), []
    if emitter.version is None:
        return start(emitter.load, kernel, emitter.translate(kernel)), []

    structure, numbers = signature(kernel)
    texts = list(map(exact_text, numbers))
    key: Any = (emitter, disk.digest(structure if dynamic else f"{structure}\n{texts}"))
    versions = [
        v for v in _versions.get(key) or () if not (v.launch.done() and v.launch.exception())
    ]
    version = next((v for v in versions if not v.misfits(texts)), None)
    if version is None:
        # Its parameters are the numbers that have differed, and those that are expected to.
        needed = versions[-1].varying | versions[-1].misfits(texts) if versions else set()
        choices = [needed | restless(kernel), needed]
        room = (emitter.target.parameter_bytes - kernel.parameter_bytes) // 16  # a divisor takes 16
        most = min(MAX_PARAMETERS, room)
        varying = next((choice for choice in choices if len(choice) <= most), set())
        general, supply = generalise(kernel, varying) if varying else (kernel, lambda _: [])
        fixed = ["?" if k in varying else text for k, text in enumerate(texts)]
        code = _translate(emitter, general, f"{emitter.version}\n{structure}\n{fixed}")
        version = _Version(fixed, varying, supply, start(emitter.load, general, code))
        versions = [*versions[:1], *versions[1:][-7:], version]
    _versions.put(key, versions)
    return version.launch, version.supply(numbers)


def _translate(emitter: Emitter, kernel: Kernel, key: str) -> bytes:
    if emitter.version == NOT_COMPILED:
        return emitter.translate(kernel)
    code = disk.read(key)
    if code is not None:
        COUNTERS.disk_hits += 1
        return code
    code = emitter.translate(kernel)
    COUNTERS.compiles += 1
    disk.write(key, code)
    return code
