"""Points, boxes and rotations, whose last axis is short."""

import numpy as np

from benchmarks.everyday.table import program, uniform
from benchmarks.workloads import Array, f32

EARTH_RADIUS = 6371.0  # km


def _cross(a: Array, b: Array) -> Array:
    """`np.cross`, written out by components."""
    (ax, ay, az), (bx, by, bz) = a.T, b.T
    return np.stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], -1)


@program(lambda n: [f32(n, 3), uniform(0.5, 1.5, n)], (8192,), (9001,), (70,))
def n_body(position: Array, mass: Array) -> Array:
    d = position[None] - position[:, None]
    inverse_cube = ((d**2).sum(-1) + 0.01) ** -1.5
    return (d * (mass * inverse_cube)[..., None]).sum(1)


@program(
    lambda b, m, n: [f32(b, m, 3), f32(b, n, 3)], (21, 2501, 2333), (30, 2200, 1900), (2, 37, 50)
)
def chamfer_distance(a: Array, b: Array) -> Array:
    squared = ((a[:, :, None] - b[:, None]) ** 2).sum(-1)
    return squared.min(2).mean(1) + squared.min(1).mean(1)


# Each corner lies near its own axis, so that no triangle is a sliver.
@program(lambda n: [uniform(-0.2, 0.2, n, 3, 3)], (1 << 23,), (7_000_003,), (150,))
def triangle_normals(jitter: Array) -> Array:
    corners = jitter + np.eye(3, dtype=jitter.dtype)
    normal = _cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    return normal / np.linalg.norm(normal, axis=1, keepdims=True)


@program(lambda n: [f32(n, 4), f32(n, 3)], (1 << 23,), (7_000_003,), (150,))
def quaternion_rotate(q: Array, v: Array) -> Array:
    q = q / np.linalg.norm(q, axis=1, keepdims=True)
    w, axis = q[:, :1], q[:, 1:]
    t = 2 * _cross(axis, v)
    return v + w * t + _cross(axis, t)


@program(lambda n: [f32(n, 4, 4)] * 2, (1 << 21,), (1_700_003,), (70,))
def batched_4x4(a: Array, b: Array) -> Array:
    return a @ b


@program(
    lambda n: [uniform(-1, 1, n, 3), uniform(-0.2, 0.2, 4, 4)], (1 << 24,), (13_000_003,), (150,)
)
def project_points(points: Array, tilt: Array) -> Array:
    camera = tilt + np.eye(4, dtype=tilt.dtype)
    h = np.concatenate([points, np.ones_like(points[:, :1])], 1) @ camera.T
    return h[:, :3] / h[:, 3:]


# A box is its centre, then its width and height.
@program(
    lambda m, n: [uniform(0.2, 1, m, 4), uniform(0.2, 1, n, 4)],
    (8192, 8192),
    (20001, 3003),
    (37, 50),
)
def box_iou(a: Array, b: Array) -> Array:
    low = np.maximum((a[:, :2] - a[:, 2:] / 2)[:, None], b[:, :2] - b[:, 2:] / 2)
    high = np.minimum((a[:, :2] + a[:, 2:] / 2)[:, None], b[:, :2] + b[:, 2:] / 2)
    overlap = np.clip(high - low, 0, None).prod(-1)
    return overlap / (a[:, 2:].prod(1)[:, None] + b[:, 2:].prod(1) - overlap)


@program(
    lambda m, n: [uniform(-60, 60, m, 2), uniform(-60, 60, n, 2)],
    (8192, 8192),
    (20001, 3003),
    (37, 50),
)
def haversine(a: Array, b: Array) -> Array:
    lat1, lon1 = np.radians(a).T[:, :, None]
    lat2, lon2 = np.radians(b).T
    h = np.sin((lat2 - lat1) / 2) ** 2
    h = h + np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    return 2 * EARTH_RADIUS * np.arcsin(np.sqrt(h))


@program(lambda m, n, d: [f32(m, d), f32(n, d)], (4000, 3000, 64), (5001, 3333, 40), (37, 50, 12))
def manhattan_distance(a: Array, b: Array) -> Array:
    return np.abs(a[:, None] - b).sum(-1)


@program(lambda n, k: [f32(n, 3), f32(k)], (1_000_000, 10), (1_300_001, 6), (50, 5))
def fourier_features(points: Array, frequencies: Array) -> Array:
    angle = points[:, :, None] * frequencies
    return np.concatenate([np.sin(angle), np.cos(angle)], -1).reshape(len(points), -1)
