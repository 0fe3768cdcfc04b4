"""Where compiling could stray from eager mode: large numbers, 16-bit counts, and layouts."""

import math

import pytest

from tests.support.pytorch import PLACES, compiled, kernels, left_to_pytorch, recorded, torch

F = torch.nn.functional
f16, bf16, f32 = torch.float16, torch.bfloat16, torch.float32


@pytest.fixture(params=PLACES)
def place(request):
    torch.manual_seed(0)
    return request.param


def assert_same(actual, expected, **tolerances):
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


# Numbers that do not fit


def assert_like_eager(function, fused, *args):
    try:
        expected = function(*args)
    except RuntimeError:
        with pytest.raises(RuntimeError):
            fused(*args)
    else:
        assert_same(fused(*args), expected)


TAKING_A_NUMBER = {
    "clamp": lambda x, n: x.clamp(-n, n),
    "clamp_max": lambda x, n: x.clamp_max(n),
    "hardtanh": lambda x, n: F.hardtanh(x, 0, n),
    "threshold": lambda x, n: F.threshold(x, n, 1),
    "less": lambda x, n: x < n,
    "where": lambda x, n: torch.where(x > 5, x, n),
    "masked_fill": lambda x, n: x.masked_fill(x > 5, n),
    "full_like": lambda x, n: torch.full_like(x, n),
    "new_full": lambda x, n: x.new_full((2,), n),
    "pad": lambda x, n: F.pad(x, (1, 1), value=n),
    "alpha": lambda x, n: torch.add(x, x, alpha=n),
    "addcmul": lambda x, n: torch.addcmul(x, x, x, value=n),
    "power": lambda x, n: x**n,
    "floor_divide": lambda x, n: x // n,
    "remainder": lambda x, n: x % n,
    "arange": lambda x, n: torch.arange(n, n + 3, dtype=x.dtype, device=x.device),
}


@pytest.mark.parametrize("name", TAKING_A_NUMBER)
@pytest.mark.parametrize(("dtype", "number"), [(torch.int8, 1000), (f16, 70_000)], ids=str)
def test_a_number_beyond_the_dtype(name, dtype, number, place):
    function, x = TAKING_A_NUMBER[name], torch.tensor([-100, 0, 7, 90], device=place).to(dtype)
    assert_like_eager(function, compiled(function), x, number)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x: x.clamp(min=-300), torch.uint8),
        (lambda x: x.clamp(max=2**32 + 3), torch.int32),
        (lambda x: x >> 257, torch.int8),
        (lambda x: x**-1, torch.int16),
        (lambda x: (-x) ** (2**24 + 1), f32),
        (lambda x: x.masked_fill(x > 5, torch.tensor(1000)), torch.int8),
        (lambda x: torch.arange(0, 7.5, 2.5, dtype=x.dtype, device=x.device), torch.int32),
        (lambda x: torch.nan_to_num(1 / x, posinf=1e10), f16),
    ],
)
def test_other_numbers_that_do_not_fit(function, dtype, place):
    x = torch.tensor([0, 1, 7, 90], device=place).to(dtype)
    assert_like_eager(function, compiled(function), x)


@pytest.mark.parametrize("name", ["clamp", "masked_fill", "less"])
def test_a_changing_number_is_fused_while_it_fits(name, place):
    function, x = TAKING_A_NUMBER[name], torch.tensor([-100, 0, 7, 90], device=place).char()
    fused = compiled(function, dynamic=True)
    fused(x, 3)
    with torch._dynamo.config.patch(error_on_recompile=True):
        result, report = recorded(fused, x, 50)
    assert_same(result, function(x, 50))
    assert not report.fallbacks
    assert_like_eager(function, fused, x, 1000)


def test_a_number_that_depends_on_data_is_fused_in_float32(place):
    def function(x):
        return x.clamp(max=x[0].item())

    x = torch.randn(9, device=place)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        result, report = recorded(compiled(function), x)
    assert_same(result, function(x))
    assert not report.fallbacks


def test_ordinary_arithmetic_stays_fused(place):
    def function(h, bytes):
        scaled = (h * 1e5 / 2**17 + 1e-9).masked_fill(h < -0.5, -math.inf)
        masked = (1 - (bytes > 9).half()) * -1e9
        return scaled.clamp(min=torch.finfo(f16).min), masked, (bytes * -1 + 300) & ~7, bytes / 256

    args = torch.rand(64, device=place).half() - 0.5, torch.arange(64, device=place).byte()
    results, report = recorded(compiled(function), *args)
    assert_same(results, function(*args), rtol=2e-3, atol=1e-6)
    assert not report.fallbacks


