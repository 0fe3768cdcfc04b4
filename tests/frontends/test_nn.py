"""`refuse.nn`, traced and on plain arrays, against formulas in float64 and against PyTorch."""

import math

import numpy as np
import pytest

from refuse import nn
from refuse.dtypes import BF16, F16, F32, F64
from refuse.errors import RefuseError
from tests.support.interpreter import Interpreted, run

# Each is valid for `nn` and for `torch.nn.functional`.
CALLS = [
    "nn.relu(x)",
    "nn.sigmoid(x)",
    "nn.silu(x)",
    "nn.gelu(x)",
    "nn.gelu(x, approximate='tanh')",
    "nn.softmax(x, 1)",
    "nn.log_softmax(x, dim=-1)",
    "nn.layer_norm(x, (5,), w[0], w[1], 1e-3)",
    "nn.layer_norm(x, (6, 5))",
    "nn.rms_norm(x, (5,), w[0])",
    "nn.group_norm(x, 3, c, c * c)",
    "nn.instance_norm(x, weight=c)",
    "nn.instance_norm(x, mean, var, c, c, True, 0.3)",
    "nn.instance_norm(x, mean, var, use_input_stats=False)",
    "nn.batch_norm(x, mean, var, c, c)",
    "nn.batch_norm(x, mean, var, None, c, True, 0.3)",
    "nn.batch_norm(x[..., 0], None, None, training=True)",
    "nn.linear(x, w, c)",
    "nn.linear(x, w[0])",
    "nn.cross_entropy(x, t)",
    "nn.cross_entropy(x, t, var, ignore_index=2, label_smoothing=0.2)",
    "nn.cross_entropy(x[..., 0], t[:, 0], ignore_index=2, reduction='none')",
    "nn.cross_entropy(x[0, :, 0], t[0, 0], var, reduction='sum')",
    "nn.cross_entropy(x, nn.softmax(x * x, 1), var, label_smoothing=0.1)",
]


def function(source, module=nn):
    return eval(f"lambda x, w, c, mean, var, t: {source}", {"nn": module, "np": np})


def arguments(dtype=F64):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in [(4, 6, 5), (6, 5), 6, 6]]
    arrays.append(rng.uniform(0.5, 2, 6))
    return [*(array.astype(dtype) for array in arrays), rng.integers(0, 6, (4, 5))]


def call(fn, *args):
    return fn(*args)


@pytest.mark.parametrize("source", CALLS)
def test_against_pytorch(source):
    torch = pytest.importorskip("torch")
    tensors = [torch.from_numpy(array) for array in arguments()]
    want = function(source, torch.nn.functional)(*tensors)
    args = arguments()
    np.testing.assert_allclose(function(source)(*args), want, rtol=1e-9, atol=1e-12)
    for ours, theirs in zip(args, tensors, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9)


@pytest.mark.parametrize("runner", [call, run])
@pytest.mark.parametrize("source", [*CALLS, "nn.erf(x)", "nn.rsqrt(var)", "nn.addmm(c, w, w.T)"])
def test_every_float_dtype(source, runner):
    fn = function(source)
    for dtype, tolerance in [(F64, 1e-12), (F32, 1e-5), (F16, 2e-3), (BF16, 2e-2)]:
        args = arguments(dtype)
        exact = [*(array.astype(F64) for array in args[:-1]), args[-1]]
        got, want = runner(fn, *args), fn(*exact)
        assert (got.dtype, got.shape) == (dtype, want.shape)
        for ours, theirs in zip([got, *args], [want, *exact], strict=True):
            np.testing.assert_allclose(ours.astype(F64), theirs, tolerance, tolerance)


@pytest.mark.parametrize("runner", [call, run])
def test_activations_at_infinity_and_in_the_tails(runner):
    x = np.array([-np.inf, -1e30, 1e30, np.inf, np.nan], F32)
    for fn in (nn.silu, nn.gelu, lambda x: nn.gelu(x, "tanh")):
        np.testing.assert_array_equal(runner(fn, x), np.maximum(x, 0))
    np.testing.assert_array_equal(runner(nn.sigmoid, x), [0, 0, 1, 1, np.nan])
    tail = runner(nn.gelu, np.array([-10], F32))
    np.testing.assert_allclose(tail, -5 * math.erfc(10 / math.sqrt(2)), rtol=1e-4)


