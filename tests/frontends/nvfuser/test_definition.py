"""`FusionDefinition`: inputs, outputs and layouts, and scripts as bug reports print them."""

import math
import pickle
import re
from unittest import mock

import numpy as np
import pytest

import refuse
from refuse import RefuseError, Spec
from refuse.dtypes import BF16
from refuse.errors import ShapeError
from refuse.frontends.nvfuser.table import MISSING, TABLE
from refuse.jitting import plans
from refuse.jitting.kernels import preview_all
from refuse.kernel.text import as_text
from refuse.nvfuser import DataType, FusionDefinition, compute_contiguity, compute_tensor_descriptor
from refuse.nvfuser.pytorch_utils import (
    python_scalar_to_nvfuser_dtype,
    torch_dtype_to_nvfuser_dtype,
)
from tests.support import ROOT, assert_same, forget_kernels

f32 = np.float32
TORCH_DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
MANUAL = (ROOT / "docs" / "nvfuser.md").read_text("utf-8")


def values(*shape, dtype=f32):
    return np.random.default_rng(sum(shape)).uniform(0.5, 1.5, shape).astype(dtype)


def strides(array):
    return tuple(n // array.itemsize for n in array.strides)


def norm_backward(fd: FusionDefinition) -> None:
    """In the older package's print. The gradient is expanded, and the sizes are left open."""
    T0 = fd.define_tensor(shape=[-1, -1, -1], contiguity=[None, None, None], dtype=DataType.Float)
    T1 = fd.define_tensor([-1, -1, -1], [True, True, True], DataType.BFloat16, False, [2, 0, 1])
    S2 = fd.define_scalar(None, dtype=DataType.Double)
    T3 = fd.ops.cast(T1, dtype=DataType.Float)
    T4, T5 = fd.ops.var_mean(T3, dims=[2], correction=0, keepdim=False)
    S6 = fd.define_scalar(1, dtype=DataType.Int)
    V7 = fd.define_vector([T1.size(0), T1.size(1), S6], dtype=DataType.Int)
    T8 = fd.ops.broadcast_in_dim(T5, shape=V7, broadcast_dims=[0, 1])
    T9 = fd.ops.rsqrt(fd.ops.add(fd.ops.broadcast_in_dim(T4, shape=V7, broadcast_dims=[0, 1]), S2))
    T10 = fd.ops.mul(fd.ops.mul(fd.ops.sub(T3, T8), T9), T0)
    fd.add_output(fd.ops.cast(T10, dtype=DataType.BFloat16))
    fd.add_output(fd.ops.mul(fd.ops.sum(T0, dims=[2]), fd.ops.reciprocal(T1.size(2))))


def test_one_definition_runs_at_many_sizes(device):
    with FusionDefinition() as fd:
        norm_backward(fd)
    for n, c, length in [(2, 3, 40), (1, 5, 7), (0, 2, 9)]:
        gradient = np.broadcast_to(f32(1.5), (n, c, length))
        x = values(n, length, c, dtype=BF16).swapaxes(1, 2)
        wide = x.astype(f32)
        y = 1.5 * (wide - wide.mean(2, keepdims=True)) / np.sqrt(wide.var(2, keepdims=True) + 0.1)
        results = fd.execute([gradient, x, 0.1], device=device, _enable_options=["anything"])
        assert_same(results, (y.astype(BF16), np.full((n, c), 1.5, f32)), atol=1e-5)


def test_only_a_scalar_that_gives_a_size_is_planned_again(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1], True)
        rows, shape = fd.define_scalar(DataType.Int), fd.define_vector(2)
        gain, shift = fd.define_scalar(), fd.define_scalar(dtype=DataType.Int)
        keep = fd.define_scalar(None, dtype=DataType.Bool)
        bias = fd.define_tensor([], [], DataType.Double, is_cpu=True)
        y = fd.ops.where(keep, x * fd.ops.sqrt(gain) + shift + bias, 0.0)
        fd.add_output(fd.ops.reshape(y, [rows * 2, -1]))
        fd.add_output(fd.ops.reshape(fd.ops.select(x, shift, 0) * x, shape))
    x = values(12)

    def traces(rows, shape, gain, shift, keep):
        before = refuse.cache_info().traces
        results = fd.execute([x, rows, shape, gain, shift, keep, np.array(gain)], device=device)
        y = (x * gain**0.5 + shift + gain) * keep
        assert_same(results, (y.reshape(2 * rows, -1), (x[shift] * x).reshape(shape)))
        return refuse.cache_info().traces - before

    assert traces(2, [3, 4], 2.0, 1, True) == 1
    assert traces(2, (3, 4), 9.0, 5, True) == 0
    assert traces(2, [3, 4], 9.0, 5, False) == 0
    assert traces(3, [3, 4], 2.0, 1, True) == 1
    assert traces(3, [12, 1], 2.0, 1, True) == 1


