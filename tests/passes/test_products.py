"""The rewrites that prepare a chain, and those that take a product apart."""

import numpy as np

from refuse.dtypes import BF16
from refuse.kernel.target import H100
from refuse.passes.chains.factors import move_row_factors, move_scales
from refuse.passes.chains.find import find_chains
from refuse.passes.chains.powers import move_peak_scales
from refuse.passes.chains.reductions import as_row_reductions
from refuse.passes.product_parts import distribute_over_parts, split_products, trim_products
from refuse.passes.simplify import simplify
from tests.support.graphs import check_left_alone, check_pass, traced

X, W, V = (32, 8), (8, 64), (64, 16)


def graph(fn, *arguments):
    return simplify(traced(fn, *arguments))


def tidily(rewrite):
    return lambda graph: simplify(rewrite(graph))


def for_chains(*rewrites):
    def run(graph):
        for rewrite in rewrites:
            graph = simplify(rewrite(graph, find_chains(graph, H100)))
        return graph

    return run


def attention(x, w, v):
    s = x @ w * 0.3
    e = np.exp(s - (peak := s.max(1, keepdims=True)))
    return (e / e.sum(1, keepdims=True)).astype(v.dtype) @ v, peak


def test_a_scale_moves_out_of_a_maker():
    golden = """
        x: f32[32, 8] = input
        w: f32[8, 64] = input
        v0: f32[32, 8] = multiply(x, f32(0.30000001192092896))
        v1: f32[32, 64] = matmul(v0, w)
        v2: f32[32, 1] = reduce(maximum, v1, axes=[1])
        v3: f32[32] = reshape(v2)
        return v3
        =>
        x: f32[32, 8] = input
        w: f32[8, 64] = input
        v0: f32[32, 64] = matmul(x, w)
        v1: f32[32, 64] = multiply(v0, f32(0.30000001192092896))
        v2: f32[32, 1] = reduce(maximum, v1, axes=[1])
        v3: f32[32] = reshape(v2)
        return v3
    """
    given = graph(lambda x, w: (x * 0.3 @ w).max(1), X, W)
    check_pass(for_chains(move_scales), given, golden, values=False)


def test_a_fold_is_divided_late_and_its_scale_moves_past_the_maximum():
    golden = """
        x: f32[32, 8] = input
        w: f32[8, 64] = input
        v: bf16[64, 16] = input
        v0: f32[32, 64] = matmul(x, w)
        v1: f32[32, 64] = multiply(v0, f32(0.30000001192092896))
        v2: f32[32, 1] = reduce(maximum, v1, axes=[1])
        v3: f32[32, 64] = expand(v2)
        v4: f32[32, 64] = subtract(v1, v3)
        v5: f32[32, 64] = exp(v4)
        v6: f32[32, 1] = reduce(add, v5, axes=[1])
        v7: f32[32, 64] = expand(v6)
        v8: f32[32, 64] = divide(v5, v7)
        v9: bf16[32, 64] = cast(v8)
        v10: f32[32, 64] = cast(v9)
        v11: f32[64, 16] = cast(v)
        v12: f32[32, 16] = matmul(v10, v11)
        return v12
        return v2
        =>
        x: f32[32, 8] = input
        w: f32[8, 64] = input
        v: bf16[64, 16] = input
        v0: f32[32, 64] = matmul(x, w)
        v1: f32[32, 1] = reduce(maximum, v0, axes=[1])
        v2: f32[32, 1] = multiply(v1, f32(0.30000001192092896))
        v3: f32[32, 64] = expand(v1)
        v4: f32[32, 64] = subtract(v0, v3)
        v5: f32[32, 64] = multiply(v4, f32(0.30000001192092896))
        v6: f32[32, 64] = exp(v5)
        v7: f32[32, 1] = reduce(add, v6, axes=[1])
        v8: f32[64, 16] = cast(v)
        v9: bf16[32, 64] = cast(v6)
        v10: f32[32, 64] = cast(v9)
        v11: f32[32, 16] = matmul(v10, v8)
        v12: f32[32, 16] = expand(v7)
        v13: f32[32, 16] = divide(v11, v12)
        return v13
        return v2
    """
    given = graph(attention, X, W, np.ones(V, BF16))
    check_pass(for_chains(move_row_factors, move_peak_scales), given, golden, values=False)


