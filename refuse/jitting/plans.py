"""The plan cache, which all three front ends use: from a call to its loaded executable.

A function's first sizes get a plan of their own. Once sizes have changed they become Dims, and
each call that no variant serves yet adds one to a decision tree.
"""

import logging
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from refuse import ir, sizes as sz
from refuse.compile import Schedule, assemble, schedule
from refuse.jitting import backends
from refuse.jitting.dims import form_of, propose
from refuse.jitting.kernels import emit_all, preview_all
from refuse.jitting.tuning import Autotuner
from refuse.jitting.variants import Load, Translate, Variant, in_a_line, plan_variant
from refuse.kernel import Emitter, Target
from refuse.runtime.executable import Executable
from refuse.runtime.lru import LRUCache
from refuse.sched import Tuner
from refuse.sched.decisions import Choices
from refuse.sizes.formulas import Values, Writer
from refuse.sizes.region import Guard
from refuse.sizes.template import Geometry, Template, arrays
from refuse.sizes.tree import Tree

T = TypeVar("T")

MAX_PLANS = 512  # per function; an older one is planned again, which compiles nothing
MOST_CALLS = 16  # that a template is guessed from

Resize = Callable[[T, Values], T]
"""From what a front end has made of a variant, the same for the sizes of one call."""


class Options(NamedTuple):
    target: Target | None = None  # if not the device's own
    forced: Choices | None = None
    autotune: bool = False  # which is for one size at a time
    dynamic: bool = True


@dataclass(eq=False, slots=True)
class Entry(Generic[T]):
    graph: ir.Graph
    device: str
    loaded: T  # what the front end made of the executable
    variant: Variant | None = None  # if the graph's sizes vary
    values: Sequence[int] = ()  # which start with its Dims
    obstacle: str = ""  # why they do not vary, if they have changed


class Source(NamedTuple):
    """A call, as a front end describes it."""

    geometry: Geometry
    names: Sequence[str]  # of its arrays
    device: str
    translate: Translate


@dataclass
class _Growing:
    """A template, and the decision tree of the variants that have been planned for it so far."""

    template: Template
    tree: Tree
    obstacle: str = ""  # why some call could be planned only with its sizes fixed


def _obstacle(error: Exception) -> str:
    """A call that fails with Dims is planned with its numbers. If it is at fault, that says how."""
    logging.getLogger("refuse").debug("refuse: planning for fixed sizes", exc_info=error)
    return f"Each size is planned anew: {in_a_line(error)}."


