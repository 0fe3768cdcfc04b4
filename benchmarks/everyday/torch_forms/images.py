"""Filters, resampling and changes of colour space on batches of images."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.everyday.images import BINOMIAL


def max_pool(x: Tensor) -> Tensor:
    n, c, h, w = x.shape
    return x.reshape(n, c, h // 2, 2, w // 2, 2).amax((3, 5))


def blur_5x5(x: Tensor, k: Tensor) -> Tensor:
    h, w = x.shape[1] - 4, x.shape[2] - 4
    return sum(k[i, j] * x[:, i : i + h, j : j + w] for i in range(5) for j in range(5))


def blur_5x5_windows(x: Tensor, k: Tensor) -> Tensor:
    return (x.unfold(1, 5, 1).unfold(2, 5, 1) * k).sum((-2, -1))


def rgb_to_yuv(rgb: Tensor, matrix: Tensor) -> Tensor:
    return rgb @ matrix.T


def rgb_to_gray(rgb: Tensor) -> Tensor:
    return rgb.float() @ torch.tensor([0.299, 0.587, 0.114], device=rgb.device)


def normalise_to_chw(images: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    x = (images.to(mean.dtype) / 255 - mean) / std
    return x.permute(0, 3, 1, 2).contiguous()


def sobel(x: Tensor) -> Tensor:
    p = F.pad(x, (1, 1, 1, 1), mode="replicate")
    dx, dy = p[:, :, 2:] - p[:, :, :-2], p[:, 2:] - p[:, :-2]
    gx = dx[:, :-2] + 2 * dx[:, 1:-1] + dx[:, 2:]
    gy = dy[:, :, :-2] + 2 * dy[:, :, 1:-1] + dy[:, :, 2:]
    return torch.hypot(gx, gy)


def bilinear_upsample(x: Tensor) -> Tensor:
    return F.interpolate(x[:, None], scale_factor=2, mode="bilinear")[:, 0]


def avg_pool_3x3(x: Tensor) -> Tensor:
    h, w = x.shape[2:]
    p = F.pad(x, (1, 1, 1, 1))
    return sum(p[:, :, i : i + h, j : j + w] for i in range(3) for j in range(3)) / 9


def pixel_shuffle(x: Tensor) -> Tensor:
    return F.pixel_shuffle(x, 2)


def separable_blur(x: Tensor) -> Tensor:
    h, w = x.shape[1:]
    p = F.pad(x, (3, 3, 3, 3), mode="reflect")
    across: Tensor = sum(tap * p[:, :, i : i + w] for i, tap in enumerate(BINOMIAL))
    return sum(tap * across[:, i : i + h] for i, tap in enumerate(BINOMIAL))


def total_variation(x: Tensor) -> Tensor:
    return x.diff(dim=1).abs().sum() + x.diff(dim=2).abs().sum()
