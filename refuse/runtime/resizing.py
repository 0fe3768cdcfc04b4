"""Filling in the sizes of one call, where an executable has a `Ref` for each."""

from typing import Any, TypeVar

from refuse.kernel import Buffer, Kernel
from refuse.kernel.library import Address, LibraryCall, Matrix
from refuse.kernel.tensor import TensorMap
from refuse.sizes.formulas import Values, at

T = TypeVar("T")


def changed(thing: T, **attributes: Any) -> T:
    """A shallow copy with some new attributes. `copy.copy` would take as long as a launch."""
    new = object.__new__(type(thing))
    new.__dict__ = vars(thing) | attributes
    return new


def kernel_at(kernel: Kernel, values: Values, on_gpu: bool) -> Kernel:
    """A launch on a GPU does not look at the sizes of its buffers."""
    (grid,) = at((kernel.grid,), values)
    if on_gpu:
        return changed(kernel, grid=grid, maps=[_map_at(x, x.buffer, values) for x in kernel.maps])
    new = {buffer: _buffer_at(buffer, values) for buffer in kernel.buffers}
    counts = at([*kernel.promised.values()], values)
    return changed(
        kernel,
        grid=grid,
        buffers=[*new.values()],
        written={new[buffer] for buffer in kernel.written},
        maps=[_map_at(x, new[x.buffer], values) for x in kernel.maps],
        promised={new[buffer]: n for buffer, n in zip(kernel.promised, counts, strict=True)},
    )


def _buffer_at(x: Buffer, values: Values) -> Buffer:
    span: Any = x.span
    if type(span) is range:
        return x
    start, length = at((span.start, span.length), values)
    span = range(start, start + length)
    return Buffer(x.name, x.dtype, span, x.misalignment, x.shared, x.offset, x.flag, x.workspace)


def _map_at(x: TensorMap, buffer: Buffer, values: Values) -> TensorMap:
    (offset,) = at((x.offset,), values)
    return TensorMap(buffer, offset, at(x.sizes, values), at(x.strides, values), x.rows)


def library_call_at(call: LibraryCall, values: Values) -> LibraryCall:
    matrices = (Matrix(k, at(shape, values), _address_at(x, values)) for k, shape, x in call.operands)
    return LibraryCall(call.function, tuple(matrices), call.dtype)


def _address_at(address: Address, values: Values) -> Address:
    offset, *strides = at((address.offset, *address.strides), values)
    quotients = (at((k, _address_at(x, values), n), values) for k, x, n in address.quotients)
    return Address(offset, tuple(strides), tuple(quotients))
