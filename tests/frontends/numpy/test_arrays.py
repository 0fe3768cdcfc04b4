"""Views, indexing, reductions, products and creation, compared with NumPy."""

import numpy as np
import pytest

from refuse import ir
from refuse.dtypes import BF16, F16, F32, SHORT_NAMES
from refuse.errors import RefuseError
from refuse.graph import formulas
from tests.support.interpreter import Interpreted, assert_same, check, evaluate, run


def function(source):
    """`x` is (2, 3, 4), `m` is (4, 5), `v` is (4,), and `i` holds 3 indices into any axis."""
    return eval(f"lambda x, m, v, i: ({source},)")


def arguments(dtype=F32):
    rng = np.random.default_rng(0)
    arrays = [rng.uniform(0.5, 3.5, shape).astype(dtype) for shape in [(2, 3, 4), (4, 5), (4,)]]
    return [*arrays, np.array([1, -2, 0], np.int32)]


MOVES = [
    "x.T, x.mT, x.transpose(1, 0, 2), x.transpose((2, 0, 1)), np.transpose(x, axes=(0, -1, 1))",
    "x.swapaxes(0, -1), np.moveaxis(x, [0, 1], [-1, 0]), np.rollaxis(x, 2), v[0].T",
    "x.reshape(-1, 6), x.reshape((4, 6), order='F'), np.reshape(x.T, 24), v[:1].reshape(())",
    "x.ravel(), x.T.ravel(), x.flatten('F'), np.ravel(x[:, ::2])",
    "v[0].ravel(), x[:0].reshape(5, 0)",
    "x[:1].squeeze(), np.squeeze(x[:1, :1], 1), np.expand_dims(x, (0, -1)), np.atleast_3d(v)",
    "*np.atleast_2d(v, 3), np.broadcast_to(v, (2, 4)), *np.broadcast_arrays(x, v, 2.0)",
    "np.flip(x), np.flip(x, (0, 2)), np.flipud(m), np.fliplr(m)",
    "*np.split(x, 2, -1), *np.split(m, [1, 3, 9], 1), *np.array_split(m, 3, 1), *np.hsplit(v, 2)",
    "*np.vsplit(m, 2), *np.dsplit(x, [1]), *np.unstack(x, axis=1), *x, len(x)",
    "m.diagonal(), m.diagonal(2), m.diagonal(-3), m.diagonal(7), np.diagonal(x, 1, 2, 0)",
    "np.diag(v), np.diag(v, 2), np.diag(v, -1), np.diag(m, 1)",
    "np.lib.stride_tricks.sliding_window_view(m, (2, 3))",
    "np.lib.stride_tricks.sliding_window_view(x, 4, -1)",
    "np.concatenate([x, x[:, :0], x[:, 1:]], 1), np.concatenate([m, v], None), np.concat(x)",
    "np.concatenate([v, [1, 2]]), np.append(m, v), np.concatenate([v, i], dtype='f8')",
    "np.stack([m, m + m], -1), np.hstack([m, m]), np.hstack([v, v[0]]), np.vstack([m.T, v])",
    "np.dstack([m, m]), np.column_stack([v, m]), *np.meshgrid(v, i)",
    "np.roll(x, 5), np.roll(x, (-1, 6), (1, 2)), np.roll(m, 1, (0, 0)), np.roll(x[:0], 2, 0)",
    "np.tile(v, 3), np.tile(m, (2, 1, 2)), np.tile(x, 0), np.tile(v[0], 2)",
    "np.repeat(m, 2), x.repeat(3, 1), x.repeat([2, 0, 1], 1), v.repeat(0), np.repeat(v[0], 2)",
    "np.tril(x), np.triu(m, 1), np.tril(m, -2), np.triu(v)",
    "np.pad(m, 1), np.pad(m, (1, 2), constant_values=3), np.pad(v, 2, constant_values=v[0])",
    "np.pad(m, ((1, 2), (3, 0)), constant_values=((1, 2), (3, 4))), np.pad(m[:0], 1)",
    "x[1], x[-1, 2, 3], x[..., None, 1], x[:, ::-2, 1:9:2], x[5:], x[()], x[1, 1, 1, ...]",
    "x[i], x[:, i], x[i, :, i], x[:, i, i], x[0, :, i], x[i[:, None], i], x[None, i, ..., 0]",
    "x[i[0]], x[:, i[1], 1:], x[i[0], :, i], x[[1, 0], 1], x[[]], x[[i[0], i[1]]], x[i[0, ...]]",
    "x[np.array([True, False])], x[:, np.eye(3, 4, dtype=bool)], x[True], x[:, False]",
    "np.take(x, i), x.take(i, -1), x.take(1, 1), np.take(m, [[0, 3]], 0), np.take(v, i[0])",
    "v.take(i * 7, mode='wrap'), v.take(i * 7, mode='clip')",
    "np.take(np.asarray([5, 6], like=x), i)",
    "np.take_along_axis(x, x.argmax(1, keepdims=True), 1), np.take_along_axis(m, i[None], 1)",
    "np.take_along_axis(m, i, None), m[np.arange(3), i]",
    "np.zeros_like(x), np.ones_like(x, 'i2'), np.full_like(x, 2.5, shape=3), np.full_like(x, v)",
    "np.zeros(3, like=x), np.ones((2, 1), 'f2', like=x), np.full(2, 7, like=x)",
    "x.copy(), np.copy(m)",
    "np.eye(3, 4, 1, like=x), np.tri(3, like=x), np.identity(2, 'i1', like=x)",
    "np.arange(5, like=x), np.arange(9, -3, -4, dtype='i1', like=x), np.arange(0, like=x)",
    "np.arange(0, 1, 0.3, like=x), np.arange(3, 9, dtype='f4', like=x)",
    "np.arange(1, 5, step=2, like=x)",
    "np.array([v, v], like=x), np.array([[v[0], 1]], like=x), np.ascontiguousarray(m.T, like=x)",
    "np.shape(x), np.ndim(x), np.size(x, 1), x.nbytes, np.zeros(1, np.result_type(x, 1))",
]

