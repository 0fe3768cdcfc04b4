"""A chain as every main loop sees it: products that make a frame, and products that fold it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from refuse import index as ix, ir, sizes as sz
from refuse.concurrency import cached_property
from refuse.dtypes import DType, widened
from refuse.fusion.placement import IterationSpace, Role, ScheduledStage
from refuse.index import Div, Index, Mask, Var, ceil_div
from refuse.ir import Element, Node
from refuse.ops import OPS
from refuse.passes.matmul_operands import stored_base, tensor_type
from refuse.sched.chain.masks import Masks
from refuse.sched.chain.reach import Reach
from refuse.sched.common.accesses import AccessPattern, traffic
from refuse.sched.common.memory import Access
from refuse.sched.decisions import Config
from refuse.sched.matmul.problem import Frame, Operand, Place, StagedStores
from refuse.sched.reduction.accumulators import working_type
from refuse.sched.reduction.passes import Pass, sort_into_passes
from refuse.sched.reduction.split import FinalConfig
from refuse.sched.view import SegmentView

ENOUGH_ROWS = 64  # of a product's own, beyond which other batches need not join its tiles


@dataclass(frozen=True, eq=False)
class Product:
    """`sum(left[z, m, k] * right[z, k, side])`. A fold's `left` is made in the kernel."""

    node: Node
    left: Operand | None
    right: Operand
    stored: DType  # what `left` is rounded to
    tensor_dtype: DType | None  # in which tensor cores can multiply it

    @property
    def sum_type(self) -> DType:
        return working_type(widened(self.node.dtype))

    @property
    def length(self) -> int:
        """The multiplications for each of the frame's elements: a maker's depth, a fold's width."""
        return self.right.k.extent if self.left else self.right.side.extent

    @property
    def operands(self) -> list[Operand]:
        return [self.left, self.right] if self.left else [self.right]


