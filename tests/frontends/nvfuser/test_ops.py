"""Each of `fd.ops` gives nvFuser's values and dtypes, here written out in NumPy."""

import math

import mpmath
import numpy as np
import pytest

from refuse import RefuseError
from refuse.dtypes import BF16, U32
from refuse.frontends.nvfuser.promotion import our_dtype
from refuse.frontends.nvfuser.table import MISSING, TABLE
from refuse.nvfuser import DataType, FusionDefinition
from tests.support import assert_same
from tests.support.verify import verify

f16, f32, f64, i32, i64 = np.float16, np.float32, np.float64, np.int32, np.int64
rng = np.random.default_rng(0)

X = rng.uniform(0.1, 0.9, (3, 4, 5)).astype(f32)
Y = rng.uniform(1, 2, (3, 4, 5)).astype(f32)
H = X.astype(f16)
ODD = np.array([-np.inf, -2.5, -1.5, -0.0, 0.5, 1.5, 3.25, np.inf, np.nan], f32)
A = np.array([-7, -7, 7, 7, -1, 1, 0, 12], i32)
B = np.array([2, -2, 2, -2, -3, -3, 3, 18], i32)
P, Q = np.array([False, False, True, True]), np.array([False, True, False, True])
INDEX = rng.integers(0, 4, (3, 2, 5))


def defined(build, *inputs):
    """A fusion of `build(fd.ops, *handles)`, and the handles of its results."""
    with FusionDefinition() as fd:
        results = build(fd.ops, *map(fd.from_pytorch, inputs))
        results = results if isinstance(results, tuple | list) else [results]
        for result in results:
            fd.add_output(result)
    return fd, results


def run(build, *inputs, device="sim"):
    fd, handles = defined(build, *inputs)
    verify(fd.plan(inputs, "cpu")._schedule.graph)
    results = fd.execute(inputs, device=device)
    assert [getattr(handle, "ndim", 0) for handle in handles] == [x.ndim for x in results]
    assert [our_dtype(handle.dtype(), "") for handle in handles] == [x.dtype for x in results]
    return results


def each(function):
    return lambda x: np.vectorize(function, otypes=[f64])(x).astype(x.dtype)


def by_name(inputs, **references):
    """A case that calls each named op on the same inputs."""

    def build(ops, *handles):
        return [getattr(ops, name)(*handles) for name in references]

    return build, inputs, lambda *arrays: [fn(*arrays) for fn in references.values()]


def numpys(names):
    return {name: getattr(np, name) for name in names.split()}


