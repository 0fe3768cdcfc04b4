"""The lowering of scalar ops: their values on the host, and their code for NVPTX."""

import itertools
import re
import subprocess
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

from refuse.dtypes import BF16, BOOL, F16, F32, F64, I8, I32, SHORT_NAMES, U8
from refuse.ops import APPROXIMATE, OPS, PREDICATES
from tests.support import maths_cases as cases
from tests.support.maths_harness import (
    F16CHost,
    FlushingHost,
    PackingHost,
    RoughHost,
    find_ptxas,
    host_features,
    on_host,
    to_ptx,
)

MACHINES = pytest.mark.parametrize("machine", [None, RoughHost()], ids=["plain", "rough"])
needs_long_double = pytest.mark.skipif(not cases.HAS_LONG_DOUBLE, reason="no type wider than f64")


def result_dtype(op, dtype):
    return BOOL if op in PREDICATES else dtype


@MACHINES
@pytest.mark.parametrize("op", cases.INTERVALS)
def test_f32_accuracy(op, machine):
    cases.check_accuracy(op, F32, on_host(op, F32, machine))


@needs_long_double
@pytest.mark.parametrize("op", cases.INTERVALS)
def test_f64_accuracy(op):
    cases.check_accuracy(op, F64, on_host(op, F64, lanes=4))


@pytest.mark.parametrize("op", cases.INTERVALS)
def test_functions_of_scalars(op):
    lanes, uniform = (1, ()) if OPS[op].arity == 1 else (2, (1,))
    cases.check_accuracy(op, F32, on_host(op, F32, RoughHost(), lanes, uniform))


@pytest.mark.parametrize(("op", "dtype"), cases.exact_cases(), ids=str)
def test_exact_ops(op, dtype):
    result = U8 if op == "bitwise_count" else result_dtype(op, dtype)
    cases.check_exact(op, dtype, on_host(op, result))


@pytest.mark.parametrize("op", [op for op in cases.EXACT if OPS[op].arity > 1])
def test_scalars_mix_with_vectors(op):
    dtypes = cases.dtypes_of(op)
    for dtype in [dtype for dtype in (I32, F32) if dtype in dtypes]:
        for uniform in [(0,), (1,), (0, 1, 2)]:
            lanes = 4 if len(uniform) == 1 else 1
            compute = on_host(op, result_dtype(op, dtype), lanes=lanes, uniform=uniform)
            cases.check_exact(op, dtype, compute, count=20)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_fma_rounds_once(dtype):
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 50)).astype(dtype)
    errors = on_host("fma", dtype)(a, b, -(a * b))
    for x, y, product, error in np.stack([a, b, a * b, errors], axis=1).tolist():
        assert Fraction(x) * Fraction(y) == Fraction(product) + Fraction(error)


@MACHINES
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_whole_results_are_exact(dtype, machine):
    def compute(op, *arrays):
        return on_host(op, dtype, machine)(*(np.array(x, dtype) for x in arrays)).tolist()

    info = np.finfo(dtype)
    exponents = list(range(info.minexp - info.nmant, info.maxexp))
    powers = [2.0**n for n in exponents]
    assert compute("exp2", exponents) == powers
    assert compute("log2", powers) == exponents
    assert compute("log10", [10.0**n for n in range(11)]) == list(range(11))
    assert compute("cbrt", [n**3 for n in range(-250, 250)]) == list(range(-250, 250))
    pairs = [(x, n) for x in range(-99, 100) for n in range(53) if abs(x**n) < 2**info.nmant]
    assert compute("power", *zip(*pairs, strict=True)) == [x**n for x, n in pairs]
    assert compute("exp", [0]) == compute("cos", [0]) == compute("cosh", [0]) == [1]


@MACHINES
@pytest.mark.parametrize(("op", "literal"), cases.LITERALS, ids=str)
def test_f32_with_a_literal(op, literal, machine):
    cases.check_literal(op, literal, F32, on_host(op, F32, machine, literal=literal))
    x, arrays, _ = cases.literal_sweep(op, literal, F32)
    cases.check_approximation(
        op, arrays, on_host(APPROXIMATE[op], F32, machine, literal=literal)(x)
    )


