"""What a function can reach beside its arguments: globals, closures, attributes and their items.

The function is not run to find out. A walk starts from it, follows only the user's own code, and
takes from each object only the attributes that some of that code names.
"""

from __future__ import annotations

import builtins
import dis
import functools
import inspect
import itertools
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, itemgetter
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

MISSING: Any = object()  # the value of a name that has none
MOST_PARTS = 2000

# Called with no arguments, these give something new each time.
_UNREPEATABLE = {
    *("default_rng", "RandomState", "Random", "SystemRandom", "SeedSequence", "PCG64"),
    *("time", "time_ns", "perf_counter", "monotonic", "now"),
}
_READS_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
_NOT_IMPLICIT = {"__init__", "__post_init__", "__new__", "__repr__", "__str__", "__setstate__"}
_PLAIN = (int, float, complex, str, bytes, type(None), np.generic, np.dtype, range, slice)

Read = Callable[[Any], Any]


class Part(NamedTuple):
    """`value` is `read` of the part numbered `holder`, and the user knows it by its `name`."""

    name: str
    value: Any
    holder: int
    read: Read


class Mentions(NamedTuple):
    """The names in a function's code."""

    globals: set[str]
    attributes: set[str]
    assigned: set[str]  # attributes
    unrepeatable: set[str]
    exact_types: set[str]  # those with which it compares the result of `type`


@functools.lru_cache(1024)
def mentions(code: CodeType) -> Mentions:
    found = Mentions(set(), set(), set(), set(), set())
    lines: dict[Any, set[str]] = defaultdict(set)
    steps = [x for x in dis.get_instructions(code) if x.opname not in ("PRECALL", "PUSH_NULL")]
    for step, following in itertools.pairwise(steps):
        name = step.argval if step.opcode in dis.hasname else step.opname
        lines[step.positions and step.positions.lineno].add(name)
        if step.opcode in dis.hasname:
            is_global = step.opname.endswith(("_GLOBAL", "_NAME"))
            (found.globals if is_global else found.attributes).add(name)
        if step.opname == "STORE_ATTR":
            found.assigned.add(name)
        if name in _UNREPEATABLE and (following.opname, following.arg) == ("CALL", 0):
            found.unrepeatable.add(name)
    for line in lines.values():
        if "type" in line and line & {"IS_OP", "COMPARE_OP", "CONTAINS_OP"}:
            found.exact_types.update(line & {"ndarray", "float"})
    for inner in filter(inspect.iscode, code.co_consts):
        _merge(found, mentions(inner))
    return found


def _merge(into: Mentions, more: Mentions) -> None:
    for names, others in zip(into, more, strict=True):
        names |= others


def is_plain(value: Any) -> bool:
    """Whether this is a number, a string or the like, which has no parts that could change."""
    return issubclass(type(value), _PLAIN)


def is_array(value: Any) -> bool:
    return hasattr(type(value), "__dlpack__")


