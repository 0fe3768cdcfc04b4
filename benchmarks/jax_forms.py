"""The workloads as a JAX user would write them. Norms take their statistics in f32, like Flax's."""

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.chained_workloads import CAP, HEAD, WINDOW


def _normalise(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    x = x.astype(jnp.float32)
    mean = x.mean(axes, keepdims=True)
    rstd = jax.lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)
    return (x - mean) * rstd, mean, rstd


def bias_gelu(x: Array, b: Array) -> Array:
    return jax.nn.gelu(x + b, approximate=True)


def swiglu(x: Array) -> Array:
    gate, value = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * value


def rope(x: Array, cos: Array, sin: Array) -> Array:
    left, right = jnp.split(x, 2, axis=-1)
    return x * cos + jnp.concatenate([-right, left], axis=-1) * sin


def instance_norm_bwd(g: Array, x: Array, dot: Array, rstd: Array) -> Array:
    def spread(per_channel: Array) -> Array:
        return per_channel[:, :, None, None, None]

    slope = dot / x[0, 0].size * rstd**2
    return (g - x * spread(slope) - spread(g[:, :, 0, 0, 0])) * spread(rstd)


def expand_siblings(a: Array, b: Array) -> tuple[Array, Array]:
    return a + b, jnp.broadcast_to(a, (9, a.size)).reshape(-1)


def transpose_add(x: Array, y: Array) -> Array:
    return y + x.T


def adam(p: Array, g: Array, m: Array, v: Array) -> tuple[Array, Array, Array]:
    rate, beta1, beta2, eps, step = 1e-2, 0.9, 0.999, 1e-8, 1000
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g
    update = (m / (1 - beta1**step)) / (jnp.sqrt(v / (1 - beta2**step)) + eps)
    return p - rate * update, m, v


def pad_odd(x: Array) -> Array:
    return jnp.pad(jax.nn.relu(x), ((1, 2), (3, 4)))


def row_sum(x: Array) -> Array:
    return x.sum(1)


def column_sum(x: Array) -> Array:
    return x.sum(0)


def sum_of_squares(x: Array) -> Array:
    return (x * x).sum()


def argmax(x: Array) -> Array:
    return x.argmax(1)


def layer_norm(x: Array, w: Array, b: Array) -> Array:
    normed, _, _ = _normalise(x, (-1,))
    return (normed * w + b).astype(x.dtype)


def add_rms_norm(x: Array, s: Array, w: Array) -> tuple[Array, Array]:
    h = x + s
    return head_rms_norm(h, w), h


def head_rms_norm(x: Array, w: Array) -> Array:
    wide = x.astype(jnp.float32)
    rstd = jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)
    return (wide * rstd * w).astype(x.dtype)


def masked_softmax(x: Array, mask: Array) -> Array:
    return wide_softmax(jnp.where(mask, x / 8, -jnp.inf))


def wide_softmax(x: Array) -> Array:
    return jax.nn.softmax(x.astype(jnp.float32), axis=-1).astype(x.dtype)


def cross_entropy(logits: Array, targets: Array) -> Array:
    logits = logits.astype(jnp.float32)
    picked = jnp.take_along_axis(logits, targets[:, None], axis=1)[:, 0]
    return jax.nn.logsumexp(logits, axis=1) - picked


def group_norm(x: Array, w: Array, b: Array) -> tuple[Array, Array, Array]:
    normed, mean, rstd = _normalise(x.reshape(len(x), 32, -1), (2,))
    y = normed.reshape(x.shape) * w[:, None, None] + b[:, None, None]
    return y, mean[..., 0], rstd[..., 0]


def group_norm_nhwc_silu(x: Array, w: Array, b: Array) -> Array:
    normed, _, _ = _normalise(x.reshape(*x.shape[:3], 32, -1), (1, 2, 4))
    return jax.nn.silu(normed.reshape(x.shape) * w + b).astype(x.dtype)


def batch_norm_relu(x: Array, w: Array, b: Array) -> Array:
    normed, _, _ = _normalise(x, (0, 2, 3))
    return jax.nn.relu(normed * w[:, None, None] + b[:, None, None])


