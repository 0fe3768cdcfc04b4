"""`to_device`. Pickled DeviceArrays name it by this module."""

from typing import Any

import numpy as np

from refuse.errors import ArgumentError
from refuse.runtime import arrays, devices
from refuse.runtime.arrays import resident
from refuse.runtime.arrays.base import checked
from refuse.runtime.arrays.device import DeviceArray, dense_copy


def to_device(array: Any, device: str = "cuda") -> DeviceArray:
    """Copy an array to a GPU: "cuda" is NVIDIA's first, "cuda:N" another, and "webgpu" any kind."""
    devices.check_name(str(device))
    device = "cuda:0" if str(device) == "cuda" else str(device)
    memory = devices.memory_of(device)
    if memory is None and not device.startswith("cuda"):
        hint = "NumPy arrays run on the CPU as they are"
        raise ArgumentError(f"to_device needs a GPU, not {device!r}", hint=hint)
    if isinstance(array, DeviceArray) and array._info.device == device:
        return array
    if arrays.is_array(array) and not isinstance(array, np.ndarray):
        array = arrays.to_numpy(array)
    host = np.asarray(array)
    dtype = host.dtype if host.dtype.isnative else host.dtype.newbyteorder()
    host = np.asarray(host, checked(dtype))
    if memory is not None:
        copy = resident.dense_copy(host, device)
        memory.submit()
        return copy
    if gpu := devices.gpu_of(device):
        gpu.tidy()
    return dense_copy(host, device)
