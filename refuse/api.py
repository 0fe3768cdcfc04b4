"""`jit`: trace a function once for each kind of arguments, and from then on run its plan."""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, overload

from refuse.errors import DTypeError
from refuse.explain import Plan
from refuse.explain.profile import Profile
from refuse.frontends.numpy.dispatcher import Dispatcher
from refuse.frontends.numpy.previews import plan_of, profile_of
from refuse.frontends.numpy.recording import ACTIVE
from refuse.jitting.kernels import COUNTERS
from refuse.jitting.plans import Options
from refuse.kernel import Target
from refuse.runtime import arrays, devices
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
    devices.check_name(device)
    options = {"tf32": tf32, "dynamic": dynamic, "keep_bfloat16": keep_bfloat16}
    if fn is None:
        return partial(jit, device=device, autotune=autotune, **options)
    if not callable(fn):
        hint = 'name options, as in jit(device="cuda")'
        raise DTypeError(f"jit takes a function, not {fn!r}", hint=hint)
    return Jitted(fn, None if device is None else str(device), None, None, autotune, **options)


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
        options = Options(target, forced, autotune, dynamic)
        self._dispatcher = Dispatcher(fn, device, options, tf32, keep_bfloat16)
        self._by_object: dict[int, Jitted] = {}  # as a method, it has a copy for each object

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in sys.modules and _is_in_dynamo():
            return _graph_break(self.__call__)(*args, **kwargs)
        if ACTIVE.get():  # called by a function that is being traced, so it joins that one's graph
            return self._fn(*args, **kwargs)
        return self._dispatcher.run(args, kwargs)

    def plan(self, /, *args: Any, arch: str | None = None, **kwargs: Any) -> Plan:
        """What a call with these arrays or Specs would launch now.

        With `arch`, it is what a first call would launch there, and needs no GPU. With Dims, it is
        the variant that `export` would make for their largest sizes.
        """
        dispatcher = self._dispatcher
        return dispatcher.nested_or_whole(partial(plan_of, dispatcher, arch), args, kwargs)

    def export(self, path: Any, /, *args: Any, arch: str | None = None, **kwargs: Any) -> None:
        """Compile for these arrays or Specs, and all sizes of their Dims, into a file for `load`.

        It needs no GPU. Left out, `arch` is that of the device on which the call would run.
        """
        from refuse.frontends.numpy.export import export

        export(self._dispatcher, self._dispatcher.invocation(args, kwargs), path, arch)

    def force(self, /, **choices: Any) -> Jitted:
        """The same function with some of the scheduler's decisions fixed, as in `lanes=2`."""
        named = ((name.replace("_", " "), value) for name, value in choices.items())
        latest = {topic_of(name): (name, value) for name, value in (*self._forced.items(), *named)}
        return Jitted(*self._options(dict(latest.values())))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Measure each kernel of a call. It runs on copies, so no argument changes."""
        return self._dispatcher.nested_or_whole(partial(profile_of, self._dispatcher), args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if "torch._dynamo" in sys.modules and _is_in_dynamo():
            return _graph_break(self.__get__)(instance, owner)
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
        return dict(self._dispatcher.plans.options.forced or {})

    def _options(self, forced: dict[str, Any]) -> tuple[Any, ...]:
        """The arguments that make another like it."""
        target, _, autotune, dynamic = self._dispatcher.plans.options
        fn, device = self._fn, self._device
        return fn, device, target, forced, autotune, self._tf32, dynamic, self._keep_bfloat16

    def _copy_for(self, instance: object) -> Jitted:
        """Its plans go when the object does. One that is a value is an argument like any other."""
        kind = type(instance)
        is_value = kind.__hash__ not in (None, object.__hash__) or issubclass(kind, list | dict)
        if is_value or arrays.is_array(instance) or not kind.__weakrefoffset__:
            return self
        own = Jitted(*self._options(self._forced))
        own._dispatcher.unkeyed = 1
        weakref.finalize(instance, self._by_object.pop, id(instance), None)
        return self._by_object.setdefault(id(instance), own)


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


def _is_in_dynamo() -> bool:
    return bool(sys.modules["torch"].compiler.is_dynamo_compiling())


def _graph_break(function: Callable[..., Any]) -> Any:
    """torch.compile must not trace our compiler."""
    return sys.modules["torch"].compiler.disable(function)


def _method(owner: type, name: str, instance: object, forced: dict[str, Any] | None) -> _Method:
    method = vars(owner)[name].__get__(instance)
    return method.force(**forced) if forced else method
