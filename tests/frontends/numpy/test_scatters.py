"""Writes through index arrays, traced slices and masks, against NumPy."""

import numpy as np
import pytest

import refuse
from refuse import Spec
from tests.support import assert_same

ROWS, COLUMNS, COUNT = 12, 8, 40
CASES = {}


def case(fn):
    CASES[fn.__name__] = fn
    return fn


def arguments(rows=ROWS, count=COUNT, dtype="f4", seed=0):
    rng = np.random.default_rng(seed)
    x, v = (rng.integers(1, 4, (n, COLUMNS)).astype(dtype) for n in (rows, count))
    return x, rng.integers(-rows, rows, count), v, np.array(3)


def check(fn, args, device):
    ours, theirs = ([a.copy() for a in args] for _ in range(2))
    found, expected = refuse.jit(fn, device=device)(*ours), fn(*theirs)
    assert_same(() if found is None else found, () if expected is None else expected)
    assert_same(tuple(ours), tuple(theirs))


@case
def add_rows(x, i, v, p):
    np.add.at(x, i, v)


@case
def last_assignment_wins(x, i, v, p):
    x[i] = v


@case
def add_once(x, i, v, p):
    x[i] += v


@case
def elements(x, i, v, p):
    np.subtract.at(x, (i, i % COLUMNS), v[:, 0])


@case
def columns_of_a_view(x, i, v, p):
    np.maximum.at(x.T[1::2], (slice(None), i), v.T[:4] * 1.5)


@case
def not_associative(x, i, v, p):
    np.divide.at(x, i, 2)


@case
def into_a_fresh_array(x, i, v, p):
    table = np.zeros_like(x)
    np.add.at(table, i.reshape(2, -1), v.reshape(2, -1, COLUMNS))
    return table, table.sum(0)


@case
def along_an_axis(x, i, v, p):
    np.put_along_axis(x, i[: len(x), None] % 3 + np.array([0, 1, 0]), v[: len(x), :3], 1)


@case
def flat(x, i, v, p):
    np.put(x[:, 2:], i * 9, v[0], mode="wrap")


@case
def counts(x, i, v, p):
    return np.bincount(i % 7, minlength=9), np.bincount(abs(i), v[:, 0], minlength=len(x) + 1)


@case
def traced_slices(x, i, v, p):
    before = x[p - 1 : p + 3].copy()
    x[p : p + 4, 1:] = v[:4, 1:]
    x[:, 2 * p - 6 : 2 * (p - 1) : 2] *= 2
    return before, x[p - 9 : p - 5].sum(0)


@case
def traced_integers(x, i, v, p):
    x[p[()]][1:5] += 1
    x[i[0], p] = 7
    x[2:4] = v[:2]
    x.reshape(-1, 2)[p * 2] = 9
    return x @ x.T


@case
def known_indices(x, i, v, p):
    x[[1, 5, 1]] = v[:3]
    x[[0, -1], [2, 3]] = 0


@case
def the_old_value_outlives_it(x, i, v, p):
    old = x.copy()
    x[i] = v
    return old - x


@case
def indexed_by_itself(x, i, v, p):
    i[i[:5]] = i[5:10]


@case
def from_a_part_of_itself(x, i, v, p):
    x[[4]] = np.concatenate([x[3:], x[:3]])[0]


@case
def after_other_writes(x, i, v, p):
    x *= 2
    np.minimum.at(x, i, v)
    x += 1


@case
def one_hot(x, i, v, p):
    hot = np.zeros(v.shape, bool, like=x)
    hot[np.arange(len(i)), i % COLUMNS] = True
    np.logical_or.at(hot, i % 5, v > 2)
    return hot


@case
def masks(x, i, v, p):
    x[x > 2] *= 2
    x[x < 2] = np.exp(v[: len(x)][x < 2]) + x[x < 2]
    v[i > 0] -= x[0]
    return x[x > 1.5].mean(), np.sum(v[i < 0] ** 2)


@pytest.mark.sanitize
@pytest.mark.parametrize("name", CASES)
def test_it_gives_numpys_result(name, device):
    check(CASES[name], arguments(), device)


@pytest.mark.parametrize("fn", [add_rows, last_assignment_wins, elements, into_a_fresh_array])
def test_sizes_may_vary(fn, device):
    jitted = refuse.jit(fn, device=device)
    for rows, count in (12, 40), (17, 6), (9, 66), (30, 90):
        (x, *args), expected = arguments(rows, count), arguments(rows, count)[0]
        assert_same(jitted(x, *args) or (), fn(expected, *args) or ())
        assert_same(x, expected)


