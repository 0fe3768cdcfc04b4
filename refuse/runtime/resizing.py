"""Filling in the sizes of one call, where an executable has a `Ref` for each."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from refuse.concurrency import cached_property
from refuse.kernel import Buffer, Kernel
from refuse.kernel.library import Address, LibraryCall, Matrix
from refuse.kernel.tensor import TensorMap
from refuse.runtime.executable import Code
from refuse.sizes.formulas import Ref, Values, at

T = TypeVar("T")


def changed(thing: T, **attributes: Any) -> T:
    """A shallow copy with some new attributes. `copy.copy` would take as long as a launch."""
    new = object.__new__(type(thing))
    new.__dict__ = vars(thing) | attributes
    return new


def resizer(kernel: Kernel, code: Code | LibraryCall) -> Callable[[Values], Kernel]:
    """What gives a launch's sizes for one call. All that calls share is kept in their class."""
    fixed = {name: x for name, x in vars(kernel).items() if name not in vars(ResizedKernel)}
    fixed |= {"_general": kernel, "_code": code}
    if not kernel.maps:
        fixed["maps"] = []
    kind = type(ResizedKernel.__name__, (ResizedKernel,), fixed)
    slot = kernel.grid.slot if isinstance(kernel.grid, Ref) else None

    def resize(values: Values) -> Kernel:
        new: ResizedKernel = object.__new__(kind)
        new._values = values
        if slot is not None:
            new.grid = values[slot]
        return new

    return resize


class ResizedKernel(Kernel):
    """Most launches look only at the grid, so all else is worked out when it is asked for."""

    _general: Kernel
    _code: LibraryCall
    _values: Values

    @cached_property
    def _own(self) -> dict[Buffer, Buffer]:
        return {buffer: _buffer_at(buffer, self._values) for buffer in self._general.buffers}

    @cached_property
    def buffers(self) -> list[Buffer]:
        return [*self._own.values()]

    @cached_property
    def written(self) -> set[Buffer]:
        return {self._own[buffer] for buffer in self._general.written}

    @cached_property
    def promised(self) -> dict[Buffer, int]:
        owed = self._general.promised.items()
        return {self._own[buffer]: at([count], self._values)[0] for buffer, count in owed}

    @cached_property
    def maps(self) -> list[TensorMap]:
        return [_map_at(x, self._values) for x in self._general.maps]

    @cached_property
    def call(self) -> LibraryCall:
        function, operands, dtype = self._code
        values = self._values
        matrices = [
            Matrix(k, at(shape, values), _address_at(x, values)) for k, shape, x in operands
        ]
        return LibraryCall(function, tuple(matrices), dtype)


def launch_library(
    call: LibraryCall, kernel: Kernel, addresses: Sequence[int], stream: int
) -> None:
    (kernel.call if isinstance(kernel, ResizedKernel) else call).launch(kernel, addresses, stream)


def _buffer_at(x: Buffer, values: Values) -> Buffer:
    span: Any = x.span
    if type(span) is range:
        return x
    start, length = at((span.start, span.length), values)
    span = range(start, start + length)
    return Buffer(x.name, x.dtype, span, x.misalignment, x.shared, x.offset, x.flag, x.workspace)


def _map_at(x: TensorMap, values: Values) -> TensorMap:
    """Its buffer is not resized, since a launch needs only the type of that."""
    (offset,) = at((x.offset,), values)
    return TensorMap(x.buffer, offset, at(x.sizes, values), at(x.strides, values), x.rows, x.tf32)


def _address_at(address: Address, values: Values) -> Address:
    (offset,) = at(address[:1], values)
    quotients = [at((k, _address_at(x, values), n), values) for k, x, n in address.quotients]
    return Address(offset, at(address.strides, values), tuple(quotients))
