"""Which values become stages and why, where they lie in memory, and how they share kernels."""

from functools import reduce

import numpy as np
import pytest

from refuse import Spec, ir, nn
from refuse.compile import optimize
from refuse.dtypes import BOOL, F16, F32, U8
from refuse.errors import ShapeError
from refuse.fusion.buffers import bind_buffers, reuse_arguments
from refuse.fusion.choose import choose_stages
from refuse.fusion.stages import make_stages
from refuse.kernel.target import H100
from refuse.passes.precision import decide_precision
from refuse.segment import segment
from tests.support.graphs import array, graph_of, purely, segmented, staged, traced
from tests.support.printing import (
    assert_text,
    bindings_text,
    segments_text,
    stage_names,
    stages_text,
)

pytestmark = pytest.mark.usefixtures("short_loops")

ROWS, SQUARE = (4, 8), (16, 16)


def check_stages(graph, golden):
    assert_text(stages_text(staged(graph)), golden)


def reasons(fn, *args):
    """Why each stage is one, without the results' copies."""
    found = staged(traced(fn, *args))
    names = stage_names(found)
    named = {names[node]: stage.reason for node, stage in found.stages.items()}
    return {name: reason for name, reason in named.items() if reason != "it is a result"}


# Loops, copies and results


def test_loops_are_stages_and_cheap_work_is_inlined_into_each_user():
    def fn(x):
        doubled = x * 2
        return np.cumsum(doubled - doubled.max(1, keepdims=True), 1)

    golden = """
        max: f32[4, 1], since it is a reduction
          inlines multiply
          reads x[i0, i1]
        cumsum: f32[4, 8], since it is a scan
          inlines multiply, subtract
          reads max[i0, 0], x[i0, i1]
    """
    check_stages(traced(fn, ROWS), golden)


def test_views_and_pads_become_indices_and_masks():
    golden = """
        out0: f32[9, 2], since it is a result
          inlines negative, pad
          reads x[2*i1, i0 - 1] if i0 - 1 >= 0
    """
    check_stages(traced(lambda x: np.pad(-x[::2].T, ((1, 0), (0, 0))), ROWS), golden)


def test_copies_and_cuts_are_stages():
    aligned = ir.Copy(-array("x", 8), aligned=True)
    golden = """
        copy: f32[8], since a copy is asked for here
          inlines negative
          reads x[i0]
        copy2: f32[8], since a cut is asked for here
          inlines add
          reads copy[i0]
    """
    check_stages(graph_of(ir.Copy(aligned + 1, boundary=True)), golden)


def test_a_result_gets_a_copy_if_its_stage_cannot_store_it():
    x, y = array("x", 4, 8), array("y", 4, 8, dtype=F16)
    twice, kept_in_f32 = ir.Reduce("add", x, (1,)), ir.Reduce("maximum", y, (1,))
    golden = """
        out3: f32[4, 8], since it is a result
          reads x[i0, i1]
        sum: f32[4, 1], since it is a reduction
          reads x[i0, i1]
        out1: f32[4, 1], since it is a result
          reads sum[i0, 0]
        max: f16[4, 1], since it is a reduction
          reads y[i0, i1]
        out2: f16[4, 1], since it is a result
          reads max[i0, 0]
    """
    check_stages(graph_of(twice, twice, kept_in_f32, x), golden)


def test_a_result_without_elements_needs_no_stage():
    assert not staged(traced(lambda x: x.sum(1)[:0], ROWS)).stages


def test_a_write_has_a_last_copy_in_reserve():
    def fn(x):
        x[2:] += 1

    golden = """
        out0: f32[6], since it is a result
          inlines add, concat
          reads x[i0 + 2]
        out0_back: f32[6], since it overwrites an argument
          reads out0[i0]
    """
    check_stages(traced(fn, (8,)), golden)


# Products


def test_a_computed_operand_of_a_matmul_is_a_stage_below_its_views_and_exact_casts():
    golden = """
        negative: f16[16, 16], since a matmul reads its operands many times over
          reads x[i0, i1]
        matmul: f32[16, 600], since it is a matmul
          inlines cast
          reads negative[k, i0], w[k, i1]
    """
    check_stages(traced(lambda x, w: (-x).T @ w, Spec(SQUARE, F16), (16, 600)), golden)


def test_an_epilogue_ends_where_the_fewest_bytes_cross():
    def fn(x, w):
        return ((x @ w + 1).astype(F16).astype(F32) * 2).cumsum(1)

    assert reasons(fn, SQUARE, SQUARE) == {
        "matmul": "it is a matmul",
        "cast": "it ends a matmul's epilogue: its 512 B are no more than the product's 1,024 B",
        "cumsum": "it is a scan",
    }


