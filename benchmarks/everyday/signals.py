"""Signal processing on batches of recordings."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.cases import Jumps
from benchmarks.everyday.table import one_f32, program, uniform
from benchmarks.workloads import Array, f32

FRAME, HOP = 400, 160  # 25 ms and 10 ms at 16 kHz
MU = 255


@program(
    lambda b, n, taps: [f32(b, n), f32(taps)], (64, 262144, 32), (101, 160_001, 41), (3, 150, 9)
)
def fir_filter(x: Array, taps: Array) -> Array:
    return sliding_window_view(x, len(taps), -1) @ taps[::-1]


@program(one_f32, (256, 160_000), (301, 132_301), (2, 1000))
def frame_energy(x: Array) -> Array:
    frames = sliding_window_view(x, FRAME, -1)[:, ::HOP] * np.hanning(FRAME).astype(x.dtype)
    return 10 * np.log10((frames**2).mean(-1) + 1e-10)


@program(
    lambda *shape: [uniform(-1, 1, *shape)],
    (256, 262144),
    (401, 160_001),
    (3, 150),
    jumps=Jumps(1e-4, 1),
)
def mu_law_encode(x: Array) -> Array:
    y = np.sign(x) * np.log1p(MU * np.abs(x)) / math.log1p(MU)
    return ((y + 1) / 2 * MU + 0.5).astype(np.uint8)


@program(one_f32, (1 << 19, 64), (600_001, 50), (37, 16))
def dft_power(x: Array) -> Array:
    n = x.shape[1]
    angle = 2 * np.pi / n * (np.outer(np.arange(n), np.arange(n // 2 + 1)) % n)
    real, imaginary = x @ np.cos(angle).astype(x.dtype), x @ np.sin(angle).astype(x.dtype)
    return real**2 + imaginary**2


@program(one_f32, (65536, 1024), (100_003, 601), (7, 150))
def zero_crossing_rate(x: Array) -> Array:
    return np.abs(np.diff(np.sign(x), axis=1)).mean(1) / 2
