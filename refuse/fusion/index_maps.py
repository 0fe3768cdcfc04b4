"""At how many indices, and how intricate ones, a stage may compute a value that it inlines."""

import math
from collections.abc import Collection

from refuse import ir, sizes as sz
from refuse.index import Index
from refuse.ir import Element, Node

MAX_INDEX_MAPS = 8  # or stacked stencils grow exponentially
MAX_DISJOINT_MAPS = 64  # where they hardly overlap, or are all in one record: they cost only code
RECORD = 4  # the longest axis whose elements one thread takes together
MAX_INDEX_SIZE = 48  # likewise long chains of reshapes and transposes


def why_too_many(node: Node, elements: Collection[Element], points: int) -> str | None:
    """Each of a stage's `points` wants these `elements` of the value."""
    if not node.operands:
        return None
    if len(elements) > MAX_INDEX_MAPS and len(elements) > _most_maps(node, elements, points):
        return f"one user needs it at {len(elements)} different indices"
    if any(sum(i.size for i in e.index + e.mask) - node.ndim > MAX_INDEX_SIZE for e in elements):
        return "the views after it are too intricate for one index expression"
    return None


def _most_maps(node: Node, elements: Collection[Element], points: int) -> float:
    if isinstance(node, ir.View | ir.Pad):
        return math.inf
    if is_extension(node):
        return 4 * MAX_DISJOINT_MAPS
    records = {tuple(filter(_is_wide, element.index + element.mask)) for element in elements}
    is_disjoint = len(elements) * sz.estimate(points) <= 2 * sz.estimate(node.size)
    return MAX_DISJOINT_MAPS if is_disjoint or len(records) == 1 else MAX_INDEX_MAPS


def _is_wide(index: Index) -> bool:
    """Whether it tells records apart, and not only the fields of one."""
    low, high = index.bounds
    return sz.most(high - low) >= RECORD


def is_extension(node: Node) -> bool:
    """Whether it pads an array with that one's own elements."""
    return isinstance(node, ir.Concat) and len(set(map(_viewed, node.parts))) == 1


def _viewed(node: Node) -> Node:
    while isinstance(node, ir.View):
        node = node.source
    return node
