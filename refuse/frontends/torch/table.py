"""The table of translations from ATen ops to graph nodes.

A translation takes the dtype of the op's (first) result, which PyTorch has already worked out,
and then the op's own arguments, with nodes for tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from refuse import ir, sizes as sz
from refuse.dtypes import BOOL, I64, DType, is_float
from refuse.graph import build
from refuse.ir import Node

Translation = Callable[..., Any]
Function = TypeVar("Function", bound=Translation)
Value = Node | float
Sizes = Sequence[int]

TABLE: dict[str, Translation] = {}
"""By the op's name, as in "aten.sum", or by one overload's, as in "aten.max.dim"."""


def translates(names: str) -> Callable[[Function], Function]:
    """Enters a function under each of the names, which are ATen's unless they start with prims."""

    def enter(function: Function) -> Function:
        for name in names.split():
            TABLE[name if name.startswith("prims.") else f"aten.{name}"] = function
        return function

    return enter


def lookup(op: Any) -> Translation | None:
    name = str(op)
    return TABLE.get(name) or TABLE.get(name.rpartition(".")[0])


def typed(value: Value, dtype: DType) -> Node:
    """A tensor or a Python number in `dtype`. An integer wraps, where `scalars` lets it come."""
    if isinstance(value, Node):
        return build.cast(value, dtype)
    if sz.varies(value):
        return build.cast(ir.constant(value, dtype if is_float(dtype) else I64), dtype)
    if dtype != BOOL and not is_float(dtype):
        value = np.array(int(value) % 2**64, np.uint64).astype(dtype).item()
    return ir.constant(value, dtype)


def axis_of(x: Node, dim: int) -> int:
    """PyTorch lets a rank-0 tensor have axis 0."""
    return dim % max(x.ndim, 1)


def unwrapped(index: Node, length: int) -> Node:
    """For ops that take no negative index. It is moved past the end, where it is reported."""
    index = build.cast(index, I64)
    return build.where(build.less(index, 0), length, index)
