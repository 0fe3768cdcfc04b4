"""A captured matrix that is a function of position becomes a formula, with the same bits."""

import numpy as np
import pytest

import refuse
from refuse import ir
from refuse.dtypes import BF16, F16, F32
from tests.support.graphs import traced

FORMULAS = {
    "causal": lambda i, j: j <= i,
    "strictly upper": lambda i, j: j > i,
    "shifted": lambda i, j: j <= i - 9,
    "window": lambda i, j: (j <= i) & (i - j < 7),
    "outside a band": lambda i, j: abs(i - j) > 5,
    "prefix": lambda i, j: (j <= i) | (j < 11),
    "blocks": lambda i, j: j // 8 == i // 8,
    "earlier blocks": lambda i, j: j // 6 <= i // 6,
    "falling": lambda i, j: i + j < 30,
    "steep": lambda i, j: j < 2 * i,
    "first columns": lambda i, j: (j < 9) & (i >= 0),
    "additive": lambda i, j: np.where(j <= i, 0, -np.inf).astype(BF16),
    "signed zeros": lambda i, j: np.where(j <= i, -0.0, 0.0).astype(F32),
    "ones": lambda i, j: (j <= i).astype(np.int8),
    "absolute distances": lambda i, j: 2 - abs(i - j),
    "distances": lambda i, j: j - i,
    "float distances": lambda i, j: (3 * (i - j) + 1).astype(F32),
}
DIAGONALS = {
    "decay": lambda i, j: 0.9 ** abs(i - j),
    "slopes": lambda i, j: (np.array([0.5, 0.1])[:, None, None] * (j - i)).astype(F16),
    "causal decay": lambda i, j: np.tril(0.9 ** abs(i - j)).astype(BF16),
    "masked slopes": lambda i, j: np.where(abs(i - j) < 3, 0.1 * (j - i), -np.inf),
    "negative zeros": lambda i, j: np.where(j <= i, 0.1 * (j - i), -0.0),
    "dilated": lambda i, j: (i - j) % 3 == 0,
    "negated distances": lambda i, j: -(j - i).astype(F32),
}
OTHERS = {
    "one flaw": lambda i, j: (j <= i) ^ ((i == 17) & (j == 3)),
    "a gap of the same count": lambda i, j: (j <= i) ^ ((i == 9) & ((j == 3) | (j == 15))),
    "a third value": lambda i, j: np.where((i == 5) & (j == 1), 2.0, j <= i),
    "products": lambda i, j: i * j,
    "curved": lambda i, j: j * j < 9 * i,
}
SHAPES = [(32, 32), (20, 47), (47, 20)]


def stored(make, shape, device):
    """How many of the matrix's elements a trace keeps, once the result is found right."""
    matrix = make(np.arange(shape[0])[:, None], np.arange(shape[1]))

    def picked(mask):
        return np.where(mask, matrix, matrix.dtype.type(1))

    mask = np.ones(matrix.shape, bool)
    assert np.asarray(refuse.jit(picked, device=device)(mask)).tobytes() == matrix.tobytes()
    return sum(x.size for x in traced(picked, mask).inputs[1:]) / matrix.size


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_stores_nothing(name, shape, device):
    assert stored(FORMULAS[name], shape, device) == 0


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", DIAGONALS)
def test_each_diagonal_is_stored_once(name, shape, device):
    assert stored(DIAGONALS[name], shape, device) == (sum(shape) - 1) / np.prod(shape)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", OTHERS)
def test_anything_else_is_stored_whole(name, shape):
    assert stored(OTHERS[name], shape, "sim") == 1


@pytest.mark.parametrize("shape", [(50, 50), (40, 70), (70, 40)])
@pytest.mark.parametrize("blank", [0.0, -0.0, -np.inf])
def test_a_band_keeps_its_bits(blank, shape, device):
    assert (
        stored(lambda i, j: np.where(abs(i - j - 2) < 9, np.sin(i * j), blank), shape, device) == 1
    )


@pytest.mark.parametrize(
    "multiply", [np.matmul, np.dot, np.inner, lambda x, y: np.einsum("ij,jk", x, y)]
)
def test_the_operand_of_a_product_is_stored(multiply):
    graph = traced(lambda x: multiply(x, np.tri(32, dtype=F32)), (32, 32))
    assert [x.size for x in graph.inputs] == [1024, 1024]


def test_a_number_assigned_through_a_mask_stores_nothing():
    def hide(x):
        x[..., ~np.tri(32, dtype=bool)] = -np.inf

    assert sum(isinstance(x, ir.Input) for x in traced(hide, (2, 32, 32)).live) == 1


def test_random_runs_are_never_changed():
    rng = np.random.default_rng(0)
    for _ in range(150):
        a, b, c, low, high = rng.integers(-20, 40, 5)
        run, rise = rng.integers(1, 30), rng.integers(-3, 4)

        def mask(i, j):
            end = np.clip(a + (i + b) // run * rise, min(low, high), max(low, high))  # noqa: B023
            return (j < end) & (j >= i + c - 30)  # noqa: B023

        assert stored(mask, tuple(rng.integers(16, 40, 2)), "sim") <= 1
