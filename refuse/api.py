"""`jit`: trace a function once for each kind of arguments, and from then on run its plan."""

from __future__ import annotations

import functools
import inspect
import operator
import struct
import threading
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, overload

import numpy as np

from refuse import ir, trees
from refuse.errors import ArgumentError, DTypeError, ShapeError
from refuse.explain import Plan
from refuse.explain.profile import Profile, profile
from refuse.frontends import numpy as tracing
from refuse.frontends.numpy.recording import ACTIVE
from refuse.index import dense_strides
from refuse.kernel import Target
from refuse.kernel.target import H100, named
from refuse.runtime import arrays, backends, call
from refuse.runtime.arrays import NUMPY, library_of
from refuse.runtime.compiler import COUNTERS, Recent
from refuse.sched import schedule

MAX_PLANS = 512  # per function; an older one is planned again, which compiles nothing


@dataclass(frozen=True, init=False)
class Spec:
    """Stands in for an array when planning. Strides count elements, and default to C order."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]

    def __init__(
        self, shape: int | Sequence[int], dtype: Any, strides: Sequence[int] | None = None
    ) -> None:
        try:
            sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
            steps = dense_strides(sizes) if strides is None else tuple(map(operator.index, strides))
            dtype = arrays.checked(np.dtype(dtype))
        except TypeError as error:
            raise DTypeError(
                f"cannot make Spec({shape!r}, {dtype!r}, {strides!r}): {error}"
            ) from None
        if min(sizes, default=0) < 0 or len(steps) != len(sizes):
            raise ShapeError(
                f"a Spec needs sizes of at least 0 and a stride for each, not {sizes} and {steps}"
            )
        vars(self).update(shape=sizes, dtype=dtype, strides=steps)


class CacheInfo(NamedTuple):
    traces: int
    compiles: int  # kernels that went through LLVM
    disk_hits: int


def cache_info() -> CacheInfo:
    """What this process has had to do so far."""
    return CacheInfo(COUNTERS.traces, COUNTERS.compiles, COUNTERS.disk_hits)


@overload
def jit(
    fn: Callable[..., Any], device: str | None = None, autotune: bool = False, *, tf32: bool = False
) -> Jitted: ...
@overload
def jit(
    *, device: str | None = None, autotune: bool = False, tf32: bool = False
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    fn: Callable[..., Any] | None = None,
    device: str | None = None,
    autotune: bool = False,
    *,
    tf32: bool = False,
) -> Any:
    """Fuse a function of NumPy code. It runs where its arrays live, or on `device`.

    `autotune` times a few plans for each kernel at the first call, and keeps the fastest. `tf32`
    lets float32 products use tensor cores, which round their operands to 10 bits of mantissa.
    """
    backends.check_name(device)
    if fn is None:
        return functools.partial(jit, device=device, autotune=autotune, tf32=tf32)
    if not callable(fn):
        raise DTypeError(
            f"jit takes a function, not {fn!r}", hint='name options, as in jit(device="cuda")'
        )
    return Jitted(fn, None if device is None else str(device), autotune=autotune, tf32=tf32)


class _Arguments:
    """One call's arguments, sorted. A plan depends only on `key` and on demanded floats."""

    __slots__ = ("addresses", "arrays", "floats", "key", "traced")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.key: list[Any] = []
        self.arrays: list[Any] = []
        self.addresses: list[int] = []
        self.floats: list[float] = []
        self.traced = False
        self.add(args)
        if kwargs:
            self.key.append(tuple(kwargs))
            self.add(kwargs.values())

    def add(self, values: Iterable[Any]) -> None:
        key = self.key
        for value in values:
            kind = type(value)
            if library := library_of(kind):
                if library is NUMPY and not arrays.is_addressable(value):
                    value = arrays.addressable_copy(value)
                glance, address = library.glance(value)
                key += glance, address & 15
                self.arrays.append(value)
                self.addresses.append(address)
            elif kind is float:
                key.append(float)
                self.floats.append(value)
            elif isinstance(value, tuple | list):
                key += kind, len(value)
                self.add(value)
            elif isinstance(value, dict):
                key += kind, tuple((type(name), name) for name in value)
                self.add(value.values())
            elif tracing.is_traced(value):
                self.traced = True
            else:  # bytes, since 0.0 equals -0.0 and NaN does not equal itself
                key += kind, value.tobytes() if isinstance(value, np.generic) else value

    def bits(self, positions: Sequence[int]) -> tuple[bytes, ...]:
        return tuple(struct.pack("d", self.floats[k]) for k in positions)


