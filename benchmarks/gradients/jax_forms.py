"""The gradients in JAX."""

from collections.abc import Callable

import jax
from jax import Array

from benchmarks.jax_forms import attention_capped_window, attention_causal, head_rms_norm


def _both_ways(function: Callable[..., Array], *operands: Array) -> tuple[Array, ...]:
    result, pull = jax.vjp(function, *operands[:-1])
    return result, *pull(operands[-1])


def attention_causal_grad(q: Array, k: Array, v: Array, g: Array) -> tuple[Array, ...]:
    return _both_ways(attention_causal, q, k, v, g)


def attention_capped_window_grad(q: Array, k: Array, v: Array, g: Array) -> tuple[Array, ...]:
    return _both_ways(attention_capped_window, q, k, v, g)


def norm_gate_grad(x: Array, w: Array, g: Array) -> tuple[Array, ...]:
    return _both_ways(lambda x, w: jax.nn.silu(head_rms_norm(x, w)), x, w, g)[1:]


def embedding_grad(table: Array, ids: Array, g: Array) -> tuple[Array, ...]:
    return _both_ways(lambda table: table[ids], table, g)[1:]