@pytest.mark.parametrize("runner", [call, run])
def test_group_norm_statistics(runner):
    x = arguments()[0]
    _, mean, rstd = runner(lambda x: nn.group_norm(x, 3, return_stats=True), x)
    np.testing.assert_allclose(mean, x.reshape(4, 3, -1).mean(2))
    np.testing.assert_allclose(rstd, (x.reshape(4, 3, -1).var(2) + 1e-5) ** -0.5)


def test_addmm_scales_at_run_time_and_ignores_the_bias_at_zero():
    def fn(bias, w, beta, alpha):
        return nn.addmm(bias, w, w.T, beta=beta, alpha=alpha)

    w, bias = arguments()[1:3]
    traced = Interpreted(fn, bias, w, 1.0, 1.0)
    assert not traced.trace.specialized
    for runner in (traced, fn):
        np.testing.assert_allclose(runner(bias, w, 0.5, 2.0), 0.5 * bias + 2 * w @ w.T)
        np.testing.assert_allclose(runner(bias * np.nan, w, 0.0, 1.0), w @ w.T)


GUARDS = [
    ("nn.group_norm(x, 4)", "6 channels are not divisible into 4 groups"),
    ("nn.group_norm(x, 0)", "0 groups"),
    ("nn.group_norm(c, 2)", "at least 2 axes"),
    ("nn.group_norm(x, 2, w[0])", r"weight has shape \(5,\)"),
    ("nn.layer_norm(x, 6)", "normalized_shape"),
    ("nn.layer_norm(x, 5, None, c)", r"bias has shape \(6,\)"),
    ("nn.rms_norm(x, 5, c)", "weight"),
    ("nn.instance_norm(w)", "at least 3 axes"),
    ("nn.batch_norm(x)", "running_mean and running_var"),
    ("nn.batch_norm(x, mean, w[0])", "running_var has shape"),
    ("nn.batch_norm(w[:1], training=True)", "more than 1 value"),
    ("nn.softmax(x, 3)", "axis 3"),
    ("nn.gelu(x, 'fast')", "approximate"),
    ("nn.linear(x, w.T)", "5 features"),
    ("nn.linear(x, w, w[0])", "bias"),
    ("nn.addmm(c, w, w)", "matrices"),
    ("nn.addmm(c, w.T, w)", "bias"),
    ("nn.cross_entropy(x, t.T)", "target has shape"),
    ("nn.cross_entropy(x, t, reduction='max')", "reduction"),
    ("nn.cross_entropy(x, t, label_smoothing=2)", "label_smoothing"),
]


@pytest.mark.parametrize("runner", [call, run])
@pytest.mark.parametrize(("source", "cause"), GUARDS)
def test_guards_name_the_cause(source, cause, runner):
    with pytest.raises(RefuseError, match=cause) as caught:
        runner(function(source), *arguments())
    assert isinstance(caught.value, ValueError)


WRONG_TYPES = [
    ("nn.layer_norm(x, w[0], w[1])", "the weight comes third"),
    ("nn.rms_norm(x, None)", "normalized_shape must be an integer"),
    ("nn.group_norm(x, 6 / 2)", "groups must be an integer"),
    ("nn.softmax(x, (1, 2))", "dim must be an integer"),
    ("nn.log_softmax(x, None)", "dim must be an integer"),
    ("nn.batch_norm(x, [0.0] * 6, training=True)", "running_mean is updated in place"),
    ("nn.batch_norm(x, None, var.astype(int), training=True)", "running_var .* floats"),
]


@pytest.mark.parametrize("runner", [call, run])
@pytest.mark.parametrize(("source", "cause"), WRONG_TYPES)
def test_an_argument_of_the_wrong_type_is_named(source, cause, runner):
    with pytest.raises(RefuseError, match=cause) as caught:
        runner(function(source), *arguments())
    assert isinstance(caught.value, TypeError)


@pytest.mark.parametrize("runner", [call, run])
@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_is_an_error(label, runner):
    with pytest.raises(IndexError):
        runner(nn.cross_entropy, np.ones((2, 3)), np.array([0, label]))