def layer_norm_bwd(
    g: Array, x: Array, mean: Array, rstd: Array, w: Array
) -> tuple[Array, Array, Array]:
    normed = (x - mean) * rstd
    gw = g.astype(jnp.float32) * w
    slope = (gw * normed).mean(1, keepdims=True)
    dx = (gw - gw.mean(1, keepdims=True) - normed * slope) * rstd
    dweight = (g * normed).sum(0)
    return dx.astype(x.dtype), dweight.astype(w.dtype), g.sum(0)


def matmul(a: Array, b: Array) -> Array:
    return a @ b


def linear_gelu(x: Array, w: Array, b: Array) -> Array:
    return jax.nn.gelu(x @ w.T + b, approximate=False)


def addmm_residual_relu(a: Array, b: Array, c: Array, s: Array) -> Array:
    return jax.nn.relu(0.5 * (a @ b) + 2 * c + s)


def gated_mlp(x: Array, a: Array, b: Array) -> Array:
    return jax.nn.silu(x @ a.T) * (x @ b.T)


def cat_addmm(*operands: Array) -> Array:
    layers = zip(operands[0::3], operands[1::3], operands[2::3], strict=True)
    return jnp.concatenate([x @ w + b for x, w, b in layers], axis=1)


def bmm_scale(q: Array, k: Array) -> Array:
    return q @ k.swapaxes(1, 2) / 8


def int8_weights(a: Array, w: Array, scale: Array) -> Array:
    return (a @ w.astype(a.dtype)) * scale


def deep_k(a: Array, b: Array) -> Array:
    return jax.nn.relu(a @ b)


# Products that meet reductions


def _scores(q: Array, k: Array) -> Array:
    return q @ k.mT * q.shape[-1] ** -0.5


def _positions(s: Array) -> tuple[Array, Array]:
    return jnp.arange(s.shape[-2])[:, None], jnp.arange(s.shape[-1])


def attention(q: Array, k: Array, v: Array) -> Array:
    return jax.nn.softmax(_scores(q, k)) @ v


def attention_causal(q: Array, k: Array, v: Array) -> Array:
    i, j = _positions(s := _scores(q, k))
    return jax.nn.softmax(jnp.where(j <= i, s, -jnp.inf)) @ v


def attention_capped_window(q: Array, k: Array, v: Array) -> Array:
    i, j = _positions(s := CAP * jnp.tanh(_scores(q, k) / CAP))
    return jax.nn.softmax(jnp.where((j <= i) & (i - j < WINDOW), s, -jnp.inf)) @ v


def attention_decode(q: Array, k: Array, v: Array) -> Array:
    return attention(q, k, v)


def attention_alibi(q: Array, k: Array, v: Array, slopes: Array) -> Array:
    i, j = _positions(s := _scores(q, k))
    return jax.nn.softmax(jnp.where(j <= i, s + slopes * (j - i), -jnp.inf)).astype(v.dtype) @ v


def attention_prefix(q: Array, k: Array, v: Array) -> Array:
    i, j = _positions(s := _scores(q, k))
    return jax.nn.softmax(jnp.where((j <= i) | (j < WINDOW), s, -jnp.inf)) @ v


def attention_bias(q: Array, k: Array, v: Array, bias: Array) -> Array:
    return jax.nn.softmax(_scores(q, k) + bias) @ v


def linear_cross_entropy(x: Array, w: Array, labels: Array) -> Array:
    logits = x @ w.T
    return jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]


def nearest_centroid(x: Array, c: Array) -> Array:
    return ((c * c).sum(1) - 2 * x @ c.T).min(1)


def split_gated_mlp(x: Array, w: Array) -> Array:
    gate, up = jnp.split(x @ w.T, 2, -1)
    return jax.nn.silu(gate) * up


def qk_norm(x: Array, w: Array, gain: Array) -> Array:
    heads = (x @ w.T).reshape(len(x), -1, HEAD).astype(jnp.float32)
    scale = jax.lax.rsqrt((heads * heads).mean(-1, keepdims=True) + 1e-6)
    return (heads * scale * gain).astype(x.dtype)
