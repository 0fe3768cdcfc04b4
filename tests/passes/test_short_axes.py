"""Which reductions and products are written out, and as what."""

from functools import partial

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from refuse import Spec, ir
from refuse.kernel.target import H100
from refuse.passes.short_axes import unroll_short_axes
from refuse.passes.simplify import simplify
from tests.support.graphs import check_left_alone, check_pass, traced

unroll = partial(unroll_short_axes, target=H100)


def graph(fn, *arguments):
    return simplify(traced(fn, *arguments))


def loops(fn, *arguments):
    left = unroll(graph(fn, *arguments)).live
    return [type(node).__name__ for node in left if isinstance(node, ir.LOOPS)]


def test_a_short_maximum_is_pointwise():
    golden = """
        x: f32[50, 2] = input
        v0: f32[50, 1] = reduce(maximum, x, axes=[1])
        v1: f32[50] = reshape(v0)
        return v1
        =>
        x: f32[50, 2] = input
        v0: f32[50, 1] = slice(x, starts=[0, 0], steps=[1, 1])
        v1: f32[50, 1] = slice(x, starts=[0, 1], steps=[1, 1])
        v2: f32[50, 1] = maximum(v0, v1)
        v3: f32[50] = reshape(v2)
        return v3
    """
    check_pass(unroll, graph(lambda x: x.max(1), (50, 2)), golden)


def test_a_sum_of_products_starts_from_zero_and_can_form_fmas():
    golden = """
        x: f32[50, 2] = input
        y: f32[50, 2] = input
        v0: f32[50, 2] = multiply(x, y)
        v1: f32[50, 1] = reduce(add, v0, axes=[1])
        v2: f32[50] = reshape(v1)
        return v2
        =>
        x: f32[50, 2] = input
        y: f32[50, 2] = input
        v0: f32[50, 1] = slice(x, starts=[0, 0], steps=[1, 1])
        v1: f32[50, 1] = slice(x, starts=[0, 1], steps=[1, 1])
        v2: f32[50, 1] = slice(y, starts=[0, 0], steps=[1, 1])
        v3: f32[50, 1] = slice(y, starts=[0, 1], steps=[1, 1])
        v4: f32[50, 1] = multiply(v0, v2)
        v5: f32[50, 1] = multiply(v1, v3)
        v6: f32[50, 1] = add(f32(0.0), v4)
        v7: f32[50, 1] = add(v6, v5)
        v8: f32[50] = reshape(v7)
        return v8
    """
    check_pass(unroll, graph(lambda x, y: (x * y).sum(1), (50, 2), (50, 2)), golden)


@pytest.mark.parametrize(
    "fn, arguments",
    [
        (lambda x: x.argmin(1), [(50, 8)]),
        (lambda x: sliding_window_view(x, (7, 7)).sum((2, 3)), [(50, 50)]),
        (lambda x: x / np.linalg.norm(x, axis=1, keepdims=True), [(50, 3)]),
        (lambda x, y: ((x[:, None] - y) ** 2).sum(2), [(90, 20), (90, 20)]),
        (np.matmul, [(50, 3), (3, 3)]),
        (np.matmul, [(50, 4, 4), (50, 4, 4)]),
    ],
)
def test_no_loop_is_left(fn, arguments):
    assert loops(fn, *arguments) == []


@pytest.mark.parametrize(
    "fn, arguments",
    [
        (lambda x: x.sum(1), [(50, 9)]),
        (lambda x: x - x.sum(1, keepdims=True), [(50, 8)]),
        (lambda x: sliding_window_view(x, 65).sum(1), [(500,)]),
        (lambda t, w: np.sin(t[:, None] * w).sum(1), [(500,), (64,)]),
        (lambda x, a, b: np.tanh(x @ a) @ b, [(500, 3), (3, 128), (128, 64)]),
        (np.matmul, [Spec((50, 8), "float16"), Spec((8, 40), "float16")]),
    ],
)
def test_a_loop_that_is_better_stays(fn, arguments):
    check_left_alone(unroll, graph(fn, *arguments))


def test_each_of_a_few_components_gets_a_sum():
    def forces(x):
        d = x - x[:, None]
        return (d * np.exp((d * d).sum(2, keepdims=True))).sum(1)

    assert loops(forces, (90, 3)) == ["Reduce"] * 3


def test_a_product_with_few_results_is_a_sum_unless_tensor_cores_take_it():
    assert loops(lambda x: x.T @ x, (900, 12)) == ["Reduce"]
    assert loops(lambda x: x.T @ x, Spec((900, 12), "float16")) == ["Matmul"]
