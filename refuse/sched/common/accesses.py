"""A kernel's loads and stores: which matter most, and how many bytes they move."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from refuse import index as ix, sizes as sz
from refuse.concurrency import cached_property
from refuse.fusion.placement import IterationSpace, ScheduledStage
from refuse.index import Var
from refuse.ir import Element
from refuse.kernel import Buffer
from refuse.sched.common.memory import Access
from refuse.sched.view import SegmentView

MINOR = 8  # an access this many times smaller than the largest comes from cache, and counts little
CROWD = 12  # loads of one array that take longer than a scattered store


@dataclass
class AccessPattern:
    """The memory that some per-element work reads and writes."""

    loads: list[Access]
    stores: list[Access]

    @classmethod
    def of(
        cls,
        view: SegmentView,
        space: IterationSpace,
        written: Sequence[ScheduledStage] | None = None,  # if not all that it stores
        more: Sequence[Element] = (),
    ) -> AccessPattern:
        written = view.written(space) if written is None else written
        loads = view.loads(space, [*(member.result for member in written), *more])
        return cls(loads, [view.destination(member) for member in written])

    @cached_property
    def bytes(self) -> dict[Access, int]:
        return {access: sz.estimate(distinct_bytes(access)) for access in self.stores + self.loads}

    @cached_property
    def major(self) -> list[Access]:
        largest = max(self.bytes.values(), default=0)
        return [access for access, nbytes in self.bytes.items() if nbytes * MINOR > largest]

    @property
    def main(self) -> Access | None:
        """The access that most needs to be coalesced: a store, if a large one exists."""
        stores = [access for access in self.major if access in self.stores]
        return max(stores or self.major, key=self.bytes.__getitem__, default=None)

    @property
    def worth_aligning(self) -> list[Access]:
        """The main access, and a load of an array that is read at very many places."""
        crowded = (a for a in self.loads if sum(x.buffer is a.buffer for x in self.loads) > CROWD)
        return [a for a in (self.main, next((a for a in crowded if a in self.major), None)) if a]

    @property
    def largest(self) -> Access | None:
        """The largest access; a load, if there is a tie."""
        return max(self.loads + self.stores, key=self.bytes.__getitem__, default=None)

    @property
    def traffic(self) -> int:
        return traffic(self.loads) + traffic(self.stores)

    def streamed(self, col: Var) -> list[Access]:
        """The large loads that are worth issuing early, or keeping."""
        large = (access for access in self.loads if access in self.major)
        return [access for access in large if access.address.uses(col) and not access.has_lookup]

    def fresh_bytes(self, col: Var, size: int) -> int:
        """What each of `size` elements streams from memory. Its neighbours' are in the cache."""
        counts = Counter(access.buffer for access in self.streamed(col))
        shares = {x: round(sz.estimate(x.nbytes) / sz.estimate(size)) for x in counts}
        return sum(
            min(n * x.dtype.itemsize, max(x.dtype.itemsize, shares[x])) for x, n in counts.items()
        )


def in_memory_order(
    space: IterationSpace, access: Access | None, *variables: Var
) -> IterationSpace:
    """The space with each variable renumbered, so that counting up walks through `access`."""
    values = {}
    for var in variables:
        digits = ix.digits(access.address, var) if access else None
        if digits and all(digit.stride for digit in digits):
            ordered = sorted(digits, key=lambda digit: -abs(sz.estimate(digit.stride)))
            if not sz.same(tuple(ordered), tuple(digits)):
                parts = ix.unflatten(var.index, [digit.extent for digit in ordered])
                values[var] = ix.dot(parts, [digit.place for digit in ordered])
    return space.substitute(values, space.row, space.col) if values else space


def distinct_bytes(access: Access) -> int:
    """About how much memory an access reaches over its whole iteration space."""
    count = 1
    for var in access.address.variables:
        digits = ix.digits(access.address, var)
        count *= var.extent if digits is None else math.prod(d.extent for d in digits if d.stride)
    low, high = access.address.bounds
    size = access.buffer.dtype.itemsize
    return min(count * size, (high - low + 1) * size, access.buffer.nbytes, key=sz.estimate)


def traffic(accesses: Iterable[Access]) -> int:
    """The bytes behind some accesses, if caches serve whatever they reach more than once."""
    reached: dict[Buffer, int] = {}
    for access in dict.fromkeys(accesses):
        reached[access.buffer] = reached.get(access.buffer, 0) + distinct_bytes(access)
    return sum(min(nbytes, buffer.nbytes, key=sz.estimate) for buffer, nbytes in reached.items())