def test_a_vector_comes_as_a_list_or_as_separate_integers():
    with FusionDefinition() as fd:
        first, x = fd.define_vector(2), fd.define_tensor([-1])
        fd.define_vector(0)
        second, gain = fd.define_vector(1), fd.define_scalar()
        fd.add_output(fd.ops.reshape(x * gain, [first.at(-1), second[0], first[0]]))
    x = values(24)
    for inputs in ([2, 3, x, 4, 2.0], [[2, 3], x, [], (4,), 2.0], [2, 3, x, [4], 2.0]):
        assert_same(fd.execute(inputs), 2 * x.reshape(3, 4, 2))
    for inputs in ([2, x, 4, 2.0], [2, 3, x, 4], [2, 3, x, 4, 2.0, 1], [2, 3.0, x, 4, 2.0]):
        with pytest.raises(RuntimeError, match="input"):
            fd.execute(inputs)


@pytest.mark.parametrize(
    ("total", "parts", "size"), [(8, 2, 4), (49, 49, 1), (7, 2, 3), (3 * 2**25 + 3, 3, 2**25 + 1)]
)
def test_a_size_may_be_computed_in_floating_point(total, parts, size):
    with FusionDefinition() as fd:
        n = fd.define_scalar(DataType.Int)
        length = fd.ops.where(n > 0, total * fd.ops.reciprocal(n), 0)
        fd.add_output(fd.ops.full([length], True, DataType.Bool))
    assert length.dtype() is DataType.Float
    assert fd.execute([parts], device="cpu")[0].shape == (size,)


def test_numbers_that_look_alike_are_told_apart():
    with FusionDefinition() as fd:
        extra = fd.ops.cast(fd.ops.signbit(fd.define_scalar()), DataType.Int)
        fd.add_output(fd.ops.iota(extra + 1))
        fd.add_output(fd.ops.signbit(fd.ops.full([], -math.nan, DataType.Double)))
    exec(repr(fd), names := {"FusionDefinition": FusionDefinition, "DataType": DataType})
    names["nvfuser_fusion"](again := FusionDefinition())
    for number, length in [(0.0, 1), (-0.0, 2), (math.nan, 1), (-math.nan, 2)]:
        counted, is_negative = again.execute([number], device="cpu")
        assert (len(counted), bool(is_negative)) == (length, True)


def test_handles_tell_what_they_are():
    with FusionDefinition() as fd:
        x, gain = fd.define_tensor([-1, 4], dtype=DataType.Half), fd.define_scalar(1.0)
        count, shape = fd.define_scalar(DataType.Int32), fd.define_vector(2)
        handles = [x, gain, count, shape[1], x * gain, fd.ops.reshape(x, shape), x.size(0) > count]
        handles += [fd.ops.rand_like(x), fd.ops.welford(x, [0])[2]]
    names = "Half Double Int32 Int Float Half Bool Half Int"
    assert [handle.dtype().name for handle in handles] == names.split()
    assert [handle.is_tensor() for handle in handles[:5]] == [True, False, False, False, True]
    assert [handle.is_symbolic() for handle in handles[:3]] == [True, False, True]
    assert shape.size == x.shape().size == 2
    assert python_scalar_to_nvfuser_dtype(True) is DataType.Bool


def test_a_subclass_defines_itself_once():
    class Doubled(FusionDefinition):
        def definition(self):
            x = self.define_tensor(symbolic_sizes=[-1], contiguous=[True])
            self.add_output(x * self.define_constant(2.0))

    fd, x = Doubled(), values(5)
    assert_same(fd.execute([x]) + fd.execute([x]), (2 * x, 2 * x))


