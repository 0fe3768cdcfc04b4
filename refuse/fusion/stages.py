"""Stages: the values that are computed in one place, and not again wherever they are used.

Everything between stages is inlined. Being a stage costs nothing by itself: a stage goes to
memory only if it is a result, or if the segmenter puts one of its users in another kernel.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from refuse import index as ix, ir, sizes as sz
from refuse.concurrency import cached_property
from refuse.dtypes import is_half
from refuse.fusion.in_place import scatters_in_place
from refuse.fusion.index_maps import why_too_many
from refuse.graph.scatters import into_argument
from refuse.index import Index, Var
from refuse.ir import Element, Node
from refuse.passes.precision import Precision

LOOP_NAMES = {ir.Reduce: "reduction", ir.Scan: "scan", ir.Matmul: "matmul", ir.Scatter: "scatter"}


def loop_reason(node: Node) -> str:
    """Why a node with a loop is a stage, unless there is more to say."""
    return f"it is a {LOOP_NAMES[type(node)]}"


@dataclass(eq=False)
class Stage:
    """A value, and the elements of inputs and other stages that it reads, in terms of `axes`."""

    node: Node
    reason: str
    reads: list[Element] = field(default_factory=list)
    inlined: list[Node] = field(default_factory=list)  # once per time that it is evaluated

    def __post_init__(self) -> None:
        node = self.node
        match node:
            case ir.Reduce(source=looped) | ir.Scatter(updates=looped):
                self.shape = looped.shape
            case _:
                self.shape = node.shape
        self.size = math.prod(self.shape)
        self.axes = ix.variables_of(self.shape)
        self.index = tuple(var.index for var in self.axes)
        if isinstance(node, ir.Scatter):
            self.result = Element(node, ix.unflatten(node.destination(self.index)[0], node.shape))
        else:
            self.result = Element(node, ir.without_units(self.index, node.shape))
        self.k = Var("k", node.depth if isinstance(node, ir.Matmul) else 1)

    def operands(self) -> list[Element]:
        """What one point of the stage's loop nest needs."""
        match self.node:
            case ir.Reduce(source=source) | ir.Scan(source=source):
                return [Element(source, self.index)]
            case ir.Matmul(a=a, b=b):
                (*batch, m, n), k = self.index, self.k.index
                return [Element(a, (*batch, m, k)), Element(b, (*batch, k, n))]
            case ir.Scatter(operands=(_, _, *values)) as node:  # and see `initials`
                own = (Element(x, self.index if x.shape else ()) for x in values)
                return [*own, *node.destination(self.index)[1].values()]
        return self.node.needs(self.index, ())

    def read_of(self, side: int) -> Element:
        """The read that is behind one operand of a product."""
        element = self.operands()[side]
        while element not in self.reads:
            (element,) = element.node.needs(element.index, ())
        return element


@dataclass(frozen=True)
class StagedGraph:
    graph: ir.Graph
    precision: Precision
    stages: dict[Node, Stage]  # operands before their users
    results: tuple[Node, ...]  # the stage that computes each output
    # A concatenation that is a stage has no kernel: each part is a stage that is stored inside it.
    parts: dict[Node, list[Node]]
    # For a result that overwrites an argument, a last copy. It runs only if the result cannot be
    # stored there at once.
    write_backs: dict[Node, Node]
    initials: dict[Node, Node]  # what each scatter writes into: its target, or a copy of that

    @cached_property
    def order(self) -> dict[Node, int]:
        return {node: k for k, node in enumerate(self.stages)}


