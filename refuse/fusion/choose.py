"""Which values should be stages: inlining and recomputation, against storing and rereading."""

import heapq
from collections.abc import Collection, Iterator, Sequence

from refuse import ir, sizes as sz
from refuse.dtypes import is_float
from refuse.fusion.index_maps import is_extension
from refuse.fusion.operands import is_computed_on_the_way
from refuse.fusion.stages import footprint, loop_reason, trace_reads
from refuse.graph.backing import Backing
from refuse.graph.scatters import path
from refuse.ir import LOOPS, Node
from refuse.kernel.target import Target
from refuse.ops import OPS
from refuse.passes.chains.find import NO_CHAINS, Chains
from refuse.passes.matmul_operands import stored_base

MAX_INLINED_OPS = 512  # compile time grows faster than a kernel's length
MAX_INLINED_OPERANDS = 48  # a launch has room for 4 KB of arguments
MAX_INLINED_PARTS = 4  # an inlined concatenation tests every part for every element
COSTLY = 48  # instructions per element that take as long as storing and rereading it
FUNCTION = 10  # instructions of the cheapest transcendental op
LARGE = 1 << 20  # elements from which a second launch costs little
MANY_ROWS = 256  # of a thin product, each of which would compute its vector again
HUGE = 1 << 24  # elements from which a virtual value is computed again, whatever that costs

Nodes = frozenset[Node]


def choose_stages(
    graph: ir.Graph, target: Target, chains: Chains = NO_CHAINS, store_operands: bool = False
) -> dict[Node, str]:
    """The values that should be stages, each with its reason."""
    chosen: dict[Node, str] = {}
    backing = Backing(graph.live)
    for node in graph.live:
        if isinstance(node, LOOPS):
            chosen[node] = loop_reason(node)
        elif isinstance(node, ir.Copy):
            chosen[node] = f"a {'cut' if node.boundary else 'copy'} is asked for here"
        elif target.has.serial and is_extension(node) and len(graph.users[node]) > 3:
            chosen[node] = "a CPU would be slow to choose between its parts for every neighbour"
        if isinstance(node, ir.Matmul):
            is_chained = node in chains.makers or node in chains.folds
            may_compute = not (is_chained or target.has.library_matmul or store_operands)
            for side, base in enumerate(map(stored_base, node.operands)):
                if isinstance(base, ir.Input) or base in chosen:
                    continue
                if not (may_compute and is_computed_on_the_way(graph, node, side, chosen, backing)):
                    chosen[base] = "a matmul reads its operands many times over"
    for node in (output.node for output in graph.outputs if output.overwrites):
        if isinstance(node, ir.Pointwise) and graph.users[node]:
            chosen.setdefault(node, "it replaces the argument that it is computed from")
    for node in graph.live:
        if isinstance(node, ir.Matmul):
            _end_epilogue(graph, node, chosen)
    _limit_recomputation(graph, chosen, backing)
    return chosen


def _end_epilogue(graph: ir.Graph, product: Node, chosen: dict[Node, str]) -> None:
    """Follow the pointwise work after a matmul, and cut it where the fewest bytes cross."""
    best, users = product, graph.users
    waiting, seen = [(product.serial, product)], {product}
    while waiting:
        _, node = heapq.heappop(waiting)
        is_no_larger = node.dtype.itemsize <= best.dtype.itemsize
        if not waiting and is_no_larger and isinstance(node, ir.Pointwise):
            best = node  # all that comes later passes through this one value
        if node in graph.results or (node in chosen and node is not product):
            break
        if not all(_follows_elementwise(user, node) for user in users[node]):
            break
        for user in set(users[node]) - seen:
            seen.add(user)
            heapq.heappush(waiting, (user.serial, user))
    if best is not product:
        sizes = f"{best.nbytes:,} B are no more than the product's {product.nbytes:,} B"
        chosen.setdefault(best, f"it ends a matmul's epilogue: its {sizes}")
    elif len(seen) > 1:
        chosen[product] = f"no epilogue would store less than the product's {product.nbytes:,} B"


def _follows_elementwise(user: Node, node: Node) -> bool:
    is_elementwise = isinstance(user, ir.Pointwise | ir.Reshape | ir.Permute)
    return is_elementwise and sz.same(user.size, node.size)


def _limit_recomputation(graph: ir.Graph, chosen: dict[Node, str], backing: Backing) -> None:
    """Make a stage of each value that is dearer to compute again than to store and reread."""
    nodes, users, outputs = graph.live, graph.users, graph.results
    owners: dict[Node, set[object]] = {}  # up to two of the stages that would inline each node
    forks: dict[Node, bool] = {}  # whether the paths to those stages part here
    for node in reversed(nodes):
        direct = set(users[node])
        found = set().union(*({user} if user in chosen else owners[user] for user in direct))
        if node in outputs:
            found.add(("result", node))
        owners[node] = {found.pop() for _ in range(min(2, len(found)))}
        views = [user for user in direct if isinstance(user, ir.View) and user not in chosen]
        is_used_twice = len(direct) > 1 or (bool(direct) and node in outputs)
        forks[node] = is_used_twice or any(forks[view] for view in views)

    too_large: set[Node] = set()
    vectors = set(_reused_vectors(nodes))
    for node, ops, leaves in _pieces(nodes, chosen, too_large):
        is_huge = backing.is_virtual(node) and sz.estimate(node.size) > HUGE
        shared = forks[node] and len(owners[node]) > 1 and not is_huge
        reason = _why_by_parts(graph, node, leaves) if isinstance(node, ir.Concat) else None
        if node in vectors and len(ops) > 2 and any(isinstance(x, LOOPS) for x in leaves):
            reason = reason or "every row of a matrix is multiplied by it"
        if reason := reason or _why_not_inline(graph, node, ops, leaves, shared, backing):
            chosen[node] = reason
        elif reason := _why_too_large(ops, leaves):
            too_large.add(node)
            if len(owners[node]) > 1:
                chosen[node] = reason
    if too_large:
        _limit_size(nodes, chosen, outputs)


