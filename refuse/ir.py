"""The graph: immutable nodes, each an array defined element by element from its operands.

Front ends check what users pass and make promotion and broadcasting explicit, so the nodes here
are strict, and `assert` guards only against our own mistakes.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from refuse import index as ix, sizes as sz
from refuse.concurrency import cached_property
from refuse.dtypes import BOOL, F32, I32, I64, DType, holds_exactly, is_float, is_half, limits
from refuse.errors import ORIGIN, Origin, RangeError, ShapeError, located
from refuse.index import NEVER, ZERO, Index, Mask
from refuse.ops import OPS, PREDICATES

Shape = tuple[int, ...]
Indices = tuple[Index, ...]

_serials = itertools.count()


class Element(NamedTuple):
    """`node[index]`, wanted only where `mask` holds. Elsewhere the index may be out of range."""

    node: Node
    index: Indices  # type: ignore[assignment]  # hides a tuple's method
    mask: Mask = ()


def _operator(op: str) -> Callable[[Node, Operand], Node]:
    return lambda self, other: pointwise(op, self, other)


def _reflected(op: str) -> Callable[[Node, Operand], Node]:
    return lambda self, other: pointwise(op, other, self)


@dataclass(frozen=True, eq=False, repr=False)  # by identity: hashing never walks the graph
class Node:
    """An array of `shape` and `dtype`, computed from `operands`."""

    shape: Shape = field(init=False)
    dtype: DType = field(init=False)
    operands: tuple[Node, ...] = field(init=False, default=())
    serial: int = field(init=False, default_factory=_serials.__next__)  # operands come first
    origin: Origin | None = field(kw_only=True, default_factory=ORIGIN.get)  # see `located`

    def _is(self, shape: Iterable[int], dtype: DType, *operands: Node) -> None:
        vars(self).update(shape=tuple(shape), dtype=dtype, operands=operands)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype}{list(self.shape)})"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def needs(self, index: Indices, mask: Mask) -> list[Element]:
        """The elements that one of this node's is made from. A loop's are in `Stage.operands`."""
        return []

    # There are no comparisons: `==` is identity, and `if x < 0` would always hold.
    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _operator("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __xor__, __rshift__ = _operator("bitwise_xor"), _operator("right_shift")
    __array_ufunc__ = None  # so that NumPy's scalars leave their operators to ours

    def __neg__(self) -> Node:
        return pointwise("negative", self)


Operand = Node | float  # a number takes the dtype of the nodes beside it


# Leaves


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    """An argument. Strides count elements; its address is `misalignment` elements past 16 bytes."""

    sizes: Shape
    type: DType
    strides: tuple[int, ...]
    misalignment: int = 0
    name: str = ""
    literals: tuple[float, ...] = ()  # of a captured array that holds only two numbers

    def __post_init__(self) -> None:
        self._is(self.sizes, self.type)


@dataclass(frozen=True, eq=False, repr=False)
class Scalar(Node):
    """A rank-0 value that is passed at each launch."""

    type: DType

    def __post_init__(self) -> None:
        self._is((), self.type)


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Node):
    """A rank-0 literal. `value` is a Python number that `type` holds exactly, or a size."""

    value: Any
    type: DType

    def __post_init__(self) -> None:
        self._is((), self.type)


@dataclass(frozen=True, eq=False, repr=False)
class Iota(Node):
    """out[i] = i, as int64."""

    length: int

    def __post_init__(self) -> None:
        self._is((self.length,), I64)


# Arithmetic


@dataclass(frozen=True, eq=False, repr=False)
class Pointwise(Node):
    """out[i] = op(*(arg[i] for arg in args)). The args have one shape, or rank 0. See `ops`."""

    op: str
    args: tuple[Node, ...]
    type: DType

    def __post_init__(self) -> None:
        shapes = [arg.shape for arg in self.args if arg.shape]
        assert all(shape == shapes[0] for shape in shapes), (self.op, shapes)
        assert len(self.args) == OPS[self.op].arity, self.op
        assert self.op != "where" or self.args[0].dtype == BOOL
        self._is(shapes[0] if shapes else (), self.type, *self.args)

    def needs(self, index: Indices, mask: Mask) -> list[Element]:
        return [Element(arg, index, mask) if arg.shape else Element(arg, ()) for arg in self.args]


# Views: each moves elements and changes none


@dataclass(frozen=True, eq=False, repr=False)
class View(Node):
    """out[i] = source[source_index(i)]."""

    source: Node

    def source_index(self, index: Indices) -> Indices:
        raise NotImplementedError

    def needs(self, index: Indices, mask: Mask) -> list[Element]:
        return [Element(self.source, self.source_index(index), mask)]


@dataclass(frozen=True, eq=False, repr=False)
class Expand(View):
    """Axes of size 1 grow to `sizes`. A source of lower rank first gains leading axes."""

    sizes: Shape

    def __post_init__(self) -> None:
        pairs = zip(self.source.shape[::-1], self.sizes[::-1], strict=False)
        assert self.source.ndim <= len(self.sizes)
        assert all(sz.most(n) == 1 or n == want for n, want in pairs), (self.source, self.sizes)
        self._is(self.sizes, self.source.dtype, self.source)

    def source_index(self, index: Indices) -> Indices:
        own = index[self.ndim - self.source.ndim :]
        return without_units(own, self.source.shape)


def without_units(index: Indices, shape: Shape) -> Indices:
    """The index, with 0 on each axis of size 1."""
    return tuple(i if sz.most(n) > 1 else ZERO for i, n in zip(index, shape, strict=True))


@dataclass(frozen=True, eq=False, repr=False)
class Reshape(View):
    """The same elements in the same C order."""

    sizes: Shape

    def __post_init__(self) -> None:
        assert math.prod(self.sizes) == self.source.size, (self.source, self.sizes)
        self._is(self.sizes, self.source.dtype, self.source)

    def source_index(self, index: Indices) -> Indices:
        # Axes are regrouped in the smallest runs of equal size, so the others need no division.
        result: list[Index] = []
        position, have, want, run = ZERO, 1, 1, []
        axes = list(zip(without_units(index, self.shape), self.shape, strict=True))[::-1]
        for count, n in enumerate(self.source.shape, 1):
            want, is_last = want * n, count == self.source.ndim
            run.append(n)
            while axes and (is_last or sz.rank(have) < sz.rank(want)):
                i, extent = axes.pop()
                position, have = position * extent + i, have * extent
            if is_last or sz.same(have, want):
                result += ix.unflatten(position, run)
                position, have, want, run = ZERO, 1, 1, []
        return tuple(result)


@dataclass(frozen=True, eq=False, repr=False)
class Permute(View):
    """Axis k of the result is axis `axes[k]` of the source."""

    axes: tuple[int, ...]

    def __post_init__(self) -> None:
        assert sorted(self.axes) == list(range(self.source.ndim)), self.axes
        self._is((self.source.shape[axis] for axis in self.axes), self.source.dtype, self.source)

    def source_index(self, index: Indices) -> Indices:
        return tuple(index[self.axes.index(axis)] for axis in range(self.ndim))


@dataclass(frozen=True, eq=False, repr=False)
class Slice(View):
    """out[i] = source[starts + steps * i], for `i` within `sizes`. Steps may be negative."""

    starts: tuple[int, ...]
    steps: tuple[int, ...]
    sizes: Shape

    def __post_init__(self) -> None:
        axes = zip(self.starts, self.steps, self.sizes, self.source.shape, strict=True)
        assert all(n == 0 or _may_lie_below(m, a, a + k * (n - 1)) for a, k, n, m in axes)
        self._is(self.sizes, self.source.dtype, self.source)

    def source_index(self, index: Indices) -> Indices:
        return tuple(i * k + a for i, k, a in zip(index, self.steps, self.starts, strict=True))


def _may_lie_below(limit: int, *positions: int) -> bool:
    return all(sz.most(i) >= 0 and sz.most(limit - i) > 0 for i in positions)


# Nodes that move elements, and are more than an index map


@dataclass(frozen=True, eq=False, repr=False)
class Copy(Node):
    """out[i] = source[i], as a value of its own.

    A `boundary` always ends its kernel. An `aligned` copy starts each row on a cache line.
    """

    source: Node
    boundary: bool = False
    aligned: bool = False

    def __post_init__(self) -> None:
        self._is(self.source.shape, self.source.dtype, self.source)

    def needs(self, index: Indices, mask: Mask) -> list[Element]:
        return [Element(self.source, index, mask)]


@dataclass(frozen=True, eq=False, repr=False)
class Pad(Node):
    """out[i] = source[i - before] where that element exists, otherwise the rank-0 `fill`."""

    source: Node
    before: tuple[int, ...]
    after: tuple[int, ...]
    fill: Node

    def __post_init__(self) -> None:
        assert all(sz.most(n) >= 0 for n in self.before + self.after)
        assert (self.fill.shape, self.fill.dtype) == ((), self.source.dtype)
        sizes = map(sum, zip(self.before, self.source.shape, self.after, strict=True))
        self._is(sizes, self.source.dtype, self.source, self.fill)

    def needs(self, index: Indices, mask: Mask) -> list[Element]:
        inner = tuple(i - n for i, n in zip(index, self.before, strict=True))
        for i, n, padded in zip(inner, self.source.shape, self.shape, strict=True):
            mask = mask if sz.same(n, padded) else ix.within(mask, i, n)
        fill = Element(self.fill, ())
        return [fill] if mask == NEVER else [fill, Element(self.source, inner, mask)]


@dataclass(frozen=True, eq=False, repr=False)
class Concat(Node):
    """The parts, one after another along `axis`."""

    parts: tuple[Node, ...]
    axis: int

    def __post_init__(self) -> None:
        first, axis = self.parts[0], self.axis
        rests = [(p.shape[:axis], p.shape[axis + 1 :], p.dtype) for p in self.parts]
        assert all(rest == rests[0] for rest in rests)
        length = sum(part.shape[axis] for part in self.parts)
        self._is((*first.shape[:axis], length, *first.shape[axis + 1 :]), first.dtype, *self.parts)

    @property
    def starts(self) -> list[int]:
        return [0, *itertools.accumulate(part.shape[self.axis] for part in self.parts[:-1])]

    def needs(self, index: Indices, mask: Mask) -> list[Element]:
        wanted = []
        for part, start in zip(self.parts, self.starts, strict=True):
            i = index[self.axis] - start
            inside = ix.within(mask, i, part.shape[self.axis])
            if inside != NEVER:
                at = (*index[: self.axis], i, *index[self.axis + 1 :])
                wanted.append(Element(part, at, inside))
        return wanted


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Node):
    """out[i] = source[indices[0][i], indices[1][i], ...], with one integer array per source axis.

    The arrays have one shape. An axis that is only carried along takes a view of an `Iota`, which
    costs nothing. Negative entries count from the end; others out of range are reported.
    """

    source: Node
    indices: tuple[Node, ...]

    def __post_init__(self) -> None:
        assert len(self.indices) == self.source.ndim
        assert all(array.shape == self.indices[0].shape for array in self.indices)
        self._is(self.indices[0].shape, self.source.dtype, self.source, *self.indices)

    def lookups(self, index: Indices, mask: Mask) -> list[Index | ix.Lookup]:
        """Per source axis, the index itself if it is known now, or else where to look it up."""
        found: list[Index | ix.Lookup] = []
        for array, extent in zip(self.indices, self.source.shape, strict=True):
            at = index
            while isinstance(array, View):
                at, array = array.source_index(at), array.source
            known = isinstance(array, Iota) and sz.most(array.length - extent) <= 0
            found.append(at[0] if known else ix.Lookup((array, mask), at, extent))
        return found

    def needs(self, index: Indices, mask: Mask) -> list[Element]:
        """The index entries that must be looked up, and last the source's element."""
        found = self.lookups(index, mask)
        arrays = zip(self.indices, found, strict=True)
        entries = [Element(array, index, mask) for array, i in arrays if isinstance(i, ix.Lookup)]
        at = tuple(ix.of(i) if isinstance(i, ix.Lookup) else i for i in found)
        return [*entries, Element(self.source, at, mask)]


