"""Noticing when state that tracing froze does not stay still, so that the user can be told.

A plan remembers what its function could reach, by value, and each call compares. It keeps none of
the user's objects alive.
"""

from __future__ import annotations

import functools
import inspect
import pickle
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from operator import is_
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from refuse.errors import RefuseError, warn
from refuse.frontends.numpy.reach import MISSING, Reach, is_array, is_plain
from refuse.runtime import arrays
from refuse.runtime.arguments import exact_key

# How much a call compares. It should take about as long as the kernels, or a few launches.
MOST_BYTES_ON_HOST, MOST_BYTES_ON_GPU = 16 << 20, 1 << 20
ITEM_BYTES = 256  # which take as long to compare as one item of a list

Test = Callable[[Any], bool]
_LOST = object()  # stands for a part whose holder has changed


class Snapshot:
    """The state behind some roots: a function, and those of its arguments that are objects."""

    def __init__(self, reach: Reach, most_bytes: int, ignored: Collection[str]) -> None:
        self.mentions, self.room = reach.mentions, most_bytes
        self.unwatched = list(reach.unexplored)
        self.generators: dict[int, str] = {}
        self.steps: list[tuple[str, int, Callable[[Any], Any], Test]] = []
        holders = {part.holder for part in reach.parts}
        places = {0: 0}  # of the parts that are kept, among the values of `read`
        for number, (name, value, holder, read) in enumerate(reach.parts[1:], 1):
            is_idle = type(value) is ModuleType and number not in holders
            if holder not in places or name in ignored or is_idle:
                continue
            if test := self._test(value):
                places[number] = len(places)
                self.steps.append((name, places[holder], read, test))
                self.generators |= {places[number]: name} if _is_generator(value) else {}
            else:
                self.unwatched.append(name)

    def read(self, roots: Sequence[Any]) -> tuple[list[Any], list[str]]:
        """Each part as it is now, and the names of those that have changed."""
        values: list[Any] = [roots]
        changed = []
        for name, holder, read, test in self.steps:
            value = values[holder]
            if value is not _LOST and not test(value := read(value)):
                changed.append(name)
                value = _LOST
            values.append(value)
        return values, changed

    def generator_states(self, values: Sequence[Any]) -> dict[str, Any]:
        """Of the generators among the `values` that `read` gave, and of the libraries' own."""
        found = {name: values[place] for place, name in self.generators.items()}
        if "random" in self.mentions.attributes or "numpy.random" in sys.modules:
            found["np.random"] = np.random.get_state(legacy=False)
        if torch := sys.modules.get("torch"):
            found["torch's generator"] = torch.default_generator
        found["random"] = random.getstate()
        return {name: _state(each) for name, each in found.items() if each is not _LOST}

    def _test(self, value: Any) -> Test | None:
        """A test of whether something is what `value` is now, parts aside. None if too dear."""
        kind = type(value)
        if is_plain(value):
            key = exact_key(value)
            return lambda now: now is value or (type(now) is kind and exact_key(now) == key)
        if kind is FunctionType:
            code = value.__code__
            return lambda now: type(now) is kind and now.__code__ is code
        if issubclass(kind, dict | list | tuple | deque | set | frozenset):
            return self._test_of_contents(value)
        if issubclass(kind, type | ModuleType | np.ufunc) or value is MISSING:
            return functools.partial(is_, value)
        if is_array(value):
            return self._test_of_array(value)
        if issubclass(kind, Iterator) and "next" in self.mentions.globals:
            return None
        label = _label(value)
        return lambda now: type(now) is kind and _label(now) == label

    def _test_of_contents(self, value: Any) -> Test | None:
        if not self._spend(len(value) * ITEM_BYTES):
            return None
        kind, then = type(value), _contents(value)
        hidden = [k for k, item in enumerate(then) if not is_plain(item)]  # parts of their own
        if issubclass(kind, dict):
            hidden = [k for k in hidden if k >= len(value)]
        elif issubclass(kind, set | frozenset):
            hidden = []

        def shown(items: list[Any]) -> list[Any]:
            for k in hidden:
                items[k] = None
            return items

        then = shown(then)

        def test(now: Any) -> bool:
            if type(now) is not kind or len(items := _contents(now)) != len(then):
                return False
            return all(map(is_, shown(items), then)) or exact_key((*items,)) == exact_key((*then,))

        return test

    def _test_of_array(self, array: Any) -> Test | None:
        kind, same = type(array), weakref.ref(array)
        if _is_read_only(array):
            return lambda now: now is same()
        try:
            library = arrays.NUMPY if issubclass(kind, np.ndarray) else arrays.library_of(array)
            if (version := library.version(array)) is not None and _is_on_gpu(array):
                return lambda now: now is same() and library.version(now) == version
            host = None if _is_on_gpu(array) else _on_host(array)
        except RefuseError:  # so the trace cannot have used its values
            return lambda now: type(now) is kind
        if host is None or host.dtype.hasobject or not self._spend(host.nbytes):
            return None
        layout, then = (host.shape, host.strides, host.dtype), _bytes(host).tobytes()

        def test(now: Any) -> bool:
            if type(now) is not kind or _is_on_gpu(now):
                return False
            x = _on_host(now)
            return (x.shape, x.strides, x.dtype) == layout and then.startswith(_bytes(x))  # no copy

        return test

    def _spend(self, nbytes: int) -> bool:
        affordable = nbytes <= self.room
        self.room -= nbytes if affordable else 0
        return affordable


