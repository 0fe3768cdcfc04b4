"""Turning floats into small integers, and products with weights that are stored so."""

import torch
from torch import Tensor

from benchmarks.everyday.quantisation import GROUP


def _unpack(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1).to(torch.int8) - 8


def _dequantise(q: Tensor, scale: Tensor) -> Tensor:
    groups = q.reshape(len(q), -1, GROUP).to(scale.dtype)
    return (groups * scale[..., None]).reshape(q.shape)


def int4_matvec(x: Tensor, packed: Tensor, scale: Tensor) -> Tensor:
    return _dequantise(_unpack(packed), scale) @ x


def int4_linear(x: Tensor, packed: Tensor, scale: Tensor) -> Tensor:
    return x @ _dequantise(_unpack(packed), scale).T


def int8_linear(x: Tensor, q: Tensor, scale: Tensor) -> Tensor:
    return x @ _dequantise(q, scale).T


def block_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.to(torch.promote_types(x.dtype, torch.float32)).reshape(len(x), -1, GROUP)
    scale = blocks.abs().amax(-1, keepdim=True) / 127
    return (blocks / scale).round().to(torch.int8).reshape(x.shape), scale[..., 0]


def quantize_per_channel(w: Tensor) -> tuple[Tensor, Tensor]:
    scale = w.abs().amax(0) / 127
    return (w / scale).round().clamp(-127, 127).to(torch.int8), scale


def quantize_per_tensor(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().max() / 127
    return (x / scale).round().clamp(-127, 127).to(torch.int8), scale


def fake_quantize(x: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    zero = offset.round()
    return (((x / scale).round() + zero).clamp(0, 255) - zero) * scale


def pack_nibbles(w: Tensor) -> tuple[Tensor, Tensor]:
    groups = w.reshape(len(w), -1, GROUP)
    scale = groups.abs().amax(-1, keepdim=True) / 7
    q = ((groups / scale).round() + 8).to(torch.uint8).reshape(w.shape)
    return q[:, ::2] | (q[:, 1::2] << 4), scale[..., 0]
