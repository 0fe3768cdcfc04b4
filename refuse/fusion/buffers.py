"""Where each value lies in memory if it is stored: in which buffer, and with what strides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from refuse import index as ix, ir, sizes as sz
from refuse.dtypes import BOOL, U8, DType, widened
from refuse.errors import ShapeError
from refuse.fusion.stages import Stage, StagedGraph, footprint
from refuse.index import Index
from refuse.ir import Indices, Node
from refuse.kernel import Buffer
from refuse.kernel.target import LINE
from refuse.passes.matmul_operands import stored_base

MAX_ELEMENTS = 1 << 48


@dataclass(frozen=True)
class Binding:
    """Element `i` of a value is `buffer[offset + sum(i * strides)]`."""

    buffer: Buffer
    strides: tuple[int, ...]
    offset: int = 0

    def address(self, index: Indices) -> Index:
        return ix.dot(index, self.strides) + self.offset


Bindings = Mapping[Node, Binding]


def bind_buffers(staged: StagedGraph) -> Bindings:
    """A buffer for each input and each stage. Only those that a kernel uses are ever allocated."""
    graph = staged.graph
    bindings: dict[Node, Binding] = {}
    for k, given in enumerate(graph.inputs):
        name = given.name or f"in{k}"
        bindings[given] = _new(name, given.dtype, given.shape, given.strides, given.misalignment)
    for k, (output, node) in enumerate(zip(graph.outputs, staged.results, strict=True)):
        strides = output.strides
        if strides is None or not sz.same(node.shape, output.node.shape):  # or it is reshaped
            strides = ix.dense_strides(node.shape)
        bindings[node] = _new(f"out{k}", node.dtype, node.shape, strides)
    products = [node for node in staged.stages if isinstance(node, ir.Matmul)]
    operands = {stored_base(x) for product in products for x in product.operands}

    def bind(node: Node, order: list[int] | None) -> Binding:
        if node not in bindings:
            in_f32 = node in staged.precision.kept_in_f32 and node not in operands
            shape, line = node.shape, LINE // node.dtype.itemsize
            if isinstance(node, ir.Copy) and node.aligned:
                shape = (*shape[:-1], ix.ceil_div(shape[-1], line) * line)
            strides = ix.dense_strides(shape, None if node in operands else order)
            dtype = widened(node.dtype) if in_f32 else node.dtype
            bindings[node] = _new(f"tmp{len(bindings)}", dtype, node.shape, strides)
        return bindings[node]

    for output, node in zip(graph.outputs, staged.results, strict=True):
        if output.overwrites and node in staged.initials:
            bindings[node] = bindings[output.overwrites]
    for node, initial in reversed(staged.initials.items()):
        bindings[initial] = bind(node, None)
    for whole, parts in staged.parts.items():
        assert isinstance(whole, ir.Concat)
        binding = bind(whole, None)
        for part, start in zip(parts, whole.starts, strict=True):
            bindings[part] = replace(binding, offset=start * binding.strides[whole.axis])
    for node, stage in staged.stages.items():
        bind(node, memory_order(stage, bindings))
    return bindings


def reuse_arguments(graph: ir.Graph, results: Sequence[Node], bindings: Bindings) -> Bindings:
    """The bindings, with each result that overwrites an argument moved into that one's buffer."""
    moved = {}
    for output, node in zip(graph.outputs, results, strict=True):
        if output.overwrites and node.size:
            binding = bindings[output.overwrites]
            start = sum(i * n for i, n in zip(output.corner, binding.strides, strict=False))
            moved[node] = replace(binding, offset=start)
    return {**bindings, **moved}


def overwritten_buffers(graph: ir.Graph, bindings: Bindings) -> set[Buffer]:
    return {bindings[output.overwrites].buffer for output in graph.outputs if output.overwrites}


def memory_order(stage: Stage, bindings: Bindings) -> list[int]:
    """The stage's axes, slowest first, as they lie in the largest array that it reads."""
    reads = [read for read in stage.reads if read.node in bindings]
    if not reads or isinstance(stage.node, ir.Matmul):
        return list(range(len(stage.shape)))
    read = max(reads, key=lambda read: footprint(read.node))
    address = bindings[read.node].address(read.index)
    return ix.by_stride([abs(ix.step_of(address, var)) for var in stage.axes])


def _new(
    name: str, dtype: DType, shape: ir.Shape, strides: tuple[int, ...], misalignment: int = 0
) -> Binding:
    span = ix.span(shape, strides)
    if sz.least(span.stop - span.start) > MAX_ELEMENTS:
        raise ShapeError(f"an array of shape {shape} would pass the limit of 2**48 elements")
    return Binding(Buffer(name, U8 if dtype == BOOL else dtype, span, misalignment), strides)
