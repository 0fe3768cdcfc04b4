"""What a function can reach beside its arguments: globals, closures, attributes and their items.

The function is not run to find out, nor is any `__getattr__`. A walk starts from it, follows only
the user's own code, and takes from each object the attributes that some of that code names.
"""

import builtins
import functools
import inspect
import itertools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from operator import attrgetter, itemgetter
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from refuse.frontends.numpy.frozen.mentions import EVERY, Mentions, mentions

MISSING: Any = object()  # the value of a name that has none
UNKNOWN: Any = object()  # that of a cached property which has not been computed
MOST_PARTS = 10_000

MAPPINGS = (dict, types.MappingProxyType)
CONTAINERS = (*MAPPINGS, list, tuple, deque, set, frozenset)
# Python's own objects that are nothing but these attributes, or those that the code names.
WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    property: ("fget",),
    functools.cached_property: ("func",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    SimpleNamespace: (),
}
_PLAIN = (int, float, complex, str, bytes, type(None), np.generic, np.dtype, range, slice, Enum)
_CONSTRUCTORS = {"__init__", "__post_init__", "__new__"}
_NOT_COMPUTING = {
    *("__repr__", "__str__", "__eq__", "__hash__"),
    *("__getstate__", "__setstate__", "__setattr__", "__delattr__", "__replace__"),
}

Read = Callable[[Any], Any]
Found = Iterator[tuple[str, Read]]


class Part(NamedTuple):
    """`value` is `read` of the part numbered `holder`, and the user knows it by its `name`."""

    name: str
    value: Any
    holder: int
    read: Read

    @property
    def is_attribute(self) -> bool:
        readers = stored, _own_attribute, _item_of_attribute, _member
        return getattr(self.read, "func", None) in readers

    @property
    def is_item(self) -> bool:
        return getattr(self.read, "func", None) is _item


def is_plain(value: Any) -> bool:
    """Whether this is a number, a string or the like, which has no parts that could change."""
    return issubclass(type(value), _PLAIN) and type(value) is not np.void


class Reach:
    """The `parts` that can be reached from some roots, holders first. Part 0 is the roots' list.

    The function's own `package` is the user's, wherever it is installed. Attributes that the code
    assigns and never reads are parts only `with_assigned`.
    """

    def __init__(
        self, names: Sequence[str], roots: Sequence[Any], package: str, with_assigned: bool
    ) -> None:
        self.names, self.roots = names, roots
        self.package, self.with_assigned = package, with_assigned
        self.mentions = Mentions(attributes={"__wrapped__"})
        self.unexplored: list[str] = []
        known = -1  # new names lead to new attributes, and so to new code
        while not self.unexplored and known < len(self.mentions):
            known = len(self.mentions)
            self.parts = [Part("", None, 0, lambda _: None)]
            self.parts += [Part(x, roots[k], 0, itemgetter(k)) for k, x in enumerate(names)]
            self.aliases: dict[int, int] = {}  # for a part that was reached before, its number then
            self._scopes: set[tuple[int, str]] = set()
            self._walk()

    def is_users(self, module: Any) -> bool:
        package = str(module).partition(".")[0]
        if package in ("refuse", "numpy") or package in sys.stdlib_module_names:
            return False
        return package == self.package or not _is_installed(package)

    def _walk(self) -> None:
        first: dict[tuple[int, bool], int] = {}
        for number, part in enumerate(self.parts):
            if not number or part.value is MISSING or is_plain(part.value):
                continue
            earlier = first.setdefault((id(part.value), part.read is type), number)
            if earlier != number and type(part.value) is not tuple:
                self.aliases[number] = earlier
                continue
            room = max(0, MOST_PARTS - len(self.parts))
            try:
                found = list(itertools.islice(self._parts_of(part), room + 1))
                new = [Part(name, read(part.value), number, read) for name, read in found]
            except Exception:  # it is a dead proxy, say, or another thread is changing it
                self.unexplored.append(part.name)
                continue
            if len(new) > room:
                self.unexplored.append(part.name)
            else:
                self.parts += new

    def _parts_of(self, part: Part) -> Found:
        name, value, kind = part.name, part.value, type(part.value)
        if issubclass(kind, type):
            yield from self._members(value, is_callable=part.read is not type)
            return
        if kind is FunctionType and self.is_users(value.__globals__.get("__name__")):
            yield from self._variables(value)
        elif kind is types.BuiltinMethodType:
            yield name, attrgetter("__self__")
        elif issubclass(kind, ModuleType) and not self.is_users(value.__name__):
            return
        for wrapper, keys in WRAPPERS.items():
            if issubclass(kind, wrapper):
                for key in keys:
                    is_self = key == "__self__" and part.holder == 0
                    yield ("self" if is_self else name), attrgetter(key)
        yield from _items(value, name)
        yield from self._attributes(value, name)

    def _variables(self, function: FunctionType) -> Found:
        code, scope = function.__code__, function.__globals__
        own = mentions(code)
        self.mentions.add(own)
        for name in sorted(own.globals):
            is_fixed = hasattr(builtins, name) and name not in scope
            if not is_fixed and (id(scope), name) not in self._scopes:
                self._scopes.add((id(scope), name))
                yield name, functools.partial(_global, name)
        for k, name in enumerate(code.co_freevars):
            yield name, functools.partial(_cell, k)
        for name in sorted(own.imports & sys.modules.keys()):
            yield name, functools.partial(_imported, name)
        for defaults in ("__defaults__", "__kwdefaults__"):
            if getattr(function, defaults):
                yield f"{function.__name__}.{defaults}", attrgetter(defaults)

    def _members(self, kind: type, is_callable: bool) -> Found:
        """The methods and constants of a class. Only code that names it can construct it."""
        bases = {k: base for k, base in enumerate(kind.__mro__) if self.is_users(base.__module__)}
        members = {key: member for base in bases.values() for key, member in vars(base).items()}
        special = {x for x in members if x[:2] == "__" and inspect.isroutine(members[x])}
        for base in self._libraries_bases(kind):  # whose call may lead to an override
            if "__call__" in vars(base):
                special |= members.keys() & _methods(base)
        special -= _NOT_COMPUTING
        if not is_callable:
            special -= _CONSTRUCTORS
        for key in sorted(special | self._named(members, kind.__name__)):
            for k, base in bases.items():
                if k == 0 or key in vars(base):
                    yield f"{base.__name__}.{key}", functools.partial(_member, k, key)

    def _attributes(self, value: Any, name: str) -> Found:
        kind, own = type(value), _own(value)
        is_users = self.is_users(kind.__module__)
        if not (is_users or own or issubclass(kind, SimpleNamespace)):
            return
        members = {k: x for base in kind.__mro__[-2::-1] for k, x in vars(base).items()}
        keys = self._named(own, name, is_users)
        if is_users or not callable(value):
            keys |= self.mentions.probed
        if is_users or issubclass(kind, SimpleNamespace):  # it may be given these later
            keys |= self._named(members, name)
            if self.with_assigned:
                keys |= self.mentions.assigned
        for key in sorted(keys):
            member = members.get(key)
            if inspect.ismemberdescriptor(member) or not hasattr(type(member), "__get__"):
                yield f"{name}.{key}", functools.partial(stored, key)
            elif key in own or type(member) is FunctionType:  # which an attribute would hide
                absent = UNKNOWN if isinstance(member, functools.cached_property) else MISSING
                yield f"{name}.{key}", functools.partial(_own_attribute, key, absent)
        yield from self._kept_by_a_library(value, name)
        if is_users:
            yield name, type

    def _kept_by_a_library(self, value: Any, name: str) -> Found:
        """A library's container, such as a PyTorch module, may keep its items in any attribute."""
        methods = {x for base in self._libraries_bases(type(value)) for x in _methods(base)}
        if issubclass(type(value), CONTAINERS) or not methods & {"__getattr__", "__getitem__"}:
            return
        # Unless the library's code is run on it, items are read as attributes, by their names.
        named = self.mentions.attributes - vars(type(value)).keys()
        is_whole = not self.is_users(type(value).__module__) or methods & {*named, "__getitem__"}
        for key, held in _own(value).items():
            if is_whole and issubclass(type(held), dict | list | np.ndarray):
                yield f"{name}.{key}", functools.partial(_own_attribute, key, MISSING)
            elif issubclass(type(held), dict):
                for item in sorted(self._named(held, name)):
                    yield f"{name}.{item}", functools.partial(_item_of_attribute, key, item)

    def _libraries_bases(self, kind: type) -> list[type]:
        return [base for base in kind.__mro__[:-1] if not self.is_users(base.__module__)]

    def _named(self, attributes: Mapping[Any, Any], name: str, is_users: bool = True) -> set[str]:
        """Those of an object's attributes that the code might read."""
        found, keys = self.mentions, attributes.keys()
        names = keys & found.attributes | keys & found.probed
        if self.with_assigned:
            names |= keys & found.assigned
        if found.opened & {EVERY, name.partition(".")[0].partition("[")[0]}:
            private = "__" if is_users else "_"
            names |= {key for key in keys if type(key) is str and not key.startswith(private)}
        return names


