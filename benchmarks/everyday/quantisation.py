"""Turning floats into small integers, and products with weights that are stored so."""

import numpy as np

from benchmarks.cases import Jumps, Operand
from benchmarks.everyday.table import one_f32, program, u8, uniform
from benchmarks.workloads import Array, bf16, f32

GROUP = 128  # elements of a row that share a scale

OFF_BY_ONE = Jumps(1e-4, 1)
# A bfloat16 is often exactly half of its block's largest, and that is a tie: 63.5.
OFF_BY_ONE_AT_TIES = Jumps(5e-3, 1)


def scales(n: int, k: int) -> Operand:
    return bf16(n, k // GROUP, between=(0.002, 0.004))


def int4_operands(m: int, n: int, k: int) -> list[Operand]:
    return [bf16(m, k), u8(n, k // 2), scales(n, k)]


def int8_operands(m: int, n: int, k: int) -> list[Operand]:
    return [bf16(m, k), Operand((n, k), "int8", between=(-127, 128)), scales(n, k)]


def _unpack(packed: Array) -> Array:
    return np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1).astype(np.int8) - 8


def _dequantise(q: Array, scale: Array) -> Array:
    groups = q.reshape(len(q), -1, GROUP).astype(scale.dtype)
    return (groups * scale[..., None]).reshape(q.shape)


@program(
    lambda n, k: [bf16(k), u8(n, k // 2), scales(n, k)], (14336, 8192), (11001, 10880), (37, 256)
)
def int4_matvec(x: Array, packed: Array, scale: Array) -> Array:
    return (_dequantise(_unpack(packed), scale) @ x).astype(x.dtype)


@program(int4_operands, (64, 14336, 8192), (50, 11001, 10880), (64, 24, 256), "_64")
@program(int4_operands, (16, 14336, 8192), (13, 11001, 10880), (16, 24, 256), "_16")
@program(int4_operands, (1, 14336, 8192), (1, 11001, 10880), (1, 24, 256), "_1")
def int4_linear(x: Array, packed: Array, scale: Array) -> Array:
    return (x @ _dequantise(_unpack(packed), scale).T).astype(x.dtype)


@program(int8_operands, (64, 14336, 8192), (50, 11001, 10880), (64, 24, 256), "_64")
@program(int8_operands, (16, 14336, 8192), (13, 11001, 10880), (16, 24, 256), "_16")
@program(int8_operands, (1, 14336, 8192), (1, 11001, 10880), (1, 24, 256), "_1")
def int8_linear(x: Array, q: Array, scale: Array) -> Array:
    return (x @ _dequantise(q, scale).T).astype(x.dtype)


@program(
    lambda *shape: [bf16(*shape)], (16384, 8192), (25001, 5248), (19, 384), jumps=OFF_BY_ONE_AT_TIES
)
def block_quantize(x: Array) -> tuple[Array, Array]:
    blocks = x.astype(np.float32).reshape(len(x), -1, GROUP)
    scale = np.abs(blocks).max(-1, keepdims=True) / 127
    return np.round(blocks / scale).astype(np.int8).reshape(x.shape), scale[..., 0]


@program(one_f32, (8192, 8192), (11001, 6007), (37, 50), jumps=OFF_BY_ONE)
def quantize_per_channel(w: Array) -> tuple[Array, Array]:
    scale = np.abs(w).max(0) / 127
    return np.clip(np.round(w / scale), -127, 127).astype(np.int8), scale


@program(one_f32, (8192, 8192), (11001, 6007), (37, 50), jumps=OFF_BY_ONE)
def quantize_per_tensor(x: Array) -> tuple[Array, Array]:
    scale = np.abs(x).max() / 127
    return np.clip(np.round(x / scale), -127, 127).astype(np.int8), scale


@program(
    lambda n, c, h, w: [f32(n, c, h, w), uniform(0.02, 0.03, c, 1, 1), uniform(100, 150, c, 1, 1)],
    (64, 256, 56, 56),
    (141, 288, 35, 35),
    (2, 3, 7, 9),
    jumps=Jumps(1e-4, 0.0301),
)
def fake_quantize(x: Array, scale: Array, offset: Array) -> Array:
    zero = np.round(offset)
    return (np.clip(np.round(x / scale) + zero, 0, 255) - zero) * scale


# Either half of a byte may be off by one.
@program(one_f32, (8192, 8192), (11001, 6016), (19, 256), jumps=Jumps(1e-4, 17))
def pack_nibbles(w: Array) -> tuple[Array, Array]:
    groups = w.reshape(len(w), -1, GROUP)
    scale = np.abs(groups).max(-1, keepdims=True) / 7
    q = (np.round(groups / scale) + 8).astype(np.uint8).reshape(w.shape)
    return q[:, ::2] | (q[:, 1::2] << 4), scale[..., 0]
