"""`jit`: trace a function once for each kind of arguments, and from then on run its plan."""

from __future__ import annotations

import copy
import functools
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, overload

from refuse import ir, sizes as sz
from refuse.compile import Schedule
from refuse.errors import ArgumentError, DTypeError, UnsupportedError
from refuse.explain import Plan
from refuse.explain.profile import Profile, profile
from refuse.frontends import geometry_of, numpy as tracing
from refuse.frontends.numpy.advice import warn_of_promoted_products
from refuse.frontends.numpy.calls import Invocation, Traced
from refuse.frontends.numpy.frozen import Snapshot, Watch
from refuse.frontends.numpy.recording import ACTIVE
from refuse.jitting.backends import target_named
from refuse.jitting.kernels import COUNTERS
from refuse.jitting.plans import Entry, Options, PlanCache, Source
from refuse.jitting.variants import Load, largest_variant
from refuse.kernel import Target
from refuse.kernel.target import H100
from refuse.runtime import arrays, devices
from refuse.runtime.arguments import FLOATS, Arguments
from refuse.runtime.arrays.spec import Spec
from refuse.runtime.call import Call, as_constant, choose_device
from refuse.runtime.executable import Executable
from refuse.runtime.function import Convention, Function
from refuse.sched.decisions import topic_of
from refuse.sizes.formulas import Values
from refuse.sizes.region import Region
from refuse.sizes.template import Geometry, Template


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
    keep_bfloat16: bool = False,
) -> Jitted: ...
@overload
def jit(
    *,
    device: str | None = None,
    autotune: bool = False,
    tf32: bool = False,
    dynamic: bool = True,
    keep_bfloat16: bool = False,
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    fn: Callable[..., Any] | None = None,
    device: str | None = None,
    autotune: bool = False,
    *,
    tf32: bool = False,
    dynamic: bool = True,
    keep_bfloat16: bool = False,
) -> Any:
    """Fuse a function of NumPy code. It runs where its arrays live, or on `device`.

    `autotune` times a few plans for each kernel at the first call, and keeps the fastest. `tf32`
    lets float32 products use tensor cores, which round their operands to 10 bits of mantissa.
    Unless `dynamic`, each shape gets kernels of its own, so no result depends on earlier calls.
    With `keep_bfloat16`, bfloat16 promotes as float16 does, and not to float32 as in `ml_dtypes`.
    """
    options = {"autotune": autotune, "tf32": tf32, "dynamic": dynamic}
    options["keep_bfloat16"] = keep_bfloat16
    devices.check_name(device)
    if fn is None:
        return partial(jit, device=device, **options)
    if not callable(fn):
        hint = 'name options, as in jit(device="cuda")'
        raise DTypeError(f"jit takes a function, not {fn!r}", hint=hint)
    return Jitted(fn, None if device is None else str(device), None, None, **options)


