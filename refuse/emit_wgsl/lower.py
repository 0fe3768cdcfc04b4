"""Kernel IR to a WGSL module. A vector becomes a list of scalars, as it does on any GPU."""

from collections.abc import Sequence
from contextlib import nullcontext

from refuse.dtypes import BOOL, F32, I32, SHORT_NAMES, U32, DType, is_half, unsigned
from refuse.emit_wgsl.builder import Function, Value, library_for, type_name
from refuse.emit_wgsl.memory import Memory, lanes_at_once
from refuse.kernel import Kernel, Target, statements as st
from refuse.maths import table
from refuse.ops import OPS

Lanes = list[Value]

_MAIN = """\
@compute @workgroup_size({block})
fn main(
  @builtin(local_invocation_index) thread: u32,
  @builtin(workgroup_id) group: vec3u,
  @builtin(num_workgroups) groups: vec3u,
) {{
  let block = group.y * groups.x + group.x;
  if block >= launch.grid {{ return; }}"""


def to_wgsl(kernel: Kernel, target: Target) -> str:
    """Binding 0 holds the grid, a zero, and then the arguments as `argument_format` packs them.

    The buffers follow. Of an address only the lower word is read: its offset in the binding.
    """
    return _Lowering(kernel, target).text()


class _Lowering:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.code = kernel, Function({})
        self.memory = Memory(kernel, self.code, target.has.lane_stores)
        self.values: dict[st.Value, Lanes] = {}
        self.registers: dict[st.Registers, str] = {}

    def text(self) -> str:
        kernel, code = self.kernel, self.code
        fields = [f"origin{k}: u32" for k in range(len(kernel.buffers))]
        for k, x in enumerate(kernel.scalars):
            fields.append(f"scalar{k}: {type_name(U32 if x.dtype == BOOL else x.dtype)}")
            self.values[x] = [code.let(f"{type_name(x.dtype)}(launch.scalar{k})", x.dtype)]
        self.block(kernel.body)

        launch = ["struct Launch {", "  grid: u32, zero: u32,"]
        for k, field in enumerate(fields):  # padded by hand, since OpenGL ignores `@size`
            launch.append(f"  {field}," if field.endswith("vec2u") else f"  {field}, pad{k}: u32,")
        launch.append("}")
        bindings = ["@group(0) @binding(0) var<uniform> launch: Launch;", *self.memory.declarations]
        registers = [
            f"  var {name}: array<{type_name(x.dtype)}, {x.count * x.lanes}>;"
            for x, name in self.registers.items()
        ]
        main = [_MAIN.format(block=kernel.block), *registers, *code.lines, "}"]
        parts = [*map("\n".join, (launch, bindings, main)), *code.definitions.values()]
        return "\n\n".join(parts + library_for("".join(parts))) + "\n"

    def lanes(self, value: st.Value, count: int = 1) -> Lanes:
        """A scalar is spread over `count` lanes."""
        if isinstance(value, st.Const):
            return [self.code.constant(value.number, value.dtype)] * count
        lanes = self.values[value]
        return lanes * count if len(lanes) == 1 else lanes

    def scalar(self, value: st.Value) -> Value:
        return self.lanes(value)[0]

    def block(self, body: Sequence[st.Statement]) -> None:
        code, values = self.code, self.values
        for statement in body:
            match statement:
                case st.Let(result, op, args):
                    operands = [self.lanes(x, result.lanes) for x in args]
                    values[result] = self.let(op, operands, result)
                case st.Pick(result, source, picked):
                    lanes = self.lanes(source, max(picked) + 1)
                    values[result] = [lanes[k] for k in picked]
                case st.Get(result, registers, slot):
                    places = self.slots(registers, slot)
                    values[result] = [code.let(place, result.dtype) for place in places]
                case st.Set(registers, slot, value):
                    lanes = self.lanes(value, registers.lanes)
                    pairs = zip(self.slots(registers, slot), lanes, strict=True)
                    code.emit(" ".join(f"{place} = {lane};" for place, lane in pairs))
                case st.Load(result):
                    values[result] = self.load(statement)
                case st.Store():
                    self.store(statement)
                case st.For(counter, st.Const(number=count), inner, unrolled=True):
                    for k in range(count):
                        values[counter] = [code.constant(k, counter.dtype)]
                        self.block(inner)
                case st.For(counter, count, inner):
                    i, stop = code.fresh(), self.scalar(count).convert(I32)
                    with code.braces(f"for (var {i} = 0i; {i} < {stop}; {i}++)"):
                        values[counter] = [Value(code, i, I32).convert(counter.dtype)]
                        self.block(inner)
                case st.If(condition, inner):
                    with code.when(self.scalar(condition)):
                        self.block(inner)
                case st.Barrier("block"):
                    code.emit("workgroupBarrier();")
                case st.Prefetch() | st.AwaitCopies():
                    pass
                case _:
                    raise AssertionError(statement)

    def let(self, op: str, args: list[Lanes], result: st.Value) -> Lanes:
        code = self.code
        match op:
            case "thread" | "block":
                return [code.let(f"i32({op})", I32)]
            case "lane":
                return [code.constant(k, I32) for k in range(result.lanes)]
            case "window":
                return _window(args[0] + args[1], args[2][0])
        return [self.apply(op, operands, result.dtype) for operands in zip(*args, strict=True)]

    def apply(self, op: str, args: Sequence[Value], dtype: DType) -> Value:
        """Whatever takes more than a line or two is a function of the module."""
        source = args[-1 if op == "where" else 0].dtype
        if op == "quotient":
            x, n = (arg.convert(unsigned(dtype)) for arg in args)
            return (x // n).convert(dtype)
        if op == "fma":
            return self.code.call("fma", *args)
        is_long = op == "cast" and (is_half(source) or is_half(dtype) or source == F32)
        if op in OPS and OPS[op].cost <= 1 and not is_long:
            return table.apply(op, args, dtype)
        name = "_".join([op, *(SHORT_NAMES[x] for x in dict.fromkeys((source, dtype)))])
        return self.code.subroutine(name, dtype, lambda *x: table.apply(op, x, dtype), *args)

    def slots(self, registers: st.Registers, slot: st.Value) -> list[str]:
        name = self.registers.setdefault(registers, f"r{len(self.registers)}")
        first = self.scalar(slot) * registers.lanes
        return [f"{name}[{first + k}]" for k in range(registers.lanes)]

    def accesses(self, x: st.Load | st.Store) -> list[tuple[Value, Value | None]]:
        """The index and the mask of a whole vector, or else of each lane."""
        indices = self.lanes(x.index)
        masks = self.lanes(x.mask, len(indices)) if x.mask else [None] * len(indices)
        return list(zip(indices, masks, strict=True))

    def load(self, x: st.Load) -> Lanes:
        """A masked load reads the start of its array: a branch would keep the loads apart."""
        lanes = []
        for index, mask in self.accesses(x):
            array, at = self.memory.locate(x.buffer, index)
            at = at if mask is None else mask.select(at, 0)
            lanes += array.load(at, x.buffer.dtype, lanes_at_once(x))
        return lanes

    def store(self, x: st.Store) -> None:
        lanes, count = self.lanes(x.value), lanes_at_once(x)
        for k, (index, mask) in enumerate(self.accesses(x)):
            with nullcontext() if mask is None else self.code.when(mask):
                array, at = self.memory.locate(x.buffer, index)
                array.store(at, lanes[k * count : (k + 1) * count])


def _window(lanes: Lanes, start: Value) -> Lanes:
    """Half of the lanes, from `start` on: a barrel shifter, unless that is a literal."""
    count = len(lanes) // 2
    if start.number is not None:
        return lanes[start.number :][:count]
    for bit in reversed(range(count.bit_length() - 1)):
        moves = (start & 1 << bit).differs(0)
        pairs = zip(lanes[: count + (1 << bit) - 1], lanes[1 << bit :], strict=False)
        lanes = [moves.select(far, near) for near, far in pairs]
    return lanes
