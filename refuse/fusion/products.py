"""Products that share a kernel: two that meet in one tile, or a chain.

In a chain, products are members like any other. A *maker* gives the elements of the iteration
space, from operands in memory. A *fold* sums over its columns: its `k` is the space's `col`, and
its results have columns of their own.
"""

import math
from collections.abc import Mapping, Sequence

from refuse import index as ix, ir
from refuse.fusion import placement
from refuse.fusion.placement import Fold, IterationSpace, Refusal, Role, ScheduledStage
from refuse.fusion.stages import Stage
from refuse.index import Var
from refuse.ir import Element, Indices, Node
from refuse.kernel import Target
from refuse.passes.chains.find import MOST_PRODUCTS, WIDEST_FOLD, Chains
from refuse.passes.matmul_operands import stored_base

Folds = Mapping[Node, int]  # each with the side of the operand that it folds


def folds_among(stages: Sequence[Stage], chains: Chains) -> Folds:
    """The products that would fold one of these stages."""
    nodes = dict.fromkeys(stage.node for stage in stages)
    sides = ((node, chains.folds[node]) for node in nodes if node in chains.folds)
    return {node: side for node, side in sides if stored_base(node.operands[side]) in nodes}


def check_products(stages: Sequence[Stage], folds: Folds, chains: Chains, target: Target) -> None:
    """What can be told before any stage is placed."""
    products = [stage.node for stage in stages if isinstance(stage.node, ir.Matmul)]
    again = {x for stage in stages for x in chains.frames.get(stage.node, ())} & chains.made_again
    is_astray = any(isinstance(x.node, ir.Reduce) for x in stages) and not again <= set(products)
    if is_astray or len({node.operands for node in again}) < len(again):
        raise Refusal("the matrix is made again for another kernel, so that it is not stored")
    if not products:
        return
    if not (folds or any(isinstance(stage.node, ir.Reduce) for stage in stages)):
        _check_one_tile(stages, products, target)
        return
    makers = [node for node in products if node not in folds]
    for reason in filter(None, map(chains.declined.get, makers)):
        raise Refusal(reason)
    if not (makers and chains.makers.issuperset(makers)):
        making = "a product joins only the reductions of its own whole rows"
        raise Refusal(f"{making}, and products that fold those into {WIDEST_FOLD} results or fewer")
    if max(len(makers), len(folds)) > MOST_PRODUCTS:
        raise Refusal(f"at most {MOST_PRODUCTS} products make a tile, and as many fold it")


def _check_one_tile(stages: Sequence[Stage], products: Sequence[Node], target: Target) -> None:
    if target.has.library_matmul:
        raise Refusal("on the CPU, NumPy's BLAS computes the product")
    if len(products) == 1:
        return
    taken = {read.node for stage in stages for read in stage.reads}
    if any(stored_base(x) in {s.node for s in stages} for p in products for x in p.operands):
        raise Refusal("a product needs whole rows of its operand, not one tile")
    sides = [set(side) for side in zip(*(x.operands for x in products), strict=True)]
    are_alike = all(len({stored_base(x).dtype for x in side}) == 1 for side in sides)
    is_shared = len(products) == 2 and min(map(len, sides)) == 1
    if not (is_shared and are_alike and taken >= set(products)):
        raise Refusal("only two products that share an operand, and meet, share a tile")


def extend(host: IterationSpace, stages: Sequence[Stage], folds: Folds) -> IterationSpace:
    """`placement.extend`, where some stages are folds. One gives the space if no reduction does."""
    if folds and not host.reduces_rows:
        root = next(stage for stage in stages if stage.node in folds)
        host = _start(root, folds[root.node])

    def place(space: IterationSpace, stage: Stage) -> ScheduledStage:
        side = folds.get(stage.node)
        return placement.place(space, stage) if side is None else _place(space, stage, side)

    space = placement.extend(host, stages, place)
    if space.is_chain:
        _check_chain(space)
    return space


def _start(root: Stage, side: int) -> IterationSpace:
    *batch, m, n = root.shape
    rows = (*batch, n if side else m)
    space = IterationSpace(Var("row", math.prod(rows)), Var("col", root.k.extent), root)
    space.add(_folding(space, root, side, ix.unflatten(space.row.index, rows)))
    return space


def _folding(space: IterationSpace, stage: Stage, side: int, rows: Indices) -> ScheduledStage:
    own = Var("e", stage.shape[-1 - side])
    index = (*rows[:-1], own.index, rows[-1]) if side else (*rows, own.index)
    return ScheduledStage(stage, index, (), Role.ELEMENT, own, Fold(side, space.col.index))


def _place(space: IterationSpace, stage: Stage, side: int) -> ScheduledStage:
    """Place the operand as a copy of it would be, and see whether `k` then is the column."""
    copy, read = Stage(ir.Copy(stage.node.operands[side]), "it is folded"), stage.read_of(side)
    *batch, m, n = stage.axes
    axes = (*batch, stage.k, n) if side else (*batch, m, stage.k)
    renamed = dict(zip(axes, copy.index, strict=True))
    copy.reads = [Element(read.node, tuple(i.substitute(renamed) for i in read.index))]
    placed = placement.place(space, copy)
    *rows, y, x = placed.index
    rows, k = ([*rows, x], y) if side else ([*rows, y], x)
    if placed.mask or k != space.col.index or any(i.uses(space.col) for i in rows):
        raise Refusal(f"it does not sum along the kernel's rows of {space.col.extent:,}")
    member = _folding(space, stage, side, tuple(rows))
    placement.check_values(space, member, None)
    return member


def _check_chain(space: IterationSpace) -> None:
    """A tile has room for what is per element or per row, and for what follows one fold."""
    col, widths = space.col, {member.col for member in space.products if member.fold}
    for maker in (member for member in space.products if not member.fold):
        along = [i for i in maker.index if i.uses(col)]
        if not (len(along) == 1 and along[0] in maker.index[-2:] and along[0].has_stride(col, 1)):
            raise Refusal(
                f"the kernel's rows of {col.extent:,} are not along a side of the product"
            )
    for member in space.members.values():
        if member.role is Role.COLUMN:
            raise Refusal("a product shares a kernel with reductions in one direction only")
        if member.role is Role.ELEMENT and (member.col not in (col, *widths) or len(widths) > 1):
            raise Refusal("beside the rows that it reduces, a chain has rows of one other width")
