"""The tracer for an array, and how NumPy's calls on it reach our implementations."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from refuse import errors
from refuse.dtypes import DType, is_float
from refuse.errors import DTypeError, RefuseError, ShapeError, UnsupportedError, user_line
from refuse.frontends.numpy.aliasing import Storage, Strides, ViewOp, in_c_order
from refuse.frontends.numpy.recording import active
from refuse.graph import build
from refuse.index import dense_strides
from refuse.ir import Node, Shape

Function = TypeVar("Function", bound=Callable[..., Any])

IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}

# Where NumPy checks arguments for us, its error becomes ours. Subclasses come first.
_OUR_ERRORS: dict[type[Exception], type[RefuseError]] = {
    np.exceptions.AxisError: errors.AxisError,
    OverflowError: errors.RangeError,
    IndexError: errors.BoundsError,
    ValueError: errors.ArgumentError,
    TypeError: errors.DTypeError,
}


class _UnsupportedAttributeError(UnsupportedError, AttributeError):
    """Also an AttributeError, so that `hasattr` answers."""


def implements(*functions: Any) -> Callable[[Function], Function]:
    """Registers what to run in place of NumPy's `functions`.

    It may return a bare node for a fresh result, which at rank 0 is a NumPy scalar. It can then
    ignore its `out` parameter, which `dispatch` fills.
    """

    def register(implementation: Function) -> Function:
        IMPLEMENTATIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def unsupported(what: str, hint: str = "") -> UnsupportedError:
    hint = hint or "do this outside the jitted function, and pass the result as an argument"
    return UnsupportedError(f"{what} is not supported inside jit", hint=hint, where=user_line())


def dispatch(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs our version of a NumPy function, at the user's line or within an `nn` function's."""
    with errors.located(errors.ORIGIN.get() or user_line()):
        return _run(function, args, kwargs)


def _run(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    implementation = IMPLEMENTATIONS.get(function)
    if implementation is None:
        active().wanted += args
        raise unsupported(_name(function))
    try:
        result = implementation(*args, **kwargs)
    except RefuseError:
        raise
    except tuple(_OUR_ERRORS) as error:
        try:
            inspect.signature(implementation).bind(*args, **kwargs)
        except TypeError as mismatch:
            raise unsupported(f"this call of {_name(function)} ({mismatch})") from None
        ours = next(ours for kind, ours in _OUR_ERRORS.items() if isinstance(error, kind))
        raise ours(str(error)) from error
    if not isinstance(result, Node):
        return result
    out = _out_argument(implementation, args, kwargs)
    if isinstance(out, tuple):  # as the methods of ufuncs pass it
        (out,) = out
    if out is None:
        return fresh(result, [*args, *kwargs.values()], is_scalar=not result.shape)
    return _fill(destination(out), result)


def dispatch_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: Any) -> Any:
    """An operand that overrides ufuncs gets its turn, and may call them again on its parts."""
    operands = (*inputs, *kwargs.get("out", ()), kwargs.get("where"))
    if any(_goes_first(type(x), "__array_ufunc__") for x in operands):
        return NotImplemented
    return dispatch(getattr(np.ufunc, method), (ufunc, *inputs), kwargs)


def _name(function: Any) -> str:
    return f"{getattr(function, '__module__', 'numpy')}.{function.__qualname__}"


