"""Filters, resampling and changes of colour space on batches of images."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.cases import Operand
from benchmarks.everyday.table import one_f32, program, u8, uniform
from benchmarks.workloads import Array, bf16, f32

BINOMIAL = (1 / 64, 6 / 64, 15 / 64, 20 / 64, 15 / 64, 6 / 64, 1 / 64)


def images_and_kernel(*shape: int) -> list[Operand]:
    return [f32(*shape), uniform(0, 0.08, 5, 5)]


@program(lambda *shape: [bf16(*shape)], (64, 128, 128, 128), (50, 96, 150, 186), (2, 3, 6, 10))
def max_pool(x: Array) -> Array:
    n, c, h, w = x.shape
    return x.reshape(n, c, h // 2, 2, w // 2, 2).max((3, 5))


@program(images_and_kernel, (48, 1024, 1024), (25, 1081, 1919), (2, 11, 21))
def blur_5x5(x: Array, k: Array) -> Any:
    h, w = x.shape[1] - 4, x.shape[2] - 4
    return sum(k[i, j] * x[:, i : i + h, j : j + w] for i in range(5) for j in range(5))


@program(images_and_kernel, (16, 1024, 1024), (8, 1081, 1919), (2, 11, 21))
def blur_5x5_windows(x: Array, k: Array) -> Array:
    return (sliding_window_view(x, (5, 5), (1, 2)) * k).sum((-2, -1))


@program(
    lambda *shape: [uniform(0, 1, *shape, 3), f32(3, 3, scale=0.4)],
    (8, 1080, 1920),
    (31, 721, 763),
    (2, 9, 13),
)
def rgb_to_yuv(rgb: Array, matrix: Array) -> Array:
    return rgb @ matrix.T


@program(lambda *shape: [u8(*shape, 3)], (16, 1080, 1920), (61, 721, 763), (2, 9, 13))
def rgb_to_gray(rgb: Array) -> Array:
    return rgb.astype(np.float32) @ np.array([0.299, 0.587, 0.114], np.float32)


@program(
    lambda *shape: [u8(*shape, 3), uniform(0.4, 0.5, 3), uniform(0.2, 0.3, 3)],
    (512, 224, 224),
    (281, 299, 299),
    (2, 9, 13),
)
def normalise_to_chw(images: Array, mean: Array, std: Array) -> Array:
    x = (images.astype(np.float32) / 255 - mean) / std
    return x.transpose(0, 3, 1, 2).copy()


@program(one_f32, (48, 1024, 1024), (25, 1081, 1919), (2, 11, 21))
def sobel(x: Array) -> Array:
    p = np.pad(x, ((0, 0), (1, 1), (1, 1)), mode="edge")
    dx, dy = p[:, :, 2:] - p[:, :, :-2], p[:, 2:] - p[:, :-2]
    gx = dx[:, :-2] + 2 * dx[:, 1:-1] + dx[:, 2:]
    gy = dy[:, :, :-2] + 2 * dy[:, :, 1:-1] + dy[:, :, 2:]
    return np.hypot(gx, gy)


@program(one_f32, (48, 512, 512), (25, 541, 959), (2, 7, 11))
def bilinear_upsample(x: Array) -> Array:
    def neighbours(n: int) -> tuple[Array, Array, Array]:
        position = np.clip((np.arange(2 * n) + 0.5) / 2 - 0.5, 0, n - 1)
        low = position.astype(np.int32)
        return low, np.minimum(low + 1, n - 1), (position - low).astype(x.dtype)

    (y0, y1, wy), (x0, x1, wx) = neighbours(x.shape[1]), neighbours(x.shape[2])
    rows = x[:, y0] * (1 - wy[:, None]) + x[:, y1] * wy[:, None]
    return rows[:, :, x0] * (1 - wx) + rows[:, :, x1] * wx


@program(one_f32, (64, 256, 56, 56), (141, 288, 35, 35), (2, 3, 7, 9))
def avg_pool_3x3(x: Array) -> Any:
    h, w = x.shape[2:]
    p = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)))
    return sum(p[:, :, i : i + h, j : j + w] for i in range(3) for j in range(3)) / 9


@program(lambda *shape: [bf16(*shape)], (16, 256, 128, 128), (11, 180, 135, 241), (2, 8, 5, 7))
def pixel_shuffle(x: Array) -> Array:
    n, c, h, w = x.shape
    x = x.reshape(n, c // 4, 2, 2, h, w).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(n, c // 4, 2 * h, 2 * w)


@program(one_f32, (32, 1024, 1024), (17, 1081, 1919), (2, 11, 21))
def separable_blur(x: Array) -> Any:
    h, w = x.shape[1:]
    p = np.pad(x, ((0, 0), (3, 3), (3, 3)), mode="reflect")
    across: Any = sum(tap * p[:, :, i : i + w] for i, tap in enumerate(BINOMIAL))
    return sum(tap * across[:, i : i + h] for i, tap in enumerate(BINOMIAL))


@program(one_f32, (48, 1000, 1000), (25, 1081, 1919), (2, 11, 21))
def total_variation(x: Array) -> Array:
    return np.abs(np.diff(x, axis=1)).sum() + np.abs(np.diff(x, axis=2)).sum()
