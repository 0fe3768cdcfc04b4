"""Where values are rounded, and the float64 that nobody asked for."""

import math

import pytest

from refuse import ir
from refuse.dtypes import BF16, BOOL, F16, F32, F64, I32
from refuse.graph.build import cast, where
from refuse.ir import pointwise
from refuse.passes.float64 import undo_accidental_float64
from refuse.passes.precision import decide_precision
from tests.support.graphs import array, check_left_alone, check_pass, graph_of, purely
from tests.support.printing import assert_text, graph_text

# The decisions


def check_decision(name, graph, golden):
    """In `golden`, the values that are in this set of a `Precision` bear its name."""
    chosen = getattr(purely(decide_precision, graph), name)
    notes = {node: name for node in chosen if node.operands}
    assert_text(graph_text(graph, notes), golden)


def test_a_reduction_is_kept_in_f32_until_it_grows_again():
    x = array("x", 4, 8, dtype=F16)
    mean = ir.Reduce("add", -x, (1,)) / 8
    golden = """
        x: f16[4, 8] = input
        v0: f16[4, 8] = negative(x)
        v1: f16[4, 1] = reduce(add, v0, axes=[1])  # kept_in_f32
        v2: f16[4, 1] = divide(v1, f16(8.0))  # kept_in_f32
        v3: f16[4, 8] = expand(v2)
        v4: f16[4, 8] = subtract(x, v3)
        return v4
    """
    check_decision("kept_in_f32", graph_of(x - mean), golden)


def test_a_product_of_reductions_is_not_kept_in_f32():
    x, w = array("x", 4, 8, dtype=F16), array("w", 8, 2, dtype=F16)
    golden = """
        x: f16[4, 8] = input
        w: f16[8, 2] = input
        v0: f16[1, 8] = reduce(add, x, axes=[0])  # kept_in_f32
        v1: f16[1, 2] = matmul(v0, w)
        return v1
    """
    check_decision("kept_in_f32", graph_of(ir.Matmul(ir.Reduce("add", x, (0,)), w)), golden)


def test_a_multiply_is_contracted_into_its_only_add_or_subtract():
    x, y = array("x", 8), array("y", 8)
    golden = """
        x: f32[8] = input
        y: f32[8] = input
        v0: f32[8] = multiply(x, y)  # contracted
        v1: f32[8] = add(v0, x)
        v2: f32[8] = multiply(v1, y)  # contracted
        v3: f32[8] = subtract(x, v2)
        return v3
    """
    check_decision("contracted", graph_of(x - (x * y + x) * y), golden)


NOT_CONTRACTED = {
    "a second user": lambda product: [product + 1, product - 1],
    "one user twice": lambda product: [product + product],
    "a result": lambda product: [product + 1, product],
    "another op": lambda product: [product / 3],
    "a sum": lambda product: [ir.Reduce("add", product, (0,))],
}


@pytest.mark.parametrize("name", NOT_CONTRACTED)
def test_a_multiply_that_is_seen_elsewhere_is_rounded(name):
    assert not decide_precision(graph_of(*NOT_CONTRACTED[name](array("x", 8) * 3))).contracted


def test_integers_are_not_contracted():
    assert not decide_precision(graph_of(array("x", 8, dtype=I32) * 3 + 1)).contracted


def test_what_reaches_only_16_bits_may_be_approximate():
    x = array("x", 8)
    hidden, shown = pointwise("exp", x), pointwise("tanh", x)
    golden = """
        x: f32[8] = input
        v0: f32[8] = exp(x)  # approximate
        v1: f32[8] = tanh(x)
        v2: f32[8] = divide(v0, v1)  # approximate
        v3: f16[8] = cast(v2)  # approximate
        return v3
        return v1
    """
    check_decision("approximate", graph_of(cast(hidden / shown, F16), shown), golden)


def test_what_feeds_a_jump_is_exact_unless_it_is_rounded_first():
    x = array("x", 8)
    direct = cast(pointwise("floor", pointwise("exp", x)), F16)
    rounded = pointwise("floor", cast(pointwise("tanh", x), F16))
    golden = """
        x: f32[8] = input
        v0: f32[8] = exp(x)
        v1: f32[8] = floor(v0)  # approximate
        v2: f16[8] = cast(v1)  # approximate
        v3: f32[8] = tanh(x)  # approximate
        v4: f16[8] = cast(v3)
        v5: f16[8] = floor(v4)  # approximate
        return v2
        return v5
    """
    check_decision("approximate", graph_of(direct, rounded), golden)


def test_an_angle_is_exact():
    angle = pointwise("exp", array("x", 8))
    golden = """
        x: f32[8] = input
        v0: f32[8] = exp(x)
        v1: f32[8] = sin(v0)  # approximate
        v2: f16[8] = cast(v1)  # approximate
        return v2
    """
    check_decision("approximate", graph_of(cast(pointwise("sin", angle), F16)), golden)


