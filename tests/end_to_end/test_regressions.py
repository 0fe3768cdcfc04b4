"""One case for each kind of fault that users of other fusers have reported.

A case returns `(fn, calls)` or `(fn, calls, reference)`. `fn` is jitted once and called with each
tuple of `calls` in turn; their strides and alignment are part of the case. Float sums add terms of
one sign, so a relative tolerance is enough.
"""

import copy

import ml_dtypes
import numpy as np
import pytest

import refuse
from tests.support import assert_same

CASES = []
f16, f32, f64, bf16 = np.float16, np.float32, np.float64, ml_dtypes.bfloat16
INF, NAN = float("inf"), float("nan")


def case(f):
    CASES.append(f)
    return f


def pos(rng, *shape, dtype=f32):
    """Values in [0.5, 1.5), so that sums do not cancel."""
    return rng.uniform(0.5, 1.5, shape).astype(dtype)


def ints(rng, dtype, *shape):
    """Integers over the whole range of dtype."""
    info = np.iinfo(dtype)
    return rng.integers(info.min, info.max, shape, dtype=dtype, endpoint=True)


def all_pairs(rng, left, right, dtype):
    """Every (left, right) pair three times, shuffled over vector lanes and the scalar tail."""
    a, b = np.meshgrid(np.array(left, dtype), np.array(right, dtype))
    order = rng.permutation(3 * a.size) % a.size
    return a.ravel()[order], b.ravel()[order]


def in_float64(fn, dtype):
    """Reference: run fn in float64 and cast every result to dtype."""
    return lambda *args: tuple(r.astype(dtype) for r in fn(*(a.astype(f64) for a in args)))


@case
def reduce_over_expanded_axis():
    """A stride-0 axis is counted once, or a kept stride-0 axis shrinks to size 1."""
    rng = np.random.default_rng(1)

    def fn(x):
        wide = np.broadcast_to(x[:, None, :], (x.shape[0], 5, x.shape[1]))
        return (
            x.sum(axis=0),
            x.sum(axis=1),
            wide.sum(axis=1),
            wide.prod(axis=1),
            wide.mean(axis=(0, 1)),
            wide.max(axis=2),
            wide.argmax(axis=1),
            np.cumsum(wide, axis=1),
        )

    stored = [pos(rng, 7, 33), pos(rng, 1, 33), pos(rng, 7, 1), pos(rng, 1, 1)]
    return fn, [(np.broadcast_to(s, (7, 33)),) for s in stored]


@case
def flip_repeat_roll_chain():
    """Index // and % are simplified as if never negative, after flips, rolls and concatenation."""
    rng = np.random.default_rng(3)

    def fn(x):
        a = np.repeat(x.T, 3, axis=1).reshape(-1)[::-1]
        b = np.roll(np.tile(x[::-2, 1:], (2, 3)), (-11, 40), axis=(0, 1))
        c = np.concatenate([x[0], np.flip(x.T).reshape(-1), b.reshape(-1)[-2::-5]])
        return a[4::7] * 2, b, np.roll(c, -13), np.roll(x.T, 8)

    return fn, [(pos(rng, 5, 6),), (pos(rng, 9, 4)[::-1],), (pos(rng, 1, 2),)]


@case
def slices_off_vector_alignment():
    """A vector load is kept although a slice start, row pitch or transpose misaligns it."""
    rng = np.random.default_rng(7)

    def fn(x):
        return (
            x[:, 1:65] + x[:, 2:66] + x[:, :64],
            x[1:, 3:].max(axis=1),
            x.reshape(-1)[5:1029] + 1,
            x[:, 64:0:-1] + x[:, :64],
            x[:32, 1:33].T.astype(f32) * x[1:33, :32],
        )

    pitches = [(72, f32), (67, f32), (66, f16), (68, bf16), (80, np.int8)]  # whole numbers: exact
    return fn, [(rng.integers(0, 40, (33, n)).astype(t),) for n, t in pitches]


@case
def pad_then_exp_sum():
    """A pad is moved across an op with f(0) != 0, or its mask is lost inside a split reduction."""
    rng = np.random.default_rng(8)

    def fn(x):
        width = ((1, 2), (3, 2))
        return (
            np.exp(np.pad(x, width)).sum(axis=1),
            np.pad(np.exp(x), width).sum(axis=1),
            np.pad(1 / x, width).reshape(-1)[1:],
            np.pad(x + 4, width).min(axis=1),
            np.pad((x > 1).sum(axis=1) + 7, (1, 0)).sum(),
        )

    return fn, [(pos(rng, 5, 13),), (pos(rng, 3, 9001),)]


