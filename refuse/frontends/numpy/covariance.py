"""Covariance and correlation matrices."""

import math
from typing import Any

import numpy as np

from refuse.dtypes import F64, DType, is_float
from refuse.errors import ArgumentError, DTypeError, ShapeError
from refuse.frontends.numpy import operands
from refuse.frontends.numpy.operands import as_node, holds_tracer
from refuse.frontends.numpy.scalars import specialize
from refuse.frontends.numpy.tracer import fresh, implements, is_really
from refuse.graph import build, views
from refuse.ir import Node


class _WeightsError(ShapeError, RuntimeError):
    """The weights do not fit the observations."""


class _ZeroWeightsError(ArgumentError, ZeroDivisionError):
    """No observation has any weight."""


@implements(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    if ddof is None:
        ddof = 0 if bias else 1
    lost = specialize(ddof)
    if lost != int(lost):
        raise ArgumentError(f"ddof must be a whole number, not {lost}")
    table = _variables(m, y, rowvar, operands.optional_dtype(dtype))
    if table.shape[0] == 0:
        return build.full((0, 0), 0, F64)
    x: Any = fresh(table)
    count = table.shape[1]
    if fweights is None and aweights is None:
        x = weighted = x - x.mean(1, keepdims=True)
        freedom = max(count - int(lost), 0)
    else:
        trust = _weights(aweights, "aweights", count)
        weights = _weights(fweights, "fweights", count) * trust
        total = weights.sum()
        if is_really(total, np.generic) and total == 0:
            raise _ZeroWeightsError("the weights add up to zero")
        x -= (x * weights).sum(1, keepdims=True) / total
        weighted = x * weights
        freedom = np.maximum(total - int(lost) * (weights * trust).sum() / total, 0)
    return np.squeeze(np.dot(x, weighted.T) / freedom)


def _variables(m: Any, y: Any, rowvar: bool, dtype: DType | None) -> Node:
    """A matrix with a row for each variable."""
    given = [as_node(m)] if y is None else [as_node(m), as_node(y)]
    if any(x.ndim > 2 for x in given):
        raise ShapeError(f"cov takes at most two axes, not shapes {[x.shape for x in given]}")
    if dtype is not None and not is_float(dtype):
        raise DTypeError(f"cov computes in floats, not in {dtype}")
    tables = []
    for k, x in enumerate(given):
        table = build.with_rank(x, 2)
        # NumPy leaves a single row of `y` as it is, but not one of `m`.
        if not rowvar and x.ndim == 2 and (k == 0 or x.shape[0] != 1):
            table = views.permute(table, (1, 0))
        tables.append(operands.coerced(table, F64) if dtype is None else build.cast(table, dtype))
    return tables[0] if tables[0].shape[0] == 0 else views.concat(tables, 0)


def _weights(given: Any, name: str, count: int) -> Any:
    """As float64. Traced ones cannot be checked, so those that NumPy would refuse become NaN."""
    if given is None:
        return 1.0
    is_traced = holds_tracer(given)
    weights: Any
    if is_traced:
        weights = fresh(operands.coerced(as_node(given), F64))
    else:
        weights = operands.to_host(given).astype(F64)
    if weights.shape != (count,):
        raise _WeightsError(f"{name} of shape {weights.shape} do not fit {count} observations")
    is_negative = weights < 0
    is_fraction = (weights != np.rint(weights)) & (name == "fweights")
    if is_traced:
        return np.where(is_negative | is_fraction, math.nan, weights)
    if is_fraction.any():
        raise DTypeError("fweights must be whole numbers")
    if is_negative.any():
        raise ArgumentError(f"{name} cannot be negative")
    return weights


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    c = cov(x, y, rowvar, dtype=dtype)
    if c.ndim == 0 or c.size == 0:
        return c / c
    deviations = np.sqrt(c.diagonal())
    return np.clip(c / deviations[:, None] / deviations, -1, 1).astype(c.dtype)
