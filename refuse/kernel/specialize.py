"""Specialised constants: telling when one compiled kernel can do another's work.

A kernel's cache key is its IR without its sizes, strides and scale factors. Kernels that have one
key differ only in those constants, so a version that takes them as parameters serves them all.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import Any

from refuse.dtypes import exact_text
from refuse.kernel import Buffer, Kernel, statements as st
from refuse.kernel.statements import Const, Registers, Statement, Value
from refuse.kernel.tensor import TensorMap
from refuse.sizes.algebra import multiplier


@cache
def _names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind))


def signature(kernel: Kernel) -> tuple[str, list[Any]]:
    """The kernel's cache key, and the constants that are left out of it, in order."""
    numbers: list[Any] = []
    known: dict[Any, str] = {}
    parts: list[str] = []

    def describe(thing: Any) -> None:
        kind: Any = type(thing)
        if kind is Const:
            if thing.size:
                numbers.append(thing.number)
            parts.append(thing.dtype.char + ("?" if thing.size else exact_text(thing.number)))
        elif kind is Value or kind is Registers or kind is Buffer:
            if thing not in known:
                known[thing] = f"%{len(known)}"
                if kind is Buffer:
                    written = thing in kernel.written
                    place = (thing.offset, len(thing.span)) if thing.shared else "global"
                    parts.append(f"{thing.dtype.char} {place} {written}")
                else:
                    parts.append(f"{thing.dtype.char} {thing.lanes} {getattr(thing, 'count', '')}")
            parts.append(known[thing])
        elif kind is TensorMap:  # its sizes are passed at each launch
            describe((f"map{kernel.maps.index(thing)}", thing.buffer, thing.box))
        elif kind is tuple or kind is list:
            for item in thing:
                describe(item)
            parts.append(";")
        elif is_dataclass(thing):
            parts.append(kind.__name__)
            for name in _names(kind):
                describe(getattr(thing, name))
        else:
            parts.append(str(thing))

    describe((kernel.name, kernel.block, kernel.cluster, kernel.min_blocks_per_sm))
    describe((kernel.buffers, kernel.scalars, kernel.body))
    return " ".join(parts), numbers


LaunchArguments = Callable[[Sequence[Any]], list[Any]]
"""From a kernel's constants, the further arguments of its general version."""


def parameterize(kernel: Kernel, varying: Collection[int]) -> tuple[Kernel, LaunchArguments]:
    """The kernel with parameters in place of the constants at the `varying` positions."""
    if not varying:
        return kernel, lambda numbers: []
    scalars = list(kernel.scalars)
    conversions: list[tuple[int, Callable[[Any], Any]]] = []
    position = -1

    def parameter(like: Value, convert: Callable[[Any], Any] = lambda number: number) -> Value:
        scalars.append(Value(like.dtype))
        conversions.append((position, convert))
        return scalars[-1]

    def varies(thing: Any) -> bool:
        nonlocal position
        is_size = type(thing) is Const and thing.size
        if is_size:
            position += 1
        return is_size and position in varying

    def rewrite(thing: Any) -> Any:
        if varies(thing):
            return parameter(thing)
        if type(thing) is list:
            return [new for item in thing for new in statements(item)]
        if type(thing) is tuple:
            return tuple(map(rewrite, thing))
        if is_dataclass(thing) and not isinstance(thing, Value | Registers | Buffer | TensorMap):
            kind: Any = type(thing)
            return kind(*(rewrite(getattr(thing, name)) for name in _names(kind)))
        return thing

    def statements(old: Any) -> list[Statement]:
        if not (isinstance(old, st.Let) and old.op == "quotient"):
            return [rewrite(old)]
        x, n = rewrite(old.args[0]), old.args[1]
        if not varies(n):
            return [st.Let(old.result, old.op, (x, n))]
        # Dividing by a parameter is slow, so the host turns it into a multiplication and a shift.
        bits, high = 8 * n.dtype.itemsize, Value(old.result.dtype, old.result.lanes)
        product = st.Let(high, "high_product", (x, parameter(n, lambda d: multiplier(d, bits))))
        shift = parameter(n, lambda d: (d - 1).bit_length() - 1)
        return [product, st.Let(old.result, "right_shift", (high, shift))]

    general = replace(kernel, body=rewrite(kernel.body), scalars=scalars)
    return general, lambda numbers: [convert(numbers[k]) for k, convert in conversions]
