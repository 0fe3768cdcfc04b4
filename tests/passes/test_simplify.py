"""Each rule of `simplify`, and what comes near a rule and must stay."""

import math

import pytest

from refuse import ir
from refuse.dtypes import BOOL, F16, F32, F64, I8, I32, U8
from refuse.errors import Origin, located
from refuse.graph.build import cast, narrow
from refuse.ir import pointwise
from refuse.passes.simplify import simplify
from tests.support.graphs import array, check_left_alone, check_pass, graph_of

# Common subexpressions


def test_equal_work_is_done_once():
    x = array("x", 4, 8)
    first, second = (ir.Reduce("add", x * 2, (1,)) for _ in range(2))
    golden = """
        x: f32[4, 8] = input
        v0: f32[4, 8] = multiply(x, f32(2.0))
        v1: f32[4, 1] = reduce(add, v0, axes=[1])
        v2: f32[4, 8] = multiply(x, f32(2.0))
        v3: f32[4, 1] = reduce(add, v2, axes=[1])
        v4: f32[4, 1] = subtract(v1, v3)
        return v4
        =>
        x: f32[4, 8] = input
        v0: f32[4, 8] = multiply(x, f32(2.0))
        v1: f32[4, 1] = reduce(add, v0, axes=[1])
        v2: f32[4, 1] = subtract(v1, v1)
        return v2
    """
    check_pass(simplify, graph_of(first - second), golden)


def test_work_that_differs_in_one_field_is_not_equal():
    x = array("x", 4, 4)
    reductions = [ir.Reduce(op, x, axes) for op in ("add", "maximum") for axes in ((0,), (1,))]
    copies = [ir.Copy(x), ir.Copy(x, boundary=True)]
    check_left_alone(simplify, graph_of(*reductions, *copies, cast(x, F16), cast(x, F64)))


def test_arguments_that_look_alike_are_not_equal():
    x, y, s, t = array("", 4), array("", 4), ir.Scalar(F32), ir.Scalar(F32)
    check_left_alone(simplify, graph_of(x * s, x * t, y * s))


def test_the_order_of_a_commutative_ops_operands_does_not_matter():
    x, y = array("x", 8), array("y", 8)
    golden = """
        x: f32[8] = input
        y: f32[8] = input
        v0: f32[8] = add(x, y)
        v1: f32[8] = add(y, x)
        return v0
        return v1
        =>
        x: f32[8] = input
        y: f32[8] = input
        v0: f32[8] = add(x, y)
        return v0
        return v0
    """
    check_pass(simplify, graph_of(x + y, y + x), golden)


@pytest.mark.parametrize("op", ["subtract", "less", "copysign"])
def test_the_order_of_other_ops_operands_matters(op):
    x, y = array("x", 8), array("y", 8)
    check_left_alone(simplify, graph_of(pointwise(op, x, y), pointwise(op, y, x)))


def test_nan_is_equal_to_itself():
    x = array("x", 8)
    golden = """
        x: f32[8] = input
        v0: f32[8] = fmax(x, f32(nan))
        v1: f32[8] = fmax(x, f32(nan))
        return v0
        return v1
        =>
        x: f32[8] = input
        v0: f32[8] = fmax(x, f32(nan))
        return v0
        return v0
    """
    check_pass(simplify, graph_of(*(pointwise("fmax", x, math.nan) for _ in range(2))), golden)


@pytest.mark.parametrize("number", [0.0, math.nan])
def test_constants_that_differ_only_in_sign_are_not_equal(number):
    x = array("x", 8)
    check_left_alone(simplify, graph_of(*(pointwise("copysign", x, c) for c in (number, -number))))


def test_one_number_in_two_dtypes_is_two_constants():
    check_left_alone(simplify, graph_of(array("x", 8) + 1, array("y", 8, dtype=F64) + 1))


def test_shared_work_keeps_the_line_that_first_asked_for_it():
    x = array("x", 8)
    with located(Origin("model.py", 1)):
        first = -x
    with located(Origin("model.py", 2)):
        second = -x
    result = simplify(graph_of(second, first))
    assert [output.node.origin.line for output in result.outputs] == [1, 1]


# Loops over no element, or over one


