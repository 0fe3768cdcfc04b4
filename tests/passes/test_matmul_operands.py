"""Thin products become sums, and operands that TMA cannot address are copied."""

from functools import partial

import pytest

from refuse import ir
from refuse.dtypes import BF16, F16, F32, F64, I8, I32, I64, U8
from refuse.graph.build import cast
from refuse.kernel.target import GPUS, H100, host
from refuse.passes.matmul_operands import legalize_matmuls, stored_base, tensor_type
from tests.support.graphs import array, check_left_alone, check_pass, graph_of

for_h100 = partial(legalize_matmuls, target=H100)
for_cpu = partial(legalize_matmuls, target=host(4))


def product(m, depth, n, dtype=F16, **options):
    a, b = array("a", m, depth, dtype=dtype), array("b", depth, n, dtype=dtype)
    return graph_of(ir.Matmul(a, b), **options)


# Thin products


def test_a_product_with_a_vector_is_a_sum():
    golden = """
        a: f32[100, 16] = input
        b: f32[16, 1] = input
        v0: f32[100, 1] = matmul(a, b)
        return v0
        =>
        a: f32[100, 16] = input
        b: f32[16, 1] = input
        v0: f32[100, 16, 1] = reshape(a)
        v1: f32[1, 16, 1] = reshape(b)
        v2: f32[100, 16, 1] = expand(v1)
        v3: f32[100, 16, 1] = multiply(v0, v2)
        v4: f32[100, 1, 1] = reduce(add, v3, axes=[1])
        v5: f32[100, 1] = reshape(v4)
        return v5
    """
    check_pass(for_h100, product(100, 16, 1, F32), golden)


def test_a_batch_of_small_products_is_a_sum():
    a, b = array("a", 3, 8, 5, dtype=I32), array("b", 3, 5, 8, dtype=I32)
    golden = """
        a: i32[3, 8, 5] = input
        b: i32[3, 5, 8] = input
        v0: i32[3, 8, 8] = matmul(a, b)
        return v0
        =>
        a: i32[3, 8, 5] = input
        b: i32[3, 5, 8] = input
        v0: i32[3, 8, 5, 1] = reshape(a)
        v1: i32[3, 8, 5, 8] = expand(v0)
        v2: i32[3, 1, 5, 8] = reshape(b)
        v3: i32[3, 8, 5, 8] = expand(v2)
        v4: i32[3, 8, 5, 8] = multiply(v1, v3)
        v5: i32[3, 8, 1, 8] = reduce(add, v4, axes=[2])
        v6: i32[3, 8, 8] = reshape(v5)
        return v6
    """
    check_pass(for_h100, graph_of(ir.Matmul(a, b)), golden)


@pytest.mark.parametrize("run", [for_h100, for_cpu], ids=["h100", "cpu"])
def test_a_sum_rounds_16_bit_operands_as_a_product_does_and_adds_in_f32(run):
    golden = """
        a: f16[1, 16] = input
        b: f16[16, 1] = input
        v0: f16[1, 1] = matmul(a, b)
        return v0
        =>
        a: f16[1, 16] = input
        b: f16[16, 1] = input
        v0: f16[1, 16] = cast(a)
        v1: f32[1, 16] = cast(v0)
        v2: f32[1, 16, 1] = reshape(v1)
        v3: f16[16, 1] = cast(b)
        v4: f32[16, 1] = cast(v3)
        v5: f32[1, 16, 1] = reshape(v4)
        v6: f32[1, 16, 1] = multiply(v2, v5)
        v7: f32[1, 1, 1] = reduce(add, v6, axes=[1])
        v8: f32[1, 1] = reshape(v7)
        v9: f16[1, 1] = demote(v8)
        return v9
    """
    check_pass(run, product(1, 16, 1), golden)


@pytest.mark.parametrize("sizes", [(5, 16, 13), (100, 16, 2), (0, 16, 1)])
def test_a_product_with_more_results_or_with_none_stays(sizes):
    check_left_alone(for_h100, product(*sizes))


@pytest.mark.parametrize("sizes", [(100, 16, 1), (1, 16, 2), (8, 5, 8)])
def test_blas_keeps_all_but_inner_products(sizes):
    check_left_alone(for_cpu, product(*sizes, F32))


# Aligned copies. A product of 256 x 4096 x 256 has just enough terms to pay for one.


def test_rows_that_are_no_multiple_of_16_bytes_are_copied():
    golden = """
        a: f16[256, 4097] = input
        b: f16[4097, 256] = input
        v0: f16[256, 256] = matmul(a, b)
        return v0
        =>
        a: f16[256, 4097] = input
        b: f16[4097, 256] = input
        v0: f16[256, 4097] = copy(a, aligned=True)
        v1: f16[256, 256] = matmul(v0, b)
        return v1
    """
    check_pass(for_h100, product(256, 4097, 256), golden)


