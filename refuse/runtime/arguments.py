"""Sorting a call's arguments: what its plan depends on, and what is passed to the kernels."""

import struct
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import Enum
from functools import lru_cache
from inspect import ismemberdescriptor
from types import SimpleNamespace
from typing import Any

import numpy as np

from refuse.errors import ArgumentError
from refuse.runtime import trees
from refuse.runtime.arrays import Library, Spec, by_type, find_library
from refuse.runtime.arrays.host import NUMPY, addressable_copy, is_addressable
from refuse.sizes.template import Geometry

FLOATS = frozenset({float, np.float16, np.float32, np.float64})
"""Arguments of these types may change from call to call, under one plan."""
SIMPLE = frozenset({int, bool, str, bytes, type(None)})
"""Values of one of these types are the same if they are equal."""
_PLAIN = SIMPLE | FLOATS
_SEQUENCES = (tuple, list)
_NUMBERS = (float, complex, np.generic)


def is_host_value(value: Any) -> bool:
    """Whether it is a float or a generator: the host makes a kernel's scalars from those."""
    kind = type(value)
    return kind in FLOATS or kind is getattr(sys.modules.get("numpy.random"), "Generator", None)


def exact_key(value: Any) -> Any:
    """A key for a constant. Unlike `==`, it tells 2 from 2.0 and 0.0 from -0.0, at any depth."""
    kind = type(value)
    if kind in SIMPLE:
        return kind, value
    if issubclass(kind, _NUMBERS):
        return kind, *_bits(value)
    # `==` says which parts count. What it overlooks is their types, and the sign of a zero.
    key, parts = [value], [value]
    seen: dict[int, int] = {}
    for part in parts:
        kind = type(part)
        key.append(kind)
        if kind in SIMPLE or kind.__hash__ is None or kind.__eq__ is object.__eq__:
            continue
        if issubclass(kind, _NUMBERS):
            if part == 0:
                key += _bits(part)
        elif id(part) in seen:
            key.append(seen[id(part)])
        else:
            seen[id(part)] = len(key)
            parts += _fields(part)
    return tuple(key)


def _bits(number: Any) -> tuple[Any, bytes]:
    array = np.asarray(number)
    return array.dtype, array.tobytes()


def _fields(value: Any) -> Iterable[Any]:
    kind: Any = type(value)
    if issubclass(kind, (tuple, frozenset)):
        return value
    if type(kind) is not type and isinstance(value, Enum):
        return ()
    own = getattr(value, "__dict__", {}).values()
    return (*own, *(getattr(value, name, None) for name in _members(kind)))


@lru_cache(1024)
def _members(kind: Any) -> list[str]:
    """The names of its slots, and of the fields of a built-in class such as `range`."""
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [name for name, member in members if ismemberdescriptor(member)]


def is_data(value: Any) -> bool:
    """Whether it is an array, a Spec or a generator."""
    if type(value) in _PLAIN:
        return False
    return isinstance(value, Spec) or is_host_value(value) or find_library(value) is not None


def is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def is_settings(record: Any, is_data: Callable[[Any], bool] = is_data) -> bool:
    """Whether a dataclass is one constant: it is hashable, and holds no data."""
    kind: Any = type(record)
    if kind.__hash__ is None:
        return False
    attributes = trees.attributes(record) if _members(kind) else getattr(record, "__dict__", {})
    fields = attributes.values()
    if _PLAIN.issuperset(map(type, fields)):
        return True
    try:
        return not _holds(fields, is_data) and is_hashable(record)
    except RecursionError:  # it contains itself, so it cannot nest
        return True


def _holds(values: Iterable[Any], is_data: Callable[[Any], bool]) -> bool:
    for value in values:
        if type(value) in _PLAIN:
            continue
        if isinstance(value, tuple | list | dict):
            found = _holds(value.values() if isinstance(value, dict) else value, is_data)
        elif trees.is_record(value):
            found = _holds(trees.attributes(value).values(), is_data)
        else:
            found = is_data(value)
        if found:
            return True
    return False


def is_whole(record: Any) -> bool:
    """Whether a dataclass that is an argument stays the object that it is."""
    return type(record).__hash__ is object.__hash__ or is_settings(record)


class Extras(SimpleNamespace):
    """A copy of those attributes of a tuple, list or dict that are not its items."""


