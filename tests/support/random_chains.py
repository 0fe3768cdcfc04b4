"""Random programs in which a product meets reductions, from a seed. Each is a printable script."""

import random
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.support import as_tuple, function_of
from tests.support.chains import Chained

LENGTHS = [1, 3, 16, 40, 64, 72, 127, 128, 136, 200, 256, 264, 385, 520]
CHANGES = [
    "s * 0.3",
    "s / 3",
    "s * -0.5",
    "s + bias",
    "s + row",
    "s - column",
    "4 * np.tanh(s / 4)",
    "s + 0.01 * (j - i).astype(s.dtype)",
    "s - (abs(i - j) / 64).astype(s.dtype)",
    "s + wide(q @ v[..., :1, :1].repeat(q.shape[-1], -2)) / 8",
    "np.maximum(s, -1)",
]
MASKS = [
    "j <= i + {a}",
    "j > i - {b}",
    "abs(i - j) < {b}",
    "(j <= i) & (i - j < {b})",
    "(j <= i) | (j < {b})",
    "(j >= i) | (i < {b})",
    "j // {c} <= i // {c}",
    "(j + 5) // {c} == i // {c}",
    "2 * j < i + {b}",
    "i + j < {b} + 100",
    "~((j > i) | (j < i - {b}))",
    "(j <= i) & (j % 3 != 1)",
    "(j < {b}) | (j > {b} + 150)",
    "(j <= i) & (column > -0.5)",
    "j < labels[..., :1, :]",
    "(j <= i + labels.ravel()[0]) & (j > labels[..., -1:, :] // 2)",
    "(j <= i) | (j < labels.astype(np.int32).ravel()[-1] * {b} ** 4)",
    "j != i",
    "i >= {b}",
]
MASKINGS = [
    "np.where(mask, s, -np.inf)",
    "np.where(~mask, -np.inf, s)",
    "s + np.where(mask, 0, -np.inf).astype(s.dtype)",
    "np.where(mask, s, -np.inf) * 0.5",
    "np.where(mask, s, -30000)",
]
PEAK = "peak = s.max(-1, keepdims=True)"
POWERS = f"{PEAK}; e = np.exp(s - peak); total = e.sum(-1, keepdims=True)"
ENDINGS = [
    "return fold(nn.softmax(s))",
    "return fold(nn.softmax(s)).astype(v.dtype).swapaxes(0, -2)",
    f"{POWERS}; return (fold(e) / total).astype(v.dtype), peak + np.log(total)",
    f"{POWERS}; return fold(np.exp(s - (peak + np.log(total)))) + row",
    f"{POWERS}; return fold(e / (total + 1)), (e * column).sum(-1)",
    f"{POWERS}; return fold(e * e / total), (e / total).astype(v.dtype)",
    f"{POWERS}; return fold(e / total), fold(e / total * abs(bias)), s.argmax(-1)",
    f"{POWERS}; return (e * (e / total + 1)).sum(-1), (e * abs(column) / total).sum(-1)",
    f"{PEAK}; top = np.maximum(peak, row); e = np.exp(s - top)"
    "; return fold(e / (e.sum(-1, keepdims=True) + np.exp(row - top)))",
    "return fold(np.where(mask, nn.softmax(s), 0))",
    "return fold(np.nan_to_num(nn.softmax(s)))",
    "peak = np.where(mask, s, -np.inf).max(-1, keepdims=True)"
    "; e = np.where(mask, np.exp(s - peak), 0); return fold(e / e.sum(-1, keepdims=True))",
    f"{PEAK}; peak = np.where(np.isfinite(peak), peak, 0)"
    "; return np.log(np.exp(s - peak).sum(-1, keepdims=True)) + peak",
    f"{PEAK}; e = np.exp((s - peak) / 0.7) * mask; return fold(e / e.sum(-1, keepdims=True))",
    "return nn.sigmoid(s).sum((-1, -2))[..., None], nn.log_softmax(s)[..., 2:3]",
    "return fold(nn.softmax(s[..., :-1]).repeat(2, -1)[..., : s.shape[-1]])",
    "return fold(nn.sigmoid(s))",
    "return fold(nn.relu(s))[..., 1:]",
    "p = nn.relu(s) + 0.25; return fold(p / p.sum(-1, keepdims=True))",
    "return np.take_along_axis(nn.log_softmax(s), labels, -1)",
    "return s.min(-1), s.argmin(-1), (s > 1000).any(-1), np.exp(s).sum(-1)",
    "return nn.sigmoid(s).var(-1), nn.sigmoid(s).mean(-1)",
    "return nn.softmax(s).astype(v.dtype)",
]
PREAMBLE = """def function(q, k, v, bias, row, column, labels):
    fold = lambda p: p.astype(v.dtype) @ v
    wide = lambda x: x.astype(np.promote_types(x.dtype, np.float32))
    s = {product}
    i, j = np.arange(s.shape[-2]{like})[:, None], np.arange(s.shape[-1]{like})"""


