"""Sizes as straight-line integer arithmetic, which is all that a call needs of them.

A call has a list of *values*: first the Dims, and then the result of each step in turn.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from refuse.sizes import polynomial as poly
from refuse.sizes.algebra import OPERATIONS, Algebra
from refuse.sizes.dims import Dim
from refuse.sizes.size import Size

Step = int | tuple[str, int, int]  # a constant, or an operation on two earlier values
Values = list[int]


@dataclass(frozen=True, slots=True)
class Ref:
    """Stands for one of a call's values."""

    slot: int


def at(numbers: Sequence[Any], values: Values) -> tuple[Any, ...]:
    """The numbers, with its value in place of each Ref."""
    return tuple([values[x.slot] if type(x) is Ref else x for x in numbers])


def has_refs(*numbers: Any) -> bool:
    return Ref in map(type, numbers)


class Formulas:
    """Some steps, of which the first gives value number `first`."""

    def __init__(self, first: int, steps: Sequence[Step]) -> None:
        self.steps = steps
        self._start = [step if isinstance(step, int) else 0 for step in steps]
        self._operations = [
            (slot, OPERATIONS[step[0]], step[1], step[2])
            for slot, step in enumerate(steps, first)
            if not isinstance(step, int)
        ]

    def extend(self, values: Values) -> None:
        values += self._start
        for slot, operation, a, b in self._operations:
            values[slot] = operation(values[a], values[b])


class Writer:
    """Turns sizes into steps, and takes no step twice."""

    def __init__(self, dims: int) -> None:
        self._dims, self._taken = dims, 0
        self._slots: dict[Step, int] = {}

    def take(self) -> Formulas:
        """The steps that are new since the last call."""
        start, self._taken = self._taken, len(self._slots)
        return Formulas(self._dims + start, list(self._slots)[start:])

    def ref(self, size: Any) -> Any:
        """Anything but a size stays as it is."""
        if type(size) is not Size:
            return size
        assert not size.region.is_closed, f"{size.text} belongs to an earlier plan"
        return Ref(self.slot(size))

    def slot(self, size: Any) -> int:
        if type(size) is not Size:
            return self._step(size)
        divisor, products = poly.denominator(size.terms), []
        for monomial in sorted(size.terms, key=poly.rank):
            factors = [self._symbol(size.region, k) for k in monomial]
            times = int(size.terms[monomial] * divisor)
            if times != 1 or not factors:
                factors.append(self._step(times))
            products.append(self._fold("multiply", factors))
        total = self._fold("add", products)
        return total if divisor == 1 else self._step(("floor_divide", total, self._step(divisor)))

    def _symbol(self, region: Algebra, k: int) -> int:
        symbol = region.symbols[k]
        if isinstance(symbol, Dim):
            return k
        return self._step((symbol.operation, self.slot(symbol.a), self.slot(symbol.b)))

    def _fold(self, operation: str, slots: list[int]) -> int:
        return reduce(lambda a, b: self._step((operation, a, b)), slots)

    def _step(self, step: Step) -> int:
        return self._slots.setdefault(step, self._dims + len(self._slots))
