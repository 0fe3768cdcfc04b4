"""Kernels take their arguments to lie apart in memory. This finds those that do not."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from refuse.runtime.arrays.base import ArrayInfo, on_host

MOST_WORK = 10_000  # candidates that NumPy may try, before interleaved arrays count as overlapping


class Overlaps:
    def __init__(self, info: Sequence[ArrayInfo], written: Collection[int]) -> None:
        self.info, self.written = info, written
        # For each array that has elements: its position, and where its bytes start and stop.
        self.extents = [
            (k, x.span.start * x.dtype.itemsize, x.span.stop * x.dtype.itemsize)
            for k, x in enumerate(info)
            if x.span
        ]

    def among(self, addresses: Sequence[int]) -> Iterator[tuple[int, int]]:
        """The pairs of arrays that share memory, and of which at least one is written."""
        spans = sorted([(addresses[k] + a, addresses[k] + b, k) for k, a, b in self.extents])
        furthest = 0  # that the earlier arrays reach
        for count, (start, stop, k) in enumerate(spans):
            if start < furthest:
                for _, end, other in spans[:count]:
                    matters = start < end and (k in self.written or other in self.written)
                    if matters and self._share_elements((other, k), addresses):
                        yield other, k
            if stop > furthest:
                furthest = stop

    def _share_elements(self, pair: tuple[int, int], addresses: Sequence[int]) -> bool:
        """NumPy looks only at the addresses, so they may be a GPU's."""
        first, second = (on_host(self.info[k], addresses[k]) for k in pair)
        try:
            return np.shares_memory(first, second, max_work=MOST_WORK)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True