@pytest.mark.parametrize("dtype", ["i1", "u8", "f2", "bfloat16", "f8"])
def test_any_dtype(dtype, device):
    check(add_rows, arguments(dtype=dtype), device)


@pytest.mark.parametrize("fn", [add_rows, last_assignment_wins])
def test_many_updates_with_long_runs(fn, device, monkeypatch):
    monkeypatch.setattr("refuse.graph.sorting.FEW", 64)
    monkeypatch.setattr("refuse.graph.sorting.CHUNK", 32)
    x, i, v, p = arguments(rows=300, count=1500)
    i[::2], i[1::8] = 5, -1
    check(fn, (x, i, v, p), device)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32"])
@pytest.mark.parametrize("shape", [(40,), (50, 3), (70_000,)])
@pytest.mark.parametrize("in_place", [False, True])
def test_integers_are_added_atomically(device, dtype, shape, in_place):
    def tally(counts, ids, amounts):
        counts = counts if in_place else counts * 2
        np.add.at(counts, ids, amounts)
        return counts

    rng = np.random.default_rng(0)
    ids = rng.integers(-40, 40, 3000)
    counts, amounts = (
        rng.integers(1 << 31, size=x).astype(dtype) for x in (shape, (3000, *shape[1:]))
    )
    assert "atomic" in refuse.jit(tally).plan(counts, ids, amounts, arch="sm_90a").explain()
    got = refuse.jit(tally, device=device)(counts.copy(), ids, amounts)
    assert (got == tally(counts, ids, amounts)).all()


def test_repeated_calls_give_the_same_bits(device):
    rng = np.random.default_rng(0)
    i, v = rng.integers(0, 5, 600), rng.standard_normal(600)
    count = refuse.jit(lambda i, v: np.bincount(i, v, 5), device=device)
    assert len({count(i, v).tobytes() for _ in range(3)}) == 1


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("count", [6, COUNT])
@pytest.mark.parametrize("fn", [add_rows, last_assignment_wins])
def test_an_index_out_of_range_touches_nothing(fn, count, device):
    x, i, v, p = arguments(count=count)
    i[[1, -1]], i[2] = (ROWS, -ROWS - 1), 0
    expected, is_valid = x.copy(), (i >= -ROWS) & (i < ROWS)
    fn(expected, i[is_valid], v[is_valid], p)
    with pytest.raises(IndexError):
        refuse.jit(fn, device=device)(x, i, v, p)
    assert_same(x, expected)


@pytest.mark.parametrize("start", [9, 12, -4, -13])
def test_a_slice_that_numpy_would_cut_short_is_out_of_range(start):
    def append(x, p):
        x[p : p + 4] = 1

    x = np.zeros(ROWS)
    with pytest.raises(IndexError):
        refuse.jit(append)(x, np.array(start, np.int32))
    assert not x.any()


def test_appending_to_a_cache_moves_only_what_is_new():
    def append(cache, k, p):
        for layer in range(2):
            cache[layer, :, :, p : p + 4] = k * layer

    k = Spec((8, 16, 4, 128), "f2")
    plan = refuse.jit(append).plan(Spec((2, 8, 16, 8192, 128), "f2"), k, Spec((), "i8"))
    assert plan.min_bytes == 3 * 8 * 16 * 4 * 128 * 2 + 8
    assert plan.bytes_moved < 2 * plan.min_bytes
    assert "in place" in plan.explain()


def test_one_update_for_each_row_fuses():
    def marked(x, labels):
        y = x * 2
        np.add.at(y, (np.arange(len(y)), labels), -1)
        return y.sum(1)

    assert len(refuse.jit(marked).plan(Spec((512, 300), "f4"), Spec((512,), "i4")).kernels) == 1


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x, i, v, p: x[:p], "length depends"),
        (lambda x, i, v, p: x[p : 2 * p], "length depends"),
        (lambda x, i, v, p: x[p : p + 13], "does not fit"),
        (lambda x, i, v, p: x[x > 0], "traced mask"),
        (lambda x, i, v, p: x[x > 0] + x[x > 1], "traced mask"),
        (lambda x, i, v, p: x[x > 0].max(), "traced mask"),
        (lambda x, i, v, p: np.bincount(i), "minlength"),
        (lambda x, i, v, p: np.add.at(i, i, 0.5), "convert the values"),
        (lambda x, i, v, p: np.add.at(np.zeros(5), i, 1), "like="),
        (lambda x, i, v, p: np.add.at(x, i, v[:3]), "broadcast"),
    ],
)
def test_what_cannot_work_says_why(fn, message):
    with pytest.raises(refuse.RefuseError, match=message):
        refuse.jit(fn)(*arguments())
