"""The tracer for a Python float argument, whose value may change from call to call."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from refuse import ir, sizes as sz
from refuse.dtypes import F64, DType, is_float
from refuse.errors import UnsupportedError
from refuse.frontends.numpy.recording import ACTIVE, active
from refuse.frontends.numpy.tracer import Tracer, dispatch_ufunc, is_really
from refuse.graph import build
from refuse.runtime.arguments import exact_key
from refuse.runtime.function import HostStep, real_power
from refuse.sizes import Size


def specialize(value: Any) -> Any:
    """`value` with each tracer replaced by its number, on which the plan then depends."""
    if type(value) in (list, tuple):
        return type(value)(map(specialize, value))
    value = settled(value)
    if not isinstance(value, HostScalar):
        return int(value) if sz.varies(value) else value
    recording = value.recording
    recording.check_active()
    for slot in value.sources:
        if slot in recording.sizes:
            operator.index(recording.sizes[slot])  # which tells its region that it was needed
        else:
            recording.specialized.add(slot)
    return value.example


def settled(value: Any) -> Any:
    """A scalar that came from sizes alone, and has outlived its trace, is its number."""
    if type(value) is not HostScalar or value.recording is ACTIVE.get():
        return value
    recording = value.recording
    is_known = recording.region and recording.region.example
    return value.example if is_known and value.sources <= recording.sizes.keys() else value


def from_size(size: Size) -> HostScalar:
    """For arithmetic that leaves the integers, such as `1 / n`."""
    dims = size.region.example
    slot = active().new_slot(size.region.value(size, dims) if dims else sz.estimate(size))
    active().sizes[slot] = size
    return HostScalar(slot, frozenset({slot}))


def _is_scalar(value: Any) -> bool:
    return is_really(value, HostScalar | Size | int | float | np.generic)


def number_or_tracer(value: Any) -> Any:
    """A size of this trace becomes a host scalar, and one of an earlier trace its number."""
    if not sz.varies(value):
        return settled(value)
    return int(value) if value.region.is_closed else from_size(value)


def _tried(function: Callable[..., Any], values: list[Any]) -> Any:
    """For sizes that are made up, only the type counts. A call that is to fail does so itself."""
    try:
        with np.errstate(all="ignore"):
            return function(*values)
    except (ArithmeticError, UnsupportedError):
        return math.nan


def _record(function: Callable[..., Any], *operands: Any) -> Any:
    """Calls `function` now, and again on the host at every launch."""
    operands = tuple(map(number_or_tracer, operands))
    proxies = [x for x in operands if isinstance(x, HostScalar)]
    if not proxies:
        return function(*operands)
    for proxy in proxies:
        proxy.recording.check_active()
    recording = active()
    sources = frozenset[int]().union(*(proxy.sources for proxy in proxies))
    key = function, *(x.slot if isinstance(x, HostScalar) else exact_key(x) for x in operands)
    if key in recording.results:
        return HostScalar(recording.results[key], sources)
    slots = [x.slot if isinstance(x, HostScalar) else recording.new_slot(x) for x in operands]
    values = [recording.slots[slot] for slot in slots]
    sizes = [recording.sizes[slot] for slot in sources if slot in recording.sizes]
    is_made_up = any(size.region.example is None for size in sizes)
    result = recording.new_slot(_tried(function, values) if is_made_up else function(*values))
    recording.steps.append(HostStep(result, function, tuple(slots)))
    recording.results[key] = result
    return HostScalar(result, sources)


def _arithmetic(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A binary operator and its reflection."""

    def forward(self: HostScalar, other: Any) -> Any:
        return _record(function, self, other) if _is_scalar(other) else NotImplemented

    def reflected(self: HostScalar, other: Any) -> Any:
        return _record(function, other, self) if _is_scalar(other) else NotImplemented

    return forward, reflected


def _comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: HostScalar, other: Any) -> Any:
        return function(*specialize([self, other])) if _is_scalar(other) else NotImplemented

    return method


def _specializing(function: Any) -> Callable[..., Any]:
    def method(self: HostScalar, *args: Any, **kwargs: Any) -> Any:
        return function(specialize(self), *args, **kwargs)

    return method


class HostScalar:
    """A float argument, or a scalar computed from some.

    It only claims to be a `float`: `math.sqrt` would read a true one without our knowing.
    """

    __slots__ = ("recording", "slot", "sources")

    def __init__(self, slot: int, sources: frozenset[int]) -> None:
        self.recording = active()
        self.slot = slot
        self.sources = sources  # the slots of the float arguments and sizes that it comes from

    @property
    def example(self) -> Any:
        """Its value in the call being traced. Only the type is the same in other calls."""
        return self.recording.slots[self.slot]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.example)

    def as_node(self, dtype: DType) -> ir.Node:
        if (number := settled(self)) is not self:
            return HostScalar(active().new_slot(number), frozenset()).as_node(dtype)
        self.recording.check_active()
        own = getattr(self.example, "dtype", dtype if is_float(dtype) else F64)
        node = self.recording.scalars.setdefault((self.slot, own), ir.Scalar(own))
        return build.cast(node, dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if settled(self) is not self:
            return getattr(ufunc, method)(*map(settled, inputs), **kwargs)
        self.recording.check_active()
        if method == "__call__" and ufunc.nout == 1 and not kwargs and all(map(_is_scalar, inputs)):
            return _record(ufunc, *inputs)
        operands = (*inputs, *kwargs.get("out", ()), kwargs.get("where"))
        has_tracer = any(isinstance(x, Tracer) for x in operands)
        if not has_tracer and ("out" in kwargs or all(map(_is_scalar, inputs))):
            return _on_the_host(getattr(ufunc, method), inputs, kwargs)
        return dispatch_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if Tracer in types:
            return NotImplemented
        if function is np.clip and not kwargs and all(x is None or _is_scalar(x) for x in args):
            return _record(function, *args)
        return _on_the_host(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.example, name):
            raise AttributeError(f"a float argument has no attribute {name!r}")
        return getattr(specialize(self), name)

    def __repr__(self) -> str:
        number = settled(self)
        return f"HostScalar({type(self.example).__name__})" if number is self else repr(number)

    def __neg__(self) -> HostScalar:
        return _record(operator.neg, self)

    def __abs__(self) -> HostScalar:
        return _record(abs, self)

    def __deepcopy__(self, memo: Any = None) -> HostScalar:
        return self

    __copy__ = __pos__ = __deepcopy__

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __pow__, __rpow__ = _arithmetic(real_power)

    __eq__, __ne__ = map(_comparison, (operator.eq, operator.ne))
    __lt__, __le__ = map(_comparison, (operator.lt, operator.le))
    __gt__, __ge__ = map(_comparison, (operator.gt, operator.ge))

    __index__ = _specializing(operator.index)
    __array__, __bool__, __float__, __int__ = map(_specializing, (np.asarray, bool, float, int))
    __ceil__, __floor__, __trunc__ = map(_specializing, (math.ceil, math.floor, math.trunc))
    __format__, __hash__, __round__, __str__ = map(_specializing, (format, hash, round, str))


numbers.Real.register(HostScalar)


def _on_the_host(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*specialize(args), **{name: specialize(x) for name, x in kwargs.items()})
