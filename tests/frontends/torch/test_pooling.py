"""Pooling, and the other ops on windows: ties, layouts, what is saved, and sizes that vary."""

import math
import random

import pytest

from refuse.jitting.kernels import COUNTERS
from tests.support import examples
from tests.support.pytorch import PLACES, assert_close, compiled, left_to_pytorch, recorded, torch

F = torch.nn.functional


@pytest.fixture(params=PLACES)
def place(request):
    torch.manual_seed(0)
    return request.param


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    y, *rest = torch.utils._pytree.tree_leaves(function(x))
    seed = (torch.arange(y.numel()) % 7).view(y.shape).to(y)
    return y, *rest, *torch.autograd.grad(y, x, seed)


def check(function, x, ours=None, **options):
    """Returns the ops that were left to PyTorch."""
    actual, report = recorded(with_gradient, ours or compiled(function), x)
    assert_close(actual, with_gradient(function, x), equal_nan=True, **options)
    return left_to_pytorch(report)


@pytest.mark.parametrize("taps", [3, 7], ids=["written out", "in a loop"])
def test_the_first_maximum_wins_and_the_last_nan_and_never_the_padding(taps, place):
    x = torch.randint(3, (3, 9, 12), device=place).float()
    x[1], x[2, ::2, ::3] = -math.inf, math.nan
    assert not check(lambda x: F.max_pool2d(x, taps, taps - 1, 1, 1, True, True), x)


def test_random_windows(place):
    rng = random.Random(0)
    for _ in range(examples(1)):
        rank = rng.choice([2, 3])
        taps, stride, dilation = ([rng.randint(1, n) for _ in range(rank)] for n in (3, 3, 2))
        shared = taps, stride, [rng.randint(0, n // 2) for n in taps]
        ceil, counts_padding = rng.random() < 0.5, rng.random() < 0.5
        x = torch.randint(4, (2, 3, 6, 7, 5)[: rank + 2], device=place).float()
        maximum, average = (getattr(F, f"{kind}_pool{rank}d") for kind in ("max", "avg"))
        first, second = (*shared, dilation, ceil, True), (*shared, ceil, counts_padding)
        assert not check(lambda x, f=maximum, args=first: f(x, *args), x)
        assert not check(lambda x, f=average, args=second: f(x, *args), x)


def test_max_pooling_saves_one_byte_for_each_window(place):
    def function(x):
        return F.max_pool2d(x * 1.01, 3, 2, 1)

    x = torch.randn(2, 8, 12, 12, device=place).bfloat16().to(memory_format=torch.channels_last)
    ours = compiled(function)
    assert not check(function, x, ours, tolerance=1e-2, check_stride=True)
    y = ours(x.requires_grad_())
    (saved,) = y.grad_fn.saved_tensors
    assert (saved.dtype, saved.shape, saved.stride(1)) == (torch.uint8, (2, 8, 6, 6), 1)


def test_sizes_that_vary_share_their_plans():
    def function(x):
        return F.avg_pool2d(F.max_pool2d(x, 3, 2, 1), 2)

    ours, traces = compiled(function, dynamic=True), []
    for shape in [(2, 8, 20, 24), (3, 8, 28, 32), (5, 8, 36, 28)]:
        assert not check(function, torch.randn(shape), ours)
        traces.append(COUNTERS.traces)
    assert traces[-1] == traces[-2]


def test_many_overlaps_and_uneven_windows_stay_with_pytorch(place):
    def function(x):
        return F.adaptive_avg_pool2d(F.max_pool2d(x, 9, 1, 4), 4)

    left = check(function, torch.randn(1, 2, 10, 10, device=place))
    forward = {"max_pool2d_with_indices", "_adaptive_avg_pool2d"}
    assert left == forward | {f"{name}_backward" for name in forward}


def test_pads_that_mirror_crop_and_wrap(place):
    def function(x):
        y = F.pad(F.pad(x, (2, -1, 0, 3), "reflect"), (-1, 2, 3, 1), "replicate")
        return F.pad(y, (1, 2), "circular")

    assert check(function, torch.randn(2, 5, 6, device=place)) == {"empty"}
