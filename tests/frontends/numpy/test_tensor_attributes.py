"""A tensor in an attribute keeps PyTorch's meaning."""

from dataclasses import dataclass

import numpy as np
import pytest

import refuse

torch = pytest.importorskip("torch")

X = torch.tensor([1.0, 3.0])


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def weights():
    return torch.tensor([[1.0, 2.0], [4.0, 9.0]])


def function(expression):
    return eval(f"lambda m, x: x * ({expression})")


LIVE = [
    "m.w * isinstance(m.w, torch.nn.Parameter) + isinstance(m.w, np.ndarray)",
    "m.w * torch.is_tensor(m.w.T * 2) * isinstance(m.w[0], torch.Tensor)",
    "m.w * (m.w.dtype == torch.float32) * (x.dtype == m.w.dtype)",
    "m.w * (m.w.dtype is torch.float32)",
    "m.w.std() + (m.w * 2).var(0) + sum(row.std() for row in m.w)",
    "m.w.transpose(0, 1) / m.w.max()",
    "m.w * (m.n / 2) * (np.sqrt(2) * m.n) * (m.n * 0.5).sum()",
]


@pytest.mark.parametrize("expression", LIVE)
def test_values_and_gradients_are_pytorchs(expression):
    m = Thing(w=torch.nn.Parameter(weights()), n=torch.tensor([1, 2]))
    fn = function(expression)
    found, expected = refuse.jit(fn)(m, X), fn(m, X)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), m.w) for y in (found, expected)))


@dataclass(frozen=True)
class Record:
    w: torch.Tensor


@pytest.mark.parametrize("kind", [Thing, Record])
@pytest.mark.parametrize("use", ["m.w.max(0)[0]", "m.w.std(False)", "m.w * hasattr(m.w, 'dim')"])
def test_what_only_pytorch_can_run_is_frozen_or_raises(kind, use):
    fn, m = function(use), kind(w=weights())
    torch.testing.assert_close(refuse.jit(fn)(m, X), fn(m, X))
    with pytest.raises(refuse.RefuseError, match=r"PyTorch's \."):
        refuse.jit(fn)(kind(w=weights().requires_grad_()), X)


def test_an_argument_is_numpys_though_it_is_an_attribute_too():
    m = Thing(w=X.clone())

    @refuse.jit
    def fn(w):
        w *= 2
        return w.var(), m.w.var()

    assert [x.item() for x in fn(m.w)] == [4, 8]


def test_a_dtype_serves_numpy_too():
    m = Thing(w=X.half())
    assert refuse.jit(lambda x: x.astype(m.w.dtype) * m.w)(X).dtype == torch.float16


def test_an_exact_type_warns():
    with pytest.warns(refuse.RefuseWarning, match="compares a type with Tensor"):
        refuse.jit(function("m.w * (type(m.w) is torch.Tensor)"))(Thing(w=X.clone()), X)


class Running(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(2))
        self.more = torch.nn.ParameterList([torch.ones(2)])
        self.register_buffer("total", torch.zeros(2), persistent=False)

    @refuse.jit
    def forward(self, x):
        self.total += x
        return self.w * self.total / np.sqrt(self.total.var())

    @refuse.jit
    def descend(self, g):
        self.w -= g
        self.more[0] -= g


def test_a_module_writes_in_place():
    model = Running()
    total, w, names = model.total, model.w, [*model.state_dict()]
    for _ in range(2):
        torch.testing.assert_close(model(X), w * X / X.std())
        with torch.no_grad():
            model.descend(X)
    assert model.total is total
    assert model.w is w
    assert [*model.state_dict()] == names
    assert (total.tolist(), w.tolist(), model.more[0].tolist()) == ([2, 6], [-1, -5], [-1, -5])
