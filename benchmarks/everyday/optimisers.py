"""Steps of optimisers. Each returns its new state, and takes a rate that shows in the result."""

import numpy as np

from benchmarks.cases import Jumps, Operand
from benchmarks.everyday.table import program, uniform
from benchmarks.workloads import Array, f32

RATE, DECAY = 0.01, 0.1


def weights(*shape: int) -> Operand:
    return f32(*shape, scale=0.05)


@program(
    lambda *shape: [weights(*shape), f32(*shape), f32(*shape), uniform(0.5, 1.5, *shape)],
    (4096, 8192),
    (5001, 6007),
    (19, 37),
)
def lamb(p: Array, g: Array, m: Array, v: Array) -> tuple[Array, Array, Array]:
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * g**2
    update = m / (np.sqrt(v) + 1e-6) + DECAY * p
    trust = np.linalg.norm(p) / np.linalg.norm(update)
    return p - RATE * trust * update, m, v


@program(
    lambda m, n: [weights(m, n), f32(m, n), uniform(0.5, 1.5, m), uniform(0.5, 1.5, n)],
    (4096, 8192),
    (5001, 6007),
    (19, 37),
)
def adafactor(p: Array, g: Array, rows: Array, columns: Array) -> tuple[Array, Array, Array]:
    squared = g**2 + 1e-30
    rows = 0.9 * rows + 0.1 * squared.mean(1)
    columns = 0.9 * columns + 0.1 * squared.mean(0)
    update = g / np.sqrt(np.outer(rows / rows.mean(), columns))
    update = update / np.maximum(1, np.sqrt((update**2).mean()))
    return p - RATE * update, rows, columns


@program(
    lambda *shape: [weights(*shape), f32(*shape), f32(*shape)],
    (4096, 8192),
    (5001, 6007),
    (19, 37),
    jumps=Jumps(1e-6, 2.01 * RATE),
)
def lion(p: Array, g: Array, m: Array) -> tuple[Array, Array]:
    return p - RATE * (np.sign(0.9 * m + 0.1 * g) + DECAY * p), 0.99 * m + 0.01 * g


@program(
    lambda d, h: [f32(d, 3 * d), f32(d, d), f32(d, h), f32(h, d), f32(h), f32(d)],
    (2048, 8192),
    (2001, 7003),
    (9, 37),
)
def clip_by_global_norm(*gradients: Array) -> tuple[Array, ...]:
    norm = np.sqrt(sum((g**2).sum() for g in gradients))
    scale = np.minimum(1, 1 / (norm + 1e-6))
    return tuple(g * scale for g in gradients)