def _reused_vectors(nodes: Sequence[Node]) -> Iterator[Node]:
    """The vectors of thin products. One that follows a reduction is best made in that kernel."""
    for node in nodes:
        if isinstance(node, ir.Reduce) and ir.is_op(node.source, "multiply"):
            terms = sz.estimate(node.source.size)
            for vector in map(stored_base, node.source.operands):
                is_reused = terms >= max(LARGE, MANY_ROWS * sz.estimate(vector.size))
                if is_reused and sz.same(vector.size, node.length):
                    yield vector


def _limit_size(nodes: Sequence[Node], chosen: dict[Node, str], outputs: set[Node]) -> None:
    """Cut what is still too large once it is cut for its indices, as a stencil is between steps."""
    results = dict.fromkeys((node for node in outputs if node.operands), "it is a result")
    stages = trace_reads(nodes, results | chosen, set())
    anyway = {node: stage.reason for node, stage in stages.items() if node not in outputs}
    cuts: dict[Node, str] = {}
    for node, ops, leaves in _pieces(nodes, chosen, anyway, cuts):
        if reason := _why_too_large(ops, leaves):
            cuts[node] = reason
    if cuts:  # which might spare some of the others, and so join two pieces again
        chosen |= anyway | cuts


def _pieces(nodes: Sequence[Node], *cuts: Collection[Node]) -> Iterator[tuple[Node, Nodes, Nodes]]:
    """Each op that could be cut, with the ops that it would inline and the arrays it would read.

    The caller may add the op to `cuts` before it asks for the next.
    """
    ops: dict[Node, Nodes] = {}
    leaves: dict[Node, Nodes] = {}
    addresses = {step for x in nodes if isinstance(x, ir.Scatter) for step in path(x.positions)}

    def is_leaf(node: Node) -> bool:
        return isinstance(node, ir.Input | ir.Scalar) or any(node in each for each in cuts)

    for node in nodes:
        if isinstance(node, ir.View):
            ops[node], leaves[node] = ops[node.source], leaves[node.source]
        else:
            ops[node] = frozenset({node}).union(*(ops[x] for x in node.operands))
            leaves[node] = frozenset().union(*(leaves[x] for x in node.operands))
            if node.operands and not (is_leaf(node) or node in addresses):
                yield node, ops[node], leaves[node]
        if is_leaf(node):
            ops[node], leaves[node] = frozenset(), frozenset({node})


def _why_too_large(ops: Nodes, leaves: Nodes) -> str | None:
    if len(ops) > MAX_INLINED_OPS or len(leaves) > MAX_INLINED_OPERANDS:
        return f"{len(ops)} ops on {len(leaves)} operands are enough for one piece"
    return None


def _why_by_parts(graph: ir.Graph, node: ir.Concat, leaves: Nodes) -> str | None:
    if len(node.parts) > MAX_INLINED_PARTS:
        return f"each of its {len(node.parts)} parts is stored straight into its slice"
    if node in graph.results and any(leaf.operands for leaf in leaves):
        return "each of its parts is stored straight into its slice"
    if sz.estimate(node.size) >= LARGE and _is_result(graph, node):
        functions = [OPS[x.op].cost for x in node.parts if isinstance(x, ir.Pointwise)]
        if sum(sorted(functions)[:-1]) >= FUNCTION:
            return "each of its parts is stored straight into its slice, and so computed only there"
    return None


def _is_result(graph: ir.Graph, node: Node) -> bool:
    reshaped = (user for user in graph.users[node] if isinstance(user, ir.Reshape))
    return any(x in graph.results for x in (node, *reshaped))


def _why_not_inline(
    graph: ir.Graph, node: Node, ops: Nodes, leaves: Nodes, shared: bool, backing: Backing
) -> str | None:
    users, outputs = graph.users[node], graph.results
    size, nbytes = sz.estimate(node.size), sz.estimate(node.nbytes)
    expanded = max((sz.estimate(u.size) for u in users if isinstance(u, ir.Expand)), default=0)
    repeated = expanded >= max(8 * size, LARGE)
    is_index_arithmetic = not leaves and not any(is_float(x.dtype) for x in ops)
    if is_index_arithmetic or not (shared or repeated):
        return None
    cost = sum(OPS[x.op].cost for x in ops if isinstance(x, ir.Pointwise))
    # Beside a virtual value no memory hides the arithmetic, and a small table soon pays its launch.
    pairs = (x for user in users if isinstance(user, ir.Expand) for x in graph.users[user])
    is_table = size <= LARGE // 16 and cost * expanded > 32 * HUGE
    if cost > COSTLY or (is_table and cost >= 8 and any(map(backing.is_virtual, pairs))):
        return f"it is used several times, and takes about {cost} instructions per element"
    if shared and node in outputs and any(ir.is_op(x, "philox") for x in ops):
        return "it is a result, and its users need not draw it again"
    # Two users read the operands twice, or read them once and then write and read the value.
    reread = sum(min(footprint(leaf), size * leaf.dtype.itemsize) for leaf in leaves)
    if shared and reread > (1.25 if node in outputs else 2.5) * nbytes:
        return f"computing it again would read {reread:,} B, and it has {nbytes:,} B"
    return None
