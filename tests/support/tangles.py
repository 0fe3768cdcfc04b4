"""Random programs that work at any size: shifted reads, windows, and writes among their views.

All arrays are integer matrices of one shape, so every result is exact and any line may follow any
other. One program can then be run at a series of sizes, and planned for arrays of any size.
"""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import refuse

# `a` and `b` are earlier values, and `k` is a small number. These have the shape of their operands.
STEPS = [
    "np.pad({a}[:-{k}], (({k}, 0), (0, 0)))",
    "np.pad({a}[:, :-{k}], ((0, 0), ({k}, 0)))",
    "np.pad({a}[{k}:], ((0, {k}), (0, 0))) + {b}",
    "np.pad({a}.reshape(-1)[:-{k}], ({k}, 0)).reshape({a}.shape) + 1",
    "np.concatenate([{a}[:, {k}:], {b}[:, :{k}]], 1)",
    "np.pad({a}, {k}, 'reflect')[: -2 * {k}, 2 * {k} :]",
    "np.roll({a}, {k}, {axis})",
    "np.flip({a}, {axis})",
    "{a}.T.copy().reshape({a}.shape)",
    "window(np.pad({a}, (({k}, 0), (0, 0))), {k} + 1, 0).max(-1)",
    "{a} - {b}.max({axis}, keepdims=True)",
    "{a}.cumsum({axis}, dtype={a}.dtype)",
    "window(np.pad({a}, 1), (3, 3)).sum((2, 3), dtype={a}.dtype)",
    "{a} + np.abs({a}[:, :1] - {b}[0]).min(1, keepdims=True)",
    "{a} * 2",
    "{a} + {b}",
]
# `whole` copies for NumPy, which itself mishandles some overlaps.
WRITES = [
    "{a}[{k}:] += whole({b}[:-{k}])",
    "{a}[:, :-{k}] = whole({b}[:, {k}:])",
    "{a}[{k}:, 0] += whole({b}[:-{k}, -1])",
    "{a}[::-1, ::2] -= whole({b}[:, ::2])",
    "{a}.T[{k}:] = whole({b}[:, :-{k}].T)",
    "{a}[{k}:-1, {k}:] *= 3",
]
RESULTS = [
    "{a} * 3",
    "{a}[{k}:] + 1",
    "{a}[:-{k}].sum({axis})",
    "{a}[:, {k}:].max({axis})",
    "window({a}, {k} + 1, {axis})",
    "window({a}, ({k}, 2)).sum((2, 3))",
    "{a}.T[::-2]",
    "{a}[:, :{k}].T @ {b}",
    "({a} % 3 - 1).T @ ({b}[:, :5] + 1)",
    "{a}[:, :3] @ {b}[:3, :3] - {a}[:, :3].max(1, keepdims=True)",
    "np.stack([{a}, {b}, {a} + 1, {b} * 2, {a} - {b}], 2).reshape({a}.shape[0], -1)",
    "{a}[{b}[:, 0] % 3]",
]
LAYOUTS = {
    "dense": lambda rows, cols: (cols, 1),
    "transposed": lambda rows, cols: (1, rows),
    "padded": lambda rows, cols: (cols + 3, 1),
    "stepped": lambda rows, cols: (6 * cols, 2),
    "reversed": lambda rows, cols: (-cols, 1),
}
SMALL = [5, 6, 8, 9, 16, 17, 31, 32, 40, 64, 65, 130]
LARGE = [8, 1080, 1920, 3001, 4096, 46_341, 70_000]


@dataclass(frozen=True)
class Tangle:
    lines: tuple[str, ...]
    dtype: str
    layouts: tuple[str, str]

    def function(self, whole=lambda x: x):
        scope = {"np": np, "window": sliding_window_view, "whole": whole}
        exec("\n    ".join(["def fn(x, y):", *self.lines]), scope)
        return scope["fn"]

    def reference(self):
        return self.function(np.copy)

    def specs(self, shape):
        return [refuse.Spec(shape, self.dtype, LAYOUTS[name](*shape)) for name in self.layouts]

    def arrays(self, shape):
        made, rng = [], np.random.default_rng(shape)
        for spec in self.specs(shape):
            reaches = [(n - 1) * step for n, step in zip(shape, spec.strides, strict=True)]
            memory = rng.integers(-99, 100, 1 + sum(map(abs, reaches))).astype(self.dtype)
            start, size = -sum(min(0, reach) for reach in reaches), memory.itemsize
            strides = [step * size for step in spec.strides]
            made.append(np.ndarray(shape, self.dtype, memory, start * size, strides))
        return made


def tangle(pick):
    """`pick` chooses one of some options."""
    names, lines = ["x", "y"], []

    def filled(templates):
        a, b = pick(names), pick(names)
        return pick(templates).format(a=a, b=b, k=pick([1, 1, 2, 4]), axis=pick([0, 1]))

    for number in range(pick([1, 2, 3, 4, 6])):
        if pick([False, False, True]):
            lines.append(filled(WRITES))
        else:
            lines.append(f"v{number} = {filled(STEPS)}")
            names.append(f"v{number}")
    results = [names[-1], *(filled(RESULTS) for _ in range(pick([1, 2, 3])))]
    lines.append(f"return {', '.join(results)}")
    layouts = ["dense"] * 4 + list(LAYOUTS)
    dtype = pick(["int32", "int32", "int16", "int8", "int64"])
    return Tangle(tuple(lines), dtype, (pick(layouts), pick(layouts)))


@st.composite
def tangles(draw):
    return tangle(lambda options: draw(st.sampled_from(options)))


def shapes(sizes):
    return st.tuples(st.sampled_from(sizes), st.sampled_from(sizes))
