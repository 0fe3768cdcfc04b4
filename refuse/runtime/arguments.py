"""Sorting a call's arguments: what its plan depends on, and what is passed to the kernels."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from refuse.errors import ArgumentError
from refuse.runtime.arrays import NUMPY, addressable_copy, by_type, find_library, is_addressable

FLOATS = frozenset({float, np.float16, np.float32, np.float64})
"""Arguments of these types may change from call to call, under one plan."""


class Arguments:
    """A plan depends only on `key`, and on the floats whose values it has demanded."""

    __slots__ = ("addresses", "arrays", "floats", "key")

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.key: list[Any] = []
        self.arrays: list[Any] = []
        self.addresses: list[int] = []
        self.floats: list[float] = []
        try:
            self._add(args)
            if kwargs:
                self.key.append(tuple(kwargs))
                self._add(kwargs.values())
        except RecursionError:
            raise ArgumentError("an argument contains itself, or is nested too deeply") from None

    def _add(self, values: Iterable[Any]) -> None:
        key = self.key
        for value in values:
            kind = type(value)
            if kind in FLOATS:
                key.append(kind)
                self.floats.append(value)
            elif library := by_type(kind) or find_library(value):
                if library is NUMPY and not is_addressable(value):
                    value = addressable_copy(value)
                glance, address = library.glance(value)
                key += glance, address & 15
                self.arrays.append(value)
                self.addresses.append(address)
            elif isinstance(value, tuple | list):
                key += kind, len(value)
                self._add(value)
            elif isinstance(value, dict):
                key += kind, tuple(value), tuple(map(type, value))
                self._add(value.values())
            else:  # bytes, since 0.0 equals -0.0 and NaN does not equal itself
                key += kind, value.tobytes() if isinstance(value, np.generic) else value

    def bits(self, positions: Sequence[int]) -> tuple[bytes, ...]:
        return tuple(struct.pack("d", self.floats[k]) for k in positions)
