"""LLVM IR as text, and typed values that write it through Python's operators.

A value is a scalar or a short vector of lanes. A scalar or a Python number that meets a vector is
spread over its lanes, so code written here serves any width.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from refuse.dtypes import BOOL, F32, F64, I32, DType, is_half, wrapped

Operand: TypeAlias = "Value | float | int"

_NOT_UNROLLED = '!0 = distinct !{!0, !1}\n!1 = !{!"llvm.loop.unroll.disable"}'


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
    if dtype in (F32, F64) or is_half(dtype):
        with np.errstate(over="ignore"):
            rounded = dtype.type(number)
        if is_half(dtype):
            return str(np.asarray(rounded).view(np.int16))
        return "0x" + struct.pack(">d", float(rounded)).hex()
    return str(wrapped(int(number), dtype))


def _arithmetic(on_floats: str, on_signed: str, on_unsigned: str = "") -> Callable[..., Value]:
    def method(self: Value, other: Operand) -> Value:
        a, b = self.code.align(self, other)
        name = {"f": on_floats, "i": on_signed}.get(a.dtype.kind, on_unsigned or on_signed)
        dtype = BOOL if "cmp" in name else a.dtype
        return self.code.value(f"{name} {a}, {b.name}", dtype, a.lanes)

    return method


def _reflected(method: Callable[..., Value]) -> Callable[..., Value]:
    return lambda self, other: method(self.code.constant(other, self.dtype), self)


class Value:
    """An SSA value. Each operator is one instruction: `//` and `%` truncate, as LLVM's do."""

    __slots__ = ("code", "dtype", "lanes", "name")

    def __init__(self, code: Function, name: str, dtype: DType, lanes: int = 1) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the kernel runs: use select()")

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__ = _arithmetic("fsub", "sub")
    __truediv__ = _arithmetic("fdiv", "")
    __floordiv__ = _arithmetic("", "sdiv", "udiv")
    __mod__ = _arithmetic("", "srem", "urem")
    __and__ = __rand__ = _arithmetic("", "and")
    __or__ = __ror__ = _arithmetic("", "or")
    __xor__ = __rxor__ = _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl")
    __rshift__ = _arithmetic("", "ashr", "lshr")
    __lt__ = _arithmetic("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _arithmetic("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _arithmetic("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _arithmetic("fcmp oge", "icmp sge", "icmp uge")
    equals = _arithmetic("fcmp oeq", "icmp eq")
    differs = _arithmetic("fcmp une", "icmp ne")
    __rsub__ = _reflected(__sub__)
    __rtruediv__ = _reflected(__truediv__)
    __rlshift__ = _reflected(__lshift__)

    def __neg__(self) -> Value:
        if self.dtype.kind == "f":
            return self.code.value(f"fneg {self}", self.dtype, self.lanes)
        return 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        """Choose by this bool. At least one of the choices must be a Value."""
        a, b = self.code.align(if_true, if_false, lanes=self.lanes)
        return self.code.value(f"select {self}, {a}, {b}", a.dtype, a.lanes)

    def instruction(self, name: str, dtype: DType) -> Value:
        """A conversion instruction such as `zext` or `sitofp`."""
        text = f"{name} {self} to {type_name(dtype, self.lanes)}"
        return self.code.value(text, dtype, self.lanes)

    def view(self, dtype: DType) -> Value:
        """The same bits as `dtype`. Another item size changes the number of lanes."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        if type_name(dtype, lanes) == self.type:
            return Value(self.code, self.name, dtype, lanes)
        return self.code.value(f"bitcast {self} to {type_name(dtype, lanes)}", dtype, lanes)

    def spread(self, lanes: int) -> Value:
        """A scalar in every one of `lanes`."""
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


class Machine:
    """What arithmetic may ask of a processor. The defaults suit any that lacks the instruction."""

    # Whether `exp2` below exists. Without it, maths functions use a polynomial.
    has_exp2 = False

    def exp2(self, x: Value) -> Value:
        """f32 `2**x` within 2 ulp, with subnormal results flushed to zero."""
        raise NotImplementedError

    def reciprocal(self, x: Value) -> Value:
        """f32 `1 / x` within 1 ulp. Subnormal operands and results may be flushed to zero."""
        return 1.0 / x

    def rsqrt(self, x: Value, subnormals: bool = True) -> Value:
        """f32 `1 / sqrt(x)` within 2 ulp. It may be quicker if `x` cannot be subnormal."""
        return 1.0 / x.code.intrinsic("sqrt", x)

    def divide(self, x: Value, y: Value) -> Value:
        """f32 `x / y` within 2 ulp, over the whole range."""
        return x / y

    def has_conversion(self, half: DType) -> bool:
        """Whether LLVM converts between f32 and this 16-bit float without calling a library."""
        return False


class Module:
    """The text of one compilation: declarations, constants and functions, each defined once."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.globals: dict[str, str] = {}

    def __str__(self) -> str:
        return "\n".join(self.globals.values()) + "\n"


class Function:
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
        return Value(self, _literal(number, dtype), dtype)

    def vector(self, values: Sequence[Value]) -> Value:
        """Scalars as the lanes of one value."""
        if len(values) == 1:
            return values[0]
        result = Value(self, "poison", values[0].dtype, len(values))
        for lane, value in enumerate(values):
            text = f"insertelement {result}, {value}, i32 {lane}"
            result = self.value(text, result.dtype, result.lanes)
        return result

    def align(self, *operands: Operand, lanes: int = 1) -> list[Value]:
        """The operands with one number of lanes, and Python numbers in the Values' dtype."""
        values = [x for x in operands if isinstance(x, Value)]
        dtype, lanes = values[0].dtype, max(lanes, *(x.lanes for x in values))
        typed = (x if isinstance(x, Value) else self.constant(x, dtype) for x in operands)
        return [x.spread(lanes) for x in typed]

    def call(self, name: str, dtype: DType, lanes: int, *args: Value) -> Value:
        """Call a function that LLVM knows, declaring it if need be."""
        result = type_name(dtype, lanes)
        signature = ", ".join(arg.type for arg in args)
        self.module.globals.setdefault(name, f"declare {result} @{name}({signature})")
        return self.value(f"call {result} @{name}({', '.join(map(str, args))})", dtype, lanes)

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        """`llvm.<name>`, for intrinsics whose operands and result have one type."""
        args = self.align(*operands)
        dtype, lanes = args[0].dtype, args[0].lanes
        scalar = f"{'f' if dtype.kind == 'f' else 'i'}{dtype.itemsize * 8}"
        suffix = scalar if lanes == 1 else f"v{lanes}{scalar}"
        return self.call(f"llvm.{name}.{suffix}", dtype, lanes, *args)

    def each_lane(self, function: Callable[..., Value], *operands: Value) -> Value:
        """Apply a function of scalars to every lane."""
        lanes = range(max(x.lanes for x in operands))
        return self.vector([function(*(x.lane(lane) for x in operands)) for lane in lanes])

    def subroutine(
        self, name: str, dtype: DType, body: Callable[..., Value], *args: Value
    ) -> Value:
        """Call `body` out of line: for long or rare paths. It is defined once per `name`."""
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
        """Run the enclosed code only if a scalar bool holds."""
        then, done = self.fresh("then"), self.fresh("done")
        self.emit(f"br {condition}, label %{then}, label %{done}")
        self.emit(f"{then}:")
        yield
        self.emit(f"br label %{done}")
        self.emit(f"{done}:")

    @contextmanager
    def while_(self, condition: Callable[[], Value], unroll: bool = True) -> Iterator[None]:
        """Repeat the enclosed code. `condition` is called once, to emit the test."""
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
