"""What a gradient stores, and what it computes again."""

import numpy as np
import pytest

import refuse
from benchmarks.chained_workloads import CHAINED
from refuse import Spec, nn
from tests.support import widen
from tests.support.interpreter import run

BATCH, HEADS, LENGTH = 2, 8, 2048
SCORES = BATCH * HEADS * LENGTH * LENGTH


def scores(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def causal(s):
    return np.where(np.tri(*s.shape[-2:], dtype=bool, like=s), s, -np.inf)


def fold(weights, v):
    return (weights.astype(v.dtype) @ v).astype(v.dtype)


def divided_last(q, k, v, rng):
    s = causal(scores(q, k))
    e = np.exp(s - s.max(-1, keepdims=True))
    return (e.astype(v.dtype) @ v / e.sum(-1, keepdims=True)).astype(v.dtype)


def with_dropout(q, k, v, rng):
    p = nn.softmax(causal(scores(q, k)))
    return fold(np.where(rng.random(p.shape, np.float32) < 0.9, p / 0.9, 0), v)


def with_a_sink(q, k, v, rng):
    s = scores(q, k)
    e = np.exp(s - (top := np.maximum(s.max(-1, keepdims=True), 0)))
    return fold(e / (e.sum(-1, keepdims=True) + np.exp(-top)), v)


def with_learned_slopes(q, k, v, rng):
    i = np.arange(q.shape[-2], like=q)
    slopes = nn.sigmoid(v[:1, :, :1, :1].astype(np.float32)) / 64
    return fold(nn.softmax(causal(scores(q, k) + slopes * (i - i[:, None]).astype(np.float32))), v)


def with_an_epsilon(q, k, v, rng):
    s = causal(scores(q, k))
    e = np.exp2(s - s.max(-1, keepdims=True))
    return fold(e / (e.sum(-1, keepdims=True) + 0.5), v)


def differential(q, k, v, rng):
    first, second = (
        nn.softmax(scores(*pair))
        for pair in zip(*(np.split(x, 2, -1) for x in (q, k)), strict=True)
    )
    return fold(first - 0.5 * second, v)


def by_einsum(q, k, v, rng):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    p = nn.softmax(np.einsum("bihd,bjhd->bhij", q, k, dtype=np.float32) / 8)
    return np.einsum("bhij,bjhd->bhid", p.astype(v.dtype), v, dtype=np.float32).astype(v.dtype)


VARIANTS = {
    **{
        name: lambda q, k, v, rng, name=name: CHAINED[name].function(q, k, v)
        for name in ("attention", "attention_causal", "attention_capped_window", "attention_prefix")
    },
    "divided_last": divided_last,
    "dropout": with_dropout,
    "sink": with_a_sink,
    "learned_slopes": with_learned_slopes,
    "einsum": by_einsum,
    "epsilon": with_an_epsilon,
    "differential": differential,
    "key_bias": lambda q, k, v, rng: fold(nn.softmax(scores(q, k) + v[:, :1, None, :, 0]), v),
    "sigmoid": lambda q, k, v, rng: fold(nn.sigmoid(causal(scores(q, k)) - 4), v),
    "squared_relu": lambda q, k, v, rng: fold(nn.relu(scores(q, k)) ** 2 / 64, v),
    "log_softmax": lambda q, k, v, rng: fold(np.exp(nn.log_softmax(scores(q, k))), v),
    "shared_keys": lambda q, k, v, rng: fold(nn.softmax(scores(q, k[:, :1])), v[:, :1]),
}


def with_gradients(attention):
    def function(q, k, v, cotangent, rng):
        result, pull = refuse.vjp(lambda *qkv: attention(*qkv, rng), q, k, v)
        return result, *pull(cotangent)

    return function


@pytest.mark.parametrize(
    ("name", "dtype", "width", "arch"),
    [
        *((name, "bfloat16", 128, "sm_90a") for name in VARIANTS),
        ("attention_causal", "float16", 256, "sm_90a"),
        ("attention_causal", "float32", 64, "sm_90a"),
        ("attention_causal", "bfloat16", 64, "sm_80"),
        ("attention_causal", "float32", 64, "cpu"),
    ],
)
def test_the_gradient_of_attention_stores_no_scores(name, dtype, width, arch):
    x = Spec((BATCH, HEADS, LENGTH, width), dtype)
    function = refuse.jit(with_gradients(VARIANTS[name]))
    plan = function.plan(x, x, x, x, np.random.default_rng(0), arch=arch)
    buffers = [buffer for kernel in plan.kernels for buffer in kernel._scheduled.kernel.buffers]
    assert max(len(buffer.span) for buffer in buffers) < SCORES // 2
    assert "made again" in plan.explain()


@pytest.mark.parametrize("name", ["attention_causal", "learned_slopes", "epsilon"])
def test_it_has_the_values_of_the_unfused_gradient(name, device, monkeypatch):
    monkeypatch.setattr("refuse.passes.chains.find.LIBRARY_BYTES", 0)
    monkeypatch.setattr("refuse.sched.chain.profit.Profit.pays", True)
    arrays = np.random.default_rng(0).standard_normal((4, 1, 2, 264, 64)).astype("bfloat16")
    function = with_gradients(VARIANTS[name])
    found = refuse.jit(function, device=device)(*arrays, None)
    expected = run(lambda *x: function(*x, None), *arrays.astype(np.float32))
    for ours, exact in zip(found, expected, strict=True):
        assert np.abs(widen(ours) - exact).max() < 2**-7 * np.abs(exact).max()


def test_a_mask_is_drawn_again():
    def loss(x, w, rng):
        dropped = x * (rng.random(x.shape, np.float32) < 0.9)
        return ((dropped @ w) ** 2).sum()

    x = Spec((4096, 1024), "f4")
    plan = refuse.jit(refuse.grad(loss)).plan(x, Spec((1024, 1024), "f4"), np.random.default_rng(0))
    assert sum("philox" in kernel.name for kernel in plan.kernels) == 2
    assert "bool[4096,1024]" not in plan.explain()


def test_a_matrix_that_all_batches_share_gets_one_product():
    gradient = refuse.jit(refuse.grad(lambda w, x: np.sin(w @ x).sum()))
    plan = gradient.plan(Spec((1024, 1024), "f4"), Spec((512, 1024, 16), "f4"))
    assert plan.bytes_moved < 8 * plan.min_bytes


def test_a_softmax_and_a_norm_are_one_pass_each():
    x, labels = Spec((8192, 4096), "f4"), Spec((8192,), "i8")
    for function in (
        refuse.grad(nn.cross_entropy),
        refuse.grad(lambda x, labels: np.sin(nn.layer_norm(x, 4096)).sum()),
    ):
        plan = refuse.jit(function).plan(x, labels, arch="sm_90a")
        assert plan.bytes_moved < 1.01 * plan.min_bytes