def test_unused_repeated_and_forwarded_values(device):
    with FusionDefinition() as fd:
        _, x = fd.define_scalar(), fd.define_tensor([3, 2])
        fd.define_tensor([-1])
        y = -x
        for output in (y, x, y):
            fd.add_output(output)
    x = values(3, 4)[:, ::2]
    assert_same(fd.execute([0.0, x, values(9)], device=device), (-x, x, -x))


# Layouts


@pytest.mark.parametrize(
    ("sizes", "steps", "contiguity", "stride_order"),
    [
        ((2, 3, 4, 5), (60, 1, 15, 3), [True] * 4, [3, 0, 2, 1]),
        ((2, 1, 4), (10, 10, 2), [False, None, False], [2, 1, 0]),
        ((6, 5, 4), (1, 0, 6), [True, None, True], [0, 1, 2]),
        ((), (), [], []),
    ],
)
def test_descriptors(sizes, steps, contiguity, stride_order):
    assert compute_tensor_descriptor(sizes, steps) == (contiguity, stride_order)
    x = np.lib.stride_tricks.as_strided(values(120), sizes, [4 * n for n in steps])
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor(sizes=sizes, strides=steps) + 1)
        fd.from_pytorch(x, static_sizes=True)
    assert f"shape={[-1 if n > 1 else n for n in sizes]}, {contiguity=}" in repr(fd)
    assert f"shape={list(sizes)}" in repr(fd)
    assert_same(fd.execute([x, x]), x + 1)


def test_contiguity_takes_the_axes_as_they_come():
    assert compute_contiguity((2, 1, 3), (6, 3, 1)) == [False, None, True]
    assert compute_contiguity((2, 5, 3), (3, 0, 1)) == [True, None, True]
    assert compute_contiguity((2, 3), (1, 2)) == [False, False]


def test_results_follow_the_layout_of_the_inputs_unless_told(device):
    x, bias = values(2, 4, 5, 3).transpose(0, 3, 1, 2), values(3)
    with FusionDefinition() as fd:
        b, t = fd.from_pytorch(bias), fd.from_pytorch(x)
        y = fd.ops.broadcast_in_dim(b, t.shape(), [1]) + t
        fd.add_output(y)
        fd.add_output(y, stride_order=[0, 1, 2, 3])
        fd.add_output(y, [3, 2, 1, 0])
        fd.add_output(fd.ops.stride_order(y, [2, 3, 0, 1]))
        fd.add_output(fd.ops.sum(y, [0]))
        fd.add_output(fd.ops.reshape(y, [2, 3, 20]))
        fd.add_output(fd.ops.reshape(y, [6, 20]))
        fd.add_output(fd.ops.permute(y, [0, 2, 3, 1]))
    results = fd.validate([bias, x], device=device)
    assert list(map(strides, results)) == [
        *((60, 1, 15, 3), (1, 2, 6, 24), (60, 20, 5, 1), (20, 40, 1, 4)),
        *((1, 15, 3), (60, 1, 3), (20, 1), (60, 15, 3, 1)),
    ]


def test_the_layout_survives_the_way_back_from_a_gpu(cu):
    test_results_follow_the_layout_of_the_inputs_unless_told("cuda")


def test_squeezing_an_expanded_axis_needs_the_flag():
    x = np.broadcast_to(values(1, 4), (3, 4))

    def squeezed(flag):
        with FusionDefinition() as fd:
            y = fd.ops.broadcast_in_dim(fd.from_pytorch(x) * 2, [3, 5, 4], [0, 2])
            fd.add_output(fd.ops.squeeze(fd.ops.permute(y, [2, 0, 1]), [1, -1], flag))
        return fd.execute([x])

    assert_same(squeezed(True), x[0] * 2)
    with pytest.raises(ValueError, match="squeeze_expanded=True"):
        squeezed(False)


# Writing into inputs


