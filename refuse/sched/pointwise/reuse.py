"""Choosing patches: along which axis an element has most in common with its neighbours."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from refuse import index as ix, ir, sizes as sz
from refuse.concurrency import cached_property
from refuse.fusion.placement import IterationSpace
from refuse.index import Index, Mask, Var
from refuse.ir import Indices, Node
from refuse.sched.common import choose
from refuse.sched.common.accesses import AccessPattern
from refuse.sched.common.choose import Vectors
from refuse.sched.common.memory import Access
from refuse.sched.decisions import Chooser
from refuse.sched.pointwise.patches import Patches, are_records
from refuse.sched.view import SegmentView

ACCESS = 8  # instructions that take as long as a load or a store, with its address
HIDDEN = 0.25  # of the time that memory takes: so much work is surely hidden behind it
WORTHWHILE = 0.8  # of the instructions without patches
LONGEST_RECORD = 16
HEIGHTS = (8, 4, 2)
MOST_ELEMENTS = 1200  # that a thread evaluates, counting those it shares: more compile too slowly

Work = dict[tuple[Indices, Mask], list[Node]]  # what is loaded or computed at each index


def choose_patches(
    view: SegmentView,
    chooser: Chooser,
    space: IterationSpace,
    pattern: AccessPattern,
    flat: Vectors,
    threads: int,
) -> Patches | None:
    """`flat` is how the vectors would run otherwise."""
    target, size = view.target, sz.estimate(space.col.extent)
    is_forced = "rows per thread" in chooser.forced
    if target.has.serial or not (is_forced or size >= 2 * target.wave):
        return None
    work: Work = defaultdict(list)
    for node, index, mask in view.elements(space, (m.result for m in view.written(space))):
        if view.is_loaded(node) or isinstance(node, ir.Pointwise):
            work[index, mask].append(node)
    alone = sum(map(view.instructions, sum(work.values(), []))) + ACCESS * flat.cost
    hidden = HIDDEN * target.instructions_per_byte * sz.estimate(pattern.traffic) / size
    if alone <= hidden and not is_forced:
        return None

    options = sorted(_options(view, space, work), key=lambda each: each.loads + each.arithmetic)
    finalists = options[:1] + [option for option in options[1:] if option.is_whole][:2]
    best = min(finalists, key=lambda option: option.cost, default=None)
    if best is None or (best.cost > WORTHWHILE * alone and not is_forced):
        return None
    reason = (
        f"they share work: an element takes {best.cost:.0f} instructions, and {alone:.0f} alone"
    )
    heights = [n for n in HEIGHTS if replace(best, height=n).fits]
    height = chooser.decide("rows per thread", best.height, reason, [1, *heights])
    if height == 1:
        return None
    named = {
        each.name: each for each in options if each is best or replace(each, height=height).fits
    }
    name = chooser.decide("patch axis", best.name, "neighbours along it share most", named)
    best = (
        replace(named[name], height=height) if (name, height) != (best.name, best.height) else best
    )
    x = best.axes[2]
    lanes = choose.decide_vectors(chooser, best.rows, target, x, best.vectors, peel=False).lanes
    pattern = AccessPattern.of(view, best.space)
    return Patches(best.space, pattern, best.axes, height, lanes, threads, decisions=chooser.take())


@dataclass(frozen=True)
class _Option:
    """The elements of `flat`, each at a `position` that is written in `(z, y, x)`."""

    view: SegmentView
    flat: IterationSpace
    work: Work
    name: str
    axes: tuple[Var, Var, Var]
    position: Index
    height: int

    @property
    def is_whole(self) -> bool:
        return sz.same(self.height, self.axes[1].extent)

    @property
    def fits(self) -> bool:
        """Patches that overlap may not read what another overwrites."""
        rows, view = self.axes[1].extent, self.view
        overwrites = any(map(view.overwrites, view.written(self.flat)))
        return sz.is_multiple(rows, self.height) or (not overwrites and rows >= 2 * self.height)

    @cached_property
    def space(self) -> IterationSpace:
        return self.flat.substitute({self.flat.col: self.position}, *self.axes[1:])

    @cached_property
    def _rows(self) -> list[Index]:
        y = self.axes[1]
        top = Var("top", max(1, sz.estimate(y.extent) // self.height)).index * self.height
        return [top + k for k in range(self.height)]

    def _in_each_row(self, index: Indices, mask: Mask) -> Iterator[tuple[Indices, Mask]]:
        for row in self._rows:
            at = {self.axes[1]: row}
            if (own := ix.require((), *(c.substitute(at) for c in mask))) != ix.NEVER:
                yield tuple(i.substitute(at) for i in index), own

    @cached_property
    def _evaluations(self) -> list[Node]:
        found: set[tuple[Node, object]] = set()
        at = {self.flat.col: self.position}
        for key, nodes in self.work.items():
            index, mask = (tuple(i.substitute(at) for i in each) for each in key)
            found.update(
                (node, place) for place in self._in_each_row(index, mask) for node in nodes
            )
        return [node for node, _ in found]

    @property
    def arithmetic(self) -> float:
        return sum(map(self.view.instructions, self._evaluations)) / self.height

    @property
    def loads(self) -> float:
        return ACCESS * sum(map(self.view.is_loaded, self._evaluations)) / self.height

    @cached_property
    def rows(self) -> AccessPattern:
        """The accesses of all rows of a patch. Records are stored as if they were rows."""
        (_, y, x), pattern = self.axes, AccessPattern.of(self.view, self.space)

        def spread(access: Access) -> Iterator[Access]:
            for (address,), mask in self._in_each_row((access.address,), access.mask):
                yield Access(access.buffer, address, mask)

        as_rows = x.index + y.index * (16 * x.extent)
        records = (a for a in pattern.stores if self.is_whole and are_records(a, y, x))
        turned = {access: access._replace(address=as_rows) for access in records}
        loads = dict.fromkeys(each for access in pattern.loads for each in spread(access))
        stores = (each for access in pattern.stores for each in spread(turned.get(access, access)))
        return AccessPattern(list(loads), list(stores))

    @cached_property
    def vectors(self) -> Vectors:
        return choose.cheapest_vectors(self.rows, self.view.target, self.axes[2], peel=False)

    @property
    def cost(self) -> float:
        return self.arithmetic + ACCESS * self.vectors.cost / self.height


def _options(view: SegmentView, space: IterationSpace, work: Work) -> Iterator[_Option]:
    """Rows along each axis but the last, and the fields of records that the last axes make up."""
    shape = [n for n in space.root.shape if sz.most(n) > 1]
    most = MOST_ELEMENTS // max(1, sum(map(len, work.values())))
    size = sz.estimate(space.col.extent)
    for axis, rows in enumerate(shape):
        before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        if axis and _is_short(rows * after, most):
            z, y, x = Var("z", 1), Var("y", rows * after), Var("x", before)
            position = x.index * y.extent + y.index
            yield _Option(view, space, work, f"last {y.extent}", (z, y, x), position, y.extent)
        if axis < len(shape) - 1:
            z, y, x = Var("z", before), Var("y", rows), Var("x", after)
            position = ix.flatten((z.index, y.index, x.index), (before, rows, after))
            whole = [rows] if _is_short(rows, most) else []
            filling = [n for n in HEIGHTS if n <= most and (n == 2 or size >= n * view.target.wave)]
            option = partial(
                _Option, view, space, work, f"{axis} of {len(shape)}", (z, y, x), position
            )
            yield from islice((x for x in map(option, whole + filling) if x.fits), 1)


def _is_short(rows: int, most: int) -> bool:
    return not sz.varies(rows) and rows <= min(most, LONGEST_RECORD)
