"""A back end of your own: it writes each kernel as Python, with NumPy arrays for vectors.

    refuse.register_emitter("python", PythonEmitter())
    refuse.jit(function, device="python")(x)

It is slow, and you can read all that it makes. Its target has one thread per block, so kernels for
it have no barriers, shuffles or shared memory, and seven kinds of statement are enough.
"""

import math

import numpy as np

import refuse
from refuse.kernel import statements as st
from refuse.kernel.emitter import host_view
from refuse.kernel.target import host
from refuse.ops import APPROXIMATE


class PythonEmitter:
    target = host(cores=1)
    version = "1"  # the disk cache keeps what `translate` gave under this name

    def translate(self, kernel):
        return "\n".join(Writer(kernel).lines()).encode()

    def load(self, kernel, code):
        names = {"op": op, "number": number, "load": load, "store": store}
        exec(code, names)
        kinds = [value.dtype for value in kernel.scalars]

        def launch(kernel, arguments, stream):
            count = len(kernel.buffers)
            buffers = zip(kernel.buffers, arguments[:count], strict=True)
            memory = [(host_view(x, address), x.span.start) for x, address in buffers]
            given = [*memory, *map(number, arguments[count:], kinds)]
            with np.errstate(all="ignore"):
                for block in range(kernel.grid):
                    names["kernel"](block, *given)

        return launch


class Writer:
    def __init__(self, kernel):
        self.kernel, self.names = kernel, {}

    def name(self, thing):
        if isinstance(thing, st.Const):
            return f"number('{thing.number}', '{thing.dtype}')"
        return "True" if thing is None else self.names.setdefault(thing, f"v{len(self.names)}")

    def listed(self, *things):
        return ", ".join(map(self.name, things))

    def lines(self):
        yield f"def kernel(block, {self.listed(*self.kernel.buffers, *self.kernel.scalars)}):"
        yield "    registers = {}"
        yield from self.block(self.kernel.body)

    def block(self, body):
        for statement in body:
            yield f"    {self.line(statement)}"
            if isinstance(statement, st.For | st.If):
                yield from (f"    {line}" for line in [*self.block(statement.body)] or ["    pass"])

    def line(self, statement):
        name, listed = self.name, self.listed
        match statement:
            case st.Let(result, "thread" | "block" | "lane" as which):
                values = {"thread": 0, "block": "block", "lane": f"range({result.lanes})"}
                return f"{name(result)} = number({values[which]}, 'int32')"
            case st.Let(result, operation, args):
                return f"{name(result)} = op('{operation}', '{result.dtype}', {listed(*args)})"
            case st.Pick(result, source, lanes):
                return f"{name(result)} = {name(source)}.take({list(lanes)}, mode='wrap')"
            case st.Get(result, array, slot):
                return f"{name(result)} = registers['{name(array)}', {name(slot)}.item()]"
            case st.Set(array, slot, value):
                return f"registers['{name(array)}', {name(slot)}.item()] = {name(value)}"
            case st.Load(result, buffer, index):
                return f"{name(result)} = load({listed(buffer, index)}, {result.lanes})"
            case st.Store(buffer, index, value, mask):
                return f"store({listed(buffer, index, value, mask)}, {value.lanes})"
            case st.For(counter, count):
                values = f"number(range({name(count)}.item()), '{counter.dtype}')[:, None]"
                return f"for {name(counter)} in {values}:"
            case st.If(condition):
                return f"if {name(condition)}:"
        raise NotImplementedError(statement)


# What the written code calls. Every value is an array with one entry, or one for each lane.


def number(value, dtype):
    if isinstance(value, str):
        value = float(value) if "float" in dtype else int({"True": 1, "False": 0}.get(value, value))
    return np.array(value, ndmin=1).astype(dtype)


def op(name, dtype, *args):
    if name == "bitcast":
        return args[0].view(dtype)
    name = EXACT.get(name, name)
    return (NOT_IN_NUMPY.get(name) or getattr(np, name))(*args).astype(dtype)


def positions(memory, index, lanes):
    """A single index means consecutive elements."""
    return index - memory[1] + (np.arange(lanes) if len(index) == 1 else 0)


def load(memory, index, lanes):
    """A masked lane may hold anything, so it is enough to keep it inside the array."""
    return memory[0].take(positions(memory, index, lanes), mode="clip")


def store(memory, index, value, mask, lanes):
    at, value, mask = np.broadcast_arrays(positions(memory, index, lanes), value, mask)
    memory[0][at[mask]] = value[mask]


def high_product(x, y):
    bits = 8 * x.itemsize
    return x.astype(object) * (y.astype(object) % 2**bits) >> bits


def window(low, high, start):
    both = np.concatenate(np.broadcast_arrays(low, high))
    return both[start.item() :][: len(both) // 2]


EXACT = {rough: exact for exact, rough in APPROXIMATE.items()}
EXACT |= {"divide_by_large": "divide", "flushing_exp": "exp"}
NOT_IN_NUMPY = {
    "cast": lambda x: x,
    "fma": lambda x, y, z: x.astype(np.longdouble) * y + z,
    "quotient": np.floor_divide,
    "high_product": high_product,
    "window": window,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
}


if __name__ == "__main__":
    refuse.register_emitter("python", PythonEmitter())
    x = np.arange(12.0).reshape(3, 4)
    print(refuse.jit(lambda x: x / x.sum(1, keepdims=True), device="python")(x))