SUMS = [
    "x.sum(), x.sum(1), np.sum(x, (0, -1), keepdims=True), x.sum(()), x[:0].sum(0), v[0].sum(0)",
    "x.prod(0), v.prod(), x[:0].prod(0), x.sum(0, dtype='f8'), x.sum(0, dtype=x.dtype)",
    "x.sum(1, where=v > 2, initial=1), x.max(0, where=x > 2, initial=1), x[:0].min(0, initial=3)",
    "x.max(), np.amin(x, 1), x.argmax(), x.argmin(1), x.argmax(keepdims=True), v[0].argmax()",
    "x.any(1), (x > 1).all(), x[:0].all(0), np.count_nonzero(x > 2, 1), m.trace(1)",
    "x.mean(), x.mean((0, 2), keepdims=True), x.mean(1, dtype='f8'), x.mean(1, where=v < 9)",
    "x.cumsum(), np.cumsum(x, 1), v.cumprod(), np.cumulative_sum(m, axis=1, include_initial=True)",
    "np.add.reduce(x), np.maximum.accumulate(x, 2), np.logical_and.accumulate(x > 1)",
    "np.fmax.reduce(m, 1), np.logical_xor.reduce(x > 2, None), np.bitwise_and.reduce(i)",
    "np.linalg.norm(x), np.linalg.norm(x, axis=1, keepdims=True), np.linalg.norm(m, 'fro')",
    "*(np.linalg.norm(x, order, -1) for order in (0, 1, 2, 3, -1, np.inf, -np.inf))",
    "x @ m, v @ m, x @ v, v @ v, x @ x.mT, x[:, None] @ x.mT, v @ x.mT, m[:0].T @ m[:0]",
    "x @ m[None, None], x[:, :1] @ x.mT[..., :1], np.vecdot(x, v), np.vecdot(m, m, axis=0)",
    "x.dot(m), np.dot(v, v), np.dot(x, x.mT), np.dot(v[0], m), np.inner(x, v), np.vdot(m, m)",
    "np.outer(v, m), np.tensordot(x, m, 1), np.tensordot(x, x, ([0, 2], [0, 2]))",
]

NOT_FOR_BFLOAT16 = [  # ml_dtypes has no einsum, and rounds each step of a variance
    "x.var(), x.std(1, ddof=1), np.var(m, 0, correction=1), x.var(0, where=v < 9), x[:1].var(0)",
    "x.var(1, mean=x.mean(1, keepdims=True)), np.nanstd(m, 1, ddof=1), np.nanmean(m, 0)",
    "np.average(x, 1), np.average(x, -1, v), np.average(x, (2, 1), m[:, :3])",
    "np.average(m, None, m)",
    "np.einsum('bij,jk->bik', x, m), np.einsum('bij,bkj->kbi', x, x), np.einsum('j,j', v, v)",
    "np.einsum('...j,jk', x, m), np.einsum('bij,bij->bi', x, x), np.einsum('i,jk->kij', v, m)",
    "np.einsum('ii', m[:, :4]), np.einsum('ii->i', m[:, :4]), np.einsum('bij->jb', x)",
    "np.einsum('bij,jk,j->b', x, m, v), np.einsum('bij,bij->j', x, x[:1, :, :1])",
]


@pytest.mark.parametrize("source", MOVES)
def test_moving_elements(source):
    for dtype in (F32, np.int8):
        check(function(source), *arguments(dtype))


@pytest.mark.parametrize("source", SUMS + NOT_FOR_BFLOAT16)
def test_reductions_and_products(source):
    for dtype in SHORT_NAMES:
        if dtype != BF16 or source in SUMS:
            check(function(source), *arguments(dtype), note=str(dtype))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_reductions_that_skip_nan():
    x = np.array([[1, np.nan, 3], [np.nan] * 3, [np.nan, 2, np.nan]], F32)
    for fn in (np.nansum, np.nanprod, np.nanmax, np.nanmin, np.nanmean, np.nanvar):
        check(lambda x, fn=fn: fn(x, 1), x)
    check(lambda x: np.nanstd(x, 1, ddof=1), x)


