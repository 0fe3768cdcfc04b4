"""Legalising products for a target.

A thin product becomes a sum. An operand that TMA, the engine that copies tiles for tensor cores,
cannot address is copied first, and so is a large one that every tile of float32 would transpose.
"""

from collections.abc import Sequence
from typing import NamedTuple

from refuse import index as ix, ir, sizes as sz
from refuse.dtypes import F32, I8, U8, DType, is_float, is_half
from refuse.graph import build
from refuse.index import Digit, Index, Var, step_of
from refuse.ir import New, Node, is_widening
from refuse.kernel import Target
from refuse.kernel.target import SECTOR
from refuse.kernel.tensor import ROW_BYTES
from refuse.passes.chains.find import NO_CHAINS, Chains, fold_width, is_thin
from refuse.passes.simplify import simplify

DEEP = 2048  # terms of each sum, from which even a small tile has work for a whole block
# A copy pays once each element is used this often, in a product large enough to hide a launch.
WORTHWHILE_REUSE = 128
WORTHWHILE_TERMS = 1 << 28
# Rows that straddle sectors slow TMA, even for paired tiles. If both operands' do, copies pay at:
REUSE_OF_STRADDLING = 8192
REUSE_OF_TRANSPOSED = 2048
MOST_TRANSPOSED_BYTES = 1 << 30  # a few percent of speed are worth no more memory


def legalize_matmuls(graph: ir.Graph, target: Target, chains: Chains = NO_CHAINS) -> ir.Graph:
    if not any(isinstance(node, ir.Matmul) for node in graph.nodes):
        return graph

    def rule(old: Node, new: New) -> Node:
        node = ir.rebuilt(old, new)
        if not (isinstance(node, ir.Matmul) and node.size):
            return node
        side = chains.folds.get(old)
        if side is not None and sz.most(fold_width(old, side)) == 1:
            return as_sum(node)
        if is_thin(node, target) and side is None and old not in chains.makers:
            return as_sum(node)
        is_plain_f32 = {stored_base(x).dtype for x in node.operands} == {node.dtype} == {F32}
        if is_plain_f32 and not graph.tf32:
            is_alone = side is None and old not in chains.makers
            return _with_operands_across_k(node) if is_alone and target.has.async_copy else node
        return _with_aligned_operands(node, graph.tf32) if target.has.mma else node

    return simplify(ir.rewrite(graph, rule))


def as_sum(node: ir.Matmul) -> Node:
    """A product as a reduction, which fuses with its operands and runs at the speed of memory."""
    *batch, m, n = node.shape
    depth = node.depth

    def spread(operand: Node, shape: tuple[int, ...]) -> Node:
        if is_half(node.dtype):
            operand = build.widen(ir.Pointwise("cast", (operand,), node.dtype))  # rounded first
        return ir.Expand(ir.Reshape(operand, (*batch, *shape)), (*batch, m, depth, n))

    terms = spread(node.a, (m, depth, 1)) * spread(node.b, (1, depth, n))
    total = ir.Reduce("add", terms, (len(batch) + 1,))
    return build.narrow(ir.Reshape(total, node.shape), node.dtype)


def stored_base(operand: Node) -> Node:
    """What a matmul reads from memory: its operand, less the views and the exact casts."""
    while is_widening(operand) or isinstance(operand, ir.View):
        operand = operand.operands[0]
    return operand


def tensor_type(result: DType, stored: Sequence[DType], tf32: bool) -> DType | None:
    """The type in which tensor cores multiply operands stored so, if they can to full precision."""
    kinds = set(stored)
    if not is_float(result):
        return stored[0] if result.itemsize <= 4 and kinds in ({I8}, {U8}) else None
    if result.itemsize > 4:
        return None
    floats = kinds - {I8, U8}  # a byte is exact in either 16-bit float
    if len(floats) == 1 and is_half(half := floats.pop()):
        return half
    return F32 if tf32 and kinds == {F32} else None


def suits_tensor_cores(product: Node, tf32: bool) -> bool:
    stored = [stored_base(x).dtype for x in product.operands]
    return tensor_type(product.dtype, stored, tf32) is not None


class Axis(NamedTuple):
    """One axis of a tensor map: a digit of one of the loop variables."""

    var: Var
    digit: Digit