def test_an_aliased_output_overwrites_its_input_and_is_not_returned(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], dtype=DataType.Half)
        fd.add_output(fd.ops.permute(x, [1, 0]) * 2, alias_input=x)
        fd.add_output(fd.ops.sum(x + 0, [0]))
    x = values(6, 6, dtype=np.float16)
    old = x.copy()
    assert_same(fd.validate([x], device=device), old.astype(f32).sum(0))
    assert_same(x, old.T * 2)
    with pytest.raises(ValueError, match="cannot overwrite shape"):
        fd.execute([x[:2]], device=device)
    with pytest.raises(ValueError, match="input 0 cannot be overwritten"):
        fd.execute([np.broadcast_to(x[0], (6, 6))], device=device)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_batch_norm(training, channels_last):
    x, (weight, bias, mean, var) = values(4, 3, 5), values(4, 3)
    running = mean.copy(), var.copy()
    y = refuse.nn.batch_norm(x, *running, weight, bias, training, 0.25, 1e-3)
    used = (x.mean((0, 2)), x.var((0, 2))) if training else running
    x, y = (a.swapaxes(1, 2) if channels_last else a for a in (x, y))
    inputs = [x, weight, bias, mean, var]
    with FusionDefinition() as fd:
        handles = map(fd.from_pytorch, inputs)
        for output in fd.ops.batch_norm(*handles, 0.25, 1e-3, training, channels_last):
            fd.add_output(output)
    assert_same(fd.execute(inputs, device="sim"), (y, used[0], (used[1] + 1e-3) ** -0.5), atol=1e-6)
    assert_same((mean, var), running)


# Plans


def test_a_plan_needs_no_data_and_names_the_defining_lines():
    with FusionDefinition() as fd:
        norm_backward(fd)
    shape = (8, 64, 4096)
    inputs = [Spec(shape, f32, (0, 0, 0)), Spec(shape, BF16, (64 * 4096, 1, 64)), 1e-5]
    plan = fd.plan(inputs, arch="sm_90a")
    assert ".entry" in plan.kernels[0].ptx
    first = norm_backward.__code__.co_firstlineno
    lines = {node.origin.line for node in plan._schedule.staged.stages}
    assert lines <= set(range(first, first + 14))
    with pytest.raises(ValueError, match="a Spec holds no data"):
        fd.execute(inputs)


def test_a_plan_shows_what_the_next_call_launches_and_changes_nothing():
    def softmax():
        with FusionDefinition() as fd:
            e = fd.ops.exp(fd.define_tensor([-1, -1], True))
            fd.add_output(e / fd.ops.sum(e, [1], True))
        return fd

    def planned(fd, x, **options):
        return [kernel.ir for kernel in fd.plan([x], **options).kernels]

    forget_kernels()
    fd, first, second = softmax(), values(8, 64), values(8, 48)
    alone = planned(softmax(), second)
    planned(fd, first)
    assert planned(fd, second) == alone
    fd.execute([first])
    foreseen = planned(fd, second)
    with mock.patch.object(plans, "emit_all", wraps=plans.emit_all) as emitted:
        fd.execute([second])
    emitter, dynamic, scheduled = emitted.call_args.args
    launched = [as_text(each.as_compiled) for each in preview_all(emitter, dynamic, scheduled)]
    assert foreseen == launched != alone
    assert planned(fd, second, arch="cpu") == alone


@pytest.mark.parametrize(("between", "kernels"), [("set", 1), ("segment_set", 2)])
def test_segment_set_ends_a_kernel(between, kernels):
    with FusionDefinition() as fd:
        fd.add_output(getattr(fd.ops, between)(fd.define_tensor([-1], True) + 1) * 2)
    assert len(fd.plan([Spec(4096, f32)]).kernels) == kernels


def test_dropout_and_a_norm_are_one_kernel():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], True, DataType.BFloat16)
        mask = fd.ops.uniform(0.0, 1.0, x.shape()) < 0.9
        dropped = x * mask / 0.9
        variance, mean = fd.ops.var_mean(dropped, [1], 0, True)
        fd.add_output(fd.ops.cast((dropped - mean) * fd.ops.rsqrt(variance), DataType.BFloat16))
        fd.add_output(mask)
    plan = fd.plan([Spec((8192, 1024), BF16)])
    assert (len(plan.kernels), plan.bytes_moved) == (1, plan.min_bytes)


# Validation


