"""What each op computes, on arrays with a row per thread and a column per lane."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from refuse.dtypes import BOOL, F64, DType, is_float
from refuse.ops import APPROXIMATE
from refuse.simulator.memory import Array

_EXACT = {approximate: exact for exact, approximate in APPROXIMATE.items()}
_EXACT |= {"flushing_exp": "exp", "divide_by_large": "divide"}


def apply(op: str, args: Sequence[Array], dtype: DType) -> Array:
    op = _EXACT.get(op, op)
    if op == "bitcast":
        return args[0].view(np.uint8 if dtype == BOOL else dtype).astype(dtype)
    return (_OWN.get(op) or getattr(np, op))(*args).astype(dtype, copy=False)


def _fma(x: Array, y: Array, z: Array) -> Array:
    wide = np.longdouble if x.dtype == F64 else np.float64
    return x.astype(wide) * y + z


def _power(x: Array, y: Array) -> Array:
    if is_float(x.dtype):
        return np.power(x.astype(F64), y)
    below_one = np.where(np.abs(x) == 1, np.power(x, y & 1), 0)  # NumPy raises for these exponents
    return np.where(y < 0, below_one, np.power(x, np.maximum(y, 0)))


def _unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _high_product(x: Array, y: Array) -> Array:
    wide = np.uint64 if x.itemsize < 8 else object
    return _unsigned(x).astype(wide) * _unsigned(y).astype(wide) >> 8 * x.itemsize


def window(low: Array, high: Array, start: Array) -> Array:
    threads = max(len(low), len(high), len(start))
    both = np.concatenate([np.broadcast_to(x, (threads, x.shape[1])) for x in (low, high)], axis=1)
    return np.take_along_axis(both, start + np.arange(low.shape[1]), axis=1)


def _from_math(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return np.vectorize(function, otypes=[np.float64])


_OWN: dict[str, Callable[..., Array]] = {
    "cast": lambda x: x,
    "fma": _fma,
    "high_product": _high_product,
    "power": _power,
    "quotient": lambda x, n: _unsigned(x) // _unsigned(n),
    "rsqrt": lambda x: 1 / np.sqrt(x.astype(F64)),
    "erf": _from_math(math.erf),
    "erfc": _from_math(math.erfc),
}
