"""Looking at a kernel's loads and stores, to pick the order of its loops and its vector width."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from refuse import index as ix
from refuse.concurrency import cached_property
from refuse.fusion.placement import Frame, Member
from refuse.index import ZERO, Index, Var
from refuse.ir import Element
from refuse.kernel import Target
from refuse.kernel.builder import lane_variable
from refuse.phrases import counted
from refuse.sched.common.memory import Access, Form, classify
from refuse.sched.view import Context, distinct_bytes, traffic

MAX_LANES = 16
MINOR = 8  # an access this many times smaller than the largest comes from cache, and counts little
OVERHEAD = 3  # instructions per vector for its index and its bounds


@dataclass
class Streams:
    """The memory that some per-element work reads and writes."""

    loads: list[Access]
    stores: list[Access]

    @classmethod
    def of(
        cls,
        context: Context,
        frame: Frame,
        written: Sequence[Member] | None = None,  # if not all that the frame stores
        more: Sequence[Element] = (),
    ) -> Streams:
        written = context.written(frame) if written is None else written
        loads = context.loads(frame, [*(member.result for member in written), *more])
        return cls(loads, [context.destination(member) for member in written])

    @cached_property
    def bytes(self) -> dict[Access, int]:
        return {access: distinct_bytes(access) for access in self.stores + self.loads}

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
    def largest(self) -> Access | None:
        """The largest access; a load, if there is a tie."""
        return max(self.loads + self.stores, key=self.bytes.__getitem__, default=None)

    @property
    def traffic(self) -> int:
        return traffic(self.loads) + traffic(self.stores)

    def least_cost(self, lanes: int) -> float:
        """Instructions per element if every access is one aligned vector."""
        return (OVERHEAD + len(self.bytes)) / lanes

    def streamed(self, col: Var) -> list[Access]:
        """The large loads that are worth issuing early, or keeping."""
        large = (access for access in self.loads if access in self.major)
        return [access for access in large if access.address.uses(col) and not access.has_lookup]


def in_memory_order(frame: Frame, access: Access | None, *variables: Var) -> Frame:
    """The frame with each variable renumbered, so that counting up walks through `access`."""
    values = {}
    for var in variables:
        digits = ix.digits(access.address, var) if access else None
        if digits and all(digit.stride for digit in digits):
            ordered = sorted(digits, key=lambda digit: -abs(digit.stride))
            if ordered != digits:
                parts = ix.unflatten(var.index, [digit.extent for digit in ordered])
                values[var] = ix.dot(parts, [digit.place for digit in ordered])
    return frame.substitute(values, frame.row, frame.col) if values else frame


class Vectors(NamedTuple):
    cost: float  # about how many instructions the accesses take per element
    lanes: int
    head: Index | None  # see Layout
    reason: str


def widest(streams: Streams, target: Target) -> int:
    size = max((access.buffer.dtype.itemsize for access in streams.major), default=4)
    return min(MAX_LANES, target.vector_bytes // size)


def cheapest_vectors(streams: Streams, target: Target, var: Var, peel: bool = True) -> Vectors:
    """The cheapest way to run vectors along `var`. Without `peel`, a last vector may be ragged."""
    options = []
    for lanes in reversed(_widths(streams, target, var.extent)):
        options.append(_with_lanes(streams, target, var, lanes, peel))
        if min(option.cost for option in options) <= 2 * streams.least_cost(lanes):
            break  # half as many lanes cannot beat this
    return min(options, key=lambda option: option.cost)


def steady_vectors(streams: Streams, target: Target, var: Var, usual: int, large: bool) -> Vectors:
    """For an extent that varies: each misalignment would take a kernel of its own."""
    lanes = _widths(streams, target, usual)[-1]
    if target.is_gpu and (var.extent % lanes or not large):
        return Vectors(streams.least_cost(1), 1, None, "the width varies, and alignment with it")
    return _priced(streams, target, var, lanes, None)


def decide_vectors(
    context: Context, streams: Streams, var: Var, best: Vectors, peel: bool = True
) -> Vectors:
    target = context.target
    options = _widths(streams, target, var.extent)
    limit = f"a vector is a power of two, within {target.vector_bytes} B and a row's length"
    lanes = context.decide("lanes", best.lanes, best.reason, options, limit)
    return best if lanes == best.lanes else _with_lanes(streams, target, var, lanes, peel)


def _widths(streams: Streams, target: Target, extent: int) -> list[int]:
    return ix.powers(1, min(extent, widest(streams, target)))


def _with_lanes(streams: Streams, target: Target, var: Var, lanes: int, peel: bool) -> Vectors:
    """Peel a row's tail if it is ragged, and its head too if aligning the main access pays."""
    heads = [ZERO if peel and var.extent % lanes else None]
    main = streams.main
    if peel and target.is_gpu and main and main.address.stride(var) == 1:
        start = main.address - var.index + main.buffer.misalignment
        if not (start.is_multiple_of(lanes) or start.has_lookup):
            heads.insert(0, (start * -1) % lanes)
    priced = (_priced(streams, target, var, lanes, head) for head in heads)
    return min(priced, key=lambda option: option.cost)


def _priced(streams: Streams, target: Target, var: Var, lanes: int, head: Index | None) -> Vectors:
    lane = lane_variable(lanes)
    vector = Var("vector", max(2, var.extent // lanes))
    trial = {var: (head or ZERO) + vector.index * lanes + lane.index}
    cost, forms = float(OVERHEAD), dict.fromkeys(Form, 0)
    for access in streams.bytes:
        if access.address.uses(var):
            form = classify(access.buffer, access.address.substitute(trial), lane, target)
            stored = access in streams.stores
            if form is Form.PER_LANE or (stored and form is Form.SHIFTED):
                # Neighbouring threads are a vector apart, so an access wastes most of its sectors.
                cost += lanes * (8 if stored else 5 if access in streams.major else 2)
            else:
                cost += 4 if form is Form.SHIFTED else 1
            forms[form] += 1
    counts = (f"{counted(n, 'array')} {form.value}" for form, n in forms.items() if n)
    reason = "that moves " + " and ".join(counts)
    if not any(forms.values()):
        reason = "no access depends on it"
    elif lanes == 1:
        reason = "wider vectors would be scattered or misaligned, or too long"
    if head is not None:
        cost += 2 * streams.least_cost(1) * lanes**2 / var.extent
        reason += "; row ends are peeled"
    return Vectors(cost / lanes, lanes, head, reason)
