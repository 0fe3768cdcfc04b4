"""A kernel, printed as something close to Python.

A value that is used once, close by, is written where it is used. That turns a dozen statements of
address arithmetic back into `x[block() * 4096 + thread() * 8]`.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from refuse.dtypes import SHORT_NAMES
from refuse.kernel import signals, statements as st, tensor
from refuse.kernel.statements import Buffer, Const, Kernel, Registers, Value
from refuse.phrases import counted

MAX_INLINED = 36  # characters

_BY_BINDING = (  # the operators' symbols, from those that bind most loosely
    {"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}
    | {"equal": "==", "not_equal": "!="},
    {"bitwise_or": "|"},
    {"bitwise_xor": "^"},
    {"bitwise_and": "&"},
    {"add": "+", "subtract": "-"},
    {"multiply": "*", "divide": "/", "quotient": "//"},
)
_INFIX = {op: (symbol, k) for k, level in enumerate(_BY_BINDING, 1) for op, symbol in level.items()}


class _Expression(NamedTuple):
    text: str
    binding: int = 7


def as_text(kernel: Kernel) -> str:
    return "\n".join(_Printer(kernel).lines())


def _parts(thing: Any) -> dict[str, Any]:
    """A statement's fields, less its result and its body."""
    names = (field.name for field in fields(thing))
    return {name: getattr(thing, name) for name in names if name not in ("result", "body")}


