"""A forced cut puts a boundary between the named work and what follows it."""

from functools import partial

import pytest

from refuse import ir
from refuse.errors import ArgumentError, Origin, located
from refuse.ir import pointwise
from refuse.passes.cuts import cut_after
from tests.support.graphs import array, check_pass, graph_of


def cut(where):
    return partial(cut_after, where=where)


def line(number, call=""):
    return located(Origin("model.py", number, call))


def test_a_cut_follows_each_op_of_that_name():
    once = pointwise("exp", array("x", 8))
    golden = """
        x: f32[8] = input
        v0: f32[8] = exp(x)
        v1: f32[8] = negative(v0)
        v2: f32[8] = exp(v1)
        v3: f32[8] = add(v2, v0)
        return v3
        =>
        x: f32[8] = input
        v0: f32[8] = exp(x)
        v1: f32[8] = copy(v0, boundary=True)
        v2: f32[8] = negative(v1)
        v3: f32[8] = exp(v2)
        v4: f32[8] = copy(v3, boundary=True)
        v5: f32[8] = add(v4, v1)
        return v5
    """
    check_pass(cut("exp"), graph_of(pointwise("exp", -once) + once), golden)


def test_a_loop_goes_by_numpys_name():
    total = ir.Reduce("add", ir.Scan("add", array("x", 4, 8), 1), (1,))
    golden = """
        x: f32[4, 8] = input
        v0: f32[4, 8] = scan(add, x, axis=1)
        v1: f32[4, 1] = reduce(add, v0, axes=[1])
        v2: f32[4, 1] = add(v1, f32(1.0))
        return v2
        =>
        x: f32[4, 8] = input
        v0: f32[4, 8] = scan(add, x, axis=1)
        v1: f32[4, 1] = reduce(add, v0, axes=[1])
        v2: f32[4, 1] = copy(v1, boundary=True)
        v3: f32[4, 1] = add(v2, f32(1.0))
        return v3
    """
    check_pass(cut("sum"), graph_of(total + 1), golden)


@pytest.mark.parametrize("where", [1, "centre"])
def test_a_line_or_a_function_stays_whole_with_the_views_inside_it(where):
    x = array("x", 4, 8)
    with line(1, "centre"):
        centred = x - ir.Reduce("maximum", x, (1,))
    with line(2):
        result = -centred
    golden = """
        x: f32[4, 8] = input
        v0: f32[4, 1] = reduce(maximum, x, axes=[1])
        v1: f32[4, 8] = expand(v0)
        v2: f32[4, 8] = subtract(x, v1)
        v3: f32[4, 8] = negative(v2)
        return v3
        =>
        x: f32[4, 8] = input
        v0: f32[4, 1] = reduce(maximum, x, axes=[1])
        v1: f32[4, 8] = expand(v0)
        v2: f32[4, 8] = subtract(x, v1)
        v3: f32[4, 8] = copy(v2, boundary=True)
        v4: f32[4, 8] = negative(v3)
        return v4
    """
    check_pass(cut(where), graph_of(result), golden)


def test_only_users_beyond_the_cut_read_the_stored_value():
    x = array("x", 8)
    with line(1):
        doubled = x * 2
        shifted = doubled + 1
    with line(2):
        result = shifted - doubled
    golden = """
        x: f32[8] = input
        v0: f32[8] = multiply(x, f32(2.0))
        v1: f32[8] = add(v0, f32(1.0))
        v2: f32[8] = subtract(v1, v0)
        return v2
        =>
        x: f32[8] = input
        v0: f32[8] = multiply(x, f32(2.0))
        v1: f32[8] = copy(v0, boundary=True)
        v2: f32[8] = add(v0, f32(1.0))
        v3: f32[8] = copy(v2, boundary=True)
        v4: f32[8] = subtract(v3, v1)
        return v4
    """
    check_pass(cut(1), graph_of(result), golden)


def test_a_cut_comes_before_a_view_that_leads_out():
    with line(1):
        grown = ir.Expand(-array("x", 8), (4, 8))
    with line(2):
        result = grown * 2
    golden = """
        x: f32[8] = input
        v0: f32[8] = negative(x)
        v1: f32[4, 8] = expand(v0)
        v2: f32[4, 8] = multiply(v1, f32(2.0))
        return v2
        =>
        x: f32[8] = input
        v0: f32[8] = negative(x)
        v1: f32[8] = copy(v0, boundary=True)
        v2: f32[4, 8] = expand(v1)
        v3: f32[4, 8] = multiply(v2, f32(2.0))
        return v3
    """
    check_pass(cut(1), graph_of(result), golden)


@pytest.mark.parametrize("where", ["tanh", "negative", "reshape", 2, 3])
def test_a_cut_that_would_part_nothing_is_an_error_that_lists_the_others(where):
    with line(1, "grow"):
        grown = ir.Reshape(pointwise("exp", array("x", 8)), (2, 4))
    with line(2):
        result = -grown
    with pytest.raises(ArgumentError, match="no later work reads a value made there") as caught:
        cut_after(graph_of(result), where)
    assert caught.value.hint == "name an op or a line, out of 'exp', 'grow', 1"
