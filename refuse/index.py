"""Integer index expressions in a normal form, with bounds.

Every expression is `constant + sum(coefficient * atom)`. An atom is a bounded variable, a floor
division, or a value looked up in an array. `x % n` is written `x - n * (x // n)`, so splitting an
index and joining it again cancels by plain addition, and equal maps mostly compare equal.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

# Results kept per memoised function, so that memory stays flat. All plans share them, so atoms
# may be equal only if nothing can tell them apart.
_CACHED = 4096


class Atom:
    """An integer in `[low, high]` that sums cannot break down further."""

    __slots__ = ("_hash", "_key", "high", "low", "order", "size", "variables")
    low: int
    high: int
    size: int  # atoms in its whole tree
    order: tuple[Any, ...]  # sorts the terms of a sum, the same way in every process
    variables: frozenset[Var]

    def _identify(self, *key: Hashable) -> None:
        self._key, self._hash = key, hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Atom) and self._key == other._key)


class Var(Atom):
    """A variable in `range(extent)`. One that is `per_lane` differs within a thread's vector."""

    __slots__ = ("extent", "index", "name", "per_lane")

    def __init__(self, name: str, extent: int, per_lane: bool = False) -> None:
        self.name, self.extent, self.per_lane = name, extent, per_lane
        self._identify(name, extent, per_lane)
        self.low, self.high, self.size, self.order = 0, extent - 1, 1, (0, name)
        self.variables = frozenset({self})
        self.index = Index(((self, 1),)) if extent > 1 else ZERO

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> Any:  # each process hashes in its own way
        return Var, self._key


