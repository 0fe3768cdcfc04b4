"""refuse: a GPU kernel fuser in pure Python. Put `@refuse.jit` on NumPy code."""

from refuse import nn
from refuse.api import cache_info, jit
from refuse.errors import RefuseError, RefuseWarning
from refuse.explain import Plan
from refuse.jitting.backends import register_emitter
from refuse.runtime.arrays.device import DeviceArray
from refuse.runtime.arrays.spec import Spec
from refuse.runtime.device_array import to_device

__version__ = "0.1.0"
__all__ = [
    "DeviceArray",
    "Plan",
    "RefuseError",
    "RefuseWarning",
    "Spec",
    "cache_info",
    "jit",
    "nn",
    "register_emitter",
    "to_device",
]
