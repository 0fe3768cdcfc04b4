"""`x[mask]` for a traced mask. Its length is unknown, so it keeps all of `x`, and the mask.

That is enough for ufuncs, for sums and means of all of it, and to assign it through the same mask.
"""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from refuse import ir
from refuse.dtypes import DType
from refuse.frontends.numpy.recording import active
from refuse.frontends.numpy.tracer import Tracer, fresh, unsupported
from refuse.graph import build
from refuse.ir import Node
from refuse.passes.simplify import simplify

_REDUCTIONS = {
    name: getattr(np, name) for name in ("sum", "prod", "mean", "var", "std", "any", "all")
}


def unknown_shape() -> Exception:
    return unsupported(
        "reading through a traced mask, which makes the shape depend on the values,",
        "use np.where(mask, x, 0), or a reduction's where=mask",
    )


class Masked(NDArrayOperatorsMixin):
    """`mask` covers the axes of `values` that come before the last `trailing` ones."""

    goes_before_tracers = True

    def __init__(self, values: Tracer, mask: Node, trailing: int) -> None:
        self.values, self.mask, self.trailing = values, mask, trailing
        self.error = unknown_shape()
        values.recording.masks.append(mask)

    @classmethod
    def of(cls, x: Node, mask: Node, first: int) -> Masked:
        """The other elements become 1, so that no gradient meets an infinity in them."""
        trailing = x.ndim - first - mask.ndim
        own = build.reshape(mask, mask.shape + (1,) * trailing)
        return cls(fresh(build.where(own, x, 1), None), mask, trailing)

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def spread(self) -> Node:
        return build.reshape(self.mask, self.mask.shape + (1,) * self.trailing)

    def is_by(self, mask: Node, trailing: int) -> bool:
        outputs = ir.Output(mask), ir.Output(self.mask)
        is_same = mask is self.mask or len(simplify(ir.Graph((), outputs)).results) <= 1
        return is_same and trailing == self.trailing

    def astype(self, *args: Any, **kwargs: Any) -> Masked:
        return Masked(self.values.astype(*args, **kwargs), self.mask, self.trailing)

    def _whole(self, operand: Any) -> Any:
        if isinstance(operand, Masked) and operand.is_by(self.mask, self.trailing):
            return operand.values
        if isinstance(operand, Masked) or np.ndim(operand) > self.trailing:
            raise self.error
        if isinstance(operand, Tracer) and operand.node not in active().weak:  # as in `of`
            return fresh(build.where(self.spread, operand.node, 1), None)
        return operand

    def _elementwise(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Masked:
        out = kwargs.pop("out", ())
        if not all(isinstance(x, Masked) for x in out):
            raise self.error
        if out:
            kwargs["out"] = tuple(map(self._whole, out))
        return Masked(function(*map(self._whole, args), **kwargs), self.mask, self.trailing)

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__" or ufunc.signature or ufunc.nout > 1 or "where" in kwargs:
            raise self.error
        return self._elementwise(ufunc, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.clip, np.where) and len(args) == 3 and not kwargs:
            return self._elementwise(function, args, {})
        is_of_the_whole = len(args) <= 1 and kwargs.keys() <= {"dtype", "ddof"}
        if function not in _REDUCTIONS.values() or not is_of_the_whole:
            raise self.error
        return function(self.values, where=fresh(self.spread), **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in _REDUCTIONS:
            raise self.error
        return lambda *args, **kwargs: _REDUCTIONS[name](self, *args, **kwargs)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.error

    __array__ = __bool__ = __getitem__ = __setitem__ = __iter__ = __len__ = _refuse