def make_stages(graph: ir.Graph, chosen: Mapping[Node, str], precision: Precision) -> StagedGraph:
    """Stages for the `chosen` values, each with its reason, and the copies that storing needs."""
    in_place, early_reads = scatters_in_place(graph, chosen)
    reasons = dict(chosen)
    copies: dict[Node, list[Node]] = defaultdict(list)

    def copy_of(node: Node, reason: str) -> Node:
        copy = ir.Copy(node, origin=node.origin)
        if node.size:
            copies[node].append(copy)
            reasons[copy] = reason
        return copy

    initials: dict[Node, Node] = {
        node: node.target if node in in_place else copy_of(node.target, "a scatter starts from it")
        for node in graph.live
        if isinstance(node, ir.Scatter)
    }
    updated = {
        x.node: x for x in graph.outputs if (own := into_argument(x)) and own[-1] in in_place
    }
    results: dict[Node, ir.Output] = {}
    for output in graph.outputs:
        node = _past_reshape(graph, output, chosen)
        keeps_f32 = node in precision.kept_in_f32 and is_half(node.dtype)
        is_taken = node in results or node in updated or output.overwrites
        if (node not in chosen or is_taken or keeps_f32) and updated.get(node) is not output:
            node = copy_of(output.node, "it is a result")
        results[node] = output
    joined = (node for node in graph.live if isinstance(node, ir.Concat) and node in chosen)
    parts: dict[Node, list[Node]] = {
        whole: [copy_of(part, "it is part of a concatenation") for part in whole.parts]
        for whole in joined
    }
    overwriting = (x for x in results if results[x].overwrites and x.size and x not in updated)
    write_backs = {node: copy_of(node, "it overwrites an argument") for node in overwriting}

    nodes = [each for node in graph.live for each in (node, *copies[node])]
    stages = trace_reads([*nodes, *write_backs.values()], reasons, parts, early_reads)
    for node, initial in initials.items():
        stages[node].reads.append(Element(initial, stages[node].result.index))
    return StagedGraph(graph, precision, stages, tuple(results), parts, write_backs, initials)


def _past_reshape(graph: ir.Graph, output: ir.Output, chosen: Collection[Node]) -> Node:
    """A concatenation's parts can go straight into a result that only has another shape."""
    node = output.node
    if isinstance(node, ir.Reshape) and isinstance(node.source, ir.Concat) and node not in chosen:
        is_dense = output.strides is None or sz.same(output.strides, ix.dense_strides(node.shape))
        if is_dense and node.source not in graph.results:
            return node.source
    return node


def footprint(node: Node) -> int:
    """About the bytes that a value takes in memory: an input's expanded axes take none."""
    count = node.size
    if isinstance(node, ir.Input):
        axes = zip(node.shape, node.strides, strict=True)
        count = math.prod(n if stride else min(n, 1) for n, stride in axes)
    return sz.estimate(count) * node.dtype.itemsize


def trace_reads(
    nodes: Sequence[Node],
    chosen: dict[Node, str],
    assembled: Collection[Node],
    if_read: Mapping[Node, str] = {},
) -> dict[Node, Stage]:
    """Push every stage's index back through what it inlines, until it meets a stage or an input.

    A value that one stage would need at too many indices, or at too intricate a one, becomes a
    stage here, as do those `if_read`. The `assembled` values are stored by their parts. `nodes`
    has operands before users, and so has the result.
    """
    stages: dict[Node, Stage] = {}
    wanted: dict[Node, dict[Stage, dict[Element, None]]] = defaultdict(lambda: defaultdict(dict))
    for node in reversed(nodes):
        demands = wanted.pop(node, {})
        if not demands and node not in chosen:
            continue
        limits = (why_too_many(node, each, stage.size) for stage, each in demands.items())
        reason = chosen.get(node) or if_read.get(node) or next(filter(None, limits), None)
        if reason or isinstance(node, ir.Input | ir.Scalar):
            for stage, elements in demands.items():
                stage.reads += elements
            if not reason or node in assembled:
                continue
            stage = stages[node] = Stage(node, reason)
            stage.inlined.append(node)
            for needed in stage.operands():
                wanted[needed.node][stage][needed] = None
            continue
        for stage, elements in demands.items():
            for element in elements:
                stage.inlined.append(node)
                for needed in node.needs(element.index, element.mask):
                    wanted[needed.node][stage][needed] = None
    return dict(reversed(stages.items()))


def position(element: Element) -> Index:
    """Where the element lies in its array, in C order."""
    return ix.flatten(element.index, element.node.shape)