# Nodes with a loop inside

ARG_REDUCTIONS = {"argmax": "maximum", "argmin": "minimum"}


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """Reduces the sorted `axes` to size 1, in the source's dtype, by an op that has an identity.

    Or else `op` is `argmax` or `argmin`, which give int64: the first winner's position in C order
    over those axes.
    """

    op: str
    source: Node
    axes: tuple[int, ...]

    def __post_init__(self) -> None:
        assert self.op in ARG_REDUCTIONS or OPS[self.op].identity is not None, self.op
        assert list(self.axes) == sorted(set(self.axes) & set(range(self.source.ndim)))
        sizes = (1 if axis in self.axes else n for axis, n in enumerate(self.source.shape))
        self._is(sizes, I64 if self.op in ARG_REDUCTIONS else self.source.dtype, self.source)

    @property
    def length(self) -> int:
        """How many elements go into each result."""
        return math.prod(self.source.shape[axis] for axis in self.axes)


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Node):
    """out[i] = the reduction of source[: i + 1] along `axis`, by an op that has an identity."""

    op: str
    source: Node
    axis: int

    def __post_init__(self) -> None:
        assert OPS[self.op].identity is not None, self.op
        self._is(self.source.shape, self.source.dtype, self.source)


@dataclass(frozen=True, eq=False, repr=False)
class Matmul(Node):
    """out[..., m, n] = sum(a[..., m, :] * b[..., :, n]), for one batch shape and one dtype."""

    a: Node
    b: Node

    def __post_init__(self) -> None:
        a, b = self.a, self.b
        assert (a.shape[:-2], a.shape[-1], a.dtype) == (b.shape[:-2], b.shape[-2], b.dtype), (a, b)
        self._is((*a.shape[:-1], b.shape[-1]), a.dtype, a, b)

    @property
    def depth(self) -> int:
        return self.a.shape[-1]


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(Node):
    """`target`, after out.flat[positions[i]] = op(that element, updates[i]) for each i in turn.

    The op may be "assign". The positions are views and gathers of `Iota(target.size)`, and an
    update whose index is out of range is reported and left out. Given `runs`, update i and the
    next `runs[i] - 1` along axis 0 go to positions[i], where no other run goes.
    """

    op: str
    target: Node
    positions: Node
    updates: Node
    runs: Node | None = None

    def __post_init__(self) -> None:
        target, positions, updates = self.target, self.positions, self.updates
        assert (updates.shape, updates.dtype) == (positions.shape, target.dtype), self.op
        runs = [self.runs] if self.runs else []
        self._is(target.shape, target.dtype, target, positions, updates, *runs)

    def destination(self, index: Indices) -> tuple[Index, dict[ix.Lookup, Element]]:
        """Where one update goes, and the index entries that must be looked up for that."""
        node, entries = self.positions, dict[ix.Lookup, Element]()
        while not isinstance(node, Iota):
            *needed, source = node.needs(index, ())
            found = node.lookups(index, ()) if isinstance(node, Gather) else []
            entries.update(zip((i for i in found if isinstance(i, ix.Lookup)), needed, strict=True))
            node, index = source.node, source.index
        return index[0], entries


