"""Summaries of tables of samples, and the steps of classical models."""

import math

import numpy as np

from benchmarks.cases import Jumps
from benchmarks.everyday.table import one_f32, program, uniform
from benchmarks.workloads import Array, f32

WINDOW = 20


@program(lambda m, n: [f32(m, 3), f32(n, 3), f32(n)], (16384, 16384), (20001, 13003), (37, 150))
def gaussian_kernel_sum(x: Array, y: Array, v: Array) -> Array:
    return np.exp(-((x[:, None] - y) ** 2).sum(-1)) @ v


@program(one_f32, (1 << 20, 128), (1_300_001, 100), (300, 12))
def covariance(x: Array) -> Array:
    c = x - x.mean(0)
    return c.T @ c


@program(one_f32, (16384, 16384), (20001, 13003), (7, 150))
def exclusive_cumsum(x: Array) -> Array:
    return np.concatenate([np.zeros_like(x[:, :1]), np.cumsum(x[:, :-1], 1)], 1)


@program(lambda *shape: [uniform(0, 1, *shape)], (1, 1 << 26), (3, 20_000_003), (2, 3001), "_1")
@program(lambda *shape: [uniform(0, 1, *shape)], (64, 1 << 20), (200, 300_001), (5, 1500), "_64")
def running_total(x: Array) -> Array:
    return np.cumsum(x, 1)


@program(one_f32, (32, 4096, 4095), (50, 3001, 3333), (3, 40, 31))
def middle_axis_sum(x: Array) -> Array:
    return x.sum(1)


@program(one_f32, (262144, 250), (250_001, 263), (150, 25))
def standardise(x: Array) -> Array:
    return (x - x.mean(0)) / x.std(0)


@program(one_f32, (2048, 768), (1501, 1001), (150, 25))
def column_sums(x: Array) -> Array:
    return x.sum(0)


@program(
    lambda m, n, r: [f32(m, r), f32(r, n), f32(n, r)],
    (32768, 4096, 64),
    (30001, 5003, 48),
    (37, 50, 6),
)
def einsum_of_three(a: Array, b: Array, c: Array) -> Array:
    return np.einsum("ij,jk,kl->il", a, b, c, optimize=True)


@program(lambda *shape: [uniform(0, 1, *shape)], (16384, 4096), (22001, 3001), (7, 150))
def skew_and_kurtosis(x: Array) -> tuple[Array, Array]:
    d = x - x.mean(1, keepdims=True)
    variance = (d**2).mean(1)
    return (d**3).mean(1) / variance**1.5, (d**4).mean(1) / variance**2 - 3


@program(lambda *shape: [f32(*shape)] * 2, (65536, 512), (100_003, 333), (150, 25))
def column_correlation(x: Array, y: Array) -> Array:
    dx, dy = x - x.mean(0), y - y.mean(0)
    return (dx * dy).sum(0) / np.sqrt((dx**2).sum(0) * (dy**2).sum(0))


@program(lambda n, d: [f32(n, d), uniform(0, 1, n)], (1 << 20, 64), (1_300_001, 51), (150, 13))
def weighted_moments(x: Array, weights: Array) -> tuple[Array, Array]:
    mean = np.average(x, axis=0, weights=weights)
    return mean, np.average((x - mean) ** 2, axis=0, weights=weights)


@program(
    lambda n, k, d: [f32(n, d), f32(k, d), uniform(0.5, 1.5, k, d), uniform(0.01, 0.1, k)],
    (1 << 20, 16, 8),
    (1_300_001, 21, 5),
    (70, 5, 3),
)
def mixture_log_likelihood(x: Array, means: Array, stds: Array, weights: Array) -> Array:
    z = (x[:, None] - means) / stds
    log_p = np.log(weights) - (0.5 * z**2 + np.log(stds) + 0.5 * math.log(2 * math.pi)).sum(-1)
    peak = log_p.max(1, keepdims=True)
    return peak[:, 0] + np.log(np.exp(log_p - peak).sum(1))


@program(lambda *shape: [uniform(0.01, 1, *shape)] * 2, (32768, 1000), (100_003, 333), (7, 150))
def kl_divergence(p: Array, q: Array) -> Array:
    p, q = p / p.sum(1, keepdims=True), q / q.sum(1, keepdims=True)
    return (p * np.log(p / q)).sum(1)


@program(one_f32, (16384, 2048), (22001, 1501), (7, 150))
def rolling_mean(x: Array) -> Array:
    total = np.cumsum(np.pad(x, ((0, 0), (1, 0))), 1)
    return (total[:, WINDOW:] - total[:, :-WINDOW]) / WINDOW


@program(
    lambda n, k, d: [f32(n, d), f32(k, d)],
    (1 << 21, 64, 3),
    (1_500_001, 50, 5),
    (150, 7, 3),
    jumps=Jumps(1e-5, math.inf),
)
def kmeans_assign(x: Array, centres: Array) -> Array:
    return ((x[:, None] - centres) ** 2).sum(-1).argmin(1)


@program(one_f32, (4_000_000, 12), (3_000_001, 15), (300, 12))
def normal_equations(x: Array) -> Array:
    return x.T @ x


@program(one_f32, (1_000_000, 30), (700_001, 43), (150, 13))
def min_max_scale(x: Array) -> Array:
    low = x.min(0)
    return (x - low) / (x.max(0) - low)
