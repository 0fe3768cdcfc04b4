"""The symbols that sizes are made of, and the normal form of a floor division."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from refuse.sizes import polynomial as poly
from refuse.sizes.bounds import Bounds, Impossible
from refuse.sizes.dims import Dim
from refuse.sizes.polynomial import Key, Terms
from refuse.sizes.size import Size, terms_of

TYPICAL = 1 << 16  # costs are weighed for this size, or the nearest that a Dim can have

_serials = itertools.count()


def multiplier(divisor: int, bits: int) -> int:
    """Takes the place of dividing a number below `2**(bits - 1)`. It is a signed integer."""
    return -(-(1 << (bits - 1 + (divisor - 1).bit_length())) // divisor) - (1 << bits)


OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": int.__add__,
    "multiply": int.__mul__,
    "floor_divide": int.__floordiv__,
    "multiplier": multiplier,
    "shift": lambda divisor, bits: (divisor - 1).bit_length(),
}


class Derived(NamedTuple):
    """A symbol that is no Dim."""

    operation: str
    a: Any
    b: Any


def _divides(d: int, step: int, times: Any) -> bool:
    return times * step % d == 0


def _key(size: Any) -> int | Key:
    return size.key if type(size) is Size else size


class Algebra:
    """The symbols are numbered: the Dims first, and then each that is derived, as it is met."""

    def __init__(self, dims: Sequence[Dim]) -> None:
        self.dims, self.serial = dims, next(_serials)
        self.symbols: list[Dim | Derived] = list(dims)
        self._numbered: dict[tuple[str, Key, Key], int] = {}
        self._floors: dict[int, tuple[Terms, Terms]] = {}
        self._ranks: dict[Key, float] = {}
        self._solved: dict[int, Any] = {}  # what some symbols are known to equal
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Know only the ranges of the Dims."""
        self._bounds = Bounds(self._floors)
        self._multiples: dict[Key, tuple[Terms, int]] = {}  # polynomials, and what divides each
        for k, dim in enumerate(self.dims):
            self._bounds.declare(k, dim.min, dim.max)
        self._forget()

    def _forget(self) -> None:
        """More has become known."""
        self._quotients: dict[tuple[int | Key, ...], Any] = {}
        self._typical: list[int] | None = None

    def _assume_multiple(self, terms: Terms, step: int) -> None:
        if not any(terms):
            if terms.get((), 0) % step:
                raise Impossible
            return
        times = poly.denominator(terms)
        terms, step = poly.scale(terms, times), step * times
        common = math.gcd(*terms.values())
        terms, step = poly.unsigned(terms), step // math.gcd(step, common)
        if step > 1:
            step = math.lcm(step, self._multiples.get(poly.key(terms), (terms, 1))[1])
            self._multiples[poly.key(terms)] = terms, step
            self._bounds.assume_multiple(terms, step)
            self._forget()

    # Making sizes

    def size(self, terms: Terms) -> Any:
        return Size(terms, self) if any(terms) else terms.get((), 0)

    def derived(self, operation: str, a: Any, b: Any) -> Any:
        key = operation, poly.key(terms_of(a)), poly.key(terms_of(b))
        if key not in self._numbered:
            self._numbered[key] = len(self.symbols)
            if operation == "floor_divide":
                self._floors[len(self.symbols)] = terms_of(a), terms_of(b)
            self.symbols.append(Derived(operation, a, b))
        return self._symbol(self._numbered[key])

    def _symbol(self, k: int) -> Any:
        return self.adopt(self._solved[k]) if k in self._solved else Size({(k,): 1}, self)

    def adopt(self, size: Any) -> Any:
        """A size of a region with the same Dims, in the simplest form that this one knows."""
        if type(size) is not Size:
            return size
        total: Terms = {}
        for monomial, k in size.terms.items():
            product: Terms = {(): k}
            for symbol in monomial:
                product = poly.multiply(product, terms_of(self._adopt_symbol(size.region, symbol)))
            total = poly.add(total, product)
        if not any(total) and poly.denominator(total) > 1:
            raise Impossible
        return self.size(total)

    def _adopt_symbol(self, other: "Algebra", k: int) -> Any:
        symbol = other.symbols[k]
        if isinstance(symbol, Dim):
            return self._symbol(k)
        divisor = self.adopt(symbol.b)
        self._bounds.assume(terms_of(divisor - 1))  # an earlier guard has seen to that
        return self.floor(self.adopt(symbol.a), divisor)

    def split(self, a: Any, d: Any) -> tuple[Any, Any]:
        """An integer `whole` and a `rest`, such that `a == whole * d + rest`."""
        rest, divisor = terms_of(a), terms_of(d)
        if type(d) is Size:
            whole, left = poly.divide(rest, divisor, lambda _: True)
            times = poly.denominator(whole)
            if times > 1 and terms_of(self.split(self.size(poly.scale(whole, times)), times)[1]):
                whole, left = poly.divide(rest, divisor, poly.is_whole)
            return self.size(whole), self.size(left)
        if d == 1:
            return a, 0
        whole = {}
        for multiple, step in self._multiples.values():
            quotient, rest = poly.divide(rest, multiple, partial(_divides, d, step))
            whole = poly.add(whole, poly.multiply(quotient, multiple), poly.ratio(1, d))
        plain = {m: k // d for m, k in rest.items() if k // d and (k % d == 0 or not m)}
        return self.size(poly.add(whole, plain)), self.size(poly.add(rest, plain, -d))

    def floor(self, a: Any, d: Any) -> Any:
        """`a // d`, for a `d` that is positive."""
        if type(a) is not Size and type(d) is not Size:
            return a // d
        key = _key(a), _key(d)
        if key not in self._quotients:
            self._quotients[key] = self._divided(a, d)
        return self._quotients[key]

    def _divided(self, a: Any, d: Any) -> Any:
        # 1. Multiples of d pass through, and what stays between two of them is a constant.
        whole, rest = self.split(a, d)
        low, (least, most) = self.least(rest), self.ends(d)
        for guess in {low // max(1, least), low // most}:
            if self.least(rest - d * guess) >= 0 > self.most(rest - d * (guess + 1)):
                return whole + guess
        # 2. The rest is put in lowest terms, with a positive leading coefficient.
        top, bottom = terms_of(rest), terms_of(d)
        times = math.lcm(poly.denominator(top), poly.denominator(bottom))
        top, bottom = poly.scale(top, times), poly.scale(bottom, times)
        common = math.gcd(*bottom.values(), *(k for monomial, k in top.items() if monomial))
        rest = self.size({m: k // common for m, k in top.items() if k // common})
        d = self.size({m: k // common for m, k in bottom.items()})
        if type(d) is int and top[max(top, key=poly.rank)] < 0:
            return whole - self.floor(d - 1 - rest, d)
        # 3. Divisions nest: (a // m + b) // d == (a + m*b) // (m*d).
        newest = max(poly.symbols(top), default=-1)
        inner = self.symbols[newest] if newest in self._floors else None
        if type(d) is int and isinstance(inner, Derived) and type(inner.b) is int:
            parts = poly.linear_in(rest.terms, newest)
            if parts and parts[0] == {(): 1}:
                return whole + self.floor(inner.a + self.size(parts[1]) * inner.b, inner.b * d)
        return whole + self.derived("floor_divide", rest, d)

    # What is known

    def least(self, size: Any) -> int:
        return self._bounds.least(size.terms) if type(size) is Size else size

    def most(self, size: Any) -> int:
        return self._bounds.most(size.terms) if type(size) is Size else size

    def ends(self, size: Any) -> tuple[int, int]:
        return self._bounds.ends(size.terms) if type(size) is Size else (size, size)

    def estimate(self, size: Size) -> int:
        if self._typical is None:
            ends = (self._bounds.ends({(k,): 1}) for k in range(len(self.dims)))
            self._typical = [min(max(low, TYPICAL), high) for low, high in ends]
        return max(self.least(size), self.value(size, self._typical))

    def rank(self, size: Size) -> float:
        """Its value where the Dims are huge, and differ. The half parts it from any integer."""
        if size.key not in self._ranks:
            huge = [(1 << 50) + 1009 * k for k in range(len(self.dims))]
            self._ranks[size.key] = self.value(size, huge) + 0.5
        return self._ranks[size.key]

    def value(self, size: Any, dims: Sequence[int]) -> int:
        """Where the Dims have these values."""
        if type(size) is not Size:
            return size

        def symbol(k: int) -> int:
            if k < len(dims):
                return dims[k]
            operation, a, b = self.symbols[k]  # type: ignore[misc]
            return OPERATIONS[operation](self.value(a, dims), max(1, self.value(b, dims)))

        return math.floor(sum(k * math.prod(map(symbol, m)) for m, k in size.terms.items()))

    def name(self, k: int) -> str:
        symbol = self.symbols[k]
        if isinstance(symbol, Dim):
            return symbol.name
        if symbol.operation != "floor_divide":
            return f"{symbol.operation}({symbol.a})"
        is_product = "*" in f"{symbol.b}" or "/" in f"{symbol.b}"
        return f"({symbol.a} // ({symbol.b}))" if is_product else f"({symbol.a} // {symbol.b})"