def test_an_epilogue_ends_only_where_all_later_work_passes_through_one_value():
    def fn(x, w):
        product = x @ w
        return ((product > 0) * product).cumsum(1)

    assert list(reasons(fn, SQUARE, SQUARE)) == ["matmul", "multiply", "cumsum"]


def test_an_epilogue_that_widens_is_left_to_the_next_kernel():
    def fn(x, w):
        return (x @ w).astype(F32).cumsum(1)

    assert reasons(fn, Spec(SQUARE, F16), Spec(SQUARE, F16)) == {
        "matmul": "no epilogue would store less than the product's 512 B",
        "cumsum": "it is a scan",
    }


# Concatenations


def test_a_concatenation_of_many_parts_is_stored_by_them():
    golden = """
        concat_part0: f32[2], since it is part of a concatenation
          reads x[i0]
        concat_part2: f32[2], since it is part of a concatenation
          reads x[i0]
        concat_part4: f32[2], since it is part of a concatenation
          reads x[i0]
        concat_part1: f32[3], since it is part of a concatenation
          reads y[i0]
        concat_part3: f32[3], since it is part of a concatenation
          inlines negative
          reads y[i0]
        out0: f32[12], since it is a result
          inlines multiply
          reads concat[i0]
    """
    graph = traced(lambda x, y: np.concatenate([x, y, x, -y, x]) * 2, (2,), (3,))
    check_stages(graph, golden)
    assert [*choose_stages(graph, H100).values()] == [
        "each of its 5 parts is stored straight into its slice"
    ]


def test_a_returned_concatenation_of_other_stages_is_stored_by_its_parts():
    graph = traced(lambda x: np.concatenate([x, x.sum(1, keepdims=True)], 1), ROWS)
    reason = choose_stages(graph, H100)[graph.outputs[0].node]
    assert reason == "each of its parts is stored straight into its slice"


def test_other_concatenations_are_inlined():
    assert not choose_stages(traced(lambda x: np.concatenate([x, -x, x, x]), ROWS), H100)
    assert list(reasons(lambda x: -np.concatenate([x[0], x.sum(1)]), ROWS)) == ["sum"]


# Computing again, against storing


def used_twice(make):
    return lambda *args: ((value := make(*args)) + 1, value + 2)


def test_a_costly_value_with_two_users_is_a_stage():
    reason = "it is used several times, and takes about 49 instructions per element"
    assert reasons(used_twice(lambda x: -np.exp(np.log(np.tanh(x)))), ROWS) == {"negative": reason}
    assert not reasons(used_twice(lambda x: np.exp(np.log(np.tanh(x)))), ROWS)


def test_a_costly_value_that_one_stage_uses_twice_is_inlined():
    assert not reasons(lambda x: ((y := np.sin(x)) + 1) * y, ROWS)


def test_a_costly_value_that_a_large_broadcast_repeats_is_a_stage():
    def fn(x, y):
        return np.sin(x) * y

    reason = "it is used several times, and takes about 50 instructions per element"
    assert reasons(fn, (1 << 17,), (8, 1 << 17)) == {"sin": reason}
    assert not reasons(fn, (1 << 16,), (8, 1 << 16))
    assert not reasons(fn, (1 << 20,), (7, 1 << 20))


def test_a_value_with_two_users_is_a_stage_if_its_operands_are_much_larger():
    fn = used_twice(lambda x, y, z: x * y - z)
    reason = "computing it again would read 384 B, and it has 128 B"
    assert reasons(fn, ROWS, ROWS, ROWS) == {"subtract": reason}
    assert not reasons(fn, ROWS, ROWS, (8,))
    assert not reasons(fn, ROWS, ROWS, Spec(ROWS, F32, (0, 1)))


def test_a_result_is_a_stage_sooner_because_it_is_stored_anyway():
    def fn(x, y):
        return (difference := x - y), difference + 1

    reason = "computing it again would read 256 B, and it has 128 B"
    assert reasons(fn, ROWS, ROWS) == {"subtract": reason}
    assert not reasons(fn, ROWS, (8,))


# Size


def negated(x, times):
    return reduce(lambda y, _: -y, range(times), x)


def test_a_long_chain_is_cut_into_pieces():
    reason = "513 ops on 1 operands are enough for one piece"
    assert reasons(lambda x: negated(x, 600), ROWS) == {"negative": reason}
    assert not reasons(lambda x: negated(x, 512), ROWS)


def test_work_on_many_arrays_is_cut_into_pieces():
    def fn(*arrays):
        return reduce(np.add, arrays)

    assert reasons(fn, *[ROWS] * 60) == {"add": "48 ops on 49 operands are enough for one piece"}
    assert not reasons(fn, *[ROWS] * 48)


