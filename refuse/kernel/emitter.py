"""The protocol between the runtime and a back end."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from refuse.kernel.statements import Buffer, Kernel
from refuse.kernel.target import Target

Launch = Callable[[Kernel, Sequence[Any], int], None]
"""`launch(kernel, arguments, stream)`, with an address per buffer and then the scalars.

One launcher serves all kernels that differ only in their grid and the sizes of their buffers.
"""

ENTRY = "refuse_"  # starts every kernel's symbol, so that none collides with a word of PTX

NOT_COMPILED = "not compiled"
"""The `version` of a back end that runs kernel IR itself, and so has nothing to keep on disk."""


def argument_format(kernel: Kernel) -> struct.Struct:
    """Packs a launch's arguments, each into 8 bytes."""
    codes = {"f": "f4x", "d": "d", "?": "?7x"}
    scalars = (codes.get(x.dtype.char, "q" if x.dtype.kind == "i" else "Q") for x in kernel.scalars)
    return struct.Struct("<" + "Q" * len(kernel.buffers) + "".join(scalars))


def host_view(buffer: Buffer, address: int) -> NDArray[Any]:
    """All of a buffer's span, given the host address of its element 0."""
    start = address + buffer.span.start * buffer.dtype.itemsize
    memory = (ctypes.c_char * buffer.nbytes).from_address(start)
    return np.frombuffer(memoryview(memory), buffer.dtype)


class Emitter(Protocol):
    """Turns kernels into something that runs, in two steps, of which the first can be cached."""

    target: Target
    # Names everything besides the kernel on which `translate` depends. None turns caching off.
    version: str | None

    def translate(self, kernel: Kernel) -> bytes:
        """The kernel in the back end's own language."""

    def load(self, kernel: Kernel, code: bytes) -> Launch:
        """Make translated code ready to launch. Several threads may call this at once."""


class DeviceMemory(Protocol):
    """An emitter that has one as its `device_memory` gets addresses in it, and not the host's.

    All of these, and launches, take effect in the order of their calls, from whichever thread.
    """

    def allocate(self, nbytes: int) -> int:
        """An address that is a multiple of 16, from which so many bytes overlap no others."""

    def free(self, address: int) -> None:
        """Launches may be yet to use the memory. A finaliser calls this, so it must not wait."""

    def write(self, address: int, data: NDArray[np.uint8]) -> None:
        """Fill the start of an allocation."""

    def read(self, address: int, nbytes: int) -> NDArray[np.uint8]:
        """A copy of the start of an allocation."""

    def submit(self) -> None:
        """A call has made its last launch. The device may hold work back until now."""

    def seconds(self, work: Callable[[int], None], repeats: int) -> float:
        """How long the device takes for the launches that so many calls of `work(0)` make."""
