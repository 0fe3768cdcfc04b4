"""The values that a gradient passes through, and the cotangents that they have received."""

import functools
import operator
from collections import defaultdict
from collections.abc import Sequence

from refuse import ir, sizes as sz
from refuse.dtypes import F32, F64, DType, is_float, is_half
from refuse.graph import build, scatters, views
from refuse.ir import Node, Shape

CONVERSIONS = ("cast", "coerce", "demote", "promote")  # the ops that only change a dtype


def converted(x: Node, dtype: DType) -> Node:
    """A cotangent in another float type. It is rounded to 16 bits only where it must be."""
    if ir.is_same_register(x) and x.operands[0].dtype == dtype:
        return x.operands[0]
    if isinstance(x, ir.Permute) and x.dtype != dtype:  # which a later one may undo
        return ir.Permute(converted(x.source, dtype), x.axes)
    if dtype == F64 and x.dtype != F64:  # which is the user's wish only if the values' was
        return ir.Pointwise("promote" if is_half(x.dtype) else "coerce", (x,), F64)
    if is_half(x.dtype) and x.dtype != dtype:
        x = build.cast(x, F32)
    return build.narrow(x, dtype)


def summed_to(x: Node, shape: Shape) -> Node:
    """The transpose of broadcasting."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, n in enumerate(padded) if not sz.same(n, x.shape[axis]))
    total = converted(build.reduce("add", build.widen(x), axes), x.dtype) if axes else x
    return build.reshape(total, shape)


class Tape:
    """Its `nodes` are the floats that depend on an argument, and that a result depends on."""

    def __init__(self, results: Sequence[Node], arguments: Sequence[Node]) -> None:
        self.results, self.arguments = set(results), set(arguments)
        varying = set(arguments)
        for node in ir.ancestors(results):
            is_smooth = is_float(node.dtype) and not ir.is_op(node, "bitcast")
            if is_smooth and varying.intersection(node.operands):
                varying.add(node)
        self.wanted = self.results & varying
        for node in sorted(varying - self.arguments, key=lambda node: -node.serial):
            if node in self.wanted:
                self.wanted.update(varying.intersection(node.operands))
        self.nodes = sorted(self.wanted, key=lambda node: node.serial)
        self.users = ir.users_of(self.nodes)
        self.cotangents: dict[Node, Node] = {}  # of the nodes that the walk has passed
        self._sums: dict[Node, Node] = {}
        self._slices: dict[Node, list[tuple[ir.Slice, Node]]] = defaultdict(list)
        self._gathered: dict[Node, list[tuple[Node, Node]]] = defaultdict(list)

    def add(self, node: Node, part: Node) -> None:
        """A part of a cotangent. Where it was broadcast, it is summed."""
        if node in self.wanted:
            part = summed_to(part, node.shape) if part.shape else build.expand(part, node.shape)
            part = converted(part, node.dtype)
            self._sums[node] = self._sums[node] + part if node in self._sums else part

    def add_slice(self, view: ir.Slice, part: Node) -> None:
        if part.size:
            self._slices[view.source].append((view, part))

    def add_at(self, node: Node, positions: Node, part: Node) -> None:
        self._gathered[node].append((positions, part))

    def total(self, node: Node) -> Node | None:
        """Once all of its users have been passed. None stands for zeros."""
        parts = [self._sums.pop(node)] if node in self._sums else []
        parts += _placed(node, self._slices.pop(node, []))
        total = functools.reduce(operator.add, parts) if parts else None
        if gathered := self._gathered.pop(node, []):
            wide = build.widen(total or build.full(node.shape, 0, node.dtype))
            for positions, part in gathered:
                wide = scatters.scatter("add", wide, positions, build.widen(part))
            total = converted(wide, node.dtype)
        if total:
            self.cotangents[node] = total
        return total


def _placed(whole: Node, slices: list[tuple[ir.Slice, Node]]) -> list[Node]:
    """Arrays to add up. Slices that lie one after another along an axis make a single one."""
    terms, rows = [], defaultdict[int, list[tuple[int, Node]]](list)
    for view, part in slices:
        cut = [axis for axis, n in enumerate(whole.shape) if not sz.same(n, view.shape[axis])]
        if len(slices) > 1 and len(cut) == 1 and sz.same(view.steps, (1,) * view.ndim):
            rows[cut[0]].append((view.starts[cut[0]], part))
        else:
            terms.append(_among_zeros(whole, view.starts, view.steps, part))
    for axis, row in rows.items():
        parts, end = [], 0
        for start, part in sorted(row, key=lambda each: sz.rank(each[0])):
            if sz.least(start - end) < 0:
                corner = build.replaced((0,) * whole.ndim, axis, start)
                terms.append(_among_zeros(whole, corner, (1,) * whole.ndim, part))
                continue
            parts.append(views.pad_axis(part, axis, start - end, 0))
            end = start + part.shape[axis]
        terms.append(views.pad_axis(views.concat(parts, axis), axis, 0, whole.shape[axis] - end))
    return terms


def _among_zeros(whole: Node, starts: Shape, steps: Shape, part: Node) -> Node:
    ranges = [sz.span(*each) for each in zip(starts, part.shape, steps, strict=True)]
    return views.spread(part, ranges, whole.shape)
