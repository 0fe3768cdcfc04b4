"""The array API: NumPy's own namespace, except that the arrays which it makes are traced."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from refuse.frontends.numpy.operands import as_tracer
from refuse.frontends.numpy.recording import ACTIVE
from refuse.frontends.numpy.scipy_special import UFUNCS
from refuse.frontends.numpy.tracer import Tracer, dispatch, implements

_FROM_NOTHING = """arange array asanyarray asarray ascontiguousarray empty eye from_dlpack full
identity linspace meshgrid ones tri zeros"""
_FROM_AN_ARRAY = "empty_like full_like ones_like tril triu zeros_like"


def _creating(function: Callable[..., Any], takes_array: bool) -> Callable[..., Any]:
    @functools.wraps(function)
    def create(*args: Any, **kwargs: Any) -> Any:
        if ACTIVE.get() is None:  # a library may keep the namespace for later
            return function(*args, **kwargs)
        if takes_array and args:
            args = (as_tracer(args[0]), *args[1:])
        kwargs.pop("like", None)
        return dispatch(function, args, kwargs)

    return create


def _about_dtype(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda kind, /: function(kind.dtype if isinstance(kind, Tracer) else kind)


class _Namespace(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and not name.startswith("__array_"):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        if name == "special" and UFUNCS in sys.modules:  # where SciPy's array API mode looks
            return sys.modules[UFUNCS]
        return getattr(np, name)

    def __dir__(self) -> list[str]:
        return [name for name in dir(np) if not name.startswith("_")]


_NAMESPACE = _Namespace("refuse.array_api", __doc__)
for _names in _FROM_NOTHING, _FROM_AN_ARRAY:
    for _name in _names.split():
        setattr(_NAMESPACE, _name, _creating(getattr(np, _name), _names is _FROM_AN_ARRAY))
vars(_NAMESPACE).update(finfo=_about_dtype(np.finfo), iinfo=_about_dtype(np.iinfo))


@implements(np.ndarray.__array_namespace__)
def array_namespace(a: Tracer, *, api_version: Any = None) -> ModuleType:
    np.empty(0).__array_namespace__(api_version=api_version)  # which checks the version
    return _NAMESPACE


@implements(np.ndarray.to_device)
def to_device(a: Tracer, device: Any, *, stream: Any = None) -> Tracer:
    np.empty(0).to_device(device, stream=stream)  # which takes only "cpu"
    return a