def _methods(kind: type) -> set[str]:
    return {name for name, member in vars(kind).items() if callable(member)}


@functools.cache
def _is_installed(package: str) -> bool:
    file = Path(str(stored("__file__", sys.modules.get(package))))
    return "-packages" in str(file) or any(file.parent.parent.glob(f"{package}-*.dist-info"))


def contents(holder: Any) -> list[Any]:
    """The items of one of the CONTAINERS, after its keys if it has some."""
    return [*holder, *holder.values()] if issubclass(type(holder), MAPPINGS) else list(holder)


def _items(value: Any, name: str) -> Found:
    """Plain items are left out: they are compared all at once, as their holder's contents."""
    if issubclass(type(value), (*MAPPINGS, set, frozenset)) and not all(map(is_plain, value)):
        yield name, tuple
    if issubclass(type(value), (*MAPPINGS, list, tuple, deque)):
        items = value.items() if issubclass(type(value), MAPPINGS) else enumerate(value)
        for key, item in items:
            if not is_plain(item):
                yield f"{name}[{key!r}]", functools.partial(_item, key)


def _item(key: Any, holder: Any) -> Any:
    return dict.get(holder, key, MISSING) if isinstance(holder, dict) else holder[key]


def _item_of_attribute(name: str, key: str, value: Any) -> Any:
    return _item(key, _own(value)[name])


def stored(name: str, value: Any) -> Any:
    """An attribute, without asking the object's `__getattr__`."""
    try:
        return object.__getattribute__(value, name)
    except AttributeError:
        return MISSING


def _own(value: Any) -> Mapping[Any, Any]:
    own = stored("__dict__", value)
    return {} if own is MISSING or own is value else own


def _own_attribute(name: str, absent: Any, value: Any) -> Any:
    return _own(value).get(name, absent)


def _global(name: str, function: FunctionType) -> Any:
    return function.__globals__.get(name, MISSING)


def _cell(k: int, function: Any) -> Any:
    try:
        return function.__closure__[k].cell_contents
    except ValueError:
        return MISSING


def _imported(name: str, function: FunctionType) -> Any:
    return sys.modules.get(name)


def _member(base: int, name: str, kind: type) -> Any:
    return vars(kind.__mro__[base]).get(name, MISSING)