class _Traced(NamedTuple):
    trace: tracing.Trace
    rebuild: Callable[[list[Any]], Any]


class _Compiled:
    def __init__(self, traced: _Traced, run: call.Call) -> None:
        self.run, self.rebuild = run, traced.rebuild
        self.scalars = traced.trace.scalars if traced.trace.graph.scalars else None
        self.results = traced.trace.results
        self.only_arrays = all(isinstance(result, tracing.FromOutput) for result in self.results)

    def __call__(self, given: _Arguments) -> Any:
        outputs = self.run(
            given.arrays, given.addresses, self.scalars(given.floats) if self.scalars else ()
        )
        if self.run.kind is NUMPY:  # which gives scalars for rank 0
            outputs = [output if output.shape else output[()] for output in outputs]
        return self.rebuild(
            outputs if self.only_arrays else [_result(r, outputs, given) for r in self.results]
        )


def _result(result: Any, outputs: list[Any], given: _Arguments) -> Any:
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
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._device, self._target, self._forced = fn, device, target, forced
        self._autotune, self._tf32 = autotune, tf32
        self._plans: Recent[_Compiled] = Recent(MAX_PLANS)
        self._demands: list[
            tuple[int, ...]
        ] = []  # the sets of float arguments that traces have read
        self._lock = threading.RLock()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = _Arguments(args, kwargs)
        if given.traced or ACTIVE.get(None):  # called by a function that is being traced
            return self._fn(*args, **kwargs)
        return (self._find(given) or self._compile(given, args, kwargs))(given)

    def plan(self, *args: Any, arch: str | None = None, **kwargs: Any) -> Plan:
        """What a call with these arrays or Specs would launch. With `arch`, it needs no GPU."""
        trace = self._trace(args, kwargs).trace
        name = getattr(self._fn, "__name__", "function")
        return Plan(
            name,
            schedule(trace.graph, self._planning_target(arch, (args, kwargs), trace), self._forced),
        )

    def force(self, **choices: Any) -> Jitted:
        """The same function with some of the scheduler's decisions fixed, as in `lanes=2`."""
        topics = {name.replace("_", " "): value for name, value in choices.items()}
        forced = {**(self._forced or {}), **topics}
        return Jitted(self._fn, self._device, self._target, forced, self._autotune, self._tf32)

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Measure each kernel of a call. It runs on copies, so no argument changes."""
        given = _Arguments(args, kwargs)
        if any(isinstance(part, Spec) for part in given.key):
            raise ArgumentError(
                "a Spec holds no data to compute with", hint="pass Specs to .plan()"
            )
        trace = self._trace(args, kwargs).trace
        names = [node.name for node in trace.graph.inputs[: len(given.arrays)]]
        device = call.choose_device(self._device, given.arrays, names)
        scheduled = schedule(
            trace.graph, backends.emitter(device, self._target).target, self._forced
        )
        inputs, scalars = [*given.arrays, *trace.captured], trace.scalars(given.floats)
        return profile(
            getattr(self._fn, "__name__", "function"), scheduled, device, inputs, scalars
        )

    def _planning_target(self, arch: str | None, tree: Any, trace: tracing.Trace) -> Target:
        if arch is not None:
            return backends.emitter("cpu").target if arch == "cpu" else named(arch)
        given = [
            leaf for leaf in trees.leaves(tree) if arrays.is_array(leaf) or isinstance(leaf, Spec)
        ]
        real = [
            (x, node.name)
            for x, node in zip(given, trace.graph.inputs, strict=False)
            if not isinstance(x, Spec)
        ]
        device = call.choose_device(self._device, [x for x, _ in real], [name for _, name in real])
        if self._device is None and device == "cpu" and len(real) < len(given):
            return H100  # a Spec lives nowhere
        return backends.emitter(device, self._target).target

    def _find(self, given: _Arguments) -> _Compiled | None:
        key = tuple(given.key)
        try:
            found = self._plans.get(key)
        except TypeError as error:
            raise DTypeError(
                f"an argument that is no array is a constant, and must be hashable: {error}",
                hint="pass it as a tuple, list or dict, or capture it",
            ) from None
        for demanded in self._demands if found is None else ():
            if demanded[-1] < len(given.floats):
                found = found or self._plans.get((key, demanded, given.bits(demanded)))
        return found

    def _compile(
        self, given: _Arguments, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Compiled:
        if any(isinstance(part, Spec) for part in given.key):
            raise ArgumentError(
                "a Spec holds no data to compute with", hint="pass Specs to .plan()"
            )
        with self._lock:
            if found := self._find(given):
                return found
            traced = self._trace(args, kwargs)
            graph, key = traced.trace.graph, tuple(given.key)
            names = [node.name for node in graph.inputs[: len(given.arrays)]]
            device = call.choose_device(self._device, given.arrays, names)
            emitter = backends.emitter(device, self._target)
            run = call.Call(
                schedule(graph, emitter.target, self._forced),
                emitter,
                device,
                given.arrays,
                traced.trace.captured,
            )
            if demanded := tuple(sorted(traced.trace.demanded)):
                self._demands = list(dict.fromkeys([*self._demands, demanded]))
                key = (key, demanded, given.bits(demanded))
            return self._plans.put(key, _Compiled(traced, run))

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Traced:
        leaves: list[ir.Input | float] = []
        rebuilds = []

        def is_variable(value: Any) -> bool:
            return type(value) is float or isinstance(value, Spec) or arrays.is_array(value)

        def collect(value: Any, name: str) -> None:
            if isinstance(value, Spec):
                leaves.append(ir.Input(value.shape, value.dtype, value.strides, 0, name))
            elif isinstance(value, np.ndarray) and not arrays.is_addressable(value):
                leaves.append(call.as_input(arrays.addressable_copy(value), name))
            elif is_variable(value):
                leaves.append(value if type(value) is float else call.as_input(value, name))

        def run(stand_ins: list[Any]) -> list[Any]:
            remaining = iter(stand_ins)
            positional, named_ = trees.map_leaves(
                lambda x, _: next(remaining) if is_variable(x) else x, (args, kwargs)
            )
            returned = self._fn(*positional, **named_)
            rebuilds.append(trees.rebuilder(returned))
            return trees.leaves(returned)

        for name, value in (*zip(self._names(len(args)), args, strict=True), *kwargs.items()):
            trees.map_leaves(collect, value, name)
        COUNTERS.traces += 1
        trace = tracing.trace(run, leaves)
        return _Traced(replace(trace, graph=replace(trace.graph, tf32=self._tf32)), *rebuilds)

    def _names(self, count: int) -> list[str]:
        code = getattr(inspect.unwrap(self._fn), "__code__", None)
        names = (
            list(code.co_varnames[isinstance(self._fn, types.MethodType) : code.co_argcount])
            if code
            else []
        )
        return (names + [f"args[{k}]" for k in range(count - len(names))])[:count]


class _Method(functools.partial):
    """A jitted function, bound to an object."""

    func: Jitted

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        return self.func.plan(*self.args, *args, **kwargs)

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        return self.func.profile(*self.args, *args, **kwargs)

    def force(self, **choices: Any) -> _Method:
        return _Method(self.func.force(**choices), *self.args)
