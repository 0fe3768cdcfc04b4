"""`jit`: trace a function once for each kind of arguments, and from then on run its plan."""

from __future__ import annotations

import copy
import functools
import inspect
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, overload

import numpy as np

from refuse import ir
from refuse.compile import Schedule, schedule
from refuse.errors import ArgumentError, DTypeError, UnsupportedError
from refuse.explain import Plan
from refuse.explain.profile import Profile, profile
from refuse.frontends import numpy as tracing
from refuse.frontends.numpy.frozen import Snapshot, Watch
from refuse.frontends.numpy.recording import ACTIVE
from refuse.jitting import backends
from refuse.jitting.kernels import COUNTERS, LRUCache
from refuse.jitting.tuning import Tuner
from refuse.kernel import Target
from refuse.kernel.target import H100
from refuse.runtime import arrays, call, devices, trees
from refuse.runtime.arguments import FLOATS, Arguments
from refuse.runtime.arrays.foreign import OTHER
from refuse.runtime.arrays.host import NUMPY, addressable_copy, is_addressable
from refuse.runtime.arrays.spec import Spec
from refuse.sched.sizes import History

MAX_PLANS = 512  # per function; an older one is planned again, which compiles nothing


class CacheInfo(NamedTuple):
    traces: int
    compiles: int  # kernels that went through LLVM
    disk_hits: int


def cache_info() -> CacheInfo:
    """What this process has had to do so far."""
    return CacheInfo(COUNTERS.traces, COUNTERS.compiles, COUNTERS.disk_hits)


@overload
def jit(
    fn: Callable[..., Any],
    device: str | None = None,
    autotune: bool = False,
    *,
    tf32: bool = False,
    dynamic: bool = True,
) -> Jitted: ...
@overload
def jit(
    *, device: str | None = None, autotune: bool = False, tf32: bool = False, dynamic: bool = True
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    fn: Callable[..., Any] | None = None,
    device: str | None = None,
    autotune: bool = False,
    *,
    tf32: bool = False,
    dynamic: bool = True,
) -> Any:
    """Fuse a function of NumPy code. It runs where its arrays live, or on `device`.

    `autotune` times a few plans for each kernel at the first call, and keeps the fastest. `tf32`
    lets float32 products use tensor cores, which round their operands to 10 bits of mantissa.
    Unless `dynamic`, each shape gets kernels of its own, so no result depends on earlier calls.
    """
    options = {"autotune": autotune, "tf32": tf32, "dynamic": dynamic}
    devices.check_name(device)
    if fn is None:
        return functools.partial(jit, device=device, **options)
    if not callable(fn):
        hint = 'name options, as in jit(device="cuda")'
        raise DTypeError(f"jit takes a function, not {fn!r}", hint=hint)
    return Jitted(fn, None if device is None else str(device), None, None, **options)


class _Traced(NamedTuple):
    trace: tracing.Trace
    rebuild: Callable[[list[Any]], Any]


class _Compiled:
    """A plan's program, and how to make the function's results of its outputs."""

    def __init__(self, traced: _Traced, program: call.Call, state: Snapshot) -> None:
        trace, self.state = traced.trace, state
        self.program, self.rebuild, self.results = program, traced.rebuild, trace.results
        self.scalars = trace.scalars if trace.graph.scalars else None
        self.only_outputs = all(isinstance(x, tracing.FromOutput) for x in trace.results)
        has_rank_0 = not all(output.node.shape for output in trace.graph.outputs)
        self.gives_scalars = has_rank_0 and program.kind in (NUMPY, OTHER)

    def run(self, given: Arguments) -> Any:
        scalars = self.scalars(given.floats) if self.scalars else ()
        outputs = self.program.run(given.arrays, given.addresses, scalars)
        if self.gives_scalars:
            outputs = [x[()] if type(x) is np.ndarray and not x.shape else x for x in outputs]
        if self.only_outputs:
            return self.rebuild(outputs)
        return self.rebuild([_result(result, outputs, given) for result in self.results])


def _result(result: Any, outputs: list[Any], given: Arguments) -> Any:
    match result:
        case tracing.FromOutput(index):
            return outputs[index]
        case tracing.FromArgument(index):
            return given.arrays[index]
        case tracing.FromHost(function):
            return function(given.floats)
    return result.value


