"""Where values live in memory: which are stages, with what strides, and in which buffer."""

from __future__ import annotations

from dataclasses import dataclass, field

from refuse import index as ix
from refuse import ir
from refuse.concurrency import cached_property
from refuse.dtypes import BOOL, U8, DType, is_half, widened
from refuse.errors import ShapeError
from refuse.fusion import stages
from refuse.fusion.stages import Stage
from refuse.index import Index
from refuse.ir import Indices, Node
from refuse.kernel import Buffer
from refuse.passes import precision

LINE = 128  # bytes in a GPU's cache line
MAX_ELEMENTS = 1 << 48


@dataclass(frozen=True)
class Home:
    """Element `i` of a value is `buffer[offset + sum(i * strides)]`."""

    buffer: Buffer
    strides: tuple[int, ...]
    offset: int = 0

    def address(self, index: Indices) -> Index:
        return ix.dot(index, self.strides) + self.offset


def new_home(
    name: str, dtype: DType, shape: ir.Shape, strides: tuple[int, ...], misalignment: int = 0
) -> Home:
    span = ix.span(shape, strides)
    if span.stop - span.start > MAX_ELEMENTS:
        raise ShapeError(f"an array of shape {shape} would pass the limit of 2**48 elements")
    stored = U8 if dtype == BOOL else dtype
    return Home(Buffer(name, stored, span, misalignment), strides)


@dataclass
class Storage:
    """The stages of a graph, in order, and a home for each in case it must be stored."""

    graph: ir.Graph
    precision: precision.Precision
    stages: dict[Node, Stage] = field(default_factory=dict)
    homes: dict[Node, Home] = field(default_factory=dict)
    results: list[Node] = field(default_factory=list)  # the stage behind each output
    # A concatenation that is a stage has no kernel: each part is a stage with its home inside.
    parts: dict[Node, list[Node]] = field(default_factory=dict)

    @cached_property
    def order(self) -> dict[Node, int]:
        return {node: k for k, node in enumerate(self.stages)}

    @cached_property
    def stored(self) -> set[Node]:
        """The stages that go to memory whoever reads them."""
        return {*self.results, *(part for parts in self.parts.values() for part in parts)}

    @cached_property
    def overwritten(self) -> set[Buffer]:
        return {self.homes[o.overwrites].buffer for o in self.graph.outputs if o.overwrites}

    def memory_order(self, stage: Stage) -> list[int]:
        """The stage's axes, slowest first, as they lie in the largest array that it reads."""
        axes = range(len(stage.shape))
        reads = [read for read in stage.reads if read.node in self.homes]
        if not reads or isinstance(stage.node, ir.Matmul):
            return list(axes)
        read = max(reads, key=lambda read: stages.footprint(read.node))
        address = self.homes[read.node].address(read.index)
        steps = [abs(step_of(address, var)) for var in stage.axes]
        moving = [axis for axis in axes if steps[axis]]  # broadcast axes keep their places
        by_step = iter(sorted(moving, key=lambda axis: -steps[axis]))
        return [next(by_step) if axis in moving else axis for axis in axes]


def step_of(address: Index, var: ix.Var) -> int:
    """What a typical step of `var` adds. Two are tried, since one may be where a roll wraps."""
    values = [address.at({var: n}) for n in range(min(3, var.extent))]
    return min((b - a for a, b in zip(values, values[1:], strict=False)), key=abs, default=0)


def lay_out(graph: ir.Graph) -> Storage:
    wanted = {output.node for output in graph.outputs if output.node.size}
    nodes = ir.ancestors(wanted)
    storage = Storage(graph, precision.decide(nodes, wanted))
    chosen = stages.choose(nodes, wanted)
    homes = storage.homes
    for k, given in enumerate(graph.inputs):
        name = given.name or f"in{k}"
        homes[given] = new_home(name, given.dtype, given.shape, given.strides, given.misalignment)

    copies: dict[Node, list[Node]] = {node: [] for node in nodes}

    def copy_of(node: Node, reason: str) -> Node:
        copy = ir.Copy(node, origin=node.origin)
        if node.size:
            copies[node].append(copy)
            chosen[copy] = reason
        return copy

    for k, output in enumerate(graph.outputs):
        node = output.node
        keeps_f32 = node in storage.precision.statistics and is_half(node.dtype)
        if node not in chosen or node in homes or keeps_f32 or output.overwrites:
            node = copy_of(node, "it is a result")
        strides = ix.dense_strides(node.shape) if output.strides is None else output.strides
        homes[node] = new_home(f"out{k}", node.dtype, node.shape, strides)
        storage.results.append(node)
    for node in nodes:
        if isinstance(node, ir.Concat) and node in chosen:
            storage.parts[node] = [copy_of(p, "it is part of a concatenation") for p in node.parts]

    ordered = [each for node in nodes for each in (node, *copies[node])]
    storage.stages = stages.trace_reads(ordered, chosen, set(storage.parts))
    _house_intermediates(storage, nodes)
    return storage


def _house_intermediates(storage: Storage, nodes: list[Node]) -> None:
    homes = storage.homes
    products = [node for node in nodes if isinstance(node, ir.Matmul)]
    operands = {stages.stored_base(x) for product in products for x in product.operands}

    def house(node: Node, order: list[int] | None) -> None:
        if node not in homes:
            in_f32 = node in storage.precision.statistics and node not in operands
            shape, line = node.shape, LINE // node.dtype.itemsize
            if isinstance(node, ir.Copy) and node.aligned:
                shape = (*shape[:-1], ix.ceil_div(shape[-1], line) * line)
            strides = ix.dense_strides(shape, None if node in operands else order)
            dtype = widened(node.dtype) if in_f32 else node.dtype
            homes[node] = new_home(f"tmp{len(homes)}", dtype, node.shape, strides)

    for whole, parts in storage.parts.items():
        assert isinstance(whole, ir.Concat)
        house(whole, None)
        home = homes[whole]
        for part, start in zip(parts, whole.starts, strict=True):
            homes[part] = Home(home.buffer, home.strides, start * home.strides[whole.axis])
    for node, stage in storage.stages.items():
        house(node, storage.memory_order(stage))
