"""Layers and losses of neural networks."""

import torch
import torch.nn.functional as F
from torch import Tensor


def mlp_without_casts(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.relu(x @ a) @ b


def exact_gelu(x: Tensor) -> Tensor:
    return F.gelu(x)


def triplet_distances(anchor: Tensor, positive: Tensor, negative: Tensor) -> tuple[Tensor, Tensor]:
    return F.pairwise_distance(anchor, positive), F.pairwise_distance(anchor, negative)


def linear_mish_twice(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.mish(F.mish(F.linear(x, w, b)))


def vocabulary_log_softmax(x: Tensor, w: Tensor) -> Tensor:
    return (x @ w.T).to(torch.promote_types(x.dtype, torch.float32)).log_softmax(-1)


def batch_norm_relu(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    return F.batch_norm(x, None, None, gain, bias, training=True).relu()


def layer_norm_gradients(
    g: Tensor, x: Tensor, gain: Tensor, mean: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    normal, scaled = (x - mean) * rstd, g * gain
    slope = (scaled * normal).mean(1, keepdim=True)
    dx = (scaled - scaled.mean(1, keepdim=True) - normal * slope) * rstd
    return dx, (g * normal).sum(0), g.sum(0)


def unaligned_projections(x: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return x @ a, x @ b


def class_probabilities(logits: Tensor) -> Tensor:
    return logits.softmax(1)