def test_validate_tells_rounding_from_a_wrong_result():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], True)
        fd.add_output(fd.ops.sum(x, [0]))
        fd.add_output(fd.ops.cast(x * 1000, DataType.Int))
    x = values(5000, 3)
    total, whole = x.sum(0, np.float64).astype(f32), (x * 1000).astype(np.int64)
    fd.validate([x], [total, whole])
    for references, message in [
        ([total * f32(1.001), whole], "output 0 differs .* at 3 of 3"),
        ([total, whole + (whole == whole[7, 1])], "output 1 differs"),
        ([total[:2], whole], r"output 0 is float32\[3\], and its reference is float32\[2\]"),
    ]:
        with pytest.raises(AssertionError, match=message):
            fd.validate([x], references)


GOOD = [values(3, 4), np.broadcast_to(f32(1), (2, 5)), 1, [2, 3], np.ones((), f32)]


@pytest.mark.parametrize(
    ("position", "value", "cause"),
    [
        (0, values(4), "it has rank 1, and was defined with rank 2"),
        (0, values(3, 4, dtype=np.float64), "it has dtype float64, .* DataType.Float"),
        (0, values(3, 4, dtype=np.complex64), ".*complex64"),
        (0, values(3, 5), "axis 1 has size 5, and was defined with size 4"),
        (0, values(4, 3).T, "axis 1 .* has stride 3, and contiguity True promised 1"),
        (0, values(3, 6)[:, :4], "axis 0 .* has stride 6, and contiguity True promised 4"),
        (0, 1.0, "expected a tensor, not float"),
        (1, values(2, 5), "axis 1 .* promised an expanded axis"),
        (2, 1.5, "expected a Python int"),
        (2, 2**40, ".* out of bounds for int32"),
        (2, values(1), "expected a Python int"),
        (3, [1], "expected a list of 2 integers"),
        (4, values(1), "it has rank 1"),
    ],
)
def test_an_input_that_contradicts_the_definition_is_refused(position, value, cause):
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1, 4], True))
        fd.define_tensor([-1, 5], [None, None])
        fd.define_scalar(DataType.Int32)
        fd.define_vector(2)
        fd.define_tensor([], is_cpu=True)
    fd.execute(GOOD, device="sim")
    with pytest.raises(RefuseError, match=f"input {position}: {cause}") as caught:
        fd.execute([*GOOD[:position], value, *GOOD[position + 1 :]], device="sim")
    assert isinstance(caught.value, RuntimeError)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda fd, x: fd.define_tensor([-2]), "only -1"),
        (lambda fd, x: fd.define_tensor([2, 2], [True]), "for each axis"),
        (lambda fd, x: fd.define_tensor([2], is_cpu=True), "rank 0"),
        (lambda fd, x: fd.define_tensor([2, 2], stride_order=[1, 1]), "each of 2 axes once"),
        (lambda fd, x: fd.define_tensor([2], dtype=DataType.ComplexFloat), "ComplexFloat"),
        (lambda fd, x: fd.define_tensor([2], dtype="float32"), "needs a DataType"),
        (lambda fd, x: fd.define_tensor(sizes=[2], strides=[-1]), "none negative"),
        (lambda fd, x: fd.define_tensor([2], colour="red"), "colour"),
        (lambda fd, x: fd.from_pytorch(np.ones(2, np.int8)), "no DataType for int8"),
        (lambda fd, x: fd.define_scalar(1j), "ComplexDouble"),
        (lambda fd, x: fd.define_vector([1.5]), "integers and scalars"),
        (lambda fd, x: fd.add_output(1.0), "needs a tensor"),
        (lambda fd, x: fd.add_output(x, alias_input=-x), "must be an input"),
        (lambda fd, x: [fd.add_output(-x, x), fd.add_output(x, x)], "already overwrites"),
        (lambda fd, x: fd.execute([]), "has 1 inputs, and got 0"),
        (lambda fd, x: fd.execute(values(1)), "must be a list"),
        (lambda fd, x: fd.execute([values(1)], device="tpu"), "unknown device"),
        (lambda fd, x: fd.execute([values(1)], fast=True), "no option fast"),
        (lambda fd, x: fd.last_repro_script(), "save_repro_inputs"),
        (lambda fd, x: fd.add_output(), "missing 1 required"),
        (lambda fd, x: fd.plan([values(2, 2)]), "has rank 2"),
        (lambda fd, x: fd.validate([]), "has 1 inputs"),
        (lambda fd, x: x.size(1), "out of bounds"),
        (lambda fd, x: (x & x).dtype(), "expected integers"),
        (lambda fd, x: compute_contiguity([2, 3], [1]), "a stride each"),
        (lambda fd, x: compute_tensor_descriptor(2, 1), "lists of integers"),
        (lambda fd, x: torch_dtype_to_nvfuser_dtype(str), "no DataType"),
    ],
)
def test_misuse_is_explained(misuse, message):
    fd = FusionDefinition()
    with pytest.raises(RefuseError, match=message) as caught:
        misuse(fd, fd.define_tensor([-1]))
    assert isinstance(caught.value, RuntimeError)


