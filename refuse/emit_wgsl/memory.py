"""Loads and stores, on memory that is declared as plain words.

A WGSL array has one element type, which decides how wide every access to it can be. So each gets
the widest type that is safe for all of the kernel's stores.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from refuse.dtypes import U32, DType, unsigned
from refuse.emit_wgsl.builder import Function, Value
from refuse.index import ceil_div
from refuse.kernel import Buffer, Kernel, statements as st

WORD, VECTOR = 4, 16  # bytes


@dataclass
class Array:
    """A variable in storage or workgroup memory. Addresses in it count bytes."""

    name: str
    widest: int  # of its accesses
    narrowest: int  # of its stores
    lane_stores: bool  # WGSL lets a store to one lane of a vector write them all

    @property
    def is_atomic(self) -> bool:
        return self.narrowest < WORD

    @property
    def unit(self) -> int:
        return WORD if self.is_atomic else max(WORD, min(self.widest, VECTOR))

    @property
    def type(self) -> str:
        """An array of words is as safe as single words, but is not sure to move in one piece."""
        words = self.unit // WORD
        if words == 1:
            return "atomic<u32>" if self.is_atomic else "u32"
        is_safe = self.narrowest >= self.unit or self.lane_stores
        return f"vec{words}u" if is_safe else f"array<u32, {words}>"

    def load(self, at: Value, dtype: DType, lanes: int) -> list[Value]:
        code, nbytes = at.code, lanes * dtype.itemsize
        words: list[Value] = []
        for place, count in self._places(at, nbytes):
            loaded = code.let(f"atomicLoad(&{place})" if self.is_atomic else place, U32)
            names = [loaded.name] if count == 1 else [f"{loaded}[{k}]" for k in range(count)]
            words += [Value(code, name, U32) for name in names]
        if nbytes < WORD:
            words = [words[0] >> (at % WORD * 8)]
        return _unpacked(words, dtype, lanes)

    def store(self, at: Value, lanes: Sequence[Value]) -> None:
        code, nbytes, words = at.code, len(lanes) * lanes[0].dtype.itemsize, iter(_packed(lanes))
        for place, count in self._places(at, nbytes):
            listed = ", ".join(str(next(words)) for _ in range(count))
            if nbytes < WORD:
                part = code.let(f"part_of_word({listed}, {at}, {nbytes}u)", U32)
                code.emit(f"atomicAnd(&{place}, {part}.x); atomicOr(&{place}, {part}.y);")
            elif self.is_atomic:
                code.emit(f"atomicStore(&{place}, {listed});")
            else:
                code.emit(f"{place} = {listed if count == 1 else f'{self.type}({listed})'};")

    def _places(self, at: Value, nbytes: int) -> list[tuple[str, int]]:
        """The elements or words that hold some aligned bytes, and how many words each has."""
        unit, words = self.unit, self.unit // WORD
        element, name = at // unit, self.name
        if nbytes < unit and words > 1:
            first, count = at // WORD % words, ceil_div(nbytes, WORD)
            return [(f"{name}[{element}][{_plus(first, k)}]", 1) for k in range(count)]
        return [(f"{name}[{_plus(element, k)}]", words) for k in range(ceil_div(nbytes, unit))]


def _plus(index: Value, k: int) -> str:
    return f"{index} + {k}u" if k else str(index)


def _unpacked(words: Sequence[Value], dtype: DType, lanes: int) -> list[Value]:
    size, code = dtype.itemsize, words[0].code
    if size == 8:
        return [code.let(f"vec2u({words[2 * k]}, {words[2 * k + 1]})", dtype) for k in range(lanes)]
    if size == WORD:
        return [word.view(dtype) for word in words]
    places = (divmod(k * size, WORD) for k in range(lanes))
    fields = (f"extractBits({words[word]}, {8 * byte}u, {8 * size}u)" for word, byte in places)
    return [code.let(field, unsigned(dtype)).view(dtype) for field in fields]


def _packed(lanes: Sequence[Value]) -> list[str]:
    size = lanes[0].dtype.itemsize
    if size == 8:
        return [f"{lane}.{half}" for lane in lanes for half in "xy"]
    bits, per_word = [x.view(unsigned(x.dtype)).view(U32) for x in lanes], WORD // size
    shifted = [x << 8 * size * (k % per_word) if k % per_word else x for k, x in enumerate(bits)]
    return [" | ".join(map(str, shifted[k : k + per_word])) for k in range(0, len(bits), per_word)]


def lanes_at_once(x: st.Load | st.Store) -> int:
    """All of a vector, unless each lane has an index of its own."""
    return (x.result if isinstance(x, st.Load) else x.value).lanes // x.index.lanes


class Memory:
    """A kernel's arrays: their declarations, and where in which of them each buffer lies."""

    def __init__(self, kernel: Kernel, code: Function, lane_stores: bool) -> None:
        self._lane_stores = lane_stores
        self.declarations: list[str] = []
        self._places: dict[Buffer, tuple[Array, Value]] = {}
        self._loads: dict[Buffer, list[int]] = defaultdict(list)
        self._stores: dict[Buffer, list[int]] = defaultdict(list)
        for x in st.walk(kernel.body):
            if isinstance(x, st.Load):
                self._loads[x.buffer].append(x.buffer.dtype.itemsize * lanes_at_once(x))
            elif isinstance(x, st.Store):
                self._stores[x.buffer].append(x.buffer.dtype.itemsize * lanes_at_once(x))

        for k, buffer in enumerate(kernel.buffers):
            array = self._array(f"buffer{k}", [buffer])
            access = "read_write" if buffer in kernel.written else "read"
            variable = f"var<storage, {access}> {array.name}: array<{array.type}>;"
            self.declarations.append(f"@group(0) @binding({k + 1}) {variable}")
            self._places[buffer] = array, Value(code, f"launch.origin{k}", U32)
        shared = [x for x in {**self._loads, **self._stores} if x.shared]
        for k, group in enumerate(_overlapping(shared)):
            array, start = self._array(f"shared{k}", group), group[0].offset
            length = ceil_div(max(x.offset + x.nbytes for x in group) - start, array.unit)
            self.declarations.append(f"var<workgroup> {array.name}: array<{array.type}, {length}>;")
            self._places |= {x: (array, code.constant(x.offset - start, U32)) for x in group}

    def _array(self, name: str, buffers: Sequence[Buffer]) -> Array:
        loads = [n for x in buffers for n in self._loads[x]]
        stores = [n for x in buffers for n in self._stores[x]]
        widest, narrowest = max(loads + stores, default=WORD), min(stores, default=VECTOR)
        return Array(name, widest, narrowest, self._lane_stores)

    def locate(self, buffer: Buffer, index: Value) -> tuple[Array, Value]:
        array, origin = self._places[buffer]
        at = index.convert(U32) * buffer.dtype.itemsize
        return array, at if origin.number == 0 else at + origin


def _overlapping(buffers: Sequence[Buffer]) -> list[list[Buffer]]:
    """Blocks that do different work may put different buffers in the same shared bytes."""
    groups: list[list[Buffer]] = []
    for buffer in sorted(buffers, key=lambda x: x.offset):
        if not groups or all(x.offset + x.nbytes <= buffer.offset for x in groups[-1]):
            groups.append([])
        groups[-1].append(buffer)
    return groups
