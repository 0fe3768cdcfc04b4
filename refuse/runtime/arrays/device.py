"""Our own array on a GPU, for programs that use no framework. It lives on the default stream."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refuse import driver
from refuse.dtypes import DType
from refuse.errors import DeviceError, DTypeError
from refuse.index import dense_strides
from refuse.runtime.arrays.base import Allocate, ArrayInfo, Library
from refuse.runtime.arrays.dlpack import CPU, CUDA, export
from refuse.runtime.arrays.host import NUMPY

DEFAULT_STREAM = 0

_for_a_graph = ContextVar("for_a_graph", default=False)


@contextmanager
def kept_for_a_graph() -> Iterator[None]:
    """Arrays made here are never freed: a CUDA graph points at them, and we cannot see it go."""
    token = _for_a_graph.set(True)
    try:
        yield
    finally:
        _for_a_graph.reset(token)


class DeviceArray:
    """An array on a GPU. Make one with `refuse.to_device`, and get it back with `numpy()`."""

    def __init__(self, info: ArrayInfo, span: range | None = None, misalignment: int = 0) -> None:
        if not isinstance(info, ArrayInfo):
            raise DTypeError("a DeviceArray is not built directly", hint="use refuse.to_device")
        self._info = info
        self._gpu = gpu = driver.device(int(info.device.removeprefix("cuda:")))
        self._span = span = info.span if span is None else span
        size = info.dtype.itemsize
        lead = (misalignment + span.start * size) % 16
        nbytes = lead + len(span) * size
        is_kept = _for_a_graph.get()
        start = gpu.allocate(nbytes, None if is_kept else DEFAULT_STREAM)
        self._address = start + lead - span.start * size
        self._lent: list[bool] = []  # a list, which the finaliser shares
        if not is_kept:
            weakref.finalize(self, _free, gpu, start, nbytes, self._lent).atexit = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self._info.shape

    @property
    def dtype(self) -> DType:
        return self._info.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numpy(self) -> NDArray[Any]:
        """A copy on the host. It waits for the work that makes the array."""
        return np.asarray(OURS.host_copy(self), order="C")

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self._info.device!r})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise DTypeError("a DeviceArray is on the GPU", hint="call .numpy() to copy it to the host")

    def __reduce__(self) -> Any:
        """Copies and pickles get memory of their own."""
        return dense_copy, (self.numpy(), self._info.device)

    def _lend(self) -> None:
        """Note that another library's stream may use the memory, so that freeing it must wait."""
        self._lent[:] = [True]

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self._gpu.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        wanted = self.__dlpack_device__() if dl_device is None else tuple(dl_device)
        if wanted == (CPU, 0) and copy is not False:
            host = self.numpy()
            return export(host, NUMPY.info(host), host.ctypes.data, max_version, True)
        if wanted != self.__dlpack_device__():
            raise BufferError(f"this DeviceArray is on {self._info.device}, and cannot move there")
        lent = self._copy() if copy else self
        lent._lend()
        if stream is not None and stream != -1:  # None is our own stream, and -1 asks for no order
            self._gpu.order(DEFAULT_STREAM, stream)
        return export(lent, lent._info, lent._address, max_version, bool(copy))

    def _copy(self) -> DeviceArray:
        copy, size = DeviceArray(self._info), self.dtype.itemsize
        if span := self._span:
            first = span.start * size
            self._gpu.copy(copy._address + first, self._address + first, len(span) * size)
        return copy

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._lend()
        strides = tuple(n * self.dtype.itemsize for n in self._info.strides)
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self._address if self._span else 0, False),
            "strides": None if self._info.is_dense else strides,
            "stream": 1,  # this interface's name for the default stream
        }


def _free(gpu: driver.Device, address: int, nbytes: int, lent: list[bool]) -> None:
    if lent:  # the borrower's stream may be gone by now, so we cannot just wait for that one
        gpu.retire("memory", address, nbytes)
        return
    with suppress(DeviceError):  # after a fault all calls fail, and the next one will say so
        gpu.free(address, nbytes)


def upload(info: ArrayInfo, address: int, device: str, misalignment: int) -> DeviceArray:
    """A copy of host memory, with the same strides. It starts `misalignment` bytes past 16."""
    array = DeviceArray(info._replace(device=device), misalignment=misalignment)
    first, nbytes = (n * info.dtype.itemsize for n in (array._span.start, len(array._span)))
    if nbytes:
        array._gpu.upload(array._address + first, address + first, nbytes, DEFAULT_STREAM)
    return array


def dense_copy(
    host: NDArray[Any], device: str, upload: Callable[..., DeviceArray] = upload
) -> DeviceArray:
    host = np.require(host, requirements=["C", "A"])
    info = ArrayInfo(host.shape, host.dtype, dense_strides(host.shape), "cpu")
    return upload(info, host.ctypes.data, device, misalignment=0)


class Ours(Library):
    def key_and_address(self, array: DeviceArray) -> tuple[Any, int]:
        return array._info, array._address

    def info(self, array: DeviceArray) -> ArrayInfo:
        return array._info

    def allocator(self, info: ArrayInfo) -> Allocate:
        span = info.span

        def allocate() -> tuple[Any, int]:
            array = DeviceArray(info, span)
            return array, array._address

        return allocate


OURS = Ours()
