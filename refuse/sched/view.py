"""What a scheduler knows about its segment, and what it hands back."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from refuse import sizes as sz
from refuse.concurrency import cached_property
from refuse.dtypes import DType
from refuse.fusion.buffers import Bindings, overwritten_buffers
from refuse.fusion.placement import IterationSpace, ScheduledStage
from refuse.fusion.stages import StagedGraph
from refuse.index import Index, Mask
from refuse.ir import LOOPS, Element, Node, Pointwise
from refuse.kernel import Buffer, Kernel, Target
from refuse.kernel.builder import Builder
from refuse.kernel.library import LibraryCall
from refuse.kernel.specialize import parameterize
from refuse.ops import APPROXIMATE, OPS, ROUGH_COST
from refuse.sched.common.memory import Access
from refuse.sched.common.names import kernel_name
from refuse.sched.common.positions import Unknown, as_index
from refuse.sched.decisions import Config, Decision
from refuse.segment import Segmentation


@dataclass(frozen=True, eq=False)
class ScheduledKernel:
    """One launch of a plan, and what was known when it was built."""

    kernel: Kernel
    scheduler: str
    config: Config
    bytes_moved: int
    scalars: list[Node]  # the graph's scalars that the kernel takes
    sizes: tuple[int, ...]  # the sizes that vary, which it takes after those
    segment_nodes: list[Node]  # all that its segment computes, perhaps in several launches
    stored: set[Node]
    costs: Mapping[Node, int]  # about how many instructions each of those takes, for all elements
    flops: int = 0
    tensor_dtype: DType | None = None  # what it multiplies on tensor cores
    library: LibraryCall | None = None  # if set, this does the work, and the kernel has no body
    parameters: frozenset[int] = frozenset()  # the constants that its code takes at each launch

    @property
    def as_compiled(self) -> Kernel:
        return parameterize(self.kernel, self.parameters)[0]

    @property
    def decisions(self) -> tuple[Decision, ...]:
        return sum(self.config.sections, ())

    @property
    def instructions(self) -> int:
        is_final = self.is_final
        return sum(self.costs[x] for x in self.nodes if not (is_final and isinstance(x, LOOPS)))

    def workspace(self, written: bool) -> list[Buffer]:
        """The partial results that it leaves to a later launch, or takes from an earlier one."""
        kernel = self.kernel
        return [x for x in kernel.buffers if x.workspace and (x in kernel.written) == written]

    @property
    def is_final(self) -> bool:
        """Whether earlier launches have run all of its loops, and it merges their results."""
        return bool(self.workspace(written=False)) and not self.workspace(written=True)

    @cached_property
    def nodes(self) -> list[Node]:
        """The part of its segment that this launch computes."""
        needed, is_final = set(self.stored), self.is_final
        if self.workspace(written=True):
            needed.update(node for node in self.segment_nodes if isinstance(node, LOOPS))
        for node in reversed(self.segment_nodes):
            if node in needed and not (is_final and isinstance(node, LOOPS)):
                needed.update(node.operands)
        return [node for node in self.segment_nodes if node in needed]


@dataclass(eq=False, repr=False)
class SegmentView:
    """The graph as one kernel sees it: which values it computes, loads and stores."""

    staged: StagedGraph
    segmentation: Segmentation
    bindings: Bindings
    target: Target
    spaces: list[IterationSpace]

    def __post_init__(self) -> None:
        self.inside = {node for space in self.spaces for node in space.members}
        self.overwritten = overwritten_buffers(self.staged.graph, self.bindings)
        self._needs: dict[Element, list[Element]] = {}

    def is_loaded(self, node: Node) -> bool:
        return node in self.bindings and node not in self.inside

    def is_rounded(self, node: Node) -> bool:
        """Whether other kernels read this 16-bit value from memory: this one must see the same."""
        return node in self.segmentation.crossing and self.bindings[node].buffer.dtype == node.dtype

    def instructions(self, node: Node) -> int:
        """About how many this kernel spends on computing one element, given its operands."""
        if not isinstance(node, Pointwise) or self.is_loaded(node):
            return 0
        is_rough = node.op in APPROXIMATE and node in self.staged.precision.approximate
        return min(OPS[node.op].cost, ROUGH_COST) if is_rough else OPS[node.op].cost

    def instructions_in(self, space: IterationSpace) -> int:
        return sum(self.instructions(node) for stage in space.stages for node in stage.inlined)

    def written(self, space: IterationSpace) -> list[ScheduledStage]:
        """The members that go to memory."""
        return [m for m in space.members.values() if m.node in self.segmentation.stored]

    def overwrites(self, member: ScheduledStage) -> bool:
        return self.bindings[member.node].buffer in self.overwritten

    def needs(self, element: Element) -> list[Element]:
        if element not in self._needs:
            self._needs[element] = element.node.needs(element.index, element.mask)
        return self._needs[element]

    def position(self, element: Element, unknown: Unknown = lambda _: None) -> Index | None:
        """The element as an index expression, if it is made of positions alone."""
        return as_index(
            element, lambda x: None if x.node in self.bindings else self.needs(x), unknown
        )

    def access(self, element: Element) -> Access:
        binding = self.bindings[element.node]
        address = binding.address(element.index)
        if binding.buffer in self.overwritten:  # no thread may look at another's elements
            return Access(binding.buffer, address, element.mask)
        return Access(binding.buffer, address, _relevant(element.mask, address, binding.buffer))

    def destination(self, member: ScheduledStage) -> Access:
        binding = self.bindings[member.node]
        return Access(binding.buffer, binding.address(member.result.index), member.mask)

    def elements(self, space: IterationSpace, roots: Iterable[Element]) -> Iterator[Element]:
        """All that `evaluate` would ask for."""
        seen = dict.fromkeys(map(space.source_of, roots))
        stack = list(seen)
        while stack:
            yield (element := stack.pop())
            if not self._is_leaf(element.node):
                needs = dict.fromkeys(map(space.source_of, self.needs(element)))
                fresh = [needed for needed in needs if needed not in seen]
                seen.update(dict.fromkeys(fresh))
                stack += reversed(fresh)

    def leaves(self, space: IterationSpace, roots: Iterable[Element]) -> list[Element]:
        """Where `evaluate` would stop: at loads, and at the results of the kernel's own loops."""
        return [element for element in self.elements(space, roots) if self._is_leaf(element.node)]

    def _is_leaf(self, node: Node) -> bool:
        return self.is_loaded(node) or isinstance(node, LOOPS)

    def loads(self, space: IterationSpace, roots: Iterable[Element]) -> list[Access]:
        loaded = (leaf for leaf in self.leaves(space, roots) if self.is_loaded(leaf.node))
        return list(dict.fromkeys(map(self.access, loaded)))

    def builder(self, grid: int, block: int, min_blocks_per_sm: int = 0) -> Builder:
        overwritten = {self.bindings[node].buffer for node in self.inside} & self.overwritten
        b = Builder(self.target, grid, block, overwritten)
        reads = {read for space in self.spaces for stage in space.stages for read in stage.reads}
        times = Counter(read.node for read in reads if self.is_loaded(read.node))
        b.reread = {self.bindings[node].buffer for node, count in times.items() if count > 1}
        b.kernel.min_blocks_per_sm = min_blocks_per_sm
        return b

    def finish(
        self,
        b: Builder,
        scheduler: str,
        config: Config,
        moved: int,
        spaces: Iterable[IterationSpace] = (),  # if not all of the segment
    ) -> ScheduledKernel:
        costs: dict[Node, int] = {}
        for stage in (stage for space in spaces or self.spaces for stage in space.stages):
            for node, times in Counter(stage.inlined).items():
                each = 1 if isinstance(node, LOOPS) else self.instructions(node)
                count = stage.size
                if node is not stage.node:
                    count = min(node.size, times * stage.size, key=sz.estimate)
                costs[node] = max(costs.get(node, 0), each * count, key=sz.estimate)
        nodes = sorted(costs, key=lambda x: x.serial)
        b.kernel.name = kernel_name(nodes)
        b.kernel.scalars = [*b.parameters.values(), *b.sizes.values()]
        scalars, sizes = list(b.parameters), tuple(size for size, _ in b.sizes)
        return ScheduledKernel(
            b.kernel, scheduler, config, moved, scalars, sizes, nodes, b.stored, costs
        )


def _relevant(mask: Mask, address: Index, buffer: Buffer) -> Mask:
    """An address that is always valid needs only the conditions that can spare it a load."""
    low, high = address.bounds
    if mask and sz.least(low - buffer.span.start) >= 0 and sz.least(buffer.span.stop - high) > 0:
        return tuple(c for c in mask if c.variables <= address.variables)
    return mask
