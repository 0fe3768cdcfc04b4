"""Grouping the nodes that we translate into regions, between the ops that PyTorch runs.

The graph is walked in order. A value that must be in memory starts a region, which takes along
all connected work whose operands are at hand by then. A product reads its operands from memory,
so regions end there too. That costs nothing, and it keeps them small: repeated layers give equal
regions, and each saved tensor is freed soon after its last use. Thin products and the folds of
chains do fuse with their operands, and end no region.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import SymBool, SymFloat, SymInt
from torch.fx import Graph, Node

from refuse.frontends.torch import nodes, products
from refuse.frontends.torch.nodes import example


class Group(NamedTuple):
    """The nodes of a region, in the graph's order."""

    members: list[Node]
    outputs: list[Node]


def partition(graph: Graph, ours: set[Node], chains: products.Chains) -> Iterator[Node | Group]:
    """What to run, in order. Views are left out: whoever needs one takes it."""
    return _Partitioner(graph, ours, chains).run()


class _Partitioner:
    def __init__(self, graph: Graph, ours: set[Node], chains: products.Chains) -> None:
        self.ours, self.chains = ours, chains
        self.position = {node: k for k, node in enumerate(graph.nodes)}
        self.stored: set[Node] = set()  # what must be in memory, whichever region makes it
        self.inlined: set[Node] = set()  # what each region that needs it works out again
        self.sources: dict[Node, set[Node]] = {}  # operands, seen through what is inlined
        self.before: dict[Node, set[Node]] = defaultdict(set)  # may not be in a later region
        self.earlier: dict[Node, set[Node]] = defaultdict(set)  # must be in an earlier one
        self.users: dict[Node, set[Node]] = defaultdict(set)
        self.followers: dict[Node, set[Node]] = defaultdict(set)
        self.last_writes: dict[Node, int] = {}  # which the readers before them need not outlast
        self.done: set[Node] = set()
        self.ready: set[Node] = set()  # what the next region could hold
        for node in graph.nodes:
            self.find_stored(node)
            self.order_around_writes(node)
        self.ordered = set().union(*self.before.values(), filter(nodes.written, graph.nodes))
        for node in graph.nodes:
            self.link(node)
        writes = set(filter(nodes.written, ours))
        self.counters = {node for node in writes if nodes.size(node) == 1}
        self.ends = writes | self.sources[graph.output_node()]
        theirs = [x for x in graph.nodes if x.op != "output" and (x not in ours or _is_tiled(x))]
        self.last_of_theirs = theirs[-1] if theirs else None

    # What depends on what

    def find_stored(self, node: Node) -> None:
        for operand in node.all_input_nodes:
            if node not in self.ours or nodes.device(operand) != nodes.device(node):
                while operand in self.ours and nodes.is_view(operand):
                    operand = operand.args[0]
                self.stored.add(operand)

    def order_around_writes(self, node: Node) -> None:
        for target in nodes.written(node):
            self.stored.add(node)
            memory = nodes.base(target)
            since, self.last_writes[memory] = self.last_writes.get(memory, -1), self.position[node]
            for reader in nodes.readers(memory):
                if since < self.position[reader] < self.position[node]:
                    self.before[node].update(_results(reader, self.ours))
                elif self.position[reader] > self.position[node]:
                    self.earlier[reader].add(node)

    def link(self, node: Node) -> None:
        found = {x: self.sources[x] if x in self.inlined else {x} for x in node.all_input_nodes}
        sources = self.sources[node] = set().union(*found.values())
        for operand in self.inlined.intersection(node.all_input_nodes):
            self.earlier[node] |= self.earlier[operand]
        self.earlier[node] |= {x for x in sources if nodes.device(x) != nodes.device(node)}
        if node in self.ours and self.is_free(node):
            self.inlined.add(node)
            return
        if _is_tiled(node):
            loaded = found.keys() - {self.chains.folds.get(node)}
            self.earlier[node].update(*(found[x] for x in loaded))
        if node not in self.ours:
            self.earlier[node] |= self.before[node]
        self.before[node] |= sources
        self.stored |= self.earlier[node]
        for source in sources:
            self.users[source].add(node)
        for other in self.before[node] | self.earlier[node]:
            self.followers[other].add(node)

    def is_free(self, node: Node) -> bool:
        """Views, widening casts and patterns made from nothing are not worth storing."""
        if nodes.is_view(node) or isinstance(example(node), tuple | list):
            return True
        if node in self.stored or node in self.ordered or nodes.is_product(node):
            return False
        if nodes.is_cast(node) and example(node).itemsize > example(node.args[0]).itemsize:
            return True
        if nodes.name(node) == "clone" and all(map(self.reads_views, nodes.readers(node))):
            return True
        return not any(map(nodes.tensors, self.sources[node])) and not nodes.shrinks(node)

    def reads_views(self, node: Node) -> bool:
        """Such a product needs none of the copies by which PyTorch joins the axes of a batch."""
        is_thin = nodes.is_product(node) and products.is_thin(node)
        return node in self.ours and (is_thin or node in self.chains or nodes.is_attention(node))

    # The walk

    def run(self) -> Iterator[Node | Group]:
        to_run = [node for node in self.position if node not in self.inlined]
        self.wake(to_run)
        # Arguments and sums of sizes go first, so that no region has to wait for them.
        for node in to_run:
            if _costs_nothing(node) and self.sources[node] <= self.done:
                yield node
                self.finish([node])
        for node in to_run:
            if node in self.done:
                continue
            if node not in self.ours:
                yield node
                self.finish([node])
            elif node in self.stored or (_is_tiled(node) and node not in self.chains.makers):
                yield self.take_region(node)  # at a product, so that no operand outstays its use

    def finish(self, finished: Iterable[Node]) -> None:
        self.done.update(finished)
        self.ready.difference_update(finished)
        self.wake(follower for node in finished for follower in self.followers[node])

    def wake(self, candidates: Iterable[Node]) -> None:
        waiting = list(candidates)
        while waiting:
            node = waiting.pop()
            if node not in self.ours or node in self.ready or node in self.done:
                continue
            if self.earlier[node] <= self.done and self.before[node] - self.done <= self.ready:
                self.ready.add(node)
                waiting += self.followers[node]

    def take_region(self, start: Node) -> Group:
        """To share launches, counters go along, and so does all else once PyTorch has finished."""
        is_last = self.last_of_theirs in self.done
        ends = self.ready & (self.ends if is_last else self.counters)
        along = [x for x in ends if nodes.device(x) == nodes.device(start) and not _is_tiled(x)]
        connected = nodes.closure([start, *along], self.neighbours)
        wanted = [node for node in connected if node in self.stored or nodes.shrinks(node)]
        work = nodes.closure([start, *wanted], lambda node: self.before[node] - self.done)
        outputs = [node for node in work if node in self.stored or self.users[node] - work]
        members = nodes.closure(work, lambda node: self.inlined.intersection(node.all_input_nodes))
        self.finish(work)
        return Group(sorted(members), sorted(outputs))

    def neighbours(self, node: Node) -> set[Node]:
        """The ready nodes that might share a kernel with this one."""
        found = self.before[node] | self.followers[node]
        for source in self.sources[node]:
            if nodes.size(source) > 1 and not _is_tiled(node):
                found |= {user for user in self.users[source] if not _is_tiled(user)}
        return {other for other in found & self.ready if nodes.device(other) == nodes.device(node)}


def _is_tiled(node: Node) -> bool:
    """Whether it reads its operands from memory."""
    return nodes.is_attention(node) or (nodes.is_product(node) and not products.is_thin(node))


def _costs_nothing(node: Node) -> bool:
    if node.op in ("placeholder", "get_attr"):
        return True
    is_number = isinstance(example(node), SymInt | SymFloat | SymBool | int | float)
    return is_number and node.op == "call_function" and not nodes.is_op(node)


def _results(node: Node, ours: set[Node]) -> Iterable[Node]:
    """One of our ops that has several results is run through the nodes that pick them."""
    return node.users if node in ours and isinstance(example(node), tuple | list) else [node]