@pytest.mark.parametrize("mode", ["edge", "wrap", "reflect", "symmetric"])
def test_padding_of_any_width(mode):
    for n in (1, 2, 3, 5):
        widths = [(0, 1), (1, 0), (n - 1, n - 1), (n, n), (2, 13), (11, 1)]
        x = np.arange(2.0 * n).reshape(2, n)
        check(lambda x, widths=widths: [np.pad(x, width, mode) for width in widths], x)


def random_key(rng, shape):
    key = []
    for n in shape:
        start, stop = (int(k) for k in rng.integers(-n - 1, n + 2, 2))
        options = [
            slice(None),
            slice(start, None, int(rng.choice([1, 2, -1, -3]))),
            slice(start, stop),
            int(rng.integers(-n, n)),
            rng.integers(-n, n, 2),
            rng.integers(-n, n, (3, 1)),
        ]
        key.append(options[rng.integers(len(options))])
    if rng.random() < 0.4:
        start = rng.integers(len(key) + 1)
        key[start : start + rng.integers(3)] = [...]
    if rng.random() < 0.4:
        key.insert(rng.integers(len(key) + 1), None)
    return tuple(key)


def test_random_keys_read_and_write():
    rng = np.random.default_rng(1)
    x = rng.random((4, 3, 5, 2))
    for _ in range(300):
        key = random_key(rng, x.shape)

        def fn(x, new, key=key):
            old = x[key].copy()
            x[key] = new
            x[key] += 1
            return old

        check(fn, x, rng.random(x[key].shape), note=str(key))


MISTAKES = [
    "x + m",
    "x @ x",
    "v @ 2",
    "np.dot(m, m)",
    "x.sum(3)",
    "x.sum((0, 0))",
    "x[:0].max(0)",
    "x[:0].argmax()",
    "x.max(where=x > 1)",
    "x.reshape(5, -1)",
    "x.T.reshape(-1, copy=False)",
    "x.transpose(0, 1)",
    "x.swapaxes(0, 5)",
    "x.squeeze(0)",
    "x[2]",
    "x[0, 0, 0, 0]",
    "x[..., ...]",
    "x[[0, 2]]",
    "x[[0, 1], [0, 1, 2]]",
    "x[1.5]",
    "x[v]",
    "x[::0]",
    "x[np.ones(3, bool)]",
    "np.take(v[:0], i)",
    "np.take(v, [4])",
    "np.take_along_axis(x, i, 0)",
    "np.broadcast_to(x, (3, 4))",
    "np.concatenate([x, m])",
    "np.stack([v, i])",
    "np.split(m, 2, 1)",
    "np.pad(v, -1)",
    "np.pad(v[:0], 1, 'edge')",
    "np.repeat(v, -1)",
    "np.einsum('ij,jk', m, m)",
    "np.einsum('ij->k', m)",
    "np.einsum('i', m)",
    "np.tensordot(x, m, 2)",
    "np.add(v, v, out=i)",
    "x.astype('i4', casting='safe')",
    "i + 2**40",
    "i**-1",
    "len(v[0])",
]


@pytest.mark.parametrize("source", MISTAKES)
def test_errors_derive_from_numpys(source):
    fn = function(source)
    with pytest.raises((TypeError, ValueError, IndexError, OverflowError)) as numpys:
        fn(*arguments())
    public = next(kind for kind in numpys.type.__mro__ if "._" not in kind.__module__)
    with pytest.raises(TypeError if "UFunc" in numpys.type.__name__ else public) as ours:
        Interpreted(fn, *arguments())
    assert isinstance(ours.value, RefuseError)
    assert __file__ in str(ours.value) or "interpreter.py" in str(ours.value)


def test_statistics_of_halves_are_not_rounded_early():
    x = np.full(70001, 300, F16)
    assert_same(run(lambda x: (x.mean(), x.var()), x), (F16.type(300), F16.type(0)))
    assert Interpreted(np.mean, x).trace.graph.outputs[0].node.source.op == "demote"


def test_the_shared_variance_builder():
    m = arguments(F16)[1]
    source = ir.Input(m.shape, F16, (5, 1))
    graph = ir.Graph((source,), (ir.Output(formulas.variance(source, (1,), correction=1)),))
    assert_same(evaluate(graph, [m]), [m.var(1, ddof=1, keepdims=True)])


def test_a_batch_times_one_matrix_is_one_product():
    nodes = Interpreted(function("x @ m"), *arguments()).nodes
    assert [node.shape for node in nodes if isinstance(node, ir.Matmul)] == [(6, 5)]


def test_int8_products_can_accumulate_in_int32():
    a = np.full((3, 200), 100, np.int8)
    check(lambda a: np.matmul(a, a.T, dtype=np.int32), a)


def test_an_arange_index_needs_no_lookup():
    traced = Interpreted(function("m[np.arange(3), i]"), *arguments())
    assert isinstance(traced.trace.graph.outputs[0].node.indices[0], ir.Iota)
