"""Thirty workloads, each as a user would write it in NumPy.

Each comes in three sizes: "full" is the one that we publish, "other" has as many bytes in
different and partly odd shapes, and "small" suits the simulator. The sizes of a GEMM are M, N, K.

    case = WORKLOADS["layer_norm"].case("small")
    refuse.jit(case.function)(*case.arrays())

NumPy multiplies bfloat16 matrices into float32, hence the `astype` that ends most GEMMs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from benchmarks.cases import Case, Operand
from refuse import nn

Array = NDArray[Any]
Sizes = tuple[int, ...]
Function = TypeVar("Function", bound=Callable[..., Any])

SIZES = ("full", "other", "small")


@dataclass(frozen=True)
class Workload:
    function: Callable[..., Any]
    inputs: Callable[..., list[Operand]]
    sizes: dict[str, Sizes]
    launches: int  # that its plan has on an H100

    def case(self, size: str) -> Case:
        return Case(self.function.__name__, self.function, tuple(self.inputs(*self.sizes[size])))


WORKLOADS: dict[str, Workload] = {}


def workload(
    inputs: Callable[..., list[Operand]],
    *,
    full: Sizes,
    other: Sizes,
    small: Sizes,
    launches: int = 1,
    table: dict[str, Workload] = WORKLOADS,
) -> Callable[[Function], Function]:
    """Add the decorated function to a table of workloads."""

    def register(function: Function) -> Function:
        sizes = {"full": full, "other": other, "small": small}
        table[function.__name__] = Workload(function, inputs, sizes, launches)
        return function

    return register


def bf16(*shape: int, **options: Any) -> Operand:
    return Operand(shape, "bfloat16", **options)


def f16(*shape: int, **options: Any) -> Operand:
    return Operand(shape, "float16", **options)


def f32(*shape: int, **options: Any) -> Operand:
    return Operand(shape, "float32", **options)


POSITIVE = (0.5, 1.5)


# Pointwise work and views


@workload(
    lambda m, n: [bf16(m, n), bf16(n)],
    full=(16384, 8192),
    other=(20011, 6600),
    small=(9, 200),
)
def bias_gelu(x: Array, b: Array) -> Array:
    return nn.gelu(x + b, approximate="tanh")


@workload(
    lambda m, n: [bf16(m, 2 * n)],
    full=(16384, 5504),
    other=(13001, 6820),
    small=(9, 104),
)
def swiglu(x: Array) -> Array:
    gate, value = np.split(x, 2, axis=-1)
    return nn.silu(gate) * value


@workload(
    lambda batch, tokens, heads, width: [
        bf16(batch, tokens, heads, width),
        bf16(tokens, 1, width, between=(-1, 1)),
        bf16(tokens, 1, width, between=(-1, 1)),
    ],
    full=(8, 4096, 32, 128),
    other=(11, 3001, 40, 96),
    small=(2, 7, 3, 32),
)
def rope(x: Array, cos: Array, sin: Array) -> Array:
    half = x.shape[-1] // 2
    rotated = np.concatenate([-x[..., half:], x[..., :half]], axis=-1)
    return x * cos + rotated * sin


@workload(
    lambda n, c, side: [
        f32(n, c, side, side, side, strides=(1, 0, 0, 0, 0)),
        f32(n, c, side, side, side),
        f32(n, c, scale=side**3),
        f32(n, c, between=POSITIVE),
    ],
    full=(8, 4, 128),
    other=(7, 6, 117),
    small=(2, 3, 6),
)
def instance_norm_bwd(g: Array, x: Array, dot: Array, rstd: Array) -> Array:
    def spread(per_channel: Array) -> Array:
        return per_channel[:, :, None, None, None]

    slope = dot / x[0, 0].size * rstd**2
    return (g - x * spread(slope) - spread(g[:, :, 0, 0, 0])) * spread(rstd)


@workload(
    lambda n: [f32(1, n), f32(7, 1, n)],
    full=(2**22,),
    other=(4_500_007,),
    small=(301,),
)
def expand_siblings(a: Array, b: Array) -> tuple[Array, Array]:
    return a + b, np.broadcast_to(a, (9, a.size)).reshape(-1)


@workload(
    lambda m, n: [f32(n, m), f32(m, n)],
    full=(8192, 8192),
    other=(7001, 9500),
    small=(70, 45),
)
def transpose_add(x: Array, y: Array) -> Array:
    return y + x.T


@workload(
    lambda n: [f32(n), f32(n), f32(n), f32(n, between=POSITIVE)],
    full=(2**25,),
    other=(35_000_011,),
    small=(1003,),
)
def adam(p: Array, g: Array, m: Array, v: Array) -> tuple[Array, Array, Array]:
    rate, beta1, beta2, eps, step = 1e-2, 0.9, 0.999, 1e-8, 1000
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g
    update = (m / (1 - beta1**step)) / (np.sqrt(v / (1 - beta2**step)) + eps)
    return p - rate * update, m, v


@workload(
    lambda m, n: [bf16(m, n)],
    full=(16383, 8191),
    other=(22001, 6002),
    small=(15, 127),
)
def pad_odd(x: Array) -> Array:
    return np.pad(nn.relu(x), ((1, 2), (3, 4)))


# Reductions


@workload(
    lambda m, n: [f32(m, n)],
    full=(16384, 8192),
    other=(25000, 5301),
    small=(9, 700),
)
def row_sum(x: Array) -> Array:
    return x.sum(1)


@workload(
    lambda m, n: [bf16(m, n)],
    full=(65536, 4096),
    other=(90001, 3000),
    small=(300, 40),
    launches=2,
)
def column_sum(x: Array) -> Array:
    return x.sum(0)


@workload(
    lambda n: [f32(n)],
    full=(2**27,),
    other=(130_000_003,),
    small=(20011,),
    launches=2,
)
def sum_of_squares(x: Array) -> Array:
    return (x * x).sum()


@workload(
    lambda m, n: [bf16(m, n)],
    full=(4096, 50257),
    other=(6500, 32003),
    small=(5, 1257),
)
def argmax(x: Array) -> Array:
    return x.argmax(1)


# Norms


@workload(
    lambda m, n: [bf16(m, n), bf16(n), bf16(n)],
    full=(32768, 4096),
    other=(26001, 5120),
    small=(9, 384),
)
def layer_norm(x: Array, w: Array, b: Array) -> Array:
    return nn.layer_norm(x, w.shape, w, b)


@workload(
    lambda m, n: [bf16(m, n), bf16(m, n), bf16(n)],
    full=(16384, 8192),
    other=(19001, 7168),
    small=(5, 640),
)
def add_rms_norm(x: Array, s: Array, w: Array) -> tuple[Array, Array]:
    h = x + s
    return nn.rms_norm(h, w.shape, w, 1e-6), h


@workload(
    lambda m, n: [bf16(m, n), bf16(n)],
    full=(2**20, 128),
    other=(1_600_003, 80),
    small=(37, 128),
)
def head_rms_norm(x: Array, w: Array) -> Array:
    return nn.rms_norm(x, w.shape, w, 1e-6)


@workload(
    lambda batch, n: [bf16(batch, n, n), Operand((n, n), "bool", between=(0, 8))],
    full=(128, 1024),
    other=(220, 777),
    small=(3, 40),
)
def masked_softmax(x: Array, mask: Array) -> Array:
    return nn.softmax(np.where(mask, x / 8, -np.inf), -1).astype(x.dtype)


@workload(
    lambda m, n: [bf16(m, n)],
    full=(2048, 131072),
    other=(2700, 100003),
    small=(2, 9001),
)
def wide_softmax(x: Array) -> Array:
    return nn.softmax(x, -1)


@workload(
    lambda m, n: [bf16(m, n), Operand((m,), "int64", between=(0, n))],
    full=(4096, 128256),
    other=(10000, 50257),
    small=(5, 2004),
)
def cross_entropy(logits: Array, targets: Array) -> Array:
    return nn.cross_entropy(logits.astype(np.float32), targets, reduction="none")


@workload(
    lambda n, c, side: [f32(n, c, side, side), f32(c), f32(c)],
    full=(8, 512, 128),
    other=(19, 384, 97),
    small=(2, 64, 6),
)
def group_norm(x: Array, w: Array, b: Array) -> tuple[Array, Array, Array]:
    return nn.group_norm(x, 32, w, b, 1e-5, return_stats=True)


@workload(
    lambda n, side, c: [bf16(n, side, side, c), bf16(c), bf16(c)],
    full=(32, 64, 512),
    other=(41, 51, 640),
    small=(2, 5, 128),
)
def group_norm_nhwc_silu(x: Array, w: Array, b: Array) -> Array:
    y = nn.group_norm(np.moveaxis(x, -1, 1), 32, w, b)
    return np.moveaxis(nn.silu(y), 1, -1)


@workload(
    lambda n, c, side: [f32(n, c, side, side), f32(c), f32(c)],
    full=(64, 256, 56),
    other=(80, 320, 45),
    small=(4, 5, 6),
)
def batch_norm_relu(x: Array, w: Array, b: Array) -> Array:
    return nn.relu(nn.batch_norm(x, None, None, w, b, training=True))


@workload(
    lambda m, n: [bf16(m, n), bf16(m, n), f32(m, 1), f32(m, 1, between=POSITIVE), bf16(n)],
    full=(32768, 4096),
    other=(44001, 3072),
    small=(37, 192),
    launches=2,
)
def layer_norm_bwd(
    g: Array, x: Array, mean: Array, rstd: Array, w: Array
) -> tuple[Array, Array, Array]:
    normed = (x - mean) * rstd
    gw = g * w
    slope = (gw * normed).mean(1, keepdims=True)
    dx = (gw - gw.mean(1, keepdims=True) - normed * slope) * rstd
    dweight = (g * normed).sum(0)
    return dx.astype(x.dtype), dweight.astype(w.dtype), g.sum(0)


MEMORY_BOUND = tuple(WORKLOADS)


# GEMMs. Weights are scaled so that products come out near 1.


@workload(
    lambda m, n, k: [bf16(m, k), bf16(k, n, scale=k**-0.5)],
    full=(4096, 4096, 4096),
    other=(5001, 3584, 3840),
    small=(70, 72, 80),
)
def matmul(a: Array, b: Array) -> Array:
    return (a @ b).astype(a.dtype)


@workload(
    lambda m, n, k: [bf16(m, k), bf16(n, k, scale=k**-0.5), bf16(n)],
    full=(16384, 3072, 768),
    other=(10001, 4096, 1024),
    small=(70, 96, 48),
)
def linear_gelu(x: Array, w: Array, b: Array) -> Array:
    return nn.gelu(x @ w.T + b).astype(x.dtype)


@workload(
    lambda m, n, k: [f16(m, k), f16(k, n, scale=k**-0.5), f16(1, n), f16(m, n)],
    full=(8192, 4096, 1024),
    other=(9001, 3000, 1280),
    small=(70, 72, 40),
)
def addmm_residual_relu(a: Array, b: Array, c: Array, s: Array) -> Array:
    return nn.relu(0.5 * (a @ b) + 2 * c + s)


@workload(
    lambda m, n, k: [bf16(m, k), bf16(n, k, scale=k**-0.5), bf16(n, k, scale=k**-0.5)],
    full=(8192, 5504, 2048),
    other=(5001, 6912, 2560),
    small=(70, 88, 32),
)
def gated_mlp(x: Array, a: Array, b: Array) -> Array:
    return (nn.silu(x @ a.T) * (x @ b.T)).astype(x.dtype)


@workload(
    lambda m, n, k: [bf16(m, k), bf16(k, n, scale=k**-0.5), bf16(n)] * 3,
    full=(8192, 1024, 1024),
    other=(7001, 896, 1280),
    small=(70, 40, 32),
    launches=3,
)
def cat_addmm(*operands: Array) -> Array:
    layers = zip(operands[0::3], operands[1::3], operands[2::3], strict=True)
    parts = [(x @ w + b).astype(x.dtype) for x, w, b in layers]
    return np.concatenate(parts, axis=1)


@workload(
    lambda batch, m, n, k: [bf16(batch, m, k), bf16(batch, n, k)],
    full=(128, 1024, 1024, 128),
    other=(150, 777, 1160, 96),
    small=(3, 40, 48, 32),
)
def bmm_scale(q: Array, k: Array) -> Array:
    return (q @ k.swapaxes(1, 2) / 8).astype(q.dtype)


@workload(
    lambda m, n, k: [
        f16(m, k, scale=k**-0.5),
        Operand((k, n), "int8", between=(-127, 128)),
        f16(n, between=(0.01, 0.02)),
    ],
    full=(16, 14336, 8192),
    other=(7, 22016, 5120),
    small=(5, 96, 160),
    launches=2,
)
def int8_weights(a: Array, w: Array, scale: Array) -> Array:
    return (a @ w.astype(a.dtype)) * scale


@workload(
    lambda m, n, k: [bf16(m, k), bf16(k, n, scale=k**-0.5)],
    full=(256, 256, 262144),
    other=(191, 320, 250_008),
    small=(24, 16, 2056),
    launches=2,
)
def deep_k(a: Array, b: Array) -> Array:
    return nn.relu(a @ b).astype(a.dtype)


GROUPS = {
    # The everyday ones, which need nothing beyond a row held in one block.
    "ten": (
        *("bias_gelu", "swiglu", "rope", "instance_norm_bwd", "adam"),
        *("row_sum", "layer_norm", "add_rms_norm", "head_rms_norm", "masked_softmax"),
    ),
    "memory": MEMORY_BOUND,
    "gemm": tuple(name for name in WORKLOADS if name not in MEMORY_BOUND),
}
