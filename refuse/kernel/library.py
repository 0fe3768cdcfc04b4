"""Work that NumPy does in place of a kernel: its BLAS is tuned for each processor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from refuse.dtypes import DType
from refuse.index import Index, Var
from refuse.kernel import Kernel
from refuse.kernel.emitter import host_view


class Matrix(NamedTuple):
    """Element `axes` lies at `address` in the buffer that is the launch's `argument`."""

    argument: int
    axes: tuple[Var, ...]
    address: Index

    def on_host(self, kernel: Kernel, addresses: Sequence[int]) -> NDArray[Any]:
        buffer, shape = kernel.buffers[self.argument], [var.extent for var in self.axes]
        memory = host_view(buffer, addresses[self.argument])
        address = self.address - buffer.span.start
        strides = [address.stride(var) for var in self.axes]
        if None in strides:  # a view that has no strides, such as a roll
            grid = dict(zip(self.axes, np.indices(shape, sparse=True), strict=True))
            return np.broadcast_to(memory[address.at(grid)], shape)
        steps = [(stride or 0) * memory.itemsize for stride in strides]
        return as_strided(memory[address.const :], shape, steps)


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
