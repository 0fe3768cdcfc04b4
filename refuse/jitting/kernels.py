"""The kernel cache. It compiles as few as possible: in memory, on disk, and one for many shapes."""

from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from inspect import getattr_static
from typing import Any, NamedTuple

from refuse.concurrency import COMPILER_LOCK, at_once, submit
from refuse.dtypes import exact_text
from refuse.kernel import Emitter, Kernel, specialize
from refuse.kernel.emitter import NOT_COMPILED
from refuse.kernel.specialize import LaunchArguments, parameterize
from refuse.runtime import disk
from refuse.runtime.devices import launcher
from refuse.runtime.executable import Code, KernelLaunch
from refuse.runtime.lru import LRUCache
from refuse.sched.view import ScheduledKernel

Kernels = Sequence[ScheduledKernel]

MAX_KEYS = 1024
RECENT_VERSIONS = 7  # that a key keeps, between its first and its newest
LOADING_THREADS = 8
MAX_PARAMETERS = 96  # numbers that one kernel takes in place of constants


@dataclass
class Counters:
    traces: int = 0
    compiles: int = 0
    disk_hits: int = 0


COUNTERS = Counters()


@dataclass
class _Version:
    """A kernel's code. It serves any numbers that match `fixed` where they are no `parameters`."""

    fixed: list[str]
    parameters: frozenset[int]
    compiled: tuple[Code, LaunchArguments] | None = None

    def misfits(self, numbers: list[str]) -> frozenset[int]:
        pairs = enumerate(zip(self.fixed, numbers, strict=True))
        return frozenset(k for k, (a, b) in pairs if a != b) - self.parameters


class _Match(NamedTuple):
    key: Hashable
    signature: str
    numbers: list[Any]
    version: _Version  # the one to use, which may be yet to compile
    versions: list[_Version]  # all that the cache should then hold for the key


_versions: LRUCache[list[_Version]] = LRUCache(MAX_KEYS)
_Pending = dict[Hashable, list[_Version]]  # entries that a preview has not put in that cache


def emit_all(emitter: Emitter, dynamic: bool, kernels: Kernels) -> list[KernelLaunch]:
    """The code of each kernel, loaded. Unless `dynamic`, none takes a constant as a parameter.

    Loading runs in other threads, so the driver's JIT overlaps with the next translation.
    """
    with COMPILER_LOCK, ThreadPoolExecutor(LOADING_THREADS) as pool:
        start = partial(submit, pool) if len(kernels) > 1 else at_once
        emitted, loading = [], {}
        for each in kernels:
            emitted.append(_emit(emitter, dynamic, each))
            if (code := emitted[-1].code) not in loading:
                loading[code] = start(launcher, code, emitter.load)
        for future in loading.values():
            future.result()
        return emitted


def translate_all(emitter: Emitter, kernels: Kernels) -> list[KernelLaunch]:
    """The code of each kernel, for a file: it is not loaded, and owes nothing to earlier calls."""
    with COMPILER_LOCK:
        return [_emit(emitter, False, each) for each in kernels]


def preview_all(emitter: Emitter, dynamic: bool, kernels: Kernels) -> list[ScheduledKernel]:
    """The kernels with the `parameters` that `emit_all` would give them. It changes no cache."""
    pending: _Pending = {}
    is_cached = getattr_static(emitter, "version", "") is not None  # reading it might load LLVM
    found = []
    for each in kernels:
        if is_cached and not each.library:
            match = _match(emitter, dynamic, each.kernel, pending)
            pending[match.key] = match.versions
            each = replace(each, parameters=match.version.parameters)
        found.append(each)
    return found


def _match(emitter: Emitter, dynamic: bool, kernel: Kernel, pending: _Pending) -> _Match:
    signature, numbers = specialize.signature(kernel)
    texts = list(map(exact_text, numbers))
    key: Any = (emitter, disk.digest(signature if dynamic else f"{signature}\n{texts}"))
    versions = pending.get(key) or _versions.get(key) or []
    if version := next((v for v in versions if not v.misfits(texts)), None):
        return _Match(key, signature, numbers, version, versions)
    # Its parameters are the numbers that have differed.
    needed: frozenset[int] = frozenset()
    if versions:
        needed = versions[-1].parameters | versions[-1].misfits(texts)
    room = (emitter.target.parameter_bytes - kernel.parameter_bytes) // 16  # a divisor takes 16
    parameters = needed if len(needed) <= min(MAX_PARAMETERS, room) else frozenset()
    version = _Version(["?" if k in parameters else x for k, x in enumerate(texts)], parameters)
    kept = [*versions[:1], *versions[1:][-RECENT_VERSIONS:], version]
    return _Match(key, signature, numbers, version, kept)


def _emit(emitter: Emitter, dynamic: bool, scheduled: ScheduledKernel) -> KernelLaunch:
    kernel = scheduled.kernel
    if scheduled.library:
        return KernelLaunch(scheduled.library, kernel)
    if emitter.version is None:
        return KernelLaunch(Code(kernel, emitter.translate(kernel)), kernel, scheduled.sizes)
    key, signature, numbers, version, versions = _match(emitter, dynamic, kernel, {})
    if version.compiled is None:
        general, arguments = parameterize(kernel, version.parameters)
        text = _translate(emitter, general, f"{emitter.version}\n{signature}\n{version.fixed}")
        loaded = general if getattr(emitter, "loads_ir", True) else replace(general, body=[])
        version.compiled = Code(loaded, text), arguments
    _versions.put(key, versions)
    code, arguments = version.compiled
    # A launch needs only the sizes, and a function may keep thousands of shapes.
    return KernelLaunch(code, replace(kernel, body=[]), (*scheduled.sizes, *arguments(numbers)))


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
