"""Describing an access to TMA, the unit that moves boxes of a tensor map."""

from collections.abc import Sequence

from refuse import sizes as sz
from refuse.dtypes import I32
from refuse.index import Index, Var
from refuse.kernel.builder import Builder
from refuse.kernel.tensor import Box, TensorMap
from refuse.passes.matmul_operands import Axis, tma_axes
from refuse.sched.common.memory import Access
from refuse.sched.matmul.problem import Operand, Problem


def axes_of(problem: Problem, access: Access, fast: Var, slow: Var, rows: int) -> list[Axis] | None:
    buffer, address, mask = access
    if mask:
        return None
    size = buffer.dtype.itemsize
    return tma_axes(address, buffer.misalignment, size, fast, slow, rows, problem.z)


def operand_axes(problem: Problem, operand: Operand) -> list[Axis] | None:
    if not operand.access.address.stride(operand.k):
        return None
    fast, slow = (operand.k, operand.side) if operand.along_k else (operand.side, operand.k)
    return axes_of(problem, operand.access, fast, slow, 64)


def map_of(b: Builder, access: Access, axes: Sequence[Axis], rows: int, write: bool) -> TensorMap:
    sizes = tuple(axis.digit.extent for axis in axes)
    strides = tuple(axis.digit.stride for axis in axes)
    buffer, offset = b.use(access.buffer, write), access.address.at({})
    b.kernel.maps.append(TensorMap(buffer, offset, sizes, strides, rows))
    return b.kernel.maps[-1]


def box_at(b: Builder, tensor_map: TensorMap, axes: Sequence[Axis], at: dict[Var, Index]) -> Box:
    """A variable's leading digit does not wrap, so that TMA sees where it overruns."""
    corner = []
    for var, (place, extent, _) in axes:
        digit = at[var] // place
        corner.append(b.index(digit if sz.same(place * extent, var.extent) else digit % extent))
    return Box(tensor_map, tuple(b.cast(x, I32) for x in corner))
