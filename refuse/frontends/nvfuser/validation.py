"""Comparing results with references, to a tolerance that follows from the graph."""

import math
from typing import Any

import numpy as np

from refuse import ir
from refuse.dtypes import BF16, F16, F32, F64, is_float
from refuse.errors import RefuseError
from refuse.ir import Node
from refuse.runtime import arrays

_TOLERANCES = {F64: 1e-12, F32: 4e-6, F16: 4e-3, BF16: 4e-2}


class ValidationError(RefuseError, AssertionError, RuntimeError):
    """A result differs from its reference."""


def compare(what: str, node: Node, result: Any, reference: Any) -> None:
    if getattr(reference, "requires_grad", False):
        reference = reference.detach()
    got, want = (arrays.to_numpy(x) if arrays.is_array(x) else x for x in (result, reference))
    want = np.asarray(want)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        found = [f"{x.dtype}{list(x.shape)}" for x in (got, want)]
        raise ValidationError(f"{what} is {found[0]}, and its reference is {found[1]}")
    close = got == want
    if is_float(got.dtype):
        got, want = got.astype(F64), want.astype(F64)
        relative, absolute = _tolerances(node)
        typical = np.abs(want[np.isfinite(want)]).sum() / max(want.size, 1)
        close = np.isclose(got, want, relative, absolute * max(typical, 1), equal_nan=True)
    if not close.all():
        first = tuple(np.argwhere(~close)[0].tolist())
        raise ValidationError(
            f"{what} differs from its reference at {np.sum(~close)} of {close.size} elements, "
            f"first at {first}: {got[first]} against {want[first]}"
        )


def _tolerances(node: Node) -> tuple[float, float]:
    """Relative and absolute. The coarsest rounding on the way counts, and the longest sum."""
    made = [x for x in ir.ancestors([node]) if isinstance(x, ir.Pointwise) or _terms(x) > 1]
    relative = max(_TOLERANCES.get(x.dtype, 0) for x in (node, *made))
    growth = math.sqrt(max(map(_terms, made), default=1))
    return relative, max(relative, min(relative, _TOLERANCES[F32]) * growth)


def _terms(node: Node) -> int:
    match node:
        case ir.Reduce(length=terms) | ir.Matmul(depth=terms):
            return terms
        case ir.Scan():
            return node.shape[node.axis]
    return 1