class RandomChain(NamedTuple):
    source: str
    arguments: list

    @property
    def function(self):
        return function_of(self.source)

    def check(self, results):
        """A sum may cancel. That leaves the rounding of its weights, or of scores near 1 in f32."""
        unsigned = self._replace(source=self.source.replace("dtype) @ v\n", "dtype) @ abs(v)\n"))
        with np.errstate(all="ignore"):
            wide = [x.astype(np.float64) if x.dtype.kind != "i" else x for x in self.arguments]
            pairs = zip(*(as_tuple(x.function(*wide)) for x in (unsigned, self)), strict=True)
            cancelled = [np.nan_to_num(abs(x * 1.0 - y)) for x, y in pairs]
        rounding = float(ml_dtypes.finfo(self.arguments[0].dtype).eps) / 2
        margins = [rounding * x + 2**-20 for x in cancelled]
        Chained(self.function, None).check(results, self.arguments, margins)

    def __str__(self):
        return "\n".join(
            [self.source, *(f"# {x.dtype}{x.shape} {x.strides}" for x in self.arguments)]
        )


def random_chain(seed, dtypes=(ml_dtypes.bfloat16, ml_dtypes.bfloat16, np.float16, np.float32)):
    pick, rng = random.Random(seed), np.random.default_rng(seed)
    dtype, m, n = pick.choice(dtypes), pick.choice(LENGTHS), pick.choice(LENGTHS[2:])
    d, e = pick.choice([8, 20, 32, 64, 80, 128, 264]), pick.choice([5, 16, 32, 64, 96, 128, 256])
    own, shared = pick.choice([((), ()), ((2,), (2,)), ((2, 3), (2, 1)), ((3,), ())])

    def array(*shape):
        """Small whole numbers over 8, so that products are exact: by rows, columns or heads."""
        order = list(range(len(shape)))
        if len(shape) > 1 and pick.random() < 0.3:
            a, b = pick.choice([(-1, -2), (0, -2)])
            order[a], order[b] = order[b], order[a]
        stored = rng.integers(-4, 5, [shape[axis] for axis in order]) / 8
        return stored.astype(dtype).transpose(order)

    arguments = [array(*own, m, d), array(*shared, n, d), array(*shared, n, e)]
    arguments += [array(*pick.choice([own, ()]), m, n), array(*own, m, 1), array(n)]
    arguments.append(rng.integers(-n, n, (*own, m, 1)))
    product = pick.choice(
        ["wide(q) @ wide(k).mT", "(wide(k) @ wide(q).mT).mT", "wide(q * 2) @ wide(k).mT"]
    )
    lines = [PREAMBLE.format(product=product, like=pick.choice(["", ", like=q"]))]
    lines += [f"s = {change}" for change in pick.sample(CHANGES, pick.randrange(3))]
    numbers = {
        "a": pick.randrange(-70, 200),
        "b": pick.randrange(1, 200),
        "c": pick.choice([16, 50]),
    }
    lines.append(f"mask = {pick.choice(MASKS).format(**numbers)}")
    if pick.random() < 0.7:
        lines.append(f"s = {pick.choice(MASKINGS)}")
    lines.append(pick.choice(ENDINGS))
    return RandomChain("\n    ".join(lines), arguments)
