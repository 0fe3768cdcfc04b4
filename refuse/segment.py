"""Which stages share a kernel, and why the others cannot.

Stages are taken in order. Each joins a kernel that makes or reads one of its operands, if it can
be placed there, or else starts a new one. Kernels keep an order in which producers come first, and
nothing joins against that order, so there are no cycles to look for.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from refuse import ir, sizes as sz
from refuse.fusion import placement
from refuse.fusion.buffers import Bindings, overwritten_buffers, reuse_arguments
from refuse.fusion.placement import IterationSpace, Refusal, Role, ScheduledStage
from refuse.fusion.rules import MAX_STAGES, KernelRules
from refuse.fusion.stages import Stage, StagedGraph, footprint
from refuse.ir import LOOPS, Element, Node
from refuse.kernel import Target
from refuse.passes.chains.find import NO_CHAINS, Chains

MAX_SPACES = 32  # in one launch: each is more code to compile
RECENT_READERS = 4  # how many kernels that read an operand are asked, which keeps planning linear


@dataclass(eq=False)
class Segment:
    """One kernel's work. It has several iteration spaces only after horizontal fusion."""

    spaces: list[IterationSpace]
    time: int  # kernels run in this order
    readers: set[Segment] = field(default_factory=set)

    @property
    def stages(self) -> list[Stage]:
        return [stage for space in self.spaces for stage in space.stages]

    @property
    def root(self) -> Node:
        return self.spaces[0].root.node


@dataclass(frozen=True)
class Cut:
    """A value that crosses from one kernel to another through memory."""

    value: Node
    user: Node
    reason: str


@dataclass(frozen=True)
class Segmentation:
    segments: list[Segment]
    cuts: list[Cut]
    results: tuple[Node, ...]  # the stage that stores each output
    crossing: set[Node]  # the stages that another kernel reads
    stored: set[Node]  # all that go to memory


def segment(
    staged: StagedGraph,
    bindings: Bindings,
    target: Target,
    most_stages: Mapping[Node, int],
    chains: Chains = NO_CHAINS,
) -> Segmentation:
    """`most_stages` limits the kernels of those stages that were found to need too much."""
    return _Segmenter(KernelRules(staged, bindings, target, most_stages, chains)).run()


