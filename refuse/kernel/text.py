"""A kernel, printed as something close to Python."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

from refuse.dtypes import SHORT_NAMES
from refuse.kernel import statements as st
from refuse.kernel import tensor
from refuse.kernel.statements import Buffer, Const, Kernel, Registers, Value

_INFIX = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "quotient": "//",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
    "bitwise_and": "&",
    "bitwise_or": "|",
}


def as_text(kernel: Kernel) -> str:
    return "\n".join(_Printer().kernel(kernel))


class _Printer:
    def __init__(self) -> None:
        self.names: dict[object, str] = {}

    def name(self, thing: Value | Registers | Buffer) -> str:
        if isinstance(thing, Const):
            return str(thing.number)
        if thing not in self.names:
            number = len(self.names)
            if isinstance(thing, Buffer):  # a user's name for an array may be any text
                plain = thing.name.isidentifier() and thing.name not in self.names.values()
                self.names[thing] = (
                    thing.name if plain else f"{'shared' if thing.shared else 'array'}{number}"
                )
            else:
                self.names[thing] = f"{'v' if isinstance(thing, Value) else 'r'}{number}"
        return self.names[thing]

    def typed(self, value: Value) -> str:
        return f"{self.name(value)}: {SHORT_NAMES[value.dtype]}" + f"x{value.lanes}" * (
            value.lanes > 1
        )

    def kernel(self, kernel: Kernel) -> Iterator[str]:
        buffers = [f"{self.name(x)}: {SHORT_NAMES[x.dtype]}[{len(x.span)}]" for x in kernel.buffers]
        yield f"# {kernel.grid} blocks of {kernel.block} threads"
        yield f"def {kernel.name}({', '.join(buffers + [self.typed(x) for x in kernel.scalars])}):"
        yield from self.block(kernel.body)

    def block(self, body: Sequence[st.Statement]) -> Iterator[str]:
        for statement in body:
            mask = getattr(statement, "mask", None)
            yield "    " + self.line(statement) + (f" if {self.name(mask)}" if mask else "")
            yield from ("    " + line for line in self.block(getattr(statement, "body", ())))

    def line(self, statement: st.Statement) -> str:
        name, typed = self.name, self.typed
        match statement:
            case st.Let(result, op, (a, b)) if op in _INFIX:
                return f"{typed(result)} = {name(a)} {_INFIX[op]} {name(b)}"
            case st.Let(result, op, args):
                return f"{typed(result)} = {op}({', '.join(map(name, args))})"
            case st.Pick(result, source, lanes):
                return f"{typed(result)} = {name(source)}{list(lanes)}"
            case st.Get(result, array, index) | st.Load(result, array, index):
                return f"{typed(result)} = {name(array)}[{name(index)}]"
            case st.Store(array, index, value, _, peer) if peer:
                return f"peer({name(peer)}).{name(array)}[{name(index)}] = {name(value)}"
            case st.Set(array, index, value) | st.Store(array, index, value):
                return f"{name(array)}[{name(index)}] = {name(value)}"
            case st.CopyAsync(destination, to, buffer, index, lanes):
                return f"copy_async({name(destination)}[{name(to)}], {name(buffer)}[{name(index)}], {lanes})"
            case st.AwaitCopies(pending):
                return f"await_copies({pending=})"
            case st.Prefetch(buffer, index):
                return f"prefetch({name(buffer)}[{name(index)}])"
            case st.Shuffle(result, value, distance):
                return f"{typed(result)} = shuffle({name(value)}, {distance=})"
            case st.Barrier(scope):
                return f"barrier({scope!r})"
            case st.For(counter, count, _, unrolled):
                return (
                    f"for {name(counter)} in {'unrolled' if unrolled else 'range'}({name(count)}):"
                )
            case st.If(condition):
                return f"if {name(condition)}:"
            case tensor.ForTiles(counter, count, stride):
                return f"for {name(counter)} in range(block(), {name(count)}, {name(stride)}):"
        return self.call(statement)

    def call(self, statement: Any) -> str:
        """Any other statement, with its fields as arguments."""

        def show(thing: Any) -> str:
            if isinstance(thing, tensor.Box):
                return f"{self.name(thing.map.buffer)}[{', '.join(map(show, thing.corner))}]"
            if isinstance(thing, tuple):
                return f"({', '.join(map(show, thing))})"
            return self.name(thing) if isinstance(thing, Value | Registers | Buffer) else str(thing)

        given = {field.name: getattr(statement, field.name) for field in fields(statement)}
        result = f"{self.typed(given.pop('result'))} = " if "result" in given else ""
        return f"{result}{type(statement).__name__}({', '.join(f'{k}={show(x)}' for k, x in given.items())})"
