"""Compiling kernels, as few as possible: in memory, on disk, and one for many shapes."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from refuse.dtypes import exact_text
from refuse.kernel import Emitter, Kernel
from refuse.kernel.emitter import Launch
from refuse.runtime import disk
from refuse.runtime.signature import Supply, generalise, restless, signature

T = TypeVar("T")

MAX_STRUCTURES = 1024
MAX_PARAMETERS = 96  # with the buffers, these must fit in a launch's 4 KB of arguments


@dataclass
class Counters:
    traces: int = 0
    compiles: int = 0
    disk_hits: int = 0


COUNTERS = Counters()


class Recent(Generic[T]):
    """A table that forgets its oldest entries. Reading it takes no lock."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.entries: OrderedDict[Hashable, T] = OrderedDict()
        self.get = self.entries.get

    def put(self, key: Hashable, value: T) -> T:
        self.entries[key] = value
        self.entries.move_to_end(key)
        if len(self.entries) > self.limit:
            self.entries.popitem(last=False)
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


_versions: Recent[list[_Version]] = Recent(MAX_STRUCTURES)
_lock = threading.RLock()


def compile_all(emitter: Emitter, kernels: Sequence[Kernel]) -> list[tuple[Launch, list[Any]]]:
    """For each kernel, a launcher and the further arguments that it takes.

    Loading runs in other threads, so the driver's JIT overlaps with the next translation.
    """
    with _lock, ThreadPoolExecutor(8) as pool:
        submit = pool.submit if len(kernels) > 1 else _at_once
        pending = [_find(emitter, kernel, submit) for kernel in kernels]
        return [(launch.result(), extra) for launch, extra in pending]


def as_launch(library: Callable[[Sequence[Any]], None]) -> Launch:
    """A kernel that a library runs, such as a CPU's matmul, needs no compiling."""
    return lambda kernel, arguments, stream: library(arguments)


def _at_once(function: Callable[..., T], *args: Any) -> Future[T]:
    done: Future[T] = Future()
    done.set_result(function(*args))
    return done


def _find(
    emitter: Emitter, kernel: Kernel, submit: Callable[..., Future[Launch]]
) -> tuple[Future[Launch], list[Any]]:
    if kernel.library:
        return _at_once(as_launch, kernel.library), []
    if emitter.version is None:
        return submit(emitter.load, kernel, emitter.translate(kernel)), []

    structure, numbers = signature(kernel)
    texts = list(map(exact_text, numbers))
    key: Any = (emitter, disk.digest(structure))
    versions = [
        v for v in _versions.get(key) or () if not (v.launch.done() and v.launch.exception())
    ]
    version = next((v for v in versions if not v.misfits(texts)), None)
    if version is None:
        # Its parameters are the numbers that have differed, and those that are expected to.
        needed = versions[-1].varying | versions[-1].misfits(texts) if versions else set()
        choices: list[set[int]] = [needed | restless(kernel), needed, set()]
        varying = next(choice for choice in choices if len(choice) <= MAX_PARAMETERS)
        general, supply = generalise(kernel, varying) if varying else (kernel, lambda _: [])
        fixed = ["?" if k in varying else text for k, text in enumerate(texts)]
        code = _translate(emitter, general, f"{emitter.version}\n{structure}\n{fixed}")
        version = _Version(fixed, varying, supply, submit(emitter.load, general, code))
        versions = [*versions[:1], *versions[1:][-7:], version]
    _versions.put(key, versions)
    return version.launch, version.supply(numbers)


def _translate(emitter: Emitter, kernel: Kernel, key: str) -> bytes:
    code = disk.read(key)
    if code is not None:
        COUNTERS.disk_hits += 1
        return code
    code = emitter.translate(kernel)
    COUNTERS.compiles += 1
    disk.write(key, code)
    return code