class Arguments:
    """A plan depends only on `key`, and on the floats to whose values it is specialised.

    A dataclass nests, unless it `is_constant`. One that comes again adds only its number.
    """

    __slots__ = ("addresses", "arrays", "floats", "is_constant", "key", "objects", "places", "seen")

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        is_constant: Callable[[Any], bool] = is_whole,
    ) -> None:
        self.is_constant = is_constant
        self.key: list[Any] = []
        self.arrays: list[Any] = []
        self.addresses: list[int] = []
        self.places: list[tuple[int, Library]] = []  # where the key has each array's own
        self.floats: list[Any] = []  # and generators
        self.objects: list[Any] = []  # the constants that may hold state
        self.seen: dict[int, int] = {}  # the number of each dataclass that nests, by its id
        try:
            self.add(args)
            if kwargs:
                self.key.append(tuple(kwargs))
                self.add(kwargs.values())
        except RecursionError:
            raise ArgumentError("an argument contains itself, or is nested too deeply") from None

    def add(self, values: Iterable[Any]) -> None:
        key = self.key
        for value in values:
            kind = type(value)
            if kind in FLOATS:
                key.append(kind)
                self.floats.append(value)
            elif kind is tuple or kind is list:
                key += kind, len(value)
                self.add(value)
            elif library := by_type(kind) or (kind is not dict and find_library(value)):
                if library is NUMPY and not is_addressable(value):
                    key.append(value.dtype)  # which has the byte order
                    value = addressable_copy(value)
                own_key, address = library.key_and_address(value)
                self.places.append((len(key), library))
                key += own_key, address & 15
                self.arrays.append(value)
                self.addresses.append(address)
            elif isinstance(value, _SEQUENCES):
                key += kind, len(value)
                self.add(value)
                self._add_subclass(value, value)
            elif isinstance(value, dict):
                names = tuple(value)
                are_text = {str}.issuperset(map(type, names))
                key += kind, names if are_text else tuple(map(exact_key, names))
                self.add(value.values())
                if kind is not dict:
                    self._add_subclass(value, value.values())
            elif kind in SIMPLE:
                key += kind, value
            elif is_host_value(value):
                key.append(kind)
                self.floats.append(value)
            elif trees.is_record(value) and not self.is_constant(value):
                self._add_record(value)
            else:
                key.append(exact_key(value))
                self.objects.append(value)

    def _add_record(self, record: Any) -> None:
        if id(record) in self.seen:
            self.key += trees.Hollow, self.seen[id(record)]
            return
        fields = trees.fields_of(record)
        self.key += type(record), tuple(fields)
        self.objects.append(type(record))  # which has methods
        self.add(fields.values())
        self.seen[id(record)] = len(self.seen)

    def _add_subclass(self, holder: Any, items: Iterable[Any]) -> None:
        """It has methods, and may have attributes that are not its items."""
        self.objects.append(type(holder))
        if attributes := getattr(holder, "__dict__", None):
            passed = {id(x) for x in items if type(x) not in SIMPLE}
            own = {k: x for k, x in attributes.items() if type(k) is str and id(x) not in passed}
            self.key.append(SimpleNamespace)
            self.objects.append(Extras(**own))

    def geometry(self, more: Hashable = None) -> Geometry:
        """The key, with its shapes and strides set apart, and `more` in its family."""
        family, ranks = [*self.key, more], []
        numbers: list[int] = []
        for place, library in self.places:
            shape, strides, family[place] = library.split_key(family[place])
            ranks.append(len(shape))
            numbers += shape
            numbers += strides
        return Geometry((*family, *ranks), tuple(ranks), numbers)

    def reorder(self, arrays: Sequence[int], floats: Sequence[int]) -> None:
        self.arrays = [self.arrays[k] for k in arrays]
        self.addresses = [self.addresses[k] for k in arrays]
        self.places = [self.places[k] for k in arrays]
        self.floats = [self.floats[k] for k in floats]

    def bits(self, positions: Sequence[int]) -> tuple[bytes, ...]:
        """A key for some of the floats, which keeps the sign of a zero and of a NaN."""
        numbers = (self.floats[k] for k in positions)
        return tuple(struct.pack("d", x) for x in numbers if type(x) in FLOATS)