class Reach:
    """The `parts` that can be reached from some roots, holders first. Part 0 is the roots' list."""

    def __init__(self, names: Sequence[str], roots: Sequence[Any], package: str) -> None:
        self.package = package  # which is the user's, wherever it is installed
        self.mentions = Mentions(set(), set(), set(), set(), set())
        known = -1
        while known < (known := sum(map(len, self.mentions))):  # new names lead to new code
            self.parts = [Part("", None, 0, lambda _: None)]
            self.parts += [Part(x, roots[k], 0, itemgetter(k)) for k, x in enumerate(names)]
            self.unexplored: list[str] = []
            self._walk()

    def _walk(self) -> None:
        seen: set[Any] = set()  # code is walked once, and data on each path that leads to it
        for number, (name, value, holder, _) in enumerate(self.parts):
            is_code = issubclass(type(value), FunctionType | type | ModuleType)
            if not number or is_plain(value) or id(value) in seen or self._holds(holder, value):
                continue
            seen.update([id(value)] if is_code else [])
            found = list(itertools.islice(self._parts_of(value, name, seen), MOST_PARTS))
            if len(self.parts) + len(found) > MOST_PARTS:
                self.unexplored.append(name)
                continue
            self.parts += [Part(label, read(value), number, read) for label, read in found]

    def _holds(self, number: int, value: Any) -> bool:
        """Whether a value is this part, or one of those that hold it."""
        while number and self.parts[number].value is not value:
            number = self.parts[number].holder
        return number > 0

    def _is_users(self, module: Any) -> bool:
        package = str(module).partition(".")[0]
        if package in ("refuse", "numpy"):
            return False
        is_installed = "-packages" in (getattr(sys.modules.get(package), "__file__", None) or "")
        return package == self.package or not (is_installed or package in sys.stdlib_module_names)

    def _parts_of(self, value: Any, name: str, seen: set[Any]) -> Iterator[tuple[str, Read]]:
        kind = type(value)
        if kind is FunctionType and self._is_users(value.__module__):
            yield from self._variables(value, seen)
        elif kind in (MethodType, BuiltinMethodType):
            yield from ((name, _attribute(part)) for part in ("__func__", "__self__"))
        elif issubclass(kind, functools.partial):
            yield from ((name, attrgetter(part)) for part in ("func", "args", "keywords"))
        elif issubclass(kind, property | functools.cached_property):
            yield name, attrgetter("fget" if kind is property else "func")
        elif issubclass(kind, ModuleType):
            own = self._named(vars(value)) if self._is_users(value.__name__) else ()
            yield from ((f"{name}.{key}", _attribute(key)) for key in own)
        elif issubclass(kind, type):
            yield from self._members(value, name)
        elif inspect.getattr_static(value, "__wrapped__", None):
            yield name, attrgetter("__wrapped__")
        elif value is not MISSING and not is_array(value):
            yield from _items(value, name)
            yield from self._attributes(value, name)

    def _variables(self, function: FunctionType, seen: set[Any]) -> Iterator[tuple[str, Read]]:
        code, scope = function.__code__, function.__globals__
        _merge(self.mentions, mentions(code))
        for name in sorted(mentions(code).globals):
            is_fixed = hasattr(builtins, name) and name not in scope
            if not is_fixed and (id(scope), name) not in seen:
                seen.add((id(scope), name))
                yield name, functools.partial(_global, name)
        for k, name in enumerate(code.co_freevars):
            yield name, functools.partial(_cell, k)
        for defaults in ("__defaults__", "__kwdefaults__"):
            if getattr(function, defaults):
                yield f"{function.__name__}.{defaults}", attrgetter(defaults)

    def _members(self, kind: type, name: str) -> Iterator[tuple[str, Read]]:
        if not self._is_users(kind.__module__):
            return
        implicit = {x for x, y in vars(kind).items() if x[:2] == "__" and type(y) is FunctionType}
        for key in sorted({*self._named(vars(kind)), *implicit - _NOT_IMPLICIT}):
            yield f"{kind.__name__}.{key}", functools.partial(_member, key)
        for k, base in enumerate(kind.__bases__):
            if self._is_users(base.__module__):
                yield name, functools.partial(_base, k)

    def _attributes(self, value: Any, name: str) -> Iterator[tuple[str, Read]]:
        kind = type(value)
        own = vars(value) if kind.__dictoffset__ else {}
        slots = [x for base in kind.__mro__ for x in vars(base).get("__slots__", ())]
        keys = {*self._named(own), *self._named(slots)}
        for key in self.mentions.attributes - keys:
            inherited = inspect.getattr_static(kind, key, MISSING)
            if inherited is MISSING:  # it may appear later, or come from `__getattr__`
                is_state = key in self.mentions.assigned or _attribute(key)(value) is not MISSING
            else:
                is_state = not hasattr(type(inherited), "__get__")
            keys |= {key} if is_state else set()
        yield from ((f"{name}.{key}", _attribute(key)) for key in sorted(keys))
        if self._is_users(kind.__module__):
            yield name, type

    def _named(self, keys: Any) -> list[str]:
        """Those of an object's attributes that the code might read."""
        attributes = self.mentions.attributes
        if _READS_ANY_ATTRIBUTE & (self.mentions.globals | attributes):
            return [key for key in keys if not key.startswith("__")]
        return [key for key in keys if key in attributes]


def _items(value: Any, name: str) -> Iterator[tuple[str, Read]]:
    """Plain items are left out: they are compared all at once, as their holder's contents."""
    if issubclass(type(value), dict | list | tuple | deque):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"{name}[{k!r}]", itemgetter(k)) for k, x in items if not is_plain(x))


def _attribute(name: str) -> Read:
    def read(value: Any) -> Any:
        try:
            return getattr(value, name)
        except Exception:  # a user's `__getattr__` may raise anything
            return MISSING

    return read


def _global(name: str, function: FunctionType) -> Any:
    return function.__globals__.get(name, MISSING)


def _cell(k: int, function: Any) -> Any:
    try:
        return function.__closure__[k].cell_contents
    except ValueError:
        return MISSING


def _member(name: str, kind: type) -> Any:
    return vars(kind).get(name, MISSING)


def _base(k: int, kind: type) -> type:
    return kind.__bases__[k]