class _Segmenter:
    def __init__(self, rules: KernelRules) -> None:
        self.rules, self.staged, self.chains = rules, rules.staged, rules.chains
        self.clock = itertools.count()
        self.owner: dict[Node, Segment] = {}
        self.users: dict[Node, list[Stage]] = defaultdict(list)
        self.reasons: dict[tuple[Node, Node], str] = {}
        self.copies: list[Segment] = []  # into arguments: they come last, and share launches

    def run(self) -> Segmentation:
        staged, write_backs = self.staged, set(self.staged.write_backs.values())
        for stage in staged.stages.values():
            if stage.node not in write_backs:
                self.add(stage)
        results = tuple(map(self.finish, staged.results, staged.graph.outputs))
        self.fuse_horizontally(reuse_arguments(staged.graph, results, self.rules.bindings))
        cuts = [
            Cut(value, user.node, self.reasons.get((value, user.node), "it is stored part by part"))
            for value, users in self.users.items()
            for user in users
            if not isinstance(value, ir.Input | ir.Scalar)
            if self.owner.get(value) is not self.owner[user.node]
        ]
        crossing = {cut.value for cut in cuts}
        stored = crossing.union(results, *staged.parts.values())
        return Segmentation(self.in_order(), cuts, results, crossing, stored)

    def in_order(self) -> list[Segment]:
        return sorted(set(self.owner.values()), key=lambda segment: segment.time)

    def producers(self, stages: Sequence[Stage]) -> list[Segment]:
        """The kernels that make what these stages read, latest first."""
        values = {read.node for stage in stages for read in stage.reads}
        parts = (part for value in values for part in self.staged.parts.get(value, [value]))
        found = {self.owner[part] for part in parts if part in self.owner}
        return sorted(found, key=lambda segment: -segment.time)

    def add(self, stage: Stage) -> None:
        own = Segment([placement.start(stage)], next(self.clock))
        self.owner[stage.node] = own
        producers = self.producers([stage])
        for producer in producers:
            producer.readers.add(own)
        for user in self.users.get(self.staged.initials.get(stage.node, stage.node), ()):
            self.owner[user.node].readers.add(own)  # so that it is not delayed past the scatter
        operands = list(dict.fromkeys(read.node for read in stage.reads))
        siblings = self.siblings(stage, operands)
        for value in operands:
            self.users[value].append(stage)

        if len(chain := self.chain_behind(stage)) > 1:
            with suppress(Refusal):
                own = self.merge([*chain, own])
                producers = [other for other in producers if other not in chain]
        for other in producers:
            try:
                own = self.merge([other, own])
            except Refusal as refusal:
                for value in operands:
                    if self.owner.get(value) is other:
                        self.reasons[value, stage.node] = str(refusal)
        for other in dict.fromkeys(self.owner[sibling.node] for sibling in siblings):
            if len(own.stages) == 1 and other not in producers:
                with suppress(Refusal):
                    own = self.merge([other, own], may_delay=False)

    def siblings(self, stage: Stage, operands: Sequence[Node]) -> list[Stage]:
        """Recent stages with which this one could share a large read, or the work of its terms."""
        large = [value for value in operands if 4 * footprint(value) >= sz.estimate(stage.size)]
        readers = (reversed(self.users[value][-RECENT_READERS:]) for value in large or operands)
        found = [x for each in readers for x in each if large or _reduce_alike(x, stage)]
        return sorted(found, key=lambda sibling: not _reduce_alike(sibling, stage))

    def chain_behind(self, stage: Stage) -> list[Segment]:
        """The kernels on the way from a chain's makers to this stage, if it reduces or folds."""
        if not (isinstance(stage.node, ir.Reduce) or stage.node in self.chains.folds):
            return []
        found: dict[Node, Segment] = {}
        stack = [stage]
        while stack and len(found) < MAX_STAGES:
            for node in {read.node for read in stack.pop().reads} - set(found):
                if self.chains.makers.intersection(self.chains.frames.get(node, ())):
                    found[node] = self.owner[node]
                    if not isinstance(node, ir.Matmul):
                        stack.append(self.staged.stages[node])
        return list(set(found.values()))

    def merge(self, segments: Sequence[Segment], may_delay: bool = True) -> Segment:
        """One kernel for all, at the time of the first or the last, or else a Refusal."""
        first, *others = segments = sorted(segments, key=lambda segment: segment.time)
        producers = self.producers([stage for other in others for stage in other.stages])
        readers = (reader for segment in segments[:-1] for reader in segment.readers)
        if all(p in segments or p.time < first.time for p in producers):
            time = first.time
        elif may_delay and all(r in segments or r.time > others[-1].time for r in readers):
            time = others[-1].time
        else:
            raise Refusal("another kernel has to run between the two")
        space = self.rules.join([segment.spaces[0] for segment in segments])
        for other in others:
            self.unite(first, other, [space], time)
        first.readers -= set(segments)
        return first

    def unite(
        self, early: Segment, late: Segment, spaces: list[IterationSpace], time: int
    ) -> Segment:
        for producer in self.producers(late.stages):
            producer.readers = producer.readers - {late} | {early}
        self.owner.update((stage.node, early) for stage in late.stages)
        early.spaces, early.time = spaces, time
        early.readers = (early.readers | late.readers) - {early, late}
        return early

    def finish(self, value: Node, output: ir.Output) -> Node:
        """Store over an argument in place, if no thread can still want it; else copy last."""
        old = output.overwrites
        if old is None or value not in self.staged.write_backs:
            return value
        if self.is_last_use(old, value, output.corner):
            return value
        stage = self.staged.stages[self.staged.write_backs[value]]
        self.users[value].append(stage)
        self.reasons[value, stage.node] = "the argument it overwrites is still being read"
        if not self.copies or not self.has_room(self.copies[-1], stage):
            self.copies.append(Segment([], next(self.clock)))
        self.copies[-1].spaces.append(placement.start(stage))
        self.owner[stage.node] = self.copies[-1]
        return stage.node

    def has_room(self, segment: Segment, stage: Stage) -> bool:
        with suppress(Refusal):
            self.rules.check_size([*segment.stages, stage])
            return len(segment.spaces) < MAX_SPACES
        return False

    def is_last_use(self, old: Node, new: Node, corner: tuple[int, ...]) -> bool:
        writer = self.owner[new]
        space = writer.spaces[0]
        member = space.members[new]
        is_element = member.role is Role.ELEMENT and member.col == space.col
        if member.mask or not (is_element or self.is_running_statistic(old, member, writer)):
            return False
        shifts = zip(member.stage.result.index, corner or (0,) * old.ndim, strict=True)
        written = member.position(Element(old, tuple(i + start for i, start in shifts)))
        for user in self.users[old]:
            if self.owner[user.node] is writer:
                reader = space.members[user.node]
                reads = (read for read in user.reads if read.node is old)
                if reader.role is Role.COLUMN or any(reader.position(r) != written for r in reads):
                    return False
            elif self.owner[user.node].time > writer.time:
                return False
        return not any(isinstance(u.node, ir.Matmul) for u in self.users[old] if u in writer.stages)

    def is_running_statistic(self, old: Node, member: ScheduledStage, writer: Segment) -> bool:
        """Whether only the thread that stores a row's new value has any use for the old."""
        others = {*self.users[old], *self.users[member.node]} - {member.stage}
        is_plain = not any(isinstance(x.node, ir.Scan | ir.Matmul) for x in writer.stages)
        is_private = all(self.owner[user.node] is not writer for user in others)
        return member.role is Role.ROW and is_plain and is_private

    def fuse_horizontally(self, bindings: Bindings) -> None:
        """Pointwise kernels of different shapes share a launch if they share an array."""
        overwritten = overwritten_buffers(self.staged.graph, bindings)
        latest: dict[object, Segment] = {}
        for late in self.in_order():
            nodes = [x.node for stage in late.stages for x in (stage.result, *stage.reads)]
            buffers = dict.fromkeys(bindings[node].buffer for node in nodes if node in bindings)
            if isinstance(late.root, LOOPS) or overwritten.intersection(buffers):
                continue
            ready = max((producer.time for producer in self.producers(late.stages)), default=-1)
            for early in (latest[buffer] for buffer in buffers if buffer in latest):
                if early.time > ready and len(early.spaces) < MAX_SPACES:
                    try:
                        self.rules.check_size(early.stages + late.stages)
                    except Refusal:
                        continue
                    late = self.unite(early, late, early.spaces + late.spaces, early.time)
                    break
            latest.update(dict.fromkeys(buffers, late))


def _reduce_alike(first: Stage, second: Stage) -> bool:
    """Such reductions of a virtual value share the work of making it, if not its bytes."""
    a, b = first.node, second.node
    are_reductions = isinstance(a, ir.Reduce) and isinstance(b, ir.Reduce)
    return are_reductions and sz.same((first.shape, a.shape), (second.shape, b.shape))
