"""Arithmetic at twice the precision, for the few steps whose rounding would be magnified."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

from refuse.maths.floats import fma, pieces, residual
from refuse.maths.values import Operand, Value


@dataclass(frozen=True)
class Pair:
    """The number `high + low`, where low is about as small as the rounding error of high."""

    high: Value
    low: Value

    def __add__(self, other: Pair) -> Pair:
        total = exact_sum(self.high, other.high)
        return Pair(total.high, total.low + (self.low + other.low))

    def __mul__(self, other: Pair) -> Pair:
        product = exact_product(self.high, other.high)
        low = fma(self.high, other.low, fma(self.low, other.high, product.low))
        return Pair(product.high, low)

    def __truediv__(self, other: Pair) -> Pair:
        inverse = 1.0 / other.high
        quotient = self.high * inverse
        rest = residual(-quotient, other.high, self.high) + fma(-quotient, other.low, self.low)
        return Pair(quotient, rest * inverse)

    def rounded(self) -> Value:
        return self.high + self.low


def as_pair(x: Value) -> Pair:
    return Pair(x, x.code.constant(0.0, x.dtype))


def constant_pair(number: Fraction, like: Value) -> Pair:
    high, low = (like.code.constant(piece, like.dtype) for piece in pieces(number, like.dtype))
    return Pair(high, low)


def exact_sum(a: Value, b: Operand) -> Pair:
    total = a + b
    b_part = total - a
    a_part = total - b_part
    return Pair(total, (a - a_part) + (b - b_part))


def exact_product(a: Value, b: Value) -> Pair:
    product = a * b
    return Pair(product, residual(a, b, -product))