@pytest.mark.parametrize(
    ("op", "dtype", "name", "identity"),
    [
        ("add", F32, "f32", 0.0),
        ("multiply", I32, "i32", 1),
        ("maximum", F16, "f16", -math.inf),
        ("minimum", I8, "i8", 127),
        ("minimum", BOOL, "bool", True),
        ("bitwise_and", U8, "u8", 255),
        ("fmax", F32, "f32", math.nan),
    ],
)
def test_a_reduction_of_nothing_is_its_identity(op, dtype, name, identity):
    golden = f"""
        x: {name}[4, 0] = input
        v0: {name}[4, 1] = reduce({op}, x, axes=[1])
        return v0
        =>
        x: {name}[4, 0] = input
        v0: {name}[4, 1] = expand({name}({identity}))
        return v0
    """
    check_pass(simplify, graph_of(ir.Reduce(op, array("x", 4, 0, dtype=dtype), (1,))), golden)


def test_a_product_of_no_depth_is_zero():
    golden = """
        a: f32[4, 0] = input
        b: f32[0, 8] = input
        v0: f32[4, 8] = matmul(a, b)
        return v0
        =>
        a: f32[4, 0] = input
        b: f32[0, 8] = input
        v0: f32[4, 8] = expand(f32(0.0))
        return v0
    """
    check_pass(simplify, graph_of(ir.Matmul(array("a", 4, 0), array("b", 0, 8))), golden)


@pytest.mark.parametrize("op", ["argmax", "argmin"])
def test_the_winner_among_one_is_the_first(op):
    golden = f"""
        x: f32[4, 1] = input
        v0: i64[4, 1] = reduce({op}, x, axes=[1])
        return v0
        =>
        x: f32[4, 1] = input
        v0: i64[4, 1] = expand(i64(0))
        return v0
    """
    check_pass(simplify, graph_of(ir.Reduce(op, array("x", 4, 1), (1,))), golden)


@pytest.mark.parametrize(
    ("op", "dtype", "name"), [("add", I32, "i32"), ("multiply", F32, "f32"), ("fmin", F32, "f32")]
)
def test_a_reduction_of_one_element_is_that_element(op, dtype, name):
    golden = f"""
        x: {name}[32, 1] = input
        v0: {name}[32, 1] = reduce({op}, x, axes=[1])
        return v0
        =>
        x: {name}[32, 1] = input
        return x
    """
    check_pass(simplify, graph_of(ir.Reduce(op, array("x", 32, 1, dtype=dtype), (1,))), golden)


@pytest.mark.parametrize(
    ("op", "dtype", "name", "identity"),
    [
        ("add", F32, "f32", 0.0),
        ("hypot", F32, "f32", 0.0),
        ("logaddexp", F32, "f32", -math.inf),
        ("gcd", I32, "i32", 0),
    ],
)
def test_one_element_still_meets_an_identity_that_may_drop_its_sign(op, dtype, name, identity):
    golden = f"""
        x: {name}[32, 1] = input
        v0: {name}[32, 1] = reduce({op}, x, axes=[1])
        return v0
        =>
        x: {name}[32, 1] = input
        v0: {name}[32, 1] = expand({name}({identity}))
        v1: {name}[32, 1] = {op}(x, v0)
        return v1
    """
    check_pass(simplify, graph_of(ir.Reduce(op, array("x", 32, 1, dtype=dtype), (1,))), golden)


def test_a_scan_of_one_element_is_that_element():
    golden = """
        x: f32[32, 1] = input
        v0: f32[32, 1] = scan(add, x, axis=1)
        return v0
        =>
        x: f32[32, 1] = input
        return x
    """
    check_pass(simplify, graph_of(ir.Scan("add", array("x", 32, 1), 1)), golden)


def test_loops_over_two_elements_stay():
    x, y = array("x", 2, 1), array("y", 1, 2)
    loops = ir.Reduce("add", x, (0, 1)), ir.Reduce("argmax", x, (0,)), ir.Scan("add", x, 0)
    check_left_alone(simplify, graph_of(*loops, ir.Matmul(y, x)))


def test_a_value_without_elements_stays_as_it_is():
    x = array("x", 0, 1)
    check_left_alone(simplify, graph_of(ir.Reduce("add", x, (1,)), ir.Concat((x, x), 0)))


# Pads, concatenations and views


