"""Placing stages in one loop nest, so that each finds its operands where they are made.

A kernel loops over a frame of rows and columns. A stage is placed by writing its index in terms
of `row` and `col`. Candidates are guessed and then checked: every value that the stage takes from
inside the kernel must be wanted at exactly the position at which it is made.

The frame must also visit each point of the stage exactly once. It visits the anchor's so, and a
guess is made only where that carries over: it takes the order of a member that has as many points,
or it inverts a view whose points all want different elements, of an array that the frame is proved
to visit whole and once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from refuse import index as ix
from refuse import ir
from refuse.concurrency import cached_property
from refuse.fusion.stages import MAX_INDEX_SIZE, Stage, position
from refuse.index import Index, Mask, Var
from refuse.ir import LOOPS, Element, Indices, Node

MAX_WIDENING = 4  # how much wider than the frame a stage may be, before its threads are too few
SMALL_ROW = 4096  # a width that is cheap whatever the frame's


class Role(Enum):
    ELEMENT = "per element"
    ROW = "per row"
    COLUMN = "per column"  # a result of all rows, known only once the whole grid has finished


class Refusal(Exception):
    """Stages cannot share a kernel. The message says why."""


@dataclass(frozen=True)
class Member:
    """A stage in a frame. It runs where `mask` holds, over columns `col` that may be its own."""

    stage: Stage
    index: Indices
    mask: Mask
    role: Role
    col: Var

    @property
    def node(self) -> Node:
        return self.stage.node

    @cached_property
    def result(self) -> Element:
        return Element(self.node, self.move(self.stage.result.index), self.mask)

    @property
    def source(self) -> Element:
        """What a reduction or a scan folds."""
        return Element(self.node.operands[0], self.index)

    def move(self, index: Indices) -> Indices:
        """An index in the stage's axes, in the frame's."""
        axes = dict(zip(self.stage.axes, self.index, strict=True))
        return tuple(i.substitute(axes) for i in index)

    def position(self, element: Element) -> Index:
        return self.move((position(element),))[0]


@dataclass
class Frame:
    row: Var
    col: Var
    anchor: Stage  # the stage that gave the frame its shape
    members: dict[Node, Member] = field(default_factory=dict)
    # The positions at which the kernel reads or makes each value.
    touched: dict[Node, dict[Index, None]] = field(default_factory=dict)

    @property
    def stages(self) -> list[Stage]:
        return [member.stage for member in self.members.values()]

    def source_of(self, element: Element) -> Element:
        """The element as it is made, if a member makes it: that is the only one that is wanted."""
        maker = self.members.get(element.node)
        return element if maker is None else maker.result

    def substitute(self, values: Mapping[Var, Index], row: Var, col: Var) -> Frame:
        """The same members, visited in another order or under other names."""
        members = {
            node: replace(
                member,
                index=tuple(i.substitute(values) for i in member.index),
                mask=tuple(i.substitute(values) for i in member.mask),
                col=col if member.col == self.col else member.col,
            )
            for node, member in self.members.items()
        }
        return Frame(row, col, self.anchor, members)


def start(anchor: Stage) -> Frame:
    """A frame whose columns are the axes that `anchor` folds, or all of them if it folds none."""
    shape = anchor.shape
    match anchor.node:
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
    role = Role.ROW if isinstance(anchor.node, ir.Reduce) else Role.ELEMENT
    frame = Frame(row, col, anchor)
    _add(frame, Member(anchor, tuple(index[axis] for axis in sorted(index)), (), role, col))
    return frame


def extend(frame: Frame, stages: Sequence[Stage]) -> Frame:
    """A copy of `frame` with more stages in it. Raises Refusal if one has no place."""
    touched = {node: dict(positions) for node, positions in frame.touched.items()}
    frame = replace(frame, members=dict(frame.members), touched=touched)
    waiting = [stage for stage in stages if stage.node not in frame.members]
    while waiting:  # one stage may find its place only through another
        refusals = {}
        for stage in waiting:
            try:
                _add(frame, _place(frame, stage))
            except Refusal as refusal:
                refusals[stage] = refusal
        if len(refusals) == len(waiting):
            raise refusals[waiting[-1]]
        waiting = list(refusals)
    return frame


def _add(frame: Frame, member: Member) -> None:
    frame.members[member.node] = member
    if not member.mask and member.col == frame.col:
        reads = [] if isinstance(member.node, ir.Matmul) else member.stage.reads
        for element in (*reads, member.stage.result):
            frame.touched.setdefault(element.node, {})[member.position(element)] = None


def _place(frame: Frame, stage: Stage) -> Member:
    reason = f"no order of its {list(stage.shape)} elements lines up with the kernel's loops"
    for member, solved in _guesses(frame, stage):
        try:
            _check_values(frame, member, solved)
            return replace(member, role=_role(frame, member))
        except Refusal as refusal:
            reason = str(refusal)
    raise Refusal(reason)


def _guesses(frame: Frame, stage: Stage) -> Iterator[tuple[Member, tuple[Index, Index] | None]]:
    """Places to try, each with the pair of positions that it makes equal by construction."""
    alike = (m for m in frame.members.values() if m.stage.size == stage.size and not m.mask)
    for index, shape, col in dict.fromkeys((m.index, m.stage.shape, m.col) for m in alike):
        if shape != stage.shape:
            index = ix.unflatten(ix.flatten(index, shape), stage.shape)
        yield Member(stage, index, (), Role.ELEMENT, col), None
    for element in sorted((*stage.reads, stage.result), key=lambda e: -e.node.size):
        for known in frame.touched.get(element.node, ()):
            once = ix.is_permutation(known, element.node.size)
            if once and (member := _solve(frame, stage, element, known)):
                yield member, (position(element), known)


def _solve(frame: Frame, stage: Stage, element: Element, known: Index) -> Member | None:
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
    if free and known.uses(frame.col):
        return None
    col = Var("col", width) if free else frame.col
    values = dict(zip(free, ix.unflatten(col.index, [d.extent for d in free]), strict=True))

    moving = sorted(set(digits) - set(free), key=lambda digit: -abs(digit.stride))
    first = ix.lowest(wanted.at({}), moving)
    mask: Mask = ()
    room = element.node.size
    for k, digit in enumerate(moving):
        if not 0 <= first < room - sum(abs(d.stride) * (d.extent - 1) for d in moving[k:]):
            return None  # the view overlaps itself, or runs off the end
        room = abs(digit.stride)
        count = known // room - first // room
        values[digit] = count if digit.stride > 0 else digit.extent - 1 - count
        mask, known, first = ix.within(mask, count, digit.extent), known % room, first % room
    if not 0 <= first < room:
        return None
    mask = ix.within(mask, known - first, 1)

    # Split the position into axes while each digit still has its true range, and only then fill in.
    names = {digit: Var(f"digit{k}", digit.extent) for k, digit in enumerate(digits)}
    total = ix.dot([var.index for var in names.values()], [digit.place for digit in names])
    filled = {names[digit]: value for digit, value in values.items()}
    index = tuple(i.substitute(filled) for i in ix.unflatten(total, stage.shape))
    member = Member(stage, index, mask, Role.ELEMENT, col)
    if free and free[-1].place > 1 and not _shares_elements(frame, member):
        return None  # its columns would run across memory
    return member


def _shares_elements(frame: Frame, member: Member) -> bool:
    positions = ((e.node, member.position(e)) for e in member.stage.reads)
    return any(at.uses(frame.col) and at in frame.touched.get(node, ()) for node, at in positions)


def _check_values(frame: Frame, member: Member, solved: tuple[Index, Index] | None) -> None:
    """Every value that passes between `member` and the others must do so inside one thread."""
    stage = member.stage
    if sum(i.size for i in member.index) - len(member.index) > MAX_INDEX_SIZE:
        raise Refusal("its index would be too intricate")
    inside = [(member, x, frame.members[x.node]) for x in stage.reads if x.node in frame.members]
    for other in frame.members.values():
        inside += [(other, read, member) for read in other.stage.reads if read.node is stage.node]
    for user, read, maker in inside:
        made = maker.position(maker.stage.result)
        if isinstance(user.node, ir.Matmul):
            raise Refusal("a matmul reads its operands from memory")
        if isinstance(maker.node, ir.Copy) and maker.node.boundary:
            raise Refusal("the program asks for a kernel boundary here")
        by_construction = user is member and (position(read), made) == solved
        wanted = made if by_construction else user.position(read)
        if maker.mask or wanted != made:
            raise Refusal(f"a thread that makes element [{made}] would need [{wanted}]")
    elements = (*stage.reads, stage.result)
    common = (member.position(e) in frame.touched.get(e.node, ()) for e in elements)
    if not (inside or solved or any(common)):
        raise Refusal("they read no element in common")


def _role(frame: Frame, member: Member) -> Role:
    """Whether the member works per element, row or column, if this kind of kernel can hold it."""
    node, anchor = member.node, frame.anchor.node
    rows, cols = frame.row.extent, frame.col.extent

    def spans(var: Var, index: Indices) -> bool:
        return var.extent == 1 or any(i.uses(var) for i in index)

    everywhere = member.index + member.mask
    per_element = spans(frame.row, everywhere) and spans(member.col, everywhere)
    whole = per_element and member.col == frame.col and not member.mask
    if isinstance(node, LOOPS) and not (whole and type(node) is type(anchor)):
        raise Refusal(f"its loop is not the kernel's {rows:,} rows of {cols:,}")
    if isinstance(node, ir.Scan):
        raise Refusal("a kernel has one scan")
    if isinstance(node, ir.Matmul) and member.index != frame.members[anchor].index:
        raise Refusal("the products have different tiles")
    if not isinstance(anchor, ir.Reduce):
        if per_element and member.col == frame.col:
            return Role.ELEMENT
        raise Refusal("it has other elements than the kernel makes")
    if member.col.extent > max(MAX_WIDENING * cols, SMALL_ROW):
        raise Refusal(f"its rows of {member.col.extent:,} are too wide beside rows of {cols:,}")

    at = member.result.index + member.mask
    if per_element and not isinstance(node, ir.Reduce):
        role = Role.ELEMENT
    elif spans(frame.row, at) and not spans(member.col, at):
        role = Role.ROW
    elif not any(i.uses(frame.row) for i in at) and spans(frame.col, at):
        role = Role.COLUMN
    else:
        raise Refusal("it folds neither the kernel's rows nor its columns")
    if isinstance(node, ir.Reduce) and node.size != (rows if role is Role.ROW else cols):
        raise Refusal("it folds only part of the kernel's rows or columns")

    # A column result exists only after the last row, when nothing else does any more.
    late = role is Role.COLUMN and not isinstance(node, ir.Reduce)
    inside = [frame.members[r.node].role for r in member.stage.reads if r.node in frame.members]
    users = [m for m in frame.members.values() if any(r.node is node for r in m.stage.reads)]
    mixed = any((taken is Role.COLUMN) != late for taken in inside) or (late and not inside)
    early = any(m.role is not Role.COLUMN or isinstance(m.node, ir.Reduce) for m in users)
    if mixed or (role is Role.COLUMN and early):
        raise Refusal("a column's result is complete only when every block has finished")
    return role
