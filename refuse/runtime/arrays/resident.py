"""Our own array, in memory that an emitter owns."""

from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from refuse.dtypes import U8
from refuse.kernel.emitter import DeviceMemory
from refuse.runtime.arrays.base import Allocate, ArrayInfo, on_host
from refuse.runtime.arrays.device import DeviceArray, Ours, dense_copy as copy_with
from refuse.runtime.devices import memory_of


class ResidentArray(DeviceArray):
    """Its span starts `_lead` bytes into its allocation."""

    _start: int

    def __init__(self, info: ArrayInfo, span: range, memory: DeviceMemory, lead: int = 0) -> None:
        self._info, self._span, self._memory, self._lead = info, span, memory, lead
        self._start = start = memory.allocate(lead + len(span) * info.dtype.itemsize)
        self._address = start + lead - span.start * info.dtype.itemsize

    def __del__(self) -> None:
        if hasattr(self, "_start"):  # unless allocating failed
            self._memory.free(self._start)

    def numpy(self) -> NDArray[Any]:
        return np.asarray(RESIDENT.host_copy(self), order="C")

    def __reduce__(self) -> Any:
        return dense_copy, (self.numpy(), self._info.device)

    def __dlpack__(self, **options: Any) -> NoReturn:
        raise BufferError(f"no other library can use memory on {self._info.device}: call .numpy()")

    def __dlpack_device__(self) -> NoReturn:
        self.__dlpack__()

    @property
    def __cuda_array_interface__(self) -> NoReturn:
        raise AttributeError(f"this DeviceArray is on {self._info.device}")


def _memory(device: str) -> DeviceMemory:
    memory = memory_of(device)
    assert memory is not None, device
    return memory


def upload(info: ArrayInfo, address: int, device: str, misalignment: int) -> ResidentArray:
    """A copy of host memory, with the same strides. It starts `misalignment` bytes past 16."""
    span, size, memory = info.span, info.dtype.itemsize, _memory(device)
    lead = (misalignment + span.start * size) % 16
    array = ResidentArray(info._replace(device=device), span, memory, lead)
    if span:
        data = on_host(ArrayInfo((len(span) * size,), U8, (1,), "cpu"), address + span.start * size)
        memory.write(array._start, np.pad(data, (lead, 0)) if lead else data)
    return array


def dense_copy(host: NDArray[Any], device: str) -> DeviceArray:
    return copy_with(host, device, upload)


class Resident(Ours):
    def allocator(self, info: ArrayInfo) -> Allocate:
        span, memory = info.span, _memory(info.device)

        def allocate() -> tuple[Any, int]:
            array = ResidentArray(info, span, memory)
            return array, array._address

        return allocate

    def memory(self, array: ResidentArray) -> NDArray[Any]:
        if not array._span:
            return np.empty(0, array.dtype)
        nbytes = array._lead + len(array._span) * array.dtype.itemsize
        return array._memory.read(array._start, nbytes)[array._lead :].view(array.dtype)


RESIDENT = Resident()