def test_a_large_piece_that_two_stages_would_inline_is_a_stage():
    reason = "513 ops on 1 operands are enough for one piece"
    assert reasons(used_twice(lambda x: negated(x, 520)), ROWS) == {"negative": reason}


def test_a_value_that_is_needed_at_many_indices_is_a_stage():
    def window_sum(x, width):
        y = -x
        return sum(y[k : k + 16] for k in range(width))

    reason = "one user needs it at 9 different indices"
    assert reasons(lambda x: window_sum(x, 9), (32,)) == {"negative": reason}
    assert not reasons(lambda x: window_sum(x, 8), (32,))


def test_a_long_chain_of_transposes_is_cut():
    def shuffled(x, times):
        return reduce(lambda y, k: y.reshape([6, 10][k % 2], -1).T, range(times), x)

    reason = "the views after it are too intricate for one index expression"
    assert list(reasons(lambda x: shuffled(x, 8), (30,)).values()) == [reason]
    assert not reasons(lambda x: shuffled(x, 4), (30,))


# Buffers


def check_buffers(graph, golden):
    found = staged(graph)
    bindings = reuse_arguments(found.graph, segmented(found).results, bind_buffers(found))
    assert_text(bindings_text(found, bindings), golden)


def test_a_temporary_lies_as_its_largest_operand_does_and_a_result_in_c_order():
    golden = """
        x: f32[4, 8] in x as f32, strides [1, 4]
        bias: f32[8] in bias as f32, strides [1]
        out0: f32[4, 8] in out0 as f32, strides [8, 1]
        cumsum: f32[4, 8] in tmp0 as f32, strides [1, 4]
    """
    graph = traced(lambda x, bias: -(bias + x).cumsum(1), Spec(ROWS, F32, (1, 4)), (8,))
    check_buffers(graph, golden)


def test_a_result_may_name_its_strides_and_bools_lie_as_bytes():
    golden = """
        x: bool[4, 8] in x as u8, strides [8, 1]
        out0: bool[4, 8] in out0 as u8, strides [1, 4]
    """
    check_buffers(graph_of(ir.Output(array("x", 4, 8, dtype=BOOL), strides=(1, 4))), golden)


def test_a_16_bit_reduction_crosses_in_f32():
    golden = """
        x: f16[4, 8] in x as f16, strides [8, 1]
        out0: f16[4] in out0 as f16, strides [1]
        sum: f16[4, 1] in tmp0 as f32, strides [1, 1]
    """
    check_buffers(traced(lambda x: x.sum(1), Spec(ROWS, F16)), golden)


def test_an_operand_of_a_matmul_lies_in_its_own_type_and_in_c_order():
    x, w = array("x", 16, 16, 4, dtype=F16, strides=(1, 16, 256)), array("w", 16, 16, dtype=F16)
    sums = ir.Reshape(ir.Reduce("add", x, (2,)), SQUARE)
    golden = """
        x: f16[16, 16, 4] in x as f16, strides [1, 16, 256]
        w: f16[16, 16] in w as f16, strides [16, 1]
        sum: f16[16, 16, 1] in tmp0 as f16, strides [16, 1, 1]
        matmul: f16[16, 16] in out0 as f16, strides [16, 1]
    """
    check_buffers(graph_of(ir.Matmul(sums, w)), golden)


def test_each_row_of_an_aligned_copy_starts_a_cache_line():
    golden = """
        x: f16[4, 65] in x as f16, strides [65, 1]
        out0: f16[4, 65] in out0 as f16, strides [65, 1]
        copy: f16[4, 65] in tmp0 as f16, strides [128, 1]
    """
    check_buffers(graph_of(-ir.Copy(array("x", 4, 65, dtype=F16), aligned=True)), golden)


def test_the_parts_of_a_concatenation_lie_inside_it():
    golden = """
        x: f32[4, 8] in x as f32, strides [8, 1]
        concat: f32[4, 12] in out0 as f32, strides [12, 1]
        concat_part0: f32[4, 3] in out0 as f32, strides [12, 1]
        concat_part1: f32[4, 1] in out0 + 3 as f32, strides [12, 1]
        concat_part2: f32[4, 8] in out0 + 4 as f32, strides [12, 1]
        sum: f32[4, 1] in tmp0 as f32, strides [1, 1]
    """
    graph = traced(lambda x: np.concatenate([x[:, :3], x.sum(1, keepdims=True), x], 1), ROWS)
    check_buffers(graph, golden)


