"""`keep_bfloat16`, and the warning where promotion costs a product its tensor cores."""

import pickle
import warnings

import numpy as np
import pytest

import refuse
from refuse import Dim, Spec, nn  # noqa: F401  # the sources below use nn
from refuse.dtypes import BF16, F16, F32, SHORT_NAMES
from tests.support import assert_same

SOURCES = [
    "x * 0.5, 1.5 - x, x / 4, x**0.5, x**2, x * rate, x * (1 - rate), x > 0.75, x * True",
    "x @ w, np.dot(x, w), np.inner(x, w), np.tensordot(x, w, 1), np.einsum('ij,jk', x, w)",
    "np.vecdot(x, w), np.vdot(x, w), np.outer(x, w), np.linalg.matmul(x, w), x @ w[0]",
    "np.where(x > 1, x, -np.inf), np.where(x > 1, rate, x), np.select([x > 1], [x], 0.5)",
    "np.clip(x, 0, 1), np.clip(x, 0.5, rate), np.clip(x, w, w), np.maximum(x, 1.0), np.sinc(x / 4)",
    "x.mean(0) * 0.5, x.var(1), x.std(), np.average(x, 0, w), np.linalg.norm(x, axis=0)",
    "x + i, x @ i, x * i.astype('u1'), x * (i > 1), np.stack([x, i]), np.einsum('ij,jk', i, x)",
    "x + i.astype('i2'), x * np.float32(2), x @ w.astype('f4'), x * np.float64(2), i * 0.5",
    "np.matmul(x, w, dtype=x.dtype), np.multiply(x, 0.5, dtype='f4'), np.add(x, 0.5, out=x.copy())",
    "x.astype(np.result_type(x, 0.5)), np.isclose(x, w), *np.divmod(x, 0.5), np.round(x, 1)",
    "nn.gelu(x @ w), nn.softmax(x * 0.5), nn.linear(x * 0.5, w), nn.layer_norm(x @ w, 4)",
]


def mlp(x, a, b):
    return np.maximum(x @ a, 0) @ b


def arrays(dtype):
    x, w, i = np.random.default_rng(0).integers(1, 9, (3, 4, 4))
    return (x / 4).astype(dtype), (w / 4).astype(dtype), i.astype(np.int8)


def test_joining_promotes_in_numpys_order():
    def fn(double, long, brain, unsigned, signed, half):
        stacked = np.stack([double, double, long, brain])
        nested = np.array([[half, half], [unsigned, signed]], like=half)
        return stacked, nested, np.array([unsigned, signed, half], like=half)

    args = [np.ones(2, dtype) for dtype in ("f8", "i8", BF16, "u1", "i1", "f2")]
    assert_same(refuse.jit(fn, "sim")(*args), fn(*args))


@pytest.mark.parametrize("source", SOURCES)
def test_bfloat16_is_kept_wherever_float16_is(source, device):
    fn = eval(f"lambda x, w, i, rate: ({source},)")
    expected = [y.astype(BF16) if y.dtype == F16 else y for y in fn(*arrays(F16), 1.25)]
    actual = refuse.jit(fn, device, keep_bfloat16=True)(*arrays(BF16), 1.25)
    assert_same(actual, expected, rtol=2e-2, atol=1e-3)


def test_the_range_is_still_that_of_bfloat16(device):
    x = np.array([2.0**100], BF16)
    jitted = refuse.jit(lambda x, rate: (x * 2.0**20, x * rate), device, keep_bfloat16=True)
    assert_same(jitted(x, 2.0**-90), (np.array([2.0**120], BF16), np.array([1024], BF16)))


def test_other_dtypes_promote_as_ever():
    def fn(x, half):
        return x * 0.5, x + half, x @ half

    half = np.ones((2, 2), F16)
    for dtype in SHORT_NAMES.keys() - {BF16}:
        x = half.astype(dtype)
        assert_same(refuse.jit(fn, keep_bfloat16=True)(x, half), fn(x, half))
    results = refuse.jit(fn, keep_bfloat16=True)(half.astype(BF16), half)
    assert [y.dtype for y in results] == [BF16, F32, F32]


