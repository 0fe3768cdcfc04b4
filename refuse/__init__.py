"""refuse: a GPU kernel fuser in pure Python. Put `@refuse.jit` on NumPy code.

Each name is imported when it is first used, so that the runtime can load without the compiler.
"""

import concurrent.futures.thread  # noqa: F401  # it cannot load once the main thread has ended
from importlib import import_module, util
from typing import TYPE_CHECKING, Any

from refuse.concurrency import COMPILER_LOCK

if TYPE_CHECKING:
    from refuse import nn
    from refuse.api import cache_info, jit
    from refuse.errors import RefuseError, RefuseWarning
    from refuse.explain import Plan
    from refuse.gradients import grad, stop_gradient, value_and_grad, vjp
    from refuse.jitting.backends import register_emitter
    from refuse.runtime.arrays import DeviceArray, Spec
    from refuse.runtime.device_array import to_device
    from refuse.runtime.exported import load
    from refuse.sizes.dims import Dim

__version__ = "0.1.0"
__all__ = ["DeviceArray", "Plan", "RefuseError", "RefuseWarning", "Spec", "cache_info", "jit", "nn"]
__all__ += ["Dim", "load", "register_emitter", "to_device"]
__all__ += ["grad", "stop_gradient", "value_and_grad", "vjp"]

_MODULES = {
    "api": ("cache_info", "jit"),
    "errors": ("RefuseError", "RefuseWarning"),
    "explain": ("Plan",),
    "gradients": ("grad", "stop_gradient", "value_and_grad", "vjp"),
    "jitting.backends": ("register_emitter",),
    "runtime.arrays": ("DeviceArray", "Spec"),
    "runtime.device_array": ("to_device",),
    "runtime.exported": ("load",),
    "sizes.dims": ("Dim",),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:  # a module, as in `refuse.errors`; `pytorch` would need PyTorch
        may_be_module = name.isidentifier() and name[0] != "_" and name != "pytorch"
        if may_be_module and util.find_spec(f"refuse.{name}"):
            return import_module(f"refuse.{name}")
        raise AttributeError(f"module 'refuse' has no attribute {name!r}")
    with COMPILER_LOCK:  # or a forked child could inherit half an import
        if name == "nn":
            return import_module("refuse.nn")
        module = next(module for module, names in _MODULES.items() if name in names)
        return globals().setdefault(name, getattr(import_module(f"refuse.{module}"), name))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