class Jitted:
    """A function under `jit`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        device: str | None = None,
        target: Target | None = None,
        forced: dict[str, Any] | None = None,
        autotune: bool = False,
        tf32: bool = False,
        dynamic: bool = True,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._device, self._target, self._forced = fn, device, target, forced
        self._autotune, self._tf32, self._dynamic = autotune, tf32, dynamic
        self._name = getattr(fn, "__name__", "function")
        self._plans: LRUCache[_Compiled] = LRUCache(MAX_PLANS)
        self._demands: list[tuple[int, ...]] = []  # each set of floats that a trace has read
        self._locks: dict[int, Any] = {}  # by process, as a forked child might inherit one held
        self._history = History() if dynamic and not autotune else None  # tuning is for one size
        self._watch = Watch(fn, self._name)
        # As a method it has a copy for each object, whose plans leave that object out of their key.
        self._by_object: dict[int, Jitted] = {}
        self._unkeyed = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if ACTIVE.get():  # called by a function that is being traced, so it joins that one's graph
            return self._fn(*args, **kwargs)
        given = Arguments(args[self._unkeyed :], kwargs)
        compiled = self._find(given)
        if compiled is None:
            return self._compile(given, args, kwargs).run(given)
        self._watch.check(compiled.state, self._roots(given, args))
        return compiled.run(given)

    def plan(self, /, *args: Any, arch: str | None = None, **kwargs: Any) -> Plan:
        """What a call with these arrays or Specs would launch now.

        With `arch`, it is what a first call would launch there, and needs no GPU.
        """
        graph = self._trace(args, kwargs).trace.graph
        given = [x for x in trees.leaves((args, kwargs)) if _is_array_or_spec(x)]
        if arch is None:
            device = self._choose_device(given, graph)
            if self._device or device != "cpu" or not any(isinstance(x, Spec) for x in given):
                return Plan(self._name, self._preview(graph, device))
        target = backends.target_named(arch or H100.arch)
        return Plan(self._name, schedule(graph, target, self._forced))

    def force(self, /, **choices: Any) -> Jitted:
        """The same function with some of the scheduler's decisions fixed, as in `lanes=2`."""
        topics = {name.replace("_", " "): value for name, value in choices.items()}
        return Jitted(*self._options({**(self._forced or {}), **topics}))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Measure each kernel of a call. It runs on copies, so no argument changes."""
        given = Arguments(args[self._unkeyed :], kwargs)
        _check_has_data(given)
        trace = self._trace(args, kwargs).trace
        device = self._choose_device(given.arrays, trace.graph)
        inputs, scalars = [*given.arrays, *trace.captured], trace.scalars(given.floats)
        scheduled = self._preview(trace.graph, device)
        return profile(self._name, scheduled, device, inputs, scalars, self._dynamic)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return _Method(self._by_object.get(id(instance)) or self._copy_for(instance), instance)

    def __reduce__(self) -> Any:
        """It pickles by name if it has replaced its function, and never takes its plans along."""
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Jitted, self._options(self._forced))

    @property
    def _lock(self) -> Any:
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _options(self, forced: dict[str, Any] | None) -> tuple[Any, ...]:
        options = self._autotune, self._tf32, self._dynamic
        return self._fn, self._device, self._target, forced, *options

    def _copy_for(self, instance: object) -> Jitted:
        """Its plans go when the object does. One that is a value is an argument like any other."""
        kind = type(instance)
        is_value = kind.__hash__ not in (None, object.__hash__) or issubclass(kind, list | dict)
        if is_value or arrays.is_array(instance) or not kind.__weakrefoffset__:
            return self
        own = Jitted(*self._options(self._forced))
        own._unkeyed = 1
        weakref.finalize(instance, self._by_object.pop, id(instance), None)
        return self._by_object.setdefault(id(instance), own)

    def _find(self, given: Arguments) -> _Compiled | None:
        key = tuple(given.key)
        try:
            found = self._plans.get(key)
        except TypeError as error:
            _check_has_data(given)
            raise DTypeError(
                f"an argument that is no array is a constant, and must be hashable: {error}",
                hint="pass it as a tuple, list or dict, or capture it",
            ) from None
        if found is None:
            for demanded in self._demands:
                if demanded[-1] < len(given.floats):
                    found = found or self._plans.get((key, demanded, given.bits(demanded)))
        return found

    def _compile(
        self, given: Arguments, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Compiled:
        _check_has_data(given)
        with self._lock:
            if found := self._find(given):  # another thread has just made it
                return found
            leaves = self._leaves(args, kwargs)
            names = [name for name, x in leaves if arrays.is_array(x)]
            device = call.choose_device(self._device, given.arrays, names)
            roots, name_of = self._roots(given, args), {id(x): name for name, x in leaves[::-1]}
            traced, state = self._watch.trace(
                lambda: self._trace(args, kwargs),
                [self._name, *(name_of.get(id(root), "self") for root in roots[1:])],
                roots,
                has_floats=bool(given.floats),
            )
            trace, key = traced.trace, tuple(given.key)
            emitter = backends.emitter(device, self._target)
            scheduled = self._schedule(trace.graph, device, self._history)
            examples = given.arrays, trace.captured
            program = call.Call(scheduled, emitter, device, *examples, self._dynamic)
            if demanded := tuple(sorted(trace.demanded)):
                self._demands = list(dict.fromkeys([*self._demands, demanded]))
                key = (key, demanded, given.bits(demanded))
            return self._plans.put(key, _Compiled(traced, program, state))

    def _roots(self, given: Arguments, args: tuple[Any, ...]) -> list[Any]:
        """All that the function's state can be reached from."""
        return [self._fn, *args[: self._unkeyed], *given.objects]

    def _choose_device(self, given: Sequence[Any], graph: ir.Graph) -> str:
        real = [k for k, array in enumerate(given) if not isinstance(array, Spec)]
        names = [graph.inputs[k].name for k in real]
        return call.choose_device(self._device, [given[k] for k in real], names)

    def _preview(self, graph: ir.Graph, device: str) -> Schedule:
        """The schedule that a call would get. Later calls get theirs as if nobody had asked."""
        with self._lock:
            history = copy.deepcopy(self._history)
        return self._schedule(graph, device, history)

    def _schedule(self, graph: ir.Graph, device: str, history: History | None) -> Schedule:
        emitter = backends.emitter(device, self._target)
        tuner = Tuner(emitter, device) if self._autotune and device != "sim" else None
        return schedule(graph, emitter.target, self._forced, tuner, history)

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Traced:
        leaves: list[ir.Input | float] = []
        rebuilds, has_swapped_bytes = [], False
        for name, value in self._leaves(args, kwargs):
            if type(value) in FLOATS:
                leaves.append(value)
            elif isinstance(value, Spec):
                leaves.append(ir.Input(value.shape, value.dtype, value.strides, 0, name))
            elif arrays.find_library(value) is NUMPY and not is_addressable(value):
                leaves.append(call.as_input(addressable_copy(value), name))
                has_swapped_bytes |= not value.dtype.isnative
            elif arrays.is_array(value):
                leaves.append(call.as_input(value, name))

        def run(stand_ins: list[Any]) -> list[Any]:
            remaining = iter(stand_ins)

            def substitute(value: Any, _: str) -> Any:
                is_leaf = type(value) in FLOATS or _is_array_or_spec(value)
                return next(remaining) if is_leaf else value

            positional, keywords = trees.map_leaves(substitute, (args, kwargs))
            before = trees.outline((positional, keywords))
            returned = self._fn(*positional, **keywords)
            if trees.outline((positional, keywords)) != before:
                raise UnsupportedError(
                    f"{self._name} changes a list or dict that it is given, which would be lost",
                    hint="return the new value, or write into the array: x[key][...] = value",
                )
            rebuilds.append(trees.rebuilder(returned))
            return trees.leaves(returned)

        COUNTERS.traces += 1
        trace = tracing.trace(run, leaves, has_swapped_bytes=has_swapped_bytes)
        return _Traced(replace(trace, graph=replace(trace.graph, tf32=self._tf32)), *rebuilds)

    def _leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
        """Each leaf of the arguments, with the name by which the function knows it."""
        found: list[tuple[str, Any]] = []
        for name, value in (*zip(self._names(len(args)), args, strict=True), *kwargs.items()):
            trees.map_leaves(lambda leaf, path: found.append((path, leaf)), value, name)
        return found

    def _names(self, count: int) -> list[str]:
        code = getattr(inspect.unwrap(self._fn), "__code__", None)
        first = isinstance(self._fn, types.MethodType)
        names = list(code.co_varnames[first : code.co_argcount]) if code else []
        return (names + [f"args[{k}]" for k in range(count - len(names))])[:count]


