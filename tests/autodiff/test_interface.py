"""`grad`, `value_and_grad`, `vjp` and `stop_gradient`, inside and outside `jit`."""

from dataclasses import dataclass

import numpy as np
import pytest

import refuse
from refuse import Spec, grad, stop_gradient, value_and_grad, vjp
from tests.support import assert_same

X, Y = np.arange(1, 7, dtype="f4").reshape(2, 3), np.array([2, -1, 3], "f4")


def product(x, y):
    return (x * x * y).sum()


@pytest.mark.parametrize("wrap", [lambda f: f, refuse.jit], ids=["outside", "inside"])
def test_argnums_and_aux(wrap):
    assert_same(wrap(grad(product))(X, Y), 2 * X * Y)
    assert_same(wrap(grad(product, (1, 0)))(X, Y), ((X * X).sum(0), 2 * X * Y))
    assert_same(wrap(value_and_grad(product, -1))(X, Y), (product(X, Y), (X * X).sum(0)))
    both = value_and_grad(lambda x, *, y: (product(x, y), {"top": x.argmax()}), has_aux=True)
    (value, aux), found = wrap(both)(X, y=Y)
    assert_same((value, found), (product(X, Y), 2 * X * Y))
    assert aux == {"top": 5}


def test_a_gradient_nests_as_its_argument_does():
    @dataclass
    class Layer:
        w: np.ndarray
        unused: list
        heads: int = 4

    found = grad(lambda p: (p["layer"].w * p["scale"]).sum())(
        {"layer": Layer(X, [Y]), "scale": 2.0}
    )
    assert_same((found["layer"].w, *found["layer"].unused), (X * 0 + 2, Y * 0))
    assert (found["scale"], found["layer"].heads) == (21, None)


def test_gradients_nest_and_do_not_confuse_their_arguments(device):
    def outer(x):
        return x * grad(lambda y: x + y)(x)

    third = grad(grad(grad(np.sin)))
    found = refuse.jit(lambda x: (grad(outer)(x), third(x)), device=device)(np.array(0.5))
    assert found == pytest.approx((1, -np.cos(0.5)))


def test_vjp_outside_jit_keeps_its_own_copy():
    x = X.copy()
    (square, _), pull, aux = vjp(lambda x: ((x * x, x.sum()), x.max()), x, has_aux=True)
    x[...] = 0
    assert_same((square, aux), (X * X, np.float32(6)))
    assert_same(pull((X, 1.0)), 2 * X * X + 1)
    assert_same(pull((None, 2.0)), X * 0 + 2)


def test_outside_jit_it_sees_what_its_function_captures():
    scale = [1.0]
    gradient = grad(lambda x: x.sum() * scale[0])
    first, scale[0] = gradient(Y), 3.0
    assert (first.tolist(), gradient(Y).tolist()) == ([1] * 3, [3] * 3)


def test_stop_gradient_passes_values_alone():
    straight_through = lambda x: (x + stop_gradient(np.round(x) - x)).sum()  # noqa: E731
    assert_same(value_and_grad(straight_through)(Y / 4), (np.float32(1), np.ones(3, "f4")))
    assert stop_gradient({"x": X})["x"] is X


