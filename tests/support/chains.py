"""Programs in which products meet reductions, as people spell them.

Each takes `Sizes` and a dtype, and gives a function with its arguments' shapes.
"""

from typing import NamedTuple

import numpy as np

from refuse import nn
from refuse.dtypes import F32, F64, is_float, is_half
from tests.support import as_tuple


class Sizes(NamedTuple):
    heads: int
    m: int
    n: int
    d: int


class Chained(NamedTuple):
    function: object
    shapes: object  # from sizes. A pair of a shape and a limit stands for integers.
    others: int = 0  # kernels beside the chain and its merge

    def arguments(self, sizes, dtype, seed=0):
        rng = np.random.default_rng(seed)
        arrays = []
        for shape in self.shapes(*sizes):
            if isinstance(shape[0], tuple):
                arrays.append(rng.integers(0, shape[1], shape[0]))
            else:
                arrays.append((rng.standard_normal(shape) * 0.6).astype(dtype))
        return arrays

    def check(self, results, args, margins=None):
        """Against float64, allowing for one rounding of the weights and one of the results."""
        with np.errstate(all="ignore"):
            dtypes = [np.asarray(x).dtype for x in as_tuple(self.function(*args))]
            exact = self.function(*(x.astype(F64) if is_float(x.dtype) else x for x in args))
        tolerance = {"bfloat16": 2e-2, "float16": 3e-3}.get(args[0].dtype.name, 5e-5)
        cases = as_tuple(results), dtypes, as_tuple(exact), margins or [0.0] * len(dtypes)
        for got, dtype, want, margin in zip(*cases, strict=True):
            got = np.asarray(got)
            assert (got.shape, got.dtype) == (np.shape(want), dtype)
            if not is_float(dtype):  # a near tie may go either way
                assert (got != want).mean() <= (0.02 if is_half(args[0].dtype) else 0.002)
                continue
            size = np.abs(np.nan_to_num(want, posinf=0, neginf=0))
            scale = size + size.mean(-1, keepdims=True)  # of an element, and of its row
            is_finite = np.isfinite(want)
            np.testing.assert_array_equal(got[~is_finite].astype(F64), want[~is_finite])
            errors = np.abs(got[is_finite].astype(F64) - want[is_finite])
            assert (errors <= (tolerance * scale + margin)[is_finite]).all(), errors.max()


CHAINS = {}


def chain(shapes, others=0):
    def register(function):
        CHAINS[function.__name__] = Chained(function, shapes, others)
        return function

    return register


def qkv(h, m, n, d):
    return [(h, m, d), (h, n, d), (h, n, d)]


def qkv_and(*more):
    return lambda *sizes: qkv(*sizes) + [each(*sizes) for each in more]


def wide(x):
    return x.astype(np.promote_types(x.dtype, F32))