class Div(Atom):
    """`numerator // divisor`, rounded down."""

    __slots__ = ("divisor", "numerator")

    def __init__(self, numerator: Index, divisor: int) -> None:
        self.numerator, self.divisor = numerator, divisor
        self._identify(numerator, divisor)
        self.low, self.high = (bound // divisor for bound in numerator.bounds)
        self.size, self.variables = 1 + numerator.size, numerator.variables
        self.order = (1, tuple((a.order, k) for a, k in numerator.terms), divisor, numerator.const)

    def __repr__(self) -> str:
        numerator = repr(self.numerator)
        return f"({numerator if numerator.isidentifier() else f'({numerator})'} // {self.divisor})"

    def __reduce__(self) -> Any:
        return Div, self._key


class Lookup(Atom):
    """Element `at` of an integer array, known only to lie in `range(extent)`."""

    __slots__ = ("array", "at")

    def __init__(self, array: Hashable, at: tuple[Index, ...], extent: int) -> None:
        self.array, self.at = array, at
        self._identify(array, at, extent)
        self.low, self.high, self.order = 0, extent - 1, (2, extent)
        self.size = 1 + sum(i.size for i in at)
        self.variables = frozenset().union(*(i.variables for i in at))

    def __repr__(self) -> str:
        return f"lookup{list(self.at)}"


class Index:
    """`const + sum(coefficient * atom for atom, coefficient in terms)`. Immutable."""

    __slots__ = ("_bounds", "_hash", "const", "terms")

    def __init__(self, terms: tuple[tuple[Atom, int], ...] = (), const: int = 0) -> None:
        self.terms, self.const = terms, const
        self._hash: int | None = None
        self._bounds: tuple[int, int] | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.terms, self.const))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.const == other.const and self.terms == other.terms

    def __repr__(self) -> str:
        parts = [f"{atom}" if k == 1 else f"{k}*{atom}" for atom, k in self.terms]
        if self.const or not parts:
            parts.append(str(self.const))
        return " + ".join(parts).replace("+ -", "- ")

    def __reduce__(self) -> Any:
        return Index, (self.terms, self.const)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, Index):
            return dot((self, other), (1, 1))
        return Index(self.terms, self.const + other) if other else self

    __radd__ = __add__

    def __sub__(self, other: Index | int) -> Index:
        return dot((self, other), (1, -1)) if isinstance(other, Index) else self + -other

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __mul__(self, n: int) -> Index:
        if n in (0, 1):
            return self if n else ZERO
        return Index(tuple([(atom, k * n) for atom, k in self.terms]), self.const * n)

    def __floordiv__(self, n: int) -> Index:
        return self if n == 1 else _floor_divide(self, n)

    def __mod__(self, n: int) -> Index:
        return dot((self, self // n), (1, -n))

    @property
    def bounds(self) -> tuple[int, int]:
        """A least and a greatest value that the expression never passes."""
        if self._bounds is None:
            self._bounds = _bounds(self)
        return self._bounds

    @property
    def size(self) -> int:
        return sum(atom.size for atom, _ in self.terms)

    @property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*[atom.variables for atom, _ in self.terms])

    @property
    def per_lane(self) -> bool:
        return any(var.per_lane for atom, _ in self.terms for var in atom.variables)

    @property
    def has_lookup(self) -> bool:
        """Whether the value depends on the contents of an array."""
        return any(
            isinstance(atom, Lookup) or (isinstance(atom, Div) and atom.numerator.has_lookup)
            for atom, _ in self.terms
        )

    def uses(self, var: Var) -> bool:
        return any(var in atom.variables for atom, _ in self.terms)

    def stride(self, var: Var) -> int | None:
        """What one step of `var` adds, or None if that is not the same for every step."""
        users = [(atom, k) for atom, k in self.terms if var in atom.variables]
        if not users:
            return 0
        return users[0][1] if len(users) == 1 and users[0][0] == var else None

    def is_multiple_of(self, n: int) -> bool:
        return self.const % n == 0 and all(k % n == 0 for _, k in self.terms)

    def substitute(self, values: Mapping[Any, Index]) -> Index:
        """The expression with some atoms replaced, simplified again."""
        parts = [_substitute(atom, values) for atom, _ in self.terms]
        return dot(parts, [k for _, k in self.terms]) + self.const

    def at(self, values: Mapping[Var, Any]) -> Any:
        """The value for given integers or arrays. Other variables, and lookups, count as 0."""
        total = self.const
        for atom, k in self.terms:
            if isinstance(atom, Div):
                total = total + k * (atom.numerator.at(values) // atom.divisor)
            elif isinstance(atom, Var):
                total = total + k * values.get(atom, 0)
        return total


ZERO = Index()


def dot(indices: Iterable[Index], weights: Iterable[int]) -> Index:
    """`sum(index * weight)`."""
    merged: dict[Atom, int] = {}
    const = 0
    for index, weight in zip(indices, weights, strict=True):
        const += index.const * weight
        for atom, k in index.terms:
            merged[atom] = merged.get(atom, 0) + k * weight
    terms = [term for term in merged.items() if term[1]]
    if len(terms) > 1:
        terms.sort(key=lambda term: term[0].order)
    return Index(tuple(terms), const)


def of(atom: Atom) -> Index:
    return Index(((atom, 1),))


def _substitute(atom: Atom, values: Mapping[Any, Index]) -> Index:
    if atom in values:
        return values[atom]
    if isinstance(atom, Div):
        return atom.numerator.substitute(values) // atom.divisor
    if isinstance(atom, Lookup):
        return of(Lookup(atom.array, tuple(i.substitute(values) for i in atom.at), atom.high + 1))
    return of(atom)


class _Addend(NamedTuple):
    part: Index
    times: int
    low: int
    high: int


def _terms(index: Index) -> list[_Addend]:
    return [_Addend(of(atom), k, atom.low, atom.high) for atom, k in index.terms]


@lru_cache(_CACHED)
def _remainders(index: Index) -> list[_Addend]:
    """The terms of a sum, with the remainders in it put together again.

    Adding up the digits of one number merges their coefficients: `8*(x % 2) + x // 2` is kept as
    `8*x - 15*(x // 2)`, which shows neither its small range nor its multiple of 8.
    """
    found = []
    finest: dict[Index, int] = {}  # per numerator, the last divisor seen: terms are sorted by it
    atoms = [atom for atom, _ in index.terms if isinstance(atom, Div)]
    for atom in sorted(atoms, key=lambda atom: -atom.size):  # the outermost first
        finer, finest[atom.numerator] = finest.get(atom.numerator, 1), atom.divisor
        x, base = atom.numerator // finer, atom.divisor // finer
        if atom.divisor % finer == 0 and x.terms:
            (lead, k), remainder = x.terms[0], x - of(atom) * base
            times = dict(index.terms).get(lead, 0) // k
            found.append(_Addend(remainder, times, 0, base - 1))
            index -= remainder * times
    return found + _terms(index)


def _reach(addends: list[_Addend], const: int) -> tuple[int, int]:
    low = high = const - sum(part.const * k for part, k, _, _ in addends)
    for _, k, least, most in addends:
        low, high = low + k * (least if k > 0 else most), high + k * (most if k > 0 else least)
    return low, high


@lru_cache(_CACHED)
def _bounds(index: Index) -> tuple[int, int]:
    low, high = _reach(_terms(index), index.const)
    divisions = [(atom, k) for atom, k in index.terms if isinstance(atom, Div)]
    if divisions:
        least, most = _reach(_remainders(index), index.const)
        low, high = max(low, least), min(high, most)
    # m * (x - n * (x // n)) lies in m * [0, n), even where the rest of the sum uses x too.
    # One such remainder is taken out at a time: to try every order would take exponentially long.
    whole = [(atom, -k // atom.divisor) for atom, k in divisions if k % atom.divisor == 0]
    rests = [
        (dot((index, atom.numerator, of(atom)), (1, -m, m * atom.divisor)), m * (atom.divisor - 1))
        for atom, m in whole
    ]
    rest, reach = min(rests, key=lambda pair: pair[0].size, default=(index, 0))
    if rest.size < index.size:
        least, most = rest.bounds
        low, high = max(low, least + min(0, reach)), min(high, most + max(0, reach))
    return low, high


@lru_cache(_CACHED)
def _floor_divide(index: Index, n: int) -> Index:
    plain = _divide(index, n, _terms)
    if plain.size <= 2 or not any(isinstance(atom, Div) for atom, _ in index.terms):
        return plain
    return min(plain, _divide(index, n, _remainders), key=_intricacy)


def _intricacy(index: Index) -> tuple[int, int]:
    return max((atom.size for atom, _ in index.terms), default=0), index.size


def _divide(index: Index, n: int, addends: Callable[[Index], list[_Addend]]) -> Index:
    def split(index: Index, n: int) -> tuple[Index, Index]:
        """`whole` and `rest` with `index == n * whole + rest`."""
        multiples = [addend for addend in addends(index) if addend.times % n == 0]
        whole = dot([a.part for a in multiples], [a.times // n for a in multiples])
        rest = index - whole * n
        return whole + rest.const // n, Index(rest.terms, rest.const % n)

    # 1. Multiples of n pass through: (n*a + b) // n == a + b // n.
    whole, rest = split(index, n)
    # 2. What stays between two multiples of n is a constant.
    low, high = rest.bounds
    if low // n == high // n:
        return whole + low // n
    # 3. A low part that cannot carry is dropped: (g*a + b) // (g*m) == a // m if 0 <= b < g.
    for g in sorted({math.gcd(a.times, n) for a in addends(rest)} - {1, n}, reverse=True):
        upper, lower = split(rest, g)
        low, high = lower.bounds
        if low // g == high // g:
            return whole + (upper + low // g) // (n // g)
    if addends is not _terms:
        return whole + _divide(rest, n, _terms)
    # 4. Divisions nest: (a // m + b) // n == (a + m*b) // (m*n).
    nested = [atom for atom, k in rest.terms if isinstance(atom, Div) and k == 1]
    if len(nested) == 1:
        (inner,) = nested
        numerator = inner.numerator + (rest - of(inner)) * inner.divisor
        return whole + numerator // (inner.divisor * n)
    return whole + of(Div(rest, n))


# Shapes


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << (max(n, 1) - 1).bit_length()


def floor_power(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def powers(least: int, most: int) -> list[int]:
    """The powers of two from `least` to `most`."""
    return [1 << k for k in range(most.bit_length()) if 1 << k >= least]


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """The strides of a gapless array whose axes lie in `order`, slowest first; C order if None."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def by_stride(strides: Sequence[int]) -> list[int]:
    """The axes, slowest first. Those of stride 0 keep their places."""
    moving = [axis for axis, stride in enumerate(strides) if stride]
    ordered = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return [next(ordered) if stride else axis for axis, stride in enumerate(strides)]


def span(shape: Sequence[int], strides: Sequence[int]) -> range:
    """The elements of memory that an array reaches, counted from its first."""
    reaches = [stride * (n - 1) for n, stride in zip(shape, strides, strict=True)]
    low, high = sum(min(0, r) for r in reaches), sum(max(0, r) for r in reaches)
    return range(low, high + 1) if all(shape) else range(0)


def flatten(index: Sequence[Index], shape: Sequence[int]) -> Index:
    """An element's position in C order."""
    return dot(index, dense_strides(shape))


def unflatten(position: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The inverse of `flatten`. A position past the end overflows the first axis longer than 1."""
    index = [ZERO] * len(shape)
    axes = [axis for axis, n in enumerate(shape) if n > 1]
    for axis in reversed(axes[1:]):
        index[axis], position = position % shape[axis], position // shape[axis]
    if axes:
        index[axes[0]] = position
    return tuple(index)


def step_of(address: Index, var: Var) -> int:
    """What a typical step of `var` adds. Two are tried, since one may be where a roll wraps."""
    values = [address.at({var: n}) for n in range(min(3, var.extent))]
    return min((b - a for a, b in zip(values, values[1:], strict=False)), key=abs, default=0)


class Digit(NamedTuple):
    """`(var // place) % extent`, and what one step of it adds to some expression."""

    place: int
    extent: int
    stride: int


def digits(index: Index, var: Var) -> list[Digit] | None:
    """Split `var` into digits, slowest first, in each of which `index` is linear.

    This recovers the shape and strides of a view. It gives None for a map that has none, such as
    a roll or a gather.
    """
    places = {1, var.extent}
    for atom, _ in index.terms:
        if isinstance(atom, Div) and atom.numerator == var.index:
            places.add(atom.divisor)
        elif atom != var and var in atom.variables:
            return None
    ordered = sorted(places, reverse=True)
    if any(upper % lower for upper, lower in zip(ordered, ordered[1:], strict=False)):
        return None
    start = index.at({})
    return [
        Digit(lower, upper // lower, index.at({var: lower}) - start)
        for upper, lower in zip(ordered, ordered[1:], strict=False)
    ]


@lru_cache(_CACHED)
def is_permutation(index: Index, size: int) -> bool:
    """Whether `index` is sure to take each value in `range(size)` once, as its variables run."""
    found: list[Digit] = []
    for var in index.variables:
        alone = index.substitute(dict.fromkeys(index.variables - {var}, ZERO))
        own = digits(alone, var)
        if own is None or (index - alone).uses(var):
            return False
        found += own
    count = 1
    for digit in sorted(found, key=lambda digit: abs(digit.stride)):
        if abs(digit.stride) != count:
            return False
        count *= digit.extent
    return count == size and lowest(index.at({}), found) == 0 and not index.has_lookup


def lowest(start: int, found: Iterable[Digit]) -> int:
    """The least value of an expression with these digits, which is `start` where all are 0."""
    return start + sum(min(0, digit.stride * (digit.extent - 1)) for digit in found)


# Masks

Mask = tuple[Index, ...]
"""Conditions that must all hold, each of the form `expression >= 0`."""

NEVER: Mask = (Index(const=-1),)


def require(mask: Mask, *conditions: Index) -> Mask:
    """`mask` and more conditions, leaving out those that bounds or a stricter one decide."""
    for condition in conditions:
        low, high = condition.bounds
        if high < 0 or mask == NEVER:
            return NEVER
        if low >= 0 or any(c.terms == condition.terms and c.const <= condition.const for c in mask):
            continue
        opposite = (condition * -1).terms
        if any(c.terms == opposite and c.const + condition.const < 0 for c in mask):
            return NEVER
        mask = (*(c for c in mask if c.terms != condition.terms), condition)
    return mask


def is_zero(*indices: Index) -> Mask:
    """For indices that are never negative."""
    return require((), *(index * -1 for index in indices))


def below(index: Index, limit: Index | int) -> Mask:
    return require((), limit - 1 - index)


def within(mask: Mask, index: Index, extent: int) -> Mask:
    """`mask`, and `0 <= index < extent`."""
    return require(mask, index, extent - 1 - index)
