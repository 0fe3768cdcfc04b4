"""The tracer for a tensor in an attribute, and for what is computed from such tensors alone.

It gives the user's code PyTorch's answers. To our own code it is a tracer like any other.
"""

import dis
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NoReturn

import numpy as np
import torch

from refuse import sizes as sz
from refuse.dtypes import DType
from refuse.errors import is_of_a_client, is_ours
from refuse.frontends.numpy.frozen.mentions import mentions
from refuse.frontends.numpy.held.blame import span
from refuse.frontends.numpy.scalars import HostScalar
from refuse.frontends.numpy.tracer import Tracer, is_really, unsupported
from refuse.runtime.arrays.pytorch import FROM_TORCH, TO_TORCH

_OPERATORS: dict[Any, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.power: operator.pow,
    np.matmul: operator.matmul,
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
    np.left_shift: operator.lshift,
    np.right_shift: operator.rshift,
}
_DEFINE_OPERATORS = ("numpy.lib.mixins", Tracer.__module__)
_PROMOTING = "clip cumprod cumsum dot prod sum trace"
_ALIKE = """__getitem__ all any argmax argmin conj diagonal flatten mean ravel reshape round squeeze
swapaxes take"""


class TensorTracer(Tracer):
    __slots__ = ()
    claimed: type = torch.Tensor
    grad_fn = None  # which a module asks of a parameter that is assigned to it

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Only a test of its type is told: native code would take it for a tensor's memory."""
        frame = sys._getframe(1)
        is_test = frame.f_code.co_name == "__instancecheck__"
        if _is_users(frame) and (is_test or frame.f_lasti in _type_tests(frame.f_code)):
            return self.claimed
        return self._node.dtype.type if self.is_scalar else np.ndarray

    @property
    def dtype(self) -> Any:
        frame, dtype = sys._getframe(1), self._node.dtype
        if not _is_users(frame):
            return dtype
        is_exact = "is" in mentions(frame.f_code).identity_checks
        return TO_TORCH[dtype] if is_exact else _EitherDType(dtype)

    @property
    def device(self) -> str:  # type: ignore[override]
        return self._refuse("device") if _is_users(sys._getframe(1)) else Tracer.device

    def __getattr__(self, name: str) -> Any:
        is_theirs = hasattr(torch.Tensor, name) and not hasattr(np.ndarray, name)
        if is_theirs and not name.startswith("_") and _is_users(sys._getframe(1)):
            self._refuse(name)  # with no AttributeError, to which `hasattr` would say no
        return super().__getattr__(name)

    def __iter__(self) -> Iterator[Tracer]:
        return map(as_tensor, super().__iter__())

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        result = super().__array_ufunc__(ufunc, method, *inputs, **kwargs)
        frame: Any = sys._getframe(1)
        is_operator = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "BINARY_OP"
        while frame.f_globals.get("__name__") in _DEFINE_OPERATORS:
            frame, is_operator = frame.f_back, True
        if "out" in kwargs or not _is_users(frame):
            return result
        return _result(result, inputs, _OPERATORS.get(ufunc) if is_operator else None)

    def _refuse(self, name: str) -> NoReturn:
        """The function is then traced again with the real tensor, if that can be a constant."""
        self.recording.wanted.append(self)
        hint = "call NumPy's functions on it, as in np.max(w, axis=0), or pass it as an argument"
        raise unsupported(f"PyTorch's .{name}, on a tensor that is traced,", hint)


class _ParameterTracer(TensorTracer):
    __slots__ = ()
    claimed = torch.nn.Parameter


