"""Autotuning: time a few other ways to schedule each segment, and remember the fastest.

Each candidate changes one of the scheduler's decisions. A last one makes all the changes that won.
"""

import json
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refuse.concurrency import submit
from refuse.dtypes import is_float
from refuse.errors import ArgumentError
from refuse.jitting.harness import Harness
from refuse.jitting.kernels import COUNTERS, LOADING_THREADS
from refuse.kernel import Buffer, Emitter
from refuse.kernel.specialize import signature
from refuse.runtime import disk
from refuse.runtime.devices import launcher
from refuse.runtime.executable import Code, KernelLaunch
from refuse.runtime.lru import LRUCache
from refuse.sched.limits import Build, alternatives
from refuse.sched.view import ScheduledKernel

MOST_CANDIDATES = 12  # per segment, besides the scheduler's own plan and the last one
MARGIN = 0.98  # a smaller gain may be noise
QUIET_SECONDS = 2.0  # after which progress is shown

_winners: LRUCache[bytes] = LRUCache(4096)  # for when the disk cannot keep them


@dataclass
class _Candidate:
    choices: dict[str, Any]
    kernels: list[ScheduledKernel]
    seconds: float = 0.0


class Autotuner:
    """Picks the kernels for each segment of one graph: the `tuner` of `schedule`."""

    def __init__(self, emitter: Emitter, device: str) -> None:
        self.emitter, self.device, self.start = emitter, device, time.monotonic()

    def __call__(self, build: Build) -> list[ScheduledKernel]:
        usual = _Candidate({}, build({}))
        changes = alternatives(usual.kernels)
        if not changes:
            return usual.kernels
        key = self._key(usual.kernels)
        record = _winners.get(key) or disk.read(key)
        if record is None:
            try:
                record = json.dumps(self._search(build, usual, changes)).encode()
            except MemoryError:  # there is no room for scratch copies of the arrays
                return usual.kernels
            disk.write(key, record)
        choices, reason = json.loads(_winners.put(key, record))
        chosen = {topic: value for topic, value in changes if choices.get(topic) == repr(value)}
        return (_attempt(build, chosen, reason) or usual).kernels

    def _key(self, kernels: Sequence[ScheduledKernel]) -> str:
        """Sizes count by their bit length, so a growing input is tuned once per doubling."""
        parts = [f"tuning {self.emitter.version} {self.emitter.target}"]
        for scheduled in kernels:
            key, numbers = signature(scheduled.kernel)
            sizes = [scheduled.kernel.grid, scheduled.bytes_moved]
            sizes += [n for n in numbers if type(n) is int]
            parts += key, str([n.bit_length() for n in sizes])
        return disk.digest("\n".join(parts))

    def _search(
        self, build: Build, usual: _Candidate, changes: list[tuple[str, Any]]
    ) -> tuple[dict[str, str], str]:
        """The best choices, as text, and the reason to give for them."""
        distinct = {_fingerprint(usual.kernels): usual}
        for topic, value in changes:
            if len(distinct) <= MOST_CANDIDATES and (other := _attempt(build, {topic: value})):
                distinct.setdefault(_fingerprint(other.kernels), other)
        candidates = list(distinct.values())
        if len(candidates) == 1:
            return {}, ""

        nodes = {node for each in candidates for x in each.kernels for node in x.scalars}
        harness = Harness(self.emitter, self.device, _contents, dict.fromkeys(nodes, 1))
        self._time(harness, candidates)
        together: dict[str, Any] = {}
        for each in sorted(candidates, key=lambda each: -each.seconds):
            if each.seconds < MARGIN * usual.seconds:
                together |= each.choices
        if len(together) > 1 and (last := _attempt(build, together)):
            self._time(harness, [last])
            candidates.append(last)

        best = min(candidates, key=lambda each: each.seconds) if together else usual
        times = f"{best.seconds * 1e6:,.1f} us, against {usual.seconds * 1e6:,.1f} us untuned"
        reason = f"it was the fastest of {len(candidates)} plans: {times}"
        return {topic: repr(value) for topic, value in best.choices.items()}, reason

    def _time(self, harness: Harness, candidates: Sequence[_Candidate]) -> None:
        """Losers stay out of the kernel caches, where they would pass for changing shapes."""
        emitted, loading = [], []
        with ThreadPoolExecutor(LOADING_THREADS) as pool:
            for number, each in enumerate(candidates, 1):
                self._show(each, f"compiling plan {number} of {len(candidates)}")
                emitted.append(list(map(self._emit, each.kernels)))
                loading += [submit(pool, launcher, x.code, self.emitter.load) for x in emitted[-1]]
        for future in loading:
            future.result()
        shared = [buffer for x in candidates[0].kernels for buffer in x.kernel.buffers]
        for each, launches in zip(candidates, emitted, strict=True):
            each.seconds = harness.seconds(harness.bind(each.kernels, launches))
            harness.keep_only(shared)

    def _emit(self, scheduled: ScheduledKernel) -> KernelLaunch:
        kernel = scheduled.kernel
        if scheduled.library:
            return KernelLaunch(scheduled.library, kernel)
        COUNTERS.compiles += 1
        return KernelLaunch(Code(kernel, self.emitter.translate(kernel)), kernel)

    def _show(self, candidate: _Candidate, doing: str) -> None:
        if time.monotonic() - self.start > QUIET_SECONDS:
            self.start = time.monotonic()
            name = candidate.kernels[0].kernel.name
            logging.getLogger("refuse").warning("refuse: tuning %s, %s", name, doing)


def _attempt(build: Build, choices: dict[str, Any], reason: str = "") -> _Candidate | None:
    try:
        return _Candidate(choices, build(choices, reason))
    except ArgumentError:  # these choices do not go together
        return None


def _fingerprint(kernels: Sequence[ScheduledKernel]) -> str:
    return disk.digest(repr([(x.kernel.grid, signature(x.kernel)) for x in kernels]))


def _contents(buffer: Buffer) -> NDArray[Any]:
    """Floats are random, since zeros run faster than real data. Integers are valid as indices."""
    if not is_float(buffer.dtype):
        return np.zeros(4096, buffer.dtype)
    return np.random.default_rng(0).uniform(0.5, 1.5, 4096).astype(buffer.dtype)
