"""`Size`: a polynomial that behaves as an `int`, and so goes wherever the compiler takes one."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from refuse.sizes import polynomial as poly
from refuse.sizes.polynomial import Terms


def terms_of(number: Any) -> Terms:
    return number.terms if type(number) is Size else poly.constant(int(number))


def _arithmetic(function: Callable[[Any, Any], Any], exact: Any = None) -> tuple[Any, Any]:
    """An operator and its reflection. `exact(region, a, b)` does it on integers, if it can."""

    def apply(size: Size, other: Any, reflected: bool = False) -> Any:
        region, kind = size.region, type(other)
        is_integer = kind is int or kind is bool or (kind is Size and other.region is region)
        if exact and is_integer and not region.is_closed:
            result = exact(region, other, size) if reflected else exact(region, size, other)
            if result is not NotImplemented:
                return result
        if kind is not Size and (not issubclass(kind, int | float) or issubclass(kind, np.generic)):
            return NotImplemented
        if kind is Size and other.region.is_closed and not region.is_closed:
            return apply(size, int(other), reflected)
        is_inverse = function is operator.pow and not reflected and kind is int and other < 0
        gives_float = kind is float or function is operator.truediv or is_inverse
        if gives_float and region.as_scalar:
            own = region.as_scalar(size)
        else:
            own = int(size)
            if kind is Size:
                other = int(other)
        return function(other, own) if reflected else function(own, other)

    return apply, lambda size, other: apply(size, other, reflected=True)


def _add(region: Any, a: Any, b: Any) -> Any:
    a, b = (a, b) if type(a) is Size else (b, a)
    return a if type(b) is int and b == 0 else region.size(poly.add(a.terms, terms_of(b)))


def _subtract(region: Any, a: Any, b: Any) -> Any:
    return a if type(b) is int and b == 0 else region.size(poly.add(terms_of(a), terms_of(b), -1))


def _multiply(region: Any, a: Any, b: Any) -> Any:
    a, b = (a, b) if type(a) is Size else (b, a)
    if type(b) is Size:
        return region.size(poly.multiply(a.terms, b.terms))
    if b == 0:
        return 0
    return a if b == 1 else Size(poly.scale(a.terms, b), region)


def _floor_divide(region: Any, a: Any, b: Any) -> Any:
    if b > 0:
        return region.floor(a, b)
    if b < 0:
        return region.floor(-a, -b)
    raise ZeroDivisionError("integer division or modulo by zero")


def _power(region: Any, base: Any, exponent: Any) -> Any:
    is_small = type(exponent) is int and 0 <= exponent <= 8
    return math.prod([base] * exponent) if is_small else NotImplemented


def _shift(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda _, a, b: function(a, 1 << b) if type(b) is int else NotImplemented


def _low_bits(region: Any, a: Any, b: Any) -> Any:
    a, b = (a, b) if type(a) is Size else (b, a)
    return a % (b + 1) if type(b) is int and b >= 0 and b & (b + 1) == 0 else NotImplemented


def _comparison(function: Callable[[Any, Any], bool]) -> Callable[[Size, Any], Any]:
    def compare(size: Size, other: Any) -> Any:
        kind = type(other)
        if issubclass(kind, np.integer) or (kind is float and other.is_integer()):
            other, kind = int(other), int
        if issubclass(kind, float):  # only the integers on each side of it count
            if not math.isfinite(other):
                return function(0, other)
            return function(2 * size, math.floor(other) + math.ceil(other))
        if kind is not Size and not issubclass(kind, int):
            return NotImplemented
        if kind is Size and size.region is other.region and size.key == other.key:
            return function(0, 0)
        gap = size - other
        if type(gap) is not Size:
            return function(gap, 0)
        if function in (operator.eq, operator.ne):
            return gap.region.ask(gap, is_equality=True) == (function is operator.eq)
        is_above = gap.region.ask(gap if function in (operator.ge, operator.lt) else gap - 1)
        return is_above == (function in (operator.ge, operator.gt))

    return compare


def _with_number(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda size, *args, **kwargs: function(size.region.number(size), *args, **kwargs)


class Size:
    """An integer that varies from call to call. Its `region` answers questions about it.

    It only claims to be an `int`: `range` and NumPy would read a true one without our knowing.
    """

    __slots__ = ("_hash", "key", "region", "terms")

    def __init__(self, terms: Terms, region: Any) -> None:
        self.terms, self.region, self.key = terms, region, frozenset(terms.items())
        self._hash = 0

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def _is_shown_to_user(self, others: tuple[str, ...] = ()) -> bool:
        """Whether the caller of one of our methods is code that takes this for an `int`."""
        if not (self.region.as_scalar or self.region.is_closed):
            return False
        return not sys._getframe(2).f_globals.get("__name__", "").startswith(("refuse.", *others))

    def __hash__(self) -> int:
        """As the number, for a user: or `n in {4, 8}` would be false, under no guard.

        einops hashes a shape only to cache what it works out from it, which holds for a size too.
        """
        if self._is_shown_to_user(others=("einops.",)):
            return hash(int(self))
        if not self._hash:  # -1 hashes as -2 does, which would lead to comparing two sizes
            minus_ones = frozenset([monomial for monomial, k in self.terms.items() if k == -1])
            self._hash = hash((self.key, minus_ones, self.region.serial))
        return self._hash

    def __repr__(self) -> str:
        return self.region.shown(self, "") if self._is_shown_to_user() else self.text

    def __format__(self, spec: str) -> str:
        return self.region.shown(self, spec) if self._is_shown_to_user() else self.text

    @property
    def text(self) -> str:
        """As in `3*rows + 1`."""
        divisor, parts = poly.denominator(self.terms), []
        for monomial in sorted(self.terms, key=poly.rank, reverse=True):
            k, names = self.terms[monomial] * divisor, "*".join(map(self.region.name, monomial))
            parts.append({1: names, -1: f"-{names}"}.get(k, f"{k}*{names}") if names else str(k))
        text = " + ".join(parts).replace("+ -", "- ")
        text = f"({text})" if len(parts) > 1 else text
        return f"{text}/{divisor}" if divisor > 1 else text

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        return memo[Size](self) if Size in memo else self  # see `replaced`

    def __copy__(self) -> Size:
        return self

    def __reduce__(self) -> Any:
        return int, (int(self),)

    # Integer arithmetic stays a polynomial. Arithmetic that gives a float is left to the host.

    __add__, __radd__ = _arithmetic(operator.add, _add)
    __sub__, __rsub__ = _arithmetic(operator.sub, _subtract)
    __mul__, __rmul__ = _arithmetic(operator.mul, _multiply)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, _floor_divide)
    __mod__, __rmod__ = _arithmetic(operator.mod, lambda region, a, b: a - a // b * b)
    __divmod__, __rdivmod__ = _arithmetic(divmod, lambda region, a, b: (a // b, a % b))
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __pow__, __rpow__ = _arithmetic(operator.pow, _power)
    __lshift__, __rlshift__ = _arithmetic(operator.lshift, _shift(operator.mul))
    __rshift__, __rrshift__ = _arithmetic(operator.rshift, _shift(operator.floordiv))
    __and__, __rand__ = _arithmetic(operator.and_, _low_bits)
    __or__, __ror__ = _arithmetic(operator.or_)
    __xor__, __rxor__ = _arithmetic(operator.xor)

    def __neg__(self) -> Any:
        return self * -1

    def __invert__(self) -> Any:
        return -1 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    __pos__ = __floor__ = __ceil__ = __copy__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if self.region.as_scalar:
            return self.region.as_scalar(self).__array_ufunc__(ufunc, method, *inputs, **kwargs)
        return getattr(ufunc, method)(*(int(x) if x is self else x for x in inputs), **kwargs)

    # A comparison that bounds cannot decide becomes a guard.

    __eq__, __ne__ = map(_comparison, (operator.eq, operator.ne))
    __lt__, __le__ = map(_comparison, (operator.lt, operator.le))
    __gt__, __ge__ = map(_comparison, (operator.gt, operator.ge))

    def __bool__(self) -> bool:
        return self != 0

    # The rest needs the number itself.

    __index__ = __trunc__ = _with_number(int)
    __float__, __round__ = _with_number(float), _with_number(round)
    __array__ = _with_number(np.asarray)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return getattr(int(self), name)