def scores(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def attend(s, v):
    return (nn.softmax(s).astype(v.dtype) @ v).astype(v.dtype)


def positions(s, like=None):
    """The last query lines up with the last key."""
    m, n = s.shape[-2:]
    return np.arange(n - m, n, like=like)[:, None], np.arange(n, like=like)


def hidden(mask, s):
    return np.where(mask, s, s.dtype.type(-np.inf))


@chain(qkv)
def plain(q, k, v):
    return attend(scores(q, k), v)


@chain(qkv)
def without_casts(q, k, v):
    return nn.softmax(q @ k.mT) @ v


@chain(qkv)
def scaled_by_a_float64(q, k, v):
    return attend(q @ k.mT / np.sqrt(q.shape[-1]), v)


@chain(qkv)
def scaled_queries(q, k, v):
    return attend((q * 0.125).astype(q.dtype) @ k.mT, v)


@chain(qkv)
def divided_late_with_log_sum_exp(q, k, v):
    s = wide(scores(q, k))
    peak = s.max(-1, keepdims=True)
    p = np.exp(s - peak)
    total = p.sum(-1, keepdims=True)
    return (p.astype(v.dtype) @ v / total).astype(v.dtype), (peak + np.log(total))[..., 0]


@chain(qkv)
def from_log_softmax(q, k, v):
    return np.exp(nn.log_softmax(scores(q, k))).astype(v.dtype) @ v


@chain(lambda h, m, n, d: [(2, m, h, d), (2, n, h, d), (2, n, h, d)])
def einsum_with_heads_inside(q, k, v):
    p = nn.softmax(np.einsum("bqhd,bkhd->bhqk", wide(q), wide(k)) / 8).astype(v.dtype)
    return np.einsum("bhqk,bkhd->bqhd", wide(p), wide(v)).astype(v.dtype).reshape(*q.shape[:2], -1)


@chain(lambda h, m, n, d: [(m, h * d), (n, 2 * h * d), (d,)])
def heads_split_and_transposed_back(q, kv, like):
    q, k, v = (x.reshape(len(x), -1, len(like)).swapaxes(0, 1) for x in (q, *np.split(kv, 2, -1)))
    return attend(scores(q, k), v).swapaxes(0, 1).reshape(q.shape[1], -1)


@chain(qkv)
def keys_down_the_rows(q, k, v):
    return (v.mT @ nn.softmax(k @ q.mT / 8, -2).astype(v.dtype)).mT


@chain(lambda h, m, n, d: [(h, 4, m, d), (h, 1, n, d), (h, 1, n, d)])
def grouped_heads(q, k, v):
    return attend(scores(q, k), v)


@chain(lambda h, m, n, d: [(3 * h, m, d), (h, n, d), (h, n, d)])
def repeated_heads_causal(q, k, v):
    return causal(q, np.repeat(k, 3, 0), np.repeat(v, 3, 0))


@chain(qkv)
def causal(q, k, v):
    i, j = positions(s := scores(q, k))
    return attend(hidden(j <= i, s), v)


@chain(qkv)
def causal_by_adding(q, k, v):
    s = scores(q, k)
    return attend(s + np.triu(np.full(s.shape[-2:], -np.inf, s.dtype), 1), v)


@chain(qkv)
def causal_by_a_large_number(q, k, v):
    s = scores(q, k)
    return attend(np.where(np.tril(np.ones(s.shape[-2:], bool)), s, s.dtype.type(-1e4)), v)


@chain(qkv)
def capped_window(q, k, v):
    i, j = positions(s := 30 * np.tanh(scores(q, k) / 30))
    return attend(hidden((j <= i) & (i - j < 100), s), v)


@chain(lambda h, m, n, d: [*qkv(h, m, n, d), ((h, 1, 1), n)])
def lengths(q, k, v, last):
    _, j = positions(s := scores(q, k))
    return attend(hidden(j <= last, s), v)


@chain(lambda h, m, n, d: [*qkv(h, m, n, d), ((2,), n // 2)])
def window_at_an_offset(q, k, v, numbers):
    (i, j), (offset, width) = positions(s := scores(q, k)), numbers
    return attend(hidden((j <= offset + i) & (j >= offset + i - width), s), v)


@chain(qkv)
def masked_twice(q, k, v):
    i, j = positions(s := wide(scores(q, k)))
    e = np.where(j <= i, np.exp(s - hidden(j <= i, s).max(-1, keepdims=True)), 0)
    return ((e / e.sum(-1, keepdims=True)).astype(v.dtype) @ v).astype(v.dtype)


@chain(qkv)
def traced_band(q, k, v):
    i, j = positions(s := scores(q, k), like=q)
    return attend(hidden(abs(i - j) <= 70, s), v)


@chain(qkv)
def prefix(q, k, v):
    i, j = positions(s := scores(q, k))
    return attend(hidden((j <= i) | (j < 150), s), v)


@chain(qkv)
def blocks(q, k, v):
    i, j = positions(s := scores(q, k))
    return attend(hidden(j // 48 == i // 48, s), v)


@chain(qkv)
def window_and_first_keys(q, k, v):
    i, j = positions(s := scores(q, k), like=q)
    return attend(hidden((j <= i) & ((i - j < 90) | (j < 4)), s), v)


@chain(qkv_and(lambda h, m, n, d: (h, 1, 1)))
def alibi(q, k, v, slopes):
    i, j = positions(s := wide(scores(q, k)))
    return attend(hidden(j <= i, s + abs(slopes) / 16 * (j - i).astype(s.dtype)), v)


@chain(qkv)
def captured_distances(q, k, v):
    i, j = positions(s := scores(q, k))
    slopes = 2.0 ** -np.arange(2, 2 + len(q))[:, None, None]
    return attend(s - (slopes * abs(i - j)).astype(np.promote_types(s.dtype, F32)), v)


@chain(qkv_and(lambda h, m, n, d: (h, m, n), lambda h, m, n, d: ((1, n), 5)))
def bias_and_padding(q, k, v, bias, padding):
    return attend(hidden(padding > 0, scores(q, k) + bias), v)


@chain(qkv_and(lambda h, m, n, d: (h, 1, 1)))
def sink(q, k, v, logit):
    i, j = positions(s := wide(scores(q, k)))
    s = hidden(j < i - 5, s)
    peak = np.maximum(s.max(-1, keepdims=True), logit)
    p = np.exp(s - peak)
    return (p / (p.sum(-1, keepdims=True) + np.exp(logit - peak))).astype(v.dtype) @ v


@chain(qkv_and(lambda h, m, n, d: (h, 1, 1)))
def sink_as_a_column(q, k, v, logit):
    s = scores(q, k)
    joined = np.concatenate([s, np.broadcast_to(logit, (*s.shape[:-1], 1))], -1)
    return nn.softmax(joined)[..., :-1].astype(v.dtype) @ v


@chain(qkv)
def sigmoid(q, k, v):
    i, j = positions(s := scores(q, k))
    return nn.sigmoid(hidden(j <= i, s - 2)).astype(v.dtype) @ v


@chain(qkv)
def relu_with_tril(q, k, v):
    return np.tril(nn.relu(scores(q, k) + 1) ** 2).astype(v.dtype) @ v


@chain(qkv)
def empty_rows_zeroed(q, k, v):
    i, j = positions(s := scores(q, k))
    mask = j < i - j.size + 70
    return np.where(mask, nn.softmax(hidden(mask, s)), 0).astype(v.dtype) @ v


@chain(qkv_and(lambda h, m, n, d: (m, n)))
def gated_after_softmax(q, k, v, gate):
    return (nn.softmax(scores(q, k)) * gate).astype(v.dtype) @ v


@chain(qkv)
def clipped_after_softmax(q, k, v):
    return np.minimum(nn.softmax(scores(q, k)), 2**-7).astype(v.dtype) @ v


@chain(qkv_and(lambda h, m, n, d: (h, m, 32), lambda h, m, n, d: (n, 32)))
def two_kinds_of_score(q, k, v, q2, k2):
    return attend((q @ k.mT + q2 @ k2.T) / 8, v)


@chain(qkv)
def weights_too(q, k, v):
    p = nn.softmax(scores(q, k)).astype(v.dtype)
    return p @ v, p


def xw(h, m, n, d):
    return [(h * m, 5 * d), (n, 5 * d)]


def labelled(h, m, n, d):
    return [*xw(h, m, n, d), ((h * m,), n)]


@chain(labelled)
def cross_entropy(x, w, labels):
    return nn.cross_entropy(x @ w.T, labels, reduction="none")


@chain(labelled)
def picked_from_log_softmax(x, w, labels):
    return -nn.log_softmax(x @ w.T)[np.arange(len(x)), labels]


@chain(lambda h, m, n, d: [(h * m, d)] * 2, others=2)
def contrastive_loss(a, b):
    z, rows = wide(a) @ wide(b).T / 0.5, np.arange(len(a))
    return -nn.log_softmax(z)[rows, rows] + 0.1 * np.diagonal(z).mean()


@chain(lambda h, m, n, d: [(h, m, d), (n + 8, d), ((h, m), n)], others=1)
def next_token_loss(x, w, labels):
    logits = (wide(x) @ wide(w).T)[:, :-1, :-8]
    return nn.cross_entropy(logits.reshape(-1, len(w) - 8), labels[:, 1:].ravel(), reduction="none")


@chain(xw, others=2)
def mean_of_all(x, w):
    return np.logaddexp(0, wide(x) @ wide(w).T).mean(keepdims=True)


@chain(xw)
def log_sum_exp(x, w):
    return np.logaddexp.reduce(wide(x @ w.T), -1)


@chain(xw)
def variance(x, w):
    return (x @ w.T).var(-1)


@chain(lambda h, m, n, d: [(h * m, d), (n, d)], others=1)
def nearest_centroid(x, c):
    distances = (c * c).sum(1) - 2 * x @ c.T
    return distances.min(1), distances.argmin(1)


@chain(lambda h, m, n, d: [(n, d), (d, h * m)])
def column_maxima(c, x):
    return (c @ x).max(0)


@chain(lambda h, m, n, d: [(h * m, d), (n, d), (n,)])
def kernel_times_vector(x, y, v):
    return np.tanh(x @ y.T / 4).astype(v.dtype) @ v


@chain(lambda h, m, n, d: [(m, 320), (2 * h * d, 320), (d,)])
def norm_of_each_head(x, w, gain):
    heads = (x @ w.T).reshape(len(x), -1, len(gain))
    return nn.rms_norm(heads, gain.shape, gain, 1e-6).astype(x.dtype)


@chain(lambda h, m, n, d: [(h * m, 320), (320, d), (h * m, d)])
def layer_norm_of_a_residual(x, w, before):
    return nn.layer_norm(x @ w + before, w.shape[1:]).astype(x.dtype)


@chain(lambda h, m, n, d: [(h * m, 320), (320, n), (320, n), (n, d)])
def narrow_gated_mlp(x, a, b, c):
    return (nn.silu(x @ a / 8) * (x @ b) / 8).astype(x.dtype) @ c
