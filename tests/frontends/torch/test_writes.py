"""Writes into caches and parameters: how much they touch, and how many launches they take."""

import pytest

import refuse
from tests.support.pytorch import (
    assert_close,
    check,
    check_training,
    compiled,
    kernels,
    left_to_pytorch,
    recorded,
    torch,
    twins,
)

nn = torch.nn


def by_index_copy(cache, at, new):
    cache.index_copy_(1, at, new)
    return cache


def by_a_list(cache, at, new):
    cache[:, at] += new
    return cache[:, :9].sum()


def into_layers(cache, at, new):
    cache[0][at] = new[0]
    first = cache[0, :9].sum()
    cache[1].index_copy_(0, at, new[1] + first)


def by_scatter(cache, at, new):
    cache.scatter_(1, at.view(1, 1, 1).expand_as(new), new)


def by_slices(cache, at, new):
    cache[:, 3:4] = new
    cache[0, 700] = cache[1, :9].sum(0)


@pytest.mark.parametrize("write", [by_index_copy, by_a_list, into_layers, by_scatter, by_slices])
def test_a_write_into_a_cache_touches_one_slot(write, place):
    cache, new = torch.randn(2, 999, 8, device=place), torch.randn(2, 1, 8, device=place)
    report = check(write, cache, torch.tensor([5], device=place), new)
    assert all(op.split(".")[1].endswith("_") for op, _ in report.fallbacks)
    assert sum(plan.bytes_moved for plan in report.plans) < cache.nbytes / 20


def test_old_and_new_values_stay_apart_from_a_cache(place):
    def function(cache, other, at):
        old = cache.clone()
        new = cache.index_fill(0, at, 1.0)
        cache.copy_(new)
        other[at] = other[:2] * 2
        kept = other.clone()
        other[at - 1] = old[at]
        return new, old, kept

    cache, other = torch.randn(2, 9, device=place)
    check(function, cache, other, torch.tensor([1, 4], device=place))


def test_a_reader_that_comes_to_share_memory_with_a_cache(place):
    def function(cache, other):
        before = other * 2
        cache[1:3] = 1
        return before + cache.sum(0)

    fused, (eager, ours) = compiled(function), twins(torch.randn(5, 4, device=place))
    fused(eager.clone(), eager[1:].clone())
    assert_close((fused(ours, ours[1:]), ours), (function(eager, eager[1:]), eager))


def test_a_changing_position_is_seldom_planned(place):
    def step(cache, new, position):
        cache[:, position : position + 1] = new
        return cache[:, : position + 1].sum(1)

    dynamic, planned = compiled(step, dynamic=None), []
    eager, ours = twins(torch.zeros(2, 64, 8, device=place))
    for position in range(36, 56):
        new, before = torch.randn(2, 1, 8, device=place), refuse.cache_info().traces
        assert_close((dynamic(ours, new, position), ours), (step(eager, new, position), eager))
        planned.append(refuse.cache_info().traces > before)
    assert not any(planned[-10:])


def test_masked_assignment(place):
    def function(x, row):
        y = x.clone()
        y[x > 1] = 3
        y[x[:, 0] < 0] = row
        y[:, row > 0] = x.sum()
        x[y < 0] = 0
        return y.index_put((x > 0,), row[0], accumulate=True)

    assert not check(
        function, torch.randn(6, 5, device=place), torch.randn(5, device=place)
    ).fallbacks


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_gradient_of_an_embedding_is_added_in_float32(dtype, place):
    table = nn.Embedding(5, 4, padding_idx=1, device=place, dtype=dtype)
    index = torch.arange(4000, device=place) % 4
    _, report = recorded(lambda: compiled(table)(index).sum().backward())
    assert table.weight.grad[:, 0].tolist() == [1000, 0, 1000, 1000, 0]
    assert not report.fallbacks


@pytest.mark.gpu
def test_many_updates_of_an_argument_are_left_to_pytorch_in_place():
    def function(cache, at, new):
        cache.index_copy_(0, at, new * 2)

    cache, at = torch.zeros(999, 8, device="cuda"), torch.randperm(999, device="cuda")[:99]
    report = check(function, cache, at, torch.randn(99, 8, device="cuda"))
    assert left_to_pytorch(report) == {"index_copy_"}


@pytest.mark.parametrize("device", [None, "sim"])
def test_a_batch_norm_updates_its_statistics_in_its_own_kernel(device, place):
    x = torch.randn(4, 8, 5, 5, device=place).to(memory_format=torch.channels_last)
    model = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU())
    forward, _ = check_training(model, x, device=device).plans
    assert len(forward.kernels) == 1


def test_a_clipped_optimizer_step_takes_few_launches(place):
    shapes = [(33, 17), (17,), (5,), (300, 40)] * 6
    eager, ours = twins([nn.Parameter(torch.randn(x, device=place)) for x in shapes])

    def stepper(parameters):
        optimizer = torch.optim.AdamW(parameters, lr=0.1)

        def step():
            nn.utils.clip_grad_norm_(parameters, 0.5)
            optimizer.step()

        return step

    torch.compiler.reset()
    plain, fused = stepper(eager), torch.compile(stepper(ours), backend="refuse")
    for _ in range(2):
        for a, b in zip(eager, ours, strict=True):
            a.grad, b.grad = twins(torch.randn_like(a))
        plain()
        _, report = recorded(fused)
    assert_close([(x, x.grad) for x in ours], [(x, x.grad) for x in eager])
    assert len(kernels(report)) <= 8 and not report.fallbacks
