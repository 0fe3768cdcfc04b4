"""How small a polynomial can be, given some inequalities.

Each rule gives a bound that is true and perhaps loose, and the best one counts. A loose bound
costs a guard or a missed simplification, and never a wrong value.
"""

import itertools
import math
from collections.abc import Iterator, Mapping

from refuse.sizes import polynomial as poly
from refuse.sizes.polynomial import Key, Monomial, Terms


class Impossible(Exception):
    """The assumptions contradict each other."""


class Bounds:
    """A symbol is one of the `floors`, `a // d` with `d >= 1`, or is assumed a range at once."""

    def __init__(self, floors: Mapping[int, tuple[Terms, Terms]]) -> None:
        self.floors = floors
        self._steps: dict[Key, int] = {}  # what some primitive polynomials are multiples of
        self._assumed: dict[Key, int] = {}  # their least values
        self._forget()

    def _forget(self) -> None:
        self._found: dict[Key, int] = {}  # of primitive polynomials, which many others share
        self._least: dict[Key, int] = {}

    def least(self, terms: Terms) -> int:
        key = poly.key(terms)
        if key not in self._least:
            self._least[key] = self._derive(terms) if any(terms) else math.ceil(terms.get((), 0))
        return self._least[key]

    def _derive(self, terms: Terms) -> int:
        core, times, const = poly.primitive(terms)
        key = poly.key(core)
        if key not in self._found:
            assumed = [self._assumed[key]] if key in self._assumed else []
            best = max([*assumed, *self._rules(core)])
            step = self._steps.get(key, 1)
            self._found[key] = best + (-best % step)  # up to the next multiple
        return math.ceil(times * self._found[key] + const)

    def most(self, terms: Terms) -> int:
        return -self.least(poly.scale(terms, -1))

    def ends(self, terms: Terms) -> tuple[int, int]:
        return self.least(terms), self.most(terms)

    def declare(self, symbol: int, low: int, high: int) -> None:
        self._assumed[poly.key({(symbol,): 1})] = low
        self._assumed[poly.key({(symbol,): -1})] = -high

    def assume_multiple(self, core: Terms, step: int) -> None:
        for sign in (1, -1):
            self._steps[poly.key(poly.scale(core, sign))] = step
        self._forget()

    def assume(self, terms: Terms) -> None:
        """Take `terms >= 0`, and what follows for its parts."""
        if self.most(terms) < 0:
            raise Impossible
        if self.least(terms) >= 0:
            return
        core, times, const = poly.primitive(terms)
        low = self._assumed[poly.key(core)] = math.ceil(poly.ratio(-const, times))
        self._forget()
        for consequence in self._consequences(core, low):
            self.assume(consequence)

    def _consequences(self, core: Terms, low: int) -> Iterator[Terms]:
        """Other polynomials that cannot be negative if `core >= low`."""
        (monomial, sign), *others = core.items()
        if others:
            for monomial, k in core.items():
                rest = poly.add(core, {monomial: k}, -1)
                yield poly.add({monomial: k}, poly.constant(self.most(rest) - low))
        elif len(monomial) > 1:
            yield from self._about_factors(monomial, sign, low)
        elif monomial[0] in self.floors:
            a, d = self.floors[monomial[0]]
            if sign > 0:
                yield poly.add(a, d, -low)
            else:
                yield poly.add(poly.add({(): -1}, a, -1), d, 1 - low)

    def _about_factors(self, monomial: Monomial, sign: int, low: int) -> Iterator[Terms]:
        if any(self.least({(symbol,): 1}) < 0 for symbol in monomial):
            return
        if sign < 0 and monomial == (monomial[0],) * 2:
            yield {monomial[:1]: -1, (): math.isqrt(-low)}
        for k, symbol in enumerate(monomial):
            rest = monomial[:k] + monomial[k + 1 :]
            least, most = self.ends({(symbol,): 1})
            other = most if sign > 0 else least
            if other > 0:
                yield poly.add({rest: sign}, poly.constant(-low // other))

    def _rules(self, core: Terms) -> Iterator[int]:
        (monomial, sign), *others = core.items()
        if others:
            yield sum(self.least({monomial: k}) for monomial, k in core.items())
        elif len(monomial) == 1:
            if monomial[0] in self.floors:
                a, d = map(self.ends, self.floors[monomial[0]])
                yield min(sign * (x // max(1, y)) for x in a for y in d)
            return
        if any(len(monomial) > 1 for monomial in core):
            yield from self._as_products(core)
            if others:
                yield self._from_least_corner(core)
        yield from itertools.islice(self._without_a_floor(core), 1)

    def _as_products(self, core: Terms) -> Iterator[int]:
        """Take out a factor that all terms have."""
        for symbol in set.intersection(*map(set, core)):
            rest, _ = poly.divide(core, {(symbol,): 1}, lambda _: True)
            yield min(x * y for x in self.ends({(symbol,): 1}) for y in self.ends(rest))

    def _from_least_corner(self, core: Terms) -> int:
        """Count each symbol from its least value. That shows `(m - 1) * (n - 1) >= 0`."""
        ends = {symbol: self.ends({(symbol,): 1}) for symbol in poly.symbols(core)}
        shifted: Terms = {}
        for monomial, k in core.items():
            product: Terms = {(): k}
            for symbol in monomial:
                moved = poly.add({(symbol,): 1}, poly.constant(ends[symbol][0]))
                product = poly.multiply(product, moved)
            shifted = poly.add(shifted, product)
        falling = ((monomial, k) for monomial, k in shifted.items() if k < 0 or not monomial)
        return sum(k * math.prod(ends[s][1] - ends[s][0] for s in each) for each, k in falling)

    def _without_a_floor(self, core: Terms) -> Iterator[int]:
        """`d * (a // d)` lies from `a - d + 1` to `a`. The newest such symbol is taken out."""
        for symbol in sorted(poly.symbols(core) & self.floors.keys(), reverse=True):
            a, d = self.floors[symbol]
            times = 1 if any(d) else d[()]
            parts = poly.linear_in(poly.scale(core, times), symbol)
            if parts is None:
                continue
            q, left = poly.divide(parts[0], d, poly.is_whole)
            if left:
                continue
            exact = poly.add(parts[1], poly.multiply(q, a))
            if self.most(q) <= 0:
                yield -(-self.least(exact) // times)
            elif self.least(q) >= 0:
                lost = poly.multiply(q, poly.add(d, {(): -1}))
                yield -(-self.least(poly.add(exact, lost, -1)) // times)
