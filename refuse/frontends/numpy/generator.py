"""The tracer for a `np.random.Generator`, whose draws become part of the graph.

Each call takes one key from the real generator, on the host. The draws of a trace are numbered.
"""

import itertools
from typing import Any

import numpy as np

from refuse import ir, sizes as sz
from refuse.dtypes import F32, F64, I64, U64, DType, limits
from refuse.errors import ArgumentError, DTypeError, ShapeError
from refuse.frontends.numpy.operands import as_node, as_shape, checked_dtype, operand
from refuse.frontends.numpy.recording import active
from refuse.frontends.numpy.tracer import dispatch, implements, unsupported
from refuse.graph import build, random
from refuse.ir import Node, Shape
from refuse.runtime.function import HostStep, draw_key

_METHODS: dict[str, Any] = {}


class TracedGenerator:
    __slots__ = ("recording", "slot", "seed", "draws")

    def __init__(self, slot: int) -> None:
        self.recording, self.slot, self.draws = active(), slot, itertools.count()
        key = self.recording.new_slot(0)
        self.recording.steps.append(HostStep(key, draw_key, (slot,)))
        self.seed = self.recording.scalars[key, U64] = ir.Scalar(U64)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.random.Generator

    def next_state(self) -> tuple[Node, Node]:
        self.recording.check_active()
        return self.seed, ir.constant(next(self.draws), U64)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return lambda *args, **kwargs: dispatch(_METHODS[name], (self, *args), kwargs)
        if name.startswith("_") or not hasattr(np.random.Generator, name):
            raise AttributeError(f"a Generator has no attribute {name!r}")
        hint = f"draw with {', '.join(_METHODS)}, or outside the jitted function"
        raise unsupported(f"Generator.{name}", hint)


def _method(function: Any) -> Any:
    name = function.__name__.lstrip("_")
    function.__module__, function.__qualname__ = "numpy.random", f"Generator.{name}"
    _METHODS[name] = implements(function)(function)
    return function


def _shape(size: Any, *parameters: Node) -> Shape:
    common = ir.broadcast_shape(*(x.shape for x in parameters))
    if size is not None and not build.can_expand(common, as_shape(size)):
        raise ShapeError(f"parameters of shape {common} do not fit a size of {as_shape(size)}")
    return common if size is None else as_shape(size)


def _drawn(node: Node, size: Any, out: Any = None) -> Node:
    """With no size, NumPy gives a Python float, which takes the dtype of the arrays beside it."""
    if size is None and out is None and not node.shape:
        node = build.cast(node, F64)
        active().weak.add(node)
    return node


def _float_type(dtype: Any) -> DType:
    if (found := np.dtype(dtype)) not in (F32, F64):
        raise DTypeError(f"a Generator draws float32 or float64, not {found}", hint="use astype")
    return found


@_method
def _random(rng: TracedGenerator, size: Any = None, dtype: Any = F64, out: Any = None) -> Node:
    shape = _shape(getattr(out, "shape", None) if size is None else size)
    return _drawn(random.fractions(shape, *rng.next_state(), _float_type(dtype)), size, out)


@_method
def _standard_normal(
    rng: TracedGenerator, size: Any = None, dtype: Any = F64, out: Any = None
) -> Node:
    shape = _shape(getattr(out, "shape", None) if size is None else size)
    return _drawn(random.standard_normal(shape, *rng.next_state(), _float_type(dtype)), size, out)


@_method
def _uniform(rng: TracedGenerator, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Node:
    start, stop = as_node(low, F64), as_node(high, F64)
    if _is_ever(np.less, high, low):
        raise ArgumentError("high - low < 0")
    shape = _shape(size, start, stop)
    return _drawn(random.uniform(start, stop, shape, *rng.next_state(), F64), size)


@_method
def _normal(rng: TracedGenerator, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Node:
    mean, std = as_node(loc, F64), as_node(scale, F64)
    if _is_ever(np.less, scale, 0):
        raise ArgumentError("scale < 0")
    return _drawn(random.normal(mean, std, _shape(size, mean, std), *rng.next_state(), F64), size)


@_method
def _integers(
    rng: TracedGenerator,
    low: Any,
    high: Any = None,
    size: Any = None,
    dtype: Any = I64,
    endpoint: bool = False,
) -> Node:
    wanted = checked_dtype(dtype)
    if wanted.kind not in "biu":
        raise DTypeError(f"integers cannot be drawn as {wanted}")
    low, high = (0, low) if high is None else (low, high)
    least, most = limits(wanted)
    highest = most if endpoint else most + 1
    if _is_ever(np.less, low, least) or _is_ever(np.greater, high, highest):
        raise ArgumentError(f"low or high is out of bounds for {wanted}")
    if _is_ever(np.greater if endpoint else np.greater_equal, low, high):
        raise ArgumentError("low > high" if endpoint else "low >= high")
    start, stop = _wrapped(low), _wrapped(high)
    count = stop - start + 1 if endpoint else stop - start
    drawn = start + random.below(count, _shape(size, start, stop), *rng.next_state())
    return build.cast(drawn, wanted)


def _wrapped(bound: Any) -> Node:
    """As uint64, in which differences are right whatever the signs."""
    if type(bound) is int:
        return ir.constant(bound % 2**64, U64)
    value = operand(bound)
    is_unsigned = isinstance(value, Node) and value.dtype == U64
    return value if is_unsigned else build.cast(as_node(value, I64), U64)


def _is_ever(comparison: np.ufunc, *values: Any) -> bool:
    """Only parameters that are known now can be checked."""
    known = (int, float, np.generic, np.ndarray)
    if any(map(sz.varies, values)) or not all(issubclass(type(x), known) for x in values):
        return False
    return bool(np.any(comparison(*(np.asarray(x, object) for x in values))))