def _is_array_or_spec(value: Any) -> bool:
    return isinstance(value, Spec) or arrays.is_array(value)


def _check_has_data(given: Arguments) -> None:
    for part in given.objects:
        if isinstance(part, Spec):
            raise ArgumentError("a Spec holds no data to compute with", hint="pass it to .plan()")
        if tracing.is_traced(part):
            raise UnsupportedError("a traced value was used outside the jitted call that made it")


class _Method(functools.partial):
    """A jitted function, bound to an object."""

    func: Jitted

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        return self.func.plan(*self.args, *args, **kwargs)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        return self.func.profile(*self.args, *args, **kwargs)

    def force(self, /, **choices: Any) -> _Method:
        return self.func.force(**choices).__get__(*self.args)

    def __reduce__(self) -> Any:
        """It pickles as its object, its name in the class, and the choices that were forced."""
        (instance,), jitted = self.args, self.func
        for base in type(instance).__mro__:
            for name, member in vars(base).items():
                if isinstance(member, Jitted) and member._fn is jitted._fn:
                    return _method, (base, name, instance, jitted._forced)
        return Jitted.__get__, (jitted, instance)


def _method(owner: type, name: str, instance: object, forced: dict[str, Any] | None) -> _Method:
    method = vars(owner)[name].__get__(instance)
    return method.force(**forced) if forced else method
