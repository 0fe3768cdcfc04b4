"""Turns whatever NumPy accepts as an array into a node, and asks NumPy about dtypes."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refuse import ir, sizes as sz
from refuse.dtypes import BOOL, F64, I64, SHORT_NAMES, DType
from refuse.errors import warn
from refuse.frontends.numpy.aliasing import Storage
from refuse.frontends.numpy.bfloat16 import deliberate, note_promoted, promotion
from refuse.frontends.numpy.recording import active
from refuse.frontends.numpy.scalars import HostScalar, specialize
from refuse.frontends.numpy.tracer import Tracer, fresh, is_really, overrides, unsupported
from refuse.graph import build, views
from refuse.ir import Node, Shape
from refuse.runtime import trees
from refuse.runtime.arrays import to_numpy

# What promotion sees of an operand: a dtype, or `int` or `float` for a weak Python number.
Kind = Any

ABSENT: Any = object()  # the default of a parameter for which None means something


def is_foreign(value: Any) -> bool:
    """Whether this is an array of another library, or one of ours on a device."""
    if isinstance(value, Tracer | HostScalar | np.ndarray | np.generic):
        return False
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def checked_dtype(dtype: Any) -> DType:
    found = np.dtype(dtype)
    if found not in SHORT_NAMES:
        raise unsupported(f"dtype {found}", "use bool, an integer, or a float of 16 to 64 bits")
    return found


def optional_dtype(dtype: Any) -> DType | None:
    return None if dtype is None else checked_dtype(dtype)


def is_python_integer(value: Any) -> bool:
    """A size that varies counts as one, and a bool does not."""
    return type(value) is int or sz.varies(value)


def holds_tracer(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(holds_tracer, value))
    return isinstance(value, Tracer)


def to_host(value: Any) -> np.ndarray:
    """Anything without tracers in it, as a plain array."""
    if is_foreign(value):
        return to_numpy(value)
    if is_really(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap):
        raise unsupported(f"an array of type {type(value).__name__}", "convert it with np.asarray")
    if overrides(type(value), "__array_ufunc__") and hasattr(value, "__array__"):
        message = f"a {type(value).__name__} is computed with as a plain ndarray"
        warn(f"{message}: its own __array_ufunc__ will not run", hint="convert it with np.asarray")
    array = np.asarray(specialize(value))
    if array.dtype.isnative:
        return array
    active().has_swapped_bytes = True
    return array.astype(array.dtype.newbyteorder())


def operand(value: Any, is_multiplied: bool = False) -> Any:
    """`value` as a node, unless it is a weakly typed number, which must wait for its dtype."""
    if isinstance(value, Tracer):
        return value.node
    if isinstance(value, Node):
        return value
    if isinstance(value, HostScalar):
        weak = type(value.example) is float
        return value if weak else value.as_node(checked_dtype(type(value.example)))
    if sz.varies(value):
        return sz.integer(value)
    if type(value) in (bool, int, float):  # a subclass, such as an IntEnum, is not weak
        return ir.constant(value, BOOL) if type(value) is bool else value
    if holds_tracer(value):
        return _stacked(value)
    array = to_host(value)
    checked_dtype(array.dtype)
    return deliberate(active().capture(array, is_multiplied))


def _stacked(nest: Sequence[Any]) -> Node:
    """As `np.array` does, it promotes element by element in order, however they are nested."""
    dtypes = []

    def as_nodes(part: Any) -> Any:
        if isinstance(part, list | tuple) and holds_tracer(part):
            return [as_nodes(each) for each in part]
        node = as_node(part)
        dtypes.append(node.dtype)
        return node

    def stack(part: Any) -> Node:
        if isinstance(part, Node):
            return build.cast(part, dtype)
        return views.stack([stack(each) for each in part], 0)

    nodes = [as_nodes(part) for part in nest]
    dtype = functools.reduce(common_dtype, dtypes)
    return stack(nodes)


def kind_of(value: Any) -> Kind:
    """The kind of what `operand` returned."""
    if isinstance(value, Node):
        return float if value in active().weak else value.dtype
    return int if isinstance(value, int) else float


def as_node(value: Any, dtype: DType | None = None) -> Node:
    """`np.asarray(value, dtype)`."""
    if dtype is not None and isinstance(value, list | tuple) and not holds_tracer(value):
        value = np.array(specialize(value), dtype)
    value = operand(value)
    if isinstance(value, Node):
        return value if dtype is None else build.cast(value, dtype)
    if isinstance(value, HostScalar):
        return value.as_node(checked_dtype(dtype))
    if dtype is None:
        dtype = I64 if sz.varies(value) else checked_dtype(np.asarray(value).dtype)
    return ir.constant(value, dtype)


def coerced(value: Any, dtype: DType) -> Node:
    """`as_node`, for a dtype that promotion has chosen, and not the user."""
    if isinstance(value, Node) and dtype == F64 and value.dtype != F64:
        return ir.Pointwise("coerce", (value,), F64)
    return as_node(value, dtype)


def all_coerced(given: Sequence[Any], dtypes: Sequence[DType]) -> list[Node]:
    """The operands of one op, each `coerced` to its dtype."""
    converted = list(map(coerced, given, dtypes))
    note_promoted(given, converted)
    return converted


def with_axis(value: Any, axis: int | None) -> tuple[Node, int]:
    """An array and its axis, for a function that flattens the array if it is given none."""
    x = as_node(value)
    if axis is None or x.ndim == 0:
        x = build.flatten(x)
    return x, build.checked_axis(axis or 0, x.ndim)


def as_tracer(value: Any) -> Tracer:
    """`np.asarray(value)`, for a function that returns a view of it."""
    if isinstance(value, Tracer):
        return value
    if isinstance(value, np.ndarray) or is_foreign(value):
        return Tracer(Storage(as_node(value), read_only="a captured array"), layout=None)
    return fresh(as_node(value))


def as_shape(shape: Any) -> Shape:
    return active().recognised(map(sz.integer, shape if np.iterable(shape) else [shape]))


def integers(value: Any) -> Any:
    """`np.asarray(value).tolist()`, except that sizes stay free to vary."""
    if type(value) in (list, tuple) and any(map(sz.varies, trees.leaves(value))):
        return list(map(integers, value))
    return sz.integer(value) if sz.varies(value) else to_host(value).tolist()


def hollow(shape: Shape) -> np.ndarray:
    """An array that takes no memory, for asking NumPy about shapes."""
    return np.empty(shape, dtype=[])


def with_units(function: Callable[[np.ndarray], np.ndarray], shape: Shape) -> Shape:
    """The shape after a function of NumPy's that adds, drops or moves axes of size 1."""
    marks = tuple(1 if sz.same(n, 1) else k + 2 for k, n in enumerate(shape))
    return tuple(shape[mark - 2] if mark > 1 else 1 for mark in function(hollow(marks)).shape)


def example(kind: Kind) -> Any:
    return np.ones(1, kind) if isinstance(kind, np.dtype) else kind(1)


# The caches are typed because a dtype compares equal to `float` or `int`, which are weak.
@promotion
@functools.lru_cache(maxsize=None, typed=True)
def result_dtype(function: Callable[..., Any], *kinds: Kind, **kwargs: Any) -> DType:
    """The dtype that `function` gives for operands of these kinds."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return checked_dtype(function(*map(example, kinds), **kwargs).dtype)


@promotion
@functools.lru_cache(maxsize=None, typed=True)
def common_dtype(*kinds: Kind) -> DType:
    return checked_dtype(np.result_type(*map(example, kinds)))


def check_cast(source: DType, target: DType, casting: Any) -> None:
    if not np.can_cast(source, target, casting):
        raise TypeError(f"cannot cast from {source} to {target} by the rule {casting!r}")