def test_a_write_in_place_lies_in_its_argument():
    def fn(x):
        x[1:3, 2:] += 1

    golden = """
        x: f32[4, 8] in x as f32, strides [1, 4]
        out0: f32[2, 6] in x + 9 as f32, strides [1, 4]
        out0_back: f32[2, 6] in tmp0 as f32, strides [6, 1]
    """
    check_buffers(traced(fn, Spec(ROWS, F32, (1, 4))), golden)


def test_a_write_that_must_wait_lies_apart_until_its_last_copy():
    def fn(x):
        x[1:] = x[:-1]

    golden = """
        x: f32[4, 8] in x as f32, strides [8, 1]
        out0: f32[3, 8] in out0 as f32, strides [8, 1]
        out0_back: f32[3, 8] in x + 8 as f32, strides [8, 1]
    """
    check_buffers(traced(fn, ROWS), golden)


def test_an_array_too_large_to_address_is_an_error():
    assert bind_buffers(staged(graph_of(array("x", 1 << 48, dtype=U8))))
    with pytest.raises(ShapeError, match=r"limit of 2\*\*48 elements"):
        bind_buffers(staged(graph_of(array("x", (1 << 48) + 1, dtype=U8))))


# Segments


def check_segments(graph, golden):
    found = staged(graph)
    assert_text(segments_text(found, segmented(found)), golden)


def test_a_softmax_stores_only_its_result():
    golden = """
        segment 0
          space 4 x 8, from max
            max[row, col]: per row
            sum[row, col]: per row
            out0[row, col]: per element, stored
    """
    check_segments(traced(lambda x: nn.softmax(x), ROWS), golden)


def test_sums_of_rows_and_of_columns_share_a_pass():
    golden = """
        segment 0
          space 4 x 8, from sum2
            sum[row, col]: per column
            out0[col]: per column, stored
            sum2[row, col]: per row
            out1[row, col]: per element, stored
    """
    check_segments(traced(lambda x: (x.sum(0), x - x.sum(1, keepdims=True)), ROWS), golden)


def test_a_transposed_user_takes_the_order_of_its_operand():
    golden = """
        segment 0
          space 4 x 8, from cumsum
            cumsum[row, col]: per element
            out0[col, row]: per element, stored
    """
    check_segments(traced(lambda x: x.cumsum(1).T, ROWS), golden)


def test_a_user_of_a_slice_is_masked():
    golden = """
        segment 0
          space 4 x 8, from cumsum
            cumsum[row, col]: per element
            out0[row - 1, col] if col + 8*row - 8 >= 0: per element, stored
    """
    check_segments(traced(lambda x: x.cumsum(1)[1:], ROWS), golden)


def test_a_user_with_wider_rows_gets_columns_of_its_own():
    golden = """
        segment 0
          space 4 x 8, from sum
            sum[row, col]: per row
            out0[row, col]: per element, with 20 columns of its own, stored
    """
    check_segments(traced(lambda x, y: x.sum(1, keepdims=True) * y, ROWS, (4, 20)), golden)


def test_each_layer_of_a_perceptron_keeps_its_epilogue():
    golden = """
        segment 0
          space 16 x 32, from matmul
            matmul[row, col]: per element
            maximum[row, col]: per element, stored
        segment 1
          space 16 x 16, from matmul2
            matmul2[row, col]: per element
            add[row, col]: per element, stored
        cut maximum -> matmul2: a product needs whole rows of its operand, not one tile
    """
    graph = traced(lambda x, v, w: np.maximum(x @ v, 0) @ w + x, SQUARE, (16, 32), (32, 16))
    check_segments(graph, golden)


# No step changes what it is given


def test_each_step_leaves_its_arguments_as_they_are():
    def fn(x, y, w):
        joined = np.concatenate([nn.softmax(x @ w), *[x] * 4])
        x[1:] = x[:-1]
        y += 1
        return joined.cumsum(0), w[:3] * 2, w[3:] * 2

    graph = purely(optimize, traced(fn, SQUARE, ROWS, SQUARE), H100)
    chosen, precision = purely(choose_stages, graph, H100), purely(decide_precision, graph)
    found = purely(make_stages, graph, chosen, precision)
    bindings = purely(bind_buffers, found)
    first = purely(segment, found, bindings, H100, dict.fromkeys(found.stages, 8))
    purely(reuse_arguments, graph, first.results, bindings)

    again = segment(found, bindings, H100, dict.fromkeys(found.stages, 8))
    assert segments_text(found, again) == segments_text(found, first)
    assert found.parts and set(first.results) & set(found.write_backs.values())
    assert any(len(each.spaces) > 1 for each in first.segments)


def test_a_step_that_changes_its_argument_would_be_caught():
    found = staged(traced(lambda x: x.sum(1), ROWS))
    with pytest.raises(AssertionError):
        purely(lambda given: next(iter(given.stages.values())).reads.clear(), found)