def test_the_report_says_that_a_number_does_not_fit(place):
    _, report = recorded(compiled(lambda x: x < 1000), torch.ones(3, device=place).char())
    assert report.fallbacks == {("aten.lt.Scalar", "a number does not fit in torch.int8"): 1}


def test_a_quotient_by_a_number_is_truncated_before_it_is_rounded(place):
    x = torch.tensor([0.1], device=place).half()  # which is a little less than 0.1
    assert compiled(lambda x: x.div(0.1, rounding_mode="trunc"))(x).item() == 0


def test_zeros_and_nans_keep_their_signs(place):
    x = torch.ones(3, device=place, requires_grad=True)
    plus, minus = compiled(lambda x: (1 / (x * 0.0), 1 / (x * -0.0)))(x)
    assert (plus[0], minus[0]) == (math.inf, -math.inf)

    def signs(x, first, nan):
        return torch.copysign(x, nan)[0], x.index_fill(0, first, nan)[0].signbit()

    first = torch.tensor([0], device=place)
    for nan, length in [(math.nan, 1), (-math.nan, 64)]:  # one region would serve both lengths
        args = torch.ones(length, device=place), first, nan
        assert_same(compiled(signs)(*args), signs(*args))


# Counts and statistics in 16 bits


def with_gradients(function, *tensors, seed=None):
    """The results, and then the gradients of the first with respect to each tensor."""
    tensors = [x.detach().requires_grad_() for x in tensors]
    y, *others = function(*tensors)
    seed = torch.linspace(-1, 2, y.numel()).view(y.shape).bfloat16() if seed is None else seed
    return [y, *others, *torch.autograd.grad(y, tensors, seed.to(y))]


def error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize(
    ("dtype", "shape", "weighted", "smoothing"),
    [
        (f16, (140_000, 3), False, 0),
        (f16, (2, 3, 280, 250), True, 0),
        (f16, (140_000, 3), False, 0.1),
        (f16, (140_000, 3), True, 0.1),
        (bf16, (300, 3), False, 0),
    ],
    ids=str,
)
def test_a_mean_over_more_targets_than_16_bits_count(dtype, shape, weighted, smoothing, place):
    logits = torch.randn(shape, device=place).to(dtype)
    targets = torch.randint(3, (shape[0], *shape[2:]), device=place)
    targets.view(-1)[::7] = -100
    weight = torch.tensor([0.75, 1, 1.5], device=place)

    def loss(x):
        weights = weight.to(x.dtype) if weighted else None
        return [F.cross_entropy(x, targets, weights, label_smoothing=smoothing)]

    scale = torch.tensor(1024.0)  # which keeps the gradients clear of subnormals
    exact = with_gradients(loss, logits.double(), seed=scale)
    actual = with_gradients(compiled(loss), logits, seed=scale)
    with torch.no_grad():
        actual += compiled(loss)(logits)
    assert {x.dtype for x in actual} == {dtype}
    assert max(map(error, actual, [*exact, exact[0]])) < torch.finfo(dtype).eps


def test_a_count_is_not_rounded_for_the_gradient(place):
    targets = torch.zeros(257, dtype=torch.long, device=place)  # 256 in bfloat16
    loss = compiled(lambda x: [F.nll_loss(x, targets)])
    _, gradient = with_gradients(loss, torch.zeros(257, 2, device=place).bfloat16())
    assert gradient[0, 0] == torch.tensor(1 / 257).bfloat16()


