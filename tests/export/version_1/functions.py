"""What the files beside this one compute. They were written once, and must never be made again.

layer-x86-64.refuse, layer-sm_75.refuse: `layer`, for 1 to 40 rows. The first needs only SSE2.
product-sm_90a.refuse: `np.matmul` of f16[rows, 64] and f16[64, 64], for 2 to 128 rows.
"""

import collections

import numpy as np

Facts = collections.namedtuple("Facts", "rows rate name")
SCALES = np.array([3, 1, 4, 1, 5, 9, 2, 6, 5, 3], np.float32) / 8


def layer(x, state, rate, name):
    hidden = np.maximum(np.roll(x, 1, 0) @ state["w"], 0) * SCALES
    state["total"] += rate / x.shape[0] * hidden.sum(0)
    y = hidden[state["order"]].reshape(-1, 2).T * 2
    return {"y": y, "facts": Facts(x.shape[0], rate * 2, name)}


def layer_arguments(rows):
    rng = np.random.default_rng(rows)
    x, w = rng.random((rows, 4), np.float32), rng.random((4, 10), np.float32)
    return x, {"w": w, "order": rng.permutation(rows), "total": np.ones(10, np.float32)}, 0.5, "a"
