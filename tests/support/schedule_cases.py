"""A function and arrays for every path through the schedulers, with the decisions that mark it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from refuse import nn
from refuse.dtypes import BF16, F16, F32, F64, I8, I32, I64, is_float
from refuse.kernel import Target
from refuse.kernel.target import TINY

TINY_WITHOUT_CLUSTERS = replace(TINY, arch="sm_80", max_cluster=1)
REAL = None  # the device's own target


def array(*shape, dtype=F32, mean=0.0, view=lambda x: x):
    """A recipe for seeded values."""

    def make(rng):
        values = rng.standard_normal(shape) + mean
        if not is_float(np.dtype(dtype)):
            values = np.rint(values * 20).astype(I64)
        return view(values.astype(dtype))

    return make


def channels_last(n, c, h, w, dtype=F32):
    return array(n, h, w, c, dtype=dtype, view=lambda x: x.transpose(0, 3, 1, 2))


@dataclass
class Case:
    fn: Callable
    recipes: list
    # By topic, a decision of the first kernel: its value, or for text a part of value or reason.
    decisions: dict = field(default_factory=dict)
    kernels: int = 1
    scheduler: str = "reduction"
    target: Target | None = TINY
    sample: bool = True  # whether it is among the few that run under compute-sanitizer

    def arguments(self):
        rng = np.random.default_rng(0)
        return [make(rng) for make in self.recipes]


def row_sum(x):
    return x.sum(-1)


def column_sum(x):
    return x.sum(0)


def softmax(x):
    return nn.softmax(x)


def norm(x):
    return nn.layer_norm(x, x.shape[-1])


def group_norm(x, w, b):
    return nn.group_norm(x, 4, w, b, return_stats=True)


def batch_norm(x):
    return nn.batch_norm(x, training=True)


def layer_norm_backward(g, x, mean, rstd, w):
    normed, gw = (x - mean) * rstd, g * w
    slope = (gw * normed).mean(1, keepdims=True)
    dx = (gw - gw.mean(1, keepdims=True) - normed * slope) * rstd
    return dx, (g * normed).sum(0), g.sum(0)


def rms_norm_backward(g, x, rstd, w):
    normed, gw = x * rstd, g * w
    return (gw - normed * (gw * normed).mean(1, keepdims=True)) * rstd, (g * normed).sum(0)


def backward(rows, width, statistics):
    return [array(rows, width)] * 2 + [array(rows, 1)] * statistics + [array(width)]


def cumsum(x):
    return x.cumsum(-1)


def exclusive(x):
    return np.concatenate([np.zeros_like(x[:, :1]), x[:, :-1].cumsum(1)], 1)


def drawdown(x):
    wealth = x.cumsum(1)
    return (np.maximum.accumulate(wealth, 1) - wealth).max(1)


def box_blur(x, mode="constant"):
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1)), mode)
    return sliding_window_view(padded, (3, 3), (1, 2)).sum((-2, -1))


def rolled(x):
    return sum(np.roll(x, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 1))


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def squared_distances(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


def nearest_in_batches(x, y):
    return ((x[:, :, None] - y[:, None]) ** 2).sum(-1).min(2)


def forces(x):
    d = x - x[:, None]
    return (d * ((d * d).sum(-1, keepdims=True) + 1) ** -1.5).sum(1)


def transposed(x):
    return x.T.copy()


def both_ways(x):
    return x + x, (x + x).T


def adam(p, m, g):
    m *= 0.9
    m += 0.1 * g
    p -= 0.01 * m / (np.abs(m) + 1)


def centre_in_place(x):
    x -= x.mean(-1, keepdims=True)


def shift_in_place(x):
    x[1:] += x[:-1]


def kept_in(where, **more):
    return {"memory space": where} | {name.replace("_", " "): value for name, value in more.items()}


ROWS = {
    "several rows per warp": Case(
        softmax, [array(70, 16)], kept_in("registers", threads_per_row=4)
    ),
    "a warp per row": Case(norm, [array(9, 256)], kept_in("registers", threads_per_row=32)),
    "a block per row": Case(softmax, [array(5, 512)], kept_in("registers", threads_per_row=64)),
    "a full-size block per row": Case(
        norm, [array(3, 16384, dtype=BF16)], kept_in("registers", threads_per_row=512), target=REAL
    ),
    "shared memory": Case(
        norm, [array(5, 1024, dtype=F16)], kept_in("shared", cluster=1, passes=2)
    ),
    "shared memory of a cluster": Case(softmax, [array(3, 1000)], kept_in("shared", cluster=2)),
    "a full-size cluster": Case(
        softmax, [array(2, 65537, dtype=BF16)], kept_in("shared"), target=REAL
    ),
    "no cluster on sm_80": Case(
        softmax, [array(3, 1000)], kept_in("global"), target=TINY_WITHOUT_CLUSTERS
    ),
    "reloaded, running softmax": Case(
        softmax, [array(3, 3000)], kept_in("global", passes=2, split=False)
    ),
    "reloaded, Welford": Case(norm, [array(3, 3001)], kept_in("global", passes=2, split=False)),
    "split, running softmax": Case(
        softmax, [array(2, 20001)], kept_in("global", passes=2, split=True), kernels=2
    ),
    "split, Welford": Case(norm, [array(2, 20000)], kept_in("global", passes=2, split=True), 2),
    "streamed once": Case(row_sum, [array(40, 600)], kept_in("global")),
    "split sum": Case(np.sum, [array(30001, dtype=I32)], kept_in("global", split=True), 2),
    "split argmax": Case(np.argmax, [array(70000, dtype=I8)], kept_in("global", split=True), 2),
    "packed softmax": Case(softmax, [array(101, 7, dtype=F16)], {"packed": True}),
    "packed sum": Case(row_sum, [array(300, 99)], {"packed": True}, target=REAL),
    "peeled ends": Case(norm, [array(9, 333, dtype=BF16)], {"lanes": "ends are peeled"}),
    "padded after a norm": Case(lambda x: np.pad(norm(x), ((0, 0), (3, 5))), [array(9, 64)]),
    "sliced after a norm": Case(lambda x: norm(x)[:, 5:-8], [array(9, 64)]),
    "flipped after a norm": Case(lambda x: softmax(x)[::-1, ::-1], [array(9, 64)], sample=False),
    "transposed after a norm": Case(lambda x: norm(x).T, [array(24, 64)], sample=False),
}

PIECES = {
    "batch norm": Case(batch_norm, [array(6, 5, 8, 8)], kept_in("registers")),
    "large batch norm": Case(batch_norm, [array(5, 3, 17, 19)], kept_in("global"), sample=False),
    "channels-last group norm": Case(
        group_norm, [channels_last(2, 32, 5, 5), array(32), array(32)], {"direction": "slabs"}
    ),
    "channels-last group norm, five vectors to a piece": Case(
        lambda x, w, b: nn.group_norm(x, 4, w, b).transpose(0, 2, 3, 1).copy(),
        [channels_last(2, 80, 9, 7), array(80), array(80)],
        {"direction": "slabs", "layout": "160 threads"},
        target=REAL,
    ),
    "the same, in a cluster": Case(
        group_norm,
        [channels_last(1, 40, 60, 61), array(40), array(40)],
        kept_in("shared", direction="slabs"),
        target=REAL,
    ),
    "channels-last instance norm": Case(
        nn.instance_norm, [channels_last(2, 32, 6, 6, F16)], {"direction": "across rows"}
    ),
    "channels-last batch norm": Case(
        batch_norm, [channels_last(4, 24, 12, 12)], {"split": True, "merge launch": True}, 3
    ),
}

COLUMNS = {
    "column sum": Case(column_sum, [array(30, 128)], {"direction": "across rows", "split": False}),
    "split column sum, odd width": Case(
        column_sum, [array(700, 37)], {"direction": "across rows", "split": True}, 2
    ),
    "column norm, odd width": Case(
        lambda x: (x - x.mean(0)) / x.std(0), [array(700, 37)], {"split": True, "passes": 1}, 3
    ),
    "product with few results": Case(
        lambda x: x.T @ x, [array(900, 12)], {"direction": "across rows"}, 2, sample=False
    ),
    "column maximum, odd width": Case(
        lambda x: x.max(0),
        [array(300, 1001, dtype=F16)],
        {"direction": "across rows"},
        target=REAL,
        sample=False,
    ),
    "layer norm backward": Case(
        layer_norm_backward, backward(50, 128, 2), {"memory space": "column sums"}, 2
    ),
    "layer norm backward, odd width": Case(
        layer_norm_backward, backward(50, 77, 2), {"memory space": "column sums"}, 2, sample=False
    ),
    "RMS norm backward, odd width": Case(
        rms_norm_backward, backward(50, 99, 1), {"memory space": "column sums"}, 2
    ),
    "RMS norm backward, cluster": Case(
        rms_norm_backward, backward(11, 512, 1), {"layout": "2 blocks of 64 threads"}, 2
    ),
}

TRANSPOSES = {
    f"transposed {what}, {np.dtype(dtype).name}": Case(
        fn,
        [array(144, 176, dtype=dtype)],
        {"tile": name},
        scheduler="transpose",
        target=REAL,
        sample=(what == "loads") == (dtype in (I8, F32)),
    )
    for what, fn, name in [("loads", transposed, "turns x"), ("stores", both_ways, "turns out1")]
    for dtype in (I8, BF16, F32, F64)
}

POINTWISE = {
    "odd transpose": Case(transposed, [array(3, 67, 45)], scheduler="transpose", target=REAL),
    "shifted loads": Case(
        lambda x: x[1:-2] + x[3:],
        [array(1003, dtype=F16)],
        {"lanes": "2 arrays in misaligned vectors"},
        scheduler="pointwise",
    ),
    "swept siblings": Case(
        lambda x, b: (x + b, b * 2),
        [array(5, 2048), array(2048)],
        {"row width": "keeps its columns"},
        scheduler="pointwise",
    ),
    "siblings that take turns": Case(
        lambda x: np.stack([x * k for k in range(5)], 1).reshape(9, -1),
        [array(9, 301)],
        scheduler="pointwise",
    ),
    "siblings by block range": Case(
        lambda a, b: (a + b, np.broadcast_to(a, (9, 5)).reshape(45)),
        [array(1, 5), array(7, 1, 5)],
        scheduler="pointwise",
        sample=False,
    ),
}

PATCHES = {
    name: Case(fn, recipes, decisions, scheduler="pointwise")
    for name, fn, recipes, decisions in [
        ("padded stencil", box_blur, [array(2, 32, 64)], {"rows per thread": 4, "lanes": 4}),
        ("ragged stencil", box_blur, [array(2, 37, 48, dtype=F16)], {"rows per thread": 4}),
        ("mirrored stencil", lambda x: box_blur(x, "reflect"), [array(2, 35, 33)], {"lanes": 1}),
        ("periodic stencil", rolled, [array(40, 64, dtype=BF16)], {"patch axis": "0 of 2"}),
        ("records", unit, [array(1002, 3)], {"patch axis": "last 3", "lanes": 2}),
        ("small matrices", np.matmul, [array(301, 3, 3)] * 2, {"patch axis": "last 9"}),
        ("all distances", squared_distances, [array(45, 3), array(68, 3)], {"rows per thread": 4}),
        ("pool", lambda x: x.reshape(9, 2, 24, 2).max((1, 3)), [array(18, 48)], {"lanes": "near"}),
    ]
}

ALL_PAIRS = {
    name: Case(fn, recipes, {"direction": "all pairs"}, kernels)
    for name, fn, recipes, kernels in [
        ("nearest point", lambda x, y: squared_distances(x, y).argmin(1), [array(77, 3)] * 2, 2),
        (
            "kernel sum",
            lambda x, y: np.exp(-squared_distances(x, x)) @ y,
            [array(99, 3), array(99)],
            2,
        ),
        ("ragged batches", nearest_in_batches, [array(3, 77, 3), array(3, 301, 3)], 2),
        ("forces", forces, [array(101, 3)], 3),
        ("long filter", lambda x, w: sliding_window_view(x, 75) @ w, [array(500), array(75)], 2),
        (
            "few points",
            lambda x, y: squared_distances(x, y).min(1),
            [array(24, 2), array(9001, 2)],
            2,
        ),
    ]
}

SCANS = {
    name: Case(fn, [recipe], decisions, kernels, "scan")
    for name, fn, recipe, decisions, kernels in [
        ("scan in a warp", cumsum, array(20, 61), {"layout": " threads per row"}, 1),
        ("scan in a block", cumsum, array(3, 2000, dtype=I32), {"layout": "64 threads"}, 1),
        ("split scan across", lambda x: x.cumsum(0), array(3000, 2), {"split": True}, 2),
        ("scan that starts off a vector", exclusive, array(9, 400), {"lanes": 4}, 2),
        ("scan of odd rows", cumsum, array(9, 403, dtype=F16), {"lanes": 8}, 1),
        ("two scans and a maximum", drawdown, array(9, 301), {"lanes": 4}, 1),
        ("scan between reductions", lambda x: norm(softmax(x).cumsum(1)), array(9, 300), {}, 1),
        ("scan and sum across", lambda x: x.cumsum(0).max(0), array(12, 300), {}, 1),
        *[
            (f"look back, {np.dtype(x)}", cumsum, array(2, n, dtype=x), {"look back": True}, 2)
            for x, n in ((F32, 70001), (I64, 40000), (F16, 20001))
        ],
        ("scan across", lambda x: x.cumsum(0), array(12, 300), {"layout": "1 thread per row"}, 1),
    ]
}

IN_PLACE = {
    "update in place": Case(adam, [array(1001)] * 3, scheduler="pointwise"),
    "norm in place": Case(centre_in_place, [array(9, 101)]),
    "overlapping update": Case(
        shift_in_place, [array(1001)], kernels=2, scheduler="pointwise", sample=False
    ),
}

CASES = ROWS | PIECES | COLUMNS | TRANSPOSES | POINTWISE | PATCHES | ALL_PAIRS | SCANS | IN_PLACE