@needs_long_double
@pytest.mark.parametrize(("op", "literal"), cases.LITERALS, ids=str)
def test_f64_with_a_literal(op, literal):
    cases.check_literal(op, literal, F64, on_host(op, F64, lanes=4, literal=literal))


@MACHINES
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_whole_powers_of_literals_are_exact(dtype, machine):
    def compute(literal, x):
        return on_host("power", dtype, machine, literal=literal)(np.array(x, dtype)).tolist()

    for base in (2, 3, 4, 5, 6, 7, 8, 10, 16, 100, 256):
        exponents = [n for n in range(53) if base**n < 2 ** np.finfo(dtype).nmant]
        assert compute((0, base), exponents) == [base**n for n in exponents]
    roots = range(-20, 21)
    assert compute((1, 5), roots) == [n**5 for n in roots]
    assert compute((1, 1.5), [n * n for n in roots]) == [abs(n) ** 3 for n in roots]


@pytest.mark.parametrize("dtype", cases.INTEGERS, ids=str)
@pytest.mark.parametrize("op", ["floor_divide", "remainder"])
def test_integer_division_by_a_literal(op, dtype):
    x = cases.inputs(op, dtype, 300)[0]
    for y in np.array([0, 1, 7, 8, 10, -1, -8, np.iinfo(dtype).max // 2]).astype(dtype):
        assert np.array_equal(on_host(op, dtype, literal=(1, y))(x), cases.exact(op, x, y))


@pytest.mark.parametrize("dtype", [I8, U8], ids=str)
def test_bytes_in_words_do_not_spill_into_their_neighbours(dtype):
    for op in ("add", "subtract"):
        cases.check_exact(op, dtype, on_host(op, dtype, PackingHost()))
    cases.check_cast(dtype, F32, on_host("cast", F32, PackingHost()))
    x = np.arange(256).astype(dtype)
    for op, count in itertools.product(("left_shift", "right_shift"), (0, 3, 7, 8)):
        shift = on_host(op, dtype, PackingHost(), literal=(1, count))
        assert np.array_equal(shift(x), getattr(np, op)(x, count))


def test_a_vector_of_divisors_gives_numpys_quotients():
    """The steps rely on a GPU's reciprocal being better than its bound at the hardest divisors."""
    divide = on_host("divide", F32, FlushingHost())
    cases.check_exact("divide", F32, divide)
    cases.check_quotients(lambda x, y: divide(x.repeat(8), y.repeat(8))[::8])


def test_a_shared_divisor_rounds_correctly():
    cases.check_quotients(on_host("divide", F32, RoughHost(), uniform=(1,)))


def check_approximation(op, compute, absolute=np.inf):
    arrays = cases.inputs(op, F32)
    assert not np.any(cases.check_approximation(op, arrays, compute(*arrays)) > absolute)


@MACHINES
@pytest.mark.parametrize("op", APPROXIMATE)
def test_approximations(op, machine):
    absolute = {"tanh": 3e-7, "erf": 2.5e-7, "erfc": 2e-5}.get(op, np.inf)
    check_approximation(op, on_host(APPROXIMATE[op], F32, machine), absolute)


@MACHINES
def test_approximate_logaddexp_where_its_terms_cancel(machine):
    share = np.geomspace(1e-30, 0.5, 20_000)
    for total in (1.000001, 1.0001, 1.01, 1.02):
        arrays = [np.log(part * total).astype(F32) for part in (share, 1 - share)]
        actual = on_host("approx_logaddexp", F32, machine)(*arrays)
        cases.check_approximation("logaddexp", arrays, actual)


@MACHINES
def test_approximate_division_by_a_scalar(machine):
    check_approximation("divide", on_host("approx_divide", F32, machine, uniform=(1,)))


@MACHINES
def test_approximate_tanh_keeps_its_tail(machine):
    x = np.linspace(-12, -2, 5000, dtype=F32)
    assert np.abs(on_host("approx_tanh", F32, machine)(x) - np.tanh(x.astype(F64))).max() < 1e-7


@pytest.mark.parametrize(
    ("source", "dtype"), list(itertools.permutations(cases.DTYPES, 2)), ids=str
)
def test_casts(source, dtype):
    cases.check_cast(source, dtype, on_host("cast", dtype))


@pytest.mark.parametrize("lanes", [1, 2, 4, 64])
@pytest.mark.parametrize("half", [F16, BF16], ids=str)
def test_16_bit_casts_at_every_width(half, lanes):
    has_f16c = host_features().get("f16c")
    for machine in [None, F16CHost()] if has_f16c and half == F16 else [None]:
        cases.check_cast(half, F32, on_host("cast", F32, machine, lanes))
        for source in (I8, U8, F32, F64):
            cases.check_cast(source, half, on_host("cast", half, machine, lanes))


@pytest.mark.parametrize(("source", "dtype"), cases.bitcast_pairs(), ids=str)
def test_bitcasts(source, dtype):
    x = cases.edges(BOOL).view(source) if dtype == BOOL else cases.cast_inputs(source)
    assert on_host("bitcast", dtype)(x).tobytes() == x.tobytes()


@pytest.mark.parametrize("half", [F16, BF16], ids=str)
def test_where_moves_16_bit_floats(half):
    x = cases.cast_inputs(half)
    condition = np.arange(len(x)) % 3 == 0
    actual = on_host("where", half)(condition, x, x[::-1])
    assert actual.tobytes() == np.where(condition, x, x[::-1]).tobytes()


def all_signatures():
    for op in [*cases.EXACT, *cases.INTERVALS]:
        for dtype in cases.dtypes_of(op):
            yield op, cases.operand_dtypes(op, dtype), result_dtype(op, dtype)
    for op, approximate in APPROXIMATE.items():
        yield approximate, [F32] * OPS[op].arity, F32
    for dtype in (F32, F64):
        yield "fma", [dtype] * 3, dtype
    for source, dtype in itertools.permutations(SHORT_NAMES, 2):
        yield "cast", [source], dtype


@pytest.mark.parametrize(("arch", "lanes"), [("sm_75", 1), ("sm_75", 4), ("sm_90a", 4)])
def test_everything_assembles(arch, lanes, tmp_path):
    ptx = to_ptx(all_signatures(), arch, lanes)
    assert ".extern" not in ptx
    ptxas = find_ptxas()
    if ptxas is None:
        pytest.skip("needs ptxas")
    (tmp_path / "all.ptx").write_text(ptx)
    subprocess.run([ptxas, "-O0", f"-arch={arch}", "all.ptx"], cwd=tmp_path, check=True)


def instructions(op, source, dtype):
    """Those for 8 elements, less memory traffic and what ptxas folds into operands."""
    names = re.findall(r"^\t([a-z][\w.]+)", to_ptx([(op, [source], dtype)], "sm_90a", 8), re.M)
    return [
        name for name in names if not name.startswith(("ld", "st", "cvta", "ret", "mov", "abs"))
    ]


@pytest.mark.parametrize(
    ("op", "budget"),
    [
        *[("exp", 9), ("log", 25), ("tanh", 14), ("erf", 17), ("erfc", 42), ("rsqrt", 1)],
        *[("approx_log", 7), ("approx_log1p", 7), ("approx_expm1", 7), ("approx_sqrt", 1)],
        *[("approx_exp", 3), ("approx_tanh", 8), ("approx_erf", 14)],
    ],
)
def test_hot_functions_are_short(op, budget):
    assert len(instructions(op, F32, F32)) <= 8 * budget


@pytest.mark.parametrize(
    ("source", "dtype", "expected"),
    [
        (BF16, F32, {"shl.b32": 4, "and.b32": 4}),
        (F32, BF16, {"cvt.rn.bf16x2.f32": 4}),
        (F32, F16, {"cvt.rn.f16x2.f32": 4}),
        (U8, F16, {"prmt.b32": 4, "add.rn.f16x2": 4}),
        (I8, F16, {"xor.b32": 2, "prmt.b32": 4, "add.rn.f16x2": 4}),
        (I8, BF16, {"xor.b32": 2, "prmt.b32": 12, "add.rn.f32": 8}),
    ],
)
def test_hot_casts_work_on_whole_registers(source, dtype, expected):
    assert Counter(instructions("cast", source, dtype)) == expected
