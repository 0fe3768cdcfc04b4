"""Integer index expressions in a normal form, with bounds.

Every expression is `constant + sum(coefficient * atom)`. An atom is a bounded variable, a floor
division, or a value looked up in an array. `x % n` is written `x - n * (x // n)`, so splitting an
index and joining it again cancels by plain addition, and equal maps mostly compare equal.
Any of the numbers may be a size that varies.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise, product
from typing import Any, NamedTuple

from refuse import sizes as sz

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
        if self is other:
            return True
        return isinstance(other, Atom) and self._hash == other._hash and self._key == other._key


class Var(Atom):
    """A variable in `range(extent)`. One that is `per_lane` differs within a thread's vector."""

    __slots__ = ("extent", "index", "name", "per_lane")

    def __init__(self, name: str, extent: int, per_lane: bool = False) -> None:
        self.name, self.extent, self.per_lane = name, extent, per_lane
        self._identify(name, extent, per_lane)
        self.low, self.high, self.size, self.order = 0, extent - 1, 1, (0, name)
        self.variables = frozenset({self})
        self.index = Index(((self, 1),)) if sz.most(extent) > 1 else ZERO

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
        terms = tuple((atom.order, sz.rank(k)) for atom, k in numerator.terms)
        self.order = (1, terms, sz.rank(divisor), sz.rank(numerator.const))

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
        self.low, self.high, self.order = 0, extent - 1, (2, sz.rank(extent))
        self.size = 1 + sum(i.size for i in at)
        self.variables = frozenset().union(*(i.variables for i in at))

    def __repr__(self) -> str:
        return f"lookup{list(self.at)}"

    def __reduce__(self) -> Any:
        return Lookup, self._key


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
        """The hashes come first, so that no sizes are compared which might or might not differ."""
        if not isinstance(other, Index) or hash(self) != hash(other):
            return False
        return self.const == other.const and self.terms == other.terms

    def __repr__(self) -> str:
        parts = [f"{atom}" if sz.same(k, 1) else f"{k}*{atom}" for atom, k in self.terms]
        if not sz.same(self.const, 0) or not parts:
            parts.append(str(self.const))
        return " + ".join(parts).replace("+ -", "- ")

    def __reduce__(self) -> Any:
        return Index, (self.terms, self.const)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, Index):
            return dot((self, other), (1, 1))
        return Index(self.terms, self.const + other)

    __radd__ = __add__

    def __sub__(self, other: Index | int) -> Index:
        return dot((self, other), (1, -1)) if isinstance(other, Index) else self + -other

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __mul__(self, n: int) -> Index:
        if type(n) is int and n in (0, 1):
            return self if n else ZERO
        return Index(tuple([(atom, k * n) for atom, k in self.terms]), self.const * n)

    def __floordiv__(self, n: int) -> Index:
        return self if sz.same(n, 1) else _floor_divide(self, n)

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

    def has_stride(self, var: Var, *strides: int) -> bool:
        """Whether it is sure to have one of these."""
        own = self.stride(var)
        return not sz.varies(own) and own in strides

    def is_multiple_of(self, n: int) -> bool:
        return sz.is_multiple(self.const, n) and all(sz.is_multiple(k, n) for _, k in self.terms)

    def substitute(self, values: Mapping[Any, Index]) -> Index:
        """The expression with some atoms replaced, simplified again."""
        parts = [_substitute(atom, values) for atom, _ in self.terms]
        return dot(parts, [k for _, k in self.terms]) + self.const

    def at(self, values: Mapping[Var, Any], size: Callable[[int], int] = lambda n: n) -> Any:
        """The value for given integers or arrays. Other variables, and lookups, count as 0."""
        total = size(self.const)
        for atom, k in self.terms:
            if isinstance(atom, Div):
                total = total + size(k) * (atom.numerator.at(values, size) // size(atom.divisor))
            elif isinstance(atom, Var):
                total = total + size(k) * values.get(atom, 0)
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
    terms = [term for term in merged.items() if type(term[1]) is not int or term[1]]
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
        if sz.is_multiple(atom.divisor, finer) and (x := atom.numerator // finer).terms:
            base = atom.divisor // finer
            (lead, k), remainder = x.terms[0], x - of(atom) * base
            times, _ = sz.split(dict(index.terms).get(lead, 0), k)
            found.append(_Addend(remainder, times, 0, base - 1))
            index -= remainder * times
    return found + _terms(index)


def _reach(addends: list[_Addend], const: int) -> tuple[int, int]:
    low = high = const - sum(part.const * k for part, k, _, _ in addends)
    for _, k, least, most in addends:
        if sz.least(k) >= 0:
            low, high = low + k * least, high + k * most
        elif sz.most(k) <= 0:
            low, high = low + k * most, high + k * least
        else:
            corners = product((sz.least(k), sz.most(k)), (sz.least(least), sz.most(most)))
            ends = [x * y for x, y in corners]
            low, high = low + min(ends), high + max(ends)
    return low, high


@lru_cache(_CACHED)
def _bounds(index: Index) -> tuple[int, int]:
    low, high = _reach(_terms(index), index.const)
    divisions = [(atom, k) for atom, k in index.terms if isinstance(atom, Div)]
    if divisions:
        least, most = _reach(_remainders(index), index.const)
        low, high = sz.tighter(low, least, max), sz.tighter(high, most, min)
    # m * (x - n * (x // n)) lies in m * [0, n), even where the rest of the sum uses x too.
    # One such remainder is taken out at a time: to try every order would take exponentially long.
    whole = [(atom, -k // atom.divisor) for atom, k in divisions if sz.is_multiple(k, atom.divisor)]
    rests = [
        (dot((index, atom.numerator, of(atom)), (1, -m, m * atom.divisor)), m, atom.divisor)
        for atom, m in whole
    ]
    rest, m, n = min(rests, key=lambda each: each[0].size, default=(index, 0, 1))
    if rest.size < index.size:
        least, most = _reach([_Addend(ZERO, 1, *rest.bounds), _Addend(ZERO, m, 0, n - 1)], 0)
        low, high = sz.tighter(low, least, max), sz.tighter(high, most, min)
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
        multiples = [addend for addend in addends(index) if sz.is_multiple(addend.times, n)]
        whole = dot([a.part for a in multiples], [a.times // n for a in multiples])
        rest = index - whole * n
        carried, const = sz.split(rest.const, n)
        return whole + carried, Index(rest.terms, const)

    # 1. Multiples of n pass through: (n*a + b) // n == a + b // n.
    whole, rest = split(index, n)
    # 2. What stays between two multiples of n is a constant.
    low, high = rest.bounds
    if sz.same(low // n, high // n):
        return whole + low // n
    # 3. A low part that cannot carry is dropped: (g*a + b) // (g*m) == a // m if 0 <= b < g.
    # It must not grow on the way, or rule 5 might undo that for ever.
    factors = {sz.gcd(a.times, n) for a in addends(rest)} - {1, n}
    for g in sorted(factors, key=sz.rank, reverse=True):
        upper, lower = split(rest, g)
        low, high = lower.bounds
        if sz.same(low // g, high // g) and upper.size <= index.size:
            return whole + (upper + low // g) // (n // g)
    if addends is not _terms:
        return whole + _divide(rest, n, _terms)
    # 4. Parts of terms pass through, if rule 2 then applies: (n + 1) * a // n == a if 0 <= a < n.
    parts = [sz.split(k, n)[0] if sz.most(k) > 0 else -sz.split(-k, n)[0] for _, k in rest.terms]
    passed = dot([of(atom) for atom, _ in rest.terms], parts)
    low, high = (rest - passed * n).bounds
    if sz.same(low // n, high // n):
        return whole + passed + low // n
    # 5. Divisions nest: (a // m + b) // n == (a + m*b) // (m*n).
    nested = [atom for atom, k in rest.terms if isinstance(atom, Div) and sz.same(k, 1)]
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
    low = sum(r for r in reaches if sz.least(r) < 0 and r <= 0)
    return sz.span(low, sum(reaches) - 2 * low + 1) if all(shape) else range(0)


def variables_of(shape: Sequence[int]) -> tuple[Var, ...]:
    """A variable for each axis."""
    return tuple(Var(f"i{axis}", n) for axis, n in enumerate(shape))


def flatten(index: Sequence[Index], shape: Sequence[int]) -> Index:
    """An element's position in C order."""
    return dot(index, dense_strides(shape))


def unflatten(position: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The inverse of `flatten`. A position past the end overflows the first axis longer than 1."""
    index = [ZERO] * len(shape)
    axes = [axis for axis, n in enumerate(shape) if sz.most(n) > 1]
    for axis in reversed(axes[1:]):
        index[axis], position = position % shape[axis], position // shape[axis]
    if axes:
        index[axes[0]] = position
    return tuple(index)


def step_of(address: Index, var: Var) -> int:
    """What a typical step of `var` adds. Two are tried, since one may be where a roll wraps."""
    values = [address.at({var: n}, sz.estimate) for n in range(min(3, sz.most(var.extent)))]
    step = min((b - a for a, b in zip(values, values[1:], strict=False)), key=abs, default=0)
    ahead = (address.at({var: n}, sz.estimate) for n in (2, 4, 8) if n < sz.most(var.extent))
    return step or int(values[0] + 1 in ahead)  # packed bits step less often, but along memory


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
    places = {1: 0, var.extent: 0}  # each with the coefficient of `var // place`
    for atom, k in index.terms:
        if isinstance(atom, Div) and atom.numerator == var.index:
            places[atom.divisor] = k
        elif atom == var:
            places[1] = k
        elif var in atom.variables:
            return None
    found, stride = [], 0
    for lower, upper in pairwise(sorted(places, key=sz.rank)):
        if not sz.is_multiple(upper, lower):
            return None
        stride += places[lower]
        found.append(Digit(lower, upper // lower, stride))
        stride *= upper // lower
    return found[::-1]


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
    for digit in sorted(found, key=lambda digit: abs(sz.estimate(digit.stride))):
        if not (sz.same(digit.stride, count) or sz.same(digit.stride, -count)):
            return False
        count *= digit.extent
    return sz.same((count, lowest(index.at({}), found)), (size, 0)) and not index.has_lookup


def lowest(start: int, found: Iterable[Digit]) -> int:
    """The least value of an expression with these digits, which is `start` where all are 0."""
    return start + sum(digit.stride * (digit.extent - 1) for digit in found if digit.stride < 0)


# Masks

Mask = tuple[Index, ...]
"""Conditions that must all hold, each of the form `expression >= 0`."""

NEVER: Mask = (Index(const=-1),)


def require(mask: Mask, *conditions: Index) -> Mask:
    """`mask` and more conditions, leaving out those that bounds or a stricter one decide."""
    for condition in conditions:
        low, high = condition.bounds
        if sz.most(high) < 0 or mask == NEVER:
            return NEVER
        if sz.least(low) >= 0:
            continue
        gaps = {c: c.const - condition.const for c in mask if sz.same(c.terms, condition.terms)}
        if any(sz.most(gap) <= 0 for gap in gaps.values()):
            continue
        opposite = (condition * -1).terms
        if any(sz.same(c.terms, opposite) and sz.most(c.const + condition.const) < 0 for c in mask):
            return NEVER
        mask = (*(c for c in mask if c not in gaps or sz.least(gaps[c]) < 0), condition)
    return mask


def is_zero(*indices: Index) -> Mask:
    """For indices that are never negative."""
    return require((), *(index * -1 for index in indices))


def below(index: Index, limit: Index | int) -> Mask:
    return require((), limit - 1 - index)


def within(mask: Mask, index: Index, extent: int) -> Mask:
    """`mask`, and `0 <= index < extent`."""
    return require(mask, index, extent - 1 - index)
