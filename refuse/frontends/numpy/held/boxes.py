"""The user's objects as tables that can be read and set, without running any of their code."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from refuse.frontends.numpy.frozen.reach import MISSING, is_plain
from refuse.frontends.numpy.held.places import Places
from refuse.runtime import trees
from refuse.runtime.arguments import Extras


class Box(NamedTuple):
    holder: Any
    name: str
    spelling: str  # of the name of what lies at a key
    read: Callable[[], dict[Any, Any]]
    write: Callable[[Any, Any], None]  # for which MISSING deletes

    def name_of(self, key: Any) -> str:
        return self.spelling.format(self.name, key)

    def fill(self, contents: dict[Any, Any]) -> None:
        now = self.read()
        for key in changed(now, contents):
            self.write(key, contents.get(key, MISSING))


def changed(old: dict[Any, Any], new: dict[Any, Any]) -> list[Any]:
    return [key for key in old | new if old.get(key, MISSING) is not new.get(key, MISSING)]


def boxes_of(places: Places) -> list[Box]:
    """The user's own objects, the containers in them, and whatever else has a held array."""
    reach, parts = places.reach, places.reach.parts
    numbers = [number for held in places.held for number in held.parts]
    holding: dict[int, list[Any]] = {}
    for number in numbers:
        while issubclass(type(parts[parts[number].holder].value), tuple):
            number = parts[number].holder
        holding.setdefault(parts[number].holder, []).append(parts[number].value)
    found: dict[Any, Box] = {}
    for number, (name, value, *_) in enumerate(parts):
        kind = type(value)
        if not number or is_plain(value) or kind is Extras:
            continue
        is_users = reach.is_users((value if issubclass(kind, type) else kind).__module__)
        is_container = issubclass(kind, dict | list | deque) and number in places.behind
        if is_users or is_container or kind is SimpleNamespace or number in holding:
            for key, box in _boxes(value, name, {*map(id, holding.get(number, ()))}):
                found.setdefault(key, box)
    return list(found.values())


def _boxes(value: Any, name: str, held: set[int]) -> Iterator[tuple[Any, Box]]:
    """Each with a key that tells it from others. `held` has the ids of what lies directly in it."""
    kind = type(value)
    if kind is FunctionType or issubclass(kind, ModuleType):
        scope = value.__globals__ if kind is FunctionType else vars(value)
        for key in [key for key, x in scope.items() if id(x) in held]:
            read = partial(_variable, scope, key)
            yield (id(scope), key), Box(scope, "", "{1}", read, partial(_set_item, scope))
    if kind is FunctionType:
        for key, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            if id(_cell(cell)[None]) in held:
                read, write = partial(_cell, cell), partial(_set_cell, cell)
                yield id(cell), Box(cell, key, "{0}", read, write)
    elif issubclass(kind, type):
        for base in value.__mro__[:-1]:
            if base is value or held & {*map(id, vars(base).values())}:
                write = partial(_set_member, base)
                yield id(base), Box(base, base.__name__, "{}.{}", vars(base).copy, write)
    elif not issubclass(kind, ModuleType):
        if issubclass(kind, dict):
            yield id(value), _of_dict(value, name)
        elif issubclass(kind, list | deque):
            base = list if issubclass(kind, list) else deque
            read, write = partial(_sequence, base, value), partial(_set_in_sequence, base, value)
            yield id(value), Box(value, name, "{0}", read, write)
        read, write = partial(trees.attributes, value), partial(_set_attribute, value)
        yield (id(value),), Box(value, name, "{}.{}", read, write)
        for key, x in read().items():  # where a library's class may keep its attributes
            if issubclass(type(x), dict) and held & {*map(id, dict.values(x))}:
                yield id(x), _of_dict(x, f"{name}.{key}")


def _of_dict(value: Any, name: str) -> Box:
    return Box(value, name, "{}[{!r}]", lambda: dict(dict.items(value)), partial(_set_item, value))


def _variable(scope: dict[str, Any], key: str) -> dict[Any, Any]:
    return {key: scope.get(key, MISSING)}


def _set_item(holder: Any, key: Any, value: Any) -> None:
    base: Any = OrderedDict if isinstance(holder, OrderedDict) else dict
    if value is MISSING:
        base.__delitem__(holder, key)
    else:
        base.__setitem__(holder, key, value)


def _sequence(base: Any, holder: Any) -> dict[Any, Any]:
    return dict(enumerate(base.__iter__(holder)))


def _set_in_sequence(base: Any, holder: Any, key: int, value: Any) -> None:
    """Keys come in rising order, so those that go or are new are at the end."""
    if value is MISSING:
        base.pop(holder)
    elif key < base.__len__(holder):
        base.__setitem__(holder, key, value)
    else:
        base.append(holder, value)


def _set_attribute(holder: Any, key: str, value: Any) -> None:
    kind: Any = type(holder)
    if (slot := trees.slots(kind).get(key)) is None:
        _set_item(object.__getattribute__(holder, "__dict__"), key, value)
    elif value is MISSING:
        slot.__delete__(holder)
    else:
        slot.__set__(holder, value)


def _set_member(kind: type, key: str, value: Any) -> None:
    if value is MISSING:
        type.__delattr__(kind, key)
    else:
        type.__setattr__(kind, key, value)


def _cell(cell: Any) -> dict[Any, Any]:
    try:
        return {None: cell.cell_contents}
    except ValueError:
        return {None: MISSING}


def _set_cell(cell: Any, _: None, value: Any) -> None:
    cell.cell_contents = value
