"""Placing stages in one loop nest, so that each finds its operands where they are made.

A kernel loops over an iteration space of rows and columns, whose shape comes from one stage, its
root. Another stage becomes a member by having its index written in terms of `row` and `col`.
Candidates are guessed and then checked by one rule: every value that the stage takes from inside
the kernel must be wanted at exactly the position at which it is made.

The kernel must also visit each point of the stage exactly once. It visits the root's so, and a
guess is made only where that carries over: it takes the order of a member that has as many points,
or it inverts a view whose points all want different elements, of an array that the kernel is proved
to visit whole and once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

from refuse import index as ix, ir, sizes as sz
from refuse.concurrency import cached_property
from refuse.fusion.index_maps import MAX_INDEX_SIZE
from refuse.fusion.stages import Stage, position
from refuse.index import Index, Mask, Var
from refuse.ir import LOOPS, Element, Indices, Node

MAX_WIDENING = 4  # how much wider than the root a stage may be, before its threads are too few
SMALL_ROW = 4096  # a width that is cheap whatever the root's


class Role(Enum):
    ELEMENT = "per element"
    ROW = "per row"
    COLUMN = "per column"  # a result of all rows, known only once the whole grid has finished


class Refusal(Exception):
    """Stages cannot share a kernel. The message says why."""


class Fold(NamedTuple):
    """Which operand of a product is made in the kernel, and its `k`. See `products`."""

    side: int
    k: Index


@dataclass(frozen=True)
class ScheduledStage:
    """A member of a kernel. It runs where `mask` holds, over columns `col` that may be its own."""

    stage: Stage
    index: Indices
    mask: Mask
    role: Role
    col: Var
    fold: Fold | None = None

    @property
    def node(self) -> Node:
        return self.stage.node

    @cached_property
    def result(self) -> Element:
        return Element(self.node, self.move(self.stage.result.index), self.mask)

    @property
    def source(self) -> Element:
        """What a reduction, a scan or a fold runs over."""
        return self.operands[self.fold.side if self.fold else 0]

    @cached_property
    def operands(self) -> list[Element]:
        return [Element(x.node, self.move(x.index)) for x in self.stage.operands()]

    def move(self, index: Indices) -> Indices:
        """An index in the stage's axes, in the space's."""
        axes = dict(zip(self.stage.axes, self.index, strict=True))
        axes |= {self.stage.k: self.fold.k} if self.fold else {}
        return tuple(i.substitute(axes) for i in index)

    def position(self, element: Element) -> Index:
        return self.move((position(element),))[0]


@dataclass
class IterationSpace:
    row: Var
    col: Var
    root: Stage  # the stage that gave the space its shape
    members: dict[Node, ScheduledStage] = field(default_factory=dict)
    # The positions at which the kernel reads or makes each value.
    touched: dict[Node, dict[Index, None]] = field(default_factory=dict)

    @property
    def stages(self) -> list[Stage]:
        return [member.stage for member in self.members.values()]

    @property
    def products(self) -> list[ScheduledStage]:
        return [member for member in self.members.values() if isinstance(member.node, ir.Matmul)]

    @property
    def reduces_rows(self) -> bool:
        return isinstance(self.root.node, ir.Reduce) or bool(self.members[self.root.node].fold)

    @property
    def is_chain(self) -> bool:
        return self.reduces_rows and bool(self.products)

    def add(self, member: ScheduledStage) -> None:
        self.members[member.node], stage = member, member.stage
        if not member.mask and member.col in (self.col, *(x.col for x in self.products)):
            reads = [] if isinstance(member.node, ir.Matmul) else stage.reads
            folded = [stage.read_of(member.fold.side)] if member.fold else []
            for element in (*reads, *folded, stage.result):
                self.touched.setdefault(element.node, {})[member.position(element)] = None

    def source_of(self, element: Element) -> Element:
        """The element as it is made, if a member makes it: that is the only one that is wanted."""
        maker = self.members.get(element.node)
        return element if maker is None else maker.result

    def substitute(self, values: Mapping[Var, Index], row: Var, col: Var) -> IterationSpace:
        """The same members, visited in another order or under other names."""
        members = {}
        for node, m in self.members.items():
            index, mask = (tuple(i.substitute(values) for i in each) for each in (m.index, m.mask))
            own = col if m.col == self.col else m.col
            fold = m.fold and m.fold._replace(k=m.fold.k.substitute(values))
            members[node] = replace(m, index=index, mask=mask, col=own, fold=fold)
        return IterationSpace(row, col, self.root, members)


def start(root: Stage) -> IterationSpace:
    """A space whose columns are the axes that `root` reduces, or all of them if it has no loop."""
    shape = root.shape
    match root.node:
        case ir.Reduce(axes=axes):
            along = list(axes)
        case ir.Scan(axis=axis):
            along = [axis]
        case ir.Matmul():
            along = [len(shape) - 1]
        case _:
            along = list(range(len(shape)))
    across = [axis for axis in range(len(shape)) if axis not in along]
    row = Var("row", math.prod(shape[axis] for axis in across))
    col = Var("col", math.prod(shape[axis] for axis in along))
    index: dict[int, Index] = {}
    for var, group in ((row, across), (col, along)):
        index.update(zip(group, ix.unflatten(var.index, [shape[a] for a in group]), strict=True))
    role = Role.ROW if isinstance(root.node, ir.Reduce) else Role.ELEMENT
    space = IterationSpace(row, col, root)
    space.add(ScheduledStage(root, tuple(index[axis] for axis in sorted(index)), (), role, col))
    return space


def extend(
    space: IterationSpace,
    stages: Sequence[Stage],
    place: Callable[[IterationSpace, Stage], ScheduledStage],
) -> IterationSpace:
    """A copy of `space` with more stages in it. Raises Refusal if one has no place."""
    touched = {node: dict(positions) for node, positions in space.touched.items()}
    space = replace(space, members=dict(space.members), touched=touched)
    waiting = [stage for stage in stages if stage.node not in space.members]
    while waiting:  # one stage may find its place only through another
        refusals = {}
        for stage in waiting:
            try:
                space.add(place(space, stage))
            except Refusal as refusal:
                refusals[stage] = str(refusal)  # its traceback would keep the caller's arrays
        if len(refusals) == len(waiting):
            raise Refusal(refusals[waiting[-1]])
        waiting = list(refusals)
    return space


def place(space: IterationSpace, stage: Stage) -> ScheduledStage:
    reason = f"no order of its {list(stage.shape)} elements lines up with the kernel's loops"
    for member, solved in _guesses(space, stage):
        try:
            check_values(space, member, solved)
            return replace(member, role=_role(space, member))
        except Refusal as refusal:
            reason = str(refusal)
    raise Refusal(reason)


def _guesses(
    space: IterationSpace, stage: Stage
) -> Iterator[tuple[ScheduledStage, tuple[Index, Index] | None]]:
    """Places to try, each with the pair of positions that it makes equal by construction."""
    alike = (m for m in space.members.values() if sz.same(m.stage.size, stage.size) and not m.mask)
    for index, shape, col in dict.fromkeys((m.index, m.stage.shape, m.col) for m in alike):
        if not sz.same(shape, stage.shape):
            index = ix.unflatten(ix.flatten(index, shape), stage.shape)
        yield ScheduledStage(stage, index, (), Role.ELEMENT, col), None
    sparse = []  # where every other lane would be idle, columns of its own may serve better
    for element in sorted((*stage.reads, stage.result), key=lambda e: -sz.rank(e.node.size)):
        for known in space.touched.get(element.node, ()):
            once = ix.is_permutation(known, element.node.size)
            if once and (member := _solve(space, stage, element, known)):
                guess = member, (position(element), known)
                if any(condition.stride(space.col) is None for condition in member.mask):
                    sparse.append(guess)
                else:
                    yield guess
    yield from sparse


def _solve(
    space: IterationSpace, stage: Stage, element: Element, known: Index
) -> ScheduledStage | None:
    """Invert a strided view: find the point of `stage` that wants `element` at position `known`.

    Digits of the stage that the position does not depend on become its columns.
    """
    flat = Var("flat", stage.size)
    axes = dict(zip(stage.axes, ix.unflatten(flat.index, stage.shape), strict=True))
    wanted = position(element).substitute(axes)
    digits = ix.digits(wanted, flat)
    if digits is None or wanted.has_lookup or wanted.variables - {flat}:
        return None
    free = [digit for digit in digits if not digit.stride]
    width = math.prod(digit.extent for digit in free)
    own = next((x.col for x in space.products if known.uses(x.col)), space.col)
    if free and known.uses(own):
        return None
    col = Var("col", width) if free else own
    values = dict(zip(free, ix.unflatten(col.index, [d.extent for d in free]), strict=True))

    moving = sorted(set(digits) - set(free), key=lambda digit: -sz.rank(abs(digit.stride)))
    first = ix.lowest(wanted.at({}), moving)
    mask: Mask = ()
    room = element.node.size
    for k, digit in enumerate(moving):
        if not _is_below(first, room - sum(abs(d.stride) * (d.extent - 1) for d in moving[k:])):
            return None  # the view overlaps itself, or runs off the end
        room = abs(digit.stride)
        count = known // room - first // room
        values[digit] = count if digit.stride > 0 else digit.extent - 1 - count
        mask, known, first = ix.within(mask, count, digit.extent), known % room, first % room
    if not _is_below(first, room):
        return None
    mask = ix.within(mask, known - first, 1)

    # Split the position into axes while each digit still has its true range, and only then fill in.
    names = {digit: Var(f"digit{k}", digit.extent) for k, digit in enumerate(digits)}
    total = ix.dot([var.index for var in names.values()], [digit.place for digit in names])
    filled = {names[digit]: value for digit, value in values.items()}
    index = tuple(i.substitute(filled) for i in ix.unflatten(total, stage.shape))
    member = ScheduledStage(stage, index, mask, Role.ELEMENT, col)
    if free and sz.most(free[-1].place) > 1 and not _shares_elements(space, member):
        return None  # its columns would run across memory
    return member


def _is_below(position: int, limit: int) -> bool:
    return sz.least(position) >= 0 and sz.least(limit - position) > 0


def _shares_elements(space: IterationSpace, member: ScheduledStage) -> bool:
    positions = ((e.node, member.position(e)) for e in member.stage.reads)
    return any(at.uses(space.col) and at in space.touched.get(node, ()) for node, at in positions)


def check_values(
    space: IterationSpace, member: ScheduledStage, solved: tuple[Index, Index] | None
) -> None:
    """Every value that passes between `member` and the others must do so inside one thread."""
    stage = member.stage
    if sum(i.size for i in member.index) - len(member.index) > MAX_INDEX_SIZE:
        raise Refusal("its index would be too intricate")
    inside = [(member, x, space.members[x.node]) for x in stage.reads if x.node in space.members]
    for other in space.members.values():
        inside += [(other, read, member) for read in other.stage.reads if read.node is stage.node]
    for user, read, maker in inside:
        made = maker.position(maker.stage.result)
        is_folded = user.fold and read != user.stage.read_of(1 - user.fold.side)
        if isinstance(user.node, ir.Matmul) and not is_folded:
            raise Refusal("a matmul reads its operands from memory")
        if isinstance(maker.node, ir.Copy) and maker.node.boundary:
            raise Refusal("the program asks for a kernel boundary here")
        by_construction = user is member and (position(read), made) == solved
        wanted = made if by_construction else user.position(read)
        if wanted != made:
            raise Refusal(f"a thread that makes element [{made}] would need [{wanted}]")
        if maker.mask:
            raise Refusal("only some of the kernel's threads make it")
    elements = (*stage.reads, stage.result)
    common = (member.position(e) in space.touched.get(e.node, ()) for e in elements)
    if not (inside or solved or any(common)):
        raise Refusal("they read no element in common")


def _role(space: IterationSpace, member: ScheduledStage) -> Role:
    """Whether the member works per element, row or column, if this kind of kernel can hold it."""
    node, root = member.node, space.root.node
    rows, cols = space.row.extent, space.col.extent

    def spans(var: Var, index: Indices) -> bool:
        return sz.most(var.extent) == 1 or any(i.uses(var) for i in index)

    everywhere = member.index + member.mask
    per_element = spans(space.row, everywhere) and spans(member.col, everywhere)
    whole = per_element and member.col == space.col and not member.mask
    kinds = LOOPS if space.reduces_rows else type(root)
    if isinstance(node, LOOPS) and not (whole and isinstance(node, kinds)):
        raise Refusal(f"its loop is not the kernel's {rows:,} rows of {cols:,}")
    if isinstance(node, ir.Scan) and member.index[node.axis] != space.col.index:
        raise Refusal(f"it does not run along the kernel's rows of {cols:,}")
    is_second_product = isinstance(node, ir.Matmul) and not space.reduces_rows
    if is_second_product and member.index != space.members[root].index:
        raise Refusal("the products have different tiles")
    if not space.reduces_rows:
        if per_element and member.col == space.col:
            return Role.ELEMENT
        raise Refusal("it has other elements than the kernel makes")
    if member.col.extent > MAX_WIDENING * cols and member.col.extent > SMALL_ROW:
        raise Refusal(f"its rows of {member.col.extent:,} are too wide beside rows of {cols:,}")

    at = member.result.index + member.mask
    if per_element and not isinstance(node, ir.Reduce):
        role = Role.ELEMENT
    elif spans(space.row, at) and not spans(member.col, at):
        role = Role.ROW
    elif not any(i.uses(space.row) for i in at) and spans(space.col, at):
        role = Role.COLUMN
    else:
        raise Refusal("it reduces neither the kernel's rows nor its columns")
    if isinstance(node, ir.Reduce) and not sz.same(node.size, rows if role is Role.ROW else cols):
        raise Refusal("it reduces only part of the kernel's rows or columns")

    _check_phase(space, replace(member, role=role))
    return role


def _check_phase(space: IterationSpace, member: ScheduledStage) -> None:
    """Column sums are complete only in the kernel that adds up their parts, after all the rest."""

    def in_final_kernel(each: ScheduledStage) -> bool:
        return each.role is Role.COLUMN and not isinstance(each.node, ir.Reduce)

    operands = (space.members[x.node] for x in member.stage.reads if x.node in space.members)
    from_columns = [operand.role is Role.COLUMN for operand in operands]
    if in_final_kernel(member):
        legal = bool(from_columns) and all(from_columns)
    else:
        legal = not any(from_columns)
    if member.role is Role.COLUMN:
        others = space.members.values()
        users = (m for m in others if any(x.node is member.node for x in m.stage.reads))
        legal = legal and all(map(in_final_kernel, users))
    if not legal:
        raise Refusal("a column's result is complete only when every block has finished")
