"""A write into an argument shrinks to the box that changes."""

import numpy as np
import pytest

from refuse import ir
from refuse.passes.writes import trim_writes
from tests.support.graphs import array, check_left_alone, check_pass, graph_of, traced


def test_a_write_to_the_first_rows_starts_at_the_origin():
    def fn(x, y):
        x[:2] = y

    golden = """
        x: f32[6, 8] = input
        y: f32[2, 8] = input
        v0: f32[4, 8] = slice(x, starts=[2, 0], steps=[1, 1])
        v1: f32[6, 8] = concat(y, v0, axis=0)
        write v1 over x
        =>
        x: f32[6, 8] = input
        y: f32[2, 8] = input
        v0: f32[4, 8] = slice(x, starts=[2, 0], steps=[1, 1])
        v1: f32[6, 8] = concat(y, v0, axis=0)
        v2: f32[2, 8] = slice(v1, starts=[0, 0], steps=[1, 1])
        write v2 over x at [0, 0]
    """
    check_pass(trim_writes, traced(fn, (6, 8), (2, 8)), golden)


def test_a_write_to_the_last_columns_starts_where_they_do():
    def fn(x, y):
        x[:, 5:] = y

    golden = """
        x: f32[6, 8] = input
        y: f32[6, 3] = input
        v0: f32[6, 5] = slice(x, starts=[0, 0], steps=[1, 1])
        v1: f32[6, 8] = concat(v0, y, axis=1)
        write v1 over x
        =>
        x: f32[6, 8] = input
        y: f32[6, 3] = input
        v0: f32[6, 5] = slice(x, starts=[0, 0], steps=[1, 1])
        v1: f32[6, 8] = concat(v0, y, axis=1)
        v2: f32[6, 3] = slice(v1, starts=[0, 5], steps=[1, 1])
        write v2 over x at [0, 5]
    """
    check_pass(trim_writes, traced(fn, (6, 8), (6, 3)), golden)


def test_a_write_to_the_middle_is_the_box_of_its_mask():
    def fn(x, y):
        x[1:3, 4:7] = y

    golden = """
        x: f32[6, 8] = input
        y: f32[2, 3] = input
        v0: bool[2, 3] = expand(bool(True))
        v1: bool[6, 8] = pad(v0, before=[1, 4], after=[3, 1], bool(False))
        v2: f32[6, 8] = pad(y, before=[1, 4], after=[3, 1], f32(0.0))
        v3: f32[6, 8] = where(v1, v2, x)
        write v3 over x
        =>
        x: f32[6, 8] = input
        y: f32[2, 3] = input
        v0: bool[2, 3] = expand(bool(True))
        v1: bool[6, 8] = pad(v0, before=[1, 4], after=[3, 1], bool(False))
        v2: f32[6, 8] = pad(y, before=[1, 4], after=[3, 1], f32(0.0))
        v3: f32[6, 8] = where(v1, v2, x)
        v4: f32[2, 3] = slice(v3, starts=[1, 4], steps=[1, 1])
        write v4 over x at [1, 4]
    """
    check_pass(trim_writes, traced(fn, (6, 8), (2, 3)), golden)


def test_several_writes_share_the_box_that_holds_them_all():
    def fn(x, y):
        x[12:] = y
        x[3:7] = y

    golden = """
        x: f32[16] = input
        y: f32[4] = input
        v0: f32[12] = slice(x, starts=[0], steps=[1])
        v1: f32[16] = concat(v0, y, axis=0)
        v2: bool[4] = expand(bool(True))
        v3: bool[16] = pad(v2, before=[3], after=[9], bool(False))
        v4: f32[16] = pad(y, before=[3], after=[9], f32(0.0))
        v5: f32[16] = where(v3, v4, v1)
        write v5 over x
        =>
        x: f32[16] = input
        y: f32[4] = input
        v0: f32[12] = slice(x, starts=[0], steps=[1])
        v1: f32[16] = concat(v0, y, axis=0)
        v2: bool[4] = expand(bool(True))
        v3: bool[16] = pad(v2, before=[3], after=[9], bool(False))
        v4: f32[16] = pad(y, before=[3], after=[9], f32(0.0))
        v5: f32[16] = where(v3, v4, v1)
        v6: f32[13] = slice(v5, starts=[3], steps=[1])
        write v6 over x at [3]
    """
    check_pass(trim_writes, traced(fn, (16,), (4,)), golden)


def test_a_write_with_steps_spans_its_first_and_last_elements():
    def fn(x):
        x[4:0:-2, 1::3] = 0

    (output,) = trim_writes(traced(fn, (6, 9))).outputs
    assert (output.corner, output.node.shape) == ((2, 1), (3, 7))


def test_a_write_to_a_part_after_one_to_the_whole_stays_whole():
    def fn(x):
        x += 1
        x[:2] = 0

    check_left_alone(trim_writes, traced(fn, (8,)))


NEAR_MISSES = {
    "the rest moves": lambda x, y: np.concatenate([y[:2], x[:6]]),
    "the rest runs backwards": lambda x, y: np.concatenate([y[:5], x[5:2:-1]]),
    "the rest has gaps": lambda x, y: np.concatenate([x[::2], y[:4]]),
    "the rest is another array's": lambda x, y: np.concatenate([-x[:2], y[2:]]),
    "the rest is a longer array's": lambda x, y: np.concatenate(
        [np.concatenate([x[:6], y[:4]])[:2], y[2:]]
    ),
    "the mask holds outside its box": lambda x, y: np.where(
        np.pad(y[:4] > 0, 2, constant_values=True), y, x
    ),
    "the argument is kept inside the box": lambda x, y: np.where(np.pad(y[:4] > 0, 2), x, y),
    "the mask has no box": lambda x, y: np.where(y > 0, y, x),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_value_that_may_differ_anywhere_is_written_whole(name):
    def fn(x, y):
        x[...] = NEAR_MISSES[name](x, y)

    check_left_alone(trim_writes, traced(fn, (8,), (8,)))


def test_a_changed_copy_is_returned_whole():
    def fn(x):
        y = x.copy()
        y[:2] = 0
        return y

    check_left_alone(trim_writes, traced(fn, (8,)))


def test_an_argument_that_overwrites_itself_has_no_box():
    x = array("x", 8)
    check_left_alone(trim_writes, graph_of(ir.Output(x, overwrites=x)))
