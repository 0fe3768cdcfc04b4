"""refuse: a GPU kernel fuser in pure Python. Put `@refuse.jit` on NumPy code.

Each name is imported when it is first used, so that the runtime can load without the compiler.
"""

from importlib import import_module, util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from refuse import nn
    from refuse.api import cache_info, jit
    from refuse.errors import RefuseError, RefuseWarning
    from refuse.explain import Plan
    from refuse.jitting.backends import register_emitter
    from refuse.runtime.arrays.device import DeviceArray
    from refuse.runtime.arrays.spec import Spec
    from refuse.runtime.device_array import to_device

__version__ = "0.1.0"
__all__ = ["DeviceArray", "Plan", "RefuseError", "RefuseWarning", "Spec", "cache_info", "jit", "nn"]
__all__ += ["register_emitter", "to_device"]

_HOMES = {
    "DeviceArray": "runtime.arrays.device",
    "Plan": "explain",
    "RefuseError": "errors",
    "RefuseWarning": "errors",
    "Spec": "runtime.arrays.spec",
    "cache_info": "api",
    "jit": "api",
    "register_emitter": "jitting.backends",
    "to_device": "runtime.device_array",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        globals()[name] = getattr(import_module(f"refuse.{_HOMES[name]}"), name)
        return globals()[name]
    is_optional = name == "pytorch"  # it needs PyTorch, so it is imported by name or not at all
    if (
        name.isidentifier()
        and name[0] != "_"
        and not is_optional
        and util.find_spec(f"refuse.{name}")
    ):
        return import_module(f"refuse.{name}")
    raise AttributeError(f"module 'refuse' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