def _out_argument(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    code = function.__code__
    positional = dict(zip(code.co_varnames[: code.co_argcount], args, strict=False))
    return kwargs.get("out", positional.get("out"))


def _fill(out: Tracer, result: Node) -> Tracer:
    if out.shape != result.shape:
        raise ShapeError(f"out has shape {out.shape}, and the result has shape {result.shape}")
    if out.dtype != result.dtype and not (is_float(out.dtype) and is_float(result.dtype)):
        raise unsupported(f"an out of {out.dtype} for a result of {result.dtype}", "use astype")
    out.write(build.cast(result, out.dtype))
    return out


def is_really(value: Any, kind: Any) -> bool:
    """`isinstance`, for our own use: it is not fooled by the class that a tracer claims."""
    return issubclass(type(value), kind)


def overrides(kind: type, hook: str) -> bool:
    """Whether another library's type has its own version of one of NumPy's hooks."""
    plain = getattr(np.ndarray, hook)
    return getattr(kind, hook, plain) is not plain and not kind.__module__.startswith("refuse.")


def _goes_first(kind: type, hook: str) -> bool:
    """One that we can read as an array gets no turn: it would ask for the tracer's values."""
    if hasattr(kind, "goes_before_tracers"):
        return True
    is_readable = hasattr(kind, "__dlpack__") or hasattr(kind, "__array__")
    return overrides(kind, hook) and (issubclass(kind, np.ndarray) or not is_readable)


def destination(out: Any) -> Tracer:
    """`out`, if it can be written to."""
    if is_really(out, np.ndarray):
        raise unsupported(
            "writing a traced value into a plain NumPy array",
            "make the array with like=, as in np.zeros(n, like=x), or pass it as an argument",
        )
    if not isinstance(out, Tracer) or out.is_scalar:
        raise DTypeError("only arrays can be written to, not scalars")
    return out


def fresh(node: Node, operands: Sequence[Any] | None = (), is_scalar: bool = False) -> Tracer:
    """A new array, laid out as NumPy would from `operands`. None leaves the layout open."""
    known = in_c_order(node.shape, None) or (operands is not None and _in_c_order(operands))
    strides = dense_strides(node.shape) if known else None
    return Tracer(Storage(node), strides, is_scalar=is_scalar)


def _in_c_order(value: Any) -> bool:
    if isinstance(value, Tracer):
        return in_c_order(value.shape, value.layout)
    if isinstance(value, np.ndarray):
        return in_c_order(value.shape, value.strides)
    if isinstance(value, list | tuple):
        return all(map(_in_c_order, value))
    return not hasattr(value, "__dlpack__")


def _method(function: Any) -> Callable[..., Any]:
    def method(self: Tracer, *args: Any, **kwargs: Any) -> Any:
        self.recording.check_active()
        return dispatch(function, (self, *args), kwargs)

    return method


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    def method(self: Tracer, other: Any) -> Any:
        return ufunc(self, other) if self.is_scalar else ufunc(self, other, out=self)

    return method


def _needs_values(what: str, hint: str) -> Callable[..., NoReturn]:
    def method(self: Tracer, *args: Any, **kwargs: Any) -> NoReturn:
        self.recording.check_active()
        self.recording.wanted.append(self)
        message = f"{what} needs the values of a traced array, which are not known yet"
        raise UnsupportedError(message, hint=hint, where=user_line())

    return method


class Tracer(NDArrayOperatorsMixin):
    """An array inside a jitted function. It has a shape and a dtype, and no values yet."""

    __slots__ = ("recording", "storage", "view_ops", "layout", "is_scalar", "_node", "_read_from")

    def __init__(self, storage: Storage, layout: Strides | None, is_scalar: bool = False) -> None:
        self.recording = active()
        self.storage = storage
        self.view_ops: tuple[ViewOp, ...] = ()
        self.layout = layout  # the strides that NumPy would have, in elements, if they are known
        self.is_scalar = is_scalar  # a NumPy scalar is immutable, unlike an array of rank 0
        self._node = self._read_from = storage.node

    @property
    def node(self) -> Node:
        """The array's present value."""
        self.recording.check_active()
        self.storage.check_fresh()
        if self._read_from is not self.storage.node:
            self._node = self._read_from = self.storage.node
            for op in self.view_ops:
                self._node = op.read(self._node)
        return self._node

    def write(self, new: Node) -> None:
        assert (new.shape, new.dtype) == (self.shape, self.dtype)
        self.recording.check_active()
        self.storage.write(self.view_ops, new)
        self._node, self._read_from = new, self.storage.node

    def through(self, op: ViewOp) -> Tracer:
        """A view that shares this array's memory."""
        node = op.read(self.node)
        if self.is_scalar:
            return fresh(node, is_scalar=not node.shape)
        layout = None if self.layout is None else op.strides(self.shape, self.layout)
        view = Tracer(self.storage, layout)
        view.view_ops, view._node = (*self.view_ops, op), node
        return view

    # NumPy's hooks

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        self.recording.check_active()
        return dispatch_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        self.recording.check_active()
        if any(_goes_first(kind, "__array_function__") for kind in types):
            return NotImplemented
        return dispatch(function, args, kwargs)

    # Attributes

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What NumPy would have here, so that `isinstance` takes the branch that it takes there."""
        return self.dtype.type if self.is_scalar else np.ndarray

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @shape.setter
    def shape(self, _: Any) -> None:
        raise UnsupportedError("a shape cannot be assigned inside jit", hint="use reshape")

    @property
    def dtype(self) -> DType:
        return self._node.dtype

    @property
    def ndim(self) -> int:
        return self._node.ndim

    @property
    def size(self) -> int:
        return self._node.size

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self._node.nbytes

    device = "cpu"  # as NumPy says, wherever the function runs
    T = property(_method(np.transpose))
    mT = property(_method(np.matrix_transpose))
    real = property(_method(np.real))
    imag = property(_method(np.imag))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        self.recording.wanted.append(self)
        if not callable(getattr(np.ndarray, name)):
            hint = "use x.reshape(-1)" if name == "flat" else "read it outside the jitted function"
            message = f"ndarray.{name} is not supported inside jit"
            raise _UnsupportedAttributeError(message, hint=hint, where=user_line())

        def missing(*args: Any, **kwargs: Any) -> NoReturn:
            raise unsupported(f"ndarray.{name}")

        return missing

    def __repr__(self) -> str:
        return f"Tracer({self.dtype}{list(self.shape)})"

    def __str__(self) -> str:
        self.recording.better_known.append(self.storage.node)
        return repr(self)

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("an array of rank 0 has no length", where=user_line())
        return self.shape[0]

    def __iter__(self) -> Iterator[Tracer]:
        return (self[i] for i in range(len(self)))

    # Methods. Those that NumPy has under the same name are added below.

    __getitem__ = _method(operator.getitem)
    __setitem__ = _method(operator.setitem)
    conj = conjugate = _method(np.real)

    def __copy__(self) -> Tracer:
        return fresh(self.node, [self], self.is_scalar)

    def __deepcopy__(self, memo: Any) -> Tracer:
        return self.__copy__()

    def __round__(self, ndigits: int | None = None) -> Any:
        if ndigits is None:  # which asks for a Python int
            return int(self)
        if not self.is_scalar:
            raise DTypeError("round() takes no arrays", hint="use np.round", where=user_line())
        return self.round(ndigits)

    def __pow__(self, exponent: Any) -> Any:
        # ndarray takes this short cut, and on bools it changes the result's dtype.
        if type(exponent) is int and exponent == 2 and not self.is_scalar:
            return np.square(self)
        return super().__pow__(exponent)

    __iadd__, __isub__, __imul__ = map(_in_place, (np.add, np.subtract, np.multiply))
    __itruediv__, __ifloordiv__ = map(_in_place, (np.divide, np.floor_divide))
    __imod__, __ipow__, __imatmul__ = map(_in_place, (np.remainder, np.power, np.matmul))
    __ilshift__, __irshift__ = map(_in_place, (np.left_shift, np.right_shift))
    __iand__, __ixor__, __ior__ = map(_in_place, (np.bitwise_and, np.bitwise_xor, np.bitwise_or))

    __array__ = _needs_values(
        "conversion to a plain NumPy array",
        "leave out np.asarray, change a dtype with x.astype, make new arrays with like=x, and "
        "wrap a plain array in np.asarray(table, like=x) before indexing it with a traced one",
    )
    __bool__ = _needs_values(
        "a truth value",
        "choose with np.where, combine with & and |, and store only in arrays made with like=x",
    )
    __contains__ = _needs_values("the operator `in`", "use (x == value).any()")
    __float__ = __int__ = __complex__ = __index__ = item = tolist = _needs_values(
        "conversion to a Python number",
        "keep it an array of rank 0, use NumPy's functions on it in place of Python's, and store "
        "it only in arrays that are made with like=x",
    )


_OF_NDARRAY = "__array_namespace__ astype copy fill flatten put reshape to_device transpose view"
_OF_NUMPY = """all any argmax argmin clip cumprod cumsum diagonal dot max mean min prod ravel repeat
round squeeze std sum swapaxes take trace var"""

for _owner, _names in (np.ndarray, _OF_NDARRAY), (np, _OF_NUMPY):
    for _each in _names.split():
        setattr(Tracer, _each, _method(getattr(_owner, _each)))
