"""Masks that depend on no input, decoding, and the chains that reach PyTorch code."""

import pytest

import refuse
from tests.support.pytorch import assert_close, check, compiled, kernels, recorded, torch

F = torch.nn.functional
attention = F.scaled_dot_product_attention


@pytest.fixture
def flags(monkeypatch):
    """For each attention of the last graph that was traced: "causal", "all", or "masked"."""
    from refuse.frontends.torch import masks as ours

    found, original = [], ours.read_masks

    def read_masks(module, inputs):
        meanings, check = original(module, inputs)
        found[:] = [meanings.get(call, "masked") for call in ours.calls_in(module)]
        return meanings, check

    monkeypatch.setattr(ours, "read_masks", read_masks)
    return found


def test_a_mask_is_dropped_only_if_a_flag_says_the_same(place, flags):
    def function(q, k, given):
        i, j = torch.arange(4, device=place)[:, None], torch.arange(6, device=place)
        written, by_input, later = (q.new_ones(4, 6, dtype=torch.bool).tril() for _ in range(3))
        written[3, 0] = False
        by_input[2:].logical_and_(given)
        added = torch.full((4, 6), -torch.inf, device=place).triu_(1)
        masks = [j <= i, (i >= 0).expand(2, 1, 4, 6), added, later]
        masks += [j <= i + 2, j[None] < 1, written, by_input, added.clamp(min=-3), added + (i == j)]
        masks += [torch.rand(4, 6, device=place) < 2]
        assigned, hidden = torch.zeros(2, 4, 6, device=place).unbind()
        assigned[:, 2:] = given[2:] * 0.5
        hidden[j > i] = -torch.inf
        own = torch.zeros(4, 6, device=place)
        own[j > i] = -torch.inf
        masks += [assigned, hidden, own]
        results = [attention(q, k, k, mask) for mask in masks]
        later[1, 0] = False
        return *results, attention(q, k, k, attn_mask=later)

    q, k = torch.randn(2, 3, 4, 8, device=place), torch.randn(2, 3, 6, 8, device=place)
    given = torch.arange(6, device=place) != 1
    assert_close(compiled(function)(q, k, given), function(q, k, given))
    assert flags == ["causal", "all", "causal", "causal", *["masked"] * 9, "causal", "masked"]


def test_a_mask_that_changes_its_meaning_with_the_size(place, flags):
    def function(q):
        j = torch.arange(q.shape[2], device=place)
        return attention(q, q, q, (j <= j[:, None]) & (j > j[:, None] - 6))

    dynamic = compiled(function, dynamic=True)
    for length in (5, 6, 9, 4):
        q = torch.randn(2, 3, length, 8, device=place)
        assert_close(dynamic(q), function(q))
    assert flags == ["causal"]


def test_a_mask_reaches_into_a_checkpoint(place, flags):
    def function(q):
        mask = torch.ones(5, 5, dtype=torch.bool, device=place).tril()
        return torch.utils.checkpoint.checkpoint(attention, q, q, q, mask, use_reentrant=False)

    q = torch.randn(2, 3, 5, 8, device=place, requires_grad=True)
    ours, theirs = (torch.autograd.grad(f(q).sum(), q) for f in (compiled(function), function))
    assert_close(ours, theirs)
    assert flags == ["causal"]


def test_masked_attention_in_a_branch_and_before_a_view_in_place(place):
    def function(q, mask):
        y = torch.cond(
            q.sum() > 0, lambda q: attention(q, q, q, mask).contiguous(), torch.clone, (q,)
        )
        return attention(y, y, y, torch.zeros_like(mask)).squeeze_(0)

    q, mask = torch.rand(1, 3, 5, 8, device=place), torch.randn(5, 5, device=place)
    assert_close(compiled(function)(q, mask), attention(*[attention(q, q, q, mask)] * 3)[0])


def repeated(x, times):
    batch, heads, length, width = x.shape
    return (
        x[:, :, None].expand(batch, heads, times, length, width).reshape(batch, -1, length, width)
    )


def test_a_decoding_step_reads_its_cache_once_and_writes_one_slot(place):
    def step(x, weights, keys, values, position):
        q, k, v = F.linear(F.rms_norm(x, (32,)), weights).view(1, 6, 1, 16).split([4, 1, 1], 1)
        keys.index_copy_(2, position, k)
        values[:, :, position] = v
        mask = torch.arange(256, device=place) <= position
        return attention(q, repeated(keys, 4), values.repeat_interleave(4, 1), mask[None]).view(-1)

    shapes = [(1, 32), (96, 32), (1, 1, 256, 16), (1, 1, 256, 16)]
    x, weights, keys, values = (torch.randn(x, device=place).bfloat16() / 4 for x in shapes)
    position = torch.tensor([99], device=place)
    report = check(step, x, weights, keys, values, position, tolerance=2e-2, device="sim")
    assert not report.fallbacks
    assert sum(x.bytes_moved for x in report.plans) < weights.nbytes + 3 * keys.nbytes


@pytest.mark.parametrize("is_added", [False, True])
def test_a_query_that_may_see_no_key_gives_zeros(place, is_added):
    q, k = (torch.randn(2, 2, n, 16, device=place).half() for n in (2, 70))
    mask = torch.rand(2, 1, 2, 70, device=place) < 0.5
    mask[1, 0, 0] = False
    mask = torch.where(mask, torch.rand_like(mask.half()), -torch.inf) if is_added else mask
    y, report = recorded(compiled(attention, device="sim"), q, k, k, mask, scale=0.3)
    assert not report.fallbacks and not y[1, :, 0].any()
    assert_close(y.cpu(), attention(q.cpu(), k.cpu(), k.cpu(), mask.cpu(), scale=0.3), 5e-3)


def by_hand(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    causal = torch.ones(128, 128, dtype=torch.bool, device=q.device).tril()
    scores = (q @ k.mT / 8).masked_fill(~causal, -torch.inf)
    return scores.softmax(-1, torch.float32).to(q.dtype) @ v


def head_and_loss(x, weights, labels):
    return F.cross_entropy(F.linear(x, weights).float(), labels, reduction="none")


def test_attention_by_hand_is_one_kernel(place):
    q, k, v = torch.randn(3, 2, 128, 2, 64, device=place).bfloat16()
    report = check(by_hand, q, k, v, tolerance=3e-2, device="sim")
    assert [kernel.scheduler for kernel in kernels(report)] == ["chain (wgmma)"]


def test_a_linear_layer_with_its_loss_stores_no_logits(place):
    x, weights = (torch.randn(n, 64, device=place).bfloat16() / 4 for n in (256, 512))
    labels = torch.randint(512, (256,), device=place).index_fill(0, torch.tensor(7).to(place), -100)
    report = check(head_and_loss, x, weights, labels, tolerance=1e-2, device="sim")
    assert not report.fallbacks
    assert sum(plan.bytes_moved for plan in report.plans) < 256 * 512 * 2


def test_flex_attention_warns_that_it_is_not_fused(place):
    from torch.nn.attention.flex_attention import flex_attention

    def function(q):
        return flex_attention(q, q, q, lambda score, b, h, i, j: score - (i - j).abs())

    q = torch.randn(1, 2, 16, 16, device=place)
    with pytest.warns(refuse.RefuseWarning, match="flex_attention unfused"):
        actual = compiled(function)(q)
    bias = -(torch.arange(16, device=place) - torch.arange(16, device=place)[:, None]).abs()
    assert_close(actual, attention(q, q, q, bias.float()))
