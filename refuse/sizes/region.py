"""`Region`: the sizes for which one plan holds, and all that is known of them.

Planning asks questions about sizes. Where bounds give no answer, the region picks one and notes it
as a *guard*, which narrows the region. If a guard shows that a symbol equals something simpler,
planning starts again with that in its place, so that equal sizes also look equal.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from refuse.errors import ORIGIN, Origin, ShapeError, UnsupportedError, user_line
from refuse.sizes import polynomial as poly
from refuse.sizes.algebra import Algebra, Derived
from refuse.sizes.bounds import Impossible
from refuse.sizes.dims import Dim
from refuse.sizes.polynomial import Key, Terms
from refuse.sizes.size import Size, terms_of

T = TypeVar("T")

MAX_GUARDS = 512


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
        signs = ("!=", "==") if self.is_equality else ("<", ">=")
        newest = max(poly.symbols(terms))
        if isinstance(floor := region.symbols[newest], Derived):
            whole = poly.multiply({(newest,): 1}, terms_of(floor.b))
            if poly.add(terms, whole) == terms_of(floor.a):
                left, right = f"{floor.a} % {floor.b}", 0
        if type(left) is int:
            left, right = right, left
            if not self.is_equality:
                signs = ">", "<="
        return f"{left} {signs[self.outcome]} {right}"


class Restart(BaseException):
    """A symbol has been solved for. A user's `except Exception` must not catch this."""


class NumberNeeded(UnsupportedError):
    """Code has asked for the value of a size, and there is no call to take it from."""


class TooManyGuards(ShapeError):
    """A plan has asked more than MAX_GUARDS questions."""


class Region(Algebra):
    """Guards that are not `assumed` come out as they do for the `example`, or else as true."""

    def __init__(
        self, dims: Sequence[Dim], assumed: Sequence[Guard], example: Sequence[int] | None
    ) -> None:
        super().__init__(dims)
        self.guards, self.example = list(assumed), example
        self.needed: list[tuple[Size, Origin | None]] = []  # sizes whose numbers were asked for
        self.as_scalar: Callable[[Size], Any] | None = None  # set while a user's function runs
        self.is_closed = False  # a size that outlives its plan is the example's number
        self.is_stale = self.has_refused = False
        while not self._take_assumptions():
            pass
        self.is_stale = False
        self.sizes = [self._symbol(k) for k in range(len(dims))]

    def tightest_guards(self) -> list[Guard]:
        """The guards, less each inequality that a later one on the same sizes overrules."""
        latest = {}
        for k, guard in enumerate(self.guards):
            core, _, _ = poly.primitive(poly.scale(guard.size.terms, 1 if guard.outcome else -1))
            latest[k if guard.is_equality else poly.key(core)] = guard
        return list(latest.values())

    # Questions

    def ask(self, size: Size, is_equality: bool = False) -> bool:
        """Whether `size >= 0`, or else `size == 0`. What is not yet known becomes a guard."""
        low, high = self.ends(size)
        if low > 0:
            return not is_equality
        if low == 0 and (high <= 0 or not is_equality):
            return True
        if high < 0:
            return False
        if is_equality:
            _, times, const = poly.primitive(size.terms)
            if const % times or poly.key(poly.unsigned(size.terms)) in self._nonzero:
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
            del self.needed[:-1]  # the others were only shown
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
            hint="compute with the size itself, as in x.shape[0] for len(x), np.arange(n, like=x) "
            "and np.asarray(table, like=x)[:n]; or give that axis a fixed size",
            where=origin,
        )

    # Assumptions

    def _take_assumptions(self) -> bool:
        """False if that has solved for a symbol, and has to be done again."""
        self._start_afresh()
        self._nonzero: set[Key] = set()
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
            self._nonzero.add(poly.key(poly.unsigned(terms)))
        self._forget()
        dims: list[Terms] = [{(k,): 1} for k in range(len(self.dims)) if k not in self._solved]
        for each in (*dims, terms):
            low, high = self._bounds.ends(each)
            if low > high:
                raise Impossible
            if low == high:
                self._solve(poly.add(each, poly.constant(-low)))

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
