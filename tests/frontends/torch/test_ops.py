"""Each translation and decomposition against eager PyTorch, on PyTorch's own sample inputs.

The ops go through AOTAutograd without Dynamo, which would only add time.
"""

import random

import pytest

from tests.support import examples
from tests.support.pytorch import PLACES

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")  # which PyTorch's samples import

from torch._functorch.aot_autograd import aot_function
from torch.testing._internal import common_utils
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from refuse.frontends.torch.backend import compilers
from refuse.frontends.torch.settings import Settings
from refuse.pytorch import Report


def names_of(op):
    return {op.name, f"{op.name}.{op.variant_test_name}"}


# A name stands for all its variants.
NAMES = """
    exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf erfc sin cos tan sinh cosh tanh
    asin acos atan asinh acosh atanh atan2 hypot logaddexp logaddexp2 copysign neg maximum minimum
    clamp clamp_min clamp_max bitwise_not bitwise_and bitwise_or bitwise_xor
    bitwise_left_shift bitwise_right_shift add sub rsub mul div floor_divide reciprocal abs
    fmax fmin sign pow __rpow__ sigmoid floor ceil trunc round. remainder fmod
    logical_and logical_or logical_xor logical_not eq ne lt le gt ge isnan isinf signbit
    where masked_fill clone contiguous float half long bool fill full full_like scalar_tensor
    zeros ones zeros_like ones_like arange

    permute t unsqueeze view reshape transpose expand squeeze slice select chunk split
    split_with_sizes unbind diagonal tril triu flip cat stack repeat roll constant_pad_nd
    slice_scatter select_scatter index_select gather __getitem__
    index_put index_copy index_add index_fill scatter scatter_add scatter_reduce unfold

    sum prod amax amin max min any all argmax argmin mean var var_mean cumsum cumprod
    mm bmm addmm baddbmm matmul

    native_layer_norm native_batch_norm softmax log_softmax _softmax_backward_data logsumexp
    addcmul addcdiv lerp sgn frac nan_to_num xlogy isneginf isposinf deg2rad rad2deg logit
    std std_mean linalg.vector_norm norm. dist renorm nansum aminmax count_nonzero dot mv addmv
    new_zeros new_ones new_full eye native_dropout_backward
"""
FUNCTIONAL = """
    relu silu. gelu embedding linear layer_norm group_norm rms_norm batch_norm. instance_norm
    nll_loss cross_entropy mse_loss huber_loss smooth_l1_loss soft_margin_loss
    binary_cross_entropy binary_cross_entropy_with_logits threshold elu celu leaky_relu softplus
    hardtanh hardsigmoid hardswish mish glu logsigmoid prelu pixel_shuffle pixel_unshuffle
    pairwise_distance cosine_similarity normalize triplet_margin_loss
    avg_pool2d unfold pad.reflect pad.replicate
"""
WANTED = {*NAMES.split(), *(f"nn.functional.{name}" for name in FUNCTIONAL.split())}
OPS = [op for op in op_db if names_of(op) & WANTED]
UNTRACEABLE = ("index_fill", "index_put")  # some of their gradients have sizes that depend on data
OTHER_DTYPES = [torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8, torch.bool]


@pytest.fixture(autouse=True)
def no_search_for_a_test_case(monkeypatch):
    """To seed its samples PyTorch searches the stack, slowly, for a unittest case. We have none."""
    monkeypatch.setattr(common_utils, "extract_test_fn", lambda: None, raising=False)


def test_every_name_is_an_op():
    assert not WANTED - {name for op in OPS for name in names_of(op)}