def tma_axes(
    address: Index, misalignment: int, size: int, fast: Var, slow: Var, rows: int, batch: Var
) -> list[Axis] | None:
    """The axes under which TMA can move boxes of this view, if there are any."""
    found = [ix.digits(address, var) for var in (fast, slow, batch)]
    if sz.most(slow.extent) == 1:  # a single row may have any pitch
        found[1] = [Digit(1, 1, 16 // size)]
    if address.has_lookup or None in found or not (found[0] and found[1]):
        return None
    pairs = zip((fast, slow, batch), found, strict=True)
    along, down, batches = ([Axis(var, digit) for digit in digits or ()] for var, digits in pairs)
    axes = [along[-1], down[-1], *(a for a in along[:-1] + down[:-1] + batches if a.digit.stride)]
    for own, box in ((along, ROW_BYTES // size), (down, rows)):
        if len(own) > 1 and not (sz.is_multiple(own[-1].digit.extent, box) and own[0].digit.stride):
            return None  # a box would straddle two runs, or could not tell where the array ends
    if len(axes) > 5 or not sz.same(axes[0].digit.stride, 1):
        return None
    strides = [axis.digit.stride * size for axis in axes[1:]]
    start = (address.at({}) + misalignment) * size
    aligned = start % 16 == 0 and all(0 < n < 2**40 and n % 16 == 0 for n in strides)
    return axes if aligned and all(axis.digit.extent < 2**31 for axis in axes) else None


def runs_along_k(address: Index, side: Var, k: Var) -> bool:
    by_k, by_side = (abs(step_of(address, var)) for var in (k, side))
    return 0 < by_k < by_side or not by_side


def _with_aligned_operands(product: ir.Matmul, tf32: bool) -> Node:
    """The product, of aligned copies of the operands that the fast main loops cannot address."""
    stored = [stored_base(operand).dtype for operand in product.operands]
    dtype = tensor_type(product.dtype, stored, tf32)
    terms = product.size * product.depth
    if dtype is None or stored[0] != stored[1] or sz.most(terms) < WORTHWHILE_TERMS:
        return product
    operands = list(product.operands)

    def orders(alignment: int) -> list[bool | None]:
        return [_awkward(x, x.ndim - 1 - k, dtype, alignment) for k, x in enumerate(operands)]

    is_reused = all(sz.least(n) >= REUSE_OF_STRADDLING for n in product.shape[-2:])
    straddling = is_reused and None not in orders(SECTOR)
    for which, along_k in enumerate(orders(SECTOR if straddling else 16)):
        if along_k is None:
            continue
        if terms < WORTHWHILE_TERMS or product.shape[-1 - which] < WORTHWHILE_REUSE:
            return product
        operands[which] = _aligned_copy(operands[which], along_k != (which == 0))
    return ir.Matmul(*operands)


def _with_operands_across_k(product: ir.Matmul) -> Node:
    """Without tensor cores, every tile would transpose an operand that runs along k."""
    if sz.least(product.size * product.depth) < WORTHWHILE_TERMS:
        return product
    operands = list(product.operands)
    for which, x in enumerate(operands):
        is_reused = sz.least(product.shape[-1 - which]) >= REUSE_OF_TRANSPOSED
        base, address, _, side, k = _lying(x, x.ndim - 1 - which)
        is_modest = isinstance(base, ir.Input) and sz.most(base.nbytes) <= MOST_TRANSPOSED_BYTES
        if is_reused and is_modest and runs_along_k(address, side, k):
            operands[which] = _aligned_copy(x, transposed=which == 0)
    return ir.Matmul(*operands)


def _lying(operand: Node, k_axis: int) -> tuple[Node, Index, Var, Var, Var]:
    """The array behind an operand, and the address in it of each batch, side and k."""
    batch = Var("z", operand.size // (operand.shape[-2] * operand.shape[-1]))
    last = [Var(name, n) for name, n in zip("yx", operand.shape[-2:], strict=True)]
    k, side = last if k_axis == operand.ndim - 2 else last[::-1]
    index = (*ix.unflatten(batch.index, operand.shape[:-2]), *(var.index for var in last))
    base = stored_base(operand)
    while operand is not base:
        ((operand, index, _),) = operand.needs(index, ())
    strides = base.strides if isinstance(base, ir.Input) else ix.dense_strides(base.shape)
    return base, ix.dot(index, strides), batch, side, k


def _awkward(operand: Node, k_axis: int, dtype: DType, alignment: int) -> bool | None:
    """None if the operand is fine as it lies; otherwise whether a copy should run along k."""
    base, address, batch, side, k = _lying(operand, k_axis)
    if isinstance(base, ir.Copy) and base.aligned:
        return None
    misalignment = base.misalignment if isinstance(base, ir.Input) else 0
    along_k = runs_along_k(address, side, k) or not is_half(dtype)  # only 16-bit types transpose
    fast, slow = (k, side) if along_k else (side, k)
    axes = tma_axes(address, misalignment, dtype.itemsize, fast, slow, 64, batch)
    aligned = axes and axes[1].digit.stride * dtype.itemsize % alignment == 0
    return None if aligned and address.stride(k) else along_k


def _aligned_copy(operand: Node, transposed: bool) -> Node:
    """The copy holds the stored type, and a broadcast batch once."""
    views, node, copied, shape = [], operand, stored_base(operand), operand.shape
    while node is not copied:
        if isinstance(node, ir.View):
            views.append(node)
        node = node.operands[0]
    if views and type(views[0]) is ir.Expand and sz.same(views[0].source.shape[-2:], shape[-2:]):
        views.pop(0)
    for view in reversed(views):
        copied = type(view)(copied, *ir.arguments(view, lambda source: source)[1:])

    def oriented(x: Node) -> Node:
        swap = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
        return ir.Permute(x, swap) if transposed else x

    copied = ir.Copy(oriented(copied), aligned=True)
    return build.cast(ir.Expand(oriented(copied), shape), operand.dtype)
