"""Automatic dynamic shapes: noticing that a size changes, so that one kernel can serve many.

A kernel for a fixed size drops every test that the size makes needless, so the next size would
need another kernel. Once a size has changed, the schedulers decide for a hint, the size's
*bucket*, and the kernel tests against the true one, which the compiler makes a parameter.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from refuse.index import ceil_power

# Where the rows matter at all, it is whether they are enough to fill the device.
ROW_COUNTS = (2, 64, 2048, 65536)
# Below this many elements, the launch takes longer than a less perfect kernel can lose.
SMALL = 1 << 22
WIDTHS_PER_DOUBLING = 4  # that get a kernel of their own, on large arrays, until one more comes
MAX_KEYS = 4096


@dataclass
class SizeHistory:
    """The sizes that the kernels of one function had first. Those stay fixed for good."""

    first: dict[Hashable, list[int]] = field(default_factory=dict)
    growing: set[Hashable] = field(default_factory=set)  # widths that have used up our patience

    def varies(self, key: Hashable, size: int, patience: int = 1) -> bool:
        if size == 1 or (key not in self.first and len(self.first) >= MAX_KEYS):
            return False
        fixed = self.first.setdefault(key, [])
        if size not in fixed and len(fixed) < patience:
            fixed.append(size)
        return size not in fixed

    def rows(self, key: Hashable, rows: int) -> int | None:
        """The bucket of a number of rows, if it varies."""
        return max(n for n in ROW_COUNTS if n <= rows) if self.varies(key, rows) else None

    def width(self, key: Hashable, width: int, rows: int) -> int | None:
        """The bucket of a width, if it varies. A reduction's strategy depends on it."""
        upper = ceil_power(width)
        if rows * upper <= SMALL:
            return upper if self.varies(key, width) else None
        patience = 0 if key in self.growing else WIDTHS_PER_DOUBLING
        if not self.varies((key, upper), width, patience):
            return None
        self.growing.add(key)
        return upper
