"""Work that NumPy does in place of a kernel: its BLAS is tuned for each processor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from refuse.dtypes import DType
from refuse.kernel import Kernel
from refuse.kernel.emitter import host_view


class Address(NamedTuple):
    """`offset + sum(index * strides)`, and for each quotient `times * (address // divisor)`."""

    offset: int
    strides: tuple[int, ...]
    quotients: tuple[tuple[int, "Address", int], ...] = ()

    def at(self, index: Sequence[Any]) -> Any:
        linear = sum(i * stride for i, stride in zip(index, self.strides, strict=True) if stride)
        return self.offset + linear + sum(k * (x.at(index) // n) for k, x, n in self.quotients)


class Matrix(NamedTuple):
    """An array in the buffer that is the launch's `argument`."""

    argument: int
    shape: tuple[int, ...]
    address: Address

    def on_host(self, kernel: Kernel, addresses: Sequence[int]) -> NDArray[Any]:
        buffer, shape, address = kernel.buffers[self.argument], self.shape, self.address
        memory, start = host_view(buffer, addresses[self.argument]), buffer.span.start
        if address.quotients:  # a view that has no strides, such as a roll
            positions = address.at(np.indices(shape, sparse=True))
            return np.broadcast_to(memory[positions - start], shape)
        steps = [stride * memory.itemsize for stride in address.strides]
        return as_strided(memory[address.offset - start :], shape, steps)


class LibraryCall(NamedTuple):
    """`np.<function>(*operands)`, computed in `dtype`. The last operand takes the result."""

    function: str
    operands: tuple[Matrix, ...]
    dtype: DType

    def launch(self, kernel: Kernel, addresses: Sequence[int], stream: int) -> None:
        *given, out = (operand.on_host(kernel, addresses) for operand in self.operands)
        wide = (x.astype(self.dtype, copy=False) for x in given)
        with np.errstate(all="ignore"):
            getattr(np, self.function)(*wide, out=out, casting="unsafe")