def test_a_write_into_a_differentiated_argument_reaches_it():
    def function(x, i):
        x[i] = 0
        return (x * x).sum()

    x = Y.copy()
    assert_same(
        (grad(function)(x, np.array([1])), x), (np.float32([4, 0, 6]), np.float32([2, 0, 3]))
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_16_bit_gradient_is_summed_in_float32(dtype, device):
    def loss(table, bias, i):
        return (table[i] + bias).astype(np.float32).sum()

    args = np.zeros((2, 4), dtype), np.zeros(4, dtype), np.zeros(3072, int)
    table, bias = refuse.jit(grad(loss, (0, 1)), device=device)(*args)
    assert_same((table, bias), (np.array([[3072] * 4, [0] * 4], dtype), np.full(4, 3072, dtype)), 0)


def test_one_trace_serves_many_sizes_and_can_be_exported(tmp_path):
    def loss(w, x):
        return refuse.nn.log_softmax(x[1:] @ w)[:, 0].mean()

    jitted, w = refuse.jit(grad(loss)), X.T / 8
    jitted.export(tmp_path / "f", w, Spec((refuse.Dim("n", min=2, max=40), 3), "f4"), arch="cpu")
    for n in (5, 9, 30):
        x = np.random.default_rng(n).random((n, 3), np.float32)
        expected = x[1:].T @ ([1, 0] - refuse.nn.softmax(x[1:] @ w)).astype("f4") / (n - 1)
        assert_same((jitted(w, x), refuse.load(tmp_path / "f")(w, x)), (expected, expected))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: grad(np.sin)(X),
            r"float scalar, and the function returns float32 of shape \(2, 3",
        ),
        (lambda: grad(np.argmax)(X), "returns int64"),
        (lambda: grad(lambda x: (x.sum(), x))(X), "returns a tuple"),
        (lambda: grad(np.sum)(X.astype(int)), "argument 0 is int64"),
        (lambda: grad(lambda p: p["n"] * 1.0)({"n": 3}), r"argument 0\['n'\] is int64"),
        (lambda: grad(len)("text"), "is a str"),
        (lambda: grad(np.sum, 1)(X), "has 1 positional"),
        (lambda: grad(product, (0, -2))(X, Y), "twice"),
        (lambda: grad(np.sum, "x"), "argnums must be"),
        (lambda: grad(np.sum, has_aux=True)(X), "must return a pair"),
        (lambda: grad(3), "of a function"),
        (lambda: vjp(np.sin, X)[1](Y), "cotangent of shape"),
        (lambda: vjp(np.sin, X)[1]((X, X)), "must nest"),
    ],
)
def test_a_mistake_gets_a_clear_error(call, message):
    with pytest.raises(refuse.RefuseError, match=message):
        call()


def test_a_constant_can_be_differentiated_by():
    def slopes(x):
        power, gate = (lambda n: (x**n).sum()), (lambda c: (1 / (c + np.exp(x))).sum())
        return grad(power)(2.0), grad(gate)(np.ones_like(x)), grad(grad(power))(2.0)

    x = X.astype(float)
    expected = (x * x * np.log(x)).sum(), -((1 + np.exp(x)) ** -2), ((x * np.log(x)) ** 2).sum()
    assert_same(refuse.jit(slopes)(x), expected)


def test_a_pull_outside_jit_has_the_draws_and_the_attributes_of_its_call():
    class Layer:
        def __init__(self):
            self.rng, self.gain, self.calls = (
                np.random.default_rng(0),
                np.full(64, 2.0),
                np.zeros(1),
            )

        def __call__(self, x):
            self.calls += 1
            return x * self.gain * (self.rng.random(64) < 0.5)

    layer, ones = Layer(), np.ones(64)
    y, pull = vjp(layer, ones)
    layer.gain[:] = 5
    assert_same((*pull(ones), *pull(ones), layer.calls), (y, y, np.ones(1)))


def test_a_write_by_another_name_is_refused():
    def outer(x):
        def function(own):
            x[0] = 5
            return own.sum()

        return grad(function)(x)

    with pytest.raises(refuse.RefuseError, match="by another name"):
        refuse.jit(outer)(Y.copy())


def test_what_is_left_out_makes_no_nan():
    x = np.array([1, np.nan, 3])
    assert_same(grad(np.nanvar)(x), np.array([-1.0, 0, 1]))
    assert grad(np.sinc)(0.0) == 0
    p = np.array([0.5, 1, 2])
    assert_same(grad(lambda w, p: (w * np.log(1 - p[p < 1])).sum())(np.array(2.0), p), np.log(0.5))