class Chain:
    """The space's rows are split into `m`, which share all right operands, and batches `z`."""

    def __init__(self, view: SegmentView) -> None:
        (space,) = view.spaces
        self.view = view
        z, m, row = _split_rows(view, space)
        self.space = space.substitute({space.row: row}, m, space.col)
        self.frame = Frame(z, m, space.col)
        members = self.space.products
        self.makers = [self._product(member) for member in members if not member.fold]
        self.folds = [self._product(member) for member in members if member.fold]
        self.folded = Frame(z, m, self.folds[0].right.side if self.folds else Var("e", 1))
        written = view.written(self.space)
        self.per_row = [member for member in written if member.role is Role.ROW]
        elements = [member for member in written if member.role is Role.ELEMENT]
        self.per_element = [member for member in elements if member.col == space.col]
        self.after_fold = [member for member in elements if member.col != space.col]

    def _product(self, member: ScheduledStage) -> Product:
        (z, m, n), (left, right) = self.frame, _oriented(member, self.frame.n)
        side, k = (member.col, n) if member.fold else (n, member.stage.k)
        own = Operand(_access(self.view, self.space, right), z, side, k)
        other = None if member.fold else Operand(_access(self.view, self.space, left), z, m, k)
        stored = other.stored if other else stored_base(left.node).dtype
        dtype = tensor_type(member.node.dtype, [stored, own.stored], self.view.staged.graph.tf32)
        return Product(member.node, other, own, stored, dtype if self.view.target.has.mma else None)

    @property
    def operands(self) -> list[Operand]:
        return [operand for product in self.makers + self.folds for operand in product.operands]

    @cached_property
    def online_passes(self) -> tuple[Pass, ...]:
        return self.passes(online=True)

    def passes(self, online: bool) -> tuple[Pass, ...]:
        """What follows a fold is no part of any: it is done once, at the end."""
        found = (
            Pass(work.rows, [], [member for member in work.writes if member in self.per_element])
            for work in sort_into_passes(self.view, self.space, online)
        )
        return tuple(filter(None, found))

    def fold_width(self, unit: int = 1) -> int:
        return ceil_div(sz.most(self.folded.n.extent), unit) * unit

    def folds_of(self, passes: Sequence[Pass]) -> list[Product]:
        nodes = {reduction.member.node for work in passes for reduction in work.rows}
        return [fold for fold in self.folds if fold.node in nodes]

    @cached_property
    def pattern(self) -> AccessPattern:
        """All that it loads and stores, but for the products' operands."""
        return AccessPattern.of(self.view, self.space, None, _terms(self.space))

    @property
    def least_bytes(self) -> int:
        loads = [*(operand.access for operand in self.operands), *self.pattern.loads]
        return traffic(loads) + traffic(self.pattern.stores)

    @property
    def merging(self) -> tuple[IterationSpace, dict[Node, Mask]]:
        """The space that merges split rows, which has a row for each of the folds' results.

        All of those work out the values of their row, and the mask says which one stores them.
        """
        extents = [var.extent for var in self.folded]
        result = Var("result", math.prod(extents))
        values = dict(zip(self.folded, ix.unflatten(result.index, extents), strict=True))
        space = self.space.substitute(values, result, self.space.col)
        for member in self.per_element:
            del space.members[member.node]
        once = ix.require((), *ix.is_zero(values[self.folded.n]))
        return space, {member.node: once for member in self.per_row}

    @property
    def element_cost(self) -> int:
        """About how many instructions each element takes."""
        elements = self.view.elements(self.space, _terms(self.space))
        own = (x.node for x in elements if any(i.uses(self.frame.n) for i in x.index))
        return sum(OPS[node.op].cost for node in own if isinstance(node, ir.Pointwise))

    @cached_property
    def tiled_loads(self) -> list[Operand]:
        """The loads that differ along both sides of a tile, such as a bias of the scores."""
        z, m, n = self.frame
        both = (x for x in self.pattern.loads if x.address.uses(m) and x.address.has_stride(n, 1))
        return [Operand(access, z, m, n) for access in both]

    @cached_property
    def twins(self) -> list[Node]:
        """The products of the whole plan that equal its first maker, in order: see `recompute`."""
        operands = self.makers[0].node.operands
        return [x for x in self.view.staged.stages if x.operands == operands]

    @cached_property
    def column_loads(self) -> list[Operand]:
        """The loads that all rows of a tile share, each as a matrix of one row."""
        z, m, n = self.frame
        own = (
            x for x in self.pattern.loads if x.address.has_stride(n, 1) and not x.address.uses(m)
        )
        return [Operand(access, z, Var("only", 1), n) for access in own]

    @cached_property
    def sharing_batches(self) -> int:
        """How many consecutive batches have the same left operands, as a projection's heads do."""
        z, counts = self.frame.z, []
        for maker in self.makers:
            digits = ix.digits(maker.operands[0].access.address, z)
            is_shared = digits and not digits[-1].stride and not sz.varies(digits[-1].extent)
            counts.append(digits[-1].extent if digits and is_shared else 1)
        return math.gcd(*counts)


def _oriented(member: ScheduledStage, col: Var) -> tuple[Element, Element]:
    """A product's operands, with the one that belongs to the rows first."""
    a, b = member.operands
    is_swapped = member.fold.side if member.fold else any(i.uses(col) for i in a.index)
    return (b, a) if is_swapped else (a, b)


def _access(view: SegmentView, space: IterationSpace, element: Element) -> Access:
    (access,) = view.loads(space, [element])
    return access


def _split_rows(view: SegmentView, space: IterationSpace) -> tuple[Var, Var, Index]:
    """`z`, `m`, and the row in terms of them."""
    digits, batches, down = _sorted_digits(view, space)
    values: dict[Var, Index] = {}
    variables = []
    for name, group in ("z", batches), ("m", down):
        extents = [digit.extent for digit in group]
        variables.append(Var(name, math.prod(extents)))
        values.update(zip(group, ix.unflatten(variables[-1].index, extents), strict=True))
    return variables[0], variables[1], _joined(digits).substitute(values)


def _sorted_digits(view: SegmentView, space: IterationSpace) -> tuple[list[Var], ...]:
    """The row's digits: all of them, those that count batches, and those that run down a tile."""
    row, maker = space.row, next(member for member in space.products if not member.fold)
    side = maker.index[-1] if maker.index[-2].uses(space.col) else maker.index[-2]
    rights = [_access(view, space, _oriented(x, space.col)[1]).address for x in space.products]
    loads = (access.address for access in view.loads(space, _terms(space)))
    biases = [address for address in loads if address.uses(row) and address.uses(space.col)][:1]
    digits = _digits(row, [*maker.index, *rights, *biases]) or _digits(row, [side]) or [row]

    def used_by(index: Index) -> frozenset[Var]:
        return index.substitute({row: _joined(digits)}).variables

    # A tile's rows must share their right operands. Heads that do so fill up a product's few rows.
    sharing = [x for x in digits if not any(x in used_by(address) for address in rights)]
    own = [x for x in sharing if x in used_by(side)]
    down = own if sz.estimate(math.prod(x.extent for x in own)) >= ENOUGH_ROWS else sharing
    batches = [x for x in digits if x not in down]
    if biases and used_by(biases[0]).intersection(down):
        batches.sort(key=lambda x: x not in used_by(biases[0]))  # those that share it run together
    return digits, batches, down


