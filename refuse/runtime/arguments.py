"""Sorting a call's arguments: what its plan depends on, and what is passed to the kernels."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from enum import Enum
from functools import lru_cache
from inspect import ismemberdescriptor
from typing import Any

import numpy as np

from refuse.errors import ArgumentError
from refuse.runtime.arrays import NUMPY, addressable_copy, by_type, find_library, is_addressable

FLOATS = frozenset({float, np.float16, np.float32, np.float64})
"""Arguments of these types may change from call to call, under one plan."""
SIMPLE = frozenset({int, bool, str, bytes, type(None)})
"""Values of one of these types are the same if they are equal."""


def exact_key(value: Any, holders: tuple[int, ...] = ()) -> Any:
    """A key for a constant. Unlike `==`, it tells 2 from 2.0 and 0.0 from -0.0, at any depth."""
    kind: Any = type(value)
    if kind in SIMPLE or issubclass(kind, type | Enum | np.dtype):
        return kind, value
    if kind.__hash__ is None or id(value) in holders:
        return kind  # its holder's own `==` has compared it
    if issubclass(kind, float | complex | np.generic):
        number = np.asarray(value)
        return kind, number.dtype, number.tobytes()
    if kind.__eq__ is object.__eq__:
        return value
    holders = (*holders, id(value))
    if issubclass(kind, tuple | frozenset):
        return kind, *(exact_key(item, holders) for item in value)
    fields = [*getattr(value, "__dict__", {}).values()]
    fields += [getattr(value, name, None) for name in _slots(kind)]
    return kind, value, *(exact_key(field, holders) for field in fields)


@lru_cache(1024)
def _slots(kind: Any) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [name for name, member in members if ismemberdescriptor(member)]


class Arguments:
    """A plan depends only on `key`, and on the floats whose values it has demanded."""

    __slots__ = ("addresses", "arrays", "floats", "key", "objects")

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.key: list[Any] = []
        self.arrays: list[Any] = []
        self.addresses: list[int] = []
        self.floats: list[float] = []
        self.objects: list[Any] = []  # the constants that may hold state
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
                    key.append(value.dtype)  # which has the byte order
                    value = addressable_copy(value)
                glance, address = library.glance(value)
                key += glance, address & 15
                self.arrays.append(value)
                self.addresses.append(address)
            elif isinstance(value, tuple | list):
                key += kind, len(value)
                self._add(value)
            elif isinstance(value, dict):
                key += kind, tuple(map(exact_key, value))
                self._add(value.values())
            elif kind in SIMPLE:
                key += kind, value
            else:
                key.append(value if kind.__hash__ is None else exact_key(value))  # `get` will raise
                self.objects.append(value)

    def bits(self, positions: Sequence[int]) -> tuple[bytes, ...]:
        return tuple(struct.pack("d", self.floats[k]) for k in positions)
