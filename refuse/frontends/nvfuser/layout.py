"""Memory layouts: what a definition promises of an input, and what a result inherits."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from refuse import index as ix, ir
from refuse.dtypes import DType
from refuse.errors import ArgumentError, DTypeError, ShapeError
from refuse.frontends.nvfuser.mistakes import entry_point
from refuse.frontends.nvfuser.promotion import DataType, our_dtype
from refuse.ir import Node, Shape

Strides = tuple[int, ...]


def memory_order(stride_order: Sequence[int], ndim: int) -> list[int]:
    """The axes, slowest first. `stride_order` ranks each axis, 0 being the fastest."""
    ranks = [rank + ndim if rank < 0 else rank for rank in stride_order]
    if not ranks:
        return list(range(ndim))
    if sorted(ranks) != list(range(ndim)):
        message = f"stride_order {list(stride_order)} does not rank each of {ndim} axes once"
        raise ArgumentError(message)
    return sorted(range(ndim), key=lambda axis: -ranks[axis])


@entry_point
def compute_contiguity(sizes: Sequence[int], strides: Sequence[int]) -> list[bool | None]:
    """The `contiguity` of a tensor whose axes are taken to be in memory order."""
    _check_strides(sizes, strides)
    contiguity: list[bool | None] = []
    gapless = 1
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if size == 1 or stride == 0:
            contiguity.append(None)
        else:
            contiguity.append(bool(stride == gapless))
            gapless = size * stride
    return contiguity[::-1]


@entry_point
def compute_tensor_descriptor(
    sizes: Sequence[int], strides: Sequence[int]
) -> tuple[list[bool | None], list[int]]:
    """The `contiguity` and the `stride_order` of a tensor."""
    _check_strides(sizes, strides)
    order = ix.by_stride(strides)
    contiguity = compute_contiguity([sizes[k] for k in order], [strides[k] for k in order])
    return contiguity, [order[::-1].index(axis) for axis in range(len(sizes))]


def _check_strides(sizes: Sequence[int], strides: Sequence[int]) -> None:
    if not (_are_integers(sizes) and _are_integers(strides)):
        message = f"sizes and strides must be lists of integers, not {sizes!r} and {strides!r}"
        raise DTypeError(message)
    if len(sizes) != len(strides) or min(strides, default=0) < 0:
        message = f"sizes {list(sizes)} need a stride each, none negative, not {list(strides)}"
        raise ShapeError(message)


def _are_integers(values: Any) -> bool:
    return isinstance(values, Collection) and all(hasattr(x, "__index__") for x in values)


@dataclass(frozen=True)
class Promise:
    """What `define_tensor` says of an input. The fields are its parameters."""

    shape: list[int]
    contiguity: list[bool | None]  # in memory order
    dtype: DataType
    is_cpu: bool
    stride_order: list[int]

    @staticmethod
    def of(
        shape: Sequence[int],
        contiguity: Any = False,
        dtype: DataType = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] = (),
    ) -> Promise:
        our_dtype(dtype, "define_tensor")
        sizes = list(map(operator.index, shape))
        order = memory_order(stride_order, len(sizes))
        if isinstance(contiguity, bool):
            contiguity = [None if sizes[axis] == 1 else contiguity for axis in order]
        if min(sizes, default=0) < -1:
            problem = "a size is negative, and only -1 may be"
        elif len(contiguity) != len(sizes) or not set(contiguity) <= {True, False, None}:
            problem = f"contiguity needs True, False or None for each axis, not {contiguity}"
        elif is_cpu and sizes:
            problem = "only a tensor of rank 0 can have is_cpu=True"
        else:
            return Promise(sizes, list(contiguity), dtype, bool(is_cpu), list(stride_order))
        raise ShapeError(f"define_tensor of shape {sizes}: {problem}")

    def broken_by(self, shape: Shape, dtype: DType, strides: Strides) -> str | None:
        """How an array contradicts this, if it does."""
        if len(shape) != len(self.shape):
            return f"it has rank {len(shape)}, and was defined with rank {len(self.shape)}"
        if dtype != our_dtype(self.dtype, "define_tensor"):
            return f"it has dtype {dtype}, and was defined as {self.dtype!r}"
        for axis, (size, fixed) in enumerate(zip(shape, self.shape, strict=True)):
            if fixed not in (-1, size):
                return f"axis {axis} has size {size}, and was defined with size {fixed}"
        gapless = 1
        order = memory_order(self.stride_order, len(shape))
        for axis, contiguous in zip(order[::-1], self.contiguity[::-1], strict=True):
            size, stride = shape[axis], strides[axis]
            if size == 1 or 0 in shape:  # the stride is never used
                continue
            found = f"axis {axis} of shape {shape} with strides {strides} has stride {stride}"
            if contiguous is None and stride:
                return f"{found}, and contiguity None promised an expanded axis, of stride 0"
            if contiguous and stride != gapless:
                return f"{found}, and contiguity True promised {gapless}"
            if contiguous is not None:
                gapless = size * stride
        return None


# Inference. Each value gets the strides that it would have if views shared memory, and other ops
# followed their operands. An axis that is broadcast or expanded has stride 0.

_inferred: WeakKeyDictionary[Node, Strides] = WeakKeyDictionary()


def inferred_order(node: Node) -> list[int]:
    return ix.by_stride(inferred_strides(node))


def inferred_strides(node: Node) -> Strides:
    for each in ir.ancestors([node]):
        if each not in _inferred:
            strides = zip(_infer(each) if each.size else _dense(each), each.shape, strict=True)
            _inferred[each] = tuple(abs(stride) if n != 1 else 0 for stride, n in strides)
    return _inferred[node]


def _dense(node: Node) -> Strides:
    return ix.dense_strides(node.shape)


def _infer(node: Node) -> Strides:
    if isinstance(node, ir.Input):
        return node.strides
    if isinstance(node, ir.Copy):
        return _inferred[node.source]
    if isinstance(node, ir.View):
        axes = ix.variables_of(node.shape)
        index = tuple(var.index for var in axes)
        address = ix.dot(node.source_index(index), _inferred[node.source])
        steps = tuple(address.stride(var) or ix.step_of(address, var) for var in axes)
        return steps if address == ix.dot(index, steps) + address.at({}) else _dense(node)
    if not node.shape or isinstance(node, ir.Iota | ir.Gather | ir.Matmul):
        return _dense(node)

    operands = [x for x in node.operands if x.shape]
    leader = min((_inferred[x] for x in operands), key=lambda strides: strides.count(0))
    varies = [
        isinstance(node, ir.Scan) or any(_inferred[x][axis] or x.shape[axis] < n for x in operands)
        for axis, n in enumerate(node.shape)
    ]
    strides = ix.dense_strides(node.shape, ix.by_stride(leader))
    return tuple(stride if moves else 0 for stride, moves in zip(strides, varies, strict=True))