CASES = {
    "powers and logarithms": by_name(
        [X],
        **numpys("exp exp2 expm1 log log2 log10 log1p sqrt reciprocal"),
        rsqrt=lambda x: x**-0.5,
        sigmoid=lambda x: 1 / (1 + np.exp(-x)),
        silu=lambda x: x / (1 + np.exp(-x)),
        erf=each(math.erf),
        erfc=each(math.erfc),
    ),
    "angles": by_name([X], **numpys("sin cos tan sinh cosh tanh asin acos atan asinh atanh")),
    "above one": by_name([Y], acosh=np.acosh, lgamma=each(math.lgamma)),
    "special values": by_name(
        [ODD],
        **numpys("abs ceil floor trunc round signbit isnan isinf isfinite isposinf isneginf"),
        **numpys("isreal real logical_not"),
        neg=np.negative,
        set=np.copy,
        segment_set=np.copy,
        relu=lambda x: np.maximum(x, 0),
        sign=lambda x: np.nan_to_num(np.sign(x)),
        frac=lambda x: x - np.trunc(x),
    ),
    "one integer": by_name(
        [A],
        **numpys("abs sign round floor signbit isfinite logical_not bitwise_not"),
        exp=lambda a: np.exp(a.astype(f32)),
    ),
    "two floats": by_name(
        [ODD, ODD[::-1].copy()],
        **numpys("add fmod remainder maximum minimum atan2 nextafter pow logical_and"),
        sub=np.subtract,
        mul=np.multiply,
        div=np.divide,
        truediv=np.divide,
    ),
    "two integers": by_name(
        [A, B],
        **numpys("fmod remainder gcd bitwise_and bitwise_or bitwise_xor"),
        mod=np.fmod,
        div=lambda a, b: np.trunc(a / b).astype(i32),
        truediv=lambda a, b: (a / b).astype(f32),
        pow=lambda a, b: np.array([49, 0, 49, 0, -1, 1, 0, pow(12, 18, 2**32)]).astype(i32),
        eq=np.equal,
        ne=np.not_equal,
        lt=np.less,
        le=np.less_equal,
        gt=np.greater,
        ge=np.greater_equal,
    ),
    "shifts": by_name(
        [A, abs(B)],
        **numpys("bitwise_left_shift bitwise_right_shift"),
        logical_right_shift=lambda a, b: (a.view(U32) >> b.view(U32)).view(i32),
    ),
    "bools": by_name(
        [P, Q],
        **numpys("add logical_or logical_and bitwise_xor maximum"),
        mul=np.multiply,
        lt=np.less,
    ),
    "three operands": (
        lambda ops, x, y: [
            ops.where(ops.gt(x, 0.5), y, 0.0),
            ops.clamp(x, 0.25, 0.75),
            ops.clamp(x, None, 0.5),
            ops.threshold(x, 0.5, -1.0),
            ops.lerp(x, y, x),
            ops.addcmul(x, y, y, 0.5),
            ops.add_alpha(x, y, 3),
            ops.sub_alpha(x, y, 3),
        ],
        [X, Y],
        lambda x, y: [
            np.where(x > 0.5, y, 0),
            np.clip(x, 0.25, 0.75),
            np.minimum(x, 0.5),
            np.where(x <= 0.5, -1, x),
            x + x * (y - x),
            x + y * y / 2,
            x + 3 * y,
            x - 3 * y,
        ],
    ),
    "operators": (
        lambda _, a, b: [a / b, a % b, 1 - a, np.int64(2) * -a, abs(a) ** 2, ~a & b, a == b, a < 3],
        [A, B],
        lambda a, b: [
            *(np.trunc(a / b).astype(i32), np.fmod(a, b), 1 - a, -a * 2, a * a),
            *(~a & b, a == b, a < 3),
        ],
    ),
    "reductions": (
        lambda ops, x: [
            ops.sum(x),
            ops.sum(x, 1),
            ops.sum(x, [0, -1], True, DataType.Double),
            ops.prod(x, dim=2),
            ops.max(x, axes=[1], keepdim=False, dtype=DataType.Null),
            ops.min(x, dims=[0]),
            ops.sum(ops.gt(x, 0.5), [2]),
            ops.sum(ops.broadcast_in_dim(x, [3, 7, 4, 5], [0, 2, 3]), [1]),
        ],
        [X],
        lambda x: [
            *(x.sum(), x.sum(1), x.sum((0, 2), f64, keepdims=True), x.prod(2), x.max(1)),
            *(x.min(0), (x > 0.5).sum(2), 7 * x),
        ],
    ),
    "explicit dtypes, by name and by position": (
        lambda ops, x, a: [
            *(ops.sum(a, [0], dtype=DataType.Int32), ops.prod(a, 0, True, DataType.Int32)),
            *(ops.sum(x, DataType.Double), ops.sum(x, [1], DataType.Int32)),
            *(ops.max(x, DataType.Null), ops.prod(a, DataType.Bool), ops.sum(a, DataType.Bool)),
            *(ops.cumsum(a, 0, dtype=DataType.Int32), ops.cumprod(a, 0, DataType.Float)),
            ops.iota(3, DataType.Int32),
        ],
        [Y, A],
        lambda x, a: [
            *(a.sum(dtype=i32), a.prod(dtype=i32, keepdims=True), x.sum(dtype=f64)),
            *(x.astype(i32).sum(1, i32), x.max(), a.all(), a.any()),
            *(a.cumsum(dtype=i32), a.cumprod(dtype=f32), np.arange(3, dtype=i32)),
        ],
    ),
    "running results from a first value": (
        lambda ops, x, a: [ops.cumsum(a, 0, 5), ops.cumprod(x, 2, init=2.0), ops.cummax(a, 0, 0)],
        [X, A],
        lambda x, a: [a.cumsum() + 5, x.cumprod(2) * 2, np.maximum.accumulate(a).clip(0)],
    ),
    "scalars that the dtype cannot hold": (
        lambda ops, a, h: [
            *(ops.lt(a, 2**32), ops.eq(a, 2**32 + 7), ops.div(a, 2**32 + 1), ops.mod(a, 2**32 + 2)),
            *(ops.clamp(a, -(2**32), 2**32), ops.minimum(a, 2**32), ops.add(a, 2**32 + 1)),
            *(ops.threshold(a, 2**32, 3), ops.clamp(a, 1.5, 7.5), ops.threshold(h, 2049.5, 0.0)),
        ],
        [A, np.array([2048, 2050], f16)],
        lambda a, h: [
            *(np.full(8, True), np.full(8, False), a * 0, a, a, a, a + 1),
            *(np.full(8, 3, i32), a.clip(1, 7), np.array([0, 2050], f16)),
        ],
    ),
    "statistics": (
        lambda ops, x: [ops.var(x, [2]), *ops.var_mean(x, [0, 2], 0, True), *ops.welford(x, [1])],
        [X],
        lambda x: [
            *(x.var(2, ddof=1), x.var((0, 2), keepdims=True), x.mean((0, 2), keepdims=True)),
            *(x.mean(1), 4 * x.var(1), np.full((3, 5), 4)),
        ],
    ),
    "running results": (
        lambda ops, x, a: [
            *(ops.cumsum(a, 0), ops.cumprod(x, -1)),
            *(ops.cummin(x, 1), ops.cummax(x, 0)),
        ],
        [X, A],
        lambda x, a: [
            *(a.cumsum(), x.cumprod(-1)),
            *(np.minimum.accumulate(x, 1), np.maximum.accumulate(x, 0)),
        ],
    ),
    "views": (
        lambda ops, x: [
            ops.reshape(x, [-1, ops.size(x, 0) * x.size(-1)]),
            ops.permute(x, [2, 0, -2]),
            ops.broadcast(x, [True, False, False, True, False]),
            ops.expand(ops.sum(x, [1], True), [-1, 6, 5]),
            ops.broadcast_in_dim(ops.sum(x, [0, 2]), ops.shape(x), [1]),
            ops.squeeze(ops.slice(x, [1, 0, 2], [2, 99, 4]), [0]),
            ops.slice(x, [0, 0, x.size(2) - 7], [3, 4, ops.at(ops.tensor_sizes(x), -1)]),
            ops.slice(x, [0, 9, 0], [3, 9, 5], [1, 1, 1]),
            ops.stride_order(x, [0, 1, 2]),
        ],
        [X],
        lambda x: [
            *(x.reshape(4, 15), x.transpose(2, 0, 1), x[None, :, :, None]),
            np.broadcast_to(x.sum(1, keepdims=True), (3, 6, 5)),
            np.broadcast_to(x.sum((0, 2))[:, None], x.shape),
            *(x[1, :, 2:4], x[:, :, -2:], x[:, :0], x),
        ],
    ),
    "older spellings": (
        lambda ops, x: [
            ops.view(x, [3, 4, 5], [12, 5]),
            ops.reshape(x, original_shape=[3, 4, 5], new_shape=[60]),
            ops.squeeze(ops.sum(x, axes=[1], keepdim=True), [3, 1, 5], [1]),
            ops.broadcast_in_dim(x, output_shape=[2, 3, 4, 5], broadcast_dims=[1, 2, 3]),
        ],
        [X],
        lambda x: [x.reshape(12, 5), x.ravel(), x.sum(1), np.stack([x, x])],
    ),
    "copies": (
        lambda ops, x, y: [
            ops.pad(x, [1, 2]),
            ops.pad(x, [-1, 1, 2, -3], 9.0),
            ops.pad(x, [7, -9], 1),
            ops.cat([x, y, x], -1),
            ops.cat([ops.pad(x, [0, 5]), ops.pad(y, [5, 0])], 2, manual_padding=True),
            ops.triu(x, 1),
        ],
        [X, Y],
        lambda x, y: [
            np.pad(x, [(0, 0), (0, 0), (1, 2)]),
            np.pad(x[:, :1, 1:], [(0, 0), (2, 0), (0, 1)], constant_values=9),
            np.ones((3, 4, 3), f32),
            *(np.concatenate([x, y, x], 2), np.concatenate([x, y], 2), np.triu(x, 1)),
        ],
    ),
    "lookups": (
        lambda ops, x, index, row: [
            ops.take_along_axis(x, index, 1),
            ops.gather(arg1=x, index=ops.slice(index, [0, 0, 0], [1, 2, 3]), dim=-2),
            ops.index_select(x, row, 2),
            ops.select(x, -1, 1),
            ops.embedding_fwd(index, ops.select(x, 0, 0), None, None, 2.0, False, False),
        ],
        [X, INDEX, INDEX[0, 0]],
        lambda x, index, row: [
            np.take_along_axis(x, index, 1),
            np.take_along_axis(x[:1, :, :3], index[:1, :, :3], 1),
            *(x[:, :, row], x[:, -1], x[0][index]),
        ],
    ),
    "new tensors": (
        lambda ops, x: [
            ops.full([2, x.size(0)], 7.9, DataType.Int32),
            ops.iota(x.size(1)),
            ops.iota(3, 10, -4, DataType.Int32),
            ops.iota(4, 0.5, 0.25, dtype=DataType.Half),
            ops.mul(x, ops.reciprocal(x.size(2))),
        ],
        [X],
        lambda x: [
            *(np.full((2, 3), 7, i32), np.arange(4), np.array([10, 6, 2], i32)),
            *(np.array([0.5, 0.75, 1, 1.25], f16), x / 5),
        ],
    ),
    "products": (
        lambda ops, h, w, v: [
            *(ops.linear(h, w), ops.linear(w, ops.reshape(v, [1, 5])), ops.linear(h, v)),
            ops.linear(h, w, ops.select(w, 0, 1)),
            *(ops.matmul(h, ops.permute(w, [1, 0])), ops.matmul(h, v), ops.matmul(v, v)),
        ],
        [H, H[0], H[1, 0]],
        lambda h, w, v: [h @ w.T, w @ v[:, None], h @ v, h @ w.T + w[:, 0], h @ w.T, h @ v, v @ v],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_ops_match_numpy(case, device):
    build, inputs, reference = CASES[case]
    with np.errstate(all="ignore"):
        assert_same(run(build, *inputs, device=device), reference(*inputs))


@pytest.mark.parametrize("case", CASES)
def test_a_definition_prints_as_source_that_defines_it_again(case):
    build, inputs, _ = CASES[case]
    fd, _ = defined(build, *inputs)
    names = {"FusionDefinition": FusionDefinition, "DataType": DataType}
    exec(repr(fd), names)
    names["nvfuser_fusion"](again := FusionDefinition())
    assert repr(again) == repr(fd)
    again.validate(inputs, device="sim")


def test_every_op_is_tested():
    printed = "".join(repr(defined(build, *inputs)[0]) for build, inputs, _ in CASES.values())
    below = {"cast", "erfinv", "erfcinv", "uniform", "normal", "rand_like", "randn_like"}
    assert {name for name in TABLE if f"ops.{name}(" not in printed} == below


@pytest.mark.parametrize(
    ("build", "dtype"),
    [
        (lambda ops, t: ops.add(t.bf16, t.bf16), f32),
        (lambda ops, t: ops.neg(t.f16), f32),
        (lambda ops, t: ops.mul(t.f32, 2.0), f32),
        (lambda ops, t: ops.mul(t.f32, t.f64_rank0), f32),
        (lambda ops, t: ops.mul(t.i32, t.f64_rank0), f64),
        (lambda ops, t: ops.mul(t.f64_rank0, ops.cast(1, DataType.Float)), f64),
        (lambda ops, t: ops.mul(t.i32, 2.0), f64),
        (lambda ops, t: ops.mul(t.i32, 2), i32),
        (lambda ops, t: ops.add(t.bool, 2), i64),
        (lambda ops, t: ops.add(t.i32, t.i64), i64),
        (lambda ops, t: ops.add(t.i64, t.f16), f32),
        (lambda ops, t: ops.sqrt(t.i64), f32),
        (lambda ops, t: ops.where(t.bool, t.bf16, 0.0), BF16),
        (lambda ops, t: ops.where(t.bool, t.bf16, t.f16), f32),
        (lambda ops, t: ops.where(t.bool, 1.0, 0.0), f64),
        (lambda ops, t: ops.silu(ops.relu(ops.abs(ops.round(t.f16)))), f16),
        (lambda ops, t: ops.threshold(ops.clamp(t.bf16, 0.0, 1.0), 0.5, 0.0), BF16),
        (lambda ops, t: ops.sum(t.bf16), BF16),
        (lambda ops, t: ops.sum(t.i32), i64),
        (lambda ops, t: ops.max(t.i32), i32),
        (lambda ops, t: ops.cast(t.i32, DataType.Index), i64),
    ],
)
def test_promotion(build, dtype):
    kinds = {"bool": bool, "i32": i32, "i64": i64, "f16": f16, "bf16": BF16, "f32": f32}
    inputs = {name: np.ones(2, kind) for name, kind in kinds.items()} | {"f64_rank0": np.ones(())}

    def with_names(ops, *handles):
        return build(ops, type("Named", (), dict(zip(inputs, handles, strict=True))))

    assert run(with_names, *inputs.values())[0].dtype == dtype


def test_a_cast_rounds_and_arithmetic_on_halves_does_not(device):
    def build(ops, h):
        product = ops.mul(h, 1.001)
        return product, ops.cast(ops.cast(product, DataType.Half), DataType.Float)

    exact = H.astype(f32) * f32(1.001)
    assert_same(run(build, H, device=device), (exact, exact.astype(f16).astype(f32)), rtol=0)


def test_inverse_error_functions_and_lgamma(device):
    small = 10.0 ** -np.arange(1, 290, 16)
    x = np.concatenate([np.linspace(-0.99, 0.99, 12), small, 1 - small[:1] ** 14])
    tails = np.concatenate([small, np.linspace(0.2, 1.99, 13)])
    z = np.concatenate([small, 1 / small, np.linspace(-12.3, 12.3, 38)])

    def build(ops, x, tails, z):
        return ops.erfinv(x), ops.erfcinv(tails), ops.lgamma(z)

    with mpmath.workdps(320):
        expected = each(mpmath.erfinv)(x), each(lambda q: mpmath.erfinv(1 - mpmath.mpf(q)))(tails)
    assert_same(run(build, x, tails, z, device=device), (*expected, each(math.lgamma)(z)), 1e-12)

    edges = np.array([-np.inf, -1, 0, 1, 2, 3, np.nan])
    inf, nan = np.inf, np.nan
    expected = [
        np.array([nan, -inf, 0, inf, nan, nan, nan]),
        np.array([nan, nan, inf, 0, -inf, nan, nan]),
        np.array([inf, inf, inf, 0, 0, math.log(2), nan]),
    ]
    assert_same(run(build, edges, edges, edges, device=device), expected, atol=1e-14)


# Random numbers


def test_seeded_numbers_are_the_same_everywhere_and_well_spread(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], True)
        state = {"rng_seed": fd.define_scalar(DataType.Int), "rng_offset": 5}
        fd.add_output(fd.ops.uniform(-1.0, 3.0, x.shape(), **state))
        fd.add_output(fd.ops.normal(2.0, 3.0, x.shape(), **state, dtype=DataType.Double))
        fd.add_output(fd.ops.uniform(0.0, 1.0, x.shape(), **state, dtype=DataType.BFloat16))
    x = np.zeros((100, 200), f32)
    uniform, normal, coarse = fd.validate([x, 7], device=device)
    assert np.histogram(uniform, 8, (-1, 3))[0] == pytest.approx([2500] * 8, abs=200)
    assert (normal.mean(), normal.std()) == pytest.approx((2, 3), abs=0.08)
    assert np.mean(abs(normal - 2) > 6) == pytest.approx(0.0455, abs=0.006)
    assert (coarse.min(), coarse.max()) == (0, 1 - 2**-8)
    assert np.array_equal(fd.execute([x, 7], device=device)[0], uniform)
    assert np.mean(fd.execute([x, 8], device=device)[0] == uniform) < 0.01


def test_unseeded_numbers_differ_between_ops_and_calls():
    fd, _ = defined(lambda ops, x: [ops.rand_like(x), ops.rand_like(x), ops.randn_like(x)], X)
    first, second = fd.validate([X]), fd.execute([X])
    assert len({x.tobytes() for x in first + second}) == 6


# Refusals


@pytest.mark.parametrize("name", [*MISSING, "no_such_op"])
def test_an_op_that_we_lack_is_named(name):
    ops = FusionDefinition().ops
    assert not hasattr(ops, name)
    with pytest.raises(NotImplementedError, match=f"fd.ops.{name} is not supported"):
        getattr(ops, name)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda ops, x, a: ops.add(x, a), "T2 = fd.ops.add.* could not be broadcast"),
        (lambda ops, x, a: ops.add(x, "1"), "add: arg2 must be a tensor"),
        (lambda ops, x, a: ops.add(x, 1j), "add: arg2 must be .* a real number"),
        (lambda ops, x, a: ops.add(x), "add needs the argument arg2"),
        (lambda ops, x, a: ops.add(x, x, alpha=2), "add: .*alpha"),
        (lambda ops, x, a: ops.add(x, FusionDefinition().define_scalar(1)), "another Fusion"),
        (lambda ops, x, a: ops.cast(x, DataType.Float8_e4m3fn), "cast: DataType.Float8_e4m3fn"),
        (lambda ops, x, a: ops.cast(x, DataType.Null), "cast needs the argument dtype"),
        (lambda ops, x, a: ops.bitwise_and(x, x), "bitwise_and.* expected integers"),
        (lambda ops, x, a: ops.where(x, x, x), "condition must be Bool"),
        (lambda ops, x, a: ops.sum(x, []), "no axis to reduce"),
        (lambda ops, x, a: ops.sum(x, [3]), "axis 3 is out of bounds"),
        (lambda ops, x, a: ops.sum(2.0), "sum: arg must be a tensor"),
        (lambda ops, x, a: ops.max(x, [0], dtype=DataType.Float), "max takes no dtype"),
        (lambda ops, x, a: ops.min(ops.slice(a, [0], [0])), "are empty"),
        (lambda ops, x, a: ops.var(a, [0]), "expected floats"),
        (lambda ops, x, a: ops.var_mean(ops.cast(x, DataType.Half), [0]), "cast it to Float"),
        (lambda ops, x, a: ops.reshape(x, [7, -1]), "cannot reshape"),
        (lambda ops, x, a: ops.reshape(x, [-1, -1]), "cannot reshape"),
        (lambda ops, x, a: ops.reshape(x, [x.size(0) / 0.0]), "size must be an integer"),
        (lambda ops, x, a: ops.reshape(x, [x.size(0) > 0]), "size must be an integer"),
        (lambda ops, x, a: ops.sum(x, dim=0, dims=[1]), "given twice"),
        (lambda ops, x, a: ops.sum(x, DataType.Int, dtype=DataType.Float), "given twice"),
        (lambda ops, x, a: ops.cummax(x, 0, DataType.Double), "max takes no dtype"),
        (lambda ops, x, a: ops.cumsum(a, 0, 0.5), "int64 can hold"),
        (lambda ops, x, a: ops.at(x.shape(), 3), "out of bounds"),
        (lambda ops, x, a: ops.at(x.shape(), 1.0), "must be an integer"),
        (lambda ops, x, a: ops.at(x, 0), "must be a vector"),
        (lambda ops, x, a: ops.shape(), "missing 1 required"),
        (lambda ops, x, a: ops.batch_norm(x, 2.0, None, None, None, 0.1, 0.1, True), "or None"),
        (lambda ops, x, a: ops.permute(x, [0, 1]), "do not match"),
        (lambda ops, x, a: ops.expand(x, [3, 4, 6]), "cannot broadcast"),
        (lambda ops, x, a: ops.broadcast_in_dim(a, [8, 2], [0, 1]), "one place in the result"),
        (lambda ops, x, a: ops.squeeze(x, [1], True), "not a broadcast axis"),
        (lambda ops, x, a: ops.slice(a, [-1], [8]), "0 <= start <= end"),
        (lambda ops, x, a: ops.slice(a, [0], [8], [2]), "strides must be 1"),
        (lambda ops, x, a: ops.slice(a, [0], [9], manual_normalization=True), "out of bounds"),
        (lambda ops, x, a: ops.slice(x, [0], [1]), "each of 3 axes"),
        (lambda ops, x, a: ops.pad(a, [1]), "not pairs"),
        (lambda ops, x, a: ops.pad(a, [-5, -5]), "crop more"),
        (lambda ops, x, a: ops.pad(a, [1, 1], 0.5), "int32 can hold"),
        (lambda ops, x, a: ops.cat([]), "list of tensors"),
        (lambda ops, x, a: ops.index_select(x, a, 0), "out of bounds"),
        (lambda ops, x, a: ops.gather(x, x, 0), "index must be an integer"),
        (lambda ops, x, a: ops.gather(x, a, 2), "does not fit"),
        (lambda ops, x, a: ops.select(a, 8, 0), "out of bounds"),
        (lambda ops, x, a: ops.iota(-1), "cannot count"),
        (lambda ops, x, a: ops.full([-1], 0, DataType.Int), "cannot broadcast"),
        (lambda ops, x, a: ops.matmul(x, a), "one dtype"),
        (lambda ops, x, a: ops.linear(x, x), "does not fit"),
        (lambda ops, x, a: ops.rand_like(a), "must be floats"),
        (lambda ops, x, a: ops.rand_like(x, rng_seed=1), "needs the argument rng_offset"),
        (lambda ops, x, a: x if x.size(0) > 1 else a, "no truth value"),
    ],
)
def test_a_bad_call_is_explained(build, message):
    with pytest.raises(RefuseError, match=message) as caught:
        defined(build, X, A)[0].execute([X, A])
    assert isinstance(caught.value, RuntimeError)
