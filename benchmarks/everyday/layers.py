"""Layers and losses of neural networks."""

import numpy as np

from benchmarks.cases import Operand
from benchmarks.everyday.table import one_f32, program, uniform
from benchmarks.workloads import POSITIVE, Array, bf16, f32
from refuse import nn


def channels_last(n: int, c: int) -> list[Operand]:
    return [bf16(n, c), bf16(c, between=POSITIVE), bf16(c)]


@program(
    lambda m, n, k: [bf16(m, k), bf16(k, n, scale=k**-0.5), bf16(n, k, scale=n**-0.5)],
    (8192, 8192, 2048),
    (5001, 6912, 2560),
    (70, 88, 32),
    keep_bfloat16=True,
)
def mlp_without_casts(x: Array, a: Array, b: Array) -> Array:
    return np.maximum(x @ a, 0) @ b


@program(one_f32, (16384, 16384), (20001, 13003), (7, 150))
def exact_gelu(x: Array) -> Array:
    return nn.gelu(x)


@program(lambda *shape: [f32(*shape)] * 3, (32768, 8192), (40001, 6007), (7, 150))
def triplet_distances(anchor: Array, positive: Array, negative: Array) -> tuple[Array, Array]:
    near = np.linalg.norm(anchor - positive + 1e-6, axis=1)
    return near, np.linalg.norm(anchor - negative + 1e-6, axis=1)


@program(
    lambda m, n, k: [bf16(m, k), bf16(n, k, scale=k**-0.5), bf16(n)],
    (1024, 8192, 8192),
    (1501, 7000, 6144),
    (70, 88, 32),
)
def linear_mish_twice(x: Array, w: Array, b: Array) -> Array:
    def mish(y: Array) -> Array:
        return y * np.tanh(np.log1p(np.exp(y)))

    return mish(mish(x @ w.T + b)).astype(x.dtype)


# The logits are small, so that the peers pass although they round them to 16 bits.
@program(
    lambda m, n, k: [bf16(m, k), bf16(n, k, scale=0.4 * k**-0.5)],
    (4096, 50257, 768),
    (3001, 65001, 1024),
    (20, 301, 32),
)
def vocabulary_log_softmax(x: Array, w: Array) -> Array:
    return nn.log_softmax((x @ w.T).astype(np.float32))


@program(channels_last, (25088, 1024), (19601, 1280), (50, 72), "_1024")
@program(channels_last, (401408, 64), (313_601, 80), (300, 8), "_64")
def batch_norm_relu(x: Array, gain: Array, bias: Array) -> Array:
    wide = x.astype(np.float32)
    y = (wide - wide.mean(0)) / np.sqrt(wide.var(0) + 1e-5) * gain + bias
    return np.maximum(y, 0).astype(x.dtype)


@program(
    lambda n, d: [f32(n, d), f32(n, d), f32(d), f32(n, 1, scale=0.1), uniform(*POSITIVE, n, 1)],
    (1024, 768),
    (801, 1001),
    (37, 50),
)
def layer_norm_gradients(
    g: Array, x: Array, gain: Array, mean: Array, rstd: Array
) -> tuple[Array, Array, Array]:
    normal, scaled = (x - mean) * rstd, g * gain
    slope = (scaled * normal).mean(1, keepdims=True)
    dx = (scaled - scaled.mean(1, keepdims=True) - normal * slope) * rstd
    return dx, (g * normal).sum(0), g.sum(0)


@program(
    lambda m, n, k: [bf16(m, k), *[bf16(k, n, scale=k**-0.5)] * 2],
    (32768, 1024, 1023),
    (20001, 768, 2050),
    (70, 40, 33),
)
def unaligned_projections(x: Array, a: Array, b: Array) -> tuple[Array, Array]:
    return (x @ a).astype(x.dtype), (x @ b).astype(x.dtype)


@program(one_f32, (4_000_000, 10), (2_000_001, 21), (70, 10))
def class_probabilities(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)