def test_a_diagonal_is_a_row_reduction():
    golden = """
        x: f32[32, 8] = input
        w: f32[8, 64] = input
        v0: f32[32, 64] = matmul(x, w)
        v1: f32[2048] = reshape(v0)
        v2: f32[32] = slice(v1, starts=[0], steps=[65])
        v3: f32[32, 1] = reduce(minimum, v0, axes=[1])
        v4: f32[32] = reshape(v3)
        return v2
        return v4
        =>
        x: f32[32, 8] = input
        w: f32[8, 64] = input
        v0: f32[32, 64] = matmul(x, w)
        v1: i64[32] = iota
        v2: i64[32, 1] = reshape(v1)
        v3: i32[32, 1] = cast(v2)
        v4: i64[64] = iota
        v5: i64[32, 64] = expand(v4)
        v6: i32[32, 64] = cast(v5)
        v7: i32[32, 64] = expand(v3)
        v8: bool[32, 64] = equal(v6, v7)
        v9: f32[32, 64] = where(v8, v0, f32(-inf))
        v10: f32[32, 1] = reduce(maximum, v9, axes=[1])
        v11: f32[32] = reshape(v10)
        v12: f32[32, 1] = reduce(minimum, v0, axes=[1])
        v13: f32[32] = reshape(v12)
        return v11
        return v13
    """
    given = graph(lambda x, w: ((s := x @ w).diagonal(), s.min(1)), X, W)
    check_pass(for_chains(as_row_reductions), given, golden)


def test_a_product_is_split_before_its_halves_meet():
    golden = """
        x: f32[32, 8] = input
        w: f32[8, 64] = input
        v0: f32[32, 64] = matmul(x, w)
        v1: f32[32, 32] = slice(v0, starts=[0, 0], steps=[1, 1])
        v2: f32[32, 32] = slice(v0, starts=[0, 32], steps=[1, 1])
        v3: f32[32, 32] = multiply(v1, v2)
        return v3
        =>
        x: f32[32, 8] = input
        w: f32[8, 64] = input
        v0: f32[8, 32] = slice(w, starts=[0, 0], steps=[1, 1])
        v1: f32[32, 32] = matmul(x, v0)
        v2: f32[8, 32] = slice(w, starts=[0, 32], steps=[1, 1])
        v3: f32[32, 32] = matmul(x, v2)
        v4: f32[32, 32] = multiply(v1, v3)
        return v4
    """
    given = graph(lambda x, w: np.multiply(*np.split(x @ w, 2, 1)), X, W)
    check_pass(tidily(split_products), given, golden)


def test_a_product_makes_only_the_slice_that_is_used():
    golden = """
        x: f32[32, 8] = input
        w: f32[8, 64] = input
        v0: f32[32, 64] = matmul(x, w)
        v1: f32[32, 64] = absolute(v0)
        v2: f32[31, 30] = slice(v1, starts=[1, 0], steps=[1, 1])
        return v2
        =>
        x: f32[32, 8] = input
        w: f32[8, 64] = input
        v0: f32[8, 30] = slice(w, starts=[0, 0], steps=[1, 1])
        v1: f32[31, 8] = slice(x, starts=[1, 0], steps=[1, 1])
        v2: f32[31, 30] = matmul(v1, v0)
        v3: f32[31, 30] = absolute(v2)
        return v3
    """
    given = graph(lambda x, w: np.abs(x @ w)[1:, :30], X, W)
    check_pass(tidily(trim_products), given, golden)


def test_work_on_a_concatenation_is_done_on_each_part():
    golden = """
        x: f32[32, 8] = input
        y: f32[32, 8] = input
        w: f32[8, 64] = input
        v0: f32[32, 64] = matmul(x, w)
        v1: f32[32, 64] = matmul(y, w)
        v2: f32[64, 64] = concat(v0, v1, axis=0)
        v3: f32[64, 64] = negative(v2)
        return v3
        =>
        x: f32[32, 8] = input
        y: f32[32, 8] = input
        w: f32[8, 64] = input
        v0: f32[32, 64] = matmul(x, w)
        v1: f32[32, 64] = matmul(y, w)
        v2: f32[32, 64] = negative(v0)
        v3: f32[32, 64] = negative(v1)
        v4: f32[64, 64] = concat(v2, v3, axis=0)
        return v4
    """
    given = graph(lambda x, y, w: -np.concatenate([x @ w, y @ w]), X, X, W)
    check_pass(tidily(distribute_over_parts), given, golden)


def test_a_product_that_is_also_used_whole_is_left_alone():
    given = graph(lambda x, w: ((s := x @ w)[:, :32] * s[:, 32:], s), X, W)
    check_left_alone(split_products, given)
    check_left_alone(trim_products, given)


def test_the_maximum_keeps_its_scale_while_another_uses_the_scaled_scores():
    def marked(x, w, v):
        s = x @ w * 0.3
        return (s - s.max(1, keepdims=True)).astype(v.dtype) @ v

    check_left_alone(for_chains(move_peak_scales), graph(marked, X, W, np.ones(V, BF16)))