def test_a_pad_of_nothing_is_its_fill():
    padded = ir.Pad(array("x", 0, 4), (1, 0), (2, 0), ir.constant(7, F32))
    golden = """
        x: f32[0, 4] = input
        v0: f32[3, 4] = pad(x, before=[1, 0], after=[2, 0], f32(7.0))
        return v0
        =>
        x: f32[0, 4] = input
        v0: f32[3, 4] = expand(f32(7.0))
        return v0
    """
    check_pass(simplify, graph_of(padded), golden)


def test_a_concatenation_loses_its_empty_parts():
    x, none, y = array("x", 2), array("none", 0), array("y", 3)
    golden = """
        x: f32[2] = input
        none: f32[0] = input
        y: f32[3] = input
        v0: f32[5] = concat(x, none, y, axis=0)
        return v0
        =>
        x: f32[2] = input
        none: f32[0] = input
        y: f32[3] = input
        v0: f32[5] = concat(x, y, axis=0)
        return v0
    """
    check_pass(simplify, graph_of(ir.Concat((x, none, y), 0)), golden)


def test_a_concatenation_that_is_left_with_one_part_is_that_part():
    none, x = array("none", 0), array("x", 2)
    golden = """
        none: f32[0] = input
        x: f32[2] = input
        v0: f32[2] = concat(none, x, axis=0)
        return v0
        =>
        none: f32[0] = input
        x: f32[2] = input
        return x
    """
    check_pass(simplify, graph_of(ir.Concat((none, x), 0)), golden)


def test_pads_and_concatenations_of_one_element_stay():
    x = array("x", 1)
    padded = ir.Pad(x, (1,), (2,), ir.constant(7, F32))
    check_left_alone(simplify, graph_of(padded, ir.Concat((x, x), 0)))


def test_reshapes_in_a_row_are_one():
    golden = """
        x: f32[4, 6] = input
        v0: f32[24] = reshape(x)
        v1: f32[2, 12] = reshape(v0)
        v2: f32[3, 8] = reshape(v1)
        return v2
        =>
        x: f32[4, 6] = input
        v0: f32[3, 8] = reshape(x)
        return v0
    """
    flat = ir.Reshape(array("x", 4, 6), (24,))
    check_pass(simplify, graph_of(ir.Reshape(ir.Reshape(flat, (2, 12)), (3, 8))), golden)


def test_views_that_end_at_the_shape_they_start_from_vanish():
    back = ir.Reshape(ir.Reshape(array("x", 4, 6), (24,)), (4, 6))
    golden = """
        x: f32[4, 6] = input
        v0: f32[24] = reshape(x)
        v1: f32[4, 6] = reshape(v0)
        v2: f32[4, 6] = expand(v1)
        return v2
        =>
        x: f32[4, 6] = input
        return x
    """
    check_pass(simplify, graph_of(ir.Expand(back, (4, 6))), golden)


def test_views_that_keep_the_shape_and_move_elements_stay():
    turned = ir.Permute(ir.Reshape(array("x", 16), (4, 4)), (1, 0))
    flipped = ir.Slice(ir.Reshape(turned, (16,)), (15,), (-1,), (16,))
    check_left_alone(simplify, graph_of(ir.Expand(flipped, (1, 16))))


@pytest.mark.parametrize(("op", "convert"), [("cast", cast), ("demote", narrow)])
def test_a_cast_of_a_concatenation_moves_to_its_parts(op, convert):
    whole = ir.Concat((array("x", 4, 2), array("y", 4, 3)), 1)
    golden = f"""
        x: f32[4, 2] = input
        y: f32[4, 3] = input
        v0: f32[4, 5] = concat(x, y, axis=1)
        v1: f16[4, 5] = {op}(v0)
        return v1
        =>
        x: f32[4, 2] = input
        y: f32[4, 3] = input
        v0: f16[4, 2] = {op}(x)
        v1: f16[4, 3] = {op}(y)
        v2: f16[4, 5] = concat(v0, v1, axis=1)
        return v2
    """
    check_pass(simplify, graph_of(convert(whole, F16)), golden)


def test_other_ops_and_nested_concatenations_keep_their_order():
    x, y = array("x", 2), array("y", 3)
    whole = ir.Concat((x, y), 0)
    check_left_alone(simplify, graph_of(-whole, cast(ir.Concat((whole, x), 0), F16)))
