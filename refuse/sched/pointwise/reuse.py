"""Choosing patches: along which axis an element has most in common with its neighbours."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from refuse import index as ix, ir, sizes as sz
from refuse.concurrency import cached_property
from refuse.fusion.index_maps import MAX_INDEX_SIZE
from refuse.fusion.placement import IterationSpace
from refuse.index import ZERO, Index, Mask, Var
from refuse.ir import Indices, Node
from refuse.kernel.target import LINE
from refuse.sched.common import choose
from refuse.sched.common.accesses import AccessPattern
from refuse.sched.common.choose import Vectors
from refuse.sched.common.memory import Access
from refuse.sched.decisions import PLAIN, Chooser
from refuse.sched.pointwise.patches import Patches, are_records
from refuse.sched.view import SegmentView

ACCESS = 8  # instructions that take as long as a load or a store, with its address
USUAL_LANES = 4  # that share what is the same for all of them
HIDDEN = 0.4  # of the time that memory takes: so much work is surely hidden behind it
BUSY, VERY_BUSY = 12, 16  # instructions per byte that justify tall patches, and unaligned ones
WORTHWHILE = 0.8  # of the instructions without patches
LONGEST_RECORD = 16
MOST_AXES = 4  # that are tried: the slowest ones count as one
HEIGHTS = (8, 4, 2)
MOST_RESULTS = 64  # of a thread
RECORD_BYTES = 32  # of a thread's records: with more, a warp's accesses are too far apart
CROWDED = 64  # elements that a thread loads, beyond which it needs more registers
MOST_LOADED = 100  # elements of one row, in all lanes
MOST_ELEMENTS = 800  # that a thread loads or computes: more take too long to compile

Work = dict[tuple[Indices, Mask], list[Node]]  # what is loaded or computed at each index


def choose_patches(
    view: SegmentView,
    chooser: Chooser,
    space: IterationSpace,
    pattern: AccessPattern,
    plain_cost: float,
    threads: int,
) -> Patches | None:
    """`plain_cost` is that of the vectors that would run otherwise."""
    target, size = view.target, sz.estimate(space.col.extent)
    is_forced = chooser.asked("rows per thread") is not None
    is_large = size >= 2 * target.wave and not chooser.asked(PLAIN)
    if target.has.serial or not (is_forced or is_large):
        return None
    work: Work = defaultdict(list)
    for node, index, mask in view.elements(space, (m.result for m in view.written(space))):
        is_varied = any(i.terms for i in index)
        if is_varied and (view.is_loaded(node) or isinstance(node, ir.Pointwise)):
            work[index, mask].append(node)
    alone = ACCESS * plain_cost
    for (index, _), nodes in work.items():
        lanes = USUAL_LANES if _is_steady(index, space.col) else 1
        alone += sum(map(view.instructions, nodes)) / lanes
    intensity = alone * size / max(1, sz.estimate(pattern.traffic))  # instructions per byte
    is_hidden = intensity <= HIDDEN * target.instructions_per_byte
    is_intricate = any(access.address.size > MAX_INDEX_SIZE for access in pattern.bytes)
    if is_intricate or (is_hidden and not is_forced):
        return None

    options = sorted(
        _options(view, space, work), key=lambda each: ACCESS * each.loads + each.arithmetic
    )
    finalists = options[:1] + [option for option in options[1:] if option.is_whole][:2]
    best = min(finalists, key=lambda option: option.cost, default=None)
    if best is None:
        return None
    pays = best.cost <= WORTHWHILE * alone and (best.streams_well or intensity > VERY_BUSY)
    if not (pays or is_forced):
        return None
    reason = (
        f"they share work: an element takes {best.cost:.0f} instructions, and {alone:.0f} alone"
    )
    heights = [n for n in HEIGHTS if replace(best, height=n).fits]
    most = min(best.height, MOST_RESULTS // best.vectors.lanes, 8 if intensity > BUSY else 4)
    few = (n for n in heights if n <= most)  # where memory sets the pace, more only take registers
    height = best.height if best.is_whole else next(few, best.height)
    height = chooser.decide("rows per thread", height, reason, [1, *heights])
    if height == 1:
        return None
    named = {
        each.name: each for each in options if each is best or replace(each, height=height).fits
    }
    name = chooser.decide("patch axis", best.name, "neighbours along it share most", named)
    if (name, height) != (best.name, best.height):
        best = replace(named[name], height=height)
    x = best.axes[2]
    lanes = choose.decide_vectors(chooser, best.rows, target, x, best.vectors, peel=False).lanes
    registers = 128 if best.loads * height * lanes > CROWDED else 64
    patches = Patches(best.space, best.pattern, best.axes, height, lanes, threads, registers)
    return replace(patches, decisions=chooser.take())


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
    def pattern(self) -> AccessPattern:
        return AccessPattern.of(self.view, self.space)

    @cached_property
    def _sample(self) -> list[Index]:
        """Every row of a short axis. Along a long one, the third is like the second."""
        y = self.axes[1]
        if self.is_whole:
            return [ZERO + k for k in range(self.height)]
        top = Var("top", max(1, sz.estimate(y.extent) // self.height)).index * self.height
        return [top, top + 1]

    def _in_each_row(self, index: Indices, mask: Mask) -> Iterator[tuple[int, Indices, Mask]]:
        for k, row in enumerate(self._sample):
            at = {self.axes[1]: row}
            if (own := ix.require((), *(c.substitute(at) for c in mask))) != ix.NEVER:
                yield k, tuple(i.substitute(at) for i in index), own

    @cached_property
    def _evaluations(self) -> Counter[tuple[Node, bool]]:
        """How often each value is loaded or computed for a patch, and whether for each lane."""
        first: dict[tuple[Node, Indices], int] = {}  # the first row that wants each element
        at = {self.flat.col: self.position}
        for key, nodes in self.work.items():
            moved = (tuple(i.substitute(at) for i in each) for each in key)
            for k, index, _ in self._in_each_row(*moved):
                first.update({(x, index): min(k, first.get((x, index), k)) for x in nodes})
        counts = Counter[tuple[Node, bool]]()
        for (node, index), k in first.items():
            per_lane = any(i.uses(self.axes[2]) for i in index)
            counts[node, per_lane] += self.height - 1 if k and not self.is_whole else 1
        return counts

    @property
    def is_compact(self) -> bool:
        count = self._evaluations.total()
        return count <= MOST_ELEMENTS or (count <= 3 * MOST_ELEMENTS and self.most_lanes == 1)

    def _for_each_element(self, cost: Callable[[Node], int]) -> float:
        shares = ((x, n if own else n / USUAL_LANES) for (x, own), n in self._evaluations.items())
        return sum(cost(node) * share for node, share in shares) / self.height

    @property
    def arithmetic(self) -> float:
        return self._for_each_element(self.view.instructions)

    @property
    def loads(self) -> float:
        return self._for_each_element(self.view.is_loaded)

    @cached_property
    def rows(self) -> AccessPattern:
        """The accesses of the sampled rows. Records are stored as if they were rows."""
        (_, y, x), pattern = self.axes, self.pattern

        def spread(access: Access) -> Iterator[Access]:
            for _, (address,), mask in self._in_each_row((access.address,), access.mask):
                yield Access(access.buffer, address, mask)

        as_rows = x.index + y.index * (16 * x.extent)
        records = (a for a in pattern.stores if self.is_whole and are_records(a, y, x))
        turned = {access: access._replace(address=as_rows) for access in records}
        loads = dict.fromkeys(each for access in pattern.loads for each in spread(access))
        stores = (each for access in pattern.stores for each in spread(turned.get(access, access)))
        return AccessPattern(list(loads), list(stores))

    @cached_property
    def most_lanes(self) -> int:
        """Where neighbouring columns lie far apart, more would scatter a warp's accesses."""
        pattern, x = self.pattern, self.axes[2]
        steps = {a: abs(ix.step_of(a.address, x)) * a.buffer.dtype.itemsize for a in pattern.bytes}
        far = (step for access, step in steps.items() if access in pattern.major or step >= LINE)
        room = RECORD_BYTES if sz.is_multiple(x.extent, 2) else RECORD_BYTES // 2  # masks cost too
        return ix.floor_power(room // max([1, *far]))

    @cached_property
    def vectors(self) -> Vectors:
        best = choose.cheapest_vectors(self.rows, self.view.target, self.axes[2], peel=False)
        if self.most_lanes < best.lanes:
            best = best._replace(lanes=self.most_lanes, reason="more would lie too far apart")
        if (most := self._lanes_in_registers) < best.lanes:
            best = best._replace(lanes=most, reason="more would take too many registers")
        return best

    @property
    def _lanes_in_registers(self) -> int:
        """Neighbouring lanes of an aligned stencil keep one copy of what they both load."""
        x, middle = self.axes[2], {var: sz.estimate(var.extent) // 2 for var in self.axes}
        loads = (a for a in self.pattern.loads if a.address.uses(x))
        own = [a for a in loads if all(c.at(middle, sz.estimate) >= 0 for c in a.mask)]
        is_aligned = sz.is_multiple(x.extent, 2) and all(ix.step_of(a.address, x) == 1 for a in own)
        return ix.floor_power(MOST_LOADED * (2 if is_aligned else 1) // max(1, len(own)))

    @property
    def streams_well(self) -> bool:
        """Rows that are not aligned leave a patch narrow vectors, and sectors to share."""
        widest = min(self.most_lanes, choose.widest(self.rows, self.view.target))
        return self.vectors.lanes >= widest

    @property
    def cost(self) -> float:
        each = self.vectors.cost / sum(bool(access.address.terms) for access in self.rows.bytes)
        return self.arithmetic + ACCESS * each * (self.loads + len(self.view.written(self.flat)))


def _options(view: SegmentView, space: IterationSpace, work: Work) -> Iterator[_Option]:
    """Rows along each axis but the last, and the fields of records that the last axes make up."""
    shape = [n for n in space.root.shape if sz.most(n) > 1]
    if len(shape) > MOST_AXES:
        shape = [math.prod(shape[: 1 - MOST_AXES]), *shape[1 - MOST_AXES :]]
    size = sz.estimate(space.col.extent)
    filling = [n for n in HEIGHTS if n == HEIGHTS[-1] or size >= n * view.target.wave]

    def tallest(name: str, axes: tuple[Var, ...], heights: list[int]) -> Iterator[_Option]:
        """The `axes` come slowest first."""
        position = ix.flatten([var.index for var in axes], [var.extent for var in axes])
        x, y, z = sorted(axes, key=lambda var: var.name)
        options = (_Option(view, space, work, name, (z, y, x), position, n) for n in heights)
        return islice((option for option in options if option.fits and option.is_compact), 1)

    for axis, rows in enumerate(shape):
        before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        if axis and _is_short(fields := rows * after):
            axes = Var("z", 1), Var("x", before), Var("y", fields)
            yield from tallest(f"last {fields}", axes, [fields])
        if axis < len(shape) - 1:
            axes = Var("z", before), Var("y", rows), Var("x", after)
            whole = [rows] if _is_short(rows) else []
            parts = [] if _is_short(after) else filling  # a warp would not read one run
            yield from tallest(f"{axis} of {len(shape)}", axes, whole + parts)


def _is_steady(index: Indices, flat: Var) -> bool:
    """Whether long runs of elements want this one, so that a vector's lanes share it."""
    places = [{flat: min(k, sz.estimate(flat.extent) - 1)} for k in (0, 1, 63)]
    return all(len({i.at(place, sz.estimate) for place in places}) == 1 for i in index)


def _is_short(rows: int) -> bool:
    return not sz.varies(rows) and rows <= LONGEST_RECORD
