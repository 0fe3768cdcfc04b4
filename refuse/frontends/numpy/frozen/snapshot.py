"""Remembering what a function can reach, well enough to tell later which parts have changed.

Arrays are remembered by a checksum, so a snapshot is small and keeps none of them alive.
"""

import functools
import io
import math
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from operator import is_
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from refuse.frontends.numpy.frozen.nondeterminism import is_generator
from refuse.frontends.numpy.frozen.reach import (
    CONTAINERS,
    MISSING,
    UNKNOWN,
    WRAPPERS,
    Reach,
    contents,
    is_plain,
)
from refuse.frontends.numpy.tracing import is_traced
from refuse.runtime import arrays
from refuse.runtime.arguments import exact_key
from refuse.runtime.arrays.base import on_host
from refuse.runtime.arrays.host import is_read_only

# Costs are in bytes of an array, each of which takes about a nanosecond.
MOST_COST, PART_COST, ITEM_COST = 64 << 20, 256, 64

Test = Callable[[Any], bool]


class _CannotWatchError(Exception):
    pass


class Snapshot:
    def __init__(self, reach: Reach, followed: Collection[int] = ()) -> None:
        """It leaves out the objects with the ids `followed`, which each call reads anew."""
        self.cost, self.unwatched = 0, list(reach.unexplored)
        # A part is tested by a function, or must be the same object as an earlier one.
        self._steps: list[tuple[str, int, Callable[[Any], Any], Test | int]] = []
        holders = {part.holder for part in reach.parts}
        places = {0: 0}  # of the parts that are kept, among the values that `changes` reads
        for number, (name, value, holder, read) in enumerate(reach.parts[1:], 1):
            is_idle = type(value) is ModuleType and number not in holders
            earlier = reach.aliases.get(number, 0)
            if holder not in places or earlier not in places or is_idle or id(value) in followed:
                continue
            try:
                test = places[earlier] or self._test(value, reach)
            except Exception:  # whatever keeps us from looking must not stop the call
                self.unwatched.append(name)
                continue
            places[number] = len(places)
            self._steps.append((name, places[holder], read, test))
        self.cost += PART_COST * len(self._steps)

    def changes(self, roots: Sequence[Any]) -> list[str]:
        """The names of the parts that are no longer what they were."""
        values: list[Any] = [roots]
        changed = []
        for name, holder, read, test in self._steps:
            value = values[holder]
            if value is not UNKNOWN:
                try:
                    value = read(value)
                    is_same = test(value) if callable(test) else _is_alias(value, values[test])
                except Exception:  # which it did not raise before
                    is_same = False
                if not is_same and value is not UNKNOWN:
                    changed.append(name)
                    value = UNKNOWN  # and so are its parts
            values.append(value)
        return changed

    def _test(self, value: Any, reach: Reach) -> Test:
        """A test of whether something is what `value` is now, its parts aside."""
        kind: Any = type(value)
        if issubclass(kind, type | ModuleType) or value is MISSING:
            return functools.partial(is_, value)
        if is_plain(value):
            return _test_of_value(value)
        if kind is FunctionType:
            code = value.__code__
            return lambda now: now.__code__ is code
        if issubclass(kind, CONTAINERS):
            return self._test_of_contents(value)
        if is_traced(value):  # it was kept by mistake, and using it raises
            return lambda now: type(now) is kind
        if issubclass(kind, np.ndarray) or hasattr(kind, "__dlpack__"):
            return self._test_of_array(value)
        is_open = reach.is_users(kind.__module__) or issubclass(kind, tuple(WRAPPERS))
        if is_open or is_generator(value):
            return lambda now: type(now) is kind
        if issubclass(kind, Iterator) and not issubclass(kind, io.IOBase):
            raise _CannotWatchError
        if hasattr(kind, "__array__") or _is_buffer(value):
            self._spend(8 * math.prod(np.shape(value)))
            return _test_of_bytes(value, np.asarray)
        if kind.__hash__ is not None and kind.__eq__ is not object.__eq__:
            return _test_of_value(value)
        address = id(value)
        return lambda now: id(now) == address and type(now) is kind

    def _test_of_contents(self, value: Any) -> Test:
        self._spend(ITEM_COST * len(value))
        kind, items = type(value), contents(value)
        hidden = [k for k, item in enumerate(items) if not is_plain(item)]  # parts of their own

        def shown(items: list[Any]) -> list[Any]:
            for k in hidden:
                items[k] = None
            return items

        then = shown(items)

        def test(now: Any) -> bool:
            if type(now) is not kind:
                return False
            items = contents(now)
            if len(items) != len(then):
                return False
            pairs = zip(shown(items), then, strict=True)
            return all(map(is_, items, then)) or all(exact_key(x) == exact_key(y) for x, y in pairs)

        return test

    def _test_of_array(self, array: Any) -> Test:
        if is_read_only(array):
            same = weakref.ref(array)
            return lambda now: now is same()
        if not _is_on_gpu(array):
            self._spend(_on_host(array).nbytes)
            return _test_of_bytes(array, _on_host)
        same, library = weakref.ref(array), arrays.library_of(array)
        if (version := library.version(array)) is None:
            raise _CannotWatchError
        return lambda now: now is same() and library.version(now) == version

    def _spend(self, cost: int) -> None:
        if self.cost + cost > MOST_COST:
            raise _CannotWatchError
        self.cost += cost


def _is_alias(value: Any, earlier: Any) -> bool:
    return value is earlier or earlier is UNKNOWN


def _test_of_value(value: Any) -> Test:
    kind, key = type(value), exact_key(value)
    return lambda now: now is value or (type(now) is kind and exact_key(now) == key)


def _test_of_bytes(value: Any, as_array: Callable[[Any], Any]) -> Test:
    def checksum(value: Any) -> Any:
        x = as_array(value)
        return x.shape, x.strides, x.dtype, zlib.crc32(x.ravel("K").view(np.uint8))

    kind, then = type(value), checksum(value)
    return lambda now: type(now) is kind and checksum(now) == then


def _is_buffer(value: Any) -> bool:
    try:
        with memoryview(value):
            return True
    except TypeError:
        return False


def _is_on_gpu(array: Any) -> bool:
    return not isinstance(array, np.ndarray) and arrays.info_of(array).device != "cpu"


def _on_host(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    if (info := arrays.info_of(array)).device != "cpu":
        raise _CannotWatchError
    return on_host(info, arrays.library_of(array).key_and_address(array)[1])
