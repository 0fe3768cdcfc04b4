"""Signal processing on batches of recordings."""

import math

import torch
from torch import Tensor

from benchmarks.everyday.signals import FRAME, HOP, MU


def fir_filter(x: Tensor, taps: Tensor) -> Tensor:
    return x.unfold(-1, len(taps), 1) @ taps.flip(0)


def frame_energy(x: Tensor) -> Tensor:
    window = torch.hann_window(FRAME, periodic=False, dtype=x.dtype, device=x.device)
    frames = x.unfold(-1, FRAME, HOP) * window
    return 10 * torch.log10((frames**2).mean(-1) + 1e-10)


def mu_law_encode(x: Tensor) -> Tensor:
    y = x.sign() * torch.log1p(MU * x.abs()) / math.log1p(MU)
    return ((y + 1) / 2 * MU + 0.5).to(torch.uint8)


def dft_power(x: Tensor) -> Tensor:
    n = x.shape[1]
    k = torch.arange(n, dtype=x.dtype, device=x.device)
    angle = 2 * math.pi / n * (torch.outer(k, k[: n // 2 + 1]) % n)
    return (x @ angle.cos()) ** 2 + (x @ angle.sin()) ** 2


def zero_crossing_rate(x: Tensor) -> Tensor:
    return x.sign().diff(dim=1).abs().mean(1) / 2
