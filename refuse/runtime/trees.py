"""Arguments and results nested in tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from inspect import isbuiltin, ismemberdescriptor
from operator import itemgetter
from typing import Any

IsLeaf = Callable[[Any], bool] | None
"""Asked of each dataclass, to leave some of them whole."""
Seen = dict[int, Any] | None
"""What each dataclass has become, by its id. With it, one that is met again is not visited."""


@dataclass(frozen=True)
class Hollow:
    """A dataclass in a `Structure`, where none of its own code can meet a placeholder."""

    kind: type
    fields: dict[str, Any]


def map_leaves(
    function: Callable[[Any, str], Any],
    tree: Any,
    path: str = "",
    is_leaf: IsLeaf = None,
    seen: Seen = None,
) -> Any:
    """The same nest with `function(leaf, path)` in place of each leaf, visited in order."""
    return _map(function, tree, path, is_leaf, _instance, seen)


def _map(function: Any, tree: Any, path: str, is_leaf: IsLeaf, make: Any, seen: Seen = None) -> Any:
    rest = is_leaf, make, seen
    if isinstance(tree, dict):
        items = {k: _map(function, x, f"{path}[{k!r}]", *rest) for k, x in tree.items()}
        return items if type(tree) is dict else _refilled(tree, items)
    if isinstance(tree, tuple | list):
        mapped = [_map(function, x, f"{path}[{k}]", *rest) for k, x in enumerate(tree)]
        return tree._make(mapped) if hasattr(tree, "_make") else type(tree)(mapped)
    if type(tree) is Hollow:
        kind, fields = tree.kind, tree.fields
    elif is_record(tree) and not (is_leaf and is_leaf(tree)):
        kind, fields = type(tree), fields_of(tree)
    else:
        return function(tree, path)
    if seen and id(tree) in seen:
        return seen[id(tree)]
    made = make(kind, {k: _map(function, x, f"{path}.{k}", *rest) for k, x in fields.items()})
    return made if seen is None else seen.setdefault(id(tree), made)


def _refilled(original: Any, items: dict[Any, Any]) -> Any:
    try:
        result = copy.copy(original)
        for key, item in items.items():  # `update` has other meanings, as in a Counter
            result[key] = item
    except (TypeError, RuntimeError):  # it is immutable
        return type(original)(items)
    if getattr(original, "__dict__", None) is original:  # its items are its attributes
        result.__dict__ = result
    return result


def is_record(value: Any) -> bool:
    """Whether it is a dataclass that nests."""
    kind: Any = type(value)
    return _declared(kind) is not None


@lru_cache(1024)
def _declared(kind: Any) -> tuple[str, ...] | None:
    """The fields, unless the class is one of ours, an array, or has parts that we cannot see."""
    if not hasattr(kind, "__dataclass_fields__") or kind.__module__.startswith("refuse."):
        return None
    is_native = any(isbuiltin(vars(base).get("__new__")) for base in kind.__mro__[:-1])
    hooks = "__dlpack__", "__cuda_array_interface__", "_value2member_map_"  # the last is an Enum's
    if is_native or any(hasattr(kind, hook) for hook in hooks):
        return None
    return tuple(field.name for field in dataclasses.fields(kind))


@lru_cache(1024)
def slots(kind: Any) -> dict[str, Any]:
    """The descriptors of a class's slots."""
    bases = [base for base in reversed(kind.__mro__) if "__slots__" in vars(base)]
    members = (item for base in bases for item in vars(base).items())
    return {name: member for name, member in members if ismemberdescriptor(member)}


def attributes(value: Any) -> dict[str, Any]:
    """What an object stores, in its dict or its slots. None of its own code is run."""
    kind: Any = type(value)
    found = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    for name, slot in slots(kind).items():
        try:
            found[name] = slot.__get__(value)
        except AttributeError:
            continue
    return found


def fields_of(record: Any) -> dict[str, Any]:
    """Its fields in their order, and then any other attributes that it has been given."""
    kind: Any = type(record)
    found, declared = attributes(record), _declared(kind) or ()
    if tuple(found) == declared:
        return found
    return {name: found[name] for name in declared if name in found} | found


def _instance(kind: Any, fields: dict[str, Any]) -> Any:
    """Made without `__init__`, `__post_init__` or `__setattr__`."""
    record, descriptors = object.__new__(kind), slots(kind)
    for name, value in fields.items():
        if name in descriptors:
            descriptors[name].__set__(record, value)
        else:
            object.__getattribute__(record, "__dict__")[name] = value
    return record


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    found: list[Any] = []
    _map(lambda leaf, _: found.append(leaf), tree, "", is_leaf, Hollow)
    return found


def named_leaves(
    tree: Any, path: str = "", is_leaf: IsLeaf = None, seen: Seen = None
) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    _map(lambda leaf, path: found.append((path, leaf)), tree, path, is_leaf, Hollow, seen)
    return found


def outline(tree: Any, is_leaf: IsLeaf = None, path: str = "") -> list[tuple[str, int]]:
    """Which object lies at each path, cached properties aside. It tells if a nest has changed."""
    found = []
    for name, x in named_leaves(tree, path, lambda _: True):
        if not is_record(x) or (is_leaf and is_leaf(x)):
            found.append((name, id(x)))
            continue
        for key, item in fields_of(x).items():
            if not isinstance(getattr(type(x), key, None), cached_property):
                found += outline(item, is_leaf, f"{name}.{key}")
    return found


@dataclass(frozen=True)
class Structure:
    """A nest without its leaves."""

    skeleton: Any

    @classmethod
    def of(cls, tree: Any, is_leaf: IsLeaf = None) -> "Structure":
        return cls(_map(lambda leaf, _: None, tree, "", is_leaf, Hollow))

    def rebuilder(self) -> Callable[[list[Any]], Any]:
        """The quickest function that puts new leaves in."""
        skeleton = self.skeleton
        if skeleton is None:
            return itemgetter(0)
        is_flat = type(skeleton) in (tuple, list) and all(item is None for item in skeleton)
        return type(skeleton) if is_flat else self._rebuild

    def _rebuild(self, new: list[Any]) -> Any:
        remaining = iter(new)
        return map_leaves(lambda leaf, _: next(remaining), self.skeleton)