def _values(thing: Any) -> Iterator[Value]:
    if isinstance(thing, Value):
        yield thing
    elif isinstance(thing, st.Statement | tensor.Box | tuple):
        for part in thing if isinstance(thing, tuple) else _parts(thing).values():
            yield from _values(part)


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.uses = Counter(value for each in st.walk(kernel.body) for value in _values(each))
        self.names: dict[object, str] = {}
        self.counts: Counter[str] = Counter()
        self.waiting: dict[Value, _Expression] = {}  # computed, and not yet printed

    def lines(self) -> Iterator[str]:
        kernel = self.kernel
        buffers = [f"{self.show(x)}: {SHORT_NAMES[x.dtype]}[{len(x.span)}]" for x in kernel.buffers]
        yield f"# {counted(kernel.grid, 'block')} of {counted(kernel.block, 'thread')}"
        yield f"def {kernel.name}({', '.join([*buffers, *map(self.typed, kernel.scalars)])}):"
        yield from self.block(kernel.body)

    def name(self, thing: object, stem: str) -> str:
        """Every thing gets a name of its own. Only a buffer's may go without a number."""
        while thing not in self.names:
            number = self.counts[stem]
            self.counts[stem] += 1
            name = stem if isinstance(thing, Buffer) and not number else f"{stem}{number}"
            if not self.counts["=" + name]:
                self.counts["=" + name], self.names[thing] = 1, name
        return self.names[thing]

    def show(self, thing: Any, binding: int = 0) -> str:
        if isinstance(thing, Const):
            return str(thing.dtype.type(thing.number))
        if isinstance(thing, Value) and thing in self.waiting:
            inlined = self.waiting.pop(thing)
            return inlined.text if inlined.binding >= binding else f"({inlined.text})"
        if isinstance(thing, Value | Registers):
            return self.name(thing, "v" if isinstance(thing, Value) else "r")
        if isinstance(thing, Buffer):  # a user's name for an array may be any text
            return self.name(thing, thing.name if thing.name.isidentifier() else "array")
        if isinstance(thing, tensor.Box):
            return f"{self.show(thing.map.buffer)}.box{self.show(thing.corner)}"
        if isinstance(thing, tensor.Ring):
            return self.show(thing.buffer)
        if isinstance(thing, tensor.SharedMatrix):
            return f"{self.show(thing.ring)}[{thing.offset}:]{'' if thing.along_k else '.T'}"
        return f"({', '.join(map(self.show, thing))})" if isinstance(thing, tuple) else str(thing)

    def typed(self, value: Value) -> str:
        lanes = f"x{value.lanes}" if value.lanes > 1 else ""
        return f"{self.name(value, 'v')}: {SHORT_NAMES[value.dtype]}{lanes}"

    def block(self, body: Sequence[st.Statement]) -> Iterator[str]:
        for statement in body:
            if isinstance(statement, st.Let | st.Pick | st.Get):
                result, expression = statement.result, self.expression(statement)
                if expression.text in ("thread()", "block()", "lane()") and result.lanes == 1:
                    self.names[result] = expression.text
                elif self.uses[result] == 1 and len(expression.text) <= MAX_INLINED:
                    self.waiting[result] = expression
                else:
                    yield f"    {self.typed(result)} = {expression.text}"
                continue
            line, mask = self.action(statement), getattr(statement, "mask", None)
            line += f" if {self.show(mask)}" if mask else ""
            if not isinstance(statement, st.Load):  # nothing moves past a write, or into a loop
                yield from (f"    {self.typed(v)} = {e.text}" for v, e in self.waiting.items())
                self.waiting.clear()
            result = getattr(statement, "result", None)  # type: ignore[assignment]
            yield f"    {self.typed(result)} = {line}" if result else f"    {line}"
            yield from (f"    {inner}" for inner in self.block(getattr(statement, "body", ())))

    def expression(self, statement: st.Let | st.Pick | st.Get) -> _Expression:
        show = self.show
        match statement:
            case st.Let(_, "add", (a, b)) if self.is_negative(b):
                left, right = show(a, 5), show(b, 6)
                return _Expression(f"{left} - {''.join(right.rsplit('-', 1))}", 5)
            case st.Let(_, op, (a, b)) if op in _INFIX:
                symbol, binding = _INFIX[op]
                left, right = show(a, max(binding, 2)), show(b, binding + 1)
                return _Expression(f"{left} {symbol} {right}", binding)
            case st.Let(result, op, args):
                op = SHORT_NAMES[result.dtype] if op == "cast" else op
                return _Expression(op + show(args))
            case st.Pick(_, source, lanes) if source.lanes == 1:
                return _Expression(f"spread({show(source)}, lanes={len(lanes)})")
            case st.Pick(_, source, lanes):
                is_run = len(lanes) > 1 and lanes == tuple(range(lanes[0], lanes[-1] + 1))
                which = f"[{lanes[0]}:{lanes[-1] + 1}]" if is_run else str(list(lanes))
                return _Expression(show(source, 7) + which)
        return _Expression(f"{show(statement.registers)}[{show(statement.slot)}]")

    def is_negative(self, term: Value) -> bool:
        """Whether an integer will be printed as `-7` or `x * -7`, and so had best be subtracted."""
        text = self.waiting[term].text if term in self.waiting else str(getattr(term, "number", ""))
        is_product = term not in self.waiting or self.waiting[term].binding == 6
        return term.dtype.kind == "i" and is_product and bool(re.fullmatch(r"(.* \* )?-\d+", text))

    def action(self, statement: st.Statement) -> str:
        show = self.show
        match statement:
            case st.Load(_, array, index):
                return f"{show(array)}[{show(index)}]"
            case st.AtomicAdd(array, index, value):
                return f"atomic_add({show(array)}[{show(index)}], {show(value)})"
            case st.Store(array, index, value, _, peer) if peer:
                return f"peer({show(peer)}).{show(array)}[{show(index)}] = {show(value)}"
            case st.Set(array, index, value) | st.Store(array, index, value):
                return f"{show(array)}[{show(index)}] = {show(value)}"
            case st.CopyAsync(destination, to, buffer, index, lanes):
                spot, source = f"{show(destination)}[{show(to)}]", f"{show(buffer)}[{show(index)}]"
                return f"copy_async({spot}, {source}, {lanes=})"
            case st.AwaitCopies(pending):
                return f"await_copies({pending=})"
            case signals.Send(buffer, index, value):
                return f"send({show(buffer)}[{show(index)}], {show(value)})"
            case signals.Receive(_, buffer, index):
                return f"receive({show(buffer)}[{show(index)}])"
            case st.Prefetch(buffer, index):
                return f"prefetch({show(buffer)}[{show(index)}])"
            case st.Shuffle(_, value, distance):
                return f"shuffle({show(value)}, {distance=})"
            case st.Barrier(scope):
                return f"barrier({scope!r})"
            case st.For(counter, count, _, unrolled):
                loop = "unrolled" if unrolled else "range"
                return f"for {self.name(counter, 'i')} in {loop}({show(count)}):"
            case st.If(condition):
                return f"if {show(condition)}:"
        arguments = (f"{name}={show(part)}" for name, part in _parts(statement).items())
        call = f"{type(statement).__name__}({', '.join(arguments)})"
        return f"with {call}:" if hasattr(statement, "body") else call
