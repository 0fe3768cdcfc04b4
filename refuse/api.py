"""`jit`: trace a function once for each kind of arguments, and from then on run its plan."""

from __future__ import annotations

import copy
import functools
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar, overload

from refuse import ir, sizes as sz
from refuse.compile import Schedule
from refuse.errors import ArgumentError, DTypeError, UnsupportedError
from refuse.explain import Plan
from refuse.explain.profile import Profile, profile
from refuse.frontends import geometry_of, numpy as tracing
from refuse.frontends.numpy.advice import warn_of_promoted_products
from refuse.frontends.numpy.attempts import Attempts, Trace
from refuse.frontends.numpy.calls import Invocation
from refuse.frontends.numpy.frozen import Snapshot, Watch
from refuse.frontends.numpy.readers import Readers
from refuse.frontends.numpy.recording import ACTIVE
from refuse.jitting.backends import target_named
from refuse.jitting.kernels import COUNTERS
from refuse.jitting.plans import Entry, Options, PlanCache, Source
from refuse.jitting.variants import Load, largest_variant
from refuse.kernel import Target
from refuse.kernel.target import H100
from refuse.runtime import arrays, devices, trees
from refuse.runtime.arguments import Arguments, is_hashable, is_whole
from refuse.runtime.arrays.spec import Spec
from refuse.runtime.call import Call, as_constant, choose_device
from refuse.runtime.executable import Executable
from refuse.runtime.function import Convention, Function
from refuse.sched.decisions import topic_of
from refuse.sizes.formulas import Values
from refuse.sizes.region import Region
from refuse.sizes.template import Geometry, Template

T = TypeVar("T")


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


