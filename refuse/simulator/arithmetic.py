"""What each op computes, on arrays with a row per thread and a column per lane."""

from collections.abc import Callable, Sequence

import numpy as np

from refuse.dtypes import F64, DType, unsigned
from refuse.kernel.ops import EXACT
from refuse.ops import compute
from refuse.simulator.memory import Array


def apply(op: str, args: Sequence[Array], dtype: DType) -> Array:
    if op in _KERNEL_OPS:
        return _KERNEL_OPS[op](*args).astype(dtype, copy=False)
    return compute(EXACT.get(op, op), args, dtype)


def _fma(x: Array, y: Array, z: Array) -> Array:
    wide = np.longdouble if x.dtype == F64 else np.float64
    return x.astype(wide) * y + z


def _unsigned(x: Array) -> Array:
    return x.view(unsigned(x.dtype))


def _high_product(x: Array, y: Array) -> Array:
    wide = np.uint64 if x.itemsize < 8 else object
    product = _unsigned(x).astype(wide) * _unsigned(y).astype(wide)
    return (product >> 8 * x.itemsize).astype(unsigned(x.dtype))


def window(low: Array, high: Array, start: Array) -> Array:
    threads = max(len(low), len(high), len(start))
    both = np.concatenate([np.broadcast_to(x, (threads, x.shape[1])) for x in (low, high)], axis=1)
    return np.take_along_axis(both, start + np.arange(low.shape[1]), axis=1)


_KERNEL_OPS: dict[str, Callable[..., Array]] = {
    "fma": _fma,
    "high_product": _high_product,
    "quotient": lambda x, n: _unsigned(x) // _unsigned(n),
}