@case
def idle_lanes_in_reductions():
    """Lanes past the end of a row feed 0 or a wrong identity into min, max, prod, all or argmax."""
    rng = np.random.default_rng(10)

    def fn(x):
        return (
            x.max(axis=1),
            x.min(axis=1),
            x.argmax(axis=1),
            x.argmin(axis=1),
            x.max(axis=0),
            x.all(axis=1),
            x.any(axis=1),
            (x != 0).prod(axis=1),
        )

    def rows(dtype, lowest, highest, n):
        v = rng.integers(3, 100, n)
        other = -v if lowest < 0 else v
        return (
            np.stack(
                [
                    v.astype(dtype),
                    other.astype(dtype),
                    np.full(n, lowest, dtype),
                    np.full(n, highest, dtype),
                ]
            ),
        )

    return fn, [
        rows(np.int8, -128, 127, 19),
        rows(np.uint8, 0, 255, 35),
        rows(np.int64, -(2**63), 2**63 - 1, 257),
        rows(np.uint64, 0, 2**64 - 1, 33),
        rows(f32, -INF, INF, 1031),
        rows(np.bool_, False, True, 5),
    ]


@case
def zero_size_dims():
    """An empty operand gives an empty launch, a division by zero or an unwritten output."""
    rng = np.random.default_rng(11)

    def fn(x, y):
        return (
            x * 2,
            x.sum(axis=0),
            x.prod(axis=0),
            (x > 0).all(axis=0),
            (x > 0).any(),
            x.max(axis=1),
            np.cumsum(x, axis=0),
            np.concatenate([x, y, y[2:2]]),
            np.pad(x, 1, constant_values=2),
            x.T @ x,
            np.roll(x, 3, axis=0),
        )

    return fn, [(pos(rng, n, 5), pos(rng, 3, 5)) for n in (2, 0, 1, 0)]


@case
def more_than_65535_blocks():
    """A batch or row count lands on grid y or z, which stop at 65535."""
    rng = np.random.default_rng(13)

    def fn(a, b):
        return (
            a @ b,
            a.sum(axis=2),
            a.sum(axis=1),
            np.cumsum(a, axis=1),
            np.transpose(a, (0, 2, 1)) + b,
            np.transpose(a, (2, 1, 0)) * 2,
        )

    return fn, [(pos(rng, n, 2, 3), pos(rng, n, 3, 2)) for n in (65535, 65536, 140003)]


@case
def index_values_past_32_bits():
    """int64 values made from arange, or offsets into a huge view, are computed in 32 bits."""
    rng = np.random.default_rng(14)

    def fn(x):
        n = x.shape[0]
        i = np.arange(n, like=x)
        # 2.3e9 elements, never stored: NumPy keeps this a view, and so should a fuser.
        view = np.broadcast_to(x[:, None, None], (n, 300, 300)).reshape(n, 90000)
        return i * 700_000_001 + x, (i * i * i) % 1009 + x, view[::-499, ::-9001] + 1

    return fn, [(rng.integers(-100, 100, 26003, dtype=np.int8),)]


@case
def variance_with_large_mean():
    """Variance computed as E[x*x] - E[x]**2 cancels when the mean dwarfs the spread."""
    rng = np.random.default_rng(15)

    def fn(x):
        return x.var(axis=1), x.std(axis=0, ddof=1), x.var()

    calls = [
        ((rng.standard_normal(s) + m).astype(f32),)
        for s, m in [((48, 301), 150), ((129, 64), -120)]
    ]
    return fn, calls, in_float64(fn, f32)


