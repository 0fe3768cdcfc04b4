"""Kernel IR to LLVM IR: values, registers and control flow. Each target adds threads and memory."""

from collections.abc import Sequence

from refuse.dtypes import I32, U32, U64, DType, unsigned, wrapped
from refuse.kernel import statements as st
from refuse.llvm import scalar
from refuse.llvm.builder import Function, Module, Value, type_name
from refuse.maths.values import Machine


def by_lane(index: Value, mask: Value | None) -> list[tuple[Value, Value | None]]:
    return [(index.lane(k), None if mask is None else mask.lane(k)) for k in range(index.lanes)]


class Lowering:
    def __init__(self, kernel: st.Kernel, machine: Machine) -> None:
        self.kernel = kernel
        self.module = Module(machine)
        self.code = Function(self.module)
        self.values: dict[st.Value, Value] = {}
        self.counted: dict[st.Value, int] = {}  # multiples of the counters of unrolled loops
        self.offsets: dict[str, tuple[Value, int]] = {}
        self.slots: dict[st.Registers, str] = {}

    def coordinate(self, name: str) -> Value:
        """The number of this "thread" or "block"."""
        raise NotImplementedError

    def effect(self, statement: st.Statement) -> None:
        """A statement that touches memory or other threads."""
        raise NotImplementedError

    def value(self, value: st.Value) -> Value:
        if isinstance(value, st.Const):
            return self.code.constant(value.number, value.dtype)
        return self.values[value]

    def optional(self, value: st.Value | None) -> Value | None:
        return None if value is None else self.value(value)

    def count(self, value: st.Value, number: int) -> None:
        self.counted[value] = wrapped(number, value.dtype)
        self.values[value] = self.code.constant(number, value.dtype)

    def split(self, index: Value) -> tuple[Value, int]:
        """An index as its value in the first step of the unrolled loops, and an offset from that.

        LLVM cannot tell that the sum does not wrap, and would widen and scale it for every step.
        """
        return self.offsets.get(index.name, (index, 0))

    def block(self, body: Sequence[st.Statement]) -> None:
        code = self.code
        for statement in body:
            match statement:
                case st.Let(result, "multiply", (x, st.Const() as y)) if x in self.counted:
                    self.count(result, self.counted[x] * y.number)
                case st.Let(result, "add", (x, y), no_wrap=True) if y in self.counted:
                    self.values[result] = self.value(x) + self.value(y)
                    base, offset = self.split(self.value(x))
                    self.offsets[self.values[result].name] = base, offset + self.counted[y]
                case st.Let(result, op, args):
                    self.values[result] = self.let(op, [self.value(x) for x in args], result)
                case st.Pick(result, source, lanes) if source.lanes == 1:
                    self.values[result] = self.value(source).spread(len(lanes))
                case st.Pick(result, source, lanes):
                    self.values[result] = self.value(source).pick(lanes)
                case st.Get(result, registers, slot):
                    self.values[result] = self.get(registers, self.value(slot))
                case st.Set(registers, slot, value):
                    self.set(registers, self.value(slot), self.value(value))
                case st.For(counter, st.Const(number=count), inner, unrolled=True):
                    for k in range(count):
                        self.count(counter, k)
                        self.block(inner)
                case st.For(counter, count, inner):
                    with code.loop(self.value(count), unroll=False) as self.values[counter]:
                        self.block(inner)
                case st.If(condition, inner):
                    with code.when(self.value(condition)):
                        self.block(inner)
                case _:
                    self.effect(statement)

    def let(self, op: str, args: list[Value], result: st.Value) -> Value:
        match op:
            case "thread" | "block":
                return self.coordinate(op)
            case "lane":
                numbers = ", ".join(f"i32 {k}" for k in range(result.lanes))
                return Value(self.code, f"<{numbers}>", I32, result.lanes)
            case "quotient":
                x, n = (arg.view(unsigned(arg.dtype)) for arg in args)
                return (x // n).view(result.dtype)
            case "window":
                return window(*args)
        return scalar.apply(op, args, result.dtype).spread(result.lanes)

    def get(self, registers: st.Registers, slot: Value) -> Value:
        text = f"load {_held_type(registers)}, ptr {self._slot(registers, slot)}"
        return self.code.value(text, *_held(registers)).view(registers.dtype)

    def set(self, registers: st.Registers, slot: Value, value: Value) -> None:
        held = value.spread(registers.lanes).view(_held(registers)[0])
        self.code.emit(f"store {held}, ptr {self._slot(registers, slot)}")

    def _slot(self, registers: st.Registers, slot: Value) -> str:
        item = _held_type(registers)
        if registers not in self.slots:
            self.slots[registers] = self.code.allocate(f"[{registers.count} x {item}]")
        if slot.name == "0":
            return self.slots[registers]
        return self.code.let(f"getelementptr {item}, ptr {self.slots[registers]}, {slot}")


def _held(registers: st.Registers) -> tuple[DType, int]:
    """Narrow lanes are held packed in words, as they were loaded."""
    size = registers.dtype.itemsize
    if size < 4 and size * registers.lanes >= 4 and registers.dtype.kind != "b":
        return U32, size * registers.lanes // 4
    return registers.dtype, registers.lanes


def _held_type(registers: st.Registers) -> str:
    return type_name(*_held(registers))


def window(low: Value, high: Value, start: Value) -> Value:
    """Lanes from `start` of two vectors: a barrel shifter of whole words, then of bytes."""
    code, lanes, size = low.code, low.lanes, low.dtype.itemsize
    if not start.name.startswith("%") and size >= 4:
        return low.pick(range(int(start.name), int(start.name) + lanes), high)
    start = scalar.apply("cast", [start], U32)
    if lanes * size == 2:
        return start.equals(0).select(low, low.pick((1, 2), high))
    unit = U64 if size == 8 else U32
    per_word = unit.itemsize // size
    count = lanes // per_word
    words = [half.view(unit).lane(k) for half in (low, high) for k in range(count)]
    for bit in reversed(range(count.bit_length() - 1)):
        moved = (start & (per_word << bit)).differs(0)
        pairs = zip(words, words[1 << bit :], strict=False)
        words = [moved.select(far, near) for near, far in pairs]
    if per_word > 1:
        bits = (start & (per_word - 1)) * (8 * size)
        words = [code.intrinsic("fshr", words[k + 1], words[k], bits) for k in range(count)]
    return code.vector(words[:count]).view(low.dtype)
