"""`jit`: trace a function once for each kind of arguments, and from then on run its plan."""

from __future__ import annotations

import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, overload

from refuse import ir
from refuse.errors import ArgumentError, DTypeError, UnsupportedError
from refuse.explain import Plan
from refuse.explain.profile import Profile, profile
from refuse.frontends import as_input, numpy as tracing
from refuse.frontends.numpy.frozen import Snapshot, Watch
from refuse.frontends.numpy.recording import ACTIVE
from refuse.jitting.kernels import COUNTERS
from refuse.jitting.plans import Entry, Options, PlanCache
from refuse.kernel import Target
from refuse.kernel.target import H100
from refuse.runtime import arrays, call, devices, trees
from refuse.runtime.arguments import FLOATS, Arguments
from refuse.runtime.arrays.host import NUMPY, addressable_copy, is_addressable
from refuse.runtime.arrays.spec import Spec
from refuse.runtime.executable import Executable
from refuse.runtime.function import Convention, Function
from refuse.sched.decisions import topic_of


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
    graph: ir.Graph
    captured: Sequence[Any]
    convention: Convention
    specialized: tuple[int, ...] = ()  # the float arguments whose values it has read


class _Loaded(NamedTuple):
    function: Function
    state: Snapshot  # what tracing has frozen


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
        self._fn, self._device, self._tf32 = fn, device, tf32
        self._name = getattr(fn, "__name__", "function")
        self._plans: PlanCache[_Loaded] = PlanCache(Options(target, forced, autotune, dynamic))
        self._guards: list[tuple[int, ...]] = []  # each set of floats that a trace has read
        self._watch = Watch(fn, self._name)
        # As a method it has a copy for each object, whose plans leave that object out of their key.
        self._by_object: dict[int, Jitted] = {}
        self._unkeyed = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if ACTIVE.get():  # called by a function that is being traced, so it joins that one's graph
            return self._fn(*args, **kwargs)
        given = Arguments(args[self._unkeyed :], kwargs)
        entry = self._find(given)
        if entry is None:
            return self._compile(given, args, kwargs).loaded.function.run(given)
        function, state = entry.loaded
        self._watch.check(state, self._roots(given, args))
        return function.run(given)

    def plan(self, /, *args: Any, arch: str | None = None, **kwargs: Any) -> Plan:
        """What a call with these arrays or Specs would launch now.

        With `arch`, it is what a first call would launch there, and needs no GPU.
        """
        if arch is not None:
            graph = self._trace(args, kwargs).graph
            return Plan(self._name, self._plans.first_call(graph, arch))
        traced, device = self._as_called(args, kwargs)
        if device is None:
            return Plan(self._name, self._plans.first_call(traced.graph, H100.arch))
        return Plan(self._name, self._plans.preview(traced.graph, device))

    def force(self, /, **choices: Any) -> Jitted:
        """The same function with some of the scheduler's decisions fixed, as in `lanes=2`."""
        named = ((name.replace("_", " "), value) for name, value in choices.items())
        latest = {topic_of(name): (name, value) for name, value in (*self._forced.items(), *named)}
        return Jitted(*self._options(dict(latest.values())))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Measure each kernel of a call. It runs on copies, so no argument changes."""
        given = Arguments(args[self._unkeyed :], kwargs)
        _check_has_data(given)
        traced, device = self._as_called(args, kwargs)
        assert device is not None
        inputs, scalars = [*given.arrays, *traced.captured], traced.convention.scalars(given.floats)
        plan = self._plans.preview(traced.graph, device)
        return profile(self._name, plan, device, inputs, scalars, self._plans.options.dynamic)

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
    def _forced(self) -> dict[str, Any]:
        return dict(self._plans.options.forced or {})

    def _options(self, forced: dict[str, Any]) -> tuple[Any, ...]:
        target, _, autotune, dynamic = self._plans.options
        return self._fn, self._device, target, forced, autotune, self._tf32, dynamic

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

    def _find(self, given: Arguments) -> Entry[_Loaded] | None:
        key = tuple(given.key)
        try:
            found = self._plans.get(key)
        except TypeError as error:
            _check_has_data(given)
            message = f"an argument that is no array is a constant, and must be hashable: {error}"
            hint = "pass it as a tuple, list or dict, or capture it"
            raise DTypeError(message, hint=hint) from None
        if found is None:
            for floats in self._guards:
                if floats[-1] < len(given.floats):
                    found = found or self._plans.get((key, floats, given.bits(floats)))
        return found

    def _compile(
        self, given: Arguments, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Entry[_Loaded]:
        _check_has_data(given)
        with self._plans.lock:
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
            key: Any = tuple(given.key)
            if floats := traced.specialized:
                self._guards = list(dict.fromkeys([*self._guards, floats]))
                key = (key, floats, given.bits(floats))

            def load(executable: Executable) -> _Loaded:
                loaded = call.Call(executable, device, given.arrays, traced.captured)
                return _Loaded(Function(loaded, traced.convention), state)

            return self._plans.add(key, traced.graph, device, load)

    def _roots(self, given: Arguments, args: tuple[Any, ...]) -> list[Any]:
        """All that the function's state can be reached from."""
        return [self._fn, *args[: self._unkeyed], *given.objects]

    def _as_called(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[_Traced, str | None]:
        """The trace that a call would run, and where: nowhere, if only Specs could say."""
        with suppress(DTypeError):  # a constant that is no key can still be planned for
            if entry := self._find(Arguments(args[self._unkeyed :], kwargs)):
                function = entry.loaded.function
                constants = function.call.program.constants
                return _Traced(entry.graph, constants, function.convention), entry.device
        traced = self._trace(args, kwargs)
        given = [x for x in trees.leaves((args, kwargs)) if _is_array_or_spec(x)]
        real = [k for k, array in enumerate(given) if not isinstance(array, Spec)]
        names = [traced.graph.inputs[k].name for k in real]
        device = call.choose_device(self._device, Arguments(given, {}).arrays, names)
        is_known = self._device or device != "cpu" or len(real) == len(given)
        return traced, device if is_known else None

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Traced:
        leaves: list[ir.Input | float] = []
        structures, has_swapped_bytes = [], False
        for name, value in self._leaves(args, kwargs):
            if type(value) in FLOATS:
                leaves.append(value)
            elif arrays.find_library(value) is NUMPY and not is_addressable(value):
                leaves.append(as_input(addressable_copy(value), name))
                has_swapped_bytes |= not value.dtype.isnative
            elif _is_array_or_spec(value):
                leaves.append(as_input(value, name))

        def run(tracers: list[Any]) -> list[Any]:
            remaining = iter(tracers)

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
            structures.append(trees.Structure.of(returned))
            return trees.leaves(returned)

        COUNTERS.traces += 1
        trace = tracing.trace(run, leaves, has_swapped_bytes=has_swapped_bytes)
        graph = replace(trace.graph, tf32=self._tf32)
        convention = Convention(trace.scalars, trace.results, *structures)
        return _Traced(graph, trace.captured, convention, tuple(sorted(trace.specialized)))

    def _leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
        """Each leaf of the arguments, with the name by which the function knows it."""
        found: list[tuple[str, Any]] = []
        for name, value in (*zip(self._names(len(args)), args, strict=True), *kwargs.items()):
            trees.map_leaves(lambda leaf, path: found.append((path, leaf)), value, name)
        return found

    def _names(self, count: int) -> list[str]:
        code = getattr(inspect.unwrap(self._fn), "__code__", None)
        first = 1 if isinstance(self._fn, types.MethodType) else 0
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
