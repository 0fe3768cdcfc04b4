"""Ops that write at indices. Each is a scatter at the positions that its lookup would read."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import fx

from refuse import ir
from refuse.dtypes import BOOL, DType, widened
from refuse.frontends.torch import movement, nodes
from refuse.frontends.torch.elementwise import scaled
from refuse.frontends.torch.nodes import example
from refuse.frontends.torch.table import Value, translates, typed
from refuse.graph import build, scatters, views
from refuse.graph.scatters import flat_positions
from refuse.ir import Node
from refuse.passes.scatters import FEW_STEPS

COMBINERS = {None: "assign", "add": "add", "multiply": "multiply"}
COMBINERS |= {"sum": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}
BUSY = 1 << 15  # threads, each with updates of its own, that keep a GPU at work without a sort
WIDE, MANY_UPDATES = 64, 1 << 22  # from which sorted rows are added sooner than by atomics
UNSORTED = 3072  # lookups, whose gradient PyTorch adds in one kernel

Indices = Sequence[Node | None]


def _scatter(op: str, x: Node, positions: Node, updates: Value) -> Node:
    updates = typed(updates, x.dtype)
    extra = max(updates.ndim - positions.ndim, 0)  # axes of size 1
    return scatters.scatter(op, x, positions, build.reshape(updates, updates.shape[extra:]))


@translates("index_put index_put_ _unsafe_index_put")
def index_put(
    out: DType, x: Node, indices: Indices, values: Node, accumulate: bool = False
) -> Node:
    *before, last = indices
    if last is not None and last.dtype == BOOL:
        mask = build.reshape(last, (*last.shape, *[1] * (x.ndim - len(before) - last.ndim)))
        values = typed(build.reshape(values, values.shape[-x.ndim :] if x.ndim else ()), out)
        return build.where(mask, build.elementwise("add", x, values) if accumulate else values, x)
    positions = movement.index(out, flat_positions(x.shape), indices)
    return _scatter("add" if accumulate else "assign", x, positions, values)


def _along(op: str, x: Node, dim: int, index: Node, source: Value) -> Node:
    positions = movement.index_select(x.dtype, flat_positions(x.shape), dim, index)
    return _scatter(op, x, positions, source)


@translates("index_copy index_copy_")
def index_copy(out: DType, x: Node, dim: int, index: Node, source: Node) -> Node:
    return _along("assign", x, dim, index, source)


@translates("index_fill index_fill_")
def index_fill(out: DType, x: Node, dim: int, index: Node, value: Value) -> Node:
    """Unlike its relatives, it takes negative indices."""
    index = views.checked_index(index, x.shape[dim] if x.ndim else 1)
    return _along("assign", x, dim, index, value)


@translates("index_add index_add_")
def index_add(out: DType, x: Node, dim: int, index: Node, source: Node, alpha: float = 1) -> Node:
    return _along("add", x, dim, index, scaled(source, alpha))


@translates("scatter scatter_ scatter_reduce scatter_reduce_")
def scatter(
    out: DType,
    x: Node,
    dim: int,
    index: Node,
    source: Value,
    reduce: str | None = None,
    include_self: bool = True,
) -> Node:
    positions = movement.gather(out, flat_positions(x.shape), dim, index)
    if isinstance(source, Node) and source.ndim and index.size:
        source = _corner(source, index)
    return _scatter(COMBINERS[reduce], x, positions, source)


def _corner(x: Node, like: Node) -> Node:
    for axis, n in enumerate(build.with_rank(like, 1).shape):
        x = views.slice_axis(x, axis, slice(n))
    return x


translates("scatter_add scatter_add_")(partial(scatter, reduce="add"))


@translates("embedding_dense_backward")
def embedding_gradient(
    out: DType, grad: Node, index: Node, rows: int, padding: int, by_frequency: bool
) -> Node:
    table = build.full((rows, grad.shape[-1]), 0, widened(out))
    is_padding = build.equal(ir.Reshape(ir.Iota(rows), (rows, 1)), padding)
    total = _scatter(
        "add", table, movement.embedding(out, flat_positions(table.shape), index), grad
    )
    return build.narrow(build.where(is_padding, 0, total) if padding >= 0 else total, out)


# Which are ours

_BY_ELEMENTS = ("scatter", "scatter_add", "scatter_reduce")
_BY_SLICES = ("index_copy", "index_add", "index_fill")
SCATTERS = ("index_put", *_BY_ELEMENTS, *_BY_SLICES)


def kind(node: fx.Node) -> str:
    """The op's name, whether or not it works in place."""
    return nodes.name(node).removeprefix("_unsafe_").removesuffix("_")


def why_not_scatter(node: fx.Node, on_gpu: bool) -> str | None:
    op, args = kind(node), node.args
    if op not in (*SCATTERS, "embedding_dense_backward"):
        return None
    is_scaled = op == "embedding_dense_backward" and args[4]
    if is_scaled or "mean" in args[4:] or not node.kwargs.get("include_self", True):
        return "it counts the updates of each element"
    if op == "index_put" and nodes.has_mask(args[1]):
        return None if _is_selection(node) else "the number of its updates depends on a mask"
    indices = [*filter(None, args[1])] if op == "index_put" else [args[2 if op in SCATTERS else 1]]
    shape = torch.broadcast_shapes(*(nodes.shape_of(example(x)) for x in indices))
    return "we would sort its indices, and be slower" if on_gpu and _is_slow(node, shape) else None


def _is_slow(node: fx.Node, indices: Sequence[int]) -> bool:
    """Where many updates may meet, we sort them, and most of PyTorch's kernels let them race."""
    op, result = kind(node), example(node)
    count, shape = math.prod(indices), nodes.shape_of(result) or (1,)
    steps = indices[node.args[1]] if op in _BY_ELEMENTS and indices else count
    threads = count // max(steps, 1)
    if op in _BY_SLICES:
        threads = nodes.size(node) // max(shape[node.args[1]], 1)
    if op == "embedding_dense_backward":  # a 16-bit table takes two more passes, in float32
        return count <= UNSORTED or (result.itemsize == 2 and shape[0] > 4 * count)
    is_add = op.endswith("_add") or (op == "index_put" and True in node.args[3:])
    is_count = is_add and result.dtype in (torch.int32, torch.int64)
    adds_rows = op == "index_add" and threads >= WIDE and steps * threads >= MANY_UPDATES
    return not (steps <= FEW_STEPS or threads >= BUSY or is_count or adds_rows)


def _is_selection(put: fx.Node) -> bool:
    """Whether one mask picks the elements, and all that it picks get the same values."""
    x, (*before, mask), values = put.args[:3]
    if any(before) or mask is None or example(mask).dtype != torch.bool:
        return False
    trailing = example(x).ndim - len(before) - example(mask).ndim
    sizes = [*map(nodes.typical, example(values).shape)]
    return math.prod(sizes[: max(len(sizes) - trailing, 0)]) == 1