class _EitherDType:
    """PyTorch's dtype, which NumPy can read too, and which equals that of an argument."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype

    def __eq__(self, other: object) -> bool:
        if isinstance(other, _EitherDType | np.dtype):
            return bool(self.dtype == other)
        return other is TO_TORCH[self.dtype]

    def __hash__(self) -> int:
        return hash(TO_TORCH[self.dtype])

    def __repr__(self) -> str:
        return repr(TO_TORCH[self.dtype])

    def __getattr__(self, name: str) -> Any:
        return getattr(TO_TORCH[object.__getattribute__(self, "dtype")], name)


def as_tensor(tracer: Tracer, kind: type = torch.Tensor, is_shared: bool = False) -> Tracer:
    """The tracer as a tensor of this class. One that `is_shared` stays, and gets a twin."""
    own = _ParameterTracer if issubclass(kind, torch.nn.Parameter) else TensorTracer
    if is_shared:
        return own(tracer.storage, tracer.layout)
    vars(object)["__class__"].__set__(tracer, own)
    return tracer


def _is_users(frame: FrameType) -> bool:
    return frame.f_code.co_filename == "<string>" or not (is_ours(frame) or is_of_a_client(frame))


@lru_cache(1024)
def _type_tests(code: CodeType) -> set[int]:
    """The offsets at which it calls `isinstance`, matches a class, or reads `__class__`."""
    steps = list(dis.get_instructions(code))
    starts = {span(x)[0] for x in steps if x.argval == "isinstance" and any(span(x)[1][1:])}
    calls = [x for x in steps if "CALL" in x.opname and span(x)[0] in starts]
    others = [x for x in steps if x.opname == "MATCH_CLASS" or x.argval == "__class__"]
    return {x.offset for x in (*calls, *others)}


def _result(result: Any, operands: Sequence[Any], theirs: Callable[..., Any] | None = None) -> Any:
    """A tensor, unless an argument is among the operands. It has the dtype that `theirs` gives."""
    if type(result) is not Tracer or any(type(x) is Tracer for x in operands):
        return result
    try:
        dtype = FROM_TORCH[theirs(*map(_example, operands)).dtype] if theirs else result.dtype
    except (TypeError, RuntimeError, IndexError, KeyError):  # it has only NumPy's meaning
        return result
    return as_tensor(result if dtype == result.dtype else result.astype(dtype))


def _example(value: Any) -> Any:
    if isinstance(value, Tracer):
        return torch.ones((1,) * value.ndim, dtype=TO_TORCH[value.dtype], device="cpu")
    if isinstance(value, torch.Tensor):
        return torch.ones((1,) * value.ndim, dtype=value.dtype, device="cpu")
    if is_really(value, np.ndarray):
        return np.ones((1,) * value.ndim, value.dtype)
    if isinstance(value, HostScalar):
        return value.example
    return 1 if sz.varies(value) else value


def _same_in_numpy(name: str, w: TensorTracer, args: Any, kwargs: dict[str, Any]) -> Any:
    """What PyTorch means by a call of a method that NumPy defines otherwise."""
    is_axes = all(type(x) in (int, tuple) for x in args)
    if name in ("max", "min") and not (args or kwargs):
        return getattr(np, name)(w)
    if name == "transpose" and len(args) == 2 and not kwargs:
        return np.swapaxes(w, *args)
    if name in ("std", "var") and is_axes and len(args) < 2 and {*kwargs} <= {"axis", "keepdims"}:
        return getattr(np, name)(w, *args, **kwargs, ddof=1)
    return w._refuse(name)


def _method(name: str, is_alike: bool, is_promoting: bool) -> Callable[..., Any]:
    def method(self: TensorTracer, *args: Any, **kwargs: Any) -> Any:
        if not _is_users(sys._getframe(1)):
            return getattr(Tracer, name)(self, *args, **kwargs)
        if not is_alike:
            return _result(_same_in_numpy(name, self, args, kwargs), [])

        def theirs(tensor: Any, *rest: Any) -> Any:
            named = dict(zip(kwargs, rest[len(args) :], strict=True))
            return getattr(tensor, name)(*rest[: len(args)], **named)

        result = getattr(Tracer, name)(self, *args, **kwargs)
        indices = args[0] if name == "__getitem__" and type(args[0]) is tuple else args
        return _result(result, [self, *indices, *kwargs.values()], theirs if is_promoting else None)

    return method


def _view(name: str) -> property:
    return property(lambda self: _result(getattr(Tracer, name).fget(self), []))


for _each in _PROMOTING.split():
    setattr(TensorTracer, _each, _method(_each, is_alike=True, is_promoting=True))
for _each in _ALIKE.split():
    setattr(TensorTracer, _each, _method(_each, is_alike=True, is_promoting=False))
for _each in ("max", "min", "repeat", "std", "transpose", "var", "view"):
    setattr(TensorTracer, _each, _method(_each, is_alike=False, is_promoting=False))
for _each in ("T", "mT", "real"):
    setattr(TensorTracer, _each, _view(_each))
