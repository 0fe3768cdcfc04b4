"""A float64 that is an accident runs in f32, and one that is meant is refused."""

import numpy as np
import pytest

import refuse
from refuse.errors import DTypeError
from tests.support import assert_same
from tests.support.webgpu import within_defaults

X = np.random.default_rng(0).uniform(-2, 2, (6, 6)).astype(np.float32)
N = np.arange(36, dtype=np.int32).reshape(6, 6)
DEVICES = ["sim", pytest.param("webgpu", marks=pytest.mark.webgpu)]


def in_place(x):
    y = x.copy()
    y *= np.sqrt(2)
    return y


ACCIDENTS = {
    "a NumPy scalar": lambda x: 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * x)),
    "a where of literals": lambda x: x * np.where(x > 0, 1.0, 0.1),
    "a mask of infinities": lambda x: refuse.nn.softmax(x + np.where(np.tri(6) > 0, 0, -np.inf)),
    "a bool and a float": lambda x: (x > 0) * 0.5,
    "integer literals": lambda x: x * np.where(x > 0, 1, -1) + np.where(N % 3, 0, -10000),
    "a mask of NaN": lambda x: x * np.where(N % 3, 1, np.nan),
    "masks in sums": lambda x: x * (2 * (x > 1) - 1) + (1 - (x > 0)) * -1e9,
    "a comparison": lambda x: x > np.float64(0.25),
    "halves": lambda x: x.astype(np.float16) / np.sqrt(2),
    "reductions": lambda x: (x / np.sqrt(6)).var(0).cumsum(),
    "products": lambda x: np.einsum("ij,jk", (x @ x.T / np.sqrt(6)) @ x, x),
    "joins": lambda x: np.pad(np.concatenate([x, x * np.e ** np.float64(1)]), 1)[[0, 3, 9]],
    "bounds": lambda x: np.clip(x, -np.log(2), np.log(2)),
    "a write": in_place,
    "integers": lambda x: (x * np.sqrt(2)).astype(np.int64),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ACCIDENTS)
def test_an_accident_keeps_its_dtype(name, device):
    assert_same(within_defaults(ACCIDENTS[name], device)(X), ACCIDENTS[name](X), 1e-4, 1e-6)


@pytest.mark.parametrize("device", DEVICES)
def test_a_scalar_argument_may_be_float64(device):
    def fn(x, scale):
        return x * np.sqrt(scale), x / np.sqrt(x.shape[0])

    jitted = within_defaults(fn, device)
    for rows, scale in [(6, 2.0), (5, 3.0), (4, np.float64(0.1)), (3, 7.0)]:
        assert_same(jitted(X[:rows], scale), fn(X[:rows], scale), 1e-6)


@pytest.mark.parametrize("device", DEVICES)
def test_float64_moves_whole_and_converts(device):
    def fn(x, t):
        numbers = (
            np.where(N > 9, x, 1e300),
            np.where(N > 9, x, 0.1),
            np.pad(x, 1, constant_values=t),
        )
        return x.T[::-1], *numbers, x.astype(np.float32) * 2, x[N % 6]

    x = np.random.default_rng(0).standard_normal((6, 6))
    assert_same(within_defaults(fn, device)(x, 0.3), fn(x, 0.3), rtol=0)


MEANT = {
    "x is float64.*convert it first": (lambda x, n: x[::-1] + 1, X.astype(float)),
    "a captured array is float64": (lambda x, n: x * np.linspace(0, 1, 6), X),
    "float32 becomes float64": (lambda x, n: x.astype(np.float64) * np.sqrt(2), X),
    "and ask for no float64": (lambda x, n: x.sum(dtype=np.float64), X),
    "int32 becomes float64": (lambda x, n: x * n, X),
    "convert the int32 array": (lambda x, n: n / 2, X),
    "convert the int64 array": (lambda x, n: x / x.argmax(), X),
    "convert the uint32 array": (lambda x, n: x * ((x > 0).astype(np.uint32) - 1), X),
    "since int64 becomes": (lambda x, n: x * np.where(x > 0, 2**24 + 1, 0), X),
    "int8 becomes float64": (lambda x, n: n.astype(np.int8).var(), X),
    "uint8 becomes float64": (lambda x, n: n.astype(np.uint8) / 255, X),
    "a filled array": (lambda x, n: np.zeros_like(x, dtype=np.float64) + x, X),
    "captured array is float64": (lambda x, n: x[:, :2] + np.array([1e9, 1e9 + 1]), X),
    "1e.300 is beyond": (lambda x, n: x * np.float64(1e300), X),
}


def test_a_random_draw_is_told_to_be_float32():
    noisy = refuse.jit(lambda x, rng: x + rng.random(x.shape))
    with pytest.raises(DTypeError, match="(?s)a random draw is float64.*dtype=np.float32"):
        noisy.plan(X, np.random.default_rng(0), arch="webgpu")


@pytest.mark.parametrize("why", MEANT)
def test_true_float64_is_refused_with_its_line_and_a_cast(why):
    fn, x = MEANT[why]
    with pytest.raises(DTypeError, match=f"(?s){why}") as caught:
        refuse.jit(fn).plan(x, N, arch="webgpu")
    assert (caught.value.where.file, caught.value.where.line) == (
        __file__,
        fn.__code__.co_firstlineno,
    )
    assert "np.float32" in caught.value.hint


@pytest.mark.webgpu
def test_integers_of_64_bits_are_exact():
    def fn(x, n):
        best, large = x.argmax(1), n * np.int64(2**40 + 1)
        sums = (n + 2**30).sum(), (x > 0).sum(0), large.cumsum(1), large @ n
        return (
            *sums,
            x[best - 6],
            large // 7 % 1000,
            np.tril(x),
            np.take_along_axis(x, large % 6, 1),
        )

    assert_same(refuse.jit(fn, device="webgpu")(X, N), fn(X, N), rtol=0)