class _Loaded(NamedTuple):
    function: Function
    state: Snapshot  # what tracing has frozen
    specialized: tuple[int, ...]  # the float arguments whose values it has read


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
        keep_bfloat16: bool = False,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._device, self._tf32, self._keep_bfloat16 = fn, device, tf32, keep_bfloat16
        self._name = getattr(fn, "__name__", "function")
        options = Options(target, forced, autotune, dynamic)
        advise = partial(warn_of_promoted_products, told=set())
        self._plans: PlanCache[_Loaded] = PlanCache(options, advise=advise)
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
            entry = self._resize(given, args) or self._compile(given, args, kwargs)
            return entry.loaded.function.run(given)
        function, state, _ = entry.loaded
        self._watch.check(state, self._roots(given, args))
        return function.run(given)

    def plan(self, /, *args: Any, arch: str | None = None, **kwargs: Any) -> Plan:
        """What a call with these arrays or Specs would launch now.

        With `arch`, it is what a first call would launch there, and needs no GPU. With Dims, it is
        the variant that `export` would make for their largest sizes.
        """
        call = self._invocation(args, kwargs)
        device = None if arch else self._device_of(call)
        target = self._plans.emitter(device).target if device else target_named(arch or H100.arch)
        _, ranks, numbers = geometry_of(call.inputs)
        template = Template.of(ranks, numbers)
        if device and not template.dims:
            return Plan(self._name, self._preview(call, device)[0])
        plan = partial(self._plans.schedule_for, target=target)
        if not template.dims:
            return Plan(self._name, plan(call.trace().graph))
        return Plan(self._name, largest_variant(template, partial(self._unwatched, call), plan))

    def export(self, path: Any, /, *args: Any, arch: str | None = None, **kwargs: Any) -> None:
        """Compile for these arrays or Specs, and all sizes of their Dims, into a file for `load`.

        It needs no GPU. Left out, `arch` is that of the device on which the call would run.
        """
        from refuse.frontends.numpy.export import export
        from refuse.runtime.exported import as_path

        call = self._invocation(args, kwargs)
        if arch is None:
            device = self._device_of(call)
            arch = self._plans.emitter(device).target.arch if device else H100.arch

        def trace(numbers: list[int], region: Region | None) -> Traced:
            return self._watched(call, [self._fn], numbers, region)[0]

        export(as_path(path), call, trace, arch, self._plans)

    def force(self, /, **choices: Any) -> Jitted:
        """The same function with some of the scheduler's decisions fixed, as in `lanes=2`."""
        named = ((name.replace("_", " "), value) for name, value in choices.items())
        latest = {topic_of(name): (name, value) for name, value in (*self._forced.items(), *named)}
        return Jitted(*self._options(dict(latest.values())))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Measure each kernel of a call. It runs on copies, so no argument changes."""
        given = Arguments(args[self._unkeyed :], kwargs)
        _check_has_data(given)
        call = self._invocation(args, kwargs)
        device = self._device_of(call)
        assert device is not None
        plan, captured, convention = self._preview(call, device)
        inputs, scalars = (
            [*given.arrays, *captured],
            convention.scalars(copy.deepcopy(given.floats)),
        )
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
        fn, device = self._fn, self._device
        return fn, device, target, forced, autotune, self._tf32, dynamic, self._keep_bfloat16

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

    def _geometry(self, given: Arguments) -> Geometry:
        """Calls share a variant only if they agree on each float that a trace has read."""
        read = [k for floats in self._guards for k in floats if k < len(given.floats)]
        return given.geometry((*read, given.bits(read)) if read else None)

    def _keep(self, given: Arguments, entry: Entry[_Loaded]) -> Entry[_Loaded]:
        key, floats = tuple(given.key), entry.loaded.specialized
        return self._plans.put((key, floats, given.bits(floats)) if floats else key, entry)

    def _resize(self, given: Arguments, args: tuple[Any, ...]) -> Entry[_Loaded] | None:
        """A variant that was traced for other sizes, unless what it froze has changed since."""
        known, geometry = self._guards, self._geometry(given)
        entry = self._plans.find(geometry, partial(_resized, given))
        if entry is None or known is not self._guards:
            return None
        if entry.loaded.state.changes(self._roots(given, args)):
            self._plans.forget(geometry)
            return None
        return self._keep(given, entry)

    def _compile(
        self, given: Arguments, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Entry[_Loaded]:
        _check_has_data(given)
        call = self._invocation(args, kwargs)
        names = [name for name, _ in call.arrays]
        device = choose_device(self._device, given.arrays, names)

        def translate(numbers: list[int], region: Region | None) -> tuple[ir.Graph, Load]:
            traced, state = self._watched(call, self._roots(given, args), numbers, region)
            if traced.specialized and traced.specialized not in self._guards:
                self._guards = [*self._guards, traced.specialized]

            def load(executable: Executable, ref: Callable[[Any], Any]) -> _Loaded:
                constants = [as_constant(array, device) for array in traced.captured]
                convention = traced.convention.with_slots(partial(map, ref))
                function = Function(Call(executable, device, given.arrays, constants), convention)
                return _Loaded(function, state, traced.specialized)

            return traced.graph, load

        with self._plans.lock:
            if found := self._find(given) or self._resize(given, args):  # by another thread
                return found
            source = Source(self._geometry(given), names, device, translate)
            entry = self._plans.compile(source, partial(_resized, given))
            return self._keep(given, entry)

    def _watched(
        self, call: Invocation, roots: list[Any], numbers: list[int], region: Region | None
    ) -> tuple[Traced, Snapshot]:
        name_of = {id(x): name for name, x in call.leaves[::-1]}
        return self._watch.trace(
            lambda: call.trace(numbers, region),
            [self._name, *(name_of.get(id(root), "self") for root in roots[1:])],
            roots,
            has_floats=any(type(x) in FLOATS for _, x in call.leaves),
            has_sizes=bool(region and region.dims),
        )

    def _unwatched(
        self, call: Invocation, numbers: list[int], region: Region | None
    ) -> tuple[ir.Graph, Any]:
        if region:
            self._watch.allow_sizes([self._fn, *(x for _, x in call.leaves if callable(x))])
        traced = call.trace(numbers, region)
        return traced.graph, traced

    def _roots(self, given: Arguments, args: tuple[Any, ...]) -> list[Any]:
        """All that the function's state can be reached from."""
        return [self._fn, *args[: self._unkeyed], *given.objects]

    def _invocation(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        return Invocation(self._fn, self._name, args, kwargs, self._tf32, self._keep_bfloat16)

    def _device_of(self, call: Invocation) -> str | None:
        """Where a call would run: nowhere, if only Specs could say."""
        real = [(name, x) for name, x in call.arrays if not isinstance(x, Spec)]
        arrays = Arguments([x for _, x in real], {}).arrays
        device = choose_device(self._device, arrays, [name for name, _ in real])
        return device if self._device or device != "cpu" or len(real) == len(call.arrays) else None

    def _preview(self, call: Invocation, device: str) -> tuple[Schedule, Sequence[Any], Convention]:
        """The plan that a call would run, with its constants and its convention."""
        geometry, entry = geometry_of(call.inputs), None
        with suppress(DTypeError):  # a constant that is no key can still be planned for
            given = Arguments(call.args[self._unkeyed :], call.kwargs)
            if len(given.arrays) == len(call.arrays):  # none is a Spec
                entry, geometry = self._find(given), self._geometry(given)
                entry = entry or self._plans.find(geometry, partial(_resized, given))
        if entry:
            function = entry.loaded.function
            return self._plans.review(entry), function.call.program.constants, function.convention
        names = [name for name, _ in call.arrays]
        source = Source(geometry, names, device, partial(self._unwatched, call))
        plan, traced = self._plans.preview(source)
        numbers = partial(map, lambda slot: int(slot) if sz.varies(slot) else slot)
        return plan, traced.captured, traced.convention.with_slots(numbers)


def _resized(given: Arguments, variant: _Loaded, values: Values) -> _Loaded:
    return _Loaded(variant.function.resized(values, given.arrays), *variant[1:])


def _check_has_data(given: Arguments) -> None:
    for part in given.objects:
        if isinstance(part, Spec):
            raise ArgumentError("a Spec holds no data to compute with", hint="pass it to .plan()")
        if tracing.is_traced(part):
            raise UnsupportedError("a traced value was used outside the jitted call that made it")


class _Method(partial):
    """A jitted function, bound to an object."""

    func: Jitted

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        return self.func.plan(*self.args, *args, **kwargs)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        return self.func.profile(*self.args, *args, **kwargs)

    def export(self, path: Any, /, *args: Any, **kwargs: Any) -> None:
        """The object is captured, so the file does not take it."""
        fn, *options = self.func._options(self.func._forced)
        Jitted(types.MethodType(fn, *self.args), *options).export(path, *args, **kwargs)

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
