"""Typed values that write code through Python's operators, in whichever language their `Code` has.

A value is a scalar or a short vector of lanes. A scalar or a Python number that meets a vector is
spread over its lanes, so a function written with them serves any width.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, Self, TypeAlias

from refuse.dtypes import F32, I32, DType

Operand: TypeAlias = "Value | float | int"


def _operator(symbol: str) -> Callable[..., Any]:
    return lambda self, other: self.code.binary(symbol, *self.code.align(self, other))


def _reflected(symbol: str) -> Callable[..., Any]:
    return lambda self, other: self.code.binary(symbol, *self.code.align(other, self))


class Value:
    """A value that is assigned once. Floats follow IEEE 754, and `//` and `%` truncate, as in C."""

    __slots__ = ("code", "dtype", "lanes", "name")
    number: Any = None  # what it is, if it is a literal

    def __init__(self, code: Code, name: str, dtype: DType, lanes: int = 1) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the kernel runs: use select()")

    __add__ = __radd__ = _operator("+")
    __mul__ = __rmul__ = _operator("*")
    __and__ = __rand__ = _operator("&")
    __or__ = __ror__ = _operator("|")
    __xor__ = __rxor__ = _operator("^")
    __sub__, __rsub__ = _operator("-"), _reflected("-")
    __truediv__, __rtruediv__ = _operator("/"), _reflected("/")
    __floordiv__, __mod__ = _operator("/"), _operator("%")
    __lshift__, __rlshift__, __rshift__ = _operator("<<"), _reflected("<<"), _operator(">>")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("<", "<=", ">", ">="))
    equals, differs = _operator("=="), _operator("!=")

    def __neg__(self) -> Self:
        raise NotImplementedError

    def __invert__(self) -> Self:
        return self ^ -1

    def select(self, if_true: Operand, if_false: Operand) -> Self:
        """Choose by this bool. At least one of the choices must be a Value."""
        raise NotImplementedError

    def convert(self, dtype: DType) -> Self:
        """As in C: an integer wraps, and a float must lie in the range of its new integer type."""
        raise NotImplementedError

    def view(self, dtype: DType) -> Self:
        """The same bits as `dtype`."""
        raise NotImplementedError

    def spread(self, lanes: int) -> Self:
        """A scalar in every one of `lanes`."""
        return self


class Variable(Protocol):
    def get(self) -> Value: ...
    def set(self, value: Any) -> None: ...


class Machine:
    """What arithmetic may ask of a processor. The defaults suit any that lacks the instruction."""

    has_exp2 = False  # whether `exp2` below exists. Without it, maths functions use a polynomial.
    has_log2 = False  # and `log2`
    divides_slowly = False  # whether f32 `/` and `sqrt` take many steps and a branch in each lane
    packs_bytes = False  # whether its only vectors of bytes are words of four
    has_fma = True  # whether `fma` is sure to round only once
    has_f64 = True

    def exp2(self, x: Any) -> Value:
        """f32 `2**x` within 2 ulp, with subnormal results flushed to zero."""
        raise NotImplementedError

    def log2(self, x: Any, subnormals: bool = True) -> Value:
        """f32 `log2(x)` within 2**-22, or within that share of a result beyond 1."""
        raise NotImplementedError

    def sqrt(self, x: Any) -> Value:
        """f32 `sqrt(x)` within 2 ulp."""
        return x.code.intrinsic("sqrt", x)

    def reciprocal(self, x: Any) -> Value:
        """f32 `1 / x` within 1 ulp. Subnormal operands and results may be flushed to zero."""
        return 1.0 / x

    def rsqrt(self, x: Any, subnormals: bool = True) -> Value:
        """f32 `1 / sqrt(x)` within 2 ulp. It may be quicker if `x` cannot be subnormal."""
        return 1.0 / x.code.intrinsic("sqrt", x)

    def divide(self, x: Any, y: Any) -> Value:
        """f32 `x / y` within 2 ulp, over the whole range."""
        return x / y

    def saturate(self, x: Any) -> Value:
        """The f32 from 0 to 1 that is nearest to x. NaN gives either end."""
        positive = x.code.intrinsic("smax", x.view(I32), 0)
        return x.code.intrinsic("smin", positive, 127 << 23).view(F32)

    def to_int32(self, x: Any) -> Value | None:
        """An f32 truncated and clamped, and 0 for NaN, if that is one instruction."""
        return None

    def has_conversion(self, half: DType) -> bool:
        """Whether one instruction converts between f32 and this 16-bit float."""
        return False


class Code:
    """The body of a function that is being written. These are all that the maths asks of it."""

    machine: Machine

    def constant(self, number: Any, dtype: DType) -> Value:
        raise NotImplementedError

    def binary(self, symbol: str, a: Any, b: Any) -> Value:
        """One of C's operators, on values of one type."""
        raise NotImplementedError

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        """What `llvm.<name>` computes, for those whose operands and result have one type."""
        raise NotImplementedError

    def high_product(self, x: Any, y: Any) -> Value:
        """The upper half of the unsigned product."""
        raise NotImplementedError

    def lookup(self, name: str, table: Sequence[int], dtype: DType, position: Any) -> Value:
        """`table[position]`, for a scalar position. The table is defined once per `name`."""
        raise NotImplementedError

    def subroutine(self, name: str, dtype: DType, body: Callable[..., Any], *args: Any) -> Value:
        """Call `body` out of line: for long or rare paths. It is defined once per `name`."""
        raise NotImplementedError

    def variable(self, first: Any) -> Variable:
        raise NotImplementedError

    def when(self, condition: Any) -> AbstractContextManager[None]:
        """Run the enclosed code only if a scalar bool holds."""
        raise NotImplementedError

    def while_(self, condition: Callable[[], Any]) -> AbstractContextManager[None]:
        """Repeat the enclosed code. `condition` is called once, to emit the test."""
        raise NotImplementedError

    def any_lane(self, condition: Any) -> Value:
        return condition

    def each_lane(self, function: Callable[..., Any], *operands: Any) -> Value:
        """Apply a function of scalars to every lane."""
        return function(*operands)

    def align(self, *operands: Operand, lanes: int = 1) -> list[Any]:
        """The operands with one number of lanes, and Python numbers in the Values' dtype."""
        values = [x for x in operands if isinstance(x, Value)]
        dtype, lanes = values[0].dtype, max(lanes, *(x.lanes for x in values))
        typed = (x if isinstance(x, Value) else self.constant(x, dtype) for x in operands)
        return [x.spread(lanes) for x in typed]
