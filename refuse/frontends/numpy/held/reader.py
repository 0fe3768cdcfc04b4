"""Reading held arrays at each call, and adding them to its arguments."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from itertools import count
from types import FunctionType, ModuleType
from typing import Any

from refuse.frontends.numpy.held.loan import Loan, Role
from refuse.runtime.arguments import Arguments
from refuse.runtime.arrays import library_of
from refuse.runtime.arrays.host import is_read_only


class Reader:
    """The ways from a function's roots to what a loan follows. It keeps none of that alive.

    It is a part of the key of each plan that was traced with such a loan.
    """

    def __init__(self, loan: Loan, given: Arguments) -> None:
        places, reach = loan.places, loan.places.reach
        ends = [number for held in loan.roles for number in held.parts]
        holders = places.leading_to(ends) - {*ends}
        for number, earlier in reach.aliases.items():  # an object that is reached twice
            is_code = issubclass(type(reach.parts[number].value), (type, FunctionType, ModuleType))
            if earlier in holders and not is_code:
                ends += number, earlier
        empty = [number for number in sorted(places.behind) if reach.parts[number].value is None]
        numbers = sorted(places.leading_to(ends + empty))
        position = dict(zip(numbers, count()))
        parts = [reach.parts[number] for number in numbers]

        def positions(role: Role) -> list[int]:
            return [position[held.parts[0]] for held in loan.of(role)]

        self._steps = [(position[part.holder], part.read) for part in parts[1:]]
        self._ends = [position[number] for number in ends]
        self._empty = [position[number] for number in empty]  # where an array may yet come
        self._passed, self._idle = positions("passed"), positions("idle")
        self._pins = [(k, weakref.ref(parts[k].value)) for k in positions("pinned")]
        self._arrays = sum(held.device is not None for held in loan.of("passed"))
        self._ties = self._ties_of([part.value for part in parts], given)
        reads = [(k, getattr(x, "func", None), getattr(x, "args", repr(x))) for k, x in self._steps]
        self._signature = reads, self._ends, self._empty, self._passed, self._idle, self._ties

    def reads_as(self, other: Reader) -> bool:
        pins = [[(k, id(same())) for k, same in x._pins] for x in (self, other)]
        return pins[0] == pins[1] and self._signature == other._signature

    def _ties_of(self, values: list[Any], given: Arguments) -> list[int]:
        """Which of the things that it reads are one object, or one of the arguments."""
        ids = [id(values[k]) for k in self._ends]
        last = dict(zip([*ids, *map(id, given.arrays), *map(id, given.floats)], count()))
        return [last[x] for x in ids]

    def add(self, given: Arguments, loan: Loan) -> None:
        """Add what the loan has found."""
        self._add(given, [x.value for x in loan.of("idle")], [x.value for x in loan.of("passed")])

    def _add(self, given: Arguments, idle: list[Any], passed: list[Any]) -> None:
        given.key.append(self)
        for array in idle:
            given.key.append(library_of(array).key_and_address(array)[0])
        given.add(passed)

    def extend(self, given: Arguments, roots: Sequence[Any]) -> bool:
        """Add what lies there now. If that is not what was traced, `given` is of no more use."""
        values: list[Any] = [roots]
        expected = len(given.arrays) + self._arrays, len(given.objects)
        try:
            for holder, read in self._steps:
                values.append(read(values[holder]))
            if self._ties_of(values, given) != self._ties:
                return False
            for k in self._empty:
                if values[k] is not None:
                    return False
            for k, same in self._pins:
                if values[k] is not same() or not is_read_only(values[k]):
                    return False
            self._add(given, [values[k] for k in self._idle], [values[k] for k in self._passed])
        except Exception:  # an attribute is gone, or is no array
            return False
        return (len(given.arrays), len(given.objects)) == expected
