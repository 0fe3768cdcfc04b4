"""WGSL as text, and the scalar values that write it.

WGSL has bool, i32, u32 and f32. Narrower integers and the bits of 16-bit floats lie in 32 bits,
and anything of 64 bits in two words, the lower first.

A shader compiler may reorder float arithmetic, and assume that it meets no NaN: `(x + y) - x`
becomes y, and `x != x` false. So arithmetic goes through the functions of `library.wgsl`, which
give it nothing to cancel, and comparisons look at the bits for NaN.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from refuse.dtypes import BOOL, F32, F64, U32, DType, is_float, unsigned, wrapped
from refuse.maths import values
from refuse.maths.floats import fabs, is_nan
from refuse.maths.values import Machine, Operand

_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_FOLDED = {"+": operator.add, "*": operator.mul}  # so that an unrolled loop's slots are literals
_OF_64_BITS = {
    "+": "add_64({0}, {1})",
    "-": "subtract_64({0}, {1})",
    "*": "multiply_64({0}, {1})",
    "/": "divide_{kind}64({0}, {1})",
    "%": "subtract_64({0}, multiply_64(divide_{kind}64({0}, {1}), {1}))",
    "<<": "shift_left_64({0}, {1}.x)",
    ">>": "shift_right_{kind}64({0}, {1}.x)",
    "<": "less_{kind}64({0}, {1})",
    ">": "less_{kind}64({1}, {0})",
    "<=": "!less_{kind}64({1}, {0})",
    ">=": "!less_{kind}64({0}, {1})",
    "==": "all({0} == {1})",
    "!=": "any({0} != {1})",
}
_BUILT_IN = {"fabs": "abs", "rint": "round", "ctpop": "countOneBits"}
_BUILT_IN |= {"smax": "max", "umax": "max", "smin": "min", "umin": "min"}


def type_name(dtype: DType) -> str:
    if dtype.itemsize == 8:
        return "vec2u"
    return {BOOL: "bool", F32: "f32"}.get(dtype, "i32" if dtype.kind == "i" else "u32")


def _literal(number: Any, dtype: DType) -> str:
    if dtype == BOOL:
        return "true" if number else "false"
    if dtype.kind == "i" and dtype.itemsize < 8:
        return f"{number}i" if number > -(2**31) else f"i32({number})"
    if dtype == F32 and 2.0**-126 <= abs(number) < 1e38:
        return f"{np.float32(number)!s}f"
    bits = int(np.array(number, dtype).view(unsigned(dtype))) if is_float(dtype) else number
    if dtype == F32:  # a literal cannot be infinite or NaN, and `x * 0.0` would be folded
        return f"hidden({bits:#x}u)"
    if dtype.itemsize == 8:
        return f"vec2u({bits % 2**32}u, {bits % 2**64 >> 32}u)"
    return f"{bits}u" if bits < 1 << 16 else f"{bits:#x}u"


class Value(values.Value):
    """A literal, if it has a `number`, and otherwise a name."""

    __slots__ = ("line", "number")
    code: Function

    def __init__(self, code: Function, name: str, dtype: DType, number: Any = None) -> None:
        super().__init__(code, name, dtype)
        self.number = number
        self.line = len(code.lines) if number is None else -1

    def __str__(self) -> str:
        return self.name

    def __neg__(self) -> Value:
        if self.number is not None:
            return self.code.constant(-self.number, self.dtype)
        return self.code.negated(self) if self.dtype == F32 else 0 - self

    def __invert__(self) -> Value:
        return self.code.let(f"!{self}", BOOL) if self.dtype == BOOL else self ^ -1

    def named(self) -> Value:
        """Arithmetic on literals alone is done by the compiler, for which overflow is an error."""
        return self if self.number is None else self.code.let(self.name, self.dtype)

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        a, b = self.code.align(if_true, if_false)
        return self.code.let(f"select({b}, {a}, {self})", a.dtype)

    def convert(self, dtype: DType) -> Value:
        code, source = self.code, self.dtype
        if source == dtype:
            return self
        if self.number is not None and not (is_float(source) or is_float(dtype)):
            return code.constant(self.number, dtype)
        x = self.named()
        if F64 in (source, dtype):
            return code.let(f"{'f64_of_f32' if dtype == F64 else 'f32_of_f64'}({x})", dtype)
        if source.itemsize == 8 and dtype == F32:
            return code.let(f"f32_of_{source.kind}64({x})", F32)
        if source.itemsize == 8:
            return x.view(dtype) if dtype.itemsize == 8 else code.let(f"{x}.x", U32).convert(dtype)
        if dtype.itemsize < 8:
            return code.wrap(f"{type_name(dtype)}({x})", dtype)
        if source == F32:
            return code.let(f"i64_of_f32({x})", dtype)
        upper = f"u32({x} >> 31u)" if source.kind == "i" else "0u"
        return code.let(f"vec2u(u32({x}), {upper})", dtype)

    def view(self, dtype: DType) -> Value:
        if type_name(dtype) == type_name(self.dtype):
            return self if dtype == self.dtype else Value(self.code, self.named().name, dtype)
        return self.code.wrap(f"bitcast<{type_name(dtype)}>({self.named()})", dtype)


class Variable:
    def __init__(self, first: Value) -> None:
        self.code, self.dtype, self.name = first.code, first.dtype, first.code.fresh()
        self.code.emit(f"var {self.name} = {first};")

    def get(self) -> Value:
        return self.code.let(self.name, self.dtype)

    def set(self, value: Value) -> None:
        self.code.emit(f"{self.name} = {value};")


class Shader(Machine):
    """Its `fma` may round twice."""

    has_exp2, has_fma, has_f64 = True, False, False

    def exp2(self, x: Any) -> values.Value:
        return is_nan(x).select(x, x.code.call("exp2", x))  # SwiftShader's loses a NaN

    def reciprocal(self, x: Any) -> Value:
        return x.code.call("reciprocal", x)

    def rsqrt(self, x: Any, subnormals: bool = True) -> Value:
        return x.code.call("inverseSqrt", x)

    def divide(self, x: Any, y: Any) -> Value:
        factor = (fabs(y) > 2.0**126).select(0.25, y.code.constant(1.0, y.dtype))
        return x * factor * self.reciprocal(y * factor)  # which would otherwise be subnormal


class Function(values.Code):
    """The body of one function, written line by line. A module's `definitions` are shared."""

    machine = Shader()

    def __init__(self, definitions: dict[str, str]) -> None:
        self.definitions = definitions
        self.lines: list[str] = []
        self._made_by: dict[str, str] = {}  # the function, of each value that an `fma` has made
        self._depth, self._names = 1, count()

    def fresh(self) -> str:
        return f"v{next(self._names)}"

    def emit(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def let(self, text: str, dtype: DType) -> Value:
        name = self.fresh()
        self.emit(f"let {name} = {text};")
        return Value(self, name, dtype)

    def wrap(self, text: str, dtype: DType) -> Value:
        """`let`, for a result that may have more bits than a narrow type has."""
        is_narrow = dtype.itemsize < 4 and dtype != BOOL
        if is_narrow:
            text = f"extractBits({text}, 0u, {8 * dtype.itemsize}u)"
        return self.let(text, dtype)

    @contextmanager
    def braces(self, header: str) -> Iterator[None]:
        self.emit(f"{header} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.emit("}")

    def constant(self, number: Any, dtype: DType) -> Value:
        if is_float(dtype):
            with np.errstate(over="ignore"):
                number = float(dtype.type(number))
        elif dtype != BOOL:
            number = wrapped(int(number), dtype)
            number = number if dtype.kind == "i" else number % 256**dtype.itemsize
        return Value(self, _literal(number, dtype), dtype, number)

    def binary(self, symbol: str, a: Value, b: Value) -> Any:
        dtype, result = a.dtype, BOOL if symbol in _COMPARISONS else a.dtype
        if a.number is not None and b.number is not None:
            if symbol in _FOLDED and dtype.kind in "iu":
                return self.constant(_FOLDED[symbol](a.number, b.number), dtype)
            a = a.named()
        if dtype == F32:
            return self._compare(symbol, a, b) if result == BOOL else self._of_floats(symbol, a, b)
        if dtype.itemsize == 8 and symbol in _OF_64_BITS:
            return self.let(_OF_64_BITS[symbol].format(a, b, kind=dtype.kind), result)
        if dtype == BOOL and symbol not in ("&", "|", "==", "!="):
            return self.binary(symbol.replace("^", "!="), a.convert(U32), b.convert(U32))
        if symbol == "%" and dtype.kind == "i":  # Vulkan leaves that of a negative number undefined
            return a - a // b * b
        b = b.convert(U32) if symbol in ("<<", ">>") else b
        text, may_grow = f"{a} {symbol} {b}", symbol in ("+", "-", "*", "<<")
        return self.wrap(text, result) if may_grow else self.let(text, result)

    def _of_floats(self, symbol: str, a: Value, b: Value) -> Value:
        if symbol == "/":
            return self.call("divide", a, b)
        if symbol == "*":
            return self._rounded("multiply", a, b)
        if a.line < b.line:  # the later value may be made of the earlier, so it is the one to hide
            return self._rounded("add" if symbol == "+" else "subtract_from", b, self._term(a))
        return self._rounded("add", a, self._term(b) if symbol == "+" else -b)

    def negated(self, x: Value) -> Value:
        return self.let(f"-{self._term(x)}", F32)

    def _rounded(self, name: str, *args: Value) -> Value:
        result = self.call(name, *args)
        self._made_by[result.name] = name
        return result

    def _term(self, x: Value) -> Value:
        """What to add in place of x, so that the two sums are not reordered as one."""
        return self.call("whole", x) if x.name in self._made_by else x

    def _compare(self, symbol: str, a: Value, b: Value) -> Value:
        doubtful = dict.fromkeys(x.name for x in (a, b) if x.number is None or math.isnan(x.number))
        test = f"({a} {symbol} {b})"
        if symbol != "!=":
            return self.let(" & ".join([test, *(f"!is_nan({x})" for x in doubtful)]), BOOL)
        nans = [f"is_nan({x})" for x in doubtful]
        return self.let(" | ".join(nans if a is b else [test, *nans]), BOOL)

    def call(self, name: str, *args: Value) -> Value:
        """A function of WGSL's or of the library's, whose result has its first operand's type."""
        if all(x.number is not None for x in args):
            args = args[0].named(), *args[1:]
        return self.let(f"{name}({', '.join(map(str, args))})", args[0].dtype)

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        x, *others = self.align(*operands)
        if name == "sqrt":
            return self.call("square_root", x)
        if name == "fma":
            y, z = others
            is_product = self._made_by.get(z.name) == "multiply"  # which has no terms to reorder
            return self._rounded("fma", x, y, z if is_product else self._term(z))
        if x.dtype.itemsize < 8:
            return self.call(_BUILT_IN.get(name, name), x, *others)
        if name == "ctpop":
            return self.let(f"vec2u(countOneBits({x}.x) + countOneBits({x}.y), 0u)", x.dtype)
        (y,) = others
        return (x > y if _BUILT_IN[name] == "max" else x < y).select(x, y)

    def high_product(self, x: Value, y: Value) -> Value:
        bits = unsigned(x.dtype)
        name = "high_product" if bits == U32 else "high_product_64"
        return self.call(name, x.convert(bits), y.convert(bits)).view(x.dtype)

    def lookup(self, name: str, table: Sequence[int], dtype: DType, position: Value) -> Value:
        items = ", ".join(self.constant(n, dtype).name for n in table)
        self.definitions[name] = f"var<private> {name} = array({items});"
        return self.let(f"{name}[{position}]", dtype)

    def subroutine(self, name: str, dtype: DType, body: Callable[..., Any], *args: Value) -> Value:
        if name not in self.definitions:
            inner = Function(self.definitions)
            parameters = [Value(inner, f"a{k}", x.dtype) for k, x in enumerate(args)]
            inner.emit(f"return {body(*parameters)};")
            listed = ", ".join(f"{x}: {type_name(x.dtype)}" for x in parameters)
            header = f"fn {name}({listed}) -> {type_name(dtype)} {{"
            self.definitions[name] = "\n".join([header, *inner.lines, "}"])
        return self.let(f"{name}({', '.join(map(str, args))})", dtype)

    def variable(self, first: Value) -> Variable:
        return Variable(first)

    def when(self, condition: Value) -> Any:
        return self.braces(f"if {condition}")

    @contextmanager
    def while_(self, condition: Callable[[], Any]) -> Iterator[None]:
        with self.braces("loop"):
            self.emit(f"if !{condition()} {{ break; }}")
            yield


@cache
def _library() -> dict[str, str]:
    """Each function by its name, with the comment above it."""
    source = Path(__file__).with_name("library.wgsl").read_text("utf-8")
    return {x[1]: x[0] for x in re.finditer(r"(?ms)^(?:// [^\n]*\n)*fn (\w+).*?^}", source)}


def library_for(text: str) -> list[str]:
    """The functions of `library.wgsl` that some text calls, and those that they call."""
    needed: set[str] = set()
    while text:
        called = set(re.findall(r"(\w+)\(", text))
        new = (called & _library().keys()) - needed
        needed |= new
        text = "".join(_library()[name] for name in new)
    return [source for name, source in _library().items() if name in needed]