def test_the_option_goes_wherever_the_function_does(tmp_path):
    x, w, _ = arrays(BF16)
    kept, plain = refuse.jit(keep_bfloat16=True)(mlp), refuse.jit(mlp)
    kept.export(tmp_path / "mlp.refuse", Spec((Dim("rows", max=8), 4), BF16), w, w, arch="cpu")

    class Layer:
        @refuse.jit(keep_bfloat16=True)
        def forward(self, *args):
            return plain(*args)

    copies = [kept.force(), pickle.loads(pickle.dumps(kept)), refuse.load(tmp_path / "mlp.refuse")]
    for fn in (kept, *copies, Layer().forward):
        assert_same(fn(x, w, w), mlp(x, w, w).astype(BF16))
    for fn in (plain, refuse.jit(lambda *args: kept(*args))):
        assert_same(fn(x, w, w), mlp(x, w, w))


# The warning. Any that a test does not expect is an error.

LARGE = [Spec((1024, 1024), BF16)] * 3


@pytest.mark.parametrize(
    "source",
    [
        "np.maximum(x @ a, 0) @ b",
        "(x * 0.125) @ a.T",
        "b @ np.clip(x, 0, 1).copy()",
        "nn.linear(nn.gelu(x @ a + b), b)",
        "np.einsum('ij,jk', nn.relu(x @ a) * (b > 0), b)",
    ],
)
def test_a_large_product_that_loses_its_tensor_cores_warns(source):
    fn = eval(f"lambda x, a, b: {source}")
    with pytest.warns(refuse.RefuseWarning, match="keep_bfloat16=True.*astype"):
        slow = refuse.jit(fn).plan(*LARGE)
    assert "fma" in slow.explain()
    plan = refuse.jit(fn, keep_bfloat16=True).plan(*LARGE)
    assert not [kernel for kernel in plan.kernels if "fma" in kernel.scheduler]


@pytest.mark.parametrize(
    "source",
    [
        "np.maximum(x @ a, 0) * 0.5",
        "(x @ a).astype(x.dtype) @ b",
        "(x @ a).astype('f4') @ b",
        "(x @ a) @ b.astype('f4')",
        "(x.astype('f4') * 0.5) @ a",
        "np.multiply(x, 0.5, dtype='f4') @ a",
        "(x @ a * np.float32(0.5)) @ b",
        "(x @ a + real) @ b",
        "(x @ a) @ real",
        "(x @ a)[:512] @ b",
    ],
)
def test_float32_that_is_meant_or_cheap_does_not_warn(source):
    refuse.jit(eval(f"lambda x, a, b, real: {source}")).plan(*LARGE, Spec((1024, 1024), F32))


def test_a_scale_that_moves_out_of_a_product_does_not_warn():
    def attention(q, k, v):
        return nn.softmax((q * 0.125) @ k.mT).astype(v.dtype) @ v

    (kernel,) = refuse.jit(attention).plan(*[Spec((16, 4096, 64), BF16)] * 3).kernels
    assert "mma" in kernel.scheduler


def test_nothing_warns_where_no_tensor_cores_are_lost():
    for arch in ("cpu", "webgpu", "sm_75"):
        refuse.jit(mlp).plan(*LARGE, arch=arch)
    refuse.jit(mlp, tf32=True).plan(*LARGE)


def test_the_warning_comes_once_at_the_products_line(tmp_path):
    first, second = refuse.jit(mlp, "sim"), refuse.jit(mlp)
    with warnings.catch_warnings(record=True, action="always") as caught:
        first.plan(*LARGE)
        first.plan(*LARGE, arch="sm_80")
        second.export(tmp_path / "mlp.refuse", *LARGE, arch="sm_80")
    line = (__file__, mlp.__code__.co_firstlineno + 1)
    assert [(each.filename, each.lineno) for each in caught] == [line] * 2


def test_sizes_that_vary_warn_only_at_a_large_call():
    jitted, w = refuse.jit(mlp, "sim"), np.ones((128, 128), BF16)
    for rows in (2, 3):
        jitted(w[:rows], w, w)
    with pytest.warns(refuse.RefuseWarning, match="tensor cores"):
        jitted.plan(np.ones((2**16, 128), BF16), w, w)