def _terms(space: IterationSpace) -> list[Element]:
    return [x.source for x in space.members.values() if x.fold or isinstance(x.node, ir.Reduce)]


def _joined(digits: Sequence[Var]) -> Index:
    return ix.flatten([digit.index for digit in digits], [digit.extent for digit in digits])


def _digits(row: Var, indices: Sequence[Index]) -> list[Var]:
    """A variable for each digit that these expressions take from `row`, the slowest first."""
    atoms = (atom for index in indices for atom, _ in index.terms if isinstance(atom, Div))
    places = {1, row.extent, *(x.divisor for x in atoms if x.numerator == row.index)}
    pairs = list(pairwise(sorted(places, key=sz.rank)))[::-1]
    if not all(sz.is_multiple(upper, lower) for lower, upper in pairs):
        return []
    return [Var(f"digit{k}", upper // lower) for k, (lower, upper) in enumerate(pairs)]


Depths = tuple[tuple[Product, int], ...]


class Tiling(NamedTuple):
    rows: int
    cols: int
    warp_rows: int  # or on a CPU, a vector's
    depths: Depths  # of each maker's slices
    stages: int = 2  # of each ring that moves on with every step
    left_stages: int = 1
    pack: int = 1  # batches side by side, if a tile holds whole rows
    fed: tuple[Operand, ...] = ()  # arrays of the frame's shape that TMA brings with each step
    overlaps: bool = False  # whether a step's fold runs during the next step's other work

    def depth(self, maker: Product) -> int:
        return dict(self.depths)[maker]

    def keeps_left(self, maker: Product) -> bool:
        """If one slice is all of it, the left operand stays on the chip while the steps pass."""
        return self.depth(maker) >= sz.most(maker.length)

    def slices(self, maker: Product) -> int:
        return ceil_div(maker.length, self.depth(maker))

    def places(
        self, maker: Product, z: Index, m: Index, n: Index
    ) -> Callable[[Index], list[Place]]:
        """Where each slice of a maker's operands lies: the left one, then one for each batch."""
        sides = [(z, m), *((z + batch, n) for batch in range(self.pack))]
        return lambda number: [Place(*side, number * self.depth(maker)) for side in sides]

    def __str__(self) -> str:
        return f"{self.rows}x{self.cols * self.pack}{' overlapped' if self.overlaps else ''}"


@dataclass(frozen=True)
class ChainConfig(Config):
    chain: Chain
    main_loop: str
    tiling: Tiling
    passes: tuple[Pass, ...]
    masks: Masks
    reach: Reach
    splits: int = 1  # how many blocks share a row, each taking some of its steps
    is_paired: bool = False  # whether a block takes a long tile and then a short one
    masks_every_step: bool = False
    takes_turns: bool = False
    stores: tuple[StagedStores, ...] = ()  # of the frame, and of what follows the folds
    final: FinalConfig | None = None  # which merges the splits

    @property
    def steps(self) -> int:
        return ceil_div(self.chain.frame.n.extent, self.tiling.cols)

    @property
    def holds_rows(self) -> bool:
        """Whether one tile is whole rows, so that every pass finds them in registers."""
        return sz.most(self.steps) == 1

    @property
    def rounds(self) -> list[tuple[Pass, ...]]:
        """The passes, grouped by the time that the products make their elements."""
        return [self.passes] if self.holds_rows else [(work,) for work in self.passes]

    @property
    def tiles(self) -> tuple[int, int, int]:
        z, m, _ = self.chain.frame
        return z.extent // self.tiling.pack, ceil_div(m.extent, self.tiling.rows), self.splits

    @property
    def blocks(self) -> int:
        return ceil_div(math.prod(self.tiles), 2 if self.is_paired else 1)
