"""Products that meet reductions, each as a user would write it in NumPy.

They come in the sizes of `workloads`. Those of attention are batch, heads, length and head size.
"""

from functools import partial

import numpy as np

from benchmarks import workloads
from benchmarks.cases import Operand
from benchmarks.workloads import Array, Workload, bf16, f16
from refuse import nn

CHAINED: dict[str, Workload] = {}
workload = partial(workloads.workload, table=CHAINED)

CAP, WINDOW, HEAD = 30.0, 1024, 128


def qkv(*shape: int) -> list[Operand]:
    return [bf16(*shape)] * 3


def _scores(q: Array, k: Array) -> Array:
    return q @ k.mT * q.shape[-1] ** -0.5


def _attend(s: Array, v: Array) -> Array:
    return (nn.softmax(s).astype(v.dtype) @ v).astype(v.dtype)


def _positions(s: Array) -> tuple[Array, Array]:
    return np.arange(s.shape[-2])[:, None], np.arange(s.shape[-1])


@workload(qkv, full=(4, 16, 4096, 128), other=(7, 20, 3000, 96), small=(1, 2, 300, 32))
def attention(q: Array, k: Array, v: Array) -> Array:
    return _attend(_scores(q, k), v)


@workload(qkv, full=(4, 16, 4096, 128), other=(7, 20, 3000, 80), small=(1, 2, 300, 32))
def attention_causal(q: Array, k: Array, v: Array) -> Array:
    i, j = _positions(s := _scores(q, k))
    return _attend(np.where(j <= i, s, -np.inf), v)


@workload(qkv, full=(2, 16, 4096, 128), other=(3, 24, 5000, 64), small=(1, 1, 1200, 32))
def attention_capped_window(q: Array, k: Array, v: Array) -> Array:
    i, j = _positions(s := CAP * np.tanh(_scores(q, k) / CAP))
    return _attend(np.where((j <= i) & (i - j < WINDOW), s, -np.inf), v)


@workload(
    lambda batch, heads, n, d: [bf16(batch, heads, 4, 1, d), *[bf16(batch, heads, 1, n, d)] * 2],
    full=(16, 8, 8192, 128),
    other=(3, 8, 40001, 128),
    small=(1, 2, 300, 32),
)
def attention_decode(q: Array, k: Array, v: Array) -> Array:
    return _attend(_scores(q, k), v)


@workload(
    lambda m, n, k: [bf16(m, k), bf16(n, k, scale=k**-0.5), Operand((m,), "int64", between=(0, n))],
    full=(16384, 32000, 2048),
    other=(20001, 50257, 768),
    small=(70, 300, 320),
)
def linear_cross_entropy(x: Array, w: Array, labels: Array) -> Array:
    logits = x @ w.T
    peak = logits.max(1, keepdims=True)
    total = np.exp(logits - peak).sum(1, keepdims=True)
    return (peak + np.log(total) - np.take_along_axis(logits, labels[:, None], 1))[:, 0]


@workload(
    lambda m, n, k: [f16(m, k), f16(n, k)],
    full=(1 << 20, 1024, 128),
    other=(700_001, 2000, 96),
    small=(70, 300, 32),
)
def nearest_centroid(x: Array, c: Array) -> Array:
    return ((c * c).sum(1) - 2 * x @ c.T).min(1)


@workload(
    lambda m, n, k: [bf16(m, k), bf16(2 * n, k, scale=k**-0.5)],
    full=(8192, 5504, 2048),
    other=(5001, 6912, 2560),
    small=(70, 88, 32),
)
def split_gated_mlp(x: Array, w: Array) -> Array:
    gate, up = np.split(x @ w.T, 2, -1)
    return (nn.silu(gate) * up).astype(x.dtype)


@workload(
    lambda m, n, k: [bf16(m, k), bf16(n, k, scale=k**-0.5), bf16(HEAD)],
    full=(16384, 4096, 1024),
    other=(10001, 3072, 2048),
    small=(70, 256, 320),
)
def qk_norm(x: Array, w: Array, gain: Array) -> Array:
    heads = (x @ w.T).reshape(len(x), -1, HEAD)
    return nn.rms_norm(heads, HEAD, gain, 1e-6).astype(x.dtype)


EIGHT = tuple(CHAINED)


# More variants of attention, for which the expert's kernel is flex_attention.


@workload(
    lambda *shape: [*qkv(*shape), Operand((shape[1], 1, 1), "float32", between=(0.004, 0.5))],
    full=(4, 16, 4096, 128),
    other=(8, 32, 2000, 64),
    small=(1, 2, 300, 32),
)
def attention_alibi(q: Array, k: Array, v: Array, slopes: Array) -> Array:
    i, j = _positions(s := _scores(q, k))
    return _attend(np.where(j <= i, s + slopes * (j - i).astype(np.float32), -np.inf), v)


@workload(qkv, full=(4, 16, 4096, 128), other=(8, 32, 2000, 64), small=(1, 1, 1200, 32))
def attention_prefix(q: Array, k: Array, v: Array) -> Array:
    i, j = _positions(s := _scores(q, k))
    return _attend(np.where((j <= i) | (j < WINDOW), s, -np.inf), v)


@workload(
    lambda *shape: [*qkv(*shape), bf16(shape[1], shape[2], shape[2])],
    full=(4, 16, 4096, 128),
    other=(8, 32, 2000, 64),
    small=(1, 2, 300, 32),
)
def attention_bias(q: Array, k: Array, v: Array, bias: Array) -> Array:
    return _attend(_scores(q, k) + bias, v)
