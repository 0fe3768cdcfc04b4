"""A compiled graph as plain data: its buffers, its code and its launches.

Where sizes vary, a `Ref` may take the place of a number in a shape, a stride or a launch.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from refuse.dtypes import DType
from refuse.kernel import Kernel
from refuse.kernel.library import LibraryCall

LONG = 12  # launches, from which the host's time counts for more than the last byte of memory

Kind = Literal[
    "input",
    "updated",  # an input that is written into
    "output",
    "intermediate",
    "scratch",  # an intermediate at `offset` in an allocation that they all share
    "error",  # the word that kernels set when an index array points out of range
]


@dataclass(frozen=True)
class Memory:
    """One buffer. Strides count elements, and an intermediate's are bytes."""

    kind: Kind
    name: str
    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...]
    lifetime: range  # from the first launch that uses it to the last
    misalignment: int = 0  # of an input, in elements past 16 bytes
    offset: int = 0

    @property
    def is_input(self) -> bool:
        return self.kind in ("input", "updated")


@dataclass(frozen=True, eq=False)
class Code:
    """What an emitter's `translate` gave for a kernel. It may serve many launches and sizes."""

    kernel: Kernel
    text: bytes

    def __deepcopy__(self, memo: Any) -> "Code":
        return self


class KernelLaunch(NamedTuple):
    """Some code, and its arguments. Linking numbers them among the executable's own."""

    code: Code | LibraryCall
    sizes: Kernel  # whose grid, buffers and tensor maps are this launch's
    constants: tuple[Any, ...] = ()  # the numbers that the code takes as parameters
    buffers: tuple[int, ...] = ()
    scalars: tuple[int, ...] = ()


@dataclass(frozen=True)
class Executable:
    arch: str
    buffers: tuple[Memory, ...]  # the inputs first, and the outputs next, each in order
    scratch_bytes: int
    scalars: tuple[DType, ...]
    launches: tuple[KernelLaunch, ...]

    @property
    def inputs(self) -> list[Memory]:
        return [buffer for buffer in self.buffers if buffer.is_input]
