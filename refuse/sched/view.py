"""What a scheduler knows about its segment, and the record of what it decides."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import Any, NamedTuple, TypeVar

from refuse import index as ix
from refuse.dtypes import I32
from refuse.errors import ArgumentError
from refuse.fusion.buffers import Storage
from refuse.fusion.placement import Frame, Member
from refuse.index import Index, Mask, Var
from refuse.ir import LOOPS, Element, Node
from refuse.kernel import Buffer, Kernel, Target
from refuse.kernel.builder import Builder
from refuse.sched.common.memory import Access
from refuse.sched.common.names import kernel_name
from refuse.sched.sizes import History

T = TypeVar("T")

REGISTER_FILE = 1 << 16  # per SM
REGISTER_CAPS = (32, 40, 64, 80, 128, 255)
STAND_IN = "some"  # the name of a variable whose extent stands in for one that varies

# Kernels set this word when an index array points out of range. The runtime provides it.
INDEX_ERROR = Buffer("index_error", I32, range(1), flag=True)


class Decision(NamedTuple):
    topic: str
    value: Any
    reason: str
    others: tuple[Any, ...] = ()  # what else would work, the nearest first


@dataclass(eq=False)
class Step:
    """One launch of a plan."""

    kernel: Kernel
    scheduler: str
    decisions: list[Decision]
    bytes_moved: int
    scalars: list[Node]  # the graph's scalars that the kernel takes
    nodes: list[Node]  # all that it computes
    flops: int = 0


Choices = Mapping[str, Any]
"""Values to put in place of decisions, by topic."""
Build = Callable[[Choices], list[Step]]
"""Makes a segment's launches under some choices."""


def alternatives(steps: Sequence[Step]) -> list[tuple[str, Any]]:
    """Every other choice: first the nearest of each decision, then the next nearest, and so on."""
    queues = [[(d.topic, other) for other in d.others] for step in steps for d in step.decisions]
    return list(dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*queues)))))


def credit(steps: Sequence[Step], choices: Choices, reason: str) -> None:
    """Give the reason for choices that we forced, and not the user."""
    for step in steps:
        step.decisions = [
            d._replace(reason=reason) if (d.topic, d.value) in choices.items() else d
            for d in step.decisions
        ]


