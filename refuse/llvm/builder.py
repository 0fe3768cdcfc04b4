"""LLVM IR as text, and the values that write it."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from refuse.dtypes import BOOL, F32, F64, I32, DType, is_half, wrapped
from refuse.maths import values
from refuse.maths.values import Machine, Operand

_NOT_UNROLLED = '!0 = distinct !{!0, !1}\n!1 = !{!"llvm.loop.unroll.disable"}'

_INSTRUCTIONS = {  # on floats, on signed integers, and on unsigned ones
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "%": ("", "srem", "urem"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    ">": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": ("fcmp oge", "icmp sge", "icmp uge"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
}


def type_name(dtype: DType, lanes: int = 1) -> str:
    """The LLVM type. 16-bit floats travel as their bits, since no arithmetic is done on them."""
    if dtype == BOOL:
        scalar = "i1"
    else:
        scalar = "float" if dtype == F32 else "double" if dtype == F64 else f"i{dtype.itemsize * 8}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _literal(number: Any, dtype: DType) -> str:
    if dtype == BOOL:
        return "true" if number else "false"
    if is_half(dtype):
        return str(np.array(number, dtype).view(np.int16))
    if dtype in (F32, F64):
        return "0x" + struct.pack(">d", number).hex()
    return str(wrapped(int(number), dtype))


class Value(values.Value):
    """An SSA value. Each operator is one instruction."""

    __slots__ = ()
    code: Function

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __neg__(self) -> Value:
        if self.dtype.kind == "f":
            return self.code.value(f"fneg {self}", self.dtype, self.lanes)
        return 0 - self

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        a, b = self.code.align(if_true, if_false, lanes=self.lanes)
        return self.code.value(f"select {self}, {a}, {b}", a.dtype, a.lanes)

    def instruction(self, name: str, dtype: DType) -> Value:
        """A conversion instruction such as `zext` or `sitofp`."""
        text = f"{name} {self} to {type_name(dtype, self.lanes)}"
        return self.code.value(text, dtype, self.lanes)

    def convert(self, dtype: DType) -> Value:
        is_signed, grows = self.dtype.kind == "i", dtype.itemsize > self.dtype.itemsize
        if self.dtype.kind == dtype.kind == "f":
            return self.instruction("fpext" if grows else "fptrunc", dtype)
        if self.dtype.kind == "f":
            return self.instruction("fptosi" if dtype.kind == "i" else "fptoui", dtype)
        if dtype in (F32, F64):
            return self.instruction("sitofp" if is_signed else "uitofp", dtype)
        if grows or self.dtype == BOOL:
            return self.instruction("sext" if is_signed else "zext", dtype)
        if dtype.itemsize < self.dtype.itemsize:
            return self.instruction("trunc", dtype)
        return self.view(dtype)

    def view(self, dtype: DType) -> Value:
        """Another item size changes the number of lanes."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        if type_name(dtype, lanes) == self.type:
            return Value(self.code, self.name, dtype, lanes)
        return self.code.value(f"bitcast {self} to {type_name(dtype, lanes)}", dtype, lanes)

    def spread(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        if not self.name.startswith("%"):
            return Value(self.code, f"splat ({self})", self.dtype, lanes)
        vector = type_name(self.dtype, lanes)
        first = self.code.value(f"insertelement {vector} poison, {self}, i32 0", self.dtype, lanes)
        return first.pick([0] * lanes)

    def lane(self, number: int) -> Value:
        if self.lanes == 1:
            return self
        return self.code.value(f"extractelement {self}, i32 {number}", self.dtype)

    def pick(self, lanes: Sequence[int], more: Value | None = None) -> Value:
        """The given lanes of this vector followed by `more`."""
        if len(lanes) == 1 and more is None:
            return self.lane(lanes[0])
        order = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        second = f"{self.type} poison" if more is None else more
        return self.code.value(f"shufflevector {self}, {second}, {order}", self.dtype, len(lanes))


class Literal(Value):
    """A scalar whose `number` is known, so that the maths can leave out the cases it rules out."""

    __slots__ = ("number",)

    def __init__(self, code: Function, number: Any, dtype: DType) -> None:
        if dtype in (F32, F64) or is_half(dtype):
            with np.errstate(over="ignore"):
                self.number = float(dtype.type(number))
        else:
            self.number = bool(number) if dtype == BOOL else int(number)
        super().__init__(code, _literal(self.number, dtype), dtype)


class Variable:
    """A mutable value in a stack slot, which LLVM turns back into registers."""

    def __init__(self, first: Value) -> None:
        self.code, self.dtype, self.lanes = first.code, first.dtype, first.lanes
        self.slot = self.code.allocate(first.type)
        self.set(first)

    def get(self) -> Value:
        text = f"load {type_name(self.dtype, self.lanes)}, ptr {self.slot}"
        return self.code.value(text, self.dtype, self.lanes)

    def set(self, value: Value) -> None:
        self.code.emit(f"store {value.spread(self.lanes)}, ptr {self.slot}")


class Module:
    """The text of one compilation: declarations, constants and functions, each defined once."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.globals: dict[str, str] = {}

    def __str__(self) -> str:
        return "\n".join(self.globals.values()) + "\n"


class Function(values.Code):
    """The body of one function, written line by line."""

    def __init__(self, module: Module) -> None:
        self.module, self.machine = module, module.machine
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._names = 0

    def finish(self, name: str, header: str) -> None:
        """Add the function to its module. `header` is the text between `define` and the body."""
        body = "\n  ".join(self._slots + self._lines)
        self.module.globals[name] = f"define {header} {{\n  {body}\n}}"

    def fresh(self, prefix: str = "%v") -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def emit(self, text: str) -> None:
        self._lines.append(text)

    def let(self, text: str) -> str:
        """Emit an instruction whose result is no number (a pointer, say), and return its name."""
        name = self.fresh()
        self._lines.append(f"{name} = {text}")
        return name

    def value(self, text: str, dtype: DType, lanes: int = 1) -> Value:
        return Value(self, self.let(text), dtype, lanes)

    def allocate(self, type_: str) -> str:
        name = self.fresh()
        self._slots.append(f"{name} = alloca {type_}")
        return name

    def constant(self, number: Any, dtype: DType) -> Value:
        return Literal(self, number, dtype)

    def vector(self, values: Sequence[Value]) -> Value:
        """Scalars as the lanes of one value."""
        if len(values) == 1:
            return values[0]
        result = Value(self, "poison", values[0].dtype, len(values))
        for lane, value in enumerate(values):
            text = f"insertelement {result}, {value}, i32 {lane}"
            result = self.value(text, result.dtype, result.lanes)
        return result

    def binary(self, symbol: str, a: Value, b: Value) -> Value:
        name = _INSTRUCTIONS[symbol][{"f": 0, "i": 1}.get(a.dtype.kind, 2)]
        return self.value(f"{name} {a}, {b.name}", BOOL if "cmp" in name else a.dtype, a.lanes)

    def high_product(self, x: Value, y: Value) -> Value:
        bits, let = 8 * x.dtype.itemsize, self.let
        wide, shift = f"i{2 * bits}", str(bits)
        if x.lanes > 1:
            wide, shift = f"<{x.lanes} x {wide}>", f"splat ({wide} {bits})"
        product = let(f"mul {wide} {let(f'zext {x} to {wide}')}, {let(f'zext {y} to {wide}')}")
        upper = let(f"lshr {wide} {product}, {shift}")
        return self.value(f"trunc {wide} {upper} to {x.type}", x.dtype, x.lanes)

    def lookup(self, name: str, table: Sequence[int], dtype: DType, position: Value) -> Value:
        item, items = type_name(dtype), ", ".join(str(self.constant(n, dtype)) for n in table)
        self.module.globals[name] = f"@{name} = internal constant [{len(table)} x {item}] [{items}]"
        address = self.let(f"getelementptr {item}, ptr @{name}, {position}")
        return self.value(f"load {item}, ptr {address}", dtype)

    def variable(self, first: Value) -> Variable:
        return Variable(first)

    def call(self, name: str, dtype: DType, lanes: int, *args: Value) -> Value:
        """Call a function that LLVM knows, declaring it if need be."""
        result = type_name(dtype, lanes)
        signature = ", ".join(arg.type for arg in args)
        self.module.globals.setdefault(name, f"declare {result} @{name}({signature})")
        return self.value(f"call {result} @{name}({', '.join(map(str, args))})", dtype, lanes)

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        args = self.align(*operands)
        dtype, lanes = args[0].dtype, args[0].lanes
        scalar = f"{'f' if dtype.kind == 'f' else 'i'}{dtype.itemsize * 8}"
        suffix = scalar if lanes == 1 else f"v{lanes}{scalar}"
        return self.call(f"llvm.{name}.{suffix}", dtype, lanes, *args)

    def any_lane(self, condition: Value) -> Value:
        if condition.lanes == 1:
            return condition
        return self.call(f"llvm.vector.reduce.or.v{condition.lanes}i1", BOOL, 1, condition)

    def each_lane(self, function: Callable[..., Value], *operands: Value) -> Value:
        lanes = range(max(x.lanes for x in operands))
        return self.vector([function(*(x.lane(lane) for x in operands)) for lane in lanes])

    def subroutine(
        self, name: str, dtype: DType, body: Callable[..., Value], *args: Value
    ) -> Value:
        lanes = max(arg.lanes for arg in args)
        result = type_name(dtype, lanes)
        if name not in self.module.globals:
            inner = Function(self.module)
            params = [Value(inner, f"%a{k}", arg.dtype, arg.lanes) for k, arg in enumerate(args)]
            inner.emit(f"ret {body(*params)}")
            inner.finish(name, f"internal {result} @{name}({', '.join(map(str, params))}) noinline")
        return self.value(f"call {result} @{name}({', '.join(map(str, args))})", dtype, lanes)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, done = self.fresh("then"), self.fresh("done")
        self.emit(f"br {condition}, label %{then}, label %{done}")
        self.emit(f"{then}:")
        yield
        self.emit(f"br label %{done}")
        self.emit(f"{done}:")

    @contextmanager
    def while_(self, condition: Callable[[], Value], unroll: bool = True) -> Iterator[None]:
        test, body, done = self.fresh("test"), self.fresh("body"), self.fresh("done")
        self.emit(f"br label %{test}")
        self.emit(f"{test}:")
        self.emit(f"br {condition()}, label %{body}, label %{done}")
        self.emit(f"{body}:")
        yield
        if not unroll:
            self.module.globals["!0"] = _NOT_UNROLLED
        self.emit(f"br label %{test}" if unroll else f"br label %{test}, !llvm.loop !0")
        self.emit(f"{done}:")

    @contextmanager
    def loop(
        self, stop: Value, start: Operand = 0, step: Operand = 1, unroll: bool = True
    ) -> Iterator[Value]:
        """`for i in range(start, stop, step)`."""
        counter = Variable(self.align(stop, start)[1])
        with self.while_(lambda: counter.get() < stop, unroll):
            i = counter.get()
            yield i
            counter.set(i + step)

    def int32(self, number: int) -> Value:
        return self.constant(number, I32)
