"""A copy on a GPU of an array on the host, which is sent again only when the array has changed."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from refuse.dtypes import U8
from refuse.runtime.arrays.base import ArrayInfo, on_host
from refuse.runtime.arrays.device import DeviceArray
from refuse.runtime.arrays.host import is_read_only

_mirrors: dict[Any, Mirror] = {}


class Mirror:
    """All plans share it, and it goes when its array does."""

    def __init__(self, info: ArrayInfo, is_fixed: bool) -> None:
        size = info.dtype.itemsize
        self._bytes = ArrayInfo((len(info.span) * size,), U8, (1,), "cpu")
        self._first, self._is_fixed = info.span.start * size, is_fixed
        self._sent: tuple[int, bytearray | None, DeviceArray] | None = None

    @staticmethod
    def of(array: Any, info: ArrayInfo, device: str) -> Mirror:
        key = id(array), info, device
        if (found := _mirrors.get(key)) is None:
            found = Mirror(info, is_read_only(array))
            with suppress(TypeError):  # if we cannot see the array go, we keep nothing
                weakref.finalize(array, _mirrors.pop, key, None).atexit = False
                _mirrors[key] = found
        elif found._is_fixed and not is_read_only(array):
            found._is_fixed, found._sent = False, None
        return found

    def current(self, address: int) -> DeviceArray | None:
        """The copy, if the array still has its values."""
        if (sent := self._sent) is None or sent[0] != address:
            return None
        _, contents, copy = sent
        return copy if contents is None or contents == self._memory(address) else None

    def updated(self, address: int, send: Callable[[], DeviceArray]) -> DeviceArray:
        if (copy := self.current(address)) is None:
            contents = None if self._is_fixed else bytearray(self._memory(address))
            copy = send()
            self._sent = address, contents, copy
        return copy

    def _memory(self, address: int) -> memoryview:
        return on_host(self._bytes, address + self._first).data
