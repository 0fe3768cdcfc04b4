"""Points, boxes and rotations, whose last axis is short."""

import torch
from torch import Tensor

from benchmarks.everyday.geometry import EARTH_RADIUS


def n_body(position: Tensor, mass: Tensor) -> Tensor:
    d = position[None] - position[:, None]
    inverse_cube = ((d**2).sum(-1) + 0.01) ** -1.5
    return (d * (mass * inverse_cube)[..., None]).sum(1)


def chamfer_distance(a: Tensor, b: Tensor) -> Tensor:
    squared = ((a[:, :, None] - b[:, None]) ** 2).sum(-1)
    return squared.amin(2).mean(1) + squared.amin(1).mean(1)


def triangle_normals(jitter: Tensor) -> Tensor:
    corners = jitter + torch.eye(3, dtype=jitter.dtype, device=jitter.device)
    normal = torch.linalg.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    return normal / normal.norm(dim=1, keepdim=True)


def quaternion_rotate(q: Tensor, v: Tensor) -> Tensor:
    q = q / q.norm(dim=1, keepdim=True)
    w, axis = q[:, :1], q[:, 1:]
    t = 2 * torch.linalg.cross(axis, v)
    return v + w * t + torch.linalg.cross(axis, t)


def batched_4x4(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def project_points(points: Tensor, tilt: Tensor) -> Tensor:
    camera = tilt + torch.eye(4, dtype=tilt.dtype, device=tilt.device)
    h = torch.cat([points, torch.ones_like(points[:, :1])], 1) @ camera.T
    return h[:, :3] / h[:, 3:]


def box_iou(a: Tensor, b: Tensor) -> Tensor:
    low = torch.maximum((a[:, :2] - a[:, 2:] / 2)[:, None], b[:, :2] - b[:, 2:] / 2)
    high = torch.minimum((a[:, :2] + a[:, 2:] / 2)[:, None], b[:, :2] + b[:, 2:] / 2)
    overlap = (high - low).clamp(min=0).prod(-1)
    return overlap / (a[:, 2:].prod(1)[:, None] + b[:, 2:].prod(1) - overlap)


def haversine(a: Tensor, b: Tensor) -> Tensor:
    lat1, lon1 = torch.deg2rad(a).T[:, :, None]
    lat2, lon2 = torch.deg2rad(b).T
    h = torch.sin((lat2 - lat1) / 2) ** 2
    h = h + torch.cos(lat1) * torch.cos(lat2) * torch.sin((lon2 - lon1) / 2) ** 2
    return 2 * EARTH_RADIUS * torch.asin(torch.sqrt(h))


def manhattan_distance(a: Tensor, b: Tensor) -> Tensor:
    return (a[:, None] - b).abs().sum(-1)


def fourier_features(points: Tensor, frequencies: Tensor) -> Tensor:
    angle = points[:, :, None] * frequencies
    return torch.cat([angle.sin(), angle.cos()], -1).flatten(1)