NORMS = {
    "group": lambda x, w, b: torch.native_group_norm(x, w, b, 2, 8, 8, 2, 1e-5),
    "layer": lambda x, w, b: torch.native_layer_norm(x, (8,), w, b, 1e-5),
    "batch": lambda x, w, b: torch.native_batch_norm(x, w, b, None, None, True, 0.1, 1e-5),
    "instance": lambda x, w, b: [F.instance_norm(x, weight=w, bias=b)],
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("weights", [f32, bf16], ids=str)
def test_norms_save_statistics_as_exact_as_eager_modes(name, weights, place):
    if place == "cuda" and weights == f32 and name in ("group", "layer"):
        pytest.skip("eager mode wants one dtype here")
    x = (torch.randn(2, 8, 8, device=place) + 50).bfloat16()
    args = [x, *(torch.rand(2, 8, device=place) + 0.5).to(weights)]
    exact = with_gradients(NORMS[name], *(x.double() for x in args))
    eager = with_gradients(NORMS[name], *args)
    actual = with_gradients(compiled(NORMS[name]), *args)
    for ours, theirs, truth in zip(actual, eager, exact, strict=True):
        assert ours.dtype == theirs.dtype
        rounding = max(torch.finfo(ours.dtype).eps / 2, 1e-4)
        assert error(ours, truth) <= max(1.5 * error(theirs, truth), rounding)


def test_the_norms_of_half_weights_are_float32(place):
    v, g = torch.randn(4, 9, device=place).half(), torch.ones(4, 1, device=place).half()
    assert_same(
        with_gradients(compiled(lambda v, g: torch._weight_norm_interface(v, g)), v, g),
        with_gradients(torch._weight_norm_interface, v, g),
        rtol=2e-3,
        atol=2e-3,
    )


# Layouts that as_strided sees


def flat(y):
    return y.as_strided((y.numel(),), (1,)) * 2


def written_first(x):
    return flat(x.clone().cumsum_(1))


def written_through(x):
    y = x.roll(1, 0)
    y.as_strided((7,), (2,)).mul_(3)
    return y


def with_its_own_strides(x):
    y = F.logsigmoid(x.roll(1, 0))
    return y.as_strided(y.shape[1:], y.stride()[1:]) * 2


def written_with_its_own_strides(x):
    y = x.roll(1, 0).cumsum_(1)
    y.as_strided(y.shape[1:], y.stride()[1:]).mul_(3)
    return y


def made_contiguous_if_need_be(x):
    y = x.roll(1, 0)
    return flat(y if y.is_contiguous() else y.contiguous())


READING_MEMORY = {
    "roll": lambda x: flat(x.roll(1, 0)),
    "work after roll": lambda x: flat(x.roll(1, 0).sin()),
    "logsigmoid": lambda x: flat(F.logsigmoid(x)),
    "batch_norm": lambda x: flat(F.batch_norm(x.transpose(0, 3), None, None, training=True)),
    "copy": lambda x: torch.as_strided_copy(x.roll(1, 0), (6,), (2,)),
    "scatter": lambda x: x.detach().roll(1, 0).as_strided_scatter(x[0, 0, 0], (4,), (1,)),
    "an argument's strides": lambda x: x.roll(1, 0).as_strided(x.shape, x.stride()) * 2,
    "checkpoint": lambda x: torch.utils.checkpoint.checkpoint(
        lambda y: flat(y.roll(1, 0)), x, use_reentrant=False
    ),
    "vmap": lambda x: torch.vmap(lambda y: y.roll(1, 0).as_strided((3,), (1,)))(x),
    "written first": written_first,
    "written through": written_through,
    "its own strides": with_its_own_strides,
    "written with its own strides": written_with_its_own_strides,
    "made contiguous": made_contiguous_if_need_be,
}


@pytest.fixture
def image(place):
    return torch.randn(2, 3, 5, 4, device=place).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [*((name, False) for name in READING_MEMORY), ("roll", True), ("its own strides", True)],
)
def test_as_strided_reads_what_it_reads_in_eager_mode(name, dynamic, image):
    function = READING_MEMORY[name]
    fused = compiled(function, dynamic)
    actual, expected = (with_gradients(lambda x, f=f: [f(x)], image) for f in (fused, function))
    assert_same(actual, expected, rtol=1e-4, atol=1e-4)


def test_as_strided_after_a_graph_break(image):
    def function(x):
        y = x.roll(1, 0)
        torch._dynamo.graph_break()
        return y.as_strided((9,), (1,)) * 2

    torch.compiler.reset()
    assert_same(torch.compile(function, backend="refuse")(image), function(image))


def test_as_strided_beyond_an_argument_that_was_written(place):
    def function(x):
        return x.mul_(2).as_strided((6,), (1,), 0) + 1

    ours, theirs = (torch.arange(8.0, device=place) for _ in range(2))
    assert_same((compiled(function)(ours[2:5]), ours), (function(theirs[2:5]), theirs))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: flat(x),
        lambda x: flat(x.contiguous().roll(1, 0).softmax(1)),
        lambda x: flat(x.flip(1).sin().contiguous()),
        with_its_own_strides,
    ],
)
def test_a_layout_that_is_not_in_doubt_is_still_compiled(function, image):
    result, report = recorded(compiled(function), image)
    assert_same(result, function(image))
    assert kernels(report)
    assert left_to_pytorch(report) - {"empty_permuted"} == {"as_strided"}


def test_the_report_says_that_a_layout_is_in_doubt(image):
    _, report = recorded(compiled(READING_MEMORY["roll"]), image)
    assert "PyTorch runs its whole graph" in str(report)
    assert not report.plans