LOOPS = (Reduce, Scan, Matmul, Scatter)


def op_name(node: Node) -> str:
    """What a user would call it, such as `exp`, `sum`, `cumsum` or `matmul`."""
    if isinstance(node, Reduce | Scan) and node.op in OPS:
        name = OPS[node.op].reduction or node.op
        return f"cum{name}" if isinstance(node, Scan) else name
    if isinstance(node, Scatter):
        return "scatter" if node.op == "assign" else f"scatter_{node.op}"
    return getattr(node, "op", None) or type(node).__name__.lower()


def is_op(node: Node, *ops: str) -> bool:
    return isinstance(node, Pointwise) and node.op in ops


def is_widening(node: Node) -> bool:
    """Whether this is a cast that changes no value."""
    return is_op(node, "cast") and holds_exactly(node.dtype, node.operands[0].dtype)


def is_same_register(node: Node) -> bool:
    """Whether this cast is no work: a 16-bit float is held in f32 until it must be rounded."""
    widens = is_op(node, "cast") and is_half(node.operands[0].dtype) and node.dtype == F32
    return widens or is_op(node, "demote")


# What the operators of nodes are made of. `graph/` has the rest of the library.


def constant(value: Any, dtype: DType) -> Node:
    """`value` rounded to `dtype`. An integer that does not fit is an error."""
    if sz.varies(value):
        if dtype.kind in "iu" and not limits(dtype)[0] <= value <= limits(dtype)[1]:
            raise RangeError(f"{value} is out of bounds for {dtype}")
        exact = Constant(value, I32 if max(-sz.least(value), sz.most(value)) < 2**31 else I64)
        return exact if exact.dtype == dtype else Pointwise("cast", (exact,), dtype)
    try:
        with np.errstate(all="ignore"):
            rounded = dtype.type(float(value) if is_float(dtype) else value)
    except (OverflowError, ValueError):  # NaN gives the second
        raise RangeError(f"{value} is out of bounds for {dtype}") from None
    return Constant(rounded.item(), dtype)


