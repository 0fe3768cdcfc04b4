"""Which products should make a frame's elements, and which should fold its columns."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from refuse import ir, sizes as sz
from refuse.dtypes import is_float
from refuse.ir import Node
from refuse.kernel import Target

FEW_RESULTS = 64  # a product with so few results per batch would leave nearly all of a tile idle
MOST_PRODUCTS = 2  # that make one frame, and that fold it
WIDEST_FOLD = 256  # results for each row, which all stay in registers
# A chain of few rows, as in decoding, is worth its mostly idle tiles from this width and length.
LEAST_WIDTH, LEAST_LENGTH = 16, 64
LIBRARY_BYTES = 4 << 20  # a result that small stays in a CPU's cache, and BLAS makes it sooner


@dataclass(frozen=True)
class Chains:
    makers: frozenset[Node] = frozenset()
    folds: Mapping[Node, int] = field(default_factory=dict)  # and which operand each one folds
    # For each value, the makers whose elements it is made from, one for one.
    frames: Mapping[Node, tuple[Node, ...]] = field(default_factory=dict)
    declined: Mapping[Node, str] = field(default_factory=dict)  # makers no more, and why
    made_again: frozenset[Node] = frozenset()  # the makers that have an equal: see `recompute`

    def without(self, reasons: Mapping[Node, str]) -> Chains:
        return replace(
            self, makers=self.makers - set(reasons), declined={**self.declined, **reasons}
        )


NO_CHAINS = Chains()


def is_thin(node: ir.Matmul, target: Target) -> bool:
    """Whether tiles would be mostly idle. BLAS is quick on all but inner products."""
    *_, m, n = node.shape
    if target.has.library_matmul:
        return sz.most(m * n) == 1
    return m * n <= FEW_RESULTS or m == 1 or n == 1


def products_behind(graph: ir.Graph) -> dict[Node, tuple[Node, ...]]:
    """For each value that is made from products element by element, the latest of those."""
    behind: dict[Node, tuple[Node, ...]] = {}
    for node in graph.live:
        if isinstance(node, ir.Matmul):
            behind[node] = (node,)
        elif _keeps_elements(node):
            whole = (x for x in node.operands if x in behind and sz.same(x.size, node.size))
            if products := {product for x in whole for product in behind[x]}:
                behind[node] = tuple(sorted(products, key=lambda x: x.serial))[-MOST_PRODUCTS:]
    return behind


def _keeps_elements(node: Node) -> bool:
    is_plain_copy = isinstance(node, ir.Copy) and not node.boundary
    return is_plain_copy or isinstance(node, ir.Pointwise | ir.Reshape | ir.Permute | ir.Expand)


def find_chains(graph: ir.Graph, target: Target) -> Chains:
    """A product plays one part at most. Those with the largest results choose first."""
    behind = products_behind(graph)
    if not behind:
        return NO_CHAINS
    reduced: set[Node] = set()
    folded: dict[Node, dict[ir.Matmul, int]] = defaultdict(dict)
    for node in graph.live:
        if isinstance(node, ir.Reduce):
            sources = behind.get(node.source, ())
            reduced.update(
                x for x in sources if _has_rows_of(x, node.length) or spans_rows(node, x)
            )
        elif isinstance(node, ir.Gather):
            reduced.update(behind.get(node.source, ()))
        elif isinstance(node, ir.Matmul) and is_float(node.dtype):
            for side, operand in enumerate(node.operands):
                for product in behind.get(operand, ()):
                    if _has_rows_of(product, node.depth) and _may_fold(node, side, target):
                        folded[product].setdefault(node, side)

    makers: set[Node] = set()
    folds: dict[Node, int] = {}
    for product in sorted({*reduced, *folded}, key=lambda x: (-sz.estimate(x.size), x.serial)):
        assert isinstance(product, ir.Matmul)
        own = {x: side for x, side in folded[product].items() if x not in makers}
        if product not in folds and (own or product in reduced) and _may_make(product, own, target):
            makers.add(product)
            folds = own | folds
    made = {node: tuple(x for x in products if x in makers) for node, products in behind.items()}
    frames = {node: products for node, products in made.items() if products}
    times = Counter(x.operands for x in makers)
    again = frozenset(x for x in makers if times[x.operands] > 1)
    return Chains(frozenset(makers), folds, frames, made_again=again)


def fold_width(fold: Node, side: int) -> int:
    return fold.shape[-1 - side]


def spans_rows(node: ir.Reduce, product: Node) -> bool:
    """Whether it takes in several whole rows of the product, which could be reduced first."""
    if node.op not in ("add", "maximum", "minimum") or node.source.ndim - 1 not in node.axes[1:]:
        return False
    length = node.source.shape[-1]
    is_product_row = sz.same(length, product.shape[-1])
    return is_product_row and LEAST_LENGTH <= sz.most(length) < sz.most(node.length)


def _has_rows_of(product: Node, length: int) -> bool:
    return any(sz.is_multiple(n, length) for n in product.shape[-2:])


def _may_fold(node: ir.Matmul, side: int, target: Target) -> bool:
    width = fold_width(node, side)
    if (sz.most(width) if side else width) > WIDEST_FOLD:
        return False
    return not is_thin(node, target) or sz.most(width) == 1 or _is_long(node, side)


def _is_long(fold: ir.Matmul, side: int) -> bool:
    return sz.most(fold_width(fold, side)) >= LEAST_WIDTH and sz.most(fold.depth) >= LEAST_LENGTH


def _may_make(product: ir.Matmul, folds: Mapping[ir.Matmul, int], target: Target) -> bool:
    if target.has.library_matmul:
        return sz.estimate(product.nbytes) > LIBRARY_BYTES
    return not is_thin(product, target) or any(_is_long(*fold) for fold in folds.items())
