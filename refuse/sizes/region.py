"""`Region`: the sizes for which one plan holds, and all that is known of them.

Planning asks questions about sizes. Where bounds give no answer, the region picks one and notes it
as a *guard*, which narrows the region. If a guard shows that a symbol equals something simpler,
planning starts again with that in its place, so that equal sizes also look equal.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from refuse.errors import ORIGIN, Origin, ShapeError, UnsupportedError, user_line
from refuse.sizes import polynomial as poly
from refuse.sizes.bounds import Bounds, Impossible
from refuse.sizes.dims import Dim
from refuse.sizes.polynomial import Key, Terms
from refuse.sizes.size import Size, terms_of

T = TypeVar("T")

TYPICAL = 1 << 16  # costs are weighed for this size, or the nearest that a Dim can have
MAX_GUARDS = 512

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


class Guard(NamedTuple):
    """`size >= 0`, or else `size == 0`, and how that came out."""

    size: Size
    is_equality: bool
    outcome: bool
    origin: Origin | None = None

    def __str__(self) -> str:
        region, terms = self.size.region, self.size.terms
        left = region.size({m: k for m, k in terms.items() if k > 0})
        right = region.size({m: -k for m, k in terms.items() if k < 0})
        if type(left) is not Size:
            left, right, signs = right, left, (">", "<=")
        else:
            signs = ("<", ">=")
        sign = (("!=", "==") if self.is_equality else signs)[self.outcome]
        return f"{left} {sign} {right}"


class Restart(BaseException):
    """A symbol has been solved for. A user's `except Exception` must not catch this."""


class NumberNeeded(UnsupportedError):
    """Code has asked for the value of a size, and there is no call to take it from."""


class TooManyGuards(ShapeError):
    """A plan has asked more than MAX_GUARDS questions."""