class PlanCache(Generic[T]):
    """The plans of one function."""

    def __init__(
        self,
        options: Options | None = None,
        sizes_may_vary: bool = True,
        advise: Callable[[Schedule], None] = lambda plan: None,  # which sees each new plan
    ) -> None:
        self.options = options = options or Options()
        self._entries: LRUCache[Entry[T]] = LRUCache(MAX_PLANS)
        self.get, self.put = self._entries.get, self._entries.put
        self._varies = sizes_may_vary and options.dynamic and not options.autotune
        self._families: LRUCache[list[_Growing]] = LRUCache(MAX_PLANS)
        self._calls: LRUCache[list[list[int]]] = LRUCache(MAX_PLANS)  # that have widened a template
        self._locks: dict[int, Any] = {}  # by process, as a forked child might inherit one held
        self._advise = advise

    @property
    def lock(self) -> Any:
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def find(self, geometry: Geometry, resize: Resize[T]) -> Entry[T] | None:
        """A known variant, at these sizes."""
        for growing in self._families.get(geometry.family) or ():
            values = growing.template.match(geometry.numbers)
            if values and (leaf := growing.tree.find(values)):
                base = leaf.variant
                loaded = resize(base.loaded, values)
                return Entry(base.graph, base.device, loaded, base.variant, values)
        return None

    def add(
        self, key: Hashable, geometry: Geometry, source: Callable[[], Source], resize: Resize[T]
    ) -> Entry[T]:
        """For a key that is new: a known variant at its sizes, or else a new plan."""
        if entry := self.find(geometry, resize):
            return self.put(key, entry)
        with self.lock:  # for which it may have waited while another thread made the same
            entry = self.get(key) or self.find(geometry, resize)
            return self.put(key, entry or self.compile(source(), resize))

    def forget(self, geometry: Geometry) -> None:
        self._families.put(geometry.family, [])

    def compile(self, source: Source, resize: Resize[T]) -> Entry[T]:
        """For a call that `find` has nothing for. The caller holds the lock."""
        geometry, _, device, translate = source
        growing = self._growing(source, remember=True)
        obstacle = growing.obstacle if growing else ""
        if growing and not obstacle:
            try:
                return self._grow(growing, source, resize)
            except Exception as error:
                obstacle = _obstacle(error)
        entry = self.fixed(*translate(geometry.numbers, None), device)
        if growing:
            growing.obstacle = entry.obstacle = obstacle
        return entry

    def fixed(
        self, graph: ir.Graph, load: Load, device: str, plan: Schedule | None = None
    ) -> Entry[T]:
        """Compile a graph whose sizes are numbers, for which `schedule` may have made a plan."""
        executable = self._assemble(plan or self.schedule(graph, device), device)
        return Entry(graph, device, load(executable, lambda number: number))

    def emitter(self, device: str) -> Emitter:
        return backends.emitter(device, self.options.target)

    def schedule(self, graph: ir.Graph, device: str) -> Schedule:
        emitter = self.emitter(device)
        tuner = Autotuner(emitter, device) if self.options.autotune and device != "sim" else None
        return self.schedule_for(graph, emitter.target, tuner)

    def schedule_for(self, graph: ir.Graph, target: Target, tuner: Tuner | None = None) -> Schedule:
        plan = schedule(graph, target, self.options.forced, tuner)
        self._advise(plan)
        return plan

    def review(self, entry: Entry[T]) -> Schedule:
        """What an entry runs."""
        if entry.variant:
            return self._as_compiled(entry.variant.at(entry.values), entry.device)
        return self._fixed_plan(entry.graph, entry.device, entry.obstacle)

    def preview(self, source: Source) -> tuple[Schedule, Any]:
        """What `compile` would make. Later calls get theirs as if nobody had asked."""
        geometry, _, device, translate = source
        with self.lock:
            growing = self._growing(source, remember=False)
        obstacle = growing.obstacle if growing else ""
        if growing and not obstacle:
            try:
                variant, load = self._plan_variant(growing, source)
                variant.region.is_closed = True
                return self._as_compiled(variant.at(variant.region.example or ()), device), load
            except Exception as error:
                obstacle = _obstacle(error)
        graph, load = translate(geometry.numbers, None)
        return self._fixed_plan(graph, device, obstacle), load

    def first_call(self, graph: ir.Graph, arch: str) -> Schedule:
        """What a first call would run on some other machine."""
        return self.schedule_for(graph, backends.target_named(arch))

    def _fixed_plan(self, graph: ir.Graph, device: str, obstacle: str) -> Schedule:
        return self._as_compiled(replace(self.schedule(graph, device), serves=obstacle), device)

    def _as_compiled(self, plan: Schedule, device: str) -> Schedule:
        kernels = preview_all(self.emitter(device), self.options.dynamic, plan.kernels)
        return replace(plan, kernels=kernels)

    def _assemble(self, plan: Schedule, device: str) -> Executable:
        return assemble(plan, partial(emit_all, self.emitter(device), self.options.dynamic))

    def _growing(self, source: Source, remember: bool) -> _Growing | None:
        """The tree in which a call belongs, unless it is to have a plan of its own."""
        family, ranks, numbers = source.geometry
        if not self._varies or backends.must_translate_each(self.emitter(source.device)):
            return None
        trees = self._families.get(family) or []
        if found := next((x for x in trees if x.template.match(numbers)), None):
            return found
        if any(0 in numbers[shape] for shape, _ in arrays(ranks)):
            return None
        form = form_of(source.geometry)
        calls = self._calls.get(form) or []
        growing = None
        if not calls:  # the first of its form, which shows no number to vary
            calls = [numbers]
        else:
            template = propose(ranks, calls, source.names)
            if template.match(numbers) is None:
                calls = [*calls[:1], *calls[1:][-MOST_CALLS:], numbers]
                template = propose(ranks, calls, source.names)
            if template.match(numbers):  # and it has a Dim
                growing = _Growing(template, Tree(len(template.dims)))
        if remember:
            self._calls.put(form, calls)
            self._families.put(family, [*trees, growing] if growing else trees)
        return growing

    def _plan_variant(self, growing: _Growing, source: Source) -> tuple[Variant, Load]:
        dims = growing.template.read(source.geometry.numbers)
        path: list[Guard] = []
        growing.tree.find(dims.copy(), path)
        plan = partial(self.schedule, device=source.device)
        region, outcome = plan_variant(growing.template, path, dims, source.translate, plan)
        if isinstance(outcome, Exception):
            region.is_closed = True
            raise outcome
        return outcome

    def _grow(self, growing: _Growing, source: Source, resize: Resize[T]) -> Entry[T]:
        variant, load = self._plan_variant(growing, source)
        region, device = variant.region, source.device

        def make(executable: Executable, writer: Writer) -> Entry[T]:
            loaded = load(sz.replaced(executable, writer.ref), writer.ref)
            return Entry(variant.plan.graph, device, loaded, variant)

        try:
            executable = self._assemble(variant.plan, device)
            is_shared = not region.needed and growing.tree.leaves < MAX_PLANS
            tree = growing.tree if is_shared else Tree(len(region.dims))
            tree.graft(region.guards if is_shared else (), partial(make, executable))
        finally:
            region.is_closed = True
        values = list(region.example or ())
        leaf = tree.find(values)
        assert leaf is not None
        return replace(leaf.variant, loaded=resize(leaf.variant.loaded, values), values=values)