def test_a_mistake_is_still_of_its_own_kind_even_in_another_process():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.reshape(fd.define_tensor([-1]), [5]))
    with pytest.raises(RuntimeError, match="cannot reshape") as caught:
        fd.execute([values(6)])
    sent = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(sent, ShapeError) and isinstance(sent, ValueError)
    assert (type(sent), str(sent)) == (type(caught.value), str(caught.value))


def test_the_manual_lists_every_op():
    assert {*TABLE, *MISSING} - set(re.findall(r"`(\w+)", MANUAL)) == set()


# With PyTorch


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("where", TORCH_DEVICES)
def test_pytorch_tensors_and_repro_scripts(torch, where):
    with FusionDefinition() as fd:
        norm_backward(fd)
    gradient = torch.randn(1, device=where).as_strided((2, 3, 50), (0, 0, 0))
    x = torch.randn(2, 50, 3, device=where).bfloat16().transpose(1, 2).requires_grad_()
    expected = (torch.nn.functional.instance_norm(x.float()) * gradient).bfloat16()
    inputs, options = [gradient, x, 1e-5], {"device": x.device, "save_repro_inputs": True}
    y, _ = fd.validate(inputs, [expected, gradient.mean(2)], **options)
    assert (y.device, y.stride()) == (x.device, x.stride())
    assert torch_dtype_to_nvfuser_dtype(y.dtype) is DataType.BFloat16

    exec(fd.last_repro_script(), names := {})
    assert repr(names["fd"]) == repr(fd)
    assert [t.stride() for t in names["inputs"][:2]] == [gradient.stride(), x.stride()]


@pytest.mark.parametrize("where", TORCH_DEVICES)
def test_random_numbers_follow_pytorchs_seed_with_no_tensor_to_follow(torch, where):
    with FusionDefinition() as fd:
        high = fd.from_pytorch(torch.tensor(2.0))
        fd.add_output(fd.ops.uniform(1.0, high, [64]))

    def draw():
        return fd.execute([torch.tensor(2.0)], device=where)[0]

    torch.manual_seed(1)
    first, second = draw(), draw()
    torch.manual_seed(1)
    assert first.device == torch.device(where)
    assert torch.equal(first, draw())
    assert not torch.equal(first, second)
    assert 1 <= first.min() < first.max() < 2


def test_new_sizes_share_a_plan(device):
    with FusionDefinition() as fd:
        x, extra = fd.define_tensor([-1, -1], True), fd.define_scalar(DataType.Int)
        rows, width = x.size(0), x.size(1)
        mean = fd.ops.sum(x, [1]) * fd.ops.reciprocal(fd.ops.cast(width, DataType.Double))
        centred = x - fd.ops.broadcast_in_dim(mean, [rows, width], [0])
        fd.add_output(fd.ops.reshape(fd.ops.pad(centred, [0, extra]), [rows * (width + extra)]))
    planned = []
    for n in range(34, 50):
        x, before = values(n, n + 3), refuse.cache_info().traces
        expected = np.pad(x - x.mean(1, keepdims=True), ((0, 0), (0, n // 2))).ravel()
        assert_same(fd.execute([x, n // 2], device=device), expected, atol=1e-6)
        planned.append(refuse.cache_info().traces > before)
    assert not any(planned[-8:])
    fd.validate([x, 5], device=device)
