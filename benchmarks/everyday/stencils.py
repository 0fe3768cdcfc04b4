"""Stencils and partial differential equations on regular grids."""

import numpy as np

from benchmarks.cases import Operand
from benchmarks.everyday.table import one_f32, program, u8, uniform
from benchmarks.workloads import Array, f32

# The nine directions of a D2Q9 lattice, and their weights.
DIRECTIONS = ((0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1))
WEIGHTS = (4 / 9, *[1 / 9] * 4, *[1 / 36] * 4)


def two_f32(*shape: int) -> list[Operand]:
    return [f32(*shape)] * 2


@program(one_f32, (384, 384, 384), (301, 450, 419), (6, 7, 9))
def heat_3d_four_steps(u: Array) -> Array:
    for _ in range(4):
        around = sum(np.roll(u, step, axis) for axis in range(3) for step in (1, -1))
        u = u + 0.1 * (around - 6 * u)
    return u


@program(one_f32, (8192, 8192), (7001, 9003), (19, 37))
def laplacian(u: Array) -> Array:
    p = np.pad(u, 1)
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u


@program(two_f32, (6144, 6144), (5001, 7003), (19, 37))
def wave_step(u: Array, previous: Array) -> Array:
    centre = u[1:-1, 1:-1]
    curvature = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * centre
    new = np.zeros_like(u)
    new[1:-1, 1:-1] = 2 * centre - previous[1:-1, 1:-1] + 0.25 * curvature
    return new


@program(lambda *shape: [u8(*shape, below=2)], (8192, 8192), (7001, 9003), (19, 37))
def game_of_life(board: Array) -> Array:
    steps = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]
    neighbours = sum(np.roll(board, step, (0, 1)) for step in steps)
    return ((neighbours == 3) | ((board == 1) & (neighbours == 2))).astype(np.uint8)


@program(lambda *shape: [uniform(0.05, 0.15, 9, *shape)], (2048, 2048), (1501, 2803), (11, 13))
def lattice_boltzmann(f: Array) -> Array:
    cx, cy = np.array(DIRECTIONS, f.dtype).T[:, :, None, None]
    weights = np.array(WEIGHTS, f.dtype)[:, None, None]
    density = f.sum(0)
    ux, uy = (f * cx).sum(0) / density, (f * cy).sum(0) / density
    cu = 3 * (cx * ux + cy * uy)
    equilibrium = density * weights * (1 + cu + 0.5 * cu**2 - 1.5 * (ux**2 + uy**2))
    f = f - 1.2 * (f - equilibrium)
    return np.stack([np.roll(f[i], step, (0, 1)) for i, step in enumerate(DIRECTIONS)])


def _gradient(f: Array, spacing: float, axis: int) -> Array:
    """`np.gradient` along one axis, written out in slices."""

    def part(start: int | None, stop: int | None) -> Array:
        return f[(slice(None),) * axis + (slice(start, stop),)]

    first, last = part(1, 2) - part(0, 1), part(-1, None) - part(-2, -1)
    return np.concatenate([first, (part(2, None) - part(0, -2)) / 2, last], axis) / spacing


@program(two_f32, (6144, 6144), (5001, 7003), (19, 37))
def vorticity(u: Array, v: Array) -> Array:
    return _gradient(v, 0.1, axis=1) - _gradient(u, 0.1, axis=0)


@program(lambda *shape: [uniform(0, 1, *shape)] * 2, (4096, 4096), (3001, 5003), (19, 37))
def gray_scott(u: Array, v: Array) -> tuple[Array, Array]:
    def diffusion(z: Array) -> Array:
        return np.roll(z, 1, 0) + np.roll(z, -1, 0) + np.roll(z, 1, 1) + np.roll(z, -1, 1) - 4 * z

    reaction = u * v * v
    du = 0.16 * diffusion(u) - reaction + 0.035 * (1 - u)
    dv = 0.08 * diffusion(v) + reaction - 0.1 * v
    return u + du, v + dv
