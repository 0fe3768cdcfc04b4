"""Stencils and partial differential equations on regular grids."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.everyday.stencils import DIRECTIONS, WEIGHTS


def heat_3d_four_steps(u: Tensor) -> Tensor:
    for _ in range(4):
        around = sum(u.roll(step, axis) for axis in range(3) for step in (1, -1))
        u = u + 0.1 * (around - 6 * u)
    return u


def laplacian(u: Tensor) -> Tensor:
    p = F.pad(u, (1, 1, 1, 1))
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u


def wave_step(u: Tensor, previous: Tensor) -> Tensor:
    centre = u[1:-1, 1:-1]
    curvature = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * centre
    new = torch.zeros_like(u)
    new[1:-1, 1:-1] = 2 * centre - previous[1:-1, 1:-1] + 0.25 * curvature
    return new


def game_of_life(board: Tensor) -> Tensor:
    steps = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]
    neighbours = sum(board.roll(step, (0, 1)) for step in steps)
    return ((neighbours == 3) | ((board == 1) & (neighbours == 2))).to(torch.uint8)


def lattice_boltzmann(f: Tensor) -> Tensor:
    cx, cy = torch.tensor(DIRECTIONS, dtype=f.dtype, device=f.device).T[:, :, None, None]
    weights = torch.tensor(WEIGHTS, dtype=f.dtype, device=f.device)[:, None, None]
    density = f.sum(0)
    ux, uy = (f * cx).sum(0) / density, (f * cy).sum(0) / density
    cu = 3 * (cx * ux + cy * uy)
    equilibrium = density * weights * (1 + cu + 0.5 * cu**2 - 1.5 * (ux**2 + uy**2))
    f = f - 1.2 * (f - equilibrium)
    return torch.stack([f[i].roll(step, (0, 1)) for i, step in enumerate(DIRECTIONS)])


def vorticity(u: Tensor, v: Tensor) -> Tensor:
    return torch.gradient(v, spacing=0.1, dim=1)[0] - torch.gradient(u, spacing=0.1, dim=0)[0]


def gray_scott(u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    def diffusion(z: Tensor) -> Tensor:
        return z.roll(1, 0) + z.roll(-1, 0) + z.roll(1, 1) + z.roll(-1, 1) - 4 * z

    reaction = u * v * v
    du = 0.16 * diffusion(u) - reaction + 0.035 * (1 - u)
    dv = 0.08 * diffusion(v) + reaction - 0.1 * v
    return u + du, v + dv
