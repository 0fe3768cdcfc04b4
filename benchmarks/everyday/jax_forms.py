"""The programs for XLA: the NumPy source itself, with its names bound to JAX's functions."""

from collections.abc import Callable
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.everyday import FIELDS
from benchmarks.everyday.signals import FRAME, HOP


def _windows(x: Array, shape: Any, axes: Any, step: int = 1) -> Array:
    """`sliding_window_view` as a gather, since JAX has no views."""
    for size, axis in zip(np.atleast_1d(shape), np.atleast_1d(axes) % x.ndim, strict=True):
        starts = step * jnp.arange((x.shape[axis] - size) // step + 1)
        x = jnp.take(x, starts[:, None] + jnp.arange(size), int(axis), mode="clip")
        x = jnp.moveaxis(x, axis + 1, -1)
    return x


NAMES = {
    "np": jnp,
    "nn": SimpleNamespace(
        erf=jax.scipy.special.erf,
        gelu=partial(jax.nn.gelu, approximate=False),
        log_softmax=jax.nn.log_softmax,
    ),
    "sliding_window_view": _windows,
}


def __getattr__(name: str) -> Callable[..., Any]:
    for field in FIELDS:
        if callable(getattr(field, name, None)):
            return _in_full_precision(_rebound(vars(field))[name])
    raise AttributeError(name)


def _rebound(module: dict[str, Any]) -> dict[str, Any]:
    """A copy of a module's names, in which its functions see JAX in place of NumPy."""
    names = module | NAMES
    for name, value in module.items():
        if isinstance(value, FunctionType) and value.__globals__ is module:
            names[name] = FunctionType(value.__code__, names, name, value.__defaults__)
    return names


def _in_full_precision(function: Callable[..., Any]) -> Callable[..., Any]:
    """XLA rounds the operands of a float32 product to TF32, unless it is told not to."""

    def precise(*args: Array) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*args)

    def call(*args: Array) -> Any:
        is_narrow = any(arg.dtype == jnp.bfloat16 for arg in args)
        return (function if is_narrow else precise)(*args)

    return call


# These need a form of their own. None has a product.


def wave_step(u: Array, previous: Array) -> Array:
    centre = u[1:-1, 1:-1]
    curvature = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * centre
    inner = 2 * centre - previous[1:-1, 1:-1] + 0.25 * curvature
    return jnp.zeros_like(u).at[1:-1, 1:-1].set(inner)


def frame_energy(x: Array) -> Array:
    frames = _windows(x, FRAME, -1, HOP) * jnp.hanning(FRAME)
    return 10 * jnp.log10((frames**2).mean(-1) + 1e-10)


def max_drawdown(returns: Array) -> Array:
    wealth = jnp.cumprod(1 + returns, axis=1)
    return (1 - wealth / jax.lax.cummax(wealth, axis=1)).max(1)  # `accumulate` is a serial loop
