"""Which of the things that a function reaches are arrays or generators behind an attribute."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np

from refuse.frontends.numpy.frozen import LENDING
from refuse.frontends.numpy.frozen.reach import CONTAINERS, MISSING, Reach, contents, stored
from refuse.frontends.numpy.tracing import is_traced
from refuse.runtime import arrays
from refuse.runtime.arguments import FLOATS, is_host_value
from refuse.runtime.arrays.host import is_addressable

_PLAIN_ARRAYS = (np.ndarray, np.memmap)


@dataclass(eq=False)
class Held:
    """An array or a generator, and each of the reach's `parts` at which it lies."""

    name: str
    value: Any
    device: str | None  # a generator has none
    parts: list[int] = field(default_factory=list)

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2].partition("[")[0]


class Places:
    def __init__(self, reach: Reach) -> None:
        self.reach, parts = reach, reach.parts
        self.behind = behind = _behind_attributes(reach)
        self.has_tracers = any(is_traced(parts[number].value) for number in behind)
        found: dict[int, Held] = {}
        for name, value, *_ in (parts[number] for number in sorted(behind)):
            if id(value) in found or type(value) in FLOATS:
                continue
            if (device := _device(value)) or is_host_value(value):
                found[id(value)] = Held(name, value, device)
        if "id" in reach.mentions.identity_checks:
            for known in _numbers(reach):
                found.pop(known, None)  # the function may know it by its id, which no tracer has
        for number, part in enumerate(parts):
            if id(part.value) in found:
                found[id(part.value)].parts.append(number)
        self.held = list(found.values())
        self.lock: Any = LENDING if found else nullcontext()  # for a trace

    def leading_to(self, numbers: Iterable[int]) -> set[int]:
        """These parts, their holders, and theirs."""
        found = {0}
        for number in numbers:
            while number not in found:
                found.add(number)
                number = self.reach.parts[number].holder
        return found

    def read(self, number: int) -> Any:
        """What lies at a part now."""
        _, value, holder, read = self.reach.parts[number]
        return read(self.read(holder)) if holder else value


def _behind_attributes(reach: Reach) -> set[int]:
    """The parts that are an object's attributes, or their items. A module's are only globals."""
    found: set[int] = set()
    count = -1
    while count < len(found):
        count = len(found)
        for number, part in enumerate(reach.parts):
            is_global = issubclass(type(reach.parts[part.holder].value), ModuleType)
            if (part.is_attribute and not is_global) or (part.is_item and part.holder in found):
                found |= {number, reach.aliases.get(number, number)}
    return found


def _numbers(reach: Reach) -> set[int]:
    """The integers that are parts, or their keys or items."""
    values = [part.value for part in reach.parts]
    for holder in [x for x in values if issubclass(type(x), CONTAINERS)]:
        values += contents(holder)
    return {x for x in values if type(x) is int}


def _device(value: Any) -> str | None:
    """Where an array lives, if a kernel can take it as it is."""
    kind = type(value)
    try:
        library = arrays.by_type(kind)
        if library is arrays.NUMPY and not (kind in _PLAIN_ARRAYS and is_addressable(value)):
            return None
        if library is None and stored("__cuda_array_interface__", value) is MISSING:
            return None
        return arrays.info_of(value).device
    except Exception:  # it has a dtype that we lack, say, so it stays a constant
        return None