def broadcast_shape(*shapes: Shape) -> Shape:
    distinct = [shape for shape in dict.fromkeys(shapes) if shape]
    if len(distinct) <= 1:
        return distinct[0] if distinct else ()
    ndim = max(map(len, distinct))
    result = [1] * ndim
    for shape in distinct:
        for axis, n in enumerate(shape, ndim - len(shape)):
            so_far = result[axis]
            if sz.same(so_far, 1):
                result[axis] = n
            elif sz.same(n, 1) or n in (so_far, 1):
                continue
            elif so_far == 1:
                result[axis] = n
            else:
                listed = " ".join(map(str, shapes))
                raise ShapeError(f"operands could not be broadcast together with shapes {listed}")
    return tuple(result)


def as_nodes(operands: Sequence[Operand]) -> list[Node]:
    dtype = next(x.dtype for x in operands if isinstance(x, Node))
    return [x if isinstance(x, Node) else constant(x, dtype) for x in operands]


def broadcast(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """The nodes at one shape, except that rank 0 stays."""
    shape = broadcast_shape(*(node.shape for node in nodes))
    return tuple(x if not x.shape or sz.same(x.shape, shape) else Expand(x, shape) for x in nodes)


def pointwise(op: str, *operands: Operand) -> Node:
    """An op of `ops.OPS` on operands of one dtype, broadcast together."""
    args = broadcast(as_nodes(operands))
    return Pointwise(op, args, BOOL if op in PREDICATES else args[0].dtype)


# The whole


@dataclass(frozen=True)
class Output:
    """A result. It is fresh and C-contiguous unless it names strides, or an input to overwrite.

    Every node reads an overwritten input as it was before the call.
    """

    node: Node
    strides: tuple[int, ...] | None = None
    overwrites: Input | None = None
    corner: tuple[int, ...] = ()  # where it starts in that input, if it is only a part


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    scalars: tuple[Scalar, ...] = ()
    tf32: bool = False  # whether products may round f32 operands to 10 bits of mantissa

    @cached_property
    def nodes(self) -> list[Node]:
        """All that the outputs are made from, operands before their users."""
        return ancestors(output.node for output in self.outputs)

    @cached_property
    def results(self) -> set[Node]:
        """The outputs that have elements."""
        return {output.node for output in self.outputs if output.node.size}

    @cached_property
    def live(self) -> list[Node]:
        """The nodes that those need."""
        return ancestors(self.results)

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        return users_of(self.live)


New = Callable[[Node], Node]  # what an operand has become, in a rewrite


def rewrite(graph: Graph, rule: Callable[[Node, New], Node], order: Sequence[Node] = ()) -> Graph:
    """The graph with `rule(node, new)` in place of each node."""
    done: dict[Node, Node] = {}
    with located(None):  # which resets it at the end: a block for each node would be slow
        for node in order or graph.nodes:
            ORIGIN.set(node.origin)
            done[node] = rule(node, done.__getitem__)
    return replace(graph, outputs=tuple(replace(o, node=done[o.node]) for o in graph.outputs))


def arguments(node: Node, new: New) -> list[Any]:
    """What the node was constructed from, with `new` operands."""

    def renew(value: Any) -> Any:
        if isinstance(value, tuple) and value and isinstance(value[0], Node):
            return tuple(map(new, value))
        return new(value) if isinstance(value, Node) else value

    names: tuple[str, ...] = node.__match_args__
    return [renew(getattr(node, name)) for name in names]


def rebuilt(node: Node, new: New) -> Node:
    return type(node)(*arguments(node, new), origin=node.origin) if node.operands else node


def ancestors(roots: Iterable[Node]) -> list[Node]:
    """The roots and all that they are made from, operands before their users."""
    seen = set(roots)
    stack = list(seen)
    while stack:
        for operand in stack.pop().operands:
            if operand not in seen:
                seen.add(operand)
                stack.append(operand)
    return sorted(seen, key=lambda node: node.serial)


def users_of(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """Each node's users, once per use."""
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for operand in node.operands:
            users[operand].append(node)
    return users
