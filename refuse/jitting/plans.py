"""The plan cache, which all three front ends use: from a key to a graph's loaded executable."""

import copy
import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from refuse import ir
from refuse.compile import Schedule, assemble, schedule
from refuse.jitting import backends
from refuse.jitting.kernels import LRUCache, emit_all, foresee
from refuse.jitting.tuning import Autotuner
from refuse.kernel import Emitter, Target
from refuse.runtime.executable import Executable
from refuse.sched.decisions import Choices
from refuse.sched.sizes import SizeHistory

T = TypeVar("T")

MAX_PLANS = 512  # per function; an older one is planned again, which compiles nothing


class Options(NamedTuple):
    target: Target | None = None  # if not the device's own
    forced: Choices | None = None
    autotune: bool = False
    dynamic: bool = True


@dataclass(frozen=True, eq=False)
class Entry(Generic[T]):
    graph: ir.Graph
    device: str
    loaded: T  # what the front end made of the executable


class PlanCache(Generic[T]):
    """The plans of one function. Sizes that change between them come to share kernels."""

    def __init__(self, options: Options | None = None, sizes_may_vary: bool = True) -> None:
        self.options = options = options or Options()
        self._entries: LRUCache[Entry[T]] = LRUCache(MAX_PLANS)
        self.get = self._entries.get
        varies = sizes_may_vary and options.dynamic and not options.autotune  # it tunes one size
        self._history = SizeHistory() if varies else None
        self._locks: dict[int, Any] = {}  # by process, as a forked child might inherit one held

    @property
    def lock(self) -> Any:
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def add(
        self,
        key: Hashable,
        graph: ir.Graph,
        device: str,
        load: Callable[[Executable], T],
        plan: Schedule | None = None,  # if `schedule` has made it already
    ) -> Entry[T]:
        """Compile a graph, unless another thread has."""
        with self.lock:
            if found := self.get(key):
                return found
            emit = partial(emit_all, self.emitter(device), self.options.dynamic)
            executable = assemble(plan or self.schedule(graph, device), emit)
            return self._entries.put(key, Entry(graph, device, load(executable)))

    def emitter(self, device: str) -> Emitter:
        return backends.emitter(device, self.options.target)

    def schedule(self, graph: ir.Graph, device: str) -> Schedule:
        with self.lock:
            return self._schedule(graph, device, self._history)

    def preview(self, graph: ir.Graph, device: str) -> Schedule:
        """What a call would run, or has run. Later calls get theirs as if nobody had asked."""
        with self.lock:
            history = copy.deepcopy(self._history)
        plan = self._schedule(graph, device, history)
        kernels = foresee(self.emitter(device), self.options.dynamic, plan.kernels)
        return replace(plan, kernels=kernels)

    def first_call(self, graph: ir.Graph, arch: str) -> Schedule:
        """What a first call would run on some other machine."""
        return schedule(graph, backends.target_named(arch), self.options.forced)

    def _schedule(self, graph: ir.Graph, device: str, history: SizeHistory | None) -> Schedule:
        emitter = self.emitter(device)
        tuner = Autotuner(emitter, device) if self.options.autotune and device != "sim" else None
        return schedule(graph, emitter.target, self.options.forced, tuner, history)