@case
def nan_in_max_and_argmax():
    """The hardware max drops NaN, or argmax misses the FIRST NaN when partial results merge."""
    rng = np.random.default_rng(16)

    def fn(x):
        return (
            x.max(axis=1),
            x.min(axis=0),
            x.argmax(axis=1),
            x.argmin(axis=1),
            x.argmax(),
            np.maximum(x, 1),
            np.minimum(1, x),
            np.fmax(x, 1),
            np.clip(x, 0.75, 1.25),
            np.clip(x[0], x, 2),
            np.clip(x, 1.25, 0.75),
        )

    def data(n, dtype):
        x = pos(rng, 6, n, dtype=dtype)
        x[1, -1] = x[2, 0] = x[3, n // 3] = x[3, n - 2] = x[4] = NAN
        x[3, 1], x[5, n // 2] = INF, INF
        return (x,)

    return fn, [data(9, f32), data(40001, f32), data(515, f16), data(70, f64)]


@case
def recomputed_product_is_identical():
    """x*c is rounded inside the max but fused into an FMA in x*c - max, so the peak is not 0."""
    rng = np.random.default_rng(18)

    def fn(x):
        s = x * 7.3e10
        d = s - s.max(axis=1, keepdims=True)
        e = np.exp(d)
        return e / e.sum(axis=1, keepdims=True), (d == 0).sum(axis=1)

    return fn, [(pos(rng, 40, 37),), (pos(rng, 8, 20011),)]


@case
def half_precision_accumulators():
    """f16 partial sums stall or overflow although the true result fits."""
    rng = np.random.default_rng(19)

    def fn(x):
        return (
            x.sum(axis=0),
            np.cumsum(x, axis=0),
            (x * 64).mean(axis=0),
            (x * 64).mean(),
            (x * 64).var(axis=0),
            x.T @ x,
        )

    return (
        fn,
        [(pos(rng, 9001, 10, dtype=f16),), (pos(rng, 5000, 3, dtype=f16),)],
        in_float64(fn, f16),
    )


@case
def integer_floor_divide_signs():
    """Integer // and % truncate as in C, or trap on a zero divisor or MIN // -1."""
    rng = np.random.default_rng(21)

    def fn(a, b):
        return a // b, a % b, np.fmod(a, b), a // 8, a % 8, a // -3, a % -3

    def data(dtype):
        lo, hi = np.iinfo(dtype).min, np.iinfo(dtype).max
        return all_pairs(
            rng, [lo, -17, -16, -1, 0, 1, 16, 17, hi], [lo, -5, -1, 0, 1, 4, hi], dtype
        )

    return fn, [data(t) for t in (np.int8, np.int32, np.int64)]


@case
def bool_and_small_int_sums():
    """Sums of bool or 8-bit data keep the narrow dtype, or bool + bool stops being logical or."""
    rng = np.random.default_rng(23)

    def fn(x):
        return (
            x.sum(axis=1),
            x.sum(),
            np.cumsum(x, axis=1),
            x[:, :5].prod(axis=1),
            x.mean(axis=0),
            x.sum(axis=1, dtype=x.dtype),
            (x + x).sum(axis=0),
        )

    return fn, [
        (rng.random((7, 700)) < 0.8,),
        (ints(rng, np.uint8, 7, 700),),
        (ints(rng, np.int8, 7, 700),),
        (rng.integers(0, 3000, (7, 700), dtype=np.int16),),
    ]


@case
def explicit_casts_are_kept():
    """A narrowing astype that is widened again is dropped, with its rounding and overflow."""
    rng = np.random.default_rng(25)

    def fn(x):
        return (
            (x - x.astype(f16).astype(f32)) * 4096,
            (x - x.astype(bf16).astype(f32)) * 256,
            np.isinf((x * 1024).astype(f16)),
            x.astype(np.int32).astype(f32),
            (x / 512).astype(bool).astype(f32),
            x.astype(np.int32).astype(np.int8).astype(f32),
        )

    x = rng.uniform(-300, 300, 1003).astype(f32)
    x[::50] = 0
    return fn, [(x,)]


@case
def python_scalars_are_weak():
    """A Python scalar widens the result, skips rounding to f16, or wraps in a comparison."""
    rng = np.random.default_rng(26)

    def fn(x, h, u, step):
        return (
            x * (0.5 * step * step),
            x * np.float64(2),
            h == 0.3,
            h > 0.3,
            h * step,
            u > -7,
            u < 1000,
            u + 3,
            u * 0.5,
            np.where(u > 9, x, 0),
        )

    h = rng.choice(np.array([0.1, 0.3, 0.7], f16), 99)
    return fn, [(pos(rng, 99), h, ints(rng, np.uint8, 99), step) for step in (1.5, 3)]


@case
def float_division_is_exact():
    """Float // and % go through a rounded quotient, or / is an approximate reciprocal multiply."""
    rng = np.random.default_rng(27)

    def fn(a, b, k):
        return a // b, a % b, np.fmod(a, b), np.trunc((k * 41) / 41), np.trunc((k * 7) / k)

    def data(dtype):
        a, b = all_pairs(
            rng, [-9.25, -2, 0, 0.9, 2, 3, 7e17, INF], [-INF, -0.4, 0, 0.1, 0.3, 11, INF], dtype
        )
        return a, b, rng.integers(1, 900, 301).astype(dtype)

    return fn, [data(f32), data(f64)]


@case
def pow_special_cases():
    """pow as exp(y*log(x)) fails on negative, zero, 1 and inf bases; integer pow goes via float."""
    rng = np.random.default_rng(29)

    def fn(x, y, i, k):
        return np.power(x, y), x**3, x**0, x**-2, np.power(x, INF), np.power(i, k), i**21

    def data(dtype):
        return all_pairs(
            rng,
            [-INF, -2.5, -1, -0.0, 0, 0.5, 1, 3, INF, NAN],
            [-INF, -3, -0.5, 0, 1, 2, 2.5, 5, INF, NAN],
            dtype,
        ) + all_pairs(rng, [-7, -1, 0, 1, 5, 7], [0, 1, 2, 21, 22], np.int64)

    return fn, [data(f32), data(f64)]


@case
def subnormals_are_not_flushed():
    """Flush-to-zero instructions turn subnormal inputs or results into 0."""
    rng = np.random.default_rng(31)

    def fn(tiny, e):
        up = 2.0**126  # back to near 1, so that no atol can hide a flush
        return (
            tiny > 0,
            tiny * up,
            (tiny + tiny) * up,
            tiny / tiny[::-1],
            np.log(tiny),
            np.sqrt(tiny) * 2.0**63,
            np.exp2(e) * up,
            tiny.max() * up,
        )

    tiny = (rng.uniform(1, 2, 75) * 2.0**-130).astype(f32)
    return fn, [(tiny, rng.integers(-131, -124, 75).astype(f32))]


@case
def math_functions_at_extremes():
    """Textbook formulas or approximations overflow for large and cancel for tiny inputs."""
    rng = np.random.default_rng(32)

    def fn(big, small):
        return (
            np.arctan(big),
            np.arcsinh(-big),
            np.arccosh(big),
            np.tanh(big),
            np.sin(big),
            np.cos(big),
            np.hypot(big, big[::-1]),
            np.logaddexp(big, big),
            np.log1p(small) / small,
            np.expm1(small) / small,
            np.tanh(small) / small,
            np.sinh(small) / small,
            np.arcsinh(small) / small,
            np.sin(small) / small,
        )

    big, small = 10 ** rng.uniform(1, 37, 301), 10 ** rng.uniform(-30, -2, 301)
    return fn, [(big.astype(f32), small.astype(f32)), (big**8, small**8)]


@case
def duplicate_and_forwarded_outputs():
    """An output that is repeated, is an input, or is a view of one is lost or left unwritten."""
    rng = np.random.default_rng(33)

    def fn(x, unused, y):
        z = x + y
        return z, x, z, x + y, z.T, y[1:, ::-1], x.astype(x.dtype), z.sum(axis=0), x

    a, b = pos(rng, 9, 12), pos(rng, 10, 12)
    return fn, [(a, a, a), (a, b, pos(rng, 9, 12)), (b[:-1], a, b[1:])]  # same, apart, overlapping


@case
def cache_scalar_value():
    """A scalar argument's value is baked in and reused by later calls."""
    rng = np.random.default_rng(34)

    def fn(x, limit, gain):
        return np.clip(x * gain, None, limit), x**limit, x + (limit + 0.125)

    x = pos(rng, 5, 41)
    pairs = [(2.0, 1.0), (0.5, 1.0), (1.0, 0.0), (3.0, 2.5), (-1.0, 2.5), (-2.0, 2.5), (2.0, 1.0)]
    return fn, [(x, limit, np.array(gain, f32)) for limit, gain in pairs]


@case
def cache_strides_and_alignment():
    """A kernel built for contiguous, aligned data is reused for another layout of that shape."""
    rng = np.random.default_rng(36)

    def fn(x):
        return x * 3 + 1, x.sum(axis=1), x.reshape(-1)[::5]

    n = 64
    flat, wide = pos(rng, n * n + 8), pos(rng, 2 * n, 2 * n + 1)
    start = (-flat.ctypes.data % 16) // 4
    aligned, off1, off2 = (flat[start + k : start + k + n * n].reshape(n, n) for k in (0, 1, 2))
    packed = np.zeros(
        (n, n), [("tag", "u1"), ("v", "f4")]
    )  # stride 5: no multiple of the item size
    packed["v"] = pos(rng, n, n)
    windows = np.lib.stride_tricks.sliding_window_view(flat[: 2 * n - 1], n)
    views = [
        aligned,
        off1,
        off2,
        aligned.T,
        wide[:n, :n],
        wide[::2, 1::2],
        aligned[::-1, ::-1],
        np.broadcast_to(flat[:n], (n, n)),
        windows,
        packed["v"],
        aligned,
    ]
    return fn, [(v,) for v in views]


@case
def stencil_steps_do_not_explode():
    """Inlining each shifted use of a producer makes code size or run time exponential in depth."""
    rng = np.random.default_rng(38)

    def fn(u):
        for _ in range(16):
            u = 0.2 * (
                u + np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1)
            )
        return u

    return fn, [(pos(rng, 96, 130),)]


@case
def very_deep_chain():
    """A recursive or unmemoised graph walk dies on thousands of chained ops."""
    rng = np.random.default_rng(39)

    def fn(x):
        for k in range(800):
            x = (x ^ (x >> 7)) * 2654435761 + k
        return x

    return fn, [(ints(rng, np.uint32, 257),)]


@case
def hundreds_of_operands():
    """One kernel takes more pointers than the classic 4 KB parameter space holds."""
    rng = np.random.default_rng(40)

    def fn(*parts):
        return np.concatenate(parts) * 2

    return fn, [tuple(pos(rng, 1 + k % 5) for k in range(600))]


@case
def matmul_bias_shapes():
    """A fused bias is taken for one row, though it may be a column or larger than the product."""
    rng = np.random.default_rng(41)

    def fn(a, b, bias):
        return a @ b + bias, a[:1] @ b + a @ b[:, :1] + bias

    a, b = pos(rng, 24, 40), pos(rng, 40, 24)
    shapes = [(24,), (24, 1), (1, 24), (24, 24), (), (3, 1, 24)]
    return fn, [(a, b, pos(rng, *s) * 30) for s in shapes] + [(a, b, pos(rng, 24, dtype=f64))]


@case
def matmul_odd_k_with_prologue():
    """The K tail is unmasked, or masked before a fused exp; small K also exposes silent TF32."""
    rng = np.random.default_rng(42)

    def fn(a, b):
        return a @ b, np.exp(a) @ (1 / b)

    sizes = [(33, 1, 65), (17, 3, 9), (1, 37, 1), (65, 129, 31), (130, 1001, 7)]
    return fn, (
        [(pos(rng, m, k), pos(rng, k, n)) for m, k, n in sizes]
        + [(pos(rng, m, k, dtype=f16), pos(rng, k, n, dtype=f16)) for m, k, n in sizes[1:4]]
    )


@case
def results_beside_shifted_reads():
    """A result is placed through a read that starts one element early, and loses its last."""
    x = pos(np.random.default_rng(43), 8, 5)

    def fn(x):
        flat = x.reshape(-1)
        joined = np.concatenate([x[-2:] * 0, x[:-2]])
        return np.pad(flat[:-1], (1, 0)) + 1, flat * 2, joined.sum(1), x[::-1] * 3

    return fn, [(x,), (x[:4, :2],)]


@case
def inner_product_of_computed_halves():
    """An inner product skips the rounding that every other product gives its operands."""
    a, b, c = f16([2048, 2048]), f16([1, 0]), f16([1, -1])

    def fn(a, b, c):
        return (a + b) @ c, np.vdot(c, a + b), np.vecdot(np.stack([a + b] * 3), c)

    return fn, [(a, b, c)]


@case
def einsum_whose_intermediate_would_overflow():
    """Either pair's product is too large for a float16, and NumPy forms neither."""
    small, large = np.full((30, 40), 2.0**-10, np.float16), np.full((40, 40), 64, np.float16)

    def fn(small, large):
        early = np.einsum("i,ij,jk->k", large[0], large, small.T)
        return early, np.einsum("ij,jk,k->i", small, large, large[0])

    return fn, [(small, large)]


@case
def nan_constants_of_both_signs():
    """Constants are merged by their text, or by it share a kernel, and -nan prints as nan."""

    def fn(x, first):
        return np.copysign(x, np.copysign(NAN, first)), np.copysign(x, -np.copysign(NAN, first))

    return fn, [(np.ones(3, dtype), first) for dtype in (f32, f64, f16) for first in (1, -1)]


@case
def masked_store_of_a_wide_vector():
    """A CPU sends masked accesses to scratch memory, which must hold 128 lanes of int64."""

    def fn(x):
        return np.count_nonzero(x, 0)[x.shape[1] // 2 :].reshape(-1)

    return fn, [(np.ones(shape, f16),) for shape in ((4, 7312, 24), (9, 2368, 25), (5, 8860, 23))]


@case
def literal_exponent_of_a_narrower_type():
    """An exponent that promotion widens is still a literal, and NumPy takes the square root."""
    return lambda x: x ** f32(0.5), [(np.array([-INF, 4], dtype),) for dtype in (f32, f64)]


@pytest.mark.parametrize("dtype", [f32, f64])
@pytest.mark.parametrize("shape", [2**16, 2**22 + 3, (3, 2**18), (2**16, 200), (2**17, 3)], ids=str)
def test_long_sums_of_equal_terms_on_the_cpu(shape, dtype):
    """Each addition rounds the same way, so errors pile up in a long run of them."""
    x, axis = np.full(shape, 0.48937, dtype), int(np.argmax(shape))
    wavy = np.where(np.indices(x.shape)[axis] % 2, x, -x)

    def fn(x, wavy):
        return x.sum(axis), wavy.var(axis), np.exp(wavy - wavy.max(axis, keepdims=True)).sum(axis)

    exact = [y.astype(dtype) for y in fn(x.astype(np.longdouble), wavy.astype(np.longdouble))]
    assert_same(refuse.jit(fn, device="cpu")(x, wavy), exact, rtol=4e-7 if dtype == f32 else 1e-12)


@pytest.mark.parametrize("make_case", CASES, ids=lambda make_case: make_case.__name__)
def test_fault_is_absent(make_case, device):
    with np.errstate(all="ignore"):
        fn, calls, *own_reference = make_case()
        reference = own_reference[0] if own_reference else fn
        originals = copy.deepcopy(calls)
        jitted = refuse.jit(fn, device=device)
        # Compare only after the last call, so that a reused output buffer shows.
        results = [jitted(*args) for args in calls]
        for args, original, result in zip(calls, originals, results, strict=True):
            assert_same(args, original, rtol=0)
            assert_same(result, reference(*args))


def test_two_rules_of_division_do_not_undo_each_other(device):
    def function(x):
        x[x < 0] = 1
        pairs = np.lib.stride_tricks.sliding_window_view(x.reshape(-1), 2)
        rolled = np.roll(pairs, -8)
        rolled[-2::-3, :] -= np.pad(pairs.sum(keepdims=True), [(1, 0), (0, 0)]).T
        return rolled.T, np.concatenate([pairs, pairs], 1)

    x = np.asfortranarray(np.arange(-9, 93, dtype=np.float32).reshape(6, 17))
    found = refuse.jit(function, device=device)(x.copy(order="F"))
    for got, want in zip(found, function(x), strict=True):
        assert_same(got, want, rtol=0)


def test_scans_whose_only_result_overwrites_their_argument(device):
    def function(x):
        for _ in range(2):
            x[...] = np.cumsum(x)

    x = np.ones(4, f32)
    refuse.jit(function, device=device)(x)
    assert x.tolist() == [1, 3, 6, 10]


PEELED_ROWS = {
    "sums": lambda x, w: (x * w).sum(1),
    "scans": lambda x, w: (x * w).cumsum(1),
    "both ways": lambda x, w: ((x * w).sum(1), x.sum(0)),
    "tiled": lambda x, w: np.concatenate([w[:3], np.tile(w, 2), x[0].cumsum(), w, w]),
}


@pytest.mark.parametrize("name", PEELED_ROWS)
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_threads_past_the_last_peeled_row_stay_inside_a_shared_operand(name, dtype, device):
    x = (np.arange(667) % 3).astype(dtype)[1:].reshape(2, 333)
    w, function = (np.arange(333) % 2).astype(dtype), PEELED_ROWS[name]
    assert_same(refuse.jit(function, device=device)(x, w), function(x, w), rtol=0)
