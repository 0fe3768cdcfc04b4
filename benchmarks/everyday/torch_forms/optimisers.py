"""Steps of optimisers."""

import torch
from torch import Tensor

from benchmarks.everyday.optimisers import DECAY, RATE


def lamb(p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * g**2
    update = m / (v.sqrt() + 1e-6) + DECAY * p
    trust = p.norm() / update.norm()
    return p - RATE * trust * update, m, v


def adafactor(p: Tensor, g: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    squared = g**2 + 1e-30
    rows = 0.9 * rows + 0.1 * squared.mean(1)
    columns = 0.9 * columns + 0.1 * squared.mean(0)
    update = g / torch.outer(rows / rows.mean(), columns).sqrt()
    update = update / (update**2).mean().sqrt().clamp(min=1)
    return p - RATE * update, rows, columns


def lion(p: Tensor, g: Tensor, m: Tensor) -> tuple[Tensor, Tensor]:
    return p - RATE * (torch.sign(0.9 * m + 0.1 * g) + DECAY * p), 0.99 * m + 0.01 * g


def clip_by_global_norm(*gradients: Tensor) -> tuple[Tensor, ...]:
    norm = torch.sqrt(sum((g**2).sum() for g in gradients))
    scale = (1 / (norm + 1e-6)).clamp(max=1)
    return tuple(g * scale for g in gradients)
