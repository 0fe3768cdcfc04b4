"""Writes into arguments: how much is stored, what may share memory, and what cannot be kept."""

from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

import refuse
from tests.support import assert_same


def row(cache, new):
    cache[5] += new


def first_rows(cache, new):
    cache[:2] = new


def last_columns(cache, new):
    cache[:, -3:] *= new[:3]


def two_rows(cache, new):
    cache[7] = new
    cache[9] = cache[7] + cache[8]


def shifted(cache, new):
    cache[1:4, ::-2] = cache[:3, ::2] + new[0]


def with_a_result(cache, new):
    before = cache.sum(1)
    cache[3, 4:9] = new[:5]
    return before, cache.max(0)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("fn", [row, first_rows, last_columns, two_rows, shifted, with_a_result])
def test_a_write_to_a_slice_stores_little_more_than_it(fn, order, device):
    rng = np.random.default_rng(0)
    cache, new = rng.random((300, 128), np.float32).copy(order), rng.random(128, np.float32)
    expected, jitted = cache.copy(), refuse.jit(fn, device=device)
    assert_same(jitted(cache, new) or (), fn(expected, new) or ())
    assert_same(cache, expected)
    plan = jitted.plan(cache, new, arch="sm_90a")
    if fn is not with_a_result:
        assert plan.min_bytes <= plan.bytes_moved < cache.nbytes / 8


def test_interleaved_arguments_do_not_overlap():
    def add(x, y):
        x += y

    both = np.arange(200.0).reshape(100, 2)
    expected = both.sum(1)
    refuse.jit(add)(both[:, 0], both[:, 1])
    assert_same(both[:, 0], expected)
    with pytest.raises(ValueError, match="overlap in memory"):
        refuse.jit(add)(both[1:, 0], both[:-1, 0])


@pytest.mark.parametrize("nest, key", [({"w": np.ones(2)}, "w"), ([np.ones(2)], 0)])
def test_replacing_an_item_of_an_argument_is_refused(nest, key):
    def replace(nest):
        nest[key] = nest[key] * 2

    def update(nest):
        nest[key] *= 2

    with pytest.raises(refuse.RefuseError, match="would be lost"):
        refuse.jit(replace)(nest)
    refuse.jit(update)(nest)
    assert_same(nest[key], np.full(2, 2.0))


@pytest.mark.parametrize("wrap", [lambda y: SimpleNamespace(y=[y]), lambda y: deque([y])])
def test_a_traced_value_cannot_leave_inside_an_object(wrap):
    with pytest.raises(refuse.RefuseError, match="holds traced values"):
        refuse.jit(lambda x: wrap(x * 2))(np.ones(2))


def test_a_write_that_a_reduction_reads_shifted(device):
    def fn(table, column):
        table[1:, 0] += column
        return table[:-1].sum(1)

    table, column = np.zeros((31, 8), np.int32), np.arange(1, 31, dtype=np.int32)
    assert refuse.jit(fn, device=device)(table, column).tolist() == list(range(30))
    assert table[:, 0].tolist() == list(range(31))


def test_a_lost_write_to_an_attribute_names_a_line_of_the_users():
    class Model:
        def __init__(self):
            self.weight = np.ones(4)

        @refuse.jit
        def step(self, x):
            self.weight = self.weight - x

    with pytest.raises(refuse.RefuseError, match="would be lost") as caught:
        Model().step(np.ones(4))
    assert caught.value.where.file == __file__