def _label(value: Any) -> Any:
    """What tells two library functions of one type apart, or two members of an Enum."""
    if isinstance(value, Enum):
        return value.name
    return value.__name__ if inspect.isbuiltin(value) else None


def _contents(holder: Any) -> list[Any]:
    return [*holder, *holder.values()] if isinstance(holder, dict) else list(holder)


def _is_read_only(array: Any) -> bool:
    while isinstance(array, np.ndarray) and not array.flags.writeable:
        if not isinstance(array.base, np.ndarray):
            return True
        array = array.base
    return False


def _is_on_gpu(array: Any) -> bool:
    return not isinstance(array, np.ndarray) and arrays.facts_of(array).device != "cpu"


def _on_host(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    return arrays.on_host(arrays.facts_of(array), arrays.library_of(array).glance(array)[1])


def _bytes(array: Any) -> Any:
    return array.ravel("K").view(np.uint8).data


def _is_generator(value: Any) -> bool:
    kinds = (
        getattr(sys.modules.get(module), name, ())
        for module, names in _GENERATORS.items()
        for name in names
    )
    return issubclass(type(value), tuple(kinds))


_GENERATORS = {
    "numpy.random": ("Generator", "RandomState", "BitGenerator"),
    "random": ("Random",),
    "torch": ("Generator",),
}


def _state(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):
        return object()  # which is never the same twice
    if type(generator).__module__.startswith("torch"):
        return generator.get_state().numpy().tobytes()
    return pickle.dumps(generator)


class Watch:
    """Tells the user, once for each name, of state that one function's plans do not follow."""

    def __init__(self, function: Any, name: str) -> None:
        self.name = name
        self.package = str(getattr(function, "__module__", "")).partition(".")[0]
        self.reported: set[str] = set()
        self._latest: tuple[Any, Snapshot] | None = None  # which plans share while it holds

    def snapshot(self, names: Sequence[str], roots: Sequence[Any], on_gpu: bool) -> Snapshot:
        key, latest = (list(names), on_gpu, len(self.reported)), self._latest
        if latest and latest[0] == key and not latest[1].read(roots)[1]:
            return latest[1]
        most_bytes = MOST_BYTES_ON_GPU if on_gpu else MOST_BYTES_ON_HOST
        snapshot = Snapshot(Reach(names, roots, self.package), most_bytes, self.reported)
        self._latest = key, snapshot
        return snapshot

    @contextmanager
    def tracing(self, before: Snapshot, roots: Sequence[Any], has_floats: bool) -> Iterator[None]:
        """Tell of what the function does in this block, that its plan will not do again."""
        states = before.generator_states(before.read(roots)[0])
        yield
        values, changed = before.read(roots)
        now = before.generator_states(values)
        drawn = [name for name, state in states.items() if now.get(name) != state]
        self.tell(
            [*drawn, *(f"{name}()" for name in sorted(before.mentions.unrepeatable))],
            "{function} draws from {names} only when it is traced, so later calls repeat the draw",
            "draw outside the function, and pass the numbers as an argument",
        )
        self.tell(
            changed,
            "{function} changes {names} only when it is traced, and later calls will not",
            "return the new value, or write into an array that is an argument",
        )
        self.tell(
            before.unwatched,
            "{function} reads {names} only when it is traced, and a change would go unnoticed",
            "pass it as an argument; a NumPy array can also be made read-only",
        )
        kinds = before.mentions.exact_types - (set() if has_floats else {"float"})
        self.tell(
            sorted(kinds),
            "{function} compares a type with {names}, which the stand-in for an argument is not",
            "use isinstance",
        )

    def tell_of_changes(self, changed: Sequence[str]) -> None:
        self.tell(
            changed,
            "{function} does not see that {names} changed after it was traced",
            "pass what changes as an argument",
        )

    def tell(self, names: Sequence[str], message: str, hint: str) -> None:
        if new := [name for name in dict.fromkeys(names) if name not in self.reported]:
            listed = ", ".join(new[:4]) + (f" and {len(new) - 4:,} more" if len(new) > 4 else "")
            warn(message.format(function=self.name, names=listed), hint=hint)
            self.reported.update(new)
