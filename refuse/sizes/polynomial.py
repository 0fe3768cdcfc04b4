"""Polynomials in numbered symbols, as plain dicts: `{(0, 1): 3, (): 2}` is `3*s0*s1 + 2`.

A coefficient is a fraction only where the whole is known to be an integer, as in `n/8`.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

Monomial = tuple[int, ...]  # its symbols, sorted
Terms = dict[Monomial, Any]
Key = frozenset[tuple[Monomial, Any]]


def constant(number: Any) -> Terms:
    return {(): number} if number else {}


def key(terms: Terms) -> Key:
    return frozenset(terms.items())


def ratio(a: Any, b: Any) -> Any:
    """Exact, and an int if it can be."""
    return a // b if a % b == 0 else Fraction(a) / b


def add(a: Terms, b: Terms, times: Any = 1) -> Terms:
    """`a + times * b`."""
    total = dict(a)
    for monomial, k in b.items():
        new = total.get(monomial, 0) + times * k
        if new:
            total[monomial] = new if type(new) is int or new.denominator > 1 else new.numerator
        else:
            total.pop(monomial, None)
    return total


def scale(a: Terms, times: Any) -> Terms:
    if type(times) is int and times and Fraction not in map(type, a.values()):
        return {monomial: k * times for monomial, k in a.items()}
    return add({}, a, times)


def multiply(a: Terms, b: Terms) -> Terms:
    if len(b) == 1 and () in b:
        return scale(a, b[()])
    total: Terms = {}
    for left, k in a.items():
        total = add(total, {tuple(sorted(left + right)): j for right, j in b.items()}, k)
    return total


def rank(monomial: Monomial) -> tuple[int, Monomial]:
    """Orders monomials by degree, and then by their newest symbols."""
    return len(monomial), monomial[::-1]


def without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for symbol in factors:
        if symbol not in rest:
            return None
        rest.remove(symbol)
    return tuple(rest)


def divide(a: Terms, b: Terms, allows: Callable[[Any], bool]) -> tuple[Terms, Terms]:
    """Long division: the quotient and the rest. `allows` vets each coefficient of the quotient."""
    lead = max(b, key=rank)
    quotient: Terms = {}
    while True:
        for monomial in sorted(a, key=rank, reverse=True):
            rest = without(monomial, lead)
            if rest is not None and allows(times := ratio(a[monomial], b[lead])):
                break
        else:
            return quotient, a
        quotient = add(quotient, {rest: times})
        a = add(a, multiply({rest: times}, b), -1)


def is_whole(number: Any) -> bool:
    return number.denominator == 1


def denominator(terms: Terms) -> int:
    return math.lcm(*(k.denominator for k in terms.values()))


def primitive(terms: Terms) -> tuple[Terms, Any, Any]:
    """`terms` as `times * core + const`, with `times > 0` and coprime integers in `core`."""
    moving = {monomial: k for monomial, k in terms.items() if monomial}
    if Fraction not in map(type, moving.values()) and math.gcd(*moving.values()) == 1:
        return moving, 1, terms.get((), 0)
    times = ratio(math.gcd(*(k.numerator for k in moving.values())), denominator(moving))
    return {monomial: k // times for monomial, k in moving.items()}, times, terms.get((), 0)


def linear_in(terms: Terms, symbol: int) -> tuple[Terms, Terms] | None:
    """`a` and `b`, without the symbol, such that `terms == a * symbol + b`."""
    a, b = divide(terms, {(symbol,): 1}, lambda _: True)
    return None if symbol in symbols(a) else (a, b)


def symbols(terms: Terms) -> set[int]:
    return set().union(*terms)


def unsigned(terms: Terms) -> Terms:
    """The multiple of a polynomial that has coprime integers, and a positive leading one."""
    whole = scale(terms, denominator(terms))
    common = math.gcd(*whole.values()) * (1 if whole[max(whole, key=rank)] > 0 else -1)
    return {monomial: k // common for monomial, k in whole.items()}
