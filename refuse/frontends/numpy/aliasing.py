"""Mutable memory on top of an immutable graph.

An array is a `Storage` seen through a list of view ops. Reading applies them to the storage's
present node. Writing undoes them, last first, and gives the storage a new node, which every other
view of it then sees.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from refuse import ir, sizes as sz
from refuse.dtypes import U8, DType
from refuse.errors import ArgumentError, UnsupportedError, user_line
from refuse.graph import build, scatters, views
from refuse.index import dense_strides, dot, variables_of
from refuse.ir import Node, Shape

Strides = tuple[int, ...]


class Storage:
    """One block of memory, as NumPy would have allocated it."""

    __slots__ = ("node", "read_only", "twins", "stale", "follows", "is_argument")

    def __init__(self, node: Node, read_only: str = "", is_argument: bool = False) -> None:
        self.node, self.is_argument = node, is_argument
        self.read_only = read_only  # why, if it is
        self.twins: list[Storage] = []  # a shared list of those that may be the same memory
        self.stale = False  # whether a twin was written to
        self.follows: tuple[Storage, Node] | None = None  # what it may be a read-only view of

    def twin(self, node: Node, view_ops: Sequence[ViewOp]) -> Storage:
        """Storage for what NumPy would make either a view of this one, by `view_ops`, or a copy."""
        if any(isinstance(op, ReadOnly) and op.in_numpy for op in view_ops):
            other = Storage(node)  # if NumPy can write to it, it is a copy
            other.follows = self, self.node
            return other
        other = Storage(node, self.why_read_only(view_ops))
        other.twins = self.twins = self.twins or [self]
        other.twins.append(other)
        other.follows = self.follows
        return other

    def is_stale(self) -> bool:
        if self.stale or self.follows is None:
            return self.stale
        source, node = self.follows
        return source.node is not node or source.is_stale()

    def check_fresh(self) -> None:
        if self.is_stale():
            raise UnsupportedError(
                "this array may or may not share memory with one that was written to: "
                "they are linked by a reshape that copies or not, as NumPy lays memory out",
                hint="reshape a .copy() to share memory with it, or .copy() the result not to",
                where=user_line(),
            )

    def write(self, view_ops: Sequence[ViewOp], new: Node) -> None:
        """Replaces the elements that `view_ops` lead to."""
        if any(isinstance(op, Picked) for op in view_ops):
            self.scatter(view_ops, "assign", lambda positions: positions, new, distinct=True)
            return
        self._check_writable(view_ops)
        olds = [self.node]
        for op in view_ops[:-1]:
            olds.append(op.read(olds[-1]))
        for op in reversed(view_ops):
            new = op.write(olds.pop(), new)
        self._become(new)

    def scatter(
        self,
        view_ops: Sequence[ViewOp],
        op: str,
        pick: Callable[[Node], Node],
        updates: Node,
        distinct: bool = False,
    ) -> None:
        """Updates the elements that `pick` gathers from a view."""
        self._check_writable(view_ops)
        positions = scatters.flat_positions(self.node.shape)
        for each in view_ops:
            if not isinstance(each, Reinterpreted):
                positions = each.read(positions)
        target = build.bitcast(self.node, updates.dtype)
        new = scatters.scatter(op, target, pick(positions), updates, distinct)
        self._become(build.bitcast(new, self.node.dtype))

    def _check_writable(self, view_ops: Sequence[ViewOp]) -> None:
        self.check_fresh()
        if reason := self.why_read_only(view_ops):
            message = f"assignment destination is read-only: it is {reason}"
            raise ArgumentError(message, hint="write to a .copy() of it", where=user_line())

    def _become(self, new: Node) -> None:
        self.node = new
        for twin in self.twins:
            twin.stale = twin is not self

    def why_read_only(self, view_ops: Sequence[ViewOp]) -> str:
        reasons = (op.what for op in view_ops if isinstance(op, ReadOnly))
        return next(reasons, self.read_only)


# Layouts. NumPy's strides matter for one thing only: whether a reshape is a view or a copy.


@functools.lru_cache(maxsize=1024)
def in_c_order(shape: Shape, strides: Strides | None) -> bool:
    """Whether NumPy is sure to make C-contiguous results from this operand."""
    if strides is None:
        return sum(sz.most(n) > 1 for n in shape) <= 1
    used = [(abs(stride), n) for stride, n in zip(strides, shape, strict=True) if sz.most(n) > 1]
    return all(
        sz.least(outer - inner) > 0 or (sz.least(inner) > 0 and sz.least(outer - inner * n) >= 0)
        for (outer, _), (inner, n) in itertools.pairwise(used)
    )


def may_overlap_itself(shape: Shape, strides: Strides) -> bool:
    reach, axes = 0, zip(map(abs, strides), shape, strict=True)
    for stride, n in sorted(axes, key=lambda axis: sz.rank(axis[0])):
        if sz.most(n) > 1 and stride <= reach and n > 1:
            return 0 not in shape
        reach += stride * (n - 1)
    return False


def reshaped_strides(shape: Shape, strides: Strides, new_shape: Shape) -> Strides | None:
    """The strides after a reshape, or None if NumPy might have to copy."""
    if 0 in shape or sz.same(strides, dense_strides(shape)):
        return dense_strides(new_shape)
    if any(map(sz.varies, shape + strides)):
        return _strides_through(lambda x: build.reshape(x, new_shape), shape, strides)
    try:
        return _never_read(shape, strides).reshape(new_shape, copy=False).strides
    except ValueError:
        return None


def _never_read(shape: Shape, strides: Strides) -> np.ndarray:
    return np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), shape, strides)


def _strides_through(
    view: Callable[[Node], Node], shape: Shape, strides: Strides
) -> Strides | None:
    """Where NumPy cannot be asked: the strides of a view, if it is sure to have some."""
    node = view(ir.Input(shape, U8, strides))
    axes = variables_of(node.shape)
    index = tuple(var.index for var in axes)
    while isinstance(node, ir.View):
        index, node = node.source_index(index), node.source
    found = [dot(index, strides).stride(var) for var in axes]
    return None if any(x is None for x in found) else tuple(found)  # type: ignore[arg-type]


# View ops


class ViewOp:
    """One way of viewing an array."""

    def read(self, source: Node) -> Node:
        raise NotImplementedError

    def write(self, source: Node, new: Node) -> Node:
        """`source`, changed so that reading it gives `new`."""
        raise NotImplementedError

    def strides(self, shape: Shape, strides: Strides) -> Strides | None:
        """The view's strides, given its source's, or None if they are not known."""
        return strides


@dataclass(frozen=True)
class Sliced(ViewOp):
    ranges: tuple[range, ...]

    def read(self, source: Node) -> Node:
        return views.sliced(source, self.ranges)

    def write(self, source: Node, new: Node) -> Node:
        return views.update_slice(source, self.ranges, new)

    def strides(self, shape: Shape, strides: Strides) -> Strides:
        pairs = zip(strides, self.ranges, strict=True)
        return tuple(n * r.step if sz.most(sz.length(r)) > 1 else n for n, r in pairs)


@dataclass(frozen=True)
class Permuted(ViewOp):
    axes: tuple[int, ...]

    def read(self, source: Node) -> Node:
        return views.permute(source, self.axes)

    def write(self, source: Node, new: Node) -> Node:
        return views.unpermute(new, self.axes)

    def strides(self, shape: Shape, strides: Strides) -> Strides:
        return tuple(strides[axis] for axis in self.axes)


@dataclass(frozen=True)
class Reshaped(ViewOp):
    shape: Shape

    def read(self, source: Node) -> Node:
        return build.reshape(source, self.shape)

    def write(self, source: Node, new: Node) -> Node:
        return build.reshape(new, source.shape)

    def strides(self, shape: Shape, strides: Strides) -> Strides | None:
        return reshaped_strides(shape, strides, self.shape)


@dataclass(frozen=True)
class Reinterpreted(ViewOp):
    dtype: DType

    def read(self, source: Node) -> Node:
        return build.bitcast(source, self.dtype)

    def write(self, source: Node, new: Node) -> Node:
        return build.bitcast(new, source.dtype)


@dataclass(frozen=True)
class Picked(ViewOp):
    """Part of an axis, whose start is known only at run time. Writing through it is a scatter."""

    axis: int
    start: Node
    length: int | None = None  # of a slice; an integer leaves the axis at size 1

    def read(self, source: Node) -> Node:
        if self.length is None:
            return views.take(source, build.flatten(self.start), self.axis)
        return views.slice_at(source, self.axis, self.start, self.length)


@dataclass(frozen=True)
class ReadOnly(ViewOp):
    """A view that follows its source and cannot be written to."""

    what: str
    function: Callable[[Node], Node]
    in_numpy: Callable[[np.ndarray], np.ndarray] | None = None  # the same view, also read-only

    def read(self, source: Node) -> Node:
        return self.function(source)

    def strides(self, shape: Shape, strides: Strides) -> Strides | None:
        if self.in_numpy is None:
            return None
        view = self.function(ir.Input(shape, U8, strides))
        if any(map(sz.varies, shape + strides + view.shape)):
            return _strides_through(self.function, shape, strides)
        return self.in_numpy(_never_read(shape, strides)).strides