def test_an_operand_that_starts_off_16_bytes_is_copied():
    a, b = array("a", 256, 4096, dtype=F16), array("b", 4096, 256, dtype=F16, misalignment=1)
    golden = """
        a: f16[256, 4096] = input
        b: f16[4096, 256] = input(misalignment=1)
        v0: f16[256, 256] = matmul(a, b)
        return v0
        =>
        a: f16[256, 4096] = input
        b: f16[4096, 256] = input(misalignment=1)
        v0: f16[4096, 256] = copy(b, aligned=True)
        v1: f16[256, 256] = matmul(a, v0)
        return v1
    """
    check_pass(for_h100, graph_of(ir.Matmul(a, b)), golden)


def test_a_copy_runs_the_way_that_its_operand_does():
    a = array("a", 257, 4096, dtype=F16, strides=(1, 257))
    b = array("b", 4096, 256, dtype=F16)
    golden = """
        a: f16[257, 4096] = input(strides=[1, 257])
        b: f16[4096, 256] = input
        v0: f16[257, 256] = matmul(a, b)
        return v0
        =>
        a: f16[257, 4096] = input(strides=[1, 257])
        b: f16[4096, 256] = input
        v0: f16[4096, 257] = permute(a, axes=[1, 0])
        v1: f16[4096, 257] = copy(v0, aligned=True)
        v2: f16[257, 4096] = permute(v1, axes=[1, 0])
        v3: f16[257, 256] = matmul(v2, b)
        return v3
    """
    check_pass(for_h100, graph_of(ir.Matmul(a, b)), golden)


def test_bytes_are_copied_as_bytes_and_along_the_depth():
    a, b = array("a", 256, 4096, dtype=I8), array("b", 4096, 256, dtype=I8)
    golden = """
        a: i8[256, 4096] = input
        b: i8[4096, 256] = input
        v0: i32[256, 4096] = cast(a)
        v1: i32[4096, 256] = cast(b)
        v2: i32[256, 256] = matmul(v0, v1)
        return v2
        =>
        a: i8[256, 4096] = input
        b: i8[4096, 256] = input
        v0: i32[256, 4096] = cast(a)
        v1: i8[256, 4096] = permute(b, axes=[1, 0])
        v2: i8[256, 4096] = copy(v1, aligned=True)
        v3: i8[4096, 256] = permute(v2, axes=[1, 0])
        v4: i32[4096, 256] = cast(v3)
        v5: i32[256, 256] = matmul(v0, v4)
        return v5
    """
    check_pass(for_h100, graph_of(ir.Matmul(cast(a, I32), cast(b, I32))), golden, values=False)


def test_f32_is_copied_along_the_depth_once_tensor_cores_may_take_it():
    golden = """
        a: f32[256, 4096] = input
        b: f32[4096, 256] = input
        v0: f32[256, 256] = matmul(a, b)
        return v0
        =>
        a: f32[256, 4096] = input
        b: f32[4096, 256] = input
        v0: f32[256, 4096] = permute(b, axes=[1, 0])
        v1: f32[256, 4096] = copy(v0, aligned=True)
        v2: f32[4096, 256] = permute(v1, axes=[1, 0])
        v3: f32[256, 256] = matmul(a, v2)
        return v3
    """
    check_pass(for_h100, product(256, 4096, 256, F32, tf32=True), golden)


def test_a_copy_holds_only_what_is_viewed_and_a_broadcast_batch_once():
    a, b = array("a", 256, 258, dtype=F16), array("b", 16, 256, 256, dtype=F16)
    viewed = ir.Expand(ir.Slice(a, (0, 1), (1, 1), (256, 256)), (16, 256, 256))
    golden = """
        a: f16[256, 258] = input
        b: f16[16, 256, 256] = input
        v0: f16[256, 256] = slice(a, starts=[0, 1], steps=[1, 1])
        v1: f16[16, 256, 256] = expand(v0)
        v2: f16[16, 256, 256] = matmul(v1, b)
        return v2
        =>
        a: f16[256, 258] = input
        b: f16[16, 256, 256] = input
        v0: f16[256, 256] = slice(a, starts=[0, 1], steps=[1, 1])
        v1: f16[256, 256] = copy(v0, aligned=True)
        v2: f16[16, 256, 256] = expand(v1)
        v3: f16[16, 256, 256] = matmul(v2, b)
        return v3
    """
    check_pass(for_h100, graph_of(ir.Matmul(viewed, b)), golden)


def test_two_large_operands_whose_rows_straddle_sectors_are_both_copied():
    golden = """
        a: f16[8192, 72] = input
        b: f16[72, 8200] = input
        v0: f16[8192, 8200] = matmul(a, b)
        return v0
        =>
        a: f16[8192, 72] = input
        b: f16[72, 8200] = input
        v0: f16[8192, 72] = copy(a, aligned=True)
        v1: f16[72, 8200] = copy(b, aligned=True)
        v2: f16[8192, 8200] = matmul(v0, v1)
        return v2
    """
    check_pass(for_h100, product(8192, 72, 8200), golden, values=False)


