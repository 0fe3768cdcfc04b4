"""`Dim`: how a user names a size that varies."""

from __future__ import annotations

import operator
from dataclasses import KW_ONLY, dataclass
from typing import Any

from refuse.errors import ArgumentError, DTypeError

LARGEST = 1 << 48  # no array may have more elements


class _Factor:
    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, int | _Factor):
            return NotImplemented
        parts = tuple(x for x in (*factors(other), *factors(self)) if x != 1)
        return Product(parts) if len(parts) > 1 else self

    __rmul__ = __mul__


@dataclass(frozen=True)
class Dim(_Factor):
    """A size from `min` to `max`. Axes that have the same Dim have the same size."""

    name: str
    _: KW_ONLY
    max: int
    min: int = 1
    multiple_of: int = 1

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name and self.name.isprintable()):
            raise DTypeError(f"a Dim needs a printable name, not {self.name!r}")
        try:
            low, high, step = map(operator.index, (self.min, self.max, self.multiple_of))
        except TypeError:
            message = f"the min, max and multiple_of of {self.name} must be integers"
            raise DTypeError(message) from None
        if low < 0 or high > LARGEST or step < 1:
            message = f"{self.name} needs a range within 0 to 2**48, and multiple_of at least 1"
            raise ArgumentError(message)
        vars(self).update(min=low, max=high, multiple_of=step)
        if high // step * step < low:
            raise ArgumentError(f"{self.name} cannot be {self.range}: there is no such size")

    def __repr__(self) -> str:
        return self.name

    @property
    def range(self) -> str:
        multiples = f"a multiple of {self.multiple_of:,} " if self.multiple_of > 1 else ""
        return f"{multiples}from {self.min:,} to {self.max:,}"


@dataclass(frozen=True)
class Product(_Factor):
    """Of Dims and integers, such as a stride."""

    factors: tuple[int | Dim, ...]

    def __repr__(self) -> str:
        return "*".join(map(repr, self.factors))


def factors(number: Any) -> tuple[int | Dim, ...]:
    return number.factors if isinstance(number, Product) else (number,)