def as_function(op, sample):
    """The call as a function of its tensors alone, and those tensors."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))

    def function(*tensors):
        remaining = iter(tensors)
        filled = [next(remaining) if torch.is_tensor(x) else x for x in leaves]
        first, args, kwargs = tree_unflatten(filled, structure)
        return tree_leaves(op.op(first, *args, **kwargs))

    return function, [x for x in leaves if torch.is_tensor(x)]


def results_and_gradients(function, tensors):
    tensors = [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]
    results = function(*tensors)
    smooth = [y for y in results if y.requires_grad]
    sources = [x for x in tensors if x.requires_grad]
    if not smooth:
        return results, tensors, []
    seeds = [torch.linspace(-1, 2, y.numel()).view(y.shape).to(y) for y in smooth]
    return results, tensors, torch.autograd.grad(smooth, sources, seeds, materialize_grads=True)


def check(op, sample, device):
    function, tensors = as_function(op, sample)
    settings = Settings(products="all", device="sim" if device == "sim" else None)
    expected = results_and_gradients(function, tensors)
    with Report() as report:
        actual = results_and_gradients(aot_function(function, **compilers(settings)), tensors)
    # Eager PyTorch rounds to 16 bits after every step of a composite op.
    rough = any(x.dtype in (torch.float16, torch.bfloat16) for x in (*tensors, *expected[0]))
    tolerance = 3e-2 if rough else 1e-4
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    if not any(x.requires_grad for x in tensors):
        assert not [op for op, reason in report.fallbacks if "no translation" in reason]


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
@pytest.mark.parametrize("kind", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_op_matches_eager(op, kind):
    """One sample in float32, with gradients, and one in another dtype."""
    rng = random.Random(op.full_name)
    place = "cpu" if kind == "host" else "cuda:0"
    supported = op.supported_dtypes(torch.device(place).type)
    others = [dtype for dtype in OTHER_DTYPES if dtype in supported]
    always = [torch.float32] if torch.float32 in supported else []
    for _ in range(examples(1)):
        for dtype in [*always, rng.choice(others)]:
            grad = dtype == torch.float32 and op.supports_autograd and op.name not in UNTRACEABLE
            sample = rng.choice(list(op.sample_inputs(place, dtype, requires_grad=grad)))
            check(op, sample, rng.choice(["sim", "cpu"]) if kind == "host" else "cuda")


def check_fused(function, *tensors, tolerance=0):
    with Report() as report:
        actual = aot_function(function, **compilers(Settings()))(*tensors)
    torch.testing.assert_close(actual, function(*tensors), rtol=tolerance, atol=tolerance)
    assert not report.fallbacks


@pytest.mark.parametrize("place", PLACES)
def test_bit_casts_keep_every_bit_and_stay_views(place):
    def function(x):
        dtypes = torch.uint8, torch.bfloat16, torch.float32, torch.float64
        return [(x ^ 1).view(dtype).clone().view(torch.int16) + 1 for dtype in dtypes]

    x = torch.randint(-(2**31), 2**31, (3, 64), dtype=torch.int32, device=place)
    check_fused(function, x)
    view, _ = aot_function(lambda x: (x.view(torch.int16), x + 1), **compilers(Settings()))(x)
    assert view.data_ptr() == x.data_ptr()


@pytest.mark.parametrize("place", PLACES)
def test_spaced_points(place):
    def exact(x):
        ends = torch.linspace(0.1, 7.3, 50, device=place)[::49]
        whole = [torch.linspace(-7, 93, n, dtype=torch.int32, device=place) for n in (0, 1, 31)]
        return ends + x, *whole

    x = torch.tensor(0.5, device=place)
    check_fused(exact, x)
    check_fused(lambda x: torch.logspace(x, -3, 9, 2, device=place), x, tolerance=1e-6)


@pytest.mark.parametrize("place", PLACES)
def test_norms_of_lists(place):
    def function(*tensors):
        norms = torch._foreach_norm(tensors), torch._foreach_norm(tensors, 1, torch.float64)
        return *norms, torch._foreach_max(tensors)

    tensors = torch.randn(3, 5, device=place), torch.randn(7, device=place)
    check_fused(lambda *xs: tree_leaves(function(*xs)), *tensors, tolerance=1e-5)


@pytest.mark.parametrize("place", PLACES)
def test_folding_and_adaptive_pooling(place):
    def function(x):
        image = torch.nn.functional.fold(x, (6, 8), (2, 3), (2, 1), (1, 0), (1, 2))
        return torch.nn.functional.adaptive_max_pool2d(image, (2, 4), return_indices=True)

    check_fused(function, torch.randint(9, (2, 12, 18), device=place).float())