class _Preview(NamedTuple):
    plan: Schedule
    device: str
    given: Arguments
    constants: Sequence[Any]
    convention: Convention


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
        self._readers = Readers()
        self._is_constant: Callable[[Any], bool] = is_whole  # of a dataclass

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if ACTIVE.get():  # called by a function that is being traced, so it joins that one's graph
            return self._fn(*args, **kwargs)
        try:
            given = Arguments(args[self._unkeyed :], kwargs, self._is_constant)
            entry = self._find(given) or self._find_held(given, args)
        except (ArgumentError, DTypeError):  # which comes again, unless a dataclass is to blame
            entry = None
        else:
            if not (entry or self._readers.known) and (resized := self._resize(given, args)):
                return resized.loaded.function.run(given)
        if entry is None:
            given, entry, is_warm = self._nested_or_whole(self._prepare, args, kwargs)
            if not is_warm:
                return entry.loaded.function.run(given)
        function, state, _ = entry.loaded
        self._watch.check(state, self._roots(given, args))
        return function.run(given)

    def plan(self, /, *args: Any, arch: str | None = None, **kwargs: Any) -> Plan:
        """What a call with these arrays or Specs would launch now.

        With `arch`, it is what a first call would launch there, and needs no GPU. With Dims, it is
        the variant that `export` would make for their largest sizes.
        """
        return self._nested_or_whole(partial(self._plan, arch), args, kwargs)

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

        def write(trace: Trace) -> None:
            export(as_path(path), call, lambda *sizes: trace(*sizes)[0], arch, self._plans)

        Attempts(call, self._watch, is_watched=True).with_constants(write)

    def force(self, /, **choices: Any) -> Jitted:
        """The same function with some of the scheduler's decisions fixed, as in `lanes=2`."""
        named = ((name.replace("_", " "), value) for name, value in choices.items())
        latest = {topic_of(name): (name, value) for name, value in (*self._forced.items(), *named)}
        return Jitted(*self._options(dict(latest.values())))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Measure each kernel of a call. It runs on copies, so no argument changes."""
        return self._nested_or_whole(self._profile, args, kwargs)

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

    def _find_held(self, given: Arguments, args: tuple[Any, ...]) -> Entry[_Loaded] | None:
        """The plan that read attributes when these arguments last came. It adds them to `given`."""
        reader = self._readers.last.get(tuple(given.key))
        is_read = reader and reader.extend(given, self._roots(given, args))
        return self._find(given) if is_read else None

    def _nested_or_whole(
        self, work: Callable[[Invocation], T], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> T:
        """If hashable dataclasses of arrays fail as nests, they may still work as plain objects."""
        call = self._invocation(args, kwargs)
        try:
            return work(call)
        except Exception as error:
            whole = replace(call, is_constant=is_hashable)
            with suppress(Exception):
                records = (x for _, x in whole.leaves[self._unkeyed :] if trees.is_record(x))
                if not isinstance(error, Warning) and not all(map(call.is_constant, records)):
                    found = work(whole)
                    self._is_constant = is_hashable
                    return found
            raise

    def _prepare(self, call: Invocation) -> tuple[Arguments, Entry[_Loaded], bool]:
        """Also says whether the plan was there before, so that its state is yet to be checked."""
        if found := self._recall(call):
            return found
        _check_has_data(call.arguments())
        device = choose_device(self._device, *_arrays_and_names(call))
        with self._plans.lock:
            return self._recall(call) or self._settled(call, device, self._compile, is_watched=True)

    def _recall(self, call: Invocation) -> tuple[Arguments, Entry[_Loaded], bool] | None:
        for reader, given in self._readers.readings(call):
            warm = self._find(given)
            if entry := warm or self._resize(given, call.args):
                self._readers.note(call, reader)
                return given, entry, warm is not None
        return None

    def _compile(
        self, call: Invocation, device: str | None, trace: Trace
    ) -> tuple[Arguments, Entry[_Loaded], bool]:
        assert device is not None
        reader, given = self._readers.of_loan(call)
        attributes = len(given.arrays) - len(call.arguments().arrays)

        def translate(numbers: list[int], region: Region | None) -> tuple[ir.Graph, Load]:
            traced, state = trace(numbers, region)
            if traced.specialized and traced.specialized not in self._guards:
                self._guards = [*self._guards, traced.specialized]

            recorded = None
            if _is_recorded(given):
                from refuse.frontends.numpy.autograd import Recorded

                recorded = Recorded(traced.graph, given.arrays, self._plans)

            def load(executable: Executable, ref: Callable[[Any], Any]) -> _Loaded:
                constants = [as_constant(array, device) for array in traced.captured]
                convention = traced.convention.with_slots(partial(map, ref))
                make = partial(Call, executable, device, given.arrays, constants, attributes)
                run: Any = recorded.load(make) if recorded else make()
                return _Loaded(Function(run, convention), state, traced.specialized)

            return (recorded or traced).graph, load

        source = Source(self._geometry(given), [name for name, _ in call.arrays], device, translate)
        if _is_recorded(given):  # its backward pass will be made for these sizes alone
            entry = self._plans.fixed(*translate([], None), device)
        else:
            entry = self._plans.compile(source, partial(_resized, given))
        self._readers.note(call, reader)
        return given, self._keep(given, entry), False

    def _settled(
        self,
        call: Invocation,
        device: str | None,
        work: Callable[[Invocation, str | None, Trace], T],
        is_watched: bool = False,
    ) -> T:
        may_move = self._device is None and device in (None, "cpu")
        return Attempts(call, self._watch, is_watched).with_arguments(device, may_move, work)

    def _roots(self, given: Arguments, args: tuple[Any, ...]) -> list[Any]:
        """As `Invocation.roots`, for a warm call, which makes no invocation."""
        return [self._fn, *args[: self._unkeyed], *given.objects]

    def _invocation(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        options = self._tf32, self._keep_bfloat16, self._is_constant, self._unkeyed
        return Invocation(self._fn, self._name, args, kwargs, *options)

    def _device_of(self, call: Invocation) -> str | None:
        """Where a call would run: nowhere, if only Specs could say."""
        arrays, names = _arrays_and_names(call)
        device = choose_device(self._device, arrays, names)
        is_known = self._device or device != "cpu" or len(arrays) == len(call.arrays)
        return device if is_known else None

    def _plan(self, arch: str | None, call: Invocation) -> Plan:
        def planner(device: str | None) -> Callable[[ir.Graph], Schedule]:
            emitter = self._plans.emitter(device) if device and not arch else None
            target = emitter.target if emitter else target_named(arch or H100.arch)
            return partial(self._plans.schedule_for, target=target)

        def fixed(call: Invocation, device: str | None, trace: Trace) -> Schedule:
            if device and not arch:
                return self._foresee(call, device, trace).plan
            return planner(device)(trace([], None)[0].graph)

        def largest(trace: Trace) -> Schedule:
            return largest_variant(template, partial(_graph_of, trace), planner(device))

        device = None if arch else self._device_of(call)
        _, ranks, numbers = geometry_of(call.inputs)
        if (template := Template.of(ranks, numbers)).dims:
            return Plan(self._name, Attempts(call, self._watch, False).with_constants(largest))
        known = self._review(call) if device else None
        plan = known.plan if known else self._settled(call, device, fixed)
        return Plan(self._name, plan)

    def _profile(self, call: Invocation) -> Profile:
        _check_has_data(call.arguments())
        device = self._device_of(call)
        found = self._review(call) or self._settled(call, device, self._foresee)
        plan, device, given, captured, convention = found
        inputs, floats = [*given.arrays, *captured], copy.deepcopy(given.floats)
        scalars, dynamic = convention.scalars(floats), self._plans.options.dynamic
        return profile(self._name, plan, device, inputs, scalars, dynamic)

    def _review(self, call: Invocation) -> _Preview | None:
        """What a call would run, if that has been compiled."""
        with suppress(DTypeError):  # a constant that is no key can still be planned for
            for _, given in self._readers.readings(call):
                entry = self._find(given)
                entry = entry or self._plans.find(self._geometry(given), partial(_resized, given))
                if entry:
                    function, plan = entry.loaded.function, self._plans.review(entry)
                    constants = function.call.program.constants
                    return _Preview(plan, entry.device, given, constants, function.convention)
        return None

    def _foresee(self, call: Invocation, device: str | None, trace: Trace) -> _Preview:
        """What a call would compile."""
        assert device is not None
        (_, given), geometry = self._readers.of_loan(call), geometry_of(call.inputs)
        if len(given.arrays) == len(call.arrays) and is_hashable(tuple(given.key)):  # so no Spec
            geometry = self._geometry(given)
        names = [name for name, _ in call.arrays]
        plan, traced = self._plans.preview(
            Source(geometry, names, device, partial(_graph_of, trace))
        )
        numbers = partial(map, lambda slot: int(slot) if sz.varies(slot) else slot)
        return _Preview(plan, device, given, traced.captured, traced.convention.with_slots(numbers))


def _arrays_and_names(call: Invocation) -> tuple[list[Any], list[str]]:
    real = [(name, x) for name, x in call.arrays if not isinstance(x, Spec)]
    return Arguments([x for _, x in real], {}).arrays, [name for name, _ in real]


def _graph_of(trace: Trace, numbers: list[int], region: Region | None) -> tuple[ir.Graph, Any]:
    traced, _ = trace(numbers, region)
    return traced.graph, traced


def _is_recorded(given: Arguments) -> bool:
    """Whether PyTorch's autograd wants a gradient from this call."""
    torch = sys.modules.get("refuse.runtime.arrays.pytorch")
    return torch is not None and any(map(torch.is_recorded, given.arrays))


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
