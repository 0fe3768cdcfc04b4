"""Summaries of tables of samples, and the steps of classical models."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.everyday.statistics import WINDOW


def gaussian_kernel_sum(x: Tensor, y: Tensor, v: Tensor) -> Tensor:
    return torch.exp(-((x[:, None] - y) ** 2).sum(-1)) @ v


def covariance(x: Tensor) -> Tensor:
    c = x - x.mean(0)
    return c.T @ c


def exclusive_cumsum(x: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1].cumsum(1)], 1)


def running_total(x: Tensor) -> Tensor:
    return x.cumsum(1)


def middle_axis_sum(x: Tensor) -> Tensor:
    return x.sum(1)


def standardise(x: Tensor) -> Tensor:
    return (x - x.mean(0)) / x.std(0, correction=0)


def column_sums(x: Tensor) -> Tensor:
    return x.sum(0)


def einsum_of_three(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return torch.einsum("ij,jk,kl->il", a, b, c)  # it picks an order if opt_einsum is installed


def skew_and_kurtosis(x: Tensor) -> tuple[Tensor, Tensor]:
    d = x - x.mean(1, keepdim=True)
    variance = (d**2).mean(1)
    return (d**3).mean(1) / variance**1.5, (d**4).mean(1) / variance**2 - 3


def column_correlation(x: Tensor, y: Tensor) -> Tensor:
    dx, dy = x - x.mean(0), y - y.mean(0)
    return (dx * dy).sum(0) / torch.sqrt((dx**2).sum(0) * (dy**2).sum(0))


def weighted_moments(x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    w, total = weights[:, None], weights.sum()
    mean = (x * w).sum(0) / total
    return mean, ((x - mean) ** 2 * w).sum(0) / total


def mixture_log_likelihood(x: Tensor, means: Tensor, stds: Tensor, weights: Tensor) -> Tensor:
    z = (x[:, None] - means) / stds
    log_p = weights.log() - (0.5 * z**2 + stds.log() + 0.5 * math.log(2 * math.pi)).sum(-1)
    return log_p.logsumexp(1)


def kl_divergence(p: Tensor, q: Tensor) -> Tensor:
    p, q = p / p.sum(1, keepdim=True), q / q.sum(1, keepdim=True)
    return (p * torch.log(p / q)).sum(1)


def rolling_mean(x: Tensor) -> Tensor:
    total = F.pad(x, (1, 0)).cumsum(1)
    return (total[:, WINDOW:] - total[:, :-WINDOW]) / WINDOW


def kmeans_assign(x: Tensor, centres: Tensor) -> Tensor:
    return ((x[:, None] - centres) ** 2).sum(-1).argmin(1)


def normal_equations(x: Tensor) -> Tensor:
    return x.T @ x


def min_max_scale(x: Tensor) -> Tensor:
    low = x.amin(0)
    return (x - low) / (x.amax(0) - low)