def test_a_product_in_16_bits_rounds_its_operands():
    x = pointwise("exp", array("x", 4, 4, dtype=F16))
    golden = """
        x: f16[4, 4] = input
        v0: f16[4, 4] = exp(x)  # approximate
        v1: f16[4, 4] = matmul(v0, v0)
        v2: f32[4, 4] = cast(v1)
        return v2
    """
    check_decision("approximate", graph_of(cast(ir.Matmul(x, x), F32)), golden)


def test_reductions_and_float64_are_never_approximate():
    x, y = array("x", 8, dtype=F16), array("y", 8, dtype=F64)
    scale = pointwise("exp", ir.Reduce("add", pointwise("tanh", x), (0,)))
    golden = """
        x: f16[8] = input
        y: f64[8] = input
        v0: f16[8] = tanh(x)  # approximate
        v1: f16[1] = reduce(add, v0, axes=[0])
        v2: f16[1] = exp(v1)
        v3: f64[8] = exp(y)
        v4: f16[8] = cast(v3)  # approximate
        return v2
        return v4
    """
    check_decision("approximate", graph_of(scale, cast(pointwise("exp", y), F16)), golden)


# Accidental float64


def promoted(*shape):
    return ir.Pointwise("promote", (array("x", *shape, dtype=BF16),), F64)


def test_float64_on_the_way_back_to_16_bits_is_f32():
    masked = where(array("mask", 4, 8, dtype=BOOL), promoted(4, 8), -math.inf)
    golden = """
        mask: bool[4, 8] = input
        x: bf16[4, 8] = input
        v0: f64[4, 8] = promote(x)
        v1: f64[4, 8] = where(mask, v0, f64(-inf))
        v2: f64[4, 1] = reduce(maximum, v1, axes=[1])
        v3: bf16[4, 1] = cast(v2)
        return v3
        =>
        mask: bool[4, 8] = input
        x: bf16[4, 8] = input
        v0: f32[4, 8] = cast(x)
        v1: f32[4, 8] = where(mask, v0, f32(-inf))
        v2: f32[4, 1] = reduce(maximum, v1, axes=[1])
        v3: bf16[4, 1] = cast(v2)
        return v3
    """
    result = cast(ir.Reduce("maximum", masked, (1,)), BF16)
    check_pass(undo_accidental_float64, graph_of(result), golden)


def test_constants_and_scalars_follow_into_f32():
    result = cast(promoted(8) * ir.Scalar(F64) * 0.1 + 0, BF16)
    golden = """
        x: bf16[8] = input
        s0: f64[] = scalar
        v0: f64[8] = promote(x)
        v1: f64[8] = multiply(v0, s0)
        v2: f64[8] = multiply(v1, f64(0.1))
        v3: f64[8] = add(v2, f64(0.0))
        v4: bf16[8] = cast(v3)
        return v4
        =>
        x: bf16[8] = input
        s0: f64[] = scalar
        v0: f32[8] = cast(x)
        v1: f32[] = cast(s0)
        v2: f32[8] = multiply(v0, v1)
        v3: f32[8] = multiply(v2, f32(0.10000000149011612))
        v4: f32[8] = add(v3, f32(0.0))
        v5: bf16[8] = cast(v4)
        return v5
    """
    check_pass(undo_accidental_float64, graph_of(result), golden)


def test_float64_that_is_returned_stays_beside_its_twin():
    negated = -promoted(8)
    golden = """
        x: bf16[8] = input
        v0: f64[8] = promote(x)
        v1: f64[8] = negative(v0)
        v2: bf16[8] = cast(v1)
        return v1
        return v2
        =>
        x: bf16[8] = input
        v0: f64[8] = cast(x)
        v1: f32[8] = cast(x)
        v2: f64[8] = negative(v0)
        v3: f32[8] = negative(v1)
        v4: bf16[8] = cast(v3)
        return v2
        return v4
    """
    check_pass(undo_accidental_float64, graph_of(negated, cast(negated, BF16)), golden)


STAYS_FLOAT64 = {
    "a constant above f32": lambda x: cast(x * 1e39, BF16),
    "a constant below f32": lambda x: cast(x * 1e-39, BF16),
    "a float64 argument": lambda x: cast(x + array("y", 8, dtype=F64), BF16),
    "a cast to float64": lambda x: cast(x + cast(array("y", 8), F64), BF16),
    "a jump": lambda x: cast(pointwise("floor", x / 3), BF16),
    "a comparison": lambda x: pointwise("less", x / 3, 1),
    "an f32 result": lambda x: cast(x / 3, F32),
    "work that it does not reach": lambda x: cast(x, F32) * cast(cast(-ir.Scalar(F64), BF16), F32),
}


@pytest.mark.parametrize("name", STAYS_FLOAT64)
def test_where_f32_will_not_do_a_promotion_is_a_plain_cast(name):
    graph = graph_of(STAYS_FLOAT64[name](promoted(8)))
    result = purely(undo_accidental_float64, graph)
    assert_text(graph_text(result), graph_text(graph).replace("promote(x)", "cast(x)"))


def test_float64_that_the_user_asks_for_stays():
    x = array("x", 8, dtype=BF16)
    check_left_alone(undo_accidental_float64, graph_of(cast(cast(x, F64) / 3, BF16)))
