"""Fills each result and intermediate before a kernel gets it, so that a missing store shows.

Otherwise an allocator may hand back the memory in which an earlier call left the right answer.
"""

import ctypes
from types import ModuleType

import numpy as np

from refuse import driver
from refuse.dtypes import U8, is_float
from refuse.runtime import devices, program
from refuse.runtime.arrays.device import _for_a_graph


class Poisoned:
    """An array library, as far as a program allocates from it."""

    def __init__(self, library):
        self.library = library

    def allocator(self, info):
        allocate, gpu = self.library.allocator(info), devices.gpu_of(info.device)
        memory = devices.memory_of(info.device)
        nbytes = len(info.span) * info.dtype.itemsize
        # Intermediates are bytes. All ones are NaN as any float, and too common as an integer.
        byte = 0xFF if is_float(info.dtype) or info.dtype == U8 else 0xA5

        def allocate_and_fill():
            array, address = allocate()
            is_real = gpu and isinstance(driver.api(), ModuleType)  # the fake driver fills its own
            if nbytes and memory is not None:
                memory.write(address, np.full(nbytes, byte, U8))
            elif nbytes and not gpu:
                ctypes.memset(address, byte, nbytes)
            elif nbytes and is_real and not _for_a_graph.get():
                gpu.run("cuMemsetD8Async", address, byte, nbytes, self.library.stream(gpu.ordinal))
            return array, address

        return allocate_and_fill


def install():
    """Every front end and back end runs through `Program`."""
    plain = program.Program.__init__

    def poisoned(self, executable, device, library, *rest):
        plain(self, executable, device, Poisoned(library), *rest)

    program.Program.__init__ = poisoned
