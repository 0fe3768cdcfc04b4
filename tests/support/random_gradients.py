"""Random smooth programs with writes, scatters and draws, from a seed, and their derivatives."""

import random
from typing import NamedTuple

import numpy as np

import refuse
from refuse import ir
from refuse.dtypes import U64
from refuse.graph import interpret, random as drawing
from refuse.runtime.function import draw_key
from tests.support import function_of

LENGTHS = [2, 3, 4, 7, 8, 16, 24, 33, 40, 70]
# Each makes a new matrix `x` of `r` rows and `c` columns. `y` is an earlier one of that shape, `w`
# a vector of 70, `i` 70 integers that may repeat, and `p` a traced 1.
STEPS = [
    "x = np.tanh(x * y + w[:c])",
    "x = x / (1.5 + np.sin(y))",
    "x = np.logaddexp(x, w[:r, None]) - np.hypot(y, 1)",
    "x = np.maximum(x, y * 0.9 + 0.01) + abs(x - 0.37)",
    "x = nn.gelu(x) + nn.silu(y)",
    "x = np.where(x > 0.11, x**2, w[{k}])",
    "x = x.T",
    "x = x[::-1, {k} % 2 :: 2]",
    "x = x.reshape(c, r)",
    "x = np.concatenate([x, y * 0.5], {axis})[:70, :70]",
    "x = np.pad(x, ((1, 0), (0, {k})), '{mode}')[:70, :70]",
    "x = np.roll(x, {k}, {axis}) + np.tril(y)",
    "x = x[: r // 2 + 1] * x[-(r // 2 + 1) :]",
    "x = x - x.mean({axis}, keepdims=True) + y.std({axis}, keepdims=True)",
    "x = x + y.max({axis}, keepdims=True)",
    "x = x * (1 + np.tanh(y) / 20).prod({axis}, keepdims=True)",
    "x = nn.softmax(x, {axis}) * 3 + nn.log_softmax(y, {axis}) / 4",
    "x = nn.layer_norm(x, c, w[:c], eps=0.1)",
    "x = x.cumsum({axis}) / x.shape[{axis}]",
    "x = np.cumprod(1 + np.tanh(x) / 20, {axis})",
    "x = np.maximum.accumulate(x, {axis}) + np.logaddexp.accumulate(y, {axis}) / 4",
    "x = x.T @ y / r",
    "x = nn.softmax(x @ y.T / c) @ x",
    "x = x[i[: {n}] % r]",
    "x = x + np.take_along_axis(y, i[:r, None] % c, 1)",
    "x = x.copy(); x[{k} % r :, ::2] *= y[{k} % r :, ::2]",
    "x = x.copy(); x[i[:r] % r] = y",
    "x = x.copy(); x[i[:{n}] % r, i[-{n}:] % c] = w[:{n}]",
    "x = x.copy(); np.add.at(x, i % r, w[:, None] * y[0] / 8)",
    "x = x.copy(); np.add.at(x.T, i[:c] % c, y.T); x[0] += x[-1]",
    "x = x.copy(); np.maximum.at(x, (i % r, i[::-1] % c), w)",
    "x = x.copy(); np.multiply.at(x, i[:r] % r, 1 + y / 9)",
    "x = x.copy(); np.put_along_axis(x, i[:r, None] % c, y[:, :1], 1)",
    "x = x.copy(); x[p - 1 : p + r // 2] = y[-(r // 2 + 1) :] * x[p - 1]",
    "x = x.copy(); x[x > 0.13] *= y[x > 0.13]",
    "x = x * (rng.random(x.shape, np.float32) < 0.8)",
    "x = x + y * rng.standard_normal((c, r), np.float32).T / 4",
]


class Draws:
    """Gives NumPy the numbers that a kernel would draw."""

    def __init__(self, generator):
        self.seed, self.count = ir.constant(draw_key(generator), U64), 0

    def _drawn(self, distribution, shape, dtype):
        node = distribution(shape, self.seed, ir.constant(self.count, U64), np.dtype(dtype))
        self.count += 1
        return interpret.evaluate([node], {})[0]

    def random(self, shape, dtype):
        return self._drawn(drawing.fractions, shape, dtype)

    def standard_normal(self, shape, dtype):
        return self._drawn(drawing.standard_normal, shape, dtype)


class RandomGradient(NamedTuple):
    source: str
    arguments: list

    @property
    def function(self):
        return function_of(self.source)

    def check(self, jit, dtype=np.float64):
        """The value, and the gradient along a random direction, against a central difference."""
        x, w, *rest = self.arguments
        floats, rng = [x.astype(dtype), w.astype(dtype)], np.random.default_rng(1)
        both = jit(refuse.value_and_grad(self.function, (0, 1)))
        value, gradients = both(*floats, *rest, np.random.default_rng(0))
        directions = [rng.standard_normal(each.shape) for each in floats]

        def moved(step):
            there = (each + step * way for each, way in zip(floats, directions, strict=True))
            return self.function(*there, *rest, Draws(np.random.default_rng(0)))

        slope = sum((g * way).sum() for g, way in zip(gradients, directions, strict=True))
        scale = 1e-3 + np.sqrt(sum((g**2).sum() for g in gradients))
        tolerance = 1e-5 if dtype == np.float64 else 1e-3
        assert abs(value - moved(0)) <= tolerance * (1 + abs(value))
        assert abs(slope - (moved(1e-7) - moved(-1e-7)) / 2e-7) <= tolerance * scale


def random_gradient(seed):
    pick, rng = random.Random(seed), np.random.default_rng(seed)
    lines = ["def function(x, w, i, p, rng):", "seen = {}"]
    for step in pick.choices(STEPS, k=pick.randrange(2, 7)):
        lines.append("(r, c), y = x.shape, seen.get(x.shape, np.cos(x)); seen[x.shape] = x")
        options = {"k": pick.randrange(1, 4), "n": pick.choice(LENGTHS), "axis": pick.randrange(2)}
        lines.append(step.format(mode=pick.choice(["constant", "edge", "wrap"]), **options))
    lines.append("return np.sin(x + w[: x.shape[1]]).mean()")
    x = rng.standard_normal(pick.choices(LENGTHS, k=2)).astype(np.float32)
    w = rng.standard_normal(70).astype(np.float32)
    return RandomGradient("\n    ".join(lines), [x, w, rng.integers(-50, 50, 70), np.array(1)])
