"""A jitted function inside PyTorch's autograd."""

import copy

import numpy as np
import pytest

import refuse
from refuse import nn

torch = pytest.importorskip("torch")
F = torch.nn.functional

WHERE = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(11, 8))
        self.linear = torch.nn.Linear(8, 6)
        self.register_buffer("calls", torch.zeros(()))

    @refuse.jit
    def forward(self, ids):
        self.calls[...] += 1
        h = nn.layer_norm(self.table[ids], 8)
        return nn.gelu(h @ self.linear.weight.T + self.linear.bias)

    def eager(self, ids):
        return F.gelu(self.linear(F.layer_norm(self.table[ids], [8])))


def train(model, forward, where):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5), []
    for count in (20, 20, 33, 20):
        optimizer.zero_grad()
        loss = (forward(torch.arange(count, device=where) * 3 % 11) - 1).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("where", WHERE)
def test_a_layer_in_numpy_trains_as_its_twin_does(where):
    torch.manual_seed(0)
    twin = copy.deepcopy(model := Layer().to(where))
    losses = train(model, model, where)
    assert losses == pytest.approx(train(twin, twin.eager, where), rel=1e-4)
    assert losses[-1] < losses[0] and model.calls == 4
    torch.testing.assert_close(model.table, twin.table)


def test_it_trains_under_ddp(tmp_path):
    distributed = torch.distributed
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        twin = copy.deepcopy(model := Layer())
        losses = train(model, torch.nn.parallel.DistributedDataParallel(model), "cpu")
    finally:
        distributed.destroy_process_group()
    assert losses == pytest.approx(train(twin, twin.eager, "cpu"), rel=1e-4)


def test_first_and_second_derivatives_of_several_results():
    @refuse.jit
    def function(x, w, scale):
        h = np.tanh(x @ w * scale)
        return {"h": h * np.array([1.0, -2.0]), "total": (h * h).sum(), "top": h.argmax()}

    def floats(x, w):
        found = function(x, w, 0.7)
        assert not found["top"].requires_grad
        return found["h"], found["total"]

    x, w = (torch.randn(n, dtype=torch.float64, requires_grad=True) for n in [(2, 3), (3, 2)])
    assert torch.autograd.gradcheck(floats, (x, w))
    assert torch.autograd.gradgradcheck(floats, (x, w), fast_mode=True)


@pytest.mark.parametrize("where", WHERE)
def test_the_backward_pass_draws_the_same_mask(where):
    dropout = refuse.jit(lambda x, rng: x * (rng.random(x.shape, np.float32) < 0.5))
    x, rng = torch.ones(300, device=where, requires_grad=True), np.random.default_rng(0)
    first, second = dropout(x, rng), dropout(x, rng)
    assert not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


def test_products_are_stored_for_the_backward_pass_and_scores_are_not():
    @refuse.jit
    def attend(x, w):
        h = x @ w
        return nn.softmax(h @ h.T) @ h

    shapes, x, w = [], torch.randn(200, 12), torch.randn(12, 16, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: shapes.append(t.shape) or t, lambda t: t
    ):
        ours = attend(x / 8, w)
    assert (200, 16) in shapes and (200, 200) not in shapes
    theirs = F.softmax((h := x / 8 @ w) @ h.T, -1) @ h
    gradients = (torch.autograd.grad(y.square().sum(), w) for y in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_what_changes_before_the_backward_pass_is_copied_or_noticed():
    def scaled(w, host, counter, tensor):
        y = w * host * counter * tensor
        counter += 1
        return y

    w, host, counter = torch.ones(3, requires_grad=True), np.full(3, 2, "f4"), torch.full((3,), 3.0)
    y = refuse.jit(scaled)(w, host, counter, tensor := torch.ones(3))
    host[:] = 0
    assert torch.autograd.grad(y.sum(), w, retain_graph=True)[0].tolist() == [6] * 3
    tensor += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_write_that_needs_a_gradient_is_refused():
    def remember(x, cache, keep):
        cache[...] = keep(x)
        return x * 2

    x, cache = torch.ones(3, requires_grad=True), torch.zeros(3)
    with pytest.raises(refuse.RefuseError, match="write into cache"):
        refuse.jit(remember)(x, cache, np.positive)
    assert refuse.jit(remember)(x, cache, refuse.stop_gradient).requires_grad
    assert cache.tolist() == [1] * 3