@dataclass
class Context:
    storage: Storage
    target: Target
    inside: set[Node]  # the stages of this segment
    crossing: set[Node]  # the stages, of any segment, that another kernel reads
    forced: Choices  # decisions that the user has taken
    history: History
    number: Hashable  # the segment's key in the history
    decisions: list[Decision] = field(default_factory=list)
    _needs: dict[Element, list[Element]] = field(default_factory=dict)

    def decide(
        self, topic: str, value: T, reason: str, options: Iterable[T] = (), limit: str = ""
    ) -> T:
        """Record a choice. The user or the autotuner may take another of the `options` instead.

        `limit` says why there are no more options than these.
        """
        legal = list(dict.fromkeys([value, *options]))
        forced = self.forced.get(topic, value)
        if forced not in legal or isinstance(forced, bool) != isinstance(value, bool):
            raise ArgumentError(
                f"cannot force {topic} to {forced!r}: {limit or reason}",
                hint=f"here it can be {', '.join(map(repr, sorted(legal, key=_in_order)))}",
            )
        if forced != value:
            reason = f"it was forced; left alone it is {value}, as {reason}"
            value = legal[legal.index(forced)]
        legal.remove(value)
        if isinstance(value, int) and value > 0:
            legal.sort(key=lambda other: max(other / value, value / (other or 1)))  # type: ignore[operator]
        self.decisions.append(Decision(topic, value, reason, tuple(legal)))
        return value

    def usual_rows(self, row: Var, key: Hashable = "rows") -> Var:
        """The variable for which to decide: `row` itself, or a stand-in if its extent varies."""
        return _stand_in(row, self.history.rows((self.number, key), row.extent))

    def usual_width(self, col: Var, rows: int) -> Var:
        return _stand_in(col, self.history.width((self.number, "width"), col.extent, rows))

    def is_loaded(self, node: Node) -> bool:
        return node in self.storage.homes and node not in self.inside

    def is_rounded(self, node: Node) -> bool:
        """Whether other kernels read this 16-bit value from memory: this one must see the same."""
        return node in self.crossing and self.storage.homes[node].buffer.dtype == node.dtype

    def written(self, frame: Frame) -> list[Member]:
        """The members that go to memory."""
        stored = self.storage.stored
        return [m for m in frame.members.values() if m.node in self.crossing or m.node in stored]

    def overwrites(self, member: Member) -> bool:
        return self.storage.homes[member.node].buffer in self.storage.overwritten

    def needs(self, element: Element) -> list[Element]:
        if element not in self._needs:
            self._needs[element] = element.node.needs(element.index, element.mask)
        return self._needs[element]

    def access(self, element: Element) -> Access:
        home = self.storage.homes[element.node]
        address = home.address(element.index)
        if home.buffer in self.storage.overwritten:  # no thread may look at another's elements
            return Access(home.buffer, address, element.mask)
        return Access(home.buffer, address, _relevant(element.mask, address, home.buffer))

    def destination(self, member: Member) -> Access:
        home = self.storage.homes[member.node]
        return Access(home.buffer, home.address(member.result.index), member.mask)

    def leaves(self, frame: Frame, roots: Iterable[Element]) -> list[Element]:
        """Where `evaluate` would stop: at loads, and at the results of the kernel's own loops."""
        seen = dict.fromkeys(map(frame.source_of, roots))
        stack, found = list(seen), []
        while stack:
            element = stack.pop()
            if self.is_loaded(element.node) or isinstance(element.node, LOOPS):
                found.append(element)
                continue
            needs = dict.fromkeys(map(frame.source_of, self.needs(element)))
            fresh = [needed for needed in needs if needed not in seen]
            seen.update(dict.fromkeys(fresh))
            stack += reversed(fresh)
        return found

    def loads(self, frame: Frame, roots: Iterable[Element]) -> list[Access]:
        loaded = (leaf for leaf in self.leaves(frame, roots) if self.is_loaded(leaf.node))
        return list(dict.fromkeys(map(self.access, loaded)))

    def builder(self, grid: int, block: int) -> Builder:
        homes = self.storage.homes
        overwritten = {homes[node].buffer for node in self.inside} & self.storage.overwritten
        return Builder(self.target, grid, block, overwritten)

    def blocks_per_sm(self, block: int, registers: int) -> int:
        threads = min(REGISTER_FILE // registers, self.target.resident_threads)
        return max(1, min(threads // block, 16))

    def cap_registers(self, b: Builder, wanted: int = 64) -> None:
        """Told nothing, ptxas aims at 32 registers, and to get there issues loads one at a time."""
        if self.target.is_gpu:
            block = b.kernel.block
            reason = f"an SM then has room for {self.blocks_per_sm(block, wanted) * block} threads"
            fitting = (n for n in REGISTER_CAPS if n * block <= REGISTER_FILE)
            limit = f"an SM shares out {REGISTER_FILE:,} registers in these steps"
            registers = self.decide("registers", wanted, reason, fitting, limit)
            b.kernel.resident = self.blocks_per_sm(block, registers)

    def step(self, b: Builder, scheduler: str, frames: Iterable[Frame], moved: int) -> Step:
        nodes = list(dict.fromkeys(n for f in frames for s in f.stages for n in s.inlined))
        nodes.sort(key=lambda node: node.serial)
        b.kernel.name = kernel_name(nodes)
        decisions, self.decisions = self.decisions, []
        return Step(b.kernel, scheduler, decisions, moved, list(b.parameters), nodes)


def _in_order(option: Any) -> int:
    """Numbers rise. Other options stay as they are, with the best first."""
    return option if isinstance(option, int) else 0


def _stand_in(var: Var, extent: int | None) -> Var:
    return var if extent is None else Var(STAND_IN, extent)


def _relevant(mask: Mask, address: Index, buffer: Buffer) -> Mask:
    """An address that is always valid needs only the conditions that can spare it a load."""
    low, high = address.bounds
    if mask and low in buffer.span and high in buffer.span:
        return tuple(c for c in mask if c.variables <= address.variables)
    return mask


def distinct_bytes(access: Access) -> int:
    """About how much memory an access reaches over its whole frame."""
    count = 1
    for var in access.address.variables:
        digits = ix.digits(access.address, var)
        count *= var.extent if digits is None else math.prod(d.extent for d in digits if d.stride)
    low, high = access.address.bounds
    return min(count, high - low + 1, len(access.buffer.span)) * access.buffer.dtype.itemsize


def traffic(accesses: Iterable[Access]) -> int:
    """The bytes behind some accesses, if caches serve whatever they reach more than once."""
    reached: dict[Buffer, int] = {}
    for access in dict.fromkeys(accesses):
        reached[access.buffer] = reached.get(access.buffer, 0) + distinct_bytes(access)
    return sum(min(nbytes, buffer.nbytes) for buffer, nbytes in reached.items())
