"""Drawing from a `np.random.Generator` inside a kernel."""

import math

import numpy as np
import pytest

import refuse
from refuse import Spec, nn
from tests.support import assert_same
from tests.support.random_gradients import Draws

COUNT = 40_000


def drawn(draw, seed=0, device="cpu"):
    return refuse.jit(draw, device=device)(np.random.default_rng(seed))


def normal_cdf(x):
    return (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


@pytest.mark.parametrize(
    ("draw", "cdf"),
    [
        (lambda rng: rng.random(COUNT), lambda x: x),
        (lambda rng: rng.random(COUNT, np.float32), lambda x: x),
        (lambda rng: rng.uniform(-1, 3, COUNT), lambda x: (x + 1) / 4),
        (lambda rng: rng.standard_normal(COUNT, np.float32), normal_cdf),
        (lambda rng: rng.normal(2, 3, COUNT), lambda x: normal_cdf((x - 2) / 3)),
        (lambda rng: rng.integers(-(2**62), 2**63, COUNT), lambda x: (x / 2**62 + 1) / 3),
        (lambda rng: rng.integers(2**64, size=COUNT, dtype="u8"), lambda x: x / 2**64),
    ],
)
def test_it_has_numpys_dtype_and_passes_kolmogorovs_test(draw, cdf):
    x, theirs = drawn(draw), draw(np.random.default_rng(0))
    assert (x.shape, x.dtype) == (theirs.shape, theirs.dtype)
    distance = np.abs(cdf(np.sort(x).astype(float)) - (np.arange(COUNT) + 0.5) / COUNT).max()
    assert distance < 1.95 / COUNT**0.5  # which a true sample passes 999 times in 1,000


def test_integers_fill_their_range_evenly():
    x = drawn(lambda rng: rng.integers(-3, np.array([4, 1]), (COUNT, 2), np.int8, endpoint=True))
    for column, count in zip(x.T, (8, 5), strict=True):
        assert np.bincount(column + 3) == pytest.approx([COUNT / count] * count, rel=0.05)


def test_neighbours_draws_and_calls_are_independent():
    pair, rng = refuse.jit(lambda rng: [rng.random(COUNT) for _ in "ab"]), np.random.default_rng(0)
    (a, b), (c, _) = pair(rng), pair(rng)
    rows = [a, b, c, *(np.roll(a, lag) for lag in (1, 2, 3, 4))]
    assert np.abs(np.corrcoef(rows) - np.eye(7)).max() < 4 / COUNT**0.5


def test_a_seed_repeats_a_run_and_nothing_compiles_again():
    draw = refuse.jit(lambda rng: rng.normal(size=9))
    first = [draw(rng) for rng in [np.random.default_rng(5)] * 3]
    before, rng = refuse.cache_info(), np.random.default_rng(5)
    draw.profile(rng)
    assert_same([draw(rng) for _ in range(3)], first, rtol=0)
    assert len({x.tobytes() for x in first}) == 3 and refuse.cache_info().traces == before.traces


@pytest.mark.parametrize("shape", [(64, 48), (33, 7), (10, 6), ()])
@pytest.mark.parametrize(
    "on",
    [
        "sim",
        "cpu",
        *(
            pytest.param(x, marks=getattr(pytest.mark, y))
            for x, y in [("cuda", "gpu"), ("webgpu", "webgpu")]
        ),
    ],
)
def test_every_device_and_every_plan_draws_the_same(shape, on):
    def draw(rng):
        x, y = (rng.random(shape, np.float32) for _ in "xy")
        return x, (x.T + y.T).reshape(-1)[1:], np.max(y, axis=tuple(range(len(shape)))[:1])

    assert_same(drawn(draw, 3, on), draw(Draws(np.random.default_rng(3))), rtol=0)


def test_dropout_a_residual_and_a_norm_are_one_kernel_that_uses_every_word():
    def block(x, residual, rng):
        dropped = np.where(rng.random(x.shape, np.float32) < 0.9, x / 0.9, 0)
        return nn.layer_norm(residual + dropped, x.shape[-1])

    x = Spec((4096, 1024), "f4")
    plan = refuse.jit(block).plan(x, x, np.random.default_rng(0), arch="sm_90a")
    (kernel,) = plan.kernels
    assert plan.bytes_moved == plan.min_bytes
    elements = 4096 * 1024 // (kernel.grid[0] * kernel.block[0])  # of a thread
    assert 0 < kernel.ptx.count("mul.hi") + kernel.ptx.count("mul.wide") <= 20 * elements // 4 + 8


def test_parameters_may_be_traced_and_differentiated():
    def loss(mean, scale, rng):
        return (rng.normal(mean, scale, (COUNT, 2)) ** 2).mean()

    gradient = refuse.jit(refuse.grad(loss, (0, 1)))
    found = gradient(np.array([1.0, -2.0]), 3.0, np.random.default_rng(0))
    assert [*found[0], found[1]] == pytest.approx([1, -2, 6], abs=0.1)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda rng: rng.permutation(5), "Generator.permutation"),
        (lambda rng: rng.random(3, np.float16), "float32 or float64"),
        (lambda rng: rng.random(-1), "negative"),
        (lambda rng: rng.normal(0, -1), "scale < 0"),
        (lambda rng: rng.normal(np.zeros(3), 1, 2), "do not fit"),
        (lambda rng: rng.integers(3, 3), "low >= high"),
        (lambda rng: rng.integers(300, dtype="u1"), "out of bounds"),
        (lambda rng: 1 if rng.random() < 0.5 else 0, "truth value"),
    ],
)
def test_a_mistake_gets_a_clear_error(draw, message):
    with pytest.raises(refuse.RefuseError, match=message):
        drawn(draw)


def test_a_file_cannot_take_a_generator(tmp_path):
    with pytest.raises(refuse.RefuseError, match="rng is a Generator"):
        refuse.jit(lambda rng: rng.random(3)).export(tmp_path / "f", np.random.default_rng(0))


def test_a_single_draw_is_weak_as_a_python_float_is():
    def jitter(x, rng):
        return x * rng.uniform(0.9, 1.1), x + (1 - rng.random()) * 2, x * rng.normal(size=())

    x = np.ones(3, np.float32)
    ours, theirs = (f(x, np.random.default_rng(0)) for f in (refuse.jit(jitter), jitter))
    assert [y.dtype for y in ours] == [y.dtype for y in theirs]
