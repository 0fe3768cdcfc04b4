"""Sizes that vary. Wherever the compiler takes an `int` for a size, it may be given a `Size`.

Comparing one may add a guard, and so a variant: code that ignores this is right, but wasteful. The
functions here add none. They are for code that asks whether it *may* simplify, or weighs costs.
"""

import copy
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from refuse.sizes.size import Size, terms_of

__all__ = ["Size"]

T = TypeVar("T")


def varies(number: Any) -> bool:
    return type(number) is Size


def least(n: Any) -> int:
    return n.region.least(n) if type(n) is Size else n


def most(n: Any) -> int:
    return n.region.most(n) if type(n) is Size else n


def estimate(n: Any) -> int:
    """Its value in a large call. It may decide what is faster, and never what is right."""
    return n.region.estimate(n) if type(n) is Size else n


def rank(n: Any) -> float:
    """A key for sorting, which stays the same as guards are added. Sizes come after integers."""
    return n.region.rank(n) if type(n) is Size else n


def same(a: Any, b: Any) -> bool:
    """Whether two sizes, or tuples that hold some, are sure to be equal."""
    return hash(a) == hash(b) and a == b


def split(a: Any, n: Any) -> tuple[int, int]:
    """As `divmod`, except that the rest of a size need not be small."""
    if type(a) is Size or type(n) is Size:
        return (a if type(a) is Size else n).region.split(a, n)
    return divmod(a, n)


def is_multiple(a: Any, n: Any) -> bool:
    """Whether it is sure to be one."""
    if type(a) is not Size and type(n) is not Size:
        return a % n == 0
    return same(split(a, n)[1], 0)


def gcd(a: Any, b: Any) -> int:
    """A common divisor of `a` and a positive `b`: the greatest, if neither varies."""
    if type(a) is not Size and type(b) is not Size:
        return math.gcd(a, b)
    for one, other in (b, a), (a, b), (-a, b):
        if least(one) > 0 and is_multiple(other, one):
            return one
    terms = [k.numerator for x in (a, b) for k in terms_of(x).values()]
    common = math.gcd(*terms)
    while is_multiple(a, 2 * common) and is_multiple(b, 2 * common):
        common *= 2
    return common if is_multiple(a, common) and is_multiple(b, common) else 1


def tighter(a: Any, b: Any, pick: Callable[..., int]) -> int:
    """One of two bounds that both hold: the `max` of lower ones, or the `min` of upper ones."""
    if type(a) is not Size and type(b) is not Size:
        return pick(a, b)
    gain = a - b if pick is max else b - a
    if least(gain) >= 0:
        return a
    if most(gain) <= 0:
        return b
    return pick(a, b, key=least if pick is max else most)


def integer(number: Any) -> int:
    """As `operator.index`, but a size stays free to vary."""
    is_free = type(number) is Size and not number.region.is_closed
    return number if is_free else operator.index(number)


def replaced(thing: T, convert: Callable[[Size], Any], first: Iterable[Any] = ()) -> T:
    """A deep copy with `convert(size)` for each size. Copying some parts `first` saves stack."""
    return copy.deepcopy((list(first), thing), {Size: convert})[1]  # type: ignore[dict-item]


@dataclass(frozen=True)
class Span:
    """A `range` whose start or length varies."""

    start: Any
    length: Any
    step: int = 1

    @property
    def stop(self) -> int:
        return self.start + self.length * self.step

    def __bool__(self) -> bool:
        return self.length > 0

    def __len__(self) -> int:
        return operator.index(self.length)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        return span(*copy.deepcopy((self.start, self.length, self.step), memo))


def span(start: Any, length: Any, step: Any = 1) -> range:
    if type(start) is int and type(length) is int and type(step) is int:
        return range(start, start + length * step, step)
    return Span(start, length, step)  # type: ignore[return-value]


def length(positions: Any) -> int:
    return positions.length if type(positions) is Span else len(positions)


def part_of(positions: range, part: slice) -> range:
    """`positions[part]`."""
    if type(positions) is range and Size not in map(type, (part.start, part.stop, part.step)):
        return positions[part]
    n, step = length(positions), 1 if part.step is None else integer(part.step)
    if step == 0:
        raise ValueError("slice step cannot be zero")
    low, high = (0, n) if step > 0 else (-1, n - 1)

    def clamped(i: Any, default: int) -> int:
        if i is None:
            return default
        i = integer(i)
        if i < 0:
            i += n
        if i < low:
            return low
        return high if i > high else i

    first = clamped(part.start, low if step > 0 else high)
    last = clamped(part.stop, high if step > 0 else low)
    count = -((first - last) // step)
    start = positions.start + first * positions.step
    return span(start, count if count > 0 else 0, positions.step * step)
