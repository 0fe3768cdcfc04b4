"""Python numbers that do not fit in the dtype that an op works in.

Eager mode then raises, wraps or saturates, depending on the op, the device and the release. So
such an op is neither decomposed nor translated, and PyTorch does with it what it always does.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from refuse.frontends.torch.nodes import arguments, aten

Judge = Callable[[Any], bool]
"""Decides a condition on symbolic numbers. Where it cannot, it answers no."""

guarded: Judge = guard_or_false  # Dynamo compiles again for a call on which the answer changes
proven: Judge = statically_known_true  # for a backward graph, which comes too late for guards

# Whether their operand is wrapped or only their result, these give the same.
_MODULAR = {aten.add, aten.sub, aten.rsub, aten.mul}
_MODULAR |= {aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor}
# These take their operand in float32 if the tensor has 16 bits.
_SCALING = {aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar}


def all_fit(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dtype: torch.dtype, judge: Judge
) -> bool:
    """Whether the call's numbers are safe in `dtype`. Sizes and axes do not count."""
    kinds = ("Tensor", "number", "float") if dtype.is_floating_point else ("Tensor", "number")
    for parameter, given in arguments(op, args, kwargs):
        kind = str(parameter.type).removeprefix("Optional[").removesuffix("]")
        is_number = isinstance(given, int | float | SymInt | SymFloat)
        is_value = is_number and kind in kinds
        if is_value and not _fits(given, *_limits(op, parameter.name, dtype), judge):
            return False
    return True


def _limits(op: Any, parameter: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """The least and the greatest number that a parameter takes: ints if it must be whole."""
    is_operand = parameter in ("self", "other")
    if dtype.is_floating_point or dtype.is_complex:
        if is_operand and op in _SCALING:
            dtype = torch.promote_types(dtype, torch.float32)
        floats = torch.finfo(dtype)
        if parameter == "exponent":  # beyond this, an odd one is rounded to an even one
            return -2 / floats.eps, 2 / floats.eps
        return floats.min, floats.max
    if is_operand and op.overloadpacket in _MODULAR:
        dtype = torch.int64
    if dtype == torch.bool:
        return 0, 1
    integers = torch.iinfo(dtype)
    return 0 if parameter == "exponent" else integers.min, integers.max


def _fits(number: Any, lowest: Any, highest: Any, judge: Judge) -> bool:
    must_be_whole = isinstance(highest, int)
    if isinstance(number, SymFloat) and must_be_whole:
        return False
    if isinstance(number, SymInt | SymFloat):  # the range of int64 or float32 is taken on trust
        is_above = lowest <= -(2**63) or judge(number >= int(lowest))
        return is_above and (highest >= 2**63 - 1 or judge(number <= int(highest)))
    if not must_be_whole:
        return lowest <= number <= highest or not math.isfinite(number)
    return lowest <= number <= highest and number == int(number)


def unless_overflowing(op: Any, decompose: Callable[..., Any]) -> Callable[..., Any]:
    """A decomposition that leaves the op whole if its numbers do not fit its first tensor."""

    def careful(*args: Any, **kwargs: Any) -> Any:
        first = next((x for x in args if isinstance(x, Tensor)), None)
        dtype = kwargs.get("dtype") or (None if first is None else first.dtype)
        if dtype and not all_fit(op, args, kwargs, dtype, guarded):
            return NotImplemented
        return decompose(*args, **kwargs)

    return careful
