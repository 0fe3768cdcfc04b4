"""An einsum of three or more operands multiplies them in a good order."""

import numpy as np
import pytest

import refuse
from refuse import Dim, Spec, ir
from refuse.errors import ArgumentError
from tests.support import assert_same
from tests.support.interpreter import Interpreted, check

CASES = {
    "ij,jk,k": [(6, 7), (7, 8), (8,)],
    "ij,jk,kl,lm->mi": [(9, 2), (2, 9), (9, 2), (2, 9)],
    "...qd,...kd,...ke->...qe": [(2, 9, 3), (1, 9, 3), (9, 4)],
    "ab,bc,ca": [(3, 4), (4, 5), (5, 3)],
    "abc,ad,be,cf,def->": [(2, 3, 4), (2, 5), (3, 5), (4, 5), (5, 5, 5)],
    "ii,ij,,jk->k": [(3, 3), (3, 4), (), (1, 5)],
    "i,j,k->kji": [(2,), (3,), (4,)],
    "ij,jk,kl": [(3, 0), (0, 4), (4, 2)],
    "ab,bc,cd,de,ef,fg,g": [(3, 3)] * 6 + [(3,)],
}


def products(subscripts, shapes, optimize):
    """The sizes (m, k, n) of each product."""
    arrays = [np.ones(shape) for shape in shapes]
    nodes = Interpreted(lambda *xs: np.einsum(subscripts, *xs, optimize=optimize), *arrays).nodes
    return [(*x.a.shape, x.shape[-1]) for x in nodes if isinstance(x, ir.Matmul)]


@pytest.mark.parametrize("optimize", [False, True, "optimal", ("greedy", 1)], ids=str)
@pytest.mark.parametrize("subscripts", CASES)
def test_every_order_gives_numpys_values(subscripts, optimize):
    rng = np.random.default_rng(0)
    for dtype in ("float64", "int8", "bool"):
        arrays = [np.array(rng.integers(0, 4, shape)).astype(dtype) for shape in CASES[subscripts]]
        expected = np.einsum(subscripts, *arrays)
        traced = Interpreted(lambda *xs: np.einsum(subscripts, *xs, optimize=optimize), *arrays)
        assert_same(traced(*arrays), expected)


@pytest.mark.parametrize("optimize", [False, True, "greedy", "optimal", ("greedy", 1)], ids=str)
def test_the_thin_end_goes_first(optimize):
    assert products("ij,jk,kl", [(6, 7), (7, 8), (8, 2)], optimize) == [(7, 8, 2), (6, 7, 2)]
    assert products("ij,jk,kl", [(2, 8), (8, 7), (7, 6)], optimize) == [(2, 8, 7), (2, 7, 6)]


def test_a_path_is_followed():
    shapes, path = [(6, 7), (7, 8), (8, 2)], ["einsum_path", (0, 1), (0, 1)]
    assert products("ij,jk,kl", shapes, path) == [(6, 7, 8), (6, 8, 2)]
    arrays = [np.arange(float(m * n)).reshape(m, n) for m, n in shapes]
    for steps in [(0, 2), (1, 0)], [(1,), (0, 1, 2)]:
        given = ["einsum_path", *steps]
        check(lambda *xs, given=given: np.einsum("ij,jk,kl", *xs, optimize=given), *arrays)


@pytest.mark.parametrize("optimize", ["best", ["einsum_path", (0, 1)], ["einsum_path", (0, 7)]])
def test_a_wrong_path_is_refused(optimize):
    with pytest.raises(ArgumentError, match="no path for an einsum of 3 operands"):
        products("ij,jk,kl", [(2, 2)] * 3, optimize)


def chain(x, a, b):
    return np.einsum("ij,jk,kl", x, a, b)


def test_sizes_that_vary_get_the_order_that_suits_them(tmp_path):
    rng, jitted = np.random.default_rng(0), refuse.jit(chain)
    a, b = rng.normal(size=(2, 32, 32))
    any_rows = Spec((Dim("rows", max=999), 32), "f8")
    jitted.export(tmp_path / "chain.refuse", any_rows, a, b, arch="cpu")
    loaded = refuse.load(tmp_path / "chain.refuse")
    for rows in (2, 3, 500, 5, 600):
        x = rng.normal(size=(rows, 32))
        assert_same((jitted(x, a, b), loaded(x, a, b)), (x @ a @ b,) * 2)
        nodes = jitted.plan(x, a, b)._schedule.graph.nodes
        first = next(node for node in nodes if isinstance(node, ir.Matmul))
        assert first.shape == (min(rows, 32), 32)


def test_choosing_an_order_allocates_nothing():
    n = 2**20
    jitted = refuse.jit(lambda a, b, v: np.einsum("ij,jk,k", a, b, v, optimize=True))
    plan = jitted.plan(Spec((n, n), "f4"), Spec((n, n), "f4"), Spec(n, "f4"))
    assert plan.bytes_moved < 1.01 * plan.min_bytes