def test_a_large_f32_operand_that_runs_along_k_is_transposed_once():
    golden = """
        a: f32[2048, 72] = input
        b: f32[72, 2056] = input
        v0: f32[2048, 2056] = matmul(a, b)
        return v0
        =>
        a: f32[2048, 72] = input
        b: f32[72, 2056] = input
        v0: f32[72, 2048] = permute(a, axes=[1, 0])
        v1: f32[72, 2048] = copy(v0, aligned=True)
        v2: f32[2048, 72] = permute(v1, axes=[1, 0])
        v3: f32[2048, 2056] = matmul(v2, b)
        return v3
    """
    check_pass(for_h100, product(2048, 72, 2056, dtype=F32), golden, values=False)


def in_runs(length):
    """A matrix whose rows come in runs of `length`, with gaps between them."""
    runs = array("a", 256 // length, length, 4096, dtype=F16, strides=(1 << 20, 4096, 1))
    return ir.Reshape(runs, (256, 4096))


def in_batches(axes):
    """Matrices along some batch axes, no two of which merge."""
    strides = (*(3**axis << 20 for axis in reversed(range(axes))), 4096, 1)
    return array("a", *(2,) * axes, 256, 4096, dtype=F16, strides=strides)


ADDRESSABLE = {
    "runs of whole boxes": (in_runs(64), True),
    "runs shorter than a box": (in_runs(32), False),
    "gaps along the depth": (
        ir.Reshape(array("a", 256, 64, 64, dtype=F16, strides=(8192, 128, 1)), (256, 4096)),
        False,
    ),
    "five axes": (in_batches(3), True),
    "six axes": (in_batches(4), False),
    "every other column": (array("a", 256, 4096, dtype=F16, strides=(8192, 2)), False),
    "rows backwards": (array("a", 256, 4096, dtype=F16, strides=(-4096, 1)), False),
    "a repeated column": (array("a", 256, 4096, dtype=F16, strides=(1, 0)), False),
}


@pytest.mark.parametrize("name", ADDRESSABLE)
def test_a_view_is_copied_unless_the_fast_main_loops_can_address_it(name):
    a, is_addressed = ADDRESSABLE[name]
    result = for_h100(graph_of(ir.Matmul(a, array("b", *a.shape[:-2], 4096, 256, dtype=F16))))
    assert sum(isinstance(node, ir.Copy) for node in result.nodes) == (0 if is_addressed else 1)


NOT_WORTH_A_COPY = {
    "aligned rows": product(256, 4096, 256),
    "too few terms": product(256, 4095, 256),
    "too little reuse": product(1024, 4097, 120),
    "f32 without tf32": product(256, 4097, 256, F32),
    "float64": product(256, 4097, 256, F64, tf32=True),
    "one operand straddles": product(2048, 72, 2048),
    "both straddle with too little reuse": product(2040, 72, 2056),
    "two stored types": graph_of(
        ir.Matmul(array("a", 256, 4097, dtype=F16), cast(array("b", 4097, 256, dtype=I8), F16))
    ),
}


@pytest.mark.parametrize("name", NOT_WORTH_A_COPY)
def test_operands_stay_where_a_copy_would_not_pay(name):
    check_left_alone(for_h100, NOT_WORTH_A_COPY[name])


@pytest.mark.parametrize("target", [GPUS["sm_75"], host(4)], ids=lambda target: target.arch)
def test_nothing_is_copied_without_tensor_cores(target):
    check_left_alone(partial(legalize_matmuls, target=target), product(256, 4097, 256))


def test_an_aligned_copy_is_not_copied_again():
    check_left_alone(for_h100, for_h100(product(256, 4097, 256)))


# What a product reads, and in which type


def test_a_product_reads_through_views_and_exact_casts_only():
    x = array("x", 8, 8, dtype=F16)
    assert stored_base(ir.Permute(cast(ir.Reshape(x, (4, 16)), F32), (1, 0))) is x
    for computed in (cast(x, BF16), -x, ir.Copy(x)):
        assert stored_base(ir.Permute(computed, (1, 0))) is computed


@pytest.mark.parametrize(
    ("result", "stored", "tf32", "wanted"),
    [
        (F16, (F16, F16), False, "float16"),
        (F32, (BF16, BF16), False, "bfloat16"),
        (F16, (F16, I8), False, "float16"),
        (F32, (F32, F32), True, "float32"),
        (I32, (I8, I8), False, "int8"),
        (I32, (U8, U8), False, "uint8"),
        (F32, (F32, F32), False, "None"),
        (F32, (F16, BF16), True, "None"),
        (F32, (F16, F32), True, "None"),
        (F64, (F16, F16), True, "None"),
        (I32, (I8, U8), False, "None"),
        (I64, (I8, I8), False, "None"),
    ],
)
def test_tensor_cores_take_only_what_they_multiply_exactly(result, stored, tf32, wanted):
    assert str(tensor_type(result, stored, tf32)) == wanted