class Region:
    """Guards that are not `assumed` come out as they do for the `example`, or else as true."""

    def __init__(
        self, dims: Sequence[Dim], assumed: Sequence[Guard], example: Sequence[int] | None
    ) -> None:
        self.dims, self.guards, self.example = dims, list(assumed), example
        self.serial = next(_serials)
        self.symbols: list[Dim | Derived] = list(dims)
        self.needed: list[tuple[Size, Origin | None]] = []  # sizes whose numbers were asked for
        self.as_scalar: Callable[[Size], Any] | None = None  # set while a user's function runs
        self.is_closed = False  # a size that outlives its plan is the example's number
        self.is_stale = self.has_refused = False
        self._numbered: dict[tuple[str, Key, Key], int] = {}
        self._floors: dict[int, tuple[Terms, Terms]] = {}
        self._solved: dict[int, Any] = {}
        while not self._take_assumptions():
            pass
        self.is_stale = False
        self.sizes = [self._symbol(k) for k in range(len(dims))]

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

    def _adopt_symbol(self, other: "Region", k: int) -> Any:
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
            times, rest = poly.divide(rest, multiple, lambda k, step=step: k * step % d == 0)  # type: ignore[misc]
            whole = poly.add(whole, poly.multiply(times, multiple), poly.ratio(1, d))
        plain = {m: k // d for m, k in rest.items() if k // d and (k % d == 0 or not m)}
        return self.size(poly.add(whole, plain)), self.size(poly.add(rest, plain, -d))

    def floor(self, a: Any, d: Any) -> Any:
        """`a // d`, for a `d` that is positive."""
        if type(a) is not Size and type(d) is not Size:
            return a // d
        whole, rest = self.split(a, d)
        low, (least, most) = self.least(rest), self.ends(d)
        for guess in {low // max(1, least), low // most}:
            if self.least(rest - d * guess) >= 0 > self.most(rest - d * (guess + 1)):
                return whole + guess
        top, bottom = terms_of(rest), terms_of(d)
        times = math.lcm(poly.denominator(top), poly.denominator(bottom))
        top, bottom = poly.scale(top, times), poly.scale(bottom, times)
        common = math.gcd(*bottom.values(), *(k for monomial, k in top.items() if monomial))
        rest = self.size({m: k // common for m, k in top.items() if k // common})
        d = self.size({m: k // common for m, k in bottom.items()})
        if type(d) is int and top[max(top, key=poly.rank)] < 0:
            return whole - self.floor(d - 1 - rest, d)
        newest = max(poly.symbols(top), default=None)
        inner = self.symbols[newest] if newest in self._floors else None
        if type(d) is int and isinstance(inner, Derived) and type(inner.b) is int:
            parts = poly.linear_in(rest.terms, newest)  # type: ignore[arg-type]
            if parts and parts[0] == {(): 1}:  # (a // m + b) // d == (a + m*b) // (m*d)
                return whole + self.floor(inner.a + self.size(parts[1]) * inner.b, inner.b * d)
        return whole + self.derived("floor_divide", rest, d)

    # What is known

    def least(self, size: Any) -> int:
        return self.ends(size)[0]

    def most(self, size: Any) -> int:
        return self.ends(size)[1]

    def ends(self, size: Any) -> tuple[int, int]:
        if type(size) is not Size:
            return size, size
        key = poly.key(size.terms)
        if key not in self._ends:
            self._ends[key] = self._bounds.ends(size.terms)
        return self._ends[key]

    def estimate(self, size: Size) -> int:
        if self._typical is None:
            ends = (self._bounds.ends({(k,): 1}) for k in range(len(self.dims)))
            self._typical = [min(max(low, TYPICAL), high) for low, high in ends]
        return max(self.least(size), self.value(size, self._typical))

    def rank(self, size: Size) -> float:
        huge = [(1 << 50) + 1009 * k for k in range(len(self.dims))]
        return self.value(size, huge) + 0.5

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
        return f"({symbol.a} // {f'({symbol.b})' if is_product else symbol.b})"

    def tightest_guards(self) -> list[Guard]:
        """The guards, less each inequality that a later one on the same sizes overrules."""
        latest = {}
        for k, guard in enumerate(self.guards):
            core, _, _ = poly.primitive(poly.scale(guard.size.terms, 1 if guard.outcome else -1))
            latest[k if guard.is_equality else poly.key(core)] = guard
        return list(latest.values())

    # Questions

    def ask(self, size: Size, is_equality: bool = False) -> bool:
        low, high = self.ends(size)
        if high < 0 or low == high:
            return low == 0 or (low > 0 and not is_equality)
        if low > 0 or (low == 0 and not is_equality):
            return not is_equality
        if is_equality:
            _, times, const = poly.primitive(size.terms)
            if const % times or poly.key(_unsigned(size.terms)) in self._nonzero:
                return False
        if len(self.guards) >= MAX_GUARDS:
            raise TooManyGuards(f"this compares sizes that vary more than {MAX_GUARDS} times")
        outcome = True
        if self.example is not None:
            value = self.value(size, self.example)
            outcome = value == 0 if is_equality else value >= 0
        self.guards.append(Guard(size, is_equality, outcome, ORIGIN.get() or user_line()))
        self._assume(size, is_equality, outcome)
        return outcome

    def number(self, size: Size) -> int:
        """The size itself. A plan that has asked for it serves the example alone."""
        low, high = self.ends(size)
        if low == high:
            return low
        self.needed.append((size, ORIGIN.get() or user_line()))
        if self.example is None:
            self.has_refused = True  # whoever catches the error
            self.needed.reverse()
            raise self.refusal()
        return self.value(size, self.example)

    def shown(self, size: Size, spec: str) -> str:
        """As text for a user's code. That is refused only later, as it may be for an error."""
        if self.example is not None:
            return format(self.number(size), spec)
        self.needed.append((size, user_line()))
        return size.text

    def refusal(self) -> NumberNeeded:
        size, origin = self.needed[0]
        return NumberNeeded(
            f"this needs the number {size.text} itself, and that varies",
            hint="write x.shape[0] for len(x), n ** 0.5 for math.sqrt(n) and np.arange(n, like=x) "
            "for np.arange(n); or give that axis a fixed size",
            where=origin,
        )

    # Assumptions

    def _take_assumptions(self) -> bool:
        """False if that has solved for a symbol, and has to be done again."""
        self._bounds, self._nonzero = Bounds(self._floors), set[Key]()
        self._multiples: dict[Key, tuple[Terms, int]] = {}
        self._forget()
        for k, dim in enumerate(self.dims):
            self._bounds.declare(k, dim.min, dim.max)
        for k in list(self._solved):
            value = terms_of(self._symbol(k))
            times = poly.denominator(value)
            self._assume_multiple(poly.scale(value, times), times)
        try:
            for k, symbol in enumerate(list(self.symbols)):
                if isinstance(symbol, Dim):
                    value = self._symbol(k)
                    self._assume_multiple(terms_of(value), symbol.multiple_of)
                    self._bounds.assume(terms_of(value - symbol.min))
                    self._assume(symbol.max - value, False, True)
                elif k in self._solved:
                    d = self.adopt(symbol.b)
                    remainder = self.adopt(symbol.a) - self._symbol(k) * d
                    self._bounds.assume(terms_of(remainder))
                    self._assume(d - 1 - remainder, False, True)
            for size, is_equality, outcome, _ in self.guards:
                self._assume(self.adopt(size), is_equality, outcome)
        except Restart:
            return False
        return True

    def _forget(self) -> None:
        self._ends: dict[Key, tuple[int, int]] = {}
        self._typical: list[int] | None = None

    def _assume(self, size: Any, is_equality: bool, outcome: bool) -> None:
        terms, opposite = terms_of(size), terms_of(-size)
        low, high = self._bounds.ends(terms)
        if not is_equality:
            self._bounds.assume(terms if outcome else poly.add(opposite, {(): -1}))
        elif outcome:
            self._bounds.assume(terms)
            self._bounds.assume(opposite)
        elif 0 in (low, high):
            self._bounds.assume(poly.add(terms if low == 0 else opposite, {(): -1}))
        elif any(terms):
            self._nonzero.add(poly.key(_unsigned(terms)))
        self._forget()
        dims = ({(k,): 1} for k in range(len(self.dims)) if k not in self._solved)
        for each in (*dims, terms):
            low, high = self._bounds.ends(each)
            if low > high:
                raise Impossible
            if low == high:
                self._solve(poly.add(each, poly.constant(-low)))

    def _assume_multiple(self, terms: Terms, step: int) -> None:
        if not any(terms):
            if terms.get((), 0) % step:
                raise Impossible
            return
        times = poly.denominator(terms)
        terms, step = poly.scale(terms, times), step * times
        common = math.gcd(*terms.values())
        terms, step = _unsigned(terms), step // math.gcd(step, common)
        if step > 1:
            step = math.lcm(step, self._multiples.get(poly.key(terms), (terms, 1))[1])
            self._multiples[poly.key(terms)] = terms, step
            self._bounds.assume_multiple(terms, step)
            self._forget()

    def _solve(self, zero: Terms) -> None:
        """Eliminate the newest symbol that this equation gives in terms of others."""
        for k in sorted(poly.symbols(zero), reverse=True):
            rest = {monomial: times for monomial, times in zero.items() if monomial != (k,)}
            if k not in self._ancestors(rest):
                if k < len(self.dims):  # which changes what the floors are
                    self._solved = {j: x for j, x in self._solved.items() if j < len(self.dims)}
                self._solved[k] = self.size(poly.scale(rest, poly.ratio(-1, zero[k,])))
                self.is_stale = True
                raise Restart

    def _ancestors(self, terms: Terms) -> set[int]:
        found = poly.symbols(terms)
        parts = (part for k in found & self._floors.keys() for part in self._floors[k])
        return found.union(*map(self._ancestors, parts))


def _unsigned(terms: Terms) -> Terms:
    """The multiple of a polynomial that has coprime integers, and a positive leading one."""
    whole = poly.scale(terms, poly.denominator(terms))
    common = math.gcd(*whole.values()) * (1 if whole[max(whole, key=poly.rank)] > 0 else -1)
    return {monomial: k // common for monomial, k in whole.items()}


def within_region(
    dims: Sequence[Dim],
    assumed: Sequence[Guard],
    example: Sequence[int] | None,
    work: Callable[[Region], T],
) -> tuple[Region, T | Exception]:
    """Do some work on sizes, as often as it takes. What it raises is returned, with its region."""
    region = Region(dims, assumed, example)
    while True:
        result: Any = None
        try:
            result = work(region)
        except (Exception, Restart) as error:  # NumPy may have turned a Restart into anything
            result = error
        if not region.is_stale:
            return region, result
        region.is_closed = True
        try:
            region = Region(dims, region.guards, example)
        except Impossible as error:  # the other sides of its guards are still to be planned
            return region, error
